"""`SiblingFiles`: the folder in which a file lies, and the files there that it names."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from ptfile.sources.base import Source
from ptfile.sources.folders import Folder, inside
from ptfile.sources.records import Record

_LFS_POINTER = b"version https://git-lfs"


def is_lfs_pointer(file: Source) -> bool:
    """Whether this is what a clone without Git LFS has in place of a large file."""
    return file.size < 1024 and file.peek(0, len(_LFS_POINTER)) == _LFS_POINTER


class SiblingFiles:
    """`find` gives the folder, and the file's name in it. Few formats ask, so it is called late."""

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
