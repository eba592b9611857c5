"""TIES's trimming: each change keeps its largest magnitudes (Yadav and others, 2023).

Exactly floor(density * n) of n values stay, and at least one. Of equal ones, the earliest stay.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ptfile.errors import CorruptError
from ptfile.kernels.arrays import Array
from ptfile.kernels.changes import DIGIT_BITS, Term, count_digits, find_magnitude
from ptfile.kernels.sums import Values
from ptfile.tensors.base import Tensor
from ptfile.tensors.merged import MergeInputs

SECTIONS = 8  # a tensor is counted in so many, so that a position is looked for in only one


class _Found(Exception):
    """Ends a pass early, with the position that it looked for."""


def find_terms(inputs: MergeInputs, weights: Sequence[float], density: float) -> Iterator[Term]:
    assert inputs.base is not None
    for tensor, weight in zip(inputs.tensors, weights, strict=True):
        threshold, last = (
            _Change(inputs, tensor, inputs.base).trim(density) if density < 1 else (0, 0)
        )
        yield Term(weight, threshold=threshold, last=last)


class _Change:
    """One source's change. Its magnitudes are handled as their bits, in digits of 16."""

    def __init__(self, inputs: MergeInputs, tensor: Tensor, base: Tensor) -> None:
        self._inputs, self._pair = inputs, (tensor, base)
        self._size, self._precision = tensor.size * inputs.width, inputs.precision

    def trim(self, density: float) -> tuple[int, int]:
        """Find the least magnitude that stays, and the last position at which an equal one stays.

        Each pass finds one more digit of it, and how many of those that begin so are still wanted.
        """
        prefix, wanted = 0, max(int(density * self._size), 1)
        for shift in reversed(range(0, 8 * self._precision.itemsize, DIGIT_BITS)):
            counts, sections = self._count(shift, prefix)
            digits = np.flatnonzero(counts != 0)[::-1]
            from_top = np.cumsum(counts[digits])
            index = np.searchsorted(from_top, wanted)
            digit = int(digits[index])
            wanted -= int(from_top[index] - counts[digit])
            prefix = prefix << DIGIT_BITS | digit
        if wanted == counts[digit] or not prefix:  # a change of 0 is the same, kept or not
            return prefix, self._size
        start, before = next(each for each in reversed(sections) if each[1][digit] < wanted)
        return prefix, self._find_position(prefix, wanted - int(before[digit]), start)

    def _count(self, shift: int, prefix: int) -> tuple[Array, list[tuple[int, Array]]]:
        """Count a digit's values. For the last digit, also list each section's start and the counts before it."""
        counts = np.zeros(1 << DIGIT_BITS, np.min_scalar_type(max(self._size, 1 << 16)))
        sections: list[tuple[int, Array]] = []

        def count(_: int, values: Values, base: Values) -> Array:
            return count_digits(values, base, self._precision, shift, prefix)

        def add(start: int, more: Array) -> None:
            if not shift and start * SECTIONS >= len(sections) * self._size:
                sections.append((start, counts.copy()))
            np.add(counts, more, out=counts)

        self._inputs.measure(self._pair, count, add)
        return counts, sections

    def _find_position(self, magnitude: int, rank: int, since: int) -> int:
        """Find the position of the change that is number `rank`, from 1, of those of a magnitude."""

        def find(_: int, values: Values, base: Values) -> Array:
            return find_magnitude(values, base, self._precision, magnitude)

        def pass_over(start: int, is_equal: Array) -> None:
            nonlocal rank
            if rank <= (equal := int(np.count_nonzero(is_equal))):
                raise _Found(start + int(np.flatnonzero(is_equal)[rank - 1]))
            rank -= equal

        try:
            self._inputs.measure(self._pair, find, pass_over, since)
        except _Found as found:
            return int(found.args[0])
        raise CorruptError("its values changed while it was read")
