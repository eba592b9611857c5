"""MXFP4 as gpt-oss stores its experts: `X_blocks` and `X_scales` stand for the transpose of `X`."""

from __future__ import annotations

from ptfile.errors import CorruptError
from ptfile.models.quantization.parts import Parts
from ptfile.models.quantization.schemes.base import (
    E8M0,
    MX_BLOCK,
    Decoded,
    Scheme,
)
from ptfile.tensors.codes import reinterpret, transpose, unpack
from ptfile.tensors.dequantized import E2M1, dequantize
from ptfile.tensors.structural import reshaped

BLOCK_BYTES = 16


class Mxfp4(Scheme):
    name = "mxfp4"
    signs = ("weight_scales",)

    def decode(self, parts: Parts) -> Decoded:
        blocks = parts.take("weight_blocks", ["uint8"])
        scales = reinterpret(parts.take("weight_scales", ["uint8", E8M0]), E8M0)
        if blocks.ndim != 4 or blocks.shape != (*scales.shape, BLOCK_BYTES):
            problem = f"its blocks have the shape {list(blocks.shape)}"
            raise CorruptError(f"{problem}, which does not fit scales of {list(scales.shape)}")
        experts, rows, count, _ = blocks.shape
        codes = unpack(reshaped(blocks, (experts, rows, count * BLOCK_BYTES)), 4)
        values = dequantize(transpose(codes), transpose(scales), MX_BLOCK[::-1], table=E2M1)
        return Decoded(values, "MXFP4")
