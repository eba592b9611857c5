"""Sums of hashed elements, which propose the pairs that are then confirmed."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

from ptfile.dtypes import FLOAT32, DType
from ptfile.kernels.hashes import hash_sum, hashes
from ptfile.operations.match.ways import values_of
from ptfile.sources.jobs import Job, Progress
from ptfile.tensors.base import Array, Box, Tensor, box_slices
from ptfile.tensors.streaming import Pass

Rounding: TypeAlias = DType | None  # the narrow type that the values are seen in
LONGEST_MARGIN = 1 << 20
_WORD = (1 << 32) - 1


class Print(NamedTuple):
    size: int
    total: int
    rounding: Rounding


def rounding_of(tensor: Tensor) -> Rounding:
    dtype = values_of(tensor).dtype
    return dtype if dtype.kind == "f" and dtype.itemsize < 4 else None


class Fingerprint:
    """Of one tensor, as each of some types would hold it."""

    __slots__ = ("_any_hash", "_totals", "values")

    def __init__(self, tensor: Tensor, roundings: Collection[Rounding]) -> None:
        self.values = values_of(tensor)
        self._totals = dict.fromkeys(roundings, 0)
        self._any_hash = 0

    def prints(self) -> list[Print]:
        return [Print(self.values.size, t & _WORD, r) for r, t in self._totals.items()]

    @property
    def is_constant(self) -> bool:
        return self.prints()[0].total == self._any_hash * self.values.size & _WORD

    @property
    def is_blank(self) -> bool:
        """All zeros or all ones, which any tensor may be by chance."""
        return self.is_constant and self._any_hash in _blank_hashes()

    def jobs(self, reading: Pass) -> Iterator[Job]:
        dtype, first = self.values.dtype, next(iter(self._totals))

        def measure(box: Box) -> tuple[int, list[int]]:
            array = reading.values(self.values, box).reshape(-1)
            totals = [hash_sum(array, dtype, rounding) for rounding in self._totals]
            return hash_sum(array[:1], dtype, first), totals

        def add(found: tuple[int, list[int]]) -> None:
            self._any_hash = found[0]
            for rounding, total in zip(self._totals, found[1], strict=True):
                self._totals[rounding] += total

        if self.values.size:
            yield from reading.map([self.values], measure, add, any_order=True)


@cache
def _blank_hashes() -> list[int]:
    return [hash_sum(np.full(1, value, np.float32), FLOAT32, None) for value in (0, 1)]


def take(wanted: Sequence[Fingerprint], threads: int | None, progress: Progress | None) -> None:
    """This is the read that checks the checksums."""
    reading = Pass([each.values for each in wanted], threads)
    work = (job for each in wanted for job in each.jobs(reading))
    reading.run(work, progress, sum(each.values.nbytes for each in wanted))


def margins(tensor: Tensor, rounding: Rounding, threads: int | None) -> dict[int, Array]:
    """For each axis, the sum at each of its indexes, from which any window's follows.

    Each is a matrix. For the later axes of a stack of matrices, it has a row for each of them.
    """
    shape, tables = tensor.shape, {}
    for axis, length in enumerate(shape):
        has_slabs = axis and tensor.ndim > 2 and shape[0] * length <= LONGEST_MARGIN
        if 1 < length <= LONGEST_MARGIN:
            tables[axis] = np.zeros((shape[0] if has_slabs else 1, length), np.uint32)

    def kept(axis: int) -> tuple[int, ...]:
        return (0, axis) if len(tables[axis]) > 1 else (axis,)

    def measure(box: Box) -> tuple[Box, list[Array]]:
        hashed = hashes(reading.values(tensor, box), tensor.dtype, rounding)
        others = (tuple(a for a in range(len(box)) if a not in kept(axis)) for axis in tables)
        return box, [hashed.sum(axes, np.uint32) for axes in others]

    def add(found: tuple[Box, list[Array]]) -> None:
        for (axis, table), sums in zip(tables.items(), found[1], strict=True):
            table[(..., *box_slices(tuple(found[0][a] for a in kept(axis)))[:-1])] += sums

    if tables:
        reading = unchecked_pass([tensor], threads)
        reading.run(reading.map([tensor], measure, add, any_order=True))
    return tables


def unchecked_pass(tensors: Sequence[Tensor], threads: int | None) -> Pass:
    """Otherwise each window of a tensor would cost a read of all of it."""
    reading = Pass(tensors, threads)
    reading.reader.checks = False
    return reading
