"""The `weights` of a merge: one number for each source, and other numbers for what a glob matches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import isfinite
from typing import Any, NamedTuple, TypeAlias

from ptfile.editing.draft import EditContext
from ptfile.editing.merges.methods import Method
from ptfile.errors import UsageError
from ptfile.text import counted, quoted
from ptfile.trees.patterns import Patterns, check_pair
from ptfile.wording import option

WeightsOption: TypeAlias = str | Iterable[float | str] | Mapping[str, Iterable[float]] | None
_FORM = "numbers, such as 1,0.5,-2, or GLOB=0.25,0.75"


class Weights(NamedTuple):
    default: tuple[float, ...]
    by_glob: dict[str, tuple[float, ...]]

    def choose(
        self, groups: Iterable[Sequence[str]], context: EditContext
    ) -> list[tuple[float, ...]]:
        """Give each group of tied names the weights of the last glob that matches one of them."""
        local = [(context.localize(glob), weights) for glob, weights in self.by_glob.items()]
        if not local:
            return [self.default for _ in groups]
        patterns = Patterns("weights", [glob for glob, _ in local], subtrees=True)
        chosen, every = [], list[str]()
        for names in groups:
            every += names
            matched = {glob for name in names for glob in patterns.matching(name)}
            chosen.append([self.default, *(w for glob, w in local if glob in matched)][-1])
        context.note_matches(self.by_glob, patterns, every)
        return chosen


def parse_weights(given: WeightsOption, method: Method) -> Weights:
    rules: dict[str, tuple[float, ...]] = {}
    for glob, numbers in _list_rules(given):
        rules.pop(glob, None)  # a glob that is repeated counts at its last place
        rules[glob] = _parse_numbers(glob, numbers, method)
    return Weights(rules.pop("*", method.default_weights), rules)


def _list_rules(given: Any) -> list[tuple[str, Any]]:
    """Pair each list of numbers with its glob, which is "*" if it has none."""
    if given is None:
        return []
    if isinstance(given, Mapping):
        return [check_pair(rule, "weights", _FORM) for rule in given.items()]
    texts = [given] if isinstance(given, str) else given
    is_text = isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)
    if is_text and any(mark in text.strip() for text in texts for mark in ",= "):
        parted = (text.rpartition("=") for text in texts)
        return [(glob or "*", numbers) for glob, _, numbers in parted]
    return [("*", given)]


def _parse_numbers(glob: str, numbers: Any, method: Method) -> tuple[float, ...]:
    subject = option("weights") if glob == "*" else f"{option('weights')} for {quoted(glob)}"
    if isinstance(numbers, str):
        numbers = numbers.split("," if "," in numbers else None)
    try:
        weights = tuple(map(float, numbers))
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"{subject} takes {_FORM}") from None
    if len(weights) != method.count:
        given = counted(len(weights), "number")
        raise UsageError(f"{subject} has {given}, for {counted(method.count, 'source')}")
    if not isfinite(sum(weights)):
        raise UsageError(f"{subject} must be finite")
    method.check_weights(weights)
    return weights
