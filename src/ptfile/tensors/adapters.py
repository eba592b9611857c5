"""A caller's NumPy, JAX, MLX or torch array as one of our tensors, without a copy where possible."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from ptfile.dtypes import TORCH_DTYPES, UINT8, DType, from_numpy, needs_ml_dtypes, numpy_dtype
from ptfile.errors import UnsupportedError
from ptfile.tensors.base import (
    PARAMETER,
    Array,
    Box,
    Form,
    MemoryPosition,
    MetaTensor,
    Tensor,
    box_slices,
)
from ptfile.tensors.foreign import foreign_tensor, is_foreign_array, may_be_foreign
from ptfile.tensors.quantized import QuantizedTensor
from ptfile.tensors.source_info import SavedForm
from ptfile.tensors.sparse import INDEX_NAMES, SparseTensor
from ptfile.tensors.strided import ArrayTensor, PackedTensor

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader

# NumPy spells a dtype's name anew each time, which takes longer than all else here.
_BY_SCALAR_TYPE: dict[type, DType] = {}
# On the last four, a tensor's strides and offset do not say where its values lie.
_FETCHED_WHOLE = ("cpu", "xla", "lazy", "mtia", "maia")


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


def attributes_of(value: object) -> dict[str, Any]:
    """Return the public attributes that a program has set on a torch tensor."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return {}
    return {name: held for name, held in vars(value).items() if not name.startswith("_")}


def _from_array(value: Any) -> Tensor:
    if (plain := plain_array_tensor(value)) is not None:
        return plain
    import numpy as np

    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        tensor = _from_torch(torch, value)
        tensor.requires_grad = value.requires_grad
        is_parameter, state = isinstance(value, torch.nn.Parameter), attributes_of(value) or None
        if is_parameter or state:
            tensor._form = (Form(PARAMETER) if is_parameter else Form())._replace(state=state)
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
    """A caller's dense torch tensor that lies on a device. The host gets it a block at a time."""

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
