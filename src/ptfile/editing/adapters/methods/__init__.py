"""The table of adapter methods. Each names the keys that it explains, and gives an `Update`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ptfile.editing.adapters.methods import lora


class Method(NamedTuple):
    name: str
    suffixes: Mapping[str, str]  # how a key ends, and the role that its tensor then has


class Piece(NamedTuple):
    """What a key stands for."""

    layer: str
    role: str
    suffix: str
    method: Method


LORA = Method("LoRA", lora.SUFFIXES)
METHODS = (LORA,)


def parse_key(key: str) -> Piece | None:
    """Split a key into its layer and its role, if a method explains it."""
    for method in METHODS:
        for suffix, role in method.suffixes.items():
            if key.endswith(suffix):
                return Piece(key.removesuffix(suffix), role, suffix, method)
    return None
