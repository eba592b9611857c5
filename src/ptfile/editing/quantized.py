"""Refuses arithmetic on a quantized model's stored tensors."""

from __future__ import annotations

from ptfile.editing.draft import Draft
from ptfile.editing.roles import IN_PACKED_PARAMETER, IN_SUBCLASS
from ptfile.errors import UnsupportedError
from ptfile.text import listing


def refuse_quantized(draft: Draft, done: str) -> None:
    """Refuse a draft with codes or scales: arithmetic on those gives a model that is nonsense."""
    schemes = {
        name: entry.role.owner or entry.dtype.name
        for name, entry in draft.entries.items()
        if entry.role.kind == "quantizer" or entry.dtype.kind == "p"
        if entry.role not in (IN_SUBCLASS, IN_PACKED_PARAMETER)
    }
    if schemes:
        raise UnsupportedError(
            f"it is quantized ({next(iter(schemes.values()))}: {listing(list(schemes), 3)}), and "
            f"such weights cannot be {done}; use the model as it was before quantizing",
            file=draft.context.file,
        )
