"""Compressed streams: whole-file wrappers, and the deflated records of a zip."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator
from typing import IO, Protocol

from ptfile.budget import new_work
from ptfile.errors import ChecksumError, CorruptError, Error, require
from ptfile.limits import DEFAULT_LIMITS, Allowance
from ptfile.sources.base import Source
from ptfile.sources.files import spool

PIECE = 1 << 20
FIRST_STEP = 4096  # a stream may be short, and what follows it is read again
STREAM_COST = 500
MAGIC = {
    b"\x1f\x8b\x08": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ\0": "xz",
    b"\x5d\0\0": "lzma",
    b"\x28\xb5\x2f\xfd": "zstd",
    **{bytes([0x50 + n]) + b"\x2a\x4d\x18": "zstd" for n in range(16)},  # a skippable frame
    b"\x04\x22\x4d\x18": "lz4",
    **{b"\x78" + level: "zlib" for level in (b"\x01", b"\x5e", b"\x9c", b"\xda")},
}


def codec_of(head: bytes) -> str | None:
    return next((codec for magic, codec in MAGIC.items() if head.startswith(magic)), None)


class _Decompressor(Protocol):
    """The interface that bz2's and lzma's decompressors have."""

    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes | None: ...
    def decompress(self, data: bytes, max_length: int) -> bytes: ...


class _Zlib:
    """zlib's decompressor behind that interface."""

    def __init__(self, window_bits: int) -> None:
        from zlib_ng import zlib_ng

        self._inner = zlib_ng.decompressobj(window_bits)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        out = self._inner.decompress(self._inner.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = self._inner.eof, self._inner.unused_data
        self.needs_input = not self._inner.unconsumed_tail and len(out) < max_length
        return out


class _Zstd:
    """The same for zstandard, which cannot bound its output and so gets its input in sips."""

    def __init__(self) -> None:
        self._inner = require("zstandard", "a zstd file").ZstdDecompressor().decompressobj()
        self.eof, self.needs_input, self.unused_data = False, True, b""
        self._pending = memoryview(b"")

    def decompress(self, data: bytes, max_length: int) -> bytes:
        pending, out = memoryview(data) if data else self._pending, bytearray()
        while len(pending) and len(out) < max_length and not self._inner.eof:
            out += self._inner.decompress(pending[:512])  # at most 16 MiB of output
            pending = pending[512:]
        self._pending, self.needs_input, self.eof = pending, not len(pending), self._inner.eof
        if self.eof:
            self.unused_data = self._inner.unused_data + bytes(pending)
        return bytes(out)


def _decompressor(codec: str) -> _Decompressor:
    if codec == "bzip2":
        import bz2

        return bz2.BZ2Decompressor()
    if codec in ("xz", "lzma"):
        import lzma

        return lzma.LZMADecompressor(memlimit=1 << 30)
    if codec == "lz4":
        lz4: _Decompressor = require("lz4.frame", "an lz4 file").LZ4FrameDecompressor()
        return lz4
    if codec == "zstd":
        return _Zstd()
    return _Zlib({"gzip": 31, "zlib": 15, "deflate": -15}[codec])


def decompressed(
    source: Source, codec: str, allowance: Allowance | None, work: Allowance | None = None
) -> Generator[bytes, None, int]:
    """Yields the content in bounded pieces, and returns its end. Adjoining streams are one."""
    offset, decompressor, step = 0, _decompressor(codec), FIRST_STEP
    work = work or new_work(DEFAULT_LIMITS, source.size + 200 * STREAM_COST)
    while True:
        data = b""
        if decompressor.needs_input:
            data, step = source.peek(offset, step), min(16 * step, PIECE)
            if not data:
                raise source.truncated(source.size + 1)
            offset += len(data)
        try:
            piece = decompressor.decompress(data, PIECE)
        except Exception as error:  # each library has a class of its own
            kind = ChecksumError if "check" in str(error) else CorruptError
            problem = f"the {codec} stream is damaged ({error})"
            raise kind(problem, advice="fetch the file again", file=source.name) from None
        if allowance:
            allowance.spend(len(piece))
        yield piece
        if decompressor.eof:
            offset -= len(decompressor.unused_data or b"")
            if codec_of(source.peek(offset, 8)) != codec:
                return offset
            work.spend(STREAM_COST)
            decompressor, step = _decompressor(codec), FIRST_STEP


def compressed_head(source: Source, codec: str, length: int) -> bytes:
    """The first bytes of the content, or fewer if it is damaged."""
    head = b""
    try:
        for piece in decompressed(source, codec, None):
            head += piece[:length]
            if len(head) >= length:
                break
    except Error:
        pass
    return head[:length]


def file_pieces(file: IO[bytes]) -> Iterator[bytes]:
    while piece := file.read(PIECE):
        yield piece


def _exactly(pieces: Iterator[bytes], size: int) -> Iterator[bytes]:
    total = 0
    for piece in pieces:
        yield piece[: size - total]
        total += len(piece)
        if total >= size:
            return
    raise CorruptError(f"it expands to {total} bytes, not the {size} that are declared")


class Inflated(Source):
    """A compressed zip record of known size, decompressed as it is read.

    Reading forward costs nothing extra. A large record that is read backward again and again
    is spooled to a temporary file.
    """

    sequential = True
    _SPOOL_AFTER = 64 << 20  # bytes decompressed twice

    def __init__(self, packed: Source, size: int, codec: str) -> None:
        self._packed, self._codec, self.name, self.size = packed, codec, packed.name, size
        self.reopens = packed.reopens
        self._lock = threading.Lock()
        self._spooled: Source | None = None
        self._wasted = 0
        self._rewind()

    def _rewind(self) -> None:
        self._pieces: Iterator[bytes] | None = None
        self._piece, self._piece_start = b"", 0

    def _all_pieces(self) -> Iterator[bytes]:
        # A generator of this class would refer to the source that holds it, and keep its file open.
        return _exactly(decompressed(self._packed, self._codec, None), self.size)

    def _fill(self, offset: int, view: memoryview) -> None:
        self._packed.underlying()[0].require(0)
        with self._lock:
            if offset < self._piece_start:
                self._rewind()
            if self._pieces is None and not self._spooled:
                self._wasted += offset
                if self._wasted > max(self._SPOOL_AFTER, self.size):
                    self._spooled = spool(self._all_pieces(), self.name)
            if self._spooled:
                self._spooled.read_into(offset, view)
                return
            try:
                self._advance(offset, view)
            except BaseException:
                self._rewind()
                raise
            if offset + len(view) == self.size:
                self._rewind()  # gives back the decompressor's memory

    def _advance(self, offset: int, view: memoryview) -> None:
        self._pieces = self._pieces or self._all_pieces()
        while len(view):
            part = memoryview(self._piece)[offset - self._piece_start :][: len(view)]
            view[: len(part)] = part
            offset, view = offset + len(part), view[len(part) :]
            if len(view):
                self._piece_start += len(self._piece)
                self._piece = next(self._pieces)

    def is_original(self) -> bool:
        return False

    def __reduce__(self) -> tuple[object, ...]:
        return Inflated, (self._packed, self.size, self._codec)
