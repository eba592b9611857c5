"""`ptfile stats`: prints a table for one file, or a line for each file of a training run."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from ptfile.cli import options, terminal
from ptfile.cli.runs import Run
from ptfile.errors import UsageError
from ptfile.operations.batch import Failure
from ptfile.operations.stats import (
    MEASURES,
    POLICIES,
    SORT_FIELDS,
    StatsReport,
    TensorStats,
    measure_run_file,
    stats,
)
from ptfile.reports import strict
from ptfile.sources.locations import display_name
from ptfile.text import counted, listing, natural_order, quoted

EXAMPLES = """\b
Examples:
  ptfile stats last.ckpt --key state_dict
  ptfile stats last.ckpt --sort max | head
  ptfile stats -r run/ --non-finite --fail-on inf --jobs 4
"""
_COUNTS = ("zeros", "nan", "inf")
_BARS = " ▁▂▃▄▅▆▇█"


@click.command(epilog=EXAMPLES, short_help="Measure each tensor, and find NaN and Inf.")
@click.argument("files", nargs=-1, required=True, type=options.PATH)
@options.key
@options.filters
@options.sort(SORT_FIELDS)
@click.option("--non-finite", is_flag=True, help="List only the tensors that have NaN or Inf.")
@click.option(
    "--fail-on",
    type=click.Choice(POLICIES),
    default="nan",
    help="Exit with 1 on a NaN (nan, the default), or on a NaN or an Inf (inf).",
)
@options.all_tensors
@options.common
@options.threads
@options.many
def command(files: tuple[str, ...], as_json: bool, non_finite: bool, **rest: Any) -> int:
    """Print the minimum, maximum, mean, standard deviation and norm of each tensor in FILES.

    These cover the finite values; NaN and Inf are counted. Exits with 1 if there is a NaN.

    Several files are taken as a training run, in the order of their numbers. Each gets one line,
    and the first with a NaN is named.
    """
    is_run = rest["recursive"] or len(files) > 1
    # Text counts the finite tensors too, and the JSON of one file is not that of its report.
    rest |= {"non_finite": non_finite and as_json, "as_json": False}
    run = Run(rest)
    sources = sorted(run.sources(files), key=lambda source: natural_order(display_name(source)))
    each = partial(run.each, sources=sources, bar="measuring", in_order=True)
    if not is_run and len(sources) == 1:
        return each(stats, show=partial(_show_one, as_json, non_finite, rest["sort"]))
    printer = _RunPrinter([display_name(source) for source in sources], non_finite)
    reports: list[StatsReport] = []

    def show(report: StatsReport) -> None:
        reports.append(report)
        (_print_json_line if as_json else printer.show)(report)

    show_failure = _print_json_line if as_json else printer.show_failure
    status = each(measure_run_file, show=show, show_failure=show_failure)
    if rest["include"] and reports and not any(report._has_matches for report in reports):
        raise UsageError(f"--include {listing(rest['include'])} matches nothing in any file")
    if not as_json:
        printer.conclude()
    return status


def _show_one(as_json: bool, non_finite: bool, sort: str | None, report: StatsReport) -> None:
    if as_json:
        terminal.print_json(strict(report.tensors))
    else:
        _show_table([t for t in report.tensors if t.nan or t.inf or not non_finite], sort)
        terminal.say(_summarise(report.tensors), "bold")
    _note_skipped(report, "")


def _print_json_line(report: StatsReport | Failure) -> None:
    line = report.to_dict()
    line.setdefault("tensors", [])
    terminal.print_json(line, one_line=True)


class _RunPrinter:
    """Prints a line for each file of a training run, and then where the run went wrong."""

    def __init__(self, files: list[str], lists_tensors: bool) -> None:
        self._width = min(max(map(len, files), default=0), terminal.WIDEST_NAME)
        self._folder = os.path.dirname(os.path.commonprefix(files))  # noqa: RUF071
        self._lists_tensors = lists_tensors
        self._reports: list[StatsReport] = []

    def show(self, report: StatsReport) -> None:
        self._reports.append(report)
        line = f"{report.file:<{self._width}}  {_summarise(report.tensors)}"
        if measured := [t for t in report.tensors if t.max is not None]:
            # Integers are counters and random states, which would hide the weights' growth.
            largest = max(measured, key=lambda t: ("float" in t.dtype, _get_magnitude(t)))
            line += f"; largest {_get_magnitude(largest):.3g} in {quoted(largest.name)}"
        terminal.say(line, _pick_colour(report.tensors))
        if self._lists_tensors:
            _show_table([t for t in report.tensors if t.nan or t.inf], indent="  ")
        _note_skipped(report, f"{report.file}: ")

    def show_failure(self, failure: Failure) -> None:
        terminal.say(f"{failure.file:<{self._width}}  not measured", "red")

    def conclude(self) -> None:
        """Name the first file with an Inf and the first with a NaN: a mask may always hold Inf."""
        # A name such as last.ckpt sorts before step_100.ckpt, and was not saved before it.
        reports = sorted(self._reports, key=lambda report: not self._is_numbered(report.file))
        for count, title in (("inf", "Inf"), ("nan", "NaN")):
            for report in reports:
                if names := [t.name for t in report.tensors if getattr(t, count)]:
                    terminal.say(f"first {title}: {report.file}, in {listing(names, 3)}", "bold")
                    break
        if reports and not any(_pick_colour(report.tensors) for report in reports):
            terminal.say(f"no NaN or Inf in the {counted(len(reports), 'file')} measured", "bold")

    def _is_numbered(self, file: str) -> bool:
        return any(map(str.isdigit, file.removeprefix(self._folder)))


def _get_magnitude(tensor: TensorStats) -> float:
    return max(abs(tensor.min or 0), abs(tensor.max or 0))


def _pick_colour(tensors: Sequence[TensorStats]) -> str | None:
    if any(tensor.nan for tensor in tensors):
        return "red"
    return "yellow" if any(tensor.inf for tensor in tensors) else None


def _summarise(tensors: Sequence[TensorStats]) -> str:
    with_nan = sum(1 for tensor in tensors if tensor.nan)
    with_inf = sum(1 for tensor in tensors if tensor.inf)
    return f"{counted(len(tensors), 'tensor')}: {with_nan:,} with NaN, {with_inf:,} with Inf"


def _note_skipped(report: StatsReport, prefix: str) -> None:
    if report.skipped:
        terminal.note(
            f"{prefix}not measured, as they have no data (meta) or are packed: {listing(report.skipped)}"
        )
    if report.passed_over:
        terminal.note(f"{prefix}not read: {listing(report.passed_over, 3)}; give each by its path")


def _show_table(tensors: Sequence[TensorStats], sort: str | None = None, indent: str = "") -> None:
    """Print a row for each tensor: in fewer digits and with a histogram on a terminal."""
    on_terminal = terminal.is_terminal()
    # A terminal is narrow, so a count that is zero all the way down gives way to the histogram.
    counts = [c for c in _COUNTS if not on_terminal or any(getattr(t, c) for t in tensors)]
    has_bars = on_terminal and terminal.can_draw(_BARS)
    digits = 3 if on_terminal else 6
    rows = [
        [
            tensor.name,
            *("-" if (n := getattr(tensor, m)) is None else f"{n:.{digits}g}" for m in MEASURES),
            *(str(getattr(tensor, count)) for count in counts),
        ]
        for tensor in tensors
    ]
    columns: list[terminal.Column] = [("name", "<", None)]
    columns += [(name, ">", None) for name in (*MEASURES, *counts)]
    if has_bars:
        columns.append(("histogram", "<", "cyan"))
        for row, tensor in zip(rows, tensors, strict=True):
            row.append(_draw_bars(tensor.histogram))
    colours = [_pick_colour([tensor]) for tensor in tensors]
    spare = [title for title in ("histogram", "norm", "zeros") if title != sort]
    terminal.table(rows, columns, colours, lead=indent, optional=spare)


def _draw_bars(histogram: tuple[int, ...]) -> str:
    tallest = max(histogram) or 1
    return "".join(_BARS[-(-8 * count // tallest)] for count in histogram)
