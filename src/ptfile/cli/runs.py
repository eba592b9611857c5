"""Runs a command over many files: here, in local processes, or on a Dask cluster."""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from ptfile.cli import terminal
from ptfile.errors import Error, UsageError, warn
from ptfile.operations.batch import Failure, batch
from ptfile.operations.batch.model_files import find_parts
from ptfile.operations.batch.search import SearchResult, Wanted, is_model, search
from ptfile.reports import Problem, Report
from ptfile.sources.locations import display_name
from ptfile.sources.places import matches
from ptfile.text import counted, listing
from ptfile.wording import as_command


class Run:
    """One command's run over many files. It takes its own options out of `options`.

    The others go on to the operation.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self.as_json, self._join, self._recursive, self._jobs, self._scheduler = (
            options.pop(name) for name in ("as_json", "join", "recursive", "jobs", "scheduler")
        )
        if self._jobs > 1 and self._scheduler:
            raise UsageError("give --jobs or --scheduler, not both")
        if self._join and self._recursive:
            raise UsageError("give --join or --recursive, not both")
        self._outcomes: Counter[str] = Counter()
        self._skipped: list[str] = []
        self._optional: set[str] = set()
        self._advised: set[str] = set()
        self._gaps: dict[str, Problem] = {}
        self._lost_parts: list[Report] = []
        self.joined: dict[str, str] = {}  # the glob behind each report's `file`, with --join

    def sources(
        self,
        arguments: tuple[str, ...],
        wanted: Wanted = is_model,
        *,
        whole: bool = False,
        with_parts: bool = False,
        may_skip: bool = False,
    ) -> list[Any]:
        """Expand the arguments' globs, and with --recursive find the files that are `wanted`.

        With `whole`, a missing shard is a problem, and `with_parts` a lost part or index.
        `may_skip` passes over other frameworks' files beside torch's that cannot be read here.
        """
        storage, found = self._options["storage_options"], list[Any]()
        find = partial(search, options=storage, wanted=wanted, whole=whole, with_parts=with_parts)
        named: set[str] = set()
        for argument in arguments:
            try:
                paths = [self.reachable(path) for path in matches(argument, storage)]
                named.update(paths)
                if self._recursive:
                    paths = [inner for path in paths for inner in self._take(find(path), may_skip)]
            except (Error, OSError) as error:
                if len(arguments) == 1:
                    raise
                terminal.error(str(error))
                self._outcomes["failed"] += 1
            else:
                found += [paths] if self._join else paths
                if self._join and len(paths) > 1:
                    self.joined[display_name(paths)] = display_name(argument)
        if self._join:
            return found
        parts = find_parts([path for path in found if path in named], storage)
        return [path for path in dict.fromkeys(found) if path not in parts]

    def _take(self, found: SearchResult, may_skip: bool) -> list[str]:
        self._skipped += found.skipped
        self._gaps |= found.gaps
        self._optional.update(found.optional if may_skip else ())
        self._lost_parts += found.lost_parts
        return found.paths

    def reachable(self, path: str) -> str:
        """Spell a path so that workers find it: a cluster's have their own working directories."""
        if path == "-" and (self._scheduler or self._jobs > 1):
            raise UsageError("standard input cannot be read with --jobs or --scheduler")
        return os.path.abspath(path) if self._scheduler and "://" not in path else path

    def each(
        self,
        operation: Callable[..., Any],
        sources: list[Any],
        show: Callable[[Any], None],
        *,
        bar: str = "",
        quiet: bool = False,
        in_order: bool = False,
        show_failure: Callable[[Failure], None] | None = None,
    ) -> int:
        """Print each result as it comes, or `in_order`, and return the exit status.

        With `quiet`, nothing is printed for a file that passes, nor for a run in which all do.
        """

        def finished(report: Any) -> None:
            if gap := self._gaps.get(report.file):
                report = replace(report, problems=(*report.problems, gap))
            if report.file in self._optional and _is_only_unreadable(report):
                warn(f"skipped {report.problems[0].message}")
                self._outcomes["skipped"] += 1
                return
            is_failure = isinstance(report, Failure)
            outcome = "skipped" if getattr(report, "skipped", False) else "ok"
            self._outcomes[
                "failed" if is_failure else outcome if report.ok else "with findings"
            ] += 1
            if quiet and report.ok:
                return
            if self.as_json:
                terminal.print_json(report.to_dict(), one_line=True)
            if is_failure:
                self._show_error(report.problems[0])
                if show_failure:
                    show_failure(report)
            elif not self.as_json:
                show(report)

        ordered = _InOrder(sources, finished)
        with self._executor() as executor:
            if executor is None and bar:
                operation = _with_bar(operation, bar)
            results = batch(
                partial(as_command, operation),
                sources,
                executor,
                on_result=ordered.arrive if in_order else finished,
                **self._options,
            )
        if in_order:
            ordered.finish(results)
        for report in self._lost_parts:
            finished(report)
        if self._outcomes["failed"]:
            status = terminal.FAILED
        else:
            status = terminal.FINDING if self._outcomes["with findings"] else terminal.FINE
        if not quiet or status != terminal.FINE:
            self._sum_up()
        return status

    def _show_error(self, problem: Problem) -> None:
        """Print a file's error. What this installation lacks is asked for only once."""
        is_repeated = problem._is_unreadable_here and problem.advice in self._advised
        self._advised.add(problem.advice)
        terminal.error(problem.without_advice if is_repeated else problem.message)

    def _sum_up(self) -> None:
        if skipped := list(dict.fromkeys(self._skipped)):
            terminal.note(f"skipped {counted(len(skipped), 'other file')}: {listing(skipped, 3)}")
        if (total := self._outcomes.total()) > 1:
            counts = ", ".join(f"{count:,} {name}" for name, count in self._outcomes.items())
            terminal.note(f"{counted(total, 'file')}: {counts}", "bold")

    def _executor(self) -> AbstractContextManager[Executor | None]:
        if self._scheduler:
            from ptfile.cli.cluster import Cluster

            return Cluster(self._scheduler)
        if self._jobs == 1:
            return nullcontext()
        from ptfile.cli.workers import Workers

        return Workers(self._jobs)


class _InOrder:
    """Holds each result back until those of the sources before it have been passed on."""

    def __init__(self, sources: list[Any], pass_on: Callable[[Any], None]) -> None:
        self._due, self._pass_on = deque(map(display_name, sources)), pass_on
        self._counts = Counter(self._due)
        self._arrived: dict[str, Any] = {}

    def arrive(self, report: Any) -> None:
        if self._counts[report.file] == 1:  # URLs are shown without their queries
            self._arrived[report.file] = report
        while self._due and self._due[0] in self._arrived:
            self._pass_on(self._arrived.pop(self._due.popleft()))

    def finish(self, results: list[Any]) -> None:
        """Pass on those that their names did not tell apart, and all after them."""
        for report in results[len(results) - len(self._due) :]:
            self._pass_on(report)


def _is_only_unreadable(report: Any) -> bool:
    """Whether all that is wrong with a file is that this installation cannot read it."""
    problems = getattr(report, "problems", ())
    if not problems or not all(each._is_unreadable_here for each in problems):
        return False
    if hasattr(report, "has_code") and any(each.kind == "LimitError" for each in problems):
        return False  # code could lie in what was not scanned
    return isinstance(report, Failure) or bool(replace(report, problems=()).ok)


def _with_bar(operation: Callable[..., Any], label: str) -> Callable[..., Any]:
    def run(source: Any, **options: Any) -> Any:
        with terminal.progress_bar(label) as progress:
            return operation(source, progress=progress, **options)

    return run
