"""Turns a strided view of a record into an array, reading little that the view does not touch."""

from __future__ import annotations

import sys
from math import prod

import numpy as np

from ptfile.dtypes import DType, swap_unit
from ptfile.kernels.arrays import bits_of, bytes_of, copy_across, new_array, swap_bytes
from ptfile.sources.reader import LOCAL_GAP, Reader, reads_apart
from ptfile.sources.records import Record
from ptfile.tensors.base import (
    CONJUGATE,
    NEGATE,
    SWAP,
    Array,
    Shape,
    extent,
    is_contiguous,
)

LARGEST_WINDOW = 4 << 20  # held at once while a scattered view is gathered
CACHED_WINDOW = 1 << 20  # where reads are cheap, so that it is copied out of the cache
CACHE_LINE = 64
REMOTE_GAP = 1 << 20  # a request takes as long as fetching about this much
_SWAP_ON_THIS_HOST = SWAP if sys.byteorder == "big" else 0


def needs_swap(pending: int) -> bool:
    return bool((pending ^ _SWAP_ON_THIS_HOST) & SWAP)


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
    record: Record,
    dtype: DType,
    pending: int,
    shape: Shape,
    strides: Shape,
    offset: int,
    reader: Reader,
) -> Array:
    out = new_array(shape, dtype)
    if not out.size:
        record.source.require(0)
        return out
    size = dtype.itemsize
    if is_contiguous(shape, strides):
        reader.read_into(record, offset * size, bytes_of(out))
    else:
        moving = sorted((a for a in range(len(shape)) if shape[a] > 1), key=lambda a: -strides[a])
        still = [axis for axis in range(len(shape)) if shape[axis] == 1]
        target = bits_of(out).transpose(moving + still).reshape([shape[axis] for axis in moving])
        _gather(record, offset, tuple(strides[axis] for axis in moving), target, reader)
    if needs_swap(pending):
        swap_bytes(out, dtype)
    if pending & (CONJUGATE | NEGATE):
        resolve_signs(out, dtype, pending)
    return out


def _count_window_rows(record: Record, row_bytes: int, itemsize: int) -> int:
    """Count the stored rows to read at once, so that a transposition writes whole cache lines."""
    window_bytes = CACHED_WINDOW if record.is_at_hand() else LARGEST_WINDOW
    rows, line = window_bytes // row_bytes, CACHE_LINE // itemsize
    return rows - rows % line or max(min(line, LARGEST_WINDOW // row_bytes), 1)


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
    gap = strides[0] - row
    has_gaps = reads_apart(row * size, gap * size) if record.is_at_hand() else gap > worth_skipping
    step = row if has_gaps else strides[0]
    rows_at_once = _count_window_rows(record, max(step, 1) * size, size)
    for first in range(0, shape[0], rows_at_once):
        part, start = out[first : first + rows_at_once], (offset + first * strides[0]) * size
        if has_gaps:
            starts = range(start, start + len(part) * strides[0] * size, strides[0] * size)
            window = reader.read_scattered(record, starts, row * size)
        else:
            window = reader.read(record, start, extent(part.shape, strides) * size)
        byte_strides = [stride * size for stride in (step, *strides[1:])]
        copy_across(np.ndarray(part.shape, out.dtype, window, 0, byte_strides), part)
