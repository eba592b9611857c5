"""Values that remember which class they stand for, and torch's small non-tensor objects."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any

from ptfile.pickling.opaque import Opaque, attribute_dicts, is_global

QSCHEMES = frozenset(
    f"torch.per_{name}"
    for name in (
        "tensor_affine",
        "tensor_symmetric",
        "channel_affine",
        "channel_symmetric",
        "channel_affine_float_qparams",
    )
)
# torch names these types, and keeps their values in tensors of other types.
SUB_BYTE_DTYPES = frozenset(f"torch.{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8))
GET_LAYOUT = "torch.serialization._get_layout"


class Size(tuple[int, ...]):
    """A `torch.Size`."""

    __slots__ = ()


def free_name(name: str, taken: Any) -> str:
    """Find a key for an `Unnamed` that the file's own keys leave free."""
    while name in taken:
        name += "_"
    return name


class Unnamed(dict[Any, Any]):
    """A dict whose tensors are not weights, and get names only on request."""

    __slots__ = ()


class WrapperSubclass(Opaque):
    """A tensor subclass whose data lies in its attributes. `_base_` is its rebuilding call."""

    __slots__ = ()

    @property
    def attributes(self) -> dict[str, Any]:
        return {key: value for held in attribute_dicts(self.state_) for key, value in held.items()}

    @property
    def dtype(self) -> Any:
        return self.attributes.get("dtype", self._base_[2][1])

    @property
    def shape(self) -> Any:
        return self.attributes.get("shape", self._base_[2][2])


def torch_value_text(value: object) -> str | None:
    """The text of a device, layout, scheme or sub-byte type, which torch takes as plain data."""
    if type(value) is not Opaque or value.state_ is not None or value.items_ is not None:
        return None
    if is_global(value):
        is_known = value.class_ in QSCHEMES or value.class_ in SUB_BYTE_DTYPES
        return value.class_ if is_known else None
    args = value.args_ or ()
    kinds = tuple(map(type, args))
    if not is_global(value._maker_) or value.kwargs_ or kinds not in ((str,), (str, int)):
        return None
    if value.class_ == "torch.device" and (len(args) == 1 or args[1].bit_length() < 32):
        return ":".join(map(str, args))
    return str(args[0]) if value.class_ == GET_LAYOUT and len(args) == 1 else None


def is_instance(kind: type, module: str, name: str) -> bool:
    """Whether `kind` derives from a class of a package that the caller may have imported."""
    base = getattr(sys.modules.get(module), name, None)
    return isinstance(base, type) and issubclass(kind, base)


def in_stable_order(items: Collection[Any]) -> list[object]:
    """The members of a set in an order that does not depend on the process's hash seed."""
    if all(type(item) is int for item in items):
        return sorted(items)
    return sorted(items, key=_sort_text)


def _sort_text(item: object) -> str:
    if isinstance(item, tuple | frozenset):
        parts = list(map(_sort_text, item))
        return f"({','.join(parts if isinstance(item, tuple) else sorted(parts))})"
    if type(item) is str:
        return item
    return hex(item) if type(item) is int else repr(item)
