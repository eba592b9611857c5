"""The linear method: each source counts with its weight. With a base, it is task arithmetic."""

from __future__ import annotations

from collections.abc import Sequence

from ptfile.kernels.changes import Term
from ptfile.tensors.merged import MergeInputs


def find_terms(inputs: MergeInputs, weights: Sequence[float]) -> list[Term]:
    return [Term(weight) for weight in weights]
