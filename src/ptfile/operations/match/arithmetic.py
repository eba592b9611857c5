"""Finds the constants of the arithmetic that makes a target: a factor, an offset, or a norm's eps.

One block of the elements gives the constants, and all the elements confirm them.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from math import copysign, isclose, isfinite, log10, sqrt
from typing import NamedTuple

import numpy as np
from ml_dtypes import finfo

from ptfile.dtypes import DTYPES, DType, numpy_dtype
from ptfile.editing.maps.document import Recipe, Step
from ptfile.operations.match.comparisons import holds_everywhere, measure_error
from ptfile.operations.match.derivations import (
    OTHER_CONSTANT,
    Fit,
    Steps,
    Tensors,
    apply_steps,
    evaluate,
    list_operands,
)
from ptfile.operations.match.formulas import USUAL_EPS
from ptfile.operations.match.sampling import read_first_block
from ptfile.tensors.base import Array, Tensor
from ptfile.tensors.computed import CastTensor

SLACK = 2e-6  # relative: what float32 arithmetic gives in another order of operations
LAST_BITS = 2**-22  # of a float32, relative
FEWEST_EXACT = 64  # elements; to fewer, some odd eps may give the very same bits
FEWEST_FITTED = 3  # elements; to fewer, some eps fits any BatchNorm
LEAST_CHANGE = 0.01  # relative: training may make a smaller factor or offset
FEWEST_BITS = 32  # in which a target must agree with constants that were fitted to it
WIDEST = 1 << 14  # of a layer; the roots of larger numbers lie too close to prove anything
COARSE = 0.05  # a quantizer's error under which a factor has several plausible values
_NARROW = (DTYPES["bfloat16"], DTYPES["float16"])
_FOLDS = ("fold_weight", "fold_bias")


class _Attempt(NamedTuple):
    """A recipe with its eps, and the steps that follow the rearrangement of its result."""

    recipe: Recipe
    ending: Steps = ()


class ArithmeticFitter:
    """Fits arithmetic to one target, for a recipe whose result the steps `moves` lay out like it.

    `tolerance` is the relative error that a quantizer explains, and 0 without one.
    """

    def __init__(
        self,
        sources: Tensors,
        recipe: Recipe,
        moves: Steps,
        target: Tensor,
        tolerance: float,
        threads: int | None,
    ) -> None:
        self._sources, self._recipe, self._moves = sources, recipe, moves
        self._target, self._tolerance, self._threads = target, tolerance, threads
        self._dtype = target.dtype  # to which the result is taken to be rounded

    def fit(self) -> Fit | None:
        """Return the simplest arithmetic that gives all of the target, if any does."""
        with np.errstate(all="ignore"):
            for dtype in self._list_roundings():
                self._dtype = dtype
                for attempts in self._list_attempts():
                    if attempts and (fit := self._confirm(self._choose(attempts))):
                        return fit
        return None

    @cached_property
    def _wanted(self) -> Array:
        return read_first_block(self._target)

    @cached_property
    def _typical_size(self) -> float:
        return float(np.sqrt(np.mean(np.square(self._wanted[np.isfinite(self._wanted)]))))

    def _list_roundings(self) -> Iterator[DType]:
        """Yield the target's dtype, and each narrower one that its values may have gone through."""
        yield self._target.dtype
        for dtype in () if self._tolerance else _NARROW:
            rounded = self._wanted.astype(numpy_dtype(dtype)).astype(np.float64)
            if dtype is not self._target.dtype and np.array_equal(rounded, self._wanted):
                yield dtype

    def _make(self, attempt: _Attempt) -> Tensor:
        return apply_steps(evaluate(attempt.recipe, self._sources), self._moves + attempt.ending)

    def _list_attempts(self) -> Iterator[list[_Attempt]]:
        """Yield each kind of arithmetic, the simplest first, with its plausible constants."""
        recipe = self._recipe
        if any(step.verb in _FOLDS for step in recipe.steps):
            yield [_Attempt(_set_eps(recipe, eps)) for eps in self._list_eps()]
            return
        yield [_Attempt(recipe)]
        if not self._is_distinctive():
            return
        given, wanted = read_first_block(self._make(_Attempt(recipe))), self._wanted
        least = min(max(LEAST_CHANGE, 10 * self._tolerance), 0.25)

        def list_factors(offset: float) -> list[Step]:
            factors = self._list_constants(wanted - offset, given)
            return [Step("scale", factor) for factor in factors if abs(factor - 1) > least]

        yield [_Attempt(recipe, (step,)) for step in list_factors(0)]
        offsets = self._list_constants(wanted - given, np.ones_like(given))
        least_offset = least * max(self._typical_size, 1)
        yield [_Attempt(recipe, (Step("offset", c),)) for c in offsets if abs(c) > least_offset]
        slope = _solve(wanted - wanted.mean(), given - given.mean())
        offset = _round(wanted.mean() - slope * given.mean(), 3)
        if abs(offset) > least_offset:
            yield [_Attempt(recipe, (s, Step("offset", offset))) for s in list_factors(offset)]

    def _is_distinctive(self) -> bool:
        """Whether the target varies so much that no constants fit an unrelated source by chance."""
        noise = max(self._find_bounds(self._wanted).mean(), self._tolerance * self._typical_size)
        bits = (self._wanted.size - 2) * np.log2(self._wanted.std() / noise)
        return bool(bits >= FEWEST_BITS) and len(np.unique(self._wanted)) > 3

    def _list_constants(self, gap: Array, slope: Array) -> list[float]:
        """List the plausible values of c in `gap = c * slope`, or none if no value fits."""
        if self._tolerance:
            return _list_round_numbers(_solve(gap, slope))
        counts = slope != 0
        middles = gap[counts] / slope[counts]
        margins = (self._find_bounds(self._wanted) / np.abs(slope))[counts]
        low, high = (
            (middles - margins).max(initial=-np.inf),
            (middles + margins).min(initial=np.inf),
        )
        return _list_round_numbers(float(low + high) / 2) if low <= high else []

    def _list_eps(self) -> list[float]:
        """List the usual values of a BatchNorm's eps, and those that the secant method finds."""

        def read(eps: float) -> Array:
            return read_first_block(self._make(_Attempt(_set_eps(self._recipe, eps))))

        if self._wanted.size < FEWEST_FITTED:
            return list(USUAL_EPS)
        eps, other = USUAL_EPS
        if np.array_equal(block := read(eps), self._wanted):
            return [eps]
        for _ in range(5):
            change = _solve(self._wanted - block, (read(other) - block) / (other - eps))
            eps = max(eps + change, eps / 8) if abs(change) < 1 else eps
            block, other = read(eps), 1.05 * eps + 1e-5
        power = _round(10.0 ** round(log10(eps)), 1)
        return [*USUAL_EPS, power, *(_round(eps, digits) for digits in (1, 2, 3, 4)), 0.0]

    def _choose(self, attempts: list[_Attempt]) -> _Attempt:
        """Choose the first attempt that fits the block about as well as the best one."""
        if len(attempts) == 1:
            return attempts[0]
        errors = []
        for attempt in attempts:
            block = read_first_block(CastTensor(self._make(attempt), self._dtype))
            errors.append(np.nan_to_num(np.linalg.norm(block - self._wanted), nan=np.inf))
            if not errors[-1]:
                break
        margin = max(8 / self._wanted.size, 0.002) if self._tolerance else 0.25
        is_exact = not min(errors) and (attempts[0].ending or self._wanted.size >= FEWEST_EXACT)
        noise = 0 if is_exact else LAST_BITS * np.linalg.norm(self._wanted)
        return attempts[int(np.argmax(np.array(errors) <= min(errors) * (1 + margin) + noise))]

    def _confirm(self, attempt: _Attempt) -> Fit | None:
        """Compare an attempt's result with all of the target."""
        made, steps = self._make(attempt), attempt.ending
        if self._tolerance:
            gap = np.linalg.norm(read_first_block(made) - self._wanted)
            if gap > 2 * self._tolerance * np.linalg.norm(self._wanted):
                return None
            error = measure_error(made, self._target, self._threads)
            doubts = (OTHER_CONSTANT,) if steps and self._tolerance > COARSE else ()
            return Fit(steps, error, doubts, attempt.recipe) if error <= self._tolerance else None
        if self._dtype is not self._target.dtype:
            steps = (*steps, Step("cast", self._dtype.name))
        rounded = CastTensor(made, self._dtype)
        is_equal = not measure_error(rounded, self._target, self._threads, must_be_equal=True)
        is_calculated = attempt.recipe.steps or attempt.ending
        if is_equal or (
            is_calculated and holds_everywhere(self._is_close, made, self._target, self._threads)
        ):
            return Fit(steps, 0.0, (), attempt.recipe)
        return None

    def _is_close(self, made: Array, wanted: Array) -> bool:
        with np.errstate(all="ignore"):
            return bool(np.all(np.abs(made - wanted) <= self._find_bounds(wanted)))

    def _find_bounds(self, wanted: Array) -> Array:
        """Find how far from each element of the target the unrounded result may lie."""
        kind, slack = finfo(numpy_dtype(self._dtype)), SLACK  # type: ignore[no-untyped-call]
        is_narrow = self._dtype.name == "float16" or all(  # as after `model.half()`
            self._sources[name].dtype is self._dtype for name in list_operands(self._recipe)
        )
        if is_narrow and not {*_FOLDS, "weight_norm"}.isdisjoint(self._recipe.verbs()):
            slack = max(slack, 2 * float(kind.eps))  # each of its operations may have been rounded
        sizes = np.maximum(np.abs(wanted), float(kind.smallest_normal))
        rounding = np.ldexp(float(kind.eps) / 4, np.frexp(sizes)[1])
        return np.asarray(rounding + slack * (sizes + self._typical_size))


def _set_eps(recipe: Recipe, eps: float) -> Recipe:
    steps = (step._replace(value=eps) if step.verb in _FOLDS else step for step in recipe.steps)
    return recipe._replace(steps=tuple(steps))


def _solve(gap: Array, slope: Array) -> float:
    """Solve `gap = c * slope` for c by least squares."""
    return float(np.sum(gap * slope) / np.sum(slope * slope))


def _round(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")


def is_round(number: float) -> bool:
    """Whether a number is so short that it is unlikely to have been calculated from weights."""
    size = abs(number)
    is_short = any(isclose(each, _round(each, 2), rel_tol=1e-12) for each in (size, 1 / size))
    square = max(size, 1 / size) ** 2  # of a layer's width, whose root scales its weights
    return is_short or (square <= WIDEST and isclose(square, round(square), rel_tol=1e-12))


def _list_round_numbers(near: float) -> list[float]:
    """List the numbers near one that people write, such as 0.3 and 1 / sqrt(48), the shortest first."""
    if not (isfinite(near) and 1e-30 < abs(near) < 1e30):
        return []
    found = []
    for digits in range(1, 9):
        roots = sqrt(_round(near**2, digits)), 1 / sqrt(_round(near**-2, digits))
        found += [_round(near, digits), 1 / _round(1 / near, digits)]
        found += [copysign(root, near) for root in roots]
    return [number for number in dict.fromkeys(found) if abs(number / near - 1) < 0.02]
