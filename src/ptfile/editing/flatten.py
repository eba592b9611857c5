"""Flattens the tree where the target's format cannot hold it, so that later edits see whole names."""

from __future__ import annotations

from ptfile.editing.draft import Draft
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Edit
from ptfile.formats import table
from ptfile.writing import fit


def prepare(options: Options) -> Edit:
    return flatten_for_target


def flatten_for_target(draft: Draft) -> None:
    context, target = draft.context, draft.context.target
    if target is None or target.capabilities.ties:
        return
    if context.is_callers_tree:  # a checkpoint has told of them
        draft.names.warn_of_clashes(context.file)
    if target.capabilities.nesting:  # the writer makes it anew, from the names
        simplify = context.objects == "plain"
        tree, changes = table.module_of(target.format).flatten(
            draft.names, context.limits, simplify
        )
        draft.restructure(lambda _: tree)
        draft.changes += map(fit.describe_simplification, changes)
    else:
        draft.flatten()
