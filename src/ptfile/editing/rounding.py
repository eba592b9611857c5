"""Rounds tensors as they are read. It refuses overflow, and counts what does not fit."""

from __future__ import annotations

from collections.abc import Container
from functools import partial

from ptfile.dtypes import DType
from ptfile.losses import Accepted
from ptfile.reports import Change
from ptfile.tensors.arithmetic import CheckedCast, describe_overflow
from ptfile.tensors.base import Box, Tensor
from ptfile.tensors.computed import Losses, Tally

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
        # By a cast's identity, since only one of tied tensors may be read. Then by box, so that a
        # second read counts once.
        self._counts: dict[object, dict[Box, Losses]] = {}
        self._names: list[str] = []
        self._casts: list[Tensor] = []
        self._tallies: dict[str, Tally] = {}  # by their advice

    def round(self, name: str, tensor: Tensor, dtype: DType, advice: str) -> Tensor:
        """Cast a tensor. `advice` is for an overflow, with `{}` for a type that is wide enough."""
        if advice not in self._tallies:
            self._tallies[advice] = partial(self._count, advice)
        made: list[Tensor] = []

        def cast(values: Tensor) -> Tensor:
            made.append(CheckedCast(values, dtype, self._tallies[advice]))
            return made[-1]

        rounded = tensor._with_values(cast)
        self._names.append(name)
        self._casts.append(made[-1])  # a nested tensor's parts come first, and have their own names
        return rounded

    def _count(self, advice: str, cast: Tensor, box: Box, losses: Losses) -> None:
        if "overflow" in self._accepted:  # then the report lists one loss, whatever the values
            if overflow := describe_overflow(losses, cast.dtype, ""):
                self._accepted.require(overflow)
        elif overflow := describe_overflow(losses, cast.dtype, advice):
            self._accepted.require(overflow, tensor=self._find_name(cast))
        self._counts.setdefault(cast._identity(), {})[box] = losses

    def _find_name(self, cast: Tensor) -> str:
        pairs, key = zip(self._names, self._casts, strict=True), cast._identity()
        return next((name for name, each in pairs if each._identity() == key), "")

    def list_losses(self, unwritten: Container[str] = ()) -> list[Change]:
        """List what has not fitted in the values that were read so far."""
        casts = zip(self._names, self._casts, strict=True) if self._counts else ()
        lossy = [
            (name, cast.dtype, self._counts[key].values())
            for name, cast in casts
            if (key := cast._identity()) in self._counts and name not in unwritten
            if name or not self._find_name(cast)  # a nested tensor's buffer may be its one part
        ]
        return [
            Change(kind, name, _describe_loss(detail, count, dtype))
            for index, (kind, detail) in enumerate(_LOSSES)
            for name, dtype, boxes in lossy
            if (count := sum(int(losses[index]) for losses in boxes))
        ]
