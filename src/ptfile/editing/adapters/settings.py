"""An adapter's `adapter_config.json`. A setting that is on, and not known here, is an error."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from ptfile.errors import CorruptError, UnsupportedError
from ptfile.text import quoted, shorten
from ptfile.trees.patterns import compile_bounded

CONFIG = "adapter_config.json"
_FOLLOWED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern"),
    *("fan_in_fan_out", "bias", "lora_bias", "modules_to_save", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("init_lora_weights", "task_type"),
}
# They describe the adapter, steer its training, or do nothing unless another setting is on.
_IDLE = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("lora_dropout", "eva_config", "runtime_config", "merge_weights"),
    *("megatron_core", "qalora_group_size"),
}
_STARTS_THAT_LEAVE_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")
MOST_WAYS = 1 << 24  # in which a pattern may try to match one name


class AdapterConfig:
    def __init__(self, config: Mapping[str, Any]) -> None:
        _refuse_unknown(config)
        self._rank, self._alpha = config.get("r", 8), config.get("lora_alpha", 8)
        self._ranks = _by_pattern(config, "rank_pattern")
        self._alphas = _by_pattern(config, "alpha_pattern")
        self._is_stabilised = _flag(config, "use_rslora")
        self.is_dora, self.has_lora_bias = _flag(config, "use_dora"), _flag(config, "lora_bias")
        self.is_transposed = _flag(config, "fan_in_fan_out")
        self.keeps_ties = _flag(config, "ensure_weight_tying")
        self.trains_biases = config.get("bias") not in ("none", None)
        self.task = config.get("task_type")
        origin = config.get("auto_mapping")  # PEFT writes it for an adapter without a task
        self.model_class = origin.get("base_model_class") if isinstance(origin, dict) else None
        self._saved = _names(config, "modules_to_save")
        self._config = config

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = next((n for key, n in self._ranks if key.match(module)), self._rank)
        alpha = next((n for key, n in self._alphas if key.match(module)), self._alpha)
        if type(rank) is not int or not 0 < rank < 1 << 32:
            raise CorruptError(f"{CONFIG} gives the rank {rank!r:.40}")
        if type(alpha) not in (int, float) or not abs(alpha) < 1e38:
            raise CorruptError(f"{CONFIG} gives the alpha {alpha!r:.40}")
        return rank, alpha / (math.sqrt(rank) if self._is_stabilised else rank)

    def saves(self, name: str) -> bool:
        """Whether a tensor lies in one of `modules_to_save`."""
        return any(f"{ending}." in name for ending in self._saved)

    def surely_targets(self, module: str) -> bool:
        """Whether PEFT would adapt a layer that is numbered otherwise than one which it did."""
        config, wanted = self._config, self._config.get("target_modules")
        is_narrowed = config.get("layers_to_transform") not in (None, [])
        if is_narrowed or config.get("exclude_modules") or self.saves(f"{module}."):
            return False
        if isinstance(wanted, str):
            pattern = compile_bounded(wanted, MOST_WAYS)
            return wanted == "all-linear" or bool(pattern and pattern.fullmatch(module))
        return any(f".{module}".endswith(f".{end}") for end in _names(config, "target_modules"))


def _refuse_unknown(config: Mapping[str, Any]) -> None:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise UnsupportedError(f"its peft_type is {kind!r:.60}, and only LORA can be folded")
    if (start := config.get("init_lora_weights")) not in _STARTS_THAT_LEAVE_THE_BASE:
        raise UnsupportedError(
            f"its init_lora_weights is {start!r:.60}, so it belongs on a base that PEFT has changed; "
            "save it as a plain LoRA, with PEFT's path_initial_model_for_weight_conversion"
        )
    for key, value in config.items():
        if value and key not in _FOLLOWED and key not in _IDLE:
            raise UnsupportedError(
                f"its setting {quoted(key)} is {shorten(repr(value), 60)}, which ptfile cannot "
                "follow; merge it with PEFT"
            )


def _flag(config: Mapping[str, Any], key: str) -> bool:
    if config.get(key) not in (True, False, None):
        raise CorruptError(f"{key} in {CONFIG} is neither true nor false")
    return bool(config.get(key))


def _names(config: Mapping[str, Any], key: str) -> list[str]:
    names = config.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise CorruptError(f"{key} in {CONFIG} is no list of names")
    return names


def _by_pattern(config: Mapping[str, Any], key: str) -> list[tuple[re.Pattern[str], Any]]:
    entries, found = config.get(key) or {}, []
    if not isinstance(entries, dict):
        raise CorruptError(f"{key} in {CONFIG} is no JSON object")
    for text, value in entries.items():
        if (pattern := compile_bounded(rf"(.*\.)?({text})$", MOST_WAYS)) is None:
            problem = "is no regular expression, or one that could take too long"
            raise UnsupportedError(f"{quoted(text)} in its {key} {problem}")
        found.append((pattern, value))
    return found
