"""Finds a regular new order of the indexes along one axis, as of Falcon's q, k and v regrouped."""

from __future__ import annotations

import numpy as np

from ptfile.editing.maps.document import Step
from ptfile.operations.match.comparisons import measure_error
from ptfile.operations.match.derivations import Steps, apply_steps
from ptfile.operations.match.fingerprints import get_rounding, sum_along_axes
from ptfile.operations.match.rearrangements import list_permutations
from ptfile.tensors.base import Array, Tensor
from ptfile.tensors.computed import CastTensor

MOST_PARTS = 1 << 14
# Different distances between indexes that become neighbours. An order with more may have come from
# the weights, as when channels are sorted by size, and would not hold for another checkpoint.
MOST_JUMPS, INDEXES_PER_JUMP = 12, 4


def find_reordering(source: Tensor, target: Tensor, threads: int | None) -> Steps | None:
    """Find steps that reorder one axis of a source, and maybe permute its axes, to give a target."""
    permutations = list(list_permutations(source.shape, target.shape))
    if not permutations:
        return None
    old, new = (_sum_each_index(each, target, threads) for each in (source, target))
    rounded = CastTensor(source, target.dtype)
    for permutation in permutations:
        for at, axis in enumerate(permutation.axes):
            if axis in old and (order := _find_order(old[axis], new[at])):
                first = Step("reorder", order, axis)
                steps = permutation._replace(first=first).to_steps(source.shape, target.shape)
                laid = apply_steps(rounded, steps)
                if not measure_error(laid, target, threads, must_be_equal=True):
                    return steps
    return None


def _sum_each_index(tensor: Tensor, target: Tensor, threads: int | None) -> dict[int, Array]:
    """Take for each axis the fingerprints of its indexes, in the target's precision."""
    tables = sum_along_axes(tensor, get_rounding(target), threads)
    return {axis: table.sum(0, np.uint32) for axis, table in tables.items()}


def _find_order(old: Array, new: Array) -> tuple[int, ...]:
    """Find the order of the fewest equal parts that turns `old` into `new`, if it is regular."""
    if np.array_equal(old, new) or not np.array_equal(np.sort(old), np.sort(new)):
        return ()
    origins = np.empty(len(old), np.int64)
    origins[np.argsort(new, kind="stable")] = np.argsort(old, kind="stable")
    jumps = np.diff(origins)
    has_twins = len(np.unique(old)) < len(old)  # which could be in each other's places
    if has_twins or len(np.unique(jumps)) > min(MOST_JUMPS, len(old) / INDEXES_PER_JUMP):
        return ()
    length = np.gcd.reduce([len(old), origins[0], *origins[1:][jumps != 1]])
    order = origins[::length] // length
    return tuple(order.tolist()) if len(order) <= MOST_PARTS else ()
