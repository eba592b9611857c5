"""Slerp: the arc between two tensors, or between their changes from a base (Shoemake, 1985)."""

from __future__ import annotations

from collections.abc import Sequence
from math import acos, sin, sqrt

import numpy as np

from ptfile.kernels.arrays import Array
from ptfile.kernels.changes import LANES, Term, sum_products
from ptfile.kernels.sums import Values
from ptfile.tensors.merged import MergeInputs

PARALLEL = 0.9995  # the cosine beyond which mergekit takes the line


def find_terms(inputs: MergeInputs, weights: Sequence[float]) -> list[Term]:
    """Find the two factors that give the point at the second weight's share of the arc."""
    share, cosine = weights[1] / sum(weights), _measure_cosine(inputs)
    # Opposite tensors have no one arc between them, and the factors grow without bound.
    if not -PARALLEL <= cosine < (PARALLEL if inputs.base is None else 1):
        return [Term(1 - share), Term(share)]
    angle = acos(cosine)
    return [Term(sin(part * angle) / sin(angle)) for part in (1 - share, share)]


def _measure_cosine(inputs: MergeInputs) -> float:
    def multiply(_: int, first: Values, second: Values, base: Values | None = None) -> Array:
        return sum_products(first, second, base, inputs.precision)

    with np.errstate(all="ignore"):
        sums = inputs.total(inputs.with_base, multiply, np.zeros((3, LANES)))
        first, second, product = sums.sum(axis=1).tolist()
    lengths = sqrt(first) * sqrt(second)
    return product / lengths if lengths else 0.0
