"""Finds the shards in a model's folder that loaders miss, because their index is not there."""

from __future__ import annotations

import re

from ptfile.errors import CorruptError
from ptfile.formats.loader_choice import choose_weights
from ptfile.formats.table import INDEX
from ptfile.models.folders import CONFIG, stem_of
from ptfile.sources.folders import Folder
from ptfile.text import quoted

# A variant, such as `.fp16`, comes before the numbers, or in older models after them.
_SHARD = re.compile(
    r"(?P<stem>[^/.]+)(?P<variant>\.[\w-]+)?-\d+-of-\d+(?P<late_variant>\.[\w-]+)?"
    r"(?P<suffix>\.safetensors|\.bin)"
)


def list_lost_indexes(folder: Folder) -> list[str]:
    """Name the indexes that a folder lacks for its shards."""
    files, lost = set(folder.files()), set()
    for found in filter(None, map(_SHARD.fullmatch, files)):
        whole, variant = found["stem"] + found["suffix"], found["variant"] or found["late_variant"]
        if variant in (None, found["suffix"]):  # some shards have the suffix before the numbers too
            variant = ""
        index, older = f"{whole}.index{variant}.json", f"{whole}{variant}.index.json"
        if index not in files and older not in files:
            lost.add(index)
    return sorted(lost)


def require_indexes(folder: Folder) -> None:
    """Refuse a model's folder whose weights, or a variant of them, are shards without an index."""
    usual = choose_weights(folder)
    for index in filter(stem_of, list_lost_indexes(folder)):
        is_left_over = index.endswith(INDEX) and usual  # by an older save
        if folder.has(CONFIG) and not is_left_over:
            raise CorruptError(
                f"loaders do not find its shards, as their index {quoted(index)} is missing",
                advice="fetch it too, or convert the folder to another",
                file=folder.name,
            )
