"""Computed tensors as views of memory, so that `load` hands them over as it does stored ones."""

from __future__ import annotations

from ptfile.sources.base import MemorySource
from ptfile.sources.jobs import Progress
from ptfile.sources.records import Record
from ptfile.tensors.base import SWAP, Array, Tensor
from ptfile.tensors.filling import Put, array_for, fill
from ptfile.tensors.nested import NestedTensor
from ptfile.tensors.sparse import SparseTensor
from ptfile.tensors.strided import StridedTensor, contiguous
from ptfile.tensors.windows import needs_swap


def is_computed(tensor: Tensor) -> bool:
    """Whether any of its values are no view of a record."""
    if isinstance(tensor, SparseTensor | NestedTensor):
        return any(map(is_computed, tensor._parts()))
    return not (type(tensor) is StridedTensor or tensor._is_meta or tensor._is_compound)


class ComputedBuffers:
    """Put `stand_in` for each tensor, and then `fill` their memory. Equal ones share theirs.

    The records of `buffers` have no bytes of their own, and are for a `Loader` alone.
    """

    def __init__(self) -> None:
        self.buffers: dict[Record, Array] = {}
        self._targets: dict[Tensor, Put] = {}
        self._records: dict[object, Record] = {}

    def stand_in(self, tensor: Tensor) -> Tensor:
        if not is_computed(tensor):
            return tensor
        twin = tensor._copy()
        if isinstance(twin, SparseTensor):
            twin.components = {name: self.stand_in(t) for name, t in twin.components.items()}
        elif isinstance(twin, NestedTensor):
            twin._buffer, twin._found = self._view(twin._buffer), None
        else:
            twin = self._view(tensor)
        return twin

    def _view(self, tensor: Tensor) -> StridedTensor:
        identity = tensor._identity()
        if identity not in self._records:
            array, self._targets[tensor] = array_for(tensor)
            record = self._records[identity] = Record(MemorySource(b""), 0, array.nbytes, "")
            self.buffers[record] = array.reshape(-1).view("u1")
        native = SWAP if needs_swap(0) else 0
        view = contiguous(self._records[identity], tensor.dtype, tensor.shape, native)
        view.device, view.requires_grad = tensor.device, tensor.requires_grad
        view._form, view._name = tensor._form._replace(original=None), tensor._name
        return view

    def fill(self, threads: int | None, progress: Progress | None, rest: int) -> Progress | None:
        """`rest` bytes are to be read afterwards. Returns what takes the progress of those."""
        own = sum(tensor.nbytes for tensor in self._targets)

        def counted_from(start: int) -> Progress | None:
            return (lambda done, _: progress(start + done, own + rest)) if progress else None

        fill(self._targets, threads, counted_from(0))
        # These hold the memory, which JAX and MLX free as they copy it.
        self._targets.clear()
        self.buffers.clear()
        return counted_from(own)
