"""A quantized model's layers stay whole, and its config stays true, through shards and edits."""

import json
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ptfile
from ptfile.tensors.base import Tensor
from tests.models.quantizing import (
    LAYER,
    assert_decodes,
    describe_compressed,
    make_awq,
    make_block_fp8,
    make_fp8,
    make_gptq,
    make_nf4,
    make_scales,
    write,
)
from tests.support import run
from tests.webserver import WebServer

FP8, GPTQ, NF4, ONE = make_block_fp8(), make_gptq(4), make_nf4(), make_scales(1)
MODEL, WEIGHT, DENSE = Path("q"), f"{LAYER}.weight", {"weight": make_scales(4, 4)}


def test_mistrals_own_config_loses_the_quantizer_and_the_other_weights_give_the_dtype():
    norm = {"norm.weight": np.ones(4, ml_dtypes.bfloat16)}
    write(MODEL, {"weight": make_fp8(4, 4), "qscale_weight": ONE}, others=norm)
    (MODEL / "model.safetensors").rename(MODEL / "consolidated.safetensors")
    params = {"dim": 4, "quantization": {"qformat_weight": "fp8_e4m3"}}
    (MODEL / "params.json").write_text(json.dumps(params))
    report = ptfile.convert(MODEL, "out/", densify=True)
    assert json.loads(Path("out/params.json").read_text()) == {"dim": 4}
    assert [tensor.dtype for tensor in report.tensors] == ["bfloat16"] * 2


def test_a_quantizer_deep_in_a_config_is_read_and_removed():
    write(MODEL, FP8[0], config={"thinker": {"text": {"quantization_config": FP8[1]}}})
    ptfile.convert(MODEL, "out/", densify=True)
    assert "quant" not in Path("out/config.json").read_text()


def test_a_nested_gpt2_gets_its_conv1d_layers_back():
    layer = "decoder.transformer.h.0.attn.c_proj"
    write(MODEL, NF4[0], layer=layer, config={"decoder": {"model_type": "gpt2"}})
    assert_decodes(MODEL, NF4[2].T, f"{layer}.weight")


def test_a_dense_module_keeps_its_own_scale():
    write(MODEL, *FP8[:2], others={"gate.weight": make_scales(4, 4), "gate.output_scale": ONE})
    assert "gate.output_scale" in ptfile.load(MODEL, densify=True)


def test_a_plain_cast_to_fp8_is_not_taken_for_quantized():
    norms = {"key_norm.scale": make_fp8(4), "ln.scale": make_fp8(4), "ln.bias": make_fp8(4)}
    write(MODEL, {"weight": make_fp8(4, 4)}, others=norms)
    dense = ptfile.load(MODEL, densify=True, dtype="float32")
    assert [array.dtype for array in dense.values()] == ["float32"] * 4


def test_comfyui_may_scale_a_wide_weight():
    write(MODEL, DENSE | {"scale_weight": ONE}, others={"scaled_fp8": make_fp8(2)})
    assert_decodes(MODEL, DENSE["weight"] * ONE)


def test_a_decoded_weight_is_rounded_once_to_the_dtype_of_an_array():
    write(MODEL, *FP8[:2], config={"dtype": "bfloat16"})
    with ptfile.open(MODEL, densify=True) as dense:
        np.testing.assert_array_equal(dense[WEIGHT].numpy("float32"), FP8[2])


@pytest.mark.parametrize(
    "layer",
    [GPTQ, NF4, make_block_fp8("scale"), ({"weight": make_fp8(4, 4), "scale_weight": ONE}, None)],
)
def test_a_shard_with_a_part_of_a_layer_is_not_decoded(layer):
    write(MODEL, *layer[:2], others={"norm.weight": make_scales(4)})
    ptfile.convert(MODEL, "out/", max_shard_size=1)
    files = json.loads(Path("out/model.safetensors.index.json").read_text())["weight_map"]
    assert list(ptfile.load(f"out/{files.pop('norm.weight')}", densify=True)) == ["norm.weight"]
    for file in files.values():
        with pytest.raises(ptfile.UnsupportedError, match="another shard"):
            ptfile.load(f"out/{file}", densify=True)


def test_sharding_keeps_a_layer_whole_where_it_fits():
    write(MODEL, NF4[0], others={f"b.{part}": value for part, value in NF4[0].items()})
    ptfile.convert(MODEL, "out/", max_shard_size=400)
    shards = [ptfile.load(path, densify=True) for path in Path("out").glob("*.safetensors")]
    assert sorted(map(list, shards)) == [["b.weight"], [WEIGHT]]


@pytest.mark.parametrize(
    "edit",
    [
        {"include": "*.weight"},
        {"transpose": "*.weight"},
        {"transpose": "*_inv"},
        {"rename": "up_proj.weight$=up.weight"},
    ],
    ids=str,
)
def test_an_edit_may_not_part_codes_from_their_scales(edit):
    write(MODEL, *FP8[:2])
    with pytest.raises(ptfile.UnsupportedError, match="densify"):
        ptfile.convert(MODEL, "out.safetensors", **edit)
    assert ptfile.convert(MODEL, "out.safetensors", accept="incomplete", **edit).ok


@pytest.mark.parametrize(
    "edit",
    [{"include": "*_inv"}, {"exclude": "b.*"}, {"transpose": "*"}, {"rename": "up_=u"}],
    ids=str,
)
def test_an_edit_may_take_scales_alone_or_whole_layers(edit):
    write(MODEL, *FP8[:2], others={f"b.{part}": value for part, value in FP8[0].items()})
    assert ptfile.convert(MODEL, "out.safetensors", **edit).ok


@pytest.mark.parametrize(
    ("parts", "settings", "finding"),
    [
        (DENSE, GPTQ[1], "weights are dense"),
        (GPTQ[0], None, "names no quantizer"),
        (NF4[0], None, "names no quantizer"),
        (GPTQ[0], make_awq()[1], "does not fit"),
        (GPTQ[0], GPTQ[1] | {"sym": True}, "does not fit"),
        (GPTQ[0], GPTQ[1], None),
        (GPTQ[0], GPTQ[1] | {"checkpoint_format": "marlin"}, None),
        (DENSE, {"quant_method": "bitnet"}, None),
        (DENSE, describe_compressed("dense", num_bits=8), None),
        ({"weight": make_fp8(4, 4)}, None, None),
    ],
)
def test_verify_finds_where_config_and_weights_disagree(parts, settings, finding):
    problems = ptfile.verify(write(MODEL, parts, settings, config={"dtype": "float32"})).problems
    assert [finding in str(problem) for problem in problems] == ([True] if finding else [])


def test_a_dense_file_is_not_written_beside_a_config_that_names_a_quantizer():
    (write(MODEL, *GPTQ[:2]) / "model.safetensors").unlink()
    with pytest.raises(ptfile.UnsupportedError, match="names the quantizer"):
        ptfile.save({WEIGHT: GPTQ[2]}, MODEL / "model.safetensors")


def test_the_settings_of_remote_layers_are_fetched_side_by_side(monkeypatch):
    write(MODEL, NF4[0], others={f"b.{part}": value for part, value in NF4[0].items()})
    both, read = threading.Barrier(2, timeout=10), Tensor.numpy

    def read_together(tensor):
        if tensor.storage and tensor.storage.source.remote:
            both.wait()
        return read(tensor)

    monkeypatch.setattr(Tensor, "numpy", read_together)
    with (
        WebServer(".") as server,
        ptfile.open(f"{server.url}/q/model.safetensors", densify=True) as dense,
    ):
        assert set(dense) == {"b.weight", WEIGHT}


def test_the_stored_view_points_to_densify():
    write(MODEL, *GPTQ[:2])
    assert "--densify" in run("ls", "q")[1]
    assert "--densify" in run("convert", "q", "out.pt", "--dtype", "bf16")[1]
    with ptfile.open(MODEL) as stored, pytest.raises(KeyError, match="densify=True"):
        stored[WEIGHT]
    with pytest.raises(KeyError, match="densify=True"):
        ptfile.open(MODEL, key=WEIGHT)
