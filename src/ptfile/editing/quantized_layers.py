"""Refuses edits that part a layer's codes from its scales, after which they pass for weights."""

from __future__ import annotations

from ptfile.editing.draft import Draft
from ptfile.losses import Loss
from ptfile.text import quoted
from ptfile.wording import option


def check_quantized_layers(draft: Draft) -> None:
    """Require that codes which stay are filtered, transposed and renamed as their other parts are.

    `load` writes no model, and gives whichever stored tensors it is asked for.
    """
    source = draft.context.source
    if source is None or source._decoding or not (draft.is_edited and draft.context.target):
        return
    entries = draft.entries
    if not any(entry.role.kind == "quantizer" for entry in entries.values()):
        return
    new_names = {entry.source_name: name for name, entry in entries.items()}
    if not (draft.excluded or draft.transposed or any(a != b for a, b in new_names.items())):
        return
    from ptfile.models.quantization import find_quantization
    from ptfile.models.quantization.parts import IDLE_SCALES, split_name

    def lies_beside(part: str, codes: str) -> bool:
        return part.startswith(split_name(codes)[0])

    def describe_fate(part: str, codes: str) -> str:
        if part in excluded:
            return "left out"
        if part not in new_names:  # a map has made it part of another tensor
            return ""
        new_part, new_codes = new_names[part], new_names[codes]
        if source[part].size > 1 and (new_part in transposed) != (new_codes in transposed):
            return "transposed alone" if new_part in transposed else "left untransposed"
        is_moved = lies_beside(part, codes) and not lies_beside(new_part, new_codes)
        return "in another layer" if is_moved else ""

    excluded, transposed = set(draft.excluded), set(draft.transposed)
    found = find_quantization(source)
    for codes, *others in (layer.parts for layer in found.layers.values()) if found else ():
        if codes not in new_names or entries[new_names[codes]].role.kind != "quantizer":
            continue
        for part in (name for name in others if split_name(name)[1] not in IDLE_SCALES):
            if fate := describe_fate(part, codes):
                problem = f"{quoted(codes)} is quantized, and its {quoted(part)} would be {fate}"
                advice = f"decode it with {option('densify', True)}"
                draft.context.accepted.require(Loss("incomplete", problem, advice))
                return
