"""A tree as `pickle.dump` writes it: arrays in line, and each torch storage as a legacy stream."""

from __future__ import annotations

from typing import Any, cast

from ptfile.dtypes import UINT8, numpy_dtype
from ptfile.formats.magic import LEGACY_MAGIC
from ptfile.formats.segments import Segment, size_of
from ptfile.formats.torch.legacy import COUNT, VERSION, system_info
from ptfile.formats.torch.pickler import TorchPickle, is_fortran, plain_pickle, torch_class
from ptfile.pickling.spellings import FROM_BUFFER, spelling_of
from ptfile.pickling.writer import Call, Global, Persistent, RawBytes, Same, Shared, Streamed
from ptfile.rebuild import reduce
from ptfile.rebuild.values import is_instance
from ptfile.tensors.base import NUMPY, Tensor
from ptfile.tensors.source_info import origin_of, source_of_array
from ptfile.trees.children import LEAF, kind_of

_FROM_BYTES = Global("torch.storage", "_load_from_bytes")


class PlainPickle(TorchPickle):
    """A caller's own array stays one, unless all the others in the tree are torch's tensors."""

    def __init__(self, tree: Any, *, keep: bool) -> None:
        self._loads: dict[int, Shared] = {}
        self._has_arrays = self._has_own_arrays = self._all_are_torch = False
        self._header = b"".join(map(plain_pickle, (LEGACY_MAGIC, VERSION, system_info(VERSION))))
        super().__init__(tree, "pickle", keep=keep)

    def segments(self) -> list[Segment]:
        parts: list[Segment] = []
        done = 0
        for place, streamed in self._gaps:
            parts += [self.data[done:place], *cast("list[Segment]", streamed.parts)]
            done = place
        return [*parts, self.data[done:]]

    def _survey(self, tree: Any) -> None:
        super()._survey(tree)
        if self._has_own_arrays and self._dense and not self._has_arrays:
            self._all_are_torch = True
            super()._survey(tree)

    def _reduce(self, value: Any) -> Any:
        if type(value) is bytes and self._keep:
            return RawBytes(value)
        is_array = is_instance(type(value), "numpy", "ndarray") and kind_of(value) == LEAF
        if not is_array or self._all_are_torch or (self._keep and _was_read(value)):
            return super()._reduce(value)
        self._has_own_arrays = True
        return self._array(self._tensor_of(value, None))

    def _in_its_form(self, tensor: Tensor) -> Any:
        if tensor._form.role == NUMPY:
            return self._numpy_array(tensor)
        return super()._in_its_form(tensor)

    def _numpy_array(self, tensor: Tensor) -> Any:
        self._has_arrays = True
        return self._array(tensor)

    def _array(self, tensor: Tensor) -> Any:
        if self._sharing is None:
            return super()._numpy_array(tensor)
        fortran, dtype = is_fortran(tensor), numpy_dtype(tensor.dtype)
        parts = [tensor.numpy().tobytes("F") if fortran else tensor]
        module = spelling_of(tensor._form)
        if module and module in FROM_BUFFER:
            data = Streamed(tensor.nbytes, parts, mutable=True)
            order = "F" if fortran else "C"
            return Call(Global(module, "_frombuffer"), (data, dtype, tensor.shape, order))
        data = Streamed(tensor.nbytes, parts)
        return reduce.array_call(tensor.shape, dtype, data, tensor._form.subclass, fortran=fortran)

    def _reduce_value(self, value: Any) -> Any:
        if is_instance(type(value), "numpy", "dtype") or is_instance(
            type(value), "builtins", "type"
        ):
            return reduce.faithful(value)  # each array names its type
        return super()._reduce_value(value)

    def _storage(self, tensor: Tensor, *, untyped: bool = False) -> Any:
        view = self._place(tensor)
        if view is None:
            return Same(None)
        if view.storage not in self._loads:
            # The legacy stream has no storage class for the newer types, so they go as bytes.
            dtype = tensor.dtype if tensor.dtype._storage else UINT8
            storage = self.storages[view.storage]
            count = storage.nbytes // dtype.itemsize
            key = Persistent(("storage", torch_class(dtype, "Storage"), "0", "cpu", count, None))
            head = self._header + plain_pickle(key) + plain_pickle(["0"]) + COUNT.pack(count)
            parts: list[Segment] = [head, storage]
            data = Streamed(sum(map(size_of, parts)), parts)
            self._loads[view.storage] = Shared(Call(_FROM_BYTES, (data,)))
        return self._loads[view.storage]


def _was_read(array: object) -> bool:
    return origin_of(array) is not None or source_of_array(array) is not None
