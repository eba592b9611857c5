"""How one tensor of B is made from A's, and what is known of each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, TypeAlias

from ptfile.editing.maps.document import Step
from ptfile.editing.maps.steps import performed
from ptfile.tensors.base import Shape, Tensor

Steps: TypeAlias = tuple[Step, ...]
Tensors: TypeAlias = Mapping[str, Tensor]
Status: TypeAlias = Literal["exact", "lossy", "named", "ambiguous", "mismatched", "unexplained"]
OTHER_ORDER = "(its axes in another order)"
CHANCE = "(none of A's)"


class SliceWindow(NamedTuple):
    """A range along one axis of a tensor."""

    axis: int
    start: int
    stop: int
    groups: int = 1  # the axis is so many equal runs, such as heads, and each has the range
    slab: int | None = None  # it lies in just this index of axis 0
    is_flat: bool = False  # it is one index, and loses the axis

    @property
    def inner_axis(self) -> int:
        """Where the range lies after `grouping`."""
        return self.axis + (self.groups > 1)

    def grouping(self, shape: Shape) -> Steps:
        if self.groups == 1:
            return ()
        runs = (self.groups, shape[self.axis] // self.groups)
        return (Step("reshape", (*shape[: self.axis], *runs, *shape[self.axis + 1 :])),)

    def steps(self, shape: Shape) -> Steps:
        index = [":"] * self.inner_axis
        index.append(str(self.start) if self.is_flat else f"{self.start}:{self.stop}")
        if self.slab is not None:
            index[0] = str(self.slab)
        return (*self.grouping(shape), Step("slice", ", ".join(index)))


class Way(NamedTuple):
    """One source, or a `cut` of one, or several that fill these `places` of the target."""

    sources: tuple[str, ...]
    cut: SliceWindow | None = None
    places: tuple[SliceWindow, ...] = ()
    layouts: tuple[Steps, ...] = ()  # for each source, once its values have confirmed it
    error: float | None = None  # relative, where the values are only close
    doubts: tuple[str, ...] = ()  # what else would fit: a source, or `OTHER_ORDER`


class Finding(NamedTuple):
    """Of an unexplained or mismatched tensor, `way` leads to the nearest source, if there is one."""

    status: Status
    way: Way | None = None
    rivals: tuple[str, ...] = ()

    @property
    def is_explained(self) -> bool:
        return self.status not in ("mismatched", "unexplained")


def through(tensor: Tensor, steps: Iterable[Step]) -> Tensor:
    for step in steps:
        (tensor,) = performed(step, [tensor], "")
    return tensor


def is_plain(tensor: Tensor) -> bool:
    """Whether a map can do more than rename it."""
    return tensor.layout == "strided" and tensor.dtype.kind not in "qp"


def values_of(tensor: Tensor) -> Tensor:
    return tensor if is_plain(tensor) else tensor._dense()._raw()
