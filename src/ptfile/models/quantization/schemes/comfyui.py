"""ComfyUI's single files. A marker, a layer's `comfy_quant` or the metadata tells the format."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any

from ptfile.dtypes import UINT8
from ptfile.errors import CorruptError, UnsupportedError
from ptfile.models.quantization.parts import FP8, Parts, parse_object
from ptfile.models.quantization.schemes.base import (
    E4M3,
    E8M0,
    FLOATS,
    FP4_BYTES,
    MX_BLOCK,
    NVFP4_BLOCK,
    Decoded,
    Scheme,
    name_codes,
    parse_dtype,
    refuse_set,
    require_known,
    scale_blocks,
    scale_channels,
)
from ptfile.tensors.base import Tensor, whole
from ptfile.tensors.codes import reinterpret, unpack
from ptfile.tensors.computed import PermutedTensor
from ptfile.tensors.dequantized import E2M1, dequantize
from ptfile.tensors.structural import SlicedTensor, reshaped

MARKER, NOTE, METADATA_KEY = "scaled_fp8", "comfy_quant", "_quantization_metadata"
FORMATS = ("float8_e4m3fn", "float8_e5m2", "nvfp4", "mxfp8", "int8_tensorwise")
# They choose a kernel, and leave the weight as it is.
IDLE_SETTINGS = ("format", "full_precision_matrix_mult", "convrot_groupsize", "per_row")
TILE_ROWS, TILE_COLUMNS = 128, 4
SAMPLED_ROWS = 256


class ComfyUi(Scheme):
    """Its settings are the file's metadata."""

    name = "comfyui"
    signs = ("scale_weight", "weight_scale", NOTE)
    scales_activations = True

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        notes = parse_object(settings.get(METADATA_KEY, "{}"), f"its {METADATA_KEY}")
        self._layers = notes.get("layers") or {}

    def decode(self, parts: Parts) -> Decoded:
        parts.take("weight")
        note = self._find_note(parts)
        for key in note:
            if key not in IDLE_SETTINGS:
                refuse_set(note, key, "its weight is stored in another basis or order")
        format = require_known("format", note.get("format", FORMATS[0]), FORMATS)
        if format == "nvfp4":
            codes = unpack(parts.take("weight", FP4_BYTES), 4, order="high first")
            scale = _untile(reinterpret(parts.take("weight_scale"), E4M3), codes, 16)
            scale = dequantize(scale, parts.take("weight_scale_2", FLOATS))
            decoded = Decoded(scale_blocks(codes, scale, NVFP4_BLOCK, table=E2M1), "NVFP4")
            return _unpad(parts, codes, decoded, 16)
        if not note and "scale_weight" in parts and (dtype := parse_dtype(parts["weight"].dtype)):
            # The old style also gives a scale to the layers that it leaves wide.
            values = scale_channels(parts["weight"], parts.take("scale_weight", FLOATS))
            return Decoded(values, "scaled", dtype)
        codes = parts.take("weight", ["int8"] if format == "int8_tensorwise" else FP8)
        if format == "mxfp8":
            scale = _untile(reinterpret(parts.take("weight_scale"), E8M0), codes, 32)
            decoded = Decoded(dequantize(codes, scale, MX_BLOCK), "MXFP8")
            return _unpad(parts, reinterpret(codes, UINT8), decoded, 32)
        part = parts.choose("weight_scale", "scale_weight")
        if part not in parts and not note:  # a plain cast
            return Decoded(dequantize(codes), "FP8")
        return Decoded(scale_channels(codes, parts.take(part, FLOATS)), name_codes(codes))

    def _find_note(self, parts: Parts) -> dict[str, Any]:
        if NOTE in parts:
            return parts.read_json(NOTE)
        names = (parts.module, parts.module.removeprefix("model.diffusion_model."))
        note: Any = next((self._layers[name] for name in names if name in self._layers), {})
        return {"format": note} if isinstance(note, str) else note


def _untile(scale: Tensor, codes: Tensor, block: int) -> Tensor:
    """Put scales back in rows. In a tile of 128 by 4, (r, c) lies at r%32*16 + r//32*4 + c."""
    rows, columns = codes.shape[0], -(-codes.shape[-1] // block)
    down, across = -(-rows // TILE_ROWS), -(-columns // TILE_COLUMNS)
    padded = (down * TILE_ROWS, across * TILE_COLUMNS)
    if codes.ndim != 2 or scale.size != prod(padded):
        problem = f"its scales have the shape {list(scale.shape)}"
        raise CorruptError(f"{problem}, and its tiles need {list(padded)}")
    tiles = PermutedTensor(reshaped(scale, (down, across, 32, 4, TILE_COLUMNS)), (0, 3, 2, 1, 4))
    return SlicedTensor(reshaped(tiles, padded), whole((rows, columns)))


def _unpad(parts: Parts, codes: Tensor, decoded: Decoded, multiple: int) -> Decoded:
    """Cut off the rows that pad a weight. The file does not record its shape, but a bias has it.

    Without one, a last row or column of zero bytes is taken for padding, and refused.
    """
    rows, columns = codes.shape
    has_bias = "bias" in parts and 0 <= rows - parts["bias"].size < multiple
    rows = parts["bias"].size if has_bias else rows
    if codes.size and codes[0].any():
        is_short = not has_bias and not codes[-1].any()
        if is_short or not codes[:SAMPLED_ROWS, -1].any():
            raise UnsupportedError(
                f"it is padded to multiples of {multiple}, and the file does not give its true shape"
            )
    if rows == codes.shape[0]:
        return decoded
    return decoded._replace(tensor=SlicedTensor(decoded.tensor, whole((rows, columns))))
