"""TIES's trimming: each change keeps its largest magnitudes (Yadav and others, 2023).

Exactly floor(density * n) of n values stay, and at least one. Of equal ones, the earliest stay.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ptfile.dtypes import DType
from ptfile.kernels.arrays import Array
from ptfile.kernels.changes import DIGIT_BITS, Term, Values, count_digits, find_magnitudes
from ptfile.tensors.base import Tensor
from ptfile.tensors.merged import MergeInputs


class _Found(Exception):
    """Ends a pass early, with the position that it looked for."""


def find_terms(inputs: MergeInputs, weights: Sequence[float], density: float) -> Iterator[Term]:
    assert inputs.base is not None
    size = inputs.base.size * inputs.width
    wanted = max(int(density * size), 1)
    for tensor, weight in zip(inputs.tensors, weights, strict=True):
        if wanted == size:
            yield Term(weight)
            continue
        pair = tensor, inputs.base
        threshold, equal, kept = _find_threshold(inputs, pair, wanted)
        is_split = threshold and kept < equal  # a change of 0 is the same, kept or not
        last = _find_position(inputs, pair, threshold, kept) if is_split else size
        yield Term(weight, threshold=threshold, last=last)


def _find_threshold(
    inputs: MergeInputs, pair: Sequence[Tensor], wanted: int
) -> tuple[int, int, int]:
    """Find the bits of the least magnitude among the `wanted` largest, 16 of them in each pass.

    Also return how many changes have just that magnitude, and how many of those are wanted.
    """
    prefix = 0
    for shift in reversed(range(0, 8 * inputs.precision.itemsize, DIGIT_BITS)):
        count = partial(_count, inputs.precision, shift, prefix)
        counts = inputs.total(pair, count, np.zeros(1 << DIGIT_BITS, np.int64))
        digits = np.flatnonzero(counts != 0)[::-1]
        from_top = np.cumsum(counts[digits])
        index = np.searchsorted(from_top, wanted)
        equal = int(counts[digits[index]])
        wanted -= int(from_top[index]) - equal
        prefix = prefix << DIGIT_BITS | int(digits[index])
    return prefix, equal, wanted


def _count(
    precision: DType, shift: int, prefix: int, _: int, values: Values, base: Values
) -> Array:
    return count_digits(values, base, precision, shift, prefix)


def _find_position(inputs: MergeInputs, pair: Sequence[Tensor], magnitude: int, rank: int) -> int:
    """Find the position of the change that is number `rank`, from 1, of those of a magnitude."""
    prefix, digit = divmod(magnitude, 1 << DIGIT_BITS)

    def count(start: int, values: Values, base: Values) -> tuple[int, int, Values, Values]:
        counts = count_digits(values, base, inputs.precision, 0, prefix)
        return int(counts[digit]), start, values, base

    def pass_over(box: tuple[int, int, Values, Values]) -> None:
        nonlocal rank
        equal, start, values, base = box
        if rank <= equal:
            places = np.flatnonzero(find_magnitudes(values, base, inputs.precision) == magnitude)
            raise _Found(start + int(places[rank - 1]))
        rank -= equal

    try:
        inputs.measure(pair, count, pass_over)
    except _Found as found:
        return int(found.args[0])
    raise AssertionError("an earlier pass counted more")
