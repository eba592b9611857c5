"""The checkpoint that each loaded array came from, as it was then. Its file may since be another.

An array has no room for this, so it is kept aside for as long as the array lives.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple


class SourceInfo(NamedTuple):
    file: str
    format: str
    wrappers: Sequence[str] = ()
    metadata: Mapping[str, str] = {}
    aliases: Collection[str] = ()  # the keys of `metadata` that note a dropped tie
    is_part: bool = False  # a key chose a subtree


_HOMES: dict[int, tuple[SourceInfo, weakref.ref[Any]]] = {}


def remember(array: Any, home: SourceInfo) -> None:
    number, forget = id(array), _HOMES.pop
    _HOMES[number] = (home, weakref.ref(array, lambda _: forget(number, None)))


def source_of_array(array: Any) -> SourceInfo | None:
    """Known only where there is a container or metadata to carry over."""
    found = _HOMES.get(id(array))
    return found[0] if found else None
