"""Whether two tensors are copies of each other."""

from __future__ import annotations

from ptfile.tensors.base import Tensor
from ptfile.tensors.quantized import QuantizedTensor
from ptfile.tensors.streaming import Pass
from ptfile.tensors.strided import PackedTensor, StridedTensor


def same_bytes(one: Tensor, other: Tensor) -> bool:
    kinds = [(t.dtype, t.shape, t.layout, t.device == "meta") for t in (one, other)]
    if kinds[0] != kinds[1] or one.device == "meta":
        return kinds[0] == kinds[1]
    if _affine(one) != _affine(other):
        return False
    if one.layout != "strided" or isinstance(one, QuantizedTensor | PackedTensor):
        parts = one._parts(), other._parts()
        return len(parts[0]) == len(parts[1]) and all(map(same_bytes, *parts))
    if _summary(one) is not None and _summary(one) == _summary(other):
        return True
    reading = Pass([one, other], 1)
    return all(
        reading.read(one, box).tobytes() == reading.read(other, box).tobytes()
        for box in reading.boxes(one, other)
    )


def _summary(tensor: Tensor) -> object:
    """Equal checksums spare reading every rank's copy of a replicated model."""
    if not isinstance(tensor, StridedTensor) or not tensor.storage.crc:
        return None
    return tensor.storage.crc, tensor.storage.nbytes, tensor.offset, tensor.strides, tensor._pending


def _affine(tensor: Tensor) -> object:
    if not isinstance(tensor, QuantizedTensor):
        return None
    return (tensor.scale, tensor.zero_point) if tensor.axis is None else tensor.axis
