"""Reads one file: finds its format, goes through its wrappers, and picks one of several saves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self

from ptfile import collector
from ptfile.budget import HELD_BYTES, Budget
from ptfile.errors import (
    CorruptError,
    Error,
    NotACheckpointError,
    TruncatedError,
    UsageError,
)
from ptfile.formats import table
from ptfile.formats.contract import HEAD, Contents, Format, lose_unchecked
from ptfile.formats.open_files import OpenFiles, SiblingFiles
from ptfile.limits import Allowance, Limits, exceeded
from ptfile.pickling.machine import Dialect, Machine
from ptfile.pickling.stream import Stream
from ptfile.sources import files
from ptfile.sources.base import Source, Window
from ptfile.sources.checked import Checked
from ptfile.sources.folders import Archive, Folder
from ptfile.sources.locations import StorageOptions
from ptfile.sources.reader import Reader
from ptfile.sources.records import Record
from ptfile.text import listing, natural_order, quoted
from ptfile.wording import either, option

PICKLE_COST, FILE_COST = 200, 800
MOST_SAVES = 100_000
MOST_PADDING = 16 << 10  # between two saves


class FileOpener(ABC):
    """What `Opener` does with files. Each step inward is taken by a copy.

    A `tolerant` one collects damage instead of raising it. A `thorough` one opens every member
    instead of asking for one. One that `seeks_code` is for `scan`.
    """

    def __init__(
        self,
        member: str | int | None = None,
        limits: Limits | None = None,
        storage_options: StorageOptions = None,
        *,
        verify: bool = True,
        tolerant: bool = False,
        thorough: bool = False,
        seeks_code: bool = False,
    ) -> None:
        self.open_files = held = OpenFiles(limits, storage_options)
        self.limits, self.work, self.expansion = held.limits, held.work, held.expansion
        self.member = None if member is None else str(member)
        self.checks_crcs, self._tolerant, self.is_thorough = verify, tolerant, thorough
        self.seeks_code = seeks_code
        self.damage: list[Error] = []
        self._depth, self._only_lists = 0, False
        self._around = SiblingFiles()

    def _but(self, **changes: object) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **changes)
        return twin

    def budget(self) -> Budget:
        """For walking the tree that was read."""
        return Budget.of(self.limits, self.work.left, self.open_files.stored_bytes)

    def apart(self) -> Self:
        """For a read whose damage may turn out not to count."""
        return self._but(damage=[])

    # What the contract promises to readers.

    def damaged(self, error: Error) -> None:
        if not self._tolerant or isinstance(error, OSError):  # a network's fault is no damage
            raise error
        self.damage.append(error)

    def content(self, record: Record) -> bytes:
        if record.nbytes > self.limits.pickle_bytes:
            problem = f"the record {quoted(record.name)} holds {record.nbytes:,} bytes"
            raise exceeded(self.limits, "pickle_bytes", problem)._at(file=record.source.name)
        try:
            self.work.spend(record.nbytes // HELD_BYTES)
        except Error as error:
            raise record.blame(error) from None
        return Reader().read_all(record)

    def unpickle(self, stream: Stream, dialect: Dialect) -> Any:
        self.work.spend(PICKLE_COST)
        start, census = stream.tell(), self.open_files.census
        try:
            return Machine(stream, dialect, self.work, census).load()
        except Error as error:
            error._drop_salvage_advice()  # nothing is recovered from half a pickle
            if self.is_thorough:  # an unpickler that is less strict would go on to further names
                stream.seek(start)
                with suppress(Error):
                    Machine(stream, Dialect(), self.work, census).load()
            raise

    def identify(self, head: bytes) -> Format | None:
        return table.identify(head)

    def siblings(self) -> Folder | None:
        return self._around.folder

    def own_name(self) -> str:
        return self._around.name

    def sibling(self, name: str) -> Source | None:
        return self._around.file(name, self._checked_content)

    def read(self, record: Record, *, lazily: bool = False) -> Contents:
        return self._but(member=None, _around=SiblingFiles())._read_record(record, lazily)

    def read_later(self) -> Callable[[Source], Contents]:
        allowances = (self.work, self.expansion)
        return partial(_read_alone, type(self), self.limits, self.checks_crcs, *allowances)

    def unwrap(self, inner: Source | Archive) -> Contents:
        if isinstance(inner, Source):
            return self._but(_around=SiblingFiles())._read_inner(inner)
        if self._only_lists:
            return Contents("archive", inner)
        try:
            contents = self._read_folder(inner)
        except Error:
            self.open_files.abandoned += (*inner.records.values(), *inner.shadowed)
            raise
        return contents._replace(side_records=[*inner.shadowed, *contents.side_records])

    def spool(self, pieces: Iterable[bytes], name: str) -> Source:
        with collector.Resumed():
            source = files.spool(pieces, name)
        self.open_files.sources.append(source)
        return source

    def choose(self, members: Mapping[str, Callable[[], Contents]], file: str) -> Contents:
        return self._choose(members, lambda _, name: members[name](), file)

    # Files.

    def _read_inner(self, source: Source) -> Contents:
        if self._depth >= self.limits.wrappers:
            problem = f"checkpoints and wrappers lie more than {self._depth} deep in one another"
            raise exceeded(self.limits, "wrappers", problem)._at(file=source.name)
        return self._but(_depth=self._depth + 1)._read_source(source)

    def _read_source(self, source: Source) -> Contents:
        """One checkpoint, or the chosen one of several that were saved one after another."""
        if self.seeks_code:
            self.open_files.tried.append(source)
        trial = self.apart()
        try:
            first = trial._read_first(source)
            *starts, end = [0, *trial._later_saves(source, first.end)]
        except Error:
            self.damage += trial.damage
            raise
        if len(starts) == 1:
            self.damage += trial.damage
        else:
            saves = {str(index): offset for index, offset in enumerate(starts)}
            first = self._choose(
                saves, lambda opener, name: opener._read_first(source, saves[name]), source.name
            )
        unread = [*first.unread, (source, end)] if end < source.size else first.unread
        return first._replace(end=None, unread=unread)

    def _later_saves(self, source: Source, end: int | None) -> Iterator[int]:
        """Where each further save begins, and at last where the final one ends."""
        for _ in range(MOST_SAVES):
            if end is None or (offset := _next_save(source, end)) is None:
                yield source.size if end is None else end
                return
            yield offset
            try:
                length = self._read_first(source, offset).end
            except (CorruptError, NotACheckpointError):
                length = None  # choosing that one will say what is wrong with it
            end = None if length is None else offset + length
        raise CorruptError(f"it holds more than {MOST_SAVES:,} saves", file=source.name)

    def _read_first(self, source: Source, offset: int = 0) -> Contents:
        self.work.spend(FILE_COST)
        if offset:
            source = Window(source, offset, source.size - offset)
        return self._read_as(self._detect(source), source)

    def _read_as(self, format: Format, place: Source | Folder) -> Contents:
        contents: Contents = table.module_of(format).read(place, self)
        return contents._replace(is_foreign=True) if format.is_foreign else contents

    def _detect(self, source: Source) -> Format:
        fitting = table.with_magic(source.peek(0, HEAD))
        if len(fitting) != 1:
            for format in fitting or table.FORMATS:
                if format.recognises and table.module_of(format).recognise(source, self):
                    return format
        if fitting:
            return fitting[0]
        from ptfile.formats.diagnosis import diagnose

        raise diagnose(source)

    def _read_record(self, record: Record, lazily: bool = False) -> Contents:
        """Read an archive's member, or a folder's file, as a checkpoint."""
        # To collect damage, one must know it before any tensor counts as sound.
        lazily = lazily and bool(record.crc) and record.is_stored and not self._tolerant
        source, record = (Checked(record), record) if lazily else self._unpacked(record)
        try:
            contents = self._read_inner(source)
        except CorruptError:
            Reader().check(record)  # the likelier cause
            raise
        inner = contents.storages
        due = sum(r.nbytes for r in inner) if lazily else 0
        if due and isinstance(source, Checked) and all(r.source is source for r in inner):
            source.begin(due)
        # The archive's checksum costs a whole read, so it is used only where there is no other.
        elif record.crc and (not inner or any(r.nbytes and not r.crc for r in inner)):
            try:
                _check(record, source)
            except CorruptError as error:
                self.damaged(error)
                lose_unchecked(inner, error)
        return contents

    def _unpacked(self, record: Record) -> tuple[Source, Record]:
        """The content where it can be read in any order, and the record by which to check that."""
        source = record.as_source()
        if record.is_stored:
            return source, record
        packed, source = source, self.spool(self._pieces(source), source.name)
        source.copy_of = packed
        crc = record.crc if source.size == record.nbytes else 0
        return source, Record(source, 0, source.size, record.name, crc)

    def _checked_content(self, record: Record) -> Source:
        source, record = self._unpacked(record)
        if record.crc:
            _check(record, source)
        return source

    def _pieces(self, source: Source) -> Iterator[bytes]:
        try:
            for offset in range(0, source.size, 1 << 16):
                yield source.peek(offset, 1 << 16)
        except TruncatedError as error:
            self.damaged(error)

    @abstractmethod
    def _read_folder(self, folder: Folder) -> Contents:
        """A file may turn out to be an archive."""

    def _choose(
        self, names: Mapping[str, object], read: Callable[[Self, str], Contents], file: str
    ) -> Contents:
        if self.member is not None and (found := _match(self.member, names)):
            inner = self._but(member=found[1])
            contents = read(inner, found[0])
            inner._check_member_taken(contents, file)
            return contents._replace(took_member=True)
        if len(names) == 1:
            return read(self, next(iter(names)))
        held = listing(list(names), 20)
        if self.member is not None:
            raise UsageError(f"no member {quoted(self.member)}; it holds {held}", file=file)
        if not self.is_thorough:
            advice = f"pick one with {option('member', 'NAME')}"
            folders = sorted({name.rpartition("/")[0] for name in names}, key=natural_order)
            are_numbered = all(any(map(str.isdigit, folder)) for folder in folders)
            if are_numbered and 1 < len(folders) < len(names):  # a run, with each step's files
                raise UsageError(
                    f"it holds {len(folders):,} checkpoints in folders ({listing(folders, 20)})",
                    advice=f"give the path of one, or {advice}, such as {quoted(next(iter(names)))}",
                    file=file,
                )
            if any("rank_0" in name for name in names):
                joined = either(python="as a list", command="as a quoted glob, with --join")
                advice = f"give the ranks of one run {joined}, or {advice}"
            raise UsageError(f"it holds {len(names)} checkpoints ({held}); {advice}", file=file)
        parts = {}
        for name in names:
            try:
                parts[name] = read(self, name)
            except Error as error:
                self.damaged(error)
        return several(parts)

    def _check_member_taken(self, contents: Contents, file: str) -> None:
        if self.member is not None and not contents.took_member:
            problem = f"no member {quoted(self.member)}: this is a single checkpoint"
            raise UsageError(problem, file=file)


def several(parts: Mapping[str, Contents]) -> Contents:
    trees = {name: part.tree for name, part in parts.items()}
    return Contents("several", trees).including(*parts.values())


def _check(record: Record, content: Source) -> None:
    with collector.Resumed():
        Reader().check(record)
    content.has_checksum = True


def _read_alone(
    kind: type[FileOpener],
    limits: Limits,
    verify: bool,
    work: Allowance,
    expansion: Allowance,
    source: Source,
) -> Contents:
    """It draws on the allowances of the checkpoint that it is a part of."""
    return kind(limits=limits, verify=verify)._but(work=work, expansion=expansion).unwrap(source)


def _next_save(source: Source, offset: int) -> int | None:
    if offset >= source.size:
        return None
    following = source.peek(offset, MOST_PADDING)
    for skipped in (0, len(following) - len(following.lstrip(b"\0\r\n "))):
        if table.identify(source.peek(offset + skipped, HEAD)):
            return offset + skipped
    return None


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
