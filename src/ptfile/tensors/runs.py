"""Reads and casts many small tensors at once, since one by one they cost more calls than bytes.

Nothing here raises for a tensor. One that is damaged, or that loses values in its cast, is left out
of the result, and the caller reads it alone. That gives the error or the count under its name.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from math import prod
from typing import TypeAlias

from ptfile.dtypes import DType
from ptfile.errors import Error
from ptfile.sources.reader import Reader, is_small
from ptfile.sources.records import Record
from ptfile.tensors.base import Shape, Tensor, is_contiguous
from ptfile.tensors.computed import CastTensor
from ptfile.tensors.strided import StridedTensor

Pieces: TypeAlias = list[tuple[Tensor, bytes]]


def find_small_record(tensor: Tensor) -> Record | None:
    """Find the small record whose bytes are exactly a tensor's values, little-endian and in C order."""
    if type(tensor) is not StridedTensor or tensor._pending:
        return None
    record = tensor.storage
    is_filled = (
        0 < record.nbytes == _count_run_bytes(tensor.shape, tensor.strides, tensor.dtype._bits)
    )
    return record if is_filled and is_small(record) else None


@lru_cache
def _count_run_bytes(shape: Shape, strides: Shape, bits: int) -> int:
    """Count the bytes of a view that is one run in C order. Any other view gives 0."""
    return prod(shape) * bits // 8 if is_contiguous(shape, strides) else 0


def find_run_record(tensor: Tensor) -> Record | None:
    """Find the local record from which `read_run` can make a tensor, as it is or by a cast."""
    if isinstance(tensor, CastTensor):
        if not (tensor.dtype.kind == tensor.inner.dtype.kind == "f" and sys.byteorder == "little"):
            return None
        tensor = tensor.inner
    record = find_small_record(tensor)
    return record if record and record.is_at_hand() else None


def read_run(records: Mapping[Tensor, Record], reader: Reader) -> dict[Tensor, bytes]:
    """Return the bytes of tensors, with one read for neighbours and one cast for each pair of types."""
    stored: dict[Record, bytes] = {}

    def deliver(record: Record, block: bytes, at: int) -> None:
        stored[record] = block[at : at + record.nbytes]

    with suppress(Error):
        for job in reader.neighbour_jobs(dict.fromkeys(records.values()), deliver):
            if job.produce:
                job.produce()
    found: dict[Tensor, bytes] = {}
    casts: defaultdict[tuple[DType, DType], Pieces] = defaultdict(list)
    for tensor, record in records.items():
        if record not in stored:
            continue
        if isinstance(tensor, CastTensor):
            casts[tensor.inner.dtype, tensor.dtype].append((tensor, stored[record]))
        else:
            found[tensor] = stored[record]
    for (old, new), pieces in casts.items():
        found.update(_cast_together(pieces, old, new))
    return found


def _cast_together(pieces: Pieces, old: DType, new: DType) -> Iterator[tuple[Tensor, bytes]]:
    """Cast the pieces as one array. If values are lost, halve them to find those that lose none."""
    from ptfile.kernels.arrays import array_of, bytes_of
    from ptfile.kernels.casts import cast

    values = array_of(b"".join([data for _, data in pieces]), old)
    result, overflows, underflows = cast(values, old, new)
    if not (overflows or underflows):
        block, start = bytes(bytes_of(result)), 0
        for tensor, data in pieces:
            yield tensor, block[start : (start := start + len(data) // old.itemsize * new.itemsize)]
    elif middle := len(pieces) // 2:
        yield from _cast_together(pieces[:middle], old, new)
        yield from _cast_together(pieces[middle:], old, new)
