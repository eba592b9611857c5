"""Lays two trees side by side, to find what their plain forms would hide: classes, units and keys.

A plain value against an object is no finding here, since it may be that object's sanitised copy.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from ptfile import budget
from ptfile.dtypes import DType
from ptfile.limits import Limits
from ptfile.pickling.opaque import Opaque, name_of
from ptfile.rebuild.values import Size, is_instance, torch_value_text
from ptfile.tensors.base import Tensor
from ptfile.text import shorten
from ptfile.trees.children import BRANCH, LEAF, VALUE, children, is_module, kind_of, label_of
from ptfile.trees.differences import Fingerprints
from ptfile.trees.names import Survey, Trail, is_state_dict, trail_name
from ptfile.trees.patterns import Filters
from ptfile.trees.plain import Simplifier

_SCALARS = {type(None), bool, int, float, complex, str, bytes}
_PLAIN = {*_SCALARS, bytearray, list, tuple, set, Size}
_Pair = tuple[object, Any, Any]  # a label, and what each side has under it


class Mismatch(NamedTuple):
    name: str
    a: str
    b: str


class Pairing:
    """It edits both trees, whose tensors must not have been named yet.

    Entries under object keys are named by position. If that would pair different keys, such keys
    are replaced by text that spells them.
    """

    def __init__(self, a: object, b: object, limits: Limits, filters: Filters) -> None:
        self.mismatches: list[Mismatch] = []
        self._limits, self._filters, self._fingerprints = limits, filters, Fingerprints()
        self._surveys = Survey(a, limits), Survey(b, limits)
        self._steps = max(self._surveys, key=lambda survey: survey.most_names).steps(
            price=budget.LINK
        )
        self._work = self._surveys[0].work
        self._spellings: dict[Hashable, str] = {}
        self._uses: Counter[str] = Counter()
        self._respelled: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}
        self._is_misaligned = False
        self._walk(a, b)
        if self._is_misaligned:
            for mapping, entries in self._respelled.values():
                mapping.clear()
                for key, value in entries.items():
                    mapping[key] = value

    def _walk(self, first: object, second: object) -> None:
        pending: list[tuple[Trail, Any, Any]] = [(None, first, second)]
        seen: set[tuple[int, int, bool]] = set()
        while pending:
            trail, a, b = pending.pop()
            self._work.spend(budget.NODE)
            if LEAF in (kind_of(a), kind_of(b)) or is_module(a) or is_module(b):
                continue
            old, new = _stored_as(a), _stored_as(b)
            if {type(a), type(b)} == {list, tuple} and not self._holds_tensor(a):
                old, new = type(a).__name__, type(b).__name__
            if old and new and old != new:
                self.mismatches.append(Mismatch(trail_name(trail), old, new))
            if kind_of(a) == kind_of(b) == BRANCH:
                # A visit by a path that is filtered out does not stand for one that is wanted.
                is_wanted = not self._filters or self._filters.passes(trail_name(trail))
                if (id(a), id(b), is_wanted) not in seen:
                    seen.add((id(a), id(b), is_wanted))
                    pending += [((trail, key), x, y) for key, x, y in self._pairs(a, b, trail)][
                        ::-1
                    ]

    def _holds_tensor(self, node: object) -> bool:
        return id(node) in self._surveys[0].leads_to_tensor

    def _pairs(self, a: Any, b: Any, trail: Trail) -> Iterator[_Pair]:
        if any(is_state_dict(node) or _is_flat_list(node) for node in (a, b)):
            return
        (old, old_rest), (new, new_rest) = _parts(a), _parts(b)
        self._steps.spend(len(old) + len(old_rest) + len(new) + len(new_rest))
        if any(map(_is_object_key, old)) and any(map(_is_object_key, new)):
            spelled = self._spelled(old), self._spelled(new)
            kinds = [list(map(type, keys)) for keys in (old, new)]
            if list(spelled[0]) != list(spelled[1]) or kinds[0] != kinds[1]:
                self._is_misaligned = True
            old, new = spelled
        for key, value in old.items():
            if key in new:
                if type(value) not in _SCALARS:
                    yield key, value, new[key]
            elif kind_of(value) == VALUE and (twin := _twin_key(key, new, old)) is not None:
                name = trail_name((trail, key))
                self.mismatches.append(Mismatch(name, f"key {key!r}", f"key {twin!r}"))
        for label, value in old_rest.items():
            if label in new_rest:
                yield label, value, new_rest[label]

    def _spelled(self, mapping: dict[Any, Any]) -> dict[Any, Any]:
        if id(mapping) not in self._respelled:
            keys, known = list(filter(_is_object_key, mapping)), len(self._fingerprints)
            forms = iter(Simplifier(keys, self._limits).result)
            repeats: Counter[Hashable] = Counter()
            entries = {}
            for key, value in mapping.items():
                if _is_object_key(key):
                    form = next(forms)
                    identity = _classes(key), self._fingerprints.of(form)
                    repeats[identity] += 1
                    key = self._spelling((identity, repeats[identity]), key, form)
                entries[key] = value
            self._steps.spend(len(self._fingerprints) - known)
            self._respelled[id(mapping)] = mapping, entries
        return self._respelled[id(mapping)][1]

    def _spelling(self, identity: Hashable, key: object, form: object) -> str:
        if identity not in self._spellings:
            inside = "..." if kind_of(form) != VALUE else shorten(repr(form), 60)
            text = f"{shorten(name_of(key).rpartition('.')[2], 60)}({inside})"
            self._uses[text] += 1
            count = self._uses[text]
            self._spellings[identity] = text if count == 1 else f"{text}#{count}"
        return self._spellings[identity]


def _is_flat_list(node: Any) -> bool:
    return type(node) in (list, tuple) and _SCALARS.issuperset(map(type, node))


def _parts(node: object) -> tuple[dict[Any, Any], dict[str, Any]]:
    """A node's entries by key, and its other children by label."""
    if isinstance(node, dict):
        return node, {}
    if isinstance(node, Opaque):
        if node.class_.startswith("omegaconf."):  # it stands for its values alone
            return {}, {}
        if isinstance(node.items_, dict):
            rest = {r.label: child for r, child in children(node) if r.holder is not node.items_}
            return node.items_, rest
    return {}, {label_of(key): child for key, child in children(node)}


def _twin_key(key: object, other: Mapping[Any, Any], own: Mapping[Any, Any]) -> int | str | None:
    """The key that spells the same name on the other side: 1 for "1", and the reverse."""
    twin: int | str | None = None
    if type(key) is int and key.bit_length() < 64:
        twin = str(key)
    elif type(key) is str and len(key) < 19 and key.isdecimal() and str(int(key)) == key:
        twin = int(key)
    return twin if twin in other and twin not in own else None


def _is_object_key(key: object) -> bool:
    if type(key) is tuple:
        return any(map(_is_object_key, key))
    return isinstance(key, Opaque) or is_instance(type(key), "enum", "Enum")


def _classes(key: object) -> Hashable:
    return tuple(map(_classes, key)) if type(key) is tuple else _stored_as(key)


def _stored_as(value: Any) -> str | None:
    """An object's class, with whatever else its plain form drops; None for a plain value."""
    kind = type(value)
    if isinstance(value, Opaque):
        return None if torch_value_text(value) else name_of(value)
    if kind in _PLAIN or isinstance(value, Mapping | DType | Tensor) or kind.__module__ == "torch":
        return None
    if is_instance(kind, "pathlib", "PurePath"):
        return "pathlib.PurePath"
    if is_instance(kind, "datetime", "timedelta"):
        return repr(value)
    if is_instance(kind, "numpy", "ndarray") or is_instance(kind, "numpy", "generic"):
        dtype = value.dtype
        text = f"numpy {dtype.kind if dtype.kind in 'SU' else dtype.newbyteorder('=')}"
        if dtype.char in "gG":  # wider than a Python float
            return f"{text} {value.tolist()!r}"
        return text if value.size else f"{text} {list(value.shape)}"
    return f"{kind.__module__}.{kind.__qualname__}"
