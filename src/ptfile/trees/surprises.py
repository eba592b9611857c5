"""Trees that open well, but are not what their user takes them for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ptfile.tensors.base import Tensor
from ptfile.trees.children import children, extras
from ptfile.trees.walking import walk


def has_placeholders(tree: object) -> bool:
    """A ZeRO stage 3 model file looks like a checkpoint, but its parameters have no elements."""
    if not isinstance(tree, dict):
        return False
    module, groups = tree.get("module"), tree.get("param_shapes")
    if not isinstance(module, dict) or not isinstance(groups, list):
        return False
    return any(
        _is_empty(module.get(name)) and isinstance(shape, tuple | list) and 0 not in shape
        for group in (*groups[:100], tree.get("frozen_param_shapes"))
        if isinstance(group, dict)
        for name, shape in group.items()
    )


def is_hollow(tree: object) -> bool:
    """Whether shape [0] stands in a state dict where nearly all of its matrices would be.

    Biases, norms and buffers say nothing: ZeRO stage 3 may leave them whole.
    """
    if not isinstance(tree, dict) or not (empty := sum(map(_is_empty, tree.values()))):
        return False
    matrices = sum(
        isinstance(value, Tensor) and value.ndim > 1 and value.dtype.kind == "f"
        for value in tree.values()
    )
    return empty >= 9 * matrices


def placeholders(tree: object, tensors: Mapping[str, Tensor]) -> list[str]:
    """The names among `tensors` of those that only stand for a ZeRO stage 3 run's weights.

    `tree` is the whole file's, since what gives them away may lie outside a chosen subtree.
    """
    if not any(map(_is_empty, tensors.values())):
        return []
    found: set[int] = set()
    for node in (tree, *(visit.node for visit in walk(tree, edges=children))):
        if isinstance(node, dict):
            state = node["module"] if has_placeholders(node) else node
            if state is not node or (is_hollow(node) and _lacks_weights(node)):
                found.update(id(value) for value in state.values() if _is_empty(value))
    return [name for name, tensor in tensors.items() if id(tensor) in found]


def _is_empty(value: object) -> bool:
    return isinstance(value, Tensor) and value.shape == (0,) and value.dtype.kind == "f"


def _lacks_weights(state: Mapping[object, object]) -> bool:
    """One empty weight may be meant, unless its layer has a bias or nothing else has values."""
    layers = [
        name.removesuffix("weight")
        for name, value in state.items()
        if isinstance(name, str) and name.endswith("weight") and _is_empty(value)
    ]
    if len(layers) != 1:
        return bool(layers)
    filled = [
        name
        for name, value in state.items()
        if isinstance(value, Tensor) and value.dtype.kind == "f" and not _is_empty(value)
    ]
    return not filled or f"{layers[0]}bias" in filled


def bytes_values(tree: object) -> Iterator[tuple[str, bytes | bytearray]]:
    """Find each bytes value, with its path."""
    if isinstance(tree, bytes | bytearray):
        yield "", tree
    seen = set()
    for visit in walk(tree, edges=lambda node: (*children(node), *extras(node))):
        if type(visit.node) in (bytes, bytearray) and id(visit.node) not in seen:
            seen.add(id(visit.node))
            yield visit.path, visit.node
