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
  ptfile ls model.pt --layout
  ptfile ls quantized/ --densify
  ptfile ls --join 'model.pt.part*' --json
"""


@click.command(epilog=EXAMPLES, short_help="List the tensors: name, dtype, shape and size.")
@click.argument("file", type=options.PATH)
@options.key
@options.filters
@options.all_tensors
@options.densify
@click.option("--layout", is_flag=True, help="Also show strides, offsets and storages.")
@options.common
def command(file: str, **rest: Any) -> None:
    """List the tensors in FILE without reading them. In the totals, tied weights count once."""
    list_tensors(file, **rest)
