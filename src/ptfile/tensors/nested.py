"""Nested tensors: a sequence of views of one buffer, described by small tensors of numbers."""

from __future__ import annotations

from collections.abc import Callable
from struct import unpack
from typing import TYPE_CHECKING, Any, Self

from ptfile.errors import CorruptError, UnsupportedError
from ptfile.tensors.base import (
    SWAP,
    Array,
    Box,
    Tensor,
    check_view,
    checked_index,
    checked_indexes,
    checked_shape,
    is_contiguous,
)
from ptfile.tensors.strided import StridedTensor

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader


class NestedTensor(Tensor):
    """`shape` is the number of components alone; `t[i]` is a component, itself a `Tensor`.

    The `tables` are sizes, strides and offsets; or if `ragged_axis` is set, offsets and perhaps
    lengths along that axis of the buffer.
    """

    __slots__ = ("_buffer", "_found", "_ragged_axis", "_tables", "layout")
    _is_compound = True

    def __init__(
        self, buffer: StridedTensor, tables: list[StridedTensor], ragged_axis: int | None = None
    ) -> None:
        count = len(tables[0]) if tables[0].ndim else 0
        count = count if ragged_axis is None else max(count - 1, 0)
        super().__init__(buffer.dtype, (count,), buffer.device, buffer.requires_grad)
        self.layout = "nested" if ragged_axis is None else "jagged"
        self._buffer, self._tables, self._ragged_axis = buffer, tables, ragged_axis
        self._found: list[Tensor] | None = None

    @property
    def nbytes(self) -> int:
        return self._buffer.nbytes

    def _components(self) -> list[Tensor]:
        # Not in __init__: in a legacy file, where the tables lie is known only after the pickle.
        if self._found is None:
            tables = [_integers(table) for table in self._tables] if self.shape[0] else []
            make = self._strided if self._ragged_axis is None else self._jagged
            self._found = [make(index, *tables) for index in range(self.shape[0])]
        return self._found

    def _strided(self, index: int, sizes: Any, strides: Any, offsets: Any) -> Tensor:
        axes, buffer = len(sizes) // self.shape[0], self._buffer
        if len(offsets) != self.shape[0] or buffer.strides not in ((1,), ()):
            raise CorruptError("the tables of a nested tensor do not fit its buffer")
        row = slice(index * axes, (index + 1) * axes)
        shape, steps = checked_shape(sizes[row]), checked_indexes(strides[row], "strides")
        offset = checked_index(offsets[index], "offset")
        check_view(shape, steps, offset, buffer.size)
        return buffer._view(shape, steps, buffer.offset + offset)

    def _jagged(self, index: int, offsets: Any, lengths: Any = None) -> Tensor:
        axis, buffer = self._ragged_axis or 0, self._buffer
        if not 0 <= axis < buffer.ndim or (lengths is not None and len(lengths) != self.shape[0]):
            raise CorruptError("the tables of a jagged tensor do not fit its values")
        start = offsets[index]
        stop = offsets[index + 1] if lengths is None else start + lengths[index]
        if not 0 <= start <= stop <= buffer.shape[axis]:
            raise CorruptError(f"component {index} of a jagged tensor lies outside its values")
        shape = (*buffer.shape[:axis], stop - start, *buffer.shape[axis + 1 :])
        return buffer._view(shape, buffer.strides, buffer.offset + start * buffer.strides[axis])

    def _with_values(self, compute: Callable[[Tensor], Tensor]) -> Tensor:
        if self.layout == "jagged" and self._form.original is not None:
            raise self._blame(UnsupportedError("a jagged tensor that is kept cannot be changed"))
        twin = self._copy()
        twin._found = [compute(part) for part in self._components()]
        twin._buffer = compute(self._buffer)  # type: ignore[assignment]  # it is only written whole
        twin.dtype = twin._buffer.dtype
        return twin

    def _copy(self) -> Self:
        twin = super()._copy()
        twin._found = None if self._found is None else [part._copy() for part in self._found]
        return twin

    def __getitem__(self, index: Any) -> Any:
        return self._components()[index]

    def _read(self, box: Box, reader: Reader) -> Array:
        raise UnsupportedError("it is nested, so it is no single array; read t[0], t[1], ...")

    def _validate(self, reader: Reader) -> None:
        self._components()

    def _parts(self) -> list[Tensor]:
        return [self._buffer, *self._tables]


def _integers(table: StridedTensor) -> tuple[int, ...]:
    """A table's numbers, in C order. A listing needs them, and should not wait for NumPy."""
    from ptfile.sources.reader import Reader

    code = {"int64": "q", "int32": "i"}.get(table.dtype.name)
    if code is None or table.nbytes > table.storage.nbytes:
        raise CorruptError("a table of a nested tensor does not hold one integer for each entry")
    if not is_contiguous(table.shape, table.strides):
        return tuple(table.numpy().reshape(-1).tolist())
    start, stop = table._span()
    order = ">" if table._pending & SWAP else "<"
    return unpack(f"{order}{table.size}{code}", Reader().read(table.storage, start, stop - start))
