"""Refuses arithmetic on a quantized model's stored tensors."""

from __future__ import annotations

from ptfile.editing.draft import Draft
from ptfile.errors import UnsupportedError
from ptfile.models.config import quantization_method
from ptfile.text import listing
from ptfile.trees.quantizers import quantizer_tensors


def refuse_quantized(draft: Draft, done: str) -> None:
    """Refuse a draft with codes or scales: arithmetic on those gives a model that is nonsense."""
    tensors = draft.tensors()
    schemes = quantizer_tensors(tensors, quantization_method(draft.context.config))
    schemes |= {name: t.dtype.name for name, t in tensors.items() if t.dtype.kind == "p"}
    if schemes:
        raise UnsupportedError(
            f"it is quantized ({next(iter(schemes.values()))}: {listing(list(schemes), 3)}), and "
            f"such weights cannot be {done}; use the model as it was before quantizing",
            file=draft.context.file,
        )
