"""Puts the patterns of a map into words: the few rules that say how B is made from A."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from math import inf

from ptfile.editing.maps.document import Recipe, Step
from ptfile.operations.match.map_entries import EntryPattern
from ptfile.operations.match.name_similarity import find_common_prefix

MOST_NAMES = 6
MOST_LISTED = 16  # parts of a reordering
_ARITHMETIC = {
    "flip": "flipped on axes {}",
    "scale": "times {:g}",
    "offset": "plus {:g}",
    "exp": "exponentiated",
    "sum": "added up",
    "fold_weight": "BatchNorm folded in with eps {:g}",
    "fold_bias": "BatchNorm folded in with eps {:g}",
    "weight_norm": "weight norm removed",
}
_STEP = re.compile(r"[^./]*[./]|[^./]+")


@dataclass(frozen=True)
class Rule:
    """One line of a match: `targets` are made from `sources` as `how` says, `count` times over.

    In a name, `{n}` or another letter stands for a number, and `{*}` for any text. `error` is the
    largest relative error, where B is lossy.
    """

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    how: str
    count: int
    error: float | None = None

    def __str__(self) -> str:
        error = f", error up to {format_percent(self.error)}" if self.error else ""
        times = f" ({self.count:,} times)" if self.count > 1 else ""
        return f"{_abridge(self.sources)} -> {_abridge(self.targets)}: {self.how}{error}{times}"


def format_percent(error: float) -> str:
    return f"{100 * error:.3g}%" if error < inf else "everything"


def _abridge(names: tuple[str, ...]) -> str:
    """Join the first few names, with their common prefix only on the first."""
    start = find_common_prefix(names)
    start = start[: max(map(start.rfind, "./")) + 1]
    shown = [names[0], *(name.removeprefix(start) for name in names[1:MOST_NAMES])]
    more = f" and {len(names) - MOST_NAMES:,} more" if len(names) > MOST_NAMES else ""
    return ", ".join(shown) + more


def build_rules(patterns: Iterable[EntryPattern]) -> tuple[Rule, ...]:
    """Describe each pattern, and merge the rules that change names alike, as by one prefix."""
    groups: dict[Rule, list[Rule]] = {}
    for rule in map(_describe_pattern, patterns):
        groups.setdefault(replace(_add_wildcard(rule), count=0, error=None), []).append(rule)
    return tuple(
        replace(
            wide,
            count=sum(rule.count for rule in group),
            error=max(rule.error or 0 for rule in group) or None,
        )
        if len(group) > 1
        else group[0]
        for wide, group in groups.items()
    )


def _describe_pattern(pattern: EntryPattern) -> Rule:
    """Make the rule for one pattern. A cast is mentioned only if it changes a dtype."""
    (recipe, outputs), first = pattern.entry, pattern.items[0]
    sources, targets = tuple(dict.fromkeys(map(str, recipe.names()))), tuple(map(str, outputs))
    steps = list(dict.fromkeys(_list_steps(recipe)))
    words = [_describe_step(step) for step in steps if step.verb != "cast"]
    casts = [step.value for step in steps if step.verb == "cast"]
    words += casts if first.is_recast or casts[1:] else []
    how = ", ".join([*words, *filter(None, [first.loss])])
    error = max(item.error or 0 for item in pattern.items) or None
    plain = "the same" if sources == targets else "renamed"
    return Rule(sources, targets, how or plain, len(pattern.items), error)


def _list_steps(recipe: Recipe) -> Iterator[Step]:
    for source in recipe.sources:
        if isinstance(source, Recipe):
            yield from _list_steps(source)
    yield from recipe.steps


def _describe_step(step: Step) -> str:
    verb, value, axis = step
    if verb == "permute":
        return "transposed" if value == (1, 0) else f"permuted to axes {list(value)}"
    if verb == "reshape":
        return f"reshaped to {list(value)}"
    if verb == "slice":
        return f"sliced [{value}]"
    if verb == "reorder":
        order = f"the order {list(value)}" if len(value) <= MOST_LISTED else "another order"
        return f"parts of axis {axis} in {order}"
    if verb == "pad":
        return f"padded on axis {axis} with {list(value)} zeros"
    if verb in _ARITHMETIC:
        return _ARITHMETIC[verb].format(list(value) if verb == "flip" else value)
    if verb == "split":
        return f"split on axis {axis}" + (f" into {list(value)}" if type(value) is tuple else "")
    return f"{'concatenated' if verb == 'concat' else verb + 'ed'} on axis {value}"


def _add_wildcard(rule: Rule) -> Rule:
    """Put `{*}` for the ending, or else the longest part, that a rule's two names share."""
    if len(rule.sources) > 1 or len(rule.targets) > 1:
        return rule
    old, new = (_STEP.findall(name)[:64] for name in (*rule.sources, *rule.targets))
    size = len(find_common_prefix([old[::-1], new[::-1]]))
    starts = len(old) - size, len(new) - size
    if not size:
        *found, size = SequenceMatcher(None, old, new, autojunk=False).find_longest_match()
        starts = found[0], found[1]
    if not size:
        return rule

    def star(steps: list[str], at: int) -> tuple[str]:
        after = "".join(steps[at + size :])
        return ("".join(steps[:at]) + "{*}" + (steps[at + size - 1][-1] + after if after else ""),)

    return replace(rule, sources=star(old, starts[0]), targets=star(new, starts[1]))
