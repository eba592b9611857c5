"""What ONNX's tensor messages say, with their values left where they lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ptfile.formats.foreign.onnx.wire import FIXED32, FIXED64, VARINT, Span, Wire, tag

DIM, DIMS, DATA_TYPE, SEGMENT = tag(1, VARINT), tag(1), tag(2, VARINT), tag(3)
STRING, NAME, RAW_DATA, EXTERNAL_DATA, LOCATION = tag(6), tag(8), tag(9), tag(13), tag(14, VARINT)
SPARSE_VALUES, SPARSE_INDICES, SPARSE_DIM, SPARSE_DIMS = tag(1), tag(2), tag(3, VARINT), tag(3)
# The typed fields, by the tags that their numbers have when they are not packed.
FLOATS, DOUBLES = tag(4, FIXED32), tag(10, FIXED64)
INT32S, INT64S, UINT64S = tag(5, VARINT), tag(7, VARINT), tag(11, VARINT)
UNPACKED = frozenset([FLOATS, DOUBLES, INT32S, INT64S, UINT64S])
TYPED = {key: field for field in UNPACKED for key in (field, tag(field >> 3))}
EXTERNAL = 1
RUN_COST = 400  # each is decoded apart


class NumberRun(NamedTuple):
    """Some of a typed field's numbers. Unless they are packed, each follows a tag of one byte."""

    field: int
    start: int
    stop: int
    is_packed: bool


class Dense(NamedTuple):
    name: str
    data_type: int
    dims: list[int]
    raw: Span | None
    runs: list[NumberRun]
    strings: list[str]
    external: dict[str, str] | None
    is_segment: bool
    entries: Sequence[Span] = ()  # where the keys and values of `external` lie

    def moved(self, by: int) -> Dense:
        """The same message so many bytes further on. It must have no `runs` or `entries`."""
        raw = self.raw and (self.raw[0] + by, self.raw[1] + by)
        return Dense(self.name, self.data_type, self.dims, raw, *self[4:])


class Sparse(NamedTuple):
    name: str
    values: Dense | None
    indices: Dense | None
    dims: list[int]


def dense(wire: Wire, at: int, end: int) -> Dense:
    name, data_type, raw, is_external, is_segment = "", 0, None, False, False
    dims: list[int] = []
    runs: list[NumberRun] = []
    strings: list[str] = []
    entries: list[Span] = []
    for key, start, stop in wire.fields(at, end, UNPACKED):
        if key == DIM:
            dims.append(start)
        elif key == DATA_TYPE:
            data_type = start
        elif key == RAW_DATA:
            raw = start, stop
        elif key == NAME:
            name = wire.text(start, stop)
        elif key in TYPED:
            wire.work.spend(RUN_COST)
            runs.append(NumberRun(TYPED[key], start, stop, key not in UNPACKED))
        elif key == EXTERNAL_DATA:
            entries.append((start, stop))
        elif key == LOCATION:
            is_external = start == EXTERNAL
        elif key == DIMS:
            dims += wire.numbers(start, stop)
        elif key == STRING:
            strings.append(wire.text(start, stop))
        elif key == SEGMENT:
            is_segment = True
    external = dict(wire.pair(*span) for span in entries) if is_external else None
    return Dense(name, data_type, dims, raw, runs, strings, external, is_segment, entries)


def sparse(wire: Wire, at: int, end: int) -> Sparse:
    values = indices = None
    dims: list[int] = []
    for key, start, stop in wire.fields(at, end):
        if key == SPARSE_VALUES:
            values = dense(wire, start, stop)
        elif key == SPARSE_INDICES:
            indices = dense(wire, start, stop)
        elif key == SPARSE_DIM:
            dims.append(start)
        elif key == SPARSE_DIMS:
            dims += wire.numbers(start, stop)
    return Sparse(values.name if values else "", values, indices, dims)
