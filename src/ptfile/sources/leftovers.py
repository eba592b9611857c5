"""Marks a run's temporary files as its own, and removes those of runs that were killed.

The names of a run's temporary files in a folder end in its mark, and it holds the lock file
`.ptfile.MARK.lock` beside them. A lock file that can be locked is therefore a dead run's.
"""

from __future__ import annotations

import os
import re
import threading
import time
import weakref
from binascii import crc32
from contextlib import suppress

from ptfile.errors import warn
from ptfile.sources.locks import Lock, try_lock
from ptfile.text import listing

ASIDE, FORMER = ".tmp", ".old"  # a new file before it has its name, and the file that it replaces
QUIET_SECONDS = 3600  # for another machine's files, since not every network shares its locks
MANY_FILES = 1000  # a folder with more is looked through once in a process, not for each new file
_MACHINE = os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "")
_OWN_MACHINE = f".{crc32(os.fsencode(_MACHINE)):08x}"
_LOCK_NAME = re.compile(r"\.ptfile(\.[0-9a-f]{16})\.lock")

_in_use: weakref.WeakValueDictionary[object, HiddenFiles] = weakref.WeakValueDictionary()
_large_folders: set[str] = set()


class HiddenFiles:
    """One run's temporary files in one folder. They are safe while this object is referred to."""

    def __init__(self, folder: str) -> None:
        self.mark = _OWN_MACHINE + os.urandom(4).hex()
        self._lock_path = os.path.join(folder, f".ptfile{self.mark}.lock")
        self._lock: Lock | None = None

    def claim(self) -> str:
        """Take the lock, as must be done before a file gets a name with the mark. Return the mark."""
        while self._lock is None:  # another run may remove the lock file before it is locked
            if lock := try_lock(self._lock_path):
                weakref.finalize(self, _release, lock, os.getpid())
                self._lock = lock
        return self.mark


def _release(lock: Lock, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        lock.release()


def hidden_files_in(folder: str) -> HiddenFiles:
    """Clear a folder of dead runs' files, unless this thread is already writing there.

    The files of one set share the result, and so one descriptor.
    """
    key = os.getpid(), threading.get_ident(), folder
    if (hidden := _in_use.get(key)) is None:
        with suppress(OSError):
            _remove_leftovers(folder)
        hidden = _in_use[key] = HiddenFiles(folder)
    return hidden


def _remove_leftovers(folder: str) -> None:
    names = [] if folder in _large_folders else os.listdir(folder)
    if len(names) > MANY_FILES:
        _large_folders.add(folder)
    for found in filter(None, map(_LOCK_NAME.fullmatch, names)):
        with suppress(OSError):  # it may be another user's
            if lock := try_lock(os.path.join(folder, found[0])):
                is_settled = False
                try:
                    is_settled = lock.is_enforced and _remove_marked(folder, found[1])
                finally:
                    if is_settled:
                        lock.release()
                    else:
                        os.close(lock.descriptor)


def _remove_marked(folder: str, mark: str) -> bool:
    """Remove the files of a run whose lock is free. Return False if it may yet be alive."""
    import shutil

    marked = [each for each in os.scandir(folder) if os.path.splitext(each.name)[0].endswith(mark)]
    files = [each for each in marked if each.name.endswith((ASIDE, FORMER))]
    written = max((each.stat(follow_symlinks=False).st_mtime for each in marked), default=0)
    if not mark.startswith(_OWN_MACHINE) and time.time() - written < QUIET_SECONDS:
        return False
    if len({os.path.splitext(file.name)[1] for file in files}) > 1:
        warn(
            f"{folder}: a run was killed while it replaced files here, so its old ({FORMER}) and new "
            f"({ASIDE}) ones may be the only copies, and stay: {listing(sorted(f.name for f in files))}"
        )
        return True
    for file in files:
        (shutil.rmtree if file.is_dir(follow_symlinks=False) else os.unlink)(file.path)
    return True
