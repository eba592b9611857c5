"""Keeps Python from going over a growing tree again and again, as its garbage collector would."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

MANY_OBJECTS, MANY_TENSORS = 20_000, 5000
_lock = threading.Lock()
_builders: set[int] = set()  # the threads that are building a tree
_was_enabled = False


def _set_building(is_building: bool) -> bool:
    """Returns whether this thread was. The last to stop restores what the first one found."""
    global _was_enabled
    thread = threading.get_ident()
    with _lock:
        was_building = thread in _builders
        if is_building and not _builders:
            _was_enabled = gc.isenabled()
            gc.disable()
        if is_building:
            _builders.add(thread)
        elif was_building:
            _builders.remove(thread)
            if not _builders and _was_enabled:
                _age_new_objects()
                gc.enable()
    return was_building


def _forget_other_threads() -> None:
    """In a forked child, drop the builders that did not come along, and so will never stop."""
    were_building = bool(_builders)
    _builders.intersection_update({threading.get_ident()})
    if were_building and not _builders and _was_enabled:
        gc.enable()
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_forget_other_threads
    )


def _age_new_objects() -> None:
    """A large tree would be scanned once for each generation on its way to the oldest.

    Freezing and thawing puts it there in one step. A program that has frozen objects keeps them so.
    """
    if gc.get_count()[0] > MANY_OBJECTS and not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()


@contextmanager
def frozen(tensor_count: int) -> Iterator[None]:
    """Around a read of very many tensors, let the collector look only at objects that are newer."""
    is_worthwhile = tensor_count > MANY_TENSORS and not gc.get_freeze_count()
    try:
        if is_worthwhile:
            gc.freeze()
        yield
    finally:
        if is_worthwhile:
            gc.unfreeze()


def keep_hashes(empty: dict[Any, Any]) -> None:
    """For a dict that is about to take many strings, which it then does in half the time.

    CPython stores no hashes in a dict that has only ever had strings for keys. It fetches them from
    the strings at each collision and each time it grows, and those have long left the cache.
    """
    empty[None] = None
    del empty[None]


class Paused:
    """Around the building of a tree."""

    _is_building = True

    def __enter__(self) -> None:
        self._was_building = _set_building(self._is_building)

    def __exit__(self, *exception: object) -> None:
        _set_building(self._was_building)


class Resumed(Paused):
    """Around a long read in the middle of that."""

    _is_building = False
