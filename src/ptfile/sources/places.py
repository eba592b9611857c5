"""Turns a location into a source, a folder or an output. Only here is local told from remote."""

from __future__ import annotations

import io
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from ptfile.errors import UsageError
from ptfile.sources.base import MemorySource, Source
from ptfile.sources.compression import file_pieces
from ptfile.sources.files import DescriptorPool, FileSource, spool
from ptfile.sources.folders import Directory, Folder
from ptfile.sources.locations import (
    Location,
    OneSource,
    StorageOptions,
    display_name,
    is_url,
    local_path,
    split_url,
)
from ptfile.text import natural_order, quoted

if TYPE_CHECKING:
    from ptfile.sources.output import Output

Own: TypeAlias = Callable[[Source], Source]  # takes over the duty to close


class Clues(NamedTuple):
    """A web server does not say whether an address is a file or a folder."""

    file_suffixes: tuple[str, ...]
    names_in_folders: tuple[str, ...]


def is_location(value: object) -> bool:
    is_name_or_data = isinstance(value, str | os.PathLike | bytes | bytearray | memoryview)
    return is_name_or_data or hasattr(value, "read")


def resolve(
    location: OneSource, options: StorageOptions, own: Own, pool: DescriptorPool, clues: Clues
) -> Source | Folder:
    if isinstance(location, bytes | bytearray | memoryview):
        is_contiguous = memoryview(location).c_contiguous
        return own(MemorySource(location if is_contiguous else bytes(location)))
    if isinstance(location, str) and is_url(location):
        from ptfile.sources.remote.opening import open_url

        return open_url(location, options, own, *clues)
    if isinstance(location, str) and location == "-":
        return own(spool(file_pieces(sys.stdin.buffer), "<stdin>"))
    if not isinstance(location, str | os.PathLike):
        return own(_from_file_object(location))
    path = local_path(location)
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError as error:
        if address := _guess_hub_address(path, clues):
            error.strerror = f"{error.strerror}; if it is on the Hugging Face hub, write {address}"
        raise
    if stat.S_ISDIR(mode):
        return _directory(path, own, pool)
    if stat.S_ISREG(mode):
        return own(FileSource(path, pool))
    with open(path, "rb") as pipe:
        return own(spool(file_pieces(pipe), path))


def _guess_hub_address(path: str, clues: Clues) -> str:
    """Spell a missing path such as `owner/model` as a URL of the hub, which is not asked."""
    found = re.fullmatch(
        r"(?:hf:/?|huggingface\.co/|hf\.co/)?((\w[\w-]*)/(\w[\w.@-]*)(/.*)?)", path
    )
    if not found or os.path.lexists(found[2]) or found[3].endswith(clues.file_suffixes):
        return ""
    return "hf://" + re.sub("/(blob|resolve|tree)/main", "", found[1], count=1)


def _from_file_object(file: Any) -> Source:
    if isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
        raise UsageError(
            "a source is a path, a URL, bytes, a file object opened with 'rb', or a list of "
            f"those; not {type(file).__name__}"
        )
    if getattr(file, "closed", False):
        raise UsageError("the file object is closed")
    name = display_name(file)
    # A decompressing file object claims to seek, but starts over at each step back.
    is_slow = type(file).__module__ in ("gzip", "bz2", "lzma")
    if not is_slow and getattr(file, "seekable", lambda: hasattr(file, "seek"))():
        from ptfile.sources.streams import StreamSource

        try:
            return StreamSource(file, name)
        except (io.UnsupportedOperation, AttributeError):
            pass
    return spool(file_pieces(file), name)


def _directory(path: str, own: Own, pool: DescriptorPool) -> Folder:
    return Directory(path, lambda file: own(FileSource(file, pool)))


def folder_around(
    location: OneSource, options: StorageOptions, own: Own, pool: DescriptorPool
) -> tuple[Folder, str] | None:
    """The folder in which a file lies, and its name there."""
    if isinstance(location, str) and is_url(location):
        from ptfile.sources.remote.opening import parent_of

        return parent_of(location, options, own)
    if not isinstance(location, str | os.PathLike):
        return None
    parent, name = os.path.split(local_path(location))
    return _directory(parent or os.curdir, own, pool), name


def exists(location: str, options: StorageOptions = None) -> bool | None:
    """None if its store gives us no right to know."""
    if not is_url(location):
        return os.path.exists(local_path(location))
    from ptfile.sources.remote.schemes import store_for

    return store_for(location, options).presence(location)


def remove(location: str, options: StorageOptions) -> None:
    if not is_url(location):
        os.remove(local_path(location))
        return
    from ptfile.sources.remote.failures import retrying
    from ptfile.sources.remote.schemes import store_for

    store = store_for(location, options)
    retrying(lambda: store.fs.rm_file(store.path(location)), location)


def names_in(folder: str, options: StorageOptions) -> list[str] | None:
    """The files directly in a folder. An absent one is empty; None if it may not be listed."""
    try:
        if not is_url(folder):
            return list(Directory(local_path(folder), FileSource).top_files())
        from ptfile.sources.remote.schemes import store_for

        names = store_for(folder, options).files(folder) or []
    except PermissionError:
        return None
    return sorted(name for name in names if "/" not in name)


def small_file(location: str, options: StorageOptions, most: int) -> bytes:
    """The first bytes of a file; none if it is absent."""
    try:
        if not is_url(location):
            with open(local_path(location), "rb") as file:
                return file.read(most)
        from ptfile.sources.remote.source import RemoteSource

        return RemoteSource(location, options).peek(0, most)
    except FileNotFoundError:
        return b""


class Stamp(NamedTuple):
    """What a file's store says of its state, without its bytes being read."""

    size: int
    written: str  # changes when it is written; empty if the store does not say
    touched: str = ""  # also changes when that time is set back, and by a rename or a chmod


def stamp(location: str, options: StorageOptions) -> Stamp:
    if not is_url(location):
        status = os.stat(local_path(location))
        touched = f"{status.st_ino} {status.st_ctime_ns}"
        return Stamp(status.st_size, str(status.st_mtime_ns), touched)
    from ptfile.sources.remote.source import RemoteSource

    return stamp_of(RemoteSource(location, options))


def stamp_of(source: Source) -> Stamp:
    """Of a source that `reopens`."""
    if isinstance(source, FileSource):
        return stamp(source.name, None)
    version = str(source.fingerprint[1]) if isinstance(source.fingerprint, tuple) else ""
    # Every time and generation has a digit, as has nearly every ETag; a list of Nones has not.
    return Stamp(source.size, version if re.search(r"\d", version) else "")


def is_stream(location: str) -> bool:
    """Whether it can be read only once."""
    if is_url(location):
        return False
    path = local_path(location)
    return location == "-" or not (os.path.isfile(path) or os.path.isdir(path))


def matches(pattern: str, options: StorageOptions) -> list[str]:
    """The paths or URLs that a glob names. A name that exists, or is no glob, is itself."""
    import glob

    if is_url(pattern):
        path = split_url(pattern)[0].partition("://")[2].partition("/")[2]
        if not glob.has_magic(path):
            return [pattern]
        from ptfile.sources.remote.schemes import store_for

        store = store_for(pattern, options)
        try:
            if store.presence(pattern) or store.files(pattern):
                return [pattern]
            start, rest = split_url(pattern)
            root = start.removesuffix(path)
            escaped = _escape_folder(path, lambda folder: store.files(root + folder + rest))
            found = store.glob(root + escaped + rest)
        except PermissionError:
            if "*" in path:
                raise
            found = []  # it may be the name of a folder, which opens without the right to list
        if not found and "*" not in path:
            return [pattern]
    elif os.path.lexists(local_path(pattern)) or not glob.has_magic(pattern):
        return [pattern]
    else:
        found = glob.glob(_escape_folder(local_path(pattern), os.path.isdir), recursive=True)
    if not found:
        raise UsageError(f"no file matches {quoted(display_name(pattern))}")
    return sorted(found, key=natural_order)


def _escape_folder(pattern: str, is_folder: Callable[[str], object]) -> str:
    """Make the folder in which a glob begins stand for itself, if it exists, as "run[1]" may."""
    import glob

    folder = os.path.dirname(pattern)
    while glob.has_magic(folder) and folder != os.path.dirname(folder):
        if is_folder(folder):
            return glob.escape(folder) + pattern.removeprefix(folder)
        folder = os.path.dirname(folder)
    return pattern


def write_small_file(
    target: Location, data: bytes, options: StorageOptions, *, replace: bool = True
) -> None:
    with open_output(target, options, replace=replace) as output:
        output.reserve(len(data))
        output.write(data)


def open_output(
    target: Location,
    options: StorageOptions = None,
    *,
    replace: bool = True,
    through_link: bool = True,
) -> Output:
    from ptfile.sources.output import FileOutput, StreamOutput

    if isinstance(target, str) and is_url(target):
        from ptfile.sources.remote.upload import Upload

        if target.lower().startswith("hf://"):
            from ptfile.sources.remote.hub import HubStore, HubUpload
            from ptfile.sources.remote.schemes import store_for

            store = store_for(target, options)
            if not isinstance(store, HubStore):
                problem = "nothing can be written to the hub while HF_HUB_OFFLINE is set"
                raise UsageError(problem, advice="unset it", file=display_name(target))
            return HubUpload(target, store, replace=replace)
        return Upload(target, options, replace=replace)
    if isinstance(target, str | os.PathLike):
        path = local_path(target)
        if os.path.isdir(path):
            raise UsageError(
                "the target is a folder; name a file, or end it with a slash for a model folder",
                file=path,
            )
        if os.path.exists(path) and not os.path.isfile(path):
            return StreamOutput(io.FileIO(path, "w"), owned=True)
        return FileOutput(path, replace=replace, through_link=through_link)
    if isinstance(target, io.TextIOBase) or not hasattr(target, "write"):
        kind = type(target).__name__
        raise UsageError(f"the target must be a path, a URL or a binary file object, not {kind}")
    return StreamOutput(target)


def first_bytes(location: Location, options: StorageOptions, most: int, *, if_absent: str) -> bytes:
    """Read a small text file that a user names in an option, such as a map or a list of digests."""
    if not isinstance(location, str | os.PathLike):
        return location.read(most)
    data = small_file(os.fspath(location), options, most)
    if not data and exists(os.fspath(location), options) is False:
        raise UsageError(if_absent)
    return data


def numbered_lines(data: bytes, errors: str = "strict") -> Iterator[tuple[int, str]]:
    """Split text in UTF-8, UTF-16 or UTF-32, with any system's line ends."""
    import json

    return enumerate(re.split(r"\r*\n|\r", data.decode(json.detect_encoding(data), errors)), 1)
