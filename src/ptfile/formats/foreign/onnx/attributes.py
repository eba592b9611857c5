"""What a node's attribute holds: tensors, graphs, numbers that are data, or a mere setting."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

from ptfile.budget import NAME, NODE, text_cost
from ptfile.formats.foreign.onnx.messages import (
    FLOATS,
    INT64S,
    RUN_COST,
    Dense,
    NumberRun,
    Sparse,
    dense,
    sparse,
)
from ptfile.formats.foreign.onnx.wire import FIXED32, VARINT, Span, Wire, tag

LABEL, TEXT, GRAPH, GRAPHS = tag(1), tag(4), tag(6), tag(11)
Parse = Callable[[Wire, int, int], Dense | Sparse]
TENSORS: dict[int, Parse] = {tag(5): dense, tag(22): sparse, tag(10): dense, tag(23): sparse}
LISTS = (tag(10), GRAPHS, tag(23))
ONE_FLOAT, ONE_INT = tag(2, FIXED32), tag(3, VARINT)
UNPACKED = {ONE_FLOAT: FLOATS, ONE_INT: INT64S, tag(7, FIXED32): FLOATS, tag(8, VARINT): INT64S}
NUMBERS = {**UNPACKED, tag(7): FLOATS, tag(8): INT64S}
DATA_TYPES, BYTES_TYPE = {FLOATS: 1, INT64S: 7}, 2
ML_DOMAIN = b"ai.onnx.ml"  # all the weights of its operators are attributes
MOST_SETTINGS = 32  # integers; `pads` has two for each axis
MOST_SCALES = 5  # one for each axis of a batch of volumes
_NETWORK_DOMAINS = (b"", b"ai.onnx", b"com.microsoft")  # their operators take weights as inputs
_ONE = struct.pack("<f", 1)
LONGEST_TEXT = 4 << 10  # beyond it, text is a blob, such as a compiled model
TENSOR_COST = 2 * NODE + NAME
_CONTINUED = bytes(range(128, 256))  # every byte of a varint but its last

Held = tuple[str, Dense | Sparse | slice]  # a name, and a tensor or a graph's bytes


class Attribute(NamedTuple):
    """`held` has its tensors and graphs. `values` are its plain numbers or its blob, as a tensor."""

    label: str
    span: Span
    held: list[Held]
    values: Dense | None

    def is_data(self, operator: bytes, domain: bytes) -> bool:
        """Whether its `values` may have been learned, as opposed to a stride or an epsilon."""
        if (values := self.values) is None:
            return False
        if domain == ML_DOMAIN or values.data_type == BYTES_TYPE:
            return True
        if values.data_type == DATA_TYPES[FLOATS]:
            return bool(values.dims) or operator == b"Constant"
        return sum(values.dims) > MOST_SETTINGS

    def is_weights(self, wire: Wire, operator: bytes, domain: bytes) -> bool:
        """Tell whether its data is more than the scalars, sizes and scales that exporters write."""
        assert self.values is not None
        if domain not in _NETWORK_DOMAINS or self.values.data_type == BYTES_TYPE:
            return True
        if operator != b"Constant":
            return operator == b"TfIdfVectorizer"
        run, count = self.values.runs[0], sum(self.values.dims)
        if run.field != FLOATS or count < 2:
            return False
        # The scales of a Resize leave the batch and the channels alone.
        return count > MOST_SCALES or wire.take(run.start, run.stop)[:10].count(_ONE) < 2


def read_attribute(wire: Wire, at: int, end: int) -> Attribute:
    label, is_list, blob = "", False, None
    found: list[Dense | Sparse | slice] = []
    runs: list[NumberRun] = []
    count = 0
    for key, start, stop in wire.fields(at, end, UNPACKED):
        if key == LABEL:
            label = wire.text(start, stop)
        elif key in TENSORS or key in (GRAPH, GRAPHS):
            found.append(TENSORS[key](wire, start, stop) if key in TENSORS else slice(start, stop))
            is_list = key in LISTS
            wire.work.spend(TENSOR_COST)
        elif key in NUMBERS and stop > start and (not runs or runs[0].field == NUMBERS[key]):
            wire.work.spend(RUN_COST if runs else 0)
            runs.append(NumberRun(NUMBERS[key], start, stop, key not in UNPACKED))
            count, is_list = count + _count(wire, runs[-1]), key not in (ONE_FLOAT, ONE_INT)
        elif key == TEXT and stop - start > LONGEST_TEXT:
            blob = Dense("", BYTES_TYPE, [stop - start], (start, stop), [], [], None, False)
    wire.work.spend(len(found) * text_cost(label))
    held = [(f"{label}.{i}" if is_list else label, value) for i, value in enumerate(found)]
    if not runs:
        return Attribute(label, (at, end), held, blob)
    dims = [count] if is_list or count != 1 else []
    numbers = Dense("", DATA_TYPES[runs[0].field], dims, None, runs, [], None, False)
    return Attribute(label, (at, end), held, numbers)


def _count(wire: Wire, run: NumberRun) -> int:
    """Count the numbers of a run. Unless it is packed, each follows a tag."""
    if run.field == FLOATS:
        return (run.stop - run.start) // (4 if run.is_packed else 5)
    ends = len(wire.take(run.start, run.stop).translate(None, _CONTINUED))
    return ends if run.is_packed else ends // 2
