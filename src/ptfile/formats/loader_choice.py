"""Which of a model folder's files of weights its loader takes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from ptfile.errors import CorruptError
from ptfile.formats import table
from ptfile.formats.open_files import OpenFiles
from ptfile.formats.table import ADAPTER_CONFIG, CONFIG, INDEX, OWN_WEIGHTS
from ptfile.sources.folders import Directory, Folder, inside
from ptfile.text import quoted

LARGEST_CONFIG = 16 << 20
_NAMED_WEIGHTS, _DIFFUSERS_KEYS = "transformers_weights", ("_class_name", "_diffusers_version")
_USUAL = table.BY_NAME["huggingface"].defaults
_DIFFUSION = [name for name in _USUAL if name.startswith("diffusion_")]
_ADAPTERS = [name for name in _USUAL if name.startswith("adapter_")]


def choose_weights(folder: Folder) -> str:
    """Name the file or index from which a loader takes the folder's model. Empty if there is none."""
    return next(filter(folder.has, _list_candidates(folder)), "")


def _list_candidates(folder: Folder) -> Iterator[str]:
    """Yield names in the loader's order. Each may cost a request, so the later ones come late."""
    config = _read_config(folder) if _may_offer_choice(folder) else {}
    if isinstance(named := config.get(_NAMED_WEIGHTS), str):
        if not folder.has(inside(named, folder.name)):
            raise CorruptError(
                f"its {CONFIG} names {quoted(named)} as its {_NAMED_WEIGHTS}, which is missing",
                advice="copy or download that file, or give other weights by their path",
                file=folder.name,
            )
        yield named.removeprefix("./")
    if any(key in config for key in _DIFFUSERS_KEYS):
        yield from _DIFFUSION
    elif not folder.has(CONFIG) and folder.has(ADAPTER_CONFIG):
        yield from _ADAPTERS
    yield from _USUAL
    yield from (name for name, own_config in OWN_WEIGHTS.items() if folder.has(own_config))


def _may_offer_choice(folder: Folder) -> bool:
    """Whether the config is worth reading. A store's listing can spare that request."""
    if isinstance(folder, Directory) or not (names := folder.files()):
        return True
    wholes = (n for n in names if n.endswith((".safetensors", INDEX)) or n in _USUAL)
    return sum("-of-" not in name for name in wholes) > 1


def _read_config(folder: Folder) -> dict[str, Any]:
    """Read the config if it has a say. A local one does not become a file of the checkpoint."""
    with closing(OpenFiles(None, None)) as held, suppress(PermissionError):
        view = held.view_of(folder) if isinstance(folder, Directory) else folder
        record = view.record(CONFIG) if view.has(CONFIG) else None
        data = record.as_source().peek(0, LARGEST_CONFIG) if record else b""
        if any(key.encode() in data for key in (_NAMED_WEIGHTS, *_DIFFUSERS_KEYS)):
            import json

            with suppress(ValueError, RecursionError):
                return config if isinstance(config := json.loads(data), dict) else {}
    return {}
