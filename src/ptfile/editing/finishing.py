"""Ends the editing of a draft: rounds each tensor once, and puts it in its place in the tree."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ptfile.editing.draft import Draft, Entry
from ptfile.editing.quantized_layers import check_quantized_layers
from ptfile.editing.rounding import Rounding
from ptfile.errors import Error, UnsupportedError, UsageError
from ptfile.losses import Loss
from ptfile.reports import Change
from ptfile.sources.locations import display_name
from ptfile.tensors.base import Tensor
from ptfile.text import listing, quoted
from ptfile.trees.copying import copied
from ptfile.wording import option
from ptfile.writing.fit import take_role
from ptfile.writing.plan import Plan

if TYPE_CHECKING:
    from ptfile.writing.folder_config import WrittenWeights


class Finished(NamedTuple):
    """A tree that is ready to be written or loaded. The draft's entries hold its tensors too."""

    tree: Any
    metadata: dict[str, str]
    rounding: Rounding


def finish(draft: Draft) -> Finished:
    try:
        for check in draft.final_checks:
            check()
        _check_shared_entries(draft)
        check_quantized_layers(draft)
        metadata = draft.metadata | _keep_true_notes(draft)
        tree = _build_tree(draft) if draft.is_edited else draft.tree
    except Error as error:
        raise error._at(file=draft.context.file) from None
    return Finished(tree, metadata, draft.rounding)


def describe_weights(draft: Draft, finished: Finished, plan: Plan) -> WrittenWeights:
    """Describe what a plan writes of a finished draft, for the config that goes with it."""
    from ptfile.writing.folder_config import WrittenWeights

    source = draft.context.source
    entries, dropped = draft.entries.items(), plan.dropped
    ties = {
        alias: finished.metadata[alias] for alias in draft.tie_notes if alias in finished.metadata
    }
    before = {} if source is None else source._tensors
    if draft.unneeded:
        before = {name: tensor for name, tensor in before.items() if name not in draft.unneeded}
    return WrittenWeights(
        before=before,
        after={name: entry.tensor for name, entry in entries if name not in dropped},
        source_names={
            n: e.source_name for n, e in entries if n != e.source_name and n not in dropped
        },
        ties={**ties, **plan.dropped},
        excluded=draft.excluded,
        damaged=draft.lost,
        config_changes=draft.config_changes,
        is_dequantized=draft.is_dequantized,
        trained_files=draft.trained_files,
        unknown_keys=draft.unknown_keys,
        unneeded=draft.unneeded,
        cast_dtype=draft.cast_dtype,
        file_name=os.path.basename(display_name(plan.files[-1].target)),
    )


def _check_shared_entries(draft: Draft) -> None:
    """Refuse a filter that takes more than it names, from an object that has two paths."""
    if names := [change.name for change in draft.changes if change.reason == "same entry"]:
        problem = f"{listing(names)} would go too, as one object holds it and an excluded name"
        draft.context.accepted.require(Loss("incomplete", problem, "exclude both names"))


def _keep_true_notes(draft: Draft) -> dict[str, str]:
    """Return the notes of ties that still hold, and report those whose tensor is gone."""
    names = draft.names.tensors if draft.tie_notes else {}
    notes = {alias: stored for alias, stored in draft.tie_notes.items() if alias not in names}
    for alias, stored in notes.items():
        if stored not in names:
            draft.report("tie", alias, "left out: the tensor that it was tied to is gone")
    return {alias: stored for alias, stored in notes.items() if stored in names}


def _build_tree(draft: Draft) -> Any:
    """Replace each leaf by its entry's final tensor. Ties hold among those treated alike."""
    if all(map(_is_untouched, draft.entries.values())) and all(map(_is_untouched, draft.unnamed)):
        return draft.tree
    _settle_nested_tensors(draft)
    final: dict[Tensor, Tensor] = {}  # by leaf
    taken: set[Tensor] = set()  # those that stand in some place already
    advice = f"use {option('dtype', '{}')}"
    or_spare = f"{advice}, or spare the tensor with {option('keep_dtype')}"
    for name, entry in draft.all_entries():
        if (tensor := entry.tensor).dtype is not entry.dtype:
            is_asked = name and entry.dtype is draft.cast_dtype is not entry.leaf.dtype
            way_on = or_spare if is_asked else advice
            tensor = draft.rounding.round(name or tensor._name, tensor, entry.dtype, way_on)
            take_role(tensor, entry.leaf)
        elif tensor is not entry.leaf:
            taken = taken or {entry.leaf for entry in draft.entries.values()}
            tensor = take_role(tensor._copy() if tensor in taken else tensor, entry.leaf)
            taken.add(tensor)
        entry.tensor = final.setdefault(entry.leaf, tensor)
        if entry.tensor is not tensor and entry.tensor._identity() != tensor._identity():
            first = next(name for name, other in draft.all_entries() if other.leaf is entry.leaf)
            raise UsageError(
                f"{quoted(name)} is the same object as {quoted(first)}, and only one of them is "
                "changed; match both, or do not keep objects"
            )
    target = draft.context.target
    if target and target.capabilities.ties:
        draft.changes += _list_lost_sharing(draft.entries)
    if target and not target.capabilities.nesting:
        draft.tree = draft.tensors()  # which frees the old one
        return draft.tree
    return copied(draft.tree, lambda leaf: final.get(leaf, leaf))


def _is_untouched(entry: Entry) -> bool:
    return entry.tensor is entry.leaf and entry.dtype is entry.leaf.dtype


def _settle_nested_tensors(draft: Draft) -> None:
    """Give each nested tensor the dtype of its parts, which have the names and lie in one buffer."""
    wholes = [entry for entry in draft.unnamed if entry.leaf.layout in ("nested", "jagged")]
    by_leaf = {id(entry.leaf): entry for entry in draft.entries.values()} if wholes else {}
    for whole in wholes:
        parts = [by_leaf[id(part)] for part in whole.leaf if id(part) in by_leaf]
        kind = f"a {whole.leaf.layout} tensor"
        if any(part.tensor is not part.leaf for part in parts):
            problem = f"the parts of {kind} cannot be transposed or summed while it stays one"
            raise whole.leaf._blame(UnsupportedError(problem))
        if len({part.dtype for part in parts}) > 1:
            raise whole.leaf._blame(UsageError(f"the cast spares only some parts of {kind}"))
        whole.dtype = parts[0].dtype if parts else whole.dtype


def _list_lost_sharing(entries: Mapping[str, Entry]) -> Iterator[Change]:
    """Report the views that leave their storage. Equal views that are treated alike stay tied."""
    firsts: dict[object, str] = {}
    for name, entry in entries.items():
        first = firsts.setdefault(entry.leaf.storage or name, name)
        ours, theirs = entry.tensor, entries[first].tensor
        is_view = ours.storage and theirs.storage
        if first != name and not is_view and ours._identity() != theirs._identity():
            yield Change("tie", name, f"no longer shares a storage with {quoted(first)}", "untied")
