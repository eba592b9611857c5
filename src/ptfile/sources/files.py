"""Local files. A descriptor is held, so a file that is replaced keeps reading as it was.

A file that is rewritten in place does not, so each read is checked. Only a checkpoint of very many
files gives descriptors back; such a file is also checked when reopened.
"""

from __future__ import annotations

import io
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import repeat
from typing import TYPE_CHECKING
from weakref import ref

from ptfile.errors import CorruptError, TruncatedError
from ptfile.sources.base import Buffer, MemorySource, Source
from ptfile.sources.windows import open_replaceable

if TYPE_CHECKING:
    from mmap import mmap

MOST_OPEN_FILES = 48  # in a checkpoint's pool; macOS gives a process 256
MOST_SPARE_DESCRIPTORS = 512  # `select` takes no descriptor above 1,023
RESERVED_DESCRIPTORS = 640  # of the process's limit, for the pools and for the caller
SPOOL_IN_MEMORY = 1 << 20
_CHANGED = "the file has changed since it was opened; open it again"


def reads_by_position() -> bool:
    return hasattr(os, "preadv") and hasattr(os, "pread")  # Windows has neither


def check_not_rewritten(file: io.FileIO, size: int, modified_ns: int, name: str) -> None:
    """Call it after a read: a writer changes the time before it changes the bytes."""
    # Not the change time, which a rename, a link or a chmod moves too.
    status = os.fstat(file.fileno())
    if status.st_size < size:
        raise TruncatedError("the file was truncated while open", file=name)
    if status.st_size != size or status.st_mtime_ns != modified_ns:
        raise CorruptError(_CHANGED, file=name)


def _get_descriptor_limit() -> int:
    """Return how many files the process may open, or 0 if there is no such limit, as on Windows."""
    try:
        return max(os.sysconf("SC_OPEN_MAX"), 0)
    except (AttributeError, ValueError):
        return 0


def _is_spare(file: io.FileIO) -> bool:
    """Whether the process has so few files open that this one can stay open, outside any pool.

    A new descriptor gets the lowest free number, so that number counts the ones in use.
    """
    unreserved = _get_descriptor_limit() - RESERVED_DESCRIPTORS
    return file.fileno() < min(unreserved, MOST_SPARE_DESCRIPTORS)


class DescriptorPool:
    """The files of one checkpoint that hold a descriptor, oldest first."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._holders: deque[ref[FileSource]] = deque()

    def admit(self, source: FileSource) -> None:
        with self.lock:
            for _ in range(len(self._holders) + 1 - MOST_OPEN_FILES):
                oldest = self._holders.popleft()
                if (holder := oldest()) and holder._readers:
                    self._holders.append(oldest)
                elif holder:
                    holder._release()
            self._holders.append(ref(source))


_shared_pool: ContextVar[DescriptorPool | None] = ContextVar("shared_pool", default=None)


def choose_pool() -> DescriptorPool:
    return _shared_pool.get() or DescriptorPool()


@contextmanager
def share_descriptors() -> Iterator[None]:
    """Give all the checkpoints that this thread opens meanwhile one pool, as if they were one."""
    token = _shared_pool.set(DescriptorPool())
    try:
        yield
    finally:
        _shared_pool.reset(token)


class FileSource(Source):
    reopens = True
    fingerprint: tuple[int, int, int]
    _file: io.FileIO | None = None

    def __init__(self, path: str, pool: DescriptorPool | None = None) -> None:
        self.name, self._path = path, os.path.abspath(path)
        self._adopt(open_replaceable(path), pool)

    def _adopt(self, file: io.FileIO, pool: DescriptorPool | None) -> None:
        self._file, self._pool, self._readers = file, pool, 0
        self._lock = pool.lock if pool else threading.RLock()
        self.fingerprint = _fingerprint(file)
        self.size = self.fingerprint[0]
        if pool and not _is_spare(file):
            pool.admit(self)

    def _acquire(self) -> io.FileIO:
        with self._lock:
            self.require(0)
            if self._file is None:
                self._file = _open_unchanged(self._path, self.fingerprint)
                if self._pool and not _is_spare(self._file):
                    self._pool.admit(self)
            self._readers += 1
            return self._file

    def _done(self) -> None:
        with self._lock:
            self._readers -= 1
            if self.closed:
                self._release()

    def _release(self) -> None:
        # Closing under a reader would let it read whichever file gets the number next.
        if self._file is not None and not self._readers:
            self._file.close()
            self._file = None

    def _check(self, file: io.FileIO) -> None:
        check_not_rewritten(file, self.size, self.fingerprint[1], self.name)

    def _fill(self, offset: int, view: memoryview) -> None:
        file = self._acquire()
        try:
            while len(view):
                if reads_by_position():
                    count = os.preadv(file.fileno(), [view[: 1 << 30]], offset)
                else:
                    with self._lock:
                        file.seek(offset)
                        count = file.readinto(view[: 1 << 30]) or 0
                if not count:
                    raise TruncatedError("the file was truncated while open", file=self.name)
                offset, view = offset + count, view[count:]
            self._check(file)
        finally:
            self._done()

    def _get(self, offset: int, length: int) -> bytes:
        if reads_by_position() and length < 1 << 30:
            file = self._acquire()
            try:
                data = os.pread(file.fileno(), length, offset)
                self._check(file)
            finally:
                self._done()
            if len(data) == length:
                return data
        return super()._get(offset, length)

    def read_many(self, offsets: range, length: int) -> bytes:
        if reads_by_position():
            file = self._acquire()
            try:
                data = b"".join(map(os.pread, repeat(file.fileno()), repeat(length), offsets))
                self._check(file)
            finally:
                self._done()
            if len(data) == len(offsets) * length:
                return data
        return super().read_many(offsets, length)

    def expect_many_reads(self) -> None:
        with self._lock, suppress(OSError):
            if self._file is not None and hasattr(os, "posix_fadvise"):  # widens the read-ahead
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)

    def map(self) -> mmap | None:
        from mmap import ACCESS_COPY, mmap

        file = self._acquire()
        try:
            self._check(file)
            return mmap(file.fileno(), self.size, access=ACCESS_COPY)
        except (OSError, ValueError):
            return None
        finally:
            self._done()

    def close(self) -> None:
        with self._lock:
            super().close()
            self._release()

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()

    def __reduce__(self) -> tuple[object, ...]:
        return _reopen, (self._path, self.name, self.fingerprint)


class SpooledSource(FileSource):
    """A temporary file of our own, which vanishes when it is closed. Threads may share it."""

    reopens = False

    def __init__(self, name: str = "") -> None:
        import tempfile

        self._folder = tempfile.gettempdir()
        self.name = name or self._folder
        with tempfile.TemporaryFile() as file:
            self._adopt(io.FileIO(os.dup(file.fileno()), "r+"), None)

    def expect(self, size: int) -> None:
        """Have the file system find room for so many bytes now, which makes writing them faster."""
        if self._file is not None and hasattr(os, "posix_fallocate"):
            with suppress(OSError):
                os.posix_fallocate(self._file.fileno(), 0, size)

    def reserve(self, length: int) -> int:
        """Where `length` bytes may be written."""
        with self._lock:
            self.size += length
            return self.size - length

    def write(self, offset: int, data: Buffer) -> None:
        from ptfile.sources.output import write_fully

        file = self._acquire()
        try:
            with self._lock:
                file.seek(offset)
                write_fully(file, data)
        except OSError as error:
            advice = "a temporary copy is made in this folder; set TMPDIR to use another"
            raise OSError(error.errno, f"{error.strerror} ({advice})", self._folder) from None
        finally:
            self._done()

    def append(self, data: Buffer) -> int:
        offset = self.reserve(len(data))
        self.write(offset, data)
        return offset

    def _check(self, file: io.FileIO) -> None:
        """Nobody else can write to it."""

    def is_original(self) -> bool:
        return False


def spool(pieces: Iterable[bytes], name: str) -> Source:
    """Make a stream seekable. All but a small one goes to a temporary file."""
    pieces, head = iter(pieces), bytearray()
    for piece in pieces:
        head += piece
        if len(head) > SPOOL_IN_MEMORY:
            break
    else:
        return MemorySource(head, name, embedded=True)
    copy = SpooledSource(name)
    copy.append(head)
    for piece in pieces:
        copy.append(piece)
    return copy


def most_mappings() -> int:
    """Each mapping holds a descriptor for as long as its arrays live."""
    return _get_descriptor_limit() // 4 or 1024


def _fingerprint(file: io.FileIO) -> tuple[int, int, int]:
    # No device number: it differs between machines that mount the same file.
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns, status.st_ino


def _open_unchanged(path: str, fingerprint: tuple[int, int, int]) -> io.FileIO:
    file = open_replaceable(path)
    if _fingerprint(file) != fingerprint:
        file.close()
        raise CorruptError(_CHANGED, file=path)
    return file


def _reopen(path: str, name: str, fingerprint: tuple[int, int, int]) -> FileSource:
    source = FileSource.__new__(FileSource)
    source.name, source._path = name, path
    source._adopt(_open_unchanged(path, fingerprint), None)
    # Thousands of tensors may arrive one by one; each holds a descriptor only once it is read.
    source._release()
    source._pool = _REOPENED
    source._lock = _REOPENED.lock
    return source


_REOPENED = DescriptorPool()
