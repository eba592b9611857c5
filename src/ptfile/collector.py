"""Pauses the cyclic garbage collector, which would rescan a growing tree hundreds of times."""

from __future__ import annotations

import gc
import threading

_lock = threading.Lock()


class CollectorPaused:
    """Calls may overlap across threads; the last to leave restores what the first one found."""

    _holders = 0
    _was_enabled = False

    def __enter__(self) -> None:
        with _lock:
            if not CollectorPaused._holders:
                CollectorPaused._was_enabled = gc.isenabled()
                gc.disable()
            CollectorPaused._holders += 1

    def __exit__(self, *exception: object) -> None:
        with _lock:
            CollectorPaused._holders -= 1
            if not CollectorPaused._holders and CollectorPaused._was_enabled:
                gc.enable()
