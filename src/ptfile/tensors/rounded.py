"""`RoundedWeight`: a quantized layer's weight, in the dtype that the dense model has."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from ptfile.dtypes import DType
from ptfile.tensors.arithmetic import refuse_overflow
from ptfile.tensors.base import Array, Tensor
from ptfile.tensors.computed import CastTensor

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader


class RoundedWeight(CastTensor):
    """`inner` has the float32 values, from which arithmetic starts so that it rounds only once."""

    __slots__ = ("code_bits", "encoding", "metadata_keys")
    encoding: str
    metadata_keys: tuple[str, ...]  # in its file, of the entries that describe the quantizer

    def __init__(self, inner: Tensor, dtype: DType, encoding: str, code_bits: float) -> None:
        super().__init__(inner, dtype, partial(refuse_overflow, "convert it to {}"))
        self.encoding, self.code_bits = encoding, code_bits
        self.metadata_keys = ()

    def numpy(self, dtype: object = None, *, accept: str | Iterable[str] | None = None) -> Array:
        return super().numpy() if dtype is None else self.inner.numpy(dtype, accept=accept)

    def dequantize(self) -> Array:
        return self.inner.numpy()

    def _stored_bytes(self) -> int:
        return self.inner._stored_bytes()

    def _validate(self, reader: Reader) -> None:
        self.inner._validate(reader)


def unrounded(tensor: Tensor) -> Tensor:
    """Return the float32 values of a decoded weight, and any other tensor as it is."""
    return tensor.inner if isinstance(tensor, RoundedWeight) else tensor
