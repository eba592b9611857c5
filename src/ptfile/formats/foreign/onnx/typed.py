"""A tensor's typed field, such as `int32_data`, as the bytes that `raw_data` would have held."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator

from ptfile.errors import CorruptError
from ptfile.formats.foreign.onnx.messages import NumberRun
from ptfile.formats.foreign.onnx.wire import FIXED_WIDTHS, LONGEST_VARINT, overlong
from ptfile.sources.base import Source
from ptfile.sources.records import Record
from ptfile.tensors.base import Array

PIECE, REMOTE_PIECE = 128 << 10, 1 << 20  # stored bytes that are decoded at once


def typed_record(
    source: Source, runs: list[NumberRun], itemsize: int, nbytes: int, name: str
) -> Record:
    """The caller checks the record's size. Varints are counted only when they are first read."""
    stored = sum([run.stop - run.start for run in runs])
    if not stored:
        return Record(source, 0, 0, name)
    source.require(runs[-1].stop)
    width = FIXED_WIDTHS.get(runs[0].field & 7)
    if width and len(runs) == 1 and runs[0].is_packed:
        return Record(source, runs[0].start, stored, name)
    count = nbytes // (width or itemsize)
    if not count * (width or 1) <= stored <= count * (1 + (width or LONGEST_VARINT)):
        raise CorruptError(f"its {stored} bytes cannot be the {count} numbers that its shape needs")
    return Record(Decoded(source, runs, width or itemsize, nbytes), 0, nbytes, name)


class Decoded(Source):
    """Each number becomes `itemsize` bytes: the low ones, if it is a varint."""

    def __init__(self, parent: Source, runs: list[NumberRun], itemsize: int, size: int) -> None:
        self._parent, self.runs, self._itemsize = parent, runs, itemsize
        self._width = FIXED_WIDTHS.get(runs[0].field & 7, 0)
        self.name, self.size = parent.name, size
        self.remote, self.reopens = parent.remote, parent.reopens
        # Pieces of whole numbers, and where each one's bytes begin here.
        self._index: tuple[list[NumberRun], list[int]] | None = None

    def _fill(self, offset: int, view: memoryview) -> None:
        pieces, starts = self._index or self._make_index()
        while len(view):
            index = bisect_right(starts, offset) - 1
            decoded = self._decode(pieces[index])[offset - starts[index] :][: len(view)]
            view[: len(decoded)] = decoded.data
            offset, view = offset + len(decoded), view[len(decoded) :]

    def _make_index(self) -> tuple[list[NumberRun], list[int]]:
        pieces, starts, size = [], [], 0
        for run in self.runs:
            for piece, count in self._cut(run):
                pieces.append(piece)
                starts.append(size)
                size += count * self._itemsize
        if size != self.size:
            found, wanted = size // self._itemsize, self.size // self._itemsize
            raise CorruptError(f"it holds {found} numbers, and its shape needs {wanted}")
        self._index = pieces, starts
        return self._index

    def _cut(self, run: NumberRun) -> Iterator[tuple[NumberRun, int]]:
        """Pieces and their counts. A run that is not packed is short, and stays whole."""
        import numpy as np

        start, most = run.start, REMOTE_PIECE if self.remote else PIECE
        while start < run.stop:
            length = min(most, run.stop - start)
            if self._width:
                count, spare = divmod(length, self._width + (not run.is_packed))
            else:
                is_last = self._stored(start, start + length) < 128
                count = int(np.count_nonzero(is_last)) // (1 if run.is_packed else 2)
                spare = int(is_last[::-1].argmax())
            if not count:
                raise CorruptError(f"the number at byte {start} does not end where it should")
            yield run._replace(start=start, stop=start + length - spare), count
            start += length - spare

    def _stored(self, start: int, stop: int) -> Array:
        import numpy as np

        return np.frombuffer(self._parent.read(start, stop - start), np.uint8)

    def _decode(self, piece: NumberRun) -> Array:
        stored = self._stored(piece.start, piece.stop)
        if not self._width:
            return _varints(stored, self._itemsize, piece.is_packed).view("u1")
        return stored if piece.is_packed else stored.reshape(-1, 1 + self._width)[:, 1:].flatten()

    def is_covered(self) -> bool:
        return self._parent.is_covered()

    def is_original(self) -> bool:
        return False

    def expect_many_reads(self) -> None:
        self._parent.expect_many_reads()


def _varints(stored: Array, itemsize: int, is_packed: bool) -> Array:
    import numpy as np

    lasts = np.flatnonzero(stored < 128)
    lengths = np.diff(lasts, prepend=-1)
    if not is_packed:  # every other one is a tag
        lasts, lengths = lasts[1::2], lengths[1::2]
    longest = int(lengths.max())
    if longest > LONGEST_VARINT:
        raise overlong()
    firsts, dtype = lasts - lengths + 1, np.dtype(f"u{itemsize}")
    values = np.zeros(len(lasts), dtype)
    for place in range(min(longest, -(-8 * itemsize // 7))):
        digits = (stored[place:].take(firsts, mode="clip") & 127) * (lengths > place)
        values |= digits.astype(dtype) << dtype.type(7 * place)
    return values.astype(dtype.newbyteorder("<"), copy=False)
