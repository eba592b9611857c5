"""bitsandbytes in 4 and 8 bits. A layer's own tensors say all, so it needs no config."""

from __future__ import annotations

from math import prod

from ptfile.models.quantization.parts import Parts
from ptfile.models.quantization.schemes.base import (
    FLOATS,
    Decoded,
    Scheme,
    parse_dtype,
    require_known,
    scale_blocks,
)
from ptfile.tensors.base import checked_shape
from ptfile.tensors.codes import unpack
from ptfile.tensors.dequantized import dequantize
from ptfile.tensors.structural import reshaped

STATES = tuple(f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))


class Bitsandbytes(Scheme):
    name = "bitsandbytes"
    signs = ("SCB", "weight.absmax", *STATES)
    transposes_conv1d = True

    def decode(self, parts: Parts) -> Decoded:
        is_int8 = "weight" in parts and parts["weight"].dtype == "int8"
        if "SCB" in parts or (is_int8 and "weight.absmax" not in parts):
            return _decode_8_bits(parts)
        return _decode_4_bits(parts)


def _decode_8_bits(parts: Parts) -> Decoded:
    rows = scale_blocks(parts.take("weight", ["int8"]), parts.take("SCB", FLOATS), (1, None))
    if "weight_format" in parts:  # any other is tiled for a GPU
        require_known("weight_format", parts.read_numbers("weight_format"), [[0]])
    return Decoded(dequantize(rows, 1 / 127), "INT8")


def _decode_4_bits(parts: Parts) -> Decoded:
    words = parts.take("weight")  # its bytes count, and it may be typed as floats
    state = parts.read_json(parts.choose(*STATES))
    kind = require_known("quant_type", state.get("quant_type"), ["nf4", "fp4"])
    shape = checked_shape(state["shape"])
    codes = unpack(reshaped(words, (words.size,)), 4, prod(shape), order="high first")
    if "nested_offset" in state:
        absmax = scale_blocks(
            parts.take("weight.absmax", ["uint8"]),
            parts.take("weight.nested_absmax", FLOATS),
            (int(state["nested_blocksize"]),),
            table=parts.take("weight.nested_quant_map", FLOATS),
            bias=float(state["nested_offset"]),
        )
    else:
        absmax = parts.take("weight.absmax", FLOATS)
    table = parts.take("weight.quant_map", FLOATS)
    values = scale_blocks(codes, absmax, (int(state["blocksize"]),), table=table)
    return Decoded(reshaped(values, shape), kind.upper(), parse_dtype(state.get("dtype")))
