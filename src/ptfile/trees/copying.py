"""A copy of a tree that may be edited: new containers and objects, over the same data."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

from ptfile.errors import Error
from ptfile.pickling.opaque import CALL, NEW, Opaque, made_by, named_global
from ptfile.rebuild.values import is_instance
from ptfile.recursion import Recursion, unwind
from ptfile.tensors.adapters import as_tensor
from ptfile.tensors.base import Tensor
from ptfile.tensors.source_info import origin_of
from ptfile.trees.children import LEAF, VALUE, kind_of
from ptfile.trees.names import Trail, trail_name

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_PLAIN_MODULES = frozenset(
    {"builtins", "collections", "datetime", "decimal", "pathlib", "numpy", "ml_dtypes", "ptfile"}
)
_OPAQUE_PARTS = ("args_", "kwargs_", "items_", "state_", "_appended_", "_maker_", "_base_")


def copied(
    tree: Any,
    change: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    *,
    origins: bool = False,
    live_objects: bool = False,
) -> Any:
    """Every array becomes a `Tensor`, and passes through `change`. Sharing and cycles are kept.

    With `origins`, an array from `load` is again what it was in its file. With `live_objects`, a
    caller's own objects become what saving and reading them would give, and a module or an
    optimizer its state dict.
    """
    return unwind(_Copier(change, origins, live_objects).copy(tree, None))


def is_live_tree(value: object) -> bool:
    """Whether a caller's object is meant as a tree even when it is given alone."""
    kind = type(value)
    is_namespace = is_instance(kind, "argparse", "Namespace") or kind.__name__ == "SimpleNamespace"
    return is_namespace or dataclasses.is_dataclass(kind) or _has_state_dict(kind)


def _has_state_dict(kind: type) -> bool:
    return is_instance(kind, "torch.nn", "Module") or is_instance(kind, "torch.optim", "Optimizer")


def is_own_object(value: object) -> bool:
    """As against a plain value, or a container whose entries are all that there is to it."""
    kind = type(value)
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return True
    if kind.__module__ == "torch" or kind.__module__.partition(".")[0] in _PLAIN_MODULES:
        return False
    if isinstance(value, Mapping) and kind.__module__.startswith("omegaconf."):
        return True  # its entries would be resolved as they are read
    if isinstance(value, dict | list | tuple):
        return bool(getattr(value, "__dict__", None))
    return not isinstance(value, Mapping)


def _is_only_text(value: object) -> bool:
    """Such as `torch.__version__`. A member of an Enum is an object, which gives its value."""
    return isinstance(value, str) and not is_instance(type(value), "enum", "Enum")


class _Copier:
    def __init__(self, change: Callable[[Tensor], Tensor], origins: bool, live: bool) -> None:
        self._change, self._origins, self._live = change, origins, live
        self._done: dict[int, tuple[object, Any]] = {}  # holds each original, to keep its id

    def _note(self, value: object, twin: Any) -> Any:
        self._done[id(value)] = (value, twin)
        return twin

    def copy(self, value: Any, trail: Trail) -> Recursion:
        if id(value) in self._done:
            return self._done[id(value)][1]
        kind = kind_of(value)
        if kind == LEAF or isinstance(value, Tensor):
            return (yield from self._tensor(value, trail))
        if self._live and not self._origins and _is_only_text(value):
            return str.__str__(value)
        if self._live and is_own_object(value) and (stand_in := _as_if_read(value)) is not None:
            if isinstance(stand_in, Opaque):  # noted first, as the object may lead back to itself
                return (yield from self._opaque(stand_in, self._note(value, stand_in), trail))
            return self._note(value, (yield self.copy(stand_in, trail)))
        if isinstance(value, Mapping):
            return (yield from self._mapping(value, trail))
        if isinstance(value, Opaque):
            return (yield from self._opaque(value, self._note(value, copy.copy(value)), trail))
        return value if kind == VALUE else (yield from self._collection(value, trail))

    def _opaque(self, value: Opaque, twin: Opaque, trail: Trail) -> Recursion:
        for field in _OPAQUE_PARTS:
            setattr(twin, field, (yield self.copy(getattr(value, field), trail)))
        return twin

    def _each(self, edges: Iterable[tuple[object, Any]], trail: Trail) -> Recursion:
        twins = []
        for key, child in edges:
            twins.append(child if type(child) in _ATOMS else (yield self.copy(child, (trail, key))))
        return twins

    def _tensor(self, value: Any, trail: Trail) -> Recursion:
        origin = origin_of(value) if self._origins else None
        if origin and origin.twin and (as_key := origin.twin()):
            return self._note(value, (yield self.copy(as_key, trail)))
        try:
            tensor = as_tensor(value, origin)
        except Error as error:
            raise error._at(tensor=trail_name(trail)) from None
        twin = self._change(tensor)
        twin = self._note(value, twin._copy() if twin is value else twin)
        if twin._form.state is not None:
            twin._form = twin._form._replace(state=(yield self.copy(twin._form.state, trail)))
        return twin

    def _mapping(self, value: Mapping[Any, Any], trail: Trail) -> Recursion:
        is_standard = type(value).__module__.partition(".")[0] in ("collections", "ptfile")
        twin: Any = copy.copy(value) if isinstance(value, dict) and is_standard else {}
        self._note(value, twin).clear()
        keys = yield from self._each(enumerate(value), trail)
        values = yield from self._each(value.items(), trail)
        for key, child in zip(keys, values, strict=True):
            twin[key] = child
        if attributes := getattr(twin, "__dict__", None):
            copies = yield from self._each(attributes.items(), trail)
            attributes.update(zip(list(attributes), copies, strict=True))
        return twin

    def _collection(self, value: Any, trail: Trail) -> Recursion:
        if isinstance(value, list | deque):
            twin: Any = deque(maxlen=value.maxlen) if isinstance(value, deque) else []
            self._note(value, twin).extend((yield from self._each(enumerate(value), trail)))
            return twin
        if not isinstance(value, tuple | set | frozenset):  # a NumPy array of objects
            twin = self._note(value, value.copy())
            for index, item in enumerate((yield from self._each(enumerate(value.flat), trail))):
                twin.flat[index : index + 1] = _boxed(item)
            return twin
        items = yield from self._each(enumerate(value), trail)
        if id(value) in self._done:  # it lies on a cycle
            return self._done[id(value)][1]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return self._note(value, value)
        return self._note(value, tuple(items) if isinstance(value, tuple) else type(value)(items))


def _as_if_read(value: Any) -> object:
    """None for an object that cannot be pickled, which a writer then refuses by its path."""
    if _has_state_dict(type(value)):
        return value.state_dict()
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        return named_global(value.__module__ or "builtins", value.__qualname__)
    try:
        reduction: Any = value.__reduce_ex__(2)
    except Exception:  # the class chooses how it refuses
        return None
    if isinstance(reduction, str):
        return named_global(type(value).__module__, reduction)
    maker, args, *rest = reduction
    state, appended, pairs = (*rest, None, None, None)[:3]
    origin = CALL
    if getattr(maker, "__name__", "") == "__newobj__":
        origin, maker, args = NEW, args[0], args[1:]
    made = made_by(_as_if_read(maker), origin, tuple(args))
    made.state_ = state
    made.items_ = dict(pairs) if pairs else list(appended) if appended else None
    return made


def _boxed(item: object) -> Any:
    """An array of this one object, so that NumPy does not look inside it."""
    import numpy as np

    box = np.empty(1, object)
    box[0] = item
    return box
