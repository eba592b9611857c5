"""LoKr: the change is the Kronecker product of two matrices, of which each may be of low rank."""

from __future__ import annotations

from collections.abc import Mapping

from ptfile import lazy
from ptfile.editing.adapters.methods.update import Computed, Update, require_roles
from ptfile.errors import CorruptError
from ptfile.tensors.arithmetic import Kronecker
from ptfile.tensors.base import Tensor

SUFFIXES = {f".lokr_{role}": role for role in ("w1", "w1_a", "w1_b", "w2", "w2_a", "w2_b")}


def build(pieces: Mapping[str, Tensor]) -> tuple[Update, int | None]:
    sides = [[w] if w in pieces else [f"{w}_a", f"{w}_b"] for w in ("w1", "w2")]
    require_roles(pieces, [role for side in sides for role in side])
    if any(tensor.ndim < 2 for tensor in pieces.values()):
        raise CorruptError("a factor is no matrix")
    matrices = {role: lazy.reshape(tensor, (len(tensor), -1)) for role, tensor in pieces.items()}
    left, right = (
        lazy.matmul(*map(matrices.get, side)) if side[1:] else matrices[side[0]] for side in sides
    )
    ranks = [len(pieces[side[1]]) for side in sides if side[1:]]
    return Computed(Kronecker(left, right), "LoKr"), ranks[-1] if ranks else None
