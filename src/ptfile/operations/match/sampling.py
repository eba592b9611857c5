"""Reads a few elements of a tensor, to test a candidate before all of them do."""

from __future__ import annotations

import numpy as np

from ptfile.kernels.casts import numbers
from ptfile.operations.match.derivations import to_dense
from ptfile.sources.reader import PassCache, Reader
from ptfile.tensors.base import Array, Box, Tensor, whole
from ptfile.tensors.grains import boxes
from ptfile.tensors.quantized import QuantizedTensor
from ptfile.tensors.rounded import RoundedWeight

SMALL, HELD_IF_SLOW = 1 << 16, 1 << 22  # elements, of a tensor that is sampled in memory
FEW_DRAWS, MOST_DRAWS = 24, 256
_FRACTIONS = np.random.default_rng(0).random(MOST_DRAWS)
LEAST_LOSS, GREATEST_LOSS = 0.08, 0.9
BLOCK = 1 << 14  # elements, to which constants are fitted


class TensorSampler:
    """Reads single elements and small boxes of a tensor. A small tensor is held in memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._reader, self._held = tensor, _make_reader(), None
        self.shape = tensor.shape
        is_slow = not all(record.is_at_hand() for record in tensor._records())
        if tensor.size <= (HELD_IF_SLOW if is_slow else SMALL):
            self._held = self.read_box(whole(tensor.shape))

    def read_box(self, box: Box) -> Array:
        if self._held is not None:
            return np.asarray(self._held[tuple(slice(a.start, a.stop) for a in box)])
        return np.asarray(numbers(self._tensor._borrow(box, self._reader), self._tensor.dtype))

    def read_at(self, positions: Array) -> Array:
        """Read the elements at some flat positions."""
        if self._held is not None:
            return np.asarray(self._held.reshape(-1)[positions])
        places = zip(*np.unravel_index(positions, self._tensor.shape), strict=True)
        boxes = (tuple(range(at, at + 1) for at in place) for place in places)
        return np.concatenate([self.read_box(box).reshape(-1) for box in boxes])

    def count_distinct(self) -> int:
        """Count the distinct values among a few elements that are spread over the tensor."""
        size = self._tensor.size
        positions = np.arange(size) if size <= FEW_DRAWS else _spread_positions(size)
        return len(np.unique(self.read_at(positions)))

    def sample(self, count: int) -> tuple[Array, Array]:
        """Draw flat positions and their values, avoiding zeros, which could fit anywhere."""
        if self._held is not None:
            every = np.flatnonzero(self._held)
            positions = every[_draw_positions(len(every), count)] if len(every) else every
            return positions, self.read_at(positions)
        positions, values = _draw_positions(self._tensor.size, MOST_DRAWS), []
        for start in range(0, MOST_DRAWS, count):
            values.append(self.read_at(positions[start : start + count]))
            if np.count_nonzero(found := np.concatenate(values)) >= count:
                break
        chosen = np.argsort(found == 0, kind="stable")[:count]
        return positions[chosen], found[chosen]


def _make_reader() -> Reader:
    reader = Reader(check=False)
    reader.kept = PassCache()  # or a weight norm would read all of v for each element
    return reader


def read_first_block(tensor: Tensor) -> Array:
    """Read a tensor's first elements, flat and in float64."""
    block = tensor._borrow(next(boxes(tensor.shape, BLOCK)), _make_reader())
    return np.array(numbers(block, tensor.dtype), np.float64).reshape(-1)


def _spread_positions(size: int) -> Array:
    """Take the same place in each of a few equal runs, which are alike if two parts are equal."""
    return np.arange(FEW_DRAWS) * size // FEW_DRAWS + _draw_positions(size // FEW_DRAWS, 1)


def _draw_positions(size: int, count: int) -> Array:
    return (_FRACTIONS[:count] * size).astype(np.int64)


def estimate_quantization_error(tensor: Tensor) -> float:
    """Estimate the relative error that a tensor's quantizer may have made: 0 without one."""
    if isinstance(tensor, QuantizedTensor) and tensor.size:
        rounding = np.sqrt(np.mean(np.square(tensor.scale)) / 12)
        typical = TensorSampler(to_dense(tensor)).sample(MOST_DRAWS)[1]
        size = np.sqrt(np.mean(np.square(typical))) if len(typical) else np.inf
        return min(float(2 * rounding / size), GREATEST_LOSS)
    if isinstance(tensor, RoundedWeight):  # its groups may be whole rows, and FP8 keeps only 4 bits
        return min(max(6 * 2**-tensor.code_bits, LEAST_LOSS), GREATEST_LOSS)
    if not (tensor.encoding and tensor.dtype.kind == "f" and tensor.size):
        return 0.0
    # On normal values, ggml's types lose 1.5 to 2.5 times 2 ** -bits; outliers add to that.
    return min(float(4 * 2 ** (-8 * tensor._stored_bytes() / tensor.size)), GREATEST_LOSS)
