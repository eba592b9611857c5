"""`Tiled`: a pass asks for each chunk of a costly array once, whatever boxes it reads."""

from __future__ import annotations

import sys
import threading
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import pairwise, product
from math import prod
from typing import TYPE_CHECKING

from ptfile.sources.files import SpooledSource
from ptfile.sources.reader import MOST_EACH
from ptfile.sources.records import Record
from ptfile.tensors import structural
from ptfile.tensors.base import Array, Box, Chunk, Tensor, box_shape, whole
from ptfile.tensors.chunked import ChunkedTensor
from ptfile.tensors.computed import Computed
from ptfile.tensors.strided import ArrayTensor, contiguous

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader


class Tiled(Computed):
    """`starts` are where the chunks begin on each axis. Small ones are joined into tiles.

    Tiles that boxes in C order finish one by one are held in memory. Others are needed side by
    side, and so go to a temporary file.
    """

    __slots__ = ("_edges", "_is_in_order")

    def __init__(self, inner: Tensor, starts: Sequence[Sequence[int]]) -> None:
        super().__init__(inner, inner.dtype, inner.shape)
        self._edges = _tile_edges(inner, starts)
        last_cut = max((axis for axis, edges in enumerate(self._edges) if edges[2:]), default=0)
        self._is_in_order = all(_longest(edges) == 1 for edges in self._edges[:last_cut])

    def _wants_boxes_in_order(self) -> bool:
        return self._is_in_order and prod(len(edges) - 1 for edges in self._edges) > MOST_EACH

    def _read(self, box: Box, reader: Reader) -> Array:
        if reader.kept is None or box == whole(self.shape) or 0 in box_shape(box):
            return self.inner._read(box, reader)
        tiles = list(product(*map(_touched, self._edges, box)))
        if self._is_in_order and len(tiles) <= MOST_EACH:
            parts = [reader.kept.get(self, t, partial(self._held, t, reader)) for t in tiles]
        else:
            shelf = reader.kept.get(self.inner, 0, partial(_Shelf, self.inner))
            parts = [shelf.get(tile, reader) for tile in tiles]
        corners = (tuple(span.start for span in tile) for tile in tiles)
        chunks = list(map(Chunk, corners, parts))
        return ChunkedTensor(self.dtype, self.shape, chunks, known_disjoint=True)._read(box, reader)

    def _held(self, tile: Box, reader: Reader) -> Tensor:
        return ArrayTensor(self.inner._borrow(tile, reader), self.dtype)

    def _parameters(self) -> None:
        return None


class _Shelf:
    """The tiles that were asked for so far, in a file that vanishes with it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._file, self._lock = tensor, SpooledSource(), threading.Lock()
        self._tiles: dict[Box, Tensor] = {}

    def get(self, tile: Box, reader: Reader) -> Tensor:
        from ptfile.kernels.arrays import bytes_of, swap_bytes

        dtype = self._tensor.dtype
        with self._lock:
            if tile not in self._tiles:
                values = self._tensor._borrow(tile, reader)
                if sys.byteorder == "big":
                    swap_bytes(values := values.copy(), dtype)
                start = self._file.append(bytes_of(values))
                record = Record(self._file, start, values.nbytes, "tile")
                self._tiles[tile] = contiguous(record, dtype, box_shape(tile))
            return self._tiles[tile]


def _tile_edges(tensor: Tensor, starts: Sequence[Sequence[int]]) -> list[list[int]]:
    """From the last axis to the first, as many chunks as fit in a band; at least one."""
    lengths = [_longest_chunk(*pair) for pair in zip(starts, tensor.shape, strict=True)]
    edges: list[list[int]] = []
    for axis in reversed(range(tensor.ndim)):
        count = max(structural.BAND // (prod(lengths) * tensor.dtype.itemsize), 1)
        edges.insert(0, [*starts[axis][::count], tensor.shape[axis]])
        lengths[axis] = _longest(edges[0])
    return edges


def _longest_chunk(starts: Sequence[int], total: int) -> int:
    return min(starts.step, total) if isinstance(starts, range) else _longest([*starts, total])


def _longest(edges: Sequence[int]) -> int:
    return max(stop - start for start, stop in pairwise(edges))


def _touched(edges: Sequence[int], span: range) -> list[range]:
    first, last = bisect_right(edges, span[0]) - 1, bisect_right(edges, span[-1])
    return [range(*ends) for ends in pairwise(edges[first : last + 1])]
