"""Measures, thins and mixes the changes of models from their base, for the methods of a merge.

`precision` is the type of the arithmetic: float32, or float64, which only NumPy serves. What
measures changes counts one that is not finite as 0.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ptfile.dtypes import FLOAT32, DType, numpy_dtype
from ptfile.kernels import backend
from ptfile.kernels.arrays import STEP, Array, bits_of, new_array
from ptfile.kernels.casts import numbers
from ptfile.kernels.sums import Sum, Values, round_sum

LANES = 512  # partial sums. Each adds its values in order, so all back ends agree
DIGIT_BITS = 16
LARGEST_DRAW = 0xFFFFFFFF


class Term(NamedTuple):
    """How one model's change enters a merge. It is thinned in one of two ways, or not at all."""

    weight: float
    scale: float = 1.0  # applied before the weight
    threshold: int = 0  # the bits of the least magnitude that stays
    last: int = 1 << 62  # the last position at which a change of just that magnitude stays
    key: int = 0  # 64 bits that choose the random numbers
    limit: int = LARGEST_DRAW  # a change stays if the number drawn for its position is no larger


def find_magnitude(values: Values, base: Values, precision: DType, bits: int) -> Array:
    """Tell of each change whether its magnitude has these bits."""
    if backend.compiles(precision):
        is_equal = np.empty(values.array.size, bool)
        backend.native.find_magnitude(_named(values), _named(base), bits, is_equal)
        return is_equal
    return np.concatenate([part == bits for part in _list_magnitudes(values, base, precision)])


def count_digits(values: Values, base: Values, precision: DType, shift: int, prefix: int) -> Array:
    """Count the 16 bits above `shift` of those magnitudes whose higher bits are `prefix`."""
    counts = np.zeros(1 << DIGIT_BITS, np.uint32)
    if backend.compiles(precision):
        backend.native.count_digits(_named(values), _named(base), shift, prefix, counts)
        return counts
    for part in _list_magnitudes(values, base, precision):
        upper = (part >> shift).astype(np.int64)
        found = np.bincount(upper[upper >> DIGIT_BITS == prefix] - (prefix << DIGIT_BITS))
        counts[: found.size] += found.astype(np.uint32)
    return counts


def sum_magnitudes(values: Values, base: Values, precision: DType, term: Term, start: int) -> Array:
    """Sum the magnitudes of all changes, and of those that the draw keeps, as two rows of partial sums."""
    sums = np.zeros((2, LANES))
    if backend.compiles(precision):
        backend.native.sum_magnitudes(_named(values), _named(base), term, start, sums)
        return sums
    for part in _cut(values):
        magnitudes = np.abs(_finite_changes(values, base, precision, part))
        kept = _thin(magnitudes, start + np.arange(part.start, part.stop), term)
        _add_in_lanes(sums, [magnitudes, kept])
    return sums


def sum_products(first: Values, second: Values, base: Values | None, precision: DType) -> Array:
    """Sum the squares of each of two changes, and their products, as three rows of partial sums."""
    sums = np.zeros((3, LANES))
    if backend.compiles(precision):
        backend.native.sum_products(_named(first), _named(second), _named(base), sums)
        return sums
    with np.errstate(all="ignore"):
        for part in _cut(first):
            a, b = (
                _finite_changes(each, base, precision, part).astype("f8")
                for each in (first, second)
            )
            _add_in_lanes(sums, [a * a, b * b, a * b])
    return sums


def mix(
    sources: Sequence[tuple[Values, Term]],
    base: Values,
    precision: DType,
    starts: Array,
    dtype: DType,
    *,
    votes: bool,
    normalizes: bool,
) -> Sum:
    """Add the sources' thinned and weighted changes to the base, and cast the result to `dtype`.

    The values are rows of one length, and `starts` has the position of each row in its tensor.
    With `votes`, only changes with the sign of their sum count. With `normalizes` too, they are
    divided by their weights. Where a change is not finite, neither is the result.
    """
    width = base.array.size // starts.size
    if backend.compiles(precision, dtype):
        named = [(_named(values), term) for values, term in sources]
        out, rules = new_array(base.array.shape, dtype), (votes, normalizes)
        return Sum(
            out, *backend.native.mix(named, _named(base), starts, width, *rules, out, dtype.name)
        )
    out = np.empty(base.array.size, numpy_dtype(precision))
    for part in _cut(base):
        rows, columns = np.divmod(np.arange(part.start, part.stop), width)
        terms = ((_widen(values, precision, part), term) for values, term in sources)
        origin = _widen(base, precision, part)
        out[part] = _mix_arrays(terms, origin, starts[rows] + columns, votes, normalizes)
    return round_sum(out, precision, dtype)


def _mix_arrays(
    sources: Iterable[tuple[Array, Term]],
    origin: Array,
    positions: Array,
    votes: bool,
    normalizes: bool,
) -> Array:
    number = origin.dtype.type
    total, up, down, up_weights, down_weights = np.zeros((5, origin.size), number)
    with np.errstate(all="ignore"):
        for values, term in sources:
            changes, weight = values - origin, number(term.weight)
            kept = _thin(changes, positions, term) * number(term.scale) * weight
            total += kept + (changes - changes)  # NaN for one that is not finite, even if dropped
            if votes:
                up += np.maximum(kept, 0)
                down += np.minimum(kept, 0)
                up_weights += (kept > 0) * weight
                down_weights += (kept < 0) * weight
        if votes:
            weights = np.where(total < 0, down_weights, up_weights)
            divisors = np.where(normalizes & (weights != 0), weights, number(1))
            total = np.where(total < 0, down, up) / divisors + (total - total)
        return np.where(total == 0, origin, origin + total)  # -0 + 0 would be 0


def _named(values: Values | None) -> tuple[Array | bytes, str]:
    return (b"", FLOAT32.name) if values is None else (values.array, values.dtype.name)


def _cut(values: Values) -> list[slice]:
    size = values.array.size
    return [slice(start, min(start + STEP, size)) for start in range(0, size, STEP)]


def _widen(values: Values, precision: DType, part: slice) -> Array:
    return np.asarray(numbers(values.array[part], values.dtype), numpy_dtype(precision))


def _finite_changes(values: Values, base: Values | None, precision: DType, part: slice) -> Array:
    origin = 0 if base is None else _widen(base, precision, part)
    with np.errstate(all="ignore"):
        changes: Array = _widen(values, precision, part) - origin
    changes[~np.isfinite(changes)] = 0
    return changes


def _list_magnitudes(values: Values, base: Values, precision: DType) -> Iterator[Array]:
    """Yield the bits of the magnitudes, part by part. They are in the order of the magnitudes."""
    for part in _cut(values):
        yield bits_of(np.abs(_finite_changes(values, base, precision, part)))


def _thin(changes: Array, positions: Array, term: Term) -> Array:
    if term.limit != LARGEST_DRAW:
        is_kept = _draw(term.key, positions) <= term.limit
    elif term.threshold:
        magnitudes = bits_of(np.abs(changes))
        is_kept = magnitudes >= magnitudes.dtype.type(term.threshold) + (positions > term.last)
    else:
        return changes
    return np.where(is_kept, changes, changes.dtype.type(0))


def _draw(key: int, positions: Array) -> Array:
    """Hash each position with the key, to 32 bits that serve as a random number."""
    word = np.uint32
    x = positions.astype(word) + word(key & 0xFFFFFFFF)
    x = (x ^ x >> 16) * word(0x9E3779B1)
    x = ((x ^ x >> 15) + word(key >> 32) + (positions >> 32).astype(word)) * word(0x85EBCA6B)
    draws: Array = (x ^ x >> 13) * word(0xC2B2AE35)
    return draws


def _add_in_lanes(sums: Array, terms: Sequence[Array]) -> None:
    for lanes, values in zip(sums, terms, strict=True):
        rows = np.concatenate([lanes, values, np.zeros(-values.size % LANES)]).reshape(-1, LANES)
        lanes[:] = rows.sum(axis=0)  # row by row, as it is not the last axis
