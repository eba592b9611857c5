"""The steps of a map: the value that each takes, and what it makes of a list of tensors."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ptfile import lazy
from ptfile.dtypes import TORCH_DTYPES
from ptfile.editing.maps.document import Step
from ptfile.errors import UsageError
from ptfile.tensors.base import Tensor
from ptfile.text import quoted

_INTEGER = re.compile("-?[0-9]{1,18}")
PLAIN_DTYPES = [name for name, dtype in TORCH_DTYPES.items() if dtype.kind not in "qp"]


def is_integer(value: object) -> bool:
    return type(value) is int and abs(value) < 1 << 63


def _is_integers(value: object) -> bool:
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


class Value(NamedTuple):
    fits: Callable[[Any], bool]
    description: str


_AXIS = Value(is_integer, "an axis, such as 0")
VALUES = {
    "permute": Value(_is_integers, "a list of axes, such as [1, 0]"),
    "reshape": Value(_is_integers, "a list of lengths, such as [12, 64, -1]"),
    "slice": Value(lambda text: _index(text) is not None, 'an index as text, such as ":, 0:64"'),
    "cast": Value(PLAIN_DTYPES.__contains__, 'a dtype, such as "float16"'),
    "concat": _AXIS,
    "stack": _AXIS,
    "split": Value(
        lambda value: value > 0 if is_integer(value) else _is_integers(value) and bool(value),
        "a number of equal parts, or a list of sizes",
    ),
    "unstack": _AXIS,
}
# What NumPy and torch call some of them.
SYNONYMS = {
    "transpose": "permute", "T": "permute", "t": "permute", "swapaxes": "permute",
    "view": "reshape", "flatten": "reshape", "squeeze": "reshape", "unsqueeze": "reshape",
    "cat": "concat", "concatenate": "concat", "chunk": "split", "unbind": "unstack",
    "narrow": "slice", "astype": "cast", "dtype": "cast",
}  # fmt: skip


def pieces(step: Step, tensor: Tensor) -> int:
    """How many tensors a step makes of this one."""
    if step.verb == "split":
        return int(step.value) if is_integer(step.value) else len(step.value)
    if step.verb == "unstack" and -tensor.ndim <= step.value < tensor.ndim:
        return tensor.shape[int(step.value)]
    return 1


def performed(step: Step, tensors: list[Tensor]) -> list[Tensor]:
    """Apply a step that moves values. A cast is left to the draft, which counts what it loses."""
    if step.verb == "concat":
        return [lazy.concat(tensors, step.value)]
    if step.verb == "stack":
        return [lazy.stack(tensors, step.value)]
    if step.verb == "split":
        return [part for tensor in tensors for part in lazy.split(tensor, step.value, step.axis)]
    if step.verb == "unstack":
        return [part for tensor in tensors for part in _unstacked(tensor, step.value)]
    if step.verb == "slice":
        return [_sliced(tensor, step.value) for tensor in tensors]
    function = lazy.permute if step.verb == "permute" else lazy.reshape
    return [function(tensor, step.value) for tensor in tensors]


def _unstacked(tensor: Tensor, axis: int) -> list[Tensor]:
    if not -tensor.ndim <= axis < tensor.ndim or not tensor.shape[axis]:
        raise UsageError(f"{tensor!r} has nothing along axis {axis}")
    before = (slice(None),) * (axis % tensor.ndim)
    return [lazy.slice(tensor, (*before, at)) for at in range(tensor.shape[axis])]


def _sliced(tensor: Tensor, text: str) -> Tensor:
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
