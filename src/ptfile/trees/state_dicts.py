"""Renames the keys of a state dict, and keeps its `_metadata` true."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from ptfile.errors import UsageError
from ptfile.text import quoted

DEEPEST_MODULE = 64


def rename_keys(holder: dict[Any, Any], names: dict[str, str], file: str) -> None:
    """Rename keys where they stand. A state dict's `_metadata` follows its modules."""
    sources: dict[str, str] = {}
    for key in holder:
        new = names.get(key, key)
        if sources.setdefault(new, key) is not key:
            both = f"{quoted(str(sources[new]))} and {quoted(str(key))}"
            raise UsageError(f"the names {both} collide: both would be {quoted(new)}", file=file)
    entries = [(new, holder[old]) for new, old in sources.items()]
    holder.clear()
    for key, value in entries:
        holder[key] = value
    if (versions := module_versions(holder)) is not None:
        vars(holder)["_metadata"] = _moved_versions(versions, names)


def module_versions(node: object) -> dict[Any, Any] | None:
    """Return a state dict's `_metadata`, from which each layer learns its layout."""
    versions = vars(node).get("_metadata") if type(node) is OrderedDict else None
    return versions if isinstance(versions, dict) else None


def _moved_versions(versions: dict[Any, Any], names: dict[str, str]) -> OrderedDict[Any, Any]:
    """A module goes where its entries went; one without any, where the module above it went."""
    owners = [(old.rpartition(".")[0], new.rpartition(".")[0]) for old, new in names.items()]
    above = [pair for old, new in dict.fromkeys(owners) for pair in _moves_above(old, new)]
    targets = dict(above + owners)
    result: OrderedDict[Any, Any] = OrderedDict()
    followers: dict[Any, Any] = {}
    for path, entry in versions.items():
        if path not in targets:
            new = _following(path, targets) if type(path) is str else path
            (result if new == path else followers)[new] = entry
    result.update(followers)
    result.update((new, versions[old]) for old, new in above + owners if old in versions)
    return result


def _moves_above(old: str, new: str) -> Iterator[tuple[str, str]]:
    """The modules above one that moved, matched from the end, up to where the two paths agree."""
    for _ in range(DEEPEST_MODULE):
        if not new or old.startswith(f"{new}."):
            return
        old, new = old.rpartition(".")[0], new.rpartition(".")[0]
        if not old or f"{new}.".startswith(f"{old}."):
            return
        yield old, new


def _following(path: str, targets: dict[str, str]) -> str:
    parent = path
    for _ in range(DEEPEST_MODULE):
        parent = parent.rpartition(".")[0]
        if not parent:
            break
        if parent in targets:
            return (targets[parent] + path[len(parent) :]).removeprefix(".")
    return path
