"""`diff`: what counts as a difference, and what does not."""

import argparse
import enum
import math
import pickle

import numpy as np
import pytest
import torch

import ptfile
from ptfile.tensors import runs
from tests.oracle import saved
from tests.support import STATE, flipped, quiet, run, written

W = torch.ones(2)


class Role(enum.Enum):
    ACTOR = 1
    CRITIC = 2


class Adam:
    def __init__(self):
        self.lr = 1


class Sgd(Adam):
    pass


def hung(**attributes):
    tensor = torch.ones(2)
    vars(tensor).update(attributes)
    return tensor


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


def test_entries_under_object_keys_are_paired_by_key():
    a = saved({Role.ACTOR: W, Role.CRITIC: W * 2})
    assert ptfile.diff(a, saved({Role.CRITIC: W * 2, Role.ACTOR: W})).ok
    swapped = ptfile.diff(a, saved({Role.CRITIC: W, Role.ACTOR: W * 2}))
    assert [row.name for row in swapped.changed] == ["Role(1)", "Role(2)"]
    other = ptfile.diff(saved({Role.ACTOR: W}), saved({Role.CRITIC: W}))
    assert (other.removed, other.added) == (("Role(1)",), ("Role(2)",))


def per_channel(values, scale):
    scales, zeros = torch.tensor([scale, 1.0]), torch.zeros(2, dtype=torch.long)
    return torch.quantize_per_channel(values, scales, zeros, 0, torch.qint8)


def per_tensor(values, scale, zero=0):
    return torch.quantize_per_tensor(values, scale, zero, torch.qint8)


UNLIKE = {
    "classes": lambda: (Adam(), Sgd()),
    "classes in a list": lambda: ([Adam()], [Sgd()]),
    "attributes": lambda: (hung(scale=2), hung(scale=3)),
    "units": lambda: (np.timedelta64(5, "s"), np.timedelta64(5, "h")),
    "widths": lambda: (np.float32(1), np.float64(1)),
    "nan": lambda: ([math.nan], ["NaN"]),
    "bytes": lambda: ([b"a"], ["a"]),
    "truth": lambda: ([1], [True]),
    "keys": lambda: ({1: "cat"}, {"1": "cat"}),
    "enum keys": lambda: ({Role.ACTOR: 1, Role.CRITIC: 2}, {Role.CRITIC: 1, Role.ACTOR: 2}),
    "integers": lambda: (per_tensor(W, 0.5), per_tensor(W, 0.25)),
    "zero points": lambda: (per_tensor(W, 0.5), per_tensor(W, 0.5, 3)),
    "scales": lambda: (per_tensor(W * 0, 0.5), per_tensor(W * 0, 0.25)),
    "channel scales": lambda: (per_channel(W * 0, 0.5), per_channel(W * 0, 0.25)),
}


@pytest.mark.parametrize("kind", UNLIKE)
def test_what_is_stored_differently_differs_yet_equals_its_sanitised_copy(kind):
    with quiet():
        a, b = (saved({"w": W, "x": value}) for value in UNLIKE[kind]())
        assert not ptfile.diff(a, b).ok
        assert ptfile.diff(a, b, exclude="x").ok
        assert ptfile.diff(a, a).ok
        ptfile.convert(a, "clean.pt")
        assert ptfile.diff(a, "clean.pt").ok and ptfile.diff("clean.pt", a).ok


def test_metadata_counts_when_both_files_have_it():
    one, two = (written(STATE, "safetensors", metadata={"step": n}) for n in "12")
    assert [value.name for value in ptfile.diff(one, two).values] == ["__metadata__.step"]
    assert ptfile.diff(one, written(STATE, "safetensors")).ok
    assert ptfile.diff(one, written()).ok


def test_shared_and_deep_values_are_compared_within_the_limits():
    def doubling(leaf):
        node = {"leaf": leaf}
        for _ in range(28):
            node = {"l": node, "r": argparse.Namespace(n=node)}
        return pickle.dumps({"w": np.ones(1), "values": node})

    assert ptfile.diff(doubling(1), doubling(1)).ok
    assert not ptfile.diff(doubling(1), doubling(2)).ok
    deep = [{"x": 1}, {"x": 2}]
    for _ in range(300):
        deep = [[side] for side in deep]
    assert not ptfile.diff(written(deep[0]), written(deep[1])).ok
    shared = {"lr": 1}
    assert ptfile.diff({"a": shared, "b": shared}, {"a": {"lr": 1}, "b": {"lr": 1}}).ok


def small_tensors(seed):
    """Every third is the same for any seed, and a few cannot be read in a run."""
    random, tree = torch.Generator().manual_seed(seed), {}
    dtypes = (torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64)
    for i in range(60):
        values = 9 * torch.randn(3, 1 + i % 4, generator=random) if i % 3 else torch.ones(2)
        tree[f"w{i}"] = values.to(dtypes[i % 5])
    tree["w10"] = tree["w10"].t()
    tree["w20"] = tree["w20"].to_sparse()
    tree["w25"] = torch.quantize_per_tensor(tree["w25"], 0.5, 0, torch.qint8)
    tree["w35"] = tree["w35"].half() if seed else tree["w35"]
    tree["w40"] = torch.ones(2 + seed)
    return tree | {"tied": tree["w1"], "large": torch.full((1 << 16,), seed), "none": torch.ones(0)}


@pytest.mark.parametrize("options", [{}, {"atol": 5, "ignore_dtype": True}])
def test_runs_of_small_tensors_give_the_report_of_single_ones(options, monkeypatch):
    with quiet():
        old, new = small_tensors(0), small_tensors(1)
    sides, read_run, counts = (saved(old), saved(new)), runs.read_run, []

    def counted(*args):
        counts.append(len(found := read_run(*args)))
        return found

    monkeypatch.setattr(runs, "read_run", counted)
    fast = ptfile.diff(*sides, unchanged=True, **options)
    assert sum(counts) > 100
    row = next(row for row in fast.changed if row.name == "w5")
    assert row.max_abs == (old["w5"].double() - new["w5"]).abs().max()
    monkeypatch.setattr(runs, "_list_steps", lambda tensor, records: None)
    assert fast.to_dict() == ptfile.diff(*sides, unchanged=True, **options).to_dict()


def test_a_damaged_tensor_in_a_run_is_named():
    whole = saved({f"w{i}": torch.full((4,), 100.0 + i) for i in range(40)})
    damaged = flipped(whole, whole.index(np.full(4, 120, "<f4").tobytes()))
    with pytest.raises(ptfile.ChecksumError, match="w20"):
        ptfile.diff(whole, damaged)
