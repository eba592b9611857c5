"""Reads a zip's central directory. A record's local header is read only when the record is.

The layouts are those of PKWARE's APPNOTE, sections 4.3.7, 4.3.12, 4.3.14 to 4.3.16 and 4.5.3.
"""

from __future__ import annotations

from struct import Struct
from struct import error as StructError
from typing import NamedTuple

from ptfile.collector import keep_hashes
from ptfile.errors import CorruptError, UnsupportedError
from ptfile.sources.base import Joined, MemorySource, Source, Window
from ptfile.sources.compression import Inflated
from ptfile.sources.folders import Archive
from ptfile.sources.records import Record
from ptfile.wording import convert_with

LOCAL_SIGNATURE, ENTRY_SIGNATURE, DESCRIPTOR_SIGNATURE = b"PK\3\4", b"PK\1\2", b"PK\7\x08"
END_SIGNATURE, END64_SIGNATURE, LOCATOR_SIGNATURE = b"PK\5\6", b"PK\6\6", b"PK\6\7"
LOCAL = Struct("<4sHHHHHIIIHH")
ENTRY = Struct("<4sHHHHHHIIIHHHHHII")
END, END64, LOCATOR = Struct("<4sHHHHIIH"), Struct("<4sQHHIIQQQQ"), Struct("<4sIQI")
EXTRA = Struct("<HH")
SATURATED = 0xFFFFFFFF
ENCRYPTED, HAS_DESCRIPTOR, UTF8 = 1, 8, 0x800  # flags
_LOCAL_LENGTHS = Struct("<4s22xHH")
_ENTRY_FIELDS = Struct("<4s4xHH4xIIIHHH8xI")
_CODECS = {8: "deflate", 12: "bzip2", 14: "lzma", 93: "zstd", 95: "xz"}
DEFLATE_AT_BEST = 1032


class ZipRecord(Record):
    __slots__ = ()
    has_header = True

    def header_size(self) -> int:
        if self.name.isascii():
            return LOCAL.size + len(self.name)
        # Code page 437 takes a byte a character, so the UTF-8 may be longer than the file's rest.
        longest = min(len(encode_name(self.name)), self.source.size - self.position - LOCAL.size)
        return LOCAL.size + max(longest, len(self.name))

    def skip_header(self, block: bytes, at: int) -> int:
        signature, name_length, extra_length = _LOCAL_LENGTHS.unpack_from(block, at)
        name = block[at + 30 : at + 30 + name_length]
        is_named = name == encode_name(self.name) or decode_name(bytes(name), 0) == self.name
        is_header = signature == LOCAL_SIGNATURE or not self.position  # `zip.read` reports that one
        if not is_header or not is_named:
            raise CorruptError(f"its header at byte {self.position} does not match the directory")
        length: int = 30 + name_length + extra_length
        return length


class PackedRecord(ZipRecord):
    """A record that is compressed or encrypted."""

    __slots__ = ("method", "packed_size")
    method: int
    packed_size: int

    @property
    def is_stored(self) -> bool:
        return False

    def _locate(self) -> tuple[Source, int]:
        if self.method not in _CODECS:
            how = "encrypted" if self.method < 0 else f"compressed by method {self.method}"
            raise UnsupportedError(f"it is {how}; unzip the file, and open what comes out")
        if self.method == 8 and self.nbytes > DEFLATE_AT_BEST * self.packed_size:
            raise CorruptError(f"{self.packed_size} deflated bytes cannot hold {self.nbytes}")
        header = self.source.read(self.position, self.header_size())
        start = self.position + self.skip_header(header, 0)
        packed: Source = Window(self.source, start, self.packed_size)
        if self.method == 14:  # the same stream as in an .lzma file, under another header
            properties = MemorySource(packed.read(4, 5) + b"\xff" * 8)
            packed = Joined([properties, Window(packed, 9, packed.size - 9)], packed.name)
        return Inflated(packed, self.nbytes, _CODECS[self.method]), 0


def encode_name(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def decode_name(name: bytes, flags: int) -> str:
    """Without the flag it is code page 437 (appendix D), but many writers omit it from UTF-8."""
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name.decode("utf-8", "surrogateescape") if flags & UTF8 else name.decode("cp437")


def packed_record(plain: tuple[Source, int, int, str, int], method: int, size: int) -> Record:
    record = PackedRecord(*plain)
    record.method, record.packed_size = method, size
    return record


class End(NamedTuple):
    directory_start: int
    directory_size: int
    count: int  # type: ignore[assignment]
    stop: int
    base: int  # where the archive begins, by its own offsets


def find_end(source: Source, reach: int) -> End | None:
    """The end record of the archive that begins at byte 0, within `reach` of the source's end.

    Archives that follow it are stepped over. One that merely lies inside a record does not count.
    """
    top, step = source.size, 128
    floor = max(top - reach, 0)
    while top > floor:
        bottom = max(top - step, floor)
        block = source.read(bottom, min(top + 3, source.size) - bottom)
        at, top, step = len(block), bottom, min(step * 16, 4 << 20)
        while (at := block.rfind(END_SIGNATURE, 0, at)) >= 0:
            end = _parse_end(source, bottom + at)
            if end and end.base == 0:
                return end
            if end and source.peek(end.base, 4) == LOCAL_SIGNATURE:
                top, step, floor = end.base, 128, max(end.base - reach, 0)
                break
    return None


def _parse_end(source: Source, position: int) -> End | None:
    if position + END.size > source.size:
        return None
    *_, count, size, offset, comment = END.unpack(source.read(position, END.size))
    stop, before = position + END.size + comment, END64.size + LOCATOR.size
    if position >= before:
        tail = source.read(position - before, before)
        if tail.startswith(END64_SIGNATURE) and tail.startswith(LOCATOR_SIGNATURE, END64.size):
            *_, count, size, offset = END64.unpack_from(tail)
            position -= before
    start = position - size
    if start < offset or not size or source.peek(start, 4) != ENTRY_SIGNATURE:
        return None
    return End(start, size, count, min(stop, source.size), start - offset)


def read_directory(source: Source, end: End, *, keep_crcs: bool) -> list[Record]:
    data, records = source.read(end.directory_start, end.directory_size), list[Record]()
    unpack, at, claimed, last_size, stop = _ENTRY_FIELDS.unpack_from, 0, 0, 0, len(data)
    allocate, initialise = object.__new__, ZipRecord.__init__  # quicker than calling the class
    text = data.decode("latin-1")  # slicing it is quicker than decoding each name
    try:
        while True:  # Python 3.11 optimises no loop whose head has a condition, in a first call
            if at >= stop:
                break
            signature, flags, method, crc, packed, size, named, extra, comment, position = unpack(
                data, at
            )
            if signature != ENTRY_SIGNATURE:
                break
            start = at + 46
            at = start + named
            name = text[start:at]
            if not name.isascii():
                name = decode_name(data[start:at], flags)
            if extra:
                size, packed, position = widen(data[at : at + extra], size, packed, position)
                at += extra
            if comment:
                at += comment
            claimed += packed
            if not keep_crcs:
                crc = 0
            if method or flags & ENCRYPTED:
                method = -1 if flags & ENCRYPTED else method
                records.append(packed_record((source, position, size, name, crc), method, packed))
            elif size == packed:
                if size != last_size:  # equal neighbours share one number
                    last_size = size
                record = allocate(ZipRecord)
                initialise(record, source, position, last_size, name, crc)
                records.append(record)
            else:
                break
    except StructError:
        pass
    # Writers without zip64 let the count wrap or saturate.
    counted = end.count in (len(records), len(records) & 0xFFFF, min(len(records), 0xFFFF))
    if at != stop or not counted or claimed > end.directory_start:
        raise damaged_directory(source)
    return records


def damaged_directory(source: Source) -> CorruptError:
    return CorruptError(
        "the zip's central directory is damaged or missing",
        advice="fetch the file again",
        salvage_advice=f"recover its tensors with {convert_with('salvage')}",
        file=source.name,
    )


def widen(extra: bytes, *fields: int) -> tuple[int, ...]:
    """Replace each saturated field, in order, by its value in the zip64 extra field."""
    at = 0
    while at + EXTRA.size <= len(extra):
        kind, length = EXTRA.unpack_from(extra, at)
        at += EXTRA.size
        if kind == 1:
            wide = iter(Struct(f"<{length // 8}Q").unpack_from(extra, at))
            return tuple(next(wide, field) if field == SATURATED else field for field in fields)
        at += length
    return fields


def as_archive(records: list[Record], file: str) -> Archive:
    names = [record.name for record in records]
    joined = "\n".join(["", *names, ""])
    if "\\" in joined or "\n./" in joined or "\n/" in joined:
        names = [name.replace("\\", "/").removeprefix("./").lstrip("/") for name in names]
    by_name: dict[str, Record] = {}
    keep_hashes(by_name)
    by_name.update(zip(names, records, strict=True))
    shadowed = []
    if len(by_name) < len(records):
        pairs = zip(names, records, strict=True)
        shadowed = [record for name, record in pairs if differ(record, by_name[name])]
    if "/\n" in joined or "\\" in joined:
        by_name = {name: record for name, record in by_name.items() if name[-1:] not in ("/", "")}
    archive = Archive(by_name, file)
    archive.shadowed = shadowed
    return archive


def differ(one: Record, other: Record) -> bool:
    if one is other:
        return False
    return one.nbytes != other.nbytes or one.crc != other.crc or bool(one.nbytes and not one.crc)
