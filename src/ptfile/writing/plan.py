"""`plan`: the one way from a tree to the files that hold it. All that can be refused, is here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ptfile.editing.cast import Casting
from ptfile.editing.roles import Sparing
from ptfile.errors import Error, UsageError
from ptfile.formats import table
from ptfile.formats.contract import Choices
from ptfile.formats.layout import chosen
from ptfile.formats.segments import Segment, cannot_hold, tensors_in
from ptfile.limits import Limits
from ptfile.pickling import spellings
from ptfile.reports import Change
from ptfile.sources.locations import child, display_name
from ptfile.tensors.adapters import as_tensor
from ptfile.tensors.base import STORAGE, Form, Tensor
from ptfile.tensors.streaming import check_amplification
from ptfile.tensors.strided import ArrayTensor
from ptfile.tensors.ties import aliases
from ptfile.text import quoted
from ptfile.trees.children import LEAF, kind_of
from ptfile.trees.copying import copied
from ptfile.trees.names import Names
from ptfile.wording import option
from ptfile.writing.commit import File
from ptfile.writing.fit import Step
from ptfile.writing.suffixes import warn_if_misleading
from ptfile.writing.target import WriteOptions

Rework = Callable[[Tensor], Tensor]


class Plan(NamedTuple):
    files: list[File]
    tree: Any  # as it will be written
    changes: list[Change]
    casting: Casting  # once the files are written, it knows what did not fit the new type


def plan(
    tree: Any,
    request: WriteOptions,
    limits: Limits,
    inherited: Mapping[str, str],
    rework: Rework | None = None,
    sparing: Sparing | None = None,
    source_names: Mapping[str, str] | None = None,
) -> Plan:
    """For a format without nesting, `tree` maps names to tensors or arrays. It is not edited.

    For one with levels, it maps whole names to those and to plain values.
    `inherited` is the source's metadata, and `rework` changes each tensor before it is cast.
    `sparing` has studied the source, if there is one. With `source_names`, the tree is a draft,
    whose leaves are all tensors already.
    """
    _check_layout(request)
    changes: list[Change] = []
    casting = Casting(request.dtype)
    if rework or request.dtype:
        if source_names is None:
            tree = copied(tree, origins=request.objects == "keep")
        reasons = (sparing or Sparing(request)).reasons(tree, limits, source_names or {})
        tree, changes = reworked(tree, request, limits, rework, casting, reasons)
    if request.is_format_implied and request.format.name == "zip":
        warn_if_misleading(display_name(request.target))
    metadata = {key: value for key, value in inherited.items() if (key, value) != ("format", "pt")}
    if not request.holds.nesting:
        tree = _flat_tensors(tree, request.format.name)
        changes += _settle_ties(tree, request.tied, metadata)
    elif request.has_levels:
        arrays = {name: value for name, value in tree.items() if kind_of(value) == LEAF}
        tensors = _flat_tensors(arrays, request.format.name)
        changes += _settle_ties(tensors, request.tied, metadata)
        dropped = arrays.keys() - tensors.keys()
        tree = {name: value for name, value in (tree | tensors).items() if name not in dropped}
    if not request.holds.metadata:
        detail = f"left out: {request.format.name} has no metadata"
        changes += [Change("metadata", key, detail) for key in metadata]
    choices = Choices(metadata | dict(request.metadata), request.objects == "keep", request.layout)
    return Plan(_files(tree, request, choices, limits), tree, changes, casting)


def _check_layout(request: WriteOptions) -> None:
    choices = chosen(request.layout)
    if unheld := [text for name, text in choices.items() if name not in request.holds.layout]:
        raise cannot_hold(f"the {request.format.name} format", "", " or ".join(unheld))


def reworked(
    tree: Any,
    request: WriteOptions,
    limits: Limits,
    rework: Rework | None,
    casting: Casting,
    reasons: Mapping[int, str],
) -> Step:
    """Tied tensors that are treated alike stay tied."""
    reasons = dict(reasons)
    sources: dict[int, Tensor] = {}
    spared_changes: dict[int, Change] = {}

    def change(tensor: Tensor) -> Tensor:
        result = rework(tensor) if rework else tensor
        if tensor.layout in ("nested", "jagged") and (reason := _reason_of_parts(tensor, reasons)):
            reasons[id(tensor)] = reason
        if id(tensor) not in reasons:
            result = casting.apply(result)
        elif casting.would_change(result):
            detail = f"stays {result.dtype}: {reasons[id(tensor)]}"
            spared_changes[id(tensor)] = Change("spared", "", detail)
        if result is not tensor:
            sources[id(in_place_of(tensor, result))] = tensor
            if tensor.layout == "nested":  # it is named by its components
                sources.update(zip(map(id, result), tensor, strict=True))
        return result

    originals = Names(tree, limits).tensors
    tree = copied(tree, change)
    after = Names(tree, limits).tensors
    before = {name: sources.get(id(new), new) for name, new in after.items()}
    changes = [found for name in after if (found := _change_of(name, before[name], after[name]))]
    changes += [
        replace(spared_changes[id(tensor)], name=name)
        for name, tensor in originals.items()
        if id(tensor) in spared_changes
    ]
    named = set(map(id, originals.values()))
    changes += [change for number, change in spared_changes.items() if number not in named]
    return Step(tree, changes + _lost_sharing(before, after) if request.holds.ties else changes)


def _reason_of_parts(nested: Tensor, reasons: Mapping[int, str]) -> str | None:
    """Its parts have the names, and one dtype among them."""
    found = [reasons.get(id(part)) for part in nested]
    if any(found) and not all(found):
        problem = f"{option('keep_dtype')} spares only some parts of a {nested.layout} tensor"
        raise nested._blame(UsageError(problem))
    return next(iter(found), None)


def in_place_of(old: Tensor, new: Tensor) -> Tensor:
    """Gives a tensor that was just made the name of another, and its role in the program."""
    role, subclass, state, _ = old._form
    new._form, new._name = Form() if role == STORAGE else Form(role, subclass, state), old._name
    if spelling := spellings.spelling_of(old._form):
        spellings.note(new._form, spelling)
    return new


def _change_of(name: str, old: Tensor, new: Tensor) -> Change | None:
    if old.layout != new.layout:
        return Change("densified", name, f"{old.layout} became dense {new.dtype}")
    if old.dtype.kind == "q" and new.dtype.kind != "q":
        return Change("densified", name, f"{old.dtype} became dense {new.dtype}")
    if old.dtype is not new.dtype:
        return Change("cast", name, f"{old.dtype} became {new.dtype}")
    return None


def _lost_sharing(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> list[Change]:
    """Equal views stay tied when they are cast or transposed alike; other views do not."""
    firsts: dict[object, str] = {}
    found = []
    for name, new in after.items():
        first = firsts.setdefault(before[name].storage or name, name)
        if (
            not (new.storage and after[first].storage)
            and new._identity() != after[first]._identity()
        ):
            found.append(Change("tie", name, f"no longer shares a storage with {quoted(first)}"))
    return found


def _flat_tensors(arrays: Mapping[str, object], format: str) -> dict[str, Tensor]:
    tensors = {}
    for name, array in arrays.items():
        try:
            tensor = tensors[name] = as_tensor(array)
        except Error as error:
            raise error._at(tensor=name) from None
        if tensor._is_meta:
            advice = f"use the zip format, or convert with {option('exclude')} to leave it out"
            raise cannot_hold(format, name, "a meta tensor", advice)
        if tensor.layout != "strided" or tensor.dtype.kind == "q":
            what = f"a {tensor.layout if tensor.layout != 'strided' else 'quantized'} tensor"
            advice = f"use the zip format, or convert with {option('densify', True)}"
            raise cannot_hold(format, name, what, advice)
        if fault := tensor._fault():
            raise tensor._blame(fault._at(tensor=name))
    return tensors


def _settle_ties(tensors: dict[str, Tensor], tied: str, metadata: dict[str, str]) -> list[Change]:
    """An alias that is dropped moves from `tensors` to `metadata`."""
    changes = []
    for name, first in aliases(tensors).items():
        how = "written as a copy" if tied == "copy" else "dropped"
        changes.append(Change("tie", name, f"tied to {quoted(first)}, and {how}"))
        if tied == "drop":
            if name == "format":
                raise UsageError("the alias 'format' cannot go in the metadata; rename it")
            metadata[name] = first
            del tensors[name]
    return changes


def _files(tree: Any, request: WriteOptions, choices: Choices, limits: Limits) -> list[File]:
    """Shards are followed by their index, whose presence says that they are complete."""

    def segments(part: Any) -> list[Segment]:
        listed: list[Segment] = table.module_of(request.format).segments(part, choices)
        tensors = list(tensors_in(listed))
        # A caller's arrays, each written once, amplify nothing.
        if set(map(type, tensors)) != {ArrayTensor} or len(set(tensors)) < len(tensors):
            check_amplification(tensors, limits)
        return listed

    if request.folder is None:
        return [File(request.target, segments(tree))]
    if not request.shard_bytes:
        return [File(child(request.folder, request.holds.file_name), segments(tree))]
    from ptfile.formats.sharded import hub

    if request.format.is_foreign:
        segments(tree)  # names that cannot go together may fall into different shards
    shards = hub.split(tree, request.shard_bytes, request.holds.file_name)
    files = [
        File(child(request.folder, file), segments({name: tree[name] for name in names}))
        for file, names in shards.items()
    ]
    if request.format.is_foreign:  # as transformers spells Flax's names
        shards = {file: [n.replace(".", "/") for n in names] for file, names in shards.items()}
    index = hub.index_text(shards, sum(tensor.nbytes for tensor in tree.values()))
    return [*files, File(child(request.folder, f"{request.holds.file_name}.index.json"), [index])]
