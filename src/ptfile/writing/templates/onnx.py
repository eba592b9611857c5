"""An ONNX model as a template, with the files of its external data."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import count

from ptfile.checkpoint import Checkpoint
from ptfile.errors import UnsupportedError
from ptfile.formats.foreign.onnx import FUNCTION, GRAPH, PROPERTY, TRAINING
from ptfile.formats.foreign.onnx.editing import (
    Edit,
    add_lengths,
    encode_field,
    encode_head,
    find_length,
)
from ptfile.formats.foreign.onnx.graphs import INPUT, GraphWalk
from ptfile.formats.foreign.onnx.messages import EXTERNAL_DATA, RAW_DATA, Dense
from ptfile.formats.foreign.onnx.typed import Decoded
from ptfile.formats.foreign.onnx.wire import TO_THE_END, Span, Wire, tag
from ptfile.losses import Accepted, Loss
from ptfile.models.graph_constants import list_endings
from ptfile.reports import Change
from ptfile.sources.base import Source
from ptfile.sources.locations import Location, child, split_name
from ptfile.tensors.base import Tensor
from ptfile.tensors.comparing import find_distinct_values, same_bytes
from ptfile.writing.hashes import is_own_hash
from ptfile.writing.templates.base import TemplateFormat, split_target
from ptfile.writing.templates.patches import Patch, View
from ptfile.writing.templates.splicing import find_file

KEY, VALUE = tag(1), tag(2)


class _CountingWalk(GraphWalk):
    """`uses` counts how often nodes take each name."""

    uses: Counter[bytes]

    def _note(self, wiring: list[bytes], operator: bytes, settings: bytes) -> None:
        pairs = zip(wiring[::2], wiring[1::2], strict=True)
        self.uses.update(name for key, name in pairs if key[0] == INPUT)


class Format(TemplateFormat):
    def __init__(self, template: Checkpoint, accepted: Accepted) -> None:
        super().__init__(template, accepted)
        self._file = template._contents.files[""]
        self._wire = Wire(self._file, template._opener.work)
        self._edits: list[Edit] = []  # of fields whose size may change
        self._locations: dict[Source, str] = {}  # the new names of the data files

    def encode(self, name: str, old: Tensor, values: Tensor) -> Iterable[Patch]:
        raise UnsupportedError(
            f"its values are not the template's, and ptfile cannot encode {old.encoding or old.layout} in ONNX",
            advice="use the float model as the template, and then run onnxruntime's quantizer on the result",
            tensor=name,
        )

    def replace(self, name: str, old: Tensor, new: Tensor) -> Iterable[Patch | View]:
        self._refuse_merged(name, old, new)
        source = old.storage.source if old.storage else None
        if not isinstance(source, Decoded):
            return super().replace(name, old, new)
        # A number's spelling is as long as its value needs, so new values become raw data.
        for index, run in enumerate(() if same_bytes(old, new) else source.runs):
            start = self._find_field(run.start) if run.is_packed else run.start
            self._edits.append(
                Edit(start, run.stop, [] if index else [encode_head(RAW_DATA, new.nbytes), new])
            )
        return ()

    def _refuse_merged(self, name: str, old: Tensor, new: Tensor) -> None:
        """Refuse to change what may stand for several tensors, which were equal as initialised."""
        values = find_distinct_values(old, 1) if old.size and old.dtype.kind == "f" else None
        if not values or (old.size == 1 and values[0] not in (0, 1)):
            return
        uses = (self._walk.uses[n.encode(errors="surrogateescape")] for n in list_endings(name))
        if (takers := next(filter(None, uses), 0)) > 1 and not same_bytes(old, new):
            problem = (
                f"the template's is all {values[0]:g} and has {takers} uses, so the exporter may "
                "have merged equal tensors into it"
            )
            advice = "export the template from a trained model, or from a probe"
            self.accepted.require(Loss("guess", problem, advice), tensor=name)

    def place_files(self, target: Location) -> dict[Source, Location]:
        """Name the data files after the target, and never as the template's are named."""
        *files, model = self.list_files()
        if not files:
            return {model: target}
        (folder, name), old_name = split_target(target), split_name(model.name)[1]
        old = {file: split_name(file.name)[1] for file in files}
        taken = {name, *(old.values() if name != old_name else ())}
        numbered = (f"{name}{f'.{number}' if number else ''}.data" for number in count())
        for file in files:
            new = (
                name + old[file].removeprefix(old_name) if old[file].startswith(old_name) else name
            )
            while new in taken:
                new = next(numbered)
            taken.add(new)
            self._locations[file] = new
        return {**{f: child(folder, new) for f, new in self._locations.items()}, model: target}

    def renew(self) -> Iterator[Patch]:
        edits = [*self._edits, *self._remove_hashes(), *self._edit_external_data()]
        for start, stop, parts in add_lengths(self._wire, edits):
            yield Patch(self._file, start, stop - start, parts)

    def _remove_hashes(self) -> Iterator[Edit]:
        for key, start, stop in self._wire.fields(0, TO_THE_END):
            if key == PROPERTY and is_own_hash(name := self._wire.pair(start, stop)[0]):
                self._note_stale(name)
                yield Edit(self._find_field(start), stop, [])

    def _edit_external_data(self) -> Iterator[Edit]:
        """Point each tensor to its new file. A checksum is optional, and is of the old one."""
        for span in self._list_external_entries() if len(self.template._contents.files) > 1 else ():
            key, value = self._wire.pair(*span)
            if key == "checksum":
                self._note_stale(key)
                yield Edit(self._find_field(span[0]), span[1], [])
            elif key == "location" and self._locations:
                location = os.fsencode(
                    self._locations[find_file(self.template._contents.files[value])]
                )
                pair = encode_field(KEY, b"location") + encode_field(VALUE, location)
                yield Edit(self._find_field(span[0]), span[1], [encode_field(EXTERNAL_DATA, pair)])

    def _list_external_entries(self) -> Iterator[Span]:
        for _, message in self._walk.found:
            parts = [message] if isinstance(message, Dense) else [message.values, message.indices]
            yield from (span for part in parts if part and part.external for span in part.entries)

    def _note_stale(self, key: str) -> None:
        change = Change("metadata", key, "left out: it is a hash of the template's data", "stale")
        if change not in self.changes:
            self.changes.append(change)

    def _find_field(self, content: int) -> int:
        """Find where a field with a tag of one byte begins."""
        return find_length(self._wire, content) - 1

    @cached_property
    def _walk(self) -> _CountingWalk:
        """Walk the graphs again, for what reading a model does not keep."""
        walk = _CountingWalk(self._wire, self.template._opener)
        walk.uses = Counter()
        visits: dict[int, Callable[[int, int], None]] = {
            GRAPH: walk.graph,
            FUNCTION: walk.function,
            TRAINING: walk.training,
        }
        for key, start, stop in self._wire.fields(0, TO_THE_END):
            if key in visits:
                visits[key](start, stop)
        return walk
