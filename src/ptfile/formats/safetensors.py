"""safetensors: a length, a JSON header, and data that the header's ranges must tile."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from json.encoder import encode_basestring_ascii as json_string
from math import prod
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from ptfile.dtypes import BY_SAFETENSORS, DTYPES, UINT8, DType
from ptfile.errors import CorruptError, Error, UnsupportedError
from ptfile.formats.contract import HEAD, Choices, Contents, ReaderContext
from ptfile.formats.documents import malformed, parse_json
from ptfile.formats.magic import LARGEST_SAFETENSORS_HEADER
from ptfile.formats.sharded import offsets
from ptfile.pickling.machine import MALFORMED
from ptfile.sources.base import Source
from ptfile.sources.records import Record
from ptfile.tensors.base import Shape, Tensor, Unreadable, checked_indexes, checked_shape
from ptfile.tensors.strided import PackedTensor, StridedTensor, contiguous
from ptfile.tensors.undecoded import UnknownDTypeTensor
from ptfile.wording import option

if TYPE_CHECKING:
    from ptfile.formats.segments import Segment

METADATA = "__metadata__"
ENTRIES_AT_ONCE = 1000
FLOAT4_PAIRS = DTYPES["float4_e2m1fn_x2"]


def read(source: Source, opening: ReaderContext) -> Contents:
    described = Record(source, 8, int.from_bytes(source.read(0, 8), "little"), "header")
    start = 8 + described.nbytes
    source.require(start)
    header = parse_json(described, opening)
    tree: dict[str, Tensor] = {}
    records: list[Record] = []
    with malformed("it does not describe tensors", described):
        metadata = header.pop(METADATA, None) or {}
        if not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("a value of its metadata is not a string")
    alike: dict[str, StridedTensor] = {}  # the first tensor of each description
    for name, entry in header.items():
        try:
            record = _record(source, start, name, entry)
            description = f"{record.nbytes} {entry['dtype']!r} {entry['shape']!r}"
            if first := alike.get(description):
                record.nbytes = first.storage.nbytes  # the same number, held once
                tree[name] = StridedTensor(record, first.dtype, first.shape, first.strides)
            else:
                tree[name] = tensor = _tensor(record, entry)
                if isinstance(tensor, StridedTensor):
                    alike[description] = tensor
            records.append(record)
        except (Error, *MALFORMED) as cause:
            error = _entry_error(cause, described)._at(tensor=name)
            opening.damaged(error)
            tree[name] = Unreadable(UINT8, (), error)
    has_faults = len(records) < len(tree)
    try:
        end = _check_tiling(records, start)
    except CorruptError as error:
        if not has_faults:  # a bad entry leaves a gap
            opening.damaged(error)
        _lose_misplaced(records, start, source)
        end = max(source.size, *(r.position + r.nbytes for r in records if not r.error), 0)
    if has_faults:
        end = max(end, source.size)
    if end > source.size:
        opening.damaged(source.truncated(end))
        for record in records:
            if record.nbytes and record.position + record.nbytes > source.size:
                record.lose(source.truncated(end))
    elif end < source.size and not opening.identify(source.peek(end, HEAD)):
        problem = f"{source.size - end} bytes follow its last tensor, which safetensors forbids"
        opening.damaged(CorruptError(problem, file=source.name))
    contents = Contents("safetensors", tree, metadata, records, end, has_faults=has_faults)
    return offsets.judged(contents, source.name) if offsets.MARK in metadata else contents


def _entry_error(cause: BaseException, described: Record) -> Error:
    try:
        with malformed("it does not describe tensors", described):
            raise cause
    except Error as error:
        return error


def _record(source: Source, start: int, name: str, entry: Any) -> Record:
    begin, end = entry["data_offsets"]
    if not (type(begin) is type(end) is int and 0 <= begin <= end <= source.size):
        begin, end = checked_indexes((begin, end), "offset")
    return Record(source, start + begin, end - begin, name)


def _tensor(record: Record, entry: Any) -> Tensor:
    dtype, shape = BY_SAFETENSORS.get(entry["dtype"]), checked_shape(entry["shape"])
    if dtype is None:
        return UnknownDTypeTensor(entry["dtype"], shape, record)
    if prod(shape) * dtype._bits != 8 * record.nbytes:
        raise CorruptError(f"its {record.nbytes} bytes do not fit {dtype}{list(shape)}")
    if dtype._bits >= 8:
        return contiguous(record, dtype, shape)
    if dtype._bits == 4 and shape[-1] % 2 == 0:  # torch counts pairs
        return contiguous(record, FLOAT4_PAIRS, (*shape[:-1], shape[-1] // 2))
    return PackedTensor(contiguous(record, UINT8, (record.nbytes,)), dtype, shape)


def _check_tiling(records: list[Record], start: int) -> int:
    end = start
    for record in sorted(records, key=attrgetter("position", "nbytes")):
        if record.position != end:
            how = "leave a gap after" if record.position > end else "overlap"
            problem = f"its bytes {how} those of the tensor before it"
            raise CorruptError(problem, file=record.source.name, tensor=record.name)
        end += record.nbytes
    return end


def _lose_misplaced(records: list[Record], start: int, source: Source) -> None:
    """A range that meets no neighbour has moved. Of others that overlap, none can be trusted."""
    filled = sorted((r for r in records if r.nbytes), key=lambda record: record.position)
    ends = {start, *(record.position + record.nbytes for record in filled)}
    begins = {source.size, *(record.position for record in filled)}
    problem = CorruptError("the header misplaces its bytes")
    furthest, reach = None, start
    for record in filled:
        end = record.position + record.nbytes
        if record.position not in ends and end not in begins:
            record.lose(problem)
            continue
        if furthest and record.position < reach:
            furthest.lose(problem)
            record.lose(problem)
        if end > reach:
            furthest, reach = record, end


@lru_cache
def _describe(dtype: DType, shape: Shape) -> tuple[str, int]:
    """Spell the members of a header's entry that like tensors share, and count their bytes."""
    nbytes = Tensor(dtype, shape).nbytes
    if dtype is FLOAT4_PAIRS:
        shape = (*shape[:-1], 2 * shape[-1])
    return _compact({"dtype": dtype._safetensors, "shape": shape})[1:-1], nbytes


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def segments(tensors: Mapping[str, Tensor], choices: Choices) -> list[Segment]:
    from ptfile.formats.segments import Postponed, cannot_hold

    by_width: dict[int, list[Tensor]] = {}
    for name, tensor in tensors.items():
        if not tensor.dtype._safetensors or (tensor.dtype is FLOAT4_PAIRS and not tensor.shape):
            raise cannot_hold("safetensors", name, f"the dtype {tensor.dtype}")
        if name == METADATA or (not name.isascii() and re.search("[\ud800-\udfff]", name)):
            raise cannot_hold("safetensors", name, "this name", "rename it")
        by_width.setdefault(tensor.dtype.itemsize, []).append(tensor)
    # Widest first, so that every tensor is aligned. The header keeps the tree's order.
    data: list[Tensor] = []
    offsets: dict[int, int] = {}
    for width in sorted(by_width, reverse=True):
        offsets[width] = sum([tensor.nbytes for tensor in data])
        data += by_width[width]
    metadata = dict(sorted({"format": "pt", **choices.metadata}.items()))
    opening = _compact({METADATA: metadata})[:-1].encode()
    # The entries are spelled again when they are written, since all of them take much memory.
    entries, names, values = [], list(tensors), list(tensors.values())
    for start in range(0, len(names), ENTRIES_AT_ONCE):
        some = slice(start, start + ENTRIES_AT_ONCE)
        piece = _Entries(names[some], values[some], offsets)
        text, offsets = piece.spell()
        entries.append(Postponed(len(text), piece.encode))
    size = len(opening) + sum(piece.size for piece in entries)
    closing = b"}" + b" " * (-(size + 1) % 8)
    if (size := size + len(closing)) > LARGEST_SAFETENSORS_HEADER:
        problem = "too many tensors for one safetensors header"
        raise UnsupportedError(f"{problem}; use {option('max_shard_size')}")
    return [size.to_bytes(8, "little") + opening, *entries, closing, *data]


class _Entries(NamedTuple):
    """A part of a header."""

    names: list[str]
    tensors: list[Tensor]
    offsets: Mapping[int, int]  # at which the next tensor of each width lies

    def spell(self) -> tuple[str, dict[int, int]]:
        """Return the text, which is ASCII, and the offsets for the next part."""
        entries, offsets = [], dict(self.offsets)
        for name, tensor in zip(map(json_string, self.names), self.tensors, strict=True):
            kind, nbytes = _describe(tensor.dtype, tensor.shape)
            start = offsets[tensor.dtype.itemsize]
            offsets[tensor.dtype.itemsize] = stop = start + nbytes
            entries.append(f',{name}:{{{kind},"data_offsets":[{start},{stop}]}}')
        return "".join(entries), offsets

    def encode(self) -> bytes:
        return self.spell()[0].encode()
