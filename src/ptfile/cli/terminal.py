"""Lines, tables, JSON, progress and the exit status. All text is escaped here, on its way out."""

from __future__ import annotations

import io
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, NoReturn, TextIO

from ptfile.errors import Error, FileWarning
from ptfile.sources.windows import writing_to_pipe
from ptfile.text import counted, listing, printable, quoted
from ptfile.wording import as_command

if TYPE_CHECKING:
    import rich.progress

    from ptfile.reports import Problem
    from ptfile.sources.jobs import Progress

Column = tuple[str, str, str | None]  # title, "<" or ">", colour

FINE, FINDING, FAILED, INTERRUPTED = 0, 1, 2, 130
WIDEST_NAME = 100  # one very long name should not push every other row aside
USUAL_WIDTH = 80
PROGRESS_FROM = 64 << 20
MOST_ALIKE = 5


def prepare_streams() -> None:
    """Windows would redirect in a code page, which lacks most letters that a name may have."""
    is_chosen = bool(os.environ.get("PYTHONIOENCODING", "").partition(":")[0])
    encoding = "utf-8" if os.name == "nt" and not is_chosen else None
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def is_terminal() -> bool:
    return sys.stdout.isatty()


def can_draw(characters: str) -> bool:
    """Whether they will reach the reader of stdout as they are."""
    if os.name == "nt" and not is_terminal():  # `more` and PowerShell decode by a code page
        return False
    try:
        characters.encode(sys.stdout.encoding or "utf-8")
    except UnicodeEncodeError:
        return False
    return True


def _styled(text: str, colour: str | None, stream: TextIO) -> str:
    if not colour or not stream.isatty() or os.environ.get("NO_COLOR"):
        return text
    import click

    if colour == "bold":
        return click.style(text, bold=True)
    if colour == "dim":
        return click.style(text, dim=True)
    return click.style(text, fg=colour)


def _write(text: str, stream: TextIO) -> None:
    with _reader_may_leave(stream):
        if "\x1b" in text:
            import click

            click.echo(text, stream)  # it knows how to colour a Windows console
        else:
            stream.write(text + "\n")
            stream.flush()


def flush() -> None:
    with _reader_may_leave(sys.stdout):
        sys.stdout.flush()


@contextmanager
def _reader_may_leave(stream: TextIO) -> Iterator[None]:
    """After `| head` has had enough, the work goes on unheard, since its status still counts."""
    try:
        with writing_to_pipe():
            yield
    except BrokenPipeError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def _get_width(stream: TextIO) -> int:
    """The columns of the terminal that a stream goes to. COLUMNS overrides them."""
    if (columns := os.environ.get("COLUMNS", "")).isdecimal() and int(columns):
        return int(columns)
    try:
        return os.get_terminal_size(stream.fileno()).columns or USUAL_WIDTH
    except OSError:  # the null device of Windows claims to be a terminal
        return USUAL_WIDTH


def _wrapped(text: str, stream: TextIO, *, by_clause: bool = False) -> str:
    """Escape a line, and on a terminal break it between words."""
    text = printable(text)
    if not stream.isatty():
        return text
    from ptfile.cli.narrow import wrap

    return wrap(text, _get_width(stream), _cells, by_clause=by_clause)


def say(text: str = "", colour: str | None = None) -> None:
    _write(_styled(_wrapped(text, sys.stdout), colour, sys.stdout), sys.stdout)


def say_all(lines: Iterable[str]) -> None:
    """In one write, since there may be a line for each of a million tensors."""
    _write("\n".join(map(printable, lines)), sys.stdout)


def note(text: str, colour: str | None = None) -> None:
    _write(_styled(_wrapped(text, sys.stderr), colour, sys.stderr), sys.stderr)


def error(text: str) -> None:
    """Print an error. On a terminal, its cause and its advice each begin a line."""
    lines = _wrapped(f"error: {text}", sys.stderr, by_clause=True)
    _write(_styled("error:", "red", sys.stderr) + lines.removeprefix("error:"), sys.stderr)


def show_warning(message: Warning | str, *details: object, **more: object) -> None:
    note(f"warning: {message}", "yellow")


def print_json(data: object, *, one_line: bool = False) -> None:
    """Print JSON in parts, since a large report's text would take as much memory as the job."""
    import json

    if not one_line and isinstance(data, list) and data and isinstance(data[0], dict):
        rows = ",\n".join(map(json.JSONEncoder(allow_nan=False).encode, data))
        pieces = iter(["[\n", rows, "\n]"])
    else:
        pieces = json.JSONEncoder(indent=None if one_line else 2, allow_nan=False).iterencode(data)
    with _reader_may_leave(sys.stdout):
        while part := "".join(islice(pieces, 10_000)):
            sys.stdout.write(part)
    _write("", sys.stdout)


def _cells(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def table(
    rows: Sequence[Sequence[str]],
    columns: Sequence[Column],
    row_colours: Sequence[str | None] = (),
    *,
    lead: str = "",
    optional: Sequence[str] = (),
) -> None:
    """Print rows that begin with `lead` and a name, under titles if any column has one.

    A narrow terminal does without the columns whose titles are `optional`, in that order.
    """
    if not rows:
        return
    titles = [title for title, _, _ in columns]
    lines = [[printable(cell) for cell in row] for row in rows]
    colours, leads = list(row_colours or [None] * len(rows)), [lead] * len(rows)
    if any(titles):
        lines, colours, leads = [titles, *lines], ["bold", *colours], [" " * len(lead), *leads]
    if is_terminal():
        spare = [titles.index(title) for title in optional if title in titles]
        _draw_table(lines, columns, colours, leads, spare)
        return
    widths = [max(map(_cells, column)) for column in zip(*lines, strict=True)]
    widths[0] = min(widths[0], WIDEST_NAME)
    text = []
    for line, start in zip(lines, leads, strict=True):
        cells = []
        for cell, width, (_, side, _) in zip(line, widths, columns, strict=True):
            gap = " " * (width - _cells(cell))
            cells.append(cell + gap if side == "<" else gap + cell)
        text.append(start + "  ".join(cells).rstrip())
    _write("\n".join(text), sys.stdout)


def _draw_table(
    lines: list[list[str]],
    columns: Sequence[Column],
    colours: Sequence[str | None],
    leads: Sequence[str],
    optional: Sequence[int],
) -> None:
    """Print a table in colour, with a line for each row, and say what that had no room for."""
    from ptfile.cli.narrow import choose_fit, place_cells

    width = _get_width(sys.stdout) - len(leads[0])
    fit = choose_fit(lines, optional, width, _cells, "…" if can_draw("…") else "...")
    lines = [fit.apply(line) for line in lines]
    shown = [column for index, column in enumerate(columns) if index not in fit.hidden]
    spacing = place_cells(lines, [side for _, side, _ in shown], width, _cells)
    text = []
    for line, spaces, row_colour, lead in zip(lines, spacing, colours, leads, strict=True):
        cells = (
            space + (cell and _styled(cell, row_colour or colour, sys.stdout))
            for cell, space, (_, _, colour) in zip(line, spaces, shown, strict=True)
        )
        text.append(lead + "".join(cells))
    _write("\n".join(text), sys.stdout)
    if fit.prefix:
        say(f"{fit.mark} stands for {quoted(fit.prefix)}", "dim")
    if fit.hidden:
        titles = ", ".join(columns[index][0] for index in sorted(fit.hidden))
        say(f"a wider terminal also shows: {titles}", "dim")


@contextmanager
def progress_bar(label: str) -> Iterator[Progress | None]:
    """A bar on stderr, if that is a terminal and the work turns out to be long."""
    if not sys.stderr.isatty():
        yield None
        return
    bars: list[rich.progress.Progress] = []

    def update(done: int, total: int) -> None:
        if total >= PROGRESS_FROM:
            if not bars:
                bars.append(_start_bar(label, total))
            bars[0].update(bars[0].task_ids[0], completed=done, total=total)

    try:
        yield update
    finally:
        for bar in bars:
            bar.stop()


def _start_bar(label: str, total: int) -> rich.progress.Progress:
    from rich import progress
    from rich.console import Console

    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    console = Console(stderr=True)
    bar = progress.Progress(label, *columns, console=console, transient=True, redirect_stdout=False)
    bar.add_task(label, total=total)
    bar.start()
    return bar


def status_of(command: Callable[[], int | None]) -> int:
    """Run a command. Turn its warnings into lines, and its error into a line and an exit status."""
    try:
        with warnings.catch_warnings(), writing_to_pipe():
            warnings.simplefilter("default", FileWarning)
            warnings.showwarning = show_warning
            status = as_command(command) or FINE
        flush()
    except Error as failure:
        error(str(failure))
    except BrokenPipeError:  # not from printing, which outlives its reader
        error("the pipe was closed before all was written")
        flush()  # or the interpreter would fail at it as it exits
    except OSError as failure:
        place = f"{failure.filename}: " if failure.filename else ""
        error(f"{place}{failure.strerror or failure}")
    except MemoryError:
        error("out of memory")
    except KeyboardInterrupt:
        error("interrupted")
        return INTERRUPTED
    else:
        return status
    return FAILED


def end_by_signal(number: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # the terminal has hung up; failing again at exit would change the status
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
    sys.exit(128 + number)


def problem_lines(problems: Sequence[Problem], file: str) -> Iterator[str]:
    """Make lines of a report's problems, with a flood of like ones summed up.

    Problems are alike in their kind, their advice, and in affecting tensors.
    """
    groups: dict[tuple[str, str, bool], list[Problem]] = {}
    for problem in problems:
        groups.setdefault((problem.kind, problem.advice, bool(problem.tensors)), []).append(problem)
    for group in groups.values():
        shown = group if len(group) <= MOST_ALIKE else group[:2]
        for problem in shown:
            yield problem.message.removeprefix(file + ": ")
            others = problem.tensors[1:]
            yield from (f"  also {name}" for name in others[:MOST_ALIKE])
            if more := others[MOST_ALIKE:]:
                yield f"  and {counted(len(more), 'more tensor')}; --json names them all"
        if rest := group[len(shown) :]:
            names = [name for problem in rest for name in problem.tensors]
            where = f", in {listing(names, 3)}" if names else ""
            yield f"and {len(rest):,} more like these{where}; --json lists them all"
