"""Reads a PEFT adapter: what each of its tensors does, and to which layer."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.editing.adapters import mlx
from ptfile.editing.adapters.keys import COPY, ORIGINAL, simplify_keys, unwrap_name
from ptfile.editing.adapters.methods import LORA, parse_key
from ptfile.editing.adapters.methods.lora import LowRank
from ptfile.editing.adapters.methods.update import Update
from ptfile.editing.adapters.names import is_about_vocabulary
from ptfile.editing.adapters.settings import CONFIG, AdapterConfig
from ptfile.errors import CorruptError, UnsupportedError, UsageError
from ptfile.formats.documents import parse_json
from ptfile.losses import Accepted
from ptfile.tensors.base import Tensor
from ptfile.text import listing, quoted

_TOKENS = ".trainable_tokens_delta"
_FROZEN_PARAMETER = re.compile(r"\.base_layer\.(?!weight$|bias$)\w+$")


class Factors(NamedTuple):
    """LoRA's two tensors for one of `target_parameters`, which may be a stack of experts."""

    down: Tensor
    up: Tensor


class Adapter(NamedTuple):
    settings: AdapterConfig
    updates: dict[str, Update]  # by module
    parameters: dict[str, list[Factors]]  # by module, in the order of the module's parameters
    tokens: dict[str, Tensor]  # the trained rows of an embedding, by module
    originals: dict[str, Tensor]  # new values for the base's own tensors, and all tied to them
    copies: dict[str, Tensor]  # of `modules_to_save`, which are tied to nothing
    is_whole: bool = False  # whether `originals` are all of the model


def read_adapter(checkpoint: Checkpoint, accepted: Accepted | None = None) -> Adapter:
    """Sort an adapter's tensors by what they do, and refuse one that nothing explains."""
    config, tensors = read_adapter_config(checkpoint), simplify_keys(checkpoint)
    if mlx.is_config(config):
        config, tensors = mlx.translate(config, tensors)
    elif config.get("peft_type") == "TRAINABLE_TOKENS":  # which is a LoRA's tokens, and no more
        config = {"trainable_token_indices": config.get("token_indices")}
    settings = AdapterConfig(config, accepted)
    pieces: dict[str, dict[str, Tensor]] = {}
    rest = {}
    for key, tensor in tensors.items():
        if not ((piece := parse_key(key)) and piece.method is LORA):
            rest[key] = tensor
        elif pieces.setdefault(piece.layer, {}).setdefault(piece.role, tensor) is not tensor:
            raise _describe_unknown([key])
    if not (pieces or any(key.endswith(_TOKENS) for key in rest)):
        raise UsageError("it holds no lora_A or lora_B tensor, so it is no LoRA adapter")
    adapter = Adapter(settings, {}, {}, {}, {}, {}, _is_whole(pieces, rest))
    # Each targeted parameter wraps its module once more, so the first has the longest name.
    for layer in sorted(pieces, key=lambda layer: -layer.count(".base_layer")):
        module, held = unwrap_name(layer), pieces[layer]
        _require_roles(module, held, settings)
        if "A" in held and settings.list_parameters(module):
            adapter.parameters.setdefault(module, []).append(Factors(held["A"], held["B"]))
        elif module in adapter.updates:
            raise _describe_unknown([f"{layer}.lora_A"])
        else:
            adapter.updates[module] = _make_update(module, held, settings)
    _sort_whole_tensors(rest, adapter)
    return adapter


def read_adapter_config(checkpoint: Checkpoint) -> dict[str, object]:
    folder = checkpoint._folder()
    record = folder.record(CONFIG) if folder else None
    if record is None:
        raise UsageError(f"it has no {CONFIG} beside it, without which its scale is not known")
    config = parse_json(record, checkpoint._opener)
    if not isinstance(config, dict):
        raise record.blame(CorruptError("it is no JSON object"))
    return config


def _is_whole(pieces: Mapping[str, object], rest: Mapping[str, Tensor]) -> bool:
    """Tell whether the frozen weights were saved too. PEFT itself saves only an embedding's."""
    weights = {unwrap_name(key) for key in rest if not is_about_vocabulary(unwrap_name(key))}
    has_weights = any(f"{unwrap_name(layer)}.weight" in weights for layer in pieces)
    return has_weights or any(map(_FROZEN_PARAMETER.search, rest))


def _sort_whole_tensors(tensors: Mapping[str, Tensor], adapter: Adapter) -> None:
    settings, unknown = adapter.settings, []
    for key, tensor in tensors.items():
        name = unwrap_name(key)
        is_trained_bias = settings.trains_biases and name.endswith("bias")
        if ".lora_" in name:
            unknown.append(key)
        elif name.endswith(_TOKENS):
            adapter.tokens[name.removesuffix(_TOKENS)] = tensor
        elif COPY.search(key) or (settings.saves(name) and not ORIGINAL.search(key)):
            adapter.copies[name] = tensor
        elif ".original_module." in key and not is_about_vocabulary(name):
            continue  # the frozen twin of a copy, which nothing else is tied to
        elif adapter.is_whole or is_about_vocabulary(name) or is_trained_bias:
            adapter.originals[name] = tensor
        elif not settings.saves(name):
            unknown.append(key)
    if unknown:
        raise _describe_unknown(unknown)


def _describe_unknown(keys: list[str]) -> UnsupportedError:
    problem = f"neither LoRA nor its {CONFIG} explains {listing(keys)}"
    return UnsupportedError(problem, advice="merge it with the program that trained it")


def _is_embedding(pieces: Mapping[str, Tensor]) -> bool:
    return "embedding_A" in pieces or "embedding_B" in pieces


def _require_roles(module: str, pieces: Mapping[str, Tensor], settings: AdapterConfig) -> None:
    """Refuse a layer that has other tensors than the settings call for."""
    due = {"embedding_A", "embedding_B"} if _is_embedding(pieces) else {"A", "B"}
    if settings.is_dora:
        due.add("magnitude_vector")
    if settings.has_lora_bias:
        due.add("B.bias")
    if odd := sorted(due ^ pieces.keys()):
        how = "lacks" if odd[0] in due else f"has, though its {CONFIG} does not call for it,"
        raise UnsupportedError(f"it {how} {quoted(f'{module}.lora_{odd[0]}')}")
    if not all(tensor.size for tensor in pieces.values()):
        raise UnsupportedError(
            f"the factors of {quoted(module)} are empty, as ZeRO stage 3 and FSDP leave them "
            "when they are saved without being gathered",
            advice="fold the whole checkpoint of that step, or save the adapter again",
        )


def _make_update(module: str, pieces: Mapping[str, Tensor], settings: AdapterConfig) -> Update:
    is_embedding = _is_embedding(pieces)
    down, up = (pieces[f"embedding_{side}" if is_embedding else side] for side in "AB")
    rank, scale = settings.rank_and_scale(module)
    if down.ndim < 2 or down.shape[0] != rank or up.shape[1:] != (rank, *[1] * (down.ndim - 2)):
        raise UnsupportedError(
            f"the factors of {quoted(module)} are {list(down.shape)} and {list(up.shape)}, which "
            f"are not of the rank {rank} that its {CONFIG} gives, or are a grouped convolution's"
        )
    magnitude, bias = pieces.get("magnitude_vector"), pieces.get("B.bias")
    if any(vector and vector.size != len(up) for vector in (magnitude, bias)):
        raise CorruptError(f"the magnitude or bias of {quoted(module)} does not fit its outputs")
    return LowRank(down, up, scale=scale, is_embedding=is_embedding, magnitude=magnitude, bias=bias)
