"""Lays out a zip of deflated records, whose places are known only once they are written."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from struct import pack

from zlib_ng import zlib_ng

from ptfile.formats.containers import zip_directory as layout
from ptfile.formats.containers import zip_writer
from ptfile.formats.containers.zip_directory import HAS_DESCRIPTOR, SATURATED, UTF8
from ptfile.formats.segments import Compressed, Compressor, Part, Postponed, Segment, size_of

_STORED, _DEFLATED = 0, 8
_MOST_FRAMING = 256  # of one record beside its names, in the body and in the directory


def _deflater() -> Compressor:
    return zlib_ng.compressobj(wbits=-15)


def deflated_segments(
    records: Mapping[str, Part], *, zip64: bool, deflater: Callable[[], Compressor] = _deflater
) -> list[Segment]:
    """Each CRC and size follows its data, so the output need not seek."""
    # A header says whether zip64 follows, so it goes by the worst: nine bits for each byte.
    worst = sum(
        size_of(content) * 9 // 8 + 2 * len(name.encode()) + _MOST_FRAMING
        for name, content in records.items()
    )
    is_wide = zip64 or worst >= zip_writer.ZIP64_FROM
    members = [
        _DeflatedMember(n.encode(), Compressed(c, deflater), is_wide) for n, c in records.items()
    ]
    body: list[Segment] = []
    for member in members:
        body.append(member.header())
        if member.size:
            body += [member.content, Postponed(len(member.descriptor()), member.descriptor)]
    directory = partial(_directory, members, zip64)
    return [*body, Postponed(len(directory()), directory)]


def _directory(members: list[_DeflatedMember], zip64: bool) -> bytes:
    entries, position = [], 0
    for member in members:
        entries.append(member.entry(position))
        position += len(member.header()) + member.content.size + len(member.descriptor())
    end = zip_writer.end_records(len(members), position, sum(map(len, entries)), zip64)
    return b"".join([*entries, end])


class _DeflatedMember:
    """An empty one is stored, and has no descriptor, as torch writes it."""

    def __init__(self, name: bytes, content: Compressed, is_wide: bool) -> None:
        self._name, self.content, self._is_wide = name, content, is_wide
        self.size = size_of(content)
        how = (UTF8 | HAS_DESCRIPTOR, _DEFLATED) if self.size else (UTF8, _STORED)
        self._fields = (45 if is_wide else 20, *how, 0, zip_writer.DATE)

    def header(self) -> bytes:
        extra = pack("<HHQQ", 1, 16, 0, 0) if self._is_wide else b""
        fields = (*self._fields, 0, 0, 0, len(self._name), len(extra))
        return layout.LOCAL.pack(layout.LOCAL_SIGNATURE, *fields) + self._name + extra

    def descriptor(self) -> bytes:
        if not self.size:
            return b""
        form, content = "<4sIQQ" if self._is_wide else "<4sIII", self.content
        return pack(form, layout.DESCRIPTOR_SIGNATURE, content.crc, content.size, self.size)

    def entry(self, position: int) -> bytes:
        packed, size, extra = self.content.size, self.size, b""
        if self._is_wide:
            extra = pack("<HHQQQ", 1, 24, size, packed, position)
            packed = size = position = SATURATED
        fields = (*self._fields, self.content.crc, packed, size, len(self._name), len(extra))
        fixed = layout.ENTRY.pack(layout.ENTRY_SIGNATURE, 45, *fields, 0, 0, 0, 0, position)
        return fixed + self._name + extra
