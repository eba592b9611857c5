"""The page of `match`: what is not explained, and then the rules for the rest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Protocol

from ptfile import markup
from ptfile.markup import badge, cell, name_cell, number_cell, section, tag_cell, text_cell
from ptfile.operations.match.rules import MOST_NAMES, Rule, percent
from ptfile.text import counted

# A status that needs a look; its colour, what to say of it, and the heading of its sources.
_FINDINGS = (
    ("mismatched", markup.RED, ": the shapes differ", "in A"),
    ("unexplained", markup.RED, "", "nearest in A"),
    ("ambiguous", markup.YELLOW, ": check these before you rely on the map", "taken from"),
)


class _Origin(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def status(self) -> str: ...
    @property
    def sources(self) -> tuple[str, ...]: ...
    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]: ...
    @property
    def error(self) -> float | None: ...
    @property
    def rivals(self) -> tuple[str, ...]: ...


class _Report(Protocol):
    @property
    def file(self) -> str: ...
    @property
    def other(self) -> str: ...
    @property
    def by(self) -> str: ...
    @property
    def rules(self) -> Sequence[Rule]: ...
    @property
    def tensors(self) -> Sequence[_Origin]: ...
    @property
    def unexplained(self) -> Sequence[str]: ...
    @property
    def unused(self) -> Sequence[str]: ...


def as_html(report: _Report) -> str:
    badges, findings = [], []
    for status, colour, remark, heading in _FINDINGS:
        if origins := [origin for origin in report.tensors if origin.status == status]:
            badges.append(badge(f"{len(origins):,} {status}", colour))
            rest = [origin for origin in origins if not _is_trifle(origin)]
            title = f"<b>{len(rest):,} {status}</b>{remark}"
            findings.append(_origins(title, heading, rest, is_open=True))
    trifles = [origin.name for origin in report.tensors if _is_trifle(origin)]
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
            _rule_cells,
            field="rules",
            ranking=("most used", lambda rule: rule.count),
        ),
        *findings,
        markup.names("unexplained, of one element each", trifles, field="unexplained"),
        markup.names("of A's not used", report.unused, field="unused"),
        _origins(f"<b>{len(sure):,} explained</b>", "made from", sure, is_open=False),
    )


def _is_trifle(origin: _Origin) -> bool:
    """An exported graph has hundreds of such constants."""
    return origin.status == "unexplained" and prod(origin.shapes[-1]) == 1 and not origin.sources


def _origins(title: str, heading: str, origins: list[_Origin], *, is_open: bool) -> str:
    """A column that would be empty all the way down is left out."""
    has_sources = any(origin.sources for origin in origins)
    has_errors = any(origin.error for origin in origins)
    has_rivals = any(origin.rivals for origin in origins)
    columns = ["<in B", "<shape"]
    columns += [f"<{heading}", "<shape"] if has_sources else []
    columns += ["error"] if has_errors else []
    columns += ["<could be"] if has_rivals else []

    def cells(origin: _Origin) -> Iterator[str]:
        *of_sources, own = origin.shapes
        yield name_cell(origin.name)
        yield tag_cell(markup.shape_text(own))
        if has_sources:
            yield _names_cell(origin.sources)
            yield tag_cell(*map(markup.shape_text, of_sources[:MOST_NAMES]))
        if has_errors:
            yield _error_cell(origin.error)
        if has_rivals:
            yield _names_cell(origin.rivals)

    ranking = ("largest", lambda origin: prod(origin.shapes[-1]))
    return section(
        title, columns, origins, cells, field="tensors", ranking=ranking, is_open=is_open
    )


def _rule_cells(rule: Rule) -> Iterator[str]:
    yield from map(_names_cell, (rule.sources, rule.targets))
    yield from (text_cell(rule.how), number_cell(rule.count), _error_cell(rule.error))


def _names_cell(names: tuple[str, ...]) -> str:
    more = [f"and {len(names) - MOST_NAMES:,} more"] if len(names) > MOST_NAMES else []
    return name_cell(*names[:MOST_NAMES], *more)


def _error_cell(error: float | None) -> str:
    return cell(percent(error) if error else markup.dim("-"))
