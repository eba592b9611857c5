"""The values other than tensors in which two trees differ, by name."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from ptfile.limits import Limits
from ptfile.recursion import Recursion, unwind
from ptfile.trees.children import LEAF, kind_of
from ptfile.trees.names import Survey, Trail, is_state_dict, trail_name
from ptfile.trees.plain import Simplifier

MOST_REPEATS = 10_000  # entries of shared subtrees that are named again under further paths
_ABSENT = object()


class Fingerprints:
    """Numbers that are equal for equal plain values, found in one visit to each shared part.

    For what a `Simplifier` gives. NaN equals NaN, a tuple a list, and any tensor any other.
    """

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[int, tuple[object, int]] = {}  # holds the values, so that ids stay theirs

    def __len__(self) -> int:
        return len(self._known)

    def of(self, value: object) -> int:
        known = self._known.get(id(value))
        number: int = known[1] if known else unwind(self._find(value))
        return number

    def _find(self, value: object) -> Recursion:
        if id(value) in self._known:
            return self._known[id(value)][1]
        form: Hashable
        parts: list[object] = []
        if isinstance(value, dict):
            for key, item in value.items():
                parts.append(((yield self._find(key)), (yield self._find(item))))
            form = dict, frozenset(parts)
        elif isinstance(value, list | tuple):
            for item in value:
                known = self._known.get(id(item))
                parts.append(known[1] if known else (yield self._find(item)))
            form = list, tuple(parts)
        elif kind_of(value) == LEAF:
            form = LEAF
        elif isinstance(value, str | bytes):
            form = type(value), value
        elif isinstance(value, float | complex):
            form = type(value).__name__, repr(value + 0.0)  # the sum drops the sign of a zero
        else:
            form = type(value).__name__, repr(value)  # text, unlike a number, has a salted hash
        number = self._numbers.setdefault(form, len(self._numbers))
        self._known[id(value)] = value, number
        return number


class PlainValues:
    """`sides` has each tree's plain values by name, less the subtrees that are alike in both.

    With `by_every_name`, as filters need it, those are named too, and no difference is left out
    for having been named under another path.
    """

    def __init__(self, a: object, b: object, limits: Limits, *, by_every_name: bool) -> None:
        self.sides: tuple[dict[str, Any], dict[str, Any]] = ({}, {})
        self.fingerprints = Fingerprints()
        if all(type(tree) is dict and is_state_dict(tree) for tree in (a, b)):
            a, b = {}, {}  # they hold no plain value, and a walk would note every name
        trees = [Simplifier(tree, limits).result for tree in (a, b)]
        self._surveys = [Survey(tree, limits) for tree in trees]
        self.steps = max(self._surveys, key=lambda survey: survey.most_names).steps()
        self._walk(trees[0], trees[1], by_every_name)

    def _walk(self, first: object, second: object, by_every_name: bool) -> None:
        pending: list[tuple[Trail, object, object]] = [(None, first, second)]
        seen: set[tuple[int, int]] = set()
        repeats = 0
        while pending:
            trail, a, b = pending.pop()
            is_paired = a is not _ABSENT and b is not _ABSENT
            is_alike = is_paired and self.fingerprints.of(a) == self.fingerprints.of(b)
            if is_alike and not by_every_name:
                continue
            is_repeat = (id(a), id(b)) in seen
            may_skip = is_alike or (is_paired and not by_every_name)
            if is_repeat and may_skip and repeats > MOST_REPEATS:
                continue
            old, new = self._entries(0, a, trail), self._entries(1, b, trail)
            keys = {**old, **new}
            if keys:
                seen.add((id(a), id(b)))
            if is_repeat:
                repeats += len(keys)
            self.steps.spend(len(keys))
            pending += [
                ((trail, key), old.get(key, _ABSENT), new.get(key, _ABSENT))
                for key in reversed(keys)
            ]

    def _entries(self, side: int, node: Any, trail: Trail) -> dict[Any, Any]:
        """What there is to enter in a node. If it is a value instead, it is noted."""
        survey, values = self._surveys[side], self.sides[side]
        if node is _ABSENT or kind_of(node) == LEAF or id(node) in survey.state_dicts:
            return {}
        if isinstance(node, dict) and (node or trail is None):
            return node
        if id(node) in survey.leads_to_tensor:
            return dict(enumerate(node))
        name = trail_name(trail)
        survey.work.spend(len(name) // 2)
        values[name if name not in values else f"{name}#{len(values)}"] = node
        return {}
