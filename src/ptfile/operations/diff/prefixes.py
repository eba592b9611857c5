"""Pairs the names of two sides, one of which may have a prefix such as `module.`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ptfile.trees.patterns import Filters


def _without(prefix: str, name: str) -> str:
    return f".{name}".replace(f".{prefix}", ".", 1)[1:]


def paired(entries: Mapping[str, Any], prefix: str, filters: Filters) -> dict[str, Any]:
    """The entries under their names without the prefix. A pattern may use either spelling."""
    chosen = {}
    for name, entry in entries.items():
        short = _without(prefix, name)
        if filters.passes(name, short):
            chosen[short] = entry
    return chosen


def prefixes_of(first: Mapping[str, Any], second: Mapping[str, Any]) -> tuple[str, str]:
    """Text such as `module.` that one side has in front of names that the other side has."""
    options = [(0, ("", ""))]
    for index, (side, other) in enumerate(((first, second), (second, first))):
        alone = [name for name in side if name not in other]
        candidates = Counter(
            prefix for name in alone[:2000] for prefix in _inserted(name, other, side)
        )
        for prefix, _ in candidates.most_common(1):
            stripped = [_without(prefix, name) for name in side]
            gain = sum(name in other for name in stripped) - (len(side) - len(alone))
            if len(set(stripped)) == len(side) and 2 * gain > min(len(alone), len(other)):
                options.append((gain, (prefix, "") if index == 0 else ("", prefix)))
    return max(options)[1]


def _inserted(name: str, other: Mapping[str, Any], side: Mapping[str, Any]) -> Iterator[str]:
    """It may follow a key, as in `model.module.fc.weight`, but is never a layer's number."""
    parts = name.split(".", 8)
    for start in range(min(len(parts) - 1, 2)):
        for stop in range(start + 1, min(start + 4, len(parts))):
            rest = ".".join(parts[:start] + parts[stop:])
            if rest in other and rest not in side and not parts[start].isdigit():
                yield ".".join(parts[start:stop]) + "."
