"""Puts the files that were saved with an adapter in the place of the base's, in a folded model.

The configs then follow the special tokens that training chose. Trainer sets their ids in the
model's configs, which PEFT does not save.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ptfile.formats.opener import Opener
from ptfile.models.config import Edited, edited, parsed
from ptfile.models.folders import CONFIG
from ptfile.models.loader_files import find_group
from ptfile.models.trained_files import GENERATION, GROUPS
from ptfile.models.vocabulary import read_tokens
from ptfile.sources.records import Record

_SETTINGS, _SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
_WITHOUT_VOCABULARY = (_SETTINGS, _SPECIAL_TOKENS, "added_tokens.json")
_PROCESSORS_TEMPLATE = "chat_template.json"


class TrainedModel(NamedTuple):
    """The side files of a folded model, and what must change in its configs."""

    records: dict[str, Record]
    config_changes: dict[str, Any]
    generation: Edited | None  # the base's generation config, if it gains an end token


def plan_trained_model(
    base: Mapping[str, Record], trained: Mapping[str, Record], opener: Opener
) -> TrainedModel:
    """Combine the base's side files with the adapter's."""
    superseded = _list_superseded(base, trained, opener)
    records = {name: record for name, record in base.items() if name not in superseded}
    records.update(trained)
    if "tokenizer" not in map(find_group, trained):
        return TrainedModel(records, {}, None)
    end, pad = (_find_new_token(role, base, records, opener) for role in ("eos_token", "pad_token"))
    config = parsed(records[CONFIG], opener) if CONFIG in records else {}
    keys, generation = {}, None
    if end is not None and GENERATION not in records:
        keys = _add_end_token(config, end)
    elif end is not None and GENERATION not in trained:
        old = parsed(records[GENERATION], opener)
        generation = edited(old, _add_end_token(old, end))
    if pad is not None and config.get("pad_token_id") is None:
        keys["pad_token_id"] = pad  # by which a classifier finds the end of a text
    return TrainedModel(records, keys, generation)


def _list_superseded(
    own: Mapping[str, Record], trained: Mapping[str, Record], opener: Opener
) -> list[str]:
    """List the base's files that a loader would mix with the adapter's, or read in their place."""
    groups = {find_group(name) for name in trained if name not in _WITHOUT_VOCABULARY}
    has_template = _SETTINGS in trained and parsed(trained[_SETTINGS], opener).get("chat_template")

    def is_superseded(name: str) -> bool:
        group = find_group(name)
        if group in GROUPS and group in groups:
            return name != _SETTINGS or _SETTINGS in trained
        if group == "template":
            return bool(has_template) and name != _PROCESSORS_TEMPLATE
        return name == _SPECIAL_TOKENS and _SETTINGS in trained

    return [name for name in own if name not in trained and is_superseded(name)]


def _find_new_token(
    role: str, old: Mapping[str, Record], new: Mapping[str, Record], opener: Opener
) -> int | None:
    """Find the id of the token that has a role such as "eos_token", if training gave it that."""
    text = _read_special_token(role, new, opener)
    if text is None or text == _read_special_token(role, old, opener):
        return None
    files = (_SETTINGS, "added_tokens.json", "tokenizer.json", "vocab.json", "vocab.txt")
    tokens = (pair for name in files if name in new for pair in read_tokens(name, new[name]))
    return next((number for token, number in tokens if token == text), None)


def _read_special_token(role: str, files: Mapping[str, Record], opener: Opener) -> object:
    for name in (_SETTINGS, _SPECIAL_TOKENS):
        if name in files and (token := parsed(files[name], opener).get(role)):
            return token.get("content") if isinstance(token, dict) else token
    return None


def _add_end_token(generation: Mapping[str, Any], token: int) -> dict[str, Any]:
    """Give the keys that make generation stop at a token too, as transformers' Trainer does."""
    old = generation.get("eos_token_id")
    ends = old if isinstance(old, list) else [] if old is None else [old]
    return {} if token in ends else {"eos_token_id": [token, *ends]}
