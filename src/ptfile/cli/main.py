"""The entry point of the `ptfile` command."""

from __future__ import annotations

import gc
import sys

from ptfile import collector
from ptfile.cli.terminal import end_by_signal, prepare_streams, status_of
from ptfile.sources import interrupts


def main() -> None:
    prepare_streams()
    try:
        with interrupts.handled():
            _run(sys.argv[1:])
    finally:
        gc.freeze()  # the process ends; one more collection of a large tree would only delay that
        if number := interrupts.received():  # whatever its exception has become on the way
            end_by_signal(number)


def _run(words: list[str]) -> None:
    if len(words) == 2 and words[0] == "ls" and not words[1].startswith("-"):
        # There is nothing to parse, and importing click would take a third of the time.
        gc.disable()
        from ptfile.cli.listing import list_tensors

        sys.exit(status_of(lambda: list_tensors(words[1])))
    with collector.Paused():  # importing makes many objects, and no garbage
        from ptfile.cli.group import cli

    cli(prog_name="ptfile", windows_expand_args=False)  # --join needs its glob as typed
