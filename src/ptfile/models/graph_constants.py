"""Tells a graph's own constants, such as shapes, axes and an eps, from the weights beside them.

Exporters store both alike, so whatever is in doubt counts as a weight.
"""

from __future__ import annotations

import re
from bisect import bisect
from collections.abc import Iterable, Iterator
from functools import cache
from math import isclose, isfinite, log, pi, sqrt
from typing import NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.tensors.base import Tensor
from ptfile.tensors.comparing import find_distinct_values, has_plain_values

MOST_VALUES = 8  # different ones in a floating constant, such as a mask or the scales of a Resize
POSITIONS = "position_ids"  # a range, which only older releases of transformers save
_INDEX_TYPES = ("int64", "int32", "bool")  # narrower integers may be the codes of weights
# An exporter names a parameter by its path in the model, and a constant by its node or a counter.
_PARAMETER = re.compile(
    r"^[\w.]+\.\w+$|(weight|bias|kernel|gamma|beta|alpha|slope|gate|logit_scale|temperature)$"
)


class _Roundness(NamedTuple):
    """Which numbers count as round in a dtype."""

    digits: int
    largest_size: int  # of a layer, whose roots are round too
    relative_error: float
    absolute_error: float = 0


_ROUNDNESS = {
    "float64": _Roundness(4, 16384, 2**-22),
    "float32": _Roundness(4, 16384, 2**-22),
    # Fewer, or a trained value would too often be near one. An eps is subnormal in this type.
    "float16": _Roundness(2, 128, 2**-11, 2**-25),
}
_FAMOUS = (
    0.044715,
    1.702,
    sqrt(2 / pi),
    sqrt(2 * pi),
    pi,
    2 * pi,
    log(2),
    log(10),
    log(10000),
    255,
)
_MASKING = 65504  # from float16's largest value on, a number is there to mask


def find_graph_constants(checkpoint: Checkpoint, source_names: Iterable[str] = ()) -> set[str]:
    """Find the tensors of an ONNX model that belong to its graph, and that training never changes.

    A tensor that has a namesake among `source_names`, the tensors of the model that it was
    exported from, is not among them.
    """
    graph = checkpoint._contents.graph
    if graph is None:
        return set()
    weights = (name for name in source_names if not name.endswith(POSITIONS))
    namesakes = {ending for name in weights for ending in list_endings(name)}
    quantized = {name for node in checkpoint._contents.quantizing_nodes for name in node.inputs}
    # Some exporters put the weights into Constant nodes too, and then those prove nothing.
    keeps_weights_apart = any(
        tensor.size > MOST_VALUES and tensor.dtype.kind == "f" and name not in graph.constant_nodes
        for name, tensor in checkpoint.items()
    )

    def is_constant(name: str, tensor: Tensor) -> bool:
        # The nodes of a subgraph call a tensor by its name without the subgraph's prefix.
        endings = set(list_endings(name))
        if name in namesakes or endings & quantized or not has_plain_values(tensor):
            return False
        if tensor.dtype.kind != "f":
            return tensor.dtype.name in _INDEX_TYPES
        is_literal = keeps_weights_apart and name in graph.constant_nodes
        is_layer_input = not endings.isdisjoint(graph.layer_inputs)
        if tensor.size and not is_literal and (is_layer_input or _PARAMETER.search(name)):
            return False
        if is_literal and tensor.size == 1 and not is_layer_input:
            return True
        values = find_distinct_values(tensor, MOST_VALUES)
        return values is not None and all(_is_round(abs(v), tensor.dtype.name) for v in values)

    return {name for name, tensor in checkpoint.items() if is_constant(name, tensor)}


def list_endings(name: str) -> Iterator[str]:
    """List a name, and what follows each of its last dots."""
    steps = name.rsplit(".", 16)
    return (".".join(steps[at:]) for at in range(len(steps)))


def _is_round(value: float, dtype: str) -> bool:
    """Whether a number is one that code spells out, and that training would reach only by chance."""
    if not isfinite(value) or value >= _MASKING or value in (0, 1):
        return True
    if dtype not in _ROUNDNESS:
        return False
    digits, largest, relative, absolute = _ROUNDNESS[dtype]
    roots = _list_roots(largest)
    at = bisect(roots, value)
    near = (float(f"{value:.{digits}g}"), *roots[max(at - 1, 0) : at + 1])
    return any(isclose(value, n, rel_tol=relative, abs_tol=absolute) for n in near)


@cache
def _list_roots(largest: int) -> list[float]:
    """List the factors that attention and activations are scaled by, in order."""
    sizes = (*range(2, largest // 64 + 1), *range(8, largest + 1, 8))
    numbers = [*_FAMOUS, *(size**power for size in sizes for power in (1, 0.5, 0.25))]
    return sorted([*numbers, *(1 / number for number in numbers)])
