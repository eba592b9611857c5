"""Finds tensors whose values are nearly proportional, by a few lines of elements at their corners.

A line along some axis survives a permutation, and a shuffle within another axis. Lines are compared
by their correlation, which a factor, an offset and a quantizer's error leave high.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import product
from math import prod
from typing import TypeAlias

import numpy as np

from ptfile.errors import UsageError
from ptfile.operations.match.derivations import AxisSlice, to_dense
from ptfile.operations.match.sampling import TensorSampler
from ptfile.operations.match.slices import SliceHit
from ptfile.tensors.base import Array, Box, Tensor, whole

LINE, SHORT_LINE, SHORTEST_LINE = 16, 8, 3  # elements
MOST_SORTED = 4096  # elements of a tensor whose sorted values also make a line
LEAST_REACH = 0.1  # the sine of the angle between two lines that go together
MOST_LINES = 1 << 16  # that one is held against: those around its own place in the file
MOST_NEIGHBOURS = 8
MOST_PARTS, MOST_STACKED = 8, 1024  # along any axis, and along the first
# Lines of unit length around a mean of 0, by their length and whether they are sorted values.
Lines: TypeAlias = dict[tuple[int, bool], Array]


class LineIndex:
    """Holds the lines of some tensors. `tolerance` gives the error of a tensor's quantizer."""

    def __init__(self, tensors: Mapping[str, Tensor], tolerance: Callable[[str], float]) -> None:
        self._tensors, self._tolerance = tensors, tolerance
        self._by_size: dict[int, list[str]] = {}
        for name, tensor in tensors.items():
            if tensor.size >= SHORTEST_LINE and to_dense(tensor).dtype.kind == "f":
                self._by_size.setdefault(tensor.size, []).append(name)
        self._tables: dict[int, dict[tuple[int, bool], tuple[Array, Array, Array]]] = {}

    def find_nearest(self, tensor: Tensor, tolerance: float, place: float) -> dict[str, float]:
        """Find the tensors that go with one, and how far each is, the nearest first.

        `place` is the tensor's own in its file, from 0 to 1.
        """
        if tensor.size not in self._by_size:
            return {}
        return self._look_up(_read_whole(tensor), tensor.size, tolerance, place)

    def search(self, tensor: Tensor, tolerance: float, place: float) -> Iterator[list[SliceHit]]:
        """Yield the slices of a tensor that go with one in the index, for each axis that has any."""
        sampler = None
        for axis, is_stacked in product(range(tensor.ndim), (False, True)):
            rows = list(range(tensor.shape[0])) if is_stacked else [None]
            if is_stacked and (
                not axis or len(rows) > (MOST_STACKED if tensor.ndim > 2 else MOST_PARTS)
            ):
                continue

            def find(part: AxisSlice) -> list[SliceHit]:
                nonlocal sampler
                box = _to_box(part, tensor)
                sampler = sampler or TensorSampler(to_dense(tensor))
                near = self._look_up(
                    _read_lines(sampler, box), prod(map(len, box)), tolerance, place
                )
                return [SliceHit(part, list(near))] if near else []

            hits = []
            for windows in self._list_windows(tensor, axis, len(rows)):
                ends = dict.fromkeys([*windows[:2], *windows[-2:]])
                if any(find(part._replace(stack_index=rows[0])) for part in ends):
                    parts = (part._replace(stack_index=row) for row in rows for part in windows)
                    hits += [hit for part in parts for hit in find(part)]
            if hits:
                yield hits

    def _list_windows(self, tensor: Tensor, axis: int, rows: int) -> Iterator[list[AxisSlice]]:
        """Yield for each size in the index its slices that lie end to end, from either end."""
        period = tensor.shape[axis]
        unit = tensor.size // (period * rows)
        lengths = [size // unit for size in self._by_size if size % unit == 0]
        for length in sorted((n for n in lengths if n < period), reverse=True)[:MOST_PARTS]:
            is_stack = (
                axis == 0 and length == 1 and period <= (MOST_STACKED if tensor.ndim > 2 else 128)
            )
            if is_stack or period <= length * MOST_PARTS:
                starts = {
                    *range(0, period - length + 1, length),
                    *range(period % length, period, length),
                }
                yield [
                    AxisSlice(axis, s, s + length, drops_axis=length == 1) for s in sorted(starts)
                ]

    def _look_up(self, own: Lines, size: int, tolerance: float, place: float) -> dict[str, float]:
        if size not in self._tables:
            self._tables[size] = self._build_tables(self._by_size[size])
        distances: dict[int, list[float]] = {}
        for key in own.keys() & self._tables[size].keys():
            start = int(place * max(len(self._tables[size][key][0]) - MOST_LINES, 0))
            lines, owners, losses = (a[start : start + MOST_LINES] for a in self._tables[size][key])
            sines = np.sqrt(np.abs(1 - np.square(own[key] @ lines.T)))
            if key[1]:  # the more values are sorted, the more do unrelated ones correlate
                sines *= max(np.sqrt(size) / 3, 1)
            reach = np.clip(1.5 * np.maximum(losses, tolerance), LEAST_REACH, 0.6)
            for row in sines:
                near = np.flatnonzero(row <= reach)
                near = near[np.argsort(row[near], kind="stable")[: 4 * MOST_NEIGHBOURS]][::-1]
                for owner, sine in dict(zip(owners[near].tolist(), row[near], strict=True)).items():
                    distances.setdefault(owner, []).append(sine)
        count = sum(map(len, own.values()))
        means = {at: (sum(found) + count - len(found)) / count for at, found in distances.items()}
        nearest = sorted(means, key=lambda at: (round(means[at], 5), at))[:MOST_NEIGHBOURS]
        return {self._by_size[size][at]: means[at] for at in nearest}

    def _build_tables(self, names: list[str]) -> dict[tuple[int, bool], tuple[Array, Array, Array]]:
        """Read the lines of some tensors, and note each line's owner and that one's tolerance."""
        rows: dict[tuple[int, bool], list[tuple[Array, int, float]]] = {}
        for at, name in enumerate(names):
            for key, lines in _read_whole(self._tensors[name]).items():
                rows.setdefault(key, []).extend((line, at, self._tolerance(name)) for line in lines)
        columns = {
            key: [np.array(c) for c in zip(*found, strict=True)] for key, found in rows.items()
        }
        return {key: (lines, owners, losses) for key, (lines, owners, losses) in columns.items()}


def _to_box(part: AxisSlice, tensor: Tensor) -> Box:
    box = list(whole(tensor.shape))
    box[part.axis] = range(part.start, part.stop)
    if part.stack_index is not None:
        box[0] = range(part.stack_index, part.stack_index + 1)
    return tuple(box)


def _read_whole(tensor: Tensor) -> Lines:
    with suppress(UsageError):  # a formula that gives NaN
        return _read_lines(TensorSampler(to_dense(tensor)), whole(tensor.shape))
    return {}


def _read_lines(sampler: TensorSampler, box: Box) -> Lines:
    """Read the lines of a box, less the constant ones."""
    lengths = [len(span) for span in box]
    size, found = prod(lengths), []
    axes = [at for at, length in enumerate(lengths) if length >= min(SHORT_LINE, max(lengths))]
    corners = [[False] * len(box), [True] * len(box)]  # whether each axis is at its end
    if len(box) > 2:  # where the first element lies in a flipped kernel
        corners.append([length < sorted(lengths)[-2] for length in lengths])
    for corner, axis in product(corners, axes):
        counts = (LINE if at == axis else 1 for at in range(len(box)))
        spans = zip(box, counts, corner, strict=True)
        line = tuple(span[-count:] if is_end else span[:count] for span, count, is_end in spans)
        found.append((False, sampler.read_box(line).reshape(-1)))
    if lengths[-1] < LINE:  # a reshape may have split the last axis
        counts = (-(-LINE // prod(lengths[at + 1 :])) for at in range(len(box)))
        start = tuple(span[:count] for span, count in zip(box, counts, strict=True))
        found.append((False, sampler.read_box(start).reshape(-1)[:LINE]))
    if size <= MOST_SORTED:
        ranks = np.linspace(0, size - 1, min(size, LINE)).astype(int)
        found.append((True, np.sort(sampler.read_box(box), None)[ranks]))
    lines: dict[tuple[int, bool], list[Array]] = {}
    with np.errstate(all="ignore"):
        for is_sorted, values in found:
            centred = values - values.mean(dtype=np.float64)
            if len(values) >= SHORTEST_LINE and 0 < (norm := np.sqrt(centred @ centred)) < np.inf:
                lines.setdefault((len(values), is_sorted), []).append(centred.astype(float) / norm)
    return {key: np.array(group) for key, group in lines.items()}
