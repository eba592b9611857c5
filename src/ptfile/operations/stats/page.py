"""The page of `stats`: a row and a histogram for each tensor, the non-finite ones first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Protocol

from ptfile import markup
from ptfile.markup import badge, cell, name_cell, number_cell, section
from ptfile.text import counted

_MEASURES = ("min", "max", "mean", "std", "norm")
_BAR_WIDTH, _TALLEST_BAR = 7, 16  # pixels


class _Tensor(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def size(self) -> int: ...
    @property
    def min(self) -> float | None: ...
    @property
    def max(self) -> float | None: ...
    @property
    def zeros(self) -> int: ...
    @property
    def nan(self) -> int: ...
    @property
    def inf(self) -> int: ...
    @property
    def histogram(self) -> tuple[int, ...]: ...


class _Report(Protocol):
    @property
    def file(self) -> str: ...
    @property
    def tensors(self) -> Sequence[_Tensor]: ...
    @property
    def skipped(self) -> Sequence[str]: ...
    @property
    def passed_over(self) -> Sequence[str]: ...


def as_html(report: _Report) -> str:
    broken = [tensor for tensor in report.tensors if tensor.nan or tensor.inf]
    finite = [tensor for tensor in report.tensors if not (tensor.nan or tensor.inf)]
    # Safetensors puts integers first, so counters would fill the screen.
    scalars, arrays = [t for t in finite if not t.shape], [t for t in finite if t.shape]
    verdicts = [
        badge(f"{count:,} with {title}", colour)
        for title, colour, count in (
            ("NaN", markup.RED, sum(1 for tensor in broken if tensor.nan)),
            ("Inf", markup.YELLOW, sum(1 for tensor in broken if tensor.inf)),
        )
        if count
    ] or [badge("no NaN or Inf", markup.GREEN)]
    columns = ("<dtype and shape", "histogram", *_MEASURES, "zeros")
    total = counted(len(report.tensors), "tensor")
    return markup.page(
        markup.line(f"{markup.file_name(report.file)}: {total} {' '.join(verdicts)}"),
        section(
            f"<b>{len(broken):,} not finite</b>, measured by their finite values",
            ("<name", "NaN", "Inf", *columns),
            broken,
            partial(_cells, with_counts=True),
            field="tensors",
            ranking=("worst", lambda t: (t.nan / t.size, t.inf / t.size)),
        ),
        section(
            f"<b>{len(arrays):,} finite</b>", ("<name", *columns), arrays, _cells, field="tensors"
        ),
        section(
            f"<b>{counted(len(scalars), 'finite scalar')}</b>",
            ("<name", "<dtype", "value"),
            scalars,
            _scalar_cells,
            field="tensors",
            is_open=not arrays,
        ),
        markup.names("not measured, being meta or packed", report.skipped, field="skipped"),
        markup.names("with other weights, not read", report.passed_over, field="passed_over"),
    )


def _cells(tensor: _Tensor, with_counts: bool = False) -> Iterator[str]:
    yield name_cell(tensor.name)
    if with_counts:
        for count, colour in ((tensor.nan, markup.RED), (tensor.inf, markup.YELLOW)):
            yield cell(badge(f"{count:,}", colour) if count else "0")
    yield markup.tag_cell(tensor.dtype + markup.shape_text(tensor.shape))
    is_constant = tensor.min is not None and tensor.min == tensor.max
    yield cell(markup.dim("constant") if is_constant else _histogram(tensor.histogram))
    yield from (number_cell(getattr(tensor, measure)) for measure in _MEASURES)
    yield number_cell(tensor.zeros)


def _scalar_cells(tensor: _Tensor) -> tuple[str, ...]:
    dtype = f"{tensor.dtype}, by magnitude" if "complex" in tensor.dtype else tensor.dtype
    return name_cell(tensor.name), markup.tag_cell(dtype), number_cell(tensor.max)


def _histogram(counts: tuple[int, ...]) -> str:
    """Heights are rounded up, so that a bin with anything in it shows."""
    tallest = max(counts)
    if not tallest:
        return ""
    bars = (markup.block(_BAR_WIDTH, -(-_TALLEST_BAR * count // tallest)) for count in counts)
    hint = f"a sample, in equal bins from min to max: {' '.join(map(str, counts))}"
    return markup.chart(bars, _BAR_WIDTH * len(counts), hint)
