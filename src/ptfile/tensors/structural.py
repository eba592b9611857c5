"""Tensors that take or rearrange another's elements, and so copy bytes without looking at them."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from math import prod
from typing import TYPE_CHECKING

from ptfile.sources.reader import MOST_EACH
from ptfile.sources.records import Record
from ptfile.tensors.base import (
    Array,
    Box,
    Shape,
    StorageOrder,
    Tensor,
    box_shape,
    c_strides,
    is_contiguous,
    whole,
)
from ptfile.tensors.computed import Computed, ReshapedTensor
from ptfile.tensors.strided import StridedTensor

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader

BAND = 32 << 20  # bytes


class SlicedTensor(Computed):
    """`spans` are the indexes that it takes of each axis, in either direction."""

    __slots__ = ("_spans",)

    def __init__(self, inner: Tensor, spans: tuple[range, ...]) -> None:
        super().__init__(inner, inner.dtype, box_shape(spans))
        self._spans = spans

    def _inner_box(self, box: Box) -> Box:
        return tuple(
            _ascending(span[wanted.start : wanted.stop : wanted.step])
            for span, wanted in zip(self._spans, box, strict=True)
        )

    def _read(self, box: Box, reader: Reader) -> Array:
        import numpy as np

        if 0 in box_shape(box):
            return _empty(self, box)
        values = self.inner._read(self._inner_box(box), reader)
        backward = tuple(axis for axis, span in enumerate(self._spans) if span.step < 0)
        return np.flip(values, backward).copy() if backward else values

    def _stored_at(self, box: Box) -> tuple[Record, int] | None:
        if 0 in box_shape(box) or any(span.step < 0 for span in self._spans):
            return None
        return self.inner._stored_at(self._inner_box(box))

    def _parameters(self) -> object:
        return self._spans

    def _storage_orders(self) -> list[StorageOrder]:
        grains = (
            StorageOrder(tuple(map(_places_within, self._spans, grain.box)), grain.axes)
            for grain in self.inner._storage_orders()
        )
        return [grain for grain in grains if 0 not in box_shape(grain.box)]


def _ascending(span: range) -> range:
    first, last = sorted((span[0], span[-1]))
    return range(first, last + 1, abs(span.step))


def _places_within(span: range, part: range) -> range:
    """The places in `span` of the indexes that lie in `part`, which has no gaps."""
    rising = span if span.step > 0 else span[::-1]
    first, stop = bisect_left(rising, part.start), bisect_left(rising, part.stop)
    return range(first, stop) if span.step > 0 else range(len(span) - stop, len(span) - first)


def _empty(tensor: Tensor, box: Box) -> Array:
    from ptfile.kernels.arrays import new_array

    return new_array(box_shape(box), tensor.dtype)


def reshaped(tensor: Tensor, shape: Shape) -> Tensor:
    if isinstance(tensor, StridedTensor) and is_contiguous(tensor.shape, tensor.strides):
        # Under a slice, as a view would be saved with all that lies between its elements.
        return SlicedTensor(tensor._view(shape, c_strides(shape), tensor.offset), whole(shape))
    if [n for n in shape if n != 1] == [n for n in tensor.shape if n != 1]:
        return Squeezed(tensor, shape)
    if tensor.ndim == 1:
        return ReshapedTensor(tensor, shape)
    return ReshapedTensor(Flattened(tensor if tensor._has_cheap_rows else RowCached(tensor)), shape)


class Squeezed(Computed):
    """It differs from the inner tensor only by axes of length 1."""

    __slots__ = ()

    def __init__(self, inner: Tensor, shape: Shape) -> None:
        super().__init__(inner, inner.dtype, shape)

    def _read(self, box: Box, reader: Reader) -> Array:
        if 0 in box_shape(box):
            return _empty(self, box)
        values = self.inner._read(_moved(box, self.shape, self.inner.shape), reader)
        return values.reshape(box_shape(box))

    def _stored_at(self, box: Box) -> tuple[Record, int] | None:
        return self.inner._stored_at(_moved(box, self.shape, self.inner.shape))

    def _parameters(self) -> None:
        return None

    def _storage_orders(self) -> list[StorageOrder]:
        old, new = ([a for a, n in enumerate(t.shape) if n != 1] for t in (self.inner, self))
        return [
            grain._replace(
                box=_moved(grain.box, self.inner.shape, self.shape),
                axes=tuple(new[old.index(axis)] for axis in grain.axes if axis in old),
            )
            for grain in self.inner._storage_orders()
        ]


def _moved(box: Box, old: Shape, new: Shape) -> Box:
    spans = (span for span, length in zip(box, old, strict=True) if length != 1)
    return tuple(range(1) if length == 1 else next(spans) for length in new)


class Flattened(Computed):
    __slots__ = ()

    def __init__(self, inner: Tensor) -> None:
        super().__init__(inner, inner.dtype, (inner.size,))

    def _read(self, box: Box, reader: Reader) -> Array:
        import numpy as np

        from ptfile.kernels.arrays import bits_of

        if not (wanted := box[0]):
            return _empty(self, box)
        run = _empty(self, (range(wanted[0], wanted[-1] + 1),))
        pieces = _boxes_between(self.inner.shape, wanted[0], wanted[-1] + 1)
        flat = [bits_of(self.inner._borrow(piece, reader).reshape(-1)) for piece in pieces]
        np.concatenate(flat, out=bits_of(run))
        return np.ascontiguousarray(run[:: wanted.step])

    def _parameters(self) -> None:
        return None


def _boxes_between(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The elements from `start` to `stop` in C order: a part of a row, whole rows, and a part."""
    if not shape:
        yield ()
        return
    row = prod(shape[1:])
    while start < stop:
        index, offset = divmod(start, row)
        if rows := 0 if offset else (stop - start) // row:
            yield (range(index, index + rows), *whole(shape[1:]))
            start += rows * row
        else:
            length = min(row - offset, stop - start)
            for rest in _boxes_between(shape[1:], offset, offset + length):
                yield (range(index, index + 1), *rest)
            start += length


class RowCached(Computed):
    """In a pass, it reads many rows at once, for an inner tensor whose small boxes cost as much."""

    __slots__ = ()

    def __init__(self, inner: Tensor) -> None:
        super().__init__(inner, inner.dtype, inner.shape)

    def _wants_boxes_in_order(self) -> bool:
        rows = self._band_rows()
        outgrows_cache = rows > 1 and self.ndim > 0 and self.shape[0] > MOST_EACH * rows
        return outgrows_cache or super()._wants_boxes_in_order()

    def _band_rows(self) -> int:
        return BAND // max(prod(self.shape[1:]) * self._cost().item_bytes, 1)

    def _read(self, box: Box, reader: Reader) -> Array:
        from ptfile.kernels.arrays import bits_of

        rows = self._band_rows()
        is_small = bool(box) and box[0].step == 1 and 0 < len(box[0]) < min(rows, self.shape[0])
        if reader.kept is None or not is_small:
            return self.inner._read(box, reader)
        out, (first, *rest) = _empty(self, box), box
        inside = tuple(slice(span.start, span.stop, span.step) for span in rest)
        for start in range(first.start // rows * rows, first.stop, rows):
            band = (range(start, min(start + rows, self.shape[0])), *whole(self.shape[1:]))
            values = reader.kept.get(self, start, partial(self.inner._borrow, band, reader))
            low, high = max(start, first.start), min(start + rows, first.stop)
            part = bits_of(values)[(slice(low - start, high - start), *inside)]
            bits_of(out)[low - first.start : high - first.start] = part
        return out

    def _parameters(self) -> None:
        return None
