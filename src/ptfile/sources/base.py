"""`Source`, and the sources that need no operating system: memory, windows, parts.

A read gives exactly the bytes asked for or raises, and threads may share a source.
"""

from __future__ import annotations

import io
from bisect import bisect_right
from itertools import accumulate
from typing import TYPE_CHECKING

from ptfile.errors import TruncatedError, UsageError
from ptfile.wording import convert_with

if TYPE_CHECKING:
    from mmap import mmap

    from _typeshed import WriteableBuffer
    from numpy import uint8
    from numpy.typing import NDArray

Buffer = bytes | bytearray | memoryview


class Source:
    """A fixed number of bytes, read by position."""

    name: str
    size: int
    closed = False
    remote = False
    sequential = False  # reading out of order is possible, but slow
    fingerprint: object = None  # changes when the content does
    reopens = False  # it pickles as a reference, not as its bytes
    copy_of: Source | None = None  # the compressed member that it was unpacked from
    has_checksum = False  # a wrapper's checksum was checked over all of it

    def _fill(self, offset: int, view: memoryview) -> None:
        raise NotImplementedError

    def _get(self, offset: int, length: int) -> bytes:
        buffer = bytearray(length)
        self._fill(offset, memoryview(buffer))
        return bytes(buffer)

    def read(self, offset: int, length: int) -> bytes:
        self.require(offset + length)
        return self._get(offset, length) if length else b""

    def read_into(self, offset: int, view: memoryview) -> None:
        self.require(offset + len(view))
        if len(view):
            self._fill(offset, view)

    def read_many(self, offsets: range, length: int) -> bytes:
        """Ranges of one length, joined."""
        return b"".join([self.read(offset, length) for offset in offsets])

    def peek(self, offset: int, length: int) -> bytes:
        """Up to `length` bytes: fewer at the end."""
        return self.read(offset, min(length, self.size - offset)) if offset < self.size else b""

    def require(self, end: int) -> None:
        if self.closed:
            raise UsageError("the checkpoint is closed; read it before close()", file=self.name)
        if end > self.size:
            raise self.truncated(end)

    def truncated(self, needed: int) -> TruncatedError:
        return TruncatedError(
            f"the file is truncated: it has {self.size} bytes and needs at least {needed}",
            advice="fetch it again",
            salvage_advice=f"recover what is there with {convert_with('salvage')}",
            file=self.name,
        )

    def underlying(self) -> tuple[Source, int]:
        """The outermost source that holds these bytes as they are, and their offset in it."""
        return self, 0

    def is_covered(self) -> bool:
        """Whether the checksum of something that holds these bytes has vouched for them."""
        return self.has_checksum

    def is_original(self) -> bool:
        """Whether offsets here are offsets in the file that the caller gave."""
        return True

    def map(self) -> mmap | None:
        """A private copy-on-write mapping of all the bytes, or None if there can be none."""
        return None

    def expect_many_reads(self) -> None:
        """A hint that most of the source is about to be read, piece by piece."""

    def finish_check(self) -> None:
        """Complete a checksum that the reads so far have only begun."""

    def close(self) -> None:
        self.closed = True


class MemorySource(Source):
    """Any contiguous buffer. `embedded` marks bytes that were decoded out of another source."""

    def __init__(
        self, data: Buffer | NDArray[uint8], name: str = "<bytes>", *, embedded: bool = False
    ) -> None:
        # Before Python 3.12, NumPy's stubs cannot say that an array is a buffer.
        view = memoryview(data)  # type: ignore[arg-type,unused-ignore]
        self.view = view.cast("B") if view.nbytes else memoryview(b"")
        self.name, self.size, self._embedded = name, view.nbytes, embedded

    def _fill(self, offset: int, view: memoryview) -> None:
        view[:] = self.view[offset : offset + len(view)]

    def _get(self, offset: int, length: int) -> bytes:
        return bytes(self.view[offset : offset + length])

    def is_original(self) -> bool:
        return not self._embedded

    def close(self) -> None:
        super().close()
        self.view = memoryview(b"")


class Window(Source):
    """A range of another source, which keeps the duty to close."""

    def __init__(self, parent: Source, start: int, size: int, name: str = "") -> None:
        parent.require(start + size)
        self._parent, self._start = parent, start
        self.name, self.size = name or parent.name, size
        self.remote, self.sequential = parent.remote, parent.sequential
        self.reopens = parent.reopens

    def _fill(self, offset: int, view: memoryview) -> None:
        self._parent.read_into(self._start + offset, view)

    def _get(self, offset: int, length: int) -> bytes:
        return self._parent.read(self._start + offset, length)

    def underlying(self) -> tuple[Source, int]:
        source, start = self._parent.underlying()
        return source, start + self._start

    def is_covered(self) -> bool:
        return self.has_checksum or self._parent.is_covered()

    def expect_many_reads(self) -> None:
        self._parent.expect_many_reads()

    def finish_check(self) -> None:
        self._parent.finish_check()


class Joined(Source):
    """Several sources end to end: a file that was split into parts."""

    def __init__(self, parts: list[Source], name: str) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(part.size for part in parts)]
        self.name, self.size = name, self._starts[-1]
        self.remote = any(part.remote for part in parts)
        self.reopens = all(part.reopens for part in parts)

    def _fill(self, offset: int, view: memoryview) -> None:
        while len(view):
            index = bisect_right(self._starts, offset) - 1
            length = min(len(view), self._starts[index + 1] - offset)
            self._parts[index].read_into(offset - self._starts[index], view[:length])
            offset, view = offset + length, view[length:]

    def is_original(self) -> bool:
        return False


class SourceFile(io.RawIOBase):
    """A source as a file object, for the standard library's archive and compression readers."""

    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise ValueError("an offset before the start of the file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        wanted = self._source.size if size is None or size < 0 else size
        data = self._source.peek(self._position, wanted)
        self._position += len(data)
        return data

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)
