"""What every adapter method gives: the change to one layer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ptfile import lazy
from ptfile.errors import CorruptError
from ptfile.tensors.arithmetic import RescaledToNorm
from ptfile.tensors.base import Shape, Tensor


@dataclass(frozen=True, kw_only=True)
class Update(ABC):
    """A layer's weight gains `scale` times a change. Shapes have the outputs first."""

    scale: float = 1
    is_embedding: bool = False
    magnitude: Tensor | None = None  # DoRA's norm for each output
    magnitude_axis: int = 0  # or with 1, for each input
    bias: Tensor | None = None  # which the layer's bias gains, times the scale

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """The shape of the change."""

    @abstractmethod
    def compute_change(self, is_transposed: bool) -> Tensor:
        """Give the change before its scale, in the way that the weight is stored."""

    @abstractmethod
    def describe(self) -> str:
        """Say what the update is, for the report."""

    def apply(self, weight: Tensor, is_transposed: bool = False) -> Tensor:
        """Give the trained weight, not yet rounded. The caller has checked that the shapes fit."""
        change = self.compute_change(is_transposed)
        if change.shape != weight.shape:
            change = lazy.reshape(change, weight.shape)
        total = lazy.weighted_sum([weight, change], [1, self.scale])
        if self.magnitude is None:
            return total
        return RescaledToNorm(total, self.magnitude, self.magnitude_axis ^ is_transposed)


@dataclass(frozen=True)
class Computed(Update):
    """An update whose change is one tensor, with no factors that could be joined."""

    change: Tensor
    kind: str

    @property
    def shape(self) -> Shape:
        return self.change.shape

    def compute_change(self, is_transposed: bool) -> Tensor:
        return lazy.permute(self.change, (1, 0)) if is_transposed else self.change

    def describe(self) -> str:
        return f"{self.kind}, scaled by {self.scale:.6g}"


def require_roles(pieces: Collection[str], due: Iterable[str]) -> None:
    """Refuse a layer that lacks one of its tensors, or has one too many."""
    if odd := sorted({*due} ^ {*pieces}):
        how = "has the spare" if odd[0] in pieces else "lacks the"
        raise CorruptError(f"it {how} factor {odd[0]}")
