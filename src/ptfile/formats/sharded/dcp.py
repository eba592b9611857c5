"""Distributed checkpoints: `.metadata` places chunks, each a `torch.save` inside a larger file."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

from ptfile.dtypes import DType
from ptfile.errors import CorruptError, Error, UnsupportedError
from ptfile.formats.contract import Claim, Claims, Contents, ReaderContext, parent_of
from ptfile.formats.dialect import FileDialect
from ptfile.formats.documents import malformed
from ptfile.formats.sharded.frames import Frame, find_frame
from ptfile.formats.sharded.hub import missing_shard
from ptfile.limits import exceeded
from ptfile.pickling.opaque import attribute_dicts, name_of
from ptfile.rebuild.distributed import cannot_join, inner_tensors, unwrapped
from ptfile.rebuild.values import WrapperSubclass
from ptfile.sources.base import Source, Window
from ptfile.sources.folders import Folder, inside, whole_file
from ptfile.sources.reader import SMALL_RECORD, Reader
from ptfile.tensors.base import (
    Array,
    Box,
    Chunk,
    Shape,
    StorageOrder,
    Tensor,
    Unreadable,
    c_order,
    checked_index,
    checked_indexes,
    checked_shape,
)
from ptfile.tensors.chunked import ChunkedTensor, DeferredTensor, EncodedChunk
from ptfile.tensors.undecoded import UnknownDTypeTensor
from ptfile.text import natural_order, quoted

LONGEST_LIST = 1 << 20
CHUNK_COST = 2000
SMALL_ROWS = 1 << 20  # bytes; so many of whole rows lie in a few boxes of any pass


def claims(folder: Folder, names: list[str], opening: ReaderContext) -> Claims:
    return [
        Claim(parent_of(name)) for name in names if re.search(r"(^|/)(__\d+)?\.metadata$", name)
    ]


def read(folder: Folder, opening: ReaderContext) -> Contents:
    names = [".metadata"]
    if not folder.has(".metadata"):  # saved without collectives: an index for each rank
        names = [name for name in folder.top_files() if re.fullmatch(r"__\d+\.metadata", name)]
        for name in folder.top_files():
            rank = re.fullmatch(r"(__\d+)_\d+\.distcp", name)
            if rank and f"{rank[1]}.metadata" not in names:
                opening.damaged(missing_shard(folder, f"{rank[1]}.metadata"))
    entries: dict[str, list[Any]] = {}
    places: dict[tuple[str, Any], Any] = {}
    paths: dict[str, Any] = {}
    indexes = [found for name in sorted(names, key=natural_order) if (found := folder.record(name))]
    for index in indexes:
        described = FileDialect(opening, folder.name).load_record(index)
        with malformed("it is not the index of a distributed checkpoint", index):
            for name, entry in described.state_dict_metadata.items():
                entries.setdefault(name, []).append(entry)
            for key, place in described.storage_data.items():
                fields = _get_fields(key)
                offset = fields.get("offset")
                at = None if offset is None else checked_indexes(offset, "chunk offset")
                if isinstance(fields["fqn"], str):
                    places.setdefault((fields["fqn"], at), place)
            paths |= getattr(described, "planner_data", None) or {}
    reader, tree = _ChunkFiles(folder, opening, places), dict[Any, Any]()
    with malformed("it is not the index of a distributed checkpoint", indexes[0]):
        for name, versions in entries.items():
            is_tensor = hasattr(versions[0], "chunks")
            value = reader.tensor(name, versions) if is_tensor else reader.value(name)
            _place(tree, paths.get(name) or (name,), value, opening)
    reader.check_claims()
    return Contents("dcp", tree, has_faults=bool(reader.damage)).including(*reader.values)


def _get_fields(instance: Any) -> Mapping[str, Any]:
    """Return a pickled object's attributes, which is far quicker than asking it for each."""
    state = instance.state_
    return state if type(state) is dict else ChainMap(*attribute_dicts(state))


class _ChunkFiles:
    def __init__(self, folder: Folder, opening: ReaderContext, places: dict[Any, Any]) -> None:
        self._folder, self._opening, self._places = folder, opening, places
        self._files: dict[str, Source | Error] = {}
        self._first_names: dict[object, str] = {}  # an index can spell one file in many ways
        self._needed: dict[Source, int] = {}  # the end of the first chunk that a file lacks
        self._unclaimed = 0  # the bytes of the files, less those of the chunks' values
        self._opener = _ChunkOpener(opening.read_later())
        self.values: list[Contents] = []
        self.damage: set[str] = set()

    def check_claims(self) -> None:
        """Refuse chunks with far more values than their files hold, as none is opened to see."""
        if self._unclaimed + self._opening.expansion.left < 0:
            problem = "its index claims far more values than its files hold"
            error = exceeded(self._opening.limits, "expanded_bytes", problem)
            raise error._at(file=self._folder.name)

    def _open_file(self, path: str) -> Source | Error:
        identity = self._folder.identify(inside(path, self._folder.name))
        if (first := self._first_names.setdefault(identity, path)) in self._files:
            return self._files[first]
        if (record := self._folder.record(path)) is None:
            return missing_shard(self._folder, path)
        self._unclaimed += record.nbytes
        return record.as_source()

    def _range(self, name: str, offsets: Shape | None) -> _Range:
        place = _get_fields(self._places[name, offsets])
        if (path := place["relative_path"]) not in self._files:
            self._files[path] = self._open_file(path)
        if isinstance(source := self._files[path], Error):
            raise source
        for transform in place.get("transform_descriptors") or ():
            if not transform.startswith("stream.zstd/"):
                raise UnsupportedError(f"its chunks went through the extension {quoted(transform)}")
        offset = checked_index(place["offset"], "position")
        length = checked_index(place["length"], "length")
        if (end := offset + length) > source.size:  # one fault, however many chunks are cut off
            raise source.truncated(self._needed.setdefault(source, end))
        return _Range(source, offset, length)

    def _note(self, error: CorruptError) -> None:
        if str(error) not in self.damage:
            self.damage.add(str(error))
            self._opening.damaged(error)

    def value(self, name: str) -> Any:
        try:
            self.values.append(self._opening.read(whole_file(self._range(name, None), name)))
        except CorruptError as error:
            self._note(error)
            return None
        return self.values[-1].tree

    def tensor(self, name: str, versions: list[Any]) -> Tensor:
        shape, properties = checked_shape(versions[0].size), versions[0].properties
        dtype = properties.state_[0] if type(properties.state_) is tuple else properties.dtype
        if not isinstance(dtype, DType):
            return UnknownDTypeTensor(name_of(dtype).removeprefix("torch."), shape)
        chunks = []
        try:
            for chunk in (_get_fields(each) for version in versions for each in version.chunks):
                self._opening.work.spend(CHUNK_COST)
                offsets = checked_indexes(chunk["offsets"], "offset")
                sizes = checked_shape(chunk["sizes"])
                if 0 not in sizes and (len(versions) == 1 or (name, offsets) in self._places):
                    own, is_rows = self._range(name, offsets), sizes[1:] == shape[1:]
                    chunks.append(Chunk(offsets, self._defer(own, name, dtype, sizes, is_rows)))
        except CorruptError as error:
            self._note(error)
            return Unreadable(dtype, shape, error)
        tensor = ChunkedTensor(dtype, shape, chunks)
        self._unclaimed -= sum([chunk.tensor.nbytes for chunk in tensor.shards])  # replicas once
        return tensor

    def _defer(self, own: _Range, name: str, dtype: DType, shape: Shape, is_rows: bool) -> Tensor:
        is_small = own.size <= (SMALL_ROWS if is_rows else SMALL_RECORD)
        is_compressed = prod(shape) * dtype.itemsize > own.size
        if not is_small or is_compressed or own.remote or own.sequential:
            open_chunk = partial(self._opener.open, own, name, dtype, shape)
            return DeferredTensor(dtype, shape, open_chunk, own.remote)
        return _SmallChunk(self._opener, own, name, dtype, shape)


class _Range(Window):
    def to_the_end(self) -> Source:
        return Window(self._parent, self._start, self._parent.size - self._start)


class _ChunkOpener:
    """Opens chunks on demand. Of those with one type, shape and size, it reads only one in full."""

    def __init__(self, read: Callable[[Source], Contents]) -> None:
        self._read = read
        self._frames: dict[tuple[DType, Shape, int], Frame | None] = {}

    def open(self, own: _Range, name: str, dtype: DType, shape: Shape) -> object:
        frame = self._frames.get((dtype, shape, own.size))
        if frame and (tensor := frame.open(own)):
            return tensor
        # In the safetensors variant, the tensors of a file form one document at its end.
        if (rest := own.to_the_end()).peek(4, 5) == b"\0\0\0\0{":
            found = unwrapped(self._read(rest).tree.get(name))
        else:
            contents = self._read(own)
            with suppress(CorruptError):  # reading the tensor raises it
                self._frames[dtype, shape, own.size] = find_frame(own, contents)
            found = unwrapped(contents.tree)
        if isinstance(found, WrapperSubclass):
            return EncodedChunk(dtype, shape, inner_tensors(found), cannot_join(found))
        return found

    def read_values(self, own: _Range, dtype: DType, shape: Shape) -> memoryview | None:
        """Read a chunk's values in one call, if it is sound and just like one that was opened."""
        frame = self._frames.get((dtype, shape, own.size))
        if frame and frame.is_filled and frame.view[:2] == (dtype, shape):
            return frame.take_storage(own.read(0, own.size))
        return None

    def __reduce__(self) -> tuple[object, ...]:
        return _ChunkOpener, (self._read,)  # a chunk that is sent to a worker needs no frames


class _SmallChunk(DeferredTensor):
    """A local chunk that is read in one call, since each visit to its file may have to reopen that."""

    __slots__ = ("_opener", "_range")

    def __init__(
        self, opener: _ChunkOpener, own: _Range, name: str, dtype: DType, shape: Shape
    ) -> None:
        super().__init__(dtype, shape, partial(opener.open, own, name, dtype, shape), remote=False)
        self._opener, self._range = opener, own

    def _borrow(self, box: Box, reader: Reader) -> Array:
        from ptfile.kernels.arrays import array_of

        is_whole = box == c_order(self.shape).box
        if is_whole and (data := self._opener.read_values(self._range, self.dtype, self.shape)):
            return array_of(data, self.dtype).reshape(self.shape)
        return super()._borrow(box, reader)

    def _storage_orders(self) -> list[StorageOrder]:
        """It is cheap in any order, so it is not opened just to ask."""
        return [c_order(self.shape)]

    def _wants_boxes_in_order(self) -> bool:
        return False


def _place(tree: dict[Any, Any], path: Any, value: Any, opening: ReaderContext) -> None:
    """Integer steps stand for lists, as in torch's own planner."""
    node: Any = tree
    opening.work.spend(len(path))
    for step, following in zip(path, [*path[1:], None], strict=True):
        if type(step) not in (str, int):
            raise TypeError("a step of a path is neither a name nor an index")
        if type(node) is list:
            if not 0 <= step < LONGEST_LIST:
                raise ValueError("an index in a path is out of range")
            opening.work.spend(max(step - len(node), 0))
            node += [None] * (step + 1 - len(node))
        existing = node[step] if type(node) is list else node.get(step)
        if following is None:
            node[step] = value
        elif existing is None:
            node[step] = [] if type(following) is int else {}
        node = node[step]
