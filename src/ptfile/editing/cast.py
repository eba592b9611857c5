"""`dtype`: casts floating tensors as they are written, and counts what does not fit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ptfile.dtypes import DType
from ptfile.errors import warn
from ptfile.reports import Change
from ptfile.tensors.base import Box, Tensor
from ptfile.tensors.computed import CastTensor, Losses
from ptfile.text import listing

_LOSSES = (
    ("overflow", "{:,} finite values are too large for {}"),
    ("underflow", "{:,} values are too small for {}, and became zero"),
    ("overflow", "{:,} values are infinite, which {} cannot hold"),
)


class _Cast(NamedTuple):
    result: Tensor
    counts: dict[Box, Losses]  # by box, so that reading one twice counts once


class Casting:
    def __init__(self, dtype: DType | None) -> None:
        self._dtype = dtype
        # Tied tensors share their counts, since only one of them may be read.
        self._counts: dict[object, dict[Box, Losses]] = {}
        self._casts: dict[int, _Cast] = {}

    def would_change(self, tensor: Tensor) -> bool:
        return self._dtype is not None and tensor.dtype.kind == "f" and tensor.dtype != self._dtype

    def apply(self, tensor: Tensor) -> Tensor:
        dtype = self._dtype
        if dtype is None or not self.would_change(tensor):
            return tensor
        counts = self._counts.setdefault(tensor._identity(), {})
        result = tensor._with_values(
            lambda values: CastTensor(values._unrounded(), dtype, counts.__setitem__)
        )
        self._casts[id(result)] = _Cast(result, counts)
        return result

    @property
    def has_losses(self) -> bool:
        return any(self._counts.values())

    def warn_of_losses(self, written: Mapping[str, Tensor], file: str) -> None:
        """For a call that has no report."""
        losses = self.losses(written)
        for kind in ("overflow", "underflow"):
            if found := [loss for loss in losses if loss.kind == kind]:
                names = listing([loss.name for loss in found])
                warn(f"{file}: {kind} in {names}; in the first, {found[0].detail}")

    def losses(self, written: Mapping[str, Tensor]) -> list[Change]:
        """What has not fitted so far, under each name of `written`, and then in unnamed tensors."""
        casts = [(name, cast) for name, t in written.items() if (cast := self._casts.get(id(t)))]
        told = {id(cast.counts) for _, cast in casts}
        casts += [(c.result._name, c) for c in self._casts.values() if id(c.counts) not in told]
        return [
            Change(kind, name, detail.format(count, self._dtype))
            for index, (kind, detail) in enumerate(_LOSSES)
            for name, cast in casts
            if (count := sum(losses[index] for losses in cast.counts.values()))
        ]
