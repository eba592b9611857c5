"""Turns a tree into plain data, with every tensor under the name it had."""

from __future__ import annotations

import dataclasses
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple, TypeVar

from ptfile import budget
from ptfile.dtypes import TORCH_DTYPES, DType
from ptfile.float_mode import in_default_float_mode
from ptfile.limits import DEFAULT_LIMITS, Allowance, Limits
from ptfile.pickling.opaque import Opaque, name_of
from ptfile.rebuild.values import Size, Unnamed, in_stable_order, is_instance, torch_value_text
from ptfile.recursion import Recursion, unwind
from ptfile.tensors.base import PARAMETER, PLAIN, STORAGE, Form, Tensor
from ptfile.tensors.nested import NestedTensor
from ptfile.trees.children import (
    LEAF,
    Edges,
    Route,
    children,
    is_module,
    kind_of,
    label_of,
)
from ptfile.trees.names import ROOT_NAME, Names, Survey, Trail, check_depth, trail_name

LONGEST_INTEGER = 2032  # bits; torch's restricted unpickler reads 255 bytes
CALLERS_ENTRY_BYTES = 8  # what an entry would take in a file
LONGEST_RANGE = 1000
_ATOMS = frozenset({type(None), bool, float, str, bytes, complex})
T = TypeVar("T")


class Simplification(NamedTuple):
    path: str
    was: str
    now: str


@in_default_float_mode
def plain(tree: object) -> Any:
    """A tree as dicts, lists, tuples and scalars.

    An object gives its arguments, items and attributes; a module its state dict; an OmegaConf
    node its values.

    Args:
        tree: What `load` or `Checkpoint.tree` gave, or any part of it.

    Returns:
        A new tree, with the same tensors and arrays. A cycle is cut with None.

    Raises:
        LimitError: The tree is too deep, or repeats itself too often.

    Example:
        >>> ptfile.plain(ptfile.load("last.ckpt", key="args"))
        {'lr': 0.1, 'arch': 'tiny'}
    """
    return Simplifier(tree, DEFAULT_LIMITS).result


class Simplifier:
    """`for_torch` keeps all that `weights_only=True` accepts, and gives each name its own tensor.

    A subtree without tensors that is met twice is converted once, unless `share` is off.
    """

    def __init__(
        self,
        tree: object,
        limits: Limits,
        *,
        for_torch: bool = False,
        share: bool = True,
        work: Allowance | None = None,
    ) -> None:
        self.changes: list[Simplification] = []
        self._limits, self._for_torch, self._share = limits, for_torch, share
        survey = Survey(tree, limits)
        self._leads_to_tensor, self._steps = survey.leads_to_tensor, survey.steps()
        self._work = work or survey.work
        self._is_callers = not isinstance(limits, budget.Budget)
        if self._is_callers and work is None:  # its ranges alone can expand beyond its size
            self._work = budget.new_work(limits)
            self._work.left += budget.work_for(CALLERS_ENTRY_BYTES * survey.links, limits)
        self._above: set[int] = set()
        self._done: dict[int, tuple[object, object]] = {}
        self.result = unwind(self._convert(tree, None))
        if isinstance(tree, NestedTensor) and isinstance(self.result, list):
            self.result = {ROOT_NAME: self.result}

    def _note(self, trail: Trail, value: object, result: T, now: str = "") -> T:
        path = trail_name(trail)
        if not self._is_callers:
            self._work.spend(budget.NAME + len(path) // 2)
        self.changes.append(Simplification(path, name_of(value), now or type(result).__name__))
        return result

    def _convert(self, value: object, trail: Trail) -> Recursion:
        if _is_atom(value):
            return value
        if kind_of(value) == LEAF or (self._for_torch and _is_strided_nested(value)):
            return self._tensor(value, trail)
        if id(value) in self._above:
            return self._note(trail, value, None, "None, to cut a cycle")
        if id(value) in self._done and self._share and id(value) not in self._leads_to_tensor:
            return self._done[id(value)][1]
        check_depth(len(self._above), self._limits)
        if not self._is_callers:
            self._work.spend(budget.NODE)
        is_repeat = id(value) in self._done
        self._above.add(id(value))
        result = yield from self._compound(value, trail)
        self._above.remove(id(value))
        if is_repeat:
            self._steps.spend(4 + (len(result) if isinstance(result, dict | list | tuple) else 0))
        self._done[id(value)] = (value, result)
        return result

    def _tensor(self, tensor: object, trail: Trail) -> object:
        if not self._for_torch or not isinstance(tensor, Tensor):
            return tensor
        form, copy = tensor._form, tensor._copy()
        copy._form = Form(PARAMETER) if form.role == PARAMETER else PLAIN
        if form.subclass is not None and form.role != STORAGE:
            self._note(trail, form.subclass, None, "a plain tensor")
        elif form.original is not None:
            self._note(trail, form.original, None, "a plain tensor")
        elif form.state:
            self.changes.append(
                Simplification(trail_name(trail), "a tensor with attributes", "a plain one")
            )
        return copy

    def _each(self, edges: Edges, trail: Trail) -> Recursion:
        values = []
        for key, child in edges:
            values.append(child if _is_atom(child) else (yield self._convert(child, (trail, key))))
        return values

    def _dict(self, edges: Edges, result: dict[object, object], trail: Trail) -> Recursion:
        edges = [edge for edge in edges if not (self._for_torch and type(edge[1]) is Unnamed)]
        values = yield from self._each(edges, trail)
        for (edge, child), value in zip(edges, values, strict=True):
            key = wanted = self._key(edge, child, trail)
            repeats = 1
            while key in result:
                repeats += 1
                self._steps.spend()
                key = f"{label_of(wanted)}#{repeats}"
            result[key] = value
        return result

    def _key(self, edge: Any, child: Any, trail: Trail) -> object:
        key = edge.slot if type(edge) is Route else edge
        if _is_plain_key(key):
            return key
        label = label_of(edge)
        if isinstance(key, Tensor | Opaque) and label.isdecimal():
            has_names = kind_of(child) == LEAF or id(child) in self._leads_to_tensor
            text = None if has_names or isinstance(key, Tensor) else _scalar_form(key)
            return self._note(
                (trail, edge), key, int(label) if text is None else text, "a plain key"
            )
        number = key.item() if is_instance(type(key), "numpy", "integer") else None
        return self._note((trail, edge), key, label if number is None else number, "a plain key")

    def _compound(self, value: Any, trail: Trail) -> Recursion:
        kind = type(value)
        if kind is list or kind is tuple:
            return kind((yield from self._each(enumerate(value), trail)))
        if isinstance(value, Mapping):
            return (yield from self._mapping(value, trail))
        if self._for_torch and _torch_takes(value):
            return value
        if isinstance(value, Opaque):
            result = yield from self._object(value, trail)
        elif isinstance(value, set | frozenset):
            result = yield from self._each(enumerate(value), trail)
            if all(map(_is_plain_key, result)):
                result = set(result) if self._for_torch else in_stable_order(result)
            if type(result) is kind:
                return result
        elif isinstance(value, list | tuple | deque | NestedTensor):
            result = yield from self._each(enumerate(value), trail)
        else:
            if not self._is_callers or isinstance(value, range) or id(value) in self._done:
                self._work.spend(_cost_of_plainer(value))
            plainer = _plainer(value)
            result = plainer if plainer is value else (yield self._convert(plainer, trail))
            if result is value:  # a caller's own object; a writer will refuse it by its path
                return value
        now = _became(result) if is_module(value) else ""
        return self._note(trail, value, result, now)

    def _mapping(self, value: Any, trail: Trail) -> Recursion:
        kept = self._for_torch and type(value) in (OrderedDict, Counter)
        edges = value.items() if type(value) is Unnamed and not self._for_torch else children(value)
        result = yield from self._dict(edges, type(value)() if kept else {}, trail)
        if kept and type(value) is OrderedDict and vars(value):
            attributes = yield from self._dict(vars(value).items(), {}, trail)
            if not Survey(attributes, self._limits).leads_to_tensor:
                result.__dict__.update(attributes)
        return result if type(result) is type(value) else self._note(trail, value, result)

    def _object(self, value: Opaque, trail: Trail) -> Recursion:
        if is_module(value):
            tensors = Names(value, self._limits).tensors
            self._steps.spend(len(tensors))
            result = yield from self._dict(tensors.items(), {}, trail)
            if not self._for_torch:
                return result
            for tensor in result.values():
                if isinstance(tensor, Tensor):
                    tensor._form, tensor.requires_grad = PLAIN, False
            return OrderedDict(result)
        state = value.state_
        is_config = value.class_.startswith("omegaconf.") and isinstance(state, dict)
        if is_config and id(value) not in self._leads_to_tensor:
            for name in ("_content", "_val"):
                if name in state:
                    noted = len(self.changes)
                    result = yield self._convert(state[name], trail)
                    del self.changes[noted:]  # one line for a config, not one for each entry
                    return result
        if (scalar := _scalar_form(value)) is not None:
            return scalar
        edges = list(children(value))
        is_sequence = all(type(r.slot) is int and r.slot == i for i, (r, _) in enumerate(edges))
        if is_sequence and not isinstance(value.items_, dict) and (edges or value.items_ == []):
            return (yield from self._each(edges, trail))
        return (yield from self._dict(edges, {}, trail))


def _became(state: dict[str, object]) -> str:
    if any(isinstance(tensor, Tensor) and tensor.dtype.kind == "q" for tensor in state.values()):
        return "its tensors, without its quantized layers' output scales and zero points"
    return "its state dict"


def _is_atom(value: Any) -> bool:
    kind = type(value)
    return kind in _ATOMS or (kind is int and value.bit_length() <= LONGEST_INTEGER)


def _is_plain_key(key: object) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else _is_atom(key)


def _is_strided_nested(value: object) -> bool:
    return isinstance(value, NestedTensor) and value.layout == "nested"


def _torch_takes(value: object) -> bool:
    if isinstance(value, DType):
        return value.name in TORCH_DTYPES
    if type(value) is Size:
        return all(n.bit_length() < 64 for n in value)
    names = ("dtype", "device", "layout", "qscheme", "Size")
    is_torch = any(is_instance(type(value), "torch", name) for name in names)
    return is_torch or type(value) is bytearray or torch_value_text(value) is not None


def _scalar_form(value: Opaque) -> object:
    """A class or function as its name, and a member of an Enum as its value; else None."""
    if value.state_ is not None or value.items_ is not None or value.kwargs_:
        return None
    if text := torch_value_text(value):
        return text
    if value.args_ is None or name_of(value) != value.class_:
        return name_of(value)
    return value.args_[0] if len(value.args_) == 1 and _is_atom(value.args_[0]) else None


def _cost_of_plainer(value: Any) -> int:
    """A few bytes of a file can stand for many Python objects."""
    kind = type(value)
    if isinstance(value, range):
        return 2 * budget.LINK * len(value[:LONGEST_RANGE])
    if is_instance(kind, "numpy", "ndarray") or is_instance(kind, "numpy", "generic"):
        lists = sum(accumulate(value.shape[:-1], mul))
        cost: int = 2 * budget.LINK * (value.size + value.nbytes // 4) + budget.NODE * lists
        return cost
    if isinstance(value, int):
        return value.bit_length() // 8
    return len(value) if isinstance(value, bytearray) else len(str(getattr(value, "parts", "")))


def _plainer(value: Any) -> object:
    """A step nearer to plain data, or the value itself if there is no such step."""
    kind = type(value)
    if is_instance(kind, "enum", "Enum"):
        return value.value
    if is_instance(kind, "numpy", "ndarray") or is_instance(kind, "numpy", "generic"):
        return _numpy_plainer(value)
    if isinstance(value, int):
        return hex(value) if value.bit_length() > LONGEST_INTEGER else int(value)
    if isinstance(value, range) and not value[LONGEST_RANGE:]:
        return list(value)
    if isinstance(value, range | slice):
        return {"start": value.start, "stop": value.stop, "step": value.step}
    if isinstance(value, bytearray):
        return bytes(value)
    if isinstance(value, DType):
        return f"torch.{value}"
    if is_instance(kind, "datetime", "timedelta"):
        return value.total_seconds()
    if is_instance(kind, "datetime", "date") or is_instance(kind, "datetime", "time"):
        return value.isoformat()
    if any(is_instance(kind, *name) for name in _AS_TEXT) or value is Ellipsis:
        return str(value)
    if is_instance(kind, "torch.nn", "Module"):
        return value.state_dict()
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    is_namespace = is_instance(kind, "argparse", "Namespace") or kind.__name__ == "SimpleNamespace"
    return dict(vars(value)) if is_namespace else value


_AS_TEXT = (
    ("pathlib", "PurePath"),
    ("decimal", "Decimal"),
    ("datetime", "timezone"),
    ("numpy", "dtype"),
    ("torch", "dtype"),
    ("torch", "device"),
    ("torch", "layout"),
    ("torch", "qscheme"),
)


def _numpy_plainer(value: Any) -> object:
    import numpy as np

    dtype = value.dtype
    if dtype.names is not None:
        return {name: _numpy_plainer(value[name]) for name in dtype.names}
    if not value.size:
        return []
    if dtype.kind in "mM":
        return np.asarray(value).astype(np.int64).tolist() if dtype.kind == "m" else _times(value)
    if (
        dtype.kind in "fc"
        and dtype.itemsize > np.dtype("c16" if dtype.kind == "c" else "f8").itemsize
    ):
        return value.astype("c16" if dtype.kind == "c" else "f8").tolist()
    return value.tolist()


def _times(value: Any) -> object:
    import numpy as np

    try:
        return np.datetime_as_string(value).tolist()
    except (ValueError, RuntimeError, OverflowError):  # a time without a unit, or beyond years
        return np.asarray(value).astype(np.int64).tolist()
