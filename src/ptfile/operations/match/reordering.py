"""Finds a tensor whose equal parts have changed places, as a port does to gates."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np

from ptfile.operations.match.fingerprints import margins, rounding_of
from ptfile.operations.match.ways import SliceWindow, Way
from ptfile.tensors.base import Array, Tensor

MOST_PARTS = 4  # an LSTM's gates


def reorderings(
    name: str, source: Tensor, target: Tensor, threads: int | None
) -> Iterator[list[Way]]:
    """Each is a way for every part of the target."""
    old, new = (margins(side, rounding_of(target), threads) for side in (source, target))
    for count, axis, new_axis in product(range(2, MOST_PARTS + 1), old, new):
        if source.shape[axis] % count or target.shape[new_axis] % count:
            continue
        before, after = _sums(old[axis], count), _sums(new[new_axis], count)
        if before != after and sorted(set(before)) == sorted(after):
            yield [
                Way(
                    (name,),
                    _part(source, axis, before.index(total), count),
                    (_part(target, new_axis, at, count),),
                )
                for at, total in enumerate(after)
            ]


def _sums(table: Array, count: int) -> list[int]:
    return list(table.reshape(len(table), count, -1).sum((0, 2), np.uint32).tolist())


def _part(tensor: Tensor, axis: int, index: int, count: int) -> SliceWindow:
    length = tensor.shape[axis] // count
    return SliceWindow(axis, index * length, (index + 1) * length)


def rejoined(parts: list[Way], source: Tensor) -> Way:
    """The confirmed parts as one way, each of whose layouts begins with its cut."""
    return Way(
        tuple(part.sources[0] for part in parts),
        places=tuple(part.places[0] for part in parts),
        layouts=tuple(part.cut.steps(source.shape) + part.layouts[0] for part in parts if part.cut),
    )
