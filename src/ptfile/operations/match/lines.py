"""Finds tensors whose values are nearly proportional, by a few lines of elements at their corners.

A line along some axis survives a permutation, and a shuffle within another axis. Lines are compared
by their correlation, which a factor, an offset and a quantizer's error leave high.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import product
from math import prod, sqrt
from typing import NamedTuple, TypeAlias

import numpy as np

from ptfile.errors import UsageError
from ptfile.operations.match.derivations import AxisSlice, to_dense
from ptfile.operations.match.fingerprints import may_be_stack
from ptfile.operations.match.sampling import TensorSampler
from ptfile.operations.match.slices import SliceHit
from ptfile.tensors.base import Array, Box, Tensor, whole

LINE, SHORT_LINE, SHORTEST_LINE = 16, 8, 3  # elements
MOST_SORTED = 4096  # elements of a tensor whose sorted values also make a line
LEAST_REACH, GREATEST_REACH = 0.1, 0.6  # the sine of the angle between lines that go together
MOST_LINES = 1 << 15  # that one is held against: those around its own place in the file
MOST_NEIGHBOURS = 8
JOINED_AT_ONCE = 1000  # tensors' lines, which take twice the memory in arrays of their own
MOST_PARTS = 8  # of a join or a split
MOST_VECTORS, MOST_MATRICES = 128, 1024  # in a stack


class _Kind(NamedTuple):
    """What two lines must have in common to be compared."""

    length: int
    is_sorted: bool


class _Table(NamedTuple):
    """Lines of one kind, each with its tensor's number and the error of that one's quantizer."""

    lines: Array
    owners: Array
    losses: Array


Lines: TypeAlias = dict[_Kind, Array]  # each has a mean of 0 and a norm of 1


class LineIndex:
    """Holds the lines of floating tensors. `loss` gives the error of a tensor's quantizer."""

    def __init__(self, tensors: Mapping[str, Tensor], loss: Callable[[str], float]) -> None:
        self._loss = loss
        self._names: dict[int, list[str]] = {}  # by size, as are the next two
        self._unread: dict[int, list[Tensor]] = {}
        self._tables: dict[int, dict[_Kind, _Table]] = {}
        for name, tensor in tensors.items():
            self.add(name, tensor)

    def add(self, name: str, tensor: Tensor) -> None:
        """Add a tensor, whose lines are read when one of its size is first looked for."""
        if tensor.size >= SHORTEST_LINE:
            self._names.setdefault(tensor.size, []).append(name)
            self._unread.setdefault(tensor.size, []).append(tensor)

    def find_nearest(self, tensor: Tensor, loss: float, place: float) -> dict[str, float]:
        """Find the tensors that go with one, and how far each is from 0 to 1, the nearest first.

        `place` is the tensor's own in its file, from 0 to 1.
        """
        if tensor.size not in self._names or to_dense(tensor).dtype.kind != "f":
            return {}
        return self._look_up(_read_whole(tensor), tensor.size, loss, place)

    def search(self, tensor: Tensor, loss: float, place: float) -> Iterator[list[SliceHit]]:
        """Yield the slices of a tensor that go with one in the index, for each axis that has any."""
        ways: list[tuple[int, list[int | None]]] = [(axis, [None]) for axis in range(tensor.ndim)]
        if may_be_stack(tensor) and 1 < tensor.shape[0] <= MOST_MATRICES:
            ways += [(axis, [*range(tensor.shape[0])]) for axis in range(1, tensor.ndim)]
        cuts = [(rows, list(self._list_windows(tensor, axis, len(rows)))) for axis, rows in ways]
        if not any(windows for _, windows in cuts):
            return
        find = partial(self._find_part, TensorSampler(to_dense(tensor)), loss, place)
        for rows, windows_by_size in cuts:
            hits = []
            for windows in windows_by_size:
                ends = dict.fromkeys([*windows[:2], *windows[-2:]])
                if any(find(part._replace(stack_index=rows[0])).names for part in ends):
                    hits += [find(part._replace(stack_index=r)) for r in rows for part in windows]
            if hits:
                yield [hit for hit in hits if hit.names]

    def _find_part(
        self, sampler: TensorSampler, loss: float, place: float, part: AxisSlice
    ) -> SliceHit:
        box = list(whole(sampler.shape))
        box[part.axis] = range(part.start, part.stop)
        if part.stack_index is not None:
            box[0] = range(part.stack_index, part.stack_index + 1)
        lines = _read_lines(sampler, tuple(box))
        return SliceHit(part, list(self._look_up(lines, prod(map(len, box)), loss, place)))

    def _list_windows(self, tensor: Tensor, axis: int, rows: int) -> Iterator[list[AxisSlice]]:
        """Yield for each size in the index the slices of that size in a row, from either end."""
        period, deepest = tensor.shape[axis], MOST_MATRICES if tensor.ndim > 2 else MOST_VECTORS
        unit = tensor.size // (period * rows) if tensor.size else 0
        lengths = [size // unit for size in self._names if unit and size % unit == 0]
        for length in sorted((n for n in lengths if n < period), reverse=True)[:MOST_PARTS]:
            is_stack = axis == 0 and length == 1 and period <= deepest
            if is_stack or period <= length * MOST_PARTS:
                starts = {*range(0, period - length + 1, length)}
                starts.update(range(period % length, period, length))
                drops = length == 1
                yield [AxisSlice(axis, at, at + length, drops_axis=drops) for at in sorted(starts)]

    def _look_up(self, own: Lines, size: int, loss: float, place: float) -> dict[str, float]:
        """Give each tensor the mean distance to the lines, where one that it lacks counts as 1."""
        tables, sines_by_owner = self._load_tables(size), dict[int, list[float]]()
        for kind in own.keys() & tables.keys():
            start = int(place * max(len(tables[kind].lines) - MOST_LINES, 0))
            lines, owners, losses = (each[start : start + MOST_LINES] for each in tables[kind])
            # The more values are sorted, the more do those of unrelated tensors correlate.
            weight = max(sqrt(size) / 3, 1) if kind.is_sorted else 1
            reach = np.clip(1.5 * np.maximum(losses, loss), LEAST_REACH, GREATEST_REACH) / weight
            for squares in 1 - np.square(own[kind] @ lines.T):
                near = np.flatnonzero(squares <= reach * reach)
                near = near[np.argsort(squares[near], kind="stable")[: 4 * MOST_NEIGHBOURS]][::-1]
                sines = (weight * np.sqrt(np.abs(squares[near]))).tolist()
                for owner, sine in dict(zip(owners[near].tolist(), sines, strict=True)).items():
                    sines_by_owner.setdefault(owner, []).append(sine)
        count = sum(map(len, own.values()))
        means = {at: 1 + (sum(each) - len(each)) / count for at, each in sines_by_owner.items()}
        nearest = sorted(means, key=lambda at: (round(means[at], 5), at))[:MOST_NEIGHBOURS]
        return {self._names[size][at]: means[at] for at in nearest}

    def _load_tables(self, size: int) -> dict[_Kind, _Table]:
        """Return the tables of one size, after reading the tensors that they still lack."""
        tables, unread = self._tables.setdefault(size, {}), self._unread.pop(size, [])
        first, added = len(self._names[size]) - len(unread), dict[_Kind, list[_Table]]()
        for start in range(0, len(unread), JOINED_AT_ONCE):
            some = enumerate(unread[start : start + JOINED_AT_ONCE], first + start)
            for kind, table in self._read_tables(some, self._names[size]).items():
                added.setdefault(kind, []).append(table)
        while added:  # each kind's parts are freed before the next are joined
            kind, parts = added.popitem()
            tables[kind] = _join([tables[kind], *parts] if kind in tables else parts)
        return tables

    def _read_tables(
        self, tensors: Iterable[tuple[int, Tensor]], names: list[str]
    ) -> dict[_Kind, _Table]:
        """Read the lines of some numbered tensors, into a table for each kind."""
        rows: dict[_Kind, list[_Table]] = {}
        for at, tensor in tensors:
            for kind, lines in _read_whole(tensor).items():
                owners, losses = (np.full(len(lines), each) for each in (at, self._loss(names[at])))
                rows.setdefault(kind, []).append(_Table(lines, owners, losses))
        return {kind: _join(parts) for kind, parts in rows.items()}


def _join(tables: list[_Table]) -> _Table:
    return _Table(*map(np.concatenate, zip(*tables, strict=True)))


def _read_whole(tensor: Tensor) -> Lines:
    with suppress(UsageError):  # a formula that gives NaN
        return _read_lines(TensorSampler(to_dense(tensor)), whole(tensor.shape))
    return {}


def _list_line_boxes(box: Box) -> Iterator[Box]:
    """Yield a box for each line: along each long axis from each corner, and in C order."""
    lengths = [len(span) for span in box]
    axes = [at for at, length in enumerate(lengths) if length >= min(SHORT_LINE, max(lengths))]
    corners = [[False] * len(box), [True] * len(box)]  # whether each axis is at its end
    if sum(length > 1 for length in lengths) > 2:  # where a flipped kernel has its first element
        corners.append([length < sorted(lengths)[-2] for length in lengths])
    for corner, axis in product(corners, axes):
        counts = (LINE if at == axis else 1 for at in range(len(box)))
        spans = zip(box, counts, corner, strict=True)
        yield tuple(span[-count:] if is_end else span[:count] for span, count, is_end in spans)
    if lengths[-1] < LINE:  # a reshape may have split the last axis
        yield tuple(span[: -(-LINE // prod(lengths[at + 1 :]))] for at, span in enumerate(box))


def _read_lines(sampler: TensorSampler, box: Box) -> Lines:
    """Read the lines of a box, less the constant ones. A small box's quantiles are a line too."""
    found: dict[_Kind, list[Array]] = {}
    for line in dict.fromkeys(_list_line_boxes(box)):
        values = sampler.read_box(line).reshape(-1)[:LINE]
        found.setdefault(_Kind(len(values), False), []).append(values)
    if (size := prod(map(len, box))) <= MOST_SORTED:
        count = min(size, LINE)
        ranks = np.arange(count) * (size - 1) // (count - 1)
        found[_Kind(count, True)] = [np.sort(sampler.read_box(box), None)[ranks]]
    lines = {}
    with np.errstate(all="ignore"):
        for kind, group in found.items():
            centred = np.array(group, np.float64)
            centred -= centred.sum(1, keepdims=True) / kind.length
            norms = np.sqrt((centred * centred).sum(1))
            if kind.length >= SHORTEST_LINE and (varies := (norms > 0) & (norms < np.inf)).any():
                lines[kind] = centred[varies] / norms[varies, None]
    return lines
