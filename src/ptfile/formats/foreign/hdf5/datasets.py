"""Turns what h5py says of a dataset's layout into a tensor on our own records."""

from __future__ import annotations

from array import array
from math import prod
from typing import Any

import numpy as np

from ptfile.dtypes import DTYPES, UINT8
from ptfile.errors import CorruptError, Error, UnsupportedError
from ptfile.formats.contract import ReaderContext
from ptfile.formats.foreign.hdf5.chunks import ChunkIndex, GridTensor
from ptfile.formats.foreign.hdf5.filters import WIDEST_SHUFFLED, Filter, have_checksum, refusal_of
from ptfile.formats.foreign.hdf5.guard import GuardedFile
from ptfile.formats.foreign.hdf5.headers import check_strings, has_raw_edges
from ptfile.formats.foreign.hdf5.values import (
    OPAQUE,
    STRING,
    Number,
    has_pointers,
    number_of,
    strings,
)
from ptfile.limits import exceeded
from ptfile.pickling.opaque import Opaque
from ptfile.rebuild.values import Unnamed
from ptfile.sources.base import MemorySource
from ptfile.sources.records import Record
from ptfile.tensors.base import SWAP, Array, Shape, Tensor, Unread, Unreadable, checked_shape
from ptfile.tensors.streaming import BLOCK
from ptfile.tensors.strided import contiguous
from ptfile.wording import option

COMPACT, CONTIGUOUS, CHUNKED, VIRTUAL = range(4)
CHUNK_COST = 200
NO_FILTERS = 0xFFFF_FFFF  # a chunk's mask
MOST_STRINGS = 100_000  # of a dataset that is read as the file is opened
_KINDS = {0: "integers", 1: "floats", 3: "strings", 5: "opaque bytes", 6: "records"}


class _AdjacentChunks(Record):
    """Chunks that lie side by side. Their filters may have checksums of their own."""

    __slots__ = ("is_checked",)
    is_checked: bool

    @property
    def has_checksum(self) -> bool:
        return self.is_checked or super().has_checksum


class Datasets:
    def __init__(self, h5py: Any, file: GuardedFile, opening: ReaderContext) -> None:
        self._h5py, self._file, self._opening = h5py, file, opening
        self.records: list[Record] = []
        self.opaque: list[
            Tensor
        ] = []  # the bytes of the datasets that are neither numbers nor text
        self._unclaimed = file.source.size

    def read(self, dataset: Any, path: str, attributes: dict[str, Any], layout: bytes) -> Any:
        """A tensor for numbers, a plain value for strings, and an `Opaque` for all else."""
        plan = dataset.get_create_plist()
        # Before its shape is asked for, which makes libhdf5 open a virtual dataset's files.
        if plan.get_layout() == VIRTUAL or plan.get_external_count():
            what = (
                "is a virtual dataset" if plan.get_layout() == VIRTUAL else "has external storage"
            )
            raise UnsupportedError(
                f"it {what}, and the files that it names are never opened; if you trust it, "
                "copy its values into a new file with h5py"
            )
        if dataset.shape is None:
            return None
        stored, shape = dataset.get_type(), checked_shape(dataset.shape)
        number = number_of(stored)
        is_pair = stored.get_class() == OPAQUE and stored.get_size() == 2
        if is_pair and attributes.get("dtype") == "bfloat16":  # Keras's way
            number = Number(DTYPES["bfloat16"])
        if number:
            return self._array(dataset, plan, number, shape, path, layout)
        is_plain = plan.get_layout() == CONTIGUOUS and not plan.get_nfilters()
        if stored.get_class() == STRING and is_plain and prod(shape) <= MOST_STRINGS:
            return self._strings(dataset, stored, shape)
        kind = _KINDS.get(stored.get_class(), "other values")
        state: dict[str, Any] = {"holds": kind, "itemsize": stored.get_size(), "shape": list(shape)}
        data = self._stored_bytes(dataset, plan, shape, path, layout)
        state["stored"] = Unnamed(bytes=data)
        if stored.get_class() != STRING and prod(shape):
            self.opaque.append(data)
        return Opaque("h5py.Dataset", (), state_=state)

    def _array(
        self, dataset: Any, plan: Any, number: Number, shape: Shape, path: str, layout: bytes
    ) -> Tensor:
        if prod(shape) and plan.get_layout() == CHUNKED:
            return self._chunked(dataset, plan, number, shape, path, has_raw_edges(layout))
        return self._tensor(dataset, plan, number, shape, path)

    def _stored_bytes(
        self, dataset: Any, plan: Any, shape: Shape, path: str, layout: bytes
    ) -> Tensor:
        """Give elements that are no numbers as bytes, on one more axis, so that checks see them."""
        stored = dataset.get_type()
        size = stored.get_size()
        fault: Error
        if prod(shape) and has_pointers(stored):
            fault = _unread("elements of variable length, or references")
        elif size > WIDEST_SHUFFLED and plan.get_nfilters():
            fault = _unread(f"filtered elements of {size:,} bytes")
        else:
            widened = checked_shape((*shape, size))
            tensor = self._array(dataset, plan, Number(UINT8), widened, path, layout)
            if not isinstance(tensor, Unreadable):
                return tensor
            fault = tensor.error
        return Unread(UINT8, shape, fault._at(file=self._file.name, record=path))

    def _strings(self, dataset: Any, stored: Any, shape: Shape) -> Any:
        if stored.is_variable_str() and dataset.get_storage_size():
            length = prod(shape) * self._file.reference_size
            check_strings(self._file, self._file.bytes_at(dataset.get_offset(), length))
        every = self._h5py.h5s.ALL
        return strings(lambda out: dataset.read(every, every, out), stored, shape, self._file)

    def _tensor(self, dataset: Any, plan: Any, number: Number, shape: Shape, path: str) -> Tensor:
        nbytes, layout = prod(shape) * number.dtype.itemsize, plan.get_layout()
        if not nbytes:
            record = Record(self._file.source, 0, 0, path)
        elif layout == CONTIGUOUS and not dataset.get_storage_size():
            if refusal := self._refusal(nbytes):
                return Unreadable(number.dtype, shape, refusal)
            index = ChunkIndex(self._file.source, shape, np.zeros((0, 4), np.int64), (), False)
            return GridTensor(number, shape, index, self._fill(dataset, plan), [])
        elif (size := dataset.get_storage_size()) != nbytes:
            raise CorruptError(
                f"it has {size:,} bytes, and its shape {list(shape)} needs {nbytes:,}"
            )
        elif layout == COMPACT:
            values, every = np.empty(nbytes, np.uint8), self._h5py.h5s.ALL
            dataset.read(every, every, values, mtype=dataset.get_type())
            record = Record(MemorySource(values, self._file.name, embedded=True), 0, nbytes, path)
        else:
            start = self._file.start + dataset.get_offset()
            record = self._claimed(Record(self._file.source, start, nbytes, path))
        self.records.append(record)
        return contiguous(record, number.dtype, shape, SWAP if number.is_big_endian else 0)

    def _claimed(self, record: Record) -> Record:
        source, end = record.source, record.position + record.nbytes
        if end > self._file.end:
            raise CorruptError(f"its data ends at byte {end:,}, beyond the end of the file")
        if end > source.size:
            record.lose(source.truncated(end))
        elif record.nbytes > self._unclaimed:
            raise CorruptError("its data overlaps that of other datasets")
        else:
            self._unclaimed -= record.nbytes
        return record

    def _refusal(self, nbytes: int) -> Error | None:
        """Pay for bytes that are not stored as they are. Without that, it can still be listed."""
        if nbytes > self._opening.expansion.left:
            problem = f"it expands to {nbytes:,} bytes, far more than the file's size accounts for"
            return exceeded(self._opening.limits, "expanded_bytes", problem)
        self._opening.expansion.spend(nbytes)
        return None

    def _fill(self, dataset: Any, plan: Any) -> bytes:
        """One stored element, which stands for those that were never written."""
        h5d, stored = self._h5py.h5d, dataset.get_type()
        is_set = plan.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
        if not is_set or plan.get_fill_time() == h5d.FILL_TIME_NEVER:
            return bytes(stored.get_size())
        value = np.zeros(1, stored.dtype)
        if value.nbytes != stored.get_size():
            raise UnsupportedError("h5py cannot give the fill value of its type")
        plan.get_fill_value(value)
        return value.tobytes()

    def _chunked(
        self, dataset: Any, plan: Any, number: Number, shape: Shape, path: str, raw_edges: bool
    ) -> Tensor:
        chunk, size = checked_shape(plan.get_chunk()), number.dtype.itemsize
        element = shape[len(dataset.shape) :]  # the axis of its bytes, if it is no number
        if len(chunk + element) != len(shape) or 0 in chunk:
            raise CorruptError(f"chunks of {list(chunk)} do not fit its shape {list(shape)}")
        filters = tuple(_filter(plan, i) for i in range(plan.get_nfilters()))
        if refusal := refusal_of(filters):
            return Unreadable(number.dtype, shape, refusal)
        grid = tuple(-(-length // step) for length, step in zip(dataset.shape, chunk, strict=True))
        rows, chunk = self._chunk_rows(dataset, chunk, grid), chunk + element
        grid += (1,) * len(element)
        if raw_edges:
            places = np.transpose(np.unravel_index(rows[:, 0], grid))
            rows[(places >= np.floor_divide(shape, chunk)).any(axis=1), 3] = NO_FILTERS
        records = self._runs(rows, filters, path)
        if refusal := self._refusal(size * max(prod(shape), len(rows) * prod(chunk))):
            return Unreadable(number.dtype, shape, refusal)
        self._opening.work.spend(CHUNK_COST * len(rows) * _revisits(shape, chunk, size))
        self.records += records
        index = ChunkIndex(self._file.source, chunk, rows, filters, self._opening.checks_crcs)
        fill = self._fill(dataset, plan) if len(rows) < prod(grid) else b""
        return GridTensor(number, shape, index, fill, records)

    def _chunk_rows(self, dataset: Any, chunk: Shape, grid: Shape) -> Array:
        """The rows of a `ChunkIndex`."""
        numbers, cost = array("q"), CHUNK_COST + 4 * len(chunk)

        def note(found: Any) -> None:
            self._opening.work.spend(cost)
            start = self._file.start + found.byte_offset
            numbers.extend((start, found.size, found.filter_mask, *found.chunk_offset))

        self._file.chunk_rank = len(chunk)
        dataset.chunk_iter(note)
        table = np.array(numbers, np.int64).reshape(-1, 3 + len(chunk))
        places = self._true_places(dataset, table[:, 3:] // chunk, chunk, table[:, 0])
        cells = np.ravel_multi_index(tuple(places.T), grid, "clip")
        if (places >= grid).any() or len(np.unique(cells)) < len(cells):
            raise CorruptError(f"its chunks repeat, or lie outside its shape {list(dataset.shape)}")
        return np.column_stack([cells, table[:, :3]])[np.argsort(cells)]

    def _true_places(self, dataset: Any, places: Array, chunk: Shape, starts: Array) -> Array:
        """An extensible array counts chunks with the one unlimited axis first.

        libhdf5, up to 2.0 at least, lists them as if it did not, so that the axes before that
        one are folded into it. Looking a chunk up does work, and shows whether this happened.
        """
        most = dataset.get_space().get_simple_extent_dims(True)
        unlimited = [a for a, length in enumerate(most) if length == self._h5py.h5s.UNLIMITED]
        if len(unlimited) != 1 or not (axis := unlimited[0]) or places[:, :axis].any():
            return places
        unfolded = places.copy()
        for before in reversed(range(axis)):
            count = -(-most[before] // chunk[before])
            unfolded[:, axis], unfolded[:, before] = np.divmod(unfolded[:, axis], count)
        moved = np.flatnonzero((unfolded != places).any(axis=1))
        if len(moved) and self._is_at(dataset, unfolded[moved[0]] * chunk, starts[moved[0]]):
            return unfolded
        return places

    def _is_at(self, dataset: Any, corner: Array, start: int) -> bool:
        try:
            with self._file.translating():
                dataset.read_direct_chunk(tuple(corner.tolist()))
        except CorruptError:  # there is no such chunk, or it is cut off
            pass
        return bool(self._file.start + self._file.last_read == start)

    def _runs(self, rows: Array, filters: tuple[Filter, ...], path: str) -> list[Record]:
        spans: list[list[int]] = []
        for row in rows[np.argsort(rows[:, 1]), 1:3]:
            start, size = row.tolist()
            if spans and spans[-1][1] == start:
                spans[-1][1] += size
            else:
                spans.append([start, start + size])
        masks = np.unique(rows[:, 3]).tolist()
        is_checked = all(have_checksum(filters, mask) for mask in masks)
        records = [
            _AdjacentChunks(self._file.source, start, stop - start, path) for start, stop in spans
        ]
        for record in records:
            record.is_checked = is_checked
        return list(map(self._claimed, records))


def _unread(what: str) -> Error:
    advice = f"leave it out with {option('exclude')}"
    return UnsupportedError(f"it holds {what}, which ptfile does not read", advice=advice)


def _filter(plan: Any, position: int) -> Filter:
    code, _, settings, _ = plan.get_filter(position)
    return Filter(code, tuple(settings))


def _revisits(shape: Shape, chunk: Shape, itemsize: int) -> int:
    """How many further blocks of a pass in C order each chunk has a part in."""
    axis = next((axis for axis, step in enumerate(chunk) if step > 1), 0)
    band = min(chunk[axis], shape[axis]) * prod(shape[axis + 1 :]) * itemsize
    return min(band // BLOCK, prod(chunk) - 1)
