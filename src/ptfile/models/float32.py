"""Finds the tensors that transformers holds in float32, whatever dtype a model is loaded in.

Most are routers, in which rounding sends tokens to other experts. A class lists them in
`_keep_in_fp32_modules_strict`, or makes them in float32. A test holds this table to those lists.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_ROUTER = r"(^|\.)gate[._]weight"
_SCORE_BIAS = "e_score_correction_bias"
# These names are enough, so they also serve a file without a config, and a model with its own code.
_IN_ANY_MODEL = rf"{_SCORE_BIAS}|\.(expert_bias|router_bias|balancing_biases|gate\.wg\.weight)$"
# Each pattern is searched for, and has both the module's spelling and the checkpoint's.
_BY_MODEL_TYPE = {
    "apertus1p5": "(audio|vision)_tokenizer",
    "bailing_hybrid": f"{_ROUTER}|A_log|conv1d|dt_bias",
    "cohere_asr_v2": "alignment_head|aux_ctc",
    "d_fine deimv2 rt_detr_v2": "_points_scale",
    "deepseek_ocr2 deepseek_v2 hy_v3 unlimited_ocr": _ROUTER,
    "deepseek_v4": r"_hc|hc_|norm|sink|position_bias|\.ape$|gate\.bias",
    "ergo": r"norm|_residual|embed_tokens|tok_embeddings|gate\.linear|gate_kernel",
    "esmfold2": r"norm|boundaries|distogram_head|fourier|log_delta",
    "flint": f"{_ROUTER}|sinks|softmax_offset",
    "glm5_next": r"A_log|conv1d|dt_bias|(_hc\.|hc_attn_|hc_ffn_)(base|scale)",
    "gradium_phonon_tts pocket_tts": "freqs|(latent|emb)_(mean|std)",
    "granite_speech5": r"conv\.norm",
    "hy_v4": "base|fn|scale|sink|k_norm|lm_head|weights_proj",
    "inkling": r"sconv|gate\.(bias|global_scale)",
    "inkling2": rf"{_ROUTER}|gate\.bias|sconv|_convolution|_input|_quer|_gate_proj|controllers",
    "kimi_linear": "dt_bias",
    "kyutai_speech_to_text": "codec_model",
    "mistral_large4": f"{_ROUTER}|rotary_emb|lerope",
    "muse_spark": "_residual_gate",
    "nemo_speechlm": "audio_tower|multi_modal_projector|perception",
    "olmo_hybrid zamba": "A_log",
    "openai_privacy_filter": "sinks",
    "reformer": r"position_embeddings\.weights",
    "slanet slanext": "structure_(attention_cell|generator)",
    "voxtral": "embed_positions",
    "xlnet": r"rel_attn\.\w+$|mask_emb",
}


def compile_float32_names(names: Iterable[str], config: Mapping[str, Any]) -> re.Pattern[str]:
    """Make the pattern that is found in the names of one model's float32 tensors."""
    patterns = [_IN_ANY_MODEL]
    if any(name.endswith(_SCORE_BIAS) for name in names):  # DeepSeek's router, which many adopted
        patterns.append(_ROUTER)
    own_types = set(_list_model_types(config))
    patterns += [
        pattern
        for types, pattern in _BY_MODEL_TYPE.items()
        if own_types.intersection(types.split())
    ]
    return re.compile("|".join(patterns))


def _list_model_types(config: Mapping[str, Any]) -> Iterator[str]:
    """List the types of a model and of its towers. A variant such as `hy_v4_vl` has its family's."""
    for tower in (config, *config.values()):
        if isinstance(tower, Mapping) and isinstance(name := tower.get("model_type"), str):
            yield name
            yield re.sub("(_(text|vision|audio|encoder|vl|ctc|loop|mm_model))+$", "", name[:100])
