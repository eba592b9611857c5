"""The processes of `--jobs`. Each has a thread here to itself, so its death concerns one task.

`ProcessPoolExecutor` fails every task when one worker dies, and takes at most 61 on Windows.
"""

from __future__ import annotations

import errno
import multiprocessing
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing import resource_tracker
from typing import TYPE_CHECKING, Any, TypeVar

from ptfile.operations.batch import worker_warnings
from ptfile.sources import interrupts

if TYPE_CHECKING:
    from multiprocessing.connection import _ConnectionBase

    Pipe = _ConnectionBase[Any, Any]

T = TypeVar("T")

MOST_STARTS = 3  # for one task, of workers that die before they take it
TAKEN, WARNED, RETURNED, RAISED = range(4)
# Not fork: fsspec's event loop, started by the search for files, would not survive it.
_CONTEXT = multiprocessing.get_context("spawn")


class Workers(Executor):
    """Shutting down interrupts the tasks that still run, and waits until they have cleaned up."""

    def __init__(self, count: int) -> None:
        self._threads, self._own = ThreadPoolExecutor(count), threading.local()
        self._started: list[_Worker] = []
        self._starting = threading.Lock()
        # Nothing is sent. The workers see it close, even if this process is killed.
        self._lifeline, self._held_end = _CONTEXT.Pipe(duplex=False)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return self._threads.submit(self._run, partial(fn, *args, **kwargs))

    def _run(self, task: Callable[[], T]) -> T:
        for _ in range(MOST_STARTS):
            worker = self._own.worker = getattr(self._own, "worker", None) or self._start()
            try:
                kind, value = worker.ask(task)
            except (EOFError, OSError):
                self._own.worker = None
                ending = worker.end()
                if worker.took_task:
                    break
            else:
                if kind == RAISED:
                    raise value
                result: T = value
                return result
        raise ChildProcessError(errno.ECHILD, f"the process that worked on it {ending}")

    def _start(self) -> _Worker:
        with self._starting:
            if self._held_end.closed:
                raise CancelledError
            self._started.append(_Worker(self._lifeline))
            return self._started[-1]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with interrupts.held():
            self._threads.shutdown(wait=False, cancel_futures=True)
            with self._starting:
                self._held_end.close()
            self._threads.shutdown()
            for worker in self._started:
                worker.end()
            self._lifeline.close()


class _Worker:
    def __init__(self, lifeline: Pipe) -> None:
        self.took_task = False
        self._pipe, far_end = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(far_end, lifeline))
        if sys.platform != "win32":
            # The worker inherits this thread's mask, so signals wait until it has its handlers.
            resource_tracker.ensure_running()  # or `start` would, which undoes the mask
            signal.pthread_sigmask(signal.SIG_BLOCK, interrupts.ENDING)
        with far_end:
            self._process.start()

    def ask(self, task: Callable[[], object]) -> tuple[int, Any]:
        self.took_task = False
        self._pipe.send(task)
        while True:
            kind, value = self._pipe.recv()
            if kind == TAKEN:
                self.took_task = True
            elif kind == WARNED:
                worker_warnings.reissue(value)
            else:
                return kind, value

    def end(self) -> str:
        """Wait for the process, and say how it ended."""
        self._pipe.close()
        self._process.join()
        status = self._process.exitcode or 0
        if status >= 0:
            return f"ended with status {status}"
        hint = ", perhaps for lack of memory" if status == -9 else ""
        return f"was killed by signal {-status}{hint}"


def _serve(pipe: Pipe, lifeline: Pipe) -> None:
    sending = threading.Lock()

    def send(kind: int, value: object = None) -> None:
        with sending, suppress(OSError):  # with nobody to hear, the lifeline ends the task
            pipe.send((kind, value))

    if sys.platform == "win32":
        stop = signal.SIGINT
    else:
        stop = signal.SIGUSR1  # the others may be ignored
    with suppress(KeyboardInterrupt, EOFError, OSError), interrupts.handled(stop):
        threading.Thread(target=_stop_when_closed, args=(lifeline, stop), daemon=True).start()
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, interrupts.ENDING)
        while not interrupts.received():
            task = pipe.recv()
            send(TAKEN)
            try:
                with worker_warnings.diverted(partial(send, WARNED)):
                    send(RETURNED, task())
            except Exception as error:
                send(RAISED, error)
    if number := interrupts.received():
        sys.exit(128 + number)


def _stop_when_closed(lifeline: Pipe, stop: signal.Signals) -> None:
    with suppress(EOFError, OSError):
        lifeline.recv_bytes()
    if sys.platform == "win32":
        signal.raise_signal(stop)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, stop)  # it wakes a blocked call
