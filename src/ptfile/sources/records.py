"""`Record`: a named range of a source, perhaps with a checksum. A tensor's storage is one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, SupportsIndex

from ptfile.errors import ChecksumError, CorruptError, Error
from ptfile.sources.base import Buffer, MemorySource, Source, Window
from ptfile.sources.files import FileSource
from ptfile.wording import convert_with

if TYPE_CHECKING:
    from numpy import uint8
    from numpy.typing import NDArray

    from ptfile.sources.digests import Digest

FRAME_SLACK = 256  # what a header may hold beyond its fixed part, in a file that torch wrote
_AT_HAND = (FileSource, MemorySource)


class Record:
    """Bytes that the file stores together. `key`, `nbytes` and `file_offset` are public.

    `position` is where the record's header begins; a subclass that has one reads it only when
    the record is first needed. A `crc` of 0 means that none is to be checked.
    """

    __slots__ = (
        "_located", "crc", "error", "key", "name", "nbytes", "position", "source", "verdict",
    )  # fmt: skip
    has_header = False
    digest: Digest | None = None  # a `DigestedRecord` has one in place of a `crc`

    def __init__(self, source: Source, position: int, nbytes: int, name: str, crc: int = 0) -> None:
        self.source, self.position, self.nbytes, self.crc = source, position, nbytes, crc
        self.name = self.key = name
        self._located: tuple[Source, int] | None = None
        self.error: Error | None = None
        # Once it was read to its end for the sake of a view: True, or the mismatch.
        self.verdict: Literal[True] | ChecksumError | None = None

    @property
    def is_stored(self) -> bool:
        """Whether the bytes lie in `source` as they are, just after the header."""
        return self.error is None

    @property
    def has_own_checksum(self) -> bool:
        return bool(self.crc or self.digest)

    @property
    def has_checksum(self) -> bool:
        """Whether a checksum covers it: its own, or a wrapper's."""
        return self.has_own_checksum or self.source.is_covered()

    def is_at_hand(self) -> bool:
        """Whether its bytes lie as they are in memory, or in a local file that we opened."""
        return self.is_stored and isinstance(self.source.underlying()[0], _AT_HAND)

    def lose(self, error: Error) -> None:
        """From now on, reading it raises `error`."""
        self.error, self._located = self.blame(error._again()), None

    def header_size(self) -> int:
        """How much of the header `skip_header` needs."""
        return 0

    def skip_header(self, block: bytes, at: int) -> int:
        """Check the header that begins at `block[at]`, and return its length."""
        return 0

    def _locate(self) -> tuple[Source, int]:
        header = self.source.read(self.position, self.header_size())
        start = self.position + self.skip_header(header, 0)
        self.source.require(start + self.nbytes)
        return self.source, start

    def locate(self) -> tuple[Source, int]:
        """The source that gives the content, and the content's offset in it."""
        if self._located is None:
            if self.error:
                raise self.error._again()
            try:
                if type(self) is Record:  # it has no header, so there is nothing worth keeping
                    self.source.require(self.position + self.nbytes)
                    return self.source, self.position
                self._located = self._locate()
            except Error as error:
                raise self.blame(error) from None
        return self._located

    @property
    def file_offset(self) -> int | None:
        """Where the bytes lie in their file, or None if they do not lie there as they are."""
        source, start = self.locate()
        outer, shift = source.underlying()
        return shift + start if outer.is_original() else None

    def as_source(self, name: str = "") -> Source:
        """The content, with no checksum checked."""
        source, start = self.locate()
        return Window(source, start, self.nbytes, name or f"{self.source.name}/{self.name}")

    def blame(self, error: Error) -> Error:
        return error._at(file=self.source.name, record=self.name)

    def mismatch(self, found: int) -> Error:
        return self._mismatch("CRC-32", f"{self.crc:08x}", f"{found:08x}")

    def check_digest(self, found: str) -> None:
        if self.digest and found != self.digest.expected:
            raise self._mismatch(*self.digest, found)

    def _mismatch(self, algorithm: str, stored: str, found: str) -> Error:
        problem = f"the stored {algorithm} is {stored}, the bytes give {found}"
        return self.blame(checksum_mismatch(problem))

    def __repr__(self) -> str:
        return f"<storage {self.key!r}: {self.nbytes} bytes>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        if self.source.reopens or self.error:
            return super().__reduce_ex__(2)
        return memory_record, (self._checked_content(), self.key)

    def _checked_content(self) -> bytes:
        from zlib_ng.zlib_ng import crc32

        source, start = self.locate()
        try:
            data = source.read(start, self.nbytes)
        except Error as error:
            raise self.blame(error) from None
        if self.crc and (found := crc32(data)) != self.crc:
            raise self.mismatch(found)
        if self.digest:
            self.check_digest(self.digest.of(data))
        return data


class DigestedRecord(Record):
    """A record whose checksum, if it has one, can be taken only in order."""

    __slots__ = ("digest",)

    def __init__(
        self, source: Source, position: int, nbytes: int, name: str, digest: Digest | None
    ) -> None:
        super().__init__(source, position, nbytes, name)
        self.digest = digest


def checksum_mismatch(detail: str) -> ChecksumError:
    return ChecksumError(
        f"checksum mismatch: {detail}",
        advice="fetch the file again",
        salvage_advice=f"recover the rest with {convert_with('salvage')}",
    )


def lose_overlapping(stored: Iterable[tuple[Record, int]]) -> None:
    """Of records in one source, each with its length there. None that overlap can be trusted."""
    furthest, reach = None, 0
    for record, length in sorted(stored, key=lambda each: each[0].position):
        if length and furthest and record.position < reach:
            for lost in (furthest, record):
                lost.lose(CorruptError("its bytes overlap those of another tensor"))
        if length and record.position + length > reach:
            furthest, reach = record, record.position + length


def lost_record(file: str, name: str, nbytes: int, error: Error) -> Record:
    """Stands for a record that is missing, so that the rest can still be read."""
    record = Record(_Nowhere(file), 0, nbytes, name)
    record.lose(error)
    return record


class _Nowhere(Source):
    def __init__(self, name: str) -> None:
        self.name, self.size = name, 0


def memory_record(data: Buffer | NDArray[uint8], key: str = "", file: str = "") -> Record:
    source = MemorySource(data, file, embedded=True)
    source.has_checksum = True  # the pickle that these bytes came out of answers for them
    return Record(source, 0, source.size, key)
