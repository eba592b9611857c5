"""Which tensors keep their dtype under `dtype`, and why."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress

from ptfile.checkpoint import Checkpoint
from ptfile.dtypes import DType, needs_ml_dtypes
from ptfile.errors import LimitError
from ptfile.limits import Limits
from ptfile.models.config import quantization_method
from ptfile.opening.inputs import opened
from ptfile.pickling.opaque import Opaque
from ptfile.rebuild.values import WrapperSubclass
from ptfile.tensors.base import NUMPY, Tensor
from ptfile.trees.children import is_module
from ptfile.trees.graph import Graph
from ptfile.trees.names import Names
from ptfile.trees.patterns import Patterns
from ptfile.trees.quantizers import TORCH_SCHEME, quantizer_tensors
from ptfile.wording import option
from ptfile.writing.target import WriteOptions

ASKED_FOR = "names it"


class Sparing:
    """What a cast must leave alone. A tree that has no source speaks for itself."""

    def __init__(self, request: WriteOptions, *, densify: bool = False) -> None:
        self._request, self._densify = request, densify
        self.keep_dtype = request.keep_dtype  # a part of a model has only those that match in it
        self._method: str | None = None
        self._by_source_name: dict[str, str] | None = None

    def study(self, source: Checkpoint, home: Checkpoint) -> None:
        """Ask the whole source before it is edited, as a selection may hide what tells a scale.

        `home` is the checkpoint that was opened on the files, and so knows their config.
        """
        if self._request.dtype is None:
            return
        self._method = quantization_method(home)
        reasons: dict[int, str] = {}
        if source._contents.tree is not source.tree:
            with suppress(LimitError):  # a key is also the way around such a part
                reasons = self._found_in(source._contents.tree, source._limits)
        reasons |= self._found_in(source.tree, source._limits)
        self._by_source_name = {n: reasons[id(t)] for n, t in source.items() if id(t) in reasons}

    def study_open(self, checkpoint: Checkpoint) -> None:
        """The same for a caller's checkpoint, into whose tree arrays may have been put."""
        if self._request.dtype is not None:
            with opened(checkpoint) as source:
                self.study(source, checkpoint)

    def reasons(
        self, tree: object, limits: Limits, source_names: Mapping[str, str]
    ) -> dict[int, str]:
        """By the id of each tensor to spare in the tree that is to be written."""
        if self._request.dtype is None:
            return {}
        tensors, known = Names(tree, limits).tensors, self._by_source_name
        reasons: dict[int, str] = {}
        if known is None or self._request.objects in ("keep", "loaded"):  # for unnamed tensors
            reasons = self._found_in(tree, limits)
        named = Patterns("keep_dtype", self.keep_dtype, subtrees=True)
        for name, tensor in tensors.items():
            if named and named.match(name):
                reasons[id(tensor)] = f"{option('keep_dtype')} {ASKED_FOR}"
            elif known and (reason := known.get(source_names.get(name, name))):
                reasons[id(tensor)] = reason
        named.check_all_matched(tensors, "")
        return reasons

    def _found_in(self, tree: object, limits: Limits) -> dict[int, str]:
        if (dtype := self._request.dtype) is None:
            return {}
        keep = self._request.objects == "keep"
        return _spared(tree, dtype, limits, keep=keep, densify=self._densify, method=self._method)


def _spared(
    tree: object, dtype: DType, limits: Limits, *, keep: bool, densify: bool, method: str | None
) -> dict[int, str]:
    """The reason for each tensor that a cast would break, by id. `keep` means that objects are."""
    tensors, graph = Names(tree, limits).tensors, Graph(tree, limits)
    reasons = {
        id(tensors[name]): f"it is part of the encoding of {scheme}"
        for name, scheme in quantizer_tensors(tensors, method).items()
        if not (densify and scheme == TORCH_SCHEME)
    }
    objects = [value for value in graph.values.values() if isinstance(value, Opaque)]
    wrappers = [value for value in objects if isinstance(value, WrapperSubclass)]
    for number in Graph(wrappers, limits).tensors:
        reasons.setdefault(number, "it lies inside a tensor subclass, which has a dtype of its own")
    packed = [tensor for tensor in graph.tensors.values() if _is_packed_parameter(tensor)]
    # bitsandbytes also hangs the whole layer on its weight.
    hung = [value for t in packed for value in t.attributes.values() if not is_module(value)]
    for number in (*map(id, packed), *Graph(hung, limits).tensors):
        reasons.setdefault(number, "it is part of a packed parameter")
    if keep:
        candidates = graph if needs_ml_dtypes(dtype) else Graph(objects, limits)
        for number, tensor in candidates.tensors.items():
            if tensor._form.role == NUMPY:
                reasons.setdefault(number, "it is a NumPy array, which its program reads as it is")
    for name, tensor in tensors.items():
        if math.prod(tensor.shape) == 1 and _steers_optimizer(name, tensors):
            reasons.setdefault(id(tensor), "it is an optimizer's step count or setting")
    return reasons


def _is_packed_parameter(tensor: Tensor) -> bool:
    if tensor._form.state is None:
        return False
    return tensor.dtype.kind != "f" or tensor.attributes.get("quant_state") is not None


def _steers_optimizer(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """Even a step that fits now would stop counting: 256 + 1 is 256 in bfloat16."""
    *above, leaf = name.split(".")
    if "param_groups" in above:
        return "params" not in above  # a pickled optimizer holds the weights there
    return leaf == "step" and ("state" in above or ".".join([*above, "exp_avg"]) in tensors)
