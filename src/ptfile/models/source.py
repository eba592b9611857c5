"""A source of a conversion, which is one checkpoint or, for a target folder, several parts."""

from __future__ import annotations

from contextlib import ExitStack
from functools import cached_property

from ptfile.checkpoint import Checkpoint
from ptfile.formats.opener import Opener
from ptfile.models.parts import Parts, parts_of
from ptfile.models.side_files import is_training_state
from ptfile.opening.inputs import Input, name_of, opened
from ptfile.operations.convert.job import Conversion


class ModelSource:
    """All that it opens is closed with `held`."""

    def __init__(self, source: Input, job: Conversion, held: ExitStack) -> None:
        self._source, self._job, self._held = source, job, held
        self.file, self.is_open = name_of(source), isinstance(source, Checkpoint)
        limits, options = job.limits, job.storage_options
        if isinstance(source, Checkpoint):
            limits = limits or source._opener.limits
            options = options or source._opener.open_files.storage_options
        self.opener = Opener(None, limits, options, tolerant=job.salvage)
        held.callback(self.opener.open_files.close)

    @cached_property
    def parts(self) -> Parts | None:
        if self._job.request.folder is None or self._job.member is not None:
            return None
        return parts_of(_location_of(self._source), self.opener)

    def open(self, part: str) -> tuple[Checkpoint, Checkpoint]:
        """The conversion's own checkpoint, and the one that was opened on the files."""
        source, job, parts = self._source, self._job, self.parts
        # A caller may have edited the part that it opened.
        if parts and not (self.is_open and (not part or len(parts.weights) == 1)):
            checkpoint = parts.open(part, self.opener, self.file, job.key, job.all_tensors)
            return checkpoint, checkpoint
        checkpoint = opened(
            source,
            job.key,
            member=job.member,
            all_tensors=job.all_tensors,
            limits=job.limits,
            storage_options=job.storage_options,
            concat=job.concat,
            salvage=job.salvage,
            is_expected=None if job.request.folder is None else is_training_state,
        )
        self._held.enter_context(checkpoint)
        return checkpoint, source if isinstance(source, Checkpoint) else checkpoint


def _location_of(source: Input) -> object:
    if isinstance(source, Checkpoint):
        return source._path() if source._opener.member is None else None
    return source[0] if isinstance(source, list | tuple) and len(source) == 1 else source
