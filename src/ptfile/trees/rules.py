"""Parses the options that are lists of rules, each with a left and a right side."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ptfile.errors import UsageError
from ptfile.text import quoted, shorten
from ptfile.trees.patterns import Rules, as_list
from ptfile.wording import option

PYTHON_CONSTANTS = ("True", "False", "None")  # in a value they are no JSON, so they stay text


def list_rules(rules: Rules) -> list[str | tuple[str, Any]]:
    return list(rules.items()) if isinstance(rules, Mapping) else as_list(rules)


def parse_pairs(rules: Rules, separator: str, keyword: str, form: str) -> list[tuple[str, Any]]:
    """Parse rules that are given as a mapping, as pairs, or as text that is split at the last separator."""
    found = []
    for rule in list_rules(rules):
        if isinstance(rule, str) and separator not in rule:
            raise UsageError(f"{option(keyword)} takes {form}, not {quoted(rule)}")
        left, right = (
            rule.rsplit(separator, 1) if isinstance(rule, str) else check_pair(rule, keyword, form)
        )
        found.append((left, right))
    return found


def check_pair(rule: object, keyword: str, form: str) -> tuple[str, Any]:
    """Check that a rule which is no text is a name and a value."""
    if not (isinstance(rule, tuple | list) and len(rule) == 2 and isinstance(rule[0], str)):
        problem = f"{option(keyword)} takes {form} or a pair that begins with text"
        raise UsageError(f"{problem}, not {shorten(repr(rule))}")
    return rule[0], rule[1]


def parse_assignments(rules: Rules, keyword: str, form: str) -> list[tuple[str, Any]]:
    """Split each text at its first `=`, and read the value as JSON or else text. Pairs stay."""
    import json

    found = []
    for rule in list_rules(rules):
        if not isinstance(rule, str):
            found.append(check_pair(rule, keyword, form))
            continue
        left, is_whole, right = rule.partition("=")
        if not (left and is_whole):
            raise UsageError(f"{option(keyword)} takes {form}, not {quoted(rule)}")
        try:
            found.append((left, json.loads(right)))
        except (ValueError, RecursionError):
            found.append((left, right))
    return found
