"""`ptfile verify`."""

from __future__ import annotations

import click

from ptfile.cli import options, terminal
from ptfile.cli.runs import Run
from ptfile.operations.batch.search import can_be_verified
from ptfile.operations.verify import VerifyReport, verify
from ptfile.text import byte_size, counted

EXAMPLES = """\b
Examples:
  ptfile verify model.pt
  ptfile verify --recursive s3://bucket/runs --jobs 8 --json
"""


@click.command(epilog=EXAMPLES, short_help="Check that checkpoints are whole and undamaged.")
@click.argument("files", nargs=-1, required=True, type=options.PATH)
@options.common
@options.threads
@options.many
def command(files: tuple[str, ...], **rest: object) -> int:
    """Read all of FILES, and check their structure, sizes and checksums.

    In a model folder, the config and the tokenizer must also fit the weights. Exits with 1 if
    anything is damaged or missing.
    """
    run = Run(rest)
    sources = run.sources(files, can_be_verified, whole=True, with_parts=True)
    return run.each(verify, sources, _show, bar="verifying")


def _show(report: VerifyReport) -> None:
    if report.ok:
        facts = [str(report.format), counted(report.tensors, "tensor"), byte_size(report.nbytes)]
        if report.checksums:
            facts.append("checksums match")
        terminal.say(f"{report.file}: ok ({', '.join(facts)})", "green")
    else:
        terminal.say(f"{report.file}: {counted(len(report.problems), 'problem')}", "red")
    for line in terminal.problem_lines(report.problems, report.file):
        terminal.say(f"  {line}")
    for note in report.notes:
        terminal.say(f"  note: {note}", "yellow")
