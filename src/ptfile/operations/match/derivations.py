"""The records that say how one tensor of B is made from tensors of A."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, TypeAlias

from ptfile.editing.maps.document import Step
from ptfile.editing.maps.steps import performed
from ptfile.tensors.base import Shape, Tensor

Steps: TypeAlias = tuple[Step, ...]
Tensors: TypeAlias = Mapping[str, Tensor]
Status: TypeAlias = Literal["exact", "lossy", "named", "ambiguous", "mismatched", "unexplained"]
# Rivals that are not tensors.
OTHER_ORDER = "(its axes in another order)"
CHANCE = "(none of A's)"


class AxisSlice(NamedTuple):
    """A range along one axis of a tensor."""

    axis: int
    start: int
    stop: int
    groups: int = 1  # the axis is so many equal runs, such as heads, and each has the range
    stack_index: int | None = None  # the range lies in just this index of axis 0
    drops_axis: bool = False  # the range is one index, and the result lacks the axis

    @property
    def inner_axis(self) -> int:
        """The axis on which the range lies after the grouping steps."""
        return self.axis + (self.groups > 1)

    def to_grouping_steps(self, shape: Shape) -> Steps:
        """Return the reshape that gives the groups an axis of their own, if there are several."""
        if self.groups == 1:
            return ()
        runs = (self.groups, shape[self.axis] // self.groups)
        return (Step("reshape", (*shape[: self.axis], *runs, *shape[self.axis + 1 :])),)

    def to_steps(self, shape: Shape) -> Steps:
        """Return the steps of a map that cut this slice from a tensor of `shape`."""
        index = [":"] * self.inner_axis
        index.append(str(self.start) if self.drops_axis else f"{self.start}:{self.stop}")
        if self.stack_index is not None:
            index[0] = str(self.stack_index)
        return (*self.to_grouping_steps(shape), Step("slice", ", ".join(index)))


class Derivation(NamedTuple):
    """How a target is made: from one source, from a slice of one, or by joining several."""

    sources: tuple[str, ...]
    source_slice: AxisSlice | None = None  # the part of the one source that is taken
    target_slices: tuple[AxisSlice, ...] = ()  # the part of the target that each source fills
    steps: tuple[Steps, ...] = ()  # that rearrange each source; empty until values confirm them
    error: float | None = None  # relative, where the values are only close
    alternatives: tuple[str, ...] = ()  # what else would fit: a source, or `OTHER_ORDER`

    @property
    def source(self) -> str:
        return self.sources[0]

    @property
    def is_whole(self) -> bool:
        return not (self.source_slice or self.target_slices)


class Explanation(NamedTuple):
    """The verdict on one target. Without a match, `derivation` has the nearest source, if any."""

    status: Status
    derivation: Derivation | None = None
    rivals: tuple[str, ...] = ()

    @property
    def is_explained(self) -> bool:
        return self.status not in ("mismatched", "unexplained")


def apply_steps(tensor: Tensor, steps: Iterable[Step]) -> Tensor:
    for step in steps:
        (tensor,) = performed(step, [tensor])
    return tensor


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is strided and not quantized, so that a map can do more than rename it."""
    return tensor.layout == "strided" and tensor.dtype.kind not in "qp"


def to_dense(tensor: Tensor) -> Tensor:
    """Return a plain tensor of the values that a sparse, quantized or packed tensor stands for."""
    return tensor if is_plain(tensor) else tensor._dense()._raw()
