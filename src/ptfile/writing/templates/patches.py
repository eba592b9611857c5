"""`Patch`: new bytes for a range of a template, and how a tensor's new values become patches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ptfile.errors import UnsupportedError
from ptfile.formats.segments import Part
from ptfile.sources.base import Source
from ptfile.sources.records import Record
from ptfile.tensors.base import SWAP, Tensor, is_contiguous, shifted, whole
from ptfile.tensors.chunked import ChunkedTensor
from ptfile.tensors.computed import ByteSwapped, PermutedTensor
from ptfile.tensors.scattered import Scattered
from ptfile.tensors.strided import StridedTensor
from ptfile.tensors.structural import SlicedTensor
from ptfile.tensors.undoing import undo


class Patch(NamedTuple):
    """Parts that take the place of `length` bytes of a source. A tensor is written in C order.

    The source may be a window of a file, or a member of a zip. The parts may have another length.
    """

    source: Source
    start: int
    length: int
    parts: Sequence[Part]
    name: str = ""  # of the tensor, for messages


class View(NamedTuple):
    """New values for a view of a record. They have the old ones' dtype and shape."""

    old: StridedTensor
    new: Tensor
    name: str


def patch_record(record: Record, parts: Sequence[Part], name: str) -> Patch:
    """Replace all of a record."""
    return Patch(*record.locate(), record.nbytes, parts, name)


def cannot_replace(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"its bytes in the template cannot be replaced: {reason}",
        advice="use a template that stores it plainly, such as a safetensors file",
        tensor=name,
    )


def find_views(old: Tensor, new: Tensor, name: str) -> Iterator[View]:
    """Undo what a reader did to arrange a tensor, down to the views that its file stores."""
    old, new = undo(old, new)
    if isinstance(old, StridedTensor) and not old._pending & ~SWAP:
        yield View(old, new, name)
    elif isinstance(old, ChunkedTensor):
        for offsets, chunk in old.shards:
            yield from find_views(
                chunk, SlicedTensor(new, shifted(whole(chunk.shape), offsets)), name
            )
    else:
        raise cannot_replace(name, "they are compressed, packed or computed")


def patch_views(views: Iterable[View]) -> Iterator[Patch]:
    """Make one patch of each view, or of each run of views that overlap or have gaps."""
    by_record: dict[Record, list[View]] = {}
    for view in views:
        if view.old.size:
            by_record.setdefault(view.old.storage, []).append(view)
    for sharers in by_record.values():
        runs: list[list[View]] = []
        reach = 0
        for view in sorted(sharers, key=lambda view: view.old._span()):
            start, stop = view.old._span()
            if start >= reach:
                runs.append([])
            runs[-1].append(view)
            reach = max(reach, stop)
        yield from map(_patch_run, runs)


def _patch_run(run: list[View]) -> Patch:
    old, new, name = run[0]
    start, stop = old._span()[0], max(view.old._span()[1] for view in run)
    axes = tuple(sorted(range(old.ndim), key=lambda axis: -old.strides[axis]))
    shape, strides = (tuple(each[axis] for axis in axes) for each in (old.shape, old.strides))
    if run[1:] or not is_contiguous(shape, strides):
        if any(view.old.dtype is not old.dtype for view in run):
            raise cannot_replace(name, "a tensor of another dtype shares them")
        around = old._view(((stop - start) // old.dtype.itemsize,), (1,), old.offset)
        new = Scattered(around, run)
    elif not is_contiguous(old.shape, old.strides):
        new = PermutedTensor(new, axes)
    source, position = old.storage.locate()
    stored = ByteSwapped(new) if old._pending else new
    return Patch(source, position + start, stop - start, [stored], name)
