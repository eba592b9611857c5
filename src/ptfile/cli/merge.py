"""`ptfile merge`."""

from __future__ import annotations

from functools import partial
from typing import Any

import click

from ptfile.cli import options
from ptfile.cli.arguments import expanded, source_of
from ptfile.cli.first_tries import explain_missing_output
from ptfile.cli.written import write
from ptfile.editing.merges.methods import METHODS
from ptfile.operations.merge import merge
from ptfile.sources.places import matches

EXAMPLES = """\b
Examples:
  ptfile merge a.safetensors b.safetensors -o soup.safetensors
  ptfile merge run/ --last 5 -o averaged/
  ptfile merge chat/ code/ --base base/ --weights 1,0.5 -o both/
  ptfile merge code/ chat/ --base base/ --method ties --density 0.5 -o both/
"""


@click.command(
    cls=options.Grouped,
    epilog=EXAMPLES,
    short_help="Average checkpoints, or merge tunings of one model.",
)
@click.argument("files", nargs=-1, required=True, metavar="SOURCE... -o TARGET", type=options.PATH)
@options.heading("Merging")
@click.option(
    "--output",
    "-o",
    "target",
    metavar="TARGET",
    type=options.PATH,
    help="Write this file, or with a final slash this model folder. Required.",
)
@click.option(
    "--weights",
    multiple=True,
    metavar="[GLOB=]1,0.5",
    help="Give each source a weight; by default they share 1 equally. Repeat it with a glob to give the tensors that match other weights.",
)
@click.option(
    "--method",
    type=click.Choice(list(METHODS)),
    default="linear",
    metavar="NAME",
    help=f"One of {', '.join(METHODS)}. The default, linear, is a weighted sum. ties and dare need --base.",
)
@click.option(
    "--base",
    metavar="MODEL",
    type=options.PATH,
    help="Merge each source's change from this model, and add the result to it.",
)
@click.option(
    "--density",
    type=float,
    metavar="0.5",
    help="Keep this share of each change, in ties and dare. The default is 1, which drops nothing.",
)
@click.option("--seed", type=int, metavar="N", help="Seed dare's random choice. The default is 0.")
@click.option(
    "--mismatch",
    type=click.Choice(["error", "first"]),
    default="error",
    help="Refuse tensors whose names or shapes differ (error, the default), or take the first source's.",
)
@click.option(
    "--last",
    type=click.IntRange(1),
    metavar="N",
    help="Take only the newest N of the sources, or of the checkpoints in a run's folder.",
)
@options.heading("Choosing tensors")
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
def command(
    files: tuple[str, ...], target: str | None, join: bool, as_json: bool, **rest: Any
) -> int:
    """Write the mean of the sources, or another merge of them, in constant memory.

    It works in float32, and rounds once to the first source's types or to --dtype. The config, the
    tokenizer and all else that is not a weight come from the source with the largest weight.
    """
    if target is None:
        raise explain_missing_output(files)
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
