"""Dense tensors: a strided view of one record, or an array that is already in memory."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any

from ptfile.dtypes import DType
from ptfile.errors import Error, UnsupportedError
from ptfile.limits import DEFAULT_LIMITS, Limits, exceeded
from ptfile.sources.records import Record
from ptfile.tensors.base import (
    PLAIN,
    SWAP,
    Array,
    Box,
    MemoryPosition,
    Shape,
    StorageOrder,
    Tensor,
    box_shape,
    box_slices,
    c_strides,
    check_view,
    extent,
    is_contiguous,
    whole,
)

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader

# Bytes. A larger box may be read on several threads, and a big-endian host must swap any.
LARGEST_BORROWED = 2 << 20 if sys.byteorder == "little" else 0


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
        view = (box_shape(box), strides, offset)
        return read_view(self.storage, self.dtype, self._pending, *view, reader)

    def _borrow(self, box: Box, reader: Reader) -> Array:
        from ptfile.kernels.arrays import array_of

        shape = box_shape(box)
        nbytes = prod(shape) * self.dtype.itemsize
        if 0 < nbytes <= LARGEST_BORROWED and (place := self._stored_at(box)):
            return array_of(reader.read(*place, nbytes), self.dtype).reshape(shape)
        return self._read(box, reader)

    def _stored_at(self, box: Box) -> tuple[Record, int] | None:
        if self._pending:
            return None
        offset, run = self.offset, 1
        for wanted, stride in zip(box[::-1], self.strides[::-1], strict=True):
            if len(wanted) != 1 and wanted.step * stride != run:
                return None
            offset, run = offset + wanted.start * stride, run * len(wanted)
        return self.storage, offset * self.dtype.itemsize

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
        return self.storage, self.dtype.name, self.offset, self.shape, self.strides, self._pending

    def _fault(self) -> Error | None:
        return self.storage.error._again() if self.storage.error else None

    def _checksum(self) -> object:
        if not self.storage.crc:
            return None
        return self.storage.crc, self.storage.nbytes, self.offset, self.strides, self._pending

    def _storage_orders(self) -> list[StorageOrder]:
        moving = [axis for axis in range(self.ndim) if self.shape[axis] > 1 and self.strides[axis]]
        axes = tuple(sorted(moving, key=lambda axis: -self.strides[axis]))
        if axes and self.strides[axes[-1]] == 1 and self.storage.is_at_hand():
            return [StorageOrder(whole(self.shape), axes, self.dtype.itemsize)]
        return [StorageOrder(whole(self.shape), axes)]

    def _is_remote(self) -> bool:
        return self.storage.source.remote

    def _place(self) -> MemoryPosition | None:
        if self._pending & ~SWAP:
            return None
        return MemoryPosition((self.storage, self.dtype, self._pending), self.offset, self.strides)

    def _flat_from_start(self, length: int) -> Tensor:
        return self._view((length,), (1,), self.offset)


class ArrayTensor(Tensor):
    """A caller's array. For a quantized or packed `dtype`, it holds the stored integers."""

    __slots__ = ("array", "source")

    def __init__(self, array: Array, dtype: DType) -> None:
        super().__init__(dtype, array.shape, "cpu")
        self.array = array
        self.source: Any = None  # the torch tensor whose values these are, on any device

    def _read(self, box: Box, reader: Reader) -> Array:
        part: Array = self.array[box_slices(box)]
        return part.astype(part.dtype if part.dtype.isnative else part.dtype.name, order="C")

    def _identity(self) -> object:
        array = self.array
        if not array.size:
            return id(self)
        return array.ctypes.data, array.dtype, self.dtype, array.shape, array.strides

    def _borrow(self, box: Box, reader: Reader) -> Array:
        part: Array = self.array[box_slices(box)]
        return part if part.flags.c_contiguous and part.dtype.isnative else self._read(box, reader)

    def _place(self) -> MemoryPosition | None:
        array, size = self.array, self.dtype.itemsize
        # The stride of an axis of length 1 is never used, so any odd value there is no obstacle.
        steps = [
            s if n > 1 or (s >= 0 and not s % size) else size
            for n, s in zip(array.shape, array.strides, strict=True)
        ]
        if any(step < 0 or step % size for step in steps):
            return None
        start, misalignment = divmod(array.ctypes.data, size)
        space, strides = (array.dtype, self.dtype, misalignment), tuple(s // size for s in steps)
        return MemoryPosition(
            space, start, strides, id(array if array.base is None else array.base)
        )

    def _flat_from_start(self, length: int) -> Tensor:
        from numpy.lib.stride_tricks import as_strided

        from ptfile.kernels.arrays import bits_of

        # Views that overlap lie in one allocation, so all that is between them may be read.
        flat = as_strided(bits_of(self.array), (length,), (self.dtype.itemsize,), writeable=False)
        return ArrayTensor(flat.view(self.array.dtype), self.dtype)


class PackedTensor(Tensor):
    """Values smaller than a byte. The shape counts values; reading gives the flat bytes."""

    __slots__ = ("packed",)
    _is_compound = True

    def __init__(self, packed: Tensor, dtype: DType, shape: Shape) -> None:
        super().__init__(dtype, shape, packed.device)
        self.packed = packed

    def _read(self, box: Box, reader: Reader) -> Array:
        if box != whole(self.shape):
            raise UnsupportedError(f"{self.dtype} packs values across bytes, so read it whole")
        return self.packed._read(whole(self.packed.shape), reader)

    def _parts(self) -> tuple[Tensor]:
        return (self.packed,)

    def _raw(self) -> Tensor:
        data = self.packed._copy()
        data._name = self._name
        return data


def contiguous(
    record: Record, dtype: DType, shape: Shape, pending: int = 0, *, fortran: bool = False
) -> StridedTensor:
    """The tensor that fills a record."""
    strides = c_strides(shape[::-1])[::-1] if fortran else c_strides(shape)
    check_view(shape, strides, 0, record.nbytes // dtype.itemsize)
    return StridedTensor(record, dtype, shape, strides, 0, pending)


def fills_record(tensor: StridedTensor) -> bool:
    """Whether the bytes of a view's record are exactly its values, little-endian and in C order."""
    nbytes = _count_run_bytes(tensor.shape, tensor.strides, tensor.dtype._bits)
    return 0 < tensor.storage.nbytes == nbytes and not tensor._pending


@lru_cache
def _count_run_bytes(shape: Shape, strides: Shape, bits: int) -> int:
    """Count the bytes of a view that is one run in C order. Any other view gives 0."""
    return prod(shape) * bits // 8 if is_contiguous(shape, strides) else 0


def views_in(tensor: Tensor) -> Iterator[StridedTensor]:
    """The views of records that a tensor is made of."""
    if isinstance(tensor, StridedTensor):
        yield tensor
    for part in tensor._parts():
        yield from views_in(part)


def without_repeats(tensor: Tensor) -> Tensor:
    """The tensor with each axis of stride 0 cut to length 1."""
    if not isinstance(tensor, StridedTensor) or not tensor.size or 0 not in tensor.strides:
        return tensor
    shape = tuple(n if s else 1 for n, s in zip(tensor.shape, tensor.strides, strict=True))
    return tensor._view(shape, tensor.strides, tensor.offset)
