"""Says whether two copies of a model have the same config and tokenizer."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.errors import CorruptError
from ptfile.formats.opener import Opener
from ptfile.models.config import parsed
from ptfile.models.consistency import LARGEST_TOKENIZER, VOCABULARY_FILES, read_tokens
from ptfile.models.folders import ADAPTER_CONFIG, CONFIG, folder_of, has_config
from ptfile.sources.folders import Folder
from ptfile.sources.reader import Reader
from ptfile.sources.records import Record
from ptfile.text import counted, listing, quoted, shorten

SETTINGS, CHAT_TEMPLATE, SENTENCEPIECE = (
    "tokenizer_config.json",
    "chat_template.jinja",
    "tokenizer.model",
)
_CONFIGS = (CONFIG, ADAPTER_CONFIG, "scheduler_config.json")
# These say how a model was saved, trained or stored. Ties are judged by the weights.
_IDLE_KEY = re.compile(
    r"(^|\.)(_(?!class_name)\w+|\w*_version|(torch_)?dtype|use_cache|gradient_checkpointing|architectures"
    r"|auto_map|quantization(_config)?|compression_config|tie_word_embeddings|pad_token_id"
    r"|base_model_name_or_path|revision|inference_mode|target_modules|modules_to_save"
    r"|\w*dropout\w*|\w*_pdrop|initializer_range|problem_type|output_\w+|return_dict)(\.|$)"
)
_ROPE = re.compile(r"(?<![^.])rope_(parameters|scaling)(\.|$)")


class Description(NamedTuple):
    """What describes a model besides its weights. Any of it may be empty."""

    config: Mapping[str, Any]
    tokenizer: Mapping[str, Record]  # by file name, such as tokenizer.json
    metadata: Mapping[str, Any] = {}  # in which a GGUF file embeds both


def describe_model(checkpoint: Checkpoint) -> Description:
    """Find the config, which may be an adapter's, and the tokenizer that lie beside a checkpoint."""
    model = folder_of(checkpoint)
    if model is None or not has_config(model.folder):
        return Description({}, {})
    return describe_folder(model.folder, checkpoint._opener)


def describe_folder(folder: Folder, opener: Opener) -> Description:
    """Find the config and the tokenizer of a model, or of a part such as a scheduler."""
    config = next(filter(None, map(folder.record, _CONFIGS)), None)
    names = (*VOCABULARY_FILES, CHAT_TEMPLATE, SENTENCEPIECE)
    tokenizer = {name: record for name in names if (record := folder.record(name))}
    return Description(parsed(config, opener) if config else {}, tokenizer)


def find_disagreements(source: Description, template: Description) -> Iterator[str]:
    """Say where both models state something, and differ."""
    own, theirs = _flatten_config(source.config), _flatten_config(template.config)
    for key in (key for key in own if key in theirs and own[key] != theirs[key]):
        new, old = (shorten(json.dumps(each[key])) for each in (own, theirs))
        yield f"{quoted(key)} is {new} in the source's config, and {old} in the template's"
    tokens, old_tokens = read_vocabulary(source), read_vocabulary(template)
    if tokens and old_tokens and tokens != old_tokens:
        odd = [text for text, _ in sorted(tokens.items() ^ old_tokens.items(), key=lambda t: t[1])]
        odd = list(dict.fromkeys(odd))
        yield f"the source's tokenizer and the template's differ in {counted(len(odd), 'token')}: {listing(odd, 3)}"
    own, theirs = read_settings(source), read_settings(template)
    for key in (key for key in own if key in theirs and own[key] != theirs[key]):
        yield f"the source's tokenizer has another {key} than the template's"


def _flatten_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Give each setting its dotted key, the same for every release of transformers."""
    flat: dict[str, Any] = {}
    pending = list(config.items())
    for key, value in pending:
        if _ROPE.search(key) and value is None and key.endswith("rope_scaling"):
            flat.setdefault(_ROPE.sub("rope_type", key), "default")
        elif isinstance(value, dict) and not key.endswith(("id2label", "label2id")):
            pending += [(f"{key}.{inner}", each) for inner, each in value.items()]
        elif not _IDLE_KEY.search(key):
            is_old_type = _ROPE.search(key) and key.endswith(".type")
            flat[_ROPE.sub("", key.removesuffix("type") + "rope_type" if is_old_type else key)] = (
                value
            )
    return flat


def read_vocabulary(model: Description) -> dict[str, int]:
    """Read the id of each token. It is empty if no file lists the whole vocabulary."""
    files = model.tokenizer
    if files.keys().isdisjoint(VOCABULARY_FILES[:3]):
        return {}
    is_whole = "tokenizer.json" in files
    names = ("tokenizer.json", "added_tokens.json", SETTINGS) if is_whole else VOCABULARY_FILES
    return {
        text: n for name in names if name in files for text, n in read_tokens(name, files[name])
    }


def read_settings(model: Description) -> dict[str, Any]:
    """Read what else decides the tokens of a prompt, and where an answer ends."""
    files = {
        name: Reader().read_all(record)
        for name, record in model.tokenizer.items()
        if name in (SETTINGS, CHAT_TEMPLATE, SENTENCEPIECE) and record.nbytes <= LARGEST_TOKENIZER
    }
    try:
        stated = dict(json.loads(files.get(SETTINGS, b"{}")))
    except (ValueError, TypeError, RecursionError):
        raise model.tokenizer[SETTINGS].blame(CorruptError("it is no JSON object")) from None
    settings = {key: stated.get(key) for key in ("bos_token", "eos_token", "chat_template")}
    settings = {k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items()}
    settings[SENTENCEPIECE] = files.get(SENTENCEPIECE)
    if CHAT_TEMPLATE in files:
        settings["chat_template"] = files[CHAT_TEMPLATE].decode(errors="replace")
    return {key: value for key, value in settings.items() if value is not None}
