"""OmegaConf's nodes, whose keys lie in `_content` and whose values are nodes in their turn.

Interpolations and `???` are text here: nothing is resolved.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from ptfile.errors import UsageError
from ptfile.text import quoted

Make = Callable[[str, dict[str, Any] | None], Any]  # an instance with this state, or else the class
_SCALARS = (type(None), bool, int, float, str, bytes)
_TYPED = {
    "AnyNode": _SCALARS,
    "BooleanNode": (bool,),
    "BytesNode": (bytes,),
    "FloatNode": (float, int),
    "IntegerNode": (int,),
    "StringNode": (str,),
}


def node_state(node: object) -> dict[str, Any]:
    """The state of a node that was read from a file; of anything else, an empty dict."""
    if type(node).__name__ != "Opaque":
        return {}
    class_, state = getattr(node, "class_", ""), getattr(node, "state_", None)
    if not class_.startswith("omegaconf.") or not isinstance(state, dict):
        return {}
    return state if "_content" in state or "_val" in state else {}


def has_entries(node: object) -> bool:
    return isinstance(node_state(node).get("_content"), dict | list | tuple)


def entries(node: object) -> list[tuple[object, Any]]:
    """The keys or indexes of a container node, with their values."""
    if not has_entries(node):
        return []
    content = node_state(node)["_content"]
    pairs = content.items() if isinstance(content, dict) else enumerate(content)
    return [(key, _value_of(child)) for key, child in pairs]


def _value_of(node: object) -> Any:
    state = node_state(node)
    if not state or has_entries(node):
        return node
    value = state.get("_val", state.get("_content"))
    return node_state(value).get("_val", value)  # a union holds a node


def _metadata(node: object) -> dict[str, Any]:
    state = getattr(node_state(node).get("_metadata"), "state_", None)
    return state if isinstance(state, dict) else {}


class Entries:
    """A container node as the dict or list that its program sees."""

    def __init__(self, node: Any, make: Make) -> None:
        self._node, self._content, self._make = node, node.state_["_content"], make

    def __len__(self) -> int:
        return len(self._content)

    def __iter__(self) -> Iterator[Any]:
        is_dict = isinstance(self._content, dict)
        return iter(self._content) if is_dict else map(_value_of, self._content)

    def __contains__(self, key: object) -> bool:
        return key in (self._content if isinstance(self._content, dict) else iter(self))

    def __getitem__(self, key: Any) -> Any:
        return list(self)[key] if isinstance(key, slice) else _value_of(self._content[key])

    def __delitem__(self, key: Any) -> None:
        del self._content[key]
        if isinstance(self._content, list):
            for index, child in enumerate(self._content):
                _metadata(child)["key"] = index

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(self._content, dict):
            old: Any = self._content.get(key)
        else:
            key = range(len(self._content))[key]
            old = self._content[key]
        if old is not None and old is value:
            return
        state, is_scalar = node_state(old), _is_scalar(value)
        kind = old.class_.rpartition(".")[2] if state else ""
        if "_val" in state and (kind != "AnyNode" or is_scalar):
            state["_val"] = _checked(old, kind, key, value)
        elif _is_refilled(old, value):
            inner = Entries(old, self._make)
            for index, item in enumerate(value):
                inner[index] = item
        elif isinstance(self._content, tuple):
            raise _refusal(key, "it lies in a tuple, so it cannot become another kind of value")
        elif _is_any(_metadata(old).get("ref_type"), _metadata(self._node).get("element_type")):
            self._content[key] = self._new(self._node, key, value)
        else:
            raise _refusal(key, "it has a declared type, so only values within it can be set")

    def _new(self, parent: object, key: object, value: Any) -> Any:
        make, anything = self._make, self._make("typing.Any", None)
        # The fields differ between OmegaConf's releases, so they are taken from the file.
        about = _metadata(self._node) | {"key": key, "optional": True, "ref_type": anything}
        about |= {"flags": {}, "flags_root": False, "resolver_cache": defaultdict(dict)}
        if not _metadata(self._node):
            raise _refusal(key, "this release of OmegaConf is too old")
        if _is_scalar(value):
            about = {k: v for k, v in about.items() if k not in ("key_type", "element_type")}
            described = make("omegaconf.base.Metadata", about | {"object_type": None})
            state = {"_metadata": described, "_parent": parent, "_val": value}
            return make("omegaconf.nodes.AnyNode", state)
        if not isinstance(value, dict | list | tuple):
            raise _refusal(key, f"it takes scalars, lists and dicts, not {type(value).__name__}")
        kind = "dict" if isinstance(value, dict) else "list"
        about["object_type"], about["element_type"] = make(f"builtins.{kind}", None), anything
        about["key_type"] = anything if kind == "dict" else make("builtins.int", None)
        state = {"_metadata": make("omegaconf.base.ContainerMetadata", about), "_parent": parent}
        node = make(f"omegaconf.{kind}config.{kind.title()}Config", state)
        if isinstance(value, dict):
            state["_content"] = {name: self._new(node, name, item) for name, item in value.items()}
        else:
            state["_content"] = [self._new(node, index, item) for index, item in enumerate(value)]
        return node


def _is_scalar(value: object) -> bool:
    return type(value) in _SCALARS or _is_path(value)


def _is_path(value: object) -> bool:
    from pathlib import PurePath  # slow to import, and only an edit needs it

    return isinstance(value, PurePath)


def _is_refilled(node: object, value: object) -> bool:
    """A tuple, or a list with a declared type, stays one if it gets as many values as it has."""
    content = node_state(node).get("_content")
    if not (isinstance(content, list | tuple) and isinstance(value, list | tuple)):
        return False
    is_free = isinstance(content, list) and _is_any(_metadata(node).get("ref_type"))
    return len(content) == len(value) and not is_free


def _is_any(*types: object) -> bool:
    return all(type_ is None or getattr(type_, "class_", "") == "typing.Any" for type_ in types)


def _checked(node: object, kind: str, key: object, value: Any) -> object:
    if value is None and _metadata(node).get("optional", True):
        return None
    if type(value) is str and (value == "???" or "${" in value):
        return value
    if _is_path(value) and kind in ("AnyNode", "PathNode"):
        return value
    if type(value) not in _TYPED.get(kind, ()):
        raise _refusal(key, f"its {kind} takes no {type(value).__name__}")
    return float(value) if kind == "FloatNode" else value


def _refusal(key: object, reason: str) -> UsageError:
    return UsageError(f"cannot set {quoted(str(key))} in an OmegaConf node: {reason}")
