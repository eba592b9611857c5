"""`match` learns the regroupings, paddings and tiny tensors of real exporters, and no chance factor."""

import shlex

import numpy as np
import pytest
from click.testing import CliRunner
from ml_dtypes import bfloat16, float8_e4m3fn

import ptfile
from ptfile.cli import convert, match


def draw(seed, shapes):
    chance = np.random.default_rng(seed)
    drawn = {name: np.array(chance.normal(size=shape) / 8, "f4") for name, shape in shapes.items()}
    return {name: v + 1 if name.endswith("var") else v for name, v in drawn.items()}


def split_groups(t, queries):
    groups = t["qkv"].reshape(2, queries + 2, -1, 8)
    return [part.reshape(-1, 8) for part in np.split(groups, [queries, queries + 1], 1)]


def fold(t):
    factor = t["bn.weight"] / np.sqrt(t["bn.running_var"] + 1e-5)
    bias = (t["fc.bias"] - t["bn.running_mean"]) * factor + t["bn.bias"]
    return {"w": t["fc.weight"] * factor[:, None], "b": bias}


def list_fold_shapes(channels):
    vectors = ("fc.bias", "bn.weight", "bn.bias", "bn.running_mean", "bn.running_var")
    return {"fc.weight": (channels, 12)} | dict.fromkeys(vectors, (channels,))


PORTS = {
    "grouped queries, regrouped": (
        {"qkv": (48, 8)},
        lambda t: {"w": np.concatenate(split_groups(t, 4)).T.astype("f2")},
    ),
    "many queries for each key": (
        {"qkv": (72, 8)},
        lambda t: dict(zip("qkv", split_groups(t, 16), strict=True)),
    ),
    "a factor in a fused tensor": (
        {"qkv": (48, 8)},
        lambda t: {"w": np.concatenate([t["qkv"][:16] / 4, t["qkv"][16:]])},
    ),
    "a padded vocabulary": (
        {"wte": (50, 8)},
        lambda t: {"w": np.pad(t["wte"], [(0, 14), (0, 0)]).T},
    ),
    "zeros for the bias of k": (
        {"q": (8,), "v": (8,)},
        lambda t: {"b": np.concatenate([t["q"], np.zeros(8, "f4"), t["v"]])},
    ),
    "a fold of one channel": (list_fold_shapes(1), fold),
    "a fold of two channels": (list_fold_shapes(2), fold),
    "a BatchNorm as a factor": (
        list_fold_shapes(8),
        lambda t: {"a": t["bn.weight"] / np.sqrt(t["bn.running_var"] + 1e-5)},
    ),
    "a bias of two, split": ({"bias": (2,)}, lambda t: {"a": t["bias"][:1], "b": t["bias"][1:]}),
    "a logit scale": ({"logit_scale": ()}, lambda t: {"s": np.array(np.exp(t["logit_scale"]))}),
}


def apply_map(tree):
    ptfile.save(tree, "other.safetensors")
    return ptfile.load("other.safetensors", map="map.json")


@pytest.mark.parametrize("name", PORTS)
def test_the_map_converts_another_checkpoint(name):
    shapes, port = PORTS[name]
    assert ptfile.match(draw(0, shapes), port(draw(0, shapes)), write="map.json").ok
    made, expected = apply_map(draw(1, shapes)), port(draw(1, shapes))
    assert made.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(made[key], value, rtol=1e-5, strict=True)


def test_a_bias_that_is_too_small_to_show_is_folded_too():
    old, other = (draw(seed, list_fold_shapes(8)) for seed in (0, 1))
    old["fc.bias"] *= 1e-8
    folded = fold(old)
    assert ptfile.match(old, {"w": folded["w"], "bn.beta": folded["b"]}, write="map.json").ok
    np.testing.assert_allclose(apply_map(other)["bn.beta"], fold(other)["b"], rtol=1e-5)


def test_a_term_that_rounding_hides_makes_a_guess():
    old = draw(0, {"rnn.bias_ih": (32,), "rnn.bias_hh": (32,)})
    old["rnn.bias_hh"] *= 1e-8
    report = ptfile.match(old, {"b": (old["rnn.bias_ih"] + old["rnn.bias_hh"]).astype("f2")})
    assert [origin.status for origin in report.tensors] == ["ambiguous"]


def test_a_fold_that_was_calculated_in_float16_is_found():
    old = draw(0, list_fold_shapes(8))
    assert ptfile.match(old, fold({name: value.astype("f2") for name, value in old.items()})).ok


@pytest.mark.parametrize("seed", range(3, 7))
def test_a_spectral_norm_is_no_constant_factor_even_in_bfloat16(seed):
    old = draw(seed, {"w": (8, 16)})
    assert not ptfile.match(
        old, {"k": (old["w"] / np.linalg.norm(old["w"], 2)).astype(bfloat16)}
    ).ok


def test_an_order_that_comes_from_the_weights_is_not_learnt():
    old = draw(0, {"w": (32, 8)})
    assert not ptfile.match(old, {"k": old["w"][np.argsort(old["w"][:, 0])]}).ok


def test_a_head_that_is_called_an_embedding_is_not_crossed_with_the_real_one():
    table = draw(0, {"w": (40, 8)})["w"]
    old = {"embed.weight": table, "lm_head.weight": table.copy()}
    assert ptfile.match(old, {"table": table, "output_embedding": table}, write="map.json").ok
    with pytest.raises(ptfile.Error, match="differs from"):
        apply_map(draw(1, dict.fromkeys(old, (40, 8))))


@pytest.mark.parametrize("step", [{"pad": [1]}, {"pad": [0, 1], "axis": 2}, {"pad": [0, 1 << 40]}])
def test_an_impossible_padding_is_refused(step):
    ptfile.save(draw(0, {"w": (4, 4)}), "a.safetensors")
    entry = {"to": "k", "from": "w", "steps": [step]}
    with pytest.raises(ptfile.UsageError, match="pad"):
        ptfile.load("a.safetensors", map={"version": 2, "tensors": [entry]})


def test_the_printed_command_decodes_a_quantized_source():
    weight = draw(0, {"w": (32, 32)})["w"]
    scale = np.array(np.abs(weight).max() / 448, "f4")
    codes = (weight / scale).astype(float8_e4m3fn)
    ptfile.save({"fc.weight": codes, "fc.weight_scale": scale}, "a.safetensors")
    ptfile.save({"kernel": weight.T}, "b.safetensors")
    shown = CliRunner().invoke(
        match.command, ["a.safetensors", "b.safetensors", "--write", "m.json"]
    )
    assert (
        CliRunner()
        .invoke(convert.command, shlex.split(shown.stdout.splitlines()[-1])[2:])
        .exit_code
        == 0
    )
    np.testing.assert_allclose(ptfile.load("converted.safetensors")["kernel"], weight.T, atol=0.02)
