"""Finds the shards in a model's folder that loaders miss, because their index is not there."""

from __future__ import annotations

import re
from collections.abc import Collection

from ptfile.errors import CorruptError
from ptfile.formats.loader_choice import choose_weights
from ptfile.formats.table import INDEX, OWN_WEIGHTS
from ptfile.models.folders import CONFIG, INDEX_ENDING, stem_of
from ptfile.sources.folders import Folder
from ptfile.text import quoted

# A variant, such as `.fp16`, comes before the numbers, or in older models after them. Some shards
# have a suffix before the numbers too.
_SHARD = re.compile(
    r"(?P<stem>[^/.]+)(\.safetensors|\.bin|(?P<variant>\.[\w-]+))?-\d+-of-\d+"
    r"(?P<late_variant>\.[\w-]+)?(?P<suffix>\.safetensors|\.bin)"
)
_ANY_INDEX = re.compile(rf"[^/.][^/]*{INDEX_ENDING}")


def list_lost_indexes(files: Collection[str]) -> list[str]:
    """Name the indexes that a folder with these files lacks for its shards."""
    present, lost = set(files), set()
    unclaimed = set(filter(_ANY_INDEX.fullmatch, files))
    for found in filter(None, map(_SHARD.fullmatch, files)):
        stem, suffix = found["stem"], found["suffix"]
        variant = found["variant"] or found["late_variant"] or ""
        index, older = f"{stem}{suffix}.index{variant}.json", f"{stem}{suffix}{variant}.index.json"
        unclaimed -= {index, older}
        # Beside the same weights as one file, shards are what an older save left.
        if present.isdisjoint((index, older, stem + variant + suffix)):
            lost.add(index)
    return [] if unclaimed else sorted(lost)  # an index may list shards of any name


def require_loadable(folder: Folder, files: Collection[str]) -> None:
    """Refuse a model whose weights, or a variant of them, loaders do not find among its `files`."""
    chosen = choose_weights(folder)  # which raises if the config names weights that are not there
    has_usual = chosen and chosen not in OWN_WEIGHTS  # those are for other programs
    for index in list_lost_indexes(files) if CONFIG in files else ():
        is_variant = not index.endswith(INDEX)
        if stem_of(index) and (is_variant or not has_usual):
            raise CorruptError(
                f"loaders do not find its shards, as their index {quoted(index)} is missing",
                advice="fetch it too, or convert the folder to another",
                file=folder.name,
            )
