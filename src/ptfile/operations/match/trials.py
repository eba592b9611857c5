"""Tries a way on the values: a few elements choose the layout, and all of them confirm it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from math import inf
from typing import NamedTuple

import numpy as np

from ptfile.dtypes import DTYPES
from ptfile.editing.maps.document import Step
from ptfile.kernels.casts import numbers
from ptfile.kernels.distances import Distances, compare
from ptfile.operations.match.fingerprints import unchecked_pass
from ptfile.operations.match.layouts import Rearrangement, layouts, permutations_to
from ptfile.operations.match.naming import skeleton
from ptfile.operations.match.ways import (
    OTHER_ORDER,
    Steps,
    Tensors,
    Way,
    is_plain,
    through,
    values_of,
)
from ptfile.sources.reader import Reader
from ptfile.tensors.base import Array, Box, Shape, Tensor, whole
from ptfile.tensors.computed import CastTensor

SMALL, HELD_IF_SLOW = 1 << 16, 1 << 22  # elements, of a tensor that is sampled in memory
FIRST_LOOK, EXACT_SAMPLE, CLOSE_SAMPLE, MOST_DRAWS = 4, 12, 64, 256
ROUNDING_ERROR, _NARROW = 0.004, (DTYPES["bfloat16"], DTYPES["float16"])
MOST_CONFIRMATIONS = 8  # of layouts that only a sample liked


class _Fit(NamedTuple):
    steps: Steps
    error: float
    is_guess: bool = False


class Trials:
    def __init__(self, sources: Tensors, targets: Tensors, threads: int | None) -> None:
        self._sources, self._targets, self._threads = sources, targets, threads
        # Layers repeat, so most searches end with what the last one found.
        self._precedents: dict[object, Rearrangement] = {}
        self._orders: dict[object, set[Shape]] = {}  # of the axes: by kind, and by their number
        self._results: dict[tuple[str, Way, float], Way | None] = {}

    def confirmed(self, name: str, way: Way, tolerance: float = 0.0) -> Way | None:
        """With its layouts, if the relative error is within the tolerance."""
        if (name, way, tolerance) not in self._results:
            self._results[name, way, tolerance] = self._tried(name, way, tolerance)
        return self._results[name, way, tolerance]

    def forget(self, name: str, way: Way) -> None:
        """It is settled, or is to be tried again when more is known."""
        self._results.pop((name, way, 0.0), None)

    def rounded(self, name: str, near: Way) -> Way | None:
        """The way, if the target is what a narrower type than its own has left of the source."""
        source, target = self._sources[near.sources[0]], self._targets[name]
        is_real = is_plain(target) and source.dtype.kind == target.dtype.kind == "f"
        for dtype in _NARROW if is_real and (near.error or 0) < ROUNDING_ERROR else ():
            laid = CastTensor(CastTensor(through(source, near.layouts[0]), dtype), target.dtype)
            if not self._error(laid, target, must_be_equal=True):
                steps = (*near.layouts[0], Step("cast", dtype.name))
                return near._replace(layouts=(steps,), error=None)
        return None

    def error(self, name: str, source: str) -> float:
        """Of two tensors of one shape, as they are."""
        sides = self._sources[source], self._targets[name]
        return self._error(*map(values_of, sides))

    def _tried(self, name: str, way: Way, tolerance: float) -> Way | None:
        target, found, worst = self._targets[name], [], 0.0
        doubts = way.doubts
        for source_name, place in zip(way.sources, way.places or (None,), strict=True):
            source, part = self._sources[source_name], target
            if not (is_plain(source) and (is_plain(target) or tolerance)):
                is_copy = not (way.cut or place) and self._is_copy(source, target)
                return way._replace(layouts=((),)) if is_copy else None
            if "c" in (source.dtype.kind, target.dtype.kind) and source.dtype is not target.dtype:
                return None
            if way.cut:
                source = through(source, way.cut.steps(source.shape))
            if place:
                part = through(target, place.steps(target.shape))
            if source.size != part.size:
                return None
            kind = (skeleton(source_name), skeleton(name))
            if not (fit := self._fit(source, values_of(part), kind, tolerance)):
                return None
            found.append(fit.steps)
            worst = max(worst, fit.error)
            if fit.is_guess and not (source_name == name and source.shape == part.shape):
                doubts = (*way.doubts, OTHER_ORDER)
        return way._replace(layouts=tuple(found), error=worst if tolerance else None, doubts=doubts)

    def _is_copy(self, source: Tensor, target: Tensor) -> bool:
        forms = {(each.dtype, each.layout, each.shape) for each in (source, target)}
        return len(forms) == 1 and not self._error(
            values_of(source), values_of(target), must_be_equal=True
        )

    def _fit(self, source: Tensor, target: Tensor, kind: object, tolerance: float) -> _Fit | None:
        if not tolerance and target.dtype.kind == "f" and source.dtype is not target.dtype:
            source = CastTensor(source, target.dtype)
        shapes = source.shape, target.shape

        def error_of(layout: Rearrangement) -> float:
            laid = through(source, layout.steps(*shapes))
            return self._error(laid, target, must_be_equal=not tolerance)

        precedent = self._precedents.get((kind, shapes))
        if precedent and (error := error_of(precedent)) <= tolerance:
            return _Fit(precedent.steps(*shapes), error)
        likely = self._likely(source, target, tolerance)
        for layout in islice(likely(layouts(*shapes)), MOST_CONFIRMATIONS):
            if (error := error_of(layout)) > tolerance:
                continue
            # A tensor that is constant or symmetric fits in several orders.
            others = (o for o in permutations_to(*shapes) if o.digits() != layout.digits())
            if any(error_of(o) <= tolerance for o in islice(likely(others), MOST_CONFIRMATIONS)):
                usual = self._usual(kind, *shapes)
                if usual and (other_error := error_of(usual)) <= tolerance:
                    return _Fit(usual.steps(*shapes), other_error)
                return _Fit(layout.steps(*shapes), error, is_guess=True)
            self._precedents[kind, shapes] = layout
            if layout in permutations_to(*shapes) and 1 not in source.shape:
                for key in (kind, source.ndim):
                    self._orders.setdefault(key, set()).add(layout.axes)
            return _Fit(layout.steps(*shapes), error)
        return None

    def _usual(self, kind: object, source: Shape, target: Shape) -> Rearrangement | None:
        """The one order of axes that its kind has, or else that all tensors of as many axes have."""
        known = self._orders.get(kind) or self._orders.get(len(source), set())
        fitting = [
            Rearrangement(source, axes)
            for axes in known
            if len(axes) == len(source) and tuple(source[axis] for axis in axes) == target
        ]
        return fitting[0] if len(fitting) == 1 else None

    def _likely(
        self, source: Tensor, target: Tensor, tolerance: float
    ) -> Callable[[Iterable[Rearrangement]], Iterator[Rearrangement]]:
        """A filter for the layouts in which a sample fits."""
        if target.size < 2:
            return iter
        old, new = Probe(source), Probe(target)
        positions, wanted = new.sample(CLOSE_SAMPLE if tolerance else EXACT_SAMPLE)

        def fits(origins: Array, allowed: float) -> bool:
            found, expected = old.at(origins), wanted[: len(origins)]
            if not tolerance:
                return np.array_equal(found, expected, equal_nan=True)
            with np.errstate(all="ignore"):
                return bool(np.linalg.norm(found - expected) <= allowed * np.linalg.norm(expected))

        def is_likely(layout: Rearrangement) -> bool:
            origins = layout.origins(positions)
            # A sample's error strays from the whole's, and a very small one's more.
            return fits(origins[:FIRST_LOOK], 1 + tolerance) and fits(origins, 1.5 * tolerance)

        return partial(filter, is_likely)

    def _error(self, source: Tensor, target: Tensor, *, must_be_equal: bool = False) -> float:
        reading, total = unchecked_pass([source, target], self._threads), Distances()

        def measure(box: Box) -> Distances:
            old, new = (reading.values(side, box).reshape(-1) for side in (source, target))
            return compare(old, new, (source.dtype, target.dtype))

        def add(found: Distances) -> None:
            nonlocal total
            if found.differing and must_be_equal:
                raise _Differs
            total = total.plus(found)

        with suppress(_Differs):
            if target.size:
                reading.run(reading.map([source, target], measure, add, any_order=True))
            return total.rel_norm
        return inf


class _Differs(Exception):
    """Ends a comparison at its first difference."""


class Probe:
    """Single elements and short lines of a tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._reader, self._held = tensor, Reader(check=False), None
        is_slow = not all(record.is_at_hand() for record in tensor._records())
        if tensor.size <= (HELD_IF_SLOW if is_slow else SMALL):
            self._held = self.box(whole(tensor.shape))

    def box(self, box: Box) -> Array:
        if self._held is not None:
            return np.asarray(self._held[tuple(slice(a.start, a.stop) for a in box)])
        return np.asarray(numbers(self._tensor._borrow(box, self._reader), self._tensor.dtype))

    def at(self, positions: Array) -> Array:
        if self._held is not None:
            return np.asarray(self._held.reshape(-1)[positions])
        places = zip(*np.unravel_index(positions, self._tensor.shape), strict=True)
        boxes = (tuple(range(at, at + 1) for at in place) for place in places)
        return np.concatenate([self.box(box).reshape(-1) for box in boxes])

    def sample(self, count: int) -> tuple[Array, Array]:
        """Positions and values. Zeros, which fit anywhere in a pruned tensor, are avoided."""
        if self._held is not None:
            every = np.flatnonzero(self._held)
            positions = every[_draws(len(every), count)] if len(every) else every
            return positions, self.at(positions)
        positions, values = _draws(self._tensor.size, MOST_DRAWS), []
        for start in range(0, MOST_DRAWS, count):
            values.append(self.at(positions[start : start + count]))
            if np.count_nonzero(found := np.concatenate(values)) >= count:
                break
        chosen = np.argsort(found == 0, kind="stable")[:count]
        return positions[chosen], found[chosen]


_FRACTIONS = np.random.default_rng(0).random(MOST_DRAWS)


def _draws(size: int, count: int) -> Array:
    return (_FRACTIONS[:count] * size).astype(np.int64)
