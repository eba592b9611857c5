"""Lists the ways to move a tensor's elements so that it gets another's shape."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, combinations, islice, permutations
from math import isqrt
from typing import NamedTuple

import numpy as np

from ptfile.editing.maps.document import Step
from ptfile.operations.match.derivations import Steps
from ptfile.tensors.base import Array, Shape, c_strides

MOST_REARRANGEMENTS = 5000
MOST_PERMUTED = 6  # axes
MOST_REORDERED = 4  # parts that change places: an LSTM's gates
MOST_VARIED = 6  # of the simplest rearrangements, which are also tried flipped and reordered


class Rearrangement(NamedTuple):
    """A reshape to `view`, a permutation by `axes`, and a reshape to the target's shape.

    Before those comes `first`, if the source is flipped or its parts are reordered.
    """

    view: Shape
    axes: Shape
    first: Step | None = None

    def to_steps(self, source: Shape, target: Shape) -> Steps:
        """Return the steps of a map that do this, less those that would change nothing."""
        permuted = tuple(self.view[axis] for axis in self.axes)
        steps = [self.first] if self.first else []
        if self.view != source:
            steps.append(Step("reshape", self.view))
        if list(self.axes) != sorted(self.axes):
            steps.append(Step("permute", self.axes))
        if permuted != target:
            steps.append(Step("reshape", target))
        return tuple(steps)

    def reduce_strides(self) -> tuple[tuple[int, int], ...]:
        """Return merged lengths and strides, fastest first. Equivalent orders share them."""
        strides, merged = c_strides(self.view), [(1, 1)]
        for axis in reversed(self.axes):
            length, stride = merged[-1]
            if length * stride == strides[axis]:
                merged[-1] = (length * self.view[axis], stride)
            elif self.view[axis] > 1:
                merged.append((self.view[axis], strides[axis]))
        return tuple(digit for digit in merged if digit[0] > 1)

    def map_positions(self, positions: Array, source: Shape) -> Array:
        """Map flat positions in the target to the flat positions in the source that fill them."""
        found: Array = positions * 0
        for length, stride in self.reduce_strides():
            positions, digit = divmod(positions, length)
            found += digit * stride
        if self.first is None:
            return found
        index, (verb, value, along) = list(np.unravel_index(found, source)), self.first
        if verb == "flip":
            for axis in value:
                index[axis] = source[axis] - 1 - index[axis]
        else:
            length = source[along] // len(value)
            index[along] = np.take(value, index[along] // length) * length + index[along] % length
        return np.asarray(np.ravel_multi_index(index, source))


def list_rearrangements(source: Shape, target: Shape) -> Iterator[Rearrangement]:
    """Yield each distinct rearrangement from one shape to another, the simplest first."""
    seen: dict[object, Rearrangement] = {}
    for each in islice(_list_with_repeats(source, target), MOST_REARRANGEMENTS):
        if seen.setdefault(each.reduce_strides(), each) is each:
            yield each
    for each in dict.fromkeys(
        chain(list_permutations(source, target), islice(seen.values(), MOST_VARIED))
    ):
        yield from (each._replace(first=step) for step in _list_first_steps(source))


def list_other_orders(
    found: Rearrangement, source: Shape, target: Shape
) -> Iterator[Rearrangement]:
    """Yield the rearrangements that differ from one in the order of the axes."""
    for each in list_permutations(source, target):
        if each.reduce_strides() != found.reduce_strides():
            yield each._replace(first=found.first)


def list_moves_within_axes(found: Rearrangement, source: Shape) -> Iterator[Rearrangement]:
    """Yield the rearrangements that differ from one by a flip, a reordering or a shuffle."""
    steps = (step for step in (None, *_list_first_steps(source)) if step != found.first)
    yield from (found._replace(first=step) for step in steps)
    for axis in range(len(source)) if found.view == source else ():
        yield from islice(_shuffle_within_axis(source, found.axes, axis), MOST_REARRANGEMENTS)


def _list_first_steps(shape: Shape) -> Iterator[Step]:
    """Yield each flip of a tensor, and each reordering of a few equal parts of one axis."""
    axes = [axis for axis, length in enumerate(shape[:MOST_PERMUTED]) if length > 1]
    for count in range(1, len(axes) + 1):
        yield from (Step("flip", flipped) for flipped in combinations(axes, count))
    for count in range(2, MOST_REORDERED + 1):
        for axis in (axis for axis in axes if shape[axis] % count == 0):
            for order in islice(permutations(range(count)), 1, None):
                is_flip = count == shape[axis] and order == tuple(reversed(range(count)))
                if not (is_flip or order == (2, 3, 0, 1)):  # which swaps two halves
                    yield Step("reorder", order, axis)


def list_permutations(source: Shape, target: Shape) -> Iterator[Rearrangement]:
    """Yield the rearrangements that only permute axes, and need no reshape."""
    for axes in _list_axis_orders(source):
        if tuple(source[axis] for axis in axes) == target:
            yield Rearrangement(source, axes)


def _list_with_repeats(source: Shape, target: Shape) -> Iterator[Rearrangement]:
    yield from list_permutations(source, target)
    yield from (Rearrangement(source, axes) for axes in _list_axis_orders(source))
    for back in _list_axis_orders(target):
        view = tuple(target[axis] for axis in back)
        yield Rearrangement(view, tuple(map(back.index, range(len(back)))))
    fitting = [*(each.axes for each in list_permutations(source, target)), (*range(len(source)),)]
    for order in _list_axis_orders(source) if len(source) <= 3 else dict.fromkeys(fitting):
        for axis in range(len(source)):
            yield from _shuffle_within_axis(source, order, axis)


def _list_axis_orders(shape: Shape) -> Iterator[Shape]:
    every = permutations(range(len(shape)))
    return every if len(shape) <= MOST_PERMUTED else islice(every, 1)


def _shuffle_within_axis(source: Shape, order: Shape, axis: int) -> Iterator[Rearrangement]:
    """Yield rearrangements that view one axis as several, such as heads, and reorder those."""
    for factors, inner in _list_factorings(source[axis]):
        view, axes = (*source[:axis], *factors, *source[axis + 1 :]), []
        for old in order:
            if old == axis:
                axes += [axis + step for step in inner]
            else:
                axes.append(old if old < axis else old + len(factors) - 1)
        yield Rearrangement(view, tuple(axes))


def _list_factorings(length: int) -> Iterator[tuple[Shape, Shape]]:
    """Yield each split of a length into two or three factors, with a new order for them."""
    for first in list_divisors(length):
        yield (first, length // first), (1, 0)
    for first in list_divisors(length):
        for second in list_divisors(length // first):
            for inner in ((0, 2, 1), (1, 0, 2), (2, 1, 0)):
                yield (first, second, length // first // second), inner


def list_divisors(number: int) -> list[int]:
    """List the divisors of a number, without 1 and the number itself."""
    small = [n for n in range(2, isqrt(number) + 1) if not number % n]
    return sorted({*small, *(number // n for n in small)})
