"""`BlockScales` and `RoundedCodes`: the lazy parts of a tensor that is quantized by plain rounding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from ptfile.dtypes import DType
from ptfile.errors import UnsupportedError
from ptfile.tensors.base import (
    Array,
    Box,
    Cost,
    Shape,
    StorageOrder,
    Tensor,
    box_shape,
    box_slices,
    shifted,
    whole,
)
from ptfile.tensors.computed import Computed
from ptfile.tensors.dequantized import KEPT_TERM
from ptfile.tensors.grains import boxes

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader

AT_ONCE = 1 << 18  # values that are searched for their largest
WORKING_BYTES = 8  # for each value


class BlockScales(Computed):
    """A scale for each block of the inner tensor. `choose` makes it of the largest magnitude."""

    __slots__ = ("_choose", "block")

    def __init__(
        self, values: Tensor, block: Shape, dtype: DType, choose: Callable[[Array], Array]
    ) -> None:
        grid = tuple(-(-length // size) for length, size in zip(values.shape, block, strict=True))
        super().__init__(values, dtype, grid)
        self.block, self._choose = block, choose

    def _storage_orders(self) -> list[StorageOrder]:
        return [
            StorageOrder(whole(self.shape), tuple(a for a, n in enumerate(self.shape) if n > 1))
        ]

    def _read(self, box: Box, reader: Reader) -> Array:
        import numpy as np

        if reader.kept is None or self.size > KEPT_TERM:
            hull = tuple(range(wanted.start, wanted.stop) for wanted in box)
            steps = tuple(slice(None, None, wanted.step) for wanted in box)
            return np.ascontiguousarray(self._compute(hull, reader)[steps])
        kept = reader.kept.get(self, 0, partial(self._compute, whole(self.shape), reader))
        scales: Array = kept[box_slices(box)].copy()
        return scales

    def _compute(self, blocks: Box, reader: Reader) -> Array:
        import numpy as np

        from ptfile.kernels.codes import to_float32

        sides = list(zip(blocks, self.block, self.inner.shape, strict=True))
        corner = tuple(wanted.start * size for wanted, size, _ in sides)
        region = tuple(
            min(wanted.stop * size, n) - wanted.start * size for wanted, size, n in sides
        )
        largest = np.zeros(box_shape(blocks), np.float32)
        for piece in boxes(region, AT_ONCE):
            values = self.inner._borrow(shifted(piece, corner), reader)
            found = np.abs(to_float32(values, self.inner.dtype))
            for axis in reversed(range(self.ndim)):
                if (size := self.block[axis]) > 1:
                    starts = np.arange(-(piece[axis].start % size), len(piece[axis]), size)
                    found = np.maximum.reduceat(found, starts.clip(0), axis)
            held = largest[box_slices(_find_blocks(piece, self.block))]
            np.maximum(held, found, out=held)
        if not np.isfinite(largest).all():
            raise UnsupportedError("it holds NaN or an infinity, which no scale fits")
        return self._choose(largest)


class RoundedCodes(Computed):
    """The codes that `round` makes of the values of `scales` and their scales, both float32."""

    __slots__ = ("_round", "_scales")

    def __init__(
        self, scales: BlockScales, dtype: DType, round: Callable[[Array, Array], Array]
    ) -> None:
        super().__init__(scales.inner, dtype, scales.inner.shape)
        self._scales, self._round = scales, round

    def _parts(self) -> Sequence[Tensor]:
        return self.inner, self._scales

    def _cost(self) -> Cost:
        return Cost(WORKING_BYTES)

    def _read(self, box: Box, reader: Reader) -> Array:
        import numpy as np

        from ptfile.kernels.arrays import new_array
        from ptfile.kernels.codes import to_float32

        if 0 in box_shape(box):
            return new_array(box_shape(box), self.dtype)
        block = self._scales.block
        blocks = _find_blocks(box, block)
        scales = to_float32(self._scales._read(blocks, reader), self._scales.dtype)
        for axis in reversed(range(self.ndim)):
            if len(blocks[axis]) > 1:
                indexes = np.arange(box[axis].start, box[axis].stop, box[axis].step)
                scales = scales.take(indexes // block[axis] - blocks[axis].start, axis)
        return self._round(to_float32(self.inner._borrow(box, reader), self.inner.dtype), scales)


def _find_blocks(box: Box, block: Shape) -> Box:
    sides = zip(box, block, strict=True)
    return tuple(range(wanted[0] // size, wanted[-1] // size + 1) for wanted, size in sides)
