"""The settings and tensors that llama.cpp's converter makes from a model's config."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from math import isclose, pi
from typing import Any, NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.models.config import lift_rope
from ptfile.text import quoted, shorten

ARCHITECTURE, ROPE_FREQS = "general.architecture", "rope_freqs.weight"
_LONGROPE = {"rope_factors_long.weight": "long_factor", "rope_factors_short.weight": "short_factor"}
_TOLERANCE = 1e-5  # a GGUF file has float32


class _Setting(NamedTuple):
    keys: tuple[str, ...]  # in a config; the first that it has counts
    unlike: str = ""  # matches the architectures for which the converter writes something else


# By what follows the architecture in the GGUF's key. The tensors' shapes cover the other sizes.
_SETTINGS = {
    "context_length": _Setting(
        ("max_position_embeddings", "n_ctx", "n_positions"),
        "bert|mamba|rwkv|granitehybrid|falcon|nemotron_h|hunyuan|bloom|chatglm|command-r|t5",
    ),
    "embedding_length": _Setting(("hidden_size", "n_embd")),
    "attention.head_count": _Setting(("num_attention_heads", "n_head")),
    "attention.head_count_kv": _Setting(("num_key_value_heads",), "deepseek|glm-dsa|kimi|mistral4"),
    "attention.layer_norm_rms_epsilon": _Setting(("rms_norm_eps",)),
    "attention.layer_norm_epsilon": _Setting(("layer_norm_eps", "layer_norm_epsilon")),
    "attention.sliding_window": _Setting(("sliding_window",), "^(?!gemma[23]$|phi3|cohere2|gpt-oss)"),
    "attention.scale": _Setting(("attention_multiplier",)),
    "attn_logit_softcapping": _Setting(("attn_logit_softcapping",)),
    "final_logit_softcapping": _Setting(("final_logit_softcapping",)),
    "embedding_scale": _Setting(("embedding_multiplier",)),
    "residual_scale": _Setting(("residual_multiplier",)),
    "logit_scale": _Setting(("logits_scaling", "logit_scale")),
    "expert_used_count": _Setting(("num_experts_per_tok",)),
    "expert_weights_scale": _Setting(("routed_scaling_factor",)),
    "rope.freq_base": _Setting(("rope_theta",), "hunyuan"),
    "rope.freq_base_swa": _Setting(("rope_local_base_freq",)),
    "rope.scaling.factor": _Setting(("factor",), "hunyuan"),
    "rope.scaling.original_context_length": _Setting(("original_max_position_embeddings",), "hunyuan"),
}  # fmt: skip


def find_config_disagreements(config: Mapping[str, Any], gguf: Checkpoint) -> Iterator[str]:
    """Say where a config and a GGUF file both state something, and differ."""
    settings, architecture = _gather_settings(config), gguf.metadata.get(ARCHITECTURE)
    if not isinstance(architecture, str):
        return
    for suffix, (keys, unlike) in _SETTINGS.items():
        old = gguf.metadata.get(f"{architecture}.{suffix}")
        key = next((key for key in keys if _is_number(settings.get(key))), None)
        # 0 stands for a part that the model lacks, and a list has a number for each layer.
        is_comparable = _is_number(old) and old and not (unlike and re.search(unlike, architecture))
        if key and is_comparable and not isclose(settings[key], old or 0, rel_tol=_TOLERANCE):
            yield (
                f"{quoted(key)} is {settings[key]} in the source's config, and the template's "
                f"{quoted(f'{architecture}.{suffix}')} is {old:.7g}"
            )
    new, old = settings["rope_type"], gguf.metadata.get(f"{architecture}.rope.scaling.type", "none")
    has_rope = "rope_theta" in settings or new != "default"
    if has_rope and new != old and any(kind in ("linear", "yarn") for kind in (new, old)):
        new, old = (shorten(json.dumps(kind)) for kind in (new, old))
        yield f"the rope scaling is {new} in the source's config, and {old} in the template"
    for name, values in _compute_tensors(settings).items():
        if not _holds(gguf, name, values) and (name in gguf or architecture in ("llama", "phi3")):
            yield f"the template lacks the {quoted(name)} that the source's rope scaling gives"


def find_metadata_disagreements(new: Mapping[str, Any], old: Mapping[str, Any]) -> Iterator[str]:
    """Say which settings of the model or its tokenizer two GGUF files both have, and differ in."""
    prefixes = (f"{old.get(ARCHITECTURE)}.", ARCHITECTURE, "tokenizer.ggml.")
    for key in (key for key in new if key in old and key.startswith(prefixes)):
        if new[key] != old[key] and not key.endswith("padding_token_id"):
            yield f"the source and the template differ in {quoted(key)}"


def find_config_tensors(config: Mapping[str, Any], gguf: Checkpoint) -> set[str]:
    """Find the tensors of a GGUF file that are just what a config gives, and so are no weights."""
    computed = _compute_tensors(_gather_settings(config)) if gguf.format == "gguf" else {}
    return {name for name, values in computed.items() if _holds(gguf, name, values)}


def _gather_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Put the text model's settings and its rope's on one level, wherever the config has them."""
    settings = lift_rope({**config, **_get_table(config, "text_config")})
    if local := _get_table(settings, "sliding_attention"):
        settings["rope_local_base_freq"] = local.get("rope_theta")
    return {**settings, "rope_type": settings.get("rope_type") or "default"}


def _compute_tensors(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Work out the factors by which llama.cpp divides the rope's frequencies."""
    if settings["rope_type"] != "llama3":
        return {name: settings[key] for name, key in _LONGROPE.items() if settings.get(key)}
    try:
        size = (
            settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]
        )
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        factors = []
        for at in range(0, min(size, 1 << 16), 2):
            wavelength = 2 * pi * settings.get("rope_theta", 10000) ** (at / size)
            turns = settings["original_max_position_embeddings"] / wavelength
            kept = 1 if turns >= high else 0 if turns <= low else (turns - low) / (high - low)
            factors.append(1 / ((1 - kept) / settings["factor"] + kept))
    except (KeyError, TypeError, ArithmeticError):
        return {}
    return {ROPE_FREQS: factors}


def _holds(gguf: Checkpoint, name: str, values: Any) -> bool:
    if not (name in gguf and isinstance(values, list) and gguf[name].shape == (len(values),)):
        return False
    pairs = zip(gguf[name].numpy().tolist(), values, strict=True)
    return all(_is_number(new) and isclose(old, new, rel_tol=_TOLERANCE) for old, new in pairs)


def _get_table(settings: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    table = settings.get(key)
    return table if isinstance(table, dict) else {}


def _is_number(value: object) -> bool:
    return isinstance(value, float) or (type(value) is int and abs(value) < 1 << 64)
