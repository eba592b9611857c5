"""The pieces of HTML that the notebook views share.

Text enters a page only through `safe`, or through a function here that calls it. A page has inline
styles alone, since Jupyter strips <style> and <svg> from an untrusted notebook. Text keeps the
theme's colour, and tints are translucent, so that one page suits light and dark.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import Any, TypeVar

from ptfile.text import printable

OPEN_ROWS, MOST_ROWS, WIDEST_TEXT = 25, 250, 200
RED, YELLOW, GREEN, BLUE = "240,70,70", "235,170,0", "50,175,90", "60,140,230"
Row = TypeVar("Row")


def safe(text: str) -> str:
    """A long name keeps both ends, since its neighbours often differ only in the last."""
    text, half = printable(text), WIDEST_TEXT // 2
    return escape(text if len(text) <= WIDEST_TEXT else f"{text[:half]}...{text[3 - half :]}")


def dim(text: str) -> str:
    return f'<span style="opacity:0.7">{safe(text)}</span>'


def badge(text: str, colour: str) -> str:
    style = f"background-color:rgba({colour},0.3);padding:1px 6px;border-radius:4px"
    return f'<span style="{style};white-space:nowrap">{safe(text)}</span>'


def line(html: str) -> str:
    return f'<div style="margin:4px 0;overflow-wrap:break-word">{html}</div>'


def details(summary: str, body: str, *, is_open: bool) -> str:
    top = f'<summary style="cursor:pointer;display:list-item">{summary}</summary>'
    return f"<details{' open' if is_open else ''}>{top}{body}</details>"


def page(*parts: str) -> str:
    """The classes keep MathJax 2 and 3 from typesetting a name that has dollars in it."""
    style = "font-size:13px;line-height:1.5;text-align:left"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{"".join(parts)}</div>'


def file_name(path: str) -> str:
    """The folder recedes, since that of a download can fill two lines."""
    start = max(path.rstrip("/").rfind("/"), path.rfind("\\")) + 1
    return f"{dim(path[:start])}<b>{safe(path[start:])}</b>"


def sides(a: str, b: str) -> str:
    return line(f"A: {file_name(a)}<br>B: {file_name(b)}")


def name_cell(*lines: str) -> str:
    style = "text-align:left;font-family:monospace;word-break:break-all;min-width:16em"
    return f'<td style="{style};padding:2px 8px">{"<br>".join(map(safe, lines))}</td>'


def text_cell(text: str) -> str:
    return f'<td style="text-align:left;padding:2px 8px">{safe(text)}</td>'


def tag_cell(*tags: str) -> str:
    """For dtypes and shapes, which read badly when they wrap."""
    style = "text-align:left;white-space:nowrap;opacity:0.7;padding:2px 8px"
    return f'<td style="{style}">{"<br>".join(map(safe, tags))}</td>'


def cell(html: str) -> str:
    return f'<td style="white-space:nowrap;padding:2px 8px">{html}</td>'


def number_cell(value: float | None) -> str:
    if value is None:
        return cell(dim("-"))
    if isinstance(value, int):
        return cell(f"{value:,}")
    return cell(f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}")


def block(width: int, height: int) -> str:
    """A border, since a browser prints no backgrounds."""
    return f'<i style="display:inline-block;width:{width}px;border-top:{height}px solid"></i>'


def chart(blocks: Iterable[str], width: int, hint: str = "") -> str:
    style = f"display:inline-block;width:{width}px;text-align:left;color:rgb({BLUE})"
    style += f";line-height:0;border-bottom:1px solid rgba({BLUE},0.35)"
    return f'<span style="{style}" title="{safe(hint)}">{"".join(blocks)}</span>'


def section(
    title: str,
    columns: Sequence[str],
    rows: Sequence[Row],
    cells: Callable[[Row], Iterable[str]],
    *,
    field: str,
    ranking: tuple[str, Callable[[Row], Any]] | None = None,
    is_open: bool = True,
) -> str:
    """A table, with more rows folded below it, and a note of those that are left out.

    Args:
        title: HTML.
        columns: The headings. One that starts with "<" is aligned left.
        rows: Those that are shown keep this order.
        cells: The HTML of a row's cells.
        field: Of the report, where all the rows are.
        ranking: Words for the rows that matter most, and a key that is largest for them.
        is_open: Whether the table shows before a click.
    """
    if not rows:
        return ""
    order = list(range(len(rows)))
    if ranking:
        order.sort(key=lambda index: ranking[1](rows[index]), reverse=True)

    def table(indexes: list[int]) -> str:
        return _table(columns, ("".join(cells(rows[index])) for index in sorted(indexes)))

    body = table(order[:OPEN_ROWS])
    if folded := order[OPEN_ROWS:MOST_ROWS]:
        if ranking:
            body = line(dim(f"the {OPEN_ROWS} {ranking[0]}:")) + body
        body += details(f"the next {len(folded):,}", table(folded), is_open=False)
    if left_out := len(order[MOST_ROWS:]):
        body += line(dim(f"{left_out:,} more are left out; the report's .{field} has them all"))
    return line(details(title, f'<div style="margin-left:1.1em">{body}</div>', is_open=is_open))


def names(title: str, found: Sequence[str], *, field: str, is_open: bool = False) -> str:
    """A section of nothing but names."""
    heading = f"<b>{len(found):,} {safe(title)}</b>"
    return section(heading, (), found, lambda name: [name_cell(name)], field=field, is_open=is_open)


def _table(columns: Sequence[str], rows: Iterable[str]) -> str:
    headings = "".join(
        f'<th style="text-align:{"left" if name.startswith("<") else "right"};padding:2px 8px;'
        f'white-space:nowrap">{safe(name.removeprefix("<"))}</th>'
        for name in columns
    )
    head = f"<thead><tr>{headings}</tr></thead>" if columns else ""
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    style = "margin:2px 0 6px;border-collapse:collapse;text-align:right;font-size:12px"
    table = f'<table style="{style}">{head}<tbody>{body}</tbody></table>'
    return f'<div style="overflow-x:auto">{table}</div>'
