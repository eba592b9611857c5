"""Reads tensors block by block into memory that is allocated once, so none is ever held twice."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain
from typing import TypeAlias

from ptfile.dtypes import HALF_COMPLEX, DType, plain_dtype
from ptfile.errors import UsageError
from ptfile.kernels.arrays import as_numpy, bits_of, new_array
from ptfile.losses import Accepted
from ptfile.sources.jobs import Progress
from ptfile.tensors.arithmetic import cast_strictly
from ptfile.tensors.base import Array, Box, Tensor, box_slices
from ptfile.tensors.streaming import Pass, blaming
from ptfile.tensors.strided import views_in

Put: TypeAlias = Callable[[Box, Array], object]  # takes a box's values, on any thread


def fill(
    targets: Mapping[Tensor, Put], threads: int | None = None, progress: Progress | None = None
) -> None:
    reading = Pass(targets, threads)

    def move(tensor: Tensor, box: Box) -> None:
        targets[tensor](box, reading.values(tensor, box))

    work = (reading.map([t], partial(move, t), lambda _: None, any_order=True) for t in targets)
    total = sum(tensor.nbytes for tensor in targets)
    reading.run(chain.from_iterable(work), progress, total)


def array_for(tensor: Tensor) -> tuple[Array, Put]:
    """Room for its values, and the way to put them there."""
    if fault := tensor._fault():  # before a shape that no data backs is allocated
        raise tensor._blame(fault)
    array = blaming(tensor, new_array, tensor.shape, tensor.dtype)

    def put(box: Box, values: Array) -> None:
        bits_of(array)[box_slices(box)] = bits_of(values)

    return array, put


def cast_array(tensor: Tensor, wanted: object, accept: str | Iterable[str] | None) -> Array:
    """What `Tensor.numpy` gives for a dtype."""
    dtype, accepted = plain_dtype(wanted), Accepted(accept)
    if dtype is tensor.dtype or tensor.layout != "strided":  # the latter says what to call instead
        return tensor.numpy()
    _check_castable(tensor, dtype)
    for view in views_in(tensor):
        count = min(view.size, tensor.size)
        blaming(tensor, view._check_size, count)  # which no one block would fail
    cast = cast_strictly(tensor, dtype, accepted, "numpy()")
    array, put = array_for(cast)
    fill({cast: put})
    return as_numpy(array, dtype)


def _check_castable(tensor: Tensor, dtype: DType) -> None:
    if tensor.dtype.kind in "qp":
        way = "dequantize()" if tensor.dtype.kind == "q" else "numpy()"
        raise tensor._blame(UsageError(f"{tensor.dtype} holds codes, not values; use {way}"))
    if tensor.dtype.kind == "c" and dtype.kind != "c":
        raise tensor._blame(UsageError(f"{dtype} would lose the imaginary parts; use numpy().real"))
    if dtype in HALF_COMPLEX:
        raise tensor._blame(UsageError(f"nothing is cast to {dtype}; use complex64"))
