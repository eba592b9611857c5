"""The page of `diff`: what was added, removed and reshaped, and what changed most."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Protocol

from ptfile import markup
from ptfile.markup import badge, cell, name_cell, number_cell, safe, section, tag_cell, text_cell
from ptfile.text import counted, quoted
from ptfile.trees.outline import brief

_LONGEST_BAR = 60  # pixels


class _Change(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def dtypes(self) -> tuple[str, str]: ...
    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]: ...
    @property
    def differing(self) -> int | None: ...
    @property
    def max_abs(self) -> float | None: ...
    @property
    def max_rel(self) -> float | None: ...
    @property
    def rel_norm(self) -> float | None: ...


class _Value(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def change(self) -> str: ...
    @property
    def a(self) -> object: ...
    @property
    def b(self) -> object: ...


class _Report(Protocol):
    @property
    def file(self) -> str: ...
    @property
    def other(self) -> str: ...
    @property
    def compared(self) -> int: ...
    @property
    def prefixes(self) -> tuple[str, str]: ...
    @property
    def added(self) -> Sequence[str]: ...
    @property
    def removed(self) -> Sequence[str]: ...
    @property
    def changed(self) -> Sequence[_Change]: ...
    @property
    def values(self) -> Sequence[_Value]: ...
    @property
    def unchanged(self) -> Sequence[str]: ...


def as_html(report: _Report) -> str:
    measured = [change for change in report.changed if change.differing is not None]
    unmeasured = [change for change in report.changed if change.differing is None]
    scale = max(filter(math.isfinite, map(_distance, measured)), default=0) or 1
    return markup.page(
        markup.sides(report.file, report.other),
        markup.line(f"{counted(report.compared, 'tensor')} compared {_verdicts(report)}"),
        *(
            markup.line(safe(f"The names in {side} were paired without {quoted(prefix)}."))
            for side, prefix in zip("AB", report.prefixes, strict=True)
            if prefix
        ),
        markup.names("removed, only in A", report.removed, field="removed", is_open=True),
        markup.names("added, only in B", report.added, field="added", is_open=True),
        section(
            f"<b>{len(unmeasured):,} changed in form</b>, with values not compared",
            ("<name", "<A", "<B", "<"),
            unmeasured,
            _form_cells,
            field="changed",
        ),
        section(
            f"<b>{len(measured):,} changed</b>",
            ("<name", "<dtype and shape", "differing", "max abs", "max rel", "rel norm", "<"),
            measured,
            partial(_change_cells, scale),
            field="changed",
            ranking=("most changed, by rel norm", lambda c: (_is_broken(c), _distance(c))),
        ),
        section(
            f"<b>{counted(len(report.values), 'other value')}</b>",
            ("<name", "<A", "<B"),
            report.values,
            _value_cells,
            field="values",
        ),
        markup.names("unchanged", report.unchanged, field="unchanged"),
    )


def _verdicts(report: _Report) -> str:
    found = [
        (len(report.changed), f"{len(report.changed):,} changed", markup.YELLOW),
        (len(report.removed), f"{len(report.removed):,} removed", markup.RED),
        (len(report.added), f"{len(report.added):,} added", markup.BLUE),
        (len(report.values), counted(len(report.values), "other value"), markup.YELLOW),
        (any(report.prefixes), "a prefix", markup.YELLOW),
    ]
    badges = [badge(text, colour) for count, text, colour in found if count]
    return " ".join(badges) or badge("no differences", markup.GREEN)


def _distance(change: _Change) -> float:
    distance = change.rel_norm or 0.0
    return math.inf if math.isnan(distance) else distance


def _is_broken(change: _Change) -> bool:
    """An infinite `rel_norm` alone may only mean that B is all zeros."""
    return not math.isfinite(change.max_abs or 0)


def _form_cells(change: _Change) -> Iterator[str]:
    sides = [d + markup.shape_text(s) for d, s in zip(change.dtypes, change.shapes, strict=True)]
    yield name_cell(change.name)
    yield from map(tag_cell, sides)
    yield text_cell("only one side has data" if sides[0] == sides[1] else "")


def _change_cells(scale: float, change: _Change) -> Iterator[str]:
    yield name_cell(change.name)
    yield tag_cell(" → ".join(dict.fromkeys(change.dtypes)) + markup.shape_text(change.shapes[1]))
    yield from map(number_cell, (change.differing, change.max_abs, change.max_rel, change.rel_norm))
    if _is_broken(change):
        yield cell(badge("not finite", markup.RED))
    elif change.differing and not change.max_abs:
        yield text_cell("the same values, stored as other integers")
    else:
        length = math.ceil(min(_distance(change) / scale, 1) * _LONGEST_BAR)
        yield cell(markup.chart([markup.block(length, 9)], _LONGEST_BAR, "rel norm"))


def _value_cells(value: _Value) -> Iterator[str]:
    yield name_cell(value.name)
    for side, absent_if in ((value.a, "added"), (value.b, "removed")):
        yield text_cell("(absent)" if value.change == absent_if else brief(side, 60))
