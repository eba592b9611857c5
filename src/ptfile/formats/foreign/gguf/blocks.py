"""ggml's block types, which GGUF and `.zt` files hold. Listing needs only the table below."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from ptfile.dtypes import FLOAT32, UINT8
from ptfile.errors import CorruptError, UnsupportedError, UsageError, require
from ptfile.sources.records import Record
from ptfile.tensors.base import Array, Shape, Tensor
from ptfile.tensors.blocks import EncodedTensor, Encoding
from ptfile.tensors.strided import contiguous
from ptfile.tensors.undecoded import UndecodedTensor
from ptfile.text import quoted


class BlockType(NamedTuple):
    """`scales` has the offsets of a block's float16 fields, which a big-endian file swaps.

    It is None for a block that also has wide integers, whose byte order no tool has settled.
    """

    number: int  # in a GGUF file
    values: int
    nbytes: int
    scales: tuple[int, ...] | None = None
    has_decoder: bool = True


BLOCK_TYPES = {
    "Q4_0": BlockType(2, 32, 18, (0,)),
    "Q4_1": BlockType(3, 32, 20, (0, 2)),
    "Q5_0": BlockType(6, 32, 22),
    "Q5_1": BlockType(7, 32, 24),
    "Q8_0": BlockType(8, 32, 34, (0,)),
    "Q8_1": BlockType(9, 32, 36, has_decoder=False),  # as in ggml; the gguf package says 40
    "Q2_K": BlockType(10, 256, 84, (80, 82)),
    "Q3_K": BlockType(11, 256, 110, (108,)),
    "Q4_K": BlockType(12, 256, 144, (0, 2)),
    "Q5_K": BlockType(13, 256, 176, (0, 2)),
    "Q6_K": BlockType(14, 256, 210, (208,)),
    "Q8_K": BlockType(15, 256, 292, has_decoder=False),
    "IQ2_XXS": BlockType(16, 256, 66),
    "IQ2_XS": BlockType(17, 256, 74),
    "IQ3_XXS": BlockType(18, 256, 98),
    "IQ1_S": BlockType(19, 256, 50),
    "IQ4_NL": BlockType(20, 32, 18, (0,)),
    "IQ3_S": BlockType(21, 256, 110, (0,)),
    "IQ2_S": BlockType(22, 256, 82, (0,)),
    "IQ4_XS": BlockType(23, 256, 136),
    "IQ1_M": BlockType(29, 256, 56),
    "TQ1_0": BlockType(34, 256, 54, (52,)),
    "TQ2_0": BlockType(35, 256, 66, (64,)),
    "MXFP4": BlockType(39, 32, 17, ()),
    "NVFP4": BlockType(40, 64, 36, ()),
    "Q1_0": BlockType(41, 128, 18, has_decoder=False),
    "Q2_0": BlockType(42, 64, 18, (0,)),
}
COMPILED = ("Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K")  # the kernels give the gguf package's values


def block_tensor(
    record: Record, type_name: str, shape: Shape, *, big_endian: bool = False
) -> Tensor:
    """The float32 tensor whose blocks fill a record. `shape` is NumPy's, and counts values."""
    if (kind := BLOCK_TYPES.get(type_name)) is None:
        raise UnsupportedError(f"its block type {quoted(type_name)} is not one ptfile knows")
    if record.nbytes != stored_size(type_name, shape):
        raise CorruptError(f"its {record.nbytes} bytes do not fit {type_name}{list(shape)}")
    if not kind.has_decoder:
        return UndecodedTensor(record, type_name, shape, f"ptfile cannot decode {type_name} blocks")
    if big_endian and kind.scales is None:
        problem = f"ptfile cannot decode {type_name} blocks in a big-endian file"
        return UndecodedTensor(record, type_name, shape, problem)
    blocks = contiguous(record, UINT8, (record.nbytes // kind.nbytes, kind.nbytes))
    arguments = (type_name, kind.scales if big_endian else ())
    is_compiled = type_name in COMPILED and not big_endian
    encoding = Encoding(type_name, FLOAT32, kind.values, decode_blocks, arguments, is_compiled)
    return EncodedTensor(encoding, shape, [blocks])


def stored_size(type_name: str, shape: Shape) -> int:
    kind = BLOCK_TYPES[type_name]
    if not shape or shape[-1] % kind.values:
        problem = f"its shape {list(shape)} does not end in whole {type_name} blocks"
        raise CorruptError(f"{problem} of {kind.values} values")
    return prod(shape) // kind.values * kind.nbytes


def swap_scales(blocks: Array, offsets: tuple[int, ...]) -> Array:
    """Copy blocks, with the other byte order in the float16 fields at these offsets."""
    blocks = blocks.copy()
    for at in offsets:
        blocks[:, [at, at + 1]] = blocks[:, [at + 1, at]]
    return blocks


def decode_blocks(type_name: str, swapped: tuple[int, ...], blocks: Array) -> Array:
    if swapped:
        blocks = swap_scales(blocks, swapped)
    if type_name == "Q2_0":  # the gguf package lacks it
        return _decode_q2_0(blocks)
    gguf = require("gguf", f"decoding {type_name} blocks")
    try:
        # As one row, since the package would decode many rows sixteen at a time.
        values: Array = gguf.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType[type_name])
    except (KeyError, NotImplementedError):
        problem = f"decoding {type_name} blocks needs a newer gguf"
        raise UsageError(f"{problem}; run: pip install --upgrade gguf") from None
    return values


def _decode_q2_0(blocks: Array) -> Array:
    """Decode a float16 scale and 64 codes of two bits, low bits first, that stand for -1 to 2."""
    import numpy as np

    scales = blocks[:, :2].copy().view("<f2").astype(np.float32)
    codes = blocks[:, 2:, None] >> np.array([0, 2, 4, 6], np.uint8) & 3
    values: Array = (codes.reshape(-1, 64).astype(np.float32) - 1) * scales
    return values
