"""Tensors whose values are worked out from another's as they are read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ptfile.dtypes import DTYPES, DType
from ptfile.errors import Error
from ptfile.sources.records import Record
from ptfile.tensors.base import (
    Array,
    Box,
    Cast,
    Cost,
    RowStep,
    Shape,
    StorageOrder,
    Tensor,
    box_shape,
    box_slices,
    c_strides,
    is_contiguous,
)
from ptfile.tensors.strided import StridedTensor

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader

LONGEST_RUN = 1 << 20  # elements that are read at once, where few of them are wanted


class Computed(Tensor):
    """A subclass says in `_parameters` what it does. If it forgets, it equals no other."""

    __slots__ = ("inner",)

    def __init__(self, inner: Tensor, dtype: DType, shape: Shape) -> None:
        super().__init__(dtype, shape, inner.device, inner.requires_grad)
        self.inner, self._name = inner, inner._name

    def _parts(self) -> Sequence[Tensor]:
        return (self.inner,)

    def _identity(self) -> object:
        return type(self), self.inner._identity(), self.dtype.name, self.shape, self._parameters()

    def _parameters(self) -> object:
        return id(self)


class ByteSwapped(Computed):
    """Each number with its bytes reversed, so that writing it gives big-endian data."""

    __slots__ = ()

    def __init__(self, inner: Tensor) -> None:
        super().__init__(inner, inner.dtype, inner.shape)

    def _read(self, box: Box, reader: Reader) -> Array:
        from ptfile.kernels.arrays import swap_bytes

        values = self.inner._read(box, reader)
        swap_bytes(values, self.dtype)
        return values

    def _parameters(self) -> None:
        return None


class Losses(NamedTuple):
    """Counts of the values that a cast could not keep."""

    too_large: int
    too_small: int
    infinite: int
    largest: float  # the largest finite magnitude, if any value is too large


Tally: TypeAlias = Callable[[Tensor, Box, Losses], object]


class CastTensor(Computed):
    """`tally` is told of the cast, and of each box that lost values in it."""

    __slots__ = ("_tally",)

    def __init__(self, inner: Tensor, dtype: DType, tally: Tally | None = None) -> None:
        super().__init__(inner, dtype, inner.shape)
        self._tally = tally

    def _read(self, box: Box, reader: Reader) -> Array:
        from ptfile.kernels.casts import cast, largest_finite, lost_infinities

        inner = self.inner
        if fused := inner._read_cast(box, reader, self.dtype):
            result, overflows, underflows = fused
            values = inner._borrow(box, reader) if overflows and self._tally else result
        else:
            values = (inner._read if inner.dtype is self.dtype else inner._borrow)(box, reader)
            result, overflows, underflows = cast(values, inner.dtype, self.dtype)
        if self._tally and (overflows or underflows):
            infinite = lost_infinities(values, inner.dtype, self.dtype) if overflows else 0
            largest = largest_finite(values, inner.dtype) if overflows else 0
            self._tally(self, box, Losses(overflows - infinite, underflows, infinite, largest))
        return result

    def _row_step(self) -> RowStep | None:
        old, new = self.inner.dtype, self.dtype
        return (_cast_rows, old.name, new.name) if old.kind == new.kind == "f" else None

    # These three say what the defaults would, in a third of the time.

    def _fault(self) -> Error | None:
        return self.inner._fault()

    def _is_remote(self) -> bool:
        return self.inner._is_remote()

    def _records(self, *, opened_only: bool = False) -> Iterator[Record]:
        return self.inner._records(opened_only=opened_only)

    def _cost(self) -> Cost:
        # Never less than 2 bytes, since the codes and their words are held too.
        return (
            Cost(max(self.dtype.itemsize, 2))
            if self.inner._cost().casts_in_runs
            else super()._cost()
        )

    def _parameters(self) -> None:
        return None


def _cast_rows(old: str, new: str, rows: Array) -> Array | None:
    from ptfile.kernels.casts import cast

    result, overflows, underflows = cast(rows, DTYPES[old], DTYPES[new])
    return None if overflows or underflows else result


class PermutedTensor(Computed):
    __slots__ = ("_axes",)

    def __init__(self, inner: Tensor, axes: Shape) -> None:
        super().__init__(inner, inner.dtype, tuple(inner.shape[axis] for axis in axes))
        self._axes = axes

    def _read(self, box: Box, reader: Reader) -> Array:
        from ptfile.kernels.arrays import bits_of, copy_across, new_array

        inner = self.inner
        if isinstance(inner, StridedTensor):  # saves a copy
            strides = tuple(inner.strides[axis] for axis in self._axes)
            return inner._view(self.shape, strides, inner.offset)._read(box, reader)
        back = [self._axes.index(axis) for axis in range(self.ndim)]
        values = inner._borrow(tuple(box[axis] for axis in back), reader)
        out = new_array(box_shape(box), self.dtype)
        copy_across(bits_of(values), bits_of(out).transpose(back))
        return out

    def _parameters(self) -> Shape:
        return self._axes

    def _storage_orders(self) -> list[StorageOrder]:
        return [
            grain._replace(
                box=tuple(grain.box[axis] for axis in self._axes),
                axes=tuple(map(self._axes.index, grain.axes)),
            )
            for grain in self.inner._storage_orders()
        ]


class ReshapedTensor(Computed):
    """A one-axis tensor given a shape, in C order."""

    __slots__ = ()

    def __init__(self, flat: Tensor, shape: Shape) -> None:
        super().__init__(flat, flat.dtype, shape)

    def _parameters(self) -> None:
        return None

    def _flat_box(self, box: Box) -> Box | None:
        """Find the box of the flat tensor that has the same elements, if they are one run of it."""
        strides = c_strides(self.shape)
        steps = tuple(wanted.step * stride for wanted, stride in zip(box, strides, strict=True))
        if not is_contiguous(box_shape(box), steps):
            return None
        start = sum(wanted.start * stride for wanted, stride in zip(box, strides, strict=True))
        return (range(start, start + prod(box_shape(box))),)

    def _stored_at(self, box: Box) -> tuple[Record, int] | None:
        return self.inner._stored_at(run) if (run := self._flat_box(box)) else None

    def _read_cast(self, box: Box, reader: Reader, dtype: DType) -> Cast | None:
        if (run := self._flat_box(box)) and (fused := self.inner._read_cast(run, reader, dtype)):
            return fused[0].reshape(box_shape(box)), *fused[1:]
        return None

    def _cost(self) -> Cost:
        return self.inner._cost()

    def _read(self, box: Box, reader: Reader) -> Array:
        from ptfile.kernels.arrays import new_array

        if 0 in box_shape(box):
            return new_array(box_shape(box), self.dtype)
        # Leading axes of one index and whole rows of the next are one run of the flat data.
        axis = next((a for a, wanted in enumerate(box) if len(wanted) > 1), self.ndim)
        strides = c_strides(self.shape)
        leading = box[: axis + 1]
        start = sum(wanted[0] * strides[a] for a, wanted in enumerate(leading))
        rows = [wanted[-1] - wanted[0] + 1 for wanted in leading]
        shape = (*rows, *self.shape[axis + 1 :])
        if prod(shape) > max(LONGEST_RUN, 2 * prod(box_shape(box))):  # such as a column
            return self._read_halves(box, axis, reader)
        run = self.inner._read((range(start, start + prod(shape)),), reader).reshape(shape)
        if shape == box_shape(box):
            return run
        inside = [range(0, n, wanted.step) for n, wanted in zip(rows, leading, strict=True)]
        part: Array = run[box_slices((*inside, *box[axis + 1 :]))]
        return part.copy()

    def _read_halves(self, box: Box, axis: int, reader: Reader) -> Array:
        import numpy as np

        middle = len(box[axis]) // 2
        halves = (box[axis][:middle], box[axis][middle:])
        return np.concatenate(
            [self._read((*box[:axis], half, *box[axis + 1 :]), reader) for half in halves], axis
        )
