"""Rounds values to ggml's blocks, with the bytes that the gguf package gives."""

from __future__ import annotations

from math import isfinite
from typing import TYPE_CHECKING

from ptfile.dtypes import UINT8, DType
from ptfile.errors import UnsupportedError, UsageError, require
from ptfile.formats.foreign.gguf.blocks import BLOCK_TYPES, swap_scales
from ptfile.tensors.base import Array, Box, Cost, StorageOrder, Tensor, box_shape
from ptfile.tensors.computed import Computed
from ptfile.tensors.structural import reshaped

if TYPE_CHECKING:
    from ptfile.sources.reader import Reader

# Plain rounding makes these. The other types search for their scales.
ROUNDED_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ1_0", "TQ2_0", "MXFP4")
LARGEST_SCALE = 65504  # of float16; values up to here fit every type
BLOCKS_AT_ONCE = 1 << 10  # the package's intermediates then stay small


class QuantizedBlocks(Computed):
    """The bytes of a tensor's blocks. Its last axis has those of one row."""

    __slots__ = ("_big_endian", "_type_name")

    def __init__(self, values: Tensor, type_name: str, *, big_endian: bool = False) -> None:
        kind = BLOCK_TYPES[type_name]
        if not values.shape or values.shape[-1] % kind.values:  # the blocks run across its rows
            values = reshaped(values, (values.size,))
        row = values.shape[-1] // kind.values * kind.nbytes
        super().__init__(values, UINT8, (*values.shape[:-1], row))
        self._type_name, self._big_endian = type_name, big_endian

    def _parameters(self) -> object:
        return self._type_name, self._big_endian

    def _cost(self) -> Cost:
        kind = BLOCK_TYPES[self._type_name]
        return Cost(1 + self.inner._cost().item_bytes * kind.values // kind.nbytes)

    def _storage_orders(self) -> list[StorageOrder]:
        orders = self.inner._storage_orders()
        if any(len(order.box[-1]) != self.inner.shape[-1] for order in orders):
            return super()._storage_orders()
        return [order._replace(box=(*order.box[:-1], range(self.shape[-1]))) for order in orders]

    def _read(self, box: Box, reader: Reader) -> Array:
        import numpy as np

        if not all(box):
            return np.empty(box_shape(box), np.uint8)
        kind, wanted = BLOCK_TYPES[self._type_name], box[-1]
        first, stop = wanted[0] // kind.nbytes, wanted[-1] // kind.nbytes + 1
        columns = range(first * kind.values, stop * kind.values)
        values = self.inner._borrow((*box[:-1], columns), reader)
        blocks = _quantize(values.reshape(-1, kind.values), self.inner.dtype, self._type_name)
        if self._big_endian:
            blocks = swap_scales(blocks, kind.scales or ())
        rows = blocks.reshape(*box_shape(box[:-1]), -1)[..., wanted[0] % kind.nbytes :]
        return np.ascontiguousarray(rows[..., :: wanted.step][..., : len(wanted)])


def _quantize(values: Array, dtype: DType, type_name: str) -> Array:
    """Round each row of values to a block, and refuse those that no block can hold."""
    import numpy as np

    from ptfile.kernels import backend
    from ptfile.kernels.codes import to_float32

    blocks = np.empty((len(values), BLOCK_TYPES[type_name].nbytes), np.uint8)
    is_compiled = type_name == "Q8_0" and backend.compiles(dtype)
    if is_compiled and backend.native.encode_q8_0(values, dtype.name, blocks) <= LARGEST_SCALE:
        return blocks
    for at in range(0, len(values), BLOCKS_AT_ONCE):
        run = slice(at, at + BLOCKS_AT_ONCE)
        with np.errstate(all="ignore"):
            blocks[run] = _quantize_with_package(to_float32(values[run], dtype), type_name)
    return blocks


def _quantize_with_package(values: Array, type_name: str) -> Array:
    import numpy as np

    gguf = require("gguf", f"encoding {type_name} blocks")
    try:
        kind = gguf.GGMLQuantizationType[type_name]
        # As one row, since the package would encode many rows sixteen at a time.
        blocks: Array = gguf.quantize(values.reshape(1, -1), kind)
    except (KeyError, NotImplementedError):
        problem = f"encoding {type_name} blocks needs a newer gguf"
        raise UsageError(f"{problem}; run: pip install --upgrade gguf") from None
    largest = float(np.abs(values).max())
    if not isfinite(largest) or (
        largest > LARGEST_SCALE and not np.isfinite(gguf.dequantize(blocks, kind)).all()
    ):
        problem = f"it has a value of magnitude {largest:g}, which {type_name} cannot hold"
        raise UnsupportedError(problem, advice="use a template in BF16 or F32")
    return blocks.reshape(len(values), -1)
