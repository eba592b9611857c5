"""`stats`: each tensor's range, moments and non-finite counts, in float64 and constant memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from ptfile import collector, markup
from ptfile.errors import Error, check_choice
from ptfile.float_mode import in_default_float_mode
from ptfile.kernels.moments import Moments, measure
from ptfile.limits import Limits
from ptfile.markup import badge, cell, name_cell, number_cell, section
from ptfile.models.dense import decode
from ptfile.models.whole import WholeModelOpener
from ptfile.opening.inputs import Input, opened
from ptfile.reports import Report, sorted_by
from ptfile.sources.jobs import Job, Progress
from ptfile.sources.locations import StorageOptions
from ptfile.tensors.base import Array, Tensor
from ptfile.tensors.runs import Run, gather_runs, read_arrays
from ptfile.tensors.sparse import SparseTensor
from ptfile.tensors.streaming import Pass, check_amplification
from ptfile.tensors.strided import without_repeats
from ptfile.tensors.ties import tie_groups
from ptfile.text import counted, shape_text
from ptfile.trees.patterns import Filters, Globs, as_list
from ptfile.trees.selection import Key

BINS, SAMPLE = 8, 4096
MEASURES = ("min", "max", "mean", "std", "norm")
SORT_FIELDS = ("name", "size", *MEASURES, "zeros", "nan", "inf")
Policy: TypeAlias = Literal["nan", "inf"]
POLICIES = get_args(Policy)
_BAR_WIDTH, _TALLEST_BAR = 7, 16  # pixels


@dataclass(frozen=True)
class TensorStats:
    """One tensor's statistics. All but the counts are of its finite values, or None if too few.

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
    """Each tensor's statistics. `ok` is false on a NaN, or with `fail_on="inf"` on an infinity.

    `skipped` are meta tensors and packed types. `passed_over` are other weights in the same folder
    or archive, which were not read.
    """

    tensors: tuple[TensorStats, ...]
    skipped: tuple[str, ...]
    passed_over: tuple[str, ...] = ()
    _fail_on: Policy = field(default="nan", repr=False, kw_only=True)
    _has_matches: bool = field(default=True, repr=False, compare=False, kw_only=True)

    @property
    def ok(self) -> bool:
        return not any(t.nan or (t.inf and self._fail_on == "inf") for t in self.tensors)

    def _repr_html_(self) -> str:
        return _render_page(self)


@in_default_float_mode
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
    with (
        opened(
            source,
            key,
            member=member,
            all_tensors=all_tensors,
            limits=limits,
            storage_options=storage_options,
            opener_class=WholeModelOpener,
        )._checked() as checkpoint,
        collector.Paused(),
    ):
        filters = Filters(include, exclude)
        decode(checkpoint).require_understood(filters.passes)
        chosen = checkpoint._filtered(filters)
        tensors = {n: t for n, t in chosen.items() if t.dtype.kind != "p" and not t._is_meta}
        groups = tie_groups(tensors)
        accumulators = [_StatsAccumulator(tensors[names[0]]) for names in groups]
        reading = Pass(tensors.values(), threads)
        check_amplification([each.data for each in accumulators], checkpoint._limits)
        work = _make_jobs(accumulators, reading)
        with collector.Resumed(), collector.frozen(len(accumulators)):
            reading.run(work, progress, sum(each.data.nbytes for each in accumulators))
        by_name = {n: each for names, each in zip(groups, accumulators, strict=True) for n in names}
        rows = [by_name[name].get_stats(name) for name in tensors]
    if non_finite:
        rows = [row for row in rows if row.nan or row.inf]
    skipped = tuple(name for name in chosen if name not in tensors)
    passed_over = tuple(checkpoint._contents.passed_over)
    return StatsReport(
        checkpoint._file, sorted_by(rows, sort), skipped, passed_over, _fail_on=fail_on
    )


def measure_run_file(source: Input, *, include: Globs, exclude: Globs, **rest: Any) -> StatsReport:
    """Call `stats` on one file of many, passing over the patterns that match nothing in it."""
    if not (include or exclude):
        return stats(source, **rest)
    opening = {key: rest.pop(key) for key in ("key", "member", "storage_options")}
    opening |= {key: rest[key] for key in ("all_tensors", "limits")}
    with opened(source, **opening, opener_class=WholeModelOpener) as held:
        decode(held)
        wanted, unwanted = (
            [glob for glob in as_list(globs) if any(map(Filters(glob, None).passes, held))]
            for globs in (include, exclude)
        )
        if include and not wanted:
            return StatsReport(held._file, (), (), (), _has_matches=False)
        return stats(held, include=wanted, exclude=unwanted, **rest)


class _StatsAccumulator:
    """Adds up one tensor's moments. A value that stride 0 repeats is read once and weighed."""

    def __init__(self, tensor: Tensor) -> None:
        if fault := tensor._fault():
            raise tensor._blame(fault)
        self._tensor, self._moments = tensor, Moments()
        self._histogram: tuple[int, ...] = (0,) * BINS
        self.data = without_repeats(tensor._dense() if tensor.layout == "strided" else tensor)
        self._repeats = tensor.size // self.data.size if tensor.size else 1

    def make_jobs(self, reading: Pass) -> Iterator[Job]:
        """Yield the jobs that measure the tensor, and a last job that makes its histogram."""
        data, add = self.data, self._moments.add
        if isinstance(data, SparseTensor):
            yield Job(data.nbytes, partial(_measure_sparse, data, reading), add)
        else:
            yield from reading.map(
                (data,), lambda box: self._measure(reading.values(data, box)), add, any_order=True
            )
        yield Job(0, None, lambda _: self._bin_sample())

    def measure_whole(self, values: Array) -> None:
        """Measure all of the data at once, and make its histogram."""
        self._moments.add(self._measure(values))
        self._bin_sample()

    def _measure(self, values: Array) -> Moments:
        return measure(values, self.data.dtype, every=max(self.data.size // SAMPLE, 1) | 1)

    def _bin_sample(self) -> None:
        """Count the sampled values into equal bins, and drop the sample."""
        found = self._moments
        if found.sample and found.count:
            least, most = (math.ldexp(end, -found.exponent) for end in (found.least, found.most))
            width = (most - least) / BINS or math.inf  # equal values share the first bin
            with np.errstate(all="ignore"):
                sample = np.concatenate(found.sample)
                sample = np.ldexp(sample, -found.exponent) if found.exponent else sample
                bins = np.minimum(((sample - least) / width).astype(np.intp), BINS - 1)
            self._histogram, found.sample = tuple(np.bincount(bins, minlength=BINS).tolist()), []

    def get_stats(self, name: str) -> TensorStats:
        """Return the statistics once the jobs have run, under one of the tensor's names."""
        found, times, tensor = self._moments, self._repeats, self._tensor
        count, spread = found.count * times, found.spread * times
        return TensorStats(
            name=name,
            dtype=tensor.dtype.name,
            shape=tensor.shape,
            size=tensor.size,
            min=found.least if count else None,
            max=found.most if count else None,
            mean=found.unscaled(found.mean) if count else None,
            std=found.unscaled(math.sqrt(spread / (count - 1))) if count > 1 else None,
            norm=found.unscaled(math.sqrt(found.squares * times)),
            zeros=found.zeros * times,
            nan=found.nan * times,
            inf=found.inf * times,
            histogram=self._histogram,
        )


def _make_jobs(accumulators: Iterable[_StatsAccumulator], reading: Pass) -> Iterator[Job]:
    """Yield the jobs that measure every tensor. Small ones are read in runs."""
    for each in gather_runs(accumulators, lambda accumulator: (accumulator.data,)):
        if isinstance(each, Run):
            yield Job(each.size, partial(_measure_run, each, reading))
        else:
            yield from each.make_jobs(reading)


def _measure_run(run: Run[_StatsAccumulator], reading: Pass) -> None:
    arrays = read_arrays(run, reading)
    for accumulator in run.items:
        accumulator.measure_whole(arrays[accumulator.data])


def _measure_sparse(tensor: SparseTensor, reading: Pass) -> Moments:
    """Measure a sparse tensor's stored values, and add the zeros that it leaves out."""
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


def _render_page(report: StatsReport) -> str:
    """Render a row and a histogram for each tensor, the tensors with NaN or Inf first."""
    broken = [tensor for tensor in report.tensors if tensor.nan or tensor.inf]
    finite = [tensor for tensor in report.tensors if not (tensor.nan or tensor.inf)]
    # Safetensors puts integers first, so counters would fill the screen.
    scalars, arrays = [t for t in finite if not t.shape], [t for t in finite if t.shape]
    verdicts = [
        badge(f"{count:,} with {title}", colour)
        for title, colour, count in (
            ("NaN", markup.RED, sum(1 for tensor in broken if tensor.nan)),
            ("Inf", markup.YELLOW, sum(1 for tensor in broken if tensor.inf)),
        )
        if count
    ] or [badge("no NaN or Inf", markup.GREEN)]
    columns = ("<dtype and shape", "histogram", *MEASURES, "zeros")
    total = counted(len(report.tensors), "tensor")
    return markup.page(
        markup.line(f"{markup.file_name(report.file)}: {total} {' '.join(verdicts)}"),
        section(
            f"<b>{len(broken):,} not finite</b>, measured by their finite values",
            ("<name", "NaN", "Inf", *columns),
            broken,
            partial(_render_tensor, with_counts=True),
            field="tensors",
            ranking=("worst", lambda t: (t.nan / t.size, t.inf / t.size)),
        ),
        section(
            f"<b>{len(arrays):,} finite</b>",
            ("<name", *columns),
            arrays,
            _render_tensor,
            field="tensors",
        ),
        section(
            f"<b>{counted(len(scalars), 'finite scalar')}</b>",
            ("<name", "<dtype", "value"),
            scalars,
            _render_scalar,
            field="tensors",
            is_open=not arrays,
        ),
        markup.names("not measured, being meta or packed", report.skipped, field="skipped"),
        markup.names("with other weights, not read", report.passed_over, field="passed_over"),
    )


def _render_tensor(tensor: TensorStats, with_counts: bool = False) -> Iterator[str]:
    yield name_cell(tensor.name)
    if with_counts:
        for count, colour in ((tensor.nan, markup.RED), (tensor.inf, markup.YELLOW)):
            yield cell(badge(f"{count:,}", colour) if count else "0")
    yield markup.tag_cell(tensor.dtype + shape_text(tensor.shape))
    is_constant = tensor.min is not None and tensor.min == tensor.max
    yield cell(markup.dim("constant") if is_constant else _render_histogram(tensor.histogram))
    yield from (number_cell(getattr(tensor, measure)) for measure in MEASURES)
    yield number_cell(tensor.zeros)


def _render_scalar(tensor: TensorStats) -> tuple[str, ...]:
    dtype = f"{tensor.dtype}, by magnitude" if "complex" in tensor.dtype else tensor.dtype
    return name_cell(tensor.name), markup.tag_cell(dtype), number_cell(tensor.max)


def _render_histogram(counts: tuple[int, ...]) -> str:
    """Draw counts as bars. Heights are rounded up, so that a bin with anything in it shows."""
    tallest = max(counts)
    if not tallest:
        return ""
    bars = (markup.block(_BAR_WIDTH, -(-_TALLEST_BAR * count // tallest)) for count in counts)
    hint = f"a sample, in equal bins from min to max: {' '.join(map(str, counts))}"
    return markup.chart(bars, _BAR_WIDTH * len(counts), hint)
