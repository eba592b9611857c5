"""`Pruner`: takes out of a tree what `include` and `exclude` do not want."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container
from typing import Any

from ptfile import budget
from ptfile.limits import Limits
from ptfile.pickling import configs
from ptfile.pickling.opaque import Opaque
from ptfile.recursion import Recursion, unwind
from ptfile.tensors.base import Tensor
from ptfile.text import shorten
from ptfile.trees.children import BRANCH, VALUE, Route, is_module, kind_of, label_of
from ptfile.trees.editing import REMOVED, apply_edits, editable_edges, has_entries
from ptfile.trees.names import ROOT_NAME, is_state_dict
from ptfile.trees.patterns import Patterns
from ptfile.trees.walking import LONGEST_PATH, MOST_PATHS

_Slot = tuple[int, int]  # a node's id, and the position of a child in it


class Pruner:
    """Takes out what `exclude` matches, what `include` does not, and the tensors in `lost`.

    Every path is judged before anything is removed, since several may lead to one entry. It stays
    if any of them is included. A list keeps its indexes: a gap in it is left as None.
    An object that stays keeps its bookkeeping, unless that is excluded or is in `tensor_holders`.
    """

    def __init__(
        self,
        include: Patterns,
        exclude: Patterns,
        lost: Callable[[Tensor], bool],
        limits: Limits,
        tensor_holders: Container[int],
    ) -> None:
        self._include, self._exclude, self._lost = include, exclude, lost
        self._work = budget.walk_allowance(limits)
        self._tensor_holders = tensor_holders
        self._visits: Counter[int] = Counter()
        self._above: set[int] = set()
        self._wanted: dict[_Slot, str] = {}
        self._excluded: set[_Slot] = set()
        self._done: dict[int, tuple[object, object]] = {}
        self._path_of: dict[_Slot, str] = {}
        self.paths: list[str] = []
        self.removed: list[tuple[str, object]] = []  # by the filters; the topmost entries only

    def prune(self, tree: Any) -> Any:
        if is_state_dict(tree):
            return self._prune_state_dict(tree)
        root = {ROOT_NAME: tree} if isinstance(tree, Tensor) else tree
        unwind(self._judge(root, "", "", not self._include))
        result = unwind(self._pruned(root))
        return result.get(ROOT_NAME, {}) if isinstance(tree, Tensor) else result

    def _prune_state_dict(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Prune a dict of nothing but tensors, in which each entry has just one path."""
        self.paths = [shorten(name, LONGEST_PATH) for name in tensors]
        self._work.spend(budget.NAME * len(tensors) + sum(map(len, self.paths)) // 2)
        takes_all = not self._include
        for name, path in zip(list(tensors), self.paths, strict=True):
            is_wanted = takes_all or self._include.match(path)
            if self._exclude.match(path) or not is_wanted or self._lost(tensors[name]):
                del tensors[name]
        return tensors

    @property
    def also_excluded(self) -> list[str]:
        """Paths that no pattern excludes, but that lead to an entry which one does."""
        return [path for entry, path in self._wanted.items() if entry in self._excluded]

    def _judge(self, node: object, prefix: str, stored: str, is_included: bool) -> Recursion:
        """Returns whether anything under the node is included.

        `stored` is the prefix as `ls` spells it, which differs below an OmegaConf node.
        """
        self._visits[id(node)] += 1
        if id(node) in self._above or self._visits[id(node)] > MOST_PATHS:
            return id(node) not in self._above
        self._above.add(id(node))
        keeps_any, (edges, named) = False, editable_edges(node)
        self._work.spend(budget.NAME * len(edges))
        is_config, bookkeeping = configs.has_entries(node), []
        number, is_parent_module = id(node), is_module(node)
        for index, (key, child) in enumerate(edges):
            entry = (number, index)
            path = alias = shorten(prefix + label_of(key), LONGEST_PATH)
            if is_config or stored != prefix:
                label = _stored_label(key, child) if is_config else label_of(key)
                alias = shorten(stored + label, LONGEST_PATH)
            self._work.spend(len(alias) // 2)
            self.paths.append(path)
            self._path_of.setdefault(entry, path)
            # A module needs its other attributes and all of its layers, whatever is included.
            wanted = _matches(self._include, path, alias) or is_included or index >= named
            is_needed = index >= named or (is_parent_module and is_module(child))
            excluded = _matches(self._exclude, path, alias)
            if has_entries(child):
                wanted = (yield self._judge(child, path + ".", alias + ".", wanted)) or wanted
            if not excluded and (wanted or is_needed):
                self._wanted.setdefault(entry, path)
            elif excluded and not (prefix and _matches(self._exclude, prefix[:-1], stored[:-1])):
                self._excluded.add(entry)
                self._path_of[entry] = path
            elif not excluded and _is_private(node, key) and not self._has_own_tensors(child):
                bookkeeping.append((entry, child, path, alias))
            if wanted and not excluded and index < named:
                keeps_any = True
        for entry, child, path, alias in bookkeeping if keeps_any else ():
            self._wanted.setdefault(entry, path)
            if has_entries(child):
                yield self._judge(child, path + ".", alias + ".", True)
        self._above.remove(id(node))
        return keeps_any

    def _has_own_tensors(self, node: object) -> bool:
        """Those behind a reference back to a parent are the parent's."""
        is_holder = id(node) in self._tensor_holders and id(node) not in self._above
        return is_holder or isinstance(node, Tensor)

    def _pruned(self, node: object) -> Recursion:
        if id(node) not in self._done:
            self._done[id(node)], edits = (node, node), []
            is_judged = self._visits[id(node)] <= MOST_PATHS
            for index, (key, child) in enumerate(editable_edges(node)[0]):
                entry = (id(node), index)
                if entry in self._excluded or (is_judged and entry not in self._wanted):
                    edits.append((key, REMOVED))
                    self.removed.append((self._path_of[entry], child))
                elif isinstance(child, Tensor):
                    if self._lost(child):
                        edits.append((key, REMOVED))
                elif kind_of(child) == BRANCH and (new := (yield self._pruned(child))) is not child:
                    edits.append((key, new))
            self._done[id(node)] = (node, apply_edits(node, edits))
        return self._done[id(node)][1]


def _matches(patterns: Patterns, path: str, alias: str) -> bool:
    by_alias = alias != path and patterns.match(alias)  # asked first, to count as having matched
    return patterns.match(path) or by_alias


def _stored_label(key: object, value: object) -> str:
    is_boxed = kind_of(value) != VALUE and not configs.has_entries(value)
    return f"_content.{label_of(key)}._val" if is_boxed else f"_content.{label_of(key)}"


def _is_private(node: object, key: object) -> bool:
    """Whether it is an argument of the object's constructor, or an attribute such as `_cache`."""
    if not isinstance(node, Opaque) or type(key) is not Route or is_module(node):
        return False
    if key.holder is node.items_ or key.holder is node._appended_:
        return False
    return not isinstance(key.holder, dict) or key.label.startswith("_")
