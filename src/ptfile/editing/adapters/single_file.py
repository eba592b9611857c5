"""Reads an adapter that is one file with no config, as kohya, LyCORIS and diffusers write it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import isfinite
from typing import Any, NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.editing.adapters.layer_names import PEFT_PREFIX, LayerName, parse_layer
from ptfile.editing.adapters.methods import LORA, MLX, SHARED, Method, Piece, parse_key
from ptfile.editing.adapters.methods.update import Update
from ptfile.editing.adapters.settings import CONFIG, AdapterConfig
from ptfile.errors import CorruptError, Error, UnsupportedError, UsageError
from ptfile.losses import Accepted
from ptfile.models.quantization.parts import parse_object
from ptfile.tensors.base import Tensor
from ptfile.text import listing

METADATA_KEY = "lora_adapter_metadata"  # where diffusers keeps PEFT's config


class Layer(NamedTuple):
    """What an adapter does to a layer's weight, or to its bias."""

    spelled: str  # the layer's name in the file
    name: LayerName
    method: Method
    update: Update
    suffixes: Mapping[str, str]  # of its keys, by their roles

    @property
    def key(self) -> str:
        return self.keys[0]

    @property
    def keys(self) -> list[str]:
        return [self.spelled + suffix for suffix in self.suffixes.values()]


def is_single_file(checkpoint: Checkpoint) -> bool:
    """Whether an adapter stands alone. PEFT's does not, since its scale is in a config."""
    pieces = list(filter(None, map(parse_key, checkpoint)))
    has_alphas = any(f"{piece.layer}.alpha" in checkpoint for piece in pieces if piece.method.build)
    if has_alphas or METADATA_KEY in checkpoint.metadata:
        return True
    if (
        os.path.basename(checkpoint._file).startswith("adapter_model.")
        or any(key.startswith(PEFT_PREFIX) for key in checkpoint)
        or any(piece.method is MLX for piece in pieces)
    ):
        return False
    if any(key.startswith("lora_") for key in checkpoint):  # kohya's, wherever it lies
        return True
    folder = checkpoint._folder()
    return not (folder and folder.record(CONFIG))


def read_configs(metadata: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Read diffusers' configs, by the prefix of the keys that each describes."""
    configs: dict[str, dict[str, Any]] = {}
    for key, value in parse_object(metadata.get(METADATA_KEY, "{}"), f"its {METADATA_KEY}").items():
        part, dot, setting = key.rpartition(".")
        configs.setdefault(part + dot, {})[setting] = value
    return configs


def read_layers(
    tensors: Mapping[str, Tensor], configs: Mapping[str, Any], accepted: Accepted
) -> list[Layer]:
    """Group an adapter's tensors by layer, and work out each update. All must be explained."""
    groups: dict[str, list[tuple[Piece, Tensor]]] = {}
    if unknown := [key for key in tensors if not parse_key(key)]:
        if len(unknown) == len(tensors):
            raise UsageError(f"it is no adapter: no known method explains {listing(unknown)}")
        raise UnsupportedError(
            f"no known adapter method explains {listing(unknown)}",
            advice="fold it with the program that trained it",
        )
    for key, tensor in tensors.items():
        if piece := parse_key(key):
            groups.setdefault(piece.layer, []).append((piece, tensor))
    if not groups:
        raise UsageError("it is no adapter: it holds no tensor")
    settings = {prefix: AdapterConfig(config, accepted) for prefix, config in configs.items()}
    layers: list[Layer] = []
    for spelled, pieces in groups.items():
        try:
            layers += _read_layer(spelled, pieces, settings)
        except Error as error:
            raise error._at(tensor=spelled) from None
    return layers


def _read_layer(
    spelled: str, pieces: list[tuple[Piece, Tensor]], configs: Mapping[str, AdapterConfig]
) -> Iterator[Layer]:
    shared = {piece.role: tensor for piece, tensor in pieces if piece.method is SHARED}
    methods = {piece.method.name: piece.method for piece, _ in pieces if piece.method is not SHARED}
    if not methods:
        raise CorruptError(f"it has only {listing(list(shared))}, and no update")
    for method in methods.values():
        if method.build is None:
            problem = f"it uses {method.name}, which ptfile cannot follow"
            raise UnsupportedError(problem, advice="fold it with the program that trained it")
    if len([method for method in methods.values() if method.target == "weight"]) > 1:
        raise UnsupportedError(f"it has several updates for one weight: {listing(list(methods))}")
    for method in methods.values():
        own = [(piece, tensor) for piece, tensor in pieces if piece.method is method]
        suffixes = {piece.role: piece.suffix for piece, _ in own}
        if len(suffixes) < len(own):
            raise CorruptError("it has one tensor under two spellings")
        if any(tensor.dtype.kind != "f" or not tensor.size for _, tensor in own):
            raise UnsupportedError("its update is empty, or not of floating numbers")
        assert method.build is not None
        update, rank = method.build({piece.role: tensor for piece, tensor in own})
        name = parse_layer(spelled, own[0][0].suffix)
        if rank is not None:
            config = configs.get(name.prefix, configs.get("")) if method is LORA else None
            update = replace(update, scale=_find_scale(name, rank, shared.get("alpha"), config))
        if "dora_scale" in shared and method.target == "weight":
            update = _add_norms(update, shared["dora_scale"])
        yield Layer(spelled, name, method, update, suffixes)


def _find_scale(
    name: LayerName, rank: int, alpha: Tensor | None, config: AdapterConfig | None
) -> float:
    if alpha is not None:
        value = float(alpha.numpy().item().real) if alpha.size == 1 else 0
        if not (value and isfinite(value)):  # kohya reads 0 as the rank, and ComfyUI as 0
            raise CorruptError("its alpha is not one finite number other than 0")
        return value / rank
    if config is None:
        return 1
    due, scale = config.rank_and_scale(name.path)
    if due != rank:
        raise CorruptError(f"its rank is {rank}, and its config gives {due}")
    return scale


def _add_norms(update: Update, norms: Tensor) -> Update:
    """LyCORIS's DoRA keeps the norms of rows as [out, 1], and those of columns as [1, in]."""
    axes = [axis for axis in (0, 1) if norms.ndim > 1 and norms.shape[axis] == norms.size]
    if not axes or update.magnitude is not None:
        raise UnsupportedError(
            f"its dora_scale of the shape {list(norms.shape)} is neither of rows nor of columns"
        )
    return replace(update, magnitude=norms, magnitude_axis=axes[0])
