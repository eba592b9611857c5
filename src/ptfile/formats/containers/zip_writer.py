"""Lays out a zip of stored, aligned records."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from struct import Struct, pack
from typing import TypeAlias

from zlib_ng.zlib_ng import crc32

from ptfile.formats.containers import zip_directory as layout
from ptfile.formats.containers.zip_directory import EXTRA, HAS_DESCRIPTOR, SATURATED, UTF8
from ptfile.formats.segments import (
    LARGEST_FRAMED,
    Amendment,
    Bytes,
    Framed,
    Layouts,
    Part,
    Postponed,
    Segment,
    Summed,
    size_of,
)
from ptfile.sources.jobs import BATCH_BYTES
from ptfile.tensors.base import Tensor

Members: TypeAlias = Mapping[str, Sequence[Part]]

ALIGNMENT = 64
ZIP64_FROM = SATURATED
DATE = 0x21  # 1980-01-01, so that the bytes do not depend on the time
_PADDING_FIELD = 0x4246  # "FB", as torch names it
_LOCAL_SIZE = layout.LOCAL.size + EXTRA.size  # without its name and padding
_DESCRIPTOR = Struct("<4sIII")


def zip_segments(records: Mapping[str, Part], *, zip64: bool = False) -> list[Segment]:
    """As torch writes: each CRC and size follows its data, so the output need not seek."""
    placed: list[_ZipEntry | _SmallMembers] = []
    run, position = None, 0
    for name, content in records.items():
        size = content.nbytes if isinstance(content, Tensor) else 0
        if (
            isinstance(content, Tensor)
            and 0 < size <= LARGEST_FRAMED
            and max(size, position) < ZIP64_FROM
            and not zip64
        ):
            if run is None or position - run.position > BATCH_BYTES // 2:
                placed.append(run := _SmallMembers(position))
            position = run.add(name.encode(), content, size)
        else:
            placed.append(member := _ZipEntry(name.encode(), Summed([content]), position, zip64))
            run, position = None, member.stop + member.descriptor_size
    return _streamed(placed, len(records), zip64)


def zip_layouts(members: Members) -> Layouts:
    """With CRCs and sizes in the local headers if the output can seek, for streaming readers."""
    placed = _placed(members)
    return Layouts(_streamed(placed, len(placed)), partial(_amended, placed))


def _placed(members: Members) -> list[_ZipEntry]:
    placed, position = [], 0
    for name, parts in members.items():
        placed.append(_ZipEntry(name.encode(), Summed(parts), position))
        position = placed[-1].stop + placed[-1].descriptor_size
    return placed


def _streamed(
    members: Sequence[_ZipEntry | _SmallMembers], count: int, zip64: bool = False
) -> list[Segment]:
    segments: list[Segment] = []
    entries = []
    for member in members:
        if isinstance(member, _SmallMembers):
            segments.append(Framed(member.stop - member.position, member.tensors, member.frame))
            entries.append(Postponed(member.directory_size(), member.directory))
            continue
        flags = UTF8 | HAS_DESCRIPTOR if member.size else UTF8
        segments += [member.header(member.position, flags), member.content]
        if member.size:
            segments.append(Postponed(member.descriptor_size, member.descriptor))
        entries.append(_postponed(partial(member.entry, member.position, flags)))
    return _with_directory(segments, entries, count, zip64)


def _amended(members: list[_ZipEntry]) -> list[Segment]:
    """The data lies where it does when streamed. Padding takes up the descriptors' room."""
    segments: list[Segment] = []
    entries, position = [], 0
    for member in members:
        header = partial(member.header, position, UTF8)
        segments += [header(), member.content, Amendment(member.stop - position, header)]
        padding = member.descriptor_size if member is members[-1] else 0
        entries.append(_postponed(partial(member.entry, position, UTF8, padding)))
        position = member.stop
    return _with_directory(segments, entries, len(entries))


def _postponed(entry: Callable[[], bytes]) -> Postponed:
    return Postponed(len(entry()), entry)


def _with_directory(
    body: list[Segment], directory: list[Postponed], count: int, zip64: bool = False
) -> list[Segment]:
    end = end_records(count, sum(map(size_of, body)), sum(map(size_of, directory)), zip64)
    return [*body, *directory, end]


class _ZipEntry:
    def __init__(self, name: bytes, content: Summed, position: int, zip64: bool = False) -> None:
        self._name, self.content, self.position = name, content, position
        self.size = size_of(content)
        self._wide_from = 0 if zip64 else ZIP64_FROM
        self._is_wide = max(self.size, position) >= self._wide_from
        self._version = 45 if self._is_wide else 20
        unpadded = position + layout.LOCAL.size + len(name) + len(self._sizes(0)) + EXTRA.size
        self._start = unpadded + -unpadded % ALIGNMENT
        self.stop = self._start + self.size
        self.descriptor_size = len(self.descriptor()) if self.size else 0

    def _sizes(self, size: int) -> bytes:
        return pack("<HHQQ", 1, 16, size, size) if self._is_wide else b""

    def header(self, position: int, flags: int) -> bytes:
        crc, size = (0, 0) if flags & HAS_DESCRIPTOR else (self.content.crc, self.size)
        extra = self._sizes(size)
        extra += _padding(self._start - position - layout.LOCAL.size - len(self._name) - len(extra))
        if self._is_wide and size:
            size = SATURATED
        fields = (self._version, flags, 0, 0, DATE, crc, size, size, len(self._name), len(extra))
        return layout.LOCAL.pack(layout.LOCAL_SIGNATURE, *fields) + self._name + extra

    def descriptor(self) -> bytes:
        form = "<4sIQQ" if self._is_wide else "<4sIII"
        return pack(form, layout.DESCRIPTOR_SIGNATURE, self.content.crc, self.size, self.size)

    def entry(self, position: int, flags: int, padding: int = 0) -> bytes:
        wide = [self.size, self.size] if self.size >= self._wide_from else []
        size, offset = SATURATED if wide else self.size, position
        if self.position >= self._wide_from:  # in both layouts, which keeps their sizes equal
            wide.append(position)
            offset = SATURATED
        extra = pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
        if padding:
            extra += _padding(padding)
        crc = self.content.crc
        fields = (self._version, flags, 0, 0, DATE, crc, size, size, len(self._name), len(extra))
        fixed = layout.ENTRY.pack(layout.ENTRY_SIGNATURE, 45, *fields, 0, 0, 0, 0, offset)
        return fixed + self._name + extra


class _SmallMembers:
    """Small tensors in a row, each laid out as a streamed `_ZipEntry` that needs no zip64."""

    _FLAGS = UTF8 | HAS_DESCRIPTOR

    def __init__(self, position: int) -> None:
        self.position = self.stop = position
        self.tensors: list[Tensor] = []
        self._places: list[tuple[bytes, int, int, int]] = []  # name, position, padding, size
        self._crcs: list[int] = []

    def add(self, name: bytes, tensor: Tensor, size: int) -> int:
        """Returns the position of the next record."""
        unpadded = self.stop + _LOCAL_SIZE + len(name)
        padding = -unpadded % ALIGNMENT
        self.tensors.append(tensor)
        self._places.append((name, self.stop, padding, size))
        self.stop = unpadded + padding + size + _DESCRIPTOR.size
        return self.stop

    def frame(self, contents: Sequence[Bytes]) -> bytes:
        self._crcs = list(map(crc32, contents))
        pieces: list[Bytes] = []
        descriptor, signature = _DESCRIPTOR.pack, layout.DESCRIPTOR_SIGNATURE
        for (name, _, padding, size), data, crc in zip(
            self._places, contents, self._crcs, strict=True
        ):
            fixed, extra = self._around_name(len(name), padding)
            pieces += (fixed, name, extra, data, descriptor(signature, crc, size, size))
        return b"".join(pieces)

    @staticmethod
    @cache
    def _around_name(length: int, padding: int) -> tuple[bytes, bytes]:
        extra = _padding(EXTRA.size + padding)
        fields = (20, _SmallMembers._FLAGS, 0, 0, DATE, 0, 0, 0, length, len(extra))
        return layout.LOCAL.pack(layout.LOCAL_SIGNATURE, *fields), extra

    def directory_size(self) -> int:
        return layout.ENTRY.size * len(self._places) + sum([len(p[0]) for p in self._places])

    def directory(self) -> bytes:
        entry = partial(layout.ENTRY.pack, layout.ENTRY_SIGNATURE, 45, 20, self._FLAGS, 0, 0, DATE)
        return b"".join(
            [
                entry(crc, size, size, len(name), 0, 0, 0, 0, 0, position) + name
                for (name, position, _, size), crc in zip(self._places, self._crcs, strict=True)
            ]
        )


def _padding(size: int) -> bytes:
    """An extra field of `size` bytes in all."""
    return EXTRA.pack(_PADDING_FIELD, size - EXTRA.size).ljust(size, b"Z")


def end_records(count: int, start: int, size: int, zip64: bool) -> bytes:
    """With `zip64`, the classic record says nothing but that the wide one is to be read."""
    few = 0xFFFF if zip64 else min(count, 0xFFFF)
    narrow = [SATURATED if zip64 or number >= ZIP64_FROM else number for number in (size, start)]
    return (
        layout.END64.pack(layout.END64_SIGNATURE, 44, 45, 45, 0, 0, count, count, size, start)
        + layout.LOCATOR.pack(layout.LOCATOR_SIGNATURE, 0, start + size, 1)
        + layout.END.pack(layout.END_SIGNATURE, 0, 0, few, few, *narrow, 0)
    )
