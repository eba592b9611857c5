"""A problem has its facts in fields, and the command sums up those that are alike."""

import sys

import numpy as np
import pytest

import ptfile
from tests.support import flipped, members, put, run, written, zipped

TREE = {f"w{i}": np.full(4, i + 0.5, "f4") for i in range(10)}


def with_flipped(names):
    data = written(TREE)
    for name in names:
        data = flipped(data, TREE[name])
    return data


def test_a_problem_has_its_advice_apart():
    (problem,) = ptfile.verify(with_flipped(["w0"])).problems
    salvage = "ptfile.convert(..., salvage=True)"
    assert problem.advice == f"fetch the file again, or recover the rest with {salvage}"
    assert problem.message == f"{problem.without_advice}; {problem.advice}"


def test_salvage_is_not_advised_where_nothing_is_left():
    problems = ptfile.verify(with_flipped(TREE)).problems
    assert {problem.advice for problem in problems} == {"fetch the file again"}


def test_a_name_that_looks_like_advice_is_left_alone():
    name = "a; `ptfile convert --salvage` recovers the other tensors"
    (problem,) = ptfile.verify(flipped(written({name: TREE["w0"]}), TREE["w0"])).problems
    assert name in problem.without_advice


def test_a_missing_package_is_a_usage_error_with_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (problem,) = ptfile.batch(ptfile.load, [written()], framework="torch")[0].problems
    assert (problem.kind, problem.advice) == ("UsageError", "run: pip install torch")


@pytest.mark.parametrize(("damaged", "shown"), [(5, 5), (8, 2)])
def test_a_flood_is_summed_up_and_hides_no_other_problem(damaged, shown):
    files = members(written(TREE))
    data = zipped({name: body for name, body in files.items() if not name.endswith("data/9")})
    for name in list(TREE)[:damaged]:
        data = flipped(data, TREE[name])
    said = run("verify", put("bad.pt", data), status=1)[0]
    assert said.count("checksum mismatch") == shown
    assert ("and 6 more like these" in said) == (shown < damaged)
    assert "its storage is missing" in said
