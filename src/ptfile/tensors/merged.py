"""`Merged`: one tensor of several models, made into one. `MergeInputs` reads and measures them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from ptfile.dtypes import FLOAT32, FLOAT64, DType, numpy_dtype
from ptfile.errors import Error, UnsupportedError
from ptfile.losses import Accepted, Loss
from ptfile.tensors.arithmetic import Summation, add_boxes, choose_precision
from ptfile.tensors.base import Array, Box, Cast, RowStep, Tensor, box_shape, c_strides
from ptfile.tensors.computed import CastTensor
from ptfile.tensors.grains import boxes, evened
from ptfile.tensors.streaming import Pass
from ptfile.wording import option

if TYPE_CHECKING:
    from ptfile.kernels.changes import Term
    from ptfile.kernels.sums import Sum, Values
    from ptfile.sources.reader import Reader

# Elements. Sums are rounded box by box, so a first pass cuts alike on any machine and source.
MEASURED_BOX = 1 << 20
FIRST_LOOK, COMPARED_BOX = 1 << 8, 1 << 18  # elements that are compared at once
FEW_ELEMENTS = 1 << 14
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
        from ptfile.kernels.sums import Values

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


@dataclass(frozen=True, eq=False, kw_only=True)
class MergeRule:
    """How tensors are merged. Those with the same weights share one."""

    find_terms: Callable[[MergeInputs], list[Term]]  # for each source; it may take a first pass
    linear_weights: Sequence[float] | None  # if the terms are just these, whatever the values
    has_base: bool
    equal_count: (
        int  # if it is not 0, and so many of the first inputs are equal, they are the result
    )
    votes: bool
    normalizes: bool
    threads: int | None
    accepted: Accepted


class _Once:
    """Finds a tensor's terms only once for all threads and copies."""

    __slots__ = ("_found", "_lock")

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._found: Sequence[Term] | Error | None = None

    def get(self, find: Callable[[], Sequence[Term]]) -> Sequence[Term]:
        with self._lock:
            if self._found is None:
                try:
                    self._found = find()
                except Error as error:
                    self._found = error._again()
        if isinstance(self._found, Error):
            raise self._found._again()
        return self._found


class Merged(Summation):
    """The sources' weighted sum or, with a base, the base plus the mix of their changes from it.

    A NaN or an infinity that all the tensors share stays, as a mask's must. Any other is refused.
    The base is the last of `inputs`.
    """

    __slots__ = ("_key", "_rule", "_terms")

    def __init__(self, name: str, inputs: Sequence[Tensor], rule: MergeRule) -> None:
        super().__init__(inputs, choose_precision(inputs), inputs[0].shape)
        self._name, self._key, self._rule = name, name, rule
        # Small tensors may be very many, and are mostly read in one box.
        self._terms = _Once() if self.size > FEW_ELEMENTS else None

    def _read(self, box: Box, reader: Reader) -> Array:
        total = self._merge(box, reader, self.dtype)
        if not total.is_finite:
            self._restore_shared(total.values, box, reader)
        return total.values

    def _read_cast(self, box: Box, reader: Reader, dtype: DType) -> Cast | None:
        if self.dtype.kind == "c":
            return None
        total = self._merge(box, reader, dtype)
        return total[:3] if total.is_finite else None

    def _merge(self, box: Box, reader: Reader, dtype: DType) -> Sum:
        from ptfile.kernels.casts import cast
        from ptfile.kernels.sums import Sum

        find, first = partial(self._find_terms, reader), self._inputs[0]
        if 0 in box_shape(box) or not (terms := self._terms.get(find) if self._terms else find()):
            return Sum(*cast(first._read(box, reader), first.dtype, dtype), is_finite=True)
        if self._rule.has_base:
            return self._mix(terms, box, reader, dtype)
        weighted = zip(self._inputs, [term.weight for term in terms], strict=True)
        return add_boxes(weighted, box, reader, self.dtype, dtype)

    def _list_inputs(self) -> MergeInputs:
        tensors, base = self._inputs, None
        if self._rule.has_base:
            tensors, base = tensors[:-1], tensors[-1]
        return MergeInputs(self._key, tensors, base, self.dtype, self._rule.threads)

    def _find_terms(self, reader: Reader) -> Sequence[Term]:
        """Find a term for each source, or none if the result is the first source as it is."""
        if self._rule.equal_count and self._are_equal(reader):
            return ()
        return self._rule.find_terms(self._list_inputs())

    def _are_equal(self, reader: Reader) -> bool:
        """Read the inputs up to their first difference, which in tuned weights is at the start."""
        compared: Sequence[Tensor] = self._inputs[: self._rule.equal_count]
        if len({part.dtype for part in compared}) > 1:
            compared = [CastTensor(part, self.dtype) for part in compared]
        start = [next(boxes(self.shape, FIRST_LOOK))] if self.size > FIRST_LOOK else []
        for box in chain(start, boxes(self.shape, COMPARED_BOX)):
            values = compared[0]._borrow(box, reader).tobytes()
            if any(other._borrow(box, reader).tobytes() != values for other in compared[1:]):
                return False
        return True

    def _mix(self, terms: Sequence[Term], box: Box, reader: Reader, dtype: DType) -> Sum:
        inputs = self._list_inputs()
        values = [inputs.flatten(part._borrow(box, reader), part.dtype) for part in self._inputs]
        real = dtype if inputs.width == 1 else inputs.precision
        total = _mix(self._rule, values, terms, inputs.precision, inputs.find_starts(box), real)
        mixed = total.values if inputs.width == 1 else total.values.view(numpy_dtype(dtype))
        return total._replace(values=mixed.reshape(box_shape(box)))

    def _row_step(self) -> RowStep | None:
        dtype = self._inputs[0].dtype
        is_alike = dtype.kind == "f" and all(part.dtype is dtype for part in self._inputs)
        is_linear = self._rule.linear_weights is not None
        return (_merge_rows, self._rule, dtype, self.dtype) if is_alike and is_linear else None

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
            self._rule.accepted.require(overflow, tensor=self._name)
        total[lost] = np.where(is_shared, first, total[lost])

    def _describe_broken(self, position: int, value: str) -> Error:
        is_base = position == len(self._list_inputs().tensors)
        subject = "the base" if is_base else f"source {position + 1}"
        error = UnsupportedError(
            f"{subject} has {value} where another model has not, which would spoil the merge",
            advice=f"use another checkpoint in its place, or leave the tensor out with {option('exclude')}",
            tensor=self._name,
        )
        return self._inputs[position]._blame(error)

    def _count_held(self) -> int:
        return len(self._inputs) if self._rule.has_base else super()._count_held()

    def _identity(self) -> object:
        return Merged, id(self._inputs), id(self._rule), self._key


def _mix(
    rule: MergeRule,
    values: Sequence[Values],
    terms: Sequence[Term],
    precision: DType,
    starts: Array,
    dtype: DType,
) -> Sum:
    from ptfile.kernels.changes import mix

    sources, base = list(zip(values[:-1], terms, strict=True)), values[-1]
    return mix(
        sources, base, precision, starts, dtype, votes=rule.votes, normalizes=rule.normalizes
    )


def _merge_rows(rule: MergeRule, stored: DType, precision: DType, *rows: Array) -> Array | None:
    """Merge many tensors, each of which is a row of each array, unless a value is not finite."""
    import numpy as np

    from ptfile.kernels.arrays import bits_of
    from ptfile.kernels.casts import numbers
    from ptfile.kernels.changes import Term
    from ptfile.kernels.sums import Values, add_up

    weights, values = rule.linear_weights or (), [Values(r.reshape(-1), stored) for r in rows]
    if rule.has_base:
        terms = [Term(weight) for weight in weights]
        total = _mix(rule, values, terms, precision, np.zeros(1, np.int64), precision)
    else:
        total = add_up(zip(values, weights, strict=True), precision, precision)
    merged = total.values.reshape(rows[0].shape)
    is_kept = np.full(len(merged), bool(rule.equal_count))
    for other in rows[1 : rule.equal_count]:
        is_kept &= (bits_of(other) == bits_of(rows[0])).all(axis=1)
    merged[is_kept] = numbers(rows[0][is_kept], stored)
    return merged if total.is_finite else None
