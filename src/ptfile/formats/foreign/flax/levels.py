"""Flattens a tree into the one dict from which the writer makes levels: each name in it is whole.

So a rename sees what a listing shows, and each dot becomes a level. The containers go as in Flax's
`to_state_dict`: all become dicts, with texts for keys.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ptfile import budget
from ptfile.errors import UnsupportedError
from ptfile.limits import Limits
from ptfile.losses import Accepted, Loss
from ptfile.pickling.opaque import name_of
from ptfile.recursion import Recursion, unwind
from ptfile.tensors.nested import NestedTensor
from ptfile.text import listing, quoted
from ptfile.trees.children import LEAF, Edges, children, kind_of, label_of
from ptfile.trees.names import ROOT_NAME, Names, Trail, check_depth, trail_name
from ptfile.trees.plain import Simplification, Simplifier

_CONTAINERS = (Mapping, list, tuple, NestedTensor)
_SCALARS = (type(None), bool, int, float, complex, str, bytes, bytearray)


def flatten(
    names: Names, limits: Limits, simplify: bool, accepted: Accepted
) -> tuple[Any, list[Simplification]]:
    """Give each tensor its whole name. A part without tensors is one entry, and keeps its keys.

    `simplify` gives a plain form to what torch takes as it is, such as a set or a device. Any
    other object is left for the writer to refuse.
    """
    flattener, root = _Flattener(names, limits, simplify), names.root
    if isinstance(root, NestedTensor) or kind_of(root) == LEAF:
        root = {ROOT_NAME: root}
    elif not isinstance(root, _CONTAINERS):
        raise UnsupportedError(f"the tree is only the {name_of(root)}; put it in a dict")
    unwind(flattener.add(root, "", None))
    if flattener.dotted:
        problem = f"the dots in the keys of {listing(flattener.dotted, 3)} would become levels too"
        accepted.require(Loss("guess", problem, "use the zip format"))
    return flattener.entries, flattener.changes


class _Flattener:
    def __init__(self, names: Names, limits: Limits, simplify: bool) -> None:
        self.entries: dict[str, Any] = {}
        self.changes: list[Simplification] = []
        self.dotted: list[str] = []  # containers whose own keys have dots
        self._limits, self._simplify, self._survey = limits, simplify, names.survey
        self._steps = names.survey.steps(price=budget.LINK)
        self._above: set[int] = set()
        self._repeats: dict[str, int] = {}

    def add(self, node: object, prefix: str, trail: Trail) -> Recursion:
        for label, child in self._enter(node, trail):
            name, place = prefix + label, (trail, label)
            self._survey.work.spend(budget.NAME + len(name) // budget.HELD_BYTES)
            if isinstance(child, _CONTAINERS) and id(child) in self._survey.leads_to_tensor:
                self.dotted += [name] * ("." in label)
                yield self.add(child, name + ".", place)
            elif kind_of(child) == LEAF:
                self.entries[self._unused(name)] = child
            elif name in self.entries:
                raise _spelled_twice(name)
            else:
                self.entries[name] = yield self._value(child, place)
        self._above.remove(id(node))

    def _unused(self, name: str) -> str:
        """Return the name, or for a second tensor of that name the one that listings show."""
        if name in self.entries and kind_of(self.entries[name]) != LEAF:
            raise _spelled_twice(name)
        unused = name
        while unused in self.entries:
            self._repeats[name] = self._repeats.get(name, 1) + 1
            unused = f"{name}#{self._repeats[name]}"
        return unused

    def _value(self, value: Any, trail: Trail) -> Recursion:
        if self._simplify and not isinstance(value, (*_SCALARS, *_CONTAINERS)):
            plainer = Simplifier(value, self._limits, work=self._survey.work)
            path, value = trail_name(trail), plainer.result
            self.changes += [done._replace(path=path) for done in plainer.changes[-1:]]
        if isinstance(value, str | bytes | bytearray):  # what is shared is written each time
            self._survey.work.spend(len(value) // budget.HELD_BYTES)
        if not isinstance(value, _CONTAINERS):
            return str.__str__(value) if isinstance(value, str) else value
        result: dict[str, Any] = {}
        for label, child in self._enter(value, trail):
            if label in result:
                raise _spelled_twice(trail_name((trail, label)))
            self._survey.work.spend(budget.NAME + len(label) // budget.HELD_BYTES)
            result[label] = yield self._value(child, (trail, label))
        self._above.remove(id(value))
        return result

    def _enter(self, node: object, trail: Trail) -> list[tuple[str, Any]]:
        if id(node) in self._above:
            raise UnsupportedError(
                f"the tree holds itself at {quoted(trail_name(trail))}; use the zip format"
            )
        check_depth(len(self._above), self._limits)
        self._above.add(id(node))
        labelled = [(label_of(key), child) for key, child in _edges(node)]
        self._steps.spend(len(labelled))
        return labelled


def _edges(node: Any) -> Edges:
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return zip(node._fields, node, strict=True)
    return children(node)


def _spelled_twice(name: str) -> UnsupportedError:
    return UnsupportedError(f"two entries would both be {quoted(name)}; use the zip format")
