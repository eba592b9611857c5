"""A GGUF file's header: typed metadata, then each tensor's name, dimensions, type and offset."""

from __future__ import annotations

from struct import Struct, calcsize, unpack_from
from typing import Any, NamedTuple

from ptfile import budget
from ptfile.errors import CorruptError, UnsupportedError
from ptfile.formats.contract import ReaderContext
from ptfile.limits import exceeded
from ptfile.sources.base import Source
from ptfile.tensors.base import MOST_AXES
from ptfile.text import quoted

ALIGNMENT, USUAL_ALIGNMENT = "general.alignment", 32
STRING, ARRAY = 8, 9
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # fmt: skip
DEEPEST = 32  # arrays in arrays; metadata is handed to JSON and pickle, which recurse
LEAST_KEY, LEAST_TENSOR, LEAST_ARRAY, LEAST_STRING = 13, 24, 12, 8  # bytes that each one takes
STRING_COST, TENSOR_COST = 12, 300
LEAST_AHEAD, MOST_AHEAD, MOST_AHEAD_REMOTE = 1 << 10, 64 << 10, 4 << 20


class TensorInfo(NamedTuple):
    name: str
    dimensions: list[int]  # fastest first
    type: int
    offset: int  # from the start of the data


class Header(NamedTuple):
    metadata: dict[str, Any]
    entries: list[TensorInfo]
    big_endian: bool
    end: int  # before the padding
    spans: dict[str, tuple[int, int]]  # of each key with its value


def read_header(source: Source, opening: ReaderContext) -> Header:
    stored_version = source.read(4, 4)
    big_endian = stored_version[:2] == b"\0\0"
    version = int.from_bytes(stored_version, "big" if big_endian else "little")
    if version not in (2, 3):
        problem = f"it is GGUF version {version}, and ptfile reads versions 2 and 3"
        raise UnsupportedError(problem, file=source.name)
    cursor = _Cursor(source, opening, ">" if big_endian else "<", 8)
    tensors, keys = cursor.numbers("Q", 2)
    source.require(cursor.tell() + keys * LEAST_KEY + tensors * LEAST_TENSOR)
    opening.work.spend(keys * budget.NAME + tensors * TENSOR_COST)
    metadata: dict[str, Any] = {}
    spans: dict[str, tuple[int, int]] = {}
    for _ in range(keys):
        start, key = cursor.tell(), cursor.string()
        if key in metadata:
            opening.damaged(cursor.corrupt(f"its metadata has the key {quoted(key)} twice"))
        metadata.setdefault(key, _value(cursor, key))
        spans[key] = start, cursor.tell()
    entries = [_entry(cursor) for _ in range(tensors)]
    return Header(metadata, entries, big_endian, cursor.tell(), spans)


def _value(cursor: _Cursor, key: str) -> Any:
    """It is read as an array of one. `pending` has the lists to fill, with their types and counts."""
    outermost: list[Any] = []
    pending = [(outermost, cursor.number("I"), 1)]
    while pending:
        items, kind, count = pending.pop()
        if kind in NUMBERS:
            items += cursor.numbers(NUMBERS[kind], count)
        elif kind == STRING:
            items += cursor.strings(count)
        elif kind != ARRAY:
            raise cursor.corrupt(f"its metadata {quoted(key)} has the unknown type {kind}")
        elif len(pending) >= DEEPEST:
            problem = f"its metadata {quoted(key)} nests arrays more than {DEEPEST} deep"
            raise UnsupportedError(problem, file=cursor.source.name)
        elif count:
            cursor.source.require(cursor.tell() + count * LEAST_ARRAY)
            cursor.work.spend(budget.NODE)
            items.append([])
            pending.append((items, ARRAY, count - 1))
            pending.append((items[-1], cursor.number("I"), cursor.number("Q")))
    return outermost[0]


def _entry(cursor: _Cursor) -> TensorInfo:
    name, axes = cursor.string(), cursor.number("I")
    if axes > MOST_AXES:
        raise cursor.corrupt(f"it claims {axes:,} dimensions")._at(tensor=name)
    return TensorInfo(name, list(cursor.numbers("Q", axes)), cursor.number("I"), cursor.number("Q"))


class _Cursor:
    """It reads further ahead the further it has come, so a vocabulary takes few requests.

    A pickle's `Stream` would start small again after each long array.
    """

    def __init__(self, source: Source, opening: ReaderContext, order: str, offset: int) -> None:
        self.source, self.work, self._limits = source, opening.work, opening.limits
        self._order, self._length = order, Struct(order + "Q")
        self._data, self._base, self._at = b"", offset, 0

    def tell(self) -> int:
        return self._base + self._at

    def corrupt(self, problem: str) -> CorruptError:
        return CorruptError(problem, file=self.source.name)

    def _have(self, length: int) -> None:
        """So many bytes, from `_at` on, will be in `_data`."""
        lacking = self._at + length - len(self._data)
        if lacking <= 0:
            return
        start = self.tell()
        self.source.require(start + length)
        if start + length > self._limits.pickle_bytes:
            problem = f"its header holds {start + length:,} bytes or more"
            raise exceeded(self._limits, "pickle_bytes", problem)
        most = MOST_AHEAD_REMOTE if self.source.remote else MOST_AHEAD
        wanted = lacking + min(max(start + length, LEAST_AHEAD), most)
        self.work.spend(wanted // budget.HELD_BYTES)
        more = self.source.peek(self._base + len(self._data), wanted)
        self._data, self._base, self._at = self._data[self._at :] + more, start, 0

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        size = count * calcsize(self._order + code)
        self._have(size)
        self.work.spend(count * budget.LINK)
        self._at += size
        return unpack_from(f"{self._order}{count}{code}", self._data, self._at - size)

    def number(self, code: str) -> int:
        number: int = self.numbers(code, 1)[0]
        return number

    def string(self) -> str:
        """Some vocabularies have tokens that are no UTF-8, and their bytes are kept as escapes."""
        length = self.number("Q")
        self._have(length)
        self._at += length
        return self._data[self._at - length : self._at].decode("utf-8", "surrogateescape")

    def strings(self, count: int) -> list[str]:
        self._have(count * LEAST_STRING)
        self.work.spend(count * STRING_COST)
        found: list[str] = []
        while len(found) < count:
            found.append(self.string())
            self._add_strings_at_hand(found, count - len(found))
        return found

    def _add_strings_at_hand(self, found: list[str], most: int) -> None:
        """`string` without its calls: a vocabulary is nearly all of the time that listing takes."""
        data, at, end, length_at = self._data, self._at, len(self._data), self._length.unpack_from
        for _ in range(most):
            start = at + LEAST_STRING
            if start > end or (stop := start + length_at(data, at)[0]) > end:
                break
            found.append(data[start:stop].decode("utf-8", "surrogateescape"))
            at = stop
        self._at = at
