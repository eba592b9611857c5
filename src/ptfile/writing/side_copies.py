"""Decides what becomes of each side file in a target folder: it is copied, kept or removed."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping

from ptfile.dtypes import UINT8
from ptfile.errors import Error, UsageError
from ptfile.formats.opener import Opener
from ptfile.losses import Loss
from ptfile.models.folders import within
from ptfile.models.loader_files import TEMPLATES, find_group, is_card_or_licence
from ptfile.reports import Change
from ptfile.sources.locations import child, display_name, is_url
from ptfile.sources.places import exists, names_in
from ptfile.sources.reader import Reader
from ptfile.sources.records import Record
from ptfile.tensors.strided import StridedTensor
from ptfile.text import listing, quoted
from ptfile.wording import option
from ptfile.writing.commit import File
from ptfile.writing.target import WriteOptions

_PIECE = 1 << 20


class SideCopies:
    """Plans the files of a target folder that are no weights. Nothing is written."""

    def __init__(self, options: WriteOptions, folder: str, opener: Opener) -> None:
        self._options, self._folder, self._opener = options, folder, opener
        self.files: list[File] = []
        self.replacing: set[str] = set()  # the targets among `files` that are there already
        self.removing: list[str] = []
        self.changes: list[Change] = []

    def has(self, name: str) -> bool:
        return bool(exists(child(self._folder, name), self._options.storage_options))

    def read(self, name: str) -> Record | None:
        """Open a file of the target that is not an earlier run's copy."""
        if name in self._options.own_copies or not self.has(name):
            return None
        return self._open(name)

    def _open(self, name: str) -> Record | None:
        around = self._opener.open_files.folder_around(child(self._folder, name))
        return around[0].record(around[1]) if around else None

    def list_loader_files(self, part: str) -> list[str]:
        """List the target's configs and tokenizer files in one part, relative to that."""
        folder = child(self._folder, part) if part else self._folder
        names = names_in(folder, self._options.storage_options) or []
        if names:
            templates = names_in(child(folder, TEMPLATES), self._options.storage_options) or []
            names += [within(TEMPLATES, name) for name in templates]
        return list(filter(find_group, names))

    def plan(
        self, copied: Mapping[str, Record], edited: Mapping[str, bytes], stale: Collection[str]
    ) -> None:
        """Let the source's files replace the target's, and remove the `stale` ones.

        `edited` has the new text of configs, which are the target's own where the source has none.
        """
        conflicts = []
        contents: dict[str, bytes | Record] = {**copied, **edited}
        for name, content in contents.items():
            is_there, is_own = self.has(name), name in self._options.own_copies
            with_keys = ", with keys set" if name in edited else ""
            if is_url(self._folder) and "::" in name:  # fsspec would take it for a chain
                loss = Loss("incomplete", f"a URL cannot hold the name {quoted(name)}", "rename it")
                self._options.accepted.require(loss, file=display_name(self._folder))
            elif not is_there:
                self._write(name, content, "copied" + with_keys, "copied")
            elif self._has_same(name, content):
                self.report(name, "kept: the target has the same", "same")
            elif name not in copied:
                self._write(name, content, "kept" + with_keys, "kept")
            elif is_card_or_licence(name) and not is_own and name not in self._options.copy:
                self.report(name, "kept: the target has its own", "kept")
            else:
                self._write(name, content, "replaced" + with_keys, "replaced")
                conflicts += [] if is_own else [name]
        for name in sorted({*stale, *self._options.own_copies} - {*copied}):
            self.remove(name, "it belongs to the old model")
            conflicts += [] if name in self._options.own_copies else [name]
        if conflicts and not self._options.force:
            raise UsageError(
                f"it has its own {listing(conflicts, 10)}, unlike the source",
                advice=f"choose another folder, or pass {option('force', True)} to replace the model",
                file=display_name(self._folder),
            )

    def remove(self, name: str, why: str) -> None:
        self.removing.append(child(self._folder, name))
        self.report(name, f"removed: {why}", "removed")

    def report(self, name: str, detail: str, reason: str) -> None:
        self.changes.append(Change("file", name, detail, reason))

    def _write(self, name: str, content: bytes | Record, detail: str, reason: str) -> None:
        target = child(self._folder, name)
        if isinstance(content, bytes):
            self.files.append(File(target, [content]))
        else:
            self.files.append(
                File(target, [StridedTensor(content, UINT8, (content.nbytes,), (1,))])
            )
        if reason != "copied" or os.path.islink(target):  # a broken link
            self.replacing.add(target)
        self.report(name, detail, reason)

    def _has_same(self, name: str, new: bytes | Record) -> bool:
        try:
            old = self._open(name)
        except (Error, OSError):
            return False
        if old is None or old.nbytes != (len(new) if isinstance(new, bytes) else new.nbytes):
            return False
        reader = Reader()
        if isinstance(new, bytes):
            return reader.read(old, 0, old.nbytes) == new
        spans = ((at, min(_PIECE, new.nbytes - at)) for at in range(0, new.nbytes, _PIECE))
        return all(reader.read(old, *span) == reader.read(new, *span) for span in spans)
