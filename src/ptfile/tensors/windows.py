"""Turns a strided view of a record into an array, reading little that the view does not touch."""

from __future__ import annotations

import sys
from math import prod

import numpy as np

from ptfile.dtypes import DType, numpy_dtype, swap_unit
from ptfile.errors import UnsupportedError
from ptfile.sources.reader import LOCAL_GAP, Reader
from ptfile.sources.records import Record
from ptfile.tensors.base import Array, Shape
from ptfile.tensors.strided import (
    CONJUGATE,
    NEGATE,
    SWAP,
    StridedTensor,
    extent,
    is_contiguous,
)

LARGEST_WINDOW = 4 << 20  # held at once while a scattered view is gathered
REMOTE_GAP = 1 << 20  # a request takes as long as fetching about this much
TILE = 128  # elements on a side of the squares in which a transposed window is copied
_SWAP_ON_THIS_HOST = SWAP if sys.byteorder == "big" else 0


def new_array(shape: Shape, dtype: DType, *, zeros: bool = False) -> Array:
    array_dtype = numpy_dtype(dtype)
    try:
        return (np.zeros if zeros else np.empty)(shape, array_dtype)
    except ValueError as error:  # NumPy 1 allows 32 axes
        raise UnsupportedError(f"NumPy cannot make an array of this shape: {error}") from None


def bytes_of(array: Array) -> memoryview:
    """The memory of a C-contiguous array. ml_dtypes arrays refuse `memoryview` themselves."""
    return array.reshape(-1).view(np.uint8).data


def bits_of(array: Array) -> Array:
    """The same memory as plain integers, which NumPy copies fastest and never alters."""
    return array.view(f"u{array.itemsize}" if array.itemsize <= 8 else "V16")


def needs_swap(pending: int) -> bool:
    return bool((pending ^ _SWAP_ON_THIS_HOST) & SWAP)


def swap_bytes(memory: Array, dtype: DType) -> None:
    unit = swap_unit(dtype)
    flat = memory.reshape(-1).view(np.uint8)
    flat[: len(flat) // unit * unit].view(f"u{unit}").byteswap(inplace=True)


def resolve_signs(array: Array, dtype: DType, pending: int) -> None:
    """Carry out torch's lazy `conj` and `neg`, in a C-contiguous array."""
    flat = array.reshape(-1)
    if dtype.kind in "fc":
        halves = flat.view(f"u{swap_unit(dtype)}")
        sign = halves.dtype.type(1 << 8 * halves.itemsize - 1)
        if pending & NEGATE:
            halves ^= sign
        if pending & CONJUGATE and dtype.kind == "c":
            halves[1::2] ^= sign
    elif pending & NEGATE and dtype.kind in "iu":
        np.negative(flat, out=flat)


def read_view(
    tensor: StridedTensor, shape: Shape, strides: Shape, offset: int, reader: Reader
) -> Array:
    out = new_array(shape, tensor.dtype)
    if not out.size:
        tensor.storage.source.require(0)
        return out
    size = tensor.dtype.itemsize
    if is_contiguous(shape, strides):
        reader.read_into(tensor.storage, offset * size, bytes_of(out))
    else:
        moving = sorted((a for a in range(len(shape)) if shape[a] > 1), key=lambda a: -strides[a])
        still = [axis for axis in range(len(shape)) if shape[axis] == 1]
        target = bits_of(out).transpose(moving + still).reshape([shape[axis] for axis in moving])
        _gather(tensor.storage, offset, tuple(strides[axis] for axis in moving), target, reader)
    if needs_swap(tensor._pending):
        swap_bytes(out, tensor.dtype)
    if tensor._pending & (CONJUGATE | NEGATE):
        resolve_signs(out, tensor.dtype, tensor._pending)
    return out


def _gather(record: Record, offset: int, strides: Shape, out: Array, reader: Reader) -> None:
    """Fill `out`, whose axes are in order of falling stride, moving forward through the record."""
    size, shape = out.itemsize, out.shape
    slow_to_seek = record.source.remote or not record.is_stored
    worth_skipping = (REMOTE_GAP if slow_to_seek else 2 * LOCAL_GAP) // size
    row = extent(shape[1:], strides[1:])
    row_is_dense = row <= worth_skipping + 4 * prod(shape[1:])
    if row * size > LARGEST_WINDOW or (not row_is_dense and strides[0] >= row):
        for index in range(shape[0]):
            _gather(record, offset + index * strides[0], strides[1:], out[index], reader)
        return
    has_gaps = strides[0] - row > worth_skipping
    step = row if has_gaps else strides[0]
    rows_at_once = max(LARGEST_WINDOW // size // max(step, 1), 1)
    for first in range(0, shape[0], rows_at_once):
        part, start = out[first : first + rows_at_once], (offset + first * strides[0]) * size
        if has_gaps:
            starts = range(start, start + len(part) * strides[0] * size, strides[0] * size)
            window = reader.read_scattered(record, starts, row * size)
        else:
            window = reader.read(record, start, extent(part.shape, strides) * size)
        byte_strides = [stride * size for stride in (step, *strides[1:])]
        _copy(np.ndarray(part.shape, out.dtype, window, 0, byte_strides), part)


def _copy(source: Array, target: Array) -> None:
    # Copying across the grain misses the cache at every element, unless it goes in squares.
    if target.ndim != 2 or target.strides[0] >= target.strides[1] or min(target.shape) < TILE // 4:
        target[...] = source
        return
    for row in range(0, target.shape[0], TILE):
        for column in range(0, target.shape[1], 4 * TILE):
            square = (slice(row, row + TILE), slice(column, column + 4 * TILE))
            target[square] = source[square]
