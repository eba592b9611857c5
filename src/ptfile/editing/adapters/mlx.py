"""Translates an adapter of mlx-lm into PEFT's terms."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ptfile import lazy
from ptfile.editing.adapters.names import is_embedding
from ptfile.editing.adapters.settings import CONFIG, MOST_RANK, WRITTEN_BY_MLX
from ptfile.errors import CorruptError, UnsupportedError
from ptfile.tensors.base import Tensor
from ptfile.text import quoted


def is_config(config: Mapping[str, Any]) -> bool:
    return "lora_parameters" in config and "peft_type" not in config


def translate(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Give the config and the tensors of the PEFT adapter that does the same."""
    kind = config.get("fine_tune_type", "dora" if config.get("use_dora") else "lora")
    if kind not in ("lora", "dora"):
        raise UnsupportedError(
            f"its fine_tune_type is {kind!r:.60}, which is no LoRA", advice="use mlx_lm.fuse"
        )
    given = config["lora_parameters"] if isinstance(config["lora_parameters"], dict) else {}
    rank, scale = given.get("rank", 0), given.get("scale", "")
    if type(rank) is not int or type(scale) not in (int, float) or not 0 < rank < MOST_RANK:
        raise CorruptError(f"lora_parameters in {CONFIG} lacks a rank or a scale")
    translated, stacks = dict(tensors), []
    for module in (key.removesuffix(".lora_a") for key in tensors if key.endswith(".lora_a")):
        a, b = translated.pop(f"{module}.lora_a"), translated.pop(f"{module}.lora_b", None)
        if b is None:
            raise UnsupportedError(f"it lacks {quoted(f'{module}.lora_b')}")
        if a.ndim != b.ndim or b.ndim not in (2, 3):
            raise CorruptError(f"the factors of {quoted(module)} are {a!r} and {b!r}")
        if b.ndim == 3:  # by expert, and outputs first
            stacks.append(f"{module}.weight")
            down = lazy.reshape(a, (-1, a.shape[-1]))
            up = lazy.reshape(lazy.permute(b, (1, 2, 0)), (b.shape[1], -1))
        elif is_embedding(f"{module}.weight"):
            down, up = b, a
        else:
            down, up = lazy.permute(a, (1, 0)), lazy.permute(b, (1, 0))
        translated |= {f"{module}.lora_A": down, f"{module}.lora_B": up}
        if f"{module}.m" in translated:
            translated[f"{module}.lora_magnitude_vector"] = translated.pop(f"{module}.m")
    settings = {"r": rank, "lora_alpha": scale * rank, "use_dora": kind == "dora"}
    return settings | {"target_parameters": stacks, "peft_version": WRITTEN_BY_MLX}, translated
