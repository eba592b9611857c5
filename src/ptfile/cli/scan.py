"""`ptfile scan`."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from functools import partial
from typing import Any

import click

from ptfile.cli import options, terminal
from ptfile.cli.arguments import as_argument, free_names
from ptfile.cli.runs import Run
from ptfile.limits import DEFAULT_LIMITS
from ptfile.operations.batch.search import might_be_unpickled
from ptfile.operations.scan import POLICIES, ScanReport, read_allow_lists, scan, torch_rules
from ptfile.text import listing

MOST_COMMANDS = 3
MOST_EXCLUDED = 10
EXAMPLES = """\b
Examples:
  ptfile scan download.pth
  ptfile scan last.ckpt --allow 'argparse.*' --allow 'numpy.*'
  ptfile scan -r models/ --quiet --allow-file allowed-globals.txt
  ptfile scan -r release/ --fail-on weights-only
"""


@click.command(epilog=EXAMPLES, short_help="List what torch.load would import and run.")
@click.argument("files", nargs=-1, required=True, type=options.PATH)
@click.option(
    "--allow",
    metavar="GLOB",
    multiple=True,
    help="Accept the globals that match, such as 'argparse.*'. Repeatable.",
)
@click.option(
    "--allow-file",
    type=options.PATH,
    metavar="FILE",
    multiple=True,
    help="Read globs for --allow from this file: one on each line, with comments after #.",
)
@click.option("--allow-code", is_flag=True, help="Accept TorchScript and other embedded code.")
@click.option(
    "--fail-on",
    type=click.Choice(POLICIES),
    default="foreign",
    help="Fail on dangerous globals; on foreign ones too (the default); or also on whatever "
    "torch.load(weights_only=True) refuses.",
)
@click.option("--quiet", "-q", is_flag=True, help="Print nothing for a file that passes.")
@options.common
@options.many
def command(files: tuple[str, ...], allow_file: tuple[str, ...], quiet: bool, **rest: Any) -> int:
    """List the globals (Python classes and functions) that loading FILES would import. Nothing is run.

    A global is foreign if torch.load(weights_only=True) does not allow it, and dangerous if it is
    known to run commands or touch files. Only its exact name in --allow accepts a dangerous one.

    By default, exits with 1 if there is a foreign or dangerous global, or embedded code. A file that
    was not read whole always fails.
    """
    run = Run(rest)
    # Read once and here: it may be a pipe, and a cluster's workers may not have it.
    rest["allow"] = [*rest["allow"], *read_allow_lists(allow_file, rest["storage_options"])]
    sources = run.sources(files, might_be_unpickled, whole=True, may_skip=True)
    return run.each(scan, sources, partial(_show, run.joined, rest), quiet=quiet)


def _show(joined: dict[str, str], given: dict[str, Any], report: ScanReport) -> None:
    verdict = "ok" if report.ok else "DANGEROUS" if report.dangerous else "needs a look"
    terminal.say(f"{report.file}: {verdict}", "green" if report.ok else "red")
    groups = (
        ("known to run commands or touch files", report.dangerous, "red"),
        ("foreign", report.foreign, "yellow"),
        (
            f"accepted by --allow{' or --allow-code' if given['allow_code'] else ''}",
            report.accepted,
            None,
        ),
        ("allowed by torch", report.allowed, "dim"),
    )
    places: dict[str, list[str]] = {}
    for place in report.places:
        places.setdefault(place.name, []).append(place.detail)
    for title, names, colour in groups:
        if names:
            terminal.say(f"  {title}:")
        for name in names:
            terminal.say(f"    {name}", colour)
            for detail in places.get(name, ()):
                terminal.say(f"      {detail}")
    if report.code:
        terminal.say(f"  its own loader could run: {listing(report.code, 10)}", "yellow")
    elif report.has_code:
        terminal.say("  it holds TorchScript or Python code, which loading would run", "yellow")
    for line in terminal.problem_lines(report.problems, report.file):
        terminal.say(f"  not read whole: {line}", "red")
    terminal.say(
        f"  torch.load(weights_only=True) {'accepts' if report.weights_only else 'refuses'} it"
    )
    if not report.weights_only and not report.problems:
        for reason in report.reasons:
            terminal.say(f"    {reason}")
        terminal.say("  for a copy that it accepts:")
        for words in _copy_commands(report, joined.get(report.file), given):
            terminal.say(f"    ptfile convert {shlex.join([*words, *_limit_flags(given)])}", "bold")
        if more := report._members[MOST_COMMANDS:]:
            terminal.say(f"    and likewise for {listing(more)}")
        if report._unjoined:
            terminal.say("    a tensor that is split over the ranks can be joined with --concat")
        if given["storage_options"]:  # not echoed: they may be secrets
            terminal.say("    with the same --storage-option as here")


def _copy_commands(
    report: ScanReport, glob: str | None, given: dict[str, Any]
) -> Iterator[list[str]]:
    source = as_argument(glob or report.file)
    if len(report._unjoined) > MOST_EXCLUDED:
        yield [source, "--out-dir", "clean", "--format", "zip"]
        return
    flags = ["--join"] if glob else []
    flags += [f"--exclude={name}" for name in report._unjoined]
    if torch_rules.DAMAGED in report.reasons:
        flags.append("--salvage")
    targets = free_names("clean", ".pt")
    chosen = given["member"]
    for member in report._members[:MOST_COMMANDS] or [chosen]:
        if report._members and chosen is not None:
            member = f"{chosen}/{member}"
        picks = [] if member is None else ["--member", member]
        yield [source, next(targets), *flags, *picks]


def _limit_flags(given: dict[str, Any]) -> list[str]:
    limits = (given["limits"] or DEFAULT_LIMITS)._asdict()
    return [f"--limit={n}={v}" for n, v in limits.items() if v != getattr(DEFAULT_LIMITS, n)]
