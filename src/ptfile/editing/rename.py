"""`strip_prefix`, `rename` and `reindex`: changes the keys under which tensors lie."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from ptfile.editing.draft import Draft
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Edit
from ptfile.editing.roles import WEIGHT
from ptfile.errors import Error, UsageError
from ptfile.models.layer_counts import LAYER_NUMBER, padded_width
from ptfile.tensors.base import Tensor
from ptfile.text import quoted
from ptfile.trees.children import Route, children
from ptfile.trees.patterns import as_list, matches_nothing, parse_pairs
from ptfile.trees.state_dicts import module_versions, rename_keys
from ptfile.trees.walking import walk
from ptfile.wording import option


class _Substitution(NamedTuple):
    keyword: str
    text: str  # as the caller gave it
    pattern: re.Pattern[str]
    replacement: str


class _Keys(NamedTuple):
    """One dict of the tree, and the new name of each of its keys that may change."""

    holder: dict[Any, Any]
    new: dict[str, str]
    of_trainer: set[str]  # such as exp_avg, which only a rule that matches no weight is meant for


def prepare(options: Options) -> Edit:
    rules = [
        _Substitution("strip_prefix", text, re.compile("^" + re.escape(text)), "")
        for text in as_list(options["strip_prefix"])
    ]
    for text, replacement in parse_pairs(options["rename"], "=", "rename", "REGEX=REPLACEMENT"):
        try:
            pattern = re.compile(text)
            pattern.sub(replacement, "")
        except (re.error, IndexError, OverflowError) as error:
            rule = quoted(f"{text}={replacement}")
            raise UsageError(f"{option('rename')} {rule}: {error}") from None
        rules.append(_Substitution("rename", text, pattern, replacement))
    return partial(_rename, rules, bool(options["reindex"]))


def _rename(rules: list[_Substitution], reindex: bool, draft: Draft) -> None:
    file, known_clashes = draft.context.file, draft.names.clashes
    groups = list(_find_keys(draft))
    at_root = next((keys.new for keys in groups if keys.holder is draft.tree), {})
    at_root.update((alias, alias) for alias in draft.tie_notes)
    for rule in rules:
        _substitute(rule, groups, draft)
    for keys in groups if reindex else ():
        keys.new.update(zip(keys.new, _close_gaps(list(keys.new.values())), strict=True))
    _refuse_stray_dots(groups)
    uses = Counter(at_root.values() if draft.tie_notes else ())
    for alias in draft.tie_notes:
        if alias not in draft.entries and uses[at_root[alias]] > 1:
            raise UsageError(f"two names collide: both would be {quoted(at_root[alias])}")

    def rename_in_place(tree: Any) -> Any:
        for keys in groups:
            rename_keys(keys.holder, keys.new, file)
        return tree

    draft.restructure(rename_in_place, lambda name: at_root.get(name, name))
    if collisions := [name for name in draft.names.clashes if name not in known_clashes]:
        raise UsageError(f"two names collide: both would be {quoted(collisions[0])}")


def _find_keys(draft: Draft) -> Iterator[_Keys]:
    """Find each state dict, and each other dict that holds a tensor directly."""
    holders = {id(draft.tree): draft.tree} if module_versions(draft.tree) else {}
    for node, parent, (_, key) in walk(draft.tree, draft.context.limits, edges=children):
        holder = key.holder if type(key) is Route else parent
        if isinstance(node, Tensor) and isinstance(holder, dict):
            holders[id(holder)] = holder
        elif module_versions(node):
            holders[id(node)] = node
    trainers = {id(entry.leaf) for entry in draft.entries.values() if entry.role.is_training_state}
    # An optimizer may keep its state under the weights' own keys, and those follow the weights.
    of_weights = (
        {name.rpartition(".")[2] for name, entry in draft.entries.items() if entry.role == WEIGHT}
        if trainers
        else set()
    )
    for holder in holders.values():
        # A layer's other entries, such as packed weights and extra state, move with its tensors.
        is_state_dict = module_versions(holder) is not None
        keys = [
            key
            for key, value in holder.items()
            if type(key) is str and (isinstance(value, Tensor) or is_state_dict or "." in key)
        ]
        of_trainer = {
            key
            for key in keys
            if id(holder[key]) in trainers and "." not in key and key not in of_weights
        }
        yield _Keys(holder, {key: key for key in keys}, set() if is_state_dict else of_trainer)


def _substitute(rule: _Substitution, groups: list[_Keys], draft: Draft) -> None:
    """Apply one rule to the new names."""
    if rule.keyword == "strip_prefix":
        rule = _include_separator(rule, groups)
    found = [
        (keys, old) for keys in groups for old, new in keys.new.items() if rule.pattern.search(new)
    ]
    error = partial(_explain_miss, rule, groups, list(draft.entries), draft.context.file)
    draft.context.matches.note(rule.keyword, rule.text, bool(found), error)
    for keys, old in [(keys, old) for keys, old in found if old not in keys.of_trainer] or found:
        keys.new[old] = rule.pattern.sub(rule.replacement, keys.new[old])


def _include_separator(rule: _Substitution, groups: list[_Keys]) -> _Substitution:
    """Let a prefix that is a whole step, such as `module`, take its dot or slash with it."""
    whole_step = re.compile(rule.pattern.pattern + "[./]")
    names = (name for keys in groups for name in keys.new.values())
    return rule._replace(pattern=whole_step) if any(map(whole_step.match, names)) else rule


def _explain_miss(rule: _Substitution, groups: list[_Keys], names: list[str], file: str) -> Error:
    own = {old: new for keys in groups for old, new in keys.new.items()}
    for name in names:
        if name not in own and rule.pattern.search(name):
            return UsageError(
                f"{option(rule.keyword)} {quoted(rule.text)} matches nothing: in a nested file it "
                f"works on each dict's own keys, not on full names such as {quoted(name)}",
                advice=f"{option('map')} works on those, and {option('key')} takes one dict",
                file=file,
            )
    return matches_nothing(rule.keyword, rule.text, own.values(), file)


def _refuse_stray_dots(groups: list[_Keys]) -> None:
    """Refuse a new name with an empty step, such as `.weight`, which no model loads."""
    for old, new in (move for keys in groups for move in keys.new.items()):
        if new != old and "" in new.split(".") and "" not in old.split("."):
            raise UsageError(
                f"{quoted(old)} would become {quoted(new)}, in which a step is empty",
                advice=f"take a dot off with the step, or give such names with {option('map')}",
            )


def _close_gaps(names: list[str]) -> Iterator[str]:
    """Renumber each list of layers from 0, in order, with the leading zeros that it had."""
    split = [name.split(".") for name in names]
    lists: dict[tuple[str, ...], set[str]] = {}
    for steps in split:
        for index in _find_numbers(steps):
            lists.setdefault(tuple(steps[:index]), set()).add(steps[index])
    new_labels = {}
    for path, labels in lists.items():
        numbers, width = sorted(set(map(int, labels))), padded_width(labels)
        new_labels[path] = {old: str(new).zfill(width) for new, old in enumerate(numbers)}
    for steps in split:
        new = list(steps)
        for index in _find_numbers(steps):
            new[index] = new_labels[tuple(steps[:index])][int(steps[index])]
        yield ".".join(new)


def _find_numbers(steps: list[str]) -> Iterable[int]:
    return (i for i, step in enumerate(steps[:64]) if LAYER_NUMBER.fullmatch(step))
