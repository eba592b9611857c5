"""The `config.json` that lies beside a model's weights, and the keys that a conversion sets."""

from __future__ import annotations

import copy
import json
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.errors import CorruptError, Error, UnsupportedError, UsageError, warn
from ptfile.formats.documents import parse_json
from ptfile.formats.opener import Opener
from ptfile.models.folders import CONFIG, folder_of
from ptfile.reports import Change
from ptfile.sources.records import Record
from ptfile.text import quoted, shorten
from ptfile.trees.patterns import Rules, TypedText, interpret, parse_assignments
from ptfile.wording import option

LARGEST_CONFIG = 16 << 20
DTYPE_KEYS = ("dtype", "torch_dtype")
# torch cannot build a model in any other.
MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")
_DEEPEST_TOWER = 4
MOST_STEPS = 100  # of a dotted key
DEEPEST_INDENT = 10  # indenting makes a deeper config grow by its depth, so that is one line


def quantization_method(config: Mapping[str, Any]) -> str | None:
    """Return the quantizer that a config names, if any."""
    text = config.get("text_config")  # of a model that has several towers
    for holder in (config, text if isinstance(text, dict) else {}):
        if isinstance(settings := holder.get("quantization_config"), dict):
            return str(settings.get("quant_method", "its quantization_config"))[:100]
    return None


def read_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Read the config beside a checkpoint. It is empty if there is none that can be read."""
    with suppress(Error, OSError):
        model = folder_of(checkpoint)
        if model and (record := model.folder.record(CONFIG)):
            return parsed(record, checkpoint._opener)
    return {}


def parsed(record: Record, opener: Opener) -> dict[str, Any]:
    if record.nbytes > LARGEST_CONFIG:
        raise record.blame(CorruptError(f"it has {record.nbytes:,} bytes, too many for a config"))
    config = parse_json(record, opener)
    if not isinstance(config, dict):
        raise record.blame(CorruptError("a config is a JSON object, and this is not"))
    return config


def parse_config_edits(rules: Rules) -> dict[str, Any]:
    edits = {}
    for key, value in parse_assignments(rules, "config", "KEY=VALUE"):
        if not isinstance(key, str) or not all(key.split(".")):
            raise UsageError(f"{option('config')} takes a key or a dotted path, not {key!r}")
        if key.count(".") >= MOST_STEPS:
            raise UsageError(f"{option('config')} {quoted(key)} has more than {MOST_STEPS} steps")
        edits[key] = value if isinstance(value, TypedText) else _as_json_value(key, value)
    return edits


def _as_json_value(key: str, value: object) -> Any:
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError, RecursionError):
        problem = f"JSON cannot hold this {type(value).__name__}"
        raise UsageError(f"{option('config')} {quoted(key)}: {problem}") from None


def dtype_keys(config: Mapping[str, Any], dtype: str) -> dict[str, str]:
    """Those that it has, also in its towers. transformers' own config gets one if it has none."""
    keys = [key for key in DTYPE_KEYS if config.get(key, "") is None or _named(config.get(key))]
    if "model_type" in config and not any(key in config for key in DTYPE_KEYS):
        keys = ["dtype"]
    return dict.fromkeys((*keys, *_dtypes_of_towers(config, _DEEPEST_TOWER)), dtype)


def dtype_in(config: Mapping[str, Any]) -> str:
    return next(filter(None, (_named(config.get(key)) for key in DTYPE_KEYS)), "")


def _named(value: object) -> str:
    """The one of `MODEL_DTYPES` that a config's value means."""
    name = value.removeprefix("torch.") if isinstance(value, str) else ""
    return name if name in MODEL_DTYPES else ""


def _dtypes_of_towers(config: Mapping[str, Any], depth: int) -> Iterator[str]:
    for name, tower in config.items():
        if depth and isinstance(tower, dict) and "quantiz" not in name and "." not in name:
            own = [key for key in DTYPE_KEYS if _named(tower.get(key))]
            yield from (f"{name}.{key}" for key in (*own, *_dtypes_of_towers(tower, depth - 1)))


class Edited(NamedTuple):
    config: dict[str, Any]
    changes: list[Change]

    def text(self) -> bytes:
        level: list[Any] = [self.config]
        for _ in range(DEEPEST_INDENT):
            inner = (
                item
                for each in level
                for item in (each.values() if isinstance(each, dict) else each)
            )
            level = [item for item in inner if isinstance(item, dict | list)]
        return _json(self.config, indent=None if level else 2).encode() + b"\n"


def edited(config: Mapping[str, Any], keys: Mapping[str, Any]) -> Edited:
    """A dotted key leads into nested objects, unless the config has that very key."""
    result = Edited(dict(config), [])
    for key, value in keys.items():
        holder, rest = result.config, key
        while rest not in holder and "." in rest:
            step, _, rest = rest.partition(".")
            if not isinstance(holder.get(step), dict | None):
                problem = f"{quoted(step)} is {_shown(holder[step])}, which has no keys"
                raise UsageError(f"the config's {quoted(key)} cannot be set: {problem}")
            holder[step] = copy.copy(holder.get(step)) or {}
            holder = holder[step]
        if isinstance(value, TypedText):
            value = _as_json_value(key, interpret(value, holder.get(rest), "config"))
        if rest not in holder:
            result.changes.append(Change("config", key, f"set to {_shown(value)}"))
        elif _json(holder[rest]) != _json(value):  # 1, 1.0 and true differ
            detail = f"{_shown(holder[rest])} became {_shown(value)}"
            result.changes.append(Change("config", key, detail))
        holder[rest] = value
    return result


def warn_of_slips(config: Mapping[str, Any], keys: Mapping[str, Any], file: str) -> None:
    """A misspelt key gives a config that loaders misread."""
    for key in keys:
        rule = f"{file}: {option('config')} {quoted(key)}"
        if key not in config and (near := get_close_matches(key, config, 1, cutoff=0.9)):
            warn(f"{rule} adds a key; did you mean {quoted(near[0])}?")


def differences(kept: Mapping[str, Any], fresh: Mapping[str, Any]) -> list[str]:
    """Each dotted key in which two configs differ, with its values."""
    found, waiting = [], deque([("", kept, fresh, 1)])
    while waiting:
        prefix, ours, theirs, depth = waiting.popleft()
        for key in {**ours, **theirs}:
            old, new = ours.get(key), theirs.get(key)
            if isinstance(old, dict) and isinstance(new, dict) and depth <= _DEEPEST_TOWER:
                waiting.append((f"{shorten(prefix + key)}.", old, new, depth + 1))
            elif (key in ours, _json(old, sort_keys=True)) != (
                key in theirs,
                _json(new, sort_keys=True),
            ):
                was, wanted = (_shown(c[key], 40) if key in c else "absent" for c in (ours, theirs))
                found.append(f"{shorten(prefix + key)} is {was}, not {wanted}")
    return found


def _shown(value: object, width: int = 200) -> str:
    return shorten(_json(value), width)


def _json(value: object, **options: Any) -> str:
    try:
        return json.dumps(value, **options)
    except RecursionError:
        raise UnsupportedError("the config is nested too deeply to be written") from None
