"""zTensor's compressed parts: one zstd stream in version 1, and frames with a seek table in 2.

Either must give exactly the bytes that the manifest declares.
"""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from struct import Struct
from types import ModuleType

from ptfile.errors import ChecksumError, CorruptError, require
from ptfile.sources.base import Source, SourceFile
from ptfile.sources.checked import Checked
from ptfile.sources.compression import PIECE, Inflated
from ptfile.sources.digests import Digest
from ptfile.sources.records import DigestedRecord, Record

TABLE_HEADER = 8  # of the skippable frame that holds it
TABLE_FOOTER = Struct("<IBI")  # the number of frames, flags, and a magic number
TABLE_MAGIC, HAS_CHECKSUMS = 0x8F92EAB1, 0x80
ENTRY, CHECKSUMMED_ENTRY = Struct("<II"), Struct("<II4x")  # a frame's stored and decoded sizes
LARGEST_FRAME = 16 << 20
SMALL_FRAME = 4 << 10  # one that gives less is not worth a decoder, and shares the next one's


class ZstdRecord(DigestedRecord):
    __slots__ = ("stored",)

    def __init__(self, stored: Record, nbytes: int, digest: Digest | None) -> None:
        super().__init__(stored.source, stored.position, nbytes, stored.name, digest)
        self.stored = stored

    @property
    def is_stored(self) -> bool:
        return False


class StreamRecord(ZstdRecord):
    __slots__ = ()

    def _locate(self) -> tuple[Source, int]:
        return _ZstdStream(self.stored, self.nbytes), 0


class SeekableRecord(ZstdRecord):
    __slots__ = ()

    def _locate(self) -> tuple[Source, int]:
        return _Frames(self.stored.as_source(self.source.name), self.nbytes), 0


def library() -> ModuleType:
    return require("zstandard", "a zstd-compressed tensor", extra="zt")


def _decoded(packed: SourceFile | memoryview, size: int) -> Iterator[bytes]:
    """The last piece comes only once the stream has been seen to end there."""
    zstd = library()
    stream = zstd.ZstdDecompressor().stream_reader(packed, PIECE, read_across_frames=True)
    left = size
    try:
        while left:
            piece = stream.read(min(left, PIECE))
            left -= len(piece)
            if not piece or (not left and stream.read(1)):
                raise CorruptError(f"it does not expand to the {size:,} bytes that are declared")
            yield piece
    except zstd.ZstdError as error:
        kind = ChecksumError if "checksum" in str(error) else CorruptError
        raise kind(f"its zstd data is damaged ({error})", advice="fetch the file again") from None


def _checked_pieces(stored: Record, size: int) -> Iterator[bytes]:
    packed, total = Checked(stored, stored.nbytes, stored.source.name), 0
    try:
        for piece in _decoded(SourceFile(packed), size):
            total += len(piece)
            if total == size:
                packed.finish_check()
            yield piece
    except CorruptError:
        packed.finish_check()  # a digest that does not match is the likelier cause
        raise


class _ZstdStream(Inflated):
    def __init__(self, stored: Record, size: int) -> None:
        super().__init__(stored.as_source(stored.source.name), size, "zstd")
        self._stored = stored

    def _all_pieces(self) -> Iterator[bytes]:
        return _checked_pieces(self._stored, self.size)

    def __reduce__(self) -> tuple[object, ...]:
        return _ZstdStream, (self._stored, self.size)


class _Frames(Source):
    """A read decodes only the frames that it touches. One that it ends inside is kept."""

    def __init__(self, packed: Source, size: int) -> None:
        self._packed, self.name, self.size, self.reopens = packed, packed.name, size, packed.reopens
        self._packed_starts, self._starts = _seek_table(packed, size)
        self._kept = (0, b"")  # where it begins, and its content

    def _fill(self, offset: int, view: memoryview) -> None:
        self._packed.underlying()[0].require(0)
        stop = offset + len(view)
        for start, content in self._frames(offset, stop):
            low, high = max(start, offset), min(start + len(content), stop)
            view[low - offset : high - offset] = memoryview(content)[low - start : high - start]
            self._kept = (start, content) if start + len(content) > stop else (0, b"")

    def _frames(self, offset: int, stop: int) -> Iterator[tuple[int, bytes]]:
        start, content = self._kept
        if start <= offset < start + len(content):
            yield start, content
            offset = start + len(content)
        if offset >= stop:
            return
        starts, places = self._starts, self._packed_starts
        first, end = bisect_right(starts, offset) - 1, bisect_right(starts, stop - 1)
        base = places[first]
        packed = memoryview(self._packed.read(base, places[end] - base))  # in one request
        for index in range(first, end):
            frame = packed[places[index] - base : places[index + 1] - base]
            yield starts[index], b"".join(_decoded(frame, starts[index + 1] - starts[index]))

    def is_original(self) -> bool:
        return False

    def __reduce__(self) -> tuple[object, ...]:
        return _Frames, (self._packed, self.size)


def _seek_table(packed: Source, size: int) -> tuple[array[int], array[int]]:
    """Where each frame, or run of small ones, begins, and the last one ends: as stored, and as decoded."""
    damaged = CorruptError(
        "the seek table of its zstd frames is damaged", advice="fetch the file again"
    )
    end = packed.size - TABLE_FOOTER.size
    if end < TABLE_HEADER:
        raise damaged
    count, flags, magic = TABLE_FOOTER.unpack(packed.read(end, TABLE_FOOTER.size))
    entry = CHECKSUMMED_ENTRY if flags & HAS_CHECKSUMS else ENTRY
    begin = end - count * entry.size
    if magic != TABLE_MAGIC or begin < TABLE_HEADER:
        raise damaged
    places, starts = array("Q", [0]), array("Q", [0])
    for stored, decoded in entry.iter_unpack(packed.read(begin, end - begin)):
        if max(decoded, stored // 2) > LARGEST_FRAME:
            raise damaged
        if len(starts) == 1 or (decoded and starts[-1] - starts[-2] >= SMALL_FRAME):
            places.append(places[-1])
            starts.append(starts[-1])
        places[-1] += stored
        starts[-1] += decoded
    if places[-1] != begin - TABLE_HEADER or starts[-1] != size:
        raise damaged
    return places, starts
