"""`mismatch="first"`: gives the main source the first one's tensors, where the sources differ."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ptfile.editing.draft import Draft, Entry
from ptfile.editing.merges import configs, likeness
from ptfile.editing.merges.aligning import Entries, are_alike, is_head, is_token_table
from ptfile.errors import UnsupportedError, UsageError
from ptfile.models.consistency import is_model_config
from ptfile.text import quoted
from ptfile.wording import option
from ptfile.writing.folder_config import list_needed


class FirstMustBeMain(Exception):
    """The main source's config, tokenizer or nesting has no room for the first source's tensors."""


def take_from_first(
    main: Draft, drafts: Sequence[Draft], sources: Sequence[Entries], unlike: Mapping[str, int]
) -> None:
    """Give the main source the first one's names and shapes, and report each tensor.

    `unlike` has the names that do not line up, each with a source that differs from the first.
    """
    first, own = sources[0], sources[drafts.index(main)]
    if main is not drafts[0] and not _can_stay_main(main, own, drafts[0], first):
        raise FirstMustBeMain
    needed: dict[str, Draft] = {}  # what the first source has lost, and a source that has it
    for draft in [main, *drafts]:
        if draft is main or _has_same_architecture(draft, main):
            surplus = [name for name in draft.entries if name in unlike and name not in first]
            needed = dict.fromkeys(_list_needed(draft, surplus, first), draft) | needed
    unneeded = [n for n in main.entries if n in unlike and n not in first and n not in needed]
    main.unneeded.update(main.entries[name].source_name for name in unneeded)
    if unneeded:
        main.remove(unneeded)
    for name, index in unlike.items():
        if name in first:
            if name in main.entries:
                main.replace(name, first[name].tensor, first[name].dtype)
            elif name not in own and name in drafts[0].entries:
                add_entry(main, name, first[name])
            fault = "has it in another shape or kind" if name in sources[index] else "lacks it"
            detail = f"taken from the first source, as {drafts[index].context.file} {fault}"
            main.report("mismatch", name, detail, "first")
        elif name in needed:
            if name not in main.entries:
                add_entry(main, name, needed[name].entries[name])
            file = needed[name].context.file
            detail = f"taken from {file}, as the model needs it and the first source lacks it"
            main.report("mismatch", name, detail, "completed")
        else:
            main.report("mismatch", name, "left out, as the first source lacks it", "left out")


def _can_stay_main(main: Draft, own: Entries, draft: Draft, first: Entries) -> bool:
    """Tell whether the main source's side files and its tree can go with the first's tensors."""
    if own.keys() != first.keys() and not _is_flat(main):
        return False
    reshaped = [name for name in own if name in first and not are_alike(own[name], first[name])]
    if own.keys() == first.keys() and not reshaped:
        return True
    if not main.context.config:
        return not (reshaped and draft.context.config)
    if draft.context.config and not _has_same_architecture(main, draft):
        return False
    return not reshaped or _does_tokenizer_fit(main, own, draft, first, reshaped)


def _does_tokenizer_fit(
    main: Draft, own: Entries, draft: Draft, first: Entries, reshaped: Sequence[str]
) -> bool:
    """Tell whether only the number of tokens differs, and the main source's tokenizer will do."""
    if not all(map(is_token_table, reshaped)):
        return False
    if not draft.context.config:  # it has no side files to offer in their place
        return True
    if likeness.has_tokenizer(main.context) and likeness.has_tokenizer(draft.context):
        return likeness.have_same_tokens(main.context, draft.context)
    has_room = all(own[name].tensor.shape <= first[name].tensor.shape for name in reshaped)
    return has_room and not likeness.has_tokenizer(draft.context)


def _has_same_architecture(one: Draft, other: Draft) -> bool:
    """Compare two configs, but for `vocab_size`, which follows the embedding when a folder is written."""
    ours, theirs = one.context.config, other.context.config
    differences = configs.find_differences(*map(configs.read_settings, (ours, theirs)))
    is_same_class = ours.get("architectures") == theirs.get("architectures")
    return is_same_class and all(key.endswith("vocab_size") for key in differences)


def _list_needed(draft: Draft, surplus: Sequence[str], first: Entries) -> set[str]:
    """Find what the first source has lost. A whole module that it lacks, such as a value head, is extra."""
    config, tensors = draft.context.config, draft.tensors()
    if not is_model_config(config):
        return set()
    modules = {name.partition(".")[0] for name in first}
    inner = [name for name in surplus if name.partition(".")[0] in modules or is_head(name)]
    after = {name: entry.tensor for name, entry in first.items()}
    return set(list_needed(inner, tensors, after, config))


def add_entry(main: Draft, name: str, entry: Entry) -> None:
    """Give the main source a tensor under a name that it does not store."""
    if not _is_flat(main):
        problem = f"it does not store {quoted(name)}, and is nested, so that cannot be added"
        raise UsageError(problem, advice=f"take the model alone with {option('key')}")
    main.add(name, entry.tensor, entry.dtype)


def _is_flat(draft: Draft) -> bool:
    return isinstance(draft.tree, dict) and all(name in draft.tree for name in draft.entries)


def describe_unjoinable(problem: str, file: str) -> UnsupportedError:
    """Refuse adapters whose sum is no adapter of their format."""
    advice = f"fold them into their base instead, with {option('lora')} and {option('strength')}"
    return UnsupportedError(problem, advice=advice, file=file)
