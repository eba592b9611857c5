"""`ptfile fixtures`: writes the suite of test checkpoints, and says how many there are."""

from __future__ import annotations

from typing import Any

import click

from ptfile.cli import options, terminal
from ptfile.text import byte_size

EXAMPLES = """\b
Examples:
  ptfile fixtures testdata/
  ptfile fixtures testdata/ --force --json
"""


@click.command(epilog=EXAMPLES, short_help="Write sample checkpoints for testing another reader.")
@click.argument("folder", type=options.PATH)
@click.option("--force", is_flag=True, help="Replace files that are already there.")
@options.storage
@options.as_json
def command(folder: str, as_json: bool, **rest: Any) -> None:
    """Write small sound and damaged checkpoints into FOLDER, each with its answers in JSON.

    They cover torch's three containers, every dtype, views and each choice of layout, and are the
    same on every run. The README among them describes the answers.
    """
    from ptfile.operations.fixtures import fixtures  # `ptfile --help` imports this module

    report = fixtures(folder, **rest)
    if as_json:
        terminal.print_json(report.to_dict(), one_line=True)
    counts = f"{len(report.sound)} sound and {len(report.damaged)} damaged checkpoints"
    terminal.note(f"wrote {report.file}: {counts} with their answers, {byte_size(report.nbytes)}")
