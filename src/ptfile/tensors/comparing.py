"""Finds out whether tensors are copies of each other, or hold only a few different values."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ptfile.dtypes import FLOAT64
from ptfile.tensors.base import Box, Tensor
from ptfile.tensors.computed import CastTensor
from ptfile.tensors.streaming import Pass

_LAYER_NUMBER = re.compile(r"(^|[./_])[0-9]+[./_]")


class _Differ(Exception):
    pass


def same_bytes(one: Tensor, other: Tensor) -> bool:
    kinds = [(t.dtype, t.shape, t.layout, t._is_meta, t._parameters()) for t in (one, other)]
    if one._is_meta or kinds[0][:4] != kinds[1][:4]:
        return kinds[0][:4] == kinds[1][:4]
    if one._is_compound or other._is_compound:
        parts = one._parts(), other._parts()
        is_alike = kinds[0] == kinds[1] and len(parts[0]) == len(parts[1])
        return is_alike and all(map(same_bytes, *parts))
    # Equal checksums spare reading every rank's copy of a replicated model.
    if one._checksum() is not None and one._checksum() == other._checksum():
        return True
    reading = Pass([one, other], 1)

    def compare(box: Box) -> None:
        if bytes(reading.bytes(one, box)) != bytes(reading.bytes(other, box)):
            raise _Differ

    try:
        reading.run(reading.map((one, other), compare, lambda _: None, any_order=True))
    except _Differ:
        return False
    return True


def has_plain_values(tensor: Tensor) -> bool:
    """Whether a tensor is one array of real numbers that can be read."""
    is_array = tensor.layout == "strided" and not (tensor._is_compound or tensor.encoding)
    return is_array and tensor.dtype.kind in "fiub" and tensor._fault() is None


def find_distinct_values(tensor: Tensor, most: int) -> list[float] | None:
    """List a tensor's different values. It stops reading, and gives None, once there are too many."""
    import numpy as np

    from ptfile.kernels.casts import numbers

    reading, found = Pass([tensor], 1), np.empty(0)

    def collect(box: Box) -> None:
        nonlocal found
        values = np.ravel(numbers(reading.values(tensor, box), tensor.dtype))
        for part in (values[: 4 * most], values):  # the first few spare sorting a weight
            found = np.union1d(found, np.unique(part))
            if len(found) > most:
                raise _Differ

    try:
        reading.run(reading.map((tensor,), collect, lambda _: None, any_order=True))
    except _Differ:
        return None
    return list(map(float, found))


def find_copied_tables(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """Group the equal matrices outside a model's numbered layers, as a tied head and embedding are."""
    by_shape: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        is_table = tensor.ndim == 2 and tensor.size and tensor.dtype.kind == "f"
        if (
            is_table
            and not is_in_layer(name)
            and tensor.layout == "strided"
            and not tensor._fault()
        ):
            by_shape.setdefault((tensor.dtype, tensor.shape), []).append(name)
    groups: dict[object, list[str]] = {}
    for kind, names in by_shape.items():
        for name in names if names[1:] else ():
            tensor = tensors[name]
            group = groups.setdefault(
                (kind, tensor[-1, :16].tobytes(), tensor[0, :16].tobytes()), []
            )
            first = tensors[group[0]] if group else tensor
            if first._identity() == tensor._identity() or same_bytes(first, tensor):
                group.append(name)
    return [names for names in groups.values() if names[1:]]


def is_in_layer(name: str) -> bool:
    """Whether a name has a number as one of its steps, as `h.0.weight` and `h_0/kernel` do."""
    return bool(_LAYER_NUMBER.search(name))


def same_values(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors hold the same numbers, in whichever dtypes."""
    if one._identity() == other._identity():
        return True
    if one.dtype is other.dtype or {one.dtype.kind, other.dtype.kind} != {"f"}:
        return same_bytes(one, other)
    return same_bytes(CastTensor(one, FLOAT64), CastTensor(other, FLOAT64))


def is_cast_of(copy: Tensor, original: Tensor) -> bool:
    """Whether a tensor is what casting another to its dtype gives."""
    if copy.dtype is original.dtype or copy.dtype.kind != "f":
        return same_bytes(copy, original)
    return same_bytes(copy, CastTensor(original, copy.dtype))
