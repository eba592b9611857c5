"""`stats`: of one file, and over the files of a training run."""

import json
import math
import pickle
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

import ptfile
from ptfile.cli.runs import _InOrder
from ptfile.tensors import runs, streaming
from tests.oracle import saved
from tests.support import flipped, put, run, written

STEPS = {80: 1, 900: -300, 1000: np.inf, 1100: np.nan, 12000: np.nan}
FILES = [str(Path(f"run/step_{step}.pt")) for step in STEPS]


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


@pytest.fixture
def a_run(in_a_folder_of_its_own):
    for file, value in zip(FILES, STEPS.values(), strict=True):
        tree = {"w": np.array([0.5, value], "f4"), "b": np.zeros(2, "f4"), "n": np.array([10**6])}
        put(file, written(tree))


def lines(*words, status=1):
    return list(map(json.loads, run("stats", *words, "--json", status=status)[0].splitlines()))


@pytest.mark.usefixtures("a_run")
@pytest.mark.parametrize(
    "words", [sorted(FILES), ["run/*.pt"], ["-r", "run"], [*FILES[::-1], "--jobs", "2"]]
)
def test_files_come_in_numeric_order(words):
    assert lines(*words) == [ptfile.stats(file).to_dict() for file in FILES]


def test_results_that_finish_out_of_order_wait_for_their_turn():
    names, shown = ["a", "b", "same", "same", "c"], []
    results = [ptfile.Failure(name, (index,)) for index, name in enumerate(names)]
    line = _InOrder(names, shown.append)
    for index, count in ((1, 0), (3, 0), (0, 2), (4, 2), (2, 2)):
        line.arrive(results[index])
        assert shown == results[:count]
    line.finish(results)
    assert shown == results


@pytest.mark.usefixtures("a_run")
def test_the_json_of_one_file_is_its_list_of_tensors_unless_it_was_searched_for():
    rows = ptfile.stats(FILES[0]).to_dict()["tensors"]
    for words in ([FILES[0]], ["run/*_80.pt"], ["run/*_80.pt", "--join"], [FILES[0], "-j2"]):
        assert json.loads(run("stats", *words, "--json")[0]) == rows
    assert [line["tensors"] for line in lines("-r", FILES[0], status=0)] == [rows]
    assert run("stats", "missing.pt", "--json", status=2)[0] == ""


@pytest.mark.usefixtures("a_run")
def test_an_unreadable_file_gets_a_line_in_its_place():
    put(FILES[1], written()[:99])
    found = lines(*FILES, "run/step_99999.pt", status=2)
    assert [len(line["tensors"]) for line in found] == [3, 0, 3, 3, 3, 0]
    assert (found[1]["file"], found[1]["ok"], len(found[1]["problems"])) == (FILES[1], False, 1)
    assert run("stats", *FILES, status=2)[0].splitlines()[1].endswith("not measured")


@pytest.mark.usefixtures("a_run")
def test_the_text_names_the_first_inf_and_the_first_nan():
    put("run/last.pt", Path(FILES[-1]).read_bytes())
    out = run("stats", "-r", "run", status=1)[0].splitlines()
    assert out[2].endswith("3 tensors: 0 with NaN, 0 with Inf; largest 300 in 'w'")
    assert out[6:] == [f"first Inf: {FILES[2]}, in 'w'", f"first NaN: {FILES[3]}, in 'w'"]
    assert run("stats", *FILES[:2])[0].endswith("no NaN or Inf in the 2 files measured\n")


@pytest.mark.usefixtures("a_run")
def test_non_finite_lists_only_those_tensors_and_still_counts_all():
    found = [[t["name"] for t in line["tensors"]] for line in lines(*FILES, "--non-finite")]
    assert found == [[], [], ["w"], ["w"], ["w"]]
    assert [t.name for t in ptfile.stats(FILES[2], non_finite=True).tensors] == ["w"]
    _, row, total = run("stats", FILES[2], "--non-finite")[0].splitlines()
    assert (row[0], total) == ("w", "3 tensors: 0 with NaN, 1 with Inf")
    out = run("stats", *FILES[1:3], "--non-finite")[0].splitlines()
    assert [line.split()[0] for line in out] == [*FILES[1:3], "name", "w", "first"]


@pytest.mark.usefixtures("a_run")
@pytest.mark.parametrize(("index", "by_nan", "by_inf"), [(0, 0, 0), (2, 0, 1), (3, 1, 1)])
def test_fail_on_inf_fails_on_either(index, by_nan, by_inf):
    run("stats", FILES[index], status=by_nan)
    for policy, status in (("nan", by_nan), ("inf", by_inf)):
        run("stats", FILES[0], FILES[index], "--fail-on", policy, status=status)
        report = ptfile.stats(FILES[index], fail_on=policy, non_finite=True)
        assert pickle.loads(pickle.dumps(report)).ok == (not status)


@pytest.mark.usefixtures("a_run")
def test_an_unknown_policy_is_refused():
    with pytest.raises(ptfile.UsageError, match="fail_on"):
        ptfile.stats(FILES[0], fail_on="zero")


def test_in_a_run_a_pattern_need_match_in_only_one_file():
    ptfile.save({"w": np.ones(2), "mask": np.full(2, -np.inf)}, "model.pt")
    ptfile.save({"moment": np.ones(2)}, "optimizer.pt")
    files = ["stats", "model.pt", "optimizer.pt", "--fail-on=inf"]
    assert "no NaN or Inf in the 2 files" in run(*files, "--exclude=mask")[0]
    assert "first Inf: model.pt" in run(*files, "--include=mask", status=1)[0]
    assert "matches nothing in any file" in run(*files, "--include=typo", status=2)[1]


def test_runs_of_small_tensors_give_the_statistics_of_single_ones(monkeypatch):
    random = torch.Generator().manual_seed(0)
    dtypes = (torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64)
    tree = {f"w{i}": (9 * torch.randn(3, 4, generator=random)).to(dtypes[i % 5]) for i in range(40)}
    tree["w5"][0, :2] = torch.tensor([torch.nan, torch.inf])
    tree |= {"w10": tree["w10"].t(), "w20": torch.tensor(2.0).expand(3, 4), "tied": tree["w1"]}
    source, read_run, counts = saved(tree), runs.read_run, []

    def counted(*args):
        counts.append(len(found := read_run(*args)))
        return found

    monkeypatch.setattr(runs, "read_run", counted)
    fast = ptfile.stats(source)
    assert sum(counts) == 39
    assert fast.tensors[0].mean == pytest.approx(tree["w0"].double().mean().item())
    assert fast.tensors[20].histogram == (1, 0, 0, 0, 0, 0, 0, 0)
    monkeypatch.setattr(runs, "_list_steps", lambda tensor, records: None)
    assert fast == ptfile.stats(source)


def test_a_damaged_tensor_in_a_run_is_named():
    whole = saved({f"w{i}": torch.full((4,), 100.0 + i) for i in range(40)})
    with pytest.raises(ptfile.ChecksumError, match="w20"):
        ptfile.stats(flipped(whole, whole.index(np.full(4, 120, "<f4").tobytes())))
