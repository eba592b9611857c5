"""The temporary copies of a tensor or a record that a pass makes, so as to read it only once."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable
from functools import partial

from ptfile.sources import jobs
from ptfile.sources.base import Source
from ptfile.sources.files import SpooledSource
from ptfile.sources.jobs import Job
from ptfile.sources.reader import Reader, piece_size, threads_for
from ptfile.sources.records import Record
from ptfile.tensors.base import Box, Chunk, Tensor, box_shape
from ptfile.tensors.chunked import ChunkedTensor
from ptfile.tensors.strided import contiguous


class Spool:
    """Transposes out of core. A tensor is read once, as it is stored, into a temporary file.

    Each tile is written in C order, so whatever a box in C order wants of it is one range.
    Threads may share it. `read` gives a box's bytes, little-endian and in C order.
    """

    def __init__(
        self, tensor: Tensor, tiles: Iterable[Box], read: Callable[[Box], bytes | memoryview]
    ) -> None:
        self._tensor, self._read = tensor, read
        self.tiles = {tile: threading.Lock() for tile in tiles}
        self._places: dict[Box, tuple[int, int]] = {}
        self._finishing = threading.Lock()
        self._copy: Tensor | None = None
        self._file = SpooledSource()
        self._file.expect(tensor.nbytes)

    def store(self, tile: Box) -> None:
        with self.tiles[tile]:
            if tile not in self._places:
                data = self._read(tile)
                self._places[tile] = (self._file.append(data), len(data))

    def copy(self) -> Tensor:
        """The same values, read from the temporary file."""
        with self._finishing:
            if self._copy is None:
                # Waiting for a signal instead would hang if the thread that owes it had failed.
                for tile in self.tiles:
                    self.store(tile)
                self._copy = self._assembled()
            return self._copy

    def _assembled(self) -> Tensor:
        source, dtype = self._file, self._tensor.dtype
        chunks = [
            Chunk(
                tuple(span.start for span in tile),
                contiguous(Record(source, *place, "tile"), dtype, box_shape(tile)),
            )
            for tile, place in self._places.items()
        ]
        return ChunkedTensor(dtype, self._tensor.shape, chunks, known_disjoint=True)

    def close(self) -> None:
        self._file.close()


class CopyingReader(Reader):
    """Fetches or inflates a record once, where views would read it again and again.

    The first read of one of `records` checks it whole, and copies it to a temporary file.
    """

    def __init__(self, records: Collection[Record], threads: int | None) -> None:
        super().__init__()
        self._copying = {record: threading.Lock() for record in records}
        self._file, self._copy_threads = SpooledSource(), threads
        self._offsets: dict[Record, int] = {}

    def _locate(self, record: Record) -> tuple[Source, int]:
        if record not in self._copying:
            return record.locate()
        with self._copying[record]:
            if record not in self._offsets:
                self._offsets[record] = self._copy(record)
        return self._file, self._offsets[record]

    def unfinished(self) -> list[Record]:
        return [record for record in super().unfinished() if record not in self._copying]

    def _copy(self, record: Record) -> int:
        reader, step, offset = Reader(), piece_size(record), self._file.reserve(record.nbytes)

        def piece(at: int) -> Job:
            length, write = min(step, record.nbytes - at), partial(self._file.write, offset + at)
            return Job(length, partial(reader.read, record, at, length), write)

        in_order = not record.is_stored or record.source.sequential
        threads = 1 if in_order else threads_for([record], self._copy_threads)
        jobs.run(map(piece, range(0, record.nbytes, step)), threads)
        reader.finish(record)  # a digest may have missed a piece that came too early
        return offset
