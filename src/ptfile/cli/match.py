"""`ptfile match`: prints the rules, what they leave unexplained, and the command that uses them."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from math import prod
from typing import Any

import click

from ptfile.cli import options, terminal
from ptfile.cli.arguments import as_argument, flags, free_names, source_of
from ptfile.errors import UsageError
from ptfile.operations.match import MatchReport, Origin, match
from ptfile.operations.match.name_similarity import mask_numbers
from ptfile.operations.match.report import REMARKS, is_stray_scalar
from ptfile.operations.match.rules import format_percent
from ptfile.sources.locations import is_url
from ptfile.text import counted, listing, shape_text
from ptfile.writing.suffixes import suffix_of
from ptfile.writing.templates.table import find_needed_template

EXAMPLES = """\b
Examples:
  ptfile match model.safetensors model.onnx
  ptfile match base.pt ported.npz --write port.json
  ptfile match last.ckpt fresh.pt --by names --key-a state_dict
"""
MOST_LINES = 40
NEAR = 0.5  # of a tensor's norm; unrelated weights differ by more
_PICKLES = (".pt", ".pth", ".bin", ".ckpt")
_WRITTEN_AS_IS = (*_PICKLES, ".msgpack")


@click.command(epilog=EXAMPLES, short_help="Say how one checkpoint is made from another.")
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH)
@click.option(
    "--by",
    type=click.Choice(["values", "names"]),
    default="values",
    show_default=True,
    help="Pair tensors by their values, or by names and shapes if B has other values, as a fresh model does.",
)
@click.option(
    "--write",
    metavar="MAP",
    type=options.PATH,
    help="Save the result as a map, for `ptfile convert --map`.",
)
@click.option("--force", is_flag=True, help="Replace an existing MAP.")
@options.keys
@options.filters
@options.all_tensors
@options.common
@options.threads
def command(a: str, b: str, join: bool, as_json: bool, **rest: Any) -> int:
    """Say how each tensor of B is made from A's. Exits with 1 if one is unexplained or guessed.

    By values it finds tensors that were renamed, cast, permuted, reshaped, split or joined, and
    confirms each on all its elements. The map then converts any other checkpoint of A's model.
    """
    if rest["write"] == "-":
        raise UsageError("--write takes a file, since the report goes to standard output")
    first, second = (source_of(file, join, rest["storage_options"]) for file in (a, b))
    with terminal.progress_bar("matching") as progress:
        report = match(first, second, progress=progress, **rest)
    if as_json:
        terminal.print_json(report.to_dict())
    else:
        _show_report(report)
        source = [a if join else report.file, *["--join"] * join]
        _advise(report, source, rest)
        is_guessed = any(origin.status == "ambiguous" for origin in report.tensors)
        if report.by == "values" and (is_guessed or report.assumed):
            _suggest_probe(source, rest)
    return terminal.FINE if report.ok else terminal.FINDING


def _show_report(report: MatchReport) -> None:
    """Print the rules, the tensors that need a look, and how much of B is explained."""
    _show_findings(report, "mismatched", "shapes differ", "red")
    for rule in report.rules[: 5 * MOST_LINES]:
        terminal.say(str(rule))
    if more := report.rules[5 * MOST_LINES :]:
        terminal.say(f"... and {counted(len(more), 'more rule')}; --json has them all")
    _show_findings(
        report, "ambiguous", "ambiguous, so check these before you rely on the map", "yellow"
    )
    _show_findings(report, "unexplained", "unexplained", "red")
    if report.unused:
        terminal.say(
            f"not used: {counted(len(report.unused), 'tensor')} of A, {listing(report.unused)}",
            "dim",
        )
    if report.assumed:
        terminal.say(f"the map holds only where these keep their value: {listing(report.assumed)}")
    if report.constants:
        terminal.say(
            f"B's graph has {counted(len(report.constants), 'constant')} of its own", "dim"
        )
    explained = len(report.tensors) - len(report.unexplained)
    total = counted(len(report.tensors), "tensor")
    terminal.say(f"{explained:,} of B's {total} explained by {report.by}", "bold")


def _show_findings(report: MatchReport, status: str, title: str, colour: str) -> None:
    """Print the tensors of one status. Of like layers, the largest error stands for all."""
    kinds: dict[object, list[Origin]] = {}
    for origin in (origin for origin in report.tensors if origin.status == status):
        kind = (
            None if is_stray_scalar(origin) else (mask_numbers(origin.name), bool(origin.sources))
        )
        kinds.setdefault(kind, []).append(origin)
    if kinds:
        terminal.say(f"{title}:", colour)
    for alike in list(kinds.values())[:MOST_LINES]:
        origin = max(alike, key=lambda each: each.error or 0)
        more = f" (and {len(alike) - 1:,} like it)" if alike[1:] else ""
        shape = shape_text(origin.shapes[-1])
        terminal.say(f"  {origin.name} {shape}{''.join(_describe_origin(origin))}{more}")
    if len(kinds) > MOST_LINES:
        terminal.say(f"  ... and {len(kinds) - MOST_LINES:,} more; --json has them all")


def _describe_origin(origin: Origin) -> Iterator[str]:
    """Yield the clauses that say what is wrong with a tensor's origin."""
    source = listing(origin.sources, 3)
    if origin.status == "mismatched":
        is_alike = len(set(origin.shapes)) == 1
        form = "of another kind" if is_alike else shape_text(origin.shapes[0])
        yield f": A's {source} is {form}"
    elif origin.status == "ambiguous":
        yield f": taken from {source}"
    elif origin.sources:
        yield f": nearest is {source}, which differs by {format_percent(origin.error or 0)}"
    if rivals := [name for name in origin.rivals if name not in REMARKS]:
        yield f"; it could be {listing(rivals, 3)}"
    yield from (f"; {REMARKS[name]}" for name in origin.rivals if name in REMARKS)


def _advise(report: MatchReport, source: list[str], given: dict[str, Any]) -> None:
    """Print what may explain more, and the `convert` command that applies the map, if it is safe."""
    sizes = {origin.name: prod(origin.shapes[-1]) for origin in report.tensors}
    is_mostly_lacking = 2 * sum(sizes[name] for name in report.unexplained) > sum(sizes.values())
    unexplained = [origin for origin in report.tensors if origin.status == "unexplained"]
    if report.by == "values" and any(0 < (origin.error or 0) <= NEAR for origin in unexplained):
        terminal.say(
            "one looks like a tuning of the other; as A, give the weights that B was made from"
        )
    elif report.by == "values" and is_mostly_lacking:
        terminal.say("if B has other values, as a fresh or retrained model does, try --by names")
    if any(origin.rivals for origin in unexplained):
        terminal.say("if A holds several models, pick one with --key-a or --exclude")
    if not report.rules:
        return
    if report.by == "names" and is_mostly_lacking:
        terminal.say("the map makes less than half of B, which is too little to convert with")
        return
    target, like = _choose_form(report.other, given)
    accepts = []
    if report.unexplained:
        lacking = counted(len(report.unexplained), "tensor")
        risk = "the output would mix two models" if like else "the output is incomplete"
        terminal.say(f"the map lacks {lacking}: without their entries, {risk}")
        accepts += ["--accept", "incomplete"]
    if guessed := [origin for origin in report.tensors if origin.status == "ambiguous"]:
        terminal.say(f"the map guesses at {counted(len(guessed), 'tensor')}: check, then accept it")
        accepts += ["--accept", "guess"]
    if like and accepts:  # a filled template loads and runs, however wrong its weights are
        return
    words = [as_argument(source[0]), *source[1:], target]
    words += ["--map", os.fspath(given["write"] or "map.json")]
    key = given["key"] if given["key_a"] is None else given["key_a"]
    words += flags(key=key, member=given["member"])
    words += [*["--all"] * given["all_tensors"], *like]
    words += ["--densify"] * (report.needs_densify and not like)  # a template implies it
    words += accepts
    before = "to" if given["write"] else "add --write map.json; then, to"
    terminal.say(f"{before} convert your model, run this with it as the source:")
    terminal.say(f"ptfile convert {shlex.join(words)}", "bold")


def _choose_form(b: str, given: dict[str, Any]) -> tuple[str, list[str]]:
    """Name the target, and give the flags that make B its template if B is more than its names."""
    suffix, key = suffix_of(b), given["key"] if given["key_b"] is None else given["key_b"]
    is_part = given["member"] is not None or given["include"] or given["exclude"]
    kind = None if is_part else find_needed_template(b, given["limits"], given["storage_options"])
    if kind is None:
        suffix = suffix if suffix in _WRITTEN_AS_IS else ".safetensors"
        return next(free_names("converted", suffix)), []
    if b.endswith(".weights.h5"):  # Keras loads weights only under this ending
        suffix = ".weights.h5"
    is_folder = kind == "folder"
    target = next(free_names("converted", "" if is_folder else suffix)) + "/" * is_folder
    prefix = ["--rename", f"^={key}."] if key else []
    return target, [*prefix, "--like", as_argument(b)]


def _suggest_probe(source: list[str], given: dict[str, Any]) -> None:
    """Print the commands that make an example in which no tensor is constant or like another."""
    suffix = suffix_of(source[0])
    is_folder = os.path.isdir(source[0]) or (is_url(source[0]) and not suffix)
    if not is_folder and suffix not in (*_WRITTEN_AS_IS, ".safetensors", ".npz"):
        suffix = ".safetensors"
    probe = next(free_names("probe", "")) + "/" if is_folder else next(free_names("probe", suffix))
    making = [as_argument(source[0]), *source[1:], probe, "--probe", *flags(member=given["member"])]
    making += ["--objects", "keep"] if suffix in _PICKLES and not is_folder else []
    matching = [
        probe,
        "CONVERTED",
        *flags(key=given["key"], key_a=given["key_a"], key_b=given["key_b"]),
    ]
    matching += [f"--{name}={glob}" for name in ("include", "exclude") for glob in given[name]]
    matching += ["--all"] * given["all_tensors"]
    matching += ["--write", os.fspath(given["write"] or "map.json"), "--force"]
    terminal.say("constant or equal tensors confirm nothing; for a better example, make a probe:")
    terminal.say(f"  ptfile convert {shlex.join(making)}")
    terminal.say("run the converter that made B on it, and match its output:")
    terminal.say(f"  ptfile match {shlex.join(matching)}")
