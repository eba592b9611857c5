"""FP8 with a scale for each tensor, row or block, as DeepSeek, Qwen, Mistral and Meta release it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ptfile.errors import UnsupportedError
from ptfile.models.quantization.parts import FP8, Parts
from ptfile.models.quantization.schemes.base import (
    FP4_BYTES,
    MX_BLOCK,
    Decoded,
    Scheme,
    decode_mxfp4,
    scale_blocks,
    scale_channels,
    take_scale,
)

# All of them multiply, whatever the name says.
SCALES = ("weight_scale_inv", "weight_scale", "qscale_weight", "scale_weight")


class Fp8(Scheme):
    name = "fp8"
    signs = (*SCALES, "scale")
    scales_activations = True

    def has_sign(self, parts: Parts) -> bool:
        # Norms have a `scale` too, but theirs is a vector.
        has_blocks = all(part in parts and parts[part].ndim > 1 for part in ("weight", "scale"))
        return has_blocks or any(sign in parts for sign in SCALES)

    def decode(self, parts: Parts) -> Decoded:
        codes = parts.take("weight", (*FP8, *FP4_BYTES))
        scale = take_scale(parts, parts.choose(*SCALES, "scale"))
        if codes.dtype not in FP8:  # DeepSeek's experts, whatever the config's block
            return decode_mxfp4(codes, scale)
        # The shapes cannot tell: 200 rows with 2 scales are 128 and 72, and not 100 and 100.
        if block := self.settings.get("weight_block_size"):
            return Decoded(scale_blocks(codes, scale, block), "FP8")
        return Decoded(scale_channels(codes, scale), "FP8")


class Mxfp8(Fp8):
    name = "mxfp8"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__({"weight_block_size": MX_BLOCK, **settings})


class FbgemmFp8(Fp8):
    name = "fbgemm_fp8"

    def decode(self, parts: Parts) -> Decoded:
        if parts.take("weight", FP8).ndim != 2:
            raise UnsupportedError("its experts are stacked in the order of FBGEMM's kernels")
        return super().decode(parts)
