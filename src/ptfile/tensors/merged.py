"""`Merged`: one tensor of several models, made into one. `MergeInputs` reads and measures them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from ptfile.dtypes import FLOAT32, FLOAT64, DType, numpy_dtype
from ptfile.errors import Error, UnsupportedError
from ptfile.losses import Accepted, Loss
from ptfile.tensors.arithmetic import WeightedSum, add_up
from ptfile.tensors.base import Array, Box, Cost, Tensor, box_shape, c_strides
from ptfile.tensors.grains import evened
from ptfile.tensors.streaming import Pass
from ptfile.wording import option

if TYPE_CHECKING:
    from ptfile.kernels.changes import Term, Values
    from ptfile.sources.reader import Reader

# Elements. Sums are rounded box by box, so a first pass cuts alike on any machine and source.
MEASURED_BOX = 1 << 20
T = TypeVar("T")


class MergeInputs(NamedTuple):
    """Floating tensors of one shape. A complex value counts as two real ones, side by side."""

    name: str
    tensors: Sequence[Tensor]
    base: Tensor | None
    dtype: DType  # of the result: float32, float64 or their complex types
    threads: int | None

    @property
    def with_base(self) -> Sequence[Tensor]:
        return self.tensors if self.base is None else (*self.tensors, self.base)

    @property
    def width(self) -> int:
        """The real values in one element."""
        return 2 if self.dtype.kind == "c" else 1

    @property
    def precision(self) -> DType:
        return FLOAT32 if self.dtype.itemsize == 4 * self.width else FLOAT64

    def flatten(self, array: Array, dtype: DType) -> Values:
        from ptfile.kernels.casts import cast
        from ptfile.kernels.changes import Values

        if self.width == 1:
            return Values(array.reshape(-1), dtype)
        pairs = cast(array, dtype, self.dtype)[0].reshape(-1)
        return Values(pairs.view(numpy_dtype(self.precision)), self.precision)

    def find_starts(self, box: Box) -> Array:
        """Cut a box into rows whose values follow one another in C order, and find their positions."""
        import numpy as np

        strides = c_strides((*self.tensors[0].shape, self.width))[:-1]
        axes = [
            range(s.start * by, s.stop * by, s.step * by)
            for s, by in zip(box, strides, strict=True)
        ]
        first, length = 0, self.width
        while axes and (len(axes[-1]) == 1 or axes[-1].step == length):
            axis = axes.pop()
            first, length = first + axis.start, length * len(axis)
        starts = np.array([first], np.int64)
        for axis in axes:
            starts = np.add.outer(starts, np.arange(axis.start, axis.stop, axis.step)).reshape(-1)
        return starts

    def measure(
        self,
        tensors: Sequence[Tensor],
        produce: Callable[..., T],
        consume: Callable[[int, T], object],
        since: int = 0,
    ) -> None:
        """Make a first pass over some of the tensors, on several threads.

        `produce` gets the position at which a box starts, and each tensor's values in it.
        `consume` gets that position and the result, in C order. Boxes before `since` are not read.
        """
        reading = Pass(tensors, self.threads)

        def read(box: Box) -> tuple[int, T] | None:
            if (start := int(self.find_starts(box)[0])) < since:
                return None
            values = [self.flatten(reading.values(each, box), each.dtype) for each in tensors]
            return start, produce(start, *values)

        size = evened(tensors[0].shape, MEASURED_BOX)
        reading.run(reading.map(tensors, read, lambda made: made and consume(*made), box_size=size))

    def total(self, tensors: Sequence[Tensor], produce: Callable[..., Array], zero: Array) -> Array:
        """Add to `zero` what `produce` makes of each box, as `measure` calls it."""
        self.measure(tensors, produce, lambda _, sums: zero.__iadd__(sums))
        return zero


class Terms:
    """Finds a term for each source at the first read, and only once for all threads and copies."""

    __slots__ = ("_find", "_found", "_lock", "_weights")

    def __init__(
        self, find: Callable[[MergeInputs, Sequence[float]], list[Term]], weights: Sequence[float]
    ) -> None:
        self._find, self._weights, self._lock = find, weights, threading.Lock()
        self._found: list[Term] | Error | None = None

    def get(self, inputs: MergeInputs) -> list[Term]:
        with self._lock:
            if self._found is None:
                try:
                    self._found = self._find(inputs, self._weights)
                except Error as error:
                    self._found = error._again()
        if isinstance(self._found, Error):
            raise self._found._again()
        return self._found


class Merged(WeightedSum):
    """The sources' weighted sum or, with a base, the base plus the mix of their changes from it.

    A NaN or an infinity that all the tensors share stays, as a mask's must. Any other is refused.
    Finding its `terms` may take a first pass.
    """

    __slots__ = ("_accepted", "_normalizes", "_sources", "_terms", "_votes")

    def __init__(
        self,
        sources: MergeInputs,
        terms: Terms,
        accepted: Accepted,
        *,
        votes: bool = False,
        normalizes: bool = False,
    ) -> None:
        super().__init__(sources.with_base, (), sources.dtype)
        self._sources, self._terms = sources, terms
        self._votes, self._normalizes = votes, normalizes
        self._name, self._accepted = sources.name, accepted

    def _read(self, box: Box, reader: Reader) -> Array:
        import numpy as np

        sources = self._sources
        if not prod(box_shape(box)):
            return np.empty(box_shape(box), numpy_dtype(self.dtype))
        terms = self._terms.get(sources)
        if sources.base is None:
            total = add_up(self._inputs, [term.weight for term in terms], self.dtype, box, reader)
        else:
            total = self._mix(terms, box, reader)
        if not np.isfinite(np.einsum("i->", total.reshape(-1))):  # the quickest look at every value
            self._restore_shared(total, box, reader)
        return total

    def _mix(self, terms: Sequence[Term], box: Box, reader: Reader) -> Array:
        from ptfile.kernels.changes import mix

        sources = self._sources
        *values, base = (sources.flatten(p._borrow(box, reader), p.dtype) for p in self._inputs)
        mixed = mix(
            list(zip(values, terms, strict=True)),
            base,
            sources.precision,
            sources.find_starts(box),
            votes=self._votes,
            normalizes=self._normalizes,
        )
        return mixed.view(numpy_dtype(self.dtype)).reshape(box_shape(box))

    def _restore_shared(self, total: Array, box: Box, reader: Reader) -> None:
        """Put the inputs' value where the total is not finite, or refuse if they differ there."""
        import numpy as np

        from ptfile.kernels.casts import numbers

        lost = ~np.isfinite(total)

        def read(part: Tensor) -> Array:
            values: Array = np.asarray(numbers(part._borrow(box, reader), part.dtype))[lost]
            return values

        first = read(self._inputs[0])
        is_shared = ~np.isfinite(first)
        for values in map(read, self._inputs[1:]):
            is_shared &= (values == first) | (np.isnan(values) & np.isnan(first))
        if not is_shared.all():
            for position, values in enumerate(map(read, self._inputs)):
                if (broken := values[~is_shared & ~np.isfinite(values)]).size:
                    raise self._describe_broken(
                        position, "NaN" if np.isnan(broken[0]) else "an infinity"
                    )
            problem = f"some merged values are too large for {self.dtype}"
            overflow = Loss("overflow", problem, f"use smaller {option('weights')}")
            self._accepted.require(overflow, tensor=self._name)
        total[lost] = np.where(is_shared, first, total[lost])

    def _describe_broken(self, position: int, value: str) -> Error:
        is_base = position == len(self._sources.tensors)
        subject = "the base" if is_base else f"source {position + 1}"
        error = UnsupportedError(
            f"{subject} has {value} where another model has not, which would spoil the merge",
            advice=f"use another checkpoint in its place, or leave the tensor out with {option('exclude')}",
            tensor=self._name,
        )
        return self._inputs[position]._blame(error)

    def _cost(self) -> Cost:
        if self._sources.base is None:
            return super()._cost()
        held = sum(part.dtype.itemsize for part in self._inputs)  # all at once
        return Cost(max(held, super()._cost().item_bytes))

    def _identity(self) -> object:
        return Merged, id(self._sources)
