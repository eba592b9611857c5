"""Constructors for torch's storages and tensors. `view` is the one path that makes a dense one."""

from __future__ import annotations

from functools import partial
from struct import pack
from typing import Any

from ptfile.budget import HELD_BYTES, NODE
from ptfile.dtypes import BY_STORAGE_CLASS, FLOAT64, INT64, UINT8, DType
from ptfile.errors import CorruptError, UnsupportedError
from ptfile.pickling import opaque as origins
from ptfile.pickling.machine import OPCODE_COST, Constructor, Machine
from ptfile.pickling.opaque import Opaque, is_global, made_by, named_global
from ptfile.rebuild.container import ContainerDialect, container_of
from ptfile.rebuild.distributed import DISTRIBUTED
from ptfile.rebuild.standard import raw_bytes
from ptfile.rebuild.values import Size, WrapperSubclass, torch_value_text
from ptfile.sources.records import memory_record
from ptfile.tensors.base import (
    CONJUGATE,
    MOST_AXES,
    NEGATE,
    PARAMETER,
    PLAIN,
    STORAGE,
    Form,
    MetaTensor,
    Tensor,
    Unreadable,
    check_view,
    checked_index,
    checked_indexes,
    checked_shape,
    is_contiguous,
)
from ptfile.tensors.computed import CastTensor
from ptfile.tensors.nested import NestedTensor
from ptfile.tensors.quantized import QuantizedTensor
from ptfile.tensors.sparse import INDEX_NAMES, SparseTensor
from ptfile.tensors.strided import PackedTensor, StridedTensor, contiguous
from ptfile.tensors.undecoded import UnknownDTypeTensor
from ptfile.text import quoted

REBUILD_V2 = "torch._utils._rebuild_tensor_v2"
_FROM_TYPE = ("torch._tensor._rebuild_from_type", "torch.tensor._rebuild_from_type")


def storage_dtype(class_: object) -> DType:
    """torch matches a storage class by its name, in any module."""
    name = class_ if isinstance(class_, str) else origins.name_of(class_)
    last = name[-100:].rpartition(".")[2]
    if last.lstrip("_") == "UntypedStorage":
        return UINT8
    if last not in BY_STORAGE_CLASS:
        raise UnsupportedError(f"the storage class {quoted(name)} is not one that ptfile knows")
    return BY_STORAGE_CLASS[last]


def storage_key(key: object) -> str:
    return key if type(key) is str else str(checked_index(key, "storage key"))


def storage(
    container: ContainerDialect,
    class_: object,
    key: object,
    location: object,
    count: object,
    part: Any = None,
) -> StridedTensor:
    """A storage id, as the one-axis tensor over all of it."""
    dtype, count = storage_dtype(class_), checked_index(count, "storage size")
    record = container.record(storage_key(key), count * dtype.itemsize, dtype.itemsize)
    device = location if type(location) is str else "cpu"
    whole = StridedTensor(record, dtype, (count,), (1,), 0, container.pending, device)
    whole._form = Form(STORAGE, class_)
    return whole if part is None else storage_view(whole, *part[1:])


def storage_view(root: StridedTensor, offset: object, count: object) -> StridedTensor:
    shape, offset = checked_shape([count]), checked_index(offset, "storage offset")
    check_view(shape, (1,), offset, root.shape[0])
    part = root._view(shape, (1,), root.offset + offset)
    part._form = root._form
    return part


def _as_storage(machine: Machine, value: object) -> StridedTensor:
    if type(value) is tuple and value and type(value[0]) is str and value[0] == "storage":
        value = storage(container_of(machine), *value[1:])  # burn leaves out BINPERSID
    if type(value) is not StridedTensor or value._form.role != STORAGE:
        raise TypeError("its first argument is not a storage")
    return value


def _as_dtype(value: object) -> DType:
    if not isinstance(value, DType):
        raise UnsupportedError(
            f"the dtype {quoted(origins.name_of(value))} is not one ptfile knows"
        )
    return value


def view(
    machine: Machine,
    data: object,
    offset: object,
    shape: object,
    strides: object,
    requires_grad: object = False,
    hooks: object = None,
    metadata: Any = None,
    *,
    dtype: DType | None = None,
) -> Tensor:
    container, root = container_of(machine), _as_storage(machine, data)
    dtype, pending = dtype or root.dtype, root._pending
    shape, strides = checked_shape(shape), checked_indexes(strides, "strides")
    offset = checked_index(offset, "offset")
    start, misfit = divmod(root.offset * root.dtype.itemsize, dtype.itemsize)
    capacity = 0 if misfit else root.shape[0] * root.dtype.itemsize // dtype.itemsize
    try:
        check_view(shape, strides, offset, capacity * 8 // min(dtype._bits, 8))
    except CorruptError as error:
        container.note_fault()
        return Unreadable(dtype, shape, root.storage.blame(error), root.device)
    if dtype._bits < 8:
        if offset or not is_contiguous(shape, strides):
            raise UnsupportedError(f"a view into the packed values of a {dtype} tensor")
        packed = PackedTensor(root, dtype, shape)
        packed.packed = StridedTensor(root.storage, UINT8, (packed.nbytes,), (1,), start)
        return packed
    if metadata is not None:
        if metadata.get("conj"):
            pending |= CONJUGATE
        if metadata.get("neg"):
            pending |= NEGATE
    place = (root.storage, dtype, shape, strides, start + offset, pending)
    return StridedTensor(*place, root.device, _flag(requires_grad), container.limits)


def _flag(value: object) -> bool:
    return isinstance(value, int) and bool(value)


def old_view(machine: Machine, data: Any, offset: Any, shape: Any, strides: Any) -> Tensor:
    """Before 0.4 no axes meant an empty tensor. torch now reads a scalar, where there is one."""
    if data is None:
        return _from_list(BY_STORAGE_CLASS["FloatStorage"], machine)
    if not checked_shape(shape) and offset >= _as_storage(machine, data).shape[0]:
        shape, strides = (0,), (1,)
    return view(machine, data, offset, shape, strides or (1,) * len(shape))


def _view_v3(machine: Machine, *args: object) -> Tensor:
    if is_global(args[6]) and (name := origins.name_of(args[6])).startswith("torch."):
        record = _as_storage(machine, args[0]).storage
        return UnknownDTypeTensor(name.removeprefix("torch."), checked_shape(args[2]), record)
    return view(machine, *args[:6], *args[7:], dtype=_as_dtype(args[6]))


def _from_list(dtype: DType, machine: Machine, values: object = None) -> Tensor:
    shape: list[int] = []
    level: list[Any] = [[] if values is None else values]
    while level and type(level[0]) in (list, tuple) and len(shape) <= MOST_AXES:
        shape.append(len(level[0]))
        machine.work.spend(OPCODE_COST * len(level) * shape[-1])
        if not all(type(row) in (list, tuple) and len(row) == shape[-1] for row in level):
            raise ValueError("its rows differ in length")
        level = [item for row in level for item in row]
    codes = {"f2": "e", "f4": "f", "f8": "d", "i1": "b", "i2": "h", "i4": "i", "i8": "q", "u1": "B"}
    code = "?" if dtype.kind == "b" else codes[f"{dtype.kind}{dtype.itemsize}"]
    if not shape or not all(type(item) in (int, float, bool) for item in level):
        raise TypeError("it is not a list of numbers")
    data = pack(f"<{len(level)}{code}", *level)
    return contiguous(memory_record(data), dtype, checked_shape(shape))


def _with_form(data: Tensor, requires_grad: object, **form: Any) -> Tensor:
    copy = data._copy()
    copy.requires_grad = _flag(requires_grad)
    copy._form = data._form._replace(**form)
    return copy


def _parameter(
    machine: Machine,
    data: object = None,
    requires_grad: object = True,
    hooks: object = None,
    *state: object,
) -> object:
    if not isinstance(data, Tensor):
        return NotImplemented
    extra = {"state": state[0]} if state and state[0] is not None else {}
    return _with_form(data, requires_grad, role=PARAMETER, **extra)


def _variable(machine: Machine, data: object = None, requires_grad: object = False) -> object:
    return _with_form(data, requires_grad) if isinstance(data, Tensor) else NotImplemented


def build_variable(machine: Machine, target: Tensor | Opaque, state: object) -> object:
    """The state of a Variable or Parameter from before 0.4, or of a tensor from 0.1."""
    if isinstance(state, dict) and isinstance(target, Tensor):
        target._form = target._form._replace(state=state)
        return target
    if type(state) is not tuple:
        return NotImplemented
    if len(state) == 3 and isinstance(target, Tensor):
        target.requires_grad = _flag(state[0])
        return target
    if len(state) == 4:
        data, requires_grad = old_view(machine, *state), False
        if state[0] is None and isinstance(target, Tensor):
            return target
    elif len(state) == 5 and isinstance(state[0], Tensor):
        data, requires_grad = state[0], state[3]
    else:
        return NotImplemented
    if isinstance(target, Tensor):
        return _with_form(data, requires_grad, role=target._form.role)
    is_parameter = target.class_.endswith("Parameter")
    return _with_form(data, requires_grad, role=PARAMETER if is_parameter else PLAIN.role)


def from_type(machine: Machine, function: Any, class_: object, args: Any, state: object) -> object:
    if not is_global(function) or function.class_.startswith(("copyreg.", *_FROM_TYPE)):
        return NotImplemented  # those call on in turn, which could go on for ever
    inner = machine.call(function, args)
    if isinstance(inner, NestedTensor) and inner.layout == "jagged":
        maker = named_global("torch._tensor", "_rebuild_from_type_v2")
        inner._form = Form(original=made_by(maker, origins.CALL, (function, class_, args, state)))
        return inner
    if isinstance(inner, Tensor):
        is_base = origins.name_of(class_) == "torch.Tensor"
        return _with_form(
            inner, inner.requires_grad, subclass=None if is_base else class_, state=state
        )
    if function.class_ != "torch._utils._rebuild_wrapper_subclass" or len(args) != 8:
        return NotImplemented
    wrapper = WrapperSubclass(origins.name_of(class_), (), state_=state)
    wrapper._base_ = (function, class_, args)
    assemble = DISTRIBUTED.get(wrapper.class_.rpartition(".")[2])
    if assemble and wrapper.class_.startswith("torch.distributed."):
        return assemble(machine, wrapper, _as_dtype(args[1]), checked_shape(args[2]))
    return wrapper


def _dense_part(value: object) -> Tensor:
    """A tensor that may be part of another. Derived ones may not, so that no chain is long."""
    if not isinstance(value, StridedTensor | Unreadable):
        raise TypeError("a part of it is not a dense tensor")
    return value


def _quantized(machine: Machine, *args: object) -> Tensor:
    stored = view(machine, *args[:4])
    if type(args[4]) is not tuple:  # torch 1.2
        return QuantizedTensor(stored, args[4], args[5], None)
    scheme, scale, zero, *axis = args[4]
    if not axis:
        return QuantizedTensor(stored, scale, zero, None)
    if type(scale) is list:
        has_fractions = origins.name_of(scheme).endswith("float_qparams")
        scale = _from_list(FLOAT64, machine, scale)
        zero = _from_list(FLOAT64 if has_fractions else INT64, machine, zero)
    scale, zero = _dense_part(scale), _dense_part(zero)
    machine.work.spend((scale.nbytes + zero.nbytes) // HELD_BYTES)
    return QuantizedTensor(stored, scale, zero, axis[0])


def _sparse(machine: Machine, layout: object, data: Any) -> Tensor:
    name = (torch_value_text(layout) or origins.name_of(layout)).removeprefix("torch.")
    if name not in INDEX_NAMES:
        raise UnsupportedError(f"the sparse layout {quoted(name)} is not one that ptfile knows")
    count = len(INDEX_NAMES[name])
    *indexes, values = map(_dense_part, data[: count + 1])
    coalesced = data[3] if count == 1 and len(data) > 3 and type(data[3]) is bool else None
    shape = checked_shape(data[count + 1])
    tensor = SparseTensor(name, indexes, values, shape, coalesced, container_of(machine).limits)
    return tensor._charge(machine.work)


def _nested(machine: Machine, buffer: Any, *tables: Any, ragged_axis: int | None = None) -> Tensor:
    for part in map(_dense_part, (buffer, *tables)):
        if isinstance(part, Unreadable):
            raise part._fault()
    machine.work.spend(NODE * tables[0].size)
    return NestedTensor(buffer, list(tables), ragged_axis)


def _jagged(machine: Machine, fields: Any) -> Tensor:
    tables = [fields["offsets"]]
    if fields.get("lengths") is not None:
        tables.append(fields.get("lengths"))
    axis = checked_index(fields.get("_ragged_idx", 1), "ragged axis") - 1
    return _nested(machine, fields["values"], *tables, ragged_axis=axis)


def _meta(
    machine: Machine, dtype: object, shape: object, strides: object, requires_grad: object
) -> Tensor:
    tensor = MetaTensor(_as_dtype(dtype), checked_shape(shape), checked_indexes(strides, "strides"))
    tensor.error._at(file=machine.stream.source.name)
    tensor.requires_grad = _flag(requires_grad)
    return tensor


def _on_device(
    machine: Machine, data: Any, dtype: Any, device: object, requires_grad: object
) -> Tensor:
    tensor: Tensor = _dense_part(data)._copy()
    if _as_dtype(dtype) is not tensor.dtype:
        if dtype.kind in "qp" or tensor.dtype.kind in "qp" or "c" in (dtype.kind, data.dtype.kind):
            raise UnsupportedError(f"a device tensor of {dtype} whose data is {tensor.dtype}")
        tensor = CastTensor(tensor, dtype)
    tensor.device = device if type(device) is str else torch_value_text(device) or "cpu"
    tensor.requires_grad, tensor._form = _flag(requires_grad), PLAIN
    return tensor


def _size(machine: Machine, lengths: object = ()) -> object:
    if not isinstance(lengths, tuple | list) or len(lengths) > 1024:
        return NotImplemented
    machine.work.spend(len(lengths))
    return Size(lengths) if all(type(n) is int for n in lengths) else NotImplemented


_VARIABLES = ("torch.autograd.variable.Variable", "torch.autograd.Variable", "torch.Tensor")
_PARAMETERS = ("torch.nn.parameter.Parameter", "torch.nn.Parameter")
_UTILS: dict[str, Constructor] = {
    "tensor": old_view,
    "tensor_v2": view,
    "tensor_v3": _view_v3,
    "parameter": _parameter,
    "parameter_v2": _parameter,
    "parameter_with_state": _parameter,
    "qtensor": _quantized,
    "sparse_tensor": _sparse,
    "sparse_csr_tensor": _sparse,
    "nested_tensor": lambda m, buffer, sizes, steps, starts: _nested(
        m, buffer, sizes, steps, starts
    ),
    "meta_tensor_no_storage": _meta,
    "xla_tensor": _on_device,
    "device_tensor_from_numpy": _on_device,
    "device_tensor_from_cpu_tensor": _on_device,
}
CONSTRUCTORS: dict[str, Constructor] = {
    **{f"torch._utils._rebuild_{name}": constructor for name, constructor in _UTILS.items()},
    **{name + version: from_type for name in _FROM_TYPE for version in ("", "_v2")},
    **dict.fromkeys(_VARIABLES, _variable),
    **dict.fromkeys(_PARAMETERS, _parameter),
    **{
        f"{module}.{name.removesuffix('Storage')}Tensor": partial(_from_list, dtype)
        for module in ("torch", "torch.cuda")
        for name, dtype in BY_STORAGE_CLASS.items()
        if dtype.kind in "biuf" and dtype != "bfloat16"
    },
    **{
        f"torch.jit._pickle.{name}": lambda machine, value, *type_text: value
        for name in [f"build_{kind}list" for kind in ("int", "double", "bool", "tensor")]
        + ["restore_type_tag"]
    },
    "torch.nested._internal.nested_tensor._rebuild_njt": _jagged,
    "torch.storage._load_from_bytes": lambda m, data: container_of(m).read_nested(
        bytes(raw_bytes(m, data))
    ),
    "torch.Size": _size,
}
BUILDERS: dict[str, Constructor] = dict.fromkeys(_VARIABLES + _PARAMETERS, build_variable)
