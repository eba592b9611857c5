"""The true shapes of tensors that ComfyUI's converter has reshaped to fit ggml's blocks."""

from __future__ import annotations

from math import prod

from ptfile.errors import CorruptError
from ptfile.formats.contract import Contents, ReaderContext
from ptfile.tensors.base import Tensor, Unreadable, c_strides, checked_shape
from ptfile.tensors.strided import StridedTensor

TRUE_SHAPE = "comfy.gguf.orig_shape."  # and the tensor's name. Its axes are in NumPy's order


def restore_shapes(contents: Contents, opening: ReaderContext, file: str) -> Contents:
    """Give each tensor the shape that the metadata states for it, if any."""
    tree, has_faults = dict(contents.tree), contents.has_faults
    for name, tensor in contents.tree.items():
        if TRUE_SHAPE + name in contents.metadata and not isinstance(tensor, Unreadable):
            try:
                tree[name] = _reshape(tensor, contents.metadata[TRUE_SHAPE + name])
            except CorruptError as error:
                opening.damaged(error._at(file=file, tensor=name))
                tree[name], has_faults = Unreadable(tensor.dtype, tensor.shape, error), True
    return contents._replace(tree=tree, has_faults=has_faults)


def _reshape(tensor: Tensor, stated: object) -> Tensor:
    shape = checked_shape(stated)
    if prod(shape) != tensor.size:
        problem = f"its {tensor.size:,} values do not fit {list(shape)}, the shape in the metadata"
        raise CorruptError(problem)
    if isinstance(tensor, StridedTensor):
        return tensor._view(shape, c_strides(shape), 0)
    twin = tensor._copy()  # blocks run through a tensor in C order, whatever its shape
    twin.shape = shape
    return twin
