"""`ptfile hash`."""

from __future__ import annotations

import codecs
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import click

from ptfile.cli import options, terminal
from ptfile.cli.runs import Run
from ptfile.errors import UsageError
from ptfile.operations.batch import Failure, batch
from ptfile.operations.batch.search import can_be_hashed
from ptfile.operations.hash import checksum_list, find_entries, hash_source
from ptfile.operations.hash.report import HashReport
from ptfile.reports import Problem, Report
from ptfile.sources.locations import display_name
from ptfile.sources.places import matches
from ptfile.text import counted, listing

EXAMPLES = """\b
Examples:
  ptfile hash model.pt model.safetensors
  ptfile hash --recursive models --per-tensor > SUMS
  ptfile hash --check SUMS
"""


@click.command(
    epilog=EXAMPLES, short_help="Print a digest of the tensors, the same in every format."
)
@click.argument("files", nargs=-1, type=options.PATH)
@click.option("--per-tensor", is_flag=True, help="Also print each tensor's digest.")
@click.option(
    "--check",
    "-c",
    metavar="SUMS",
    type=options.PATH,
    help="Check files against a list that this command printed. - is standard input.",
)
@options.key
@options.filters
@options.all_tensors
@options.common
@options.threads
@options.many
def command(files: tuple[str, ...], check: str | None, **rest: Any) -> int:
    """Print a digest of the names, dtypes, shapes and values of the tensors in each of FILES.

    With --check, verify FILES, or else all that the list names, and exit with 1 if one differs or cannot
    be read. A list does not record options such as --key, so give them again.
    """
    if not files and check is None:
        raise UsageError("give FILES to hash, or a list to --check")
    if check == "-" and "-" in files:
        raise UsageError("standard input cannot be both the list and a checkpoint")
    join, run = rest["join"], Run(rest)
    entries = [] if check is None else checksum_list.read(check, rest["storage_options"])
    sources = run.sources(files, can_be_hashed)
    if check is None:
        return _print_digests(run, sources)
    if files:
        names = [run.joined.get(name, name) for name in map(display_name, sources)]
        tasks = list(map(_Task, names, sources, find_entries(names, entries)))
    else:
        tasks = [_Task(display_name(e.name), run.reachable(e.name), e, join) for e in entries]
    by_name = {task.name: task.entry for task in tasks}
    return run.each(
        _verdict,
        tasks,
        lambda report: _show_verdict(report, by_name[report.file]),
        bar="checking",
        in_order=True,
    )


def _spelling() -> Callable[..., tuple[str, str]]:
    """A list is read as UTF-8, so any other stream gets escapes."""
    is_utf8 = codecs.lookup(sys.stdout.encoding or "utf-8").name == "utf-8"
    return partial(checksum_list.spelled, in_ascii=not is_utf8)


def _print_digests(run: Run, sources: list[Any]) -> int:
    equal: dict[str, list[str]] = {}
    spell = _spelling()

    def show(report: HashReport) -> None:
        file, lines = run.joined.get(report.file, report.file), []
        for name, digest in [(None, report.digest), *((t.name, t.digest) for t in report.tensors)]:
            mark, text = spell(file, name)
            lines.append(f"{mark}{digest}  {text}")
        terminal.say_all(lines)
        _show_notes(report)
        equal.setdefault(report.digest, []).append(file)

    status = run.each(partial(hash_source, entry=None), sources, show, bar="hashing", in_order=True)
    for files in equal.values():
        if len(files) > 1:
            terminal.note(f"equal: {listing(files, len(files))}", "green")
    return status


@dataclass(frozen=True)
class _Task:
    name: str
    source: Any
    entry: checksum_list.ListedFile
    is_glob: bool = False


@dataclass(frozen=True)
class _Unread(Report):
    """To a check, a file that cannot be hashed is a finding, and no `Failure`."""

    problems: tuple[Problem, ...]

    @property
    def ok(self) -> bool:
        return False


def _verdict(task: _Task, **rest: Any) -> Report:
    def attempt(source: Any) -> HashReport:
        parts = matches(source, rest["storage_options"]) if task.is_glob else source
        return hash_source(parts, task.entry, **rest)

    report: Report = batch(attempt, [task.source])[0]
    if isinstance(report, Failure):
        return _Unread(task.name, report.problems)
    return replace(report, file=task.name)


def _show_verdict(report: HashReport | _Unread, entry: checksum_list.ListedFile) -> None:
    verdicts: dict[str | None, str] = {}
    if isinstance(report, _Unread):
        terminal.error(report.problems[0].message)
        verdicts[None] = "FAILED open or read"
    else:
        if report.expected:
            verdicts[None] = "OK" if report.ok else "FAILED"
        for names, verdict in (
            (entry.tensors, "OK"),
            (report.changed, "FAILED"),
            (report.removed, "FAILED not in the file"),
            (report.added, "FAILED not in the list"),
        ):
            verdicts.update(dict.fromkeys(names, verdict))
    spell = _spelling()
    terminal.say_all(f"{''.join(spell(report.file, n))}: {said}" for n, said in verdicts.items())
    if isinstance(report, HashReport):
        _show_notes(report)
        if failed := [*report.changed, *report.removed, *report.added]:
            count = counted(len(failed), "tensor")
            terminal.note(f"{report.file}: {count} failed: {listing(failed, 3)}", "red")


def _show_notes(report: HashReport) -> None:
    for note in report.notes:
        terminal.note(f"{report.file}: {note}", "yellow")
