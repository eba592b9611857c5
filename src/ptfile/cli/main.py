"""The `ptfile` command: finds the subcommand, and turns errors into a line and an exit code."""

from __future__ import annotations

import gc
import os
import sys
import warnings
from importlib import import_module
from typing import Any

import click

from ptfile import __version__
from ptfile.cli import terminal
from ptfile.errors import Error, FileWarning

COMMANDS = ("ls", "info", "show", "verify", "scan", "stats", "diff", "convert")
EXAMPLES = """\b
Examples:
  ptfile ls model.pt
  ptfile show last.ckpt hyper_parameters
  ptfile scan download.pth
  ptfile convert last.ckpt model.safetensors --key state_dict

Exit status: 0 fine, 1 a finding (damage, a difference), 2 it could not do the job.
"""


class _Commands(click.Group):
    """A command's module is imported only when it is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> Any:
        return import_module(f"ptfile.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("default", FileWarning)
            warnings.showwarning = terminal.show_warning
            ctx.exit(self._status(ctx))

    def _status(self, ctx: click.Context) -> int:
        try:
            status: int = super().invoke(ctx) or terminal.FINE
            sys.stdout.flush()
        except BrokenPipeError:
            # The reader has all that it wants. The interpreter flushes once more as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return terminal.FINE
        except (Error, OSError) as error:
            is_system = (
                isinstance(error, OSError) and error.strerror and not isinstance(error, Error)
            )
            parts = [getattr(error, "filename", None), getattr(error, "strerror", None)]
            terminal.error(": ".join(map(str, filter(None, parts))) if is_system else str(error))
        except MemoryError:
            terminal.error("out of memory")
        except KeyboardInterrupt:
            terminal.error("interrupted")
            return terminal.INTERRUPTED
        else:
            return status
        return terminal.FAILED


@click.group(
    cls=_Commands, epilog=EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, "--version", prog_name="ptfile", message="%(prog)s %(version)s")
def cli() -> None:
    """Inspect, verify and convert PyTorch checkpoints without PyTorch, and without running them."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        cli(prog_name="ptfile")
    finally:
        gc.freeze()  # the process ends; one more collection of a large tree would only delay that
