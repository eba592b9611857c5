"""Lists the reshapes and permutations that turn a tensor of one shape into another."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice, permutations
from math import isqrt
from typing import NamedTuple

from ptfile.editing.maps.document import Step
from ptfile.operations.match.derivations import Steps
from ptfile.tensors.base import Array, Shape, c_strides

MOST_REARRANGEMENTS = 5000
MOST_PERMUTED = 6  # axes


class Rearrangement(NamedTuple):
    """A reshape to `view`, a permutation by `axes`, and a reshape to the target's shape."""

    view: Shape
    axes: Shape

    def to_steps(self, source: Shape, target: Shape) -> Steps:
        """Return the steps of a map that do this, less those that would change nothing."""
        permuted = tuple(self.view[axis] for axis in self.axes)
        steps = [Step("reshape", self.view)] if self.view != source else []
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

    def map_positions(self, positions: Array) -> Array:
        """Map flat positions in the target to the flat positions in the source that fill them."""
        found: Array = positions * 0
        for length, stride in self.reduce_strides():
            positions, digit = divmod(positions, length)
            found += digit * stride
        return found


def list_rearrangements(source: Shape, target: Shape) -> Iterator[Rearrangement]:
    """Yield each distinct rearrangement from one shape to another, the simplest first."""
    seen = set()
    for each in islice(_list_with_repeats(source, target), MOST_REARRANGEMENTS):
        if (strides := each.reduce_strides()) not in seen:
            seen.add(strides)
            yield each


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
    for order in _list_axis_orders(source) if len(source) <= 3 else [tuple(range(len(source)))]:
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
