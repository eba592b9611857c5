"""Goes from new values for a rearranged tensor to new values for the tensor that it was made of."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ptfile.tensors.base import Array, Box, Chunk, Cost, StorageOrder, Tensor, box_shape, whole
from ptfile.tensors.chunked import ChunkedTensor
from ptfile.tensors.codes import Reinterpreted, UnpackedCodes, reinterpret
from ptfile.tensors.computed import CastTensor, Computed, PermutedTensor, ReshapedTensor
from ptfile.tensors.dequantized import DecodedTensor
from ptfile.tensors.structural import Flattened, RowCached, SlicedTensor, Squeezed, reshaped

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader


def undo(old: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """Undo each step that only moves elements. Return the tensor that is left, and its new values."""
    while isinstance(old, Computed) and (inner := _undo_step(old, new)) is not None:
        old, new = old.inner, inner
    return old, new


def _undo_step(old: Computed, new: Tensor) -> Tensor | None:
    inner = old.inner
    if isinstance(old, DecodedTensor | RowCached):
        return new
    if isinstance(old, PermutedTensor):
        return PermutedTensor(new, tuple(map(old._axes.index, range(old.ndim))))
    if isinstance(old, Reinterpreted):
        return reinterpret(new, inner.dtype)
    if isinstance(old, ReshapedTensor | Squeezed | Flattened):
        return reshaped(new, inner.shape)
    if isinstance(old, SlicedTensor) and old._spans == whole(old.shape):
        return new if old.shape == inner.shape else _pad(new, inner)
    if isinstance(old, UnpackedCodes) and old.packing.period == 1 and not old.added:
        is_full = old.size == inner.size * len(old.packing.places)
        return PackedCodes(new, old) if is_full else None
    return None


def _pad(new: Tensor, padded: Tensor) -> Tensor:
    """Put a tensor in the first corner of another."""
    if new.dtype is not padded.dtype:
        new = CastTensor(new, padded.dtype)
    chunks = [Chunk((0,) * new.ndim, new)]
    for axis, length in enumerate(new.shape):
        rest = range(length, padded.shape[axis])
        spans = (*whole(new.shape[:axis]), rest, *whole(padded.shape[axis + 1 :]))
        chunks.append(Chunk(tuple(span.start for span in spans), SlicedTensor(padded, spans)))
    return ChunkedTensor(padded.dtype, padded.shape, chunks)


class PackedCodes(Computed):
    """The inner tensor's codes, in words like those that `unpacked` came from."""

    __slots__ = ("_axis", "_places")

    def __init__(self, codes: Tensor, unpacked: UnpackedCodes) -> None:
        super().__init__(codes, unpacked.inner.dtype, unpacked.inner.shape)
        self._axis, self._places = unpacked.packed_axis, unpacked.packing.places

    def _cost(self) -> Cost:
        return Cost(self.inner._cost().item_bytes * len(self._places))

    def _storage_orders(self) -> list[StorageOrder]:
        orders = self.inner._storage_orders()
        return [StorageOrder(whole(self.shape), orders[0].axes if orders else ())]

    def _read(self, box: Box, reader: Reader) -> Array:
        from ptfile.kernels.arrays import bits_of, new_array

        axis, count = self._axis, len(self._places)
        words = new_array(box_shape(box), self.dtype, zeros=True)
        bits, wanted = bits_of(words), box[axis]
        span = range(wanted.start * count, wanted.stop * count)
        codes = self.inner._borrow((*box[:axis], span, *box[axis + 1 :]), reader)
        for index, place in enumerate(self._places):
            every = (*[slice(None)] * axis, slice(index, None, count * wanted.step))
            bits |= codes[every].astype(bits.dtype) << bits.dtype.type(place)
        return words
