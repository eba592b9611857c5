"""The options that pick names: the one matcher of globs, and rules with a left and a right side."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import translate
from pathlib import PurePath
from typing import Any, TypeAlias, TypeVar

from ptfile.errors import UsageError
from ptfile.text import quoted, shorten, suggestion
from ptfile.wording import option

Globs: TypeAlias = str | Iterable[str] | None
Rules: TypeAlias = str | Mapping[str, Any] | Iterable[str | tuple[str, Any]] | None
T = TypeVar("T")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
# What other tools write for those. Each is also plausible text, unless it replaces a number or flag.
_OTHER_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("none", "null"), None),
}


def as_list(value: str | Iterable[T] | None) -> list[str | T]:
    """An option that may be given once or many times."""
    if not isinstance(value, Iterable | None):
        raise UsageError(f"an option takes text or a list, and was given a {type(value).__name__}")
    return [] if value is None else [value] if isinstance(value, str) else list(value)


class Patterns:
    """The globs of one option. It notes which have matched, since one that never does is a typo.

    With `subtrees`, a glob also matches all that lies below what it matches.
    """

    def __init__(self, keyword: str, globs: Globs, *, subtrees: bool = False) -> None:
        self.keyword = keyword
        self._tests: dict[str, re.Pattern[str]] = {}
        for glob in as_list(globs):
            if not isinstance(glob, str):
                raise UsageError(f"{option(keyword)} takes globs, not {type(glob).__name__}")
            # Keys hold brackets of their own, so a glob also matches itself.
            forms = [translate(glob), re.escape(glob) + r"\Z"]
            if subtrees:
                forms += [translate(glob + ".*"), re.escape(glob + ".")]
            self._tests[glob] = re.compile("|".join(forms))
        self.unused = dict.fromkeys(self._tests)

    def __bool__(self) -> bool:
        return bool(self._tests)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tests)

    def matching(self, name: str) -> list[str]:
        matched = [glob for glob, test in self._tests.items() if test.match(name)]
        for glob in matched:
            self.unused.pop(glob, None)
        return matched

    def match(self, name: str) -> bool:
        if self.unused:
            return bool(self.matching(name))
        for test in self._tests.values():  # noqa: SIM110 - `any` would take twice as long
            if test.match(name):
                return True
        return False

    def first(self, name: str) -> str | None:
        return next(iter(self.matching(name)), None)

    def check_all_matched(self, names: Iterable[str], file: str) -> None:
        if self.unused:
            raise matches_nothing(self.keyword, next(iter(self.unused)), names, file)


def matches_nothing(keyword: str, pattern: str, names: Iterable[str], file: str) -> UsageError:
    nearest = suggestion(pattern.replace("*", ""), names)
    return UsageError(f"{option(keyword)} {quoted(pattern)} matches nothing{nearest}", file=file)


def compile_bounded(text: str, most_ways: int) -> re.Pattern[str] | None:
    """Compile a file's regular expression. Give None if it is none, or could backtrack for long."""
    repeats, groups = sum(map(text.count, "*+{")), text.count("(") + 1
    choices = math.log2(text.count("|") / groups + 1) * groups + text.count("?") + 5 * repeats
    if choices > math.log2(most_ways) or re.search(r"\)[*+{]", text):
        return None
    try:
        return re.compile(text)
    except (re.error, RecursionError, OverflowError):
        return None


class Filters:
    """`include` and `exclude`, which take whole subtrees."""

    def __init__(self, include: Globs, exclude: Globs) -> None:
        self.include = Patterns("include", include, subtrees=True)
        self.exclude = Patterns("exclude", exclude, subtrees=True)

    def __bool__(self) -> bool:
        return bool(self.include or self.exclude)

    def passes(self, *spellings: str) -> bool:
        """Whether an entry is wanted. A pattern may match any of its spellings."""
        if not self:
            return True
        wanted = [name for name in spellings if self.include.match(name)]
        unwanted = [name for name in spellings if self.exclude.match(name)]
        return bool(wanted or not self.include) and not unwanted

    def apply(self, entries: Mapping[str, T]) -> Mapping[str, T]:
        if not self:
            return entries
        return {name: entry for name, entry in entries.items() if self.passes(name)}

    def check_all_matched(self, names: Iterable[str], file: str) -> None:
        self.include.check_all_matched(names, file)
        self.exclude.check_all_matched(names, file)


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


class TypedText(str):
    """A value that a user typed, and that is no JSON. `interpret` says what it means."""


def interpret(value: Any, old: object, keyword: str) -> Any:
    """Read typed text as Python reads it, unless the value that it replaces is text too."""
    if not isinstance(value, TypedText):
        return value
    import ast

    text = value.strip()
    if isinstance(old, str | PurePath):
        return str(value)
    if text in _PYTHON_WORDS:
        return _PYTHON_WORDS[text]
    if isinstance(old, int | float) and text.lower() in _OTHER_WORDS:
        return _OTHER_WORDS[text.lower()]
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    if isinstance(old, int | float) and re.fullmatch(r"[-+]?[0-9][0-9.]*,[0-9.,e+-]*", text):
        advice = "write a number with a point and no comma, and text in double quotes"
        raise UsageError(f"{option(keyword)}: {quoted(text)} is no number", advice=advice)
    was_container = isinstance(old, list | tuple | dict)
    if text.startswith(("(", "[", "{")) or (was_container and "," in text):
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return ast.literal_eval(text)
        if was_container:
            raise UsageError(
                f"{option(keyword)}: {quoted(text)} is neither JSON nor Python",
                advice='write a list as ["a", 1], and text in double quotes',
            )
    return str(value)


def parse_assignments(rules: Rules, keyword: str, form: str) -> list[tuple[str, Any]]:
    """Split each text at its first `=`, and read the value as JSON or `TypedText`. Pairs stay."""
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
            found.append((left, TypedText(right)))
    return found
