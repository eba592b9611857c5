"""The report of `match`, and its HTML page."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Literal, TypeAlias

from ptfile import markup
from ptfile.markup import badge, cell, name_cell, number_cell, section, tag_cell, text_cell
from ptfile.operations.match.derivations import Status
from ptfile.operations.match.rules import MOST_NAMES, Rule, format_percent
from ptfile.reports import Report
from ptfile.text import counted, shape_text

By: TypeAlias = Literal["values", "names"]
# A status that needs a look; its colour, what to say of it, and the heading of its sources.
_FINDINGS = (
    ("mismatched", markup.RED, ": the shapes differ", "in A"),
    ("unexplained", markup.RED, "", "nearest in A"),
    ("ambiguous", markup.YELLOW, ": check these before you rely on the map", "taken from"),
)


@dataclass(frozen=True, slots=True)
class Origin:
    """Where one tensor of B comes from.

    `status` is "exact", "lossy" or, by names, "named". An "ambiguous" tensor could as well come
    from `rivals`, in which a remark has brackets. A tensor that is "unexplained", or by names
    "mismatched" in shape, is not made: its `sources` are only the nearest. `error` is the norm of
    the difference over that of B's tensor.
    """

    name: str
    status: Status
    sources: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]  # of the sources, and last of the tensor itself
    error: float | None
    rivals: tuple[str, ...]


@dataclass(frozen=True)
class MatchReport(Report):
    """How B is made from A; `ok` if all of B is explained, and nothing is guessed.

    No rule reads A's `unused` tensors. Those that are `assumed` held one value, and the map is for
    checkpoints in which they hold the same. B's `constants` are its graph's own, and need no origin.
    With `needs_densify`, the map reads weights that A stores quantized.
    """

    other: str
    by: By
    rules: tuple[Rule, ...]
    tensors: tuple[Origin, ...]
    unexplained: tuple[str, ...]
    unused: tuple[str, ...]
    constants: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()
    needs_densify: bool = False

    @property
    def ok(self) -> bool:
        return not self.unexplained and all(each.status != "ambiguous" for each in self.tensors)

    def _repr_html_(self) -> str:
        return _render_page(self)


def _render_page(report: MatchReport) -> str:
    """Render the rules, the tensors that need a look, and last the explained tensors."""
    badges, findings = [], []
    for status, colour, remark, heading in _FINDINGS:
        if origins := [origin for origin in report.tensors if origin.status == status]:
            badges.append(badge(f"{len(origins):,} {status}", colour))
            rest = [origin for origin in origins if not is_stray_scalar(origin)]
            title = f"<b>{len(rest):,} {status}</b>{remark}"
            findings.append(_render_origins(title, heading, rest, is_open=True))
    scalars = [origin.name for origin in report.tensors if is_stray_scalar(origin)]
    explained = len(report.tensors) - len(report.unexplained)
    summary = f"{explained:,} of B's {counted(len(report.tensors), 'tensor')} explained by "
    verdicts = " ".join(badges) or badge("all explained", markup.GREEN)
    sure = [origin for origin in report.tensors if origin.status in ("exact", "lossy", "named")]
    return markup.page(
        markup.sides(report.file, report.other),
        markup.line(f"{markup.safe(summary + report.by)} {verdicts}"),
        section(
            f"<b>{counted(len(report.rules), 'rule')}</b>",
            ("<from A", "<to B", "<how", "times", "error"),
            report.rules,
            _render_rule,
            field="rules",
            ranking=("most used", lambda rule: rule.count),
        ),
        *findings,
        markup.names("unexplained, of one element each", scalars, field="unexplained"),
        markup.names("of A's not used", report.unused, field="unused"),
        markup.names("of those must keep their one value", report.assumed, field="assumed"),
        markup.names("constants of B's graph", report.constants, field="constants"),
        _render_origins(f"<b>{len(sure):,} explained</b>", "made from", sure, is_open=False),
    )


def is_stray_scalar(origin: Origin) -> bool:
    """Whether a tensor is an unexplained single element, of which there may be hundreds."""
    return origin.status == "unexplained" and prod(origin.shapes[-1]) == 1 and not origin.sources


def _render_origins(title: str, heading: str, origins: list[Origin], *, is_open: bool) -> str:
    """Render a table of tensors and their sources, without the columns that would be empty."""
    has_sources = any(origin.sources for origin in origins)
    has_errors = any(origin.error for origin in origins)
    has_rivals = any(origin.rivals for origin in origins)
    columns = ["<in B", "<shape"]
    columns += [f"<{heading}", "<shape"] if has_sources else []
    columns += ["error"] if has_errors else []
    columns += ["<could be"] if has_rivals else []

    def cells(origin: Origin) -> Iterator[str]:
        *of_sources, own = origin.shapes
        yield name_cell(origin.name)
        yield tag_cell(shape_text(own))
        if has_sources:
            yield _render_names(origin.sources)
            yield tag_cell(*map(shape_text, of_sources[:MOST_NAMES]))
        if has_errors:
            yield _render_error(origin.error)
        if has_rivals:
            yield _render_names(origin.rivals)

    ranking = ("largest", lambda origin: prod(origin.shapes[-1]))
    return section(
        title, columns, origins, cells, field="tensors", ranking=ranking, is_open=is_open
    )


def _render_rule(rule: Rule) -> Iterator[str]:
    yield from map(_render_names, (rule.sources, rule.targets))
    yield from (text_cell(rule.how), number_cell(rule.count), _render_error(rule.error))


def _render_names(names: tuple[str, ...]) -> str:
    more = [f"and {len(names) - MOST_NAMES:,} more"] if len(names) > MOST_NAMES else []
    return name_cell(*names[:MOST_NAMES], *more)


def _render_error(error: float | None) -> str:
    return cell(format_percent(error) if error else markup.dim("-"))
