"""Rounds or encodes a draft's values as a template stores them, and lists the patches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from ptfile.dtypes import DType
from ptfile.editing.draft import Draft, Entry
from ptfile.editing.like.pairing import keep_stale, pair
from ptfile.errors import Error
from ptfile.losses import Loss
from ptfile.models.dense import find_decoding
from ptfile.models.quantization.schemes.comfyui import MARKER
from ptfile.models.quantization.settings import Described, read_settings
from ptfile.tensors.base import Tensor
from ptfile.tensors.comparing import is_cast_of, same_values
from ptfile.tensors.rounded import unrounded
from ptfile.tensors.ties import aliases
from ptfile.text import counted, quoted
from ptfile.writing.templates.base import TemplateFormat
from ptfile.writing.templates.patches import Patch, View, patch_views


class Filler:
    """One draft at work on one template. Afterwards the draft's entries are the output's."""

    def __init__(self, draft: Draft, format: TemplateFormat) -> None:
        self._draft, self._format, self._template = draft, format, format.template
        self._decoding = find_decoding(self._template)

    @cached_property
    def _described(self) -> Described:
        return read_settings(self._template)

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
        made += self._renew_activation_scales(paired, slots)
        self._keep_unnamed()
        draft.entries = {
            name: Entry(paired[name].source_name, paired[name].leaf, slot, slot.dtype)
            for name, slot in slots.items()
            if name in paired
        }
        patches = [each for each in made if isinstance(each, Patch)]
        return [*patches, *patch_views(each for each in made if isinstance(each, View))]

    def _keep_unnamed(self) -> None:
        """Keep what is no weight, such as a Keras layer's vocabulary, unless the source's differs."""
        context = self._draft.context
        own = dict(context.opened._unnamed()) if context.opened is not None else {}
        for name, old in self._template._unnamed():
            if name in own and not same_values(own[name], old):
                problem = f"the source and the template differ in {quoted(name)}, which is kept"
                context.accepted.require(
                    Loss("mismatch", problem, "use a template that has the source's")
                )
            self._draft.report("kept", name, "it is no part of the model's state", "unnamed")

    def _fill(self, name: str, old: Tensor, entry: Entry) -> Iterable[Patch | View]:
        values = entry.tensor._dense()
        if fault := values._fault():
            raise values._blame(fault)
        if not old.encoding and old._dense() is old:
            if entry.dtype is not old.dtype:
                self._draft.report("cast", name, f"{entry.dtype} became {old.dtype}", "template")
            return self._format.replace(name, old, self._round(name, values, old.dtype))
        from ptfile.models.quantization.originals import is_original  # which needs NumPy

        if (
            is_cast_of(values, unrounded(old)._dense())
            or is_original(values, old)
            or self._format.is_original(old, values)
        ):
            self._draft.report("kept", name, "its values have not changed", "unchanged")
            return ()
        self._draft.report("encoded", name, f"{entry.dtype} became {old.encoding}")
        return self._encode(name, old, values)

    def _round(self, name: str, values: Tensor, dtype: DType) -> Tensor:
        if values.dtype is dtype:
            return values
        return self._draft.rounding.round(name, values, dtype, "use a template in {}")

    def _encode(self, name: str, old: Tensor, values: Tensor) -> Iterator[Patch | View]:
        from ptfile.models.quantization.encoding import encode

        scheme = ", ".join(self._decoding.schemes)
        parts = encode(old, values, scheme, self._described.settings) if scheme else None
        if parts is None:
            yield from self._format.encode(name, old, values)
        for part, new in parts or ():
            yield from self._format.replace(name, part, self._round(name, new, part.dtype))

    def _renew_activation_scales(
        self, paired: Mapping[str, Entry], slots: Mapping[str, Tensor]
    ) -> Iterator[Patch | View]:
        """Take the scales that a quantized source has measured. The template's fit its old weights."""
        source, stale = self._draft.context.source, []
        measured = source._decoding.dropped if source and source._decoding else {}
        for name, old in self._decoding.dropped.items():
            if name.endswith(MARKER):
                continue
            new = measured.get(name, old)
            if new.shape == old.shape and not same_values(new, old):
                yield from self._format.replace(name, old, self._round(name, new, old.dtype))
            elif not (old.numpy() == (0 if name.endswith("zero_point") else 1)).all():
                stale.append(name)
        plain = (name for name in paired if not slots[name].encoding)
        if stale and (
            any(change.kind == "encoded" for change in self._draft.changes)
            or not all(is_cast_of(slots[name], paired[name].tensor._dense()) for name in plain)
        ):
            keep_stale(self._draft, stale)
