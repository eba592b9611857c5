"""Writing to a store, so that an object appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from ptfile.errors import Error, UsageError, warn
from ptfile.sources.base import Buffer
from ptfile.sources.locations import StorageOptions, display_name
from ptfile.sources.output import Output, target_exists
from ptfile.sources.remote.failures import read_only, retrying
from ptfile.sources.remote.schemes import store_for
from ptfile.sources.remote.stores import GoogleStore, S3Store
from ptfile.wording import option

if TYPE_CHECKING:
    from fsspec.spec import AbstractBufferedFile

LEAST_PART, MOST_PARTS = 8 << 20, 9000  # S3 takes 10,000 parts
GRACE_SECONDS, LONGEST_WAIT = 2, 60  # for a request that an interrupt left in flight
T = TypeVar("T")


class Upload(Output):
    """Object stores hold an upload back until it is committed. Others get a name to rename."""

    def __init__(self, url: str, options: StorageOptions, *, replace: bool = True) -> None:
        if url.startswith(("http://", "https://")):
            raise read_only(url)
        self._url, self._store = url, store_for(url, options)
        self._path = self._staging_path = self._store.path(url)
        if not self._store.commits_late:
            self._staging_path += f".{os.urandom(6).hex()}.tmp"
        self._file: AbstractBufferedFile = None
        self._replace, self._is_done, self._is_committed = replace, False, False
        self._name, self._busy = display_name(url), threading.Lock()
        self._is_exclusive = False  # the store itself will refuse to replace an object

    def _without_retry(self, step: Callable[[], T]) -> T:
        # The back ends retry by themselves, and a step that half happened cannot be repeated.
        def attempt() -> T:
            try:
                return step()
            except FileExistsError:
                if not self._is_exclusive:
                    raise
            raise target_exists(self._name)

        return retrying(attempt, self._url, attempts=1)

    def _shielded(self, step: Callable[[], object]) -> None:
        """Run a step on a thread, where no interrupt can part a request from its answer.

        Only the answer to the first one tells which upload `discard` has to abort.
        """
        if not self._store.commits_late:  # its connection may be tied to this thread
            step()
            return
        outcome: Future[object] = Future()

        def run() -> None:
            with self._busy:
                try:
                    outcome.set_result(None if self._is_done else step())
                except BaseException as error:
                    outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        while not wait([outcome], timeout=1).done:  # Windows interrupts no endless wait
            pass
        outcome.result()

    def _send(self, step: Callable[[], object]) -> None:
        self._without_retry(lambda: self._shielded(step))

    def _settle(self) -> None:
        """Wait for the step in flight; not for long, once the upload can be aborted without it."""
        for _ in range(LONGEST_WAIT // GRACE_SECONDS):
            if self._busy.acquire(timeout=GRACE_SECONDS):
                self._busy.release()
                return
            if getattr(self._file, "mpu", None) or getattr(self._file, "location", None):
                return

    def reserve(self, size: int) -> None:
        part = max(LEAST_PART, ((size // MOST_PARTS >> 20) + 1) << 20)
        how = {"block_size": part, "autocommit": False} if self._store.commits_late else {}
        if not self._replace and isinstance(self._store, GoogleStore):
            self._is_exclusive = self._is_taken() is None  # Google takes the condition only now
        mode = "xb" if self._is_exclusive else "wb"
        self._file = self._without_retry(
            lambda: self._store.fs.open(self._staging_path, mode, **how)
        )

    def write(self, data: Buffer) -> None:
        file, rest = self._file, memoryview(data).cast("B")
        # A full buffer is sent as one part, and R2 demands that all but the last have one size.
        while self._store.commits_late and len(rest) >= (
            room := file.blocksize - file.buffer.tell()
        ):
            self._send(partial(file.write, rest[:room]))
            rest = rest[room:]
        self._without_retry(partial(file.write, rest))

    def finish(self) -> None:
        self._send(self._file.close)

    def commit(self) -> None:
        self.finish()
        is_taken = False if self._replace or self._is_exclusive else self._is_taken()
        if is_taken:
            raise target_exists(self._name)
        if not self._replace and isinstance(self._store, S3Store):
            self._commit_if_absent()
        elif is_taken is None:
            raise self._cannot_tell()
        else:
            self._send(self._take_name)
        self._is_done = True
        self._store.fs.invalidate_cache()

    def _take_name(self) -> None:
        if self._store.commits_late:
            self._file.commit()
        else:
            self._store.rename(self._staging_path, self._path)
        self._is_committed = True

    def _is_taken(self) -> bool | None:
        return self._store.presence(self._url)

    def _cannot_tell(self) -> UsageError:
        advice = f"pass {option('force', True)} to write it regardless"
        return UsageError(f"the store does not say if the target exists; {advice}", file=self._name)

    def _commit_if_absent(self) -> None:
        # The mode is set this late so that it can be set back: not every server that speaks S3
        # takes the If-None-Match that s3fs sends for it.
        self._file.mode, self._is_exclusive = "xb", True
        try:
            self._shielded(self._take_name)
            return
        except Exception as error:
            failure, cause = error, str(error.__cause__)
        is_taken = isinstance(failure, FileExistsError) or "PreconditionFailed" in cause
        if is_taken or (presence := self._is_taken()):
            raise target_exists(self._name)
        if presence is False:
            self._file.mode = "wb"
        elif "NotImplemented" in cause:
            raise self._cannot_tell()
        self._send(self._take_name)

    def _remove(self) -> bool:
        """False if we have no right to."""
        try:
            with contextlib.suppress(FileNotFoundError):
                self._without_retry(lambda: self._store.fs.rm_file(self._path))
        except PermissionError:
            return False
        return True

    def vacate(self) -> None:
        # Moving an object aside would copy it, so there is no way back.
        is_taken = self._is_taken()
        if is_taken is not False and not self._remove() and is_taken:
            warn(f"{self._name} may not be deleted first, so old and new shards mix for a moment")

    def retract(self) -> None:
        self._settle()
        # What replaced an object is all that is left of either.
        if self._is_committed and not self._replace and not self._remove():
            warn(f"{self._name} was written and may not be deleted, so it stays")

    def discard(self) -> None:
        try:
            self._drop()
        except KeyboardInterrupt:  # it came while another failure was being cleaned up
            self._drop()
            raise

    def _drop(self) -> None:
        self._is_done = True
        if self._store.commits_late:
            self._settle()
            if self._file is not None and not self._is_committed:
                self._abort()
        elif not self._is_committed:
            with contextlib.suppress(Exception):
                self._file.close()
            with contextlib.suppress(Exception):
                self._store.fs.rm_file(self._staging_path)

    def _abort(self) -> None:
        self._file.closed = True  # or collecting it would send what is in its buffer
        try:
            self._without_retry(self._file.discard)
        except PermissionError:
            warn(f"{self._name}: its unfinished upload may not be aborted, so the store keeps it")
        except Error:
            pass  # the failure that led here is the one to report
