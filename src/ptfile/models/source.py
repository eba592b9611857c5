"""A source of a conversion, which is one checkpoint or, for a target folder, several parts."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ptfile.checkpoint import Checkpoint
from ptfile.errors import UnknownNameError, UsageError
from ptfile.formats.opener import Opener
from ptfile.models.shards import find_missing_last_rank, find_missing_shards, is_named_as_model
from ptfile.opening.inputs import Input, name_of, opened
from ptfile.sources.locations import child, display_name, is_url, list_locations
from ptfile.trees.patterns import parse_pairs
from ptfile.trees.selection import Key
from ptfile.wording import either, option

if TYPE_CHECKING:
    from ptfile.models.parts import Parts


class ModelSource:
    """Opens a source, or each of its parts, by the keywords of a call. `held` closes it all."""

    def __init__(
        self, source: Input, options: Mapping[str, Any], held: ExitStack, *, for_folder: bool
    ) -> None:
        self._source, self._options, self._held = source, options, held
        self._for_folder, self._concat = for_folder, _parse_concat(source, options)
        self.file, self.is_open = name_of(source), isinstance(source, Checkpoint)
        self.has_adapters = bool(list_locations(options["lora"]))
        self.missed_key: UnknownNameError | None = None  # if it is taken whole for want of the key
        limits, storage = options["limits"], options["storage_options"]
        if isinstance(source, Checkpoint):
            limits = limits or source._opener.limits
            storage = storage or source._opener.open_files.storage_options
        self.opener = Opener(None, limits, storage, tolerant=bool(options["salvage"]))
        self._openers = [self.opener, *([source._opener] if isinstance(source, Checkpoint) else [])]
        held.callback(self.opener.open_files.close)

    def list_files(self) -> set[str]:
        """List the paths and URLs of the files that have been opened for this source."""
        return {source.name for opener in self._openers for source in opener.open_files.sources}

    def open_alike(self, source: Input) -> ModelSource:
        """Prepare another source of the same call."""
        return ModelSource(source, self._options, self._held, for_folder=self._for_folder)

    @cached_property
    def parts(self) -> Parts | None:
        if not self._for_folder or self._options["member"] is not None:
            return None
        from ptfile.models.parts import parts_of

        return parts_of(_location_of(self._source), self.opener)

    def open(self, part: str) -> tuple[Checkpoint, Checkpoint]:
        """Return the conversion's own checkpoint, and the one that was opened on the files."""
        try:
            return self._open(part, self._options["key"])
        except UnknownNameError as error:
            if not self._options["is_merged"]:  # in which a source may be the model alone
                raise
            self.missed_key = error
            return self._open(part, None)

    def _open(self, part: str, key: Key) -> tuple[Checkpoint, Checkpoint]:
        source, options, parts = self._source, self._options, self.parts
        # A caller may have edited the part that it opened.
        if parts and not (self.is_open and (not part or len(parts.weights) == 1)):
            checkpoint = parts.open(part, self.opener, self.file, key, options["all_tensors"])
            return checkpoint, checkpoint
        checkpoint = opened(
            source,
            key,
            member=options["member"],
            all_tensors=options["all_tensors"],
            limits=options["limits"],
            storage_options=options["storage_options"],
            concat=self._concat,
            salvage=bool(options["salvage"]),
            is_expected=self.is_folded_in,
        )
        self._openers.append(checkpoint._opener)
        self._held.callback(checkpoint._opener.open_files.close)  # a merge lets go of the rest
        original = source if isinstance(source, Checkpoint) else checkpoint
        loss = find_missing_shards(original) if self._passes_for_model() else None
        if loss := loss or find_missing_last_rank(original):
            options["accept"].require(loss, file=self.file)
        return checkpoint, original

    def _passes_for_model(self) -> bool:
        """Whether a loader would take the output for a whole model."""
        name = os.path.basename(display_name(self._options["target"]))
        return self._for_folder or is_named_as_model(name)

    def is_folded_in(self, name: str) -> bool:
        """Whether a file or subfolder of the source is an adapter that the call folds in."""
        adapters = {
            _normalise(display_name(each)) for each in list_locations(self._options["lora"])
        }
        path = _normalise(child(self.file, name))
        parent, leaf = os.path.split(path)
        return path in adapters or (parent in adapters and leaf.startswith("adapter"))


def _normalise(location: str) -> str:
    return location.rstrip("/") if is_url(location) else os.path.abspath(location)


def _parse_concat(source: Input, options: Mapping[str, Any]) -> dict[str, int]:
    """Parse the axes on which the parts of a tensor in a list of ranks join."""
    rules = parse_pairs(options["concat"], ":", "concat", "GLOB:AXIS")
    try:
        axes = {glob: int(axis) for glob, axis in rules}
    except ValueError:
        form = "GLOB:AXIS, where AXIS is a whole number"
        raise UsageError(f"{option('concat')} takes {form}") from None
    if axes and not (isinstance(source, list | tuple) and len(source) > 1):
        advice = either(python="give a list", command="use --join")
        raise UsageError(f"{option('concat')} joins the files of several ranks: {advice}")
    return axes


def _location_of(source: Input) -> object:
    if isinstance(source, Checkpoint):
        return source._path() if source._opener.member is None else None
    return source[0] if isinstance(source, list | tuple) and len(source) == 1 else source
