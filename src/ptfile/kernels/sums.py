"""Weighted sums, that round each product and each addition as torch does."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np

from ptfile.dtypes import FLOAT32, DType, numpy_dtype
from ptfile.kernels import backend
from ptfile.kernels.arrays import Array, new_array
from ptfile.kernels.casts import cast, numbers

MOST_HELD = 4  # terms that are added in one go


class Values(NamedTuple):
    array: Array  # flat and contiguous
    dtype: DType


class Sum(NamedTuple):
    """A result that has been cast, with the counts that `cast` gives."""

    values: Array
    overflows: int
    underflows: int
    is_finite: bool  # before the cast


def round_sum(total: Array, precision: DType, dtype: DType) -> Sum:
    return Sum(*cast(total, precision, dtype), bool(np.isfinite(total).all()))


def add_up(terms: Iterable[tuple[Values, float]], precision: DType, dtype: DType) -> Sum:
    """Sum weighted values in order, in `precision`, and cast the total. It holds only a few at once."""
    waiting = iter(terms)
    held = list(islice(waiting, MOST_HELD))
    for term in waiting:
        carried = Values(_add_held(held, precision, precision).values, precision)
        held = [(carried, 1.0), term]
        held += islice(waiting, MOST_HELD - 2)  # only now, when the earlier ones are freed
    return _add_held(held, precision, dtype)


def _add_held(terms: list[tuple[Values, float]], precision: DType, dtype: DType) -> Sum:
    size = terms[0][0].array.size
    if precision is FLOAT32 and backend.compiles(dtype, *(values.dtype for values, _ in terms)):
        named = [((values.array, values.dtype.name), weight) for values, weight in terms]
        out = new_array((size,), dtype)
        return Sum(out, *backend.native.add_up(named, out, dtype.name))
    total = np.full(size, -0.0, numpy_dtype(precision))  # x + -0 is x, even for -0
    with np.errstate(all="ignore"):
        for values, weight in terms:
            total += total.dtype.type(weight) * np.asarray(numbers(*values), total.dtype)
    return round_sum(total, precision, dtype)
