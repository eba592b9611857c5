"""An adapter's `adapter_config.json`. A setting that is on, and not known here, is refused."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ptfile.errors import CorruptError, UnsupportedError, UsageError
from ptfile.losses import Accepted, Loss
from ptfile.text import quoted, shorten
from ptfile.trees.patterns import compile_bounded

CONFIG = "adapter_config.json"
_FOLLOWED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern"),
    *("fan_in_fan_out", "bias", "lora_bias", "modules_to_save", "trainable_token_indices"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("init_lora_weights", "task_type", "target_parameters"),
}
# They describe the adapter, steer its training, or do nothing unless another setting is on.
_IDLE = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("lora_dropout", "eva_config", "runtime_config", "merge_weights"),
    *("megatron_core", "megatron_config", "qalora_group_size", "velora_config", "loftq_config"),
    *("corda_config", "astra_config", "lora_ga_config", "lorap_lr_ratio", "lorap_emb_lr"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),  # the tensors show these
}
_NOTES = ("_", "unsloth")  # how the keys begin that trainers add for themselves
_UNFOLDABLE = {
    *("layer_replication", "alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config"),
    *("kasa_config", "monteclora_config", "enable_lora"),
}
# PEFT trains and saves these for a task, and its older releases do not list them.
_TASK_HEADS = {
    "SEQ_CLS": ("classifier", "score"),
    "TOKEN_CLS": ("classifier", "score"),
    "QUESTION_ANS": ("qa_outputs",),
}
WRITTEN_BY_MLX = "mlx-lm"  # the `peft_version` of a config that was translated
_STARTS_THAT_LEAVE_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
MOST_RANK = 1 << 32  # far above any in use, and safe to calculate with
MOST_WAYS = 1 << 24  # in which a pattern may try to match one name


class AdapterConfig:
    def __init__(self, config: Mapping[str, Any], accepted: Accepted | None = None) -> None:
        _refuse_unknown(config, accepted or Accepted())
        self._rank, self._alpha = config.get("r", 8), config.get("lora_alpha", 8)
        self._ranks = _by_pattern(config, "rank_pattern")
        self._alphas = _by_pattern(config, "alpha_pattern")
        self._is_stabilised = _flag(config, "use_rslora")
        self.is_dora, self.has_lora_bias = _flag(config, "use_dora"), _flag(config, "lora_bias")
        self.is_transposed = _flag(config, "fan_in_fan_out")
        version = str(config.get("peft_version"))
        self.is_from_mlx = version == WRITTEN_BY_MLX
        self.peft_version = tuple(map(int, re.findall("[0-9]{1,9}", version)[:2]))
        self.trains_biases = config.get("bias") not in ("none", None)
        self.task = config.get("task_type")
        origin = config.get("auto_mapping")  # PEFT writes it for an adapter without a task
        self.model_class = origin.get("base_model_class") if isinstance(origin, dict) else None
        self._saved = [*_names(config, "modules_to_save"), *_TASK_HEADS.get(str(self.task), ())]
        self._parameters = _names(config, "target_parameters")
        self._config = config

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = next((n for key, n in self._ranks if key.match(module)), self._rank)
        alpha = next((n for key, n in self._alphas if key.match(module)), self._alpha)
        if type(rank) is not int or not 0 < rank < MOST_RANK:
            raise CorruptError(f"{CONFIG} gives the rank {rank!r:.40}")
        if type(alpha) not in (int, float) or not abs(alpha) < 1e38:
            raise CorruptError(f"{CONFIG} gives the alpha {alpha!r:.40}")
        if self._alpha == 0 and not self._alphas:
            problem = f"{CONFIG} gives the alpha 0, so its factors would change nothing"
            raise UsageError(problem, advice="set lora_alpha to the one that it was trained with")
        return rank, alpha / (math.sqrt(rank) if self._is_stabilised else rank)

    def saves(self, name: str) -> bool:
        """Whether a tensor lies in one of `modules_to_save`."""
        return any(f"{ending}." in name for ending in self._saved)

    def surely_targets(self, module: str) -> bool:
        """Whether PEFT would adapt a layer that is numbered otherwise than one which it did."""
        config = self._config
        is_narrowed = config.get("layers_to_transform") not in (None, [])
        if is_narrowed or config.get("exclude_modules") or self.saves(f"{module}."):
            return False
        return self._is_in_target_modules(module)

    def _is_in_target_modules(self, module: str) -> bool:
        if isinstance(wanted := self._config.get("target_modules"), str):
            pattern = compile_bounded(wanted, MOST_WAYS)
            is_linear = wanted == "all-linear" and not module.endswith("experts")
            return is_linear or bool(pattern and pattern.fullmatch(module))
        return any(_ends_with(module, end) for end in _names(self._config, "target_modules"))

    def list_parameters(self, module: str) -> list[str]:
        """List the parameters of an adapted module that `target_parameters` may mean."""
        names = (
            (f"{module}.{target.rpartition('.')[2]}", target)
            for target in self._parameters
            if "." in target or not self._is_in_target_modules(module)
        )
        return sorted({name for name, target in names if _ends_with(name, target)})

    def list_tokens(self, module: str) -> list[int] | None:
        """List the trained rows of an embedding, if the config gives any for it."""
        tokens = self._config.get("trainable_token_indices")
        if isinstance(tokens, dict):
            tokens = next((each for end, each in tokens.items() if module.endswith(end)), None)
        is_list = isinstance(tokens, list) and all(type(n) is int and n >= 0 for n in tokens)
        if not (is_list or tokens is None):
            raise CorruptError(f"trainable_token_indices in {CONFIG} is no list of tokens")
        return tokens


def describe_ranks(ranks: Mapping[str, int]) -> dict[str, Any]:
    """Make the settings that give each module or parameter its rank, and the scale 1."""
    usual = Counter(ranks.values()).most_common(1)[0][0]
    pattern = {f"^{name}": rank for name, rank in ranks.items() if rank != usual}
    patterns = {"rank_pattern": pattern, "alpha_pattern": pattern}
    return {"r": usual, "lora_alpha": usual, **patterns, "use_rslora": False}


def _ends_with(name: str, steps: str) -> bool:
    return f".{name}".endswith(f".{steps}")


def _refuse_unknown(config: Mapping[str, Any], accepted: Accepted) -> None:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        problem = f"its peft_type is {kind!r:.60}, and only LORA and TRAINABLE_TOKENS can be folded"
        raise UnsupportedError(problem, advice="use PEFT's merge_and_unload, if that kind has one")
    start = config.get("init_lora_weights")
    if (start.lower() if isinstance(start, str) else start) not in _STARTS_THAT_LEAVE_THE_BASE:
        raise UnsupportedError(
            f"its init_lora_weights is {start!r:.60}, so it belongs on a base that PEFT has changed",
            advice="merge it with PEFT, or save it as a plain LoRA with "
            "path_initial_model_for_weight_conversion",
        )
    for key, value in config.items():
        if not value or key in _FOLLOWED or key in _IDLE or key.startswith(_NOTES):
            continue
        setting = f"its setting {quoted(key)} is {shorten(repr(value), 60)}"
        if key in _UNFOLDABLE:
            problem = f"{setting}, so it does more than add a product to each weight"
            raise UnsupportedError(problem, advice="load it with PEFT")
        # PEFT switches a variant on with a flag or a table, and passes over a trainer's own text.
        if not isinstance(value, str) or key.startswith("use_"):
            problem = f"{setting}, and ptfile does not know whether that changes the weights"
            accepted.require(Loss("guess", problem, "merge it with PEFT"))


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
