"""Compares the configs of a merge's sources, in the keys that give the tensors their meaning.

Any key may do that, so those that are known not to are listed. A key that only one config has is
passed over, since each release of transformers writes other defaults. Rope scaling is the exception.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from math import inf, isclose
from typing import Any

from ptfile.models.config import lift_rope
from ptfile.models.consistency import TIE, is_model_config

_DEEPEST = 8
_TEXT = "text_config."
_INCIDENTAL = re.compile(
    # How, where and by what it was saved
    r"^_(?!class_name)|version|dtype|path|(?<!class_)name$|^(architectures|auto_map|custom_pipelines)$"
    r"|quantiz|unsloth|^transformers|_class$|torchscript|^use_bfloat16$|^[bf]+p?(16|32)$|_in_fp32$"
    r"|^label2id$|^tie_word_embeddings$|^license$|^description$|_(dir|url|date)$"
    # Training
    r"|drop|^init|_init$|initializer|checkpointing|(?<![^_])loss|_coef$|jitter|noise|^pretraining_tp$"
    r"|^(un)?freeze|^tune_|_lr$|^lr$|learning_rate|^finetuning_task$|^problem_type$|^mask_(time|feature)"
    r"|spec_augment|^ctc_|(?<![^_])(train(ing|ed)?|epochs?)(?![^_])|^(global_)?step$"
    r"|^seed$|batch_size|_(cost|coefficient|init_value)$|^sparse_prediction$|_with_grad$"
    # Running it
    r"|cache|^output_(attentions|hidden_states|past|scores|router_logits)$|^return_|implementation"
    r"|flash|^chunk_size_feed_forward$|^force_upcast$|^sample_size$|padding_side"
    r"|^(max_position_embeddings|n_positions|n_ctx|seq_length)$|max_(seq\w*|length)|_max_length$"
    r"|kernels$|compile|upcast_attn$|logits_to_keep$"
    # Generation
    r"|(bos|eos|pad|sep|unk|decoder_start)_token_id|^forced_|suppress_tokens|^task_specific_params$"
    r"|^(do_sample|temperature|top_[kp]|typical_p|early_stopping|min_length|max_new_tokens|prefix)$"
    r"|_penalty$|^num_(beam|return)|no_repeat_ngram|^bad_words|^remove_invalid|^generation_|template"
)
# Of a config that is not transformers' or diffusers', and so may be a training run's, only these count.
_MEANINGFUL = re.compile(r"rope|rotary|heads?$|activation|_act$|^id2label$")
_GGUF_MEANINGFUL = re.compile(r"^(attention|rope)\.|_scale$|softcapping$|^expert_used_count$")
# These show in the names and shapes of the tensors.
_SIZE = re.compile(
    r"vocab|layers?$|^depths?$|^layer_types$|channels$|^num_(labels|classes|\w*experts)$|bias$"
    r"|^(hidden|intermediate)_size$|ffn_dim$|^(d_ff|n_inner)$"
)
_NULL_IS_OFF = re.compile(r"sliding_window$|softcapping$|clip_qkv$")  # elsewhere it is a default
_INFINITY = {"__float__": "Infinity"}  # as transformers 5 writes it
_SYNONYMS = {
    "swish": "silu", "gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh",
    "su": "longrope", "mrope": "default", "axial": "default",
}  # fmt: skip


def read_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """List a config's meaningful values by dotted path, spelled alike for all releases of its library."""
    settings, model_type = dict(_flatten(config, "", _DEEPEST)), config.get("model_type")
    if f"{_TEXT}rope_type" in settings:
        settings.pop("rope_type", None)  # a copy, which only some releases write
    if model_type == "llama":
        settings.setdefault("rope_theta", 10_000)  # before the key was written
    if model_type == "gemma" and settings.get("hidden_act") == "gelu":
        settings["hidden_act"] = "gelu_pytorch_tanh"  # as transformers reads it, and saves it
    if model_type in ("t5", "longt5", "switch_transformers"):
        # These scale the output only if it is tied.
        settings.setdefault("scale_decoder_outputs", config.get(TIE, True))
    if not is_model_config(config):
        return {key: value for key, value in settings.items() if _MEANINGFUL.search(key)}
    if isinstance(config.get("text_config"), dict):
        settings["has_text_config"] = True  # even one that holds only defaults
    return settings


def read_gguf_settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """List the meaningful values of a GGUF file's header, which stands for its config."""
    if not isinstance(architecture := metadata.get("general.architecture"), str):
        return {}
    prefix = f"{architecture}."
    own = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    settings = {key: value for key, value in own.items() if _GGUF_MEANINGFUL.search(key)}
    scaling = own.get("rope.scaling.type", "none")
    return settings | {"general.architecture": architecture, "rope.scaling.type": scaling}


def _flatten(section: Mapping[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in _respell(section).items():
        if _INCIDENTAL.search(key) or (value is None and not _NULL_IS_OFF.search(key)):
            continue
        if key == "model_type" and prefix:  # releases rename the types of a model's parts
            continue
        if key == "id2label" and isinstance(value, dict):
            labels = {number: str(label).lower() for number, label in value.items()}
            if any(label != f"label_{number}" for number, label in labels.items()):
                yield prefix + key, labels
        elif isinstance(value, dict) and depth:
            yield from _flatten(value, f"{prefix}{key}.", depth - 1)
        else:
            yield prefix + key, _SYNONYMS.get(value, value) if isinstance(value, str) else value


def _respell(section: Mapping[str, Any]) -> dict[str, Any]:
    """Lift the rotary settings out of the object that holds them, and drop a window that is off."""
    values = lift_rope(section)
    if values.get("use_sliding_window") is False:
        values.pop("sliding_window", None)
        values.pop("max_window_layers", None)
    return values


def find_differences(
    one: Mapping[str, Any], other: Mapping[str, Any]
) -> dict[str, tuple[Any, Any]]:
    """Find the settings in which two configs contradict each other, with both values."""
    if one.get("has_text_config") != other.get("has_text_config"):
        one, other = _lift_text_config(one), _lift_text_config(other)
    differences = {}
    for key in {**one, **other} if one and other else ():
        if (key in one and key in other) or key.endswith("rope_type"):
            values = one.get(key, "default"), other.get(key, "default")
            if not _are_equal(*values):
                differences[key] = values
    return differences


def _lift_text_config(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Move the language model's settings to the top, where some releases have them."""
    top = {key: value for key, value in settings.items() if not key.startswith(_TEXT)}
    return top | {k.removeprefix(_TEXT): v for k, v in settings.items() if k not in top}


def is_size(key: str) -> bool:
    return bool(_SIZE.search(key))


def _are_equal(one: object, other: object) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_are_close, one, other))
    return _are_close(one, other)


def _are_close(one: object, other: object) -> bool:
    one, other = (inf if value == _INFINITY else value for value in (one, other))
    if isinstance(one, float) and isinstance(other, float):
        return isclose(one, other, rel_tol=1e-6)  # one may have passed through float32
    return one == other
