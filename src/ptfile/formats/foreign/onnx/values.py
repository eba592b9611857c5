"""From ONNX's tensor messages to lazy tensors. Each lies on one record of raw little-endian bytes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from ptfile.dtypes import DTYPES, UINT8, DType
from ptfile.errors import CorruptError, NotACheckpointError, UnsupportedError
from ptfile.formats.contract import ReaderContext
from ptfile.formats.foreign.onnx.messages import (
    DOUBLES,
    FLOATS,
    INT32S,
    INT64S,
    UINT64S,
    Dense,
    Sparse,
)
from ptfile.sources.base import Source
from ptfile.sources.records import Record
from ptfile.tensors.base import Shape, Tensor, Unreadable, c_strides, checked_shape
from ptfile.tensors.strided import StridedTensor
from ptfile.tensors.undecoded import UnknownDTypeTensor

if TYPE_CHECKING:
    from ptfile.formats.foreign.onnx.external import DataFiles


class Kind(NamedTuple):
    dtype: DType
    field: int  # the typed field that holds it, where it is not raw
    encoding: str = ""  # of a type that is smaller than a byte


STRING = 8
KINDS = {
    1: Kind(DTYPES["float32"], FLOATS),
    2: Kind(DTYPES["uint8"], INT32S),
    3: Kind(DTYPES["int8"], INT32S),
    4: Kind(DTYPES["uint16"], INT32S),
    5: Kind(DTYPES["int16"], INT32S),
    6: Kind(DTYPES["int32"], INT32S),
    7: Kind(DTYPES["int64"], INT64S),
    9: Kind(DTYPES["bool"], INT32S),
    10: Kind(DTYPES["float16"], INT32S),
    11: Kind(DTYPES["float64"], DOUBLES),
    12: Kind(DTYPES["uint32"], UINT64S),
    13: Kind(DTYPES["uint64"], UINT64S),
    14: Kind(DTYPES["complex64"], FLOATS),
    15: Kind(DTYPES["complex128"], DOUBLES),
    16: Kind(DTYPES["bfloat16"], INT32S),
    17: Kind(DTYPES["float8_e4m3fn"], INT32S),
    18: Kind(DTYPES["float8_e4m3fnuz"], INT32S),
    19: Kind(DTYPES["float8_e5m2"], INT32S),
    20: Kind(DTYPES["float8_e5m2fnuz"], INT32S),
    21: Kind(UINT8, INT32S, "UINT4"),
    22: Kind(UINT8, INT32S, "INT4"),
    23: Kind(UINT8, INT32S, "FLOAT4E2M1"),
    24: Kind(DTYPES["float8_e8m0fnu"], INT32S),
    25: Kind(UINT8, INT32S, "UINT2"),
    26: Kind(UINT8, INT32S, "INT2"),
    27: Kind(UINT8, INT32S, "FLOAT6E2M3"),
    28: Kind(UINT8, INT32S, "FLOAT6E3M2"),
}


class TensorDecoder:
    """A tensor that cannot be read keeps its name, so that the others can be salvaged."""

    def __init__(
        self, source: Source, opening: ReaderContext, found: list[tuple[str, Dense | Sparse]]
    ) -> None:
        self._source, self._opening, self._found = source, opening, found
        self._layouts: dict[Shape, tuple[Shape, Shape]] = {}  # few shapes serve many tensors
        self.records: list[Record] = []
        self.data_files: dict[str, Source] = {}  # by location
        self.has_faults = False

    @cached_property
    def _files(self) -> DataFiles:
        from ptfile.formats.foreign.onnx.external import DataFiles

        parts: list[Dense | None] = []
        for _, message in self._found:
            parts += [message] if isinstance(message, Dense) else [message.values, message.indices]
        places = [part.external for part in parts if part and part.external]
        return DataFiles(self._source, self._opening, places)

    def decode(self, messages: list[tuple[str, Dense | Sparse]]) -> Iterator[tuple[str, Any]]:
        for name, message in messages:
            try:
                if isinstance(message, Sparse):
                    value: Any = self._sparse(name, message)
                elif message.data_type == STRING:
                    value = _strings(message)
                else:
                    value = self._dense(name, message)
            except (CorruptError, NotACheckpointError, UnsupportedError) as error:
                value = Unreadable(UINT8, (), error._again()._at(file=self._source.name))
                self.has_faults = True
            yield name, value

    def _dense(self, name: str, message: Dense) -> Tensor:
        kind, dims = KINDS.get(message.data_type), tuple(message.dims)
        if kind is None:
            return UnknownDTypeTensor(f"ONNX type {message.data_type}", checked_shape(dims))
        if message.is_segment:
            raise UnsupportedError("it is a segment of a larger tensor, which ptfile does not read")
        if dims not in self._layouts:
            self._layouts[dims] = checked_shape(dims), c_strides(dims)
        shape, strides = self._layouts[dims]
        if not kind.encoding:
            record = self._record(name, message, kind, prod(shape) * kind.dtype.itemsize)
            return StridedTensor(record, kind.dtype, shape, strides)
        from ptfile.formats.foreign.onnx.encodings import stored_bits, sub_byte

        bits = stored_bits(kind.encoding, message.external is None and message.raw is None)
        record = self._record(name, message, kind, (prod(shape) * bits + 7) // 8)
        return sub_byte(record, kind.encoding, bits, shape)

    def _record(self, name: str, message: Dense, kind: Kind, nbytes: int) -> Record:
        if message.external is not None:
            record = self._files.record(message.external, nbytes, name)
            self.data_files[message.external["location"]] = record.source
        elif message.raw is not None:
            start, stop = message.raw
            record = Record(self._source, start, stop - start, name)
        else:
            from ptfile.formats.foreign.onnx.typed import typed_record

            runs = [run for run in message.runs if run.field == kind.field]
            record = typed_record(self._source, runs, kind.dtype.itemsize, nbytes, name)
        if record.nbytes != nbytes:
            wanted = f"{kind.encoding or kind.dtype}{message.dims}"
            raise CorruptError(f"its {record.nbytes} bytes do not fit {wanted}")
        if record.position + nbytes > record.source.size:
            record.lose(record.source.truncated(record.position + nbytes))
        self.records.append(record)
        return record

    def _sparse(self, name: str, message: Sparse) -> Tensor:
        from ptfile.formats.foreign.onnx.encodings import coordinates
        from ptfile.tensors.sparse import SparseTensor

        if message.values is None:
            raise CorruptError("this sparse tensor has no values")
        shape, values = checked_shape(message.dims), self._dense(name, message.values)
        where = coordinates(self._dense(name, message.indices or _NO_INDICES), shape)
        tensor = SparseTensor("sparse_coo", [where], values, shape, limits=self._opening.limits)
        return tensor._charge(self._opening.work)


_NO_INDICES = Dense("", 7, [0], None, [], [], None, False)


def _strings(message: Dense) -> str | list[str]:
    """Text is no tensor. It is kept as a plain value, in C order."""
    shape = checked_shape(message.dims)
    if len(message.strings) != prod(shape):
        raise CorruptError(f"its {len(message.strings)} strings do not fit the shape {list(shape)}")
    return message.strings if shape else message.strings[0]
