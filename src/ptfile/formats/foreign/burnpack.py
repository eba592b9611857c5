"""Burnpack, burn's format: a header, a CBOR index, and the tensors' bytes. It has no checksums."""

from __future__ import annotations

from math import prod
from struct import Struct
from typing import Any, NamedTuple

from ptfile.dtypes import BY_SAFETENSORS, DTYPES, FLOAT32, UINT8, DType
from ptfile.errors import CorruptError, Error, UnsupportedError
from ptfile.formats.contract import Contents, ReaderContext, lose_misplaced
from ptfile.formats.documents import malformed
from ptfile.formats.foreign.cbor import named, parse_cbor
from ptfile.sources.base import Source
from ptfile.sources.records import Record
from ptfile.tensors.base import Array, Shape, Tensor, Unreadable, checked_index, checked_shape
from ptfile.tensors.blocks import EncodedTensor, Encoding
from ptfile.tensors.strided import contiguous
from ptfile.tensors.undecoded import UnknownDTypeTensor

HEADER = Struct("<4xHI")  # the version, and the size of the index
ALIGNMENT = 256
BOOL, UINT32 = DTYPES["bool"], DTYPES["uint32"]
_NUMBERS = ("F64", "F32", "F16", "BF16", "I64", "I32", "I16", "I8", "U64", "U32", "U16", "U8")
_TYPES = {name: BY_SAFETENSORS[name] for name in _NUMBERS} | {"Flex32": FLOAT32, "Bool": BOOL}
_PROBLEM = "it does not describe tensors"


def _is_set(words: Array) -> Array:
    return words.astype(bool)


WIDE_BOOL = Encoding("Bool(U32)", BOOL, 1, _is_set)


class _DataRange(NamedTuple):
    begin: int  # from the start of the data
    end: int


def read(source: Source, opening: ReaderContext) -> Contents:
    version, size = HEADER.unpack(source.read(0, HEADER.size))
    if version != 1:
        raise UnsupportedError(f"it is burnpack version {version}, and ptfile reads version 1")
    source.require(HEADER.size + size)
    described = Record(source, HEADER.size, size, "index")
    index = parse_cbor(described, opening)
    with malformed(_PROBLEM, described):
        entries, metadata = named(index["tensors"]), _metadata(index)
        spans = {name: _span(entry) for name, entry in entries.items()}
    start, is_sure = _data_start(source, HEADER.size + size, list(spans.values()))
    tree: dict[str, Tensor] = {}
    records: list[Record] = []
    for name, span in spans.items():
        record = Record(source, start + span.begin, span.end - span.begin, name)
        try:
            with malformed(_PROBLEM, described):
                tree[name] = _tensor(record, entries[name])
            records.append(record)
        except Error as error:
            opening.damaged(error._at(tensor=name))
            tree[name] = Unreadable(UINT8, (), error)
    end = start + max((span.end for span in spans.values()), default=0)
    lose_misplaced(records, source, end, opening)
    doubt = (
        f"{source.name}: the zeros after its index were read as "
        f"{'padding' if start > HEADER.size + size else 'data'}; "
        "burn 0.19 did not pad and later releases do, and the file does not say which wrote it"
    )
    return Contents(
        "burnpack",
        tree,
        metadata,
        records,
        end,
        cautions=() if is_sure else [doubt],
        has_faults=len(records) < len(tree),
    )


def _metadata(index: dict[str, Any]) -> dict[str, Any]:
    metadata = named(index.get("metadata", {}))
    for name, scalar in named(index.get("scalars", {})).items():
        (value,) = scalar.values()  # under the name of its type
        metadata[f"scalars.{name}"] = value
    return metadata


def _span(entry: Any) -> _DataRange:
    begin, end = (checked_index(offset, "offset") for offset in entry["data_offsets"])
    return _DataRange(begin, max(begin, end))


def _data_start(source: Source, index_end: int, spans: list[_DataRange]) -> tuple[int, bool]:
    """Where the data begins, and whether that is sure. The size alone misleads in a cut file."""
    padded = index_end + -index_end % ALIGNMENT
    length = max((span.end for span in spans), default=0)
    if not length:
        return min(padded, source.size), True
    if source.size == padded + length or padded == index_end:
        return padded, True
    if any(span.begin % ALIGNMENT for span in spans):
        return index_end, True
    if source.size > padded + length:
        return padded, True
    if any(source.peek(index_end, padded - index_end)):
        return index_end, True
    has_gaps = sum(span.end - span.begin for span in spans) < length
    if has_gaps or source.size > index_end + length:
        return padded, True
    return (index_end if source.size == index_end + length else padded), False


def _tensor(record: Record, entry: Any) -> Tensor:
    kind, shape = entry["dtype"], checked_shape(entry["shape"])
    if kind == {"Bool": "U32"}:
        return EncodedTensor(WIDE_BOOL, shape, [_filling(record, UINT32, (prod(shape),))])
    if kind in ({"Bool": "Native"}, {"Bool": "U8"}):
        return _filling(record, BOOL, shape)
    if isinstance(kind, dict) and "QFloat" in kind:
        raise UnsupportedError("it is quantized (QFloat), which ptfile does not read")
    if not isinstance(kind, str) or kind not in _TYPES:
        return UnknownDTypeTensor(kind, shape, record)
    return _filling(record, _TYPES[kind], shape)


def _filling(record: Record, dtype: DType, shape: Shape) -> Tensor:
    if prod(shape) * dtype.itemsize != record.nbytes:
        raise CorruptError(f"its {record.nbytes} bytes do not fit {dtype}{list(shape)}")
    return contiguous(record, dtype, shape)
