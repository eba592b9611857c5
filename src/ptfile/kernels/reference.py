"""The narrow floating types, to and from float32, in plain NumPy and exactly as torch has them."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from ptfile.dtypes import FLOAT32, DType
from ptfile.kernels.arrays import Array, as_numpy, bits_of


class _FloatFormat(NamedTuple):
    mantissa: int  # bits
    bias: int
    largest: int  # the code of the largest finite value
    on_overflow: int
    on_nan: int


_FORMATS = {
    "float16": _FloatFormat(10, 15, 0x7BFF, 0x7C00, 0x7E00),
    "bfloat16": _FloatFormat(7, 127, 0x7F7F, 0x7F80, 0x7FC0),
    "float8_e4m3fn": _FloatFormat(3, 7, 0x7E, 0x7E, 0x7F),
    "float8_e5m2": _FloatFormat(2, 15, 0x7B, 0x7C, 0x7F),
    "float8_e4m3fnuz": _FloatFormat(3, 8, 0x7F, 0x80, 0x80),
    "float8_e5m2fnuz": _FloatFormat(2, 16, 0x7F, 0x80, 0x80),
    "float8_e8m0fnu": _FloatFormat(0, 127, 0xFE, 0xFF, 0xFF),
}
_INFINITE = 0x7F800000


def lacks_infinity(dtype: DType) -> bool:
    return "fn" in dtype.name  # for "finite"


def numbers(array: Array, dtype: DType) -> Array:
    """An array that NumPy can compute with. The narrow types become float32, which holds them."""
    if dtype.name not in _FORMATS:
        return as_numpy(array, dtype)
    values: Array = _values(dtype.name).take(bits_of(array))
    return values


@cache
def _values(name: str) -> Array:
    """What each code stands for."""
    if name in ("bfloat16", "float8_e8m0fnu"):
        bits = np.arange(1 << 16, dtype=np.uint32) << 16
        if name == "float8_e8m0fnu":
            bits = np.array([0x400000, *bits[128:32640:128], _INFINITE + 1], np.uint32)
        return bits.view(np.float32)
    if name == "float8_e5m2":
        return _values("float16")[::256].copy()
    form, half = _FORMATS[name], 1 << (15 if name == "float16" else 7)
    exponent, fraction = np.divmod(np.arange(half, dtype=np.int32), 1 << form.mantissa)
    whole = np.where(exponent, fraction + (1 << form.mantissa), fraction)
    values = np.ldexp(whole.astype(np.float32), np.maximum(exponent, 1) - form.bias - form.mantissa)
    bits = values.view(np.uint32)
    if name == "float16":
        bits[0x7C00:] = _INFINITE | np.arange(1024) << 13
        bits[0x7C01:] |= 0x400000  # a NaN comes out quiet
    elif name == "float8_e4m3fn":
        bits[0x7F] = 0x7FF00000
    bits = np.concatenate([bits, bits | 0x80000000])
    if name.endswith("fnuz"):
        bits[0x80] = _INFINITE + 1
    return bits.view(np.float32)


def narrow(single: Array, target: Array, dtype: DType) -> tuple[int, int]:
    """Rounds flat float32 values into `target`. Counts those too large, and those that became 0."""
    bits = single.view(np.uint32)
    if dtype is FLOAT32:
        target.view(np.uint32)[...] = bits
        return 0, 0
    form, magnitude = _FORMATS[dtype.name], (bits & 0x7FFFFFFF).view(np.int32)
    finite = np.minimum(magnitude, _INFINITE)
    has_exponent_alone = not form.mantissa
    if has_exponent_alone:  # torch drops the sign, and takes zero as the least value
        codes = (finite + 0x3FFFFF + (finite >= 0x800000)) >> 23
    else:
        codes = _rounded(finite, form)
    too_large = codes > form.largest
    overflows = int(np.count_nonzero(too_large & (magnitude < _INFINITE + lacks_infinity(dtype))))
    codes[too_large] = form.on_overflow
    is_nan = magnitude > _INFINITE
    codes[is_nan] = form.on_nan | (magnitude[is_nan] >> 13 & 0x3FF if dtype == "float16" else 0)
    if has_exponent_alone:
        bits_of(target)[...] = codes
        return overflows, 0
    signs = (bits >> 31 << (8 * dtype.itemsize - 1)).view(np.int32)
    if dtype.name.endswith("fnuz"):  # there, the pattern of -0 is NaN
        signs[codes == 0] = 0
    bits_of(target)[...] = codes | signs
    return overflows, int(np.count_nonzero((codes == 0) & (magnitude > 0)))


def _rounded(magnitude: Array, form: _FloatFormat) -> Array:
    """The nearest code, or the even one of two, as if the exponent had no upper bound."""
    shift = 23 - form.mantissa
    rebased = magnitude - ((127 - form.bias) << 23)
    codes: Array = (rebased + (1 << shift - 1) - 1 + (rebased >> shift & 1)) >> shift
    if form.bias < 127:
        is_subnormal = rebased < 1 << 23
        steps = magnitude[is_subnormal].view(np.float32) * 2.0 ** (form.bias + form.mantissa - 1)
        codes[is_subnormal] = np.rint(steps)
    return codes
