"""Options that are lists of rules, each with a left and a right side."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from ptfile.errors import UsageError
from ptfile.text import quoted, shorten
from ptfile.trees.patterns import Rules as Rules
from ptfile.trees.patterns import as_list
from ptfile.wording import option

# Is told an option, a rule of it, and whether that matched in a part of a model, which it returns.
Note: TypeAlias = Callable[[str, str, bool], bool]

PYTHON_CONSTANTS = ("True", "False", "None")  # in a value they are no JSON, so they stay text


def each_rule(rules: Rules) -> list[str | tuple[str, Any]]:
    return list(rules.items()) if isinstance(rules, Mapping) else as_list(rules)


def pairs(rules: Rules, separator: str, keyword: str, form: str) -> list[tuple[str, Any]]:
    """Rules given as a mapping, as pairs, or as text that is split at the last separator."""
    found = []
    for rule in each_rule(rules):
        if isinstance(rule, str) and separator not in rule:
            raise UsageError(f"{option(keyword)} takes {form}, not {quoted(rule)}")
        left, right = rule.rsplit(separator, 1) if isinstance(rule, str) else rule
        found.append((left, right))
    return found


def named_pair(rule: object, keyword: str, form: str) -> tuple[str, Any]:
    """A rule that is no text must be a name and a value."""
    if not (isinstance(rule, tuple | list) and len(rule) == 2 and isinstance(rule[0], str)):
        problem = f"{option(keyword)} takes {form} or a pair that begins with text"
        raise UsageError(f"{problem}, not {shorten(repr(rule))}")
    return rule[0], rule[1]


def assignments(rules: Rules, keyword: str, form: str) -> list[tuple[str, Any]]:
    """Text is split at its first `=`, and what follows is JSON or else text. Pairs stay as given."""
    import json

    found = []
    for rule in each_rule(rules):
        if not isinstance(rule, str):
            found.append(named_pair(rule, keyword, form))
            continue
        left, is_whole, right = rule.partition("=")
        if not (left and is_whole):
            raise UsageError(f"{option(keyword)} takes {form}, not {quoted(rule)}")
        try:
            found.append((left, json.loads(right)))
        except (ValueError, RecursionError):
            found.append((left, right))
    return found
