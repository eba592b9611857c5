"""The steps that came with version 2 of a map, against what torch makes."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import fusion

import ptfile
from ptfile.editing.maps import document, reading
from tests.editing.test_maps import a_map, arrays, assert_same, entry, mapped

NORM = ["1.weight", "1.bias", "1.running_mean", "1.running_var"]


def made(tree, sources, *steps, **options):
    newer = a_map(entry("out", sources, *steps), version=2, others="drop")
    return mapped(tree, newer, **options)[0]["out"]


def trained(*layers):
    torch.manual_seed(0)
    model = nn.Sequential(*layers).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    return model


def test_factors_offsets_sums_and_flips_have_torchs_bits():
    tree = arrays("a.0", "a.1", "a.2")
    a, b, c = map(torch.tensor, tree.values())
    found = {
        "scale": made(tree, "a.0", {"scale": 0.3}),
        "offset": made(tree, "a.0", {"offset": 1}),
        "sum": made(tree, "a.{n}", {"sum": True}),
        "flip": made(tree, "a.0", {"flip": [-1]}),
    }
    expected = {"scale": a * 0.3, "offset": a + 1, "sum": a + b + c, "flip": a.flip(-1)}
    assert_same(found, {name: tensor.numpy() for name, tensor in expected.items()})


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_a_chain_is_rounded_once(dtype):
    half = arrays("a")["a"].astype("f2")
    found = made({"a": half}, "a", {"offset": 1}, {"permute": [1, 0]}, {"scale": 0.3}, dtype=dtype)
    assert_same({"": found}, {"": ((half.astype("f4") + 1).T * 0.3).astype(dtype or "f2")})


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("layer", "axis"), [(nn.Conv2d, 0), (nn.ConvTranspose2d, 1)])
def test_a_folded_batch_norm_is_torchs(layer, axis, bias, affine):
    model = trained(layer(3, 5, 2, bias=bias), nn.BatchNorm2d(5, eps=1e-3, affine=affine))
    state, fused = model.state_dict(), fusion.fuse_conv_bn_eval(*model, transpose=bool(axis))
    of_weight = [name for name in ("0.weight", *NORM[::3]) if name in state]
    of_bias = [name for name in ("0.bias", *NORM) if name in state]
    found = made(state, of_weight, {"fold_weight": 1e-3, "axis": axis})
    np.testing.assert_allclose(found, fused.weight.detach(), rtol=3e-7)
    np.testing.assert_allclose(
        made(state, of_bias, {"fold_bias": 1e-3}), fused.bias.detach(), atol=5e-7
    )


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -2, None])
def test_a_removed_weight_norm_is_torchs(dim):
    model = trained(nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 5, 4), dim=dim))
    sources = [f"0.parametrizations.weight.original{n}" for n in (0, 1)]
    found = made(model.state_dict(), sources, {"weight_norm": dim})
    np.testing.assert_allclose(found, model[0].weight.detach(), rtol=4e-7)


def test_tensors_that_are_scaled_alike_stay_tied():
    shared = torch.ones(3)
    ptfile.save({"a": shared, "b": shared}, "in.pt")
    ptfile.convert("in.pt", "out.pt", map=a_map(entry("{*}", "{*}", {"scale": 2}), version=2))
    a, b = torch.load("out.pt").values()
    assert a.data_ptr() == b.data_ptr() and a.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("sources", "step", "message"),
    [
        ("count", {"scale": 2}, "floating tensors, not <Tensor int64"),
        ("w", {"scale": "2"}, "takes a number"),
        ("w", {"offset": float("nan")}, "takes a number"),
        ("w", {"flip": [0, -2]}, "not different axes"),
        (["w", "rows"], {"sum": True}, "one shape"),
        ("w", {"fold_weight": 0.1}, "the variance, and was given 1 tensor"),
        (["w", "rows"], {"fold_weight": 0.1, "axis": 1}, r"a value for each of \[1, 6\]"),
        (["w", "rows"], {"fold_weight": 0.1}, "negative variance"),
        (["rows", "w"], {"weight_norm": 2}, "no axis 2"),
    ],
)
def test_arithmetic_that_cannot_be_right_is_refused(sources, step, message):
    tree = arrays("w") | {"rows": -np.ones(4, "f4"), "count": np.arange(3)}
    with pytest.raises(ptfile.UsageError, match=message):
        made(tree, sources, step)


def test_a_map_has_the_oldest_version_that_has_its_steps():
    for step, version in (({"permute": [0]}, 1), ({"flip": [0]}, 2)):
        nested = entry("b", {"from": "a", "steps": [step]})
        text = document.as_text(reading.read(a_map(nested, version=2)))
        assert json.loads(text)["version"] == version
    with pytest.raises(ptfile.UsageError, match='version 1 has no "flip"; write "version": 2'):
        reading.read(a_map(nested))
