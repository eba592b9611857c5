"""Which names are one tensor: the same data, seen in the same way."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ptfile.tensors.base import Tensor


def tie_groups(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The names of each distinct tensor, all in their order."""
    groups: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(tensor._identity(), []).append(name)
    return list(groups.values())


def aliases(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Each name that is tied to an earlier one, with the first of them."""
    # Most models have no tie, and their hashes show that in a third of the memory.
    if len({hash(tensor._identity()) for tensor in tensors.values()}) == len(tensors):
        return {}
    firsts = {name: group[0] for group in tie_groups(tensors) for name in group[1:]}
    return {name: firsts[name] for name in tensors if name in firsts}


def distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Each tensor once, however many names it is tied to."""
    numbered = {str(index): tensor for index, tensor in enumerate(tensors)}
    return [numbered[group[0]] for group in tie_groups(numbered)]
