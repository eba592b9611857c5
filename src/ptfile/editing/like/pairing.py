"""Finds the entry of a draft that replaces each tensor of a template."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ptfile.checkpoint import Checkpoint
from ptfile.editing.draft import Draft, Entry
from ptfile.errors import UsageError
from ptfile.losses import Loss
from ptfile.models.config import read_config
from ptfile.models.consistency import TIE, find_embeddings, is_model_config, is_untied
from ptfile.models.gguf.config import find_config_tensors
from ptfile.models.graph_constants import find_graph_constants
from ptfile.tensors.base import Tensor
from ptfile.tensors.comparing import same_values
from ptfile.tensors.ties import tie_groups
from ptfile.text import counted, listing, quoted, suggestion
from ptfile.trees.roles import roles
from ptfile.wording import option
from ptfile.writing.provenance import describe_source

_HEADS = ("lm_head.weight", "embed_out.weight")


def pair(draft: Draft, template: Checkpoint, slots: Mapping[str, Tensor]) -> dict[str, Entry]:
    """Pair the template's dense tensors, `slots`, with entries. Refuse what is left on either side."""
    paired = {name: draft.entries[name] for name in slots if name in draft.entries}
    spare = {name: entry for name, entry in draft.entries.items() if name not in slots}
    for names in _list_ties(draft, template, slots):
        _fill_tie(names, draft, slots, paired, spare)
    for names in tie_groups(draft.tensors()):
        if not paired.keys().isdisjoint(names):
            _leave_out(
                draft, spare, names, "tie", "the template stores it once, under another name"
            )
    unfilled = [name for name in slots if name not in paired]
    kept = _sort_unfilled(draft, template, slots, unfilled, spare)
    state = [name for name, entry in spare.items() if entry.role.is_training_state]
    _leave_out(draft, spare, state, "value", "the template has no place for a trainer's state")
    if spare:
        raise UsageError(
            f"the template has no place for {counted(len(spare), 'tensor')}: {listing(list(spare))}",
            advice=f"use a template of the same model, or leave them out with {option('exclude')}",
        )
    for name, entry in paired.items():
        _check_fit(name, entry.tensor, slots[name])
    keep_stale(draft, kept)
    return paired


def keep_stale(draft: Draft, names: Sequence[str]) -> None:
    """Keep tensors of the template that may come from its old weights, if that is accepted."""
    if names:
        problem = (
            f"nothing replaces the template's {listing(names)}, which may describe its old weights"
        )
        draft.context.accepted.require(Loss("incomplete", problem, "use a template without them"))
    for name in names:
        draft.report("kept", name, "it has the template's values", "stale")


def _list_ties(draft: Draft, template: Checkpoint, slots: Mapping[str, Tensor]) -> list[list[str]]:
    """List the groups of names that stand for one tensor in the output, whether stored or not."""
    groups = [names for names in tie_groups(slots) if names[1:]]
    notes = describe_source(template)
    groups += [[notes.metadata[alias], alias] for alias in notes.aliases if alias not in slots]
    if graph := template._contents.graph:  # an exporter stores equal weights once
        groups += [[name, alias] for alias, name in graph.aliases.items() if name in slots]
    embeddings = list(find_embeddings(slots))
    heads = [name for name in {*slots, *draft.entries} if name.endswith(_HEADS)]
    if len(embeddings) != 1 or len(heads) != 1:
        return groups
    (embedding,), (head,), config = embeddings, heads, read_config(template)
    if head in slots and head in draft.entries:
        is_tied = config.get(TIE) is True and same_values(slots[head], slots[embedding])
    elif head in slots:
        source_config = draft.context.config
        is_tied = not is_untied(source_config) and (
            source_config.get(TIE) is True or same_values(slots[head], slots[embedding])
        )
    else:
        is_tied = not _states_untied(config)
    return [*groups, [embedding, head]] if is_tied else groups


def _states_untied(config: Mapping[str, Any]) -> bool:
    return is_model_config(config) and is_untied(config)


def _fill_tie(
    names: Sequence[str],
    draft: Draft,
    slots: Collection[str],
    paired: dict[str, Entry],
    spare: dict[str, Entry],
) -> None:
    """Give all the names of a tie one entry. The source's values for them must be equal."""
    given = {name: entry for name in names if (entry := paired.get(name) or spare.get(name))}
    if not given:
        return
    first, entry = next(iter(given.items()))
    for name, other in given.items():
        if not same_values(entry.tensor, other.tensor):
            raise UsageError(
                f"the template ties {quoted(name)} to {quoted(first)}, and their new values differ",
                advice="use a template in which they are not tied",
            )
    paired.update((name, entry) for name in names if name in slots)
    _leave_out(draft, spare, names, "tie", "the template stores it once, under another name")


def _leave_out(
    draft: Draft, spare: dict[str, Entry], names: Sequence[str], kind: str, why: str
) -> None:
    for name in names:
        if spare.pop(name, None):
            draft.report(kind, name, f"left out: {why}")


def _sort_unfilled(
    draft: Draft,
    template: Checkpoint,
    slots: Mapping[str, Tensor],
    unfilled: Sequence[str],
    spare: Collection[str],
) -> list[str]:
    """Refuse the weights among the tensors that nothing replaces, and return the doubtful rest."""
    if not unfilled:
        return []
    constants = find_graph_constants(template, draft.context.source or ())
    constants |= find_config_tensors(draft.context.config, template)
    others = {
        name
        for role, names in roles(template._name_tensors()).items()
        for name in names
        if role.kind != "model"
    }
    others.update(draft.unmade)
    kept = [name for name in unfilled if name not in constants and slots[name].size]
    weights = [name for name in kept if name not in others and slots[name].dtype.kind in "fcq"]
    if weights:
        raise UsageError(
            f"nothing replaces {counted(len(weights), 'weight')} of the template: {listing(weights)}",
            advice=_advise_on_names(weights[0], spare),
        )
    return kept


def _advise_on_names(wanted: str, spare: Collection[str]) -> str:
    """Say how the source's names could become the template's."""
    for name in spare:
        if wanted.endswith(f".{name}"):
            return f"the source calls it {quoted(name)}, so give {option('rename', '^=' + wanted.removesuffix(name))}"
        if name.endswith(f".{wanted}"):
            return f"the source calls it {quoted(name)}, so give {option('strip_prefix', name.removesuffix(wanted))}"
    if not spare:
        return "the source must have all of the template's weights"
    return f"if the source has other names, let match learn a {option('map')}{suggestion(wanted, spare)}"


def _check_fit(name: str, new: Tensor, old: Tensor) -> None:
    if new.shape != old.shape:
        raise UsageError(
            f"it has the shape {list(new.shape)}, and the template's has {list(old.shape)}",
            advice="use a template that was made of a model of the same sizes",
            tensor=name,
        )
    if (new._dense().dtype.kind in "fc") != (old._dense().dtype.kind in "fc"):
        problem = f"it is {new.dtype}, and the template's is {old.dtype}, which no rounding makes"
        raise UsageError(problem, tensor=name)
