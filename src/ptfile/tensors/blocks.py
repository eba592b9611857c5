"""Tensors that a file stores in an encoding: blocks of values that share scales, or share a byte."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from ptfile.dtypes import DType
from ptfile.errors import CorruptError
from ptfile.tensors.base import Array, Box, Cast, Cost, Shape, Tensor, box_slices
from ptfile.tensors.computed import ReshapedTensor

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader

DECODED_AT_ONCE = 1 << 17  # values; a decoder's intermediates then stay in the cache


class Encoding(NamedTuple):
    """`decode` gets `arguments`, then some rows of each part, and gives `block` values for each row.

    It must be a module's function, so that the tensor can be pickled, and equals its ties.
    """

    name: str
    dtype: DType  # of the decoded values
    block: int
    decode: Callable[..., Array]
    arguments: tuple[Hashable, ...] = ()
    is_compiled: bool = False  # whether the kernels have a decoder of this name, for the one part


class EncodedTensor(ReshapedTensor):
    """Its blocks run through it in C order. Each part, such as codes or scales, has a row a block."""

    __slots__ = ("encoding",)
    encoding: str

    def __init__(self, encoding: Encoding, shape: Shape, parts: Sequence[Tensor]) -> None:
        blocks = -(-prod(shape) // encoding.block)
        if any(part.shape[:1] != (blocks,) for part in parts):
            raise CorruptError(f"its {encoding.name} data does not fit the shape {list(shape)}")
        super().__init__(_Blocks(encoding, blocks, parts), shape)
        self.encoding = encoding.name

    def _stored_bytes(self) -> int:
        return sum(part._stored_bytes() for part in self.inner._parts())


class _Blocks(Tensor):
    __slots__ = ("_encoding", "_stored")

    def __init__(self, encoding: Encoding, blocks: int, parts: Sequence[Tensor]) -> None:
        super().__init__(encoding.dtype, (blocks * encoding.block,))
        self._encoding, self._stored = encoding, tuple(parts)

    def _parts(self) -> Sequence[Tensor]:
        return self._stored

    def _parameters(self) -> object:
        return self._encoding

    def _identity(self) -> object:
        return _Blocks, self._encoding, *(part._identity() for part in self._stored)

    def _cost(self) -> Cost:
        return Cost(super()._cost().item_bytes, casts_in_runs=self._encoding.is_compiled)

    def _read_cast(self, box: Box, reader: Reader, dtype: DType) -> Cast | None:
        from ptfile.kernels import backend
        from ptfile.kernels.arrays import new_array

        (wanted,), block, part = box, self._encoding.block, self._stored[0]
        is_whole_blocks = (
            wanted and wanted.step == 1 and wanted.start % block == len(wanted) % block == 0
        )
        if not (self._encoding.is_compiled and is_whole_blocks and backend.compiles(dtype)):
            return None
        rows = range(wanted.start // block, wanted.stop // block)
        blocks = part._borrow((rows, range(part.shape[1])), reader)
        out = new_array((len(wanted),), dtype)
        return out, *backend.native.decode_blocks(blocks, self._encoding.name, out, dtype.name)

    def _read(self, box: Box, reader: Reader) -> Array:
        import numpy as np

        from ptfile.kernels.arrays import new_array

        (wanted,), block = box, self._encoding.block
        if not wanted:
            return new_array((0,), self.dtype)
        rows = range(wanted[0] // block, wanted[-1] // block + 1)
        run = range(rows.start * block, rows.stop * block)
        compiled = self._read_cast((run,), reader, self.dtype)
        out = compiled[0] if compiled else self._decode(rows, reader)
        inside = range(wanted[0] - run.start, wanted[-1] - run.start + 1, wanted.step)
        return np.ascontiguousarray(out[box_slices((inside,))])

    def _decode(self, rows: range, reader: Reader) -> Array:
        import numpy as np

        from ptfile.kernels.arrays import new_array

        _, _, block, decode, arguments, _ = self._encoding
        parts = [p._borrow((rows, *map(range, p.shape[1:])), reader) for p in self._stored]
        out, step = new_array((len(rows) * block,), self.dtype), max(DECODED_AT_ONCE // block, 1)
        with np.errstate(all="ignore"):
            for at in range(0, len(rows), step):
                decoded = decode(*arguments, *(part[at : at + step] for part in parts))
                out[at * block : (at + step) * block] = decoded.reshape(-1)
        return out
