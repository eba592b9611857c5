"""Cuts tensors into boxes, and tells whether those follow the order of storage."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

from ptfile.sources.reader import reads_apart
from ptfile.tensors.base import Box, Shape, StorageOrder, box_shape, shifted, whole

LONG_STRIP = 8 << 10  # bytes; shorter ones cost more in system calls than a spool does
CACHE_LINE = 32  # in elements of 2 bytes, and so whole lines for wider ones too


def _cut(shape: Shape, most_elements: int) -> tuple[int, int]:
    """The last axis that boxes cut, and how many of its indexes each takes."""
    axis = next(a for a in range(len(shape)) if prod(shape[a + 1 :]) <= most_elements)
    return axis, most_elements // prod(shape[axis + 1 :])


def boxes(shape: Shape, most_elements: int) -> Iterator[Box]:
    """Boxes that tile `shape` in C order."""
    if prod(shape) <= most_elements:
        if prod(shape):
            yield whole(shape)
        return
    axis, step = _cut(shape, most_elements)
    inner = whole(shape[axis + 1 :])
    for outer in product(*whole(shape[:axis])):
        for start in range(0, shape[axis], step):
            rows = range(start, min(start + step, shape[axis]))
            yield (*(range(index, index + 1) for index in outer), rows, *inner)


def evened(shape: Shape, most_elements: int) -> int:
    """The least limit that gives no more boxes, so that the last of them is no sliver."""
    if prod(shape) <= most_elements:
        return most_elements
    axis, step = _cut(shape, most_elements)
    count = -(-shape[axis] // step)
    return -(-shape[axis] // count) * prod(shape[axis + 1 :])


def _round_to_lines(shape: Shape, most_elements: int) -> int:
    """Lower a limit so that the rows of a transposed box are whole lines of the processor's cache."""
    if prod(shape) <= most_elements:
        return most_elements
    axis, step = _cut(shape, most_elements)
    return (step - step % CACHE_LINE or step) * prod(shape[axis + 1 :])


def tiles(grains: Sequence[StorageOrder], most_elements: int) -> Iterator[Box]:
    """Boxes that tile a tensor in the order in which it is stored."""
    for grain in grains:
        shape, corner = box_shape(grain.box), tuple(span.start for span in grain.box)
        order = [*grain.axes, *(axis for axis in range(len(shape)) if axis not in grain.axes)]
        stored = tuple(shape[axis] for axis in order)
        for box in boxes(stored, _round_to_lines(stored, most_elements)):
            yield shifted(tuple(box[order.index(axis)] for axis in range(len(shape))), corner)


def are_followed(grains: Sequence[StorageOrder], shape: Shape, most_elements: int) -> bool:
    """Whether, in every grain, each of `boxes` begins where the one before it ended."""
    if prod(shape) <= most_elements:
        return True
    last_cut, _ = _cut(shape, most_elements)
    for grain in grains:
        cut = sorted(axis for axis in grain.axes if axis <= last_cut)
        if list(grain.axes[: len(cut)]) != cut:
            return False
    return True


def has_long_strips(grains: Sequence[StorageOrder], shape: Shape, most_elements: int) -> bool:
    """Whether it is a transposed matrix, of whose stored rows each box can read just its part."""
    if len(grains) != 1 or len(grains[0].axes) != 2 or not grains[0].local_itemsize:
        return False
    axis, step = _cut(shape, most_elements)
    size, length = grains[0].local_itemsize, shape[axis]
    is_matrix = prod(shape[a] for a in grains[0].axes) == prod(shape)
    if not is_matrix or axis != grains[0].axes[1] or step * size < LONG_STRIP:
        return False
    strips = (step, length % step or step)
    return all(reads_apart(strip * size, (length - strip) * size) for strip in strips)
