"""The tar checkpoint of 2016, and burn's dialect of it."""

from __future__ import annotations

import tarfile
from functools import partial
from struct import Struct
from typing import TYPE_CHECKING, Any

from ptfile.errors import CorruptError, TruncatedError
from ptfile.formats.containers.tar import BLOCK, TarArchive
from ptfile.formats.contract import Choices, Claim, Claims, Contents, ReaderContext
from ptfile.formats.dialect import FileDialect
from ptfile.formats.documents import malformed
from ptfile.formats.torch.legacy import COUNT, system_info
from ptfile.pickling.machine import Census, Machine
from ptfile.pickling.opaque import name_of
from ptfile.pickling.stream import Stream
from ptfile.rebuild import tensors
from ptfile.sources.folders import Folder
from ptfile.sources.records import Record, lost_record
from ptfile.tensors.base import MOST_AXES, Tensor, Unreadable, checked_index, checked_shape
from ptfile.text import quoted

if TYPE_CHECKING:
    from ptfile.formats.segments import Segment

_AXES = Struct("<i4x")


def claims(folder: Folder, names: list[str], opening: ReaderContext) -> Claims:
    has_tables = folder.has("storages") or folder.has("sys_info")
    return (
        [Claim("")] if isinstance(folder, TarArchive) and "pickle" in names and has_tables else []
    )


class _TarDialect(FileDialect):
    """One table holds storages, their views and tensors."""

    def __init__(self, opening: ReaderContext, file: str) -> None:
        super().__init__(opening, file)
        self.records: dict[str, Record] = {}
        self.objects: dict[str, Any] = {}

    def record(self, key: str, nbytes: int, itemsize: int) -> Record:
        record = self.records.get(key)
        if record is None or record.nbytes < nbytes:
            self.note_fault()
            problem = "its storage is missing from the checkpoint, or is short"
            return lost_record(self.file, key, nbytes, CorruptError(problem))
        return record

    def persistent(self, machine: Machine, key: Any) -> Any:
        if type(key) is tuple:  # a class, with its source text
            return key[0]
        if (found := self.objects.get(tensors.storage_key(key))) is None:
            raise CorruptError(f"the pickle refers to {quoted(str(key))}, which is not stored")
        return found


def read(archive: TarArchive, opening: ReaderContext) -> Contents:
    dialect = _TarDialect(opening, archive.name)
    for name, read_table in (("storages", _read_storages), ("tensors", _read_tensors)):
        if record := archive.record(name):
            stream = Stream(record.as_source(archive.name), opening.limits)
            try:
                with malformed(f"its table of {name} is damaged", record):
                    read_table(stream, dialect)
            except TruncatedError:
                if not archive.is_damaged:
                    problem = "it holds less than its entries claim"
                    opening.damaged(record.blame(CorruptError(problem)))
    contents = Contents(
        "tar",
        dialect.load_record(archive.records["pickle"]),
        storages=list(dialect.records.values()),
        writer=["torch before 0.1.10, or a library that imitates it"],
    )
    return dialect.add_findings(contents)


def _read_storages(stream: Stream, dialect: _TarDialect) -> None:
    source = stream.source
    for _ in range(dialect.load(stream)):
        number, location, class_ = dialect.load(stream)
        key, count = tensors.storage_key(number), checked_index(stream.unpack(COUNT), "size")
        nbytes = count * tensors.storage_dtype(class_).itemsize
        source.require(stream.tell() + nbytes)
        dialect.records[key] = Record(source, stream.tell(), nbytes, key)
        dialect.objects[key] = tensors.storage(dialect, class_, key, location, count)
        stream.skip(nbytes)
    if stream.tell() < source.size:  # burn's dialect has no list of views
        for key, root, offset, count in dialect.load(stream):
            whole = dialect.objects[tensors.storage_key(root)]
            dialect.objects[tensors.storage_key(key)] = tensors.storage_view(whole, offset, count)


def _read_tensors(stream: Stream, dialect: _TarDialect) -> None:
    machine = Machine(stream, dialect, dialect.opening.work, Census())
    for _ in range(dialect.load(stream)):
        key, storage_key, class_ = dialect.load(stream)
        axes = stream.unpack(_AXES)
        if not 0 <= axes <= MOST_AXES:
            raise ValueError(f"a tensor has {axes} axes")
        *numbers, offset = Struct(f"<{2 * axes + 1}q").unpack(stream.take(16 * axes + 8))
        shape, strides = numbers[:axes], numbers[axes:]
        storage = dialect.objects.get(tensors.storage_key(storage_key or 0))
        tensor: Tensor
        if storage is not None:
            tensor = tensors.old_view(machine, storage, offset, shape, strides)
        else:
            dtype = tensors.storage_dtype(name_of(class_).removesuffix("Tensor") + "Storage")
            error = CorruptError("its storage is missing from the checkpoint", file=dialect.file)
            tensor = Unreadable(dtype, checked_shape(shape), error)
            dialect.note_fault()
        dialect.objects[tensors.storage_key(key)] = tensor


def segments(tree: Any, choices: Choices) -> list[Segment]:
    from ptfile.formats.torch.pickler import TorchPickle, plain_pickle, torch_class

    pickled = TorchPickle(tree, "tar", keep=choices.keep, layout=choices.layout)
    dumps = partial(plain_pickle, protocol=choices.layout.protocol)
    storages: list[Segment] = [dumps(len(pickled.storages))]
    for key, data in enumerate(pickled.storages):
        entry = dumps((key, choices.layout.device, torch_class(data.dtype, "Storage")))
        storages += [entry + COUNT.pack(data.size), data]
    table: list[Segment] = [dumps(len(pickled.views))]
    for key, view in enumerate(pickled.views, len(pickled.storages)):
        dtype, numbers = pickled.storages[view.storage].dtype, (*view.shape, *view.strides)
        class_ = torch_class(dtype, "Storage" if dtype.kind == "c" else "Tensor")
        table += [dumps((key, view.storage, class_)), _AXES.pack(len(view.shape))]
        table.append(Struct(f"<{len(numbers) + 1}q").pack(*numbers, view.offset))
    members: dict[str, list[Segment]] = {
        "sys_info": [dumps(system_info(1000))],
        "pickle": [pickled.data],
        "tensors": table,
        "storages": [*storages, dumps([])],
    }
    return tar_segments(members)


def tar_segments(members: dict[str, list[Segment]]) -> list[Segment]:
    from ptfile.formats.segments import size_of

    parts: list[Segment] = []
    for name, content in members.items():
        header = tarfile.TarInfo(name)
        header.size = sum(map(size_of, content))
        parts += [header.tobuf(tarfile.PAX_FORMAT), *content, bytes(-header.size % BLOCK)]
    return [*parts, bytes(2 * BLOCK)]
