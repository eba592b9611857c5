import argparse
import datetime
import json
import os
import sys

import numpy as np
import pytest
import safetensors
import torch

import ptfile
from ptfile.dtypes import TORCH_DTYPES
from ptfile.tensors import streaming
from tests.oracle import (
    Net,
    assert_same,
    bits,
    random_tensor,
    save_as_holes,
    saved,
    training_checkpoint,
)
from tests.support import FIXTURES, STATE, files_here, flipped, peak_megabytes, put, quiet, written

FLOATS = [name for name, dtype in TORCH_DTYPES.items() if dtype.kind == "f"]
TRAINING = training_checkpoint()
BOTH_KINDS = pytest.mark.parametrize("target", ["out.pt", "out.safetensors"])


def converted(tree, target="out.pt", **options):
    report = ptfile.convert(saved(tree), target, force=True, **options)
    return torch.load(target, weights_only=True), report


def changes(report, kind):
    return [change.name for change in report.changes if change.kind == kind]


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("torch*/*pt")), ids=lambda path: path.name)
def test_torch_accepts_the_conversion_of_every_fixture(path):
    ptfile.convert(path, "out.pt")
    found = torch.load("out.pt", weights_only=True, mmap=True)
    assert path.name == "nested.pt" or list(ptfile.flatten(found)) == list(ptfile.open(path))
    assert ptfile.scan("out.pt").weights_only


def test_sanitising_keeps_the_data_and_reports_the_changes():
    net, args = Net(), argparse.Namespace(lr=0.1, when=datetime.date(2020, 1, 2), n=np.int64(3))
    args.me = args
    found, report = converted({"model": net, "args": args, "array": np.ones(2)})
    assert_same(found["model"], net.state_dict())
    assert found["args"] == {"lr": 0.1, "when": "2020-01-02", "n": 3, "me": None}
    assert found["model"]["head.weight"].data_ptr() == found["model"]["embed.weight"].data_ptr()
    assert set(changes(report, "object")) == {"model", "args", "args.when", "args.n", "args.me"}
    assert set(changes(report, "unnamed")) == {"model.cached", "model.scratch"}
    assert bits(converted(net, all_tensors=True)[0]["cached"]) == bits(net.cached)


def test_a_flat_format_reports_values_ties_and_the_likely_model():
    _, report = converted(TRAINING, "out.safetensors")
    assert changes(report, "value") == ["epoch", "optimizer.param_groups"]
    assert (changes(report, "tie"), report.model_key) == (["state_dict.head.weight"], "state_dict")
    found, report = converted(TRAINING, "out.safetensors", key="state_dict", tied="drop")
    assert set(TRAINING["state_dict"]) - set(found) == {"head.weight"}
    assert (
        safetensors.safe_open("out.safetensors", "pt").metadata()["head.weight"] == "embed.weight"
    )
    assert report.model_key is None


def test_a_match_takes_or_removes_a_whole_subtree():
    assert list(converted(TRAINING, exclude="optimizer")[0]) == ["epoch", "state_dict"]
    found, _ = converted(
        TRAINING, include=["epoch", "state_dict.body"], exclude=["*.running_*", "*.2.*t"]
    )
    assert found["epoch"] == 3
    kept = ["body.0.weight", "body.0.bias", "body.2.bias", "body.2.num_batches_tracked"]
    assert list(ptfile.flatten(found)) == [f"state_dict.{name}" for name in kept]


def test_filtering_a_list_keeps_the_other_names_and_shared_nodes_apart():
    shared = {"a": torch.ones(1), "b": torch.ones(1)}
    found, _ = converted({"list": (shared, shared, 5)}, exclude=["list.0", "list.2"])
    assert list(ptfile.flatten(found)) == ["list.1.a", "list.1.b"]
    assert list(ptfile.flatten(converted([shared, shared], exclude="0.a")[0])) == [
        "0.b",
        "1.a",
        "1.b",
    ]


@BOTH_KINDS
def test_the_options_apply_in_order(target):
    state = {
        "module.net.0.weight": torch.randn(2, 3),
        "module.net.2.weight": torch.randn(2, 3, 4),
        "module.net.10.steps": torch.arange(3),
    }
    found, report = converted(
        {"sd": state},
        target,
        key="sd",
        strip_prefix="module.",
        rename=[r"net\.(\d+)(?=\.)=layer.\1", "weight$=kernel"],
        reindex=True,
        transpose=["*.kernel:1,2,0", "*.kernel"],
        dtype="bfloat16",
    )
    first, second, steps = state.values()
    expected = {
        "layer.0.kernel": first.t().bfloat16(),
        "layer.1.kernel": second.permute(1, 2, 0).bfloat16(),
        "layer.2.steps": steps,
    }
    assert_same(dict(sorted(found.items())), expected)
    assert [tensor.source_name for tensor in report.tensors] == list(state)


def test_in_a_torch_container_renaming_acts_on_keys_in_their_own_dict():
    state = torch.nn.DataParallel(Net()).state_dict()
    found, _ = converted({"module.x": {"sd": state}}, strip_prefix="module.", dtype="float64")
    assert list(found) == ["module.x"]
    Net().load_state_dict(found["module.x"]["sd"])
    assert found["module.x"]["sd"]._metadata["body.2"] == {"version": 2}
    assert len({found["module.x"]["sd"][f"{n}.weight"].data_ptr() for n in ("head", "embed")}) == 1


@pytest.mark.parametrize("target", FLOATS)
def test_casts_round_as_torch_does(target):
    halves = torch.arange(-(2**15), 2**15).short()
    near_ties = halves.view(torch.float16).double() * (1 + 2.0**-11 + 2.0**-30)
    sources = {name: random_tensor(name, 70_000) for name in FLOATS}
    sources |= {
        "halves": halves.view(torch.float16),
        "b": halves.clone().view(torch.bfloat16),
        "ties": near_ties,
    }
    found, _ = converted(sources, dtype=target, accept="overflow")
    for name, source in sources.items():
        expected = source.to(getattr(torch, target))
        is_number = ~expected.double().isnan()
        assert torch.equal(found[name].double().isnan(), ~is_number), name
        assert bits(found[name])[0] == target
        assert bits(found[name].double()[is_number]) == bits(expected.double()[is_number]), name


@pytest.mark.parametrize(
    ("dtype", "count"), [("float16", 2), ("float8_e4m3fn", 4), ("bfloat16", 0)]
)
def test_values_that_overflow_are_counted(dtype, count):
    values = torch.tensor([464, 465, 65519, 65520, -1e9, float("inf"), float("nan")])
    _, report = converted({"w": values}, dtype=dtype, accept="overflow")
    details = [c.detail for c in report.changes if c.kind == "overflow"]
    infinite = [f"1 value is infinite, which {dtype} cannot hold"] * ("fn" in dtype)
    assert details == [f"{count} finite values are too large for {dtype}"] * bool(count) + infinite


@BOTH_KINDS
def test_tensors_of_many_blocks(target, monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK", 256)
    monkeypatch.setattr(streaming, "BLOCK_ACROSS", 1000)
    tree = {"a": torch.randn(3, 5, 700), "b": torch.randn(900, 70).t(), "c": torch.randn(200_000)}
    assert_same(converted(tree, target, threads=3)[0], tree)
    found, _ = converted(tree, target, transpose="a:2,1,0", dtype="float16")
    assert_same(found, {n: (t.permute(2, 1, 0) if n == "a" else t).half() for n, t in tree.items()})


@pytest.mark.parametrize("format", [None, "zip"])
def test_shards_have_an_index_and_leave_other_files_alone(format):
    put("hub/config.json", b"{}")
    options = {"key": "state_dict", "max_shard_size": "100B", "format": format}
    report = ptfile.convert(saved(TRAINING), "hub", **options)
    with open(report.outputs[-1]) as file:
        index = json.load(file)
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in TRAINING["state_dict"].values())
    for name, shard in index["weight_map"].items():
        assert shard.startswith("pytorch_model-0" if format else "model-0")
        assert bits(torch.load(f"hub/{shard}")[name]) == bits(TRAINING["state_dict"][name])
    with pytest.raises(ptfile.UsageError, match="force=True"):
        ptfile.convert(saved(TRAINING), "hub", **options)
    ptfile.convert(saved(TRAINING), "hub", force=True, **options)
    assert len(os.listdir("hub")) == len(report.outputs) + 1 > 3
    assert_same(ptfile.load("hub"), TRAINING["state_dict"])


def test_keeping_objects_drops_an_optimizer_and_casts_a_module():
    net = Net().eval()
    tree = {
        "model": net,
        "args": argparse.Namespace(lr=1, seed=2),
        "optimizer": TRAINING["optimizer"],
    }
    with pytest.warns(ptfile.FileWarning, match="no safer"):
        ptfile.convert(
            saved(tree),
            "out.pt",
            objects="keep",
            exclude=["optimizer", "args.seed"],
            dtype="float64",
        )
    found = torch.load("out.pt", weights_only=False)
    assert (list(found), found["args"]) == (["model", "args"], argparse.Namespace(lr=1))
    assert found["model"].head.weight is found["model"].embed.weight
    assert type(found["model"].head.weight) is torch.nn.Parameter
    assert_same(found["model"].state_dict(), net.double().state_dict())
    assert found["model"](torch.ones(1, 3).double()).dtype == torch.float64


@BOTH_KINDS
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"key": "stat_dict"}, "nearest: 'state_dict'"),
        ({"exclude": "optimiser"}, "matches nothing; the nearest: 'optimizer'"),
        ({"include": "nope*"}, "matches nothing"),
        ({"strip_prefix": "module."}, "matches nothing"),
        ({"rename": "xyz=a"}, "matches nothing"),
        ({"rename": "(weight|bias)=w"}, "collide"),
        ({"rename": "(=a"}, "rename"),
        ({"transpose": "*.bias:1,0"}, "matches nothing"),
        ({"transpose": "*:0,0"}, "permutation"),
        ({"dtype": "int8"}, "floating"),
        ({"max_shard_size": "big"}, "5GB"),
        ({"tied": "share"}, "tied"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_is_written(options, words, target):
    with pytest.raises(ptfile.UsageError, match=words):
        ptfile.convert(saved(TRAINING), target, **options)
    assert files_here() == []


def test_a_dry_run_writes_nothing_and_knows_the_size():
    report = ptfile.convert(written(), "out.pt", dry_run=True)
    assert files_here() == []
    assert report.nbytes == ptfile.convert(written(), "out.pt").nbytes == os.path.getsize("out.pt")


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "float64"}, {"transpose": "*"}, {"max_shard_size": 30}, {"format": "npz"}],
)
def test_a_bad_checksum_stops_it_and_leaves_nothing(options):
    with pytest.raises(ptfile.ChecksumError, match=r"head\.weight"):
        ptfile.convert(flipped(written(), STATE["head.weight"]), "out", **options)
    assert files_here() == []


def test_the_checksum_of_a_storage_that_is_only_partly_used_is_checked():
    base = torch.randn(100_000)
    with pytest.raises(ptfile.ChecksumError, match="'w'"):
        ptfile.convert(flipped(saved({"w": base[10:20]}), base[15].numpy()), "out.safetensors")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_does_not_grow_with_a_tensor():
    save_as_holes({"w": torch.empty(10_000, 10_000)}, "big.pt")
    code = """import ptfile
ptfile.convert("big.pt", "/dev/null", force=True, dtype="bfloat16", transpose="w")
ptfile.convert("big.pt", "/dev/null", force=True, format="safetensors")
assert ptfile.verify("big.pt").ok and ptfile.stats("big.pt").ok and ptfile.diff("big.pt", "big.pt").ok"""
    assert peak_megabytes(code) < 150


def kept(tree, **options):
    with quiet():
        report = ptfile.convert(saved(tree), "out.pt", objects="keep", force=True, **options)
    return torch.load("out.pt", weights_only=False), report


def test_a_kept_object_with_two_paths_stays_if_either_is_included():
    net, state = Net(), {"a": torch.ones(1), "b": torch.ones(1)}
    found, _ = kept({"model": net, "ema": net, "epoch": 1}, include=["ema"])
    assert list(found) == ["ema"]
    assert_same(found["ema"].state_dict(), net.state_dict())
    assert len(kept(net, include="*.weight")[0].body) == 3
    with pytest.raises(ptfile.UnsupportedError, match=r"'model\.b' would go too"):
        kept({"model": state, "ema": state}, exclude="ema.b")
    assert list(kept({"model": state, "ema": state}, exclude="*.b")[0]["model"]) == ["a"]
    found, report = kept({"model": state, "ema": state}, exclude="ema.b", accept="incomplete")
    assert (list(found["model"]), changes(report, "tie")) == (["a"], ["model.b"])
    assert list(kept({"model": state, "ema": state}, exclude="ema")[0]["model"]) == ["a", "b"]
    with pytest.raises(ptfile.UsageError, match="same object"):
        kept(net, transpose="head.weight")


def test_a_cast_keeps_each_names_role_and_reports_the_sharing_that_it_ends():
    weight = torch.nn.Parameter(torch.ones(2, 2))
    found, report = converted(
        {"a": weight.detach(), "b": weight, "t": weight.detach().t()}, dtype="half"
    )
    assert [t.requires_grad for t in found.values()] == [False, True, False]
    assert found["a"].data_ptr() == found["b"].data_ptr()
    assert changes(report, "tie") == ["t"]


def test_names_that_collide_across_nesting_are_refused():
    with pytest.raises(ptfile.UsageError, match="collide"):
        converted({"module.a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, strip_prefix="module.")
