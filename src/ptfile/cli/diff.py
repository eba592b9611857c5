"""`ptfile diff`: prints a line for each tensor or value that differs."""

from __future__ import annotations

import shlex
from typing import Any

import click

from ptfile.cli import options, terminal
from ptfile.cli.arguments import as_argument, expanded, flags, source_of
from ptfile.errors import UsageError
from ptfile.operations.diff import SORT_FIELDS, DiffReport, TensorDifference, diff
from ptfile.text import counted, quoted, shape_text
from ptfile.trees.outline import brief

EXAMPLES = """\b
Examples:
  ptfile diff epoch1.pt epoch2.pt --sort rel_norm --unchanged
  ptfile diff last.ckpt model.safetensors --key-a state_dict --atol 1e-3
"""


@click.command(epilog=EXAMPLES, short_help="List what differs between two checkpoints.")
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH, required=False, metavar="B")
@options.keys
@options.filters
@click.option("--atol", type=float, default=0.0, help="Absolute tolerance.")
@click.option("--rtol", type=float, default=0.0, help="Tolerance relative to B.")
@click.option("--ignore-dtype", is_flag=True, help="Let a cast copy pass a tolerance.")
@click.option(
    "--shapes", is_flag=True, help="Compare names, dtypes and shapes, and read no values."
)
@click.option("--unchanged", is_flag=True, help="Also list the tensors that do not differ.")
@options.sort(SORT_FIELDS)
@options.all_tensors
@options.common
@options.threads
def command(a: str, b: str | None, join: bool, as_json: bool, **rest: Any) -> int:
    """Compare A with B, in any two formats. Equal NaNs are equal. Exits 1 if they differ."""
    if b is None:
        pair = [a] if join else expanded(a)
        if len(pair) != 2:
            raise UsageError(f"give A and B, or a glob that matches two files, not {len(pair):,}")
        a, b = pair
    first, second = (source_of(file, join, rest["storage_options"]) for file in (a, b))
    with terminal.progress_bar("comparing") as progress:
        report = diff(first, second, progress=progress, **rest)
    if as_json:
        terminal.print_json(report.to_dict())
        return terminal.FINE if report.ok else terminal.FINDING
    for name in report.unchanged:
        terminal.say(f"= {name}", "dim")
    if report.ok:
        extent = "the names, dtypes and shapes of " if rest["shapes"] else ""
        compared = counted(report.compared, "tensor") if report.compared else "the chosen values"
        terminal.note(f"no differences in {extent}{compared}")
    else:
        _show_report(report)
    if report.added and report.removed and len(report.added + report.removed) > report.compared / 2:
        words = list(map(as_argument, (a, b) if join else (report.file, report.other)))
        words += flags(**{name: rest[name] or None for name in ("key", "key_a", "key_b", "member")})
        words += ["--join"] * join + ["--by=names"] * rest["shapes"]
        terminal.note(
            f"hint: to pair tensors of other names, run: ptfile match {shlex.join(words)}"
        )
    return terminal.FINE if report.ok else terminal.FINDING


def _show_report(report: DiffReport) -> None:
    """Print a line for each name, tensor and value that differs, and then the totals."""
    for prefix, file in zip(report.prefixes, (report.file, report.other), strict=True):
        if prefix:
            terminal.say(
                f"the names in {file} have the prefix {quoted(prefix)}; compared without it"
            )
    for sign, names, colour in (("-", report.removed, "red"), ("+", report.added, "green")):
        for name in names:
            terminal.say(f"{sign} {name}", colour)
    rows = [(f"~ {change.name}", _describe_change(change)) for change in report.changed]
    terminal.table(rows, (("", "<", "yellow"), ("", "<", None)))
    for value in report.values:
        if value.change == "changed":
            terminal.say(f"~ {value.name}: {brief(value.a, 40)} -> {brief(value.b, 40)}")
        elif value.change == "added":
            terminal.say(f"+ {value.name}: {brief(value.b, 60)}", "green")
        else:
            terminal.say(f"- {value.name}: {brief(value.a, 60)}", "red")
    counts = f"{len(report.added):,} added, {len(report.removed):,} removed"
    changed = f"{len(report.changed):,} of {counted(report.compared, 'tensor')} changed"
    terminal.note(f"{changed}, {counts}; {counted(len(report.values), 'other value')}", "bold")


def _describe_change(change: TensorDifference) -> str:
    """Say in one line how a tensor's dtype, shape and values changed."""
    shapes = tuple(map(shape_text, change.shapes))
    parts = [f"{old} -> {new}" for old, new in (change.dtypes, shapes) if old != new]
    if change.differing and not change.max_abs:
        parts.append("the same values, stored as other integers")
    elif change.differing:
        parts.append(f"max abs {change.max_abs:.3g}, rel {change.max_rel:.3g}")
        parts.append(f"rel norm {change.rel_norm:.3g}")
    return "; ".join(parts) or "only one side has data"
