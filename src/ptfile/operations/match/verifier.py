"""Verifies candidates on the values: a sample picks a rearrangement, all elements confirm it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import islice
from math import hypot

import numpy as np

from ptfile.editing.maps.document import Recipe
from ptfile.errors import UsageError
from ptfile.operations.match.arithmetic import ArithmeticFitter
from ptfile.operations.match.comparisons import measure_error
from ptfile.operations.match.derivations import (
    OTHER_ORDER,
    Derivation,
    Fit,
    Steps,
    Tensors,
    apply_steps,
    evaluate,
    is_plain,
    to_dense,
)
from ptfile.operations.match.name_similarity import mask_numbers
from ptfile.operations.match.rearrangements import (
    Rearrangement,
    list_moves_within_axes,
    list_other_orders,
    list_permutations,
    list_rearrangements,
)
from ptfile.operations.match.sampling import (
    FEW_DRAWS,
    GREATEST_LOSS,
    TensorSampler,
    estimate_quantization_error,
)
from ptfile.tensors.base import Array, Shape, Tensor
from ptfile.tensors.computed import CastTensor

FIRST_LOOK, EXACT_SAMPLE, CLOSE_SAMPLE = 6, 12, 64  # elements
LEAST_REACH = 0.3  # the sine of the angle between samples that go together; wrong orders give 0.8
MOST_CONFIRMATIONS = 8  # of rearrangements that a sample fits


class _SampleFilter:
    """Passes the rearrangements under which a sample of a target's elements fits a source.

    `reach` is 0 if the elements must be equal. Otherwise they need only correlate.
    """

    def __init__(self, source: Tensor, target: Tensor, reach: float) -> None:
        self._source, self._target, self._reach = source, target, reach

    @cached_property
    def _old(self) -> TensorSampler:
        return TensorSampler(self._source)

    @cached_property
    def _new(self) -> TensorSampler:
        return TensorSampler(self._target)

    @cached_property
    def _sample(self) -> tuple[Array, Array]:
        return self._new.sample(CLOSE_SAMPLE if self._reach else EXACT_SAMPLE)

    def __call__(self, orders: Iterable[Rearrangement]) -> Iterator[Rearrangement]:
        likely = orders if self._target.size < 2 else filter(self._is_likely, orders)
        return islice(likely, MOST_CONFIRMATIONS)

    def is_conclusive(self) -> bool:
        """Whether the sample correlates in just one order, so that no other need be tried."""
        return bool(self._reach) and self._target.size >= CLOSE_SAMPLE and not self.is_repetitive()

    def is_repetitive(self) -> bool:
        """Whether the target is a weight that has many equal elements, but is not constant."""
        is_weight = self._target.dtype.kind == "f" and self._target.size > 1
        return is_weight and 1 < self._new.count_distinct() <= 0.75 * min(
            self._target.size, FEW_DRAWS
        )

    def _is_likely(self, order: Rearrangement) -> bool:
        origins = order.map_positions(self._sample[0], self._source.shape)
        # A sample's error strays from the whole's, and a very small one's more.
        first = origins[: FIRST_LOOK if self._reach else 2]
        return self._fits(first, 2 * self._reach) and self._fits(origins, self._reach)

    def _fits(self, origins: Array, reach: float) -> bool:
        found, expected = self._old.read_at(origins), self._sample[1][: len(origins)]
        if not reach or not len(origins):
            return np.array_equal(found, expected, equal_nan=True)
        with np.errstate(all="ignore"):
            old, new = (each - each.mean(dtype=np.float64) for each in (found, expected))
            return not (old @ new) ** 2 < (1 - reach**2) * (old @ old) * (new @ new)


class Verifier:
    """Compares targets with what candidates make of their sources, and caches the results."""

    def __init__(self, sources: Tensors, targets: Tensors, threads: int | None) -> None:
        self._sources, self._targets, self._threads = sources, targets, threads
        # Layers repeat, so most searches end with what the last one found.
        self._last_found: dict[object, Rearrangement] = {}
        self._orders: dict[object, set[Shape]] = {}  # of the axes: by kind, and by their number
        self._results: dict[tuple[str, Derivation], Derivation | None] = {}
        self._steps: dict[object, tuple[Steps, ...]] = {}  # so that like tensors share them
        self._source_loss = cache(lambda name: estimate_quantization_error(sources[name]))
        self._target_loss = cache(lambda name: estimate_quantization_error(targets[name]))

    def confirm(self, name: str, candidate: Derivation) -> Derivation | None:
        """Return the candidate with its steps, or None if it does not give the target."""
        if (name, candidate) not in self._results:
            self._results[name, candidate] = self._verify(name, candidate)
        return self._results[name, candidate]

    def forget(self, name: str, candidate: Derivation) -> None:
        """Drop a cached result, which is accepted or is to be tried again when more is known."""
        self._results.pop((name, candidate), None)

    def measure_distance(self, name: str, source: str, most: float) -> Derivation | None:
        """Lay a source out like a target that it does not give, if the error is at most `most`."""
        old, new = to_dense(self._sources[source]), to_dense(self._targets[name])
        likely = _SampleFilter(old, new, 1.5 * most)
        for order in likely(list_rearrangements(old.shape, new.shape)):
            laid = apply_steps(old, order.to_steps(old.shape, new.shape))
            if (error := measure_error(laid, new, self._threads)) <= most:
                return Derivation((source,), error=error)
            if likely.is_conclusive():
                break
        return None

    def _verify(self, name: str, candidate: Derivation) -> Derivation | None:
        """Find the steps for each source of a candidate, or return None if a source has none."""
        fits, alternatives = [], candidate.alternatives
        for at, source in enumerate(candidate.sources):
            if not (fit := self._fit_part(name, candidate, at)):
                return None
            fits.append(fit)
            is_namesake = source == name and self._sources[name].shape == self._targets[name].shape
            if fit.alternatives and not (is_namesake and not fit.steps):
                alternatives = (*candidate.alternatives, *fit.alternatives)
        pairs = zip(candidate.formulas, fits, strict=False)
        steps = tuple(fit.steps for fit in fits)
        return candidate._replace(
            steps=self._steps.setdefault(steps, steps),
            error=max(fit.error for fit in fits) or None,
            alternatives=alternatives,
            formulas=tuple(formula and fit.recipe for formula, fit in pairs),
        )

    def _fit_part(self, name: str, candidate: Derivation, at: int) -> Fit | None:
        """Find the steps that turn one source of a candidate into its part of the target."""
        source_name, target = candidate.sources[at], self._targets[name]
        source, tolerance = self._sources[source_name], 0.0
        if candidate.is_close:
            losses = self._source_loss(source_name), self._target_loss(name)
            tolerance = min(hypot(*losses), GREATEST_LOSS)
        if not (tolerance or (is_plain(source) and is_plain(target))):
            forms = {(each.dtype, each.layout, each.shape) for each in (source, target)}
            is_alike = candidate.is_whole and len(forms) == 1
            return self._fit_equal(source, target, ()) if is_alike else None
        if "c" in (source.dtype.kind, target.dtype.kind) and source.dtype is not target.dtype:
            return None
        recipe, target = candidate.get_recipe(at), to_dense(target)
        cut = candidate.source_slice.to_steps(source.shape) if candidate.source_slice else ()
        source = apply_steps(evaluate(recipe, self._sources), cut)
        if candidate.target_slices:
            target = apply_steps(target, candidate.target_slices[at].to_steps(target.shape))
        if source.size != target.size:
            return None
        kind = (mask_numbers(source_name), mask_numbers(name))
        if candidate.is_close:
            likely = _SampleFilter(source, target, max(1.5 * tolerance, LEAST_REACH))
            fit = partial(self._fit_close, recipe, cut, target, tolerance)
            with suppress(UsageError):  # a formula that gives NaN
                return self._find_steps((source.shape, target.shape), kind, likely, fit)
            return None
        if target.dtype.kind == "f" and source.dtype is not target.dtype:
            source = CastTensor(source, target.dtype)
        likely, fit = _SampleFilter(source, target, 0), partial(self._fit_equal, source, target)
        return self._find_steps((source.shape, target.shape), kind, likely, fit)

    def _fit_equal(self, source: Tensor, target: Tensor, moves: Steps) -> Fit | None:
        laid = apply_steps(source, moves)
        differs = measure_error(laid, target, self._threads, must_be_equal=True)
        return None if differs else Fit(moves, 0.0)

    def _fit_close(
        self, recipe: Recipe, cut: Steps, target: Tensor, tolerance: float, moves: Steps
    ) -> Fit | None:
        fitter = ArithmeticFitter(
            self._sources, recipe, cut + moves, target, tolerance, self._threads
        )
        fit = fitter.fit()
        return fit and fit._replace(steps=moves + fit.steps)

    def _find_steps(
        self,
        shapes: tuple[Shape, Shape],
        kind: object,
        likely: _SampleFilter,
        fit_moves: Callable[[Steps], Fit | None],
    ) -> Fit | None:
        """Find the simplest steps that turn a source's values into a target's.

        `kind` is the pair of their names with the numbers masked, which like layers share.
        """

        def fit(order: Rearrangement | None) -> Fit | None:
            return order and fit_moves(order.to_steps(*shapes))

        if found := fit(self._last_found.get((kind, shapes))):
            return found
        for order in likely(list_rearrangements(*shapes)):
            if not (found := fit(order)):
                if likely.is_conclusive():
                    break
                continue
            guess = found._replace(alternatives=(OTHER_ORDER,))
            # A tensor that is constant or symmetric fits in several orders.
            if any(map(fit, likely(list_other_orders(order, *shapes)))):
                return fit(self._find_usual_order(kind, *shapes)) or guess
            others = list_moves_within_axes(order, shapes[0]) if likely.is_repetitive() else ()
            if any(map(fit, likely(others))):
                return guess
            self._last_found[kind, shapes] = order
            if order in list_permutations(*shapes) and 1 not in shapes[0]:
                for key in (kind, len(shapes[0])):
                    self._orders.setdefault(key, set()).add(order.axes)
            return found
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
