"""zTensor's element types, and a `BlobPart`: a record of elements, which a layout gives a shape."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from ptfile.dtypes import BY_SAFETENSORS, DTYPES, FLOAT32, UINT8, DType
from ptfile.errors import CorruptError
from ptfile.formats.foreign.small_numbers import E2M1, Code, widened
from ptfile.sources.records import Record
from ptfile.tensors.base import Array, Shape, Tensor
from ptfile.tensors.blocks import EncodedTensor, Encoding
from ptfile.tensors.strided import contiguous
from ptfile.text import quoted

FLOAT4 = DTYPES["float4_e2m1fn"]
_PLAIN = ("f64", "f32", "f16", "bf16", "i64", "i32", "i16", "i8", "u64", "u32", "u16", "u8")
# Each with the type in which it is stored.
_TYPES = {name: (BY_SAFETENSORS[name.upper()], name) for name in _PLAIN} | {
    "bool": (DTYPES["bool"], "u8"),
    "f8_e4m3": (DTYPES["float8_e4m3fn"], "u8"),  # version 1.1's spelling
    "f8_e4m3fn": (DTYPES["float8_e4m3fn"], "u8"),
    "f8_e5m2": (DTYPES["float8_e5m2"], "u8"),
    "f8_e4m3fnuz": (DTYPES["float8_e4m3fnuz"], "u8"),
    "f8_e5m2fnuz": (DTYPES["float8_e5m2fnuz"], "u8"),
    "f8_e8m0": (DTYPES["float8_e8m0fnu"], "u8"),
    "f4_e2m1": (FLOAT4, "u8"),
    "complex64": (DTYPES["complex64"], "f32"),
    "complex128": (DTYPES["complex128"], "f64"),
}
_FLOAT4_PAIRS = Encoding("f4_e2m1", FLOAT32, 2, widened, (E2M1, 4))


class UnknownType(Exception):
    """A part has an element type that ptfile does not know, which is the argument."""


def element_type(stored: Any, logical: Any) -> DType:
    name = stored if logical is None else logical
    if name not in _TYPES:
        raise UnknownType(name)
    dtype, storage = _TYPES[name]
    if stored not in (storage, name):
        raise CorruptError(f"its type {name} is stored as {quoted(str(stored))}, not as {storage}")
    return dtype


def size_of(dtype: DType, count: int) -> int:
    return (count * dtype._bits + 7) // 8


class BlobPart(NamedTuple):
    record: Record
    dtype: DType

    @property
    def length(self) -> int:
        return 8 * self.record.nbytes // self.dtype._bits

    def shaped(self, shape: Shape) -> Tensor:
        nbytes = self.record.nbytes
        if size_of(self.dtype, prod(shape)) != nbytes:
            raise CorruptError(f"its {nbytes} bytes do not fit {self.dtype}{list(shape)}")
        if self.dtype is FLOAT4:
            return EncodedTensor(_FLOAT4_PAIRS, shape, [contiguous(self.record, UINT8, (nbytes,))])
        return contiguous(self.record, self.dtype, shape)

    def flat(self) -> Tensor:
        return self.shaped((self.length,))

    def codes(self, shape: Shape, bits: int, *, low_first: bool = True) -> Tensor:
        """The unsigned numbers of so many bits that are packed into its words."""
        word = DTYPES[f"uint{8 * self.dtype.itemsize}"]
        per_word = word._bits // bits
        words = BlobPart(self.record, word).shaped((-(-prod(shape) // per_word),))
        encoding = Encoding(f"uint{bits}", UINT8, per_word, _unpacked, (bits, low_first))
        return EncodedTensor(encoding, shape, [words])


def _unpacked(bits: int, low_first: bool, words: Array) -> Array:
    in_order = words.astype(words.dtype.newbyteorder("<" if low_first else ">"), copy=False)
    codes = widened(Code(bits, UINT8), bits, in_order.view("u1"))
    return codes if low_first else codes[:, ::-1]
