"""The legacy stream: five pickles, then each storage as a count and its bytes."""

from __future__ import annotations

from functools import partial
from struct import Struct
from typing import TYPE_CHECKING, Any

from ptfile.errors import CorruptError, UnsupportedError
from ptfile.formats.contract import Choices, Contents, ReaderContext
from ptfile.formats.dialect import FileDialect
from ptfile.formats.magic import LEGACY_MAGIC
from ptfile.pickling.stream import Stream
from ptfile.rebuild.tensors import storage_key
from ptfile.sources.base import Source
from ptfile.sources.records import Record, lost_record
from ptfile.text import quoted

if TYPE_CHECKING:
    from ptfile.formats.segments import Segment

COUNT = Struct("<q")
VERSION = 1001


def system_info(version: int) -> dict[str, Any]:
    sizes = {"short": 2, "int": 4, "long": 4}
    return {"protocol_version": version, "little_endian": True, "type_sizes": sizes}


class CountedRecord(Record):
    """Its header is the number of elements, which must be the one that the pickle gave."""

    __slots__ = ("itemsize",)
    has_header = True
    itemsize: int

    def header_size(self) -> int:
        return COUNT.size

    def skip_header(self, block: bytes, at: int) -> int:
        (count,) = COUNT.unpack_from(block, at)
        if count * self.itemsize != self.nbytes:
            expected = self.nbytes // self.itemsize
            raise CorruptError(f"its storage counts {count} elements, where {expected} belong")
        return COUNT.size


class _LegacyDialect(FileDialect):
    """Every id is noted as it is read: one that the tree drops still takes up bytes."""

    def __init__(self, opening: ReaderContext, source: Source) -> None:
        super().__init__(opening, source.name)
        self._source = source
        self.records: dict[str, CountedRecord] = {}

    def record(self, key: str, nbytes: int, itemsize: int) -> Record:
        record = self.records.get(key)
        if record is None:
            record = self.records[key] = CountedRecord(self._source, -1, nbytes, key)
            record.itemsize = itemsize
        if record.nbytes < nbytes:
            self.note_fault()
            problem = f"its storage is short: it has {record.nbytes} bytes and needs {nbytes}"
            return lost_record(self.file, key, nbytes, CorruptError(problem))
        return record


def read(source: Source, opening: ReaderContext) -> Contents:
    stream, dialect = Stream(source, opening.limits), _LegacyDialect(opening, source)
    magic, version = dialect.load(stream), dialect.load(stream)
    if type(magic) is not int or magic != LEGACY_MAGIC or type(version) is not int:
        raise CorruptError("the header of the legacy stream is damaged", file=source.name)
    if version != VERSION:
        raise UnsupportedError(f"the legacy stream's version is not {VERSION}", file=source.name)
    _, tree, keys = (dialect.load(stream) for _ in range(3))
    if not isinstance(keys, list | tuple):
        raise CorruptError("the list of storage keys is damaged", file=source.name)
    pickles, end = Record(source, 0, stream.tell(), ""), stream.tell()
    for key in map(storage_key, keys):
        record = dialect.records.get(key)
        if record is None or record.position >= 0:
            problem = f"the storage {quoted(key)} is listed twice, or belongs to no tensor"
            raise CorruptError(problem, file=source.name)
        record.position, end = end, end + COUNT.size + record.nbytes
    if end > source.size:
        opening.damaged(source.truncated(end))
    for record in dialect.records.values():
        if record.position < 0:
            record.lose(CorruptError("its storage is missing from the checkpoint"))
        elif record.position + COUNT.size + record.nbytes > source.size:
            record.lose(source.truncated(end))
    contents = Contents(
        "legacy",
        tree,
        storages=list(dialect.records.values()),
        end=end,
        inline=[pickles],
        writer=["torch before 1.6, or a later one asked for the old container"],
    )
    return dialect.add_findings(contents)


def segments(tree: Any, choices: Choices) -> list[Segment]:
    from ptfile.formats.torch.pickler import TorchPickle, plain_pickle

    pickled = TorchPickle(tree, "legacy", keep=choices.keep, layout=choices.layout)
    dumps = partial(plain_pickle, protocol=choices.layout.protocol)
    keys = [str(key) for key in range(len(pickled.storages))]
    header = b"".join(map(dumps, (LEGACY_MAGIC, VERSION, system_info(VERSION))))
    parts: list[Segment] = [header, pickled.data, dumps(keys)]
    for storage in pickled.storages:
        parts += [COUNT.pack(storage.nbytes // storage.dtype.itemsize), storage]
    return parts
