"""Encodes new values as a decoded weight was, where plain rounding makes its scheme.

The weight's own lazy tensor tells the layout, so one encoder serves every spelling of FP8 with
scales, and of MXFP4. Only the last bits of the arithmetic differ from library to library.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import ml_dtypes
import numpy as np

from ptfile.dtypes import FLOAT32, UINT8, DType, numpy_dtype
from ptfile.kernels.arrays import new_array
from ptfile.kernels.casts import cast
from ptfile.kernels.codes import to_float32
from ptfile.models.quantization.parts import FP8
from ptfile.models.quantization.schemes.base import E8M0
from ptfile.tensors.base import Array, Tensor
from ptfile.tensors.dequantized import E2M1, ScaledCodes
from ptfile.tensors.quantizing import BlockScales, RoundedCodes
from ptfile.tensors.rounded import unrounded
from ptfile.tensors.undoing import undo

_MANTISSA_BITS = 23  # of a float32
_E2M1_BOUNDS = [(low + high) / 2 for low, high in pairwise(E2M1[:8])]


class _Rounding:
    """A scale is a block's largest magnitude over the largest code, and a code the nearest."""

    def __init__(self, codes: DType, scales: DType, values: DType, is_power: bool) -> None:
        self.codes, self.scales, self.values, self.is_power = codes, scales, values, is_power
        is_e2m1 = codes is UINT8
        self.top = np.float32(max(E2M1) if is_e2m1 else _describe(codes).max)

    def choose_scales(self, largest: Array) -> Array:
        if not self.is_power:
            scales = _round_to(self.divide_largest(largest), self.scales)
            scales[scales == 0] = self.choose_for_zeros()
            return cast(scales, FLOAT32, self.scales)[0]
        exponents = self.choose_exponents(largest).clip(0, 254).astype(np.uint8)
        if self.scales is E8M0:
            return exponents.view(new_array((), E8M0).dtype)
        powers = np.where(largest > 0, to_float32(exponents, E8M0), np.float32(1))
        return cast(powers, FLOAT32, self.scales)[0]

    def divide_largest(self, largest: Array) -> Array:
        return largest / self.top

    def choose_for_zeros(self) -> float:
        return 1

    def choose_exponents(self, largest: Array) -> Array:
        """Round each scale up to a power of two, and give its biased exponent."""
        bits = (largest / self.top).view(np.int32)
        return (bits + (1 << _MANTISSA_BITS) - 1) >> _MANTISSA_BITS

    def divide(self, values: Array, scales: Array) -> Array:
        quotients: Array = values / scales
        return quotients

    def round_codes(self, values: Array, scales: Array) -> Array:
        scaled = self.divide(values, scales).clip(-self.top, self.top)
        return (
            self.round_e2m1(scaled) if self.codes is UINT8 else cast(scaled, FLOAT32, self.codes)[0]
        )

    def round_e2m1(self, scaled: Array) -> Array:
        """A tie goes to the even code."""
        sizes, codes = np.abs(scaled), np.signbit(scaled) * np.uint8(8)
        for below, bound in enumerate(_E2M1_BOUNDS):
            codes += sizes >= bound if below % 2 else sizes > bound
        return codes


class _CompressedTensors(_Rounding):
    """It computes in the dtype of the scales, and rounds a power of two up only from 1.75."""

    def choose_for_zeros(self) -> float:
        return float(_describe(self.scales).eps)

    def choose_exponents(self, largest: Array) -> Array:
        exponents = (largest.view(np.int32) + (1 << _MANTISSA_BITS - 2)) >> _MANTISSA_BITS
        return exponents - int(np.log2(self.top))

    def divide(self, values: Array, scales: Array) -> Array:
        return values / scales if self.is_power else _round_to(values / scales, self.scales)


class _ModelOpt(_Rounding):
    def round_e2m1(self, scaled: Array) -> Array:
        """A tie goes to the smaller code, and zero is negative."""
        sizes, codes = np.abs(scaled), (scaled <= 0) * np.uint8(8)
        for bound in _E2M1_BOUNDS:
            codes += sizes > bound
        return codes


class _ComfyUi(_Rounding):
    """It multiplies by the reciprocal of a scale, and computes in the dtype of the weight."""

    def divide_largest(self, largest: Array) -> Array:
        return _round_to(largest / self.top, self._choose_dtype())

    def divide(self, values: Array, scales: Array) -> Array:
        if self.is_power:
            return values / scales
        dtype = self._choose_dtype()
        factors = _round_to(1 / scales, dtype)
        if not np.isfinite(factors).all():  # as float16 is too narrow for small weights
            return values / scales
        return _round_to(values * factors, dtype)

    def _choose_dtype(self) -> DType:
        return self.values if self.values.itemsize == 2 else FLOAT32


_ROUNDINGS = {"compressed-tensors": _CompressedTensors, "modelopt": _ModelOpt, "comfyui": _ComfyUi}


def _describe(dtype: DType) -> Any:
    return ml_dtypes.finfo(numpy_dtype(dtype))  # type: ignore[no-untyped-call,unused-ignore]


def _round_to(values: Array, dtype: DType) -> Array:
    return to_float32(cast(values, FLOAT32, dtype)[0], dtype)


def encode(
    old: Tensor, values: Tensor, scheme: str, settings: Mapping[str, Any]
) -> list[tuple[Tensor, Tensor]] | None:
    """Pair a weight's old codes and scales with new ones. None if rounding cannot make them.

    Codes that have no scale are paired with the values, which have yet to be cast.
    """
    weight, values = undo(unrounded(old), values)
    if not isinstance(weight, ScaledCodes):
        return None
    codes, (scales, zero, bias, divisor) = weight.inner, weight._terms
    if bias is not None or divisor is not None or weight._groups is not None:
        return None
    if zero.numpy().any() if isinstance(zero, Tensor) else zero:
        return None
    is_fp8 = codes.dtype in FP8 and weight._table is None
    if not isinstance(scales, Tensor):
        return [(codes, values)] if is_fp8 and scales == 1 else None
    if not (is_fp8 or (weight._table == E2M1 and scales.dtype is E8M0)):
        return None
    is_power = scales.dtype is E8M0 or settings.get("scale_fmt") == "ue8m0"
    rounding = _ROUNDINGS.get(scheme, _Rounding)(codes.dtype, scales.dtype, values.dtype, is_power)
    block = weight._block if scales.size > 1 else values.shape
    new_scales = BlockScales(values, block, scales.dtype, rounding.choose_scales)
    return [
        (codes, RoundedCodes(new_scales, codes.dtype, rounding.round_codes)),
        (scales, new_scales),
    ]
