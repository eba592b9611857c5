"""The group of subcommands. Each one's module is imported only when it is run."""

from __future__ import annotations

from functools import partial
from importlib import import_module

import click

from ptfile import __version__
from ptfile.cli.terminal import status_of
from ptfile.sources.windows import writing_to_pipe

COMMANDS = (
    "ls",
    "info",
    "show",
    "verify",
    "scan",
    "stats",
    "diff",
    "match",
    "hash",
    "convert",
    "merge",
    "fixtures",
)
EXAMPLES = """\b
Examples:
  ptfile ls model.pt
  ptfile ls hf://openai-community/gpt2
  ptfile show last.ckpt hyper_parameters
  ptfile scan download.pth
  ptfile convert last.ckpt model.safetensors --key state_dict
  ptfile merge a.pt b.pt -o mean.pt

`ptfile help COMMAND` lists a command's options.

The exit status is 0 if all is well, 1 for a finding such as damage or a difference, and 2 if the job could not be done.
"""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"ptfile.cli.{cmd_name}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with writing_to_pipe():  # click prints the help and the version here
            return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] == "help":
            if args[1:] in ([], ["help"]):
                click.echo(ctx.get_help())
                ctx.exit()
            args = [args[1], "--help"]
        if args[0] not in COMMANDS and not ctx.resilient_parsing:
            from ptfile.cli.first_tries import find_command

            args = find_command(args, COMMANDS)
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        ctx.exit(status_of(partial(super().invoke, ctx)))


def _print_version(ctx: click.Context, _: click.Parameter, is_asked: bool) -> None:
    def show() -> None:
        from ptfile.kernels.backend import chosen

        kernels = "NumPy kernels" if chosen() == "numpy" else f"compiled kernels, {chosen()}"
        click.echo(f"ptfile {__version__} ({kernels})")

    if is_asked and not ctx.resilient_parsing:
        ctx.exit(status_of(show))


@click.group(
    cls=_Commands, epilog=EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_version,
    help="Show the version, and whether the compiled arithmetic is in use.",
)
def cli() -> None:
    """Inspect, verify, convert and merge PyTorch checkpoints without PyTorch, and without running them.

    A checkpoint is a file, a model folder or a URL. A model on the Hugging Face hub is
    hf://OWNER/MODEL; https://, s3:// and gs:// work too.
    """
