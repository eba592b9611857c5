"""The steps that fit a tree to a format: objects become plain data, and nesting becomes names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ptfile.formats.segments import cannot_hold
from ptfile.limits import Limits
from ptfile.pickling.opaque import Opaque, name_of
from ptfile.reports import Change
from ptfile.tensors.base import Tensor
from ptfile.text import byte_size
from ptfile.trees.children import children, label_of
from ptfile.trees.names import ROOT_NAME, Names
from ptfile.trees.plain import Simplifier
from ptfile.trees.tensorless import plain_values
from ptfile.wording import option


class Step(NamedTuple):
    """A tree on its way to a writer, and what the last step did to it."""

    tree: Any
    changes: list[Change]


def sanitised(names: Names, limits: Limits, *, share: bool = True) -> Step:
    """A new tree that `weights_only=True` accepts, with each named tensor under its name."""
    simplifier = Simplifier(names.root, limits, for_torch=True, share=share)
    tree = simplifier.result
    changes = [Change("object", c.path, f"{c.was} became {c.now}") for c in simplifier.changes]
    unnamed = left_unnamed(names)
    if not unnamed and not names.has_all_tensors:
        return Step(tree, changes)
    present = Names(tree, limits).tensors  # an array of objects has become a list, for one
    changes += [change for change in unnamed if change.name not in present]
    added = {name: tensor for name, tensor in names.tensors.items() if name not in present}
    if added and names.has_all_tensors:
        if not isinstance(tree, dict):
            tree = {ROOT_NAME: tree} if isinstance(tree, Tensor) else dict(enumerate(tree))
        tree.update(Simplifier(added, limits, for_torch=True).result)
    return Step(tree, changes)


def left_unnamed(names: Names) -> list[Change]:
    advice = f"{option('all_tensors', True)} keeps it"
    return [
        Change("unnamed", name, f"left out: {byte_size(tensor.nbytes)} that has no name; {advice}")
        for name, _, tensor in names.unnamed()
    ]


def flattened(names: Names, *, tell_empty: bool = True) -> Step:
    """The tensors alone, by name."""
    changes = [
        Change("value", path, f"left out: {name_of(value)} is not a tensor")
        for path, value in plain_values(names.root, names.survey)
        if not _is_empty(value) or (tell_empty and path)
    ]
    return Step(names.tensors, changes)


def refuse_all_but_tensors(names: Names, format: str) -> None:
    values = [found for found in plain_values(names.root, names.survey) if not _is_empty(found[1])]
    values += _objects_with_tensors(names)
    if values:
        path, value = _first_entry(*values[0])
        advice = f"{option('objects', 'plain')} takes the tensors and leaves out the rest"
        raise cannot_hold(format, path, f"the {name_of(value)}", advice)


def _first_entry(path: str, value: object) -> tuple[str, object]:
    """In a container without tensors, the value itself is what a person looks for."""
    for _ in range(32):
        if _is_empty(value) or not isinstance(value, Mapping | list | tuple):
            break
        key, value = next(iter(children(value)), ("", None))
        path = f"{path}.{label_of(key)}" if path else label_of(key)
    return path, value


def _is_empty(value: object) -> bool:
    return isinstance(value, Mapping | list | tuple) and not value


def _objects_with_tensors(names: Names) -> list[tuple[str, object]]:
    edges = [("", names.root)]
    edges += [
        (label_of(key), child) for held in names.survey.edges.values() for key, child, _ in held
    ]
    return [(label, child) for label, child in edges if isinstance(child, Opaque)]
