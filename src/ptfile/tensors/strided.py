"""Dense tensors: a strided view of one record, or an array that is already in memory."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING

from ptfile.dtypes import DType
from ptfile.errors import CorruptError, Error, UnsupportedError
from ptfile.limits import DEFAULT_LIMITS, Limits, exceeded
from ptfile.sources.records import Record
from ptfile.tensors.base import (
    PLAIN,
    Array,
    Box,
    Shape,
    Tensor,
    box_shape,
    box_slices,
    c_strides,
    whole,
)

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader

# What must still be done to the stored values.
SWAP, CONJUGATE, NEGATE = 1, 2, 4


class StridedTensor(Tensor):
    """The constructor checks nothing; `check_view` does."""

    __slots__ = ("_limits", "_pending", "offset", "storage", "strides")
    storage: Record
    offset: int
    strides: Shape

    def __init__(
        self,
        storage: Record,
        dtype: DType,
        shape: Shape,
        strides: Shape,
        offset: int = 0,
        pending: int = 0,
        device: str = "cpu",
        requires_grad: bool = False,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        # No call of the base's __init__: this runs once for each of a million tensors.
        self.storage = storage
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        self.offset = offset
        self.device = device
        self.requires_grad = requires_grad
        self._pending = pending
        self._limits = limits
        self._form = PLAIN
        self._name = ""

    def _copy(self) -> StridedTensor:
        view = (self.storage, self.dtype, self.shape, self.strides, self.offset, self._pending)
        twin = StridedTensor(*view, self.device, self.requires_grad, self._limits)
        twin._form, twin._name = self._form, self._name
        return twin

    def _view(self, shape: Shape, strides: Shape, offset: int) -> StridedTensor:
        view = self._copy()
        view.shape, view.strides, view.offset, view._form = shape, strides, offset, PLAIN
        return view

    def _read(self, box: Box, reader: Reader) -> Array:
        from ptfile.tensors.windows import read_view

        self._check_size(prod(box_shape(box)))
        offset = self.offset + sum(a.start * s for a, s in zip(box, self.strides, strict=True))
        strides = tuple(a.step * s for a, s in zip(box, self.strides, strict=True))
        return read_view(self, box_shape(box), strides, offset, reader)

    def _check_size(self, count: int) -> None:
        wanted = count * self.dtype.itemsize
        if wanted > self.storage.nbytes + self._limits.view_bytes:
            problem = f"a view repeats {self.storage.nbytes:,} stored bytes to fill {wanted:,}"
            raise exceeded(self._limits, "view_bytes", problem)

    def _span(self) -> tuple[int, int]:
        """The first byte of the storage that it touches, and the byte after the last."""
        reach, size = extent(self.shape, self.strides), self.dtype.itemsize
        return (self.offset * size, (self.offset + reach) * size) if reach else (0, 0)

    def _records(self, *, opened_only: bool = False) -> Iterator[Record]:
        yield self.storage

    def _identity(self) -> object:
        if 0 in self.shape:
            return id(self)
        return self.storage, self.dtype, self.offset, self.shape, self.strides, self._pending

    def _fault(self) -> Error | None:
        return self.storage.error and self.storage.error._again()

    def _reads_across(self) -> bool:
        moving = [s for n, s in zip(self.shape, self.strides, strict=True) if n > 1 and s]
        return bool(moving) and moving[0] != max(moving)


class ArrayTensor(Tensor):
    """A caller's array. For a quantized or packed `dtype`, it holds the stored integers."""

    __slots__ = ("array",)

    def __init__(self, array: Array, dtype: DType, requires_grad: bool = False) -> None:
        super().__init__(dtype, array.shape, "cpu", requires_grad)
        self.array = array

    def _read(self, box: Box, reader: Reader) -> Array:
        part: Array = self.array[box_slices(box)]
        return part.astype(part.dtype if part.dtype.isnative else part.dtype.name, order="C")

    def _identity(self) -> object:
        array = self.array
        if not array.size:
            return id(self)
        return array.ctypes.data, array.dtype, self.dtype, array.shape, array.strides


class PackedTensor(Tensor):
    """Values smaller than a byte. The shape counts values; reading gives the flat bytes."""

    __slots__ = ("packed",)

    def __init__(self, packed: Tensor, dtype: DType, shape: Shape) -> None:
        super().__init__(dtype, shape, packed.device)
        self.packed = packed

    def _read(self, box: Box, reader: Reader) -> Array:
        if box != whole(self.shape):
            raise UnsupportedError(f"{self.dtype} packs values across bytes, so read it whole")
        return self.packed._read(whole(self.packed.shape), reader)

    def _parts(self) -> tuple[Tensor]:
        return (self.packed,)


def extent(shape: Shape, strides: Shape) -> int:
    """How many elements lie from a view's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum([(length - 1) * stride for length, stride in zip(shape, strides, strict=True)])


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    expected = 1
    for length, stride in zip(shape[::-1], strides[::-1], strict=True):
        if length != 1 and stride != expected:
            return 0 in shape
        expected *= length
    return True


def check_view(shape: Shape, strides: Shape, offset: int, capacity: int) -> None:
    if len(shape) != len(strides):
        raise CorruptError(f"it has {len(shape)} axes but {len(strides)} strides")
    reach = extent(shape, strides)
    if reach and offset + reach > capacity:
        raise CorruptError(
            f"the view lies outside its storage: shape {list(shape)}, strides {list(strides)} and "
            f"offset {offset} need {offset + reach} elements, and the storage has {capacity}"
        )


def contiguous(
    record: Record, dtype: DType, shape: Shape, pending: int = 0, *, fortran: bool = False
) -> StridedTensor:
    """The tensor that fills a record."""
    strides = c_strides(shape[::-1])[::-1] if fortran else c_strides(shape)
    check_view(shape, strides, 0, record.nbytes // dtype.itemsize)
    return StridedTensor(record, dtype, shape, strides, 0, pending)
