"""Which names are one tensor: the same data, seen in the same way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from operator import methodcaller
from typing import TypeVar

from ptfile.tensors.base import Tensor

T = TypeVar("T")


def tie_groups(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The names of each distinct tensor, all in their order."""
    groups: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(tensor._identity(), []).append(name)
    return list(groups.values())


def find_repeats(items: Mapping[str, T], identify: Callable[[T], object]) -> dict[str, str]:
    """Find each name whose item is identified as an earlier one's is, with the first such name."""
    # Few names are tied, and hashes single those out in a fraction of the keys' memory.
    hashes = list(map(hash, map(identify, items.values())))
    if len(counts := Counter(hashes)) == len(hashes):
        return {}
    firsts: dict[object, str] = {}
    suspects = (name for name, code in zip(items, hashes, strict=True) if counts[code] > 1)
    found = {name: firsts.setdefault(identify(items[name]), name) for name in suspects}
    return {name: first for name, first in found.items() if name != first}


def aliases(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Each name that is tied to an earlier one, with the first of them."""
    return find_repeats(tensors, methodcaller("_identity"))


def group_aliases(aliases: Mapping[str, str]) -> dict[str, list[str]]:
    """List all the names of each tied tensor, by the first of them."""
    groups: dict[str, list[str]] = {}
    for alias, first in aliases.items():
        groups.setdefault(first, [first]).append(alias)
    return groups


def distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Each tensor once, however many names it is tied to."""
    numbered = {str(index): tensor for index, tensor in enumerate(tensors)}
    return [numbered[group[0]] for group in tie_groups(numbered)]
