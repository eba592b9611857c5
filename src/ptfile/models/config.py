"""The `config.json` that lies beside a model's weights, and the keys that a conversion sets."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.errors import CorruptError, Error, UnsupportedError, UsageError
from ptfile.formats.documents import parse_json
from ptfile.formats.opener import Opener
from ptfile.losses import Accepted, Loss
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
MISTRAL_CONFIG = "params.json"
QUANTIZER_KEYS = ("quantization_config", "compression_config", "quantization")
# The files in which quantizers keep settings, and the method that each means unless it names one.
QUANTIZER_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "",
}
_DEEPEST_TOWER = 4
MOST_STEPS = 100  # of a dotted key
DEEPEST_INDENT = 10  # indenting makes a deeper config grow by its depth, so that is one line
REMOVED = object()  # as a key's new value
_SIBLING_WORD = re.compile(
    r"[a-z]?|bos|eos|eoi|boi|eoa|boa|pad|sep|(en|de)c(oder)?|min|max|in|out|kv|qk"
    r"|use|num|moe|mtp|mlp|rope|nope|row|col|width|depth"
)
# A key of these objects has no effect when it is set beside them.
_WRAPPED = ("text_config", "rope_parameters", "vision_config")
_AT_EVERY_DEPTH = re.compile(r"_token_id$|dtype$|^(tie_word_embeddings|architectures|model_type)$")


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
        if value is REMOVED and not _has_key(result.config, key):
            continue
        holder, rest = result.config, key
        while rest not in holder and "." in rest:
            step, _, rest = rest.partition(".")
            if not isinstance(holder.get(step), dict | None):
                problem = f"{quoted(step)} is {_shown(holder[step])}, which has no keys"
                raise UsageError(f"the config's {quoted(key)} cannot be set: {problem}")
            holder[step] = copy.copy(holder.get(step)) or {}
            holder = holder[step]
        if value is REMOVED:
            detail = f"{_shown(holder.pop(rest))} was removed"
            result.changes.append(Change("config", key, detail, _summary="removed"))
            continue
        if isinstance(value, TypedText):
            value = _as_json_value(key, interpret(value, holder.get(rest), "config"))
        if rest not in holder:
            result.changes.append(Change("config", key, f"set to {_shown(value)}"))
        elif _json(holder[rest]) != _json(value):  # 1, 1.0 and true differ
            detail = f"{_shown(holder[rest])} became {_shown(value)}"
            result.changes.append(Change("config", key, detail))
        holder[rest] = value
    return result


def _has_key(config: object, key: str) -> bool:
    step, _, rest = key.partition(".")
    return isinstance(config, dict) and (key in config or _has_key(config.get(step), rest))


def refuse_misspelt_keys(
    config: Mapping[str, Any], keys: Iterable[str], accepted: Accepted
) -> None:
    """Refuse a new key that is nearly one of the config's, since loaders would ignore it."""
    for key in keys:
        if meant := _find_near_miss(config, key):
            problem = f"{option('config')} {quoted(key)} would add a key that the config lacks"
            accepted.require(Loss("guess", problem, f"write {quoted(meant)} if you meant that"))


def _find_near_miss(config: Mapping[str, Any], key: str) -> str:
    """Find the path that a dotted key misses by its spelling, or by the object that it lies in."""
    from difflib import get_close_matches

    holder, prefix, rest = config, "", key
    while rest not in holder and isinstance(holder.get(step := rest.partition(".")[0]), dict):
        holder, prefix, rest = holder[step], f"{prefix}{step}.", rest[len(step) + 1 :]
    step, dot, below = rest.partition(".")
    if rest in holder or step in holder:
        return ""
    for name in get_close_matches(step, holder, 5, cutoff=0.7):
        if _is_misspelling(step, name):
            return f"{prefix}{name}{dot}{below}"
    if step.lower() in holder:
        return prefix + step.lower() + dot + below
    if dot or _AT_EVERY_DEPTH.search(step):
        return ""
    inner = (name for name in _WRAPPED if isinstance(holder.get(name), dict))
    return next((f"{prefix}{name}.{step}" for name in inner if step in holder[name]), "")


def _is_misspelling(new: str, known: str) -> bool:
    """Tell a slip of a letter or two from a sibling, such as `bos_token_id` beside `eos_token_id`."""
    from difflib import SequenceMatcher

    words = set(new.split("_")) ^ set(known.split("_"))
    if words and all(_SIBLING_WORD.fullmatch(word) for word in words):
        return False
    if re.sub("[0-9]", "", new) == re.sub("[0-9]", "", known):
        return False
    matched = sum(block.size for block in SequenceMatcher(None, new, known).get_matching_blocks())
    return max(len(new), len(known)) - matched <= (2 if len(known) > 15 else 1)


def _shown(value: object, width: int = 200) -> str:
    return shorten(_json(value), width)


def _json(value: object, **options: Any) -> str:
    try:
        return json.dumps(value, **options)
    except RecursionError:
        raise UnsupportedError("the config is nested too deeply to be written") from None


def lift_rope(section: Mapping[str, Any]) -> dict[str, Any]:
    """Move the rotary settings to the top of a section, from wherever its release keeps them."""
    lifted = dict(section)
    for key in ("rope_parameters", "rope_scaling"):  # transformers lets the older key win
        if isinstance(rope := lifted.pop(key, None), dict):
            rope = dict(rope)
            if isinstance(rope.get("full_attention"), dict):  # what older releases have at the top
                rope |= rope.pop("full_attention")
            if older_type := rope.pop("type", None):
                rope["rope_type"] = rope.get("rope_type") or older_type
            lifted |= rope
    return lifted
