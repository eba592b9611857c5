"""The steps of a map: the value that each takes, and what it makes of a list of tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from math import isfinite, prod
from typing import Any, NamedTuple, TypeAlias

from ptfile import lazy
from ptfile.dtypes import TORCH_DTYPES
from ptfile.editing.maps import formulas
from ptfile.editing.maps.document import Step
from ptfile.errors import UsageError
from ptfile.tensors.base import Tensor
from ptfile.text import quoted

MOST_PADDING = 1 << 28  # elements; a few bytes of a map must not fill a disk
_INTEGER = re.compile("-?[0-9]{1,18}")
PLAIN_DTYPES = [name for name, dtype in TORCH_DTYPES.items() if dtype.kind not in "qp"]


def is_integer(value: object) -> bool:
    return type(value) is int and abs(value) < 1 << 63


def is_integers(value: object) -> bool:
    return isinstance(value, list | tuple) and all(map(is_integer, value))


def _index(text: object) -> tuple[object, ...] | None:
    """What stands between NumPy's brackets. None if it is no such text."""
    if not isinstance(text, str):
        return None
    entries: list[object] = []
    for entry in text.split(","):
        fields = [field.strip() for field in entry.split(":")]
        if fields == ["..."]:
            entries.append(...)
        elif (
            fields != [""]
            and len(fields) <= 3
            and all(map(_INTEGER.fullmatch, filter(None, fields)))
        ):
            numbers = [int(field) if field else None for field in fields]
            entries.append(slice(*numbers) if len(numbers) > 1 else numbers[0])
        else:
            return None
    return tuple(entries)


def is_number(value: Any) -> bool:
    return is_integer(value) or (isinstance(value, float) and isfinite(value))


def _is_eps(value: Any) -> bool:
    return is_number(value) and value >= 0


def _is_parts(value: Any) -> bool:
    return value > 0 if is_integer(value) else is_integers(value) and bool(value)


def _unstack(tensor: Tensor, axis: int) -> list[Tensor]:
    if not -tensor.ndim <= axis < tensor.ndim or not tensor.shape[axis]:
        raise UsageError(f"{tensor!r} has nothing along axis {axis}")
    before = (slice(None),) * (axis % tensor.ndim)
    return [lazy.slice(tensor, (*before, at)) for at in range(tensor.shape[axis])]


def _slice(tensor: Tensor, text: str) -> Tensor:
    """NumPy cuts a slice short at the end of its axis, which would hide a map for another model."""
    index = _index(text) or ()
    result = lazy.slice(tensor, index)
    gap = index.index(...) if ... in index else len(index)
    for at, entry in enumerate(index):
        if isinstance(entry, slice):
            length = tensor.shape[at if at < gap else at - len(index)]
            if max(abs(entry.start or 0), abs(entry.stop or 0)) > length:
                raise UsageError(f"{quoted(text)} reaches beyond {tensor!r}")
    return result


def _flip(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    flipped = {axis % tensor.ndim for axis in axes if -tensor.ndim <= axis < tensor.ndim}
    if len(flipped) != len(axes):
        raise UsageError(f"{list(axes)} are not different axes of {tensor!r}")
    index = (slice(None, None, -1 if axis in flipped else 1) for axis in range(tensor.ndim))
    return lazy.slice(tensor, tuple(index))


def _reorder(step: Step, tensors: list[Tensor]) -> list[Tensor]:
    cut = (lazy.split(tensor, len(step.value), step.axis) for tensor in tensors)
    return [lazy.concat([parts[at] for at in step.value], step.axis) for parts in cut]


def _pad(step: Step, tensors: list[Tensor]) -> list[Tensor]:
    padded = []
    for tensor in tensors:
        before, after = (_make_zeros(tensor, step.axis, count) for count in step.value)
        padded.append(lazy.concat([before, tensor, after], step.axis))
    return padded


def _make_zeros(like: Tensor, axis: int, count: int) -> Tensor:
    """Make zeros of a tensor's dtype and shape, but for `count` indexes along one axis."""
    import numpy as np

    if not -like.ndim <= axis < like.ndim:
        raise UsageError(f"{like!r} has no axis {axis}")
    shape = [count if at == axis % like.ndim else n for at, n in enumerate(like.shape)]
    if max(count, prod(shape)) > MOST_PADDING:
        raise UsageError(f"it would add more than {MOST_PADDING:,} zeros to {like!r}")
    return lazy.cast(np.broadcast_to(np.float32(0), shape), like.dtype.name)


def _is_padding(value: Any) -> bool:
    return is_integers(value) and len(value) == 2 and min(value) >= 0


def _is_order(value: Any) -> bool:
    return is_integers(value) and bool(value) and sorted(value) == list(range(len(value)))


_Perform: TypeAlias = Callable[[Step, list[Tensor]], list[Tensor]]


def _on_each(function: Callable[[Tensor, Any], Tensor]) -> _Perform:
    return lambda step, tensors: [function(tensor, step.value) for tensor in tensors]


def _on_all(function: Callable[[list[Tensor], Any], Tensor]) -> _Perform:
    return lambda step, tensors: [function(tensors, step.value)]


class Verb(NamedTuple):
    """A kind of step."""

    perform: _Perform
    fits: Callable[[Any], bool]  # whether a value in the JSON is one that it takes
    description: str  # of such a value
    combines: bool = False  # it makes one tensor of all, and does not work on each
    calculates: bool = False  # it takes floating tensors, and leaves its result unrounded
    has_axis: bool = False


_AXIS, _AXES = "an axis, such as 0", "a list of axes, such as [1, 0]"
_NUMBER, _EPS = "a number, such as 0.5", "the norm's eps, such as 1e-5"
_formula = partial(Verb, calculates=True)
VERBS = {
    "permute": Verb(_on_each(lazy.permute), is_integers, _AXES),
    "reshape": Verb(_on_each(lazy.reshape), is_integers, "a list of lengths, such as [12, 64, -1]"),
    "slice": Verb(
        _on_each(_slice), lambda text: bool(_index(text)), 'an index as text, such as ":, 0:64"'
    ),
    "cast": Verb(_on_each(lazy.cast), PLAIN_DTYPES.__contains__, 'a dtype, such as "float16"'),
    "concat": Verb(_on_all(lazy.concat), is_integer, _AXIS, combines=True),
    "stack": Verb(_on_all(lazy.stack), is_integer, _AXIS, combines=True),
    "split": Verb(
        lambda step, tensors: [p for t in tensors for p in lazy.split(t, step.value, step.axis)],
        _is_parts,
        "a number of equal parts, or a list of sizes",
        has_axis=True,
    ),
    "unstack": Verb(
        lambda step, tensors: [p for t in tensors for p in _unstack(t, step.value)],
        is_integer,
        _AXIS,
    ),
    "flip": Verb(_on_each(_flip), is_integers, _AXES),
    "reorder": Verb(_reorder, _is_order, "an order of parts, such as [1, 0, 2]", has_axis=True),
    "pad": Verb(_pad, _is_padding, "the zeros before and after, such as [0, 64]", has_axis=True),
    "scale": _formula(formulas.scale, is_number, _NUMBER),
    "offset": _formula(formulas.offset, is_number, _NUMBER),
    "exp": _formula(formulas.exponentiate, lambda value: value is True, "true"),
    "sum": _formula(formulas.add_up, lambda value: value is True, "true", combines=True),
    "fold_weight": _formula(formulas.fold_weight, _is_eps, _EPS, combines=True, has_axis=True),
    "fold_bias": _formula(formulas.fold_bias, _is_eps, _EPS, combines=True),
    "weight_norm": _formula(
        formulas.remove_weight_norm,
        lambda dim: dim is None or is_integer(dim),
        "torch's dim, such as 0 or null",
        combines=True,
    ),
}
# What NumPy and torch call some of them.
SYNONYMS = {
    "transpose": "permute", "T": "permute", "t": "permute", "swapaxes": "permute",
    "view": "reshape", "flatten": "reshape", "squeeze": "reshape", "unsqueeze": "reshape",
    "cat": "concat", "concatenate": "concat", "chunk": "split", "unbind": "unstack",
    "narrow": "slice", "astype": "cast", "dtype": "cast",
    "mul": "scale", "multiply": "scale", "add": "offset", "reverse": "flip",
}  # fmt: skip


def pieces(step: Step, tensor: Tensor) -> int:
    """How many tensors a step makes of this one."""
    if step.verb == "split":
        return int(step.value) if is_integer(step.value) else len(step.value)
    if step.verb == "unstack" and -tensor.ndim <= step.value < tensor.ndim:
        return tensor.shape[int(step.value)]
    return 1


def performed(step: Step, tensors: list[Tensor]) -> list[Tensor]:
    """Apply a step to a list of tensors."""
    return VERBS[step.verb].perform(step, tensors)
