"""`OpenFiles`: the sources that one opening holds open, and the allowances that they have bought."""

from __future__ import annotations

from collections.abc import Collection
from typing import TypeVar

from ptfile import budget
from ptfile.errors import UsageError
from ptfile.formats import table
from ptfile.limits import DEFAULT_LIMITS, Allowance, Limits
from ptfile.pickling.machine import Census
from ptfile.sources import places
from ptfile.sources.base import Source
from ptfile.sources.files import DescriptorPool, FileSource
from ptfile.sources.folders import Directory, Folder
from ptfile.sources.locations import OneSource, StorageOptions
from ptfile.sources.records import Record

FILE_BYTES = 4096  # the least that a file takes on a disk
S = TypeVar("S", bound=Source)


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
        problem = "its compressed data expands to far more than its size accounts for"
        self.expansion = Allowance(
            self.limits.expanded_bytes, self.limits, "expanded_bytes", problem
        )
        self.work = budget.new_work(self.limits)
        self._pool = DescriptorPool()

    def own(self, source: S) -> S:
        """Close `source` with the rest. Its bytes buy the right to expand and to work."""
        self.sources.append(source)
        self.stored_bytes += source.size
        self.expansion.left += self.limits.expansion * source.size
        self.work.left += budget.work_for(source.size + FILE_BYTES, self.limits)
        return source

    def resolve(self, location: OneSource) -> Source | Folder:
        clues = places.Clues(table.SUFFIXES + table.FOREIGN_SUFFIXES, table.DEFAULT_FILES)
        return places.resolve(location, self.storage_options, self.own, self._pool, clues)

    def folder_around(self, location: OneSource) -> tuple[Folder, str] | None:
        return places.folder_around(location, self.storage_options, self.own, self._pool)

    def view_of(self, directory: Directory) -> Folder:
        """The same directory, with the files that it opens held here."""
        return directory.opened_by(lambda file: self.own(FileSource(file, self._pool)))

    def close(self) -> None:
        for source in self.sources:
            source.close()
