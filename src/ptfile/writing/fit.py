"""Fits a tree to a format: objects become plain data, and nesting becomes names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ptfile.formats.segments import cannot_hold
from ptfile.limits import Limits
from ptfile.pickling import spellings
from ptfile.pickling.opaque import Opaque, name_of
from ptfile.reports import Change
from ptfile.tensors.base import PLAIN, STORAGE, Form, Tensor
from ptfile.text import byte_size
from ptfile.trees.children import children, label_of
from ptfile.trees.names import ROOT_NAME, Names, plain_values
from ptfile.trees.plain import Simplification, Simplifier
from ptfile.wording import option


def make_plain(names: Names, limits: Limits, *, share: bool) -> tuple[Any, list[Change]]:
    """Copy a tree into one that `weights_only=True` accepts, with each tensor under its name."""
    simplifier = Simplifier(names.root, limits, for_torch=True, share=share)
    tree, changes = simplifier.result, list(map(describe_simplification, simplifier.changes))
    unnamed = list_unnamed(names)
    if not unnamed and not names.has_all_tensors:
        return tree, changes
    present = Names(tree, limits).tensors  # an array of objects has become a list, for one
    changes += [change for change in unnamed if change.name not in present]
    added = {name: tensor for name, tensor in names.tensors.items() if name not in present}
    if added and names.has_all_tensors:
        if not isinstance(tree, dict):
            tree = {ROOT_NAME: tree} if isinstance(tree, Tensor) else dict(enumerate(tree))
        tree.update(Simplifier(added, limits, for_torch=True).result)
    return tree, changes


def describe_simplification(done: Simplification) -> Change:
    return Change("object", done.path, f"{done.was} became {done.now}")


def list_unnamed(names: Names) -> list[Change]:
    """Report the tensors that have no name, and so no place in the output."""
    advice = f"{option('all_tensors', True)} keeps it"
    return [
        Change("unnamed", name, f"left out: {byte_size(tensor.nbytes)} that has no name; {advice}")
        for name, _, tensor in names.unnamed()
    ]


def list_lost_values(names: Names, *, tell_empty: bool) -> list[Change]:
    """Report all that is no tensor, which a flat format leaves out."""
    return [
        Change("value", path, f"left out: {name_of(value)} is not a tensor")
        for path, value in plain_values(names.root, names.survey)
        if not _is_empty(value) or (tell_empty and path)
    ]


def take_role(new: Tensor, old: Tensor | None) -> Tensor:
    """Make a new tensor what another was to its program, such as a Parameter, or else a plain one."""
    new.requires_grad = old is not None and old.requires_grad and new.dtype.kind in "fc"
    if old is None or old._form is PLAIN:
        new._form = PLAIN
        return new
    role, subclass, state, _ = old._form
    new._form = Form() if role == STORAGE else Form(role, subclass, state)
    if spelling := spellings.spelling_of(old._form):
        spellings.note(new._form, spelling)
    return new


def refuse_all_but_tensors(names: Names, format: str) -> None:
    values = [found for found in plain_values(names.root, names.survey) if not _is_empty(found[1])]
    values += _objects_with_tensors(names)
    if values:
        path, value = _first_entry(*values[0])
        advice = f"{option('objects', 'plain')} takes the tensors and leaves out the rest"
        raise cannot_hold(format, path, f"the {name_of(value)}", advice)


def _first_entry(path: str, value: object) -> tuple[str, object]:
    """Find the first value in a container without tensors, which is what a person looks for."""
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
