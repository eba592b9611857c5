"""The table of adapter methods. Each names the keys that it explains, and gives an `Update`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ptfile.editing.adapters.methods import difference, loha, lokr, lora
from ptfile.editing.adapters.methods.update import Update
from ptfile.tensors.base import Tensor


class Method(NamedTuple):
    name: str
    suffixes: Mapping[str, str]  # how a key ends, and the role that its tensor then has
    # From a layer's tensors by their roles: its update, and the rank that divides its alpha.
    build: Callable[[Mapping[str, Tensor]], tuple[Update, int | None]] | None = None
    target: str = "weight"


class Piece(NamedTuple):
    """What a key stands for."""

    layer: str
    role: str
    suffix: str
    method: Method


def _name_only(name: str, *roles: str) -> Method:
    return Method(name, {f".{role}": role for role in roles})


LORA = Method("LoRA", lora.SUFFIXES, lora.build)
LOHA = Method("LoHa", loha.SUFFIXES, loha.build)
LOKR = Method("LoKr", lokr.SUFFIXES, lokr.build)
DIFFERENCE = Method("a whole difference", difference.SUFFIXES, difference.build)
BIAS_DIFFERENCE = Method("a bias's difference", difference.BIAS_SUFFIXES, difference.build, "bias")
SHARED = _name_only("any method", "alpha", "dora_scale")
MLX = _name_only("mlx-lm's LoRA", "lora_a", "lora_b")  # which is read with its config, as PEFT's is
METHODS = (
    *(LORA, LOHA, LOKR, DIFFERENCE, BIAS_DIFFERENCE, SHARED, MLX),
    # These are known so that they can be refused by name.
    _name_only("OFT", "oft_blocks", "oft_diag", "rescale"),
    _name_only("GLoRA", "a1.weight", "a2.weight", "b1.weight", "b2.weight"),
    _name_only("a Tucker core in LoHa or LoKr", "hada_t1", "hada_t2", "lokr_t1", "lokr_t2"),
    _name_only("a change of shape", "reshape_weight"),
)
JOINED = (LORA, DIFFERENCE, BIAS_DIFFERENCE)  # whose sum is of the same method again
_SUFFIXES = tuple(suffix for method in METHODS for suffix in method.suffixes)


def parse_key(key: str) -> Piece | None:
    """Split a key into its layer and its role, if a method explains it."""
    for method in METHODS if key.endswith(_SUFFIXES) else ():
        for suffix, role in method.suffixes.items():
            if key.endswith(suffix):
                return Piece(key.removesuffix(suffix), role, suffix, method)
    return None
