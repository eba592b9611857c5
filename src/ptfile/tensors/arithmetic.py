"""Tensors whose values are calculated from others'. None depends on the boxes it is read in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ptfile.dtypes import FLOAT32, FLOAT64, TORCH_DTYPES, DType, from_numpy, numpy_dtype
from ptfile.errors import UsageError
from ptfile.losses import Accepted, Loss
from ptfile.tensors.base import (
    Array,
    Box,
    Cast,
    Cost,
    Shape,
    StorageOrder,
    Tensor,
    box_shape,
    box_slices,
    c_order,
    whole,
)
from ptfile.tensors.computed import CastTensor, Losses
from ptfile.tensors.grains import boxes

if TYPE_CHECKING:
    from ptfile.kernels.sums import Sum
    from ptfile.sources.reader import Reader

INNER_STEP = 1 << 18  # elements of a factor that a product works on at once
KEPT_FACTOR = 1 << 21  # elements; a pass reads a factor of up to this many only once
# The types to advise after an overflow, and the largest value of each.
_WIDE_TYPES = (("bfloat16", 3.38e38), ("float32", 3.4028234663852886e38))


class CheckedCast(CastTensor):
    """A cast to any real type, which refuses the values that an integer type cannot hold."""

    __slots__ = ()

    def _read(self, box: Box, reader: Reader) -> Array:
        import numpy as np

        from ptfile.kernels.casts import numbers

        if self.dtype.kind in "fc" or self.dtype is self.inner.dtype:
            return super()._read(box, reader)
        values = np.asarray(numbers(self.inner._borrow(box, reader), self.inner.dtype))
        if self.dtype.kind != "b" and values.size:
            room = np.iinfo(numpy_dtype(self.dtype))
            for end in (values.min().item(), values.max().item()):
                if not room.min - 1 < end < room.max + 1:
                    raise UsageError(f"it holds {end}, which {self.dtype} cannot")
        return values.astype(numpy_dtype(self.dtype))


def cast_strictly(tensor: Tensor, dtype: DType, accepted: Accepted, call: str) -> Tensor:
    """Make a cast whose reading refuses an overflow, unless `call` was told to accept it."""
    tally = None if "overflow" in accepted else partial(refuse_overflow, f"in {call}, ask for {{}}")
    cast = CheckedCast(tensor, dtype, tally)
    cast.requires_grad = False
    return cast


def refuse_overflow(advice: str, cast: Tensor, _: Box, losses: Losses) -> None:
    if overflow := describe_overflow(losses, cast.dtype, advice):
        Accepted().require(overflow)


def describe_overflow(losses: Losses, dtype: DType, advice: str) -> Loss | None:
    """Describe a cast's overflow, if any. `advice` has `{}` for a type that holds the values."""
    if not (losses.too_large or losses.infinite):
        return None
    wider = next((name for name, most in _WIDE_TYPES if losses.largest <= most), "float64")
    problem = "too large for {}" if losses.too_large else "infinite, which {} cannot hold"
    advice = advice.format("complex128" if dtype.kind == "c" else wider)
    return Loss("overflow", f"some values are {problem.format(dtype)}", advice)


class _Calculated(Tensor):
    __slots__ = ("_inputs",)

    def __init__(self, inputs: Sequence[Tensor], dtype: DType, shape: Shape) -> None:
        super().__init__(dtype, shape)
        self._inputs = tuple(inputs)

    def _parts(self) -> tuple[Tensor, ...]:
        return self._inputs

    def _storage_orders(self) -> list[StorageOrder]:
        return [c_order(self.shape)]


def choose_precision(operands: Sequence[Tensor]) -> DType:
    """Choose the type to calculate in: float32, unless an operand is wider or complex."""
    names = {operand.dtype.name for operand in operands}
    is_double = "float64" in names or "complex128" in names
    if any(operand.dtype.kind == "c" for operand in operands):
        return TORCH_DTYPES["complex128" if is_double else "complex64"]
    return FLOAT64 if is_double else FLOAT32


def add_boxes(
    terms: Iterable[tuple[Tensor, float]], box: Box, reader: Reader, precision: DType, dtype: DType
) -> Sum:
    """Sum the weighted values of a box in order, and cast the total to `dtype`."""
    from ptfile.kernels.sums import Values, add_up

    read = ((Values(t._borrow(box, reader).reshape(-1), t.dtype), weight) for t, weight in terms)
    total = add_up(read, precision, dtype)
    return total._replace(values=total.values.reshape(box_shape(box)))


class Summation(_Calculated):
    """Each of its elements is made from that element of each input."""

    __slots__ = ()

    def _storage_orders(self) -> list[StorageOrder]:
        """Those of an input that is not in C order, if there is one, as it is the costliest."""
        for grains in (part._storage_orders() for part in self._inputs):
            if any(list(grain.axes) != sorted(grain.axes) for grain in grains):
                return grains
        return super()._storage_orders()

    def _cost(self) -> Cost:
        held = sum(part.dtype.itemsize for part in self._inputs[: self._count_held()])
        return Cost(max(held, super()._cost().item_bytes))

    def _count_held(self) -> int:
        """Count the inputs whose values are in memory at once."""
        from ptfile.kernels.sums import MOST_HELD

        return MOST_HELD


class WeightedSum(Summation):
    __slots__ = ("_weights",)

    def __init__(self, inputs: Sequence[Tensor], weights: Sequence[float], dtype: DType) -> None:
        super().__init__(inputs, dtype, inputs[0].shape)
        self._weights = tuple(weights)

    def _read(self, box: Box, reader: Reader) -> Array:
        return self._read_cast(box, reader, self.dtype)[0]

    def _read_cast(self, box: Box, reader: Reader, dtype: DType) -> Cast:
        terms = zip(self._inputs, self._weights, strict=True)
        return add_boxes(terms, box, reader, self.dtype, dtype)[:3]

    def _identity(self) -> object:
        weights = tuple(weight.hex() for weight in self._weights)
        return WeightedSum, tuple(part._identity() for part in self._inputs), weights


class Product(_Calculated):
    __slots__ = ()
    _has_cheap_rows = True
    _outgrows_parts = True

    def __init__(self, left: Tensor, right: Tensor, dtype: DType) -> None:
        super().__init__((left, right), dtype, (left.shape[0], right.shape[1]))

    def _read(self, box: Box, reader: Reader) -> Array:
        import numpy as np

        from ptfile.kernels.casts import multiply

        (rows, columns), length = box, self._inputs[1].shape[0]
        total = np.zeros(box_shape(box), numpy_dtype(self.dtype))
        step = max(INNER_STEP // max(*total.shape, 1), 1)
        for start in range(0, length if total.size else 0, step):
            inner = range(start, min(start + step, length))
            left = self._factor(0, (rows, inner), reader)
            multiply(total, left, self._factor(1, (inner, columns), reader))
        return total

    def _factor(self, side: int, box: Box, reader: Reader) -> Array:
        from ptfile.kernels.casts import cast

        tensor = self._inputs[side]

        def read(part: Box) -> Array:
            return cast(tensor._borrow(part, reader), tensor.dtype, self.dtype)[0]

        if reader.kept is None or tensor.size > KEPT_FACTOR:
            return read(box)
        kept = reader.kept.get(self, side, partial(read, whole(tensor.shape)))
        values: Array = kept[box_slices(box)]
        return values

    def _cost(self) -> Cost:
        return Cost(self.dtype.itemsize)

    def _identity(self) -> object:
        return Product, tuple(part._identity() for part in self._inputs)


class Kronecker(_Calculated):
    """A grid of copies of the right matrix, each times an element of the left one."""

    __slots__ = ()
    _outgrows_parts = True
    _has_cheap_rows = True

    def __init__(self, left: Tensor, right: Tensor) -> None:
        dtype = FLOAT64 if FLOAT64 in (left.dtype, right.dtype) else FLOAT32
        shape = len(left) * len(right), left.shape[1] * right.shape[1]
        super().__init__((left, right), dtype, shape)

    def _factor(self, side: int, box: Box, reader: Reader) -> Array:
        from ptfile.kernels.casts import cast

        tensor = self._inputs[side]
        return cast(tensor._borrow(box, reader), tensor.dtype, self.dtype)[0]

    def _identity(self) -> object:
        return type(self), tuple(part._identity() for part in self._inputs)

    def _read(self, box: Box, reader: Reader) -> Array:
        import numpy as np

        (rows, columns), (height, width) = box, self._inputs[1].shape
        values = np.empty(box_shape(box), numpy_dtype(self.dtype))
        if not values.size:
            return values
        outer, inner = np.divmod(np.array(columns), width)
        wanted, done = range(outer[0], outer[-1] + 1), 0
        while done < len(rows):
            block, start = divmod(rows[done], height)
            own = range(start, height, rows.step)[: len(rows) - done]
            left = self._factor(0, (range(block, block + 1), wanted), reader)[:, outer - outer[0]]
            right = self._factor(1, (own, range(width)), reader)[:, inner]
            with np.errstate(all="ignore"):
                np.multiply(left, right, out=values[done : done + len(own)])
            done += len(own)
        return values


class RescaledToNorm(_Calculated):
    """Each slice along an axis, scaled to the Euclidean norm that `norms` gives it."""

    __slots__ = ("_axis",)

    def __init__(self, inner: Tensor, norms: Tensor, axis: int) -> None:
        super().__init__((inner, norms), inner.dtype, inner.shape)
        self._axis = axis

    def _read(self, box: Box, reader: Reader) -> Array:
        import numpy as np

        if reader.kept is None:
            factors = self._factors(box[self._axis], reader)
        else:
            work_out = partial(self._factors, range(self.shape[self._axis]), reader)
            factors = reader.kept.get(self, 0, work_out)[box_slices(box)[self._axis]]
        values = self._inputs[0]._read(box, reader)
        with np.errstate(all="ignore"):
            values *= factors.reshape(-1, *[1] * (self.ndim - self._axis - 1))
        return values

    def _identity(self) -> object:
        return RescaledToNorm, tuple(part._identity() for part in self._inputs), self._axis

    def _factors(self, span: range, reader: Reader) -> Array:
        """Work out the factors of the slices in a span."""
        import numpy as np

        from ptfile.kernels.casts import numbers

        (inner, norms), axis = self._inputs, self._axis
        squares, others = np.zeros(len(span)), tuple({*range(self.ndim)} - {axis})
        with np.errstate(all="ignore"):
            for box in boxes((*self.shape[:axis], len(span), *self.shape[axis + 1 :]), INNER_STEP):
                place = (*box[:axis], span[box_slices(box)[axis]], *box[axis + 1 :])
                squared = np.square(inner._borrow(place, reader), dtype=np.float64)
                squares[box_slices(box)[axis]] += squared.sum(others)
            wanted = numbers(norms._borrow(whole(norms.shape), reader), norms.dtype).reshape(-1)
            factors: Array = (wanted[list(span)] / np.sqrt(squares)).astype(numpy_dtype(self.dtype))
        if not squares.all():
            raise UsageError(
                "DoRA divides by the norm of a slice of it that is all zero, which gives NaN",
                advice="give the base that the adapter was trained on",
                tensor=self._name,
            )
        return factors


class Called(_Calculated):
    """A pass keeps the function's result while it is on this tensor."""

    __slots__ = ("_function",)
    _outgrows_parts = True

    def __init__(
        self, function: Callable[..., Any], inputs: Sequence[Tensor], dtype: DType, shape: Shape
    ) -> None:
        super().__init__(inputs, dtype, shape)
        self._function = function

    def _read(self, box: Box, reader: Reader) -> Array:
        if reader.kept is None or box == whole(self.shape):
            result = self._result(reader)
        else:
            result = reader.kept.get(self, 0, partial(self._result, reader))
        part: Array = result[box_slices(box)]
        return part.astype(part.dtype if part.dtype.isnative else part.dtype.name, order="C")

    def _result(self, reader: Reader) -> Array:
        import numpy as np

        arrays = [part._array(whole(part.shape), reader) for part in self._inputs]
        result = np.asarray(self._function(*arrays))
        if (from_numpy(result.dtype), result.shape) != (self.dtype, self.shape):
            found = f"{result.dtype}{list(result.shape)}"
            raise UsageError(f"the function gave {found}, and lazy.call was promised {self!r}")
        return result
