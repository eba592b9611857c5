"""The one way that work is spread over threads and progress is reported.

A job produces something on any thread; its consumer then runs alone, and in the jobs' order.
The thread that produced a result also consumes it, while it is still in that core's cache.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import copy_context
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias

from ptfile.errors import UsageError
from ptfile.wording import option

Progress: TypeAlias = Callable[[int, int], object]

BATCH_BYTES = 1 << 19  # smaller jobs go to a thread together
BATCH_JOBS = 512
HELD_BYTES = 80 << 20  # results that may wait for their turn
LARGE_JOB_THREADS = 2  # always the same ones, since malloc keeps what each thread has freed
REMOTE_THREADS = 12
PATIENCE_SECONDS = 3  # after Ctrl-C, for a thread that waits on a network
_STOPPED = Exception()


class Job(NamedTuple):
    size: int
    produce: Callable[[], object] | None
    consume: Callable[[Any], object] | None = None
    alone: bool = False  # it waits on a network, so it shares no batch
    is_large: bool = False  # it takes tens of megabytes, so few threads may run such jobs


def thread_count(threads: int | None, *, remote: bool = False) -> int:
    if threads is None:
        if remote:
            return REMOTE_THREADS
        affinity = getattr(os, "sched_getaffinity", None)
        return min(len(affinity(0)) if affinity else os.cpu_count() or 1, 8)
    if not isinstance(threads, int) or threads < 1:
        raise UsageError(f"{option('threads')} must be a whole number from 1 up, not {threads!r}")
    return threads


def run(
    jobs: Iterable[Job],
    threads: int,
    progress: Progress | None = None,
    total: int = 0,
    *,
    ordered: bool = True,
) -> None:
    """Run the jobs. The first exception stops the rest, and is raised once they have stopped."""
    batches = _batches(jobs)
    first = list(islice(batches, 2))
    workers = _WorkerThreads(chain(first, batches), progress, total, ordered)
    helper_count = threads - 1 if len(first) > 1 else 0
    # The context says how messages are worded, and a new thread does not inherit it.
    helpers = [
        threading.Thread(target=copy_context().run, args=(workers.help, rank), daemon=True)
        for rank in range(1, helper_count + 1)
    ]
    try:
        for helper in helpers:
            helper.start()
        workers.work(0)
        workers.wait()
        if workers.error is None:
            for helper in helpers:
                helper.join()
    except BaseException as error:  # Ctrl-C
        workers.fail(error)
        workers.wait()
    if workers.error is not None:
        try:
            raise workers.error
        finally:
            workers.error = _STOPPED  # its traceback holds `workers`: a cycle would keep files open
    if progress and (workers.done < total or not total):
        progress(total, total)


def _batches(jobs: Iterable[Job]) -> Iterator[tuple[list[Job], int]]:
    batch: list[Job] = []
    size = 0
    for job in jobs:
        batch.append(job)
        size += job.size
        if size >= BATCH_BYTES or len(batch) >= BATCH_JOBS or job.alone:
            yield batch, size
            batch, size = [], 0
    if batch:
        yield batch, size


class _WorkerThreads:
    def __init__(
        self,
        batches: Iterator[tuple[list[Job], int]],
        progress: Progress | None,
        total: int,
        ordered: bool,
    ) -> None:
        self._batches, self._progress, self._total = enumerate(batches), progress, total
        self._ordered = ordered
        self._passed_on: list[tuple[int, tuple[list[Job], int]]] = []
        self._taking, self._changed = threading.Lock(), threading.Condition()
        self._turn = self._held = self._helping = self.done = 0
        self.error: BaseException | None = None

    def fail(self, error: BaseException) -> None:
        with self._changed:
            if self.error is None or isinstance(error, KeyboardInterrupt):
                self.error = error
            self._changed.notify_all()

    def help(self, rank: int) -> None:
        with self._changed:
            self._helping += 1
        self.work(rank)
        with self._changed:
            self._helping -= 1
            self._changed.notify_all()

    def wait(self) -> None:
        """For the helpers, since the caller may free what they are using."""
        timeout = PATIENCE_SECONDS if isinstance(self.error, KeyboardInterrupt) else None
        with self._changed:
            self._changed.wait_for(lambda: not self._helping, timeout)

    def work(self, rank: int) -> None:
        try:
            while self.error is None and self._step(rank):
                pass
        except BaseException as error:
            self.fail(error)

    def _step(self, rank: int) -> bool:
        with self._taking:
            taken = self._passed_on.pop() if self._passed_on else next(self._batches, None)
            if taken is None:
                return False
            ticket, (batch, size) = taken
            declines = rank >= LARGE_JOB_THREADS and any(job.is_large for job in batch)
            if declines:
                self._passed_on.append(taken)
            elif self._ordered:
                with self._changed:
                    while self._held and self._held + size > HELD_BYTES and self.error is None:
                        self._changed.wait()
                    self._held += size
        if declines:
            with self._changed:
                self._changed.wait_for(lambda: self._turn > ticket or self.error is not None)
            return True
        results = [job.produce() if job.produce else None for job in batch]
        if self._ordered:
            with self._changed:
                while self._turn != ticket and self.error is None:
                    self._changed.wait()
            if self.error is not None:
                return False
            for job, result in zip(batch, results, strict=True):
                if job.consume:
                    job.consume(result)
        results.clear()
        with self._changed:
            self._turn += 1
            self._held -= size
            self.done += size
            if self._progress and self._total:
                self._progress(min(self.done, self._total), self._total)
            self._changed.notify_all()
        return True


def interleaved(series: Iterable[Iterable[Job]]) -> Iterator[Job]:
    """Put several series side by side for an unordered run. Each is still consumed in its order.

    A free thread goes on with a series that no other is on, or begins the next. Once all are
    begun, it produces ahead in a busy one. No job may be `is_large`, as those can be passed over.
    """
    waiting = iter(series)
    # Each series, with the end of its last job.
    begun: deque[tuple[Iterator[Job], threading.Event | None]] = deque()
    while True:
        idle = next((each for each in begun if each[1] is None or each[1].is_set()), None)
        if idle is None and (fresh := next(waiting, None)) is not None:
            begun.append((iter(fresh), None))
            continue
        if not begun:
            return
        jobs, before = chosen = idle or begun[0]
        begun.remove(chosen)
        if job := next(jobs, None):
            done = threading.Event()
            begun.append((jobs, done))
            # Alone, or a failure earlier in its batch would leave the next one waiting for ever.
            yield Job(job.size, partial(_in_turn, job, before, done), alone=True)


def _in_turn(job: Job, before: threading.Event | None, done: threading.Event) -> None:
    try:
        result = job.produce() if job.produce else None
        if before:
            before.wait()
        if job.consume:
            job.consume(result)
    finally:
        done.set()
