"""Derives a tensor whose values say little as its neighbour was: a bias of zeros, as its weight."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from math import prod

from ptfile.operations.match.candidates import SHORTLIST, CandidatePool
from ptfile.operations.match.derivations import (
    OTHER_ORDER,
    AxisSlice,
    Derivation,
    Steps,
    Tensors,
    is_plain,
)
from ptfile.operations.match.name_similarity import NameSimilarity, find_common_prefix, mask_numbers
from ptfile.operations.match.rearrangements import Rearrangement
from ptfile.tensors.base import Shape

MOST_EXAMPLES = 12  # under one parent


class NeighbourAnalogies:
    """Remembers how targets were sliced, joined and shuffled, and suggests the same for others."""

    def __init__(self, sources: Tensors, targets: Tensors, similarity: NameSimilarity) -> None:
        self._sources, self._targets, self._similarity = sources, targets, similarity
        self._examples: dict[str, list[tuple[str, Derivation]]] = {}  # by parent in B
        self._shuffles: dict[str, tuple[Shape, Steps]] = {}  # by parent in B
        self._steps: dict[str, set[Steps]] = {}  # by the name in B, with its numbers masked
        self._names = sorted(sources)
        self._by_size: dict[int, CandidatePool] = {}
        for name, tensor in sources.items():
            if is_plain(tensor):
                pool = self._by_size.setdefault(tensor.size, CandidatePool())
                pool.candidates.append(Derivation((name,)))

    def learn(self, name: str, derivation: Derivation) -> None:
        """Keep a target's accepted derivation as an example for its neighbours."""
        steps, parents = derivation.steps[0], self._similarity.new[name].parents
        self._steps.setdefault(mask_numbers(name), set()).add(steps)
        if [step.verb for step in steps[:2]] == ["reshape", "permute"]:
            self._shuffles[parents[-1]] = self._sources[derivation.source].shape, steps
        for parent in parents:
            examples = self._examples.setdefault(parent, [])
            if not derivation.is_whole and len(examples) < MOST_EXAMPLES:
                examples.append((name, derivation))

    def propose(self, name: str) -> Iterator[Derivation]:
        """Yield candidates like the examples under the nearest parent with an explained target."""
        features = self._similarity.new
        parents = reversed(features[name].parents)
        nearest = next((self._examples[p] for p in parents if p in self._examples), [])
        alike = {neighbour: features.count_shared(name, neighbour) for neighbour, _ in nearest}
        nearest = [pair for pair in nearest if alike[pair[0]] == max(alike.values())][:3]
        for neighbour, example in nearest if is_plain(self._targets[name]) else ():
            first, made = self._sources[example.source], self._targets[neighbour]
            size, rest = divmod(self._targets[name].size * first.size, made.size)
            if rest or size not in self._by_size:
                continue
            if example.source_slice is None:
                yield from self._propose_joins(name, made.shape, example, size)
                continue
            for other in self._by_size[size].shortlist(name, self._similarity):
                shape = self._sources[other.source].shape
                for axis in _find_like_axes(example.source_slice, first.shape, shape):
                    yield other._replace(source_slice=example.source_slice._replace(axis=axis))

    def scale_like_other_layers(self, name: str, derivation: Derivation) -> Derivation:
        """Give zeros the factor that the same tensor has in all other layers."""
        known = self._steps.get(mask_numbers(name), set())
        if len(known) != 1 or not derivation.is_whole:
            return derivation
        (steps,) = known
        moves = tuple(step for step in steps if step.verb != "scale")
        return derivation._replace(steps=(steps,)) if moves == derivation.steps[0] else derivation

    def shuffle_like_sibling(self, name: str, derivation: Derivation) -> Derivation:
        """Shuffle a constant bias as the rows of its weight were, which its values cannot show."""
        known = self._shuffles.get(self._similarity.new[name].parents[-1])
        target = self._targets[name]
        if known is None or not derivation.is_whole or known[0][0] != target.size:
            return derivation
        view, axes = (step.value for step in known[1][:2])
        count = len(view) - len(known[0]) + 1
        order = tuple(axis for axis in axes if axis < count)
        if prod(view[:count]) != target.size or order == tuple(range(count)):
            return derivation
        shapes = self._sources[derivation.source].shape, target.shape
        steps = Rearrangement(view[:count], order).to_steps(*shapes)
        return derivation._replace(steps=(steps,), alternatives=(OTHER_ORDER,))

    def _propose_joins(
        self, name: str, example_shape: Shape, example: Derivation, size: int
    ) -> Iterator[Derivation]:
        """Yield joins of the siblings of the example's sources: `q.bias` for its `q.weight`."""
        ending = find_common_prefix([source[::-1] for source in example.sources])[::-1]
        while ending[:1].isalnum():
            ending = ending[1:]
        stems = [source.removesuffix(ending) + ending[:1] for source in example.sources]
        at, places = bisect_left(self._names, stems[0]), example.target_slices
        for first in self._names[at : at + 4 * SHORTLIST]:
            if first.startswith(stems[0]) and self._sources[first].size == size:
                sources = tuple(stem + first.removeprefix(stems[0]) for stem in stems)
                for axis in _find_like_axes(places[0], example_shape, self._targets[name].shape):
                    if all(source in self._sources for source in sources):
                        moved = tuple(place._replace(axis=axis) for place in places)
                        yield Derivation(sources, target_slices=moved)


def _find_like_axes(part: AxisSlice, example: Shape, shape: Shape) -> Iterator[int]:
    """Yield the axes of `shape` on which a slice of the `example` shape could lie."""
    if part.stack_index is None or shape[:1] == example[:1]:
        for axis in range(part.stack_index is not None, len(shape)):
            if shape[axis] == example[part.axis]:
                yield axis
