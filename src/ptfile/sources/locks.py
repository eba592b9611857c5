"""Locks on local files, which the system frees when their process is killed."""

from __future__ import annotations

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ptfile.errors import warn

LOCK_FILE = ".ptfile.lock"
RETRY_SECONDS = 0.05


class Lock(NamedTuple):
    """A lock file that this process has open."""

    path: str
    descriptor: int
    is_enforced: bool  # some file systems have no locks

    def release(self) -> None:
        """Remove the file, and let go of it."""
        if sys.platform == "win32":  # which removes no open file, and so none that is locked
            os.close(self.descriptor)
        with suppress(OSError):
            os.unlink(self.path)
        if sys.platform != "win32":
            os.close(self.descriptor)


@contextmanager
def lock_folder(folder: str) -> Iterator[None]:
    """Hold a folder's lock, so that two runs never write into it at once. Wait if need be."""

    def attempt() -> Lock | None:
        os.makedirs(folder, exist_ok=True)  # a run that fails takes its new folder away
        return try_lock(os.path.join(folder, LOCK_FILE))

    if (lock := attempt()) is None:
        warn(f"{folder}: waiting for another run, which is writing into it")
    while lock is None:
        time.sleep(RETRY_SECONDS)
        lock = attempt()
    try:
        yield
    finally:
        lock.release()


def try_lock(path: str) -> Lock | None:
    """Open and lock the file. Return None if another run has it, or has just removed it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):
            return Lock(path, descriptor, is_enforced=True)
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.EACCES, errno.ENOENT):
            return Lock(path, descriptor, is_enforced=False)
    os.close(descriptor)
    return None
