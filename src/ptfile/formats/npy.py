"""NumPy's .npy: a header that is a Python literal, then the array's bytes or a pickle."""

from __future__ import annotations

import ast
import re
from math import prod
from typing import Any

from ptfile.dtypes import DTYPES, numpy_dtype
from ptfile.errors import CorruptError, Error, UnsupportedError
from ptfile.formats.contract import Contents, ReaderContext
from ptfile.formats.dialect import FileDialect
from ptfile.formats.documents import malformed
from ptfile.formats.magic import NPY_MAGIC
from ptfile.pickling.stream import Stream
from ptfile.rebuild.arrays import array_in
from ptfile.sources.base import Source
from ptfile.sources.reader import Reader
from ptfile.sources.records import Record
from ptfile.tensors.base import Tensor, checked_shape

HEADER_COST = 20  # for each character
LARGEST_HEADER = 10_000  # as in NumPy: parsing a larger one is not safe
# NumPy has no code for these. Of the types that JAX and MLX write as raw bytes, only bfloat16 has
# two; the many that have one cannot be told apart.
_FOREIGN_CODES = {"<V2": "bfloat16", "|V2": "bfloat16", "<f1": "float8_e5m2"}
_STRING_OR_LONG = r"""('(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?)|(?<=\d)L"""


class _ArrayData(Record):
    """An npz's member without its header, and with the CRC that this part alone must have.

    So whatever reads all of the values has checked all of the member.
    """

    __slots__ = ("_member",)

    def __init__(self, member: Record, header: bytes) -> None:
        from zlib_ng.zlib_ng import crc32, crc32_combine

        nbytes = member.nbytes - len(header)
        start = member.locate()[1] + len(header) if member.is_stored else member.position
        crc = member.crc ^ crc32_combine(crc32(header), 0, nbytes) if member.crc else 0
        super().__init__(member.source, start, nbytes, member.name, crc)
        self._member = member
        if not (crc and nbytes):  # nothing would check it later
            Reader().check(member)

    @property
    def is_stored(self) -> bool:
        return self.error is None and self._member.is_stored

    @property
    def has_checksum(self) -> bool:
        return self._member.has_checksum

    def _locate(self) -> tuple[Source, int]:
        source, start = self._member.locate()
        return source, start + self._member.nbytes - self.nbytes

    def mismatch(self, found: int) -> Error:
        return self._member.mismatch(found ^ self.crc ^ self._member.crc)


def read(source: Source, opening: ReaderContext) -> Contents:
    return read_array(Record(source, 0, source.size, ""), opening)


def read_array(record: Record, opening: ReaderContext) -> Contents:
    """The array that begins a record. One that has a name is an npz's, and must fill it."""
    source = record.as_source(record.source.name)
    start = 10 if source.read(6, 1) == b"\1" else 12
    length = int.from_bytes(source.read(8, start - 8), "little")
    if source.read(0, 6) != NPY_MAGIC or length > LARGEST_HEADER:
        raise record.blame(CorruptError("it does not begin with the header of a NumPy array"))
    encoded = source.read(0, start + length)
    text = encoded[start:].decode("utf-8" if encoded[6] >= 3 else "latin-1", "replace")
    start += length
    opening.work.spend(HEADER_COST * len(text.rstrip()))
    with malformed("its NumPy header is damaged", record):
        try:
            # Python 2 wrote an L after a long integer.
            header = ast.literal_eval(re.sub(_STRING_OR_LONG, r"\1", text))
            dtype = _dtype_of(header["descr"])
        except (SyntaxError, RecursionError, MemoryError):
            raise ValueError("it is not a dict") from None
        shape, fortran = checked_shape(header["shape"]), header["fortran_order"] is True
        if dtype.hasobject:
            return _read_objects(record, source, start, opening)
        end = start + prod(shape) * dtype.itemsize
        source.require(end)
        if record.name and end != record.nbytes:
            raise ValueError("the array is smaller than its record")
        data = (
            _ArrayData(record, encoded) if record.name else Record(source, start, end - start, "")
        )
        array = array_in(data, dtype, shape, fortran)
    if array is NotImplemented:
        raise record.blame(UnsupportedError(f"an array of the dtype {dtype}"))
    is_raw = header["descr"] in ("<V2", "|V2")
    traits = ["two raw bytes an element, read as bfloat16"] if is_raw else []
    return Contents("npy", array, storages=[data], end=end, traits=traits)


def _dtype_of(descr: Any) -> Any:
    from numpy.lib.format import descr_to_dtype

    if type(descr) is str and descr in _FOREIGN_CODES:
        return numpy_dtype(DTYPES[_FOREIGN_CODES[descr]])
    return descr_to_dtype(descr)


def _read_objects(record: Record, source: Source, start: int, opening: ReaderContext) -> Contents:
    Reader().check(record)
    stream, dialect = Stream(source, opening.limits, start), FileDialect(opening, source.name)
    tree = dialect.load(stream)
    return dialect.add_findings(Contents("npy", tree, inline=[record], end=stream.tell()))


def header_of(tensor: Tensor) -> bytes:
    code = numpy_dtype(tensor.dtype).newbyteorder("<").str
    text = f"{{'descr': '{code}', 'fortran_order': False, 'shape': {tensor.shape}, }}"
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return NPY_MAGIC + b"\1\0" + len(text).to_bytes(2, "little") + text.encode()
