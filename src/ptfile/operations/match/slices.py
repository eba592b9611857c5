"""Finds slices of a tensor by their fingerprints: splits, concats and stacks."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from ptfile.operations.match.candidates import SHORTLIST
from ptfile.operations.match.derivations import AxisSlice, Derivation, apply_steps
from ptfile.operations.match.fingerprints import Fingerprint, Rounding, may_be_stack, sum_along_axes
from ptfile.operations.match.name_similarity import (
    NameFeatureTable,
    find_common_prefix,
    mask_numbers,
)
from ptfile.operations.match.rearrangements import list_divisors
from ptfile.tensors.base import Array, Tensor
from ptfile.tensors.comparing import find_distinct_values
from ptfile.text import natural_order

MOST_HITS, MOST_UNALIGNED = 1 << 16, 1024  # zeros are found at every offset among zeros
MOST_SIZES = 32  # that are looked for along one axis
MOST_INTERLEAVED = 64  # parts in each group, as many queries may share one key


class SliceHit(NamedTuple):
    """A slice of the searched tensor, and the wanted tensors that have its fingerprint."""

    place: AxisSlice
    names: list[str]  # sorted


class SliceFinder:
    """Searches tensors for slices that have one of the wanted fingerprints, under one rounding."""

    def __init__(self, names: Mapping[Fingerprint, list[str]], rounding: Rounding) -> None:
        self._names, self._rounding = names, rounding
        totals: dict[int, list[int]] = {}
        for key in names:
            if key.rounding is rounding and key.size:
                totals.setdefault(key.size, []).append(key.total)
        self._totals = {size: np.array(sorted(found), np.uint32) for size, found in totals.items()}
        self._sizes = np.array(sorted(totals, reverse=True), np.int64)

    def search(self, tensor: Tensor, threads: int | None) -> Iterator[list[SliceHit]]:
        """Yield a list of hits for each axis and kind of slice that has any, the simplest first."""
        sizes = self._sizes[self._sizes < tensor.size]
        pieces = _count_pieces(tensor) if tensor.size else ()
        if not any((sizes % (tensor.size // count) == 0).any() for count in pieces):
            return
        tables = sum_along_axes(tensor, self._rounding, threads)
        kinds = [(axis, table.sum(0, np.uint32)[None]) for axis, table in tables.items()]
        kinds += [(axis, table) for axis, table in tables.items() if len(table) > 1]
        plain = [(axis, table, 1) for axis, table in kinds]
        grouped = ((axis, t, groups) for axis, t in kinds for groups in list_divisors(t.shape[1]))
        for axis, table, groups in (*plain, *grouped):
            found = self._search_axis(tensor.size // len(table), sizes, axis, table, groups)
            if hits := list(islice(found, MOST_HITS)):
                yield hits

    def _search_axis(
        self, row_size: int, sizes: Array, axis: int, table: Array, groups: int
    ) -> Iterator[SliceHit]:
        """Slide a window of each wanted size along one axis, by prefix sums of its table."""
        period = table.shape[1] // groups
        least = 0 if groups == 1 else row_size / MOST_INTERLEAVED
        sizes = sizes[(sizes < row_size) & (sizes >= least) & (sizes % (row_size // period) == 0)]
        sizes = sizes[np.argsort(row_size % sizes != 0, kind="stable")[:MOST_SIZES]]
        if not len(sizes):
            return
        before = np.zeros((len(table), period + 1), np.uint32)
        table.reshape(-1, groups, period).sum(1, np.uint32).cumsum(1, np.uint32, before[:, 1:])
        for size in sizes.tolist():
            length, wanted = size * period // row_size, self._totals[size]
            totals = before[:, length:] - before[:, :-length]
            found = wanted.take(wanted.searchsorted(totals), mode="clip") == totals
            places = np.argwhere(found)
            if len(places) > MOST_UNALIGNED:
                places = places[places[:, 1] % length == 0]
            for row, start in places[:MOST_HITS].tolist():
                stack_index = row if len(table) > 1 else None
                place = AxisSlice(axis, start, start + length, groups, stack_index, length == 1)
                key = Fingerprint(size, int(totals[row, start]), self._rounding)
                yield SliceHit(place, self._names[key])


def _count_pieces(tensor: Tensor) -> Iterator[int]:
    """Yield for each axis the number of its thinnest slices that make up the tensor."""
    stacked = tensor.shape[0] if may_be_stack(tensor) else 1
    return (length * (stacked if axis else 1) for axis, length in enumerate(tensor.shape))


def find_joins(
    hits: list[SliceHit], target: Tensor, constants: Collection[str], features: NameFeatureTable
) -> list[Derivation]:
    """Find the derivations that fill a target from the hits: several, if layers are equal."""
    parts = tile(hits, target, constants) or _find_padded_parts(hits, target, constants)
    lead = next((hit for hit in parts if hit.names[0] not in constants), None)
    if lead is None:
        return []
    places = list_places(parts)
    candidates = (
        _pick_sources(name, parts, constants, features) for name in lead.names[: 4 * SHORTLIST]
    )
    return [each._replace(target_slices=places) for each in dict.fromkeys(candidates) if each]


def tile(hits: list[SliceHit], target: Tensor, constants: Collection[str]) -> list[SliceHit]:
    """Choose hits along one axis that fill a target, alike in each row of a stack, or none."""
    if not hits:
        return []
    first = hits[0].place
    by_row: dict[int | None, list[SliceHit]] = {}
    for hit in hits:
        by_row.setdefault(hit.place.stack_index, []).append(hit)
    period = target.shape[first.axis] // first.groups
    rows = range(target.shape[0]) if first.stack_index is not None else [None]
    tilings = [_find_tiling(by_row.get(row, []), period, constants) for row in rows]
    if len({tuple(hit.place[:3] for hit in tiling) for tiling in tilings}) > 1:
        return []
    return [hit for tiling in tilings for hit in tiling]


def _find_padded_parts(
    hits: list[SliceHit], target: Tensor, constants: Collection[str]
) -> list[SliceHit]:
    """Choose the hits that vary, if they lie apart and all the rest of a target is zeros."""
    parts = [hit for hit in hits if hit.names[0] not in constants]
    places = sorted(hit.place for hit in parts)
    if not places or places[0].groups > 1 or places[0].stack_index is not None:
        return []
    axis = places[0].axis
    edges = [0, *(edge for at in places for edge in (at.start, at.stop)), target.shape[axis]]
    if any(earlier > later for earlier, later in pairwise(edges)):
        return []
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        gap = apply_steps(target, AxisSlice(axis, start, stop).to_steps(target.shape))
        if gap.size and (gap.dtype.kind != "f" or find_distinct_values(gap, 1) != [0]):
            return []
    return sorted(hit._replace(place=hit.place._replace(drops_axis=False)) for hit in parts)


def list_places(parts: list[SliceHit]) -> tuple[AxisSlice, ...]:
    """List the places of a join's parts, which lack the axis only if all are one index wide."""
    is_stack = all(hit.place.drops_axis for hit in parts)
    return tuple(hit.place._replace(drops_axis=is_stack) for hit in parts)


def _find_tiling(hits: list[SliceHit], period: int, constants: Collection[str]) -> list[SliceHit]:
    """Find the fewest hits that lie end to end from 0 to `period`, or return none."""
    by_start: dict[int, list[SliceHit]] = {}
    for hit in sorted(hits, key=lambda hit: hit.names[0] in constants):
        by_start.setdefault(hit.place.start, []).append(hit)
    reached: dict[int, SliceHit] = {}
    ends = deque([0])
    while ends and period not in reached:
        for hit in by_start.get(ends.popleft(), ()):
            if reached.setdefault(hit.place.stop, hit) is hit:
                ends.append(hit.place.stop)
    tiling, end = [], period
    while end in reached:
        tiling.append(reached[end])
        end = reached[end].place.start
    return tiling[::-1]


def _pick_sources(
    name: str, parts: list[SliceHit], constants: Collection[str], features: NameFeatureTable
) -> Derivation | None:
    """Pick a source for each part, named as much like `name` as can be."""
    alike: dict[str, list[int]] = {}
    for at, hit in enumerate(parts):
        alike.setdefault(hit.names[0], []).append(at)
    chosen: dict[int, str] = {}
    alternatives = []
    for places in alike.values():
        names, count = parts[places[0]].names, len(places)
        middle, reach = bisect_left(names, name), count + SHORTLIST
        nearness = {
            other: len(find_common_prefix([name, other])) + (other == name)
            for other in names[max(middle - reach, 0) : middle + reach]
            if other not in constants or features[other].last_word == features[name].last_word
        }
        ranked = sorted(nearness, key=lambda other: -nearness[other])
        if len(names) == 1 and names[0] not in constants:
            ranked *= count
        if len(ranked) < count:
            return None
        chosen |= dict(zip(places, sorted(ranked[:count], key=natural_order), strict=True))
        is_series = len(set(map(mask_numbers, ranked[:count]))) == 1  # whose numbers give the order
        if len(nearness) > count and nearness[ranked[count - 1]] == nearness[ranked[count]]:
            alternatives.append(ranked[count])
        elif not is_series:
            alternatives.append(ranked[1])
    sources = tuple(chosen[at] for at in range(len(parts)))
    return Derivation(sources, alternatives=tuple(alternatives[:1]))
