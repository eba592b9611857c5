"""The methods of `merge`, against their formulas in torch."""

import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ptfile
from ptfile.editing.merges.methods import METHODS, parse_method
from ptfile.editing.options import Options
from ptfile.kernels import backend
from ptfile.tensors import merged, streaming
from ptfile.tensors.adapters import as_tensor
from tests.oracle import saved
from tests.support import CountingFile

WEIGHTS = [0.5, -0.3, 0.7]
SETTINGS = {
    name: {"density": 0.3} if "density" in row.settings else {} for name, row in METHODS.items()
}


@pytest.fixture(autouse=True)
def small_boxes(monkeypatch):
    monkeypatch.setattr(merged, "MEASURED_BOX", 3000)
    monkeypatch.setattr(merged, "FEW_ELEMENTS", 100)


def tuned(count, dtype=torch.float32, shape=(90, 101)):
    """A base, and that many tunings of it."""
    random = torch.Generator().manual_seed(0)
    base, *noises = torch.randn(count + 1, *shape, generator=random, dtype=torch.complex64)
    base, *noises = (each if dtype.is_complex else each.real for each in (base, *noises))
    return [each.to(dtype).contiguous() for each in (base, *(base + n / 10 for n in noises))]


def merge(method, base, tensors, weights=None, name="w", **options):
    options = {"base": None if base is None else {name: base}, "dtype": "float32"} | options
    states = [{name: tensor} for tensor in tensors]
    ptfile.merge(states, "out.safetensors", weights, method=method, force=True, **options)
    return load_file("out.safetensors")[name]


def trim(change, density):
    order = change.abs().flatten().argsort(descending=True, stable=True)
    is_kept = torch.zeros(change.numel(), dtype=torch.bool)
    is_kept[order[: max(int(density * change.numel()), 1)]] = True
    return change * is_kept.view(change.shape)


def vote(changes, weights, normalize):
    weighted = [change * weight for change, weight in zip(changes, weights, strict=True)]
    agree = [torch.where(sum(weighted) < 0, each < 0, each > 0) for each in weighted]
    total = sum(each * mask for each, mask in zip(weighted, agree, strict=True))
    divisor = sum(w * mask.to(total.dtype) for w, mask in zip(weights, agree, strict=True))
    return total / torch.where(divisor == 0, 1, divisor) if normalize else total


def arc(first, second, share):
    first, second = first.double(), second.double()
    angle = torch.cosine_similarity(first.flatten(), second.flatten(), 0).acos()
    return (((1 - share) * angle).sin() * first + (share * angle).sin() * second) / angle.sin()


def test_linear_with_a_base_adds_the_weighted_changes():
    base, *models = tuned(3, torch.bfloat16)
    changes = [w * (model.float() - base) for w, model in zip(WEIGHTS, models, strict=True)]
    assert torch.equal(merge("linear", base, models, WEIGHTS), base + sum(changes))


@pytest.mark.parametrize("density", [1e-9, 0.3, 0.999, 1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_ties_keeps_exactly_the_largest_and_the_earliest_of_equal_ones(dtype, density):
    base, *models = tuned(3, dtype)
    wide = torch.promote_types(dtype, torch.float32)
    changes = [trim(model.to(wide) - base, density) for model in models]
    found = merge("ties", base, models, WEIGHTS, density=density, dtype=wide)
    assert torch.equal(found, base + vote(changes, WEIGHTS, normalize=True))


def test_ties_counts_a_sum_of_zero_as_plus():
    base, models = torch.ones(2), [torch.tensor([3.0, 1]), torch.tensor([-1.0, 1])]
    assert merge("ties", base, models).tolist() == [3, 1]


def test_slerp_follows_the_arc_of_the_tensors_or_of_their_changes():
    base, first, second = tuned(2)
    found = merge("slerp", None, [first, second], [3, 1])
    torch.testing.assert_close(found, arc(first, second, 0.25).float())
    found = merge("slerp", base, [first, second], [3, 1])
    torch.testing.assert_close(found, base + arc(first - base, second - base, 0.25).float())


@pytest.mark.parametrize("sign", [1, -1])
def test_slerp_takes_the_line_between_parallel_or_opposite_tensors(sign):
    base, model = tuned(1)
    other = sign * 2 * base + model / 100
    assert torch.equal(merge("slerp", None, [base, other]), base / 2 + other / 2)
    torch.testing.assert_close(
        merge("slerp", 0 * base, [base, sign * 2 * base]), base / 2 + sign * base
    )


def test_dare_keeps_its_share_and_the_sum_of_magnitudes():
    _, model = tuned(1)
    found = merge("dare", 0 * model, [model], density=0.3)
    assert found.ne(0).float().mean() == pytest.approx(0.3, abs=0.02)
    scale = model.abs().sum() / model[found != 0].abs().sum()
    torch.testing.assert_close(found, model * found.ne(0) * scale)


def test_dares_masks_are_independent_for_seeds_names_sources_and_neighbours():
    zeros, ones = torch.zeros(40_000), torch.ones(40_000)

    def mask(weights=(1, 0), **options):
        return merge("dare", zeros, [ones, ones], weights, density=0.5, **options) != 0

    first = mask()
    assert torch.equal(first, mask(seed=0))
    for other in (mask(seed=1), mask(seed=-1), mask(name="v"), mask((0, 1)), first.roll(1)):
        assert (first == other).float().mean() == pytest.approx(0.5, abs=0.01)


def test_dare_ties_votes_on_what_dare_keeps_and_does_not_normalize():
    _, *models = tuned(3)
    zeros = torch.zeros_like(models[0])
    changes = [merge("dare", zeros, models, only, density=0.6) for only in np.eye(3)]
    found = merge("dare-ties", zeros, models, WEIGHTS, density=0.6)
    assert torch.equal(found, vote(changes, WEIGHTS, normalize=False))


def test_dare_gives_tied_names_one_mask():
    base, *states = ({"embed": tensor, "head": tensor} for tensor in tuned(2))
    ptfile.merge(states, "out.safetensors", method="dare", base=base, density=0.5)
    assert torch.equal(*load_file("out.safetensors").values())


@pytest.mark.parametrize("method", METHODS)
def test_no_result_depends_on_threads_blocks_storage_or_the_back_end(method, monkeypatch):
    base, *models = tuned(2, torch.bfloat16)
    expected = merge(method, base, models, threads=1, **SETTINGS[method]).view(torch.int32)
    torch.save({"w": models[0].mT.contiguous().mT}, "columns.pt")
    monkeypatch.setattr(streaming, "BLOCK", 5000)
    monkeypatch.setattr(streaming, "BLOCK_ACROSS", 20_000)
    for kernels in backend.CHOICES:
        monkeypatch.setenv(backend.VARIABLE, kernels)
        backend.chosen.cache_clear()
        options = {"base": {"w": base}, "dtype": "float32", "threads": 3, **SETTINGS[method]}
        ptfile.merge(["columns.pt", {"w": models[1]}], f"{kernels}.pt", method=method, **options)
        assert torch.equal(torch.load(f"{kernels}.pt")["w"].view(torch.int32), expected)
    backend.chosen.cache_clear()


@pytest.mark.parametrize("method", METHODS)
def test_any_part_of_a_merged_tensor_is_that_part_of_the_whole(method):
    base, *models = map(as_tensor, tuned(2, torch.bfloat16, (5, 6, 7)))
    how = parse_method(Options({"method": method, "base": "base", **SETTINGS[method]}), 2)
    tensor = merged.Merged("w", [*models, base], how.make_rule([0.5, 0.5], has_base=True))
    for index in (np.s_[1:3], np.s_[:, 2:4], np.s_[::2, :, 1::3], np.s_[..., 6], np.s_[4, 5, 6]):
        assert np.array_equal(tensor[index], tensor.numpy()[index])


@pytest.mark.parametrize("method", METHODS)
def test_a_complex_value_counts_as_two_real_ones(method):
    tensors = tuned(2, torch.complex64)
    base, *models = map(torch.view_as_real, tensors)
    expected = torch.view_as_complex(merge(method, base, models, **SETTINGS[method]))
    found = merge(method, tensors[0], tensors[1:], dtype=None, **SETTINGS[method])
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("method", METHODS)
def test_scalars_and_empty_tensors_merge(method):
    base, *states = ({"one": torch.tensor(x), "none": torch.ones(0, 3)} for x in (1.0, 2.0, 4.0))
    ptfile.merge(states, "out.pt", method=method, base=base)
    assert torch.load("out.pt")["one"] == 3 and torch.load("out.pt")["none"].shape == (0, 3)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("broken", "subject"), [(0, "the base"), (2, "source 2")])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "an infinity")])
def test_what_is_not_finite_in_one_model_is_refused(method, broken, subject, value, word):
    tensors = tuned(2)
    tensors[broken][80, 3] = value
    for index, tensor in enumerate(tensors):
        torch.save({"w": tensor}, f"{index}.pt")
    with pytest.raises(
        ptfile.UnsupportedError, match=f"{broken}.pt: tensor .w..*: {subject} has {word}"
    ):
        ptfile.merge(["1.pt", "2.pt"], "out.pt", method=method, base="0.pt", **SETTINGS[method])


@pytest.mark.parametrize("method", METHODS)
def test_an_infinity_that_all_models_share_stays_and_spoils_no_other_value(method):
    results = []
    for value in (0, -np.inf):
        base, *models = (each.index_fill(0, torch.tensor(7), value) for each in tuned(2))
        results.append(merge(method, base, models, **SETTINGS[method]))
    assert torch.equal(results[0].index_fill(0, torch.tensor(7), -np.inf), results[1])


def test_a_sum_that_overflows_is_refused_unless_that_is_accepted():
    large = [torch.tensor([3e38, 1]), torch.tensor([3e38, 2])]
    with pytest.raises(ptfile.UnsupportedError, match="too large for float32; use smaller"):
        merge("linear", None, large, [1, 1])
    assert merge("linear", None, large, [1, 1], accept="overflow").tolist() == [np.inf, 3]


def test_the_first_pass_runs_once_and_not_in_a_dry_run(monkeypatch):
    passes = []
    monkeypatch.setattr(merged, "Pass", lambda *given: passes.append(1) or streaming.Pass(*given))
    monkeypatch.setattr(streaming, "BLOCK", 5000)
    states = [{"w": tensor} for tensor in tuned(1)]
    ptfile.merge(states, "out.pt", method="slerp", dry_run=True)
    assert not passes
    ptfile.merge(states, "out.pt", method="slerp", threads=3)
    assert len(passes) == 1


def test_a_mean_reads_each_source_once_though_it_looks_at_their_start_first(monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK", 5000)
    files = [CountingFile(saved({"w": tensor})) for tensor in tuned(1, shape=(300, 301))]
    ptfile.merge(files, "out.safetensors")
    assert all(file.count < 1.1 * len(file.getvalue()) for file in files)


@pytest.mark.parametrize("method", ["slerp", "ties", "dare"])
def test_memory_does_not_grow_with_the_tensor(method, monkeypatch):
    monkeypatch.setattr(merged, "MEASURED_BOX", 1 << 17)
    for value in range(3):
        save_file(
            {"w": torch.full([12 << 20], value, dtype=torch.bfloat16)}, f"{value}.safetensors"
        )
    options = {"method": method, "base": "0.safetensors", "threads": 2, **SETTINGS[method]}
    tracemalloc.start()
    ptfile.merge(["1.safetensors", "2.safetensors"], "out.safetensors", **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 << 20


def test_settings_may_be_numpys_numbers():
    base, tuned = {"w": np.zeros(64)}, {"w": np.arange(64.0)}
    for target, density, seed in (("a.pt", 0.5, 3), ("b.pt", np.float32(0.5), np.int64(3))):
        ptfile.merge([tuned], target, base=base, method="dare", density=density, seed=seed)
    assert np.array_equal(ptfile.load("a.pt")["w"], ptfile.load("b.pt")["w"])


@pytest.mark.parametrize(
    ("words", "count", "options"),
    [
        ("must be one of", 2, {"method": "mean"}),
        ("takes 2 sources, not 3", 3, {"method": "slerp"}),
        ("add up to 0", 2, {"method": "slerp", "weights": [1, -1]}),
        ("must be finite", 2, {"weights": [1e308, 1e308]}),
        ("takes numbers", 2, {"weights": [10**400, 1]}),
        ("not for linear", 2, {"density": 0.5}),
        ("not for ties", 2, {"method": "ties", "base": "b", "seed": 1}),
        ("above 0", 2, {"method": "ties", "base": "b", "density": 0}),
        ("at most 1", 2, {"method": "dare", "base": "b", "density": 50}),
        ("whole number", 2, {"method": "dare", "base": "b", "seed": 0.5}),
    ],
)
def test_wrong_settings_are_refused_before_a_file_is_opened(words, count, options):
    with pytest.raises(ptfile.UsageError, match=words):
        ptfile.merge(["missing.pt"] * count, "out.pt", **options)


@pytest.mark.parametrize("method", ["ties", "dare", "dare-ties"])
def test_a_method_that_works_on_changes_asks_for_the_base(method):
    with pytest.raises(ptfile.UsageError, match="name that with base"):
        ptfile.merge([{"w": np.ones(2)}] * 2, "out.pt", method=method)
