"""Opens a chunk of a distributed checkpoint by comparing it with one that was read in full.

Each chunk is a zip that `torch.save` wrote. Its frame is all that lies around the tensor's storage.
The frames of equal shapes differ only in the storage's CRC, and in an id that torch makes from it.
A chunk that differs in any other byte is left to the general reader, which finds what is wrong.
"""

from __future__ import annotations

import re
import struct
import sys
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from ptfile.dtypes import DType
from ptfile.formats.containers.zip_directory import DESCRIPTOR_SIGNATURE, ZipRecord
from ptfile.formats.contract import Contents
from ptfile.limits import Limits
from ptfile.sources.base import Source
from ptfile.tensors.base import Shape
from ptfile.tensors.strided import StridedTensor, fills_record

LARGEST_FRAME = 4 << 10  # torch's take 1.6 kB
_ID_AND_ITS_CRC = re.compile(rb"(\d{40})%b(....)" % DESCRIPTOR_SIGNATURE, re.DOTALL)


class Frame(NamedTuple):
    """The bytes before and after a storage, and the record and view that they describe."""

    head: bytes
    tail_format: str  # for `struct`: fixed and varying fields, in turn
    fixed_fields: tuple[bytes, ...]
    record: tuple[int, int, str]  # position, nbytes, name
    key: str
    checks_crc: bool
    view: tuple[DType, Shape, Shape, int, int]  # dtype, shape, strides, offset, pending
    limits: Limits
    is_filled: bool  # whether the storage's bytes are exactly the values, in this host's order

    def open(self, chunk: Source) -> StridedTensor | None:
        """Return the tensor of a chunk of the same size, or None if its frame is another."""
        start = len(self.head)
        stop = start + self.record[1]
        if not (crc := self._match(chunk.read(0, start), chunk.read(stop, chunk.size - stop))):
            return None
        record = ZipRecord(chunk, *self.record, crc if self.checks_crc else 0)
        record.key, record._located = self.key, (chunk, start)
        return StridedTensor(record, *self.view, limits=self.limits)

    def take_storage(self, chunk: bytes) -> memoryview | None:
        """Return the storage in a chunk's bytes, or None if its frame is another or its CRC is wrong."""
        start = len(self.head)
        stop = start + self.record[1]
        crc, storage = self._match(chunk[:start], chunk[stop:]), memoryview(chunk)[start:stop]
        return storage if crc and (not self.checks_crc or crc32(storage) == crc) else None

    def _match(self, head: bytes, tail: bytes) -> int:
        """Return the CRC that a frame like this one states for its storage, and 0 for any other."""
        fields = struct.unpack(self.tail_format, tail)
        is_alike = head == self.head and fields[::2] == self.fixed_fields
        return _read_crc(fields[1::2]) if is_alike else 0


def find_frame(chunk: Source, contents: Contents) -> Frame | None:
    """Find the frame of a chunk that was read as `contents`, if it is one dense tensor in a zip."""
    tensor = contents.tree
    if type(tensor) is not StridedTensor or contents.format != "zip":
        return None
    record = tensor.storage
    if type(record) is not ZipRecord or record.source is not chunk or record.error:
        return None
    is_pickle_first = all(p.position + p.nbytes < record.position for p in contents.inline)
    if chunk.size - record.nbytes > LARGEST_FRAME or not is_pickle_first:
        return None
    _, start = record.locate()
    stop = start + record.nbytes
    fields = _split_tail(chunk.read(stop, chunk.size - stop))
    if not fields or not (crc := _read_crc(fields[1::2])) or record.crc not in (0, crc):
        return None
    return Frame(
        chunk.read(0, start),
        "".join(f"{len(field)}s" for field in fields),
        fields[::2],
        (record.position, record.nbytes, record.name),
        record.key,
        bool(record.crc),
        (tensor.dtype, tensor.shape, tensor.strides, tensor.offset, tensor._pending),
        tensor._limits,
        sys.byteorder == "little" and fills_record(tensor),
    )


def _split_tail(tail: bytes) -> tuple[bytes, ...]:
    """Split what follows a storage into fixed and varying fields, or into none if that is unsure.

    Each CRC stands in the descriptor after its record, and again in the directory.
    """
    if not tail.startswith(DESCRIPTOR_SIGNATURE):
        return ()
    crc, found = tail[4:8], _ID_AND_ITS_CRC.search(tail)  # torch 2.0 wrote no id
    varying = [crc, found[1], found[2], crc, found[2]] if found else [crc, crc]
    fields, rest = [], tail
    for value in varying:
        if value not in rest or tail.count(value) != varying.count(value):
            return ()
        fixed, _, rest = rest.partition(value)
        fields += [fixed, value]
    return (*fields, rest)


def _read_crc(varying: tuple[bytes, ...]) -> int:
    """Return the storage's CRC, or 0 if a frame's varying fields disagree with one another."""
    match varying:
        case (crc, again):
            agree = crc == again
        case (crc, id, id_crc, again, id_crc_again):
            is_id_sound = crc32(id) == int.from_bytes(id_crc, "little")
            agree = crc == again and id_crc == id_crc_again and is_id_sound
    return int.from_bytes(crc, "little") if agree else 0
