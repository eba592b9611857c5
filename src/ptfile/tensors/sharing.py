"""Decides which tensors share a storage in a file that is about to be written."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from ptfile.tensors.base import STORAGE, Shape, Tensor, c_strides
from ptfile.tensors.strided import SWAP, ArrayTensor, StridedTensor, extent, is_contiguous

# Views keep their strides unless the range that they span is mostly of no use to them.
SPARSEST, ALWAYS_KEPT = 2, 64 << 10


class View(NamedTuple):
    storage: int
    offset: int
    shape: Shape
    strides: Shape


class _Span(NamedTuple):
    """Where a tensor lies, in elements, among all that could share memory with it."""

    start: int
    stop: int
    strides: Shape
    owner: int
    tensor: Any


class Sharing:
    """`storages` are tensors to be written in C order; `views` says, by id, where each one lies."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.storages: list[Tensor] = []
        self.views: dict[int, View] = {}
        spaces: dict[Any, list[_Span]] = {}
        ordered = list(tensors)
        for tensor in ordered:
            if found := _place(tensor):
                spaces.setdefault(found[0], []).append(found[1])
        groups = {
            id(span.tensor): (span, group)
            for spans in spaces.values()
            for group in _overlapping(spans)
            if _is_worth_sharing(group)
            for span in group
        }
        numbers: dict[Any, int] = {}
        for tensor in ordered:
            span, group = groups.get(id(tensor), (None, None))
            number = numbers.setdefault(
                ("copy", tensor._identity()) if group is None else id(group), len(numbers)
            )
            if number == len(self.storages):
                self.storages.append(tensor if group is None else _spanned(group))
            if span is None or group is None:
                self.views[id(tensor)] = View(number, 0, tensor.shape, c_strides(tensor.shape))
            else:
                offset = span.start - group[0].start
                self.views[id(tensor)] = View(number, offset, tensor.shape, span.strides)


def _place(tensor: Tensor) -> tuple[Any, _Span] | None:
    """A key that tensors have in common if they can share a storage, and this one's span."""
    if not tensor.size:
        return None
    if isinstance(tensor, StridedTensor) and not tensor._pending & ~SWAP:
        space: Any = (tensor.storage, tensor.dtype, tensor._pending)
        start, strides, owner = tensor.offset, tensor.strides, 0
    elif isinstance(tensor, ArrayTensor):
        array, size = tensor.array, tensor.dtype.itemsize
        # The stride of an axis of length 1 is never used, so any odd value there is no obstacle.
        steps = [
            s if n > 1 or (s >= 0 and not s % size) else size
            for n, s in zip(array.shape, array.strides, strict=True)
        ]
        if any(step < 0 or step % size for step in steps):
            return None
        start, misalignment = divmod(array.ctypes.data, size)
        space, strides = (array.dtype, tensor.dtype, misalignment), tuple(s // size for s in steps)
        owner = id(array if array.base is None else array.base)
    else:
        return None
    return space, _Span(start, start + extent(tensor.shape, strides), strides, owner, tensor)


def _overlapping(spans: list[_Span]) -> list[list[_Span]]:
    """Neighbours that only touch belong together if they are parts of one allocation."""
    groups: list[list[_Span]] = []
    stop = -1
    for span in sorted(spans, key=lambda span: span.start):
        if span.start > stop or (span.start == stop and span.owner != groups[-1][-1].owner):
            groups.append([])
        groups[-1].append(span)
        stop = max(stop, span.stop)
    return groups


def _is_worth_sharing(group: list[_Span]) -> bool:
    length = max(span.stop for span in group) - group[0].start
    views = {(span.start, span.tensor.shape, span.strides): span for span in group}.values()
    used = sum(min(span.tensor.size, span.stop - span.start) for span in views)
    # A bare storage has no offset to say which part of a larger one it is.
    if any(s.tensor._form.role == STORAGE and s.stop - s.start != length for s in group):
        return False
    wasted: int = (length - SPARSEST * used) * group[0].tensor.dtype.itemsize
    return wasted <= ALWAYS_KEPT


def _spanned(group: list[_Span]) -> Tensor:
    """The flat tensor from the group's first element to its last."""
    first = group[0].tensor
    length = max(span.stop for span in group) - group[0].start
    if first.size == length and is_contiguous(first.shape, group[0].strides):
        whole: Tensor = first
        return whole
    if isinstance(first, StridedTensor):
        return first._view((length,), (1,), first.offset)
    from numpy.lib.stride_tricks import as_strided

    from ptfile.tensors.windows import bits_of

    # Spans that overlap lie in one allocation, so all that is between them may be read.
    flat = as_strided(bits_of(first.array), (length,), (first.dtype.itemsize,), writeable=False)
    return ArrayTensor(flat.view(first.array.dtype), first.dtype)
