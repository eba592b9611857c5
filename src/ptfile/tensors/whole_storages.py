"""Puts each view on the whole of its storage, with its own offset and strides, as torch saves it."""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any

from ptfile.dtypes import UINT8, swap_unit
from ptfile.pickling.writer import WrongChoice
from ptfile.sources.records import Record, memory_record
from ptfile.tensors.adapters import DeviceTensor
from ptfile.tensors.base import (
    CONJUGATE,
    NEGATE,
    STORAGE,
    SWAP,
    Array,
    Shape,
    Tensor,
    c_strides,
    extent,
)
from ptfile.tensors.sharing import View
from ptfile.tensors.strided import ArrayTensor, StridedTensor


def unkept(problem: str) -> WrongChoice:
    return WrongChoice('views="keep"', problem, "save a copy of it")


class WholeStorages:
    """Answers as `Sharing` does, once every tensor is added. A computed one is its own storage."""

    def __init__(self) -> None:
        self.storages: list[Tensor] = []
        self.views: dict[int, View] = {}
        self.signs: dict[int, dict[str, bool]] = {}  # torch's metadata for a lazy conj or neg
        self._numbers: dict[object, int] = {}
        self._memories: dict[object, Record] = {}

    def add(self, tensor: Tensor) -> None:
        view = self._stored_view(tensor)
        if view is None:
            number = self._number(("copy", tensor._identity()), tensor)
            self.views[id(tensor)] = View(number, 0, tensor.shape, c_strides(tensor.shape))
            return
        whole = _all_of(view)
        # An empty storage has nothing to share, and may be seen as any type.
        number = self._number(view.storage if whole.size else id(tensor), whole)
        if whole.size and self.storages[number]._identity() != whole._identity():
            first = self.storages[number].dtype
            raise unkept(f"a view as {tensor.dtype} of a storage that is also seen as {first}")
        self.views[id(tensor)] = View(number, view.offset, view.shape, view.strides)
        flags = {"conj": view._pending & CONJUGATE, "neg": view._pending & NEGATE}
        if any(flags.values()):
            self.signs[id(tensor)] = {name: True for name, is_set in flags.items() if is_set}

    def _number(self, key: object, storage: Tensor) -> int:
        number = self._numbers.setdefault(key, len(self.storages))
        if number == len(self.storages):
            self.storages.append(storage)
        return number

    def _stored_view(self, tensor: Tensor) -> StridedTensor | None:
        if isinstance(tensor, ArrayTensor):
            is_torch = getattr(tensor, "source", None) is not None  # 0.1 pickled none
            view = self._torch_view(tensor) if is_torch else self._numpy_view(tensor)
        elif isinstance(tensor, DeviceTensor):
            view = self._torch_view(tensor)
        elif isinstance(tensor, StridedTensor):
            view = tensor
        else:
            return None
        # A bare storage has no offset to say which part of a larger one it is.
        is_part = tensor._form.role == STORAGE and tensor.nbytes != view.storage.nbytes
        return None if is_part else view

    def _torch_view(self, tensor: ArrayTensor | DeviceTensor) -> StridedTensor:
        source = tensor.source
        order = SWAP if sys.byteorder == "big" else 0
        pending = order | CONJUGATE * source.is_conj() | NEGATE * source.is_neg()
        place = (tuple(source.stride()), source.storage_offset(), pending)
        return StridedTensor(self._torch_memory(source), tensor.dtype, tensor.shape, *place)

    def _torch_memory(self, source: Any) -> Record:
        storage = source.untyped_storage()
        key = (str(storage.device), storage.data_ptr(), storage.nbytes())
        if key not in self._memories:
            storage = storage.cpu()
            self._memories[key] = _memory(storage.data_ptr(), storage.nbytes(), storage)
        return self._memories[key]

    def _numpy_view(self, tensor: ArrayTensor) -> StridedTensor:
        array, size = tensor.array, tensor.dtype.itemsize
        record, start = self._numpy_memory(array)
        offset, misfit = divmod(array.ctypes.data - start, size)
        strides = _element_strides(array)
        if not array.size:
            offset = max(offset, 0)
        elif misfit:
            raise unkept("a view that begins inside an element of its storage")
        elif offset < 0 or (offset + extent(tensor.shape, strides)) * size > record.nbytes:
            raise unkept("a view that reaches outside the array that it was made from")
        return StridedTensor(record, tensor.dtype, tensor.shape, strides, offset, _order(array))

    def _numpy_memory(self, array: Array) -> tuple[Record, int]:
        """The memory of the last array or torch tensor among its bases, and where that begins."""
        torch, root = sys.modules.get("torch"), array
        base: Any = array
        while (base := getattr(base, "base", None)) is not None:
            if torch is not None and isinstance(base, torch.Tensor):
                return self._torch_memory(base), base.untyped_storage().data_ptr()
            if isinstance(base, sys.modules["numpy"].ndarray):
                root = base
        reaches = [(n - 1) * stride for n, stride in zip(root.shape, root.strides, strict=True)]
        start = root.ctypes.data + (sum(min(reach, 0) for reach in reaches) if root.size else 0)
        nbytes = sum(map(abs, reaches)) + root.itemsize if root.size else 0
        key = ("cpu", start, nbytes)
        if key not in self._memories:
            self._memories[key] = _memory(start, nbytes, root)
        return self._memories[key], start


def _all_of(view: StridedTensor) -> StridedTensor:
    """Its storage as a flat tensor. For the types without a storage class, that is of bytes."""
    swap = view._pending & SWAP if swap_unit(view.dtype) > 1 else 0
    dtype = view.dtype if view.dtype._storage or swap else UINT8
    count = view.storage.nbytes // dtype.itemsize
    whole = StridedTensor(view.storage, dtype, (count,), (1,), 0, swap)
    whole._name = view._name
    return whole


def _element_strides(array: Array) -> Shape:
    strides = []
    for length, step in zip(array.shape, array.strides, strict=True):
        stride, misfit = divmod(step, array.itemsize)
        if stride < 0 or misfit:
            if length > 1 and array.size:
                raise unkept(
                    "a negative stride" if stride < 0 else "a stride of part of an element"
                )
            stride = 1  # it is never taken
        strides.append(stride)
    return tuple(strides)


def _order(array: Array) -> int:
    return 0 if array.dtype.isnative == (sys.byteorder == "little") else SWAP


def _memory(address: int, nbytes: int, owner: object) -> Record:
    """The bytes at an address, without a copy. The record keeps their `owner` alive."""
    import numpy as np

    if not nbytes:
        return memory_record(b"")
    interface = {"version": 3, "data": (address, True), "shape": (nbytes,), "typestr": "|u1"}
    return memory_record(np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)))
