"""GPTQ, and AutoRound, which writes its layout or AWQ's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ptfile.errors import CorruptError
from ptfile.models.quantization.parts import Parts
from ptfile.models.quantization.schemes.awq import decode_gemm
from ptfile.models.quantization.schemes.base import (
    FLOATS,
    Decoded,
    LayerPatterns,
    Scheme,
    SymmetricZeros,
    parse_dtype,
    parse_group_size,
    refuse_set,
    require_known,
    scale_blocks,
)
from ptfile.tensors.codes import transpose, unpack
from ptfile.tensors.dequantized import dequantize

WORDS = ("int32", "int16", "int8")
# A one in each code of a word. The first format subtracts it from the whole word, with borrows.
ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}
NEXT_OF_3_BITS = (1, 2, 3, 4, 5, 6, 7, 0)
AUTO_ROUND_FORMATS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
}


class Gptq(Scheme):
    name = "gptq"
    signs = ("qzeros", "g_idx", "scales")
    transposes_conv1d = True

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        formats = {
            require_known(key, str(settings[key]).lower(), ["gptq", "gptq_v2"])
            for key in ("checkpoint_format", "format")
            if settings.get(key)
        }
        if len(formats) > 1:
            raise CorruptError("its checkpoint_format and its format differ")
        self._format = formats.pop() if formats else "gptq"
        refuse_set(settings, "is_marlin_format", "its codes are repacked for Marlin")
        require_known("method", str(settings.get("method") or "gptq").lower(), ["gptq"])
        # A pattern with "-:" names layers that were spared, and those have no codes.
        self._overrides: LayerPatterns[dict[str, Any]] = LayerPatterns(
            (pattern.removeprefix("+:"), own)
            for pattern, own in (settings.get("dynamic") or {}).items()
            if not pattern.startswith("-:")
        )

    def decode(self, parts: Parts) -> Decoded:
        own = self._overrides.find(parts.module) or {}
        return _decode(parts, {**self.settings, **own}, self._format)


class AutoRound(Scheme):
    name = "auto-round"
    signs = Gptq.signs
    transposes_conv1d = True

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        packing = settings.get("packing_format") or settings.get("backend")
        self._format = AUTO_ROUND_FORMATS[
            require_known("packing_format", packing, AUTO_ROUND_FORMATS)
        ]
        self._by_name = settings.get("extra_config") or {}
        self._by_pattern: LayerPatterns[dict[str, Any]] = LayerPatterns(
            (f".*(?:{key.removeprefix('.*')})", own)
            for key, own in self._by_name.items()
            if not re.fullmatch(r"[\w.]*", key) and own.get("bits", 0) < 16
        )

    def decode(self, parts: Parts) -> Decoded:
        own = self._by_name.get(parts.module) or self._by_pattern.find(parts.module) or {}
        settings = {**self.settings, **own}
        if self._format == "awq":
            return decode_gemm(parts, settings.get("bits"), settings.get("group_size"))
        return _decode(parts, settings, self._format)


def _decode(parts: Parts, settings: Mapping[str, Any], format: str) -> Decoded:
    bits = require_known("bits", settings.get("bits"), [2, 3, 4, 8])
    words, scales = parts.take("qweight", WORDS), parts.take("scales", FLOATS)
    groups = parts.take("g_idx") if "g_idx" in parts or _needs_index(settings) else None
    inputs = None if groups is None else groups.size
    codes = transpose(unpack(words, bits, inputs, axis=-2))
    is_less_one = format == "gptq"
    added = ONES.get(bits, 0) if is_less_one else 0
    zeros = transpose(
        unpack(parts.take("qzeros", WORDS), bits, codes.shape[-2], add_to_words=added)
    )
    if is_less_one and bits == 3:
        zeros = dequantize(zeros, table=NEXT_OF_3_BITS)
    if settings.get("sym"):
        zeros = SymmetricZeros(zeros, 2 ** (bits - 1), "sym or checkpoint_format")
    block = parse_group_size(settings.get("group_size", -1))
    values = scale_blocks(codes, transpose(scales), block, zero=zeros, groups=groups)
    return Decoded(values, f"GPTQ{bits}", parse_dtype(scales.dtype))


def _needs_index(settings: Mapping[str, Any]) -> bool:
    is_shuffled = settings.get("desc_act") and not settings.get("static_groups")
    return bool(is_shuffled) and settings.get("group_size", -1) != -1
