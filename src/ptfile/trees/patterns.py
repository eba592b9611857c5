"""`--include` and `--exclude`: globs on dotted paths, where a match takes the whole subtree."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from fnmatch import translate
from typing import Any, TypeAlias, TypeVar

from ptfile.errors import UsageError
from ptfile.text import quoted, suggestion

Globs: TypeAlias = str | Iterable[str] | None
T = TypeVar("T")


def as_list(value: Any) -> list[Any]:
    """An option that may be given once or many times."""
    return [] if value is None else [value] if isinstance(value, str) else list(value)


def glob_matches(glob: str, name: str) -> bool:
    # Keys hold brackets of their own, so a glob also matches itself.
    return name == glob or re.match(translate(glob), name) is not None


class Patterns:
    """The globs of one option. It notes which have matched, since one that never does is a typo."""

    def __init__(self, option: str, globs: Globs) -> None:
        self._option = option
        self._tests = {
            glob: re.compile(
                f"{translate(glob)}|{translate(glob + '.*')}|{re.escape(glob)}(\\.|\\Z)"
            )
            for glob in as_list(globs)
        }
        self._unused = dict.fromkeys(self._tests)

    def __bool__(self) -> bool:
        return bool(self._tests)

    def match(self, path: str) -> bool:
        """Whether a glob matches the path, or a subtree that it lies in."""
        matched = [glob for glob, test in self._tests.items() if test.match(path)]
        for glob in matched:
            self._unused.pop(glob, None)
        return bool(matched)

    def check_all_matched(self, paths: Iterable[str], file: str) -> None:
        for glob in self._unused:
            raise matches_nothing(self._option, glob, paths, file)


def matches_nothing(option: str, pattern: str, names: Iterable[str], file: str) -> UsageError:
    nearest = suggestion(pattern.replace("*", ""), names)
    return UsageError(f"{option} {quoted(pattern)} matches nothing{nearest}", file=file)


def filter_names(entries: Mapping[str, T], include: Patterns, exclude: Patterns) -> Mapping[str, T]:
    if not include and not exclude:
        return entries
    verdicts = {name: (include.match(name) or not include, exclude.match(name)) for name in entries}
    return {name: entry for name, entry in entries.items() if verdicts[name] == (True, False)}
