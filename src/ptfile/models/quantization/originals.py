"""Recognises the dense original from which a quantized weight was rounded."""

from __future__ import annotations

from functools import partial

import numpy as np

from ptfile.dtypes import UINT8
from ptfile.kernels.arrays import new_array
from ptfile.kernels.codes import to_float32
from ptfile.tensors.base import Box, Tensor
from ptfile.tensors.codes import reinterpret
from ptfile.tensors.dequantized import ScaledCodes
from ptfile.tensors.rounded import unrounded
from ptfile.tensors.streaming import Pass
from ptfile.tensors.undoing import undo

# Of the way from a code's value to where the next code begins.
FURTHEST = 1 + 2**-10  # which leaves room for float32's own rounding
LEAST_MEAN = 0.4  # an original's values lie anywhere on that way, and so average 0.5


class _Strays(Exception):
    """A value is nearer to another code than to its own."""


def is_original(values: Tensor, quantized: Tensor) -> bool:
    """Whether rounding the values, under a weight's own scales, gives that weight's codes.

    The decoded weight plus a small update would too. It differs in lying close to the codes' values.
    """
    weight, values = undo(unrounded(quantized), values)
    if not isinstance(weight, ScaledCodes) or weight.inner.dtype.itemsize != 1:
        return False
    return lies_within(values, weight, _find_bounds(weight))


def lies_within(
    values: Tensor, weight: Tensor, bounds: list[Tensor], least_mean: float = LEAST_MEAN
) -> bool:
    """Whether values lie between the bounds of a weight's codes, and are spread over that room."""
    tensors = [values, weight, *bounds]
    reading, sums = Pass(tensors, 1), list[float]()
    try:
        reading.run(reading.map(tensors, partial(_add_up_ways, reading, tensors), sums.append))
    except _Strays:
        return False
    return sum(sums) >= least_mean * values.size


def _find_bounds(weight: ScaledCodes) -> list[Tensor]:
    """Make the tensors of the values at which the code below, and the code above, begin."""
    codes, table = weight.inner, weight._table
    if table is None:
        every = np.arange(256, dtype=np.uint8).view(new_array((), codes.dtype).dtype)
        levels = to_float32(every, codes.dtype)
    else:
        levels = np.array(table.numpy() if isinstance(table, Tensor) else table, np.float32)
    steps = np.unique(levels[np.isfinite(levels)])
    if len(steps) < 2:
        return [weight, weight]
    steps = np.pad(steps, 1, "reflect", reflect_type="odd")
    places = np.searchsorted(steps, levels).clip(1, len(steps) - 2)
    return [
        ScaledCodes(
            reinterpret(codes, UINT8), weight._block, weight._terms, tuple(bounds), weight._groups
        )
        for bounds in ((levels + steps[places + side]) / 2 for side in (-1, 1))
    ]


def _add_up_ways(reading: Pass, tensors: list[Tensor], box: Box) -> float:
    values, middle, *bounds = (to_float32(reading.values(t, box), t.dtype) for t in tensors)
    with np.errstate(all="ignore"):
        ways = np.maximum(*((values - middle) / (bound - middle) for bound in bounds))
    ways[values == middle] = 0
    if not (ways <= FURTHEST).all():
        raise _Strays
    return float(ways.sum())
