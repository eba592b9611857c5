"""AWQ's `gemm` layout: 4-bit codes of the transposed weight, interleaved along its outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ptfile.errors import UnsupportedError
from ptfile.models.quantization.parts import Parts
from ptfile.models.quantization.schemes.base import (
    FLOATS,
    Decoded,
    Scheme,
    parse_dtype,
    parse_group_size,
    require_known,
    scale_blocks,
)
from ptfile.tensors.codes import transpose, unpack


class Awq(Scheme):
    name = "awq"
    signs = ("qzeros", "scales")
    transposes_conv1d = True

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        for key in ("version", "format", "checkpoint_format"):
            require_known(key, str(settings.get(key) or "gemm").lower(), ["gemm"])
        if settings.get("backend") == "llm-awq":
            raise UnsupportedError("its backend is 'llm-awq', which packs in an order of its own")
        require_known("method", str(settings.get("method") or "awq").lower(), ["awq"])

    def decode(self, parts: Parts) -> Decoded:
        if list(parts.stored) == ["scales"] and parts["scales"].ndim == 1:
            problem = "AWQ divides an activation by it, and a dense model has no place for that"
            raise UnsupportedError(problem, advice="use the model as it was before quantizing")
        settings = self.settings
        bits = settings.get("bits", settings.get("w_bit", 4))
        return decode_gemm(
            parts, bits, settings.get("group_size", settings.get("q_group_size", 128))
        )


def decode_gemm(parts: Parts, bits: object, group_size: object) -> Decoded:
    require_known("bits", bits, [4])
    codes, zeros = (
        transpose(unpack(parts.take(part, ["int32"]), 4, order="interleaved"))
        for part in ("qweight", "qzeros")
    )
    scales = parts.take("scales", FLOATS)
    values = scale_blocks(codes, transpose(scales), parse_group_size(group_size), zero=zeros)
    return Decoded(values, "AWQ4", parse_dtype(scales.dtype))
