"""The tokenizer, chat template, processor and generation config that were saved with an adapter.

They are the ones that the model was trained with, so in a folded model they replace the base's.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ptfile.formats.opener import Opener
from ptfile.models.config import parsed
from ptfile.models.consistency import read_tokens
from ptfile.models.folders import CONFIG
from ptfile.models.loader_files import find_group
from ptfile.models.side_files import SideFiles, find_side_files
from ptfile.sources.folders import Folder
from ptfile.sources.records import Record

GENERATION = "generation_config.json"
# Where LLaVA, LongLoRA and the trainers that follow them save what they train besides the adapter.
EXTRA_WEIGHTS = re.compile(r"(non_lora\w*|trainable_params|mm_projector)\.(bin|pth?|safetensors)")
_SETTINGS, _SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
_WITHOUT_VOCABULARY = (_SETTINGS, _SPECIAL_TOKENS, "added_tokens.json")
_GROUPS = ("tokenizer", "template", "processor")
_PROCESSORS_TEMPLATE = "chat_template.json"


def find_trained_files(folder: Folder, opener: Opener) -> SideFiles:
    """Find those files in an adapter's folder, with the code that they name."""
    return find_side_files(folder, [""], opener, (), is_wanted=_is_side_file)


def _is_side_file(name: str) -> bool:
    return name == GENERATION or find_group(name) in _GROUPS


def is_trained_file(name: str) -> bool:
    """Tell whether a fold reads a file of this name beside an adapter."""
    return name == CONFIG or _is_side_file(name) or bool(EXTRA_WEIGHTS.fullmatch(name))


def list_superseded(
    own: Mapping[str, Record], trained: Mapping[str, Record], opener: Opener
) -> list[str]:
    """List the base's files that a loader would mix with the adapter's, or read in their place."""
    groups = {find_group(name) for name in trained if name not in _WITHOUT_VOCABULARY}
    has_template = _SETTINGS in trained and parsed(trained[_SETTINGS], opener).get("chat_template")

    def is_superseded(name: str) -> bool:
        group = find_group(name)
        if group in _GROUPS and group in groups:
            return name != _SETTINGS or _SETTINGS in trained
        if group == "template":
            return bool(has_template) and name != _PROCESSORS_TEMPLATE
        return name == _SPECIAL_TOKENS and _SETTINGS in trained

    return [name for name in own if name not in trained and is_superseded(name)]


def find_new_token(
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


def add_end_token(generation: Mapping[str, Any], token: int) -> dict[str, Any]:
    """Give the keys that make generation stop at a token too, as transformers' Trainer does."""
    old = generation.get("eos_token_id")
    ends = old if isinstance(old, list) else [] if old is None else [old]
    return {} if token in ends else {"eos_token_id": [token, *ends]}
