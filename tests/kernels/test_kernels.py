"""Every back end that this machine has, against torch and against the NumPy reference."""

import subprocess
import sys
from itertools import permutations

import numpy as np
import pytest
import torch

from ptfile.dtypes import DTYPES, FLOAT32
from ptfile.kernels import backend
from ptfile.kernels.arrays import bits_of, copy_across
from ptfile.kernels.casts import cast, multiply
from ptfile.kernels.distances import compare
from ptfile.kernels.hashes import hash_sum, hashes
from ptfile.kernels.moments import measure
from ptfile.kernels.sums import Values, add_up
from tests.oracle import saved
from tests.support import put

BYTES = [name for name in DTYPES if name.startswith("float8")]
NARROW = ["float16", "bfloat16", *BYTES]
FLOATS = ["float32", *NARROW]
LENGTHS = [0, 1, 7, 31, 33, 2047, 2049, 4099, 40_001]


def use(monkeypatch, name):
    monkeypatch.setenv(backend.VARIABLE, name)
    backend.chosen.cache_clear()


def held(tensor, misalignment=0):
    """A tensor's values as ptfile holds them, in a buffer that ends where they do."""
    data = tensor.reshape(-1).view(torch.uint8).numpy() if tensor.numel() else []
    memory = np.empty(misalignment + len(data), np.uint8)[misalignment:]
    memory[:] = data
    name = name_of(tensor).name
    return memory.view(name if name in ("float16", "float32", "float64") else f"V{tensor.itemsize}")


def name_of(tensor):
    return DTYPES[str(tensor.dtype).removeprefix("torch.")]


def patterns(name):
    """All of a narrow type's. Of float32's, those at and beside every place where rounding turns."""
    size = DTYPES[name].itemsize
    if size < 4:
        codes = np.arange(1 << 8 * size).astype(f"u{size}")
    else:
        near = [0, 1, 0xFFF, 0x1000, 0x1001, 0x2000, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xF000]
        codes = (np.arange(1 << 16)[:, None] << 16 | [*near, 0xFFFF]).astype("u4").reshape(-1)
    return torch.from_numpy(codes.view(np.uint8)).view(getattr(torch, name))


def normal(length, name, seed=0):
    values = torch.randn(length, generator=torch.Generator().manual_seed(seed))
    return values.to(getattr(torch, name))


def with_oddities(tensor, step):
    values = tensor.float().clone()
    for start, odd in enumerate([np.nan, np.inf, -np.inf, 0.0, -0.0, -np.nan]):
        values[start * 3 :: step] = odd
    return values.to(tensor.dtype)


@pytest.mark.parametrize("old", FLOATS)
def test_every_pattern_is_cast_as_torch_casts_it(old, monkeypatch, kernels):
    source = patterns(old)
    wide = source.float()
    for new in set(FLOATS) - {old}:
        use(monkeypatch, kernels)
        result, overflows, underflows = cast(held(source), DTYPES[old], DTYPES[new])
        expected = source.to(getattr(torch, new))
        # The bits of a bfloat16 NaN depend on which of torch's loops made it.
        exact = ~wide.isnan().numpy() if new == "bfloat16" else slice(None)
        assert np.array_equal(bits_of(result)[exact], bits_of(held(expected))[exact]), new
        after = torch.from_numpy(result.view(np.uint8)).view(expected.dtype).float()
        assert torch.equal(after.isnan(), expected.float().isnan())
        too_large = wide.abs() > 464 if new == "float8_e4m3fn" else ~after.isfinite()
        assert overflows == (too_large & ~wide.isnan() & (after != wide)).sum(), new
        assert underflows == ((after == 0) & (wide != 0)).sum(), new
        use(monkeypatch, "numpy")
        assert result.tobytes() == cast(held(source), DTYPES[old], DTYPES[new])[0].tobytes()


def test_float64_is_rounded_twice_as_in_torch_and_its_losses_are_counted():
    source = torch.tensor([1 + 2**-8 + 2**-40, 1e300, 1e-300, 1e-42, 0, np.inf], dtype=torch.double)
    result, *losses = cast(held(source), DTYPES["float64"], DTYPES["bfloat16"])
    assert (result.tobytes(), losses) == (held(source.bfloat16()).tobytes(), [1, 2])


@pytest.mark.parametrize("name", FLOATS)
def test_casts_and_sums_take_any_length_and_alignment(name):
    for length, misalignment in zip(LENGTHS, [0, 1, 2, 3] * 3, strict=False):
        source, single = normal(length, name), normal(length, "float32", seed=1)
        dtype, values = DTYPES[name], held(source, misalignment)
        assert cast(values, dtype, FLOAT32)[0].tobytes() == held(source.float()).tobytes()
        narrowed = cast(held(single, misalignment), FLOAT32, dtype)[0]
        assert narrowed.tobytes() == held(single.to(source.dtype)).tobytes()
        terms = [(Values(held(single, misalignment), FLOAT32), 1), (Values(values, dtype), 0.3)]
        total = single + source.float() * 0.3
        assert add_up(terms, FLOAT32, FLOAT32).values.tobytes() == held(total).tobytes()
        assert (
            add_up(terms, FLOAT32, dtype).values.tobytes() == held(total.to(source.dtype)).tobytes()
        )


@pytest.mark.parametrize("name", FLOATS)
def test_moments_are_those_of_the_finite_values_in_float64(name):
    samples = [normal(n, name) for n in LENGTHS[1:]] + [with_oddities(normal(9000, name), 4000)]
    samples += [
        patterns(name)[::3].clone(),
        (normal(9000, "float32") / 8 + 200).to(samples[0].dtype),
    ]
    for source in samples:
        found, wide = measure(held(source, 1), DTYPES[name], 5), source.float().double()
        finite = wide[wide.isfinite()]
        counts = len(finite), (finite == 0).sum(), wide.isnan().sum(), wide.isinf().sum()
        assert (found.count, found.zeros, found.nan, found.inf) == counts
        assert (found.least, found.most) == (finite.min(), finite.max())
        assert found.mean == pytest.approx(
            float(finite.mean()), abs=1e-13 * float(finite.abs().max())
        )
        spread = ((finite - finite.mean()) ** 2).sum()
        assert found.spread == pytest.approx(float(spread), rel=1e-11, abs=0)
        assert np.array_equal(found.sample[0], wide[::5][wide[::5].isfinite()])


@pytest.mark.parametrize("old", ["int64", "uint8", "float32", "bfloat16"])
@pytest.mark.parametrize("new", ["int32", "int64", "bool"])
def test_a_device_tensor_can_be_cast_to_a_type_that_is_not_floating(old, new):
    source = torch.tensor([1, 2.75, 0, 100]).to(getattr(torch, old))
    values = held(source) if source.is_floating_point() else source.numpy()
    result = cast(values, DTYPES[old], DTYPES[new])[0]
    assert (result.dtype, result.tolist()) == (new, source.to(getattr(torch, new)).tolist())


@pytest.mark.parametrize("count", [1, 4, 5, 7, 8, 11])
def test_a_sum_of_many_terms_is_added_in_order_and_rounded_once(count):
    sources = torch.randn(count, 3000, generator=torch.Generator().manual_seed(0)).bfloat16()
    terms = [
        (Values(held(source), DTYPES["bfloat16"]), 0.1 * n) for n, source in enumerate(sources, 1)
    ]
    expected = sum(
        source.float() * weight for source, (_, weight) in zip(sources, terms, strict=True)
    )
    found = add_up(iter(terms), FLOAT32, DTYPES["float16"])
    assert found.values.tobytes() == held(expected.half()).tobytes()


@pytest.mark.parametrize(
    ("value", "counts"),
    [(1, (0, 0, True)), (1e5, (1, 0, True)), (1e-9, (0, 1, True))]
    + [(odd, (0, 0, False)) for odd in (np.nan, -np.nan, np.inf, -np.inf, 3e38)],
)
def test_a_sum_tells_what_its_cast_lost_and_whether_it_was_finite(value, counts):
    values = np.ones(5000, "f4")
    values[2500] = value
    assert add_up([(Values(values, FLOAT32), 2)], FLOAT32, DTYPES["float16"])[1:] == counts


def test_a_range_that_ends_at_zero_has_no_sign():
    found = measure(np.array([0.0, -0.0, 0.0], "f4"), FLOAT32, 1)
    assert (repr(found.least), repr(found.most)) == ("0.0", "0.0")


def test_an_outlier_does_not_swamp_all_that_follows_it():
    values = np.ones(2048, "f4")
    values[:2] = 1e20, -1e20
    # In any order of summing, float64 loses the few that are added to an outlier itself.
    assert measure(values, FLOAT32, 999).mean == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
def test_a_late_distance_that_is_barely_the_largest_is_found(name):
    new = normal(60_000, name)
    for old in (new * 1.01, new * 3, new + 0.001, new * 1e-6):
        distance = (old.double() - new.double()).abs()
        ratio = (distance / new.double().abs()).nan_to_num(0, np.inf)
        for order in (distance.argsort(), ratio.argsort()):
            found = compare(held(old[order]), held(new[order]), (DTYPES[name],) * 2, 0, 0)
            assert found[:3] == ((distance > 0).sum(), distance.max(), ratio.max())


def test_a_constant_has_its_own_mean_and_no_spread():
    found = measure(np.full(100_001, 0.1, np.float32), FLOAT32, 999)
    assert (found.mean, found.spread) == (float(np.float32(0.1)), 0)


@pytest.mark.parametrize("name", FLOATS)
@pytest.mark.parametrize(("atol", "rtol"), [(0, 0), (0.5, 0), (0.1, 0.7)])
def test_distances_are_exact_in_float64(name, atol, rtol):
    for length in LENGTHS[1:]:
        a, b = normal(length, name), normal(length, "bfloat16", seed=1)
        odd_a = with_oddities(a, 3000)
        for old, new in ((a, b), (odd_a, with_oddities(b, 3000)), (a, odd_a), (odd_a, odd_a)):
            found = compare(held(old, 1), held(new, 3), (name_of(old), name_of(new)), atol, rtol)
            x, y = old.float().double(), new.float().double()
            is_alike = (x == y) | (x.isnan() & y.isnan())
            distance = torch.where(is_alike, 0, (x - y).abs().nan_to_num(np.inf, np.inf))
            ratio = torch.where(is_alike, 0, (distance / y.abs()).nan_to_num(np.inf, np.inf))
            is_near = torch.isclose(x, y, rtol, atol, equal_nan=True)
            assert found[:3] == ((~is_near).sum(), distance.max(), ratio.max())
            norm = distance.norm() / y[y.isfinite()].norm() if distance.any() else 0
            assert found.rel_norm == pytest.approx(float(norm), rel=1e-5)


@pytest.mark.parametrize("scale", [1e-30, 1e25])
def test_a_norm_outlasts_the_range_of_float32(scale):
    new = held(normal(5000, "float32") * scale)
    assert compare(new * 1.5, new, (FLOAT32, FLOAT32)).rel_norm == pytest.approx(0.5)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e5m2", "int32"])
def test_hashes_are_those_of_the_rounded_values(name, monkeypatch):
    values = (normal(5001, "float32") * 100).to(getattr(torch, name))
    array = values.numpy() if name == "int32" else held(values, 1)
    found = hashes(array, DTYPES[name], DTYPES["float16"])
    assert hash_sum(array, DTYPES[name], DTYPES["float16"]) == found.sum(dtype="u4")
    use(monkeypatch, "numpy")
    assert np.array_equal(found, hashes(values.half().double().numpy(), DTYPES["float64"], None))
    assert len(set(found)) == len(set(values.half().view(torch.int16).tolist()))


def test_a_product_is_summed_term_by_term():
    left, right = normal(7 * 5, "float32").reshape(7, 5), normal(5 * 131, "float32").reshape(5, 131)
    total = np.zeros((7, 131), "f4")
    multiply(total, held(left, 1).reshape(7, 5), held(right, 3).reshape(5, 131))
    assert np.array_equal(total, sum(left[:, k, None] * right[k] for k in range(5)))


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "V16"])
@pytest.mark.parametrize("shape", [(300, 517), (264, 68), (1, 900), (5, 33, 1, 20)])
def test_a_copy_across_the_grain_is_exact_for_any_order_of_axes(dtype, shape):
    data = np.random.default_rng(0).bytes(1 + int(np.prod(shape)) * np.dtype(dtype).itemsize)
    source = np.frombuffer(data, dtype, offset=1).reshape(shape)
    for axes in permutations(range(len(shape))):
        for view in (source, source[::-1, ::2], np.broadcast_to(source[:1], shape)):
            target = np.zeros(view.transpose(axes).shape, dtype)
            copy_across(view, target.transpose(np.argsort(axes)))
            assert target.tobytes() == view.transpose(axes).tobytes()


def test_the_module_refuses_buffers_that_do_not_match(kernels):
    if kernels == "numpy":
        pytest.skip("the reference has NumPy's own checks")
    native, four, five = backend.native, np.zeros(4, "f4"), np.zeros(5, "f4")
    for call in (
        lambda: native.cast(five, "float32", four, "float32"),
        lambda: native.cast(five, "float32", four, "int8"),
        lambda: native.moments(five.view("u1")[:-1], "float32"),
        lambda: native.moments(five[::2], "float32"),
        lambda: native.distances(four, "float32", five, "float32", 0, 0),
        lambda: native.add_up([((four, "float32"), 1)], five, "float32"),
        lambda: native.copy_across(np.zeros((2, 3)), np.zeros((3, 2))),
        lambda: native.copy_across(np.zeros((2, 3)), np.zeros((2, 3), "f4")),
    ):
        with pytest.raises(ValueError, match=r"buffers|kernel|contiguous|match"):
            call()


def test_the_version_names_the_back_end(kernels):
    command = [sys.executable, "-m", "ptfile", "--version"]
    assert kernels in subprocess.check_output(command, text=True).lower()


def test_stats_diff_and_casts_do_not_import_ml_dtypes():
    weights = normal(60_000, "bfloat16").reshape(200, 300)
    path = put("a.pt", saved({"w": weights, "t": weights.t(), "b": weights.to(torch.float8_e5m2)}))
    code = f"""import sys, ptfile
ptfile.convert({str(path)!r}, "b.safetensors", dtype="float8_e4m3fn")
assert ptfile.stats("b.safetensors").ok and not ptfile.diff({str(path)!r}, "b.safetensors").ok
assert "ml_dtypes" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)
