"""`ptfile ls`."""

from __future__ import annotations

from typing import Any

import click

from ptfile.cli import options
from ptfile.cli.listing import list_tensors

EXAMPLES = """\b
Examples:
  ptfile ls model.pt
  ptfile ls last.ckpt --key state_dict --include '*.weight'
  ptfile ls hf://openai-community/gpt2 --sort name
  ptfile ls quantized/ --densify
  ptfile ls --join 'model.pt.part*' --json
"""


@click.command(epilog=EXAMPLES, short_help="List the tensors: name, dtype, shape and size.")
@click.argument("file", type=options.PATH)
@options.key
@options.filters
@options.all_tensors
@options.densify
@click.option(
    "--sort",
    type=click.Choice(["name", "size"]),
    help="Sort by name, with layer 2 before layer 10, or by size, largest first. By default the "
    "order is the file's.",
)
@click.option("--layout", is_flag=True, help="Also show each tensor's strides, offset and storage.")
@options.common
def command(file: str, **rest: Any) -> None:
    """List the tensors in FILE, without reading their values.

    FILE is a checkpoint, a model folder or a URL. In the totals, tied weights count once.
    """
    list_tensors(file, **rest)
