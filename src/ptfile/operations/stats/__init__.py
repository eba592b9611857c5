"""`stats`: each tensor's range, moments and non-finite counts, in float64 and constant memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from ptfile.errors import Error, check_choice
from ptfile.kernels.moments import Moments, measure
from ptfile.limits import Limits
from ptfile.opening.inputs import Input, opened
from ptfile.reports import Report, sorted_by
from ptfile.sources.jobs import Job, Progress
from ptfile.sources.locations import StorageOptions
from ptfile.tensors.base import Tensor
from ptfile.tensors.sparse import SparseTensor
from ptfile.tensors.streaming import Pass, check_amplification
from ptfile.tensors.strided import without_repeats
from ptfile.tensors.ties import tie_groups
from ptfile.trees.patterns import Filters, Globs, as_list
from ptfile.trees.selection import Key

BINS, SAMPLE = 8, 4096
SORT_FIELDS = ("name", "size", "min", "max", "mean", "std", "norm", "zeros", "nan", "inf")
Policy: TypeAlias = Literal["nan", "inf"]
POLICIES = get_args(Policy)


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
    """`ok` is false if there is a NaN, or with `fail_on="inf"` an infinity.

    `skipped` are meta tensors and packed types. `passed_over` are other weights in the same folder
    or archive, which were not read.
    """

    tensors: tuple[TensorStats, ...]
    skipped: tuple[str, ...]
    passed_over: tuple[str, ...] = ()
    _fail_on: Policy = field(default="nan", repr=False, kw_only=True)
    _has_chosen: bool = field(default=True, repr=False, compare=False, kw_only=True)

    @property
    def ok(self) -> bool:
        return not any(t.nan or (t.inf and self._fail_on == "inf") for t in self.tensors)

    def _repr_html_(self) -> str:
        from ptfile.operations.stats.page import as_html

        return as_html(self)


def stats(
    source: Input,
    *,
    key: Key = None,
    include: Globs = None,
    exclude: Globs = None,
    sort: str | None = None,
    non_finite: bool = False,
    fail_on: Policy = "nan",
    member: str | int | None = None,
    all_tensors: bool = False,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> StatsReport:
    """Measure every tensor, in float64 and constant memory.

    Args:
        source: A path, a URL, bytes, a binary file object, an open `Checkpoint`, or a list of
            those as ranks; or a tree of arrays and lazy tensors. It is not edited.
        key: A dotted path, or a tuple of steps, to the subtree to take.
        include: Globs on dotted paths; only what they match is taken, with all below it.
        exclude: Globs for what is left out.
        sort: A field of `TensorStats`. The largest come first, or for "min" the least.
        non_finite: List only the tensors that have a NaN or an infinity.
        fail_on: "nan", or "inf" to fail on either.
        member: One of several checkpoints in a file or folder, by name or position.
        all_tensors: Also name the tensors that are not weights.
        limits: How much a file may ask for.
        storage_options: For fsspec, where there is a URL.
        threads: By default one a core up to 8, or 12 for a URL.
        progress: Called with the bytes done and the total.

    Returns:
        A row for each tensor. The report is `ok` unless there is what `fail_on` names.

    Raises:
        UsageError: An option is wrong, or names something that the source does not have.
        NotACheckpointError: The source is something else.
        CorruptError: The source is damaged.
        LimitError: It asks for more than `limits` allows.

    Example:
        >>> ptfile.stats({"w": np.array([1.0, 3.0, np.nan])}).tensors[0].mean
        2.0
    """
    check_choice("fail_on", fail_on, POLICIES)
    if sort is not None:
        check_choice("sort", sort, SORT_FIELDS)
    with opened(
        source,
        key,
        member=member,
        all_tensors=all_tensors,
        limits=limits,
        storage_options=storage_options,
    )._checked() as checkpoint:
        chosen = checkpoint._filtered(Filters(include, exclude))
        tensors = {n: t for n, t in chosen.items() if t.dtype.kind != "p" and not t._is_meta}
        groups = tie_groups(tensors)
        tallies = [_Tally(tensors[names[0]]) for names in groups]
        reading = Pass(tensors.values(), threads)
        check_amplification([tally.data for tally in tallies], checkpoint._limits)
        work = (job for tally in tallies for job in tally.jobs(reading))
        reading.run(work, progress, sum(tally.data.nbytes for tally in tallies))
    by_name = {name: tally for names, tally in zip(groups, tallies, strict=True) for name in names}
    rows = [by_name[name].row(name) for name in tensors]
    if non_finite:
        rows = [row for row in rows if row.nan or row.inf]
    skipped = tuple(name for name in chosen if name not in tensors)
    passed_over = tuple(checkpoint._contents.passed_over)
    return StatsReport(
        checkpoint._file, sorted_by(rows, sort), skipped, passed_over, _fail_on=fail_on
    )


def stats_in_run(source: Input, *, include: Globs, exclude: Globs, **rest: Any) -> StatsReport:
    """One of many files, which need not have what each pattern names."""
    if not (include or exclude):
        return stats(source, **rest)
    opening = {key: rest.pop(key) for key in ("key", "member", "storage_options")}
    with opened(source, **opening, all_tensors=rest["all_tensors"], limits=rest["limits"]) as held:
        wanted, unwanted = (
            [glob for glob in as_list(globs) if any(map(Filters(glob, None).passes, held))]
            for globs in (include, exclude)
        )
        if include and not wanted:
            return StatsReport(held._file, (), (), (), _has_chosen=False)
        return stats(held, include=wanted, exclude=unwanted, **rest)


class _Tally:
    """One tensor's moments. A value that stride 0 repeats is read once and weighed."""

    def __init__(self, tensor: Tensor) -> None:
        if fault := tensor._fault():
            raise tensor._blame(fault)
        self._tensor, self._moments = tensor, Moments()
        self._histogram: tuple[int, ...] = (0,) * BINS
        self.data = without_repeats(tensor._dense() if tensor.layout == "strided" else tensor)
        self._repeats = tensor.size // self.data.size if tensor.size else 1

    def jobs(self, reading: Pass) -> Iterator[Job]:
        data, every = self.data, max(self.data.size // SAMPLE, 1) | 1
        add = self._moments.add
        if isinstance(data, SparseTensor):
            yield Job(data.nbytes, partial(_measure_sparse, data, reading), add)
        else:
            yield from reading.map(
                (data,),
                lambda box: measure(reading.values(data, box), data.dtype, every),
                add,
                any_order=True,
            )
        yield Job(0, None, self._bin_sample)

    def _bin_sample(self, _: None) -> None:
        found = self._moments
        if found.sample and found.count:
            least, most = (math.ldexp(end, -found.exponent) for end in (found.least, found.most))
            with np.errstate(all="ignore"):
                sample = np.ldexp(np.concatenate(found.sample), -found.exponent)
                places = np.nan_to_num((sample - least) / ((most - least) / BINS))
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
            mean=found.unscaled(found.mean) if count else None,
            std=found.unscaled(math.sqrt(found.spread * times / (count - 1)))
            if count > 1
            else None,
            norm=found.unscaled(math.sqrt(found.squares * times)),
            zeros=found.zeros * times,
            nan=found.nan * times,
            inf=found.inf * times,
            histogram=self._histogram,
        )


def _measure_sparse(tensor: SparseTensor, reading: Pass) -> Moments:
    try:
        _, values = tensor._coalesced_entries(reading.reader)
    except Error as error:
        raise tensor._blame(error) from None
    every = max(tensor.size // SAMPLE, 1)
    found, absent = measure(values, tensor.dtype, every), Moments()
    if tensor.size > values.size:
        absent.count = absent.zeros = tensor.size - values.size
        absent.least = absent.most = 0.0
        absent.sample = [np.zeros(absent.count // every)]
        found.add(absent)
    return found
