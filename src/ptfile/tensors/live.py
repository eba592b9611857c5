"""A caller's dense torch tensor that lies on a device. The host gets it a block at a time."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from ptfile.dtypes import DType, needs_ml_dtypes, numpy_dtype
from ptfile.tensors.base import Array, Box, MemoryPosition, Tensor, box_slices

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader

# On the last four, a tensor's strides and offset do not say where its values lie.
_FETCHED_WHOLE = ("cpu", "xla", "lazy", "mtia", "maia")


def host_array(value: Any, dtype: DType) -> Array:
    """A dense torch tensor's values. If they are on the host already, it is no copy."""
    value = value.resolve_conj().resolve_neg()
    if needs_ml_dtypes(dtype) or dtype.kind == "p":
        value = value.view(getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}"))
    array: Array = value.cpu().numpy()
    return array if array.dtype == numpy_dtype(dtype) else array.view(numpy_dtype(dtype))


def stays_on_device(value: Any) -> bool:
    return value.device.type not in _FETCHED_WHOLE


class DeviceTensor(Tensor):
    __slots__ = ("source",)

    def __init__(self, source: Any, dtype: DType) -> None:
        super().__init__(dtype, tuple(source.shape))
        self.source = source
        # A copy waits for the work on its own thread's stream, and the blocks have other threads.
        host_array(source[(slice(0, 1),) * self.ndim], dtype)

    def _read(self, box: Box, reader: Reader) -> Array:
        return self._borrow(box, reader).copy()

    def _borrow(self, box: Box, reader: Reader) -> Array:
        block = host_array(self.source[box_slices(box)], self.dtype)
        return block if block.flags.c_contiguous else block.copy()

    def _place(self) -> MemoryPosition:
        source = self.source
        # `_cdata` is what torch.save tells storages apart by.
        space = (source.untyped_storage()._cdata, self.dtype, source.is_conj(), source.is_neg())
        return MemoryPosition(space, source.storage_offset(), tuple(source.stride()))

    def _identity(self) -> object:
        return (self._place(), self.shape) if self.size else id(self)

    def _flat_from_start(self, length: int) -> Tensor:
        return DeviceTensor(self.source.as_strided((length,), (1,)), self.dtype)
