"""A PEFT adapter's files, as what each of its tensors does to which layer."""

from __future__ import annotations

import re
from typing import NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.editing.adapters.methods import LORA, parse_key
from ptfile.editing.adapters.methods.lora import LowRank
from ptfile.editing.adapters.methods.update import Update
from ptfile.editing.adapters.names import is_about_vocabulary
from ptfile.editing.adapters.settings import CONFIG, AdapterConfig
from ptfile.errors import CorruptError, UnsupportedError, UsageError
from ptfile.formats.documents import parse_json
from ptfile.tensors.base import Tensor
from ptfile.text import listing, quoted

_ORIGINAL = re.compile(r"\.(base_layer|original_module)(?=\.)")
_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")


class Adapter(NamedTuple):
    settings: AdapterConfig
    updates: dict[str, Update]  # by module
    originals: dict[str, Tensor]  # new values for the base's own tensors, and all tied to them
    copies: dict[str, Tensor]  # of `modules_to_save`, which are tied to nothing


def read_adapter(checkpoint: Checkpoint) -> Adapter:
    settings = AdapterConfig(_config_of(checkpoint))
    adapter = Adapter(settings, {}, {}, {})
    pieces: dict[str, dict[str, Tensor]] = {}
    unknown = []
    for key, tensor in checkpoint.items():
        spelled = key.removeprefix("base_model.model.")
        name = _COPY.sub("", _ORIGINAL.sub("", spelled))
        if (piece := parse_key(name)) and piece.method is LORA:
            if pieces.setdefault(piece.layer, {}).setdefault(piece.role, tensor) is not tensor:
                unknown.append(key)
        elif ".lora_" in name:
            unknown.append(key)
        elif settings.saves(name) and not _ORIGINAL.search(spelled):
            stays_tied = settings.keeps_ties and is_about_vocabulary(name)
            (adapter.originals if stays_tied else adapter.copies)[name] = tensor
        elif is_about_vocabulary(name) or (settings.trains_biases and name.endswith("bias")):
            adapter.originals[name] = tensor
        else:
            unknown.append(key)
    if unknown:
        raise UnsupportedError(
            f"neither LoRA nor its {CONFIG} explains {listing(unknown)}; merge it with PEFT"
        )
    if not pieces:
        raise UsageError("it holds no lora_A or lora_B tensor, so it is no LoRA adapter")
    adapter.updates.update({name: _update(name, held, settings) for name, held in pieces.items()})
    return adapter


def _config_of(checkpoint: Checkpoint) -> dict[str, object]:
    folder = checkpoint._folder()
    record = folder.record(CONFIG) if folder else None
    if record is None:
        raise UsageError(f"it has no {CONFIG} beside it, without which its scale is not known")
    config = parse_json(record, checkpoint._opener)
    if not isinstance(config, dict):
        raise record.blame(CorruptError("it is no JSON object"))
    return config


def _update(module: str, pieces: dict[str, Tensor], settings: AdapterConfig) -> Update:
    is_embedding = "embedding_A" in pieces or "embedding_B" in pieces
    factors = ["embedding_A", "embedding_B"] if is_embedding else ["A", "B"]
    due = {*factors}
    if settings.is_dora:
        due.add("magnitude_vector")
    if settings.has_lora_bias:
        due.add("B.bias")
    if odd := sorted(due ^ pieces.keys()):
        how = "lacks" if odd[0] in due else f"has, though its {CONFIG} does not call for it,"
        raise UnsupportedError(f"it {how} {quoted(f'{module}.lora_{odd[0]}')}")
    (down, up), (rank, scale) = (pieces[f] for f in factors), settings.rank_and_scale(module)
    if down.ndim < 2 or down.shape[0] != rank or up.shape[1:] != (rank, *[1] * (down.ndim - 2)):
        raise UnsupportedError(
            f"the factors of {quoted(module)} are {list(down.shape)} and {list(up.shape)}, which "
            f"are not of the rank {rank} that its {CONFIG} gives, or are a grouped convolution's"
        )
    magnitude, bias = pieces.get("magnitude_vector"), pieces.get("B.bias")
    if any(vector and vector.size != len(up) for vector in (magnitude, bias)):
        raise CorruptError(f"the magnitude or bias of {quoted(module)} does not fit its outputs")
    return LowRank(down, up, scale=scale, is_embedding=is_embedding, magnitude=magnitude, bias=bias)
