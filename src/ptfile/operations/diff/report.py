"""The report of `diff`, and its HTML page."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from ptfile import markup
from ptfile.markup import badge, cell, name_cell, number_cell, safe, section, tag_cell, text_cell
from ptfile.reports import Report
from ptfile.text import counted, quoted, shape_text
from ptfile.trees.outline import brief

_LONGEST_BAR = 60  # pixels


@dataclass(frozen=True, slots=True)
class TensorDifference:
    """How one tensor differs. The numbers are None if the values cannot be compared.

    `max_rel` is relative to B, and `rel_norm` is the Euclidean norm of the difference over that of
    B. A NaN against a number counts as an infinite difference. Quantized tensors that stand for the
    same values differ by 0, in as many elements as their stored integers do.
    """

    name: str
    dtypes: tuple[str, str]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    differing: int | None
    max_abs: float | None
    max_rel: float | None
    rel_norm: float | None = None


@dataclass(frozen=True)
class ValueDifference:
    """A non-tensor value that is "added", "removed" or "changed". A side that lacks it has None."""

    name: str
    change: str
    a: Any
    b: Any


@dataclass(frozen=True)
class DiffReport(Report):
    """What differs between A, which is `file`, and B, which is `other`.

    `prefixes` were taken off the names of A and of B, to pair them; that too is a difference.
    `unchanged` are the tensors that are alike on both sides, if they were asked for.
    """

    other: str
    compared: int
    prefixes: tuple[str, str]
    added: tuple[str, ...]
    removed: tuple[str, ...]
    changed: tuple[TensorDifference, ...]
    values: tuple[ValueDifference, ...]
    unchanged: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not (self.added or self.removed or self.changed or self.values or any(self.prefixes))

    def _repr_html_(self) -> str:
        return _render_page(self)


def _render_page(report: DiffReport) -> str:
    """Render what was added, removed and reshaped, and what changed most."""
    measured = [change for change in report.changed if change.differing is not None]
    unmeasured = [change for change in report.changed if change.differing is None]
    scale = max(filter(math.isfinite, map(_get_distance, measured)), default=0) or 1
    return markup.page(
        markup.sides(report.file, report.other),
        markup.line(f"{counted(report.compared, 'tensor')} compared {_render_badges(report)}"),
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
            _render_unmeasured,
            field="changed",
        ),
        section(
            f"<b>{len(measured):,} changed</b>",
            ("<name", "<dtype and shape", "differing", "max abs", "max rel", "rel norm", "<"),
            measured,
            partial(_render_measured, scale),
            field="changed",
            ranking=("most changed, by rel norm", lambda c: (_is_broken(c), _get_distance(c))),
        ),
        section(
            f"<b>{counted(len(report.values), 'other value')}</b>",
            ("<name", "<A", "<B"),
            report.values,
            _render_value,
            field="values",
        ),
        markup.names("unchanged", report.unchanged, field="unchanged"),
    )


def _render_badges(report: DiffReport) -> str:
    found = [
        (len(report.changed), f"{len(report.changed):,} changed", markup.YELLOW),
        (len(report.removed), f"{len(report.removed):,} removed", markup.RED),
        (len(report.added), f"{len(report.added):,} added", markup.BLUE),
        (len(report.values), counted(len(report.values), "other value"), markup.YELLOW),
        (any(report.prefixes), "a prefix", markup.YELLOW),
    ]
    badges = [badge(text, colour) for count, text, colour in found if count]
    return " ".join(badges) or badge("no differences", markup.GREEN)


def _get_distance(change: TensorDifference) -> float:
    distance = change.rel_norm or 0.0
    return math.inf if math.isnan(distance) else distance


def _is_broken(change: TensorDifference) -> bool:
    """Whether a difference is not finite. An infinite `rel_norm` may only mean that B is zeros."""
    return not math.isfinite(change.max_abs or 0)


def _render_unmeasured(change: TensorDifference) -> Iterator[str]:
    sides = [d + shape_text(s) for d, s in zip(change.dtypes, change.shapes, strict=True)]
    yield name_cell(change.name)
    yield from map(tag_cell, sides)
    yield text_cell("only one side has data" if sides[0] == sides[1] else "")


def _render_measured(scale: float, change: TensorDifference) -> Iterator[str]:
    yield name_cell(change.name)
    yield tag_cell(" → ".join(dict.fromkeys(change.dtypes)) + shape_text(change.shapes[1]))
    yield from map(number_cell, (change.differing, change.max_abs, change.max_rel, change.rel_norm))
    if _is_broken(change):
        yield cell(badge("not finite", markup.RED))
    elif change.differing and not change.max_abs:
        yield text_cell("the same values, stored as other integers")
    else:
        length = math.ceil(min(_get_distance(change) / scale, 1) * _LONGEST_BAR)
        yield cell(markup.chart([markup.block(length, 9)], _LONGEST_BAR, "rel norm"))


def _render_value(value: ValueDifference) -> Iterator[str]:
    yield name_cell(value.name)
    for side, absent_if in ((value.a, "added"), (value.b, "removed")):
        yield text_cell("(absent)" if value.change == absent_if else brief(side, 60))
