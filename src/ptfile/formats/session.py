"""One opening of one checkpoint: its options, what it holds open, and what it has met."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from ptfile.errors import CorruptError, Error, TruncatedError, UsageError
from ptfile.limits import DEFAULT_LIMITS, Allowance, Limits, exceeded
from ptfile.pickling.machine import Census, Dialect, Machine
from ptfile.pickling.stream import Stream
from ptfile.rebuild.dialect import TorchDialect
from ptfile.sources.base import MemorySource, Source
from ptfile.sources.files import DescriptorPool, spool
from ptfile.sources.locations import StorageOptions
from ptfile.sources.reader import Reader
from ptfile.sources.records import Record
from ptfile.text import listing, quoted

FREE_WORK = 16 << 20  # about two million opcodes, whatever the file's size
PICKLE_COST = 200
READ_WHOLE = 32 << 20  # a larger pickle is checked in one pass and parsed in another
S = TypeVar("S", bound=Source)


class Contents(NamedTuple):
    """What a reader makes of a source."""

    format: str
    tree: Any
    metadata: Mapping[str, str] = {}
    end: int | None = None  # where it stops, if something else could follow


class Facts:
    """What the readers learn on the way about a file's writer, for `info` and `scan`."""

    is_one_file = False
    has_code = False
    is_joblib = False
    is_big_endian = False
    states_byte_order = False
    has_old_layout = False  # torch 1.4's zip
    is_laid_out_for_torch = False
    is_dcp_chunk = False
    zero_stage: int | None = None


class Session:
    """`read` is the opener, through which wrappers and shards reach every format.

    A `tolerant` session collects damage instead of raising it. A `thorough` one opens every
    member instead of asking for one.
    """

    def __init__(
        self,
        read: Callable[[Source, Session], Contents],
        member: str | int | None = None,
        limits: Limits | None = None,
        storage_options: StorageOptions = None,
        *,
        verify: bool = True,
        tolerant: bool = False,
        thorough: bool = False,
    ) -> None:
        if not isinstance(limits, Limits | None):
            raise UsageError(f"limits must be a ptfile.Limits, not {type(limits).__name__}")
        self._read, self.limits, self.verify = read, limits or DEFAULT_LIMITS, verify
        self.member = None if member is None else str(member)
        self.storage_options, self.tolerant, self.thorough = storage_options, tolerant, thorough
        self.concat: Mapping[str, int] = {}  # the axis on which ranks join, by pattern
        self.pool = DescriptorPool()
        self.sources: list[Source] = []
        self.storages: list[Record] = []
        self.side_records: list[Record] = []  # an archive's other members
        self.parsed: set[Record] = set()
        self.covered: set[Record] = set()  # checked by the CRC of the member that holds them
        self.unread: list[tuple[Source, int]] = []  # where bytes follow a checkpoint
        self.damage: list[Error] = []
        self.has_faults = False
        self.census = Census()
        self.wrappers: list[str] = []
        self.facts = Facts()
        self.stored_bytes = 0
        problem = "its compressed data expands to far more than its size accounts for"
        self.expansion = Allowance(
            self.limits.expanded_bytes, self.limits, "expanded_bytes", problem
        )
        problem = "its pickles ask for far more work than its size accounts for"
        self.work = Allowance(FREE_WORK, self.limits, "expansion", problem)
        self._depth = 0

    def own(self, source: S, *, stored: bool = True) -> S:
        """Close `source` with the session. Stored bytes buy the right to expand and to work."""
        self.sources.append(source)
        if stored:
            self.stored_bytes += source.size
            self.expansion.left += self.limits.expansion * source.size
            self.work.left += self.limits.expansion * (source.size + (1 << 14)) // 4
        return source

    def close(self) -> None:
        for source in self.sources:
            source.close()

    def damaged(self, error: Error) -> None:
        if not self.tolerant or isinstance(error, OSError):  # a network's fault is no damage
            raise error
        self.damage.append(error)

    def distrust(self, records: list[Record], error: Error) -> None:
        """Damage somewhere among `records`: only those with checksums can be told from it."""
        self.damaged(error)
        for record in records:
            if not record.crc and not record.error:
                self.lose(record, error)

    def lose(self, record: Record, error: Error) -> None:
        record.lose(error)
        self.has_faults = True

    @contextmanager
    def nested(self, file: str) -> Iterator[None]:
        if self._depth >= self.limits.wrappers:
            problem = f"checkpoints and wrappers lie more than {self._depth} deep in one another"
            raise exceeded(self.limits, "wrappers", problem)._at(file=file)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def read(self, source: Source) -> Contents:
        """Read a source that was found inside another."""
        with self.nested(source.name):
            return self._read(source, self)

    def read_record(self, record: Record) -> Contents:
        """Read an archive's member, or a folder's file, as a checkpoint."""
        self.parsed.add(record)
        source, first = record.as_source(), len(self.storages)
        if not record.is_stored:
            source = self.own(spool(self._pieces(source), source.name), stored=False)
            crc = record.crc * (source.size == record.nbytes)
            record = Record(source, 0, source.size, record.name, crc)
        try:
            contents = self.read(source)
        except CorruptError:
            Reader().check(record)  # the likelier cause
            raise
        # The archive's checksum costs a whole read, so it is used only where there is no other.
        inner = self.storages[first:]
        if not inner or not all(storage.crc or not storage.nbytes for storage in inner):
            try:
                Reader().check(record)
            except CorruptError as error:
                self.distrust(inner, error)
            self.covered.update([record, *inner] if record.crc else ())
        return contents

    def _pieces(self, source: Source) -> Iterator[bytes]:
        try:
            for offset in range(0, source.size, 1 << 16):
                yield source.peek(offset, 1 << 16)
        except TruncatedError as error:
            self.damaged(error)

    def read_part(self, record: Record) -> Contents:
        """The same for a part of the checkpoint, to which `member` does not apply."""
        member, self.member = self.member, None
        try:
            return self.read_record(record)
        finally:
            self.member = member

    def content(self, record: Record) -> bytes:
        """All of a small record, checked."""
        if record.nbytes > self.limits.pickle_bytes:
            problem = f"the record {quoted(record.name)} holds {record.nbytes:,} bytes"
            raise exceeded(self.limits, "pickle_bytes", problem)._at(file=record.source.name)
        return Reader().read_all(record)

    def unpickle_record(self, record: Record, dialect: Dialect) -> Any:
        self.parsed.add(record)
        if record.nbytes <= READ_WHOLE:
            source: Source = MemorySource(self.content(record), record.source.name, embedded=True)
        else:
            Reader().check(record)
            source = record.as_source(record.source.name)
        try:
            return self.unpickle(Stream(source, self.limits), dialect)
        except CorruptError as error:
            if isinstance(error, TruncatedError):
                error = TruncatedError(
                    f"its pickle is truncated: it stops after {source.size} bytes"
                )
            raise record.blame(error) from None

    def unpickle(self, stream: Stream, dialect: Dialect) -> Any:
        self.work.spend(PICKLE_COST)
        start = stream.tell()
        try:
            return Machine(stream, dialect, self.work, self.census).load()
        except Error:
            if self.thorough:  # an unpickler that is less strict would go on to further names
                stream.seek(start)
                with suppress(Error):
                    Machine(stream, Dialect(), self.work, self.census).load()
            raise

    def choose(self, members: Mapping[str, Callable[[], Contents]], file: str) -> Contents:
        """Read the one member, or the one that was asked for. Never pick one in silence."""
        if self.member is not None and (found := _match(self.member, members)):
            name, self.member = found
            return members[name]()
        if len(members) == 1:
            return next(iter(members.values()))()
        names = listing(list(members), 20)
        if self.member is not None:
            raise UsageError(f"no member {quoted(self.member)}; it holds {names}", file=file)
        if not self.thorough:
            raise UsageError(
                f"it holds {len(members)} checkpoints ({names}); "
                "pick one with member=NAME or --member NAME",
                file=file,
            )
        trees = {}
        for name, read in members.items():
            try:
                trees[name] = read().tree
            except Error as error:
                self.damaged(error)
        return Contents("several", trees)


def _match(member: str, names: Mapping[str, object]) -> tuple[str, str | None] | None:
    """The name meant, and what remains of `member` for an archive inside that one."""
    member = member.removeprefix("./")
    if member in names:
        return member, None
    for name in names:
        if member.startswith(name + "/"):
            return name, member[len(name) + 1 :]
    by_tail = [name for name in names if name.endswith("/" + member)]
    return (by_tail[0], None) if len(by_tail) == 1 else None


class SessionDialect(TorchDialect):
    """The base of each container's dialect, which adds how a storage is found."""

    def __init__(self, session: Session, file: str) -> None:
        self.session, self.file, self.limits = session, file, session.limits

    def record(self, key: str, nbytes: int, itemsize: int) -> Record:
        raise CorruptError(
            "this pickle is only the index of a checkpoint: its tensors lie in the data/ folder "
            "that belongs beside it; open the original file, or the whole unzipped folder"
        )

    def read_nested(self, data: bytes) -> Any:
        member, self.session.member = self.session.member, None
        facts, self.session.facts = self.session.facts, Facts()
        try:
            return self.session.read(MemorySource(data, self.file, embedded=True)).tree
        finally:
            facts.has_code |= self.session.facts.has_code
            self.session.member, self.session.facts = member, facts

    def note_fault(self) -> None:
        self.session.has_faults = True
