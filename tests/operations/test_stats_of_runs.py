"""`stats` over the files of a training run."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import ptfile
from ptfile.cli.runs import _Line
from tests.support import put, run, written

STEPS = {80: 1, 900: -300, 1000: np.inf, 1100: np.nan, 12000: np.nan}
FILES = [str(Path(f"run/step_{step}.pt")) for step in STEPS]


@pytest.fixture(autouse=True)
def a_run(in_a_folder_of_its_own):
    for file, value in zip(FILES, STEPS.values(), strict=True):
        tree = {"w": np.array([0.5, value], "f4"), "b": np.zeros(2, "f4"), "n": np.array([10**6])}
        put(file, written(tree))


def lines(*words, status=1):
    return list(map(json.loads, run("stats", *words, "--json", status=status)[0].splitlines()))


@pytest.mark.parametrize(
    "words", [sorted(FILES), ["run/*.pt"], ["-r", "run"], [*FILES[::-1], "--jobs", "2"]]
)
def test_files_come_in_numeric_order(words):
    assert lines(*words) == [ptfile.stats(file).to_dict() for file in FILES]


def test_results_that_finish_out_of_order_wait_for_their_turn():
    names, shown = ["a", "b", "same", "same", "c"], []
    results = [ptfile.Failure(name, (index,)) for index, name in enumerate(names)]
    line = _Line(names, shown.append)
    for index, count in ((1, 0), (3, 0), (0, 2), (4, 2), (2, 2)):
        line.arrive(results[index])
        assert shown == results[:count]
    line.finish(results)
    assert shown == results


def test_the_json_of_one_file_is_its_list_of_tensors_unless_it_was_searched_for():
    rows = ptfile.stats(FILES[0]).to_dict()["tensors"]
    for words in ([FILES[0]], ["run/*_80.pt"], ["run/*_80.pt", "--join"], [FILES[0], "-j2"]):
        assert json.loads(run("stats", *words, "--json")[0]) == rows
    assert [line["tensors"] for line in lines("-r", FILES[0], status=0)] == [rows]
    assert run("stats", "missing.pt", "--json", status=2)[0] == ""


def test_an_unreadable_file_gets_a_line_in_its_place():
    put(FILES[1], written()[:99])
    found = lines(*FILES, "run/step_99999.pt", status=2)
    assert [len(line["tensors"]) for line in found] == [3, 0, 3, 3, 3, 0]
    assert (found[1]["file"], found[1]["ok"], len(found[1]["problems"])) == (FILES[1], False, 1)
    assert run("stats", *FILES, status=2)[0].splitlines()[1].endswith("not measured")


def test_the_text_names_the_first_inf_and_the_first_nan():
    put("run/last.pt", Path(FILES[-1]).read_bytes())
    out = run("stats", "-r", "run", status=1)[0].splitlines()
    assert out[2].endswith("3 tensors: 0 with NaN, 0 with Inf; largest 300 in 'w'")
    assert out[6:] == [f"first Inf: {FILES[2]}, in 'w'", f"first NaN: {FILES[3]}, in 'w'"]
    assert run("stats", *FILES[:2])[0].endswith("no NaN or Inf in the 2 files measured\n")


def test_non_finite_lists_only_those_tensors_and_still_counts_all():
    found = [[t["name"] for t in line["tensors"]] for line in lines(*FILES, "--non-finite")]
    assert found == [[], [], ["w"], ["w"], ["w"]]
    assert [t.name for t in ptfile.stats(FILES[2], non_finite=True).tensors] == ["w"]
    _, row, total = run("stats", FILES[2], "--non-finite")[0].splitlines()
    assert (row[0], total) == ("w", "3 tensors: 0 with NaN, 1 with Inf")
    out = run("stats", *FILES[1:3], "--non-finite")[0].splitlines()
    assert [line.split()[0] for line in out] == [*FILES[1:3], "name", "w", "first"]


@pytest.mark.parametrize(("index", "by_nan", "by_inf"), [(0, 0, 0), (2, 0, 1), (3, 1, 1)])
def test_fail_on_inf_fails_on_either(index, by_nan, by_inf):
    run("stats", FILES[index], status=by_nan)
    for policy, status in (("nan", by_nan), ("inf", by_inf)):
        run("stats", FILES[0], FILES[index], "--fail-on", policy, status=status)
        report = ptfile.stats(FILES[index], fail_on=policy, non_finite=True)
        assert pickle.loads(pickle.dumps(report)).ok == (not status)


def test_an_unknown_policy_is_refused():
    with pytest.raises(ptfile.UsageError, match="fail_on"):
        ptfile.stats(FILES[0], fail_on="zero")
