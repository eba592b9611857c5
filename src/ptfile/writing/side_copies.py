"""What becomes of each side file in a target folder: it is copied, kept or removed."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping

from ptfile.dtypes import UINT8
from ptfile.errors import Error, warn
from ptfile.formats.opener import Opener
from ptfile.models.side_files import SideFiles
from ptfile.reports import Change
from ptfile.sources.locations import child, display_name, is_url
from ptfile.sources.places import exists
from ptfile.sources.reader import Reader
from ptfile.sources.records import Record
from ptfile.tensors.strided import StridedTensor
from ptfile.text import listing, quoted
from ptfile.writing.commit import File

_MEANS_MORE_IN_URLS = re.compile(r"[*?#\[]|::")  # to fsspec: a glob, a query or a chain
_PIECE = 1 << 20


class Copies:
    """`plan` fills the lists. Nothing is written."""

    def __init__(self, folder: str, opener: Opener, renewable: Collection[str]) -> None:
        self._folder, self._opener, self._renewable = folder, opener, renewable
        self.files: list[File] = []
        self.replacing: set[str] = set()  # the targets among `files` that may be there already
        self.removing: list[str] = []
        self.changes: list[Change] = []

    def stays(self, name: str) -> bool:
        options = self._opener.open_files.storage_options
        return name not in self._renewable and bool(exists(child(self._folder, name), options))

    def record(self, name: str) -> Record | None:
        around = self._opener.open_files.folder_around(child(self._folder, name))
        return around[0].record(around[1]) if around else None

    def plan(self, found: SideFiles, edited: Mapping[str, bytes], fits: Mapping[str, bool]) -> None:
        """`edited` has the new content of configs, which may be the target's own.

        `fits` tells of each kept config that was compared by its keys whether it has the same.
        """
        left_out, differing = dict(found.left_out), []
        for name in dict.fromkeys((*found.records, *edited)):
            if is_url(self._folder) and _MEANS_MORE_IN_URLS.search(name):
                left_out[name] = why = "a name that a URL cannot hold"
                warn(f"{display_name(self._folder)}: {quoted(name)} is left out: {why}")
                continue
            is_kept = self.stays(name)
            if name in edited:
                self._write(name, edited[name], is_kept)
                fate = "kept" if is_kept else "copied"
                self._report(name, f"{fate}, with keys set", fate)
            elif not is_kept:
                self._write(name, found.records[name], is_kept)
                self._report(name, "copied", "copied")
            elif fits[name] if name in fits else self._has_same(name, found.records[name]):
                self._report(name, "kept: the target has the same", "same")
            else:
                self._report(name, "kept: the target has its own", "kept")
                differing += [name] * (name not in fits)
        for name in sorted(self._renewable):
            if name not in found.records:
                self.removing.append(child(self._folder, name))
                self._report(name, "removed: no longer a side file of the source", "removed")
        for name, why in left_out.items():
            self._report(name, f"left out: {why}", "left out")
        if differing:
            warn(
                f"{display_name(self._folder)}: it keeps its own {listing(differing, 20)}, unlike "
                "the source's; remove a file to have it copied"
            )

    def _report(self, name: str, detail: str, reason: str) -> None:
        self.changes.append(Change("file", name, detail, reason))

    def _write(self, name: str, content: bytes | Record, is_kept: bool) -> None:
        target = child(self._folder, name)
        if isinstance(content, bytes):
            self.files.append(File(target, [content]))
        else:
            self.files.append(
                File(target, [StridedTensor(content, UINT8, (content.nbytes,), (1,))])
            )
        if is_kept or name in self._renewable or os.path.islink(target):  # a broken link
            self.replacing.add(target)

    def _has_same(self, name: str, new: Record) -> bool:
        try:
            old = self.record(name)
        except (Error, OSError):
            return False
        if old is None or old.nbytes != new.nbytes:
            return False
        reader = Reader()
        spans = ((at, min(_PIECE, new.nbytes - at)) for at in range(0, new.nbytes, _PIECE))
        return all(reader.read(old, *span) == reader.read(new, *span) for span in spans)
