"""`FileDialect`: how the formats that hold pickles run them, and what those find on the way."""

from __future__ import annotations

from typing import Any

from ptfile.errors import CorruptError, TruncatedError
from ptfile.formats.contract import Contents, ReaderContext
from ptfile.pickling.stream import Stream
from ptfile.rebuild.dialect import TorchDialect
from ptfile.sources.base import MemorySource, Source
from ptfile.sources.folders import whole_file
from ptfile.sources.reader import Reader
from ptfile.sources.records import Record, memory_record

READ_WHOLE = 32 << 20  # a larger pickle is checked in one pass and parsed in another


class Findings:
    """What a dialect meets besides the tree."""

    def __init__(self) -> None:
        self.pickles: list[Record] = []
        self.nested: list[Contents] = []
        self.has_faults = False

    def added_to(self, contents: Contents) -> Contents:
        own = Contents("", None, inline=self.pickles, has_faults=self.has_faults)
        return contents.including(own, *self.nested)


class FileDialect(TorchDialect):
    """The base of each container's dialect, which adds how a storage is found."""

    def __init__(self, opening: ReaderContext, file: str) -> None:
        self.opening, self.file, self.limits = opening, file, opening.limits
        self.findings = Findings()

    def load(self, stream: Stream) -> Any:
        return self.opening.unpickle(stream, self)

    def load_record(self, record: Record) -> Any:
        """The pickle that fills a record, whose checksum is checked first."""
        self.findings.pickles.append(record)
        source: Source
        if record.nbytes <= READ_WHOLE:
            source = MemorySource(self.opening.content(record), record.source.name, embedded=True)
        else:
            Reader().check(record)
            source = record.as_source(record.source.name)
        try:
            return self.load(Stream(source, self.limits))
        except TruncatedError:
            problem = f"its pickle is truncated: it stops after {source.size} bytes"
            raise record.blame(TruncatedError(problem)) from None
        except CorruptError as error:
            raise record.blame(error) from None

    def add_findings(self, contents: Contents) -> Contents:
        return self.findings.added_to(contents)

    def record(self, key: str, nbytes: int, itemsize: int) -> Record:
        raise CorruptError(
            "this pickle is only the index of a checkpoint: its tensors lie in the data/ folder "
            "that belongs beside it; open the original file, or the whole unzipped folder"
        )

    def read_nested(self, data: bytes) -> Any:
        nested = self.opening.read(whole_file(memory_record(data, file=self.file).source, ""))
        self.findings.nested.append(nested._replace(traits=()))
        return nested.tree

    def note_fault(self) -> None:
        self.findings.has_faults = True
