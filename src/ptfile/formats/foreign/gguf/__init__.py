"""GGUF: a header, padding, and each tensor's bytes at an aligned offset. It has no checksums."""

from __future__ import annotations

from bisect import bisect_right
from math import prod

from ptfile.dtypes import DTYPES, UINT8
from ptfile.errors import CorruptError
from ptfile.formats.contract import Contents, ReaderContext, lose_misplaced
from ptfile.formats.foreign.gguf import split
from ptfile.formats.foreign.gguf.blocks import BLOCK_TYPES, block_tensor, stored_size
from ptfile.formats.foreign.gguf.header import (
    ALIGNMENT,
    USUAL_ALIGNMENT,
    Header,
    TensorInfo,
    read_header,
)
from ptfile.formats.foreign.gguf.shapes import restore_shapes
from ptfile.sources.base import Source
from ptfile.sources.records import Record
from ptfile.tensors.base import SWAP, Tensor, Unreadable, checked_shape
from ptfile.tensors.strided import contiguous
from ptfile.tensors.undecoded import UnknownDTypeTensor

PLAIN_TYPES = {
    0: DTYPES["float32"],
    1: DTYPES["float16"],
    24: DTYPES["int8"],
    25: DTYPES["int16"],
    26: DTYPES["int32"],
    27: DTYPES["int64"],
    28: DTYPES["float64"],
    30: DTYPES["bfloat16"],
}
BLOCK_NAMES = {kind.number: name for name, kind in BLOCK_TYPES.items()}

claims, join = split.claims, split.from_list


def read(source: Source, opening: ReaderContext) -> Contents:
    contents = _read_one(source, opening)
    if split.is_part(contents.metadata):
        return split.with_other_parts(contents, source, opening)
    return restore_shapes(contents, opening, source.name)


def _read_one(source: Source, opening: ReaderContext) -> Contents:
    header = read_header(source, opening)
    data = _Data(source, header)
    tree: dict[str, Tensor] = {}
    for entry in header.entries:
        try:
            if entry.name in tree:
                raise CorruptError("two tensors have this name")
            tree[entry.name] = data.tensor(entry)
        except CorruptError as error:
            opening.damaged(error._at(file=source.name, tensor=entry.name))
            tree[entry.name] = Unreadable(UINT8, (), error)
    has_faults = len(data.records) < len(header.entries)
    end = max((record.position + record.nbytes for record in data.records), default=0)
    lose_misplaced(data.records, source, end, opening)
    return Contents(
        "gguf",
        tree,
        header.metadata,
        data.records,
        source.size if has_faults else min(data.aligned(max(end, header.end)), source.size),
        traits=["big-endian"] if header.big_endian else [],
        has_faults=has_faults,
        files={"": source},
    )


class _Data:
    """What follows the header. `records` are those of the tensors that it has given."""

    def __init__(self, source: Source, header: Header) -> None:
        self._source, self._big_endian = source, header.big_endian
        self._alignment = alignment = header.metadata.get(ALIGNMENT, USUAL_ALIGNMENT)
        if type(alignment) is not int or alignment <= 0:
            raise CorruptError(f"its {ALIGNMENT} is no positive integer", file=source.name)
        self._start = self.aligned(header.end)
        self._offsets = sorted(entry.offset for entry in header.entries)
        self.records: list[Record] = []

    def aligned(self, position: int) -> int:
        padding: int = -position % self._alignment
        return position + padding

    def tensor(self, entry: TensorInfo) -> Tensor:
        shape = checked_shape(entry.dimensions[::-1])
        if entry.offset % self._alignment:
            raise CorruptError(f"its offset {entry.offset} is no multiple of {self._alignment}")
        if dtype := PLAIN_TYPES.get(entry.type):
            record = self._record(entry, prod(shape) * dtype.itemsize)
            is_swapped = self._big_endian and dtype.itemsize > 1
            return contiguous(record, dtype, shape, SWAP if is_swapped else 0)
        if name := BLOCK_NAMES.get(entry.type):
            record = self._record(entry, stored_size(name, shape))
            return block_tensor(record, name, shape, big_endian=self._big_endian)
        record = self._record(entry, self._room_at(entry.offset) if prod(shape) else 0)
        return UnknownDTypeTensor(f"ggml type {entry.type}", shape, record)

    def _record(self, entry: TensorInfo, nbytes: int) -> Record:
        position = self._start + entry.offset if nbytes else 0  # it may lie past the last padding
        self.records.append(record := Record(self._source, position, nbytes, entry.name))
        return record

    def _room_at(self, offset: int) -> int:
        """A tensor of an unknown type is taken to reach the next one, or the end of the file."""
        following = bisect_right(self._offsets, offset)
        if following < len(self._offsets):
            return self._offsets[following] - offset
        return max(self._source.size - self._start - offset, 1)
