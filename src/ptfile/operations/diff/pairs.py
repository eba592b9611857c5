"""Compares the elements of two tensors of one name, box by box."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from ptfile.kernels.distances import Distances, compare
from ptfile.sources.jobs import Job
from ptfile.tensors.base import Box, Tensor
from ptfile.tensors.quantized import QuantizedTensor
from ptfile.tensors.streaming import Pass


class Criteria(NamedTuple):
    atol: float = 0.0
    rtol: float = 0.0
    shapes_only: bool = False
    ignore_dtype: bool = False


class Pair:
    def __init__(self, name: str, old: Tensor, new: Tensor, criteria: Criteria) -> None:
        self.name, self._sides, self._criteria = name, (old, new), criteria
        self._found, (atol, rtol) = Distances(), criteria[:2]
        self._metas = 0 if criteria.shapes_only else old._is_meta + new._is_meta
        is_packed = "p" in (old.dtype.kind, new.dtype.kind)
        self.data: list[Tensor] = []
        are_alike = old.shape == new.shape and (old.dtype is new.dtype or not is_packed)
        self._is_dtype_free = criteria.ignore_dtype and (criteria.shapes_only or not is_packed)
        if are_alike and not (self._metas or criteria.shapes_only):
            self.data = [tensor._dense()._raw() for tensor in self._sides]
        # A tolerance is on the values, however they are stored.
        self._quantized = [side for side in self._sides if isinstance(side, QuantizedTensor)]
        if atol or rtol or not self.data or old.dtype is not new.dtype or len(self._quantized) < 2:
            self._quantized = []
        self.integers = [side._stored._raw() for side in self._quantized]
        self._differing_integers = 0

    def channel_pairs(self) -> Iterator[Pair]:
        if self._quantized and all(side.axis is not None for side in self._quantized):
            old, new = self._quantized
            yield Pair(f"{self.name}.scale", old._scale, new._scale, Criteria())
            yield Pair(f"{self.name}.zero_point", old._zero_point, new._zero_point, Criteria())

    def jobs(self, reading: Pass) -> Iterator[Job]:
        def distances(sides: list[Tensor], box: Box) -> Distances:
            old, new = (reading.values(tensor, box).reshape(-1) for tensor in sides)
            return compare(old, new, (sides[0].dtype, sides[1].dtype), *self._criteria[:2])

        for sides, add in ((self.data, self._add), (self.integers, self._add_integers)):
            if sides:
                yield from reading.map(sides, partial(distances, sides), add, any_order=True)

    def _add_integers(self, found: Distances) -> None:
        self._differing_integers += found.differing

    def _add(self, found: Distances) -> None:
        self._found = self._found.plus(found)

    def difference(self) -> tuple[Any, ...] | None:
        """The fields of a `TensorDifference`, or None if the sides are alike."""
        old, new = self._sides
        found = self._found
        differing = found.differing or self._differing_integers
        are_alike = old.shape == new.shape and (old.dtype is new.dtype or self._is_dtype_free)
        if are_alike and not differing and self._metas != 1:
            return None
        measured = (differing, found.max_abs, found.max_rel, found.rel_norm)
        numbers = measured if self.data else (None,) * 4
        dtypes = (old.dtype.name, new.dtype.name)
        return (self.name, dtypes, (old.shape, new.shape), *numbers)
