"""Finds the weights that a target folder already has, and those that would spoil a new model."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable

from ptfile.formats.survey import SHARD
from ptfile.formats.table import DEFAULT_FILES, MODEL_FILES
from ptfile.models.folders import stem_of
from ptfile.sources.locations import StorageOptions, child
from ptfile.sources.places import exists, names_in, small_file

_INDEX = ".index.json"
_LARGEST_INDEX = 64 << 20
_ADAPTERS = tuple(name for name in MODEL_FILES if name.startswith("adapter_"))


def is_model_file(name: str) -> bool:
    """Whether a file of this name in a folder has a say in what loaders find there."""
    return name in DEFAULT_FILES or is_shard(name)


def is_shard(name: str) -> bool:
    return not name.startswith(".") and bool(re.fullmatch(SHARD, name))


def name_whole(name: str) -> str:
    """Return the name that a shard's set, or an index's, would have as one file."""
    found = re.fullmatch(SHARD, name)
    return (
        found[1][:-1] + "".join(found[2].partition(".")[1:]) if found else name.removesuffix(_INDEX)
    )


def files_in(folder: str, options: StorageOptions) -> list[str]:
    """List the files directly in a folder, or if that is forbidden, those that loaders find."""
    if (listed := names_in(folder, options)) is not None:
        return listed

    def present(names: Iterable[str]) -> list[str]:
        return [name for name in sorted(set(names)) if exists(child(folder, name), options)]

    usual = present(DEFAULT_FILES)
    indexes = [child(folder, name) for name in usual if name.endswith(_INDEX)]
    shards = [name for index in indexes for name in _read_index(index, options)]
    return sorted(usual + present(name for name in shards if not re.search(r"[/\\]", name)))


def find_other_models(present: Iterable[str], file_name: str) -> list[str]:
    """Find the weights that loaders know by name. An export may lie beside any of them."""
    return [name for name in present if stem_of(name)] if file_name in MODEL_FILES else []


def find_rivals(
    folder: str, present: Collection[str], file_name: str, options: StorageOptions
) -> list[str]:
    """Find the files that a loader would take in place of new weights, or together with them.

    `file_name` is the name of the new weights as one file. transformers prefers one file to an
    index, and diffusers an index to one file. Each goes through its own of `MODEL_FILES` in order.
    """
    wholes = {file_name}
    if file_name in MODEL_FILES:
        earlier = MODEL_FILES[: MODEL_FILES.index(file_name)]
        has_own_loader = file_name.startswith(("adapter_", "diffusion_"))
        wholes.update(n for n in earlier if stem_of(n) == stem_of(file_name) or not has_own_loader)
    rivals = {name for name in present if name_whole(name) in wholes}
    for index in [name for name in rivals if name.endswith(_INDEX)]:
        rivals.update(set(present).intersection(_read_index(child(folder, index), options)))
    return sorted(rivals)


def find_additions(present: Iterable[str], file_name: str, *, has_model_type: bool) -> list[str]:
    """Find the files that are no model themselves, and that a loader would add to new weights.

    transformers applies an adapter that it finds, and mlx-lm loads every model*.safetensors.
    """
    if file_name not in MODEL_FILES or file_name in _ADAPTERS:
        return []
    return [
        name
        for name in present
        if name_whole(name) in _ADAPTERS
        or (has_model_type and re.fullmatch(r"model.*\.safetensors(\.index.*)?", name))
    ]


def _read_index(index: str, options: StorageOptions) -> list[str]:
    try:
        mapped = json.loads(small_file(index, options, _LARGEST_INDEX))["weight_map"]
        return list(map(str, mapped.values()))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, PermissionError):
        return []  # a broken index is no reason not to replace it
