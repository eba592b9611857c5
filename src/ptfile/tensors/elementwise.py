"""Tensors that a formula gives element by element, and the norms that a formula may need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from ptfile.dtypes import FLOAT32, FLOAT64, DType, numpy_dtype
from ptfile.errors import UsageError
from ptfile.tensors.arithmetic import INNER_STEP
from ptfile.tensors.base import Array, Box, Cost, Shape, Tensor, box_slices
from ptfile.tensors.computed import Computed
from ptfile.tensors.grains import boxes

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader


def _choose_precision(tensors: Sequence[Tensor]) -> DType:
    return FLOAT64 if any(tensor.dtype is FLOAT64 for tensor in tensors) else FLOAT32


class Elementwise(Computed):
    """`formula(*tensors, *constants)`, in float32, or in float64 if a tensor is.

    The first tensor gives the shape. The others have its lengths, or 1 where they are broadcast.
    """

    __slots__ = ("_constants", "_formula", "_has_cheap_rows", "_tensors")

    def __init__(
        self, formula: Callable[..., Array], tensors: Sequence[Tensor], *constants: float
    ) -> None:
        super().__init__(tensors[0], _choose_precision(tensors), tensors[0].shape)
        self._formula, self._tensors, self._constants = formula, tuple(tensors), constants
        self._has_cheap_rows = all(tensor._has_cheap_rows for tensor in tensors)

    def _parts(self) -> Sequence[Tensor]:
        return self._tensors

    def _parameters(self) -> object:
        others = tuple(tensor._identity() for tensor in self._tensors[1:])
        return self._formula, others, self._constants

    def _cost(self) -> Cost:
        return Cost(super()._cost().item_bytes + 2 * self.dtype.itemsize)

    def _read(self, box: Box, reader: Reader) -> Array:
        import numpy as np

        terms = [self._read_term(tensor, box, reader) for tensor in self._tensors]
        with np.errstate(all="ignore"):
            result = np.asarray(self._formula(*terms, *self._constants), order="C")
        lost = ~np.isfinite(result)
        if lost.any():
            for term in terms:
                lost &= np.isfinite(term)
            if lost.any():
                raise UsageError(
                    "the arithmetic makes NaN or infinity of finite values, as a negative "
                    f"variance, a norm of zero or a result beyond {self.dtype} does"
                )
        return result.astype(numpy_dtype(self.dtype), copy=False)

    def _read_term(self, tensor: Tensor, box: Box, reader: Reader) -> Array:
        import numpy as np

        from ptfile.kernels.casts import numbers

        part = tuple(range(1) if n == 1 else s for n, s in zip(tensor.shape, box, strict=True))
        values = numbers(tensor._borrow(part, reader), tensor.dtype)
        return np.asarray(values, numpy_dtype(self.dtype))


class Norms(Computed):
    """The Euclidean norms of a tensor, taken over the axes on which `shape` has a 1."""

    __slots__ = ()

    def __init__(self, inner: Tensor, shape: Shape) -> None:
        super().__init__(inner, _choose_precision([inner]), shape)

    def _parameters(self) -> None:
        return None

    def _read(self, box: Box, reader: Reader) -> Array:
        compute = partial(self._compute, reader)
        norms = compute() if reader.kept is None else reader.kept.get(self, 0, compute)
        part: Array = norms[box_slices(box)]
        return part.copy()

    def _compute(self, reader: Reader) -> Array:
        import numpy as np

        from ptfile.kernels.casts import numbers

        inner, squares = self.inner, np.zeros(self.shape)
        summed = tuple(axis for axis, length in enumerate(self.shape) if length == 1)
        for box in boxes(inner.shape, INNER_STEP):
            squared = np.square(numbers(inner._borrow(box, reader), inner.dtype), dtype=np.float64)
            place = tuple(range(1) if axis in summed else span for axis, span in enumerate(box))
            squares[box_slices(place)] += squared.sum(summed, keepdims=True)
        return np.asarray(np.sqrt(squares), numpy_dtype(self.dtype))
