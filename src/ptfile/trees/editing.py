"""Edits the entries of one node in place, whatever kind of container or object it is."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

from ptfile.errors import UnsupportedError
from ptfile.pickling import configs
from ptfile.pickling.opaque import Opaque, attribute_dicts
from ptfile.tensors.base import Tensor
from ptfile.text import quoted
from ptfile.trees.children import BRANCH, Edge, Route, children, extras, kind_of
from ptfile.wording import option

REMOVED = object()  # in place of an entry's new value


def has_entries(node: object) -> bool:
    return kind_of(node) == BRANCH and not isinstance(node, Tensor)


def editable_edges(node: object) -> tuple[list[Edge], int]:
    """List the entries that can be removed, and how many of them are named children."""
    if configs.has_entries(node):
        is_fixed = isinstance(configs.node_state(node)["_content"], tuple)
        entries = [] if is_fixed else configs.entries(node)
        return entries, len(entries)
    named = list(children(node))
    others = extras(node) if isinstance(node, Opaque) else ()
    return named + [edge for edge in others if edge[0].holder is not None], len(named)


def replace_values(node: Any, edits: list[Edge]) -> Any:
    """Put other values at some of a node's edges. A tuple is replaced, and all else edited."""
    if not edits:
        return node
    if isinstance(node, Opaque) and isinstance(items := node.items_, dict):
        # An attribute dict pickles each entry twice: as an item, and as its state.
        edits = edits + [
            (key._replace(holder=state), value)
            for key, value in edits
            for state in attribute_dicts(node.state_)
            if key.holder is items and key.slot in state and state[key.slot] is items[key.slot]
        ]
    return apply_edits(tuple(node) if isinstance(node, tuple) else node, edits)


def _edit_config(node: Any, edits: list[Edge]) -> Any:
    """Edit an OmegaConf node through its own indexing, which keeps its bookkeeping right."""
    is_list = isinstance(configs.node_state(node)["_content"], list)
    for key, value in reversed(edits):
        if value is REMOVED and not (is_list and key < len(node) - 1):
            del node[key]
        else:
            node[key] = None if value is REMOVED else value
    return node


def apply_edits(node: Any, edits: list[Edge]) -> Any:
    """Replace or remove entries. A list keeps its indexes, so a gap in it is left as None."""
    if configs.has_entries(node):
        return _edit_config(node, edits)
    for key, value in reversed(edits):
        holder, slot = (key.holder, key.slot) if type(key) is Route else (node, key)
        if isinstance(holder, dict):
            if value is REMOVED:
                del holder[slot]
            else:
                holder[slot] = value
        elif isinstance(holder, Opaque):
            if value is REMOVED:
                value = {"args_": (), "kwargs_": {}}.get(slot)
            setattr(holder, slot, value)
        elif isinstance(holder, list | deque):
            _set_in_sequence(holder, slot, value)
    in_tuple = [(key, value) for key, value in edits if type(getattr(key, "holder", node)) is tuple]
    if not in_tuple:
        return node
    is_call = isinstance(node, Opaque)
    items = list(node.args_ if is_call else node)
    for key, value in reversed(in_tuple):
        if is_call and value is REMOVED:  # a call needs all of its arguments
            value = None
        _set_in_sequence(items, key.slot if type(key) is Route else key, value)
    if not is_call:
        return tuple(items)
    node.args_ = tuple(items)
    return node


def _set_in_sequence(items: list[object] | deque[object], index: int, value: object) -> None:
    if value is REMOVED and index == len(items) - 1:
        items.pop()
    else:
        items[index] = None if value is REMOVED else value


def move_entries(node: Any, moves: list[tuple[object, str | None]], path: str) -> Any:
    """Give some of a node's entries new labels, and remove those whose label is None.

    A list closes up. A tuple is replaced, and any other node is edited.
    """
    holders: dict[int, tuple[Any, dict[Any, str | None]]] = {}
    for key, label in moves:
        holder, slot = (key.holder, key.slot) if type(key) is Route else (node, key)
        holders.setdefault(id(holder), (holder, {}))[1][slot] = label
    is_script = isinstance(node, Opaque) and node._members_ is not None
    for holder, labels in holders.values():
        if isinstance(holder, dict) and not is_script:
            _move_keys(holder, labels)
        elif type(holder) in (list, deque) or (holder is node and type(node) is tuple):
            items = [item for index, item in enumerate(holder) if labels.get(index, "") is not None]
            if type(holder) is tuple:
                return tuple(items)
            holder.clear()
            holder.extend(items)
        else:
            raise UnsupportedError(
                f"the entries of {quoted(path or '(root)')} cannot be renumbered in the object "
                f"that holds them; convert it with {option('objects', 'plain')}"
            )
    # A ParameterList keeps its length apart from its entries.
    state = node.state_ if isinstance(node, Opaque) else None
    if isinstance(state, dict) and "_parameters" in state and type(state.get("_size")) is int:
        state["_size"] -= sum(label is None for _, label in moves)
    return node


def _move_keys(holder: dict[Any, Any], labels: Mapping[Any, str | None]) -> None:
    entries = list(holder.items())
    holder.clear()
    for key, value in entries:
        if key not in labels:
            holder[key] = value
        elif (label := labels[key]) is not None:
            holder[label if isinstance(key, str) or not label.isdecimal() else int(label)] = value
