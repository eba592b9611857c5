"""`ptfile merge`."""

from __future__ import annotations

from functools import partial
from typing import Any

import click

from ptfile.cli import options
from ptfile.cli.arguments import expanded
from ptfile.cli.written import write
from ptfile.operations.merge import merge
from ptfile.sources.places import matches

EXAMPLES = """\b
Examples:
  ptfile merge a.safetensors b.safetensors -o soup.safetensors
  ptfile merge run/checkpoint-* --last 5 -o averaged/
  ptfile merge chat/ code/ base/ --weights 1,0.5,-0.5 -o both/
"""


@click.command(
    cls=options.Grouped,
    epilog=EXAMPLES,
    short_help="Average checkpoints, or sum them with weights.",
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
@click.option("--weights", metavar="1,0.5,-2", help="One for each source, used as they are.")
@click.option(
    "--last", type=click.IntRange(1), metavar="N", help="Take the last N sources, in numeric order."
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
    """Write the mean of the sources, or their weighted sum, in constant memory.

    It sums in float32, and rounds once to the first source's types or to --dtype. Integer tensors
    and other values come from the last source.
    """
    rest["metadata"] = options.assignments(rest["metadata"], "--metadata")
    sources: list[Any] = (
        [matches(text, rest["storage_options"]) for text in files]
        if join
        else [path for text in files for path in expanded(text)]
    )
    return write(partial(merge, sources, **rest), target, "merging", as_json=as_json)
