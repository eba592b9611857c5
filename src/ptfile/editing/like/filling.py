"""Rounds or encodes a draft's values as a template stores them, and lists the patches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ptfile.editing.draft import Draft, Entry
from ptfile.editing.like.pairing import pair
from ptfile.errors import Error
from ptfile.losses import Loss
from ptfile.models.dense import find_decoding
from ptfile.tensors.base import Tensor
from ptfile.tensors.comparing import is_rounded_from
from ptfile.tensors.rounded import unrounded
from ptfile.tensors.ties import aliases
from ptfile.text import counted
from ptfile.writing.templates.base import TemplateFormat
from ptfile.writing.templates.patches import Patch, View, patch_views


class Filler:
    """One draft at work on one template. Afterwards the draft's entries are the output's."""

    def __init__(self, draft: Draft, format: TemplateFormat) -> None:
        self._draft, self._format, self._template = draft, format, format.template
        self._decoding = find_decoding(self._template)

    def list_patches(self) -> list[Patch]:
        draft = self._draft
        self._decoding.require_understood()
        if unnamed := self._template._contents.unnamed_weights:
            problem = f"the template computes with {counted(len(unnamed), 'tensor')} without a name"
            draft.context.accepted.require(Loss("incomplete", f"{problem}, which nothing replaces"))
        slots = self._decoding.apply_to(self._template)
        paired = pair(draft, self._template, slots)
        tied = aliases(slots)
        made: list[Patch | View] = []
        for name, entry in paired.items():
            try:
                made += () if name in tied else self._fill(name, slots[name], entry)
            except Error as error:
                raise error._at(tensor=name) from None
        draft.entries = {
            name: Entry(entry.source_name, entry.leaf, slots[name], slots[name].dtype)
            for name, entry in paired.items()
        }
        patches = [each for each in made if isinstance(each, Patch)]
        return [*patches, *patch_views(each for each in made if isinstance(each, View))]

    def _fill(self, name: str, old: Tensor, entry: Entry) -> Iterable[Patch | View]:
        values = entry.tensor._dense()
        if fault := values._fault():
            raise values._blame(fault)
        if not old.encoding and old._dense() is old:
            return self._format.replace(name, old, self._round(name, values, old, entry))
        if is_rounded_from(values, unrounded(old)._dense()):
            self._draft.report("kept", name, "its values have not changed", "unchanged")
            return ()
        self._draft.report("encoded", name, f"{entry.dtype} became {old.encoding}")
        return self._encode(name, old, values)

    def _round(self, name: str, values: Tensor, old: Tensor, entry: Entry) -> Tensor:
        if entry.dtype is not old.dtype:
            self._draft.report("cast", name, f"{entry.dtype} became {old.dtype}", "template")
        if values.dtype is old.dtype:
            return values
        return self._draft.rounding.round(name, values, old.dtype, "use a template in {}")

    def _encode(self, name: str, old: Tensor, values: Tensor) -> Iterator[Patch | View]:
        yield from self._format.encode(name, old, values)
