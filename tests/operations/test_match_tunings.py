"""`match` on models with very many like tensors, some of which training has changed."""

import numpy as np
import pytest

import ptfile
from ptfile.operations.match import tunings


@pytest.fixture(autouse=True)
def few_experts(monkeypatch):
    monkeypatch.setattr(tunings, "FEWEST_ALIKE", 16)


def make_experts(seed):
    random = np.random.default_rng(seed)
    names = [f"experts.{n}.{part}" for n in range(20) for part in ("up", "down")]
    return {name: random.standard_normal((8, 12), np.float32) for name in names}


def test_tuned_experts_are_set_aside_and_reported_as_a_search_reports_them(monkeypatch):
    base, noise = make_experts(0), make_experts(1)
    tuned = {n: t + noise[n] / 10 if n.endswith("up") else t for n, t in base.items()}
    tuned["experts.3.up"], tuned["experts.5.up"] = base["experts.3.up"], base["experts.7.down"]
    set_aside, find = [], tunings.find_tuned
    monkeypatch.setattr(
        "ptfile.operations.match.find_tuned",
        lambda *given: set_aside.append(find(*given)) or dict(set_aside[-1]),
    )
    quick = ptfile.match(base, tuned)
    assert len(set_aside[0]) == len(quick.unexplained) == 18
    monkeypatch.setattr(tunings, "FEWEST_ALIKE", 1000)
    assert quick == ptfile.match(base, tuned)


@pytest.mark.parametrize("change", [lambda t: t * 1.25, lambda t: t.astype("f2")])
def test_experts_that_a_factor_or_a_cast_explains_are_still_searched(change):
    base = make_experts(0)
    assert ptfile.match(base, {name: change(tensor) for name, tensor in base.items()}).ok
