"""Options for a model of several parts: a pattern must match in one of them, not in each."""

from __future__ import annotations

from collections.abc import Iterable

from ptfile.models.folders import within
from ptfile.trees.patterns import Filters, Patterns, matches_nothing


class Narrowing:
    """Gives each part the patterns that match in it. A glob may begin with the part: `vae/*`."""

    def __init__(self) -> None:
        self._used: dict[tuple[str, str], bool] = {}
        self._names: list[str] = []

    def note(self, keyword: str, pattern: str, is_used: bool) -> bool:
        self._used[keyword, pattern] = is_used or self._used.get((keyword, pattern), False)
        return is_used

    def globs(self, keyword: str, globs: Iterable[str], part: str, names: list[str]) -> list[str]:
        found = []
        for glob in globs:
            own = "*" if part and glob.rstrip("/") == part else glob.removeprefix(f"{part}/")
            pattern = Patterns(keyword, own, subtrees=True)
            if self.note(keyword, glob, any(map(pattern.match, names))):
                found.append(own)
        return found

    def filters(self, filters: Filters, part: str, names: list[str]) -> Filters | None:
        """None if they take nothing of this part."""
        self._names += [within(part, name) for name in names]
        include = self.globs("include", filters.include, part, names)
        own = Filters(include, self.globs("exclude", filters.exclude, part, names))
        is_empty = (filters.include and not include) or (own and not any(map(own.passes, names)))
        return None if is_empty else own

    def check_all_matched(self, file: str) -> None:
        for (keyword, pattern), is_used in self._used.items():
            if not is_used:
                raise matches_nothing(keyword, pattern, self._names, file)
