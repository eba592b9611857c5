"""HDF5's types as ours, and its attributes and strings as plain values."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from ptfile.budget import HELD_BYTES
from ptfile.dtypes import DTYPES, DType, numpy_dtype
from ptfile.errors import CorruptError
from ptfile.formats.foreign.hdf5.guard import GuardedFile
from ptfile.tensors.base import Array, Shape

ATTRIBUTE_COST, VALUE_COST = 1500, 12
INTEGER, FLOAT, STRING, BITFIELD, OPAQUE, COMPOUND, ENUM, COMPLEX = 0, 1, 3, 4, 5, 6, 8, 11
BIG_ENDIAN = 1
# By bytes; the sign's bit, and the first bit and length of exponent and mantissa; and the bias.
_FLOATS = {
    (8, (63, 52, 11, 0, 52), 1023): "float64",
    (4, (31, 23, 8, 0, 23), 127): "float32",
    (2, (15, 10, 5, 0, 10), 15): "float16",
    (2, (15, 7, 8, 0, 7), 127): "bfloat16",
}


class Number(NamedTuple):
    dtype: DType
    is_big_endian: bool = False


def text_of(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def number_of(stored: Any) -> Number | None:
    """None unless the stored bytes are, but for their order, those of one of our types."""
    kind, bits = stored.get_class(), 8 * stored.get_size()
    if kind == ENUM:
        is_bool = bits == 8 and stored.get_nmembers() == 2 and stored.dtype.kind == "b"
        return Number(DTYPES["bool"]) if is_bool else _real(stored.get_super())
    if kind == COMPLEX:
        is_big = stored.dtype.str.startswith(">")
        return Number(DTYPES[f"complex{bits}"], is_big) if bits in (64, 128) else None
    if kind == COMPOUND and bits in (64, 128) and stored.get_nmembers() == 2:
        places = [(stored.get_member_name(i), stored.get_member_offset(i)) for i in (0, 1)]
        real, imaginary = (_real(stored.get_member_type(i)) for i in (0, 1))
        is_pair = places == [(b"r", 0), (b"i", bits // 16)] and real == imaginary
        if is_pair and real and real.dtype == f"float{bits // 2}":
            return Number(DTYPES[f"complex{bits}"], real.is_big_endian)
    return _real(stored)


def _real(stored: Any) -> Number | None:
    kind, size, name = stored.get_class(), stored.get_size(), ""
    if kind == FLOAT:
        name = _FLOATS.get((size, stored.get_fields(), stored.get_ebias()), "")
    elif kind == INTEGER and stored.get_precision() == 8 * size:
        name = f"int{8 * size}" if stored.get_sign() else f"uint{8 * size}"
    elif kind == BITFIELD:
        name = f"uint{8 * size}"
    if name not in DTYPES or stored.get_order() > BIG_ENDIAN:  # VAX
        return None
    return Number(DTYPES[name], size > 1 and stored.get_order() == BIG_ENDIAN)


def has_pointers(stored: Any) -> bool:
    """Whether an element may hold the address of its data, as a string of variable length does."""
    try:
        return bool(stored.dtype.hasobject)
    except (TypeError, ValueError):  # NumPy has no such type
        return True


def attributes(h5py: Any, holder: Any, file: GuardedFile) -> dict[str, Any]:
    """Numbers and strings, alone or in lists. Others give their bytes in hexadecimal, or None."""
    names: list[bytes] = []

    def note(name: bytes) -> None:
        file.work.spend(ATTRIBUTE_COST + len(name))
        names.append(name)

    h5py.h5a.iterate(holder, note, order=h5py.h5.ITER_NATIVE)
    return {text_of(name): _value(h5py.h5a.open(holder, name), file) for name in sorted(names)}


def _value(attribute: Any, file: GuardedFile) -> Any:
    import numpy as np

    stored, shape = attribute.get_type(), attribute.shape
    if shape is None:
        return None
    if stored.get_class() == STRING:
        return strings(attribute.read, stored, shape, file)
    if (number := number_of(stored)) is None and has_pointers(stored):
        return None
    file.work.spend(cost_of(stored, shape))
    if number is None:
        raw = np.zeros(shape, f"V{stored.get_size()}")
        attribute.read(raw, mtype=stored)
        return raw.tobytes().hex()
    values = np.zeros(shape, numpy_dtype(number.dtype))
    attribute.read(values, mtype=stored)
    return (values.byteswap() if number.is_big_endian else values).tolist()


def cost_of(stored: Any, shape: Shape) -> int:
    """An empty array still becomes a list for each index of its other axes."""
    each = VALUE_COST * max(len(shape), 1) + stored.get_size() // HELD_BYTES
    return int(prod(filter(None, shape)) * each)


def strings(fill: Callable[[Array], None], stored: Any, shape: Shape, file: GuardedFile) -> Any:
    import numpy as np

    if stored.is_variable_str() and stored.get_super().get_size() != 1:
        raise CorruptError("its strings are not made of bytes")  # libhdf5 would allocate for them
    file.work.spend(cost_of(stored, shape))
    values = np.zeros(shape, stored.dtype)
    with file.reading_strings(values.size if stored.is_variable_str() else 0):
        fill(values)
    texts = [text_of(value) for value in values.reshape(-1).tolist()]
    file.work.spend(sum(map(len, texts)) // HELD_BYTES)
    return np.array(texts, object).reshape(shape).tolist()
