"""The steps of `convert` that decide which tensors are written, and under which names.

`load` takes them too, with `objects="loaded"`: objects stay, and yet each name is edited alone.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ptfile.checkpoint import Checkpoint, label
from ptfile.editing.draft import Draft, Edit, Scene
from ptfile.editing.rename import Renaming
from ptfile.errors import LimitError, UnsupportedError
from ptfile.formats.foreign.flax import levels
from ptfile.limits import Limits
from ptfile.opening.damage import Damage
from ptfile.reports import Change
from ptfile.tensors.base import Tensor
from ptfile.text import counted, listing
from ptfile.trees.editing import Pruner
from ptfile.trees.names import Names, Survey
from ptfile.trees.patterns import Filters
from ptfile.trees.surprises import has_placeholders, placeholders
from ptfile.trees.tensorless import plain_values
from ptfile.trees.unsharing import unshared
from ptfile.wording import option
from ptfile.writing import fit
from ptfile.writing.fit import Step


def drafted(
    scene: Scene, renaming: Renaming, damage: Damage | None, edits: Sequence[Edit]
) -> Draft:
    checkpoint, request, filters = scene.checkpoint, scene.request, scene.filters
    limits, source = checkpoint._limits, checkpoint._name_tensors()
    tree, changes = Step(source.root, [])
    hollow = set(placeholders(checkpoint._contents.tree, checkpoint))  # before any edit
    if request.objects == "loaded":
        tree = unshared(tree, limits, plain_too=bool(filters))
    elif request.objects != "keep":
        tree, changes = fit.sanitised(source, limits, share=not filters)
    # Where two paths spell one name, which of them has the #2 depends on what is left.
    spellings = {p: name for name, p in Names(tree, limits).paths.items()} if source.clashes else {}
    unnamed = [change.name for change in changes if change.kind == "unnamed"]
    paths = list(unnamed)
    if filters or (damage and damage.faults):
        survey = source.survey if request.objects == "keep" else Survey(tree, limits)
        tree, changes = _selected(Step(tree, changes), filters, damage, paths, survey, limits)
    names = Names(tree, limits)
    source_names = list(names.tensors)
    if spellings:
        source_names = [spellings.get(path, name) for name, path in names.paths.items()]
    label(dict(zip(source_names, names.tensors.values(), strict=True)))
    # A kept file is still DeepSpeed's own, for as long as it has what explains the placeholders.
    is_whole = checkpoint.tree is checkpoint._contents.tree and not filters
    is_kept = request.objects == "keep" and (is_whole or has_placeholders(tree))
    if not is_kept and request.objects != "loaded":  # `load` has warned of them
        _refuse_hollow([name for name in source_names if name in hollow])
    excluded = []
    if filters:
        accounted = {
            *source_names,
            *(change.name for change in changes if change.kind == "unnamed"),
        }
        accounted.update(filter(filters.passes, damage.faults if damage else ()))
        excluded = [name for name in (*source.tensors, *unnamed) if name not in accounted]
    paired = dict(zip(names.tensors, source_names, strict=True))
    draft = Draft(tree, names.tensors, paired, changes, excluded)
    try:
        for edit in edits:
            draft = edit(draft, scene)
    finally:  # a pattern may be for another source of a merge; a mistyped one explains any error
        filters.check_all_matched(paths, checkpoint._file)
    if not request.holds.nesting:
        tree, left_out = fit.flattened(Names(draft.tree, limits) if edits else names)
        draft = draft._replace(tree=tree, changes=draft.changes + left_out)
        if not tree and not (damage and damage.faults):
            _refuse_emptiness(draft.changes, draft.excluded, request.format.name)
    if request.has_levels:
        draft = _by_whole_names(draft, Names(draft.tree, limits) if edits else names, limits)
    if renaming:
        before = [(draft.source_names[name], tensor) for name, tensor in draft.tensors.items()]
        tensors = renaming.apply(draft.tree, limits, checkpoint._file)
        draft = draft._replace(tensors=tensors, source_names=_paired(tensors, before))
    return draft


def _by_whole_names(draft: Draft, names: Names, limits: Limits) -> Draft:
    tree, changes = levels.by_whole_names(names, limits, simplify=True)
    before = [(draft.source_names[name], tensor) for name, tensor in draft.tensors.items()]
    tensors = Names(tree, limits).tensors
    return draft._replace(
        tree=tree,
        tensors=tensors,
        source_names=_paired(tensors, before),
        changes=draft.changes + changes,
    )


def _paired(new: dict[str, Tensor], old: Iterable[tuple[str, Tensor]]) -> dict[str, str]:
    """The old name for each new one. A rename in a kept module can give a tensor its first."""
    waiting: dict[int, deque[str]] = {}
    for name, tensor in old:
        waiting.setdefault(id(tensor), deque()).append(name)
    return {
        name: names.popleft() if (names := waiting.get(id(tensor))) else name
        for name, tensor in new.items()
    }


def _selected(
    before: Step,
    filters: Filters,
    damage: Damage | None,
    paths: list[str],
    survey: Survey,
    limits: Limits,
) -> Step:
    """Of what the filters take out, only the values that are no tensors are changes.

    Each path that they were tried on is added to `paths`.
    """
    pruner = Pruner(
        filters.include,
        filters.exclude,
        damage.affects if damage else lambda _: False,
        limits,
        survey.leads_to_tensor,
    )
    tree = pruner.prune(before.tree)
    changes = [c for c in before.changes if not c.name or filters.passes(c.name)]
    paths += pruner.paths
    changes += [
        Change("value", path, "left out by the filters")
        for path in _values_in(pruner.removed, survey)
    ]
    detail = "left out too: it is the same entry as one that is excluded"
    return Step(tree, changes + [Change("tie", path, detail) for path in pruner.also_excluded])


def _values_in(removed: Iterable[tuple[str, object]], survey: Survey) -> Iterator[str]:
    for path, node in removed:
        if id(node) in survey.leads_to_tensor:
            yield from (f"{path}.{inner}" for inner, _ in plain_values(node, survey))
        elif not isinstance(node, Tensor):
            yield path


def refuse_placeholders(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> None:
    _refuse_hollow(placeholders(checkpoint._contents.tree, tensors))


def _refuse_hollow(found: list[str]) -> None:
    if found:
        raise UnsupportedError(
            f"{listing(found)} would be written as weights, and are only the empty placeholders "
            "of a DeepSpeed ZeRO stage 3 run; convert its global_step folder, which has the real ones"
        )


def _refuse_emptiness(changes: list[Change], excluded: list[str], format: str) -> None:
    """A source that holds nothing may become a file that holds nothing; no other may."""
    unnamed, values = (
        [change.name or "(root)" for change in changes if change.kind == kind]
        for kind in ("unnamed", "value")
    )
    if unnamed:
        what = f"{counted(len(unnamed), 'unnamed tensor')} ({listing(unnamed)})"
        where = f"the data is in {what}, which {option('all_tensors', True)} takes"
    elif excluded:
        where = f"the filters leave out every one ({listing(excluded)})"
    elif values:
        where = (
            f"the data is in values that are no tensors ({listing(values)}), which "
            f"{option('format', 'zip')} can hold"
        )
    else:
        return
    raise UnsupportedError(f"the {format} file would hold no tensor: {where}")


def outside_key(checkpoint: Checkpoint) -> list[str]:
    """The tensors of the file that its `key` leaves aside, under their full names."""
    whole = checkpoint._contents.tree
    if whole is checkpoint.tree:
        return []
    taken = {id(tensor) for tensor in checkpoint.values()}
    try:
        every = Names(whole, checkpoint._limits).tensors
    except LimitError:  # a key is also the way around such a part
        return []
    return [name for name, tensor in every.items() if id(tensor) not in taken]
