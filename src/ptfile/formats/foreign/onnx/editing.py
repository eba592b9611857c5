"""Replaces fields of a protobuf file, and renews the lengths of the messages around them."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ptfile.formats.foreign.onnx.messages import UNPACKED
from ptfile.formats.foreign.onnx.wire import BYTES, LONGEST_VARINT, TO_THE_END, Wire
from ptfile.formats.segments import Part, size_of
from ptfile.recursion import Recursion, unwind


class Edit(NamedTuple):
    """Parts that take the place of a range of the file."""

    start: int
    stop: int
    parts: Sequence[Part]


def encode_varint(value: int) -> bytes:
    digits = [value >> shift & 127 for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(digit | 128 for digit in digits[:-1]), digits[-1]])


def encode_head(key: int, length: int) -> bytes:
    """Spell what goes before the content of a field."""
    return encode_varint(key) + encode_varint(length)


def encode_field(key: int, content: bytes) -> bytes:
    return encode_head(key, len(content)) + content


def find_length(wire: Wire, start: int) -> int:
    """Find where the length of a field begins, given where its content does."""
    before = wire.source.read(max(start - LONGEST_VARINT - 1, 0), min(start, LONGEST_VARINT + 1))
    # Each number ends in its only byte below 128, and the tag is the number before the length.
    return start - next(n for n in range(1, len(before)) if before[-n - 1] < 128)


def add_lengths(wire: Wire, edits: Iterable[Edit]) -> list[Edit]:
    """Give edits of whole fields, and with them those of the lengths that they change."""
    ordered = sorted(edits, key=lambda edit: edit.start)
    starts, lengths = [edit.start for edit in ordered], list[Edit]()

    def measure(edit: Edit) -> int:
        return sum(map(size_of, edit.parts)) - (edit.stop - edit.start)

    def visit(at: int, end: int) -> Recursion:
        """Return the bytes by which the lengths inside a message have grown."""
        growth = 0
        for key, start, stop in wire.fields(at, end, UNPACKED):
            if key & 7 != BYTES:
                continue
            if inside := ordered[bisect_left(starts, start) : bisect_left(starts, stop)]:
                growth += (within := (yield visit(start, stop)))
                length = encode_varint(stop - start + within + sum(map(measure, inside)))
                lengths.append(Edit(find_length(wire, start), start, [length]))
                growth += measure(lengths[-1])
        return growth

    if ordered:
        unwind(visit(0, TO_THE_END))
    return [*ordered, *lengths]
