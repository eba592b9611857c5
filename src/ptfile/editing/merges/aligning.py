"""Finds each source's tensor for each name of a merge, through ties, and the names that do not line up."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeAlias

from ptfile.editing.draft import Draft, Entry
from ptfile.errors import UsageError
from ptfile.models.consistency import find_embeddings, is_embedding, is_model_config, is_untied
from ptfile.models.layer_counts import LAYER_NUMBER
from ptfile.tensors.ties import find_repeats, group_aliases
from ptfile.text import counted, listing, quoted
from ptfile.wording import option

MOST_LISTED = 10
_HEAD = re.compile(
    r"(?<![^.])(lm_head(\.decoder)?|embed_out|predictions\.decoder|vocab_projector|proj_out"
    r"|output_projection|output)\.weight$"
)
_PREDICTS_TOKENS = re.compile("(Causal|Masked)LM|LMHead|Generation|PreTraining|Heads|MTModel")

Entries: TypeAlias = dict[str, Entry]  # of one source, by name


def list_weights(drafts: Sequence[Draft]) -> list[Entries]:
    """List each source's tensors but its training state, also under the tied names that it omits."""
    stored = [_drop_training_state(draft.entries) for draft in drafts]
    if all(weights.keys() == stored[0].keys() for weights in stored[1:]):
        return stored
    stored = list(map(dict, stored))  # since names are added, here and to the main draft
    known = {name: entry for weights in stored for name, entry in weights.items()}
    ties = [names for weights in stored for names in _group_tied(weights)]
    ties += [[alias, name] for draft in drafts for alias, name in draft.tie_notes.items()]
    omitted = [dict(_find_omitted(*each, known, ties)) for each in zip(drafts, stored, strict=True)]
    for weights, names in zip(stored, omitted, strict=True):
        weights.update({alias: weights[name] for alias, name in names.items()})
    return stored


def _drop_training_state(entries: Entries) -> Entries:
    if not any(role.is_training_state for role in {entry.role for entry in entries.values()}):
        return entries
    return {name: entry for name, entry in entries.items() if not entry.role.is_training_state}


def _group_tied(weights: Entries) -> Iterable[list[str]]:
    return group_aliases(find_repeats(weights, lambda entry: entry.tensor._identity())).values()


def _find_omitted(
    draft: Draft, own: Entries, known: Entries, ties: Sequence[Sequence[str]]
) -> Iterator[tuple[str, str]]:
    """Pair the names that only other sources store with the tensor that a loader would tie them to."""
    if not (lacking := known.keys() - own.keys()):
        return
    config = draft.context.config
    may_tie = not is_untied(config)
    for names in ties:
        if stored := next((name for name in names if name in own), None):
            yield from ((n, stored) for n in names if n in lacking and (may_tie or not is_head(n)))
    classes = config.get("architectures")
    predicts_tokens = not classes or _PREDICTS_TOKENS.search(str(classes))
    if may_tie and is_model_config(config) and predicts_tokens:
        yield from _find_tied_by_config(own, {name: known[name] for name in sorted(lacking)})
    yield from ((a, name) for a, name in draft.tie_notes.items() if a in lacking and name in own)


def _find_tied_by_config(own: Entries, lacking: Entries) -> Iterator[tuple[str, str]]:
    """Pair what a language model omits with the tensor that `tie_word_embeddings` puts there."""
    tables = find_embeddings({name: entry.tensor for name, entry in own.items()})
    for name, entry in lacking.items():
        if is_token_table(name):
            width = entry.tensor.shape[1:]
            if stored := next((n for n, shape in tables.items() if shape[1:] == width), None):
                yield name, stored
        bias = name.replace(".decoder.bias", ".bias")  # BERT's kind also ties the output layer's
        if bias in own and is_head(name.removesuffix("bias") + "weight"):
            yield name, bias


def is_head(name: str) -> bool:
    """Tell whether a name is that of a language model's output layer."""
    return bool(_HEAD.search(name)) and not LAYER_NUMBER.search(name)


def is_token_table(name: str) -> bool:
    """Tell whether a tensor has a row for each token: an embedding, or the output layer."""
    return is_embedding(name) or is_head(name)


def find_unlike(sources: Sequence[Entries]) -> dict[str, int]:
    """Find the names in which a source differs from the first, each with the first such source."""
    first, unlike = sources[0], dict[str, int]()
    for index, weights in enumerate(sources[1:], 1):
        for name in first | weights:
            if (
                name not in first
                or name not in weights
                or not are_alike(first[name], weights[name])
            ):
                unlike.setdefault(name, index)
    return unlike


def are_alike(one: Entry, other: Entry) -> bool:
    ours, theirs = one.tensor.dtype.kind, other.tensor.dtype.kind
    can_go_together = ours == theirs or (ours not in "fc" and theirs not in "fc")
    return one.tensor.shape == other.tensor.shape and can_go_together


def describe_unlike(weights: Entries, first: Entries, file: str, first_file: str) -> UsageError:
    problems = list_unshared(weights, first, first_file)
    shared = [name for name in weights if name in first]
    reshaped = [
        f"{quoted(name)} ({_describe(weights[name])} against {_describe(first[name])})"
        for name in shared
        if not are_alike(weights[name], first[name])
    ]
    if reshaped:
        shown = ", ".join(reshaped[:MOST_LISTED])
        problems.append(f"the shape or kind differs in {counted(len(reshaped), 'tensor')}: {shown}")
    if len(shared) > len(reshaped) and 2 * len(shared) >= min(len(weights), len(first)):
        advice = f"{option('mismatch', 'first')} takes those tensors as the first source has them"
    else:
        advice = (
            f"if they are tunings of one model, {option('key')} takes it out of a training "
            f"checkpoint, and {option('strip_prefix')} makes the names alike"
        )
    problem = f"it cannot be merged with {first_file}: {'; '.join(problems)}"
    return UsageError(problem, advice=advice, file=file)


def list_unshared(names: Collection[str], others: Collection[str], other_file: str) -> list[str]:
    """Say, in a clause for each, which names only a source has, and which only another one."""
    return [
        f"only {where} has {listing(alone, MOST_LISTED)}"
        for these, those, where in ((names, others, "it"), (others, names, other_file))
        if (alone := [name for name in these if name not in those])
    ]


def _describe(entry: Entry) -> str:
    return f"{entry.tensor.dtype}{list(entry.tensor.shape)}"
