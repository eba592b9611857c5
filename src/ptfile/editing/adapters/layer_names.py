"""The names of layers in a single-file adapter: which part of a model, and which path within it."""

from __future__ import annotations

import re
from typing import NamedTuple

DENOISER = "denoiser"  # a pipeline's unet or transformer
PEFT_PREFIX = "base_model.model."
# After these, kohya and LyCORIS write the path with an underscore for each dot.
FLAT_PREFIXES = {
    "lora_unet_": DENOISER,
    "lora_transformer_": DENOISER,
    "lycoris_": DENOISER,
    "lora_te1_": "text_encoder",
    "lora_te_": "text_encoder",
    "lora_te2_": "text_encoder_2",
    "lora_te3_": "text_encoder_3",
}
_DOTTED_PREFIXES = {
    "unet.": DENOISER,
    "transformer.": DENOISER,
    "diffusion_model.": DENOISER,
    "model.diffusion_model.": DENOISER,
    PEFT_PREFIX: DENOISER,
    **{
        f"{part}.": part
        for part in ("text_encoder", "text_encoder_2", "text_encoder_3", "transformer_2")
    },
    "": DENOISER,
}
_TEXT_MODEL = re.compile(r"(?<![^_])text_model_")  # a step that CLIP lost in transformers 5


class LayerName(NamedTuple):
    prefix: str
    part: str
    path: str

    @property
    def is_flat(self) -> bool:
        return self.prefix in FLAT_PREFIXES


def parse_layer(layer: str, suffix: str) -> LayerName:
    """Split a layer's name. `suffix` is how its key went on."""
    prefixes = FLAT_PREFIXES | _DOTTED_PREFIXES
    prefix = next(filter(layer.startswith, prefixes))
    part, path = prefixes[prefix], layer.removeprefix(prefix)
    if suffix.startswith("_lora."):  # early diffusers named the attention's processor
        path = path.replace(".processor.", ".")
        if part == DENOISER:
            path = re.sub(r"\.to_out$", ".to_out.0", path)
        else:
            path = re.sub(r"\.to_(q|k|v|out)$", r".\1_proj", path)
    return LayerName(prefix, part, path)


def flatten_path(path: str) -> str:
    """Give the form in which every spelling of a path is the same."""
    return _TEXT_MODEL.sub("", path.replace(".", "_"))
