"""Verifies candidates on the values: a sample picks a rearrangement, all elements confirm it."""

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
from ptfile.kernels.distances import Distances, compare
from ptfile.operations.match.derivations import (
    OTHER_ORDER,
    Derivation,
    Steps,
    Tensors,
    apply_steps,
    is_plain,
    to_dense,
)
from ptfile.operations.match.fingerprints import make_unchecked_pass
from ptfile.operations.match.name_similarity import mask_numbers
from ptfile.operations.match.rearrangements import (
    Rearrangement,
    list_permutations,
    list_rearrangements,
)
from ptfile.operations.match.sampling import TensorSampler
from ptfile.tensors.base import Array, Box, Shape, Tensor
from ptfile.tensors.computed import CastTensor

FIRST_LOOK, EXACT_SAMPLE, CLOSE_SAMPLE = 4, 12, 64  # elements
ROUNDING_ERROR, _NARROW = 0.004, (DTYPES["bfloat16"], DTYPES["float16"])
MOST_CONFIRMATIONS = 8  # of rearrangements that a sample fits


class _VerifiedSteps(NamedTuple):
    """The steps that turn a source into a target, and the relative error that remains."""

    steps: Steps
    error: float
    is_guess: bool = False  # another order of axes fits too


class Verifier:
    """Compares targets with what candidates make of their sources, and caches the results."""

    def __init__(self, sources: Tensors, targets: Tensors, threads: int | None) -> None:
        self._sources, self._targets, self._threads = sources, targets, threads
        # Layers repeat, so most searches end with what the last one found.
        self._last_found: dict[object, Rearrangement] = {}
        self._orders: dict[object, set[Shape]] = {}  # of the axes: by kind, and by their number
        self._results: dict[tuple[str, Derivation, float], Derivation | None] = {}

    def confirm(
        self, name: str, candidate: Derivation, tolerance: float = 0.0
    ) -> Derivation | None:
        """Return the candidate with its steps, or None if its error exceeds the tolerance."""
        key = (name, candidate, tolerance)
        if key not in self._results:
            self._results[key] = self._verify(*key)
        return self._results[key]

    def forget(self, name: str, candidate: Derivation) -> None:
        """Drop a cached result, which is accepted or is to be tried again when more is known."""
        self._results.pop((name, candidate, 0.0), None)

    def confirm_rounded(self, name: str, near: Derivation) -> Derivation | None:
        """Add a 16-bit cast to a near miss, if the target is the source rounded that way."""
        source, target = self._sources[near.source], self._targets[name]
        is_real = is_plain(target) and source.dtype.kind == target.dtype.kind == "f"
        for dtype in _NARROW if is_real and (near.error or 0) < ROUNDING_ERROR else ():
            laid = CastTensor(CastTensor(apply_steps(source, near.steps[0]), dtype), target.dtype)
            if not self.measure_error(laid, target, must_be_equal=True):
                steps = (*near.steps[0], Step("cast", dtype.name))
                return near._replace(steps=(steps,), error=None)
        return None

    def _verify(self, name: str, candidate: Derivation, tolerance: float) -> Derivation | None:
        """Find the steps for each source of a candidate, or return None if a source has none."""
        target, found, worst = self._targets[name], [], 0.0
        alternatives = candidate.alternatives
        places = candidate.target_slices or (None,)
        for source_name, place in zip(candidate.sources, places, strict=True):
            source, part = self._sources[source_name], target
            if not (is_plain(source) and (is_plain(target) or tolerance)):
                is_copy = candidate.is_whole and self._is_copy(source, target)
                return candidate._replace(steps=((),)) if is_copy else None
            if "c" in (source.dtype.kind, target.dtype.kind) and source.dtype is not target.dtype:
                return None
            if candidate.source_slice:
                source = apply_steps(source, candidate.source_slice.to_steps(source.shape))
            if place:
                part = apply_steps(target, place.to_steps(target.shape))
            if source.size != part.size:
                return None
            kind = (mask_numbers(source_name), mask_numbers(name))
            if not (fit := self._find_steps(source, to_dense(part), kind, tolerance)):
                return None
            found.append(fit.steps)
            worst = max(worst, fit.error)
            if fit.is_guess and not (source_name == name and source.shape == part.shape):
                alternatives = (*candidate.alternatives, OTHER_ORDER)
        error = worst if tolerance else None
        return candidate._replace(steps=tuple(found), error=error, alternatives=alternatives)

    def _is_copy(self, source: Tensor, target: Tensor) -> bool:
        forms = {(each.dtype, each.layout, each.shape) for each in (source, target)}
        return len(forms) == 1 and not self.measure_error(source, target, must_be_equal=True)

    def _find_steps(
        self, source: Tensor, target: Tensor, kind: object, tolerance: float
    ) -> _VerifiedSteps | None:
        """Find the simplest steps that turn a source's values into a target's.

        `kind` is the pair of their names with the numbers masked, which like layers share.
        """
        if not tolerance and target.dtype.kind == "f" and source.dtype is not target.dtype:
            source = CastTensor(source, target.dtype)
        shapes = source.shape, target.shape

        def measure(order: Rearrangement) -> float:
            laid = apply_steps(source, order.to_steps(*shapes))
            return self.measure_error(laid, target, must_be_equal=not tolerance)

        last = self._last_found.get((kind, shapes))
        if last and (error := measure(last)) <= tolerance:
            return _VerifiedSteps(last.to_steps(*shapes), error)
        likely = self._make_sample_filter(source, target, tolerance)
        for order in islice(likely(list_rearrangements(*shapes)), MOST_CONFIRMATIONS):
            if (error := measure(order)) > tolerance:
                continue
            # A tensor that is constant or symmetric fits in several orders.
            strides = order.reduce_strides()
            others = (o for o in list_permutations(*shapes) if o.reduce_strides() != strides)
            if any(measure(o) <= tolerance for o in islice(likely(others), MOST_CONFIRMATIONS)):
                usual = self._find_usual_order(kind, *shapes)
                if usual and (other_error := measure(usual)) <= tolerance:
                    return _VerifiedSteps(usual.to_steps(*shapes), other_error)
                return _VerifiedSteps(order.to_steps(*shapes), error, is_guess=True)
            self._last_found[kind, shapes] = order
            if order in list_permutations(*shapes) and 1 not in source.shape:
                for key in (kind, source.ndim):
                    self._orders.setdefault(key, set()).add(order.axes)
            return _VerifiedSteps(order.to_steps(*shapes), error)
        return None

    def _find_usual_order(self, kind: object, source: Shape, target: Shape) -> Rearrangement | None:
        """Find the one order of axes seen so far in this kind, or else in tensors of this rank."""
        known = self._orders.get(kind) or self._orders.get(len(source), set())
        fitting = [
            Rearrangement(source, axes)
            for axes in known
            if len(axes) == len(source) and tuple(source[axis] for axis in axes) == target
        ]
        return fitting[0] if len(fitting) == 1 else None

    def _make_sample_filter(
        self, source: Tensor, target: Tensor, tolerance: float
    ) -> Callable[[Iterable[Rearrangement]], Iterator[Rearrangement]]:
        """Make a filter that passes the rearrangements under which a sample of elements fits."""
        if target.size < 2:
            return iter
        old, new = TensorSampler(source), TensorSampler(target)
        positions, wanted = new.sample(CLOSE_SAMPLE if tolerance else EXACT_SAMPLE)

        def fits(origins: Array, allowed: float) -> bool:
            found, expected = old.read_at(origins), wanted[: len(origins)]
            if not tolerance:
                return np.array_equal(found, expected, equal_nan=True)
            with np.errstate(all="ignore"):
                return bool(np.linalg.norm(found - expected) <= allowed * np.linalg.norm(expected))

        def is_likely(order: Rearrangement) -> bool:
            origins = order.map_positions(positions)
            # A sample's error strays from the whole's, and a very small one's more.
            return fits(origins[:FIRST_LOOK], 1 + tolerance) and fits(origins, 1.5 * tolerance)

        return partial(filter, is_likely)

    def measure_error(
        self, source: Tensor, target: Tensor, *, must_be_equal: bool = False
    ) -> float:
        """Return the relative error between two tensors of one shape.

        With `must_be_equal`, the first difference ends the read, and the error is infinite.
        """
        source, target = to_dense(source), to_dense(target)
        reading, total = make_unchecked_pass([source, target], self._threads), Distances()

        def compare_box(box: Box) -> Distances:
            old, new = (reading.values(side, box).reshape(-1) for side in (source, target))
            return compare(old, new, (source.dtype, target.dtype))

        def add(found: Distances) -> None:
            nonlocal total
            if found.differing and must_be_equal:
                raise _FirstDifference
            total = total.plus(found)

        with suppress(_FirstDifference):
            if target.size:
                reading.run(reading.map([source, target], compare_box, add, any_order=True))
            return total.rel_norm
        return inf


class _FirstDifference(Exception):
    """Ends a comparison at its first difference."""
