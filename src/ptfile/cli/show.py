"""`ptfile show`: prints the outline of a tree, one value, or the corner of a tensor."""

from __future__ import annotations

import re
from typing import Any

import click

from ptfile.cli import options, terminal
from ptfile.cli.arguments import source_of
from ptfile.errors import UsageError
from ptfile.operations.show import show

EXAMPLES = """\b
Examples:
  ptfile show last.ckpt --depth 2
  ptfile show last.ckpt state_dict.fc.weight
  ptfile show --json last.ckpt args
"""
_BRANCHES = re.compile(r"^(?:│  |   )*[├└]─ ", re.MULTILINE)
_IN_ASCII = str.maketrans("│├└─", "||`-")


@click.command(
    epilog=EXAMPLES, short_help="Show the nested contents, one value, or part of a tensor."
)
@click.argument("file", type=options.PATH)
@click.argument("path", metavar="[KEY]", required=False)
@click.option(
    "--depth",
    type=click.IntRange(0),
    default=3,
    show_default=True,
    metavar="N",
    help="Unfold this many levels of the tree.",
)
@options.key
@options.common
def command(
    file: str, path: str | None, key: str | None, join: bool, as_json: bool, **rest: Any
) -> None:
    """Show what is in FILE as a tree, or only the value at the dotted path KEY.

    Layers that repeat are shown once. Of a tensor, the first and last values are shown.
    """
    if path is not None and key is not None:
        raise UsageError("give KEY or --key, not both")
    report = show(source_of(file, join, rest["storage_options"]), path or key, **rest)
    if as_json:
        terminal.print_json(report.value)
    else:
        text = report.text
        if not terminal.can_draw("│├└─"):
            text = _BRANCHES.sub(lambda branch: branch[0].translate(_IN_ASCII), text)
        terminal.say_all(text.split("\n"))
