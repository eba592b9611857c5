"""What a scheme is, and the layouts that several schemes share."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from ptfile.dtypes import DTYPES, UINT8, DType
from ptfile.errors import CorruptError, UnsupportedError
from ptfile.models.config import MODEL_DTYPES
from ptfile.models.quantization.parts import Parts
from ptfile.sources.reader import Reader
from ptfile.tensors.base import Array, Box, Tensor, whole
from ptfile.tensors.codes import reinterpret, unpack
from ptfile.tensors.computed import Computed
from ptfile.tensors.dequantized import E2M1, dequantize
from ptfile.text import quoted
from ptfile.trees.patterns import compile_bounded

T = TypeVar("T")
Block = Sequence[int | None]
E8M0, E4M3 = DTYPES["float8_e8m0fnu"], DTYPES["float8_e4m3fn"]
FLOATS = (*MODEL_DTYPES, "float8_e8m0fnu")
FP4_BYTES = ("uint8", "int8", "float4_e2m1fn_x2", "float4_e2m1fn")
MX_BLOCK, NVFP4_BLOCK = (1, 32), (1, 16)
# Every pattern may be tried on every layer, so these bound the work for one layer.
MOST_PATTERNS, MOST_WAYS, LONGEST_MATCHED_NAME = 2000, 1 << 28, 300


class Decoded(NamedTuple):
    tensor: Tensor
    encoding: str  # for listings, such as "NF4"
    dtype: DType | None = None  # before quantizing


class Scheme:
    """One quantizer's layout. `__init__` refuses settings under which no layer can be decoded."""

    name: ClassVar[str]
    signs: ClassVar[tuple[str, ...]] = ()  # parts that show a layer to be quantized, codes aside
    scales_activations: ClassVar[bool] = False  # and the attention cache
    scales_dense_layers = False  # it scales activations in modules that have no codes too
    promises_codes = True  # its settings say that some weights are stored as codes
    transposes_conv1d: ClassVar[bool] = False  # it turns GPT-2's [in, out] layers into Linear ones

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings

    def has_sign(self, parts: Parts) -> bool:
        """Tell whether a weight's parts show it to be quantized, whatever type its codes have."""
        return any(sign in parts for sign in self.signs)

    def decode(self, parts: Parts) -> Decoded:
        """Take a weight's parts, its codes first, and make the tensor that they stand for."""
        raise NotImplementedError


class SymmetricZeros(Computed):
    """Zero points that must all be the middle code. Any other shows a wrong config."""

    __slots__ = ("_keys", "_middle")

    def __init__(self, zeros: Tensor, middle: int, keys: str) -> None:
        super().__init__(zeros, zeros.dtype, zeros.shape)
        self._middle, self._keys = middle, keys

    def _read(self, box: Box, reader: Reader) -> Array:
        zeros = self.inner._read(box, reader)
        if (zeros != self._middle).any():
            raise CorruptError(
                f"its config says symmetric, so each zero point must be {self._middle}, and one is not",
                advice=f"correct {self._keys} in the config",
            )
        return zeros

    def _validate(self, reader: Reader) -> None:
        self._read(tuple(span[:1] for span in whole(self.shape)), reader)

    def _parameters(self) -> int:
        return self._middle


class LayerPatterns(Generic[T]):
    """Settings that a config gives to the layers that regular expressions match. The first wins."""

    def __init__(self, entries: Iterable[tuple[str, T]]) -> None:
        self._entries: list[tuple[re.Pattern[str], T]] = []
        for text, value in entries:
            if (pattern := compile_bounded(text, MOST_WAYS)) is None:
                problem = "is no regular expression, or one that could take too long"
                raise UnsupportedError(f"{quoted(text)} in its config {problem}")
            self._entries.append((pattern, value))
            if len(self._entries) > MOST_PATTERNS:
                raise UnsupportedError(f"its config has over {MOST_PATTERNS:,} patterns of layers")

    def find(self, module: str) -> T | None:
        if self._entries and len(module) > LONGEST_MATCHED_NAME:
            raise UnsupportedError("its name is too long to be matched with its config's patterns")
        return next((value for pattern, value in self._entries if pattern.match(module)), None)


def require_known(key: str, value: Any, known: Collection[object]) -> Any:
    """Return a setting, or refuse it by name."""
    if not any(type(value) is type(each) and value == each for each in known):
        raise UnsupportedError(f"its {key} is {value!r:.80}, which ptfile cannot decode")
    return value


def refuse_set(settings: Mapping[str, Any], key: str, meaning: str) -> None:
    if settings.get(key):
        raise UnsupportedError(f"it has a {key}: {meaning}, which ptfile cannot undo")


def parse_group_size(size: object) -> Block:
    """Give the block for a `group_size`, in which -1 means a whole row."""
    if type(size) is not int or (size < 1 and size != -1):
        raise CorruptError(f"its group_size is {size!r:.40}")
    return 1, None if size == -1 else size


def parse_dtype(name: object) -> DType | None:
    """Give the type that a name means, if a model can be built in it."""
    name = str(name).removeprefix("torch.")
    return DTYPES[name] if name in MODEL_DTYPES else None


def take_scale(parts: Parts, part: str) -> Tensor:
    """Take scales that are floats, or powers of two, which may be typed as bytes."""
    scale = parts.take(part, (*FLOATS, "uint8"))
    return reinterpret(scale, E8M0) if scale.dtype is UINT8 else scale


def scale_blocks(codes: Tensor, scale: Tensor, block: Block | None, **terms: Any) -> Tensor:
    """Call `dequantize`, but refuse a single scale where the config promises one for each block."""
    sides = zip(reversed(codes.shape), reversed(block or ()), strict=False)
    if any(size is not None and length > size for length, size in sides):
        for term in (scale, terms.get("zero"), terms.get("bias")):
            if isinstance(term, Tensor) and term.size == 1:
                problem = f"it has one scale or offset in all, and blocks of {list(block or ())}"
                raise CorruptError(f"{problem} in the shape {list(codes.shape)} need more")
    return dequantize(codes, scale, block, **terms)


def infer_block(codes: Tensor, scale: Tensor) -> Block | None:
    """Tell from the shapes whether a scale is for a tensor, an expert, or a channel."""
    if scale.size == 1:
        return None
    shape = (*scale.shape, *[1] * (codes.ndim - scale.ndim))
    if codes.ndim == 3 and scale.ndim == 2 and scale.shape[1] == codes.shape[2] > 1:
        if codes.shape[1] == codes.shape[2]:
            raise UnsupportedError("its experts are square, so its scales fit rows and columns")
        shape = (shape[0], 1, shape[1])
    fits = len(shape) == codes.ndim and shape[0] == codes.shape[0] and 1 in shape[1:]
    if not fits or any(n not in (1, length) for n, length in zip(shape, codes.shape, strict=True)):
        problem = f"its scales have the shape {list(scale.shape)}, for codes of {list(codes.shape)}"
        raise CorruptError(f"{problem}, and no config gives the size of a block")
    return [None if n == 1 else 1 for n in shape]


def scale_channels(codes: Tensor, scale: Tensor) -> Tensor:
    return dequantize(codes, scale, infer_block(codes, scale))


def decode_mxfp4(packed: Tensor, scale: Tensor) -> Decoded:
    return Decoded(scale_blocks(unpack(packed, 4), scale, MX_BLOCK, table=E2M1), "MXFP4")


def name_codes(codes: Tensor) -> str:
    return "FP8" if codes.dtype.kind == "f" else codes.dtype.name.upper()
