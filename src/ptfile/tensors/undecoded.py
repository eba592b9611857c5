"""Tensors that are listed, but whose values cannot be read. They cost a file no other tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ptfile.dtypes import FLOAT32, UINT8
from ptfile.errors import Error, UnsupportedError
from ptfile.sources.records import Record
from ptfile.tensors.base import Array, Box, Shape, Tensor
from ptfile.tensors.strided import contiguous
from ptfile.text import quoted, shorten

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader


class UndecodedTensor(Tensor):
    """Sound blocks that cannot be decoded. It is listed and verified, and refuses to be read."""

    __slots__ = ("_problem", "_stored", "encoding")

    def __init__(self, record: Record | None, encoding: str, shape: Shape, problem: str) -> None:
        super().__init__(FLOAT32, shape)
        self.encoding, self._problem = encoding, problem
        self._stored = (contiguous(record, UINT8, (record.nbytes,)),) if record else ()

    def _read(self, box: Box, reader: Reader) -> Array:
        raise self._fault()

    def _fault(self) -> Error:
        return super()._fault() or UnsupportedError(self._problem)

    def _parts(self) -> Sequence[Tensor]:
        return self._stored

    def _stored_bytes(self) -> int:
        return sum(part.nbytes for part in self._stored)


class UnknownDTypeTensor(UndecodedTensor):
    """A tensor from a newer writer. Its size is unknown, so no check can call it whole."""

    __slots__ = ()

    def __init__(self, dtype: object, shape: Shape, record: Record | None = None) -> None:
        name = shorten(str(dtype), 60)
        super().__init__(record, name, shape, f"its dtype {quoted(name)} is not one ptfile knows")
