"""LoRA: the change is the product of two thin matrices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ptfile import lazy
from ptfile.editing.adapters.methods.update import Update, require_roles
from ptfile.errors import CorruptError
from ptfile.tensors.base import Shape, Tensor

_SPELLINGS = (
    (".lora_A.weight", ".lora_B.weight"),
    (".lora_A.default.weight", ".lora_B.default.weight"),
    (".lora_A", ".lora_B"),
    (".lora_down.weight", ".lora_up.weight"),
    (".lora.down.weight", ".lora.up.weight"),
    ("_lora.down.weight", "_lora.up.weight"),
    (".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight"),
)
SUFFIXES = {
    **{down: "A" for down, _ in _SPELLINGS},
    **{up: "B" for _, up in _SPELLINGS},
    ".lora_mid.weight": "mid",
    **{
        f".lora_{role}{name}{last}": role
        for role in ("embedding_A", "embedding_B", "magnitude_vector")
        for name in ("", ".default")
        for last in ("", ".weight")
    },
    ".lora_B.bias": "B.bias",
    ".lora_B.default.bias": "B.bias",
}


@dataclass(frozen=True)
class LowRank(Update):
    down: Tensor  # lora_A: the rank, by the inputs and any kernel
    up: Tensor  # lora_B: the outputs, by the rank

    @property
    def shape(self) -> Shape:
        return (len(self.up), *self.down.shape[1:])

    def compute_change(self, is_transposed: bool) -> Tensor:
        rank = len(self.down)
        up, down = lazy.reshape(self.up, (-1, rank)), lazy.reshape(self.down, (rank, -1))
        if is_transposed:
            return lazy.matmul(lazy.permute(down, (1, 0)), lazy.permute(up, (1, 0)))
        return lazy.matmul(up, down)

    def describe(self) -> str:
        return f"rank {len(self.down)}, scaled by {self.scale:.6g}"


def build(pieces: Mapping[str, Tensor]) -> tuple[Update, int | None]:
    is_embedding = "embedding_A" in pieces
    factors = ("embedding_A", "embedding_B") if is_embedding else ("A", "B")
    require_roles(pieces.keys() - {"mid", "magnitude_vector", "B.bias"}, factors)
    down, up = (pieces[role] for role in factors)
    if "mid" in pieces:
        down = _absorb_core(pieces["mid"], down)
    if min(down.ndim, up.ndim) < 2 or up.shape[1:] != (len(down), *[1] * (up.ndim - 2)):
        raise CorruptError(f"its factors {list(down.shape)} and {list(up.shape)} do not fit")
    magnitude, bias = pieces.get("magnitude_vector"), pieces.get("B.bias")
    return LowRank(down, up, is_embedding=is_embedding, magnitude=magnitude, bias=bias), len(down)


def _absorb_core(core: Tensor, down: Tensor) -> Tensor:
    """Make one factor of a Tucker convolution's core, which has the kernel, and its 1x1 `down`."""
    if core.ndim < 3 or down.ndim < 2 or down.size != core.shape[1] * down.shape[1]:
        raise CorruptError(f"its factors {list(down.shape)} and {list(core.shape)} do not fit")
    kernel, last = range(2, core.ndim), core.ndim - 1
    rows = lazy.reshape(lazy.permute(core, (0, *kernel, 1)), (-1, core.shape[1]))
    product = lazy.matmul(rows, lazy.reshape(down, (core.shape[1], -1)))
    product = lazy.reshape(product, (len(core), *core.shape[2:], -1))
    return lazy.permute(product, (0, last, *range(1, last)))
