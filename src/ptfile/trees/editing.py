"""Removing and renaming parts of a tree in place. A node that is shared is edited once."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any

from ptfile.errors import UsageError
from ptfile.pickling.opaque import Opaque
from ptfile.recursion import Recursion, unwind
from ptfile.tensors.base import Tensor
from ptfile.text import quoted, shorten
from ptfile.trees.children import BRANCH, Route, children, extras, kind_of, label_of
from ptfile.trees.names import ROOT_NAME
from ptfile.trees.patterns import Patterns

_GONE = object()
LONGEST_PATH = 4000


class Pruner:
    """Takes out what `exclude` matches, what `include` does not, and the tensors in `lost`.

    A list keeps its indexes, and so its tensors their names: a gap in it is left as None.
    """

    def __init__(
        self, include: Patterns, exclude: Patterns, lost: Callable[[Tensor], bool]
    ) -> None:
        self._include, self._exclude, self._lost = include, exclude, lost
        self._done: dict[int, tuple[Any, Any]] = {}
        self.paths: list[str] = []

    def prune(self, tree: Any) -> Any:
        if isinstance(tree, Tensor):
            kept = unwind(self._branch({ROOT_NAME: tree}, "", not self._include))
            return {} if kept is _GONE else kept.get(ROOT_NAME, {})
        result = unwind(self._branch(tree, "", not self._include))
        return {} if result is _GONE else result

    def _branch(self, node: Any, prefix: str, is_included: bool) -> Recursion:
        if id(node) in self._done:
            return self._done[id(node)][1]
        self._done[id(node)] = (node, node)
        edits, keeps_any = [], False
        named = list(children(node))
        # A module's other attributes can be excluded, but it needs them whatever is included.
        others = (
            [edge for edge in extras(node) if edge[0].holder is not None]
            if isinstance(node, Opaque)
            else []
        )
        for index, (key, child) in enumerate(named + others):
            path = shorten(prefix + label_of(key), LONGEST_PATH)
            self.paths.append(path)
            wanted = self._include.match(path) or is_included or index >= len(named)
            excluded = self._exclude.match(path)
            result = child
            if isinstance(child, Tensor):
                result = child if wanted and not self._lost(child) else _GONE
            elif kind_of(child) == BRANCH and not (excluded and id(child) in self._done):
                result = _GONE if excluded else (yield self._branch(child, path + ".", wanted))
                if excluded:
                    self._note_matches_under(child, path)
            elif not wanted:
                result = _GONE
            if excluded:
                result = _GONE
            keeps_any = keeps_any or (result is not _GONE and index < len(named))
            if result is not child:
                edits.append((key, result))
        result = _edited(node, edits) if keeps_any or is_included else _GONE
        self._done[id(node)] = (node, result)
        return result

    def _note_matches_under(self, node: Any, path: str) -> None:
        """A pattern whose only matches lie inside an excluded subtree is still no typo."""
        pending, seen = [(node, path)], {id(node)}
        while pending:
            node, path = pending.pop()
            for key, child in children(node):
                inner = shorten(f"{path}.{label_of(key)}", LONGEST_PATH)
                self._include.match(inner)
                self._exclude.match(inner)
                if kind_of(child) == BRANCH and id(child) not in seen:
                    seen.add(id(child))
                    pending.append((child, inner))


def _edited(node: Any, edits: list[tuple[Any, Any]]) -> Any:
    for key, value in reversed(edits):
        holder, slot = (key.holder, key.slot) if type(key) is Route else (node, key)
        if isinstance(holder, dict):
            if value is _GONE:
                del holder[slot]
            else:
                holder[slot] = value
        elif isinstance(holder, Opaque):
            setattr(
                holder, slot, {"args_": (), "kwargs_": {}}.get(slot) if value is _GONE else value
            )
        elif isinstance(holder, list | deque):
            _set_in_sequence(holder, slot, value)
    in_tuple = [(key, value) for key, value in edits if type(getattr(key, "holder", node)) is tuple]
    if not in_tuple:
        return node
    is_call = isinstance(node, Opaque)
    items = list(node.args_ if is_call else node)
    for key, value in reversed(in_tuple):  # a call needs all of its arguments
        _set_in_sequence(
            items, getattr(key, "slot", key), None if is_call and value is _GONE else value
        )
    if not is_call:
        return tuple(items)
    node.args_ = tuple(items)
    return node


def _set_in_sequence(items: Any, index: int, value: Any) -> None:
    if value is _GONE and index == len(items) - 1:
        items.pop()
    else:
        items[index] = None if value is _GONE else value


def tensor_dicts(tree: Any) -> Iterator[dict[Any, Any]]:
    """Each dict that holds a tensor directly."""
    pending, seen, found = [tree], {id(tree)}, set()
    while pending:
        node = pending.pop()
        for key, child in list(children(node)):
            holder = key.holder if type(key) is Route else node
            if isinstance(child, Tensor):
                if isinstance(holder, dict) and id(holder) not in found:
                    found.add(id(holder))
                    yield holder
            elif kind_of(child) == BRANCH and id(child) not in seen:
                seen.add(id(child))
                pending.append(child)


def rename_keys(holder: dict[Any, Any], names: dict[str, str], file: str) -> None:
    """Rename keys where they stand. A state dict's `_metadata` follows its modules."""
    sources: dict[Any, Any] = {}
    for key in holder:
        new = names.get(key, key)
        if sources.setdefault(new, key) is not key:
            both = f"{quoted(str(sources[new]))} and {quoted(str(key))}"
            raise UsageError(f"the names {both} collide: both would be {quoted(new)}", file=file)
    entries = [(new, holder[old]) for new, old in sources.items()]
    holder.clear()
    for key, value in entries:
        holder[key] = value
    metadata = vars(holder).get("_metadata") if type(holder) is OrderedDict else None
    if isinstance(metadata, dict):
        modules = {old.rpartition(".")[0]: new.rpartition(".")[0] for old, new in names.items()}
        kept = {path: entry for path, entry in metadata.items() if path not in modules}
        moved = {new: metadata[old] for old, new in modules.items() if old in metadata}
        vars(holder)["_metadata"] = OrderedDict(kept | moved)
