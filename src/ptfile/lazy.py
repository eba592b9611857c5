"""Tensors that are worked out from others as they are read, so that a model is edited unloaded.

Each function takes tensors or arrays, checks shapes and dtypes at once, and reads nothing.
"""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from math import isfinite, prod
from typing import Any

from ptfile.dtypes import plain_dtype
from ptfile.errors import UnsupportedError, UsageError
from ptfile.losses import Accepted
from ptfile.tensors.adapters import as_tensor
from ptfile.tensors.arithmetic import Called, Product, WeightedSum, cast_strictly, choose_precision
from ptfile.tensors.base import MOST_AXES, Shape, Tensor
from ptfile.tensors.chunked import concatenated
from ptfile.tensors.computed import PermutedTensor
from ptfile.tensors.structural import SlicedTensor, reshaped
from ptfile.trees.children import LEAF, kind_of

__all__ = [
    "call",
    "cast",
    "concat",
    "matmul",
    "permute",
    "reshape",
    "slice",
    "split",
    "stack",
    "weighted_sum",
]


def slice(tensor: object, index: object) -> Tensor:
    """The part that NumPy's basic indexing takes: integers, slices, `...` and None.

    >>> lazy.slice(np.arange(6).reshape(2, 3), np.s_[1, ::-1]).numpy()
    array([5, 4, 3])
    """
    inner, entries = _operand(tensor), index if isinstance(index, tuple) else (index,)
    unnamed = inner.ndim - sum(entry is not None and entry is not ... for entry in entries)
    gaps = [place for place, entry in enumerate(entries) if entry is ...]
    if unnamed < 0 or len(gaps) > 1:
        raise UsageError(f"the index has too many entries for {inner!r}")
    gap = gaps[0] if gaps else len(entries)
    spans: list[range] = []
    shape = []
    for entry in (*entries[:gap], *[builtins.slice(None)] * unnamed, *entries[gap + 1 :]):
        if entry is None:
            shape.append(1)
            continue
        try:
            taken = range(inner.shape[len(spans)])[entry]
        except (TypeError, ValueError, IndexError):
            taken = None
        if taken is None or isinstance(entry, bool):
            raise UsageError(
                f"{entry!r:.60} is no slice of axis {len(spans)} of {inner!r}, nor an integer within it"
            )
        if isinstance(taken, range):
            shape.append(len(taken))
        spans.append(taken if isinstance(taken, range) else range(taken, taken + 1))
    return reshaped(SlicedTensor(inner, tuple(spans)), _shape(shape))


def split(tensor: object, count_or_sizes: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """That many equal parts, or parts of those sizes.

    >>> [part.shape for part in lazy.split(np.ones((6, 2)), [4, 1, 1])]
    [(4, 2), (1, 2), (1, 2)]
    """
    inner = _operand(tensor)
    axis = _axis(axis, inner.ndim)
    length, sizes = inner.shape[axis], _integers(count_or_sizes, "the count or sizes")
    if not isinstance(count_or_sizes, Iterable):
        if sizes[0] < 1 or length % sizes[0]:
            raise UsageError(f"axis {axis} of {inner!r} has no {sizes[0]} equal parts")
        sizes = (length // sizes[0],) * sizes[0]
    if sum(sizes) != length or min(sizes, default=0) < 0:
        raise UsageError(f"the sizes {list(sizes)} do not make up axis {axis} of {inner!r}")
    before = (builtins.slice(None),) * axis
    edges = pairwise(accumulate(sizes, initial=0))
    return [slice(inner, (*before, builtins.slice(*ends))) for ends in edges]


def permute(tensor: object, axes: Sequence[int]) -> Tensor:
    """The axes in this order, as `np.transpose` gives them.

    >>> lazy.permute(np.ones((2, 3, 4)), (2, 0, 1)).shape
    (4, 2, 3)
    """
    inner = _operand(tensor)
    order = tuple(_axis(axis, inner.ndim) for axis in _integers(axes, "the axes"))
    if sorted(order) != list(range(inner.ndim)):
        raise UsageError(f"{list(order)} is no order of the axes of {inner!r}")
    return PermutedTensor(inner, order)


def reshape(tensor: object, shape: int | Sequence[int]) -> Tensor:
    """The same elements in C order. One length may be -1.

    >>> lazy.reshape(np.ones((2, 6)), (4, -1)).shape
    (4, 3)
    """
    inner, asked = _operand(tensor), _integers(shape, "the shape")
    lengths, known = asked, prod(n for n in asked if n != -1)
    if asked.count(-1) == 1 and known:
        lengths = tuple(inner.size // known if n == -1 else n for n in asked)
    if prod(lengths) != inner.size or min(lengths, default=0) < 0:
        raise UsageError(f"{inner!r} cannot take the shape {list(asked)}")
    return reshaped(inner, _shape(lengths))


def concat(tensors: Iterable[object], axis: int = 0) -> Tensor:
    """Tensors of one dtype, joined on an axis that they have.

    >>> lazy.concat([np.ones((2, 3)), np.ones((1, 3))]).shape
    (3, 3)
    """
    parts = _operands(tensors)
    axis = _axis(axis, parts[0].ndim)
    _require_alike(parts, "dtype", lambda part: part.dtype)
    _require_alike(
        parts,
        f"shape but for axis {axis}",
        lambda part: (part.ndim, part.shape[:axis], part.shape[axis + 1 :]),
    )
    return concatenated(parts, axis)


def stack(tensors: Iterable[object], axis: int = 0) -> Tensor:
    """Tensors of one dtype and shape, joined on a new axis.

    >>> lazy.stack([np.ones(3), np.ones(3)], axis=1).shape
    (3, 2)
    """
    parts = _operands(tensors)
    _require_alike(parts, "shape", lambda part: part.shape)
    shape = parts[0].shape
    axis = _axis(axis, len(shape) + 1)
    return concat([reshape(part, (*shape[:axis], 1, *shape[axis:])) for part in parts], axis)


def cast(tensor: object, dtype: object, *, accept: str | Iterable[str] | None = None) -> Tensor:
    """The values in another real type, rounded as torch rounds them.

    Reading refuses a value that the type cannot hold. For a floating type, `accept="overflow"`
    allows it.

    >>> lazy.cast(np.ones(2), "bfloat16")
    <Tensor bfloat16[2]>
    """
    inner, new = _operand(tensor), plain_dtype(dtype)
    if inner.dtype is not new and "c" in (inner.dtype.kind, new.kind):
        raise UsageError(f"{inner!r} cannot be cast to {new}; use lazy.call for complex numbers")
    return cast_strictly(inner, new, Accepted(accept), "lazy.cast")


def weighted_sum(tensors: Iterable[object], weights: Iterable[float]) -> Tensor:
    """The sum of each tensor times its weight, in order; in float32, or float64 if a tensor is.

    >>> lazy.weighted_sum([np.ones(2), np.arange(2)], [0.5, 2]).numpy()
    array([0.5, 2.5])
    """
    parts = _operands(tensors)
    _require_alike(parts, "shape", lambda part: part.shape)
    try:
        factors = tuple(map(float, weights))
    except (TypeError, ValueError):
        raise UsageError("the weights must be a list of numbers") from None
    if len(factors) != len(parts) or not all(map(isfinite, factors)):
        raise UsageError(f"{len(parts)} tensors need as many finite weights, not {list(factors)}")
    return WeightedSum(parts, factors, choose_precision(parts))


def matmul(a: object, b: object) -> Tensor:
    """The product of two matrices, summed in order; in float32, or float64 if one of them is.

    It is meant for a short inner axis, such as an adapter's rank.

    >>> lazy.matmul(np.ones((4, 2), "f2"), np.ones((2, 3), "f2"))
    <Tensor float32[4, 3]>
    """
    left, right = parts = _operands([a, b])
    if left.ndim != 2 or right.ndim != 2 or left.shape[1] != right.shape[0]:
        raise UsageError(f"{left!r} and {right!r} are not matrices that can be multiplied")
    if choose_precision(parts).kind == "c":
        raise UsageError(f"{left!r} times {right!r} is not real; use lazy.call for complex numbers")
    return Product(left, right, choose_precision(parts))


def call(
    function: Callable[..., Any], *tensors: object, shape: Sequence[int], dtype: object
) -> Tensor:
    """What a function makes of the tensors as whole arrays. It runs when the result is read.

    Its result must have this shape and dtype.

    >>> lazy.call(np.sort, np.array([2.0, 1.0]), shape=(2,), dtype="float64").numpy()
    array([1., 2.])
    """
    if not callable(function):
        raise UsageError(f"lazy.call takes a function first, not a {type(function).__name__}")
    return Called(function, list(map(_operand, tensors)), plain_dtype(dtype), _shape(shape))


def _operand(value: object) -> Tensor:
    if kind_of(value) != LEAF and not isinstance(value, Tensor):
        raise UsageError(f"a {type(value).__name__} is no tensor or array of numbers")
    tensor = as_tensor(value)
    if tensor.layout != "strided" or tensor.dtype.kind in "qp":
        problem = f"{tensor!r} is not dense with plain values"
        raise tensor._blame(UnsupportedError(f"{problem}; use .to_dense() or .dequantize() first"))
    if tensor._is_meta:
        raise tensor._blame(UnsupportedError(f"{tensor!r} has a shape, and no values"))
    return tensor


def _operands(values: Iterable[object]) -> list[Tensor]:
    is_list = isinstance(values, Iterable) and kind_of(values) != LEAF
    if not is_list or not (parts := list(map(_operand, values))):
        raise UsageError("a list of one or more tensors is needed")
    return parts


def _require_alike(parts: list[Tensor], what: str, key: Callable[[Tensor], object]) -> None:
    for index, part in enumerate(parts):
        if key(part) != key(parts[0]):
            raise UsageError(
                f"the tensors must have one {what}: the first is {parts[0]!r}, "
                f"and the one at {index} is {part!r}"
            )


def _integers(values: Any, what: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values if isinstance(values, Iterable) else [values]))
    except TypeError:
        raise UsageError(f"{what} must be whole numbers, not {values!r:.60}") from None


def _shape(values: object) -> Shape:
    shape = _integers(values, "the shape")
    if min(shape, default=0) < 0 or len(shape) > MOST_AXES:
        raise UsageError(f"{list(shape)} is no shape")
    return shape


def _axis(axis: int, ndim: int) -> int:
    (axis,) = _integers([axis], "axes")
    if not -ndim <= axis < ndim:
        raise UsageError(f"there is no axis {axis} among {ndim}")
    return axis % ndim
