"""Lists the segments of a template's files, with patches in the place of their ranges."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ptfile.dtypes import UINT8
from ptfile.formats import magic
from ptfile.formats.containers.zip_writer import zip_layouts
from ptfile.formats.contract import HEAD
from ptfile.formats.opener import Opener
from ptfile.formats.segments import Part, Segment
from ptfile.sources.base import Source
from ptfile.sources.checked import Checked
from ptfile.sources.compression import Inflated
from ptfile.sources.folders import Archive, whole_file
from ptfile.sources.records import Record
from ptfile.tensors.strided import StridedTensor
from ptfile.writing.templates.patches import Patch, cannot_replace

# One is a hash of the old records, and the other promises torch's own framing to the byte.
_STALE_MEMBERS = ("/.data/serialization_id", "/.format_version")


class _Position(NamedTuple):
    """A byte of a file, or of the compressed member whose data begins at `member` in that file."""

    file: Source
    member: int
    offset: int


_IN_FILE = -1


def find_file(source: Source) -> Source:
    """Find the file in which a window, or a member of a zip, lies."""
    return _locate(source, 0).file


def _locate(source: Source, offset: int) -> _Position:
    source, shift = source.underlying()
    if isinstance(source, Checked):
        return _locate(source._parent, offset + shift)
    if source.copy_of:
        return _locate(source.copy_of, offset + shift)
    if isinstance(source, Inflated):
        packed = _locate(source._packed, 0)
        if packed.member == _IN_FILE:
            return _Position(packed.file, packed.offset, offset + shift)
    return _Position(source, _IN_FILE, offset + shift)


def splice_files(
    files: Iterable[Source], patches: Iterable[Patch], opener: Opener
) -> dict[Source, list[Segment]]:
    """List each file's segments. Refuse a patch that lies in none of them."""
    by_file: dict[Source, list[tuple[_Position, Patch]]] = {file: [] for file in files}
    for patch in patches:
        position = _locate(patch.source, patch.start)
        if position.file not in by_file:
            raise cannot_replace(patch.name, "they are spelt out inside a pickle or a message")
        by_file[position.file].append((position, patch))
    spliced: dict[Source, list[Segment]] = {}
    for file, placed in by_file.items():
        # What is only inserted goes before what is replaced at the same place.
        placed.sort(key=lambda each: (each[0].member, each[0].offset, each[1].length))
        archive = opener.archive_in(file) if magic.is_zip(file.peek(0, HEAD)) else None
        if archive:
            spliced[file] = [_splice_zip(archive, placed)]
        else:
            spliced[file] = [*_splice(whole_file(file, ""), [(p.offset, x) for p, x in placed])]
    return spliced


def _splice_zip(archive: Archive, placed: list[tuple[_Position, Patch]]) -> Segment:
    """Lay out the same members anew, since each has a checksum."""
    starts = {name: _locate(*record.locate()) for name, record in archive.records.items()}
    held: dict[str, list[tuple[int, Patch]]] = {name: [] for name in starts}
    names = sorted(starts, key=lambda name: starts[name][1:])
    for position, patch in reversed(placed):
        while starts[names[-1]][1:] > position[1:]:
            names.pop()
        held[names[-1]].append((position.offset - starts[names[-1]].offset, patch))
    members = {
        name: _splice(record, held[name][::-1])
        for name, record in archive.records.items()
        if not name.endswith(_STALE_MEMBERS)
    }
    return zip_layouts(members)


def _splice(record: Record, patches: list[tuple[int, Patch]]) -> list[Part]:
    """List the parts of a record, given its patches in order, each with its start there."""
    parts: list[Part] = []
    position = 0

    def keep(stop: int) -> None:
        if stop > position:
            parts.append(StridedTensor(record, UINT8, (stop - position,), (1,), position))

    for start, patch in patches:
        if start < position:
            raise cannot_replace(patch.name, "another tensor has some of them")
        keep(start)
        parts += patch.parts
        position = start + patch.length
    keep(record.nbytes)
    return parts
