"""`stats`: each tensor's range, moments and non-finite counts, in float64 and constant memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ptfile import checkpoint as checkpoints
from ptfile.errors import Error, check_choice
from ptfile.limits import Limits
from ptfile.operations.reports import Report, sorted_by
from ptfile.sources.jobs import Job, Progress
from ptfile.sources.locations import AnySource, StorageOptions
from ptfile.tensors.base import Array, Box, MetaTensor, Tensor, box_shape
from ptfile.tensors.sparse import SparseTensor
from ptfile.tensors.streaming import Pass, check_amplification, dense
from ptfile.tensors.strided import StridedTensor
from ptfile.trees.patterns import Globs
from ptfile.trees.selection import Key

STEP = 1 << 15  # elements at a time: as float64 they stay in the cache
BINS, SAMPLE = 8, 4096
SORT_FIELDS = ("name", "size", "min", "max", "mean", "std", "norm", "zeros", "nan", "inf")


@dataclass(frozen=True)
class TensorStats:
    """All but the counts are of the finite values, and None if there are too few.

    `std` divides by n - 1, as torch does. A complex tensor is measured by its magnitudes.
    `histogram` is of an evenly spaced sample, in equal bins from `min` to `max`.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    norm: float
    zeros: int
    nan: int
    inf: int
    histogram: tuple[int, ...]


@dataclass(frozen=True)
class StatsReport(Report):
    """`ok` is false if there is a NaN. `skipped` are meta tensors and packed types."""

    tensors: tuple[TensorStats, ...]
    skipped: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not any(tensor.nan for tensor in self.tensors)


def stats(
    source: AnySource,
    *,
    key: Key = None,
    include: Globs = None,
    exclude: Globs = None,
    sort: str | None = None,
    member: str | int | None = None,
    all_tensors: bool = False,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> StatsReport:
    """Measure every tensor. `sort` names a field; the largest come first, or for min the least."""
    if sort is not None:
        check_choice("sort", sort, SORT_FIELDS)
    options: Any = {"member": member, "limits": limits, "storage_options": storage_options}
    with checkpoints.open(source, key=key, all_tensors=all_tensors, **options) as checkpoint:
        chosen = checkpoint._filtered(include, exclude)
        tensors = {
            n: t for n, t in chosen.items() if t.dtype.kind != "p" and not isinstance(t, MetaTensor)
        }
        tallies = {
            identity: _Tally(t)
            for identity, t in {t._identity(): t for t in tensors.values()}.items()
        }
        reading = Pass(tensors.values(), threads)
        check_amplification([tally.data for tally in tallies.values()], checkpoint._session.limits)
        work = (job for tally in tallies.values() for job in tally.jobs(reading))
        reading.run(work, progress, sum(tally.data.nbytes for tally in tallies.values()))
    rows = [tallies[tensor._identity()].row(name) for name, tensor in tensors.items()]
    skipped = tuple(name for name in chosen if name not in tensors)
    return StatsReport(checkpoint._file, sorted_by(rows, sort), skipped)


class _Moments:
    """Of the finite values: their count and mean, and the sum of squared distances from it."""

    def __init__(self) -> None:
        self.count = self.zeros = self.nan = self.inf = 0
        self.mean = self.spread = self.squares = 0.0
        self.least, self.most = math.inf, -math.inf
        self.sample: list[Array] = []

    def add(self, other: _Moments) -> None:
        """Chan's rule, which stays exact where a sum of squares would cancel."""
        count, shift = self.count + other.count, other.mean - self.mean
        if not self.count:
            self.mean, self.spread = other.mean, other.spread
        elif other.count:
            self.spread += other.spread + shift * shift * self.count * other.count / count
            self.mean += shift * other.count / count
        self.count, self.zeros = count, self.zeros + other.zeros
        self.nan, self.inf = self.nan + other.nan, self.inf + other.inf
        self.least, self.most = min(self.least, other.least), max(self.most, other.most)
        self.squares += other.squares
        self.sample += other.sample


def _measure(array: Array, every: int) -> _Moments:
    total, flat = _Moments(), array.reshape(-1)
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, STEP):
            total.add(_measure_step(flat[start : start + STEP], every))
    return total


def _measure_step(part: Array, every: int) -> _Moments:
    found = _Moments()
    if "complex" in part.dtype.name:
        wide = part.astype(np.complex128)
        values = np.where(np.isnan(wide), np.nan, np.abs(wide))
    else:
        values = part.astype(np.float64)
    least, most = float(values.min()), float(values.max())
    if not (math.isfinite(least) and math.isfinite(most)):
        found.nan = int(np.count_nonzero(np.isnan(values)))
        values = values[np.isfinite(values)]
        found.inf = part.size - values.size - found.nan
        if not values.size:
            return found
        least, most = float(values.min()), float(values.max())
    found.count, found.least, found.most = values.size, least, most
    found.zeros = int(np.count_nonzero(values == 0)) if least <= 0 <= most else 0
    found.sample = [values[::every].copy()]
    found.mean = float(values.sum()) / values.size
    values -= found.mean
    found.spread = float(np.einsum("i,i", values, values))
    found.squares = found.spread + found.mean * found.mean * values.size
    return found


class _Tally:
    """One tensor's moments. A value that stride 0 repeats is read once and weighed."""

    def __init__(self, tensor: Tensor) -> None:
        if fault := tensor._fault():
            raise tensor._blame(fault)
        self._tensor, self._moments, self._repeats = tensor, _Moments(), 1
        self._histogram: tuple[int, ...] = (0,) * BINS
        self.data = tensor if isinstance(tensor, SparseTensor) else dense(tensor)
        if isinstance(tensor, StridedTensor) and tensor.size and 0 in tensor.strides:
            shape = tuple(n if s else 1 for n, s in zip(tensor.shape, tensor.strides, strict=True))
            self.data = tensor._view(shape, tensor.strides, tensor.offset)
            self._repeats = tensor.size // self.data.size

    def jobs(self, reading: Pass) -> Iterator[Job]:
        data, every = self.data, max(self.data.size // SAMPLE, 1) | 1

        def measure(box: Box) -> _Moments:
            return _measure(reading.read(data, box), every)

        if isinstance(data, SparseTensor):
            yield Job(data.nbytes, partial(_measure_sparse, data, reading), self._moments.add)
        else:
            for box in reading.boxes(data):
                size = math.prod(box_shape(box)) * data.dtype.itemsize
                yield Job(size, partial(measure, box), self._moments.add)
        yield Job(0, None, self._bin_sample)

    def _bin_sample(self, _: None) -> None:
        found = self._moments
        if found.sample:
            width = found.most / BINS - found.least / BINS
            with np.errstate(all="ignore"):
                places = np.nan_to_num(
                    (np.concatenate(found.sample) / 2 - found.least / 2) / width * 2
                )
            bins = places.clip(0, BINS - 1).astype(np.intp)
            self._histogram, found.sample = tuple(np.bincount(bins, minlength=BINS).tolist()), []

    def row(self, name: str) -> TensorStats:
        found, times, tensor = self._moments, self._repeats, self._tensor
        count = found.count * times
        return TensorStats(
            name=name,
            dtype=tensor.dtype.name,
            shape=tensor.shape,
            size=tensor.size,
            min=found.least if count else None,
            max=found.most if count else None,
            mean=found.mean if count else None,
            std=math.sqrt(found.spread * times / (count - 1)) if count > 1 else None,
            norm=math.sqrt(found.squares * times),
            zeros=found.zeros * times,
            nan=found.nan * times,
            inf=found.inf * times,
            histogram=self._histogram,
        )


def _measure_sparse(tensor: SparseTensor, reading: Pass) -> _Moments:
    try:
        _, values = tensor._coalesced_entries(reading.reader)
    except Error as error:
        raise tensor._blame(error) from None
    every = max(tensor.size // SAMPLE, 1)
    found, absent = _measure(values, every), _Moments()
    if tensor.size > values.size:
        absent.count = absent.zeros = tensor.size - values.size
        absent.least = absent.most = 0.0
        absent.sample = [np.zeros(absent.count // every)]
        found.add(absent)
    return found
