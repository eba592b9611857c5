"""Finds and names the tensors of graphs and their subgraphs, and sums up the rest in a digest."""

from __future__ import annotations

import re
from contextlib import suppress
from hashlib import sha256
from operator import attrgetter
from typing import NamedTuple

from ptfile.budget import NODE, text_cost
from ptfile.errors import CorruptError, TruncatedError
from ptfile.formats.contract import GraphWiring, QuantizingNode, ReaderContext
from ptfile.formats.foreign.onnx.attributes import (
    ML_DOMAIN,
    ONE_INT,
    TENSOR_COST,
    Attribute,
    Parse,
    read_attribute,
)
from ptfile.formats.foreign.onnx.messages import Dense, Sparse, dense, sparse
from ptfile.formats.foreign.onnx.wire import Wire, signed, tag, varint
from ptfile.limits import exceeded
from ptfile.recursion import Recursion, unwind
from ptfile.sources.base import MemorySource

GRAPH_NODE = tag(1)
INITIALIZERS: dict[int, Parse] = {tag(5): dense, tag(15): sparse}
INPUT, OUTPUT, NODE_NAME, OP_TYPE, ATTRIBUTE = tag(1), tag(2), tag(3), tag(4), tag(5)
DOMAIN, OVERLOAD = tag(7), tag(8)
WIRING = {key: bytes([key]) for key in (INPUT, OUTPUT, DOMAIN, OVERLOAD)}
_ORDINARY = {tag(number) for number in range(1, 16)}  # bytes, after a tag of one byte
FUNCTION_NAMES = (tag(10), tag(1), tag(13))  # its domain, name and overload
FUNCTION_NODE, FUNCTION_DEFAULT = tag(7), tag(11)
TRAINING_GRAPHS = {tag(1): "initialization", tag(2): "algorithm"}
DAMAGE_COST = 1000
NO_TEXT = (0, 0)
MOST_OPERATIONS, LONGEST_OPERATION = 4096, 256  # that are remembered
# Operators that make or take quantized values, ONNX Runtime's among them.
_QUANTIZING = re.compile(
    rb"[Qq]uantize|Integer|NBits|Bnb4|FpQ4|Q(Linear|Gemm|Attention|MoE|Embed|Ordered)"
)
# Operators with weights, and how many of their first inputs may be some.
_LAYERS = {
    b"Conv": 3, b"ConvTranspose": 3, b"Gemm": 3, b"MatMul": 2, b"Einsum": 3, b"PRelu": 2,
    b"Gather": 1, b"BatchNormalization": 5, b"LSTM": 4, b"GRU": 4, b"RNN": 4,
}  # fmt: skip

Subgraph = tuple[int, int, str]  # its start, its stop, and the prefix of its names


class _Operation(NamedTuple):
    """What the bytes of an operator and its attributes hold."""

    operator: bytes
    settings: bytes
    constant: Dense | None  # its offsets count from the start of those bytes


class GraphWalk:
    """`found` has each tensor's name and message, in the file's order.

    `unnamed` has the same for the data in plain attributes. `digest` covers all else that the
    nodes compute with: their operators, their settings, and what they take and give.
    """

    def __init__(self, wire: Wire, opening: ReaderContext) -> None:
        self._wire, self._opening, self._trainings = wire, opening, 0
        self.found: list[tuple[str, Dense | Sparse]] = []
        self.unnamed: list[tuple[str, Dense | Sparse]] = []
        self.are_weights: list[bool] = []  # for each of `unnamed`
        self.quantizing_nodes: list[QuantizingNode] = []
        self.wiring = GraphWiring(set(), set(), {})
        self.digest, self.has_nodes = sha256(), False
        self._operations: dict[bytes, _Operation] = {}
        self._last_operation = b"", b""

    def graph(self, start: int, stop: int, prefix: str = "") -> None:
        unwind(self._graph(start, stop, prefix, 0))

    def function(self, at: int, end: int) -> None:
        wire = self._wire
        names = {key: span for key, *span in wire.fields(at, end) if key in FUNCTION_NAMES}
        steps = [wire.text(*names.get(key, NO_TEXT)) for key in FUNCTION_NAMES]
        prefix = "".join(f"{step}." for step in steps if step)
        for key, start, stop in wire.fields(at, end):
            if key == FUNCTION_NODE:
                subgraphs = self._node(start, stop, prefix)
            elif key == FUNCTION_DEFAULT:
                settings, subgraphs = self._place([read_attribute(wire, start, stop)], prefix)
                self._note([], b"", settings)
            else:
                continue
            for subgraph in subgraphs:
                self.graph(*subgraph)

    def training(self, at: int, end: int) -> None:
        for key, start, stop in self._wire.fields(at, end):
            if key in TRAINING_GRAPHS:
                self.graph(start, stop, f"training_info.{self._trainings}.{TRAINING_GRAPHS[key]}.")
        self._trainings += 1

    def _graph(self, at: int, end: int, prefix: str, depth: int) -> Recursion:
        wire, limits = self._wire, self._opening.limits
        if depth > limits.nesting:
            raise exceeded(limits, "nesting", f"its graphs lie {depth:,} deep in one another")
        for key, start, stop in wire.fields(at, end):
            try:
                if key == GRAPH_NODE:
                    if not self._settled_at_a_glance(start, stop, prefix):
                        for subgraph in self._node(start, stop, prefix):
                            yield self._graph(*subgraph, depth + 1)
                elif key in INITIALIZERS:
                    message = INITIALIZERS[key](wire, start, stop)
                    self._add(prefix + message.name, message)
            except TruncatedError:
                raise
            except CorruptError as error:  # the next field may be sound
                self._opening.damaged(error._at(file=wire.source.name))
                wire.work.spend(DAMAGE_COST)

    def _settled_at_a_glance(self, start: int, stop: int, prefix: str) -> bool:
        """A shortcut for `_node`: most nodes have the operator and attributes of an earlier one."""
        node = self._wire.at_hand(start, stop)
        if node is None or ML_DOMAIN in node:
            return False
        self._wire.work.spend(len(node) // 2)
        output, wiring, begin, end = _outline(node)
        if not 0 < end - begin <= LONGEST_OPERATION:
            return False
        operation = node[begin:end]
        if operation not in self._operations:
            if len(self._operations) < MOST_OPERATIONS and not _QUANTIZING.search(operation):
                self._remember(operation)
            return False
        operator, settings, constant = self._operations[operation]
        if constant:
            self._add_constant(
                prefix + output.decode(errors="surrogateescape"), constant.moved(start + begin)
            )
        self._note(wiring, operator, settings)
        return True

    def _remember(self, operation: bytes) -> None:
        trial = GraphWalk(Wire(MemorySource(operation), self._wire.work), self._opening)
        with suppress(CorruptError):  # `_node` will say so, with the right offsets
            if trial._node(0, len(operation), "") or trial.unnamed:
                return
            match trial.found:
                case []:
                    self._operations[operation] = _Operation(*trial._last_operation, None)
                case [("", Dense(runs=[], entries=[]) as constant)]:
                    self._operations[operation] = _Operation(*trial._last_operation, constant)

    def _node(self, at: int, end: int, prefix: str) -> list[Subgraph]:
        wire = self._wire
        name = output = op_type = domain = NO_TEXT
        wiring: list[bytes] = []
        attributes: list[Attribute] = []
        for key, start, stop in wire.fields(at, end):
            if key in WIRING:
                wiring += WIRING[key], wire.take(start, stop)
            if key == OUTPUT and output is NO_TEXT:
                output = start, stop
            elif key == NODE_NAME:
                name = start, stop
            elif key == OP_TYPE:
                op_type = start, stop
            elif key == DOMAIN:
                domain = start, stop
            elif key == ATTRIBUTE:
                attributes.append(read_attribute(wire, start, stop))
        operator = wire.take(*op_type)
        if _QUANTIZING.search(operator):
            self._add_quantizing_node(wire.text(*op_type), prefix, wiring, attributes)
        held = [value for attribute in attributes for _, value in attribute.held]
        if (
            operator == b"Constant"
            and len(attributes) == len(held) == 1
            and not isinstance(held[0], slice)
        ):
            self._add_constant(prefix + wire.text(*output), held[0])
            attributes = []
        elif operator == b"ConstantOfShape":  # its one number is a setting, like any other
            attributes = [attribute._replace(held=[]) for attribute in attributes]
        prefix = f"{prefix}{wire.text(*name) or wire.text(*output)}." if attributes else ""
        settings, subgraphs = self._place(attributes, prefix, operator, wire.take(*domain))
        self._note(wiring, operator, settings)
        return subgraphs

    def _add_quantizing_node(
        self, operator: str, scope: str, wiring: list[bytes], attributes: list[Attribute]
    ) -> None:
        names: dict[bytes, list[str]] = {key: [] for key in WIRING.values()}
        for key, name in zip(wiring[::2], wiring[1::2], strict=True):
            self._wire.work.spend(NODE + len(name) + len(scope))
            names[key].append(name.decode(errors="surrogateescape"))
        numbers = {
            attribute.label: signed(value)
            for attribute in attributes
            for key, value, _ in self._wire.fields(*attribute.span)
            if key == ONE_INT
        }
        inputs, output = tuple(names[WIRING[INPUT]]), "".join(names[WIRING[OUTPUT]][:1])
        self.quantizing_nodes.append(QuantizingNode(operator, scope, inputs, output, numbers))

    def _place(
        self, attributes: list[Attribute], prefix: str, operator: bytes = b"", domain: bytes = b""
    ) -> tuple[bytes, list[Subgraph]]:
        """File the attributes' tensors away. Returns a digest of the settings, and the graphs."""
        wire, settings, subgraphs = self._wire, sha256(operator), []
        for attribute in sorted(attributes, key=attrgetter("label")):
            is_setting = not (attribute.held or attribute.is_data(operator, domain))
            name = attribute.label.encode(errors="surrogateescape")
            settings.update(b"\0" + (wire.take(*attribute.span) if is_setting else name))
        for attribute in attributes:
            if attribute.values and attribute.is_data(operator, domain):
                wire.work.spend(TENSOR_COST + text_cost(prefix) + text_cost(attribute.label))
                self.unnamed.append((prefix + attribute.label, attribute.values))
                self.are_weights.append(attribute.is_weights(wire, operator, domain))
            for label, value in attribute.held:
                if isinstance(value, slice):
                    wire.work.spend(NODE + text_cost(prefix))
                    subgraphs.append((value.start, value.stop, f"{prefix}{label}."))
                else:
                    self._add(prefix + label, value)
        return settings.digest(), subgraphs

    def _note(self, wiring: list[bytes], operator: bytes, settings: bytes) -> None:
        self.digest.update(b"\0".join(wiring) + settings)
        self.has_nodes, self._last_operation = True, (operator, settings)
        if operator == b"Identity" and wiring[::2] == [WIRING[INPUT], WIRING[OUTPUT]]:
            name, alias = (each.decode(errors="surrogateescape") for each in wiring[1::2])
            self.wiring.aliases[alias] = name
        if count := _LAYERS.get(operator):
            inputs = [wiring[at + 1] for at in range(0, len(wiring), 2) if wiring[at][0] == INPUT]
            self.wiring.layer_inputs.update(
                n.decode(errors="surrogateescape") for n in inputs[:count]
            )

    def _add_constant(self, name: str, message: Dense | Sparse) -> None:
        self._add(name, message)
        self.wiring.constant_nodes.add(name)

    def _add(self, name: str, message: Dense | Sparse) -> None:
        self._wire.work.spend(TENSOR_COST + text_cost(name))
        self.found.append((name, message))


def _outline(node: bytes) -> tuple[bytes, list[bytes], int, int]:
    """Find a node's first output, its wiring, and where its operator and attributes lie.

    They lie nowhere if the node is unusual.
    """
    wiring: list[bytes] = []
    output, at, begin, end, size = None, 0, -1, -1, len(node)
    try:
        while at < size:
            key, length, start = node[at], node[at + 1], at + 2
            if length > 127:
                length, start = varint(node, at + 1)
            if key == OP_TYPE or key == ATTRIBUTE:  # noqa: SIM109  (this is faster)
                if at != end and end >= 0:
                    break
                begin, end = at if begin < 0 else begin, start + length
            elif key in WIRING:
                wiring += WIRING[key], node[start : start + length]
                if key == OUTPUT and output is None:
                    output = wiring[-1]
            elif key not in _ORDINARY:
                break
            at = start + length
    except IndexError:
        pass
    return (output or b"", wiring, begin, end) if at == size else (b"", [], 0, 0)
