"""`Scattered`: a run of a storage, after new values were assigned to views of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ptfile.errors import UsageError
from ptfile.tensors.base import Array, Box, Cost, Tensor, extent, whole
from ptfile.tensors.computed import Computed
from ptfile.tensors.strided import StridedTensor

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader

INDEX_BYTES = 16  # working memory for each element


class Scattered(Computed):
    """Each assignment is a view, its new values and its name. Reading refuses those that clash."""

    __slots__ = ("_assignments", "_start")

    def __init__(
        self, run: StridedTensor, assignments: Sequence[tuple[StridedTensor, Tensor, str]]
    ) -> None:
        super().__init__(run, run.dtype, run.shape)
        self._start, self._assignments = run.offset, assignments

    def _parts(self) -> Sequence[Tensor]:
        return [self.inner, *(values for _, values, _ in self._assignments)]

    def _cost(self) -> Cost:
        return Cost(INDEX_BYTES)

    def _read(self, box: Box, reader: Reader) -> Array:
        import numpy as np

        from ptfile.kernels.arrays import bits_of

        (wanted,) = box
        run = self.inner._read((range(wanted.start, wanted.stop),), reader)
        start, bits, assigned = self._start + wanted.start, bits_of(run), []
        for view, values, name in self._assignments:
            for part in _find_boxes(view, whole(view.shape), start, start + len(run)):
                places = np.array(view.offset - start)
                for indexes, stride in zip(part, view.strides, strict=True):
                    places = np.add.outer(places, np.arange(indexes.start, indexes.stop) * stride)
                inside = (places >= 0) & (places < len(run))
                new = bits_of(values._borrow(part, reader))[inside]
                bits[places[inside]] = new
                assigned.append((places[inside], new, name))
        for places, new, name in assigned:
            if not np.array_equal(bits[places], new):
                problem = "the template stores several of its elements, or another tensor's, once"
                raise UsageError(f"{problem}, and the source's values for them differ", tensor=name)
        return np.ascontiguousarray(run[:: wanted.step])


def _find_boxes(view: StridedTensor, box: Box, start: int, stop: int) -> Iterator[Box]:
    """Find the parts of a box that hold its elements between two places of the storage, and few more."""
    first = view.offset + sum(a.start * s for a, s in zip(box, view.strides, strict=True))
    reach = extent(tuple(map(len, box)), view.strides)
    if first >= stop or first + reach <= start:
        return
    if reach <= max(stop - start, 1):
        yield box
        return
    axis = max(range(view.ndim), key=lambda axis: (len(box[axis]) - 1) * view.strides[axis])
    middle = len(box[axis]) // 2
    for half in (box[axis][:middle], box[axis][middle:]):
        yield from _find_boxes(view, (*box[:axis], half, *box[axis + 1 :]), start, stop)
