"""Finding the subtree that a dotted key names."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ptfile.errors import UnknownNameError, UsageError
from ptfile.pickling import configs
from ptfile.text import quoted, suggestion
from ptfile.trees.children import LEAF, Edge, children, extras, kind_of, label_of, steps_of
from ptfile.trees.names import ROOT_NAME
from ptfile.trees.state_dicts import module_versions
from ptfile.wording import option

Key: TypeAlias = str | int | Sequence[object] | None
OpenBytes: TypeAlias = Callable[[bytes], object | None]


def select(tree: object, key: Key, file: str = "", open_bytes: OpenBytes | None = None) -> Any:
    """The subtree at a dotted path, or at a tuple of steps.

    Keys may hold dots themselves, and a prefix of a flat dict's keys selects those entries.
    `open_bytes` gives the tree of a checkpoint that is held as bytes, or None. It is asked when the
    path goes on below such a value; and, if nothing else has the key, about the values beside it.
    """
    if key is None or key in ("", ()):
        return tree
    if not isinstance(key, str | int | tuple | list):
        raise UsageError(f"{option('key')} must be a dotted path or a tuple of steps, not {key!r}")
    if isinstance(key, tuple | list):
        return _follow(tree, tuple(key), file, open_bytes)
    wanted = str(key)
    if wanted == ROOT_NAME and kind_of(tree) == LEAF:
        return tree
    pending, tried, known, by_prefix = [(tree, 0)], set(), [], None
    beside: list[tuple[object, int]] = []
    while pending or (beside and not by_prefix):
        node, done = (pending or beside).pop()
        node = _entered(node, open_bytes)
        rest, under = wanted[done:], {}
        for edge, child in _edges(node):
            label = label_of(edge)
            known.append(wanted[:done] + label[:200])
            if label == rest:
                return child
            if label.startswith(rest + "."):
                under[label[len(rest) + 1 :]] = child
            elif rest.startswith(label + ".") and (id(child), done + len(label)) not in tried:
                tried.add((id(child), done + len(label)))
                pending.append((child, done + len(label) + 1))
            elif open_bytes and type(child) is bytes and (id(child), -1) not in tried:
                tried.add((id(child), -1))  # skorch moves its attributes into such a value
                beside.append((child, done))
        if under and not by_prefix:
            by_prefix = _with_versions(under, node, rest)
    if by_prefix:
        return by_prefix
    from ptfile.trees.quantizers import advise_decoding

    advice = advise_decoding(wanted, known)
    nearest = "" if advice else suggestion(wanted, known)
    raise UnknownNameError(f"no key {quoted(wanted)}{nearest}", advice=advice, file=file)


def _edges(node: object) -> list[Edge]:
    return [*configs.entries(node), *children(node), *extras(node)]


def _entered(node: object, open_bytes: OpenBytes | None) -> object:
    if open_bytes and isinstance(node, bytes | bytearray):
        return open_bytes(bytes(node))
    return node


def _with_versions(entries: dict[str, Any], source: object, prefix: str) -> dict[str, Any]:
    """The entries under a prefix, with their part of a state dict's `_metadata`."""
    if (versions := module_versions(source)) is None:
        return entries
    state = OrderedDict(entries)
    vars(state)["_metadata"] = OrderedDict(
        (path[len(prefix) + 1 :], entry)
        for path, entry in versions.items()
        if type(path) is str and (path == prefix or path.startswith(prefix + "."))
    )
    return state


def _follow(
    node: object, steps: tuple[object, ...], file: str, open_bytes: OpenBytes | None
) -> Any:
    rest = steps
    while rest:
        for edge, child in _edges(_entered(node, open_bytes)):
            own = steps_of(edge)
            if own and rest[: len(own)] == own:
                node, rest = child, rest[len(own) :]
                break
            if rest[0] == label_of(edge):
                node, rest = child, rest[1:]
                break
        else:
            raise UnknownNameError(f"no key {steps!r}: nothing at {rest[0]!r}", file=file)
    return node
