"""torchao's tensor subclasses in safetensors. The file's metadata describes each one."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ptfile.dtypes import DType
from ptfile.errors import UnsupportedError
from ptfile.models.quantization.parts import FP8, Parts, parse_object
from ptfile.models.quantization.schemes.base import (
    FLOATS,
    Decoded,
    Scheme,
    name_codes,
    parse_dtype,
    require_known,
    scale_blocks,
)

CODES_BY_CLASS: dict[str, Collection[DType | str]] = {
    "Int8Tensor": ["int8"],
    "IntxUnpackedToInt8Tensor": ["int8"],
    "Float8Tensor": FP8,
}


class Torchao(Scheme):
    """Its settings are the file's metadata, and not the config's entry."""

    name = "torchao"
    signs = ("_weight_scale",)

    def decode(self, parts: Parts) -> Decoded:
        if parts.name not in self.settings:
            raise UnsupportedError(
                "the file's metadata does not say which of torchao's types it is"
            )
        entry = parse_object(self.settings[parts.name], "its entry in the metadata")
        kind = require_known("type", entry.get("_type"), CODES_BY_CLASS)
        codes = parts.take("_weight_qdata", CODES_BY_CLASS[kind])
        scale = parts.take("_weight_scale", FLOATS)
        has_zero = "zero_point" in entry.get("_tensor_data_names", ())
        zero = parts.take("_weight_zero_point") if has_zero else None
        data = entry["_data"]
        values = scale_blocks(codes, scale, data["block_size"], zero=zero)
        dtype = parse_dtype((data.get("dtype") or {}).get("_data"))
        return Decoded(values, name_codes(codes), dtype)


def list_metadata_keys(metadata: Mapping[str, Any]) -> list[str]:
    """List the entries that torchao wrote, which a loader would take as a sign of its tensors."""
    keys = [key for key, text in metadata.items() if str(text).startswith('{"_type":')]
    return [*keys, "tensor_names"] if keys and "tensor_names" in metadata else []
