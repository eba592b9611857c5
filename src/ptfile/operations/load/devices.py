"""`device`: each storage goes to a torch device as it is read, so the host holds only blocks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ptfile.dtypes import UINT8, swap_unit
from ptfile.errors import UnsupportedError, UsageError, require
from ptfile.kernels.arrays import bits_of
from ptfile.operations.load.frameworks import as_torch
from ptfile.sources.jobs import Progress
from ptfile.sources.reader import Reader
from ptfile.sources.records import Record
from ptfile.tensors.base import SWAP, Array, Box, Tensor, box_slices, c_strides
from ptfile.tensors.filling import Put, fill
from ptfile.tensors.memory import wanted_range
from ptfile.tensors.source_info import SourceInfo
from ptfile.tensors.streaming import blaming
from ptfile.tensors.strided import StridedTensor
from ptfile.tensors.torch_tensors import Placed, TorchTensors
from ptfile.tensors.windows import needs_swap
from ptfile.text import quoted, shorten
from ptfile.trees.graph import Graph

HOST = "cpu"  # what is read into its memory needs no copy
_INSTEAD = {
    "numpy": "NumPy's arrays are always on the host",
    "jax": "JAX's arrays go to its default device, which `with jax.default_device(...)` chooses",
    "mlx": "MLX's arrays belong to no device",
}
_CARRIERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}  # by itemsize


def checked_device(device: object, framework: str) -> Any:
    """A torch device that works, or None for the host."""
    if framework != "torch":
        raise UsageError(f'device is for framework="torch"; {_INSTEAD[framework]}')
    torch = require("torch", "device")
    try:
        found = torch.empty(0, device=device).device  # "cuda" is now this thread's current one
    except Exception as error:  # each back end has its own way to be missing
        reason = shorten(str(error).partition("\n")[0])
        raise UsageError(f"torch cannot use the device {quoted(str(device))}: {reason}") from None
    return None if found.type == HOST else found


def on_device(
    graph: Graph,
    device: Any,
    origin: SourceInfo | None,
    threads: int | None,
    progress: Progress | None,
) -> Any:
    maker = _DeviceTensors(graph.tensors.values(), device)
    fill(maker.targets, threads, progress)
    return as_torch(graph, maker, origin)


class _DeviceTensors(TorchTensors):
    """It allocates every dense storage at once, so a model that does not fit is told early.

    A sparse, quantized or nested tensor is built and checked on the host, and moved, when asked for.
    """

    def __init__(self, tensors: Iterable[Tensor], device: Any) -> None:
        super().__init__()
        self._device = device
        self.targets: dict[Tensor, Put] = {}
        self._places: dict[Tensor, Placed] = {}
        self._made: dict[object, Any] = {}  # by identity: a storage, or a tensor that was moved
        sharers: dict[tuple[Record, int], list[StridedTensor]] = {}
        for tensor in tensors:
            if tensor._is_meta:
                continue
            if fault := tensor._fault():
                raise tensor._mark(fault)
            if type(tensor) is StridedTensor and not tensor._pending & ~SWAP:
                unit = swap_unit(tensor.dtype) if needs_swap(tensor._pending) else 1
                sharers.setdefault((tensor.storage, unit), []).append(tensor)
            elif not tensor._is_compound:
                self._add_computed(tensor)
        for (record, unit), views in sharers.items():
            self._add_views(record, views, is_swapped=unit > 1)

    def _add_computed(self, tensor: Tensor) -> None:
        identity = tensor._identity()
        if identity not in self._made:
            blaming(tensor, tensor._check_size, tensor.size)
            self._made[identity] = self._storage_for(tensor)
        strides = c_strides(tensor.shape)
        self._places[tensor] = Placed(self._made[identity], 0, tensor.shape, strides)

    def _add_views(self, record: Record, views: list[StridedTensor], *, is_swapped: bool) -> None:
        first, (start, stop) = views[0], wanted_range(record, views)
        if not (record.source.remote and record.is_stored):
            blaming(first, record.locate)  # nothing is allocated for what is not really there
        dtype = min((v.dtype for v in views), key=lambda d: d.itemsize) if is_swapped else UINT8
        size = dtype.itemsize
        flat = StridedTensor(record, dtype, ((stop - start) // size,), (1,), start // size)
        flat._pending, flat._name = first._pending if is_swapped else 0, first._name
        storage = self._storage_for(flat)
        for view in views:
            offset = view.offset - start // view.dtype.itemsize if view.size else 0
            self._places[view] = Placed(storage, offset, view.shape, view.strides)

    def _storage_for(self, tensor: Tensor) -> Any:
        torch, carrier = self.torch, _CARRIERS[tensor.dtype.itemsize]
        try:
            target = torch.empty(tensor.shape, dtype=getattr(torch, carrier), device=self._device)
        except RuntimeError as error:
            raise tensor._blame(UnsupportedError(f"torch refuses it: {error}")) from None

        def put(box: Box, values: Array) -> None:
            block = bits_of(values).view(carrier)
            # The caller may be in inference mode, which this thread does not inherit.
            with torch.inference_mode():
                target[box_slices(box)].copy_(
                    torch.from_numpy(block if block.flags.writeable else block.copy())
                )

        self.targets[tensor] = put
        return target.untyped_storage()

    def bare(self, tensor: Tensor) -> Any:
        if not tensor._is_compound:
            return super().bare(tensor)
        identity = tensor._identity()
        if identity not in self._made:
            tensor._validate(Reader())
            self._made[identity] = TorchTensors().bare(tensor).to(self._device)
        return self._made[identity]

    def _place(self, tensor: Tensor) -> Placed:
        return self._places[tensor]
