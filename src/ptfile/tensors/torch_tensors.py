"""Makes a torch tensor of any kind of ours. torch is imported when one is first asked for."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ptfile.errors import UnsupportedError, require
from ptfile.sources.reader import Reader
from ptfile.tensors.base import PARAMETER, Array, Shape, Tensor, c_strides, whole
from ptfile.tensors.nested import NestedTensor
from ptfile.tensors.quantized import QuantizedTensor
from ptfile.tensors.sparse import SparseTensor
from ptfile.text import shorten


class Placed(NamedTuple):
    """The arguments of torch's `set_`."""

    storage: Any
    offset: int
    shape: Shape
    strides: Shape


class TorchTensors:
    """Reads each tensor into memory of its own. A subclass has storages ready, in `_place`."""

    def __init__(self) -> None:
        self.torch = require("torch", "making a torch tensor")

    def tensor(self, tensor: Tensor) -> Any:
        torch = self.torch
        if not hasattr(torch, tensor.dtype.name):
            raise UnsupportedError(f"this release of torch has no {tensor.dtype}")
        try:
            made = self.bare(tensor)
            grad = tensor.requires_grad and tensor.dtype.kind in "fc"
            if tensor._form.role == PARAMETER:
                return torch.nn.Parameter(made, requires_grad=grad)
            return made.requires_grad_() if grad else made
        except RuntimeError as error:
            raise UnsupportedError(f"torch refuses it: {shorten(str(error), 300)}") from None

    def bare(self, tensor: Tensor) -> Any:
        torch, dtype = self.torch, getattr(self.torch, tensor.dtype.name)
        if tensor._is_meta:
            return torch.empty_strided(tensor.shape, tensor.strides, dtype=dtype, device="meta")
        if isinstance(tensor, SparseTensor):
            parts = [*map(self.bare, tensor._parts()), tensor.shape]
            checks = {"device": "cpu", "check_invariants": True}
            if tensor.layout == "sparse_coo":
                return torch.sparse_coo_tensor(*parts, is_coalesced=tensor._coalesced, **checks)
            layout = getattr(torch, tensor.layout)
            return torch.sparse_compressed_tensor(*parts, layout=layout, **checks)
        if isinstance(tensor, NestedTensor):
            buffer, *tables = map(self.bare, tensor._parts())
            if tensor._ragged_axis is None:
                return torch._nested_view_from_buffer(buffer, *(t.contiguous() for t in tables))
            return torch.nested.nested_tensor_from_jagged(
                buffer, *tables, jagged_dim=tensor._ragged_axis + 1
            )
        if isinstance(tensor, QuantizedTensor):
            return self._empty_quantized(tensor, dtype).set_(*self._place(tensor._stored))
        place = self._place(tensor)
        return torch.empty(0, dtype=dtype, device=place.storage.device).set_(*place)

    def _empty_quantized(self, tensor: QuantizedTensor, dtype: Any) -> Any:
        torch = self.torch
        if tensor.axis is None:
            affine = {"scale": tensor.scale, "zero_point": tensor.zero_point}
            return torch._empty_affine_quantized([0], dtype=dtype, **affine)
        scales, zeros = map(self.bare, tensor._parts()[1:])
        channels = {"scales": scales, "zero_points": zeros, "axis": tensor.axis}
        return torch._empty_per_channel_affine_quantized(tensor.shape, dtype=dtype, **channels)

    def _place(self, tensor: Tensor) -> Placed:
        reader = Reader(None)
        array = tensor._read(whole(tensor.shape), reader)
        tensor._finish_checks(reader)
        return self._alone(tensor, array)

    def _alone(self, tensor: Tensor, array: Array) -> Placed:
        return Placed(self._storage(array), 0, tensor.shape, c_strides(tensor.shape))

    def _storage(self, array: Array) -> Any:
        data = array.reshape(-1).view(np.uint8)
        if not data.size:
            return self.torch.UntypedStorage(0, device="cpu")
        if data.ctypes.data % 16:  # a mapped legacy file; torch's kernels count on alignment
            data = data.copy()
        return self.torch.from_numpy(data).untyped_storage()


def read_as_torch(tensor: Tensor) -> Any:
    maker = TorchTensors()
    tensor._validate(Reader(None))  # so that bad indices are damage, as they are to `load`
    return maker.tensor(tensor)
