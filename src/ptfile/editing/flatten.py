"""Flattens the tree where the target's format cannot hold it, so that later edits see whole names."""

from __future__ import annotations

from ptfile.editing.draft import Draft
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Edit
from ptfile.formats import table
from ptfile.text import quoted
from ptfile.writing import fit


def prepare(options: Options) -> Edit:
    return _fit_to_target


def _fit_to_target(draft: Draft) -> None:
    if draft.context.target and not draft.context.target.capabilities.metadata:
        _restore_tied_names(draft)
    flatten_for_target(draft)


def flatten_for_target(draft: Draft) -> None:
    context, target = draft.context, draft.context.target
    if target is None or target.capabilities.ties:
        return
    if context.is_callers_tree:  # a checkpoint has told of them
        draft.names.warn_of_clashes(context.file)
    if target.capabilities.nesting:  # the writer makes it anew, from the names
        simplify = context.objects == "plain"
        tree, changes = table.module_of(target.format).flatten(
            draft.names, context.limits, simplify, context.accepted
        )
        draft.restructure(lambda _: tree)
        draft.changes += map(fit.describe_simplification, changes)
    else:
        draft.flatten()


def _restore_tied_names(draft: Draft) -> None:
    """Make a tensor of each name that only a note in the source's metadata holds."""
    for alias, stored in list(draft.tie_notes.items()):
        if not draft.filters.passes(alias):
            del draft.tie_notes[alias]
        elif stored in draft.entries and alias not in draft.entries and type(draft.tree) is dict:
            entry = draft.entries[stored]
            draft.add(alias, entry.tensor, entry.dtype, like=entry)
            del draft.tie_notes[alias]
            detail = f"restored from the metadata, which tied it to {quoted(stored)}"
            draft.report("tie", alias, detail, "restored")
