"""A cast never breaks a model in silence."""

import argparse
import json
import os
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ptfile
from tests.oracle import saved
from tests.support import FIXTURES, put, quiet, run


def floats(*shape):
    return torch.rand(shape) + 1


def codes(dtype, *shape):
    return torch.ones(shape).to(dtype)


# A layer as each quantizer stores it. Only the bias is an ordinary weight.
LAYERS = {
    "bitsandbytes, 4 bits in floats": {
        "weight": floats(8, 1),
        "weight.absmax": floats(2),
        "weight.quant_map": floats(16),
        "weight.quant_state.bitsandbytes__nf4": codes(torch.uint8, 70),
    },
    "bitsandbytes, 8 bits": {"weight": codes(torch.int8, 4, 4), "SCB": floats(4)},
    "GPTQ": {"qweight": codes(torch.int32, 1, 4), "scales": floats(1, 4)},
    "NVFP4": {
        "weight_packed": codes(torch.uint8, 4, 2),
        "weight_scale": codes(torch.float8_e4m3fn, 4, 1),
        "weight_global_scale": floats(1),
    },
    "FP8": {"weight": codes(torch.float8_e4m3fn, 4, 4), "weight_scale_inv": floats(1, 1)},
    "FP8, ComfyUI": {"weight": codes(torch.float8_e5m2, 4, 4), "scale_weight": floats()},
    "FP8, ModelOpt": {
        "weight": codes(torch.float8_e4m3fn, 4, 4),
        "weight_quantizer._scale": floats(),
        "input_quantizer._amax": floats(),
    },
    "FP8, wscale": {"weight": codes(torch.float8_e4m3fn, 4, 4), "wscale": floats(4)},
    "XLA": {"weight": codes(torch.int8, 4, 4), "weight_scaler": floats(4)},
    "Marlin": {"B": codes(torch.int32, 1, 8), "s": floats(1, 4)},
    "quanto": {
        "weight._data": codes(torch.int8, 4, 4),
        "weight._scale": floats(4, 1),
        "input_scale": floats(),
    },
    "MLX": {"weight": codes(torch.uint32, 4, 1), "scales": floats(4, 1), "biases": floats(4, 1)},
    "AQLM": {"codes": codes(torch.int16, 4, 1), "codebooks": floats(1, 8), "scales": floats(4)},
}


def model_with(layer):
    tensors = {f"fc.{name}": tensor for name, tensor in layer.items()}
    return tensors | {"fc.bias": floats(4), "norm.weight": floats(4), "norm.scale": floats(4)}


def cast_names(before, after):
    return [name for name in before if before[name].dtype != after[name].dtype]


@pytest.mark.parametrize("scheme", LAYERS)
def test_a_quantizers_tensors_are_spared_and_reported_and_the_rest_is_cast(scheme):
    model = model_with(LAYERS[scheme])
    save_file(model, "in.safetensors")
    report = ptfile.convert("in.safetensors", "out.safetensors", dtype="bfloat16")
    assert cast_names(model, load_file("out.safetensors")) == [
        "fc.bias",
        "norm.weight",
        "norm.scale",
    ]
    wanted = {f"fc.{name}" for name, t in LAYERS[scheme].items() if t.is_floating_point()}
    assert {change.name for change in report.changes if change.kind == "spared"} == wanted
    assert ptfile.info("in.safetensors").packed and "quantized" in run("info", "in.safetensors")[0]
    with quiet():
        ptfile.save(model, "saved.safetensors", dtype="bfloat16")
    assert ptfile.diff("saved.safetensors", "out.safetensors").ok


@pytest.mark.parametrize(
    "options", [{"include": "*absmax"}, {"rename": "absmax=m"}, {"key": "fc.weight.absmax"}]
)
def test_a_scale_is_still_known_when_its_siblings_are_hidden(options):
    save_file(model_with(LAYERS["bitsandbytes, 4 bits in floats"]), "in.safetensors")
    report = ptfile.convert("in.safetensors", "out.pt", dtype="float16", **options)
    assert [t.dtype for t in report.tensors if t.source_name.endswith(("absmax", "tensor"))] == [
        "float32"
    ]


def test_a_config_speaks_for_a_scheme_with_unknown_names():
    model = model_with({"trellis": codes(torch.int16, 4, 4), "suh": floats(4)})
    put("m/config.json", json.dumps({"quantization_config": {"quant_method": "exl3"}}).encode())
    save_file(model, "m/model.safetensors")
    for source in ("m", "m/model.safetensors"):
        ptfile.convert(source, "out.safetensors", dtype="float16", force=True)
        assert "fc.suh" not in cast_names(model, load_file("out.safetensors"))
        assert ptfile.info(source).packed == ("exl3",)


def test_an_open_checkpoint_is_cast_as_its_files_are():
    put("m/config.json", json.dumps({"quantization_config": {"quant_method": "x"}}).encode())
    model = model_with({"w": codes(torch.int8, 4, 4), "alpha": floats(4)})
    save_file(model, "m/model.safetensors")
    torch.save({"w": floats(2)}, "m/optimizer.pt")
    for key in (None, "fc"):
        with quiet(), ptfile.open("m", key=key) as checkpoint:
            expected = ptfile.convert("m", "a.pt", dtype="float16", key=key, force=True)
            report = ptfile.convert(checkpoint, "a.pt", dtype="float16", force=True)
            ptfile.save(checkpoint, "b.pt", dtype="float16")
        assert ptfile.diff("a.pt", "b.pt").ok
        assert report == expected and report.passed_over
        assert [t.dtype for t in report.tensors if t.name.endswith("alpha")] == ["float32"]


def test_an_ordinary_model_is_cast_whole_whatever_its_names():
    model = {
        "logit_scale": floats(),
        "data_ids": codes(torch.int32, 4),
        "pool.kernel_size": codes(torch.int32, 2),
        "pool.scale": floats(),
        "block.layer_scale": floats(4),
        "block.position_ids": torch.arange(4)[None],
        "norm.scale": floats(4),
        "fp8.weight": codes(torch.float8_e4m3fn, 2, 2),
    }
    report = ptfile.convert(model, "out.pt", dtype="float16")
    assert {t.dtype for t in report.tensors} == {"float16", "int64", "int32"}
    assert not ptfile.info("out.pt").packed


def test_a_layer_that_torch_quantized_still_runs_after_a_cast():
    with quiet():
        net = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(4, 3)))
        expected = net(torch.ones(1, 4))
        ptfile.convert(saved(net.state_dict()), "out.pt", dtype="bfloat16", objects="keep")
        net.load_state_dict(torch.load("out.pt"))
    assert torch.equal(net(torch.ones(1, 4)), expected)


def test_the_inside_of_a_wrapper_subclass_is_spared():
    source = FIXTURES / "torch-2.13" / "torchao.pt"
    with quiet():
        report = ptfile.convert(source, "out.pt", dtype="float16", objects="keep")
    assert {t.dtype for t in report.tensors if t.name.endswith(".scale")} == {"float32"}


@pytest.mark.parametrize(("dtype", "loose"), [("float16", "float16"), ("bfloat16", "float64")])
def test_numpy_arrays_in_kept_objects_stay_numpys_own(dtype, loose):
    tree = {"scaler": argparse.Namespace(mean=np.ones(2)), "loose": np.ones(2), "w": floats(2)}
    with quiet():
        ptfile.convert(saved(tree), "out.pt", dtype=dtype, objects="keep")
    found = torch.load("out.pt", weights_only=False, pickle_module=pickle)
    assert (found["scaler"].mean.dtype, found["loose"].dtype) == ("float64", loose)
    assert found["w"].dtype == getattr(torch, dtype)


def test_a_resumed_optimizer_goes_on_counting_at_its_own_rate():
    weight = torch.nn.Parameter(floats(2))
    weight.grad = floats(2)
    adam = torch.optim.Adam([weight], lr=torch.tensor(1e-3))
    adam.step()
    adam.state[weight]["step"].fill_(256)
    ptfile.convert(saved(adam.state_dict()), "o.pt", dtype="bfloat16")
    state = torch.load("o.pt")
    assert state["state"][0]["exp_avg"].dtype == torch.bfloat16
    adam.load_state_dict(state)
    adam.step()
    assert adam.state[weight]["step"].item() == 257
    assert adam.param_groups[0]["lr"].item() == torch.tensor(1e-3).item()


@pytest.mark.parametrize("source", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn", "float8_e5m2fnuz"])
def test_underflow_is_counted_as_torch_would_count_it(source, dtype):
    values = torch.cat([torch.logspace(-12, 0, 70_000), -torch.logspace(-12, 0, 9), torch.zeros(5)])
    values = values.to(source)
    lost = int(((values.to(getattr(torch, dtype)).float() == 0) & (values != 0)).sum())
    report = ptfile.convert({"v": values}, "out.pt", dtype=dtype)
    (change,) = [change for change in report.changes if change.kind == "underflow"]
    assert change.name == "v" and change.detail.startswith(f"{lost:,} values")


def test_underflow_is_a_line_of_the_report_and_no_warning():
    torch.save({"w": torch.full((4,), 1e-12)}, "a.pt")
    said = run("convert", "a.pt", "b.pt", "--dtype", "f16")[1]
    assert "underflow: w: 4 values" in said and "warning" not in said
    ptfile.save(torch.load("a.pt"), "c.pt", dtype="float16")
    assert not torch.load("c.pt")["w"].any()


@pytest.mark.parametrize("target", ["out.pt", "out.safetensors", "out.npz", "deep/out/"])
@pytest.mark.parametrize("write", [ptfile.convert, ptfile.save])
def test_an_overflow_is_refused_with_nothing_written(write, target):
    tree = {"a": torch.ones(2), "w": torch.tensor([1.0, 3e5])}
    with pytest.raises(ptfile.UnsupportedError, match=r"'w'.*too large.*bfloat16.*keep_dtype"):
        write(tree, target, dtype="float16")
    assert os.listdir() == []
    write(tree, target, dtype="float16", accept="overflow")
    assert ptfile.load(target)["w"].tolist() == [1, np.inf]


@pytest.mark.parametrize(
    ("value", "wider"), [(3e5, "bfloat16"), (np.finfo("f4").min, "float32"), (1e300, "float64")]
)
def test_the_type_that_an_overflow_advises_holds_the_values(value, wider):
    tree = {"w": np.array([value, np.inf], "f8")}
    with pytest.raises(ptfile.UnsupportedError, match=f'use dtype="{wider}"'):
        ptfile.convert(tree, "a.pt", dtype="float16")
    ptfile.convert(tree, "a.pt", dtype=wider)
    assert torch.load("a.pt")["w"][0].isfinite()


def trained_layer():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    (model(torch.randn(8, 4)).square().mean() * 1e-3).backward()
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize(("new", "kept"), [("float16", "float32"), ("bfloat16", "bfloat16")])
def test_an_optimizers_state_takes_only_a_dtype_of_its_own_range(new, kept):
    model, optimizer = trained_layer()
    torch.save({"model": model.state_dict(), "adam": optimizer.state_dict()}, "a.pt")
    ptfile.convert("a.pt", "flat.safetensors")  # which loses the param_groups
    wanted = optimizer.state[model.weight]["exp_avg_sq"].to(getattr(torch, kept))
    for source in ("a.pt", "flat.safetensors"):
        found = ptfile.flatten(ptfile.load(source, dtype=new, framework="torch"))
        assert found["model.weight"].dtype == getattr(torch, new)
        torch.testing.assert_close(found["adam.state.0.exp_avg_sq"], wanted, rtol=0, atol=0)


def test_the_weights_that_a_pickled_optimizer_holds_are_cast():
    model, optimizer = trained_layer()
    torch.save({"model": model, "optimizer": optimizer}, "a.pt")
    with quiet():
        ptfile.convert("a.pt", "b.pt", objects="keep", dtype="float16")
    model, optimizer = torch.load("b.pt", weights_only=False).values()
    assert model.weight.dtype == torch.float16
    assert optimizer.state[model.weight]["exp_avg_sq"].dtype == torch.float32


def test_keep_dtype_spares_what_it_names_and_must_name_something():
    torch.save(
        {"model": {"w": floats(2), "norm": floats(2)}, "optimizer": {"m": floats(2)}}, "a.pt"
    )
    sparing = ["--keep-dtype", "optimizer", "--keep-dtype", "*.norm"]
    assert "2 spared" in run("convert", "a.pt", "b.pt", "--dtype", "float16", *sparing)[1]
    assert [t.dtype for t in ptfile.open("b.pt").values()] == ["float16", "float32", "float32"]
    with pytest.raises(ptfile.UsageError, match="keep_dtype 'nrom' matches nothing"):
        ptfile.convert("a.pt", "c.pt", dtype="float16", keep_dtype="nrom")
    with pytest.raises(ptfile.UsageError, match="give both"):
        ptfile.convert("a.pt", "c.pt", keep_dtype="optimizer")


@pytest.mark.parametrize("old", ["float64", "float32", "float16"])
def test_an_infinity_is_reported_where_the_new_type_has_none(old):
    tree = {"mask": np.array([0, -np.inf, -np.inf, 1000], old)}
    convert = partial(ptfile.convert, accept="overflow")
    details = {
        new: [
            c.detail for c in convert(tree, f"{new}.pt", dtype=new).changes if c.kind == "overflow"
        ]
        for new in ("float8_e4m3fn", "float8_e5m2")
    }
    assert details["float8_e4m3fn"][-2:] == [
        "1 finite value is too large for float8_e4m3fn",
        "2 values are infinite, which float8_e4m3fn cannot hold",
    ]
    assert not any("infinite" in detail for detail in details["float8_e5m2"])
