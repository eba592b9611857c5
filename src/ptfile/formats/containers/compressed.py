"""A whole file under gzip, zstd or the like. It is decompressed once, to a temporary file."""

from __future__ import annotations

from collections.abc import Iterator

from ptfile.errors import CorruptError, Error, TruncatedError
from ptfile.formats.contract import HEAD, Contents, ReaderContext, lose_unchecked
from ptfile.sources import compression
from ptfile.sources.base import Source

_CHECKSUMMED = ("gzip", "zlib", "bzip2", "xz")


def read(source: Source, opening: ReaderContext) -> Contents:
    codec = compression.codec_of(source.peek(0, HEAD)) or ""
    failure: CorruptError | None = None
    end: int | None = None

    def pieces() -> Iterator[bytes]:
        nonlocal failure, end
        try:
            end = yield from compression.decompressed(
                source, codec, opening.expansion, opening.work
            )
        except CorruptError as error:
            opening.damaged(error)
            failure = error

    content = opening.spool(pieces(), f"{source.name} (after {codec})")
    is_unchecked_xz = codec == "xz" and source.peek(7, 1) == b"\0"  # its flags name no check
    content.has_checksum = codec in _CHECKSUMMED and not (failure or is_unchecked_xz)
    try:
        contents = opening.unwrap(content)
    except Error as error:
        raise failure or error from None
    # What came out before a cut is sound. Any other damage could lie anywhere in it.
    if failure and not isinstance(failure, TruncatedError):
        lose_unchecked(contents.storages, failure)
    return contents._replace(end=end, wrappers=[codec, *contents.wrappers])
