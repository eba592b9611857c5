"""A report's problems as lines, with a flood of like ones summed up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ptfile.reports import Problem
from ptfile.text import counted, listing

MOST_ALIKE = 5


def problem_lines(problems: Sequence[Problem], file: str) -> Iterator[str]:
    """Make the lines. Problems are alike in their kind, their advice, and in affecting tensors."""
    groups: dict[tuple[str, str, bool], list[Problem]] = {}
    for problem in problems:
        groups.setdefault((problem.kind, problem.advice, bool(problem.tensors)), []).append(problem)
    for group in groups.values():
        shown = group if len(group) <= MOST_ALIKE else group[:2]
        for problem in shown:
            yield problem.message.removeprefix(file + ": ")
            others = problem.tensors[1:]
            yield from (f"  also {name}" for name in others[:MOST_ALIKE])
            if more := others[MOST_ALIKE:]:
                yield f"  and {counted(len(more), 'more tensor')}; --json names them all"
        if rest := group[len(shown) :]:
            names = [name for problem in rest for name in problem.tensors]
            where = f", in {listing(names, 3)}" if names else ""
            yield f"and {len(rest):,} more like these{where}; --json lists them all"
