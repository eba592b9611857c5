"""Whether a matrix is stored inputs first, as GPT-2's Conv1D is, or outputs first, as a Linear is.

PEFT looks at the layer's class. Its `fan_in_fan_out` records only the last layer that it met, so
the shapes speak first, and for a square matrix, its neighbours'.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from ptfile.editing.adapters.adapter import Adapter
from ptfile.editing.adapters.base import Base
from ptfile.editing.adapters.methods.update import Update
from ptfile.editing.adapters.names import is_head, is_in_layer
from ptfile.errors import UnsupportedError
from ptfile.tensors.base import Shape
from ptfile.text import quoted


class Orientations:
    def __init__(self, adapter: Adapter, base: Base) -> None:
        self._adapter, self._base = adapter, base

    def is_transposed(self, name: str, shape: Shape, update: Update) -> bool:
        if update.is_embedding or len(shape) != 2 or is_head(name):
            return update.is_embedding
        if shape[0] != shape[1]:
            return shape[0] != update.shape[0]
        seen = {found for in_layer, found in self._evidence if in_layer == is_in_layer(name)}
        if len(seen) > 1:
            raise UnsupportedError(
                f"{quoted(name)} is square, and its neighbours are of both Linear and Conv1D "
                "layers, so the files do not tell which it is; merge it with PEFT"
            )
        return seen.pop() if seen else self._adapter.settings.is_transposed

    @cached_property
    def _evidence(self) -> set[tuple[bool, bool]]:
        """Of each oblong matrix whose outputs are known: is it in a layer, and is it transposed?"""
        tensors = self._base.tensors
        return {
            (is_in_layer(name), tensor.shape[0] != outputs)
            for name, outputs in self._outputs()
            if (tensor := tensors.get(name)) and not is_head(name)
            if tensor.ndim == 2 and tensor.shape.count(outputs) == 1
        }

    def _outputs(self) -> Iterator[tuple[str, int]]:
        for module, update in self._adapter.updates.items():
            if not update.is_embedding:
                yield self._base.weight_of(module), update.shape[0]
        for name, tensor in self._base.tensors.items():
            if name.endswith(".bias") and tensor.ndim == 1:
                yield name.removesuffix("bias") + "weight", len(tensor)
