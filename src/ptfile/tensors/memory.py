"""Brings the records behind many tensors into memory at once: the fast path of `load`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ptfile.dtypes import UINT8, numpy_dtype, swap_unit
from ptfile.errors import UnsupportedError
from ptfile.kernels.arrays import as_numpy, bytes_of, new_array, swap_bytes
from ptfile.sources.base import Source
from ptfile.sources.files import most_mappings
from ptfile.sources.jobs import Job
from ptfile.sources.reader import Reader, is_small
from ptfile.sources.records import Record, memory_record
from ptfile.tensors.base import SWAP, Array, Shape, c_strides
from ptfile.tensors.strided import StridedTensor
from ptfile.tensors.windows import needs_swap

READ_IN_PART = 1 << 20  # from this size, a record that is mostly unused is not held whole
ALIGNMENT = 64


class Loader:
    """Call `jobs`, run them, and then `finish`.

    A tensor that fills its record and may become an array is read straight into one, and is then
    in `arrays`. Every other is moved onto a record in memory, which its fellows share. So the
    tensors must be ones that nobody has been handed yet. A record in `held` is not read: its
    bytes are that buffer, which the loader takes over.
    """

    def __init__(
        self,
        tensors: Iterable[StridedTensor],
        to_arrays: set[int],
        reader: Reader,
        held: Mapping[Record, Array],
        *,
        mmap: bool,
    ) -> None:
        self.arrays: dict[int, Array] = {}
        self._reader, self._to_arrays, self._mmap = reader, to_arrays, mmap
        self._users: dict[Record, list[StridedTensor]] = {}
        for tensor in tensors:
            self._users.setdefault(tensor.storage, []).append(tensor)
        self._buffers = {record: (buffer, 0) for record, buffer in held.items()}
        self._held = {record: self._users.pop(record, []) for record in held}
        self._mappings: dict[Source, Any] = {}
        # Worked out once for each kind of view and each dtype, not for each of a million tensors.
        self._counts: dict[Any, int] = {}
        self._filling: dict[Shape, tuple[object, Any]] = {}  # the last view, and its NumPy dtype

    @property
    def records(self) -> Iterable[Record]:
        return self._users

    def jobs(self) -> Iterator[Job]:
        small = []
        for record, users in self._users.items():
            if self._mmap and self._map(record, users):
                if self._reader.checks and record.has_own_checksum:
                    yield from self._reader.range_jobs(record, 0, record.nbytes, None)
            elif is_small(record) and (record.nbytes < READ_IN_PART or len(self._users) > 8):
                small.append(record)
            else:
                yield from self._read_large(record, users)
        yield from self._reader.neighbour_jobs(small, self._deliver)

    def _fills(self, record: Record, users: list[StridedTensor]) -> bool:
        tensor = users[0]
        if len(users) > 1 or id(tensor) not in self._to_arrays:
            return False
        view = (tensor.shape, tensor.strides, tensor.offset, tensor._pending)
        count = self._counts.get(view)
        if count is None:
            is_plain = view[1:] == (c_strides(tensor.shape), 0, 0) and not needs_swap(0)
            count = self._counts[view] = tensor.size if is_plain and tensor.ndim <= 32 else -1
        return count * tensor.dtype.itemsize == record.nbytes

    def _deliver(self, record: Record, block: bytes, at: int) -> None:
        users = self._users[record]
        tensor = users[0]
        number, shape = id(tensor), tensor.shape
        view = (tensor.dtype, tensor.strides, tensor.offset, tensor._pending, record.nbytes)
        filling, dtype = self._filling.get(shape, (None, None))
        if view == filling and len(users) == 1 and number in self._to_arrays:
            self.arrays[number] = np.ndarray(shape, dtype, block, at).copy()
        elif self._fills(record, users):
            dtype = numpy_dtype(tensor.dtype)
            self._filling[shape] = (view, dtype)
            self.arrays[number] = np.ndarray(shape, dtype, block, at).copy()
        else:
            self._buffers[record] = (np.frombuffer(block, np.uint8, record.nbytes, at).copy(), 0)

    def _read_large(self, record: Record, users: list[StridedTensor]) -> Iterator[Job]:
        if not (record.source.remote and record.is_stored):
            record.locate()  # nothing is allocated for a record that is not really there
            record.source.expect_many_reads()
        start, stop = 0, record.nbytes
        if self._fills(record, users):
            target = new_array(users[0].shape, users[0].dtype)
            self.arrays[id(users[0])] = target = as_numpy(target, users[0].dtype)
        else:
            start, stop = wanted_range(record, users)
            target = new_array((stop - start,), UINT8)
            self._buffers[record] = (target, start)
        return self._reader.range_jobs(record, start, stop - start, bytes_of(target))

    def _map(self, record: Record, users: list[StridedTensor]) -> bool:
        if not record.nbytes or record.source.remote or needs_swap(users[0]._pending):
            return False
        source, start = record.locate()
        outer, shift = source.underlying()
        if source is not outer:  # it may refuse to give bytes that a mapping would not ask it for
            source.read(start, 1)
        if outer not in self._mappings:
            self._mappings[outer] = outer.map() if len(self._mappings) < most_mappings() else None
        if (mapping := self._mappings[outer]) is not None:
            buffer = np.frombuffer(mapping, np.uint8, record.nbytes, shift + start)
            self._buffers[record] = (buffer, 0)
        return mapping is not None

    def finish(self) -> None:
        while self._buffers:
            record, (buffer, start) = self._buffers.popitem()
            users = self._users.get(record) or self._held[record]
            units = {(swap_unit(t.dtype), needs_swap(t._pending)) for t in users}
            swap_once = len(units) == 1 and needs_swap(users[0]._pending)
            if swap_once:
                swap_bytes(buffer, users[0].dtype)
            held = memory_record(buffer, record.key, record.source.name)
            for tensor in users:
                tensor.storage = held
                if swap_once:
                    tensor._pending ^= SWAP
                tensor.offset = tensor.offset - start // tensor.dtype.itemsize if tensor.size else 0
                if id(tensor) in self._to_arrays:
                    self.arrays[id(tensor)] = _as_array(tensor, buffer)
                    tensor.storage = record  # so that the memory is freed with its arrays


def wanted_range(record: Record, views: Iterable[StridedTensor]) -> tuple[int, int]:
    """The bytes to hold for these views of a record: all, unless it is large and mostly unused."""
    spans = [view._span() for view in views if view.size] or [(0, 0)]
    low, high = min(spans)[0] // ALIGNMENT * ALIGNMENT, max(span[1] for span in spans)
    is_part = record.nbytes >= READ_IN_PART and 2 * (high - low) < record.nbytes
    return (low, high) if is_part else (0, record.nbytes)


def is_view_of_memory(tensor: StridedTensor) -> bool:
    """Whether the stored bytes are already the values."""
    return not needs_swap(tensor._pending) and not tensor._pending & ~SWAP


def _as_array(tensor: StridedTensor, buffer: Array) -> Array:
    if not is_view_of_memory(tensor) or not tensor.size:
        return tensor.numpy()
    size, dtype = tensor.dtype.itemsize, numpy_dtype(tensor.dtype)
    strides = [stride * size for stride in tensor.strides]
    try:
        return np.ndarray(tensor.shape, dtype, buffer, tensor.offset * size, strides)
    except ValueError as error:
        raise tensor._blame(UnsupportedError(f"NumPy cannot make this array: {error}")) from None
