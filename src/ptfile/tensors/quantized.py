"""Quantized tensors: stored integers, with one scale and zero point or one for each channel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ptfile.dtypes import FLOAT32
from ptfile.errors import CorruptError
from ptfile.float_mode import in_default_float_mode
from ptfile.tensors.base import Array, Box, Cost, Tensor, box_shape, box_slices, whole
from ptfile.tensors.computed import Computed, ReshapedTensor
from ptfile.tensors.strided import PackedTensor

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader


class QuantizedTensor(Tensor):
    """`axis` is None for one scale; otherwise `scale` and `zero_point` are arrays."""

    __slots__ = ("_scale", "_stored", "_zero_point", "axis")
    axis: int | None
    _is_compound = True

    def __init__(self, stored: Tensor, scale: Any, zero_point: Any, axis: int | None) -> None:
        super().__init__(stored.dtype, stored.shape, stored.device)
        if axis is None:
            fits = isinstance(scale, int | float) and isinstance(zero_point, int)
            fits = fits and abs(zero_point) < 1 << 63
        else:
            fits = isinstance(axis, int) and 0 <= axis < stored.ndim
            fits = fits and all(
                isinstance(part, Tensor)
                and part.shape == (stored.shape[axis],)
                and part.dtype.kind in "fiu"
                for part in (scale, zero_point)
            )
        if not fits or stored.dtype.kind != "q":
            raise CorruptError("a quantized tensor's scales or zero points do not fit it")
        self._stored, self.axis = stored, axis
        self._scale: Any = float(scale) if axis is None else scale
        self._zero_point = zero_point

    @property
    def scale(self) -> Any:
        return self._scale if self.axis is None else self._scale.numpy()

    @property
    def zero_point(self) -> Any:
        return self._zero_point if self.axis is None else self._zero_point.numpy()

    @in_default_float_mode
    def dequantize(self) -> Array:
        return Dequantized(self).numpy()

    def _read(self, box: Box, reader: Reader) -> Array:
        return self._stored._read(box, reader)

    def _parts(self) -> list[Tensor]:
        if self.axis is None:
            return [self._stored]
        return [self._stored, self._scale, self._zero_point]

    def _parameters(self) -> object:
        return (self._scale, self._zero_point) if self.axis is None else self.axis

    def _identity(self) -> object:
        return tuple(part._identity() for part in self._parts()), self._parameters()

    def _dense(self) -> Tensor:
        return Dequantized(self)


class Dequantized(Computed):
    __slots__ = ()
    inner: QuantizedTensor

    def __init__(self, inner: QuantizedTensor) -> None:
        super().__init__(inner, FLOAT32, inner.shape)

    def _parameters(self) -> None:
        return None

    def _cost(self) -> Cost:
        return super()._cost()._replace(item_bytes=16)  # its intermediates are float64

    def _read(self, box: Box, reader: Reader) -> Array:
        import numpy as np

        tensor, stored = self.inner, self.inner._stored
        if isinstance(stored, PackedTensor):
            stored = ReshapedTensor(_Unpacked(stored), stored.shape)
        values = stored._read(box, reader)
        with np.errstate(all="ignore"):
            if tensor.axis is None:
                shifted = values.astype(np.float32) - np.float32(tensor._zero_point)
                return np.asarray(shifted * np.float32(tensor._scale), np.float32)
            along = [1] * self.ndim
            along[tensor.axis] = box_shape(box)[tensor.axis]
            scale, zero = (
                part._array(whole(part.shape), reader)[box_slices(box[tensor.axis :][:1])]
                for part in (tensor._scale, tensor._zero_point)
            )
            # torch subtracts in float32. Whole zero points come with float64 scales.
            shifted = values.astype(np.float32) - zero.astype(np.float32).reshape(along)
            precision = np.float32 if tensor._zero_point.dtype.kind == "f" else np.float64
            return np.asarray(shifted * scale.astype(precision).reshape(along), np.float32)


class _Unpacked(Computed):
    """Values of 4 or 2 bits, low bits first, one to a byte and flat."""

    __slots__ = ()

    def __init__(self, packed: PackedTensor) -> None:
        super().__init__(packed.packed, packed.dtype, (packed.size,))

    def _read(self, box: Box, reader: Reader) -> Array:
        import numpy as np

        bits, (wanted,) = self.dtype._bits, box
        first, stop = wanted.start * bits // 8, (wanted.stop * bits + 7) // 8
        data = self.inner._read((range(first, stop),), reader)
        values = (data[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
        unpacked: Array = values.reshape(-1)[wanted.start - first * 8 // bits :][: len(wanted)]
        return unpacked
