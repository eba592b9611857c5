"""Finds a quantizer's settings, in a model's config or in a file of the quantizer's own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.errors import CorruptError, Error
from ptfile.models.config import parsed
from ptfile.models.folders import CONFIG, folder_of, stem_of

CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
# Each file, and the method that it means unless it names one.
SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "",
}
# A wrong value of these gives wrong weights of the right shape.
LAYOUT_KEYS = ("checkpoint_format", "packing_format", "version")


class Described(NamedTuple):
    """What the files beside a checkpoint say of it."""

    method: str | None = None
    settings: Mapping[str, Any] = {}
    config: Mapping[str, Any] = {}
    config_keys: tuple[str, ...] = ()
    is_model: bool = False  # the checkpoint is the one that a loader would take from the folder
    error: Error | None = None  # why one of the files cannot be read


def read_settings(checkpoint: Checkpoint) -> Described:
    """Read the config, and the quantizer's own file. The config's settings go first."""
    try:
        if (model := folder_of(checkpoint)) is None:
            return Described()
        files = {
            name: parsed(record, checkpoint._opener)
            for name in (CONFIG, *SIDE_FILES)
            if (record := model.folder.record(name))
        }
    except Error as error:
        return Described(error=error)
    except OSError as error:
        return Described(error=CorruptError(f"its config cannot be read: {error}"))
    config = files.pop(CONFIG, {})
    entries = _find_entries(config)
    settings = next(iter(entries.values()), {})
    if _name_method(entries.get("quantization", {})) == "mlx":
        settings = entries["quantization"]  # mlx-lm reads this, and writes the other for the Hub
    method = _name_method(settings) if entries else None
    for name, content in files.items():
        inner = content.get("quantization")
        own = inner if isinstance(inner, dict) else content
        own_method = str(own.get("quant_method") or SIDE_FILES[name]).lower()
        if own_method and own and (not method or method == own_method):
            for key in LAYOUT_KEYS:
                if len({str(each[key]).lower() for each in (own, settings) if each.get(key)}) > 1:
                    problem = f"{name} and its config differ in {key}"
                    return Described(error=CorruptError(problem, advice="correct one of them"))
            method, settings = own_method, {**own, **settings}
    is_model = not model.weights or stem_of(model.weights) not in ("", "adapter_model")
    return Described(method, settings, config, tuple(entries), is_model)


def _find_entries(config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Find the objects that hold a quantizer's settings, by their dotted keys."""
    towers = {f"{k}.": v for k, v in config.items() if isinstance(v, dict) and "." not in k}
    return {
        prefix + key: entry
        for prefix, holder in {"": config, **towers}.items()
        for key in CONFIG_KEYS
        if prefix[:-1] not in CONFIG_KEYS and isinstance(entry := holder.get(key), dict) and entry
        if key == "quantization_config" or _name_method(entry)
    }


def _name_method(settings: Mapping[str, Any]) -> str:
    """Name the quantizer. Some leave out `quant_method`, and are known by their other keys."""
    if method := settings.get("quant_method"):
        return str(method).lower()
    if "quant_algo" in settings:
        return "modelopt"
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if "bits" in settings and "group_size" in settings:
        return "gptq" if "desc_act" in settings else "mlx"
    return ""
