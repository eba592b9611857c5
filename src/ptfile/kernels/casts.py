"""Casts and products, that round and overflow exactly as torch's do."""

from __future__ import annotations

import numpy as np

from ptfile.dtypes import FLOAT32, FLOAT64, DType, numpy_dtype
from ptfile.kernels import backend, reference
from ptfile.kernels.arrays import STEP, Array, new_array


def cast(array: Array, old: DType, new: DType) -> tuple[Array, int, int]:
    """A C-contiguous array as `new`; how many values were too large, and how many became 0.

    If the two types are one, the result is the array itself. Integers count no losses, and
    an infinity is too large only for a type that has none.
    """
    if old is new:
        return array, 0, 0
    if new.kind == "c":
        with np.errstate(all="ignore"):
            values = np.asarray(numbers(array, old))
            out = values.astype(numpy_dtype(new))
        return out, int(np.count_nonzero(np.isinf(out) & np.isfinite(values))), 0
    if new is FLOAT64 or new.kind != "f":
        with np.errstate(all="ignore"):
            return np.asarray(numbers(array, old)).astype(numpy_dtype(new)), 0, 0
    if old.kind != "f" or old is FLOAT64:
        return _by_way_of_float32(array, old, new)
    out = new_array(array.shape, new)
    source, target = array.reshape(-1), out.reshape(-1)
    if backend.compiles(old, new):
        return out, *backend.native.cast(source, old.name, target, new.name)
    overflows = underflows = 0
    for start in range(0, source.size, STEP):
        part = slice(start, start + STEP)
        lost = reference.narrow(reference.numbers(source[part], old), target[part], new)
        overflows, underflows = overflows + lost[0], underflows + lost[1]
    return out, overflows, underflows


def _by_way_of_float32(array: Array, old: DType, new: DType) -> tuple[Array, int, int]:
    """torch rounds twice, too."""
    with np.errstate(all="ignore"):
        single = array.astype(np.float32)
    out, overflows, underflows = cast(single, FLOAT32, new)
    if old is FLOAT64:
        if not reference.lacks_infinity(new):
            overflows += int(np.count_nonzero(np.isinf(single) & np.isfinite(array)))
        if new != "float8_e8m0fnu":  # it has no zero
            underflows += int(np.count_nonzero((single == 0) & (array != 0)))
    return out, overflows, underflows


def lost_infinities(array: Array, old: DType, new: DType) -> int:
    """How many of a cast's overflows were infinite already."""
    if not reference.lacks_infinity(new):
        return 0
    return int(np.count_nonzero(np.isinf(numbers(array, old))))


def largest_finite(array: Array, dtype: DType) -> float:
    """Find the largest magnitude among the finite values."""
    magnitudes = np.abs(numbers(array, dtype))
    return float(np.max(magnitudes, initial=0, where=np.isfinite(magnitudes)))


def numbers(array: Array, dtype: DType) -> Array:
    """An array that NumPy can compute with. The narrow types become float32, which holds them."""
    if backend.compiles(dtype):
        return cast(array, dtype, FLOAT32)[0]
    return reference.numbers(array, dtype)


def multiply(total: Array, left: Array, right: Array) -> None:
    """Adds a matrix product term by term. BLAS would sum in an order that depends on the shapes."""
    if total.itemsize == 4 and total.size and right.size and backend.compiles():
        left, right = np.ascontiguousarray(left), np.ascontiguousarray(right)
        backend.native.multiply(total, left, right, len(left), *right.shape)
        return
    term = np.empty_like(total)
    with np.errstate(all="ignore"):
        for column, row in zip(left.T, right, strict=True):
            total += np.multiply(column[:, None], row, out=term)
