"""Storages for which `torch.serialization.skip_data` only left room.

They have no checksums, unlike the file's pickle. A program may have filled them since, and the
file is then sound. If not, they all hold zeros, which are no weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter

from ptfile.errors import CorruptError
from ptfile.formats.containers.zip_directory import ZipRecord
from ptfile.sources.base import Source, Window
from ptfile.sources.reader import piece_size
from ptfile.sources.records import Record

FIRST_PIECE = 4 << 10  # nearly always enough to find a filled file out


def guard_reserved(storages: Sequence[Record], pickles: Sequence[Record]) -> None:
    """If the storages were only reserved, have the first read of one see whether any was filled."""
    if any(record.crc for record in storages) or not any(record.crc for record in pickles):
        return
    if reserved := [r for r in storages if type(r) is ZipRecord and r.nbytes and not r.error]:
        guard = _Guard(reserved[0].source, reserved)
        for record in reserved:
            record.source, record._located = guard, None


class _Guard(Window):
    """The whole file. It gives the records' headers, so that a program can find where to write."""

    def __init__(self, file: Source, records: Sequence[Record]) -> None:
        super().__init__(file, 0, file.size)
        self._headers = {(record.position, record.header_size()) for record in records}
        self._unguarded = [
            ZipRecord(file, record.position, record.nbytes, record.name)
            for record in sorted(records, key=attrgetter("nbytes"))
        ]

    def _get(self, offset: int, length: int) -> bytes:
        if (offset, length) not in self._headers:
            self._require_filled()
        return super()._get(offset, length)

    def _fill(self, offset: int, view: memoryview) -> None:
        self._require_filled()
        super()._fill(offset, view)

    def _require_filled(self) -> None:
        if not self._is_filled:
            raise CorruptError(
                "the file holds no weights: it was saved under torch's skip_data, and its "
                "storages were never filled",
                advice="save it again without skip_data",
                file=self.name,
            )

    @cached_property
    def _is_filled(self) -> bool:
        return not all(map(_is_all_zeros, self._unguarded))

    def __reduce__(self) -> tuple[object, ...]:
        self._require_filled()
        return Window, (self._parent, 0, self.size)


def _is_all_zeros(record: Record) -> bool:
    content, at = record.as_source(), 0
    while piece := content.peek(at, min(max(at, FIRST_PIECE), piece_size(record))):
        if piece != bytes(len(piece)):
            return False
        at += len(piece)
    return True
