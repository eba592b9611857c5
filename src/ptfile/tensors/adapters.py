"""A caller's NumPy, JAX, MLX or torch array as one of our tensors, without a copy where possible."""

from __future__ import annotations

import sys
from typing import Any

from ptfile.dtypes import TORCH_DTYPES, UINT8, DType, from_numpy, numpy_dtype
from ptfile.errors import UnsupportedError, warn
from ptfile.tensors.base import PARAMETER, Form, MetaTensor, Tensor
from ptfile.tensors.foreign import foreign_tensor, is_foreign_array, may_be_foreign
from ptfile.tensors.live import DeviceTensor, host_array, stays_on_device
from ptfile.tensors.origins import SavedForm
from ptfile.tensors.quantized import QuantizedTensor
from ptfile.tensors.sparse import INDEX_NAMES, SparseTensor
from ptfile.tensors.strided import ArrayTensor, PackedTensor
from ptfile.text import listing

# NumPy spells a dtype's name anew each time, which takes longer than all else here.
_BY_SCALAR_TYPE: dict[type, DType] = {}


def as_tensor(value: Any, origin: SavedForm | None = None) -> Tensor:
    """With its `origin`, an array from `load` becomes what it was in its file."""
    if isinstance(value, Tensor):
        return value
    tensor = _from_array(value)
    if origin:
        tensor._form, tensor.requires_grad = origin.form, origin.requires_grad
    return tensor


def plain_array_tensor(value: Any) -> ArrayTensor | None:
    """The tensor of a NumPy array that is of no subclass, and has one of torch's dtypes."""
    numpy = sys.modules.get("numpy")
    if numpy is None or type(value) is not numpy.ndarray:
        return None
    dtype = _BY_SCALAR_TYPE.get(value.dtype.type)
    if dtype is None:
        if (dtype := from_numpy(value.dtype)) is None:
            return None
        _BY_SCALAR_TYPE[value.dtype.type] = dtype
    return ArrayTensor(value, dtype)


def _from_array(value: Any) -> Tensor:
    if (plain := plain_array_tensor(value)) is not None:
        return plain
    import numpy as np

    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        tensor = _from_torch(torch, value)
        tensor.requires_grad = value.requires_grad
        if hung := [name for name in vars(value) if not name.startswith("_")]:
            warn(f"the attributes of a torch tensor are not saved: {listing(hung)}")
        if isinstance(value, torch.nn.Parameter):
            tensor._form = Form(PARAMETER)
        return tensor
    mlx = sys.modules.get("mlx.core")
    if mlx is not None and isinstance(value, mlx.array) and value.dtype == mlx.bfloat16:
        # The buffer protocol has no name for this type.
        value = np.asarray(value.view(mlx.uint16)).view(numpy_dtype(TORCH_DTYPES["bfloat16"]))
    if may_be_foreign(type(value)) and is_foreign_array(value):
        return foreign_tensor(value)
    if type(value).__name__ == "MaskedArray":
        raise UnsupportedError("a masked array would lose its mask; save its .data and .mask")
    try:
        array = np.asarray(value)
    except TypeError as error:  # a JAX key, for one
        raise UnsupportedError(f"it cannot become an array: {error}") from None
    if (dtype := from_numpy(array.dtype)) is None:
        raise UnsupportedError(f"torch has no dtype {array.dtype}; cast it first")
    return ArrayTensor(array, dtype)


def _from_torch(torch: Any, value: Any) -> Tensor:
    dtype = TORCH_DTYPES.get(str(value.dtype).removeprefix("torch."))
    is_wrapper = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if dtype is None or value.is_nested or is_wrapper:
        what = f"a {'nested ' if value.is_nested else ''}{type(value).__name__} of {value.dtype}"
        raise UnsupportedError(f"{what} cannot be saved; pass the plain tensors that it holds")
    shape, layout = tuple(value.shape), str(value.layout).removeprefix("torch.")
    if value.is_meta:
        return MetaTensor(dtype, shape, tuple(value.stride()))
    source, value = value, value.detach()
    if layout in INDEX_NAMES:
        is_coo = layout == "sparse_coo"
        names = [f"_{name}" if is_coo else name for name in (*INDEX_NAMES[layout], "values")]
        *indexes, values = (_from_torch(torch, getattr(value, name)()) for name in names)
        return SparseTensor(
            layout, indexes, values, shape, value.is_coalesced() if is_coo else None
        )
    if value.is_quantized:
        value = value.cpu()
        integers = value.int_repr().numpy()
        stored: Tensor = _with_source(ArrayTensor(integers, dtype), source)
        if dtype._bits < 8:
            stored = PackedTensor(ArrayTensor(integers.reshape(-1), UINT8), dtype, shape)
        if value.qscheme() == torch.per_tensor_affine:
            return QuantizedTensor(stored, value.q_scale(), value.q_zero_point(), None)
        scale, zero = value.q_per_channel_scales(), value.q_per_channel_zero_points()
        return QuantizedTensor(
            stored, as_tensor(scale), as_tensor(zero), value.q_per_channel_axis()
        )
    value = value if layout == "strided" else value.to_dense()
    if stays_on_device(value):
        return DeviceTensor(value, dtype)
    tensor = ArrayTensor(host_array(value, dtype), dtype)
    return _with_source(tensor, source if layout == "strided" else None)


def _with_source(tensor: ArrayTensor, source: Any) -> ArrayTensor:
    tensor.source = source
    return tensor
