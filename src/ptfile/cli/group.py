"""The group of subcommands. Each one's module is imported only when it is run."""

from __future__ import annotations

from functools import partial
from importlib import import_module

import click

from ptfile import __version__, collector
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
  ptfile show last.ckpt hyper_parameters
  ptfile scan download.pth
  ptfile convert last.ckpt model.safetensors --key state_dict
  ptfile merge a.pt b.pt -o mean.pt

Exit status: 0 fine, 1 a finding (damage, a difference), 2 it could not do the job.
"""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        with collector.Paused():
            command: click.Command = import_module(f"ptfile.cli.{cmd_name}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with writing_to_pipe():  # click prints the help and the version here
            return super().parse_args(ctx, args)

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
    help="Show the version and the kernels in use, and exit.",
)
def cli() -> None:
    """Inspect, verify, convert and merge PyTorch checkpoints without PyTorch, and without running them."""
