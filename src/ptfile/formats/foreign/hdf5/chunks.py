"""`GridTensor`: an HDF5 dataset that is stored in equal chunks, of which some may be unwritten."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from ptfile.errors import Error
from ptfile.formats.foreign.hdf5.filters import SMALL_CHUNK, Filter, decoded
from ptfile.formats.foreign.hdf5.values import Number
from ptfile.kernels.arrays import bits_of, new_array, swap_bytes
from ptfile.sources.base import MemorySource, Source, Window
from ptfile.sources.compression import PIECE
from ptfile.sources.files import SpooledSource
from ptfile.sources.reader import Reader
from ptfile.sources.records import Record
from ptfile.tensors.base import (
    SWAP,
    Array,
    Box,
    Shape,
    Tensor,
    box_shape,
    box_slices,
    c_strides,
    whole,
)
from ptfile.tensors.strided import StridedTensor, contiguous
from ptfile.tensors.windows import needs_swap

MOST_HELD = 32 << 20  # bytes of decoded chunks; further ones wait in a temporary file
MANY_CHUNKS = 16  # a remote file is then fetched in blocks


class ChunkIndex(NamedTuple):
    source: Source
    chunk: Shape
    rows: Array  # by cell of the grid, in C order: that cell, first byte, size and filter mask
    filters: tuple[Filter, ...]
    checks: bool


class GridTensor(Tensor):
    """`fill` is one stored element, or empty if every chunk is written."""

    __slots__ = ("_fill", "_index", "_pending", "_stored")

    def __init__(
        self, number: Number, shape: Shape, index: ChunkIndex, fill: bytes, stored: list[Record]
    ) -> None:
        super().__init__(number.dtype, shape)
        self._pending = SWAP if number.is_big_endian else 0
        self._index, self._fill, self._stored = index, fill, stored

    def _read(self, box: Box, reader: Reader) -> Array:
        self._index.source.underlying()[0].require(0)
        if fault := self._fault():
            raise fault
        out = new_array(box_shape(box), self.dtype)
        target = bits_of(out)
        if self._fill:
            target[...] = np.frombuffer(self._fill, target.dtype).squeeze()
        band = None if reader.kept is None else reader.kept.get(self, 0, _Band)
        for row, inner, outer, size in self._touched(box):
            decode, wanted = partial(self._decode, row), prod(box_shape(inner))
            is_shared = wanted < size and not self._is_read_in_place()
            data = band.get(row, decode, size, wanted) if band and is_shared else decode()
            target[outer] = self._part(data, inner, target.dtype)
        if needs_swap(self._pending):
            swap_bytes(out, self.dtype)
        return out

    def _touched(self, box: Box) -> Iterator[tuple[int, Box, tuple[slice, ...], int]]:
        """For each chunk: its row, its part of the box in it and in the result, and its size."""
        chunk, cells = self._index.chunk, self._index.rows[:, 0]
        if not all(box) or not len(cells):
            return
        grid = tuple(-(-length // step) for length, step in zip(self.shape, chunk, strict=True))
        strides = np.array(c_strides(grid))
        low, high = (np.array([axis[end] for axis in box]) // chunk for end in (0, -1))
        first, stop = np.searchsorted(cells, [low @ strides, high @ strides + 1])
        places = cells[first:stop, None] // strides % grid
        near = np.flatnonzero(((places >= low) & (places <= high)).all(axis=1))
        if len(near) > MANY_CHUNKS:
            self._index.source.expect_many_reads()
        for at in near:
            inner, outer, size = [], [], 1
            for wanted, place, step, length in zip(
                box, places[at].tolist(), chunk, self.shape, strict=True
            ):
                start = place * step
                skip = len(range(wanted.start, start, wanted.step))
                part = wanted[skip : len(range(wanted.start, start + step, wanted.step))]
                inner.append(range(part.start - start, part.stop - start, part.step))
                outer.append(slice(skip, skip + len(part)))
                size *= min(step, length - start)
            if all(inner):
                yield int(first + at), tuple(inner), tuple(outer), size

    def list_plain_chunks(self) -> list[tuple[Box, StridedTensor]] | None:
        """List each chunk's box and a view of its bytes, unless some are filtered or unwritten."""
        source, chunk, rows, filters, _ = self._index
        if filters or self._fill or (rows[:, 2] != self._chunk_bytes()).any():
            return None
        chunks = []
        for row, _, outer, _ in self._touched(whole(self.shape)):
            box = tuple(range(part.start, part.stop) for part in outer)
            record = Record(source, int(rows[row, 1]), self._chunk_bytes(), "")
            stored = contiguous(record, self.dtype, chunk, self._pending)
            chunks.append((box, stored._view(box_shape(box), stored.strides, 0)))
        return chunks

    def _chunk_bytes(self) -> int:
        return prod(self._index.chunk) * self.dtype.itemsize

    def _is_read_in_place(self) -> bool:
        return not self._index.filters and self._chunk_bytes() > SMALL_CHUNK

    def _decode(self, row: int) -> Source:
        source, _, rows, filters, checks = self._index
        _, start, size, mask = rows[row].tolist()
        data: Source = Window(source, start, size)
        if size <= SMALL_CHUNK:
            data = MemorySource(data.read(0, size))
        return decoded(data, filters, mask, self._chunk_bytes(), checks)

    def _part(self, data: Source, box: Box, bits: np.dtype[np.generic]) -> Array:
        """As it is stored, in either byte order."""
        chunk = self._index.chunk
        if isinstance(data, MemorySource):
            part: Array = np.ndarray(chunk, bits, data.view)[box_slices(box)]
            return part
        unswapped = SWAP if needs_swap(0) else 0
        whole = contiguous(Record(data, 0, data.size, ""), self.dtype, chunk, unswapped)
        return bits_of(whole._read(box, Reader()))

    def _validate(self, reader: Reader) -> None:
        if len(self._index.rows) > MANY_CHUNKS:
            self._index.source.expect_many_reads()
        for row in range(len(self._index.rows)):
            self._decode(row)

    def _records(self, *, opened_only: bool = False) -> Iterator[Record]:
        return iter(self._stored)

    def _fault(self) -> Error | None:
        return next((record.error._again() for record in self._stored if record.error), None)

    def _is_remote(self) -> bool:
        return self._index.source.remote

    def _identity(self) -> object:
        return GridTensor, id(self._index)


class _PartlyReadChunk:
    __slots__ = ("data", "lock", "unread")

    def __init__(self, size: int) -> None:
        self.lock, self.unread = threading.Lock(), size
        self.data: Source | None = None


class _Band:
    """The chunks of which a pass has read only a part, so that each is decoded once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._chunks: dict[int, _PartlyReadChunk] = {}
        self._held = 0
        self._file: SpooledSource | None = None

    def get(self, row: int, decode: Callable[[], Source], size: int, wanted: int) -> Source:
        """`wanted` of its `size` elements are about to be read."""
        with self._lock:
            shared = self._chunks.get(row) or self._chunks.setdefault(row, _PartlyReadChunk(size))
        with shared.lock:
            data = shared.data = shared.data or self._keep(decode())
        with self._lock:
            shared.unread -= wanted
            if shared.unread <= 0 and self._chunks.get(row) is shared:
                del self._chunks[row]
                self._held -= 0 if data.underlying()[0] is self._file else data.size
        return data

    def _keep(self, data: Source) -> Source:
        with self._lock:
            if not self._held or self._held + data.size <= MOST_HELD:
                self._held += data.size
                return data
            file = self._file = self._file or SpooledSource()
        start = file.reserve(data.size)
        for at in range(0, data.size, PIECE):
            file.write(start + at, data.peek(at, PIECE))
        return Window(file, start, data.size)
