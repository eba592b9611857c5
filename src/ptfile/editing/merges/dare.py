"""DARE's dropping: each change keeps a random share of its values (Yu and others, 2023).

As in mergekit, the rest is scaled so that the sum of its magnitudes is what it was.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from hashlib import blake2b
from math import ceil

import numpy as np

from ptfile.dtypes import DType
from ptfile.kernels.arrays import Array
from ptfile.kernels.changes import LANES, LARGEST_DRAW, Term, sum_magnitudes
from ptfile.kernels.sums import Values
from ptfile.tensors.merged import MergeInputs

LEAST_SUM = 1e-7  # below which mergekit does not rescale


def find_terms(
    inputs: MergeInputs, weights: Sequence[float], density: float, seed: int
) -> Iterator[Term]:
    assert inputs.base is not None
    limit = ceil(density * (LARGEST_DRAW + 1)) - 1
    for index, (tensor, weight) in enumerate(zip(inputs.tensors, weights, strict=True)):
        text = f"{seed:x} {index} {inputs.name}".encode(errors="surrogatepass")
        key = int.from_bytes(blake2b(text, digest_size=8).digest(), "little")
        term = Term(weight, key=key, limit=limit)
        if limit != LARGEST_DRAW:
            add = partial(_sum, inputs.precision, term)
            sums = inputs.total((tensor, inputs.base), add, np.zeros((2, LANES)))
            before, after = sums.sum(axis=1).tolist()
            if after >= LEAST_SUM:
                term = term._replace(scale=before / after)
        yield term


def _sum(precision: DType, term: Term, start: int, values: Values, base: Values) -> Array:
    return sum_magnitudes(values, base, precision, term, start)
