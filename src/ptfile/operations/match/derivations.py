"""The records that say how one tensor of B is made from tensors of A."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, TypeAlias

from ptfile.editing.maps.document import Recipe, Step
from ptfile.editing.maps.steps import performed
from ptfile.editing.maps.templates import literal
from ptfile.tensors.base import Shape, Tensor

Steps: TypeAlias = tuple[Step, ...]
Tensors: TypeAlias = Mapping[str, Tensor]
Status: TypeAlias = Literal["exact", "lossy", "named", "ambiguous", "mismatched", "unexplained"]
# Rivals that are not tensors.
OTHER_ORDER = "(its axes in another order)"
OTHER_CONSTANT = "(another factor or offset)"
CHANCE = "(none of A's)"
UNVARIED = "(anything that gives values which do not vary)"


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
    """How a target is made: from one source, from a slice of one, or by joining several.

    A source's values go through its formula, if it has one, then its slice, and then its steps.
    """

    sources: tuple[str, ...]
    source_slice: AxisSlice | None = None  # the part of the one source that is taken
    target_slices: tuple[AxisSlice, ...] = ()  # the part of the target that each source fills
    steps: tuple[Steps, ...] = ()  # for each source; empty until values confirm them
    error: float | None = None  # relative, where the values are only close
    alternatives: tuple[str, ...] = ()  # what else would fit: a source, or `OTHER_ORDER`
    formulas: tuple[Recipe | None, ...] = ()  # whose results take the places of the sources
    is_close: bool = False  # the values may be calculated or quantized, and need not be equal

    @property
    def source(self) -> str:
        return self.sources[0]

    def get_recipe(self, at: int) -> Recipe:
        """Return the formula of one source, or else a recipe that just reads it."""
        formula = self.formulas[at] if self.formulas else None
        return formula or Recipe((literal(self.sources[at]),))

    @property
    def operands(self) -> tuple[str, ...]:
        """The sources, and after them the other tensors that the formulas read."""
        read = (name for each in filter(None, self.formulas) for name in list_operands(each))
        return self.sources + tuple(
            name for name in dict.fromkeys(read) if name not in self.sources
        )

    @property
    def constants(self) -> list[float]:
        """The factors and offsets that were fitted to the target."""
        return [s.value for steps in self.steps for s in steps if s.verb in ("scale", "offset")]

    @property
    def is_whole(self) -> bool:
        return not (self.source_slice or self.target_slices)


class Fit(NamedTuple):
    """The steps that turn a source into a target, and the relative error that remains."""

    steps: Steps
    error: float
    alternatives: tuple[str, ...] = ()
    recipe: Recipe | None = None  # that the steps follow, with the constants that were found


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


def evaluate(recipe: Recipe, sources: Tensors) -> Tensor:
    """Return the lazy tensor that a recipe without placeholders makes."""
    tensors = [
        evaluate(each, sources) if isinstance(each, Recipe) else to_dense(sources[each.texts[0]])
        for each in recipe.sources
    ]
    for step in recipe.steps:
        tensors = performed(step, tensors)
    return tensors[0]


def list_operands(recipe: Recipe) -> list[str]:
    return [name.texts[0] for name in recipe.names()]


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is strided and not quantized, so that a map can do more than rename it."""
    return tensor.layout == "strided" and tensor.dtype.kind not in "qp"


def to_dense(tensor: Tensor) -> Tensor:
    """Return a plain tensor of the values that a sparse, quantized or packed tensor stands for."""
    return tensor if is_plain(tensor) else tensor._dense()._raw()
