"""Undoes the filters of an HDF5 chunk, a piece at a time, so that a chunk of any size can be read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ptfile.errors import CorruptError, Error, TruncatedError, UnsupportedError
from ptfile.sources.base import MemorySource, Source, Window
from ptfile.sources.compression import PIECE, decompressed
from ptfile.sources.files import spool
from ptfile.sources.records import checksum_mismatch

GZIP, SHUFFLE, FLETCHER32, LZF = 1, 2, 3, 32000
_OTHERS = {4: "szip", 5: "n-bit", 6: "scale-offset", 307: "bzip2", 32001: "Blosc", 32015: "zstd"}
_ADVICE = "rewrite the file with `h5repack -f NONE`"
SMALL_CHUNK = 8 << 20  # a larger one is decoded into a temporary file
LZF_REACH, LZF_LONGEST_TOKEN = 8192, 33
STEP = 1 << 16  # bytes that are summed, or decoded in Python, at a time
WIDEST_SHUFFLED = 256  # bytes of an element; each costs a read
_COUNTDOWN = np.arange(STEP // 2, 0, -1, dtype=np.int64)


class Filter(NamedTuple):
    code: int
    settings: tuple[int, ...]


def refusal_of(filters: tuple[Filter, ...]) -> Error | None:
    codes = [each.code for each in filters]
    if GZIP in codes and LZF in codes:  # the inner one's input would not be paid for
        return UnsupportedError(f"it is compressed twice, which is not read; {_ADVICE}")
    for code in codes:
        if code not in (*_DECODERS, FLETCHER32) or codes.count(code) > 1:
            return UnsupportedError(
                f"it is stored through the HDF5 filter {_OTHERS.get(code, code)}, which is not "
                f"read; {_ADVICE}"
            )
    return None


def _applied(filters: tuple[Filter, ...], mask: int) -> list[Filter]:
    """A chunk's mask has a bit for each filter that was left out, as one that gained nothing is."""
    return [each for bit, each in enumerate(filters) if not mask >> bit & 1]


def have_checksum(filters: tuple[Filter, ...], mask: int) -> bool:
    return any(each.code in (GZIP, FLETCHER32) for each in _applied(filters, mask))


def decoded(data: Source, filters: tuple[Filter, ...], mask: int, size: int, check: bool) -> Source:
    for each in reversed(_applied(filters, mask)):
        if each.code == FLETCHER32:
            data = _without_fletcher32(data, check)
        else:
            # A stage may still hold a checksum, or be a stream that is longer than its content.
            pieces = _at_most(_DECODERS[each.code](data, each), size + size // 8 + 1024)
            data = MemorySource(b"".join(pieces)) if size <= SMALL_CHUNK else spool(pieces, "")
    if data.size != size:
        raise CorruptError(f"a chunk holds {data.size:,} bytes, not {size:,}")
    return data


def _at_most(pieces: Iterable[bytes], size: int) -> Iterator[bytes]:
    for piece in pieces:
        if (size := size - len(piece)) < 0:
            raise CorruptError("a chunk expands to more than its shape holds")
        yield piece


def _inflated(data: Source, _: Filter) -> Iterator[bytes]:
    try:
        yield from decompressed(data, "zlib", None)
    except TruncatedError:
        raise CorruptError("a chunk's gzip stream ends early") from None


def _unshuffled(data: Source, shuffle: Filter) -> Iterator[bytes]:
    """All first bytes of the elements come first, then all second bytes; and last what is over."""
    width = shuffle.settings[0] if shuffle.settings else 0
    if not 0 < width <= WIDEST_SHUFFLED:
        raise CorruptError(f"its bytes are shuffled as elements of {width} bytes")
    count, step = data.size // width, PIECE // width
    for first in range(0, count, step):
        out = np.empty((min(step, count - first), width), np.uint8)
        for byte in range(width):
            out[:, byte] = np.frombuffer(data.read(byte * count + first, len(out)), np.uint8)
        yield out.tobytes()
    yield data.peek(count * width, width)


def _lzf(data: Source, _: Filter) -> Iterator[bytes]:
    """A byte below 32 is followed by that many literals and one more. Any other begins a copy."""
    out, offset = bytearray(), 0
    while offset < data.size:
        block, at = data.peek(offset, STEP + LZF_LONGEST_TOKEN), 0
        stop = min(len(block), STEP)
        padded = block + b"\0\0"
        while at < stop:
            token = padded[at]
            if token < 32:
                out += padded[at + 1 : at + token + 2]
                at += token + 2
                continue
            length = (token >> 5) + 2
            if length == 9:
                at += 1
                length += padded[at]
            back = ((token & 31) << 8 | padded[at + 1]) + 1
            at += 2
            if (start := len(out) - back) < 0:
                raise CorruptError("a chunk's LZF stream is damaged")
            if back >= length:
                out += out[start : start + length]
            else:
                out += (out[start:] * (length // back + 1))[:length]
        if at > len(block):
            raise CorruptError("a chunk's LZF stream ends early")
        offset += at
        yield bytes(out[:-LZF_REACH])
        del out[:-LZF_REACH]
    yield bytes(out)


_DECODERS: dict[int, Callable[[Source, Filter], Iterator[bytes]]] = {
    GZIP: _inflated,
    SHUFFLE: _unshuffled,
    LZF: _lzf,
}


def _without_fletcher32(data: Source, check: bool) -> Source:
    if data.size < 4:
        raise CorruptError("a chunk is too short for its checksum")
    content = Window(data, 0, data.size - 4)
    stated = int.from_bytes(data.read(content.size, 4), "little")
    if check and (found := _fletcher32(content)) != stated:
        detail = f"a chunk's Fletcher-32 is {stated:08x}, its bytes give {found:08x}"
        raise checksum_mismatch(detail)
    return content


def _fletcher32(data: Source) -> int:
    """Over big-endian words. libhdf5 folds its carries in, so only a sum of nothing but 0 is 0."""
    total = running = 0
    for offset in range(0, data.size, STEP):
        piece = data.peek(offset, STEP)
        words = np.frombuffer(piece + bytes(len(piece) % 2), ">u2").astype(np.int64)
        running += total * len(words) + int(words @ _COUNTDOWN[-len(words) :])
        total += int(words.sum())
    high, low = (value and (value - 1) % 0xFFFF + 1 for value in (running, total))
    return high << 16 | low
