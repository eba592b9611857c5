"""Sparse tensors. Every layout is read by way of its coordinates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any

from ptfile.budget import HELD_BYTES
from ptfile.dtypes import needs_ml_dtypes
from ptfile.errors import CorruptError, Error, UnsupportedError, require
from ptfile.float_mode import in_default_float_mode
from ptfile.limits import DEFAULT_LIMITS, Allowance, Limits, exceeded
from ptfile.tensors.base import Array, Box, Shape, Tensor, box_shape, box_slices, c_strides, whole
from ptfile.tensors.computed import Computed
from ptfile.wording import convert_with

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader

# The names of each layout's index tensors, which are torch's.
INDEX_NAMES = {
    "sparse_coo": ("indices",),
    "sparse_csr": ("crow_indices", "col_indices"),
    "sparse_bsr": ("crow_indices", "col_indices"),
    "sparse_csc": ("ccol_indices", "row_indices"),
    "sparse_bsc": ("ccol_indices", "row_indices"),
}


class SparseTensor(Tensor):
    """`components` maps torch's names (`values`, `indices`, `crow_indices`, ...) to tensors.

    Each is also an attribute.
    """

    __slots__ = ("_coalesced", "_limits", "components", "layout")
    components: dict[str, Tensor]
    _is_compound = True

    def __init__(
        self,
        layout: str,
        indexes: list[Tensor],
        values: Tensor,
        shape: Shape,
        coalesced: bool | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        super().__init__(values.dtype, shape, values.device, values.requires_grad)
        self.layout, self._coalesced, self._limits = layout, coalesced, limits
        self.components = dict(zip(INDEX_NAMES[layout], indexes, strict=True), values=values)
        is_plain = all(part.layout == "strided" for part in self._parts())
        if not (is_plain and all(index.dtype.kind == "i" for index in indexes) and self._fits()):
            parts = ", ".join(f"{name} {part!r}" for name, part in self.components.items())
            raise CorruptError(f"the parts of {self!r} do not fit together: {parts}")

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts())

    def _charge(self, work: Allowance) -> SparseTensor:
        """Pay for the entries, which are held in memory with their coordinates when they are read."""
        work.spend((self.nbytes + self.values.size * 8 * self.ndim) // HELD_BYTES)
        return self

    def _fits(self) -> bool:
        *indexes, values = self._parts()
        if self.layout == "sparse_coo":
            if indexes[0].ndim != 2:
                return indexes[0].size == values.size == 0  # torch 0.4 and earlier
            axes, count = indexes[0].shape
            return axes <= self.ndim and values.shape == (count, *self.shape[axes:])
        batch, block = indexes[0].ndim - 1, self._block()
        if batch < 0 or self.ndim < batch + 2 or len(block) != 2 or 0 in block:
            return False
        rows, columns = (divmod(self.shape[batch + i], block[i]) for i in (0, 1))
        lead, compressed = self.shape[:batch], (rows if self.layout[-1] == "r" else columns)[0]
        entries = (*lead, *indexes[1].shape[-1:])
        each = (*(block if self.layout[-3] == "b" else ()), *self.shape[batch + 2 :])
        shapes = (indexes[0].shape, indexes[1].shape, values.shape, len(entries))
        expected = ((*lead, compressed + 1), entries, entries + each, batch + 1)
        return not (rows[1] or columns[1]) and shapes == expected

    def _block(self) -> Shape:
        compressed, _, values = self._parts()
        return values.shape[compressed.ndim :][:2] if self.layout[-3] == "b" else (1, 1)

    def _entries(self, reader: Reader) -> tuple[Array, Array]:
        """Coordinates, a row for each sparse axis, and the values there. Repeats add up."""
        import numpy as np

        *indexes, values = (part._array(whole(part.shape), reader) for part in self._parts())
        if self.layout != "sparse_coo":
            where, values = self._uncompress(indexes[0], indexes[1], values)
        elif indexes[0].ndim == 2:
            where = indexes[0].astype(np.int64, copy=False)
        else:
            where, values = np.zeros((self.ndim, 0), np.int64), values.reshape(0)
        for axis, row in enumerate(where):
            if row.size and not 0 <= row.min() <= row.max() < self.shape[axis]:
                raise CorruptError(
                    f"a sparse index is out of bounds: axis {axis} has length {self.shape[axis]}, "
                    f"and its indices run from {row.min()} to {row.max()}"
                )
        return where, values

    def _uncompress(self, compressed: Array, plain: Array, values: Array) -> tuple[Array, Array]:
        import numpy as np

        lead, count = compressed.shape[:-1], plain.shape[-1]
        pointers = compressed.reshape(-1, compressed.shape[-1]).astype(np.int64)
        lengths = np.diff(pointers)
        in_range = ((pointers >= 0) & (pointers <= count)).all() and (lengths >= 0).all()
        if not in_range or pointers[:, 0].any() or (pointers[:, -1] != count).any():
            raise CorruptError(f"the compressed sparse indices do not rise from 0 to {count}")
        slots = np.repeat(np.arange(lengths.size), lengths.reshape(-1))
        batch, major = np.divmod(slots, max(lengths.shape[1], 1))
        minor = plain.reshape(-1).astype(np.int64).clip(-1, max(self.shape))  # no overflow below
        rows, columns = (major, minor) if self.layout[-1] == "r" else (minor, major)
        height, width = self._block()
        axes = [
            *(axis[:, None, None] for axis in (np.unravel_index(batch, lead) if lead else ())),
            rows[:, None, None] * height + np.arange(height)[:, None],
            columns[:, None, None] * width + np.arange(width),
        ]
        where = np.stack(np.broadcast_arrays(*axes)).reshape(len(axes), -1)
        return where, values.reshape(where.shape[1], *self.shape[len(axes) :])

    def _coalesced_entries(self, reader: Reader) -> tuple[Array, Array]:
        """The same, with each place once."""
        import numpy as np

        where, values = self._entries(reader)
        flat = np.zeros(where.shape[1], np.int64)
        for row, length in zip(where, self.shape, strict=False):
            flat = flat * length + row
        _, firsts, groups = np.unique(flat, return_index=True, return_inverse=True)
        sums = np.zeros((len(firsts), *values.shape[1:]), values.dtype)
        with np.errstate(all="ignore"):
            np.add.at(sums, groups, values)
        return where[:, firsts], sums

    def _flat_entries(self, reader: Reader) -> tuple[Array, Array]:
        """Read the rising positions in C order of the elements that are stored, and their values."""
        import numpy as np

        try:
            where, values = self._coalesced_entries(reader)
        except Error as error:
            raise self._blame(error) from None
        starts = np.array(c_strides(self.shape)[: len(where)], np.int64) @ where
        each = prod(values.shape[1:]) if values.size else 0  # an entry may have dense axes
        return (starts[:, None] + np.arange(each)).reshape(-1), values.reshape(-1)

    def _validate(self, reader: Reader) -> None:
        self._entries(reader)

    def _read(self, box: Box, reader: Reader) -> Array:
        raise UnsupportedError(
            f"it is {self.layout}, and is never made dense unasked; "
            f"use .to_dense(), .to_scipy() or {convert_with('densify')}"
        )

    def _parts(self) -> list[Tensor]:
        return list(self.components.values())

    def _dense(self) -> Tensor:
        return Densified(self)

    def _with_values(self, compute: Callable[[Tensor], Tensor]) -> Tensor:
        *indexes, values = self._parts()
        parts = (indexes, compute(values), self.shape, self._coalesced, self._limits)
        return SparseTensor(self.layout, *parts)

    def to_dense(self) -> Array:
        return Densified(self).numpy()

    @in_default_float_mode
    def to_scipy(self) -> Any:
        from ptfile.sources.reader import Reader

        sparse = require("scipy.sparse", "to_scipy()")
        try:
            where, values = self._entries(reader := Reader())
            self._finish_checks(reader)
            if len(where) != 2 or self.ndim != 2:
                raise UnsupportedError("SciPy takes matrices of scalars only; use .to_dense()")
            if self.dtype == "float16" or needs_ml_dtypes(self.dtype):
                raise UnsupportedError(f"SciPy has no sparse {self.dtype}; use .to_dense()")
        except Error as error:
            raise self._blame(error) from None
        matrix = sparse.coo_array((values, tuple(where)), shape=self.shape)
        if self.layout[-3] == "b":
            return matrix.tobsr(self._block())
        return matrix.asformat(self.layout[-3:])


def align_entries(tensors: Sequence[SparseTensor], reader: Reader) -> list[Array]:
    """Read the values that sparse tensors of one shape have wherever any of them has an entry."""
    import numpy as np

    from ptfile.kernels.arrays import as_numpy, new_array

    entries = [tensor._flat_entries(reader) for tensor in tensors]
    # A stable sort only merges the rising runs. np.unique would hash them, which is far slower.
    union = np.sort(np.concatenate([places for places, _ in entries]), kind="stable")
    union = union[np.diff(union, prepend=-1) > 0]
    aligned = [new_array(union.shape, tensor.dtype, zeros=True) for tensor in tensors]
    for out, tensor, (places, values) in zip(aligned, tensors, entries, strict=True):
        as_numpy(out, tensor.dtype)[np.searchsorted(union, places)] = values
    return aligned


class Densified(Computed):
    """Holds the entries from the first box that is read until the last."""

    __slots__ = ("_held",)
    inner: SparseTensor

    def __init__(self, inner: SparseTensor) -> None:
        super().__init__(inner, inner.dtype, inner.shape)
        self._held: tuple[Array, Array] | None = None

    def _parameters(self) -> None:
        return None

    def _read(self, box: Box, reader: Reader) -> Array:
        import numpy as np

        from ptfile.kernels.arrays import as_numpy, new_array

        wanted, limits = prod(box_shape(box)) * self.dtype.itemsize, self.inner._limits
        if wanted > limits.view_bytes + limits.expansion * self.inner.nbytes:
            raise exceeded(limits, "view_bytes", f"made dense, it would fill {wanted:,} bytes")
        where, values = self._held or self._sorted_entries(reader)
        is_last = all(axis and axis[-1] == n - 1 for axis, n in zip(box, self.shape, strict=True))
        self._held = None if is_last else (where, values)
        if len(where):
            rows = slice(*np.searchsorted(where[0], [box[0].start, box[0].stop]))
            where, values = where[:, rows], values[rows]
        inside, local = np.ones(where.shape[1], bool), []
        for row, axis in zip(where, box, strict=False):
            position, remainder = np.divmod(row - axis.start, axis.step)
            inside &= (position >= 0) & (position < len(axis)) & (remainder == 0)
            local.append(position)
        values = values[inside][(slice(None), *box_slices(box[len(where) :]))]
        out = as_numpy(new_array(box_shape(box), self.dtype, zeros=True), self.dtype)
        index = (np.zeros(len(values), np.intp), *(position[inside] for position in local))
        with np.errstate(all="ignore"):
            np.add.at(out[None], index, values)
        return out

    def _sorted_entries(self, reader: Reader) -> tuple[Array, Array]:
        where, values = self.inner._entries(reader)
        if not len(where):
            return where, values
        order = where[0].argsort(kind="stable")  # repeats must add up in their stored order
        return where[:, order], values[order]
