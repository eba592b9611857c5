"""compressed-tensors, which llm-compressor writes. Each group of layers has settings of its own."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ptfile.errors import CorruptError, UnsupportedError
from ptfile.models.quantization.parts import FP8, Parts
from ptfile.models.quantization.schemes.base import (
    E4M3,
    FLOATS,
    FP4_BYTES,
    Block,
    Decoded,
    LayerPatterns,
    Scheme,
    SymmetricZeros,
    name_codes,
    parse_dtype,
    parse_group_size,
    require_known,
    scale_blocks,
    take_scale,
)
from ptfile.tensors.base import Tensor, checked_shape
from ptfile.tensors.codes import Order, unpack
from ptfile.tensors.dequantized import E2M1, dequantize

UNPACKED = ("float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized")
FP4_FORMATS = {"nvfp4-pack-quantized": "NVFP4", "mxfp4-pack-quantized": "MXFP4"}
FORMATS = (*UNPACKED, *FP4_FORMATS, "pack-quantized")
STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
# Versions that are known to pack whole codes into a word, and to pack a stream.
LAST_WITH_WHOLE_CODES, FIRST_WITH_STREAMS = (0, 12), (0, 21)
_EMBEDDING = re.compile(r"(embed\w*|wte|wpe|shared)$")

Group = Mapping[str, Any]


class CompressedTensors(Scheme):
    name = "compressed-tensors"
    signs = ("weight_scale", "weight_shape")
    scales_activations = True

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
        require_known("sparsity_config's format", sparsity, ["dense"])
        groups = (settings.get("config_groups") or {}).values()
        self._groups: list[Group] = [group for group in groups if group.get("weights")]
        self.scales_dense_layers = len(self._groups) < len(groups)
        is_compressed = settings.get("quantization_status", "compressed") == "compressed"
        is_stored_dense = settings.get("format") == "dense" or not is_compressed
        self.promises_codes = bool(self._groups) and not is_stored_dense
        self._targets = {name: group for group in self._groups for name in group["targets"]}
        self._patterns = LayerPatterns(
            (name.removeprefix("re:"), self._targets[name])
            for name in sorted(self._targets)
            if name.startswith("re:")
        )

    def decode(self, parts: Parts) -> Decoded:
        group = self._find_group(parts.module)
        weights = group["weights"]
        format = group.get("format") or self.settings.get("format")
        if format == "mixed-precision":  # early versions left each group's format to be inferred
            format = _infer_format(parts, weights)
        require_known("format", format, FORMATS)
        kind = require_known("type", weights.get("type", "int"), ["int", "float"])
        bits = require_known("num_bits", weights.get("num_bits", 8), range(1, 9))
        block, terms = _parse_block(weights), dict[str, Any]()
        if format in FP4_FORMATS:
            require_known(f"type in {format}", f"{kind}{bits}", ["float4"])
            codes = unpack(parts.take("weight_packed", FP4_BYTES), 4)
            encoding, terms["table"] = FP4_FORMATS[format], E2M1
        elif format == "pack-quantized":
            require_known(f"type in {format}", kind, ["int"])
            codes, terms["zero"] = self._unpack_integers(parts, weights, bits)
            encoding = f"INT{bits}"
        else:
            codes = parts.take("weight", FP8 if kind == "float" else ["int8"])
            encoding = "MXFP8" if format == "mxfp8-quantized" else name_codes(codes)
        if "zero" not in terms:
            terms["zero"] = _take_zero(parts, weights)
        if "weight_g_idx" in parts or weights.get("actorder") in ("group", "dynamic", True):
            terms["groups"] = parts.take("weight_g_idx")
        if "weight_shape" in parts and _read_shape(parts) != codes.shape:
            raise CorruptError(f"its weight_shape does not fit codes of {list(codes.shape)}")
        if encoding == "NVFP4":
            scale = parts.take("weight_scale", (E4M3, *FLOATS))
            scale = dequantize(scale, divisor=parts.take("weight_global_scale", FLOATS))
            return Decoded(scale_blocks(codes, scale, block, **terms), encoding)
        scale = take_scale(parts, "weight_scale")
        values = scale_blocks(codes, scale, block, **terms)
        return Decoded(values, encoding, parse_dtype(scale.dtype))

    def _find_group(self, module: str) -> Group:
        """Find a layer's group: by its name, then by a pattern, and then by its class."""
        group = self._targets.get(module) or self._patterns.find(module)
        if group is None and _EMBEDDING.search(module[-100:]):
            group = self._targets.get("Embedding")
        group = group or self._targets.get("Linear")
        if group is None and len(self._groups) != 1:
            raise CorruptError("none of the config_groups of its config names it")
        return group or self._groups[0]

    def _unpack_integers(
        self, parts: Parts, weights: Group, bits: int
    ) -> tuple[Tensor, Tensor | float]:
        """Give the codes and their zero points. Both are stored plus half of their range."""
        words, shape = parts.take("weight_packed", ["int32"]), _read_shape(parts)
        order = self._choose_order(words.shape[-1], shape[-1], bits)
        codes, middle = unpack(words, bits, shape[-1], order=order), 2.0 ** (bits - 1)
        zero = _take_zero(parts, weights)
        if zero is None:
            return codes, middle
        if zero.dtype != "int32":  # not packed, and so signed
            return codes, dequantize(zero, bias=middle)
        if weights.get("symmetric", True):
            raise CorruptError("it has packed zero points, and its config says symmetric")
        if words.shape[-1] == 1:  # one word is the same in both orders, so it could not tell
            order = self._choose_order(zero.shape[-2], shape[-2], bits)
        return codes, unpack(zero, bits, shape[-2], axis=-2, order=order)

    def _choose_order(self, words: int, length: int, bits: int) -> Order:
        """Tell whether codes cross from word to word, which the width of a row nearly always shows."""
        if 32 % bits == 0 or length <= 32 // bits or words != -(-length // (32 // bits)):
            return "stream"
        if words != -(-length * bits // 32):
            return "whole codes"
        version = tuple(map(int, re.findall(r"\d{1,9}", str(self.settings.get("version")))[:2]))
        if version >= FIRST_WITH_STREAMS:
            return "stream"
        if version and version <= LAST_WITH_WHOLE_CODES:
            return "whole codes"
        raise UnsupportedError(f"its rows fit both of the ways to pack codes of {bits} bits")


def _infer_format(parts: Parts, weights: Group) -> str:
    if "weight_packed" not in parts:
        return "naive-quantized"
    if weights.get("type", "int") == "int":
        return "pack-quantized"
    return "nvfp4-pack-quantized" if weights.get("group_size") == 16 else "mxfp4-pack-quantized"


def _parse_block(weights: Group) -> Block:
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = require_known("strategy", weights.get("strategy") or implied, STRATEGIES)
    if strategy == "tensor":
        return None, None
    if strategy != "block":
        return parse_group_size(-1 if strategy == "channel" else size)
    sides = weights["block_structure"]
    rows, columns = sides.split("x") if isinstance(sides, str) else sides
    return int(rows), int(columns)


def _take_zero(parts: Parts, weights: Group) -> Tensor | None:
    if not weights.get("symmetric", True):
        return parts.take("weight_zero_point")
    zero = parts.take_optional("weight_zero_point")  # some versions store zeros all the same
    return None if zero is None else SymmetricZeros(zero, 0, "symmetric")


def _read_shape(parts: Parts) -> tuple[int, ...]:
    return checked_shape(parts.read_numbers("weight_shape", ["int64", "int32"]))
