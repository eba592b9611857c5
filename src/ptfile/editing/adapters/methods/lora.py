"""LoRA: the change is the product of two thin matrices."""

from __future__ import annotations

from dataclasses import dataclass

from ptfile import lazy
from ptfile.editing.adapters.methods.update import Update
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
