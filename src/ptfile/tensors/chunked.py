"""A tensor that is stored as many chunks, each a tensor with a place in the whole."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, product
from math import prod
from operator import add, gt, le

from ptfile.dtypes import DType
from ptfile.errors import CorruptError, Error, UnsupportedError
from ptfile.sources.reader import Reader
from ptfile.sources.records import Record
from ptfile.tensors.base import (
    Array,
    Box,
    Chunk,
    Shape,
    StorageOrder,
    Tensor,
    box_shape,
    shifted,
)
from ptfile.wording import either

MOST_CELLS = 1 << 22


class ChunkedTensor(Tensor):
    """Replicas count once. A box can be read if the chunks at hand cover it.

    `shards` is public: the (offsets, tensor) pairs that the given files hold.
    """

    __slots__ = ("_axis", "_ends", "_is_whole", "_starts", "shards")
    shards: list[Chunk]

    def __init__(
        self, dtype: DType, shape: Shape, chunks: Sequence[Chunk], *, known_disjoint: bool = False
    ) -> None:
        super().__init__(dtype, shape, chunks[0].tensor.device if chunks else "cpu")
        placed: dict[tuple[Shape, Shape], Chunk] = {}
        for chunk in chunks:
            offsets, part = chunk
            if part.dtype is not dtype or not len(offsets) == len(part.shape) == len(shape):
                raise CorruptError(f"a shard {part!r} does not belong to {self!r}")
            if 0 not in part.shape:
                if any(map(gt, map(add, offsets, part.shape), shape)):
                    raise CorruptError(f"a shard {part!r} at {list(offsets)} overhangs {self!r}")
                placed.setdefault((offsets, part.shape), chunk)
        self.shards = [placed[place] for place in sorted(placed)]
        self._is_whole = sum(chunk.tensor.size for chunk in self.shards) == self.size
        # The shards are sorted, so they rise along the first axis on which they differ at all.
        corners = [chunk.offsets for chunk in self.shards]
        varying = (a for a in range(len(shape)) if corners and corners[0][a] != corners[-1][a])
        self._axis = axis = next(varying, None)
        self._starts: list[int] = []
        self._ends: list[int] = []  # the furthest that any shard so far reaches
        if axis is not None:
            self._starts = [corner[axis] for corner in corners]
            ends = (offsets[axis] + part.shape[axis] for offsets, part in self.shards)
            self._ends = list(accumulate(ends, max))
        are_in_a_row = axis is not None and all(map(le, self._ends, self._starts[1:]))
        if not (known_disjoint or are_in_a_row):
            _check_disjoint(self.shards)

    def _find_touched(self, box: Box) -> Iterator[tuple[Tensor, Box, tuple[slice, ...]]]:
        """Find the chunks that hold some of the box, each with that part: in it, and in the result."""
        near = self.shards
        if self._axis is not None:
            wanted = box[self._axis]
            first = bisect_right(self._ends, wanted.start)
            near = near[first : bisect_right(self._starts, wanted.stop - 1)]
        return ((chunk.tensor, *found) for chunk in near if (found := _overlap(box, chunk)))

    def _stored_at(self, box: Box) -> tuple[Record, int] | None:
        first = next(self._find_touched(box), None)
        if first is None or box_shape(first[1]) != box_shape(box):
            return None
        return first[0]._stored_at(first[1])

    def _read(self, box: Box, reader: Reader) -> Array:
        from ptfile.kernels.arrays import bits_of, new_array

        touched = list(self._find_touched(box))
        held = (prod(box_shape(inner)) for _, inner, _ in touched)
        if not self._is_whole and sum(held) < prod(box_shape(box)):
            raise self._incomplete()
        if len(touched) == 1:
            return touched[0][0]._read(touched[0][1], reader)
        for part, _, _ in touched:
            if fault := part._fault():  # before a shape that no data backs is allocated
                raise fault
        out = new_array(box_shape(box), self.dtype)
        bits = bits_of(out)
        for part, inner, outer in touched:
            bits[outer] = part._borrow(inner, reader).view(bits.dtype)
        return out

    def _incomplete(self) -> Error:
        held = sum(chunk.tensor.size for chunk in self.shards)
        joined = either(python="as a list", command="with --join")
        return UnsupportedError(
            f"it is only a shard: {held:,} of the {self.size:,} elements of {list(self.shape)} are "
            f"here; give the files of all ranks {joined}, or read this part from "
            "the tensor's .shards in ptfile.open"
        )

    def _parts(self) -> list[Tensor]:
        return [chunk.tensor for chunk in self.shards]

    def _storage_orders(self) -> list[StorageOrder]:
        return [
            StorageOrder(shifted(box, offsets), axes, itemsize)
            for offsets, part in self.shards
            for box, axes, itemsize in part._storage_orders()
        ]

    def _fault(self) -> Error | None:
        return super()._fault() if self._is_whole else self._incomplete()


class DeferredTensor(Tensor):
    """A chunk that is a small checkpoint of its own, and is opened when first read."""

    __slots__ = ("_open", "_opened", "_remote")

    def __init__(
        self, dtype: DType, shape: Shape, open_tensor: Callable[[], object], remote: bool
    ) -> None:
        super().__init__(dtype, shape)
        self._open, self._remote = open_tensor, remote
        self._opened: Tensor | None = None

    def _tensor(self) -> Tensor:
        if self._opened is None:
            found = self._open()
            if not isinstance(found, Tensor) or found.layout != "strided":
                raise CorruptError("a chunk holds no dense tensor")
            if (found.dtype, found.shape) != (self.dtype, self.shape):
                raise CorruptError(f"a chunk holds {found!r} where the index says {self!r}")
            self._opened = found
        return self._opened

    def _read(self, box: Box, reader: Reader) -> Array:
        return self._tensor()._read(box, reader)

    def _borrow(self, box: Box, reader: Reader) -> Array:
        return self._tensor()._borrow(box, reader)

    def _stored_at(self, box: Box) -> tuple[Record, int] | None:
        return self._tensor()._stored_at(box)

    def _storage_orders(self) -> list[StorageOrder]:
        return self._tensor()._storage_orders()

    def _wants_boxes_in_order(self) -> bool:
        """Asking opens it, and so a compressed chunk is inflated before threads race to do that."""
        return any(not record.is_stored or record.source.sequential for record in self._records())

    def _is_remote(self) -> bool:
        return self._remote

    def _records(self, *, opened_only: bool = False) -> Iterator[Record]:
        if self._opened is not None or not opened_only:
            yield from self._tensor()._records()


class EncodedChunk(Tensor):
    """A sound chunk whose values cannot be worked out. What it stores can still be checked."""

    __slots__ = ("_error", "_stored")

    def __init__(self, dtype: DType, shape: Shape, stored: list[Tensor], error: Error) -> None:
        super().__init__(dtype, shape)
        self._stored, self._error = stored, error

    def _read(self, box: Box, reader: Reader) -> Array:
        raise self._error._again()

    def _parts(self) -> list[Tensor]:
        return self._stored


def concatenated(parts: Sequence[Tensor], axis: int) -> ChunkedTensor:
    first, chunks, length = parts[0], [], 0
    for part in parts:
        chunks.append(Chunk(tuple(length if a == axis else 0 for a in range(first.ndim)), part))
        length += part.shape[axis]
    return ChunkedTensor(
        first.dtype, (*first.shape[:axis], length, *first.shape[axis + 1 :]), chunks
    )


def _overlap(box: Box, chunk: Chunk) -> tuple[Box, tuple[slice, ...]] | None:
    """The part of `box` that the chunk holds: as a box in the chunk, and as an index of the result."""
    inner, outer = [], []
    for wanted, start, length in zip(box, chunk.offsets, chunk.tensor.shape, strict=True):
        origin, step = wanted.start, wanted.step
        if step == 1 and origin <= start < start + length <= wanted.stop:  # all of it, as is usual
            inner.append(range(length))
            outer.append(slice(start - origin, start - origin + length))
            continue
        places = slice(len(range(origin, start, step)), len(range(origin, start + length, step)))
        if not (held := wanted[places]):
            return None
        inner.append(range(held[0] - start, held[-1] - start + 1, step))
        outer.append(places)
    return tuple(inner), tuple(outer)


def _check_disjoint(chunks: list[Chunk]) -> None:
    """With no overlaps, counting elements tells whether a box is covered."""
    if len(chunks) < 2:
        return
    spans = [
        [(start, start + n) for start, n in zip(offsets, part.shape, strict=True)]
        for offsets, part in chunks
    ]
    # Cut every axis at every chunk's edge; no cell of that grid may be claimed twice.
    cuts = [
        {edge: i for i, edge in enumerate(sorted({edge for span in axis for edge in span}))}
        for axis in zip(*spans, strict=True)
    ]
    claimed: set[Shape] = set()
    for span in spans:
        cells = [range(cut[low], cut[high]) for cut, (low, high) in zip(cuts, span, strict=True)]
        expected = len(claimed) + prod(map(len, cells))
        if expected > MOST_CELLS:
            raise UnsupportedError("the shards of a tensor do not lie on any plausible grid")
        claimed.update(product(*cells))
        if len(claimed) < expected:
            raise CorruptError("the shards of a tensor overlap; are they from different runs?")
