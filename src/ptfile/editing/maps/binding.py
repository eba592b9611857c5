"""Which tensors an entry reads: one `Use` of it for each layer that a checkpoint has."""

from __future__ import annotations

from collections.abc import Container, Iterator
from itertools import product
from typing import NamedTuple

from ptfile.editing.maps.document import MapEntry
from ptfile.editing.maps.templates import REST, Binding, Index, Template
from ptfile.errors import UsageError
from ptfile.text import quoted

_Found = list[tuple[str, Binding]]


class Use(NamedTuple):
    binding: Binding  # of the placeholders that are on both sides
    found: dict[Template, _Found]  # for the sources that have all of those


def precedence(entry: MapEntry) -> tuple[int, int]:
    """Lowest first: exact outputs, numbered ones, then `{*}` with the most text around it."""
    sources = list(entry.recipe.names())
    if around := [sum(map(len, name.texts)) for name in sources if REST in name.places]:
        return 2, -max(around)
    return int(bool(_shared(entry, sources))), 0


def _shared(entry: MapEntry, sources: list[Template]) -> list[str]:
    known = {place for name in sources for place in name.places}
    return [place for place in dict.fromkeys(entry.outputs[0].places) if place in known]


def _find_sources(
    entry: MapEntry, index: Index
) -> Iterator[tuple[Binding, Template, str, Binding]]:
    """Yield each name that an entry reads, after the values of the placeholders that its outputs share."""
    sources = list(dict.fromkeys(entry.recipe.names()))
    shared = _shared(entry, sources)
    for source in sources:
        for name, binding in index.find(source) if set(shared) <= set(source.places) else ():
            yield {place: binding[place] for place in shared}, source, name, binding


def uses(entry: MapEntry, index: Index) -> list[Use]:
    by_values: dict[tuple[str, ...], Use] = {}
    for shared, source, name, binding in _find_sources(entry, index):
        use = by_values.setdefault(tuple(shared.values()), Use(shared, {}))
        use.found.setdefault(source, []).append((name, binding))
    return list(by_values.values())


def count_uses(entry: MapEntry, index: Index) -> int:
    return len({tuple(shared.values()) for shared, *_ in _find_sources(entry, index)})


def is_spent(use: Use, taken: Container[str]) -> bool:
    return all(name in taken for found in use.found.values() for name, _ in found)


class Sources(NamedTuple):
    names: dict[Template, list[str]]
    counts: dict[str, int]  # how many numbers each gathered placeholder runs through


def sources_of(entry: MapEntry, use: Use, index: Index) -> Sources:
    """Refuses a use that has only some of its tensors."""
    found = {
        source: use.found.get(source) or list(index.find(source.narrowed(use.binding)))
        for source in entry.recipe.names()
    }
    spellings: dict[str, dict[str, None]] = {}
    for matches in found.values():
        for _, binding in matches:
            for place in binding.keys() - use.binding.keys():
                spellings.setdefault(place, {})[binding[place]] = None
    numbers = {place: _from_zero(list(spelled)) for place, spelled in spellings.items()}
    names: dict[Template, list[str]] = {}
    for source in found:
        gathered = [place for place in dict.fromkeys(source.places) if place not in use.binding]
        ranges = [numbers.get(place, ["0"]) for place in gathered]
        listed = names[source] = []
        for values in product(*ranges):
            name = source.filled(use.binding | dict(zip(gathered, values, strict=True)))
            if name not in index.names:
                present = next(iter(use.found.values()))[0][0]
                gap = "; gathered numbers must run from 0 without a gap" if gathered else ""
                raise UsageError(f"there is {quoted(present)}, but no {quoted(name)}{gap}")
            listed.append(name)
    return Sources(names, {place: len(spelled) for place, spelled in numbers.items()})


def _from_zero(spelled: list[str]) -> list[str]:
    """0, 1, 2 and so on, as many as were found, each with the leading zeros that it had."""
    by_value = {text.lstrip("0") or "0": text for text in spelled}
    return [by_value.get(str(number), str(number)) for number in range(len(spelled))]
