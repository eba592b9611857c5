"""Another library's lazy array, such as Dask's, Zarr's or h5py's, read a slice at a time."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from ptfile.dtypes import from_numpy, numpy_dtype
from ptfile.errors import UnsupportedError
from ptfile.tensors.base import Array, Box, Tensor, box_shape, box_slices
from ptfile.tensors.structural import RowCached
from ptfile.tensors.tiled import Tiled

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader

# Their arrays have adapters of their own, or are scalars, sparse, or indexed by label.
_NOT_FOREIGN = ("builtins", "numpy", "ml_dtypes", "torch", "jax", "jaxlib", "scipy", "pandas")


def may_be_foreign(kind: type) -> bool:
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__[:-1]}
    return hasattr(kind, "__getitem__") and packages.isdisjoint(_NOT_FOREIGN)


def is_foreign_array(value: Any) -> bool:
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return False
    import numpy as np

    try:
        return from_numpy(np.dtype(value.dtype)) is not None
    except TypeError:
        return False


def foreign_tensor(source: Any) -> Tensor:
    """A slice may cost as much as each chunk that it touches, so it is read in whole chunks."""
    tensor, chunks = ForeignTensor(source), getattr(source, "chunks", None)
    if tensor.ndim and tensor.size and isinstance(chunks, tuple) and len(chunks) == tensor.ndim:
        starts = list(map(_chunk_starts, chunks, tensor.shape))
        if all(starts):
            return Tiled(tensor, starts)
    return RowCached(tensor)


def _chunk_starts(lengths: Any, total: int) -> Sequence[int]:
    """Dask gives each chunk's length along an axis, and Zarr and h5py one for all."""
    if isinstance(lengths, tuple) and sum(lengths) == total:
        return sorted({int(start) for start in accumulate(lengths, initial=0)} - {total})
    return range(0, total, lengths) if isinstance(lengths, int) and lengths > 0 else ()


class ForeignTensor(Tensor):
    __slots__ = ("_source",)

    def __init__(self, source: Any) -> None:
        import numpy as np

        dtype = from_numpy(np.dtype(source.dtype))
        if dtype is None or not all(isinstance(n, int | np.integer) for n in source.shape or ()):
            raise UnsupportedError(f"the shape {source.shape} is not known; compute it first")
        super().__init__(dtype, tuple(map(int, source.shape or ())))
        self._source = source

    def _read(self, box: Box, reader: Reader) -> Array:
        return self._borrow(box, reader).copy()

    def _borrow(self, box: Box, reader: Reader) -> Array:
        import numpy as np

        if 0 in box_shape(box):
            return np.empty(box_shape(box), numpy_dtype(self.dtype))
        part = np.asarray(self._source[box_slices(box)[:-1]])
        if (from_numpy(part.dtype), part.shape) != (self.dtype, box_shape(box)):
            raise UnsupportedError(
                f"a slice of a {type(self._source).__name__} is {part.dtype}{list(part.shape)}, "
                f"where {self.dtype}{list(box_shape(box))} is due"
            )
        return part.astype(numpy_dtype(self.dtype), order="C", copy=False)

    def _identity(self) -> object:
        return id(self._source)
