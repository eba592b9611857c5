"""The sources that one opening holds open, the allowances they have bought, and their siblings."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from functools import cached_property
from typing import TypeVar

from ptfile import budget
from ptfile.errors import NotACheckpointError, UsageError
from ptfile.formats import table
from ptfile.formats.other_frameworks import TF_CHECKPOINT
from ptfile.limits import DEFAULT_LIMITS, Allowance, Limits
from ptfile.pickling.machine import Census
from ptfile.sources import places
from ptfile.sources.base import Source
from ptfile.sources.files import FileSource, choose_pool
from ptfile.sources.folders import Directory, Folder, inside
from ptfile.sources.locations import OneSource, StorageOptions
from ptfile.sources.records import Record

FILE_BYTES = 4096  # the least that a file takes on a disk
S = TypeVar("S", bound=Source)
_MARKS = (*table.DEFAULT_FILES, table.PIPELINE)
_LFS_POINTER = b"version https://git-lfs"


def checked_limits(limits: Limits | None) -> Limits:
    if not isinstance(limits, Limits | None):
        raise UsageError(f"limits must be a ptfile.Limits, not {type(limits).__name__}")
    return limits or DEFAULT_LIMITS


class OpenFiles:
    """It also has what `scan` needs from reads that may give no `Contents`."""

    def __init__(self, limits: Limits | None, storage_options: StorageOptions) -> None:
        self.limits, self.storage_options = checked_limits(limits), storage_options
        self.sources: list[Source] = []
        self.stored_bytes = 0
        self.census = Census()
        self.abandoned: list[Record] = []  # of archives that could not be read whole
        self.tried: list[Source] = []  # for `scan`: all that was taken for a checkpoint
        self.visited: list[tuple[Folder, Collection[str]]] = []  # and the files that it covers
        self.work = budget.new_work(self.limits)
        self.expansion: Allowance = budget.Expansion(self.limits, self.work)
        self._pool = choose_pool()

    def own(self, source: S) -> S:
        """Close `source` with the rest. Its bytes buy the right to expand and to work."""
        self.sources.append(source)
        self.stored_bytes += source.size
        self.expansion.left += self.limits.expansion * source.size
        self.work.left += budget.work_for(source.size + FILE_BYTES, self.limits)
        return source

    def resolve(self, location: OneSource) -> Source | Folder:
        clues = places.Clues(table.SUFFIXES + table.FOREIGN_SUFFIXES, _MARKS)
        try:
            return places.resolve(location, self.storage_options, self.own, self._pool, clues)
        except FileNotFoundError:
            # TensorFlow's users name a checkpoint by what its files' names begin with.
            if isinstance(location, str | os.PathLike) and os.path.isfile(f"{location}.index"):
                problem = f"ptfile does not read {TF_CHECKPOINT}"
                raise NotACheckpointError(problem, file=str(location)) from None
            raise

    def folder_around(self, location: OneSource) -> tuple[Folder, str] | None:
        return places.folder_around(location, self.storage_options, self.own, self._pool)

    def view_of(self, directory: Directory) -> Folder:
        """The same directory, with the files that it opens held here."""
        return directory.opened_by(lambda file: self.own(FileSource(file, self._pool)))

    def close(self) -> None:
        for source in self.sources:
            source.close()


def is_lfs_pointer(file: Source) -> bool:
    """Whether this is what a clone without Git LFS has in place of a large file."""
    return file.size < 1024 and file.peek(0, len(_LFS_POINTER)) == _LFS_POINTER


class SiblingFiles:
    """The folder in which a file lies, and the files there that it names.

    `find` gives the folder, and the file's name in it. Few formats ask, so it is called late.
    """

    def __init__(self, find: Callable[[], tuple[Folder, str] | None] | None = None) -> None:
        self._find = find
        self._files: dict[str, Source] = {}

    @cached_property
    def _place(self) -> tuple[Folder | None, str]:
        return (self._find and self._find()) or (None, "")

    @property
    def folder(self) -> Folder | None:
        return self._place[0]

    @property
    def name(self) -> str:
        return self._place[1]

    def file(self, name: str, content: Callable[[Record], Source]) -> Source | None:
        """Each is opened once under all its names, since its bytes buy work."""
        if (folder := self.folder) is None:
            return None
        real = folder.real_name(inside(name, folder.name), self.name)
        if real not in self._files:
            if (record := folder.record(name)) is None:
                return None
            file = content(record)
            if is_lfs_pointer(file):
                from ptfile.formats.diagnosis import diagnose

                raise diagnose(file)
            self._files[real] = file
        return self._files[real]
