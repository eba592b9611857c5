"""What `scan`, `verify`, `diff` and `stats` conclude can be relied on."""

import argparse
import enum
import gzip
import io
import lzma
import math
import os
import pickle
import shutil
import subprocess
import sys
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch

import ptfile
from tests.support import STATE, put, quiet, run, written, zipped

NAMES_SYSTEM = b"\x80\x02cos\nsystem\n."  # names it, and calls nothing
W = torch.ones(2)


class Role(enum.Enum):
    ACTOR = 1
    CRITIC = 2


class Adam:
    def __init__(self):
        self.lr = 1


class Sgd(Adam):
    pass


def saved(tree):
    buffer = io.BytesIO()
    torch.save(tree, buffer)
    return buffer.getvalue()


def hung(**attributes):
    tensor = torch.ones(2)
    vars(tensor).update(attributes)
    return tensor


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("model.pkl", NAMES_SYSTEM),
        ("deep/MODEL.PT", NAMES_SYSTEM),
        ("notes.txt", NAMES_SYSTEM),
        ("._notes", NAMES_SYSTEM),
        ("unmarked", b"N0cos\nsystem\n."),
        ("packed", gzip.compress(NAMES_SYSTEM)),
        ("bundle.dat", zipped({"readme": b"hello", "inner": NAMES_SYSTEM})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_recursive_scan_finds_a_pickle_under_any_name(name, data):
    put("d/good.pt", written())
    put(f"d/{name}", data)
    assert "os.system" in run("scan", "-r", "d", status=1)[0]


def test_a_recursive_scan_finds_a_pickle_in_an_unzipped_checkpoint_and_in_a_store():
    ptfile.save(STATE, "a.pt")
    shutil.unpack_archive("a.pt", "d", "zip")
    run("scan", "-r", "d")
    put(f"d/{os.listdir('d')[0]}/extra", NAMES_SYSTEM)
    assert "os.system" in run("scan", "-r", "d", status=1)[0]
    store = pytest.importorskip("fsspec").filesystem("memory")
    store.pipe({"/verdicts/good.pt": written(), "/verdicts/other": NAMES_SYSTEM})
    assert "os.system" in run("scan", "-r", "memory://verdicts", status=1)[0]


def test_a_recursive_scan_counts_what_it_skips_and_info_finds_no_more():
    put("d/model.pt", written())
    put("d/model.pkl", pickle.dumps([1]))
    put("d/requirements.txt", b"click\nnumpy\n")
    put("d/table.csv.gz", gzip.compress(b"a,b\n1,2\n"))
    put("d/code.zip", zipped({"main.py": b"print(1)"}))
    put("d/.git/HEAD", b"ref")
    assert "skipped 4 other files" in run("scan", "-r", "d")[1]
    assert "model.pkl" not in run("info", "-r", "d")[0]


def test_only_its_exact_name_accepts_a_dangerous_global():
    assert ptfile.scan(NAMES_SYSTEM, allow=["*", "os.*"]).dangerous == ("os.system",)
    assert ptfile.scan(NAMES_SYSTEM, allow=iter(["os.system"])).ok


def test_source_text_and_bytecode_count_as_code():
    files = [saved(torch.fx.symbolic_trace(torch.nn.Linear(1, 1)))]
    files += [pytest.importorskip(name).dumps(lambda: 1) for name in ("cloudpickle", "dill")]
    assert all(ptfile.scan(data, allow="*").has_code for data in files)
    assert not ptfile.scan(saved(torch.nn.Linear(1, 1))).has_code


@pytest.mark.skipif(os.name == "nt", reason="pipes differ")
@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("scan good.pt bad.pkl", 1),
        ("verify --json good.pt missing.pt", 2),
        ("convert good.pt - --format zip", 2),
        ("verify good.pt", 0),
    ],
)
def test_a_closed_pipe_changes_no_verdict(words, status):
    put("good.pt", written())
    put("bad.pkl", NAMES_SYSTEM)
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "ptfile", *words.split()]
    assert subprocess.run(command, stdout=writer, stderr=writer).returncode == status
    os.close(writer)


def test_checksums_are_claimed_only_for_bytes_that_had_one():
    bare = written(format="safetensors")
    put("d/a.safetensors.gz", gzip.compress(bare))
    assert ptfile.verify("d").checksums
    put("d/b.safetensors", bare)
    report = ptfile.verify("d")
    assert not report.checksums and "some of its tensors" in report.notes[0]
    assert ptfile.verify(lzma.compress(bare)).checksums
    assert not ptfile.verify(lzma.compress(bare, check=lzma.CHECK_NONE)).checksums
    for tree in ({}, {"w": np.zeros(0)}):
        assert not ptfile.verify(written(tree, "safetensors")).checksums


@pytest.mark.parametrize("format", ["zip", "legacy", "safetensors"])
def test_a_flood_of_problems_is_summed_up_in_text_alone(format):
    data = written({f"w{i}": np.ones(500) for i in range(200)}, format)
    put("cut", data[: len(data) // 4])
    assert run("verify", "cut", status=1)[0].count("\n") < 20
    assert '"w199"' in run("verify", "cut", "--json", status=1)[0]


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
        return pickle.dumps(node)

    assert ptfile.diff(doubling(1), doubling(1)).ok
    assert not ptfile.diff(doubling(1), doubling(2)).ok
    deep = [{"x": 1}, {"x": 2}]
    for _ in range(300):
        deep = [[side] for side in deep]
    assert not ptfile.diff(written(deep[0]), written(deep[1])).ok
    shared = {"lr": 1}
    assert ptfile.diff({"a": shared, "b": shared}, {"a": {"lr": 1}, "b": {"lr": 1}}).ok


@pytest.mark.parametrize(
    "values",
    [
        [1e308, 1e308],
        [1e308, -1e308, 3e307],
        [1e200, 3e200],
        [1e-200, 3e-200],
        [5e-324, 2e-323],
        [0.0] * 40_000 + [1e-250, 2e-250],
        [1.0] * 40_000 + [1e300, -3e300],
    ],
    ids=lambda values: str(values[-1]),
)
def test_stats_are_right_over_all_of_float64(values):
    def root(number):
        return float((Decimal(number.numerator) / number.denominator).sqrt())

    counts = {Fraction(value): values.count(value) for value in set(values)}
    mean = sum(value * n for value, n in counts.items()) / len(values)
    spread = sum((value - mean) ** 2 * n for value, n in counts.items())
    norm = root(sum(value**2 * n for value, n in counts.items()))
    (row,) = ptfile.stats({"w": np.array(values)}).tensors
    wanted = float(mean), root(spread / (len(values) - 1)), norm
    assert (row.mean, row.std, row.norm) == pytest.approx(wanted, rel=1e-9, abs=0)
    if len(values) < 10 and row.std:
        assert row.histogram[0] == row.histogram[-1] == 1
