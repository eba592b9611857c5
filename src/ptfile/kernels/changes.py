"""Measures, thins and mixes the changes of models from their base, for the methods of a merge.

`precision` is the type of the arithmetic: float32, or float64, which only NumPy serves. What
measures changes counts one that is not finite as 0.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ptfile.dtypes import FLOAT32, DType, numpy_dtype
from ptfile.kernels import backend
from ptfile.kernels.arrays import Array, bits_of
from ptfile.kernels.casts import numbers

LANES = 512  # partial sums. Each adds its values in order, so all back ends agree
DIGIT_BITS = 16
LARGEST_DRAW = 0xFFFFFFFF


class Values(NamedTuple):
    array: Array  # flat and contiguous
    dtype: DType


class Term(NamedTuple):
    """How one model's change enters a merge. It is thinned in one of two ways, or not at all."""

    weight: float
    scale: float = 1.0  # applied before the weight
    threshold: int = 0  # the bits of the least magnitude that stays
    last: int = 0  # the last position at which a change of just that magnitude stays
    key: int = 0  # 64 bits that choose the random numbers
    limit: int = LARGEST_DRAW  # a change stays if the number drawn for its position is no larger


def find_magnitudes(values: Values, base: Values, precision: DType) -> Array:
    """Find the bits of each change's magnitude, which are in the order of the magnitudes."""
    return bits_of(np.abs(_finite_changes(values, base, precision)))


def count_digits(values: Values, base: Values, precision: DType, shift: int, prefix: int) -> Array:
    """Count the 16 bits above `shift` of those magnitudes whose higher bits are `prefix`."""
    if backend.compiles(precision):
        counts = np.zeros(1 << DIGIT_BITS, np.uint32)
        backend.native.count_digits(_named(values), _named(base), shift, prefix, counts)
        return counts
    upper = (find_magnitudes(values, base, precision) >> shift).astype(np.int64)
    digits = upper[upper >> DIGIT_BITS == prefix] - (prefix << DIGIT_BITS)
    return np.bincount(digits, minlength=1 << DIGIT_BITS).astype(np.uint32)


def sum_magnitudes(values: Values, base: Values, precision: DType, term: Term, start: int) -> Array:
    """Sum the magnitudes of all changes, and of those that stay, as two rows of partial sums."""
    if backend.compiles(precision):
        sums = np.empty((2, LANES))
        backend.native.sum_magnitudes(_named(values), _named(base), term, start, sums)
        return sums
    magnitudes = np.abs(_finite_changes(values, base, precision))
    kept = _thin(magnitudes, np.arange(start, start + magnitudes.size), term)
    return np.stack([_sum_in_lanes(magnitudes), _sum_in_lanes(kept)])


def sum_products(first: Values, second: Values, base: Values | None, precision: DType) -> Array:
    """Sum the squares of each of two changes, and their products, as three rows of partial sums."""
    if backend.compiles(precision):
        sums = np.empty((3, LANES))
        backend.native.sum_products(_named(first), _named(second), _named(base), sums)
        return sums
    a, b = (_finite_changes(each, base, precision).astype(np.float64) for each in (first, second))
    with np.errstate(all="ignore"):
        return np.stack([_sum_in_lanes(x * y) for x, y in ((a, a), (b, b), (a, b))])


def mix(
    sources: Sequence[tuple[Values, Term]],
    base: Values,
    precision: DType,
    positions: int | Array,
    *,
    votes: bool,
    normalizes: bool,
) -> Array:
    """Add the sources' thinned and weighted changes to the base.

    `positions` are those of the values in their tensor, or the first if they follow one another.
    With `votes`, only changes with the sign of their sum count. With `normalizes` too, they are
    divided by their weights. Where a change is not finite, neither is the result.
    """
    if backend.compiles(precision):
        out = np.empty(base.array.size, np.float32)
        start, places = (positions, b"") if isinstance(positions, int) else (0, positions)
        named = [(_named(values), term) for values, term in sources]
        backend.native.mix(named, _named(base), start, places, votes, normalizes, out)
        return out
    origin = _widen(base, precision)
    if isinstance(positions, int):
        positions = np.arange(positions, positions + origin.size)
    number = origin.dtype.type
    total, up, down, up_weights, down_weights = np.zeros((5, origin.size), number)
    with np.errstate(all="ignore"):
        for values, term in sources:
            changes, weight = _widen(values, precision) - origin, number(term.weight)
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


def _widen(values: Values, precision: DType) -> Array:
    return np.asarray(numbers(*values), numpy_dtype(precision))


def _finite_changes(values: Values, base: Values | None, precision: DType) -> Array:
    with np.errstate(all="ignore"):
        changes = _widen(values, precision) - (0 if base is None else _widen(base, precision))
    changes[~np.isfinite(changes)] = 0
    return changes


def _thin(changes: Array, positions: Array, term: Term) -> Array:
    if term.threshold:
        magnitudes = bits_of(np.abs(changes))
        is_kept = magnitudes >= magnitudes.dtype.type(term.threshold) + (positions > term.last)
    elif term.limit != LARGEST_DRAW:
        is_kept = _draw(term.key, positions) <= term.limit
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


def _sum_in_lanes(values: Array) -> Array:
    padded = np.zeros(values.size + -values.size % LANES)
    padded[: values.size] = values
    sums: Array = padded.reshape(-1, LANES).sum(axis=0)  # row by row, as it is not the last axis
    return sums
