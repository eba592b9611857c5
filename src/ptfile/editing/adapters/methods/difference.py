"""A whole difference, which is added as it is."""

from __future__ import annotations

from collections.abc import Mapping

from ptfile.editing.adapters.methods.update import Computed, Update
from ptfile.tensors.base import Tensor

SUFFIXES = {".diff": "difference", ".w_norm": "difference"}
BIAS_SUFFIXES = {".diff_b": "difference", ".b_norm": "difference"}


def build(pieces: Mapping[str, Tensor]) -> tuple[Update, int | None]:
    return Computed(pieces["difference"], "a whole difference"), None
