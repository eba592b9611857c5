"""The table of element types. It needs no NumPy until an array is made."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from ptfile.errors import UsageError

if TYPE_CHECKING:
    import numpy as np

ALIASES = {
    **dict.fromkeys(("half", "fp16", "f16"), "float16"),
    **dict.fromkeys(("fp32", "f32"), "float32"),
    **dict.fromkeys(("double", "fp64", "f64"), "float64"),
    "bf16": "bfloat16",
}


class DType:
    """An element type under torch's name. It equals that name as a string.

    `kind` is NumPy's letter (b, i, u, f, c), or q for quantized and p for packed types.
    """

    __slots__ = ("_array_name", "_bits", "_safetensors", "_storage", "itemsize", "kind", "name")
    name: str
    kind: str
    itemsize: int

    def __init__(
        self, name: str, kind: str, bits: int, storage: str, safetensors: str, array_name: str = ""
    ) -> None:
        self.name, self.kind, self.itemsize = name, kind, (bits + 7) // 8
        self._bits, self._storage, self._safetensors = bits, storage, safetensors
        self._array_name = array_name or name

    @property
    def dtype(self) -> np.dtype[Any]:
        """NumPy's own type, through which `np.dtype(t.dtype)` and `np.zeros(3, t.dtype)` work."""
        if self._array_name != self.name:
            raise AttributeError(f"NumPy has no {self.name}")
        return numpy_dtype(self)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, DType):
            return other is self
        if isinstance(other, type):
            return other.__name__ == self.name
        return (other if isinstance(other, str) else getattr(other, "name", None)) == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


_TABLE = (
    DType("float64", "f", 64, "Double", "F64"),
    DType("float32", "f", 32, "Float", "F32"),
    DType("float16", "f", 16, "Half", "F16"),
    DType("bfloat16", "f", 16, "BFloat16", "BF16"),
    DType("float8_e4m3fn", "f", 8, "", "F8_E4M3"),
    DType("float8_e5m2", "f", 8, "", "F8_E5M2"),
    DType("float8_e4m3fnuz", "f", 8, "", "F8_E4M3FNUZ"),
    DType("float8_e5m2fnuz", "f", 8, "", "F8_E5M2FNUZ"),
    DType("float8_e8m0fnu", "f", 8, "", "F8_E8M0"),
    DType("int64", "i", 64, "Long", "I64"),
    DType("int32", "i", 32, "Int", "I32"),
    DType("int16", "i", 16, "Short", "I16"),
    DType("int8", "i", 8, "Char", "I8"),
    DType("uint64", "u", 64, "", "U64"),
    DType("uint32", "u", 32, "", "U32"),
    DType("uint16", "u", 16, "", "U16"),
    DType("uint8", "u", 8, "Byte", "U8"),
    DType("bool", "b", 8, "Bool", "BOOL"),
    DType("complex128", "c", 128, "ComplexDouble", ""),
    DType("complex64", "c", 64, "ComplexFloat", "C64"),
    DType("complex32", "c", 32, "", ""),
    DType("bcomplex32", "c", 32, "", ""),
    DType("qint8", "q", 8, "QInt8", "", "int8"),
    DType("quint8", "q", 8, "QUInt8", "", "uint8"),
    DType("qint32", "q", 32, "QInt32", "", "int32"),
    DType("quint4x2", "q", 4, "QUInt4x2", "", "uint8"),
    DType("quint2x4", "q", 2, "QUInt2x4", "", "uint8"),
    DType("float4_e2m1fn_x2", "p", 8, "", "F4", "uint8"),
    DType("bits8", "p", 8, "", "", "uint8"),
    DType("bits1x8", "p", 8, "", "", "uint8"),
    DType("bits2x4", "p", 8, "", "", "uint8"),
    DType("bits4x2", "p", 8, "", "", "uint8"),
    DType("bits16", "p", 16, "", "", "uint16"),
)
# Only safetensors has these. Their shapes count values, which are smaller than a byte.
_SAFETENSORS_ONLY = (
    DType("float4_e2m1fn", "p", 4, "", "F4", "uint8"),
    DType("float6_e2m3fn", "p", 6, "", "F6_E2M3", "uint8"),
    DType("float6_e3m2fn", "p", 6, "", "F6_E3M2", "uint8"),
)

TORCH_DTYPES = {dtype.name: dtype for dtype in _TABLE}
DTYPES = TORCH_DTYPES | {dtype.name: dtype for dtype in _SAFETENSORS_ONLY}
BY_STORAGE_CLASS = {f"{dtype._storage}Storage": dtype for dtype in _TABLE if dtype._storage}
BY_SAFETENSORS = {dtype._safetensors: dtype for dtype in DTYPES.values() if dtype._safetensors}
UINT8, INT64 = DTYPES["uint8"], DTYPES["int64"]
FLOAT32, FLOAT64 = DTYPES["float32"], DTYPES["float64"]
HALF_COMPLEX = ("complex32", "bcomplex32")  # pairs of float16, and of bfloat16


def _named(name: str) -> DType:
    return DTYPES[name]


def needs_ml_dtypes(dtype: DType) -> bool:
    return dtype._array_name.startswith(("bfloat16", "float8", *HALF_COMPLEX))


@cache
def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    """The native dtype of the arrays that hold `dtype`."""
    import numpy as np

    if not needs_ml_dtypes(dtype):
        return np.dtype(dtype._array_name)
    import ml_dtypes

    if not hasattr(ml_dtypes, dtype.name):
        raise UsageError(f"{dtype} needs a newer ml_dtypes; run: pip install --upgrade ml_dtypes")
    found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype.name))
    return found


@cache
def from_numpy(array_dtype: np.dtype[Any]) -> DType | None:
    """The entry for a NumPy dtype, or None for strings, times, objects and the like."""
    dtype = TORCH_DTYPES.get(array_dtype.name)
    return dtype if dtype and dtype._array_name == dtype.name else None


def swap_unit(dtype: DType) -> int:
    """The number of bytes that a change of byte order reverses together."""
    return dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize


def plain_dtype(wanted: object) -> DType:
    """By torch's name, a short one such as bf16, or any of NumPy's spellings."""
    import numpy as np

    text = str(wanted).removeprefix("torch.").removeprefix("mlx.core.")
    found = TORCH_DTYPES.get(ALIASES.get(text, text))
    if found is None and wanted is not None and text != "float":  # torch and NumPy differ on it
        with suppress(TypeError, ValueError, SyntaxError):
            found = from_numpy(np.dtype(wanted))  # type: ignore[call-overload]
    if found is None or found.kind in "qp":
        raise UsageError(f"{text!r:.60} is not a plain dtype, such as float32, bfloat16 or int64")
    return found
