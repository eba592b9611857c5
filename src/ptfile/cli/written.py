"""Runs a call that writes a checkpoint, and tells what it wrote."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Callable, Iterator
from itertools import accumulate

from ptfile.cli import terminal
from ptfile.errors import UsageError
from ptfile.operations.convert.report import ConvertReport
from ptfile.operations.merge import MergeReport
from ptfile.reports import Change
from ptfile.text import byte_size, counted, listing, quoted, shape_text

MOST_LOSSES, MOST_KEYS, MOST_FILES = 5, 8, 30
_SUMMARIES = {
    "object": "objects made plain",
    "value": "values left out",
    "unnamed": "left out, as unnamed tensors (see --all)",
    "tie": "tied weights",
    "device": "device tags set to cpu",
    "decoded": "decoded",
    "quantizer": "of the quantizer's markers and scales of activations left out",
    "cast": "cast",
    "encoded": "encoded",
    "kept": "kept as the template has them",
    "set": "values set",
    "probed": "given made-up values",
    "folded": "folded",
    "joined": "layers of adapters joined",
    "replaced": "taken from the adapter",
    "unneeded": "of the base's head left out",
    "source": "sources taken whole",
    "last": "taken from the main source",
    "mismatch": "not merged, as the sources differ in them",
    "densified": "made dense",
    "metadata": "metadata keys left out",
}
# The details of the other kinds say by themselves what was done.
_NAMED_KINDS = ("set", "cast", "decoded", "encoded", "folded", "joined", "kept", "metadata")


def write(call: Callable[..., ConvertReport], target: str, doing: str, *, as_json: bool) -> int:
    """Returns the exit status."""
    if target == "-" and (as_json or terminal.is_terminal()):
        raise UsageError("a TARGET of - needs a pipe, and cannot go with --json")
    with terminal.progress_bar(doing) as progress:
        report = call(sys.stdout.buffer if target == "-" else target, progress=progress)
    if as_json:
        terminal.print_json(report.to_dict(), one_line=True)
    show_written(report, has_plan=not as_json)
    return terminal.FINE if report.ok else terminal.FINDING


def show_written(report: ConvertReport, has_plan: bool = True) -> None:
    if report.skipped:
        terminal.note(
            f"skipped {report.target}: {'it exists' if report.lost else 'it is complete'}"
        )
        return
    if report.dry_run and has_plan:
        rows = [
            (
                t.name,
                t.dtype,
                shape_text(t.shape),
                f"from {t.source_name}" if t.source_name != t.name else "",
            )
            for t in report.tensors
        ]
        terminal.table(
            rows, (("", "<", None), ("", "<", "cyan"), ("", "<", "green"), ("", "<", "dim"))
        )
    if isinstance(report, MergeReport):
        _show_merge(report)
    _show_selection(report)
    _show_changes(report.changes)
    _show_config(report.changes)
    _show_side_files(report.changes)
    for change in report.changes:
        if change.kind == "accepted":
            terminal.note(f"accepted {change.name}: {change.detail}", "yellow")
    for problem in report.problems:
        if not problem.tensors:
            terminal.note(f"damage: {problem.without_advice}", "yellow")
    for name in report.lost:
        terminal.note(f"lost: {name}", "red")
    if report.model_key:
        terminal.note(f"hint: for the model alone, add --key {shlex.quote(report.model_key)}")
    files = f" in {report.shards:,} shards" if report.shards > 1 else ""
    content = f"{counted(len(report.tensors), 'tensor')}, {byte_size(report.nbytes)}{files}"
    verb = "would write" if report.dry_run else "wrote"
    terminal.note(f"{verb} {report.target} ({report.format}): {content}", "bold")


def _show_merge(report: MergeReport) -> None:
    """Print all that decides a merge's result: the weights, the method and its settings."""
    for source, weight in zip(report.sources, report.weights, strict=True):
        terminal.note(f"{weight:.6g} of {source}")
    for glob, weights in report._weights_by_glob.items():
        terminal.note(f"weights for {quoted(glob)}: {', '.join(f'{w:.6g}' for w in weights)}")
    settings = "".join(
        f", {name} {str(value).removesuffix('.0')}" for name, value in report._settings.items()
    )
    base = f", on the base {report.base}" if report.base else ""
    terminal.note(f"method: {report.method}{settings}{base}; main source: {report.file}")
    if report._settings.get("density") == 1:
        terminal.note(f"hint: at density 1, {report.method} drops nothing; try --density 0.5")


def _show_selection(report: ConvertReport) -> None:
    if report.excluded:
        terminal.note(f"{len(report.excluded):,} not selected: {_by_prefix(report)}")
    if renamed := [t for t in report.tensors if t.name != t.source_name]:
        pairs = ", ".join(f"{quoted(t.source_name)} to {quoted(t.name)}" for t in renamed[:2])
        more = f" and {len(renamed) - 2:,} more" if len(renamed) > 2 else ""
        terminal.note(f"{len(renamed):,} renamed: {pairs}{more}")
    if report.transposed:
        terminal.note(f"{len(report.transposed):,} transposed: {listing(report.transposed, 3)}")


def _by_prefix(report: ConvertReport) -> str:
    """What was left out, as the shortest prefixes under which nothing was written."""
    written = {prefix for tensor in report.tensors for prefix in _prefixes(tensor.source_name)}
    groups: dict[str, list[str]] = {}
    for name in report.excluded:
        shortest = next((prefix for prefix in _prefixes(name) if prefix not in written), name)
        groups.setdefault(shortest, []).append(name)
    return listing(
        [f"{prefix}.*" if names[1:] else names[0] for prefix, names in groups.items()], 8
    )


def _prefixes(name: str) -> Iterator[str]:
    return accumulate(name.split(".", 16), lambda left, right: f"{left}.{right}")


def _show_side_files(changes: tuple[Change, ...]) -> None:
    """A line for each fate, so that what gets published can be told from what does not."""
    fates: dict[str, list[str]] = {}
    for change in changes:
        if change.kind == "file":
            fates.setdefault(change.detail, []).append(change.name)
    for detail, names in sorted(fates.items()):
        terminal.note(
            f"{detail} ({listing(names, len(names) if detail == 'copied' else MOST_FILES)})"
        )


def _show_config(changes: tuple[Change, ...]) -> None:
    """Print a line for each key of a config that changed, or that the user has to change."""
    found = [change for change in changes if change.kind == "config"]
    for index, change in enumerate(found):
        if index < MOST_KEYS or change.reason == "needed":
            terminal.note(f"config key {change.name}: {change._summary or change.detail}")
    if more := [change.name for change in found[MOST_KEYS:] if change.reason != "needed"]:
        terminal.note(f"{counted(len(more), 'more config key')} changed: {listing(more)}")


def _show_changes(changes: tuple[Change, ...]) -> None:
    for kind, summary in _SUMMARIES.items():
        found = [change for change in changes if change.kind == kind]
        names = list(dict.fromkeys(change.name or "(root)" for change in found))
        if len(names) > 1:
            terminal.note(f"{len(names):,} {summary}: {listing(names, 3)}")
            continue
        verb = f"{kind} " if kind in _NAMED_KINDS else ""
        for change in found:
            terminal.note(f"{verb}{names[0]}: {change.detail}")
    spared: dict[str, list[str]] = {}
    for change in changes:
        if change.kind == "spared":
            spared.setdefault(change.detail, []).append(change.name or "(unnamed)")
    for detail, spared_names in spared.items():
        terminal.note(f"{len(spared_names):,} spared ({detail}): {listing(spared_names, 3)}")
    for kind in ("overflow", "underflow"):
        losses = [change for change in changes if change.kind == kind]
        for change in losses[:MOST_LOSSES]:
            terminal.note(f"{kind}: {change.name}: {change.detail}", "yellow")
        if len(losses) > MOST_LOSSES:
            more = counted(len(losses) - MOST_LOSSES, "more tensor")
            terminal.note(
                f"{kind}: in {more}; --json lists them, and --keep-dtype spares them", "yellow"
            )
