"""The values between which each code of a K-quant was chosen, which show an unchanged tensor."""

from __future__ import annotations

from typing import NamedTuple

from ptfile.dtypes import FLOAT32
from ptfile.formats.foreign.gguf.blocks import BLOCK_TYPES, decode_blocks
from ptfile.tensors.base import Array, Tensor
from ptfile.tensors.blocks import EncodedTensor, Encoding


class _Codes(NamedTuple):
    place: slice  # of their bits in a block
    steps: int  # from the least to the greatest


# ggml searches for these types' scales, and then rounds each value to the nearest code.
_CODES = {
    "Q2_K": _Codes(slice(16, 80), 3),
    "Q3_K": _Codes(slice(0, 96), 7),
    "Q4_K": _Codes(slice(16, 144), 15),
    "Q5_K": _Codes(slice(16, 176), 31),
    "Q6_K": _Codes(slice(0, 192), 63),
}
CLIPPED_STEPS = 4  # of a block's widest, by which a value may lie beyond the outermost code


def find_bounds(tensor: Tensor) -> list[Tensor]:
    """Make the tensors of the least and the greatest values with the same codes, for a K-quant."""
    if not isinstance(tensor, EncodedTensor) or tensor.encoding not in _CODES:
        return []
    name, blocks = tensor.encoding, tensor.inner._parts()
    size = BLOCK_TYPES[name].values
    encodings = (Encoding(name, FLOAT32, size, _decode_bound, (name, side)) for side in (-1, 1))
    return [EncodedTensor(encoding, tensor.shape, blocks) for encoding in encodings]


def _decode_bound(type_name: str, side: int, blocks: Array) -> Array:
    import numpy as np

    def decode_with(byte: int | None) -> Array:
        changed = blocks.copy()
        if byte is not None:
            changed[:, _CODES[type_name].place] = byte
        return decode_blocks(type_name, (), changed).reshape(len(blocks), -1)

    values, first, last = map(decode_with, (None, 0, 255))
    step = abs(last - first) / _CODES[type_name].steps
    is_outermost = side * values >= np.maximum(side * first, side * last)
    reach = np.where(is_outermost, CLIPPED_STEPS * step.max(axis=1, keepdims=True), step / 2)
    # The quantizer's input may have been rounded to float16.
    bound: Array = values + side * (reach + (abs(values) + reach) * 2**-11 + 2**-24)
    return bound
