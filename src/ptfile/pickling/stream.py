"""A buffered cursor over a source, for pickles whose length is not known in advance."""

from __future__ import annotations

from struct import Struct

from ptfile.budget import HELD_BYTES
from ptfile.limits import Allowance, Limits, exceeded
from ptfile.sources.base import Source

MARGIN = 1024  # `data[pos:]` holds this much unless the source ends, so short reads need no check
PADDING = bytes(16)  # follows the source's last byte, for the same reason
FIRST_WINDOW, LARGEST_WINDOW, LARGEST_REMOTE_WINDOW = 2048, 64 << 10, 4 << 20


class Stream:
    """The window doubles as it moves on, so little is read beyond a pickle's end."""

    def __init__(self, source: Source, limits: Limits, offset: int = 0) -> None:
        self.source, self._limits, self._window = source, limits, FIRST_WINDOW
        self.data, self.base, self.pos = b"", offset, 0
        self.end = self.refill_at = 0
        self.work: Allowance | None = None  # charged for the bytes that are read
        self.begun_at = offset  # where the present pickle began

    def tell(self) -> int:
        return self.base + self.pos

    def seek(self, offset: int) -> None:
        if self.base <= offset <= self.base + self.end:
            self.pos = offset - self.base
        else:
            self.data, self.base, self.pos = b"", offset, 0
            self.end = self.refill_at = 0
            self._window = FIRST_WINDOW

    def skip(self, length: int) -> None:
        """Pass over bytes that are not part of any pickle."""
        self.begun_at += length
        self.seek(self.tell() + length)

    def refill(self) -> None:
        """Have at least one byte at `pos`."""
        offset = self.tell()
        self._expect(offset + 1)
        if self.work:
            self.work.spend_on_data(self.pos // 2)
        kept = self.data[self.pos : self.end]
        self.data = kept + self.source.peek(offset + len(kept), self._window)
        largest = LARGEST_REMOTE_WINDOW if self.source.remote else LARGEST_WINDOW
        self._window = min(2 * self._window, largest)
        self.base, self.pos, self.end = offset, 0, len(self.data)
        self.refill_at = self.end - MARGIN
        if offset + self.end == self.source.size:
            self.data += PADDING
            self.refill_at = self.end

    def _expect(self, end: int) -> None:
        self.source.require(end)
        if end - self.begun_at > self._limits.pickle_bytes:
            problem = f"a pickle holds {end - self.begun_at:,} bytes or more"
            raise exceeded(self._limits, "pickle_bytes", problem)

    def finish(self) -> None:
        self._expect(self.tell())

    def take(self, length: int) -> bytes:
        start = self.pos
        if start + length <= self.end:
            self.pos += length
            return self.data[start : self.pos]
        offset = self.tell()
        self._expect(offset + length)
        if length <= MARGIN:
            self.refill()
            return self.take(length)
        if self.work:
            self.work.spend_on_data(self.pos // 2 + length // HELD_BYTES)
        data = self.source.read(offset, length)
        self.seek(offset + length)
        return data

    def unpack(self, layout: Struct) -> int:
        number: int = layout.unpack(self.take(layout.size))[0]
        return number

    def line(self) -> bytes:
        pieces = []
        while (stop := self.data.find(b"\n", self.pos, self.end)) < 0:
            pieces.append(self.data[self.pos : self.end])
            self.pos = max(self.pos, self.end)
            self.refill()
        pieces.append(self.data[self.pos : stop])
        self.pos = stop + 1
        return b"".join(pieces)
