"""Making arrays, and looking at their memory."""

from __future__ import annotations

from functools import cache
from typing import Any, TypeAlias

import numpy as np

from ptfile.dtypes import DType, needs_ml_dtypes, numpy_dtype, swap_unit
from ptfile.errors import UnsupportedError
from ptfile.kernels import backend

Array: TypeAlias = np.ndarray[Any, Any]
STEP = 1 << 15  # elements that NumPy works on at a time, so that intermediates stay in the cache
TILE = 128  # elements on a side of the squares in which a transposed array is copied


@cache
def _held_as(dtype: DType) -> np.dtype[Any]:
    return np.dtype(f"V{dtype.itemsize}") if needs_ml_dtypes(dtype) else numpy_dtype(dtype)


def as_numpy(array: Array, dtype: DType) -> Array:
    """For a caller, who gets ml_dtypes' types where `new_array` has raw bytes."""
    return array.view(numpy_dtype(dtype)) if array.dtype.type is np.void else array


def new_array(shape: tuple[int, ...], dtype: DType, *, zeros: bool = False) -> Array:
    """A type that NumPy lacks is held as raw bytes, since ml_dtypes can be slow to import."""
    array_dtype = _held_as(dtype)
    try:
        return (np.zeros if zeros else np.empty)(shape, array_dtype)
    except ValueError as error:  # NumPy 1 allows 32 axes
        raise UnsupportedError(f"NumPy cannot make an array of this shape: {error}") from None


def array_of(data: bytes | memoryview, dtype: DType) -> Array:
    """View native bytes as a flat array, which cannot be changed."""
    return np.frombuffer(data, _held_as(dtype))


def bytes_of(array: Array) -> memoryview:
    """The memory of a C-contiguous array. ml_dtypes arrays refuse `memoryview` themselves."""
    return array.reshape(-1).view(np.uint8).data


def bits_of(array: Array) -> Array:
    """The same memory as plain integers, which NumPy copies fastest and never alters."""
    return array.view(f"u{array.itemsize}" if array.itemsize <= 8 else "V16")


def swap_bytes(memory: Array, dtype: DType) -> None:
    unit = swap_unit(dtype)
    flat = memory.reshape(-1).view(np.uint8)
    flat[: len(flat) // unit * unit].view(f"u{unit}").byteswap(inplace=True)


def copy_across(source: Array, target: Array) -> None:
    """Copying across the grain misses the cache at every element, unless it goes in squares."""
    if target.size > TILE and backend.compiles():
        moving = [axis for axis, length in enumerate(target.shape) if length > 1]
        along = min(moving, key=lambda axis: abs(source.strides[axis]))
        across = min(moving, key=lambda axis: abs(target.strides[axis]))
        if along != across:
            order = [*(a for a in range(target.ndim) if a not in (along, across)), along, across]
            backend.native.copy_across(source.transpose(order), target.transpose(order))
            return
    if target.ndim != 2 or target.strides[0] >= target.strides[1] or min(target.shape) < TILE // 4:
        target[...] = source
        return
    for row in range(0, target.shape[0], TILE):
        for column in range(0, target.shape[1], 4 * TILE):
            square = (slice(row, row + TILE), slice(column, column + 4 * TILE))
            target[square] = source[square]
