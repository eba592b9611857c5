"""LoHa: the change is two products of thin matrices, multiplied element by element."""

from __future__ import annotations

import operator
from collections.abc import Mapping

from ptfile import lazy
from ptfile.editing.adapters.methods.update import Computed, Update, require_roles
from ptfile.errors import CorruptError
from ptfile.tensors.base import Tensor
from ptfile.tensors.elementwise import Elementwise

SUFFIXES = {f".hada_{role}": role for role in ("w1_a", "w1_b", "w2_a", "w2_b")}


def build(pieces: Mapping[str, Tensor]) -> tuple[Update, int | None]:
    require_roles(pieces, SUFFIXES.values())
    first, second = (lazy.matmul(pieces[f"{w}_a"], pieces[f"{w}_b"]) for w in ("w1", "w2"))
    if first.shape != second.shape:
        raise CorruptError(f"its two products differ in shape: {first!r} and {second!r}")
    return Computed(Elementwise(operator.mul, [first, second]), "LoHa"), len(pieces["w1_b"])
