"""The options of one call, and the record of which of their patterns have matched."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ptfile.errors import Error
from ptfile.losses import Accepted


class Options(dict[str, Any]):
    """The keywords of a public call. One that the call does not have reads as None."""

    def __init__(self, keywords: Mapping[str, Any]) -> None:
        super().__init__(keywords)
        for name, value in keywords.items():
            # A generator can be read only once. A file is an iterator too.
            if isinstance(value, Iterator) and not (hasattr(value, "read") or name == "target"):
                self[name] = list(value)
        if not isinstance(self["accept"], Accepted):
            self["accept"] = Accepted(self["accept"])

    def __missing__(self, name: str) -> None:
        return None

    def is_given(self, name: str) -> bool:
        value = self[name]
        is_empty = isinstance(value, list | tuple) and not value
        return not (value is None or value is False or is_empty)


class Matches:
    """Notes which patterns have matched, since one that never does is a typo.

    A pattern need match in only one part of a model, or in one source of a merge.
    """

    def __init__(self) -> None:
        self._errors: dict[tuple[str, str], Callable[[], Error] | None] = {}

    def note(self, keyword: str, pattern: str, is_match: bool, error: Callable[[], Error]) -> None:
        """`error` explains the pattern, should it match nowhere."""
        if is_match or (keyword, pattern) not in self._errors:
            self._errors[keyword, pattern] = None if is_match else error

    def check(self) -> None:
        """Raise the error of the first pattern that has not matched."""
        for error in filter(None, self._errors.values()):
            raise error()
