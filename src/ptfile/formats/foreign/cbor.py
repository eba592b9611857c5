"""CBOR (RFC 8949) as plain values. Tags, which ask a decoder to build objects, are refused."""

from __future__ import annotations

from struct import Struct
from typing import Any

from ptfile.errors import CorruptError
from ptfile.formats.contract import ReaderContext
from ptfile.formats.documents import CONTAINER_COST, ENTRY_COST, malformed
from ptfile.limits import Allowance
from ptfile.sources.records import Record
from ptfile.text import quoted

UNSIGNED, NEGATIVE, BYTES, TEXT, ARRAY, MAP, TAG, SIMPLE = range(8)
INDEFINITE = 31  # in place of a length: the items run up to a break
BREAK = 0xFF
UNTIL_BREAK = -1
DEEPEST = 128  # burn's own limit; zTensor's is 32
_WIDTHS = {24: 1, 25: 2, 26: 4, 27: 8}
_FLOATS = {25: Struct(">e"), 26: Struct(">f"), 27: Struct(">d")}
_CONSTANTS = {20: False, 21: True, 22: None, 23: None}


def parse_cbor(record: Record, opening: ReaderContext) -> Any:
    data = opening.content(record)
    with malformed("it is not valid CBOR", record):
        return decode(data, opening.work)


def decode(data: bytes, work: Allowance) -> Any:
    """The one item that fills `data`. Bad input is a `ValueError` or a `TypeError`."""
    at, size = 0, len(data)
    # The innermost open container: its kind, what it has so far, and how many items it awaits.
    kind, wanted = ARRAY, 1
    items: list[Any] = []
    outer: list[tuple[int, list[Any], int]] = []
    value: Any
    while True:
        if len(items) == wanted:
            if not outer:
                break
            value = _closed(kind, items)
            kind, items, wanted = outer.pop()
            items.append(value)
            continue
        if at >= size:
            raise ValueError("it ends in the middle of a value")
        head, at = data[at], at + 1
        if wanted == UNTIL_BREAK:
            work.spend(ENTRY_COST)
            if head == BREAK:
                wanted = len(items)
                continue
        major, minor = head >> 5, head & 31
        number = minor
        if minor in _WIDTHS:
            start, at = at, at + _WIDTHS[minor]
            if at > size:
                raise ValueError("it ends in the middle of a number")
            number = int.from_bytes(data[start:at], "big")
        elif minor == INDEFINITE and BYTES <= major <= MAP:
            number = UNTIL_BREAK
        elif minor > 23:
            raise ValueError(f"byte {at - 1} begins no value")

        if major <= NEGATIVE:
            items.append(number if major == UNSIGNED else -1 - number)
        elif major <= MAP and number > size - at:
            raise ValueError(f"a value claims {number:,} items, with {size - at:,} bytes left")
        elif major <= TEXT and number != UNTIL_BREAK:
            value, at = data[at : at + number], at + number
            items.append(value.decode() if major == TEXT else value)
        elif major <= MAP:
            if len(outer) == DEEPEST:
                raise CorruptError(f"its CBOR values lie more than {DEEPEST} deep in one another")
            outer.append((kind, items, wanted))
            kind, items = major, []
            wanted = 2 * number if major == MAP and number != UNTIL_BREAK else number
            work.spend(CONTAINER_COST + ENTRY_COST * max(wanted, 0))
        elif major == SIMPLE and minor in _FLOATS:
            items.append(_FLOATS[minor].unpack_from(data, start)[0])
        elif major == SIMPLE and minor in _CONSTANTS:
            items.append(_CONSTANTS[minor])
        else:
            raise ValueError(f"it holds the {'tag' if major == TAG else 'simple value'} {number}")
    if at < size:
        raise ValueError(f"{size - at:,} bytes follow its value")
    return items[0]


def _closed(kind: int, items: list[Any]) -> Any:
    if kind == ARRAY:
        return items
    if kind != MAP:
        return "".join(items) if kind == TEXT else b"".join(items)
    entries = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        if key in entries:
            raise ValueError(f"the key {quoted(str(key))} is given twice")
        entries[key] = value
    return entries


def named(entries: Any) -> dict[str, Any]:
    """A map whose keys must be text."""
    if not isinstance(entries, dict) or not all(isinstance(key, str) for key in entries):
        raise TypeError("a map with names for keys was expected")
    return entries
