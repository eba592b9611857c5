"""Finds whole tensors of one side as windows of the other's: splits, slices, concats and stacks."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np

from ptfile.operations.match.fingerprints import Print, Rounding, margins
from ptfile.operations.match.layouts import divisors
from ptfile.operations.match.naming import FEW, Side, shared, skeleton
from ptfile.operations.match.ways import SliceWindow, Way
from ptfile.tensors.base import Array, Tensor
from ptfile.text import natural_order

MOST_HITS, MOST_UNALIGNED = 1 << 16, 1024  # zeros are found at every offset among zeros
MOST_SIZES = 32  # that are looked for along one axis
MOST_INTERLEAVED = 16  # parts in each group


class Hit(NamedTuple):
    window: SliceWindow
    names: list[str]  # sorted


class Catalogue:
    """The tensors that are looked for, as one type holds them."""

    def __init__(self, names: Mapping[Print, list[str]], rounding: Rounding) -> None:
        self._names, self._rounding = names, rounding
        totals: dict[int, list[int]] = {}
        for key in names:
            if key.rounding is rounding and key.size:
                totals.setdefault(key.size, []).append(key.total)
        self._totals = {size: np.array(sorted(found), np.uint32) for size, found in totals.items()}
        self._sizes = np.array(sorted(totals, reverse=True), np.int64)

    def hits_in(self, tensor: Tensor, threads: int | None) -> Iterator[list[Hit]]:
        """Those of one axis and kind at a time, the plainest kind first."""
        sizes = self._sizes[self._sizes < tensor.size]
        if not any(
            (sizes % (tensor.size // n) == 0).any() for n in _lengths(tensor) if tensor.size
        ):
            return
        tables = margins(tensor, self._rounding, threads)
        kinds = [(axis, table.sum(0, np.uint32)[None]) for axis, table in tables.items()]
        kinds += [(axis, table) for axis, table in tables.items() if len(table) > 1]
        plain = [(axis, table, 1) for axis, table in kinds]
        grouped = ((axis, t, groups) for axis, t in kinds for groups in divisors(t.shape[1]))
        for axis, table, groups in (*plain, *grouped):
            found = self._hits(tensor.size // len(table), sizes, axis, table, groups)
            if hits := list(islice(found, MOST_HITS)):
                yield hits

    def _hits(
        self, slab_size: int, sizes: Array, axis: int, table: Array, groups: int
    ) -> Iterator[Hit]:
        period = table.shape[1] // groups
        least = 0 if groups == 1 else slab_size / MOST_INTERLEAVED
        sizes = sizes[(sizes < slab_size) & (sizes >= least) & (sizes % (slab_size // period) == 0)]
        sizes = sizes[np.argsort(slab_size % sizes != 0, kind="stable")[:MOST_SIZES]]
        if not len(sizes):
            return
        before = np.zeros((len(table), period + 1), np.uint32)
        table.reshape(-1, groups, period).sum(1, np.uint32).cumsum(1, np.uint32, before[:, 1:])
        for size in sizes.tolist():
            length, wanted = size * period // slab_size, self._totals[size]
            totals = before[:, length:] - before[:, :-length]
            found = wanted.take(wanted.searchsorted(totals), mode="clip") == totals
            places = np.argwhere(found)
            if len(places) > MOST_UNALIGNED:
                places = places[places[:, 1] % length == 0]
            for row, start in places[:MOST_HITS].tolist():
                slab = row if len(table) > 1 else None
                window = SliceWindow(axis, start, start + length, groups, slab, length == 1)
                yield Hit(window, self._names[Print(size, int(totals[row, start]), self._rounding)])


def _lengths(tensor: Tensor) -> Iterator[int]:
    """Into how many equal pieces a window can count the tensor."""
    stacked = tensor.shape[0] if tensor.ndim > 2 else 1
    return (length * (stacked if axis else 1) for axis, length in enumerate(tensor.shape))


def joins(hits: list[Hit], target: Tensor, constants: Collection[str], side: Side) -> list[Way]:
    """The ways in which the hits fill the target: several, if layers are equal."""
    first = hits[0].window
    slabs: dict[int | None, list[Hit]] = {}
    for hit in hits:
        slabs.setdefault(hit.window.slab, []).append(hit)
    period = target.shape[first.axis] // first.groups
    rows = range(target.shape[0]) if first.slab is not None else [None]
    tilings = [_tiling(slabs.get(row, []), period, constants) for row in rows]
    if len({tuple(hit.window[:3] for hit in tiling) for tiling in tilings}) > 1:
        return []
    parts = [hit for tiling in tilings for hit in tiling]
    lead = next((hit for hit in parts if hit.names[0] not in constants), None)
    if lead is None:
        return []
    is_stack = all(hit.window.is_flat for hit in parts)
    places = tuple(hit.window._replace(is_flat=is_stack) for hit in parts)
    ways = (_fellows(name, parts, constants, side) for name in lead.names[: 4 * FEW])
    return [way._replace(places=places) for way in dict.fromkeys(ways) if way]


def _tiling(hits: list[Hit], period: int, constants: Collection[str]) -> list[Hit]:
    """The fewest that lie end to end from 0 to `period`."""
    by_start: dict[int, list[Hit]] = {}
    for hit in sorted(hits, key=lambda hit: hit.names[0] in constants):
        by_start.setdefault(hit.window.start, []).append(hit)
    reached: dict[int, Hit] = {}
    ends = deque([0])
    while ends and period not in reached:
        for hit in by_start.get(ends.popleft(), ()):
            if reached.setdefault(hit.window.stop, hit) is hit:
                ends.append(hit.window.stop)
    tiling, end = [], period
    while end in reached:
        tiling.append(reached[end])
        end = reached[end].window.start
    return tiling[::-1]


def _fellows(name: str, parts: list[Hit], constants: Collection[str], side: Side) -> Way | None:
    """A source for each part, as near to `name` as can be. Padding is no tensor of A's."""
    alike: dict[str, list[int]] = {}
    for at, hit in enumerate(parts):
        alike.setdefault(hit.names[0], []).append(at)
    chosen: dict[int, str] = {}
    doubts = []
    for places in alike.values():
        names, count = parts[places[0]].names, len(places)
        middle, reach = bisect_left(names, name), count + FEW
        nearness = {
            other: len(shared([name, other])) + (other == name)
            for other in names[max(middle - reach, 0) : middle + reach]
            if other not in constants or side[other].last_word == side[name].last_word
        }
        ranked = sorted(nearness, key=lambda other: -nearness[other])
        if len(names) == 1 and names[0] not in constants:
            ranked *= count
        if len(ranked) < count:
            return None
        chosen |= dict(zip(places, sorted(ranked[:count], key=natural_order), strict=True))
        is_series = len(set(map(skeleton, ranked[:count]))) == 1  # whose numbers give the order
        if len(nearness) > count and nearness[ranked[count - 1]] == nearness[ranked[count]]:
            doubts.append(ranked[count])
        elif not is_series:
            doubts.append(ranked[1])
    return Way(tuple(chosen[at] for at in range(len(parts))), doubts=tuple(doubts[:1]))
