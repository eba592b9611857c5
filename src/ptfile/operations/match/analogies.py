"""Proposes that a tensor was cut or joined as its neighbour was: a bias of zeros, as its weight."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from math import prod

from ptfile.operations.match.layouts import Rearrangement
from ptfile.operations.match.naming import FEW, Affinity, Pool, shared
from ptfile.operations.match.ways import OTHER_ORDER, SliceWindow, Steps, Tensors, Way, is_plain
from ptfile.tensors.base import Shape

MOST_EXAMPLES = 12


class Analogies:
    def __init__(self, sources: Tensors, targets: Tensors, affinity: Affinity) -> None:
        self._sources, self._targets, self._affinity = sources, targets, affinity
        self._examples: dict[str, list[tuple[str, Way]]] = {}
        self._shuffles: dict[str, tuple[Shape, Steps]] = {}  # by parent in B
        self._names = sorted(sources)
        self._by_size: dict[int, Pool] = {}
        for name, tensor in sources.items():
            if is_plain(tensor):
                self._by_size.setdefault(tensor.size, Pool()).ways.append(Way((name,)))

    def learn(self, name: str, way: Way) -> None:
        steps = way.layouts[0]
        if [step.verb for step in steps[:2]] == ["reshape", "permute"]:
            shape = self._sources[way.sources[0]].shape
            self._shuffles[self._affinity.new[name].parents[-1]] = shape, steps
        for parent in self._affinity.new[name].parents:
            examples = self._examples.setdefault(parent, [])
            if (way.cut or way.places) and len(examples) < MOST_EXAMPLES:
                examples.append((name, way))

    def ways(self, name: str) -> Iterator[Way]:
        """After the examples under its nearest parent that has any settled tensor."""
        parents = reversed(self._affinity.new[name].parents)
        nearest = next((self._examples[p] for p in parents if p in self._examples), [])
        alike = {example: self._affinity.new.likeness(name, example) for example, _ in nearest}
        nearest = [pair for pair in nearest if alike[pair[0]] == max(alike.values())][:3]
        for example, way in nearest if is_plain(self._targets[name]) else ():
            first = self._sources[way.sources[0]]
            size, rest = divmod(self._targets[name].size * first.size, self._targets[example].size)
            if rest or size not in self._by_size:
                continue
            if way.cut is None:
                yield from self._joined(name, self._targets[example].shape, way, size)
                continue
            for other in self._by_size[size].near(name, self._affinity):
                shape = self._sources[other.sources[0]].shape
                for axis in _axes_like(way.cut, first.shape, shape):
                    yield other._replace(cut=way.cut._replace(axis=axis))

    def shuffled_alike(self, name: str, way: Way) -> Way:
        """A constant bias cannot show that it is shuffled with the rows of its weight."""
        known, target = (
            self._shuffles.get(self._affinity.new[name].parents[-1]),
            self._targets[name],
        )
        if known is None or way.cut or way.places or known[0][0] != target.size:
            return way
        view, axes = (step.value for step in known[1][:2])
        count = len(view) - len(known[0]) + 1
        order = tuple(axis for axis in axes if axis < count)
        if prod(view[:count]) != target.size or order == tuple(range(count)):
            return way
        steps = Rearrangement(view[:count], order).steps(
            self._sources[way.sources[0]].shape, target.shape
        )
        return way._replace(layouts=(steps,), doubts=(OTHER_ORDER,))

    def _joined(self, name: str, example: Shape, way: Way, size: int) -> Iterator[Way]:
        ending = shared([source[::-1] for source in way.sources])[::-1]
        while ending[:1].isalnum():
            ending = ending[1:]
        stems = [source.removesuffix(ending) + ending[:1] for source in way.sources]
        at = bisect_left(self._names, stems[0])
        for first in self._names[at : at + 4 * FEW]:
            if first.startswith(stems[0]) and self._sources[first].size == size:
                sources = tuple(stem + first.removeprefix(stems[0]) for stem in stems)
                for axis in _axes_like(way.places[0], example, self._targets[name].shape):
                    if all(source in self._sources for source in sources):
                        yield Way(sources, places=tuple(p._replace(axis=axis) for p in way.places))


def _axes_like(window: SliceWindow, example: Shape, shape: Shape) -> Iterator[int]:
    """The axes of `shape` on which the example's window could lie."""
    if window.slab is None or shape[:1] == example[:1]:
        for axis in range(window.slab is not None, len(shape)):
            if shape[axis] == example[window.axis]:
                yield axis
