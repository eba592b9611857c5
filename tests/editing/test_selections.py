"""What a key, a filter or a rename leaves still works, and what it takes is told."""

import argparse
import json

import pytest
import torch
from omegaconf import OmegaConf

import ptfile
from tests.oracle import saved
from tests.support import quiet, run

HP = {"lr": 0.1, "m": {"d": 4, "e": 5}, "sizes": [1, 2, 3]}


def kept(tree, **options):
    with quiet():
        report = ptfile.convert(saved(tree), "out.pt", objects="keep", **options)
    return torch.load("out.pt", weights_only=False), report


def values_in(report):
    return [change.name for change in report.changes if change.kind == "value"]


@pytest.mark.parametrize(
    ("options", "left", "gone"),
    [
        ({"include": ["hp.lr", "w"]}, {"lr": 0.1}, ["hp.m", "hp.sizes"]),
        ({"include": ["hp._content.lr", "w"]}, {"lr": 0.1}, ["hp.m", "hp.sizes"]),
        ({"include": ["hp.m.d", "w"]}, {"m": {"d": 4}}, ["hp.lr", "hp.m.e", "hp.sizes"]),
        ({"exclude": "hp.m"}, {"lr": 0.1, "sizes": [1, 2, 3]}, ["hp.m"]),
        ({"exclude": "hp.sizes.[02]"}, HP | {"sizes": [None, 2]}, ["hp.sizes.0", "hp.sizes.2"]),
    ],
)
def test_a_kept_configuration_is_filtered_by_its_keys(options, left, gone):
    tree, report = kept({"w": torch.ones(2), "hp": OmegaConf.create(HP)}, **options)
    assert OmegaConf.to_container(OmegaConf.merge(tree["hp"], {"x": 1})) == left | {"x": 1}
    assert values_in(report) == gone


def test_an_include_leaves_an_object_its_bookkeeping_but_not_its_other_tensors():
    args = argparse.Namespace(lr=0.1, seed=1, _flags={"frozen": True}, _cache=torch.ones(2))
    tree, report = kept({"args": args}, include="args.lr", accept="incomplete")
    assert vars(tree["args"]) == {"lr": 0.1, "_flags": {"frozen": True}}
    assert (values_in(report), report.excluded) == (["args.seed"], ("args._cache",))


@pytest.mark.parametrize(
    ("options", "gone"),
    [
        (["--include", "model", "--include", "args"], ["ema.decay", "epoch"]),
        (["--exclude", "epoch"], ["epoch"]),
        (["--objects", "keep", "--exclude", "args.lr"], ["args.lr"]),
    ],
)
def test_the_values_that_filters_remove_are_told(options, gone):
    ema, args = {"w": torch.ones(2), "decay": 0.9}, argparse.Namespace(lr=0.1, seed=1)
    torch.save({"model": {"w": torch.ones(2)}, "ema": ema, "args": args, "epoch": 3}, "a.pt")
    out, said = run("convert", "a.pt", "b.pt", "--json", *options)
    assert [c["name"] for c in json.loads(out)["changes"] if c["kind"] == "value"] == gone
    assert all(name in said for name in gone)


def test_a_prefix_that_is_a_whole_step_takes_its_dot_along():
    tree = {"module.0.weight": torch.ones(2), "module_scale": torch.ones(1)}
    ptfile.convert(tree, "a.pt", strip_prefix="module")
    assert list(torch.load("a.pt")) == ["0.weight", "module_scale"]
    with pytest.raises(ptfile.UsageError, match=r"would become '\.0\.weight'"):
        ptfile.convert(tree, "b.pt", rename="module=")


ZERO3 = {"module": {"w": torch.empty(0)}, "param_shapes": [{"w": (2, 4)}], "step": 1}


@pytest.mark.parametrize("objects", ["plain", "keep"])
def test_placeholders_are_not_taken_out_of_their_file(objects):
    with quiet(), ptfile.open(saved(ZERO3), key="module") as checkpoint:
        for source, options in [
            (saved(ZERO3), {"key": "module"}),
            (saved(ZERO3), {"include": "module"}),
            (checkpoint, {}),
        ]:
            with pytest.raises(ptfile.UnsupportedError, match="placeholders"):
                ptfile.convert(source, "out.pt", objects=objects, **options)
        with pytest.raises(ptfile.UnsupportedError, match="placeholders"):
            ptfile.save(checkpoint, "out.pt", objects=objects)


@pytest.mark.parametrize("exclude", [None, "step"])
def test_a_kept_zero_file_keeps_its_placeholders(exclude):
    assert kept(ZERO3, exclude=exclude)[0]["module"]["w"].shape == (0,)


def test_one_empty_weight_is_no_placeholder():
    report = ptfile.convert({"bn.weight": torch.empty(0), "b": torch.ones(3)}, "a.safetensors")
    assert [tensor.shape for tensor in report.tensors] == [(0,), (3,)]
