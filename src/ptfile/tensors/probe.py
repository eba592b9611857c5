"""`Probe`: a tensor of made-up values, by which it can be told from any other."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING

from ptfile.dtypes import FLOAT32
from ptfile.tensors.base import Array, Box, Cost, Tensor, box_shape, c_strides
from ptfile.tensors.computed import Computed

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader

MOST_LISTED = 4  # elements; random values could be the same in two tensors that are so small
_EXPONENTS = (-1, 0, -2, 1, -3, 2, -4, 3, -5, 4, -6, 5, -7, -8, -9, -10)
# Numbers that float16 and bfloat16 hold exactly, the moderate ones first. None is as round as 1 or a
# LoRA's rank, and the step of 37 keeps neighbours far apart.
_LISTED = [
    (1 + fraction / 128) * 2.0**exponent
    for exponent in _EXPONENTS
    for fraction in ((45 + 37 * at) % 128 for at in range(128))
    if fraction % 8
]


class Probe(Computed):
    """Each element keeps its sign, so a variance stays positive. What is not finite stays as it is.

    A tiny tensor takes the listed numbers from `seed` on. Any other has magnitudes that are a hash
    of `seed` and the element's index, and that are small enough for a layer to keep its input's scale.
    """

    __slots__ = ("_seed",)

    def __init__(self, inner: Tensor, seed: int) -> None:
        super().__init__(inner, FLOAT32, inner.shape)
        self._seed = seed

    def _parameters(self) -> int:
        return self._seed

    def _cost(self) -> Cost:
        return Cost(self.inner._cost().item_bytes + 24)

    def _read(self, box: Box, reader: Reader) -> Array:
        import numpy as np

        from ptfile.kernels.casts import numbers

        indexes = np.zeros(box_shape(box), np.uint64)
        axes = np.ix_(*(np.arange(s.start, s.stop, s.step, dtype=np.uint64) for s in box))
        for axis, stride in zip(axes, c_strides(self.shape), strict=True):
            indexes += axis * np.uint64(stride)
        values = self._make_magnitudes(indexes.reshape(-1)).reshape(indexes.shape)
        old = np.asarray(numbers(self.inner._borrow(box, reader), self.inner.dtype))
        np.negative(values, out=values, where=old < 0)
        np.copyto(values, old, where=~np.isfinite(old))
        return values

    def _make_magnitudes(self, indexes: Array) -> Array:
        import numpy as np

        if self.size <= MOST_LISTED:
            places = [divmod(self._seed + int(index), len(_LISTED)) for index in indexes]
            return np.array([_LISTED[at] * (1 + lap / 1021) for lap, at in places], np.float32)
        # SplitMix64, in which any element of the sequence is found without those before it.
        bits = indexes * np.uint64(0x9E3779B97F4A7C15) + np.uint64(self._seed)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits ^= bits >> np.uint64(shift)
            bits *= np.uint64(factor)
        uniform = (bits >> np.uint64(40)).astype(np.float32) * np.float32(2**-24)
        is_float8 = self.inner.dtype.itemsize == 1  # which has no room for small values
        scale = 1 if is_float8 else max(prod(self.shape[1:]), 1) ** -0.5
        magnitudes: Array = (0.125 + 0.875 * uniform) * np.float32(scale)
        return magnitudes
