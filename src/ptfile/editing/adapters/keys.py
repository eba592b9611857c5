"""The steps that PEFT and the wrappers of training put into the names of a model's tensors."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ptfile.errors import UsageError
from ptfile.tensors.base import Tensor
from ptfile.text import listing
from ptfile.wording import option

ORIGINAL = re.compile(r"\.(base_layer|original_module)(?![^.])")
COPY = re.compile(r"\.modules_to_save(?=\.)")
_INNER_STEP = re.compile(rf"{ORIGINAL.pattern}|{COPY.pattern}|\.token_adapter(?=\.)")
_TRAINING_STEP = re.compile(r"(?<![^.])_(fsdp_wrapped_module|checkpoint_wrapped_module|orig_mod)\.")
_FRONT = "base_model.model."
_ADAPTER_NAME = re.compile(r"\.lora_(?:embedding_)?A\.(?!weight$)([^.]+)")
_HOLDERS = r"lora_(?:embedding_)?[AB]|lora_magnitude_vector|modules_to_save|trainable_tokens_delta"


def simplify_names(names: Mapping[str, object]) -> dict[str, str]:
    """Give each name of a model's `state_dict()` as PEFT would save it, less `base_model.model`."""
    adapters = sorted({found[1] for name in names if (found := _ADAPTER_NAME.search(name))})
    if adapters[1:]:
        raise UsageError(
            f"it holds several adapters ({listing(adapters)})",
            advice="save the one to fold with PEFT's save_pretrained, and fold that into its base",
        )
    own = re.escape(adapters[0] if adapters else "default")
    adapter_name = re.compile(rf"(\.(?:{_HOLDERS}))\.{own}(?![^.])")
    old_names: dict[str, str] = {}
    for name in names:
        key = _TRAINING_STEP.sub("", name).split(_FRONT, 1)[-1]
        if (other := old_names.setdefault(adapter_name.sub(r"\1", key), name)) != name:
            raise UsageError(
                f"it holds the model twice, as in {listing([other, name])}",
                advice=f"first take one of them, in a conversion with {option('key')}",
            )
    return {name: key for key, name in old_names.items()}


def simplify_keys(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensors[name] for name, key in simplify_names(tensors).items()}


def unwrap_name(key: str) -> str:
    """Give the name that a simplified key has in the model without its adapter."""
    return _INNER_STEP.sub("", key)
