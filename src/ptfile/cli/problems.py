"""A report's problems as lines, with a flood of like ones summed up."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ptfile.reports import Problem
from ptfile.text import counted, listing

MOST_ALIKE = 5
_PARTICULARS = r"'[^']*'|\b[0-9a-f]{8}\b|\d[\d,]*"


def problem_lines(problems: Sequence[Problem], file: str) -> Iterator[str]:
    groups: dict[tuple[str, str], list[Problem]] = {}
    for problem in problems:
        wording = re.sub(_PARTICULARS, "", problem.message).rpartition(": ")[2]
        groups.setdefault((problem.kind, wording), []).append(problem)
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
