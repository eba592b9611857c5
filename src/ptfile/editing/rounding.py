"""Rounds tensors as they are read. It refuses overflow, and counts what does not fit."""

from __future__ import annotations

from collections.abc import Container

from ptfile.dtypes import DType
from ptfile.losses import Accepted
from ptfile.reports import Change
from ptfile.tensors.arithmetic import CheckedCast, describe_overflow
from ptfile.tensors.base import Box, Tensor
from ptfile.tensors.computed import Losses

_LOSSES = (
    ("overflow", "{count:,} finite {values_are} too large for {dtype}"),
    ("underflow", "{count:,} {values_are} too small for {dtype}, and became zero"),
    ("overflow", "{count:,} {values_are} infinite, which {dtype} cannot hold"),
)


def _describe_loss(template: str, count: int, dtype: DType) -> str:
    values_are = "value is" if count == 1 else "values are"
    return template.format(count=count, values_are=values_are, dtype=dtype)


class Rounding:
    """The casts of one draft."""

    def __init__(self, accepted: Accepted) -> None:
        self._accepted = accepted
        # By box, so that reading one twice counts once. Of tied tensors only one may be read.
        self._counts: dict[object, dict[Box, Losses]] = {}
        self._casts: list[tuple[str, DType, dict[Box, Losses]]] = []

    def round(self, name: str, tensor: Tensor, dtype: DType, advice: str) -> Tensor:
        """Cast a tensor. `advice` is for an overflow, with `{}` for a type that is wide enough."""
        counts = self._counts.setdefault((tensor._identity(), dtype), {})
        self._casts.append((name, dtype, counts))
        if "overflow" in self._accepted:  # then the report lists one loss, whatever the values
            advice = ""

        def tally(box: Box, losses: Losses) -> None:
            if overflow := describe_overflow(losses, dtype, advice):
                self._accepted.require(overflow, tensor=name)
            counts[box] = losses

        return tensor._with_values(lambda values: CheckedCast(values, dtype, tally))

    def list_losses(self, unwritten: Container[str] = ()) -> list[Change]:
        """List what has not fitted in the values that were read so far."""
        lossy = [cast for cast in self._casts if cast[2] and cast[0] not in unwritten]
        return [
            Change(kind, name, _describe_loss(detail, count, dtype))
            for index, (kind, detail) in enumerate(_LOSSES)
            for name, dtype, counts in lossy
            if (count := sum(int(losses[index]) for losses in counts.values()))
        ]
