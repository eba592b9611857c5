"""Constructors for NumPy's dtypes, scalars and arrays.

No state from a file is handed to NumPy's own `__setstate__`, which trusts it. An array of numbers
becomes a lazy tensor; any other array is a value.
"""

from __future__ import annotations

import re
from math import prod
from typing import TYPE_CHECKING, Any

from ptfile import dtypes
from ptfile.errors import CorruptError
from ptfile.pickling.machine import OPCODE_COST, Constructor, Machine
from ptfile.pickling.opaque import Opaque, is_global
from ptfile.rebuild.standard import or_opaque, raw_bytes
from ptfile.sources.records import Record, memory_record
from ptfile.tensors.base import NUMPY, SWAP, Form, Shape, checked_indexes, checked_shape
from ptfile.tensors.strided import contiguous

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MOST_FIELDS = 2000  # with nested ones; NumPy hashes and prints a dtype recursively
DEEPEST_FIELDS = 16


def _build_dtype(machine: Machine, made: Opaque, state: Any) -> object:
    import numpy as np

    code = (made.args_ or ())[0]
    order, subarray, names, fields, itemsize = state[1:6]
    if type(order) is not str or order not in ("<", ">", "|", "="):
        return NotImplemented
    if is_global(code) and code.class_.startswith("ml_dtypes."):
        found = dtypes.TORCH_DTYPES[code.class_.removeprefix("ml_dtypes.")]
        return NotImplemented if order == ">" else dtypes.numpy_dtype(found)
    if type(code) is not str or not re.fullmatch(r"[biufcmMOSUV][0-9]{1,9}", code):
        return NotImplemented
    if subarray is not None:
        return _bounded(np.dtype((_dtype(subarray[0]), checked_shape(subarray[1]))), machine)
    if names is not None:
        if len(names) > MOST_FIELDS or not all(type(name) is str for name in names):
            return NotImplemented
        machine.work.spend(OPCODE_COST * len(names))
        formats, offsets = [_dtype(fields[n][0]) for n in names], [fields[n][1] for n in names]
        layout: Any = {"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize}
        return _bounded(np.dtype(layout), machine)
    if code[0] in "mM":
        unit, count = state[8][1][:2]
        unit = unit.decode() if isinstance(unit, bytes) else unit
        if type(unit) is not str or type(count) is not int or not 0 < count < 1 << 31:
            return NotImplemented
        if unit != "generic":
            if not re.fullmatch("[YMWDhms]|[munpfa]s", unit):
                return NotImplemented
            code += f"[{count}{unit}]"
    return np.dtype("O" if code[0] == "O" else order + code)


def _dtype(value: object) -> np.dtype[Any]:
    import numpy as np

    if not isinstance(value, np.dtype):
        raise TypeError
    return value


def _inner_dtypes(dtype: np.dtype[Any]) -> list[np.dtype[Any]]:
    return [dtype.subdtype[0]] if dtype.subdtype else [dtype[name] for name in dtype.names or ()]


def _bounded(dtype: np.dtype[Any], machine: Machine) -> object:
    level, count = [dtype], 0
    for _ in range(DEEPEST_FIELDS):
        level = [part for outer in level for part in _inner_dtypes(outer)]
        count += len(level)
        machine.work.spend(OPCODE_COST * len(level))
        if count > MOST_FIELDS:
            break
        if not level:
            return dtype
    return NotImplemented


def array_in(record: Record, dtype: Any, shape: Shape, fortran: bool, subclass: Any = None) -> Any:
    """The array whose bytes are `record`, or NotImplemented if they cannot be those of one."""
    import numpy as np

    from ptfile.sources.reader import Reader

    if _dtype(dtype).hasobject or dtype.subdtype or not dtype.itemsize:
        return NotImplemented
    if prod(shape) * dtype.itemsize != record.nbytes:
        size = f"{prod(shape) * dtype.itemsize} bytes, not {record.nbytes}"
        raise CorruptError(f"a NumPy array of shape {list(shape)} needs {size}")
    if (known := dtypes.from_numpy(dtype)) is None:
        values = np.frombuffer(bytearray(Reader().read_all(record)), dtype)
        return _valid_text(values).reshape(shape, order="F" if fortran else "C")
    is_big = dtype.str[0] == ">"
    tensor = contiguous(record, known, shape, SWAP if is_big else 0, fortran=fortran)
    is_base = is_global(subclass) and subclass.class_ == "numpy.ndarray"
    tensor._form = Form(NUMPY, None if is_base else subclass)
    return tensor


def _valid_text(values: NDArray[Any]) -> NDArray[Any]:
    """NumPy does not check code points until it meets one, and then fails in odd ways."""
    import numpy as np

    for name in values.dtype.names or ():
        _valid_text(values[name])
    if values.dtype.kind == "U" and values.nbytes:
        points = np.ascontiguousarray(values).view(values.dtype.str[0] + "u4")
        if points.max() > 0x10FFFF:
            raise CorruptError("a NumPy string holds something that is no character")
    return values


def _build_array(machine: Machine, made: Opaque, state: Any) -> object:
    import numpy as np

    if len(state) not in (4, 5):
        return NotImplemented
    shape, dtype, fortran, data = state[-4:]
    shape = checked_shape(shape)
    if _dtype(dtype) != np.dtype(object):
        record = memory_record(raw_bytes(machine, data), file=machine.stream.source.name)
        return array_in(record, dtype, shape, bool(fortran), (made.args_ or ())[0])
    if type(data) is not list or len(data) != prod(shape):
        return NotImplemented
    machine.work.spend(OPCODE_COST * len(data))
    array = np.empty(shape, object)
    machine.guards.nest(array, data)
    flat = array.reshape(-1)
    for index, item in enumerate(data):  # one by one, or NumPy would look inside the items
        flat[index] = item
    return array


def _from_buffer(
    machine: Machine, data: object, dtype: object, shape: object, order: object, axes: object = None
) -> object:
    record = memory_record(raw_bytes(machine, data), file=machine.stream.source.name)
    array = array_in(record, dtype, checked_shape(shape), order == "F")
    if axes is None or order != "K" or array is NotImplemented:
        return array
    axes = checked_indexes(axes, "axis order")
    if sorted(axes) != list(range(array.ndim)):
        return NotImplemented
    if hasattr(array, "transpose"):
        return array.transpose(axes)
    array.shape, array.strides = (tuple(s[a] for a in axes) for s in (array.shape, array.strides))
    return array


def _scalar(machine: Machine, dtype: Any, data: Any) -> object:
    import numpy as np

    if _dtype(dtype).hasobject or dtype.subdtype or len(raw_bytes(machine, data)) != dtype.itemsize:
        return NotImplemented
    if not dtype.itemsize:
        return dtype.type() if dtype.kind in "SU" else NotImplemented
    return _valid_text(np.frombuffer(bytearray(raw_bytes(machine, data)), dtype))[0]


_CORES = ("numpy.core", "numpy._core")
CONSTRUCTORS: dict[str, Constructor] = {
    **{f"{core}.multiarray.scalar": or_opaque(_scalar) for core in _CORES},
    **{f"{core}.numeric._frombuffer": or_opaque(_from_buffer) for core in _CORES},
}
# These calls mean nothing until BUILD gives their state.
BUILDERS: dict[str, Constructor] = {
    "numpy.dtype": or_opaque(_build_dtype),
    **{f"{core}.multiarray._reconstruct": or_opaque(_build_array) for core in _CORES},
}
