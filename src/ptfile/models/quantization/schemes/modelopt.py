"""NVIDIA's ModelOpt. `quant_algo` gives the layout, for the model or for each layer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ptfile.models.quantization.parts import FP8, Parts
from ptfile.models.quantization.schemes.base import (
    E4M3,
    FLOATS,
    FP4_BYTES,
    MX_BLOCK,
    Decoded,
    Scheme,
    decode_mxfp4,
    name_codes,
    parse_group_size,
    require_known,
    scale_blocks,
    scale_channels,
    take_scale,
)
from ptfile.tensors.codes import unpack
from ptfile.tensors.dequantized import E2M1

NVFP4 = ("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8")
MXFP4 = ("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8")
BY_CHANNEL = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "W8A16")
ALGORITHMS = (*NVFP4, *MXFP4, *BY_CHANNEL, "MXFP8", "FP8_PB_WO")


class ModelOpt(Scheme):
    name = "modelopt"
    signs = ("weight_scale", "weight_scale_2")
    scales_activations = True

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self.promises_codes = bool(settings.get("quant_algo"))  # else it scales only the cache

    def decode(self, parts: Parts) -> Decoded:
        settings = self.settings
        if settings.get("quant_algo") == "MIXED_PRECISION":
            layers = settings.get("quantized_layers") or {}
            # Experts are listed by the module that holds them.
            names = (parts.module.rsplit(".", steps)[0] for steps in range(3))
            settings = next((layers[name] for name in names if name in layers), settings)
        algorithm = require_known("quant_algo", str(settings.get("quant_algo")).upper(), ALGORITHMS)
        if algorithm in NVFP4:
            codes = unpack(parts.take("weight", FP4_BYTES), 4)
            scale = parts.take("weight_scale", [E4M3])
            scale = scale_channels(scale, parts.take("weight_scale_2", FLOATS))
            block = parse_group_size(settings.get("group_size") or 16)
            return Decoded(scale_blocks(codes, scale, block, table=E2M1), "NVFP4")
        if algorithm in MXFP4:
            return decode_mxfp4(parts.take("weight", FP4_BYTES), take_scale(parts, "weight_scale"))
        codes = parts.take("weight", ["int8"] if algorithm == "W8A16" else FP8)
        scale = take_scale(parts, "weight_scale")
        if algorithm in BY_CHANNEL:
            return Decoded(scale_channels(codes, scale), name_codes(codes))
        if algorithm == "MXFP8":
            return Decoded(scale_blocks(codes, scale, MX_BLOCK), "MXFP8")
        side = settings.get("group_size") or 128
        return Decoded(scale_blocks(codes, scale, (side, side)), "FP8")
