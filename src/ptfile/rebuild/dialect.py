"""The dialect of torch's pickles: all the tables together, and the persistent ids."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from ptfile.dtypes import TORCH_DTYPES, DType
from ptfile.pickling.machine import Constructor, Machine
from ptfile.pickling.opaque import CALL, Opaque, is_global, name_of
from ptfile.rebuild import arrays, shortcut, standard, tensors
from ptfile.rebuild.container import ContainerDialect
from ptfile.tensors.base import STORAGE, Tensor
from ptfile.tensors.strided import StridedTensor

_CONSTANTS = standard.CONSTANTS | {f"torch.{name}": dtype for name, dtype in TORCH_DTYPES.items()}
_BUILDERS = arrays.BUILDERS | tensors.BUILDERS
# Protocol 0 writes a persistent id as its repr.
_ID_AS_TEXT = r"\('storage', <class '([\w.]+)'>, '(\w+)', '([\w:]+)', (\d{1,18})(?:, None)?\)"


class TorchDialect(ContainerDialect):
    constructors: ClassVar[Mapping[str, Constructor]] = (
        standard.CONSTRUCTORS | arrays.CONSTRUCTORS | tensors.CONSTRUCTORS
    )
    shortcut_for = tensors.REBUILD_V2

    def constant(self, name: str) -> object:
        return _CONSTANTS.get(name, NotImplemented)

    def unknown(self, machine: Machine, made: Opaque) -> Any:
        return _foreign_tensor(machine, made) or standard.pairs_as_items(machine, made)

    def build(self, machine: Machine, target: object, state: object) -> object:
        if isinstance(target, Tensor):
            return tensors.build_variable(machine, target, state)
        if type(target) is Opaque and is_global(target._maker_) and target.class_ in _BUILDERS:
            return _BUILDERS[target.class_](machine, target, state)
        return NotImplemented

    def persistent(self, machine: Machine, key: Any) -> Any:
        if type(key) is str and len(key) < 500 and (text := re.fullmatch(_ID_AS_TEXT, key)):
            machine.census.irregularities["a storage id written as text"] = None
            return tensors.storage(self, text[1], text[2], text[3], int(text[4]))
        tag = key[0] if type(key) in (tuple, list) and key and type(key[0]) is str else None
        if tag == "storage":
            return tensors.storage(self, *key[1:])
        machine.census.irregularities["a persistent id that is not a storage"] = None
        if tag == "module":  # a class, with its source text, at its first use in a legacy file
            return key[1]
        return super().persistent(machine, key)

    def shortcut(self, machine: Machine, data: bytes, start: int, pos: int) -> int:
        return shortcut.read_tensors(self, machine, data, start, pos)


def _foreign_tensor(machine: Machine, call: Opaque) -> Tensor | None:
    """The tensor that another library rebuilds with this call, if it stands for one.

    Such a function is told by its arguments, which are those of one of torch's two.
    """
    if call._origin_ != CALL or call.kwargs_ or not is_global(call._maker_):
        return None
    match call.args_:
        # torch_npu: as _rebuild_tensor_v2, and then how the device lays it out.
        case (
            StridedTensor() as data,
            int(offset),
            tuple(shape),
            tuple(strides),
            bool(grad),
            *rest,
        ):
            if data._form.role != STORAGE or len(shape) != len(strides) or data.dtype.kind == "q":
                return None
            dtype = next((value for value in rest if isinstance(value, DType)), None)
            if dtype is None and "Untyped" in name_of(data._form.subclass):
                return None
            made: object = tensors.view(machine, data, offset, shape, strides, grad, dtype=dtype)
        # fastai: as _rebuild_from_type.
        case (function, class_, tuple(args), state) if _is_torch_rebuilder(function):
            made = tensors.from_type(machine, function, class_, args, state)
        case _:
            return None
    if not isinstance(made, Tensor):
        return None
    if made._fault() is None:  # with an original, a damaged view would pass for a sound shard
        made._form = made._form._replace(original=call)
    return made


def _is_torch_rebuilder(function: object) -> bool:
    return is_global(function) and name_of(function).startswith("torch._utils._rebuild_")
