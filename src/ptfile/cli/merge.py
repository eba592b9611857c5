"""`ptfile merge`."""

from __future__ import annotations

from functools import partial
from typing import Any

import click

from ptfile.cli import options
from ptfile.cli.arguments import expanded, source_of
from ptfile.cli.written import write
from ptfile.editing.merges.methods import METHODS
from ptfile.operations.merge import merge
from ptfile.sources.places import matches

EXAMPLES = """\b
Examples:
  ptfile merge a.safetensors b.safetensors -o soup.safetensors
  ptfile merge run/ --last 5 -o averaged/
  ptfile merge chat/ code/ --base base/ --weights 1,0.5 -o both/
  ptfile merge chat/ code/ --base base/ --method ties --density 0.5 -o both/
"""


@click.command(
    cls=options.Grouped,
    epilog=EXAMPLES,
    short_help="Average checkpoints, or merge tunings of one model.",
)
@click.argument("files", nargs=-1, required=True, metavar="SOURCE...", type=options.PATH)
@options.heading("Merging")
@click.option(
    "--output",
    "-o",
    "target",
    required=True,
    metavar="TARGET",
    type=options.PATH,
    help="A file, or with a final slash a model folder.",
)
@click.option(
    "--weights",
    multiple=True,
    metavar="[GLOB=]1,0.5",
    help="One for each source. Repeat it with a glob for the tensors that match.",
)
@click.option(
    "--method", type=click.Choice(list(METHODS)), default="linear", help="By default linear."
)
@click.option(
    "--base",
    metavar="MODEL",
    type=options.PATH,
    help="Merge each source's change from this model, and add the result to it.",
)
@click.option(
    "--density", type=float, metavar="0.5", help="The share of each change that TIES and DARE keep."
)
@click.option("--seed", type=int, metavar="N", help="For DARE's random choice.")
@click.option(
    "--mismatch",
    type=click.Choice(["error", "first"]),
    default="error",
    help="Refuse tensors whose names or shapes differ, or take the first source's.",
)
@click.option(
    "--last",
    type=click.IntRange(1),
    metavar="N",
    help="Take the newest N of the sources, or of the checkpoints in a run's folder.",
)
@options.heading("Choosing")
@options.key
@options.filters
@options.all_tensors
@options.heading("Editing")
@options.edits
@options.heading("Writing")
@options.writing
@options.heading("Reading")
@options.threads
@options.common
def command(files: tuple[str, ...], target: str, join: bool, as_json: bool, **rest: Any) -> int:
    """Write the mean of the sources, or another merge of them, in constant memory.

    It works in float32, and rounds once to the first source's types or to --dtype. The config, the
    tokenizer and all else that is no weight come from the source with the largest weight.
    """
    rest["weights"] = rest["weights"] or None
    if rest["base"] is not None:
        rest["base"] = source_of(rest["base"], join, rest["storage_options"])
    rest["metadata"] = options.assignments(rest["metadata"], "--metadata")
    sources: list[Any] = (
        [matches(text, rest["storage_options"]) for text in files]
        if join
        else [path for text in files for path in expanded(text)]
    )
    return write(partial(merge, sources, **rest), target, "merging", as_json=as_json)
