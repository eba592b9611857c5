"""What each loaded array was in its file, so that `objects="keep"` can write it back as that.

An array has no room for this, so it is kept aside for as long as the array lives.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from ptfile.tensors.base import Form, Tensor


class SavedForm(NamedTuple):
    form: Form
    requires_grad: bool
    twin: weakref.ref[Tensor] | None  # the same tensor where it is a dict key
    array: weakref.ref[Any]


_ORIGINS: dict[int, SavedForm] = {}


def remember(array: Any, tensor: Tensor, *, is_key_too: bool) -> None:
    number, forget = id(array), _ORIGINS.pop
    alive = weakref.ref(array, lambda _: forget(number, None))
    twin = weakref.ref(tensor) if is_key_too else None
    _ORIGINS[number] = SavedForm(tensor._form, tensor.requires_grad, twin, alive)


def origin_of(array: Any) -> SavedForm | None:
    return _ORIGINS.get(id(array))
