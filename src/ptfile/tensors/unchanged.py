"""A merge that leaves a tensor bit for bit as it is, if every source has the same values."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from ptfile.tensors.base import Array, Box, Tensor
from ptfile.tensors.computed import CastTensor, Computed
from ptfile.tensors.grains import boxes

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader

FIRST_LOOK, STEP = 1 << 8, 1 << 18  # elements that are compared at once


class UnchangedIfEqual(Computed):
    """The values of `inner`, unless all the terms are equal. Then it has theirs, without rounding errors."""

    __slots__ = ("_are_equal", "_terms")

    def __init__(self, inner: Tensor, terms: Sequence[Tensor]) -> None:
        super().__init__(inner, inner.dtype, inner.shape)
        self._terms = tuple(terms)
        self._are_equal: bool | None = None

    def _parameters(self) -> object:
        return tuple(term._identity() for term in self._terms)

    def _read(self, box: Box, reader: Reader) -> Array:
        if self._are_equal is None:
            compare = partial(self._compare, reader)
            self._are_equal = (
                compare() if reader.kept is None else reader.kept.get(self, 0, compare)
            )
        return (self._widen(self._terms[0]) if self._are_equal else self.inner)._read(box, reader)

    def _widen(self, term: Tensor) -> Tensor:
        return term if term.dtype is self.dtype else CastTensor(term, self.dtype)

    def _compare(self, reader: Reader) -> bool:
        """Read the terms up to their first difference, which in tuned weights is at the start."""
        is_one_type = len({term.dtype for term in self._terms}) == 1
        first, *others = self._terms if is_one_type else map(self._widen, self._terms)
        start = [next(boxes(self.shape, FIRST_LOOK))] if self.size > FIRST_LOOK else []
        for box in chain(start, boxes(self.shape, STEP)):
            values = first._borrow(box, reader).tobytes()
            if any(other._borrow(box, reader).tobytes() != values for other in others):
                return False
        return True
