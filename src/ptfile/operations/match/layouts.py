"""The orders in which a tensor's elements can fill another shape, the simplest first."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice, permutations
from math import isqrt
from typing import NamedTuple

from ptfile.editing.maps.document import Step
from ptfile.operations.match.ways import Steps
from ptfile.tensors.base import Array, Shape, c_strides

MOST_LAYOUTS = 5000
MOST_PERMUTED = 6  # axes


class Rearrangement(NamedTuple):
    """Reshape to `view`, permute by `axes`, and reshape to the target."""

    view: Shape
    axes: Shape

    def steps(self, source: Shape, target: Shape) -> Steps:
        permuted = tuple(self.view[axis] for axis in self.axes)
        steps = [Step("reshape", self.view)] if self.view != source else []
        if list(self.axes) != sorted(self.axes):
            steps.append(Step("permute", self.axes))
        if permuted != target:
            steps.append(Step("reshape", target))
        return tuple(steps)

    def digits(self) -> tuple[tuple[int, int], ...]:
        """Lengths and strides, fastest first. They are equal for layouts that do the same."""
        strides, merged = c_strides(self.view), [(1, 1)]
        for axis in reversed(self.axes):
            length, stride = merged[-1]
            if length * stride == strides[axis]:
                merged[-1] = (length * self.view[axis], stride)
            elif self.view[axis] > 1:
                merged.append((self.view[axis], strides[axis]))
        return tuple(digit for digit in merged if digit[0] > 1)

    def origins(self, positions: Array) -> Array:
        """Where the target's elements at these flat positions lie in the source."""
        found: Array = positions * 0
        for length, stride in self.digits():
            positions, digit = divmod(positions, length)
            found += digit * stride
        return found


def layouts(source: Shape, target: Shape) -> Iterator[Rearrangement]:
    seen = set()
    for layout in islice(_with_repeats(source, target), MOST_LAYOUTS):
        if (digits := layout.digits()) not in seen:
            seen.add(digits)
            yield layout


def permutations_to(source: Shape, target: Shape) -> Iterator[Rearrangement]:
    """Those that need no reshape."""
    for axes in _orders(source):
        if tuple(source[axis] for axis in axes) == target:
            yield Rearrangement(source, axes)


def _with_repeats(source: Shape, target: Shape) -> Iterator[Rearrangement]:
    yield from permutations_to(source, target)
    yield from (Rearrangement(source, axes) for axes in _orders(source))
    for back in _orders(target):
        yield Rearrangement(
            tuple(target[a] for a in back), tuple(map(back.index, range(len(back))))
        )
    for order in _orders(source) if len(source) <= 3 else [tuple(range(len(source)))]:
        for axis in range(len(source)):
            yield from _shuffled_within(source, order, axis)


def _orders(shape: Shape) -> Iterator[Shape]:
    every = permutations(range(len(shape)))
    return every if len(shape) <= MOST_PERMUTED else islice(every, 1)


def _shuffled_within(source: Shape, order: Shape, axis: int) -> Iterator[Rearrangement]:
    """One axis is really several, as heads and halves are, and they change places."""
    for factors, inner in _shuffles(source[axis]):
        view, axes = (*source[:axis], *factors, *source[axis + 1 :]), []
        for old in order:
            if old == axis:
                axes += [axis + step for step in inner]
            else:
                axes.append(old if old < axis else old + len(factors) - 1)
        yield Rearrangement(view, tuple(axes))


def _shuffles(length: int) -> Iterator[tuple[Shape, Shape]]:
    for first in divisors(length):
        yield (first, length // first), (1, 0)
    for first in divisors(length):
        for second in divisors(length // first):
            for inner in ((0, 2, 1), (1, 0, 2), (2, 1, 0)):
                yield (first, second, length // first // second), inner


def divisors(number: int) -> list[int]:
    """Without 1 and itself."""
    small = [n for n in range(2, isqrt(number) + 1) if not number % n]
    return sorted({*small, *(number // n for n in small)})
