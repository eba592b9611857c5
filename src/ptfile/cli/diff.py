"""`ptfile diff`: prints a line for each tensor or value that differs."""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence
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
@click.option(
    "--atol", type=float, default=0.0, metavar="X", help="Let values differ by this much."
)
@click.option(
    "--rtol",
    type=float,
    default=0.0,
    metavar="X",
    help="Let values differ by this share of B's value.",
)
@click.option(
    "--ignore-dtype",
    is_flag=True,
    help="Do not count another dtype as a difference, so that a cast copy can pass a tolerance.",
)
@click.option(
    "--shapes", is_flag=True, help="Compare names, dtypes and shapes, and read no values."
)
@click.option("--unchanged", is_flag=True, help="Also list the tensors that do not differ.")
@options.sort(SORT_FIELDS)
@options.all_tensors
@options.common
@options.threads
def command(a: str, b: str | None, join: bool, as_json: bool, **rest: Any) -> int:
    """Compare the checkpoints A and B, which may have any two formats. Exits with 1 if they differ.

    A line begins with - for what only A has, + for what only B has, and ~ for what has changed.
    "max abs" is the largest difference of two values, and "max rel" the largest as a share of B's
    value. "rel norm" is the norm of the difference as a share of B's norm. A NaN equals a NaN.
    """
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
        beyond = " beyond the tolerance" if rest["atol"] or rest["rtol"] else ""
        terminal.note(f"no differences{beyond} in {extent}{compared}")
    else:
        _show_report(report, rest["sort"])
    if report.added and report.removed and len(report.added + report.removed) > report.compared / 2:
        words = list(map(as_argument, (a, b) if join else (report.file, report.other)))
        words += flags(**{name: rest[name] or None for name in ("key", "key_a", "key_b", "member")})
        words += ["--join"] * join + ["--by=names"] * rest["shapes"]
        terminal.note(
            f"hint: to pair tensors of other names, run: ptfile match {shlex.join(words)}"
        )
    return terminal.FINE if report.ok else terminal.FINDING


def _show_report(report: DiffReport, sort: str | None) -> None:
    """Print a line for each name, tensor and value that differs, and then the totals."""
    for prefix, file in zip(report.prefixes, (report.file, report.other), strict=True):
        if prefix:
            terminal.say(
                f"the names in {file} have the prefix {quoted(prefix)}; compared without it"
            )
    for sign, names, colour in (("-", report.removed, "red"), ("+", report.added, "green")):
        for name in names:
            terminal.say(f"{sign} {name}", colour)
    _show_changes(report.changed, sort)
    for value in report.values:
        if value.change == "changed":
            terminal.say(f"~ {value.name}: {brief(value.a, 40)} -> {brief(value.b, 40)}")
        elif value.change == "added":
            terminal.say(f"+ {value.name}: {brief(value.b, 60)}", "green")
        else:
            terminal.say(f"- {value.name}: {brief(value.a, 60)}", "red")
    if any(1 < (change.max_rel or 0) < math.inf for change in report.changed):
        terminal.note(
            "max rel is a difference over B's value, so a value near 0 makes it large", "dim"
        )
    counts = f"{len(report.added):,} added, {len(report.removed):,} removed"
    changed = f"{len(report.changed):,} of {counted(report.compared, 'tensor')} changed"
    differ = "differs" if len(report.values) == 1 else "differ"
    values = f"; {counted(len(report.values), 'other value')} {differ}" if report.values else ""
    terminal.note(f"{changed}, {counts}{values}", "bold")


def _show_changes(changes: Sequence[TensorDifference], sort: str | None) -> None:
    """Print a line for each changed tensor: in columns on a terminal, and otherwise in words."""
    rows = [(c.name, _describe_form(c), *_spell_distances(c, sort)) for c in changes]
    if not terminal.is_terminal():
        lines = [(name, _join_cells(*cells)) for name, *cells in rows]
        terminal.table(lines, (("", "<", None), ("", "<", None)), lead="~ ")
        return
    columns: list[terminal.Column] = [("name", "<", "yellow"), ("change", "<", None)]
    columns += [(title, ">", None) for title in ("max abs", "max rel", "rel norm")]
    if any(max_abs and not max_rel for _, _, max_abs, max_rel, _ in rows):
        rows = [(*row[:3], "", row[4]) for row in rows]  # rather than a column with gaps
    used = [index for index in range(len(columns)) if any(row[index] for row in rows)]
    terminal.table(
        [[row[index] for index in used] for row in rows],
        [columns[index] for index in used],
        lead="~ ",
        optional=["rel norm" if sort == "max_rel" else "max rel"],
    )


def _describe_form(change: TensorDifference) -> str:
    """Say how a tensor's dtype, shape or way of storing its values changed."""
    shapes = tuple(map(shape_text, change.shapes))
    parts = [f"{old} -> {new}" for old, new in (change.dtypes, shapes) if old != new]
    if change.differing and not change.max_abs:
        parts.append("the same values, stored as other integers")
    return "; ".join(parts) or ("" if change.differing else "only one side has data")


def _spell_distances(change: TensorDifference, sort: str | None) -> tuple[str, str, str]:
    if not (change.differing and change.max_abs):
        return "", "", ""
    # One value that became zero, as in any quantized tensor, makes the largest ratio infinite.
    is_telling = change.max_rel != math.inf or sort == "max_rel"
    max_rel = f"{change.max_rel:.3g}" if is_telling else ""
    return f"{change.max_abs:.3g}", max_rel, f"{change.rel_norm:.3g}"


def _join_cells(form: str, max_abs: str, max_rel: str, rel_norm: str) -> str:
    largest = max_abs and f"max abs {max_abs}" + (max_rel and f", max rel {max_rel}")
    return "; ".join(filter(None, (form, largest, rel_norm and f"rel norm {rel_norm}")))
