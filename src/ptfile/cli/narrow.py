"""Fits text and tables to the width of a terminal, without breaking a name or a command.

Output that is piped never comes here.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

Measure = Callable[[str], int]

# A word, with the spaces before it. A command to copy, a flag with its value and a quoted name
# each count as one.
_WORD = re.compile(
    r"(?:^ *|(?<=run:) )(?:ptfile|pip) .*"
    r"| *(?:--accept |`[^`]{0,200}`|(?<!\w)'[^']{0,200}'(?!\w)|\[[\d, ]{0,60}\]|[^ ])+"
)


def wrap(text: str, width: int, measure: Measure, *, by_clause: bool = False) -> str:
    """Break a line between words, and indent the rest. `by_clause` also breaks at semicolons."""
    indent = " " * (len(text) - len(text.lstrip(" ")) + 2)
    lines, used, is_clause_end = [""], 0, False
    for word in _WORD.findall(text):
        if used and (is_clause_end or used + measure(word) > width):
            lines.append("")
            word, used = indent + word.lstrip(" "), 0
        lines[-1] += word
        used += measure(word)
        is_clause_end = by_clause and word.endswith(";")
    return "\n".join(lines)


class Fit(NamedTuple):
    """What a table gives up, so that each of its rows takes one line."""

    hidden: Sequence[int] = ()  # columns
    prefix: str = ""  # of the names, for which `mark` stands
    mark: str = ""

    def apply(self, row: Sequence[str]) -> list[str]:
        name, *rest = (cell for index, cell in enumerate(row) if index not in self.hidden)
        if self.prefix and name.startswith(self.prefix):
            name = self.mark + name.removeprefix(self.prefix)
        return [name, *rest]


def choose_fit(
    rows: Sequence[Sequence[str]], optional: Sequence[int], width: int, measure: Measure, mark: str
) -> Fit:
    """Hide the `optional` columns, one by one. If that is not enough, shorten the names too."""

    def find_too_long(fit: Fit) -> list[str]:
        return [row[0] for row in rows if measure(" ".join(filter(None, fit.apply(row)))) > width]

    if not (too_long := find_too_long(Fit())):
        return Fit()
    fits = [
        Fit(optional[:count], prefix, mark)
        for prefix in ("", _find_shared_prefix(too_long))
        for count in range(len(optional) + 1)
    ]
    return min(fits, key=lambda fit: len(find_too_long(fit)))


def _find_shared_prefix(names: Sequence[str]) -> str:
    """Find the leading steps that the names share, up to a layer's number or their last two steps."""
    steps = os.path.commonprefix([name.split(".")[:-2] for name in names])  # noqa: RUF071
    end = next((index for index, step in enumerate(steps) if step.isdigit()), len(steps))
    return "".join(f"{step}." for step in steps[:end])


def place_cells(
    rows: Sequence[Sequence[str]], sides: Sequence[str], width: int, measure: Measure
) -> Iterator[list[str]]:
    """Give, for each row, the space that goes before each of its cells.

    A long name pushes its own row's cells to the right. If they would pass the edge even with
    single spaces between them, they go below the name.
    """
    widths = [max(map(measure, column)) for column in zip(*rows, strict=True)]
    gap = 2 if sum(widths) + 2 * len(widths[1:]) <= width else 1
    widths[0] = max(min(widths[0], width - sum(widths[1:]) - gap * len(widths[1:])), 2)
    for row in rows:
        is_split = measure(" ".join(filter(None, row))) > width
        spaces, used, start = [""], 0 if is_split else measure(row[0]), widths[0] + gap
        for cell, room, side in zip(row[1:], widths[1:], sides[1:], strict=True):
            wanted = start + (room - measure(cell) if side == ">" else 0)
            spaces.append(" " * max(wanted - used, 1) if cell else "")
            used += len(spaces[-1]) + measure(cell)
            start += room + gap
        if is_split and any(row[1:]):
            spaces[1] = "\n" + spaces[1]
        yield spaces
