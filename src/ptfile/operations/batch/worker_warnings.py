"""Carries the warnings of a task from the process that runs it to the one that asked for it."""

from __future__ import annotations

import os
import pickle
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TextIO

from ptfile.errors import FileWarning, warn

Sink = Callable[[Warning], object]

_TOKEN = os.urandom(8)  # process ids repeat from one machine to the next
_sink: ContextVar[tuple[int, Sink] | None] = ContextVar("sink", default=None)


def this_process() -> tuple[bytes, int]:
    return _TOKEN, os.getpid()


class _Hook:
    """`catch_warnings` is for a whole process, so tasks on a worker's threads share one."""

    def __init__(self) -> None:
        self._lock, self._tasks, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._tasks:
                self._undo.enter_context(warnings.catch_warnings())
                warnings.simplefilter("always", FileWarning)  # the asker's filters decide
                self._show_here, warnings.showwarning = warnings.showwarning, self._show
            self._tasks += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._tasks -= 1
            if not self._tasks:
                self._undo.close()

    def _show(
        self,
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        if sink := _current_sink():
            sink(_portable(message))
        else:
            self._show_here(message, category, filename, lineno, file, line)


_HOOK = _Hook()


def _current_sink() -> Sink | None:
    found = _sink.get()
    return found[1] if found and found[0] == os.getpid() else None  # a fork inherits it


def _portable(message: Warning | str) -> Warning:
    try:
        copy = pickle.loads(pickle.dumps(message))
    except Exception:
        copy = None
    return copy if isinstance(copy, Warning) else UserWarning(str(message))


@contextmanager
def diverted(sink: Sink) -> Iterator[None]:
    """Give this task's warnings to `sink`, unless they have a way to the asker already."""
    token = _sink.set((os.getpid(), _current_sink() or sink))
    try:
        with _HOOK:
            yield
    finally:
        _sink.reset(token)


def reissue(warning: Warning) -> None:
    if type(warning) is FileWarning:
        warn(str(warning))
    else:
        warnings.warn(warning, stacklevel=2)
