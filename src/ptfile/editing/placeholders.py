"""Refuses to write the empty placeholders of a DeepSpeed ZeRO stage 3 run as weights."""

from __future__ import annotations

from ptfile.editing.draft import Draft
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Edit
from ptfile.errors import UnsupportedError
from ptfile.text import listing
from ptfile.trees.surprises import has_placeholders


def prepare(options: Options) -> Edit:
    return _refuse_placeholders


def _refuse_placeholders(draft: Draft) -> None:
    context, source = draft.context, draft.context.source
    if source is None or context.target is None or not draft.placeholders:  # `load` warns of them
        return
    # A kept file is still DeepSpeed's own, for as long as it has what explains the placeholders.
    is_whole = source.tree is source._contents.tree and not (
        draft.excluded or any(change.kind == "value" for change in draft.changes)
    )
    is_kept = context.objects == "keep" and not context.is_callers_tree
    if is_kept and (is_whole or has_placeholders(draft.tree)):
        return
    if found := [name for name in draft.placeholders if name in draft.names.tensors]:
        raise UnsupportedError(
            f"{listing(found)} would be written as weights, and are only the empty placeholders "
            "of a DeepSpeed ZeRO stage 3 run",
            advice="convert its global_step folder, which has the real ones",
        )
