"""Compares all but the tensors' elements: plain values, attributes and metadata."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ptfile import budget
from ptfile.limits import Allowance, Limits
from ptfile.operations.diff.report import ValueDifference
from ptfile.operations.show import DEEPEST_JSON
from ptfile.pickling.opaque import name_of
from ptfile.reports import strict
from ptfile.tensors.base import Tensor
from ptfile.tensors.quantized import QuantizedTensor
from ptfile.trees.differences import MOST_REPEATS, PlainValues
from ptfile.trees.pairing import Mismatch
from ptfile.trees.patterns import Filters

Trees = tuple[dict[str, Any], dict[str, Any]]


def compare_values(
    trees: tuple[object, object],
    mismatches: list[Mismatch],
    limits: Limits,
    filters: Filters,
    select: Callable[[int, Mapping[str, Any]], Mapping[str, Any]],
) -> Iterator[ValueDifference]:
    """Yield the values that differ between two trees, and then the `mismatches` not yet named.

    `select` gives the wanted entries of side 0 or 1, under the names by which they are paired.
    """
    values = PlainValues(*trees, limits, by_every_name=bool(filters))
    work = budget.walk_allowance(limits)
    old, new = select(0, values.sides[0]), select(1, values.sides[1])
    hidden = dict(select(0, {mismatch.name: mismatch for mismatch in mismatches}))
    for name in {**old, **new}:
        a, b = old.get(name), new.get(name)
        change = "added" if name not in old else "removed" if name not in new else "changed"
        if change != "changed" or values.fingerprints.of(a) != values.fingerprints.of(b):
            hidden.pop(name, None)
            sides = (_to_json(side, values.steps, work) for side in (a, b))
            yield ValueDifference(name, change, *sides)
    for name, mismatch in hidden.items():
        yield ValueDifference(name, "changed", mismatch.a, mismatch.b)


def _to_json(value: object, steps: Allowance, work: Allowance) -> Any:
    """Convert a value to JSON data, cutting short what lies too deep or is repeated too often."""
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


def collect_attributes(
    old: Mapping[str, Tensor], new: Mapping[str, Tensor], *, is_exact: bool
) -> Trees:
    """Collect what paired tensors have besides their elements, as a tree for each side.

    Attributes and a subclass count only if both tensors have them, as a sanitised copy has neither.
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


def collect_metadata(a: Mapping[str, Any], b: Mapping[str, Any]) -> Trees:
    """Return each side's metadata as a tree. Both are empty unless both files have some."""
    # A writer sets "format" unasked, so that a file and its copy may differ in it.
    a, b = ({key: text for key, text in side.items() if key != "format"} for side in (a, b))
    return ({"__metadata__": dict(a)}, {"__metadata__": dict(b)}) if a and b else ({}, {})
