"""`Reader`: reads ranges of records and checks a record's checksum once they cover it.

The pieces may come from any thread in any order, since CRCs of neighbours can be combined.
A digest cannot: it follows the pieces that come in order, and `finish` reads what it has missed.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Any, TypeVar

from zlib_ng.zlib_ng import crc32, crc32_combine

from ptfile.errors import ChecksumError, CorruptError, Error
from ptfile.sources import jobs
from ptfile.sources.base import Buffer, Source
from ptfile.sources.digests import Digest, EarlyPieces, Hashing
from ptfile.sources.jobs import Job
from ptfile.sources.records import FRAME_SLACK, Record

LOCAL_PIECE = 2 << 20  # one huge page, and still in the cache when its CRC is taken
REMOTE_PIECE = 8 << 20
SMALL_RECORD = 64 << 10  # below this, a second copy costs less than two system calls
LOCAL_GAP, REMOTE_GAP = 4 << 10, 64 << 10  # unwanted bytes that are cheaper than another read
SHORTEST_STRIP = 512  # bytes that repay a system call of their own
MOST_WAITING_PIECES = 256
LONGEST_HEADER = 30 + 0xFFFF
TINY_RECORD = 16 << 10  # reading these is mostly Python's work, which a second thread only slows
MOST_EACH = 2  # a box across a boundary needs the value before it and the one after
T = TypeVar("T")
# By process, since a fork may copy a lock that is held.
_finishing: dict[tuple[int, Record], threading.Lock] = {}


def piece_size(record: Record) -> int:
    return REMOTE_PIECE if record.source.remote else LOCAL_PIECE


def reads_apart(length: int, gap: int) -> bool:
    """Whether evenly spaced ranges of a local file are read one by one, without their gaps."""
    return gap > 2 * LOCAL_GAP or (length >= SHORTEST_STRIP and 2 * gap >= length)


def threads_for(records: Iterable[Record], threads: int | None) -> int:
    return jobs.thread_count(threads, remote=any(record.source.remote for record in records))


class _Coverage:
    """The CRC of a record's first `upto` bytes, and the later pieces that wait to be joined."""

    __slots__ = ("crc", "upto", "waiting")

    def __init__(self) -> None:
        self.upto = self.crc = 0
        self.waiting: dict[int, tuple[int, int]] = {}

    def add(self, start: int, length: int, crc: int) -> None:
        if start >= self.upto:
            self.waiting[start] = (length, crc)
        while self.upto in self.waiting:
            length, crc = self.waiting.pop(self.upto)
            self.crc = crc32_combine(self.crc, crc, length)
            self.upto += length


class Reader:
    """The reads of one operation.

    With `threads`, one large range is itself split over threads. With `check` off, none is checked.
    """

    def __init__(
        self,
        threads: int | None = 1,
        *,
        check: bool = True,
        most_waiting: int = MOST_WAITING_PIECES,
    ) -> None:
        self._threads, self.checks, self._most_waiting = threads, check, most_waiting
        self.kept: PassCache | None = None  # in a pass, which goes on to read what follows
        self._coverage: dict[Record, _Coverage] = {}
        self._hashings: dict[Record, Hashing] = {}
        self._early = EarlyPieces()
        self._lock, self._scattering = threading.Lock(), threading.Lock()

    def _locate(self, record: Record) -> tuple[Source, int]:
        return record.locate()

    def read(self, record: Record, start: int, length: int) -> bytes:
        source, base = self._locate(record)
        try:
            data = source.read(base + start, length)
        except Error as error:
            raise record.blame(error) from None
        self._add_to_checksum(record, start, data)
        return data

    def begin(self, record: Record) -> None:
        """From now on it is `unfinished`, until all of it is checked."""
        if record.crc and self.checks:
            self._coverage.setdefault(record, _Coverage())
        elif record.digest and self.checks:
            self._hashing(record, record.digest)

    def read_scattered(self, record: Record, starts: range, length: int) -> bytes:
        """Many short ranges, joined. They leave gaps, so the checksum is left to `finish`."""
        source, base = self._locate(record)
        self.begin(record)
        try:
            # Two threads that both make a call every microsecond do little but pass the GIL.
            with nullcontext() if source.remote else self._scattering:
                return source.read_many(
                    range(base + starts.start, base + starts.stop, starts.step), length
                )
        except Error as error:
            raise record.blame(error) from None

    def read_all(self, record: Record) -> bytes:
        return self.read(record, 0, record.nbytes)

    def read_into(self, record: Record, start: int, view: memoryview) -> None:
        if len(view) > 2 * piece_size(record):
            threads = threads_for([record], self._threads)
            jobs.run(self.range_jobs(record, start, len(view), view), threads, ordered=False)
        else:
            self._fill(record, start, view)

    def _fill(self, record: Record, start: int, view: memoryview) -> None:
        self._fill_unchecked(record, start, view)
        self._add_to_checksum(record, start, view)

    def _fill_unchecked(self, record: Record, start: int, view: memoryview) -> None:
        source, base = self._locate(record)
        try:
            source.read_into(base + start, view)
        except Error as error:
            raise record.blame(error) from None

    def _hashing(self, record: Record, digest: Digest) -> Hashing:
        with self._lock:
            if record not in self._hashings:
                self._hashings[record] = Hashing(digest)
            return self._hashings[record]

    def _add_to_digest(self, record: Record, digest: Digest, start: int, data: Buffer) -> None:
        if len(data) == record.nbytes and record not in self._hashings:
            record.check_digest(digest.of(data))
            return
        hashing, room = self._hashing(record, digest), jobs.REMOTE_THREADS * piece_size(record)
        if hashing.add(start, data, self._early, room) and hashing.upto == record.nbytes:
            record.check_digest(hashing.hexdigest())

    def _add_to_checksum(self, record: Record, start: int, data: Buffer) -> None:
        if not (record.crc and self.checks):
            if record.digest and self.checks:
                self._add_to_digest(record, record.digest, start, data)
            return
        if len(data) == record.nbytes:
            if (found := crc32(data)) != record.crc:
                raise record.mismatch(found)
            with self._lock:
                if record in self._coverage:
                    self._coverage[record].upto = record.nbytes
            return
        with self._lock:
            coverage = self._coverage.get(record)
            if coverage is None:
                coverage = self._coverage[record] = _Coverage()
        if (checked := coverage.upto - start) > 0:  # as when its first values had a look before
            start, data = start + checked, memoryview(data)[checked:]
        if not len(data):
            return
        if start > coverage.upto and len(coverage.waiting) >= self._most_waiting:
            return
        found = crc32(data)
        with self._lock:
            was = coverage.upto
            coverage.add(start, len(data), found)
            if was < coverage.upto == record.nbytes and coverage.crc != record.crc:
                raise record.mismatch(coverage.crc)

    def unfinished(self) -> list[Record]:
        """The records of which only a part has been checked."""
        begun: dict[Record, _Coverage | Hashing] = {**self._coverage, **self._hashings}
        return [record for record, seen in begun.items() if seen.upto < record.nbytes]

    def finish(self, record: Record, threads: int = 1) -> None:
        """Read whatever of the record has not been checked yet, and check it.

        The record keeps the verdict, so all the views of a storage cost one check, on any threads.
        """
        seen = self._coverage.get(record) or self._hashings.get(record)
        if seen is None or seen.upto == record.nbytes:
            return
        key = os.getpid(), record
        with _finishing.setdefault(key, threading.Lock()):
            try:
                if record.verdict is None:
                    self._read_rest(record, seen, threads)
                    record.verdict = True
            except ChecksumError as error:
                record.verdict = error._again()
            finally:
                _finishing.pop(key, None)
        if isinstance(record.verdict, ChecksumError):
            raise record.verdict._again()

    def finish_all(self, threads: int | None = None) -> None:
        """Check the rest of each record of which a part was read."""
        for record in self.unfinished():
            self.finish(record, threads_for([record], threads))

    def _read_rest(self, record: Record, seen: _Coverage | Hashing, threads: int) -> None:
        waiting = seen.waiting if isinstance(seen, _Coverage) else {}
        if threads > 1 and record.is_at_hand():  # reading again is faster than many short gaps
            waiting.clear()
        with self._lock:
            stops = [*sorted(waiting), record.nbytes]
        has_room = isinstance(seen, _Coverage) and 2 * len(stops) <= self._most_waiting
        for stop in stops:
            if threads > 1 and has_room and stop - seen.upto > piece_size(record):
                gap = self.range_jobs(record, seen.upto, stop - seen.upto, None)
                jobs.run(gap, threads, ordered=False)
            while (start := seen.upto) < stop:
                self.read(record, start, min(piece_size(record), stop - start))

    def check(self, record: Record) -> None:
        """Read a whole record for its checksum alone."""
        if record.has_own_checksum:
            jobs.run(self.range_jobs(record, 0, record.nbytes, None), 1)

    def range_jobs(
        self, record: Record, start: int, length: int, view: memoryview | None
    ) -> Iterator[Job]:
        """Jobs that read a range into `view`, or into nothing."""
        step = piece_size(record)

        def read_piece(at: int) -> None:
            if view is None:
                self.read(record, start + at, min(step, length - at))
            else:
                self._fill(record, start + at, view[at : at + step])

        def read_in_order() -> None:
            for at in range(0, max(length, 1), step):
                read_piece(at)

        is_hashed = self.checks and record.digest is not None
        is_sequential = not record.is_stored or record.source.sequential
        if length <= step or is_sequential or (is_hashed and view is None):
            yield Job(length, read_in_order, alone=record.source.remote)
        elif is_hashed and view is not None:
            yield from self._fill_then_hash(record, start, view)
        else:
            for at in range(0, length, step):
                yield Job(min(step, length - at), partial(read_piece, at))

    def _fill_then_hash(self, record: Record, start: int, view: memoryview) -> Iterator[Job]:
        """The pieces are read side by side, and the job that ends last hashes them all."""
        step = piece_size(record)
        places, ended = range(0, len(view), step), count(1)

        def fill_piece(at: int) -> None:
            self._fill_unchecked(record, start + at, view[at : at + step])
            with self._lock:
                is_last = next(ended) == len(places)
            if is_last:
                self._add_to_checksum(record, start, view)

        return (Job(min(step, len(view) - at), partial(fill_piece, at)) for at in places)

    def neighbour_jobs(
        self,
        records: Iterable[Record],
        deliver: Callable[[Record, bytes, int], object] | None,
        failed: Callable[[Record, Error], object] | None = None,
    ) -> Iterator[Job]:
        """Jobs that read small records whole, with one read for each run of neighbours.

        `deliver(record, block, offset)` gets each checked record's place in what was read.
        """

        def read(source: Source, runs: list[list[Record]]) -> None:
            for run in runs:
                self._read_run(source, run, deliver, failed)

        by_source: dict[Source, list[Record]] = {}
        for record in records:
            by_source.setdefault(record.source, []).append(record)
        for source, members in by_source.items():
            members.sort(key=attrgetter("position"))
            runs = list(_runs(members, source.remote))
            size = sum([record.nbytes for record in members])
            if not source.remote and size < TINY_RECORD * len(members):
                yield Job(size, partial(read, source, runs))
            else:
                for run in runs:
                    size = sum([record.nbytes for record in run])
                    yield Job(size, partial(read, source, [run]), alone=source.remote)

    def _read_run(
        self,
        source: Source,
        run: list[Record],
        deliver: Callable[[Record, bytes, int], object] | None,
        failed: Callable[[Record, Error], object] | None,
    ) -> None:
        begin, last = run[0].position, run[-1]
        slack = last.header_size() + FRAME_SLACK if last.has_header else 0
        try:
            block = source.peek(begin, last.position - begin + last.nbytes + slack)
        except CorruptError:  # each is then read alone, and blamed by name
            block = b""
        view, size, check = memoryview(block), len(block), self.checks
        surely_held = size - LONGEST_HEADER
        for record in run:
            try:
                at, nbytes = record.position - begin, record.nbytes
                held = at <= surely_held or at + record.header_size() <= size
                if held:
                    at += record.skip_header(block, at)
                if not held or (stop := at + nbytes) > size:
                    data, at = self.read_all(record), 0
                else:
                    data = block
                    if check and record.crc:
                        if (found := crc32(view[at:stop])) != record.crc:
                            raise record.mismatch(found)
                    elif check and record.digest:
                        record.check_digest(record.digest.of(view[at:stop]))
            except Error as error:
                if failed is None:
                    raise record.blame(error) from None
                failed(record, record.blame(error))
            else:
                if deliver:
                    deliver(record, data, at)


def is_small(record: Record) -> bool:
    """Whether a record is best read together with its neighbours."""
    most = REMOTE_PIECE // 2 if record.source.remote else SMALL_RECORD
    return record.nbytes <= most and record.is_stored


def _runs(records: list[Record], remote: bool) -> Iterator[list[Record]]:
    gap, most = (REMOTE_GAP, REMOTE_PIECE // 2) if remote else (LOCAL_GAP, LOCAL_PIECE // 2)
    run: list[Record] = []
    begin = end = 0
    for record in records:
        if run and (record.position - end > gap or end - begin > most):
            yield run
            run = []
        if not run:
            begin = record.position
        run.append(record)
        end = record.position + record.nbytes
    if run:
        yield run


class PassCache:
    """What a pass holds on to while it is on one tensor, since many boxes need it.

    It keeps the last `MOST_EACH` values that were made for each owner, and cannot know what a
    slower thread still needs. So a tensor with more values than that says `_wants_boxes_in_order`,
    or else they may be made twice.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._owners: dict[object, tuple[threading.Lock, dict[object, Any]]] = {}

    def __len__(self) -> int:
        return len(self._owners)

    def get(self, owner: object, key: object, make: Callable[[], T]) -> T:
        with self._lock:
            making, values = self._owners.setdefault(owner, (threading.Lock(), {}))
        with making:
            if key not in values:
                if len(values) == MOST_EACH:
                    del values[next(iter(values))]
                values[key] = make()
            value: T = values[key]
            return value

    def drop(self, owners: Iterable[object]) -> None:
        with self._lock:
            for owner in owners:
                self._owners.pop(owner, None)
