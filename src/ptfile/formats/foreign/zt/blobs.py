"""From the parts in a zTensor manifest to records: their files, ranges, encodings and digests."""

from __future__ import annotations

import re
from math import prod
from typing import Any

from ptfile.errors import CorruptError, Error, NotACheckpointError, UnsupportedError
from ptfile.formats.contract import ReaderContext
from ptfile.formats.foreign.zt.parts import BlobPart, element_type, size_of
from ptfile.formats.foreign.zt.zstd import SeekableRecord, StreamRecord, ZstdRecord, library
from ptfile.sources.base import Source
from ptfile.sources.digests import CHECKED_BY_SOURCE, Digest
from ptfile.sources.records import DigestedRecord, Record, lose_overlapping
from ptfile.tensors.base import Shape, checked_index
from ptfile.text import quoted

FIRST_BLOB = 8  # after the magic
IDLE_BYTES = 2  # the same, of compressed bytes that give nothing
_ALGORITHMS = {"xxh3": ("XXH3", 16), "sha256": ("SHA-256", 64), "crc32c": ("CRC-32C", 8)}
_ZSTD = {1: "zstd", 2: "zt.zstd-seekable/1"}
_SHARD_NAME = r"[A-Za-z0-9_-][A-Za-z0-9._-]{0,63}"


class Blobs:
    """Parts that name the same range get the same record, so that no byte counts twice."""

    def __init__(
        self, manifest: Record, version: int, shards: dict[str, Any], opening: ReaderContext
    ) -> None:
        self.version, self.limits, self.work = version, opening.limits, opening.work
        self.unknown_digests: set[str] = set()
        self._algorithms: set[str] = set()
        self._manifest, self._shards, self._opening = manifest, shards, opening
        self._files: dict[str | None, Source | Error] = {None: manifest.source}
        self._records: dict[str | None, dict[tuple[int, int], DigestedRecord]] = {}

    def records(self) -> list[Record]:
        for held in self._records.values():
            lose_overlapping((record, length) for (_, length), record in held.items())
        return [record for held in self._records.values() for record in held.values()]

    def require_packages(self) -> None:
        """Those without which some of its bytes cannot be checked."""
        for algorithm in sorted(self._algorithms):
            Digest(algorithm, "").hasher()
        if any(isinstance(r, ZstdRecord) for held in self._records.values() for r in held.values()):
            library()

    def part(self, name: str, entry: Any, layout: str, shape: Shape) -> BlobPart:
        kind, encoding = element_type(entry["dtype"], entry.get("type")), entry.get("encoding")
        if self.version == 1:
            blob, size = (entry["offset"], entry["length"]), entry.get("uncompressed_length")
            encoding = None if encoding == "raw" else encoding
            if encoding and size is None:  # before 1.2
                if layout != "dense":
                    raise UnsupportedError("it is compressed, and the file does not give its size")
                size = size_of(kind, prod(shape))
        else:
            blob, size = entry["blob"], entry.get("decoded_length")
        if encoding not in (None, _ZSTD[self.version]):
            raise UnsupportedError(f"its encoding {quoted(str(encoding))} is not one ptfile knows")
        offset, length = (checked_index(number, "offset or length") for number in blob)
        shard, digest = entry.get("shard"), self._digest(entry.get("digest"))
        record = DigestedRecord(self._file(shard), offset, length, name, digest)
        self._check_bounds(record)
        if encoding:
            record = self._compressed(record, checked_index(size, "decoded length"))
        known = self._records.setdefault(shard, {}).setdefault((offset, length), record)
        if known is not record:
            _reconcile(known, record)
            # Each name decodes it again, and only what comes out is limited otherwise.
            self._opening.work.spend(max(length - known.nbytes, 0) // IDLE_BYTES)
        elif isinstance(record, ZstdRecord):
            self._charge(record)
        return BlobPart(known, kind)

    def _check_bounds(self, record: Record) -> None:
        is_here = record.source is self._manifest.source
        end = self._manifest.position if is_here else record.source.size
        if record.nbytes and not FIRST_BLOB <= record.position <= end - record.nbytes:
            raise CorruptError(
                f"its {record.nbytes:,} bytes at {record.position:,} lie outside the data, "
                f"which ends at {end:,}"
            )

    def _compressed(self, stored: DigestedRecord, size: int) -> ZstdRecord:
        if self.version == 1:  # its digest is of the stored bytes
            return StreamRecord(stored, size, CHECKED_BY_SOURCE if stored.digest else None)
        digest, stored.digest = stored.digest, None
        return SeekableRecord(stored, size, digest)

    def _charge(self, record: Record) -> None:
        try:
            self._opening.expansion.spend(record.nbytes)
        except Error as error:
            record.lose(error)  # or verify, which goes on, would expand it
            raise

    def _digest(self, text: Any) -> Digest | None:
        if text is None or not self._opening.checks_crcs:
            return None
        algorithm, _, digits = text.lower().partition(":")
        if algorithm not in _ALGORITHMS:
            self.unknown_digests.add(algorithm)
            return None
        (name, width), digits = _ALGORITHMS[algorithm], digits.removeprefix("0x")
        if len(digits) > width or not re.fullmatch("[0-9a-f]+", digits):
            raise CorruptError(f"its digest {quoted(text)} is not a {name}")
        self._algorithms.add(name)
        return Digest(name, digits.zfill(width))

    def _file(self, shard: str | None) -> Source:
        if shard not in self._files:
            try:
                self._files[shard] = self._open_shard(shard)
            except (CorruptError, NotACheckpointError) as error:
                self._files[shard] = error
        found = self._files[shard]
        if isinstance(found, Error):
            raise found._again()
        return found

    def _open_shard(self, shard: Any) -> Source:
        """The manifest gives no path. By convention, model.zt has model-<shard>.zt beside it."""
        if shard not in self._shards or not re.fullmatch(_SHARD_NAME, shard):
            raise CorruptError(f"the manifest has no valid shard {quoted(str(shard))}")
        if self._opening.siblings() is None:
            raise UnsupportedError("it lies in a shard; open the file by its path, beside them")
        name = f"{self._opening.own_name().removesuffix('.zt')}-{shard}.zt"
        if (source := self._opening.sibling(name)) is None:
            raise CorruptError(f"its shard {quoted(name)} is missing")
        size = checked_index(self._shards[shard]["size"], "shard size")
        if source.size < size:
            raise source.truncated(size)
        if source.size > size:
            raise CorruptError(f"its shard {quoted(name)} has {source.size:,} bytes, not {size:,}")
        return source


def _reconcile(known: DigestedRecord, other: DigestedRecord) -> None:
    first, second = known.digest, other.digest
    disagree = first and second and first != second and first.algorithm == second.algorithm
    if disagree or type(known) is not type(other) or known.nbytes != other.nbytes:
        raise CorruptError(
            f"it shares the bytes of {quoted(known.name)}, but not their description"
        )
    if not isinstance(known, StreamRecord):
        known.digest = first or second
