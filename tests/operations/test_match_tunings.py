"""`match` on models with very many like tensors, some of which training has changed."""

import numpy as np
import pytest

import ptfile
from ptfile.dtypes import FLOAT32
from ptfile.kernels.hashes import hashes
from ptfile.operations.match import by_values, name_similarity, tunings
from tests.support import flipped, written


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
    tuned["experts.9.up"] = base["experts.9.up"].astype("f2")
    base["twin"] = base["experts.1.up"].copy()
    tuned["frozen.1.up"], tuned["copy"] = base["twin"].copy(), base["experts.2.up"].T
    tuned["joined"] = np.concatenate([base["experts.1.down"], base["experts.2.down"]])
    set_aside, find = [], tunings.find_retrained
    monkeypatch.setattr(
        by_values, "find_retrained", lambda *given: set_aside.extend(find(*given)) or set_aside
    )
    quick = ptfile.match(base, tuned)
    assert len(set_aside) == len(quick.unexplained) == 17
    set_aside.clear()
    monkeypatch.setattr(tunings, "FEWEST_ALIKE", 1000)
    assert quick == ptfile.match(base, tuned)


def test_unrelated_experts_are_set_aside_and_reported_as_a_search_reports_them(monkeypatch):
    base, other = make_experts(0), make_experts(1)
    with ptfile.open(written(base)) as a, ptfile.open(written(other)) as b:
        assert dict(tunings.find_retrained(list(b), a, b, 1)).keys() == set(b)
    quick = ptfile.match(base, other)
    monkeypatch.setattr(tunings, "FEWEST_ALIKE", 1000)
    assert quick == ptfile.match(base, other)


@pytest.mark.parametrize(("factor", "noise"), [(1.25, 0), (1, 0.1)])
def test_experts_in_another_order_are_still_searched(factor, noise):
    base, change = make_experts(0), make_experts(1)
    origins = dict(zip(base, reversed(base), strict=True))
    moved = {name: base[old] * factor + change[name] * noise for name, old in origins.items()}
    report = ptfile.match(base, moved)
    assert {origin.name: origin.sources[0] for origin in report.tensors} == origins
    assert report.ok == (not noise)


def test_a_slice_that_an_unrelated_expert_would_give_too_is_in_doubt():
    a, b = make_experts(0), make_experts(1)
    a["dense"] = np.concatenate([a["experts.3.up"][:4], b["experts.0.up"][:2] + 1])
    b["half"] = a["experts.3.up"][:4]
    assert ptfile.match(a, b).tensors[-1].status == "ambiguous"


def test_experts_that_are_a_sum_are_still_searched():
    weights, deltas = ({n: t for n, t in make_experts(s).items() if "up" in n} for s in (0, 1))
    a = {f"{name}.weight": t for name, t in weights.items()}
    a |= {f"{name}.delta": t for name, t in deltas.items()}
    assert ptfile.match(a, {f"{name}.weight": t + deltas[name] for name, t in weights.items()}).ok


def test_a_scaled_expert_among_tuned_ones_is_found():
    base, noise = make_experts(0), make_experts(1)
    tuned = {name: tensor + noise[name] / 10 for name, tensor in base.items()}
    tuned["experts.1.up"] = base["experts.1.up"] * 4
    assert set(tuned) - set(ptfile.match(base, tuned).unexplained) == {"experts.1.up"}


def test_tensors_that_share_a_fingerprint_by_chance_are_no_rivals():
    rows = np.random.default_rng(0).standard_normal((300_000, 6), np.float32)
    totals = hashes(rows, FLOAT32, None).sum(1, np.uint32)
    order = totals.argsort()
    at = np.flatnonzero(np.diff(totals[order]) == 0)[0]
    up, down = rows[order[at]].reshape(2, 3), rows[order[at + 1]].reshape(3, 2)
    assert ptfile.match({"up": up, "down": down}, {"w1": up, "w2": down}).ok
    assert not ptfile.match({"up": up, "down": up.T.copy()}, {"w1": up}).ok


def test_zeros_are_guessed_to_have_the_factor_of_the_other_layers():
    def port(model):
        return {name.replace("layers", "h"): tensor / 8 for name, tensor in model.items()}

    trained = {f"layers.{n}.bias": make_experts(n)["experts.0.up"][0] for n in range(4)}
    example = trained | {"layers.1.bias": np.zeros(12, "f4")}
    assert not ptfile.match(example, port(example), write="map.json").ok
    made = ptfile.load(written(trained), map="map.json", accept="guess")
    np.testing.assert_equal(dict(made), port(trained))


def test_zeros_are_doubted_if_the_other_layers_have_different_factors():
    source, target = {}, {}
    for n in range(4):
        weight = make_experts(n)["experts.0.up"]
        bias = np.zeros(12, "f4") if n == 1 else make_experts(n)["experts.1.up"][0]
        source |= {f"layers.{n}.weight": weight, f"layers.{n}.bias": bias}
        target |= {f"h.{n}.weight": weight, f"h.{n}.bias": bias / (n + 2)}
    report = ptfile.match(source, target)
    assert [each.name for each in report.tensors if each.status == "ambiguous"] == ["h.1.bias"]


def test_damage_in_a_tuned_expert_is_found():
    base, noise = make_experts(0), make_experts(1)
    tuned = {name: tensor + noise[name] / 10 for name, tensor in base.items()}
    with pytest.raises(ptfile.CorruptError):
        ptfile.match(base, flipped(written(tuned), tuned["experts.1.up"]))


@pytest.mark.parametrize("change", [lambda t: t * 1.25, lambda t: t.astype("f2")])
def test_experts_that_a_factor_or_a_cast_explains_are_still_searched(change):
    base = make_experts(0)
    assert ptfile.match(base, {name: change(tensor) for name, tensor in base.items()}).ok


def test_equal_tensors_are_settled_alike_if_few_experts_names_are_learned(monkeypatch):
    a = {f"layers.{n}.{name}": t for n in range(3) for name, t in make_experts(n).items()}
    a |= {f"layers.{n}.norm": np.ones(4, "f4") for n in range(3)}
    a["layers.1.experts.4.up"] = a["layers.1.experts.5.up"].copy()
    a["shared"] = a["layers.2.experts.7.up"].copy()
    b = {name.replace("layers", "h"): tensor.T for name, tensor in a.items()}
    learned, learn = [], name_similarity.NameSimilarity.learn
    wanted = ptfile.match(a, b)
    monkeypatch.setattr(name_similarity, "MOST_LEARNED", 10)
    monkeypatch.setattr(
        name_similarity.NameSimilarity, "learn", lambda *given: learned.append(learn(*given))
    )
    assert ptfile.match(a, b) == wanted
    assert len(learned) == len(b) - 38  # of the first layer's 40, one up and one down
