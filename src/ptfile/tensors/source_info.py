"""What each loaded array was in its file, and the checkpoint that it came from.

An array has no room for this, so it is kept aside for as long as the array lives.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from ptfile.tensors.base import Form, Tensor

T = TypeVar("T")


class SourceInfo(NamedTuple):
    """A checkpoint as it was when it was read. Its file may since be another."""

    file: str
    format: str
    wrappers: Sequence[str] = ()
    metadata: Mapping[str, str] = {}
    aliases: Collection[str] = ()  # the keys of `metadata` that note a dropped tie
    is_part: bool = False  # a key chose a subtree


class SavedForm(NamedTuple):
    """What an array was in its file, so that `objects="keep"` can write it back as that."""

    form: Form
    requires_grad: bool
    twin: weakref.ref[Tensor] | None  # the same tensor where it is a dict key


class _ArrayNotes(Generic[T]):
    """A weak table by identity, since an array has no hash."""

    def __init__(self) -> None:
        self._notes: dict[int, tuple[T, weakref.ref[Any]]] = {}

    def remember(self, array: Any, note: T) -> None:
        number, forget = id(array), self._notes.pop
        self._notes[number] = (note, weakref.ref(array, lambda _: forget(number, None)))

    def get(self, array: Any) -> T | None:
        found = self._notes.get(id(array))
        return found[0] if found else None


_FORMS, _SOURCES = _ArrayNotes[SavedForm](), _ArrayNotes[SourceInfo]()
origin_of = _FORMS.get
# A source is known only where there is a container or metadata to carry over.
remember, source_of_array = _SOURCES.remember, _SOURCES.get


def remember_form(array: Any, tensor: Tensor, *, is_key_too: bool) -> None:
    twin = weakref.ref(tensor) if is_key_too else None
    _FORMS.remember(array, SavedForm(tensor._form, tensor.requires_grad, twin))
