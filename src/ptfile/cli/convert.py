"""`ptfile convert`."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import click

from ptfile.cli import options
from ptfile.cli.arguments import source_of
from ptfile.cli.written import show_written, write
from ptfile.errors import UsageError
from ptfile.operations.convert import convert

EXAMPLES = r"""
Examples:
  ptfile convert last.ckpt model.safetensors --key state_dict
  ptfile convert untrusted.pth clean.pt
  ptfile convert best.pt small.pt --objects keep --exclude optimizer
  ptfile convert dcp_folder hub_folder --key model --max-shard-size 5GB
  ptfile convert checkpoint-500/ out/ --dtype bfloat16
  ptfile convert base/ tuned/ --lora adapter/
  ptfile convert tuned/ tuned.gguf --map port.json --like base.gguf
  ptfile convert in.pt out.npz --rename 'layers\.(\d+)=block_\1'
  ptfile convert --recursive runs/ --out-dir published/ --jobs 4
"""


@click.command(
    cls=options.Grouped,
    epilog="\b" + EXAMPLES,
    short_help="Write a checkpoint in another format, or with edits.",
)
@click.argument("files", nargs=-1, required=True, metavar="SOURCE TARGET", type=options.PATH)
@options.heading("Choosing tensors")
@options.key
@options.filters
@options.all_tensors
@options.heading("Editing, in this order")
@options.edits
@click.option(
    "--probe",
    is_flag=True,
    help="Replace the weights by made-up values that all differ, as an example for `ptfile match`.",
)
@options.heading("Writing")
@click.option(
    "--output", "-o", metavar="TARGET", type=options.PATH, help="Another way to give TARGET."
)
@options.writing
@options.heading("Reading")
@click.option(
    "--salvage",
    is_flag=True,
    help="Write the tensors that are intact in a damaged file, and name the lost ones.",
)
@click.option(
    "--concat",
    metavar="GLOB:AXIS",
    multiple=True,
    help="With --join, concatenate the ranks' tensors that match along this axis. Repeatable.",
)
@options.threads
@options.common
@options.heading("Many files")
@click.option(
    "--out-dir",
    metavar="FOLDER",
    type=options.PATH,
    help="Take every argument as a source, and convert it into this folder. Outputs that are complete are skipped.",
)
@options.many
def command(files: tuple[str, ...], output: str | None, out_dir: str | None, **rest: Any) -> int:
    """Write the checkpoint SOURCE as TARGET, in constant memory.

    SOURCE is a file, a model folder, or a URL such as hf://OWNER/MODEL. TARGET's suffix chooses the
    format. A TARGET with a final slash is a model folder, which also gets the config and the
    tokenizer.

    A torch file that is written loads with weights_only=True, unless you give --objects keep.
    Exits with 1 if --salvage lost tensors.
    """
    rest["metadata"] = options.assignments(rest["metadata"], "--metadata")
    if output is not None and out_dir is not None:
        raise UsageError("give --output or --out-dir, not both")
    files += () if output is None else (output,)
    if out_dir is not None and rest["like"] is not None:
        raise UsageError("--like writes one TARGET, and cannot go with --out-dir")
    if out_dir is not None:
        from ptfile.cli.convert_many import convert_many

        return convert_many(files, out_dir, rest, show_written)
    if (rest.pop("recursive"), rest.pop("jobs"), rest.pop("scheduler")) != (False, 1, None):
        raise UsageError("--recursive, --jobs and --scheduler need --out-dir")
    if len(files) != 2 or re.fullmatch(r"\.?\w+", files[1]):  # it may be the name of a format
        from ptfile.cli.first_tries import check_source_and_target

        check_source_and_target(files, rest)
    as_json, source = (
        rest.pop("as_json"),
        source_of(files[0], rest.pop("join"), rest["storage_options"]),
    )
    return write(partial(convert, source, **rest), files[1], "converting", as_json=as_json)
