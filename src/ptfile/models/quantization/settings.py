"""Finds a quantizer's settings, in a model's config or in a file of the quantizer's own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.errors import CorruptError, Error, UnsupportedError
from ptfile.models.config import MISTRAL_CONFIG, QUANTIZER_FILES, QUANTIZER_KEYS, parsed
from ptfile.models.folders import CONFIG, folder_of, stem_of
from ptfile.text import listing

# A wrong value of these gives wrong weights of the right shape.
LAYOUT_KEYS = ("checkpoint_format", "packing_format", "version")
# They list the layers that were spared, which the tensors show too.
SPARING_KEYS = ("ignore", "modules_to_not_convert", "llm_int8_skip_modules", "exclude_modules")
DEEPEST_TOWER = 8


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
        config_name = CONFIG if model.folder.has(CONFIG) else MISTRAL_CONFIG
        files = {
            name: parsed(record, checkpoint._opener)
            for name in (config_name, *QUANTIZER_FILES)
            if (record := model.folder.record(name))
        }
    except Error as error:
        return Described(error=error)
    except OSError as error:
        return Described(error=CorruptError(f"its config cannot be read: {error}"))
    config = files.pop(config_name, {})
    entries = _find_entries(config)
    settings = next(iter(entries.values()), {})
    if _name_method(entries.get("quantization", {})) == "mlx":
        settings = entries["quantization"]  # mlx-lm reads this, and writes the other for the Hub
    elif _have_different_quantizers(entries):
        problem = f"its config has quantizers that differ, in {listing(list(entries))}"
        advice = "dequantize it with the library that made it"
        return Described(error=UnsupportedError(problem, advice=advice, file=model.folder.name))
    method = _name_method(settings) if entries else None
    for name, content in files.items():
        inner = content.get("quantization")
        own = inner if isinstance(inner, dict) else content
        own_method = str(own.get("quant_method") or QUANTIZER_FILES[name]).lower()
        if own_method and own and (not method or method == own_method):
            for key in LAYOUT_KEYS:
                if len({str(each[key]).lower() for each in (own, settings) if each.get(key)}) > 1:
                    problem = f"{name} and its config differ in {key}"
                    advice, file = "correct one of them", model.folder.name
                    return Described(error=CorruptError(problem, advice=advice, file=file))
            method, settings = own_method, {**own, **settings}
    is_model = not model.weights or stem_of(model.weights) not in ("", "adapter_model")
    return Described(method, settings, config, tuple(entries), is_model)


def list_towers(config: Mapping[str, Any], prefix: str = "") -> dict[str, Mapping[str, Any]]:
    """List a config and the configs in it, by the prefix of their keys, such as `text_config.`."""
    towers = {prefix: config}
    for key, value in config.items() if prefix.count(".") < DEEPEST_TOWER else ():
        if isinstance(value, dict) and "." not in key and key not in QUANTIZER_KEYS:
            towers |= list_towers(value, f"{prefix}{key}.")
    return towers


def _find_entries(config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Find the objects that hold a quantizer's settings, by their dotted keys."""
    return {
        prefix + key: entry
        for prefix, tower in list_towers(config).items()
        for key in QUANTIZER_KEYS
        if isinstance(entry := tower.get(key), dict) and entry
        if key == "quantization_config" or _name_method(entry)
    }


def _have_different_quantizers(entries: Mapping[str, Mapping[str, Any]]) -> bool:
    """Compare the first entry of each tower. Nothing says which tensors are a tower's."""
    by_tower = {key.rpartition(".")[0]: entry for key, entry in reversed([*entries.items()])}
    layouts = [{k: v for k, v in e.items() if k not in SPARING_KEYS} for e in by_tower.values()]
    return any(layout != layouts[0] for layout in layouts)


def _name_method(settings: Mapping[str, Any]) -> str:
    """Name the quantizer. Some leave out `quant_method`, and are known by their other keys."""
    if method := settings.get("quant_method"):
        return str(method).lower()
    if format := settings.get("qformat_weight"):  # Mistral's
        return str(format).removesuffix("_e4m3")
    if "quant_algo" in settings:
        return "modelopt"
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if "bits" in settings and "group_size" in settings:
        return "gptq" if "desc_act" in settings else "mlx"
    return ""
