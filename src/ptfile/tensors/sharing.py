"""Decides which tensors share a storage in a file that is about to be written."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ptfile.pickling.writer import LONGEST_PLAIN_TUPLE
from ptfile.tensors.base import STORAGE, Shape, Tensor, c_strides, extent, is_contiguous
from ptfile.tensors.strided import ArrayTensor, StridedTensor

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
    tensor: Tensor


class Sharing:
    """`storages` are tensors to be written in C order; `views` says, by id, where each one lies."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.storages: list[Tensor] = []
        self.views: dict[int, View] = {}
        spaces: dict[object, list[_Span]] = {}
        ordered = list(tensors)
        loners = _loners(ordered)
        for tensor in ordered:
            if id(tensor) not in loners and tensor.size and (place := tensor._place()):
                stop = place.start + extent(tensor.shape, place.strides)
                span = _Span(place.start, stop, place.strides, place.owner, tensor)
                spaces.setdefault(place.space, []).append(span)
        groups = {
            id(span.tensor): (span, group)
            for spans in spaces.values()
            for group in _overlapping(spans)
            if _is_worth_sharing(group)
            for span in group
        }
        numbers: dict[object, int] = {}
        for tensor in ordered:
            if (strides := loners.get(id(tensor))) is not None:
                self.views[id(tensor)] = View(len(self.storages), 0, tensor.shape, strides)
                self.storages.append(tensor)
                continue
            own, group = groups.get(id(tensor), (None, None))
            number = numbers.setdefault(
                ("copy", tensor._identity()) if group is None else id(group), len(self.storages)
            )
            if number == len(self.storages):
                self.storages.append(tensor if group is None else _spanned(group))
            if own is None or group is None:
                self.views[id(tensor)] = View(number, 0, tensor.shape, c_strides(tensor.shape))
            else:
                offset = own.start - group[0].start
                self.views[id(tensor)] = View(number, offset, tensor.shape, own.strides)


def _loners(tensors: list[Tensor]) -> dict[int, Shape]:
    """The strides, by id, of contiguous tensors that plainly share with none: most, by far."""
    views = [tensor for tensor in tensors if type(tensor) is StridedTensor]
    users = Counter([view.storage for view in views])
    layouts: list[tuple[Tensor, object]] = [
        (view, (view.shape, view.strides, view._pending))
        for view in views
        if users[view.storage] == 1
    ]
    held = _apart([tensor for tensor in tensors if type(tensor) is ArrayTensor])
    layouts += [(t, (t.shape, t.array.strides, t.dtype.name)) for t in held]
    loners = {}
    known: dict[object, Shape | None] = {}
    for tensor, layout in layouts:
        strides = known.get(layout)
        if strides is None:
            strides = known[layout] = _contiguous_strides(tensor)
        if strides is not None:
            loners[id(tensor)] = strides
    return loners


def _apart(held: list[ArrayTensor]) -> list[ArrayTensor]:
    """Those whose memory no other overlaps or touches."""
    if len({id(tensor.array) for tensor in held if tensor.array.flags.owndata}) == len(held):
        return held  # known without their addresses, which NumPy is slow to tell
    starts = [tensor.array.ctypes.data for tensor in held]
    groups: list[list[ArrayTensor]] = []
    stop = -1
    for index in sorted(range(len(held)), key=starts.__getitem__):
        start, array = starts[index], held[index].array
        if start > stop:
            groups.append([])
        groups[-1].append(held[index])
        if array.flags.c_contiguous:
            stop = max(stop, start + array.nbytes)
        else:
            stop = max(stop, start + extent(array.shape, array.strides) + array.itemsize)
    return [group[0] for group in groups if len(group) == 1]


def _contiguous_strides(tensor: Tensor) -> Shape | None:
    # Loners of one layout get one tuple, which a pickle would show if it were long.
    place = tensor._place() if tensor.size and tensor.ndim <= LONGEST_PLAIN_TUPLE else None
    return place.strides if place and is_contiguous(tensor.shape, place.strides) else None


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
    wasted = (length - SPARSEST * used) * group[0].tensor.dtype.itemsize
    return wasted <= ALWAYS_KEPT


def _spanned(group: list[_Span]) -> Tensor:
    """The flat tensor from the group's first element to its last."""
    first = group[0].tensor
    length = max(span.stop for span in group) - group[0].start
    if first.size == length and is_contiguous(first.shape, group[0].strides):
        return first
    return first._flat_from_start(length)
