"""Reads and computes many small tensors at once, since one by one they cost more calls than bytes.

Tensors of one size that are computed alike become the rows of one array. A tensor that is damaged, or
whose values need a closer look, is left out of its run and then read alone. That gives the error or
the count under its name.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeAlias, TypeVar

from ptfile.dtypes import DTYPES
from ptfile.errors import Error
from ptfile.sources.jobs import BATCH_BYTES
from ptfile.sources.reader import SMALL_RECORD, Reader
from ptfile.sources.records import Record
from ptfile.tensors.base import Array, Tensor, whole
from ptfile.tensors.streaming import Pass
from ptfile.tensors.strided import StridedTensor, fills_record

# How a tensor is made from whole records: its steps, and those records. The steps are the name of a
# record's dtype, or else a tensor's `_row_step` and then the steps of each of its parts.
Formula: TypeAlias = tuple[Any, list[Record]]
T = TypeVar("T")


class Run(Generic[T]):
    """Items of work that follow one another, with the formulas and the size of their tensors."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self.formulas: dict[Tensor, Formula] = {}
        self.size = 0


def gather_runs(
    items: Iterable[T], get_tensors: Callable[[T], Sequence[Tensor]]
) -> Iterator[T | Run[T]]:
    """Replace neighbouring items whose tensors all have formulas with runs. The order is kept."""
    run: Run[T] = Run()
    for item in items:
        formulas: dict[Tensor, Formula] = {}
        size = 0
        for tensor in get_tensors(item):
            if not (formula := find_formula(tensor)):
                formulas.clear()
                break
            formulas[tensor] = formula
            size += tensor.nbytes
        if run.items and (not formulas or run.size >= BATCH_BYTES):
            yield run
            run = Run()
        if formulas:
            run.items.append(item)
            run.formulas |= formulas
            run.size += size
        else:
            yield item
    if run.items:
        yield run


def find_formula(tensor: Tensor) -> Formula | None:
    """Find how `read_run` can make a tensor from small local records, if it can."""
    records: list[Record] = []
    return (steps, records) if (steps := _list_steps(tensor, records)) else None


def _list_steps(tensor: Tensor, records: list[Record]) -> Any:
    if type(tensor) is StridedTensor:
        records.append(record := tensor.storage)
        is_read = record.nbytes <= SMALL_RECORD and fills_record(tensor) and record.is_at_hand()
        return tensor.dtype.name if is_read else None
    steps: tuple[Any, ...] = (tensor._row_step(),)
    for part in tensor._parts() if steps[0] else ():
        steps += (_list_steps(part, records),)
    return steps if None not in steps and sys.byteorder == "little" else None


def read_arrays(run: Run[Any], reading: Pass) -> dict[Tensor, Array]:
    """Return the values of all of a run's tensors, each as a flat array."""
    from ptfile.kernels.arrays import array_of

    found = read_run(run.formulas, reading.reader)
    arrays = {tensor: array_of(data, tensor.dtype) for tensor, data in found.items()}
    for tensor in run.formulas:
        if tensor not in arrays:
            arrays[tensor] = reading.values(tensor, whole(tensor.shape)).reshape(-1)
    return arrays


def read_run(
    formulas: Mapping[Tensor, Formula], reader: Reader
) -> dict[Tensor, bytes | memoryview]:
    """Return the bytes of tensors, with one read for neighbours and one computation for like ones.

    It raises for no tensor. The caller reads those alone that are not in the result.
    """
    stored: dict[Record, bytes] = {}

    def deliver(record: Record, block: bytes, at: int) -> None:
        stored[record] = block[at : at + record.nbytes]

    wanted = {record: None for _, records in formulas.values() for record in records}
    with suppress(Error):
        for job in reader.neighbour_jobs(wanted, deliver):
            if job.produce:
                job.produce()
    found: dict[Tensor, bytes | memoryview] = {}
    alike: dict[tuple[Any, int], dict[Tensor, list[Record]]] = {}
    for tensor, (steps, records) in formulas.items():
        if len(stored) < len(wanted) and not all(record in stored for record in records):
            continue
        if type(steps) is str:
            found[tensor] = stored[records[0]]
        else:
            alike.setdefault((steps, records[0].nbytes), {})[tensor] = records
    for (steps, _), group in alike.items():
        operands = [[stored[r] for r in each] for each in zip(*group.values(), strict=True)]
        found.update(_compute(steps, list(group), operands))
    return found


def _compute(
    steps: Any, tensors: Sequence[Tensor], operands: list[list[bytes]]
) -> Iterator[tuple[Tensor, memoryview]]:
    """Compute like tensors as one array. If a step declines, halve them to find those that it takes."""
    from ptfile.kernels.arrays import bytes_of

    if (rows := _apply(steps, iter(operands))) is not None:
        block = bytes_of(rows)
        size = len(block) // len(tensors)
        pieces = [block[start : start + size] for start in range(0, len(block), size)]
        yield from zip(tensors, pieces, strict=True)
    elif middle := len(tensors) // 2:
        for half in (slice(middle), slice(middle, None)):
            yield from _compute(steps, tensors[half], [each[half] for each in operands])


def _apply(steps: Any, operands: Iterator[list[bytes]]) -> Array | None:
    from ptfile.kernels.arrays import array_of

    if type(steps) is str:
        pieces = next(operands)
        return array_of(b"".join(pieces), DTYPES[steps]).reshape(len(pieces), -1)
    (function, *settings), *parts = steps
    arrays = [_apply(part, operands) for part in parts]
    return None if any(array is None for array in arrays) else function(*settings, *arrays)
