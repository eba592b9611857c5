"""Reads a few elements of a tensor, to test a candidate or to find a source with close values."""

from __future__ import annotations

import numpy as np

from ptfile.kernels.casts import numbers
from ptfile.operations.match.derivations import Tensors, is_plain, to_dense
from ptfile.sources.reader import Reader
from ptfile.tensors.base import Array, Box, Tensor, whole
from ptfile.tensors.quantized import QuantizedTensor
from ptfile.tensors.rounded import RoundedWeight

SMALL, HELD_IF_SLOW = 1 << 16, 1 << 22  # elements, of a tensor that is sampled in memory
MOST_DRAWS = 256
_FRACTIONS = np.random.default_rng(0).random(MOST_DRAWS)
LEAST_LOSS, GREATEST_LOSS = 0.08, 0.9
LINE = 16  # elements that are read from a corner
MOST_LINES = 2048  # that one tensor is held against: those around its own place in the file
MOST_NEIGHBOURS = 8


class TensorSampler:
    """Reads single elements and small boxes of a tensor. A small tensor is held in memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._reader, self._held = tensor, Reader(check=False), None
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


class CornerIndex:
    """Finds the sources whose values are close to a target's, by the elements at their corners."""

    def __init__(self, sources: Tensors) -> None:
        self._sources = sources
        self._by_size: dict[int, list[str]] = {}
        for name, tensor in sources.items():
            if is_plain(tensor) and tensor.size >= LINE and tensor.dtype.kind == "f":
                self._by_size.setdefault(tensor.size, []).append(name)
        self._lines: dict[int, tuple[Array, list[str]]] = {}

    def find_nearest(self, target: Tensor, place: float, tolerance: float) -> list[str]:
        """Find the nearest source, and any as near. `place` is the target's in B, from 0 to 1."""
        values = to_dense(target)
        if values.size not in self._by_size or values.dtype.kind != "f":
            return []
        if values.size not in self._lines:
            found = {
                name: _read_corners(self._sources[name]) for name in self._by_size[values.size]
            }
            owners = [name for name, lines in found.items() for _ in lines]
            self._lines[values.size] = np.concatenate(list(found.values())), owners
        lines, owners = self._lines[values.size]
        start = int(place * max(len(lines) - MOST_LINES, 0))
        lines, own = lines[start : start + MOST_LINES], _read_corners(values)
        with np.errstate(all="ignore"):
            sizes = (own * own).sum(1)
            gaps = np.einsum("ij,ij->i", lines, lines)[:, None] - 2 * lines @ own.T + sizes
            errors = np.sqrt(np.fmin.reduce(np.abs(gaps) / sizes, 1, initial=np.inf))
        near = np.flatnonzero(errors <= min(1.5 * tolerance, 1.01 * errors.min() + 1e-6))
        return list(dict.fromkeys(owners[start + at] for at in near))[:MOST_NEIGHBOURS]


def _read_corners(tensor: Tensor) -> Array:
    """Read a line along each long axis from the first and last elements, which no order moves."""
    sampler, shape, lines = TensorSampler(tensor), tensor.shape, []
    for axis in (axis for axis, length in enumerate(shape) if length >= LINE):
        first = tuple(range(LINE if a == axis else 1) for a in range(len(shape)))
        last = tuple(range(n - len(wanted), n) for n, wanted in zip(shape, first, strict=True))
        lines.append(np.concatenate([sampler.read_box(box).reshape(-1) for box in (first, last)]))
    if shape[-1] < LINE:
        lines.append(sampler.read_at(np.r_[:LINE, tensor.size - LINE : tensor.size]))
    return np.array(lines, np.float64)
