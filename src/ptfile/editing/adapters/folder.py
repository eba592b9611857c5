"""An adapter's folder: which file is the adapter, and what else was saved with it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

from ptfile.checkpoint import Checkpoint
from ptfile.editing.adapters.keys import simplify_keys, unwrap_name
from ptfile.editing.adapters.methods import parse_key
from ptfile.editing.draft import Draft, EditContext
from ptfile.editing.options import Options
from ptfile.errors import UsageError
from ptfile.formats import sniffing
from ptfile.formats.opener import Opener
from ptfile.models.config import parsed
from ptfile.models.folders import ADAPTER_CONFIG, CONFIG, stem_of
from ptfile.models.shards import is_named_as_model
from ptfile.models.trained_files import EXTRA_WEIGHTS
from ptfile.opening.inputs import opened
from ptfile.sources import places
from ptfile.sources.locations import child, display_name
from ptfile.tensors.base import Tensor
from ptfile.wording import option

_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
_USUAL_EXTRAS = ("non_lora_trainables.bin", "non_lora_state_dict.bin", "trainable_params.bin")


def open_adapter(path: Any, options: Options, context: EditContext) -> Checkpoint:
    """Open an adapter until the call ends. In a folder that also holds a model, it is not that."""
    location = os.fspath(path)
    if os.path.isdir(location) or sniffing.by_name(display_name(location)) == "other":
        opener = Opener(None, options["limits"], options["storage_options"])
        with closing(opener.open_files) as open_files:
            around = open_files.folder_around(child(location, ADAPTER_CONFIG))
            if around and (name := next(filter(around[0].has, _ADAPTER_FILES), None)):
                location = child(location, name)
    return _open(location, options, context)


def _open(location: str, options: Options, context: EditContext) -> Checkpoint:
    files = opened(
        location,
        limits=options["limits"],
        storage_options=options["storage_options"],
        is_expected=lambda name: bool(stem_of(name) or EXTRA_WEIGHTS.fullmatch(name)),
    )
    return context.held.enter_context(files)._checked()


def read_extra_tensors(
    adapter: Checkpoint, options: Options, context: EditContext
) -> dict[str, Tensor]:
    """Read the tensors that were trained whole, and saved in a file beside the adapter."""
    folder, tensors = adapter._folder(), dict[str, Tensor]()
    if folder is None:
        return tensors
    names = filter(EXTRA_WEIGHTS.fullmatch, folder.top_files() or filter(folder.has, _USUAL_EXTRAS))
    for name in sorted(names):
        extra = simplify_keys(_open(child(folder.name, name), options, context))
        tensors |= {unwrap_name(key): tensor for key, tensor in extra.items()}
    return tensors


def read_trained_config(adapter: Checkpoint) -> Mapping[str, Any]:
    """Read the model's config, which some trainers save beside the adapter."""
    folder = adapter._folder()
    record = folder.record(CONFIG) if folder else None
    return parsed(record, adapter._opener) if record else {}


def refuse_swapped(adapter: Checkpoint, draft: Draft) -> None:
    """Refuse a model that is given as the adapter, where the source is an adapter."""
    folder = adapter._folder()
    if not _has_update(draft.entries) or _has_update(simplify_keys(adapter)):
        return
    if not (folder and folder.has(ADAPTER_CONFIG)):
        raise UsageError(
            f"it is an adapter, and {adapter._file} is none, so the two look swapped",
            advice=f"give the model as the source, and the adapter as {option('lora')}",
            file=draft.context.file,
        )


def _has_update(keys: Iterable[str]) -> bool:
    return any(piece and piece.role != "alpha" for piece in map(parse_key, keys))


def refuse_target_beside_adapter(context: EditContext) -> None:
    """Refuse one file of weights to which transformers would apply an adapter again."""
    target = context.target
    if (
        target is None
        or target.folder is not None
        or not isinstance(target.target, str | os.PathLike)
    ):
        return
    path = os.fspath(target.target)
    name = os.path.basename(path)
    config = path.removesuffix(name) + ADAPTER_CONFIG
    if is_named_as_model(name) and places.exists(config, target.storage_options):
        raise UsageError(
            f"an {ADAPTER_CONFIG} lies beside it, so loaders would add an adapter to it again",
            advice="write it to another folder",
            file=display_name(path),
        )
