"""Whether two tensors are copies of each other."""

from __future__ import annotations

from ptfile.tensors.base import Tensor
from ptfile.tensors.quantized import QuantizedTensor
from ptfile.tensors.streaming import Pass


def same_bytes(one: Tensor, other: Tensor) -> bool:
    kinds = [(t.dtype, t.shape, t.layout, t.device == "meta") for t in (one, other)]
    if kinds[0] != kinds[1] or one.device == "meta":
        return kinds[0] == kinds[1]
    if isinstance(one, QuantizedTensor) and isinstance(other, QuantizedTensor):
        if one.axis != other.axis or (one.axis is None and _affine(one) != _affine(other)):
            return False
    if one.layout != "strided" or one.dtype.kind == "q" or one.dtype._bits < 8:
        parts = one._parts(), other._parts()
        if parts[0]:
            return len(parts[0]) == len(parts[1]) and all(map(same_bytes, *parts))
    reading = Pass([one, other], 1)
    return all(
        reading.read(one, box).tobytes() == reading.read(other, box).tobytes()
        for box in reading.boxes(one, other)
    )


def _affine(tensor: QuantizedTensor) -> tuple[float, int]:
    return tensor.scale, tensor.zero_point
