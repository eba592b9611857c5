"""Rounds tensors as they are read. It refuses overflow, and counts what does not fit."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from typing import TypeAlias

from ptfile.dtypes import DType
from ptfile.losses import Accepted
from ptfile.reports import Change
from ptfile.tensors.arithmetic import CheckedCast, describe_overflow
from ptfile.tensors.base import Box, Tensor
from ptfile.tensors.computed import Losses

Counts: TypeAlias = dict[object, dict[Box, Losses]]  # by box, so that a second read counts once
_LOSSES = (
    ("overflow", "{count:,} finite {values_are} too large for {dtype}"),
    ("underflow", "{count:,} {values_are} too small for {dtype}, and became zero"),
    ("overflow", "{count:,} {values_are} infinite, which {dtype} cannot hold"),
)


def _describe_loss(template: str, count: int, dtype: DType) -> str:
    values_are = "value is" if count == 1 else "values are"
    return template.format(count=count, values_are=values_are, dtype=dtype)


@dataclass(slots=True)
class _Cast:
    """One tensor's cast. It is called with the losses of each box that has any."""

    accepted: Accepted
    counts: Counts
    name: str
    tensor: Tensor
    dtype: DType
    advice: str

    @property
    def key(self) -> object:
        """Tied tensors share their counts, since only one of them may be read."""
        return self.tensor._identity(), self.dtype

    def __call__(self, box: Box, losses: Losses) -> None:
        if overflow := describe_overflow(losses, self.dtype, self.advice):
            self.accepted.require(overflow, tensor=self.name)
        self.counts.setdefault(self.key, {})[box] = losses


class Rounding:
    """The casts of one draft."""

    def __init__(self, accepted: Accepted) -> None:
        self._accepted = accepted
        self._counts: Counts = {}
        self._casts: list[_Cast] = []

    def round(self, name: str, tensor: Tensor, dtype: DType, advice: str) -> Tensor:
        """Cast a tensor. `advice` is for an overflow, with `{}` for a type that is wide enough."""
        if "overflow" in self._accepted:  # then the report lists one loss, whatever the values
            advice = ""
        self._casts.append(
            tally := _Cast(self._accepted, self._counts, name, tensor, dtype, advice)
        )
        return tensor._with_values(lambda values: CheckedCast(values, dtype, tally))

    def list_losses(self, unwritten: Container[str] = ()) -> list[Change]:
        """List what has not fitted in the values that were read so far."""
        if not self._counts:
            return []
        lossy = [c for c in self._casts if c.key in self._counts and c.name not in unwritten]
        return [
            Change(kind, cast.name, _describe_loss(detail, count, cast.dtype))
            for index, (kind, detail) in enumerate(_LOSSES)
            for cast in lossy
            if (count := sum(int(losses[index]) for losses in self._counts[cast.key].values()))
        ]
