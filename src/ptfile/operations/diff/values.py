"""The part of `diff` that is not about tensors' elements: values, attributes and metadata."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ptfile import budget
from ptfile.limits import Allowance, Limits
from ptfile.operations.show import DEEPEST_JSON
from ptfile.pickling.opaque import name_of
from ptfile.reports import strict
from ptfile.tensors.base import Tensor
from ptfile.tensors.quantized import QuantizedTensor
from ptfile.trees.differences import MOST_REPEATS, PlainValues
from ptfile.trees.pairing import Mismatch
from ptfile.trees.patterns import Filters

Trees = tuple[dict[str, Any], dict[str, Any]]


class ValueChanges(NamedTuple):
    name: str
    change: str
    a: Any
    b: Any


def changed_values(
    trees: tuple[object, object],
    mismatches: list[Mismatch],
    limits: Limits,
    filters: Filters,
    chosen: Callable[[int, Mapping[str, Any]], Mapping[str, Any]],
) -> Iterator[ValueChanges]:
    """`chosen` gives the wanted entries of side 0 or 1, under the names by which they pair."""
    values = PlainValues(*trees, limits, by_every_name=bool(filters))
    work = budget.walk_allowance(limits)
    old, new = chosen(0, values.sides[0]), chosen(1, values.sides[1])
    hidden = dict(chosen(0, {mismatch.name: mismatch for mismatch in mismatches}))
    for name in {**old, **new}:
        a, b = old.get(name), new.get(name)
        change = "added" if name not in old else "removed" if name not in new else "changed"
        if change != "changed" or values.fingerprints.of(a) != values.fingerprints.of(b):
            hidden.pop(name, None)
            yield ValueChanges(
                name, change, _as_json(a, values.steps, work), _as_json(b, values.steps, work)
            )
    for name, mismatch in hidden.items():
        yield ValueChanges(name, "changed", mismatch.a, mismatch.b)


def _as_json(value: object, steps: Allowance, work: Allowance) -> Any:
    """What lies too deep, or is shared and has been spelled often enough, is cut short."""
    seen: set[int] = set()
    repeats = 0

    def cut(node: object, room: int) -> object:
        nonlocal repeats
        if not isinstance(node, dict | list | tuple):
            return node
        if not room:
            return "..."
        if id(node) in seen:
            repeats += 1 + len(node)
            if repeats > MOST_REPEATS:
                return "..."
            steps.spend(1 + len(node))
        seen.add(id(node))
        if isinstance(node, dict):
            return {key: cut(item, room - 1) for key, item in node.items()}
        return [cut(item, room - 1) for item in node]

    return strict(cut(value, DEEPEST_JSON), work)


def carried(old: Mapping[str, Tensor], new: Mapping[str, Tensor], *, is_exact: bool) -> Trees:
    """What paired tensors have besides their elements, as two trees.

    Attributes and a subclass count only if both have them, as a sanitised copy has neither.
    """
    trees: Trees = ({}, {})
    for name, a in old.items():
        if (b := new.get(name)) is None:
            continue
        for tree, tensor in zip(trees, (a, b), strict=True):
            held: dict[str, Any] = {}
            if a._form.state and b._form.state:
                held.update(tensor.attributes or {"state_": tensor._form.state})
            if a._form.subclass is not None and b._form.subclass is not None:
                held["class_"] = name_of(tensor._form.subclass)
            if is_exact and isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor):
                held["axis"] = tensor.axis
                if tensor.axis is None:
                    held.update(scale=tensor.scale, zero_point=tensor.zero_point)
            if held:
                tree[name] = held
    return trees


def metadata_of(a: Mapping[str, Any], b: Mapping[str, Any]) -> Trees:
    """As two trees, which are empty unless both files have some."""
    # A writer sets "format" unasked, so that a file and its copy may differ in it.
    a, b = ({key: text for key, text in side.items() if key != "format"} for side in (a, b))
    return ({"__metadata__": dict(a)}, {"__metadata__": dict(b)}) if a and b else ({}, {})
