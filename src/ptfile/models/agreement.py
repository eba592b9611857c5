"""Says whether two copies of a model have the same config and tokenizer."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.errors import CorruptError
from ptfile.formats.opener import Opener
from ptfile.models.config import lift_rope, parsed
from ptfile.models.folders import ADAPTER_CONFIG, CONFIG, folder_of, has_config
from ptfile.models.vocabulary import LARGEST_TOKENIZER, VOCABULARY_FILES, read_preferred_vocabulary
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
    if odd := _list_odd_tokens(source.tokenizer, template.tokenizer):
        yield f"the source's tokenizer and the template's differ in {counted(len(odd), 'token')}: {listing(odd, 3)}"
    own, theirs = read_tokenizer_settings(source), read_tokenizer_settings(template)
    for key in (key for key in own if key in theirs and own[key] != theirs[key]):
        yield f"the source's tokenizer has another {key} than the template's"


def _flatten_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Give each setting its dotted key, the same for every release of transformers."""
    flat: dict[str, Any] = {}
    pending = [("", config)]
    for prefix, section in pending:
        if section.get("rope_scaling", True) is None:
            flat[f"{prefix}rope_type"] = "default"
        for name, value in lift_rope(section).items():
            if isinstance(value, dict) and name not in ("id2label", "label2id"):
                pending.append((f"{prefix}{name}.", value))
            elif not _IDLE_KEY.search(prefix + name):
                flat[prefix + name] = value
    return flat


def _list_odd_tokens(*tokenizers: Mapping[str, Record]) -> list[str]:
    """List the tokens that two tokenizers number differently, if both list a whole vocabulary."""
    if any(files.keys().isdisjoint(VOCABULARY_FILES[:3]) for files in tokenizers):
        return []
    one, other = (read_preferred_vocabulary(files, like={}) for files in tokenizers)
    odd = sorted(one.items() ^ other.items()) if one and other else []
    return list(dict.fromkeys(text for _, text in odd))


def read_chat_template(folder: Folder) -> object:
    """Read the chat template of a model's tokenizer, or None if it has none that can be read."""
    files = {name: record for name in (SETTINGS, CHAT_TEMPLATE) if (record := folder.record(name))}
    with suppress(CorruptError):
        return read_tokenizer_settings(Description({}, files)).get("chat_template")
    return None


def read_tokenizer_settings(model: Description) -> dict[str, Any]:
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
