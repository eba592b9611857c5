"""A quantizer's arithmetic: codes out of the words that pack them, and values out of codes."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np

from ptfile.dtypes import FLOAT32, DType
from ptfile.kernels import backend
from ptfile.kernels.arrays import STEP, Array, new_array
from ptfile.kernels.casts import cast, numbers


class Scaling(NamedTuple):
    """The terms of `(code - zero) * scale + bias`: float32 matrices of one shape, an entry a group."""

    scale: Array
    zero: Array | None
    bias: Array | None


class Groups(NamedTuple):
    """Which entry of a `Scaling` each code of a matrix takes."""

    rows: Array  # the entry's row, for each row
    columns: Array | None  # its column, for each column; or None for `(skip + column) // width`
    width: int = 1
    skip: int = 0


def unpack_codes(words: Array, axis: int, bits: int, period: int, places: tuple[int, ...]) -> Array:
    """Split unsigned words into uint8 codes along an axis.

    Every `period` words hold one code at each of `places`, which count bits from the first word's
    lowest. The axis must have whole periods.
    """
    before, after = words.shape[:axis], words.shape[axis + 1 :]
    source = words.reshape(-1, period, prod(after))
    out = np.empty((len(source), len(places), prod(after)), np.uint8)
    if backend.compiles():
        sizes = (len(source), prod(after), words.itemsize)
        backend.native.unpack(source.ravel(), out, *sizes, bits, period, bytes(places))
        return out.reshape(*before, -1, *after)
    word_bits = 8 * words.itemsize
    for index, place in enumerate(places):
        word, shift = divmod(place, word_bits)
        codes = source[:, word] >> shift
        if shift + bits > word_bits:
            codes |= source[:, word + 1] << (word_bits - shift)
        out[:, index] = codes & (2**bits - 1)
    return out.reshape(*before, -1, *after)


def scale_codes(
    codes: Array, dtype: DType, table: Array | None, scaling: Scaling, groups: Groups, new: DType
) -> tuple[Array, int, int]:
    """Compute `(code - zero) * scale + bias` for a matrix of codes, rounding each step to float32.

    With a `table` of float32, each code is a byte that stands for an entry of it. The values are
    then cast to `new`, and returned with their losses as `cast` does.
    """
    if backend.compiles(new):
        return _scale_natively(codes, dtype, table, scaling, groups, new)
    out = np.empty(codes.shape, np.float32)
    height, width = max(STEP // codes.shape[1], 1), STEP
    for left in range(0, codes.shape[1], width):
        across = slice(left, min(left + width, codes.shape[1]))
        if groups.columns is None:
            columns = (np.arange(across.start, across.stop) + groups.skip) // groups.width
        else:
            columns = groups.columns[across]
        for top in range(0, len(codes), height):
            down = slice(top, top + height)
            part = np.ascontiguousarray(codes[down, across])
            values = to_float32(part, dtype) if table is None else table.take(part)
            out[down, across] = _apply(values, scaling, groups.rows[down], columns)
    return cast(out, FLOAT32, new)


def _scale_natively(
    codes: Array, dtype: DType, table: Array | None, scaling: Scaling, groups: Groups, new: DType
) -> tuple[Array, int, int]:
    if not (backend.compiles(dtype) or dtype.itemsize == 1):
        codes, dtype = to_float32(codes, dtype), FLOAT32
    out, shape = new_array(codes.shape, new), scaling.scale.shape
    # These two leave every value as it is, even -0.
    zero = np.zeros(shape, np.float32) if scaling.zero is None else scaling.zero
    bias = np.full(shape, -0.0, np.float32) if scaling.bias is None else scaling.bias
    return out, *backend.native.scale(
        out,
        new.name,
        codes.ravel(),
        codes.shape,
        dtype.name,
        b"" if table is None else _aligned(table),
        _aligned(scaling.scale),
        _aligned(zero),
        _aligned(bias),
        shape,
        groups.rows,
        b"" if groups.columns is None else groups.columns,
        groups.width,
        groups.skip,
    )


def _aligned(array: Array) -> Array:
    return array if array.flags.aligned and array.flags.c_contiguous else array.copy()


def to_float32(array: Array, dtype: DType) -> Array:
    """Convert a C-contiguous array of any real type. A float32 array is returned as it is."""
    if dtype.kind == "f":
        return cast(array, dtype, FLOAT32)[0]
    return numbers(array, dtype).astype(np.float32)


def _apply(values: Array, scaling: Scaling, rows: Array, columns: Array) -> Array:
    entries = rows[:, None] * scaling.scale.shape[1] + columns
    with np.errstate(all="ignore"):
        if scaling.zero is not None:
            values = values - scaling.zero.take(entries)
        values = values * scaling.scale.take(entries)
        if scaling.bias is not None:
            values += scaling.bias.take(entries)
    values[np.isnan(values)] = np.nan  # which of two NaNs survives is up to the compiler
    return np.asarray(values)
