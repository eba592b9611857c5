"""Finds the sources whose values are near a tensor's, from a few at its corners."""

from __future__ import annotations

import numpy as np

from ptfile.operations.match.trials import MOST_DRAWS, Probe
from ptfile.operations.match.ways import Tensors, is_plain, values_of
from ptfile.tensors.base import Array, Tensor
from ptfile.tensors.quantized import QuantizedTensor

NEAR = 0.5  # relative error; unrelated weights are 1.4 apart
GREATEST_LOSS = 0.9
LINE = 16
MOST_LINES = 2048  # that one tensor is held against: those around its own place in the file
MOST_NEIGHBOURS = 8


def allowed_loss(tensor: Tensor) -> float:
    """The relative error that its quantizer may have made. A plain tensor has none."""
    if isinstance(tensor, QuantizedTensor) and tensor.size:
        rounding = np.sqrt(np.mean(np.square(tensor.scale)) / 12)
        typical = Probe(values_of(tensor)).sample(MOST_DRAWS)[1]
        size = np.sqrt(np.mean(np.square(typical))) if len(typical) else np.inf
        return min(float(2 * rounding / size), GREATEST_LOSS)
    if not (tensor.encoding and tensor.dtype.kind == "f" and tensor.size):
        return 0.0
    # On normal values, ggml's types lose 1.5 to 2.5 times 2 ** -bits; outliers add to that.
    return min(float(4 * 2 ** (-8 * tensor._stored_bytes() / tensor.size)), GREATEST_LOSS)


class Corners:
    def __init__(self, sources: Tensors) -> None:
        self._sources = sources
        self._by_size: dict[int, list[str]] = {}
        for name, tensor in sources.items():
            if is_plain(tensor) and tensor.size >= LINE and tensor.dtype.kind == "f":
                self._by_size.setdefault(tensor.size, []).append(name)
        self._lines: dict[int, tuple[Array, list[str]]] = {}

    def nearest(self, target: Tensor, place: float, tolerance: float) -> list[str]:
        """The nearest source, and any that is as near. `place` runs from 0 to 1 through B."""
        values = values_of(target)
        if values.size not in self._by_size or values.dtype.kind != "f":
            return []
        if values.size not in self._lines:
            found = {name: _lines(self._sources[name]) for name in self._by_size[values.size]}
            owners = [name for name, lines in found.items() for _ in lines]
            self._lines[values.size] = np.concatenate(list(found.values())), owners
        lines, owners = self._lines[values.size]
        start = int(place * max(len(lines) - MOST_LINES, 0))
        lines, own = lines[start : start + MOST_LINES], _lines(values)
        with np.errstate(all="ignore"):
            sizes = (own * own).sum(1)
            gaps = np.einsum("ij,ij->i", lines, lines)[:, None] - 2 * lines @ own.T + sizes
            errors = np.sqrt(np.fmin.reduce(np.abs(gaps) / sizes, 1, initial=np.inf))
        near = np.flatnonzero(errors <= min(1.5 * tolerance, 1.01 * errors.min() + 1e-6))
        return list(dict.fromkeys(owners[start + at] for at in near))[:MOST_NEIGHBOURS]


def _lines(tensor: Tensor) -> Array:
    """Along each long axis, from the first element and to the last, which no layout moves."""
    probe, shape, lines = Probe(tensor), tensor.shape, []
    for axis in (axis for axis, length in enumerate(shape) if length >= LINE):
        first = tuple(range(LINE if a == axis else 1) for a in range(len(shape)))
        last = tuple(range(n - len(wanted), n) for n, wanted in zip(shape, first, strict=True))
        lines.append(np.concatenate([probe.box(box).reshape(-1) for box in (first, last)]))
    if shape[-1] < LINE:
        lines.append(probe.at(np.r_[:LINE, tensor.size - LINE : tensor.size]))
    return np.array(lines, np.float64)
