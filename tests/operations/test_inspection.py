"""info, show, stats, diff, and the notebook view."""

import argparse
import dataclasses
import json
import math
import pickle

import numpy as np
import pytest
import torch

import ptfile
from ptfile.tensors import streaming
from tests.oracle import Net, saved, training_checkpoint
from tests.support import STATE, run, written

TRAINING = training_checkpoint()


def test_info_counts_ties_once_and_finds_the_model():
    report = ptfile.info(saved(TRAINING | {"slice": torch.zeros(100)[:10]}))
    net = Net()
    parameters = sum(t.numel() for t in (*net.parameters(), *net.body.buffers()))
    assert (report.format, report.model_key, report.unused_bytes) == ("zip", "state_dict", 360)
    assert report.by_key["state_dict"].parameters == parameters
    assert report.ties == (("state_dict.embed.weight", "state_dict.head.weight"),)
    assert report.by_dtype["int64"].nbytes == 8
    assert "pickle protocol 2" in report.writer
    assert ptfile.info(saved(net)).unnamed.tensors == 2
    assert ptfile.info(saved(net.state_dict())).model_key is None


def test_show_folds_like_layers_and_stops_at_its_depth():
    state = {f"layers.{i}.{name}": torch.zeros(2 + (i == 11)) for i in range(12) for name in "ab"}
    data = saved({"sd": state, "step": torch.tensor(5), "name": "a\x1b"})
    assert str(ptfile.show(data)).splitlines() == [
        "25 tensors, 208 B",
        "├─ sd: 24 tensors, 200 B",
        "│  └─ layers: 24 tensors, 200 B",
        "│     ├─ 0..10 (11 x): 2 tensors, 16 B",
        "│     └─ 11: 2 tensors, 24 B",
        "├─ step: int64[] = 5",
        "└─ name: 'a\\x1b'",
    ]


def test_show_gives_a_subtree_as_json_and_a_tensors_corner():
    args = argparse.Namespace(lr=float("inf"), sizes=(1, 2), init=torch.zeros(3))
    data = saved({"args": args, "w": torch.arange(100.0).reshape(10, 10).bfloat16()})
    assert ptfile.show(data, "args").value == {
        "lr": "Infinity",
        "sizes": [1, 2],
        "init": {"dtype": "float32", "shape": [3]},
    }
    assert ptfile.show(data, "args.sizes").text == "(1, 2)"
    assert ptfile.show(data, "w").value["corner"][3] == [30, 31, 32, 33, 34]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_stats_agree_with_torch_in_float64(monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK", 100_000)
    torch.manual_seed(0)
    odd = torch.randn(100_000)
    odd[[5, 70_000]], odd[9], odd[10:20] = math.nan, -math.inf, 0
    tree = {
        "odd": odd,
        "bfloat16": torch.ones(70_000).bfloat16(),
        "offset": torch.randn(50_000).double() + 1e9,
        "float8": torch.randn(30, 40).to(torch.float8_e4m3fn).t(),
        "int": torch.arange(-5, 9),
        "bool": torch.rand(50) > 0.5,
        "expanded": torch.randn(3, 1).expand(3, 50),
        "sparse": torch.sparse_coo_tensor([[1, 1, 4]], [2.0, 3.0, -1.0], (9,)),
        "quantized": torch.quantize_per_tensor(torch.randn(9), 0.1, 3, torch.qint8),
    }
    report = ptfile.stats(saved(tree | {"meta": torch.empty(2, device="meta")}), threads=2)
    assert (report.ok, report.skipped) == (False, ("meta",))
    for row, tensor in zip(report.tensors, tree.values(), strict=True):
        x = (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).double()
        finite = x[x.isfinite()]
        expected = [
            f(finite).item() for f in (torch.min, torch.max, torch.mean, torch.std, torch.norm)
        ]
        assert [row.min, row.max, row.mean, row.std, row.norm] == pytest.approx(expected, rel=1e-7)
        assert (row.zeros, row.nan, row.inf) == ((x == 0).sum(), x.isnan().sum(), x.isinf().sum())


def test_stats_of_nothing_and_their_order():
    tree = {
        "empty": np.zeros(0),
        "one": np.array(2.0),
        "ramp": np.arange(80.0),
        "inf": np.array([np.inf]),
    }
    report = ptfile.stats(written(tree), sort="max")
    assert [(row.name, row.max, row.std is None) for row in report.tensors] == [
        ("ramp", 79, False),
        ("one", 2, True),
        ("empty", None, True),
        ("inf", None, True),
    ]
    assert report.ok
    assert report.tensors[0].histogram == (10,) * 8


def test_diff_lists_each_kind_of_difference_and_nothing_else():
    nan = np.array([np.nan, np.inf, 1])
    same = {"nan": nan, "cfg": {"name": "x", "loss": math.nan}}
    a = same | {
        "gone": nan,
        "shape": np.zeros(2),
        "dtype": np.ones(2, "f4"),
        "moved": np.array([1.0, 4.0]),
        "big": np.array([2**62]),
        "lr": 0.1,
    }
    b = same | {
        "new": nan,
        "shape": np.zeros(3),
        "dtype": np.ones(2, "f2"),
        "moved": np.array([1.5, 5.0]),
        "big": np.array([2**62 + 1]),
        "lr": 0.2,
    }
    report = ptfile.diff(written(a), written(b, "legacy"))
    assert (report.ok, report.added, report.removed) == (False, ("new",), ("gone",))
    found = [(c.name, c.differing, c.max_abs, c.max_rel) for c in report.changed]
    assert found == [
        ("shape", None, None, None),
        ("dtype", 0, 0, 0),
        ("moved", 2, 1, 0.5 / 1.5),
        ("big", 1, 1, 2.0**-62),
    ]
    assert [(value.name, value.a, value.b) for value in report.values] == [("lr", 0.1, 0.2)]


def test_diff_tolerances_keys_and_prefixes():
    nudged = written(
        {name: a * 1.01 if a.dtype == "f4" else a for name, a in STATE.items()}, "safetensors"
    )
    nested = written({"sd": STATE})
    assert not ptfile.diff(nested, nudged, key_a="sd", atol=0.01).ok
    assert ptfile.diff(nested, nudged, key_a="sd", rtol=0.011).ok
    assert ptfile.diff(nested, nudged, key_a="sd", exclude="stem").ok
    report = ptfile.diff(written({f"module.{name}": a for name, a in STATE.items()}), nudged)
    assert (report.prefixes, report.added, [c.name for c in report.changed]) == (
        ("module.", ""),
        (),
        ["stem.weight"],
    )
    assert (
        ptfile.diff(written(np.array([np.nan])), written(np.array([1.0])), atol=9)
        .changed[0]
        .max_abs
        == math.inf
    )


@pytest.mark.parametrize("operation", ["info", "show", "stats", "verify", "scan"])
def test_reports_are_frozen_picklable_and_strict(operation):
    report = getattr(ptfile, operation)(written(STATE | {"loss": math.nan}))
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["ok"] is True
    assert pickle.loads(pickle.dumps(report)).to_dict() == report.to_dict()
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.file = "other"


def test_the_notebook_view_is_escaped_and_stays_small():
    tree = {f"x{i}.y{j}": STATE["norm.steps"] for i in range(250) for j in range(200)}
    with ptfile.open(written({"<script>": "<img src=x>", "many": tree})) as checkpoint:
        page = checkpoint._repr_html_()
        assert checkpoint._ipython_key_completions_() == list(checkpoint)
    assert "&lt;script&gt;" in page and "<script" not in page and "<img" not in page
    assert "int64[3]" in page and "50,000 tensors" in page
    assert len(page) < 500_000


def test_diff_is_not_fooled_by_names_or_by_values_that_look_alike():
    for a, b in (
        ({"a.b": 1, "a": {"b": 2}}, {"a.b": 7, "a": {"b": 2}}),
        ({"x": math.nan}, {"x": "NaN"}),
        ({"x": 1}, {"x": True}),
    ):
        assert not ptfile.diff(written(a), written(b)).ok
    both = {"submodule.x": np.ones(1)}
    report = ptfile.diff(
        written({f"module.{n}": a for n, a in STATE.items()} | both), written(STATE | both)
    )
    assert (report.compared, report.added, report.removed) == (4, (), ())


def test_diff_ranks_changes_by_norm_and_lists_what_was_frozen():
    old = {name: np.linspace(1, 2, 100, dtype="f4") for name in ("frozen", "spike", "drift")}
    new = old | {
        "spike": old["spike"] + np.eye(1, 100, dtype="f4")[0],
        "drift": old["drift"] * 1.25,
    }
    ptfile.save(old, "a.pt"), ptfile.save(new, "b.pt")
    report = ptfile.diff("a.pt", "b.pt", sort="rel_norm", unchanged=True)
    assert [(t.name, t.rel_norm) for t in report.changed] == [
        ("drift", pytest.approx(0.2)),
        ("spike", pytest.approx(1 / np.linalg.norm(new["spike"]))),
    ]
    assert report.unchanged == ("frozen",)
    assert run("diff", "a.pt", "b.pt", "--unchanged", status=1)[0].startswith("= frozen\n")


def test_diff_can_ignore_dtypes_or_values():
    tree = {"w": np.linspace(1, 2, 100, dtype="f4"), "epoch": 1}
    ptfile.save(tree, "a.pt"), ptfile.save(tree, "half.pt", dtype="float16")
    assert not ptfile.diff("a.pt", "half.pt", atol=1e-3).ok
    assert ptfile.diff("a.pt", "half.pt", atol=1e-3, ignore_dtype=True).ok
    assert not ptfile.diff("a.pt", "half.pt", ignore_dtype=True).ok
    unreadable = {"w": ptfile.lazy.call(pytest.fail, shape=(100,), dtype="float32"), "epoch": 2}
    assert ptfile.diff("a.pt", unreadable, shapes=True).ok
    assert not ptfile.diff("half.pt", unreadable, shapes=True).ok
    assert ptfile.diff("half.pt", unreadable, shapes=True, ignore_dtype=True).ok


def test_diff_points_to_match_when_the_names_differ():
    ptfile.save({"w": np.ones(2)}, "a.pt"), ptfile.save({"kernel": np.ones(2)}, "b c.pt")
    assert "ptfile match a.pt 'b c.pt'" in run("diff", "a.pt", "b c.pt", status=1)[1]


def test_diff_tells_large_signed_and_unsigned_neighbours_apart():
    sides = {"n": np.array([2**53 + 1, -1], "i8")}, {"n": np.array([2**53, 2**64 - 1], "u8")}
    assert ptfile.diff(*sides, ignore_dtype=True).changed[0].differing == 2


def test_in_a_run_a_pattern_need_match_in_only_one_file():
    ptfile.save({"w": np.ones(2), "mask": np.full(2, -np.inf)}, "model.pt")
    ptfile.save({"moment": np.ones(2)}, "optimizer.pt")
    files = ["stats", "model.pt", "optimizer.pt", "--fail-on=inf"]
    assert "no NaN or Inf in the 2 files" in run(*files, "--exclude=mask")[0]
    assert "first Inf: model.pt" in run(*files, "--include=mask", status=1)[0]
    assert "matches nothing in any file" in run(*files, "--include=typo", status=2)[1]
