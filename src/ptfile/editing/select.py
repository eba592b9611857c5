"""`include`, `exclude` and `salvage`: takes out what is not wanted, and what is damaged."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial

from ptfile.editing.draft import Draft
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Edit
from ptfile.opening.damage import Damage
from ptfile.tensors.base import Tensor
from ptfile.trees.names import Survey, plain_values
from ptfile.trees.patterns import Filters
from ptfile.trees.pruning import Pruner


def prepare(options: Options) -> Edit:
    return partial(_select, Filters(options["include"], options["exclude"]), options)


def _select(asked: Filters, options: Options, draft: Draft) -> None:
    context, survey = draft.context, draft.names.survey
    filters = Filters(map(context.localize, asked.include), map(context.localize, asked.exclude))
    draft.filters = filters
    if options["salvage"] and context.source is not None:
        draft.damage = Damage(context.source, options["threads"])
        draft.lost = list(filter(filters.passes, draft.damage.faults))
    if not (filters or draft.lost):
        return
    is_lost = draft.damage.affects if draft.damage else lambda _: False
    pruner = Pruner(
        filters.include, filters.exclude, is_lost, context.limits, survey.leads_to_tensor
    )
    draft.restructure(pruner.prune)
    unnamed = [change.name for change in draft.changes if change.kind == "unnamed"]
    lost = set(draft.lost)
    draft.excluded = [name for name in draft.excluded if name not in lost]
    draft.excluded += [name for name in unnamed if not filters.passes(name)]
    draft.changes = [
        change
        for change in draft.changes
        if change.kind == "set" or not change.name or filters.passes(change.name)
    ]
    for path in _list_values(pruner.removed, survey):
        draft.report("value", path, "left out by the filters")
    for path in pruner.also_excluded:
        draft.report(
            "tie", path, "left out too: it is the same entry as one that is excluded", "same entry"
        )
    paths = [*unnamed, *pruner.paths]
    context.note_matches(asked.include, filters.include, paths)
    context.note_matches(asked.exclude, filters.exclude, paths)


def _list_values(removed: Iterable[tuple[str, object]], survey: Survey) -> Iterator[str]:
    """List the paths of all that is no tensor in the entries that were removed."""
    for path, node in removed:
        if id(node) in survey.leads_to_tensor:
            yield from (f"{path}.{inner}" for inner, _ in plain_values(node, survey))
        elif not isinstance(node, Tensor):
            yield path
