"""Tells what each tensor is for: a weight, an optimizer's state, or a part of a quantized weight."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.errors import LimitError
from ptfile.rebuild.values import WrapperSubclass
from ptfile.tensors.base import Tensor
from ptfile.trees.children import is_module
from ptfile.trees.graph import Graph
from ptfile.trees.names import Names
from ptfile.trees.quantizers import quantizer_tensors
from ptfile.trees.roles import find_training_state


class Role(NamedTuple):
    """What a tensor is for. A counter is an optimizer's step count, or one of its settings."""

    kind: Literal["weight", "optimizer", "counter", "bookkeeping", "quantizer"]
    owner: str = ""  # of a quantizer's part: its scheme, or the kind of object that it lies in

    @property
    def is_training_state(self) -> bool:
        return self.kind in ("optimizer", "counter", "bookkeeping")


WEIGHT = Role("weight")
IN_SUBCLASS = Role("quantizer", "a tensor subclass")
IN_PACKED_PARAMETER = Role("quantizer", "a packed parameter")
# What torch's optimizers call their state, which tells it in a flat file too.
_MOMENTS = (
    ".exp_avg", ".exp_avg_sq", ".max_exp_avg_sq", ".exp_avg_sq_row", ".exp_avg_sq_col", ".exp_inf",
    ".square_avg", ".grad_avg", ".acc_delta", ".momentum_buffer",
)  # fmt: skip


def find_source_roles(
    source: Checkpoint | None, names: Names, quantizer: str | None
) -> dict[str, Role]:
    """Find the roles of the tensors that are no weights, by name. A tree without a source has `names`.

    The whole file is asked, since a key or a filter may hide what tells a scale from a weight.
    """
    roles: dict[int, Role] = {}
    if source is not None:
        names = source._name_tensors()
        if source._contents.tree is not source.tree:
            with suppress(LimitError):  # a key is also the way around a part that is too large
                roles = find_roles(Names(source._contents.tree, source._limits), quantizer)
    if not (roles := roles | find_roles(names, quantizer)):
        return {}
    return {name: roles[id(leaf)] for name, leaf in names.tensors.items() if id(leaf) in roles}


def find_roles(names: Names, quantizer: str | None) -> dict[int, Role]:
    """Find the roles of the tensors that are no weights, named or not, by their ids."""
    tensors, roles = names.tensors, {}
    kinds = find_training_state(names)
    kinds |= {name: "optimizer" for name in tensors if name.endswith(_MOMENTS)}
    # A pickled optimizer also holds the model's own tensors.
    weights = {id(tensor) for name, tensor in tensors.items() if name not in kinds} if kinds else ()
    for name, kind in kinds.items():
        if id(tensors[name]) not in weights:
            roles[id(tensors[name])] = Role("optimizer" if kind == "optimizer" else "bookkeeping")
    for name in tensors:
        if ("step" in name or "param_groups" in name) and _is_counter(name, tensors):
            roles[id(tensors[name])] = Role("counter")
    roles.update(_find_wrapped_tensors(names))
    for name, scheme in quantizer_tensors(tensors, quantizer).items():
        roles[id(tensors[name])] = Role("quantizer", scheme)
    return roles


def _find_wrapped_tensors(names: Names) -> Iterator[tuple[int, Role]]:
    """Find the tensors inside torchao's tensor subclasses and bitsandbytes' parameters."""
    if names.is_bare:
        return
    limits = names.survey._limits
    graph = Graph(names.root, limits)
    packed = [tensor for tensor in graph.tensors.values() if _is_packed_parameter(tensor)]
    # bitsandbytes also hangs the whole layer on its weight.
    hung = [value for t in packed for value in t.attributes.values() if not is_module(value)]
    for number in (*map(id, packed), *Graph(hung, limits).tensors):
        yield number, IN_PACKED_PARAMETER
    wrappers = [value for value in graph.values.values() if isinstance(value, WrapperSubclass)]
    for number in Graph(wrappers, limits).tensors:
        yield number, IN_SUBCLASS


def _is_packed_parameter(tensor: Tensor) -> bool:
    if tensor._form.state is None:
        return False
    return tensor.dtype.kind != "f" or tensor.attributes.get("quant_state") is not None


def _is_counter(name: str, tensors: Mapping[str, Tensor]) -> bool:
    *above, leaf = name.split(".")
    if tensors[name].size != 1:
        return False
    if "param_groups" in above:
        return "params" not in above  # a pickled optimizer holds the weights there
    return leaf == "step" and ("state" in above or ".".join([*above, "exp_avg"]) in tensors)
