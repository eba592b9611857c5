"""An adapter that is one file with no config, as kohya, LyCORIS and diffusers write it."""

from __future__ import annotations

from ptfile.checkpoint import Checkpoint
from ptfile.editing.adapters.combining import Folded
from ptfile.editing.draft import Draft


def is_single_file(checkpoint: Checkpoint) -> bool:
    return False


class SingleFile:
    def __init__(self, checkpoint: Checkpoint, draft: Draft) -> None:
        raise NotImplementedError

    def list_adapted(self) -> list[str]:
        raise NotImplementedError

    def fold(self) -> Folded:
        raise NotImplementedError
