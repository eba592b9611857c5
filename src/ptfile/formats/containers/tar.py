"""Opens a tar as an archive of records, or says how it is damaged."""

from __future__ import annotations

import posixpath
import tarfile
from collections.abc import Collection
from typing import cast

from ptfile.errors import CorruptError, Error, TruncatedError, UnsupportedError, warn
from ptfile.formats.contract import Contents, ReaderContext
from ptfile.formats.sniffing import by_name
from ptfile.sources.base import Joined, Source, SourceFile, Window
from ptfile.sources.folders import Archive
from ptfile.sources.records import Record, lost_record
from ptfile.text import listing, quoted

BLOCK = 512
MOST_HOPS = 40  # from link to link, as on Linux
MEMBER_COST = 1000  # in units of work; tarfile takes some 50 microseconds over a header


class TarArchive(Archive):
    is_damaged = False
    needed = 0  # where the data of its members ends
    dangling: Collection[str] = ()  # links that lead nowhere; a directory lists those too

    def files(self) -> Collection[str]:
        return (
            dict.fromkeys([*self.records, *self.dangling]).keys()
            if self.dangling
            else super().files()
        )


class _Hole(Source):
    def __init__(self, size: int) -> None:
        self.name, self.size = "", size

    def _fill(self, offset: int, view: memoryview) -> None:
        view[:] = bytes(len(view))


def read(source: Source, opening: ReaderContext) -> Contents:
    archive, end = _list(source, opening)
    if damage := _damage(archive, source, end):
        opening.damaged(damage)
        archive.is_damaged = True
        for record in archive.records.values():
            if record.source is source:
                record.nbytes = min(record.nbytes, source.size - record.position)
    padding = source.peek(end, 22 * BLOCK)
    stop = None if damage else end + len(padding) - len(padding.lstrip(b"\0"))
    return opening.unwrap(archive)._replace(end=stop)


def _list(source: Source, opening: ReaderContext) -> tuple[TarArchive, int]:
    """The archive, and where its last member ends."""
    records: dict[str, Record] = {}
    listed, end = TarArchive(records, source.name), 0
    links: dict[str, str] = {}
    folders = {"."}
    try:
        with tarfile.open(fileobj=SourceFile(source), mode="r:") as archive:
            while end < source.size and (member := archive.next()):
                opening.work.spend(MEMBER_COST)
                if member.size < 0 or archive.offset <= end:
                    break
                end, name = archive.offset, member.name.removeprefix("./")
                folders.add(posixpath.dirname(name + "/" if member.isdir() else name))
                if not (member.isreg() or member.islnk() or member.issym()):
                    continue
                target = member.linkname.removeprefix("./")
                if member.islnk() and target == name:  # tar was given the file twice
                    continue
                if name in records:  # `tar --append` does this
                    warn(f"{source.name}: it holds {quoted(name)} twice; the later one is read")
                    listed.shadowed.append(records.pop(name))
                links.pop(name, None)
                if member.issym():
                    links[name] = posixpath.normpath(
                        posixpath.join(posixpath.dirname(name), target)
                    )
                elif member.islnk() and target in records:  # as it is now, whatever comes later
                    records[name] = _alias(records[target], name)
                elif member.islnk():
                    links[name] = target
                elif member.issparse():
                    records[name] = _sparse(source, member, name, opening)
                    listed.needed = end
                else:
                    records[name] = Record(source, member.offset_data, member.size, name)
                    listed.needed = member.offset_data + member.size
    except Error as error:
        raise error._at(file=source.name) from None
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError):
        pass  # `_damage` tells a cut from damage
    _follow(links, listed, folders)
    if listed.needed <= source.size:  # links repeat a member at no cost to the file
        repeated = sum(r.nbytes for r in records.values() if r.source is source) - source.size
        opening.expansion.spend(max(repeated, 0))
    return listed, end


def _alias(record: Record, name: str) -> Record:
    alias = Record(record.source, record.position, record.nbytes, name)
    alias.error = record.error
    return alias


def _follow(links: dict[str, str], archive: TarArchive, folders: set[str]) -> None:
    """A link leads to another member, and never to this machine's files."""
    dangling = []
    for name, target in links.items():
        for _ in range(MOST_HOPS):
            target = links.get(target, target)
        if record := archive.record(target):
            archive.records[name] = _alias(record, name)
        elif target in folders:  # its files are there under their own names
            continue
        elif by_name(name) in ("weights", "foreign"):  # no other file may be taken in its place
            error = UnsupportedError(
                "it is a link that leads to no file in the archive",
                advice="pack the files themselves, with tar --dereference",
            )
            archive.records[name] = lost_record(archive.name, name, 0, error)
        else:
            dangling.append(name)
    if dangling:
        archive.dangling = dangling
        warn(f"{archive.name}: these links lead to no file in the archive: {listing(dangling)}")


def _sparse(source: Source, member: tarfile.TarInfo, name: str, opening: ReaderContext) -> Record:
    """The stored runs, with zeros between them."""
    runs = cast("list[tuple[int, int]]", member.sparse)  # the stubs say bytes
    parts: list[Source] = []
    stored_at, size = member.offset_data, 0
    try:
        for offset, length in (*(run for run in runs if run[1]), (member.size, 0)):
            if offset < size or length < 0:
                raise CorruptError(f"the map of the sparse member {quoted(name)} is damaged")
            opening.expansion.spend(offset - size)
            parts += [_Hole(offset - size), Window(source, stored_at, length)]
            stored_at, size = stored_at + length, offset + length
    except TruncatedError as error:
        return lost_record(source.name, name, member.size, error)
    whole = Joined([part for part in parts if part.size], source.name)
    whole.reopens = source.reopens
    return Record(whole, 0, size, name)


def _damage(archive: TarArchive, source: Source, end: int) -> Error | None:
    records = archive.records
    if archive.needed > source.size:
        return source.truncated(archive.needed)
    # The writers of torch's own tar leave out the closing blocks.
    if {"pickle", "storages"} <= records.keys() and ("tensors" in records or end == source.size):
        return None
    # tarfile takes a bad or missing header for the end, which would hide the members after it.
    after = source.peek(end, 4 * BLOCK)
    if after[:BLOCK] == bytes(BLOCK):
        return None
    if len(after) < 4 * BLOCK:
        return source.truncated(max(end + BLOCK, source.size + 1))
    return CorruptError(f"the tar header at byte {end} is damaged", file=source.name)
