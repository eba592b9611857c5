"""How the parts of a zTensor object make a tensor: dense, sparse, or in blocks that share scales."""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import prod
from typing import Any

from ptfile.dtypes import DTYPES, FLOAT32, INT64, DType
from ptfile.errors import CorruptError, UnsupportedError
from ptfile.formats.foreign.small_numbers import E2M1, widened
from ptfile.formats.foreign.zt.parts import FLOAT4, BlobPart
from ptfile.limits import Limits
from ptfile.tensors.base import Array, Shape, Tensor, checked_index
from ptfile.tensors.blocks import EncodedTensor, Encoding
from ptfile.tensors.computed import CastTensor
from ptfile.tensors.sparse import SparseTensor
from ptfile.text import listing, quoted

Parts = Mapping[str, BlobPart]
MX, GROUPS = "zt.mx/1", "zt.quant_group/1"
LARGEST_GROUP = 1 << 20  # values; a group is decoded whole, however little of it is wanted
INT8, E8M0 = DTYPES["int8"], DTYPES["float8_e8m0fnu"]
_MX_ELEMENTS = (FLOAT4, INT8, DTYPES["float8_e4m3fn"], DTYPES["float8_e5m2"])
_MX_INT8_UNIT = 2.0**-6  # OCP's MXINT8 has six bits after the point


def assemble(
    layout: str, shape: Shape, parts: Parts, attributes: Mapping[str, Any], limits: Limits
) -> Tensor | None:
    """None if no specification that ptfile knows says what the values are."""
    if layout == "dense":
        (data,) = _exactly(parts, "data")
        return data.shaped(shape)
    if layout in ("sparse_csr", "zt.sparse_csr/1"):
        pointers, columns, values = _exactly(parts, "indptr", "indices", "values")
        indexes = [_indexes(part, (part.length,)) for part in (pointers, columns)]
        if len(shape) != 2:
            raise CorruptError(f"a CSR matrix cannot have the shape {list(shape)}")
        entries = values.shaped((columns.length,))
        return SparseTensor("sparse_csr", indexes, entries, shape, limits=limits)
    if layout in ("sparse_coo", "zt.sparse_coo/1"):
        coordinates, values = _exactly(parts, "coords", "values")
        count = coordinates.length // max(len(shape), 1)
        indexes = [_indexes(coordinates, (len(shape), count))]
        return SparseTensor("sparse_coo", indexes, values.shaped((count,)), shape, limits=limits)
    if layout == MX:
        return _microscaled(shape, parts, attributes)
    if layout == GROUPS:
        return _grouped(shape, parts, attributes)
    if ggml := re.fullmatch(r"gguf\.(\w+)/1", layout):
        from ptfile.formats.foreign.gguf.blocks import block_tensor

        (data,) = _exactly(parts, "data")
        return block_tensor(data.record, ggml[1].upper(), shape)
    return None


def _exactly(parts: Parts, *roles: str) -> list[BlobPart]:
    if parts.keys() != set(roles):
        raise CorruptError(f"its parts are {listing(list(parts))}, not {listing(list(roles))}")
    return [parts[role] for role in roles]


def _indexes(part: BlobPart, shape: Shape) -> Tensor:
    """As int64, which is what torch takes. One that is too large turns negative, and is refused."""
    if part.dtype.kind not in "iu":
        raise CorruptError(f"its indices are {part.dtype}, not integers")
    if part.dtype.itemsize == 8:
        return part._replace(dtype=INT64).shaped(shape)
    return CastTensor(part.shaped(shape), INT64)


def _is_run(shape: Shape, axis: Any, group: int) -> bool:
    """Whether groups along `axis` are runs in C order. For others, the scales' order is unsaid."""
    axis = checked_index(axis, "axis")
    if axis >= len(shape) or not group or shape[axis] % group:
        raise CorruptError(f"groups of {group} do not fit axis {axis} of {list(shape)}")
    return prod(shape[axis + 1 :]) == 1 and group <= LARGEST_GROUP


def _microscaled(shape: Shape, parts: Parts, attributes: Mapping[str, Any]) -> Tensor | None:
    data, scales = _exactly(parts, "data", "scales")
    block = checked_index(attributes["block_size"], "block size")
    if scales.dtype is not E8M0 or data.dtype not in _MX_ELEMENTS:
        raise UnsupportedError(f"{MX} has no {data.dtype} elements with {scales.dtype} scales")
    if not _is_run(shape, attributes.get("axis", len(shape) - 1), block):
        return None
    rows = (prod(shape) // block, block)
    elements = data.codes(rows, 4) if data.dtype is FLOAT4 else data.shaped(rows)
    encoding = Encoding(MX, FLOAT32, block, _decode_mx, (data.dtype,))
    return EncodedTensor(encoding, shape, [elements, scales.shaped((rows[0], 1))])


def _decode_mx(dtype: DType, elements: Array, scales: Array) -> Array:
    if dtype is FLOAT4:
        values = widened(E2M1, 8, elements.reshape(-1)).reshape(elements.shape)
    else:
        values = _float32(elements, dtype)
    if dtype is INT8:
        values *= _MX_INT8_UNIT
    scaled: Array = values * _float32(scales, E8M0)
    return scaled


def _grouped(shape: Shape, parts: Parts, attributes: Mapping[str, Any]) -> Tensor | None:
    zero_point = attributes["zero_point"]
    form = _one_of(zero_point, "form", "none", "implied", "tensor")
    data, scales, *zeros = _exactly(parts, "data", "scales", *["zeros"] * (form == "tensor"))
    bits = checked_index(_one_of(attributes, "bits", 2, 4, 8), "bit width")
    low_first = _one_of(attributes["packing"], "order", "lsb_first", "msb_first") == "lsb_first"
    scale_form = _one_of(attributes, "scale_form", "f32_factors", "f16_factors", "e8m0_exponent")
    if data.dtype.kind not in "iu" or attributes["packing"]["per_word"] * bits != data.dtype._bits:
        raise CorruptError(f"its packing does not fit {bits}-bit codes in words of {data.dtype}")
    if scales.dtype.kind != "f" or (scale_form == "e8m0_exponent" and scales.dtype is not E8M0):
        raise CorruptError(f"its scales are {scales.dtype}, which cannot be {scale_form}")
    group = _group_size(shape, attributes, scales.length)
    if group is None:
        return None

    def unpacked(part: BlobPart, shape: Shape) -> Tensor:
        """A code that fills its word keeps the word's sign."""
        words = part._replace(dtype=data.dtype)
        if bits == data.dtype._bits:
            return words.shaped(shape)
        return words.codes(shape, bits, low_first=low_first)

    column = (prod(shape) // group, 1)
    stored = [unpacked(data, (column[0], group)), scales.shaped(column)]
    for part in zeros:
        if part.dtype.kind not in "iuf":
            raise CorruptError(f"its zero points are {part.dtype}")
        is_plain = _one_of(zero_point, "packing", "plain", "same_as_data") == "plain"
        stored.append(part.shaped(column) if is_plain else unpacked(part, column))
    implied = float(zero_point["value"]) if form == "implied" else 0.0
    arguments = (tuple(part.dtype for part in stored), implied)
    return EncodedTensor(Encoding(GROUPS, FLOAT32, group, _decode_groups, arguments), shape, stored)


def _group_size(shape: Shape, attributes: Mapping[str, Any], scale_count: int) -> int | None:
    """How many values in a row share a scale, if the profile settles that."""
    group, axis = checked_index(attributes["group_size"], "group size"), attributes["axis"]
    if group:
        return group if _is_run(shape, axis, group) else None
    channel = prod(shape[1:])  # a size of 0 means a scale for each channel
    is_by_rows = axis == 0 and shape[:1] == (scale_count,)
    return channel if is_by_rows and 0 < channel <= LARGEST_GROUP else None


def _decode_groups(dtypes: tuple[DType, ...], implied: float, *parts: Array) -> Array:
    codes, scales, *zeros = map(_float32, parts, dtypes)
    codes -= zeros[0] if zeros else implied
    codes *= scales
    return codes


def _float32(array: Array, dtype: DType) -> Array:
    """A new array."""
    from ptfile.kernels.casts import numbers

    return (numbers(array, dtype) if dtype.kind == "f" else array).astype("float32")


def _one_of(attributes: Mapping[str, Any], key: str, *known: object) -> Any:
    if (value := attributes[key]) not in known:
        raise UnsupportedError(f"its {key} {quoted(str(value))} is not one ptfile knows")
    return value
