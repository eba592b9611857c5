"""`Folder`: named records, whether they lie in a directory, an archive or an object store."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Collection
from contextlib import suppress

from ptfile.errors import CorruptError, UsageError
from ptfile.sources.base import Source
from ptfile.sources.records import Record
from ptfile.text import quoted
from ptfile.wording import either

_HUB_SNAPSHOT = r"((.*[/\\])[a-z]+--[^/\\]+[/\\])snapshots[/\\]"


class Folder:
    """Names use `/`, and never lead outside the folder."""

    name: str
    is_archive = False
    is_partial = False  # it is a cache, which has only the files that were once asked for
    refusal: PermissionError | None = None  # why a store's folder could not be listed
    most_files: int | None = 200_000  # listing a whole disk by mistake should not take an hour

    def record(self, name: str) -> Record | None:
        raise NotImplementedError

    def top_files(self) -> Collection[str]:
        return [name for name in self.files() if "/" not in name]

    def files(self) -> Collection[str]:
        """Every file at any depth. A web server, which cannot list, gives none."""
        raise NotImplementedError

    def has(self, name: str) -> bool:
        return self.record(name) is not None

    def identify(self, name: str) -> object:
        """Give a key that is equal for the names of one file, without opening it."""
        return name

    def real_name(self, name: str, model: str) -> str:
        """The same for all names of one file. `model` is the file here that asks for it."""
        return name

    def subfolder(self, prefix: str) -> Folder:
        return _Subfolder(self, prefix) if prefix else self

    def outermost(self) -> tuple[Folder, str]:
        """The folder that holds these records, and the prefix of their names there."""
        return self, ""


class Archive(Folder):
    is_archive = True

    def __init__(self, records: dict[str, Record], name: str) -> None:
        self.records, self.name = records, name
        self.shadowed: list[Record] = []  # records that lost their name to a later one

    def record(self, name: str) -> Record | None:
        return self.records.get(name)

    def identify(self, name: str) -> object:
        record = self.records.get(name)
        return (record.source, record.position) if record and record.nbytes else name

    def files(self) -> Collection[str]:
        return self.records.keys()


class _Subfolder(Folder):
    def __init__(self, parent: Folder, prefix: str) -> None:
        self._parent, self._prefix = parent, prefix.rstrip("/") + "/"
        self.is_archive = parent.is_archive
        self.name = parent.name if parent.is_archive else f"{parent.name}/{self._prefix[:-1]}"

    def record(self, name: str) -> Record | None:
        return self._parent.record(self._prefix + name)

    def identify(self, name: str) -> object:
        return self._parent.identify(self._prefix + name)

    def files(self) -> Collection[str]:
        skip = len(self._prefix)
        return [name[skip:] for name in self._parent.files() if name.startswith(self._prefix)]

    def outermost(self) -> tuple[Folder, str]:
        folder, prefix = self._parent.outermost()
        return folder, prefix + self._prefix


class Directory(Folder):
    """A local directory. Symbolic links are followed: the Hugging Face cache is made of them."""

    def __init__(self, path: str, open_file: Callable[[str], Source]) -> None:
        self.name, self._open_file = path, open_file
        self._records: dict[str, Record] = {}
        self._files: list[str] | None = None

    def opened_by(self, open_file: Callable[[str], Source]) -> Directory:
        twin = Directory(self.name, open_file)
        twin._files = self._files
        return twin

    def has(self, name: str) -> bool:
        return os.path.isfile(os.path.join(self.name, inside(name, self.name)))

    def identify(self, name: str) -> object:
        with suppress(OSError, ValueError):
            if (status := os.stat(os.path.join(self.name, name))).st_ino:  # some systems have none
                return status.st_dev, status.st_ino
        return name

    def record(self, name: str) -> Record | None:
        plain = posixpath.normpath(inside(name, self.name))  # each file that is opened buys work
        if plain not in self._records:
            if not self.has(name):
                return None
            self._records[plain] = whole_file(
                self._open_file(os.path.join(self.name, plain)), plain
            )
        return self._records[plain]

    def real_name(self, name: str, model: str) -> str:
        """A link may lead to where the model really lies, or to a Hugging Face cache's blobs."""
        real = os.path.realpath(os.path.join(self.name, name))
        homes = [os.path.join(os.path.realpath(self.name), "")]
        if not real.startswith(homes[0]):
            if snapshot := re.match(_HUB_SNAPSHOT, homes[0]):
                homes += [os.path.join(above, "blobs", "") for above in snapshot.groups()]
            beside = os.path.dirname(os.path.realpath(os.path.join(self.name, model)))
            if not real.startswith(tuple(homes)) and os.path.dirname(real) != beside:
                raise CorruptError(
                    f"its file {quoted(name)} is behind a link that points outside the "
                    "folder; if you trust it, put the file itself there"
                )
        return real

    def top_files(self) -> Collection[str]:
        if not os.path.isdir(self.name):  # another file named it
            return []
        return sorted(entry.name for entry in os.scandir(self.name) if entry.is_file())

    def files(self) -> Collection[str]:
        if self._files is None:
            found: list[str] = []
            for parent, folders, files in os.walk(self.name):
                folders[:] = [name for name in folders if name not in (".git", ".cache")]
                prefix = os.path.relpath(parent, self.name).replace(os.sep, "/") + "/"
                found += [prefix.removeprefix("./") + name for name in files]
                if self.most_files and len(found) > self.most_files:
                    advice = either(python="name one", command="name one, or use --recursive")
                    problem = f"too many files for one checkpoint; {advice}"
                    raise UsageError(problem, file=self.name)
            self._files = sorted(found)
        return self._files

    def subfolder(self, prefix: str) -> Folder:
        if not prefix:
            return self
        return Directory(os.path.join(self.name, prefix.rstrip("/")), self._open_file)


class _WholeFile(Record):
    __slots__ = ()

    def as_source(self, name: str = "") -> Source:
        return self.source


def whole_file(source: Source, name: str) -> Record:
    return _WholeFile(source, 0, source.size, name)


def inside(name: str, folder: str) -> str:
    """Refuse a name, taken from a file, that would lead out of its folder on any system."""
    steps = name.replace("\\", "/").split("/")
    drive = name[1:2] == ":"
    if not steps[0] or ".." in steps or drive or "\0" in name or "://" in name:
        raise CorruptError(f"the name {quoted(name)} points outside the folder", file=folder)
    return name
