"""The bytes of msgpack, for reading and writing, and what Flax adds to it.

A value is a head, which gives its kind and its length, and then a body. Flax adds:

    array, NumPy scalar    extensions 1 and 3: [shape, dtype name, bytes in C order]
    complex                extension 2: [real, imaginary]
    a large array          {CHUNKED: true, "shape": {"0": n, ...}, "chunks": {"0": array, ...}}
"""

from __future__ import annotations

from struct import Struct
from typing import Any

from ptfile.dtypes import HALF_COMPLEX, DType
from ptfile.errors import CorruptError
from ptfile.pickling.stream import Stream

PLAIN, TEXT, BYTES, ARRAY, MAP, EXTENSION = range(6)
ARRAY_TYPE, COMPLEX_TYPE, SCALAR_TYPE = 1, 2, 3
CHUNKED = "__msgpack_chunked_array__"
DOUBLE = 0xCB

# The first bytes that say all: the kind, and the length or the plain value.
_SHORT: dict[int, tuple[int, Any]] = {
    **{n % 256: (PLAIN, n) for n in range(-32, 128)},
    **{0x80 + n: (MAP, n) for n in range(16)},
    **{0x90 + n: (ARRAY, n) for n in range(16)},
    **{0xA0 + n: (TEXT, n) for n in range(32)},
    **{0xD4 + n: (EXTENSION, 1 << n) for n in range(5)},
    0xC0: (PLAIN, None),
    0xC2: (PLAIN, False),
    0xC3: (PLAIN, True),
}
# Those that a number follows, the narrowest of each kind first.
_LONG = {
    first + index: (kind, Struct(">" + code))
    for first, kind, codes in (
        (0xC4, BYTES, "BHI"),
        (0xC7, EXTENSION, "BHI"),
        (0xCC, PLAIN, "BHIQbhiq"),
        (0xCA, PLAIN, "fd"),
        (0xD9, TEXT, "BHI"),
        (0xDC, ARRAY, "HI"),
        (0xDE, MAP, "HI"),
    )
    for index, code in enumerate(codes)
}
# With the type, since True equals 1.
_SHORT_HEADS = {(kind, type(n), n): bytes([first]) for first, (kind, n) in _SHORT.items()}


def can_begin(first: int) -> bool:
    """Whether a value that begins so can be an array, or hold one."""
    kind, _ = _SHORT.get(first) or _LONG.get(first) or (PLAIN, None)
    return kind in (ARRAY, MAP, EXTENSION)


def read_head(stream: Stream) -> tuple[int, Any]:
    """The kind, with the value itself if it is PLAIN, or else the length."""
    first = stream.take(1)[0]
    if first in _SHORT:
        return _SHORT[first]
    if first not in _LONG:
        raise CorruptError(f"its msgpack is damaged: no value begins as byte {stream.tell() - 1}")
    kind, layout = _LONG[first]
    return kind, stream.unpack(layout)


def head(kind: int, argument: float | None) -> bytes:
    """The shortest that says so. A whole number or a length must be in msgpack's range."""
    if type(argument) is float:
        return bytes([DOUBLE]) + _LONG[DOUBLE][1].pack(argument)
    if short := _SHORT_HEADS.get((kind, type(argument), argument)):
        return short
    first, layout = next(
        (first, layout)
        for first, (its_kind, layout) in _LONG.items()
        if its_kind == kind and argument in _range_of(layout)
    )
    return bytes([first]) + layout.pack(argument)


def _range_of(layout: Struct) -> range:
    count = 1 << 8 * layout.size
    return range(count) if layout.format.isupper() else range(-count // 2, count // 2)


def is_array_dtype(dtype: DType) -> bool:
    """Whether NumPy knows it by its name, once JAX is imported."""
    return dtype.kind not in "qp" and dtype not in HALF_COMPLEX
