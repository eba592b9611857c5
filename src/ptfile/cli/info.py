"""`ptfile info`: prints the facts of each checkpoint, and tables of its totals."""

from __future__ import annotations

import click

from ptfile.cli import options, terminal
from ptfile.cli.runs import Run
from ptfile.operations.info import InfoReport, Totals, info
from ptfile.text import byte_size, counted, listing, shorten
from ptfile.trees.outline import brief

EXAMPLES = """\b
Examples:
  ptfile info last.ckpt
  ptfile info --recursive runs/ --json
"""
MOST_ROWS = 20
_STORED_COUNTS = "; some layers cannot be decoded, and count by their stored elements"


@click.command(epilog=EXAMPLES, short_help="Say what a checkpoint is and what takes up its space.")
@click.argument("files", nargs=-1, required=True, type=options.PATH)
@options.key
@options.all_tensors
@options.common
@options.many
def command(files: tuple[str, ...], **rest: object) -> int:
    """Describe each of FILES: its format, what wrote it, its training step, and its size.

    The sizes of the model and of the optimizer's state are told apart by the tensors' names.
    """
    run = Run(rest)
    return run.each(info, run.sources(files, may_skip=True), _show_report)


def _show_report(report: InfoReport) -> None:
    """Print the facts that a checkpoint has, and its totals by dtype, encoding and key."""
    container = " in ".join((report.format, *report.wrappers[::-1]))
    size = f"{counted(report.parameters, 'parameter')}, {byte_size(report.nbytes)}"
    unnamed = f"{report.unnamed.tensors:,}; {byte_size(report.unnamed.nbytes)}; see --all"
    unused = f"{byte_size(report.unused_bytes)} that no tensor shows"
    ties = "; ".join(" = ".join(names[:4]) for names in report.ties[:3])
    if len(report.ties) > 3:
        ties += f" and {len(report.ties) - 3:,} more"
    schemes = ", ".join(report.packed) + (_STORED_COUNTS if report._counts_codes else "")
    metadata = [
        f"{key}={shorten(value, 40) if isinstance(value, str) else brief(value, 40)}"
        for key, value in report.metadata.items()
    ]
    facts = {
        "container": f"{container}, {byte_size(report.file_bytes)}",
        "writer": ", ".join(report.writer),
        "tensors": f"{report.tensors:,}; {size}",
        **_describe_roles(report),
        "step": _describe_counter(report, "step", report.step),
        "epoch": _describe_counter(report, "epoch", report.epoch),
        "unnamed": unnamed if report.unnamed.tensors else "",
        "packed": f"quantized by {schemes}" if schemes else "",
        "devices": ", ".join(f"{device} ({count:,})" for device, count in report.devices.items()),
        "ties": ties,
        "unused": unused if report.unused_bytes else "",
        "model key": report.model_key,
        "metadata": listing(metadata),
        "not read": listing(report.passed_over),
    }
    terminal.say(report.file, "bold")
    for name, value in facts.items():
        if value:
            terminal.say(f"  {name:<10} {value}")
    _show_totals("dtype", report.by_dtype)
    _show_totals("encoding", report.by_encoding, "stored")
    _show_totals("key", report.by_key)


def _describe_roles(report: InfoReport) -> dict[str, str]:
    """Return a line on the size and place of each role, unless the file is only a model."""
    if report.by_role.keys() == {"model"}:
        return {}
    lines = {}
    for role, totals in report.by_role.items():
        size = counted(totals.parameters, "parameter" if role in ("model", "ema") else "value")
        places = [place for place in report._places[role] if place]
        where = f", in {listing(places, 3)}" if places else ""
        lines["EMA" if role == "ema" else role] = f"{size}, {byte_size(totals.nbytes)}{where}"
    return lines


def _describe_counter(report: InfoReport, name: str, value: float | None) -> str:
    """Spell a step or an epoch, with the key that it came from unless that is its own name."""
    if value is None:
        return ""
    places = report._places[name]
    return f"{round(value, 3):,}" + ("" if places == [name] else f", from {listing(places)}")


def _show_totals(title: str, groups: dict[str, Totals], size: str = "size") -> None:
    """Print a table of the largest groups of tensors."""
    largest = sorted(groups.items(), key=lambda group: -group[1].nbytes)[:MOST_ROWS]
    rows = [(n, f"{t.tensors:,}", f"{t.parameters:,}", byte_size(t.nbytes)) for n, t in largest]
    if rows:
        terminal.say()
        numbers = [(name, ">", None) for name in ("tensors", "parameters", size)]
        terminal.table(rows, [(title, "<", "cyan"), *numbers], lead="  ")
    if len(groups) > len(rows):
        terminal.say(f"  ... and {len(groups) - len(rows):,} more")
