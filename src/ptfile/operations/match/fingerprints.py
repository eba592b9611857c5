"""Fingerprints tensors by the sum of their hashed elements, which no rearrangement changes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from ptfile.dtypes import FLOAT32, DType
from ptfile.kernels.hashes import hash_sum, hashes
from ptfile.operations.match.derivations import to_dense
from ptfile.sources.jobs import Job, Progress
from ptfile.tensors.base import Array, Box, Tensor, box_slices
from ptfile.tensors.streaming import Pass

Rounding: TypeAlias = DType | None  # the narrow type that the values are seen in
LONGEST_TABLE = 1 << 20
MOST_STACKED_VECTORS = 8
_WORD = (1 << 32) - 1


class Fingerprint(NamedTuple):
    """A tensor's element count, and the sum of its hashes after rounding to a dtype."""

    size: int
    total: int
    rounding: Rounding


def get_rounding(tensor: Tensor) -> Rounding:
    """Return a tensor's dtype if it is a float narrower than float32, which rounds a source."""
    dtype = to_dense(tensor).dtype
    return dtype if dtype.kind == "f" and dtype.itemsize < 4 else None


class Fingerprinter:
    """Takes one tensor's fingerprint under each of several roundings, in a single read."""

    __slots__ = ("_any_hash", "_roundings", "_totals", "values")

    def __init__(self, tensor: Tensor, roundings: Sequence[Rounding]) -> None:
        self.values = to_dense(tensor)
        self._roundings, self._totals = roundings, (0,) * len(roundings)
        self._any_hash = 0

    def get_fingerprints(self) -> list[Fingerprint]:
        pairs = zip(self._totals, self._roundings, strict=True)
        return [Fingerprint(self.values.size, total, rounding) for total, rounding in pairs]

    @property
    def is_constant(self) -> bool:
        return self.get_fingerprints()[0].total == self._any_hash * self.values.size & _WORD

    @property
    def is_zeros_or_ones(self) -> bool:
        """Whether the tensor is all zeros or all ones, as unrelated tensors often are."""
        return self.is_constant and self._any_hash in _hash_zero_and_one()

    @property
    def is_unvaried(self) -> bool:
        """Whether the tensor is constant, and is not just one number that training has changed."""
        return self.is_zeros_or_ones or (self.is_constant and self.values.size != 1)

    @property
    def is_zeros(self) -> bool:
        return self.is_constant and self._any_hash == _hash_zero_and_one()[0]

    def make_jobs(self, reading: Pass) -> Iterator[Job]:
        """Yield the jobs that read the tensor and add up its hashes."""
        dtype, first = self.values.dtype, self._roundings[0]

        def measure(box: Box) -> tuple[int, list[int]]:
            array = reading.values(self.values, box).reshape(-1)
            totals = [hash_sum(array, dtype, rounding) for rounding in self._roundings]
            return hash_sum(array[:1], dtype, first), totals

        def add(found: tuple[int, list[int]]) -> None:
            self._any_hash = found[0]
            pairs = zip(self._totals, found[1], strict=True)
            self._totals = tuple([(before + more) & _WORD for before, more in pairs])

        if self.values.size:
            yield from reading.map([self.values], measure, add, any_order=True)


class FingerprintIndex:
    """Finds tensors by their fingerprints, in a twentieth of the memory that a dict would take."""

    def __init__(self, named: Mapping[str, Fingerprinter]) -> None:
        self._named = named

    @cached_property
    def _table(self) -> tuple[Array, list[str]]:
        """The sorted hashes of all the fingerprints, and the name of each one's tensor."""
        keys = (key for each in self._named.values() for key in each.get_fingerprints())
        codes = np.fromiter(map(hash, keys), np.int64)
        names = [name for name, each in self._named.items() for _ in each._roundings]
        order = codes.argsort(kind="stable")
        return codes[order], [names[at] for at in order]

    def find(self, key: Fingerprint) -> Iterator[str]:
        """Yield the names that have a fingerprint, in their order."""
        codes, names = self._table
        for at in range(codes.searchsorted(hash(key)), codes.searchsorted(hash(key), "right")):
            if key in self._named[names[at]].get_fingerprints():
                yield names[at]


@cache
def _hash_zero_and_one() -> list[int]:
    return [hash_sum(np.full(1, value, np.float32), FLOAT32, None) for value in (0, 1)]


def take_fingerprints(
    wanted: Sequence[Fingerprinter], threads: int | None, progress: Progress | None
) -> None:
    """Read all the tensors and fill in their fingerprints. Only this read checks the CRCs."""
    reading = Pass([each.values for each in wanted], threads)
    work = (job for each in wanted for job in each.make_jobs(reading))
    reading.run(work, progress, sum(each.values.nbytes for each in wanted))


def may_be_stack(tensor: Tensor) -> bool:
    """Whether each index of axis 0 may hold a tensor that is itself joined from several."""
    return tensor.ndim > 2 or (tensor.ndim == 2 and tensor.shape[0] <= MOST_STACKED_VECTORS)


def sum_along_axes(tensor: Tensor, rounding: Rounding, threads: int | None) -> dict[int, Array]:
    """Sum a tensor's hashes at each index of each axis, which gives any slice's fingerprint.

    Each axis gets a table of one row; in a stack, a row for each index of axis 0.
    """
    shape, tables = tensor.shape, {}
    for axis, length in enumerate(shape):
        is_stacked = axis and may_be_stack(tensor) and shape[0] * length <= LONGEST_TABLE
        if 1 < length <= LONGEST_TABLE:
            tables[axis] = np.zeros((shape[0] if is_stacked else 1, length), np.uint32)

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
        reading = make_unchecked_pass([tensor], threads)
        reading.run(reading.map([tensor], measure, add, any_order=True))
    return tables


def sum_squared_hashes(tensor: Tensor, rounding: Rounding, threads: int | None) -> int:
    """Take a second fingerprint, since among 100,000 tensors two share the first by chance."""
    reading, sums = make_unchecked_pass([tensor], threads), list[int]()

    def measure(box: Box) -> int:
        hashed = hashes(reading.values(tensor, box), tensor.dtype, rounding)
        return int(np.square(hashed, dtype=np.uint64).sum())

    reading.run(reading.map([tensor], measure, sums.append, any_order=True))
    return sum(sums) % (1 << 64)


def make_unchecked_pass(tensors: Sequence[Tensor], threads: int | None) -> Pass:
    """Make a pass that skips CRCs, which would cost a read of a whole tensor for each slice."""
    reading = Pass(tensors, threads)
    reading.reader.checks = False
    return reading
