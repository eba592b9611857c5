"""Finds and names the tensors of graphs, and of the graphs in their nodes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from ptfile.budget import NAME, NODE, text_cost
from ptfile.errors import CorruptError, TruncatedError
from ptfile.formats.contract import ReaderContext
from ptfile.formats.foreign.onnx.messages import Dense, Sparse, dense, sparse
from ptfile.formats.foreign.onnx.wire import Wire, tag, varint
from ptfile.limits import exceeded
from ptfile.recursion import Recursion, unwind
from ptfile.sources.base import MemorySource

Parse = Callable[[Wire, int, int], Dense | Sparse]

GRAPH_NODE = tag(1)
INITIALIZERS: dict[int, Parse] = {tag(5): dense, tag(15): sparse}
OUTPUT, NODE_NAME, OP_TYPE, ATTRIBUTE = tag(2), tag(3), tag(4), tag(5)
_ORDINARY = {tag(number) for number in range(1, 16)}  # bytes, after a tag of one byte
ATTRIBUTE_NAME, GRAPH, GRAPHS = tag(1), tag(6), tag(11)
TENSORS: dict[int, Parse] = {tag(5): dense, tag(22): sparse, tag(10): dense, tag(23): sparse}
HOLDERS = {*TENSORS, GRAPH, GRAPHS}
LISTS = (tag(10), GRAPHS, tag(23))
FUNCTION_NAMES = (tag(10), tag(1), tag(13))  # its domain, name and overload
FUNCTION_NODE, FUNCTION_DEFAULT = tag(7), tag(11)
TRAINING_GRAPHS = {tag(1): "initialization", tag(2): "algorithm"}
TENSOR_COST, DAMAGE_COST = 2 * NODE + NAME, 1000
NO_TEXT = (0, 0)
MOST_OPERATIONS, LONGEST_OPERATION = 4096, 256  # that are remembered

Subgraph = tuple[int, int, str]  # its start, its stop, and the prefix of its names
_Held = tuple[str, Dense | Sparse | slice]  # an attribute's name, and its tensor or graph's bytes


class GraphWalk:
    """`found` has each tensor's name and message, in the file's order."""

    def __init__(self, wire: Wire, opening: ReaderContext) -> None:
        self._wire, self._opening, self._trainings = wire, opening, 0
        self.found: list[tuple[str, Dense | Sparse]] = []
        # What the bytes of an operator and its attributes hold: nothing, or a constant, whose
        # offsets count from their start.
        self._operations: dict[bytes, Dense | None] = {}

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
                subgraphs = self._place(self._attribute(start, stop), prefix)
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
        """A shortcut for `_node`: most nodes have no attribute, or the same ones as an earlier."""
        node = self._wire.at_hand(start, stop)
        if node is None:
            return False
        if ATTRIBUTE not in node:
            return True
        self._wire.work.spend(len(node) // 2)
        output, begin, end = _outline(node)
        if not 0 < end - begin <= LONGEST_OPERATION:
            return False
        operation = node[begin:end]
        if operation not in self._operations:
            if len(self._operations) < MOST_OPERATIONS:
                self._remember(operation)
            return False
        if constant := self._operations[operation]:
            self._add(
                prefix + output.decode(errors="surrogateescape"), constant.moved(start + begin)
            )
        return True

    def _remember(self, operation: bytes) -> None:
        trial = GraphWalk(Wire(MemorySource(operation), self._wire.work), self._opening)
        with suppress(CorruptError):  # `_node` will say so, with the right offsets
            if trial._node(0, len(operation), ""):
                return
            match trial.found:
                case []:
                    self._operations[operation] = None
                case [("", Dense(runs=[]) as constant)]:
                    self._operations[operation] = constant

    def _node(self, at: int, end: int, prefix: str) -> list[Subgraph]:
        wire = self._wire
        name = output = op_type = NO_TEXT
        held: list[_Held] = []
        for key, start, stop in wire.fields(at, end):
            if key == OUTPUT and output is NO_TEXT:
                output = start, stop
            elif key == NODE_NAME:
                name = start, stop
            elif key == OP_TYPE:
                op_type = start, stop
            elif key == ATTRIBUTE:
                held += self._attribute(start, stop)
        if not held:
            return []
        operator = wire.text(*op_type)
        if operator == "ConstantOfShape":  # its one number is a setting, like any other attribute
            return []
        if operator == "Constant" and len(held) == 1 and isinstance(held[0][1], Dense | Sparse):
            self._add(prefix + wire.text(*output), held[0][1])
            return []
        return self._place(held, f"{prefix}{wire.text(*name) or wire.text(*output)}.")

    def _attribute(self, at: int, end: int) -> list[_Held]:
        wire, name, is_list = self._wire, NO_TEXT, False
        values: list[Dense | Sparse | slice] = []
        for key, start, stop in wire.fields(at, end):
            if key == ATTRIBUTE_NAME:
                name = start, stop
            elif key in HOLDERS:
                values.append(
                    TENSORS[key](wire, start, stop) if key in TENSORS else slice(start, stop)
                )
                is_list = key in LISTS
                wire.work.spend(TENSOR_COST)
        if not values:
            return []
        label = wire.text(*name)
        wire.work.spend(len(values) * text_cost(label))
        return [(f"{label}.{i}" if is_list else label, value) for i, value in enumerate(values)]

    def _place(self, held: list[_Held], prefix: str) -> list[Subgraph]:
        subgraphs = []
        for label, value in held:
            if isinstance(value, slice):
                self._wire.work.spend(NODE + text_cost(prefix))
                subgraphs.append((value.start, value.stop, f"{prefix}{label}."))
            else:
                self._add(prefix + label, value)
        return subgraphs

    def _add(self, name: str, message: Dense | Sparse) -> None:
        self._wire.work.spend(TENSOR_COST + text_cost(name))
        self.found.append((name, message))


def _outline(node: bytes) -> tuple[bytes, int, int]:
    """Its first output, and where its operator and attributes lie: nowhere, if it is unusual."""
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
            elif key == OUTPUT and output is None:
                output = node[start : start + length]
            elif key not in _ORDINARY:
                break
            at = start + length
    except IndexError:
        pass
    return (output or b"", begin, end) if at == size else (b"", 0, 0)
