"""Lazy views that get a quantizer's codes and scales out of the tensors that store them.

`unpack`, `reinterpret` and `transpose` prepare the arguments of `dequantized.dequantize`. They
read nothing, and raise `CorruptError` for a tensor that does not fit its description.
"""

from __future__ import annotations

from functools import partial
from math import lcm, prod
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from ptfile.dtypes import UINT8, DType
from ptfile.errors import CorruptError
from ptfile.tensors.base import (
    Array,
    Box,
    Shape,
    StorageOrder,
    Tensor,
    box_shape,
    box_slices,
    whole,
)
from ptfile.tensors.computed import LONGEST_RUN, Computed, PermutedTensor
from ptfile.tensors.strided import PackedTensor
from ptfile.tensors.structural import reshaped

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader

Order: TypeAlias = Literal["stream", "high first", "interleaved", "whole codes"]
BAND = 16 << 20  # bytes of a stored matrix that a pass holds while it transposes them


def unpack(
    words: Tensor,
    bits: int,
    length: int | None = None,
    *,
    axis: int = -1,
    order: Order = "stream",
    add_to_words: int = 0,
) -> Tensor:
    """Make the uint8 tensor of the codes, of 1 to 8 bits, that `words` packs along `axis`.

    The words are taken as their bits, whatever their type of 1, 2 or 4 bytes; a tensor of
    safetensors' F4 is taken as its bytes. `length` is the number of codes along the axis, which
    must need exactly the words that are there. Without it, the codes are all that fit.

    | `order` | Where the codes lie |
    |---|---|
    | `stream` | Code i starts at bit i * bits of the little-endian words, also across words |
    | `high first` | The same, but each byte has its first code in its highest bits |
    | `interleaved` | A word holds the even codes and then the odd: AWQ's 0, 2, 4, 6, 1, 3, 5, 7 |
    | `whole codes` | A word holds as many codes as fit whole, and its highest bits are unused |

    `add_to_words` is first added to each word, wrapping, as GPTQ's first format needs for its zeros.
    """
    if (
        isinstance(words, PackedTensor)
        and words.ndim
        and words.shape[-1] * words.dtype._bits % 8 == 0
    ):
        shape = (*words.shape[:-1], words.shape[-1] * words.dtype._bits // 8)
        words = reinterpret(reshaped(words._raw(), shape), UINT8)
    is_plain = words.layout == "strided" and not words._is_compound
    if not is_plain or words.dtype.itemsize > 4 or not -words.ndim <= axis < words.ndim:
        raise CorruptError(f"{_describe(words)} cannot hold packed codes")
    splits_bytes = order in ("high first", "interleaved")
    if not 1 <= bits <= 8 or (splits_bytes and bits not in (1, 2, 4)):
        raise CorruptError(f"codes of {bits} bits cannot be packed in this way")
    axis, packing = axis % words.ndim, _plan_packing(bits, 8 * words.dtype.itemsize, order)
    word_bits, stored = 8 * words.dtype.itemsize, words.shape[axis]
    if length is None:
        length = stored * len(packing.places) // packing.period
    elif length < 0 or stored != -(-length * packing.period // len(packing.places)):
        problem = f"{_describe(words)} does not hold {length:,} codes of {bits} bits"
        raise CorruptError(f"{problem} along axis {axis}")
    return UnpackedCodes(words, axis, length, packing, add_to_words % 2**word_bits)


def reinterpret(tensor: Tensor, dtype: DType) -> Tensor:
    """Take a tensor's bits as another type of the same size, such as uint8 as `float8_e8m0fnu`."""
    is_plain = tensor.layout == "strided" and not tensor._is_compound
    if not is_plain or tensor.dtype.itemsize != dtype.itemsize:
        raise CorruptError(f"{_describe(tensor)} cannot hold values of {dtype}")
    return tensor if tensor.dtype is dtype else Reinterpreted(tensor, dtype, tensor.shape)


def transpose(tensor: Tensor) -> Tensor:
    """Swap the last two axes. Codes are moved while they are still packed, which is far cheaper."""
    if tensor.ndim < 2:
        raise CorruptError(f"{_describe(tensor)} is not a matrix")
    if not isinstance(tensor, UnpackedCodes):
        return TransposedPart(tensor)
    axis, length = _swap_last(tensor.ndim)[tensor.packed_axis], tensor.shape[tensor.packed_axis]
    return UnpackedCodes(TransposedPart(tensor.inner), axis, length, tensor.packing, tensor.added)


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


def _swap_last(ndim: int) -> Shape:
    return (*range(ndim - 2), ndim - 1, ndim - 2)


class Packing(NamedTuple):
    """Every `period` words hold a code at each of `places`, in bits from the first word's lowest."""

    bits: int
    period: int
    places: tuple[int, ...]


def _plan_packing(bits: int, word_bits: int, order: Order) -> Packing:
    span = lcm(bits, word_bits) if order == "stream" else word_bits
    places = list(range(0, span - bits + 1, bits))
    if order == "high first":
        places = [place ^ (8 - bits) for place in places]
    elif order == "interleaved":
        half = len(places) // 2
        places = [places[index // 2 + index % 2 * half] for index in range(len(places))]
    return Packing(bits, span // word_bits, tuple(places))


class UnpackedCodes(Computed):
    """The codes that the inner tensor's words hold along `axis`, one to a byte."""

    __slots__ = ("added", "packed_axis", "packing")

    def __init__(self, words: Tensor, axis: int, length: int, packing: Packing, added: int) -> None:
        super().__init__(words, UINT8, (*words.shape[:axis], length, *words.shape[axis + 1 :]))
        self.packed_axis, self.packing, self.added = axis, packing, added

    def _read(self, box: Box, reader: Reader) -> Array:
        import numpy as np

        from ptfile.kernels.arrays import bits_of
        from ptfile.kernels.codes import unpack_codes

        axis, (bits, period, places) = self.packed_axis, self.packing
        wanted, size = box[axis], prod(box_shape(box))
        if not size:
            return np.empty(box_shape(box), np.uint8)
        if len(wanted) > 1 and wanted.step > 1 and size * wanted.step > LONGEST_RUN:
            halves = (wanted[: len(wanted) // 2], wanted[len(wanted) // 2 :])
            return np.concatenate([self._read(self._with(box, h), reader) for h in halves], axis)
        first, stop = wanted[0] // len(places), wanted[-1] // len(places) + 1
        stored = range(first * period, min(stop * period, self.inner.shape[axis]))
        words = bits_of(self.inner._borrow(self._with(box, stored), reader))
        if self.added:
            words = words + words.dtype.type(self.added)
        if missing := -len(stored) % period:
            words = np.pad(words, [(0, missing * (each == axis)) for each in range(self.ndim)])
        skip = first * len(places)
        inside = range(wanted[0] - skip, wanted[-1] - skip + 1, wanted.step)
        codes = unpack_codes(words, axis, bits, period, places)
        return np.ascontiguousarray(codes[box_slices(self._with(whole(codes.shape), inside))])

    def _with(self, box: Box, span: range) -> Box:
        return (*box[: self.packed_axis], span, *box[self.packed_axis + 1 :])

    def _parameters(self) -> object:
        return self.packed_axis, self.packing, self.added

    def _storage_orders(self) -> list[StorageOrder]:
        orders = self.inner._storage_orders()
        if len(orders) != 1:
            return [_c_order(self.shape)]
        return [StorageOrder(whole(self.shape), orders[0].axes)]


class Reinterpreted(Computed):
    """The inner tensor's bits, as another type of the same size."""

    __slots__ = ()

    def _read(self, box: Box, reader: Reader) -> Array:
        from ptfile.kernels.arrays import new_array

        return self.inner._read(box, reader).view(new_array((), self.dtype).dtype)

    def _parameters(self) -> None:
        return None


class TransposedPart(PermutedTensor):
    """A stack of matrices, each transposed. A pass reads each in wide bands, and holds the band.

    Packed codes are so much smaller than their values that this beats a spool of the values.
    """

    __slots__ = ()

    def __init__(self, inner: Tensor) -> None:
        super().__init__(inner, _swap_last(inner.ndim))

    def _band_rows(self) -> int:
        """Count the rows of a band. There are none if each band would fetch the whole matrix."""
        rows = BAND // max(self.shape[-1] * self.dtype.itemsize, 1)
        is_at_hand = all(record.is_at_hand() for record in self._records())
        return rows if is_at_hand or rows >= self.shape[-2] else 0

    def _read(self, box: Box, reader: Reader) -> Array:
        from ptfile.kernels.arrays import bits_of, copy_across, new_array

        *leading, rows, columns = box
        is_strip = (
            prod(map(len, leading)) == 1 and rows.step == 1 and 0 < len(rows) < self.shape[-2]
        )
        if reader.kept is None or not is_strip or not (height := self._band_rows()):
            return super()._read(box, reader)
        out = new_array(box_shape(box), self.dtype)
        for start in range(rows.start // height * height, rows.stop, height):
            stop = min(start + height, self.shape[-2])
            stored = (*leading, range(self.shape[-1]), range(start, stop))
            band = reader.kept.get(self, stored, partial(self.inner._borrow, stored, reader))
            low, high = max(start, rows.start), min(stop, rows.stop)
            source = bits_of(band)[..., box_slices((columns,))[0], low - start : high - start]
            target = bits_of(out)[..., low - rows.start : high - rows.start, :]
            copy_across(source, target.swapaxes(-1, -2))
        return out

    def _storage_orders(self) -> list[StorageOrder]:
        return [_c_order(self.shape)] if self._band_rows() else super()._storage_orders()


def _c_order(shape: Shape) -> StorageOrder:
    return StorageOrder(whole(shape), tuple(a for a, length in enumerate(shape) if length > 1))
