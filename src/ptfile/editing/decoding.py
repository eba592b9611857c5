"""Decodes a quantized source before it is drafted, so that every edit sees the dense model."""

from __future__ import annotations

from dataclasses import replace

from ptfile.editing.draft import Draft, EditContext
from ptfile.editing.options import Options
from ptfile.models.config import REMOVED, dtype_in, dtype_keys
from ptfile.models.dense import Decoding, decode, find_decoding, guess_dense_name
from ptfile.tensors.rounded import unrounded


def decode_source(context: EditContext, options: Options) -> Decoding | None:
    """Decode the source if the call needs its weights. An adapter may leave them all alone."""
    source = context.source
    assert source is not None
    if any(map(options.is_given, ("densify", "is_merged", "like"))) or source._decoding:
        return decode(source)
    decoding = find_decoding(source)
    if not (decoding.weights or decoding.unknown):
        return None
    from ptfile.editing.adapters.folding import list_adapted

    dense = Draft(decoding.apply_to(source), replace(context, source=None), is_edited=False)
    quantized = {name for name, _ in decoding.weights.values()}
    quantized.update(decoding.unknown, map(guess_dense_name, decoding.unknown))
    return None if quantized.isdisjoint(list_adapted(options, dense)) else decode(source, decoding)


def follow_decoding(draft: Draft, decoding: Decoding, options: Options) -> None:
    """Start from unrounded values, and take out all that says that the model is quantized."""
    decoding.require_understood(draft.filters.passes)
    if draft.is_edited:
        for entry in draft.entries.values():
            entry.tensor = unrounded(entry.tensor)
    for name in filter(draft.filters.passes, decoding.dropped):
        draft.report("quantizer", name, "left out: a dense model has no use for it")
    for found in decoding.found:
        for key in found.metadata_keys:
            draft.metadata.pop(key, None)
        draft.config_changes |= dict.fromkeys(found.config_keys, REMOVED)
        draft.is_dequantized = True
    if decoding.weights and not (options["dtype"] or dtype_in(draft.context.config)):
        _, weight = next(iter(decoding.weights.values()))
        draft.config_changes |= dtype_keys(draft.context.config, weight.dtype.name)
