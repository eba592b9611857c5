"""Hands loaded memory to torch, JAX or MLX."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ptfile.dtypes import HALF_COMPLEX, DType
from ptfile.errors import Error, UnsupportedError, require, warn
from ptfile.pickling.opaque import is_dunder
from ptfile.rebuild.values import GET_LAYOUT, Size, torch_value_text
from ptfile.sources.base import MemorySource
from ptfile.sources.records import Record
from ptfile.tensors import source_info
from ptfile.tensors.base import Array, Tensor
from ptfile.tensors.memory import is_view_of_memory
from ptfile.tensors.source_info import SourceInfo
from ptfile.tensors.strided import StridedTensor
from ptfile.tensors.torch_tensors import Placed, TorchTensors
from ptfile.text import counted
from ptfile.trees.graph import Graph

_WIDEN = '; dtype="bfloat16" holds all its values, but spares weights that have scales'
_NARROWED = {
    "jax": ("64-bit", "32-bit", '; jax.config.update("jax_enable_x64", True) keeps their types'),
    "mlx": ("complex128", "complex64", "; MLX has no wider complex type"),
}


def as_torch(graph: Graph, maker: TorchTensors, origin: SourceInfo | None) -> Any:
    made = {number: _converted(maker.tensor, t) for number, t in graph.tensors.items()}
    tree = graph.replace(made | _torch_values(maker.torch, graph), keys_too=True)
    for number, tensor in graph.tensors.items():
        if tensor._form.state is not None:
            _hang(made[number], tensor.attributes)
        if origin:
            source_info.remember(made[number], origin)
    return tree


def as_copies(graph: Graph, arrays: dict[int, Array], framework: str, file: str) -> Any:
    """For JAX and MLX, whose arrays own their memory. In MLX, tied names get one array."""
    convert = _to_jax if framework == "jax" else _to_mlx
    made, narrowed = {}, 0
    by_identity: dict[object, Any] = {}
    for number in list(arrays):
        array = arrays.pop(number)  # so that the two copies never both exist in full
        tensor = graph.tensors[number]
        # JAX refuses to donate one buffer twice.
        if (identity := tensor._identity() if framework == "mlx" else number) not in by_identity:
            by_identity[identity] = _converted(partial(convert, array), tensor)
        made[number] = by_identity[identity]
        narrowed += made[number].itemsize != array.itemsize
    if narrowed:
        old, new, advice = _NARROWED[framework]
        tensors = counted(narrowed, f"{old} tensor")
        warn(f"{file}: {tensors} became {new}, with every value unchanged{advice}")
    return graph.replace(made)


def _converted(convert: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    try:
        return convert(tensor)
    except Error as error:
        raise tensor._mark(error) from None


def _to_jax(array: Array, tensor: Tensor) -> Any:
    jax = require("jax", "JAX arrays")
    if tensor.dtype in HALF_COMPLEX:
        raise UnsupportedError(f"JAX has no {tensor.dtype}")
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    # Step counters and indexes are int64 in nearly every checkpoint, and nearly always small.
    advice = 'call jax.config.update("jax_enable_x64", True) first'
    return jax.numpy.asarray(_unchanged_as(narrow, array, "JAX", advice))


def _to_mlx(array: Array, tensor: Tensor) -> Any:
    mx, name = require("mlx.core", "MLX arrays"), tensor.dtype.name
    if name == "complex128":
        name = "complex64"
        array = _unchanged_as(np.dtype(name), array, "MLX", "it has no wider complex type")
    dtype = getattr(mx, "bool_" if name == "bool" else name, None)
    if dtype is None:
        advice = _WIDEN if tensor.dtype.kind == "f" else ""
        raise UnsupportedError(f"MLX has no {name}{advice}")
    try:
        return mx.array(array, dtype=dtype)  # unless told, it makes float64 into float32
    except OverflowError as error:
        raise UnsupportedError(f"MLX refuses it: {error}") from None


def _unchanged_as(narrow: np.dtype[Any], array: Array, framework: str, advice: str) -> Array:
    if narrow == array.dtype:
        return array
    with np.errstate(all="ignore"):
        fitted = array.astype(narrow)
    if not np.array_equal(fitted, array, equal_nan=array.dtype.kind in "fc"):
        raise UnsupportedError(
            f"{framework} would narrow its {array.dtype} values to {narrow} and change them; {advice}"
        )
    return fitted


class LoadedTensors(TorchTensors):
    """Makes torch tensors on the memory that was loaded, so ties hold and nothing is copied."""

    def __init__(self, arrays: dict[int, Array]) -> None:
        super().__init__()
        self._arrays = arrays
        self._storages: dict[Record, Any] = {}

    def _place(self, tensor: Tensor) -> Placed:
        if isinstance(tensor, StridedTensor) and is_view_of_memory(tensor):
            record, source = tensor.storage, tensor.storage.source
            if record not in self._storages and isinstance(source, MemorySource):
                self._storages[record] = self._storage(np.asarray(source.view))
            return Placed(self._storages[record], tensor.offset, tensor.shape, tensor.strides)
        array = self._arrays.get(id(tensor))
        return super()._place(tensor) if array is None else self._alone(tensor, array)


def _torch_values(torch: Any, graph: Graph) -> dict[int, Any]:
    """torch's own dtypes, sizes, devices and layouts, which `load_state_dict` may look at."""
    found = {}
    for number, value in graph.values.items():
        if isinstance(value, DType):
            found[number] = getattr(torch, value.name, value)
        elif type(value) is Size and all(abs(n) < 1 << 63 for n in value):
            found[number] = torch.Size(value)
        elif text := torch_value_text(value):
            found[number] = _described(torch, value, text)
    return found


def _described(torch: Any, value: Any, text: str) -> Any:
    if value.class_ == "torch.device":
        try:
            return torch.device(text)
        except RuntimeError:
            return value
    # The file's text picks among torch's layouts, schemes and types, and is never looked up.
    kinds = (torch.layout,) if value.class_ == GET_LAYOUT else (torch.qscheme, torch.dtype)
    return {str(v): v for v in vars(torch).values() if type(v) in kinds}.get(text, value)


def _hang(made: Any, attributes: dict[Any, Any]) -> None:
    """A file never supplies behaviour, so no name that a tensor has of its own is set."""
    for name, value in attributes.items():
        if isinstance(name, str) and not is_dunder(name) and not hasattr(type(made), name):
            vars(made)[name] = value
