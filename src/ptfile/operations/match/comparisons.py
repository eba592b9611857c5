"""Compares all the elements of two tensors of one shape, in constant memory."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from math import inf

from ptfile.kernels.casts import numbers
from ptfile.kernels.distances import Distances, compare
from ptfile.operations.match.derivations import to_dense
from ptfile.operations.match.fingerprints import make_unchecked_pass
from ptfile.tensors.base import Array, Box, Tensor


class _FirstDifference(Exception):
    """Ends a comparison at its first difference."""


def measure_error(
    source: Tensor, target: Tensor, threads: int | None, *, must_be_equal: bool = False
) -> float:
    """Return the norm of the difference over that of the target.

    With `must_be_equal`, the first difference ends the read, and the error is infinite.
    """
    source, target = to_dense(source), to_dense(target)
    reading, total = make_unchecked_pass([source, target], threads), Distances()

    def compare_box(box: Box) -> Distances:
        old, new = (reading.values(side, box).reshape(-1) for side in (source, target))
        return compare(old, new, (source.dtype, target.dtype))

    def add(found: Distances) -> None:
        nonlocal total
        if found.differing and must_be_equal:
            raise _FirstDifference
        total = total.plus(found)

    with suppress(_FirstDifference):
        if target.size:
            reading.run(reading.map([source, target], compare_box, add, any_order=True))
        return total.rel_norm
    return inf


def holds_everywhere(
    test: Callable[[Array, Array], bool], source: Tensor, target: Tensor, threads: int | None
) -> bool:
    """Whether each block of the two tensors passes a test. The first that fails ends the read."""
    reading = make_unchecked_pass([source, target], threads)

    def test_box(box: Box) -> bool:
        return test(*(numbers(reading.values(side, box), side.dtype) for side in (source, target)))

    def require(has_passed: bool) -> None:
        if not has_passed:
            raise _FirstDifference

    with suppress(_FirstDifference):
        reading.run(reading.map([source, target], test_box, require, any_order=True))
        return True
    return False
