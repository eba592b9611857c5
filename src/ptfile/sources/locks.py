"""A lock on a local folder, so that two runs never write into it at the same time."""

from __future__ import annotations

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ptfile.errors import warn

LOCK_FILE = ".ptfile.lock"
RETRY_SECONDS = 0.05


@contextmanager
def lock_folder(folder: str) -> Iterator[None]:
    """Hold a folder's lock, and wait for it if need be. The system frees that of a killed run."""
    path = os.path.join(folder, LOCK_FILE)
    if (descriptor := _try_lock(path)) is None:
        warn(f"{folder}: waiting for another run, which is writing into it")
    while descriptor is None:
        time.sleep(RETRY_SECONDS)
        descriptor = _try_lock(path)
    try:
        yield
    finally:
        if sys.platform == "win32":  # which removes no open file, and so none that is locked
            os.close(descriptor)
        with suppress(OSError):
            os.unlink(path)
        if sys.platform != "win32":
            os.close(descriptor)


def _try_lock(path: str) -> int | None:
    """Open and lock the file. Return None if another run has it, or has just removed it."""
    os.makedirs(os.path.dirname(path), exist_ok=True)  # a run that fails takes its new folder away
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):
            return descriptor
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.EACCES, errno.ENOENT):
            return descriptor  # this file system has no locks
    os.close(descriptor)
    return None
