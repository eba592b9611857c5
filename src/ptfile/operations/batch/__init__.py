"""`batch`: one operation over many checkpoints, on any `concurrent.futures.Executor`."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import closing, nullcontext
from dataclasses import dataclass
from importlib import import_module
from queue import Empty, SimpleQueue
from typing import Any

from ptfile.errors import Error, UsageError
from ptfile.operations.batch import worker_warnings
from ptfile.reports import Problem, Report, problem_of
from ptfile.sources.locations import AnySource, display_name

BY_NAME = ("verify", "scan", "info", "stats", "hash")
WAKE_SECONDS = 0.2
Outcome = tuple[Any, list[Warning]]


@dataclass(frozen=True)
class Failure(Report):
    """Stands for the result of a source on which the operation raised."""

    problems: tuple[Problem, ...]

    @property
    def ok(self) -> bool:
        return False


def batch(
    operation: Callable[..., Any] | str,
    sources: Iterable[AnySource],
    executor: Executor | None = None,
    *,
    on_result: Callable[[Any], object] | None = None,
    **options: Any,
) -> list[Any]:
    """Call `operation(source, **options)` for each source. An exception never stops the rest.

    Warnings from other processes are issued here, just before their source's result.

    Args:
        operation: A function, or one of "verify", "scan", "info", "stats" and "hash".
        sources: The checkpoints.
        executor: Any `concurrent.futures.Executor`; by default all runs here, in order.
        on_result: Called with each result as it finishes.
        options: Passed on to `operation`. An iterator is made a list, so that each source gets all
            of it.

    Returns:
        Each source's result, in order; a `Failure` for one that raised.

    Raises:
        UsageError: `operation` cannot be called, or `sources` is a single checkpoint.

    Example:
        >>> [report.ok for report in ptfile.batch("verify", ["last.ckpt", "missing.pt"])]
        [True, False]
    """
    if isinstance(operation, str) and operation in BY_NAME:
        operation = getattr(import_module(f"ptfile.operations.{operation}"), operation)
    if not callable(operation):
        raise UsageError(f"operation must be callable, or one of {', '.join(BY_NAME)}")
    if isinstance(sources, str | bytes | os.PathLike):
        raise UsageError("sources must be a list of checkpoints, not a single one")
    listed, results = list(sources), {}
    options = {name: _make_reusable(value) for name, value in options.items()}

    def finish(index: int, result: Any) -> None:
        results[index] = result
        if on_result:
            on_result(result)

    if executor is None:
        for index, source in enumerate(listed):
            finish(index, _attempt(operation, source, options))
    else:
        with closing(_run_on_executor(operation, listed, options, executor)) as finished:
            for index, result in finished:
                finish(index, result)
    return [results[index] for index in range(len(listed))]


def _make_reusable(value: object) -> object:
    """Turn an iterator into a list. A file is an iterator too, but is not given for its lines."""
    is_file = hasattr(value, "read") or hasattr(value, "write")
    return list(value) if isinstance(value, Iterator) and not is_file else value


def _run_on_executor(
    operation: Callable[..., Any],
    sources: list[AnySource],
    options: dict[str, Any],
    executor: Executor,
) -> Generator[tuple[int, Any], None, None]:
    """Run the operation on the executor, and yield each source's position and result when done."""
    futures: dict[Future[Outcome], int] = {}
    # Not `as_completed`, which waits for ever for a future that a shutdown has cancelled.
    done: SimpleQueue[Future[Outcome]] = SimpleQueue()
    try:
        for index, source in enumerate(sources):
            try:
                future = executor.submit(
                    _run_in_worker, operation, source, options, worker_warnings.this_process()
                )
            except BrokenExecutor as error:
                yield index, _failure(source, error)
            else:
                futures[future] = index
                future.add_done_callback(done.put)
        while futures:
            try:
                future = done.get(timeout=WAKE_SECONDS)  # on Windows, Ctrl-C ends no wait
            except Empty:
                continue
            index = futures.pop(future)
            yield index, _result_of(future, sources[index])
    finally:
        for future in futures:
            future.cancel()


def _run_in_worker(
    operation: Callable[..., Any], source: AnySource, options: dict[str, Any], asker: object
) -> Outcome:
    issued: list[Warning] = []
    with (
        nullcontext()
        if asker == worker_warnings.this_process()
        else worker_warnings.diverted(issued.append)
    ):
        return _attempt(operation, source, options), issued


def _result_of(future: Future[Outcome], source: AnySource) -> Any:
    if future.cancelled():
        return _failure(source, CancelledError("the executor dropped it before it was finished"))
    if error := future.exception():  # a worker died, for one
        return _failure(source, error)
    result, issued = future.result()
    try:
        for warning in issued:
            worker_warnings.reissue(warning)
    except Warning as warning:  # the caller's filters make it an error
        return _failure(source, warning)
    return result


def _attempt(operation: Callable[..., Any], source: AnySource, options: dict[str, Any]) -> Any:
    try:
        return operation(source, **options)
    except Exception as error:
        return _failure(source, error)


def _failure(source: AnySource, error: BaseException) -> Failure:
    problem = problem_of(error)
    if not isinstance(error, Error):
        detail = error.strerror if isinstance(error, OSError) and error.strerror else repr(error)
        place = getattr(error, "filename", None) or display_name(source)
        problem = Problem(problem.kind, f"{place}: {detail}")
    return Failure(display_name(source), (problem,))
