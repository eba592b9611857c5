"""Several adapters, each at a strength.

Each adapter is folded into the untouched base by itself. The result is the base plus each one's
difference from it, times its strength. So a strength of 0 gives the base and 1 the trained model,
also for DoRA and for a tensor that an adapter replaces, and the order does not matter.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import isfinite
from numbers import Real
from typing import Any, NamedTuple

from ptfile import lazy
from ptfile.errors import UsageError
from ptfile.reports import Change
from ptfile.sources.locations import list_locations
from ptfile.tensors.arithmetic import WeightedSum
from ptfile.tensors.base import Tensor
from ptfile.tensors.comparing import same_bytes
from ptfile.text import counted, quoted
from ptfile.wording import option


class Folded(NamedTuple):
    """What one adapter, at full strength, makes of the base's tensors. Nothing is rounded yet."""

    tensors: Mapping[str, Tensor]
    changes: Mapping[str, Change]


class Weighted(NamedTuple):
    file: str
    strength: float
    folded: Folded


def parse_adapters(options: Mapping[str, Any]) -> list[tuple[Any, float]]:
    """Pair each adapter's path with its strength."""
    paths, strength = list_locations(options["lora"]), options["strength"]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UsageError(f"{option('lora')} takes the path or URL of an adapter, or a list of them")
    if strength is None:
        return [(path, 1.0) for path in paths]
    if not paths:
        raise UsageError(f"{option('strength')} goes with {option('lora')}")
    given = strength.split(",") if isinstance(strength, str) else strength
    try:
        strengths = [float(each) for each in ([given] if isinstance(given, Real) else given)]
    except (TypeError, ValueError):
        raise UsageError(f"{option('strength')} takes numbers, such as 0.8,-0.5") from None
    if len(strengths) != len(paths):
        numbers, adapters = counted(len(strengths), "number"), counted(len(paths), "adapter")
        raise UsageError(f"{option('strength')} has {numbers}, for {adapters}")
    if not all(map(isfinite, strengths)):
        raise UsageError(f"{option('strength')} must be finite")
    if not any(strengths):
        raise UsageError(f"a {option('strength')} of 0 changes nothing")
    totals: dict[str, float] = defaultdict(float)
    for path, each in zip(paths, strengths, strict=True):
        totals[os.path.abspath(path)] += each
    if not any(totals.values()):
        raise UsageError(f"each adapter's {option('strength')} adds up to 0, which changes nothing")
    return [pair for pair in zip(paths, strengths, strict=True) if pair[1]]


def combine(
    adapters: Sequence[Weighted],
    base: Mapping[str, Tensor],
    stored_as: Callable[[str], Sequence[str]],
) -> tuple[dict[str, Tensor], list[Change]]:
    """Give the new value of each tensor that any adapter changes, and the lines of the report.

    `stored_as` gives the base's names for a tensor that the base leaves out as tied.
    """
    tensors = {}
    for name in dict.fromkeys(name for each in adapters for name in each.folded.tensors):
        stored = name if name in base else next(iter(stored_as(name)), name)
        values = [
            (each, each.folded.tensors[name if name in each.folded.tensors else stored])
            for each in adapters
            if name in each.folded.tensors or stored in each.folded.tensors
        ]
        tensors[name] = _sum(name, base.get(stored), values)
    changes = [
        change
        if each.strength == 1
        else replace(change, detail=f"{change.detail}, at strength {each.strength:g}")
        for each in adapters
        for change in each.folded.changes.values()
    ]
    return tensors, changes


def _sum(name: str, old: Tensor | None, values: Sequence[tuple[Weighted, Tensor]]) -> Tensor:
    if len(values) == 1 and values[0][0].strength == 1:
        return values[0][1]
    if old is None or any(new.shape != old.shape or new.dtype.kind != "f" for _, new in values):
        return _take_whole(name, values)
    own, terms = 1.0, []
    for adapter, new in values:
        parts = list(_list_terms(new, old, 1.0))
        own += adapter.strength * (sum(weight for part, weight in parts if part is old) - 1)
        terms += [(part, adapter.strength * weight) for part, weight in parts if part is not old]
    terms.insert(0, (old, own))
    total = lazy.weighted_sum([part for part, _ in terms], [weight for _, weight in terms])
    total._name = name
    return total


def _list_terms(tensor: Tensor, old: Tensor, weight: float) -> Iterator[tuple[Tensor, float]]:
    """Open a sum up, since adding the base and taking it away again would lose precision."""
    if tensor is old or type(tensor) is not WeightedSum:
        yield tensor, weight
        return
    for part, factor in zip(tensor._inputs, tensor._weights, strict=True):
        yield from _list_terms(part, old, weight * factor)


def _take_whole(name: str, values: Sequence[tuple[Weighted, Tensor]]) -> Tensor:
    """Take a tensor that is new, resized or of integers, and so has no difference from the base."""
    first, tensor = values[0]
    cause = "as the base has no floating tensor of that shape to measure a change from"
    for adapter, new in values:
        if adapter.strength != 1:
            raise UsageError(
                f"its {quoted(name)} cannot be scaled, {cause}",
                advice=f"give it a {option('strength')} of 1",
                file=adapter.file,
            )
        if new is not tensor and (new.shape != tensor.shape or not same_bytes(new, tensor)):
            raise UsageError(
                f"its {quoted(name)} cannot be added to that of {first.file}, {cause}",
                advice="fold one, and then the other into that result; the later one's is kept",
                file=adapter.file,
            )
    return tensor
