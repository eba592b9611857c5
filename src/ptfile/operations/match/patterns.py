"""Folds entries that differ only in their numbers into one with placeholders."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ptfile import budget
from ptfile.editing.maps import binding
from ptfile.editing.maps.document import CUTS, JOINS, MapEntry, Recipe
from ptfile.editing.maps.templates import NUMBER, Index, Template
from ptfile.limits import DEFAULT_LIMITS
from ptfile.operations.match.recipes import Item

_PLACES, _COUNTER = "nmijlopqrs", "k"
_HOLE = Template(("",))


class Pattern(NamedTuple):
    entry: MapEntry
    items: list[Item]


def patterns(items: Iterable[Item]) -> Iterator[Pattern]:
    """For people. A number that B changes, as an exporter's counter, is a placeholder of its own."""
    groups: dict[object, list[Item]] = {}
    for item in items:
        words = tuple(tuple(NUMBER.split(name.texts[0])[::2]) for name in _names(item.entry))
        form = _renamed(item.entry, lambda _: _HOLE)
        groups.setdefault((words, form, item.is_recast, item.loss), []).append(item)
    for group in groups.values():
        columns = _columns(group)
        sources = sum(len(NUMBER.findall(n.texts[0])) for n in group[0].entry.recipe.names())
        shared = set(columns[:sources]) & set(columns[sources:])
        apart = [column for column in dict.fromkeys(columns) if column not in shared]
        parts: dict[object, list[Item]] = {}
        for at, item in enumerate(group):
            parts.setdefault(tuple(column[at] for column in apart), []).append(item)
        for part in parts.values() if 2 * len(parts) <= len(group) else [group]:
            yield Pattern(_counted(_generalised(part)), part)


def entries(found: Sequence[Pattern], names: Iterable[str]) -> list[MapEntry]:
    """For a map. A pattern that would not do just what its items do is spelt out."""
    index = Index(names, budget.walk_allowance(DEFAULT_LIMITS))
    faithful = [_is_faithful(pattern, index) for pattern in found]
    # An entry passes over the tensors that one without placeholders reads.
    exact = {
        source
        for pattern, is_kept in zip(found, faithful, strict=True)
        if not is_kept or len(pattern.items) == 1
        for source in _sources(pattern)
    }
    if any(
        len(p.items) > 1 and k and exact & _sources(p) for p, k in zip(found, faithful, strict=True)
    ):
        reads = Counter(source for pattern in found for source in _sources(pattern))
        faithful = [
            k and all(reads[s] == 1 for s in _sources(p))
            for p, k in zip(found, faithful, strict=True)
        ]
    return [
        entry
        for pattern, is_kept in zip(found, faithful, strict=True)
        for entry in ([pattern.entry] if is_kept else [item.entry for item in pattern.items])
    ]


def _sources(pattern: Pattern) -> set[str]:
    return {name.texts[0] for item in pattern.items for name in item.entry.recipe.names()}


def _is_faithful(pattern: Pattern, index: Index) -> bool:
    entry = pattern.entry
    if len({frozenset(name.places) - {_COUNTER} for name in _names(entry)}) > 1:
        return False
    taken = {name for source in entry.recipe.names() for name, _ in index.find(source)}
    return taken == _sources(pattern) and len(binding.uses(entry, index)) == len(pattern.items)


def _names(entry: MapEntry) -> list[Template]:
    return [*entry.recipe.names(), *entry.outputs]


def _columns(group: list[Item]) -> list[tuple[str, ...]]:
    rows = ([n for name in _names(i.entry) for n in NUMBER.findall(name.texts[0])] for i in group)
    return list(zip(*rows, strict=True))


def _renamed(entry: MapEntry, rename: Callable[[Template], Template]) -> MapEntry:
    """In the order of `_names`."""

    def within(recipe: Recipe) -> Recipe:
        inner = (within(s) if isinstance(s, Recipe) else rename(s) for s in recipe.sources)
        return recipe._replace(sources=tuple(inner))

    return MapEntry(within(entry.recipe), tuple(map(rename, entry.outputs)))


def _generalised(group: list[Item]) -> MapEntry:
    columns, places = iter(_columns(group)), dict[object, str]()

    def rename(name: Template) -> Template:
        first, *words = NUMBER.split(name.texts[0])[::2]
        texts, own = [first], []
        for word, column in zip(words, columns, strict=False):
            if len(set(column)) == 1:
                texts[-1] += column[0] + word
            else:
                spare = _PLACES[len(places)] if len(places) < len(_PLACES) else f"n{len(places)}"
                own.append(places.setdefault(column, spare))
                texts.append(word)
        return Template(tuple(texts), tuple(own))

    return _renamed(group[0].entry, rename)


def _counted(entry: MapEntry) -> MapEntry:
    """Sources that are joined, or outputs that are cut, and only count from 0, become one name."""

    def within(recipe: Recipe) -> Recipe:
        if names := [source for source in recipe.sources if isinstance(source, Template)]:
            is_join = any(step.verb in JOINS for step in recipe.steps)
            return recipe._replace(sources=_as_count(names)) if is_join else recipe
        inner = (within(source) for source in recipe.sources if isinstance(source, Recipe))
        return recipe._replace(sources=tuple(inner))

    is_cut = any(step.verb in CUTS for step in entry.recipe.steps)
    return MapEntry(within(entry.recipe), _as_count(entry.outputs) if is_cut else entry.outputs)


def _as_count(names: Sequence[Template]) -> tuple[Template, ...]:
    texts, places = names[0]
    for at, text in enumerate(texts if len(names) > 2 else ()):
        for zero in (found for found in NUMBER.finditer(text) if found[0] == "0"):
            around = (text[: zero.start()], text[zero.end() :])
            counting = Template(
                (*texts[:at], *around, *texts[at + 1 :]), (*places[:at], _COUNTER, *places[at:])
            )
            if all(counting.narrowed({_COUNTER: str(n)}) == name for n, name in enumerate(names)):
                return (counting,)
    return tuple(names)
