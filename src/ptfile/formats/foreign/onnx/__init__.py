"""ONNX: one protobuf message, the model, with no magic and no checksum."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from itertools import compress, islice
from typing import Any

from ptfile.errors import CorruptError, TruncatedError
from ptfile.formats.contract import Contents, ReaderContext
from ptfile.formats.foreign.onnx.graphs import GraphWalk
from ptfile.formats.foreign.onnx.values import TensorDecoder
from ptfile.formats.foreign.onnx.wire import TO_THE_END, VARINT, Wire, signed, tag
from ptfile.rebuild.values import Unnamed, free_name
from ptfile.sources.base import Source
from ptfile.text import listing
from ptfile.wording import convert_with

IR_VERSION, PRODUCER, GRAPH, OPSET, PROPERTY = tag(1, VARINT), tag(2), tag(7), tag(8), tag(14)
TRAINING, FUNCTION, CONFIGURATION = tag(20), tag(25), tag(26)
NUMBERS = {IR_VERSION: "ir_version", tag(5, VARINT): "model_version"}
TEXTS = {
    PRODUCER: "producer_name",
    tag(3): "producer_version",
    tag(4): "domain",
    tag(6): "doc_string",
}
KNOWN = {*NUMBERS, *TEXTS, GRAPH, OPSET, PROPERTY, TRAINING, FUNCTION, CONFIGURATION}
OPSET_DOMAIN, OPSET_VERSION = tag(1), tag(2, VARINT)
FIRST_IR_WITH_OPSETS, LIKELY_IR_VERSIONS = 3, range(1, 64)
MOST_FIELDS_TRIED = 64
ATTRIBUTES = "ATTRIBUTES"  # the key of the tensors that nodes hold as plain numbers


def recognise(source: Source, opening: ReaderContext) -> bool:
    """Its first fields must all be a model's. Nearly every writer begins with the version."""
    wire, seen = Wire(source, opening.work), list[int]()
    try:
        for key, start, stop in islice(wire.fields(0, TO_THE_END), MOST_FIELDS_TRIED):
            if key not in KNOWN or (key == IR_VERSION and start not in LIKELY_IR_VERSIONS):
                return False
            # Core ML and TensorFlow also begin with a version, but a message follows it.
            if key == PRODUCER and not _is_name(source.peek(start, min(stop - start, 100))):
                return False
            seen.append(key)
            if GRAPH in seen and (IR_VERSION in seen or OPSET in seen):
                return seen[0] == IR_VERSION or stop <= source.size
    except TruncatedError:
        pass
    except CorruptError:
        return False
    return seen[:1] == [IR_VERSION] and len(set(seen)) > 1


def _is_name(data: bytes) -> bool:
    return min(data, default=32) >= 32


def read(source: Source, opening: ReaderContext) -> Contents:
    wire = Wire(source, opening.work)
    walk, model = GraphWalk(wire, opening), _Model(wire)
    try:
        model.read(walk, opening)
    except CorruptError as error:
        opening.damaged(error._at(file=source.name))
    values = TensorDecoder(source, opening, walk.found)
    tree, repeated = _by_name(values.decode(walk.found))
    if unnamed := Unnamed(_by_name(values.decode(walk.unnamed))[0]):
        tree[free_name(ATTRIBUTES, tree)] = unnamed
    if walk.has_nodes:
        model.facts["nodes_sha256"] = walk.digest.hexdigest()
    metadata, _ = _by_name([*model.properties, *model.facts.items()])
    caution = f"{source.name}: names repeat ({listing(repeated)}); the later have #2, #3, ... added"
    producer = " ".join(model.facts.get(key, "") for key in ("producer_name", "producer_version"))
    return Contents(
        "onnx",
        tree,
        metadata,
        values.records,
        writer=[producer.strip()] if producer.strip() else [],
        cautions=[caution] if repeated else [],
        unnamed_weights=list(compress(unnamed.values(), walk.are_weights)),
        quantizing_nodes=walk.quantizing_nodes,
        graph=walk.wiring,
        files={"": source, **values.data_files},
        has_faults=values.has_faults,
    )


class _Model:
    """`facts` are the model's own fields, and `properties` what its author added."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self.facts: dict[str, Any] = {}
        self.properties: list[tuple[str, str]] = []

    def read(self, walk: GraphWalk, opening: ReaderContext) -> None:
        wire, source, has_graph = self._wire, self._wire.source, False
        for key, start, stop in wire.fields(0, TO_THE_END):
            if stop > source.size:
                opening.damaged(source.truncated(stop))
                with suppress(TruncatedError):  # what comes before the cut can be salvaged
                    self._field(key, start, stop, walk)
                return
            self._field(key, start, stop, walk)
            has_graph = has_graph or key == GRAPH
        # A cut between two fields leaves a sound message, so only what it lacks can tell.
        needs_opsets = self.facts.get("ir_version", 0) >= FIRST_IR_WITH_OPSETS
        if not has_graph:
            raise TruncatedError("the file is truncated: this ONNX model stops before its graph")
        if needs_opsets and "opset_import" not in self.facts:
            raise TruncatedError(
                "the file is truncated, or was written without the opset_import that follows an "
                "ONNX graph",
                advice="fetch it again",
                salvage_advice=f"take its tensors with {convert_with('salvage')}",
            )

    def _field(self, key: int, start: int, stop: int, walk: GraphWalk) -> None:
        if key == GRAPH:
            walk.graph(start, stop)
        elif key == FUNCTION:
            walk.function(start, stop)
        elif key == TRAINING:
            walk.training(start, stop)
        elif key == PROPERTY:
            self.properties.append(self._wire.pair(start, stop))
        elif key == OPSET:
            spans = {key: (begin, end) for key, begin, end in self._wire.fields(start, stop)}
            domain = self._wire.text(*spans.get(OPSET_DOMAIN, (0, 0))) or "ai.onnx"
            version, _ = spans.get(OPSET_VERSION, (0, 0))
            self.facts.setdefault("opset_import", {})[domain] = signed(version)
        elif key in NUMBERS:
            self.facts[NUMBERS[key]] = signed(start)
        elif key in TEXTS and stop > start:
            self.facts[TEXTS[key]] = self._wire.text(start, stop)


def _by_name(entries: Iterable[tuple[str, Any]]) -> tuple[dict[str, Any], list[str]]:
    """Every entry, and the names that came more than once."""
    named: dict[str, Any] = {}
    repeats: dict[str, int] = {}
    for name, value in entries:
        unique = name
        while unique in named:
            repeats[name] = repeats.get(name, 1) + 1
            unique = f"{name}#{repeats[name]}"
        named[unique] = value
    return named, list(repeats)
