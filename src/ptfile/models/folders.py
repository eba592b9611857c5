"""Finds the folder of a model, on a disk, in a store or in an archive, and the parts that it has."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.errors import CorruptError, Error, LimitError, UsageError
from ptfile.formats import members, sniffing, table
from ptfile.formats.contract import parent_of
from ptfile.formats.documents import malformed, parse_json
from ptfile.formats.loader_choice import choose_weights
from ptfile.formats.opener import Opener
from ptfile.sources import places
from ptfile.sources.base import Source
from ptfile.sources.folders import Archive, Folder, inside, whole_file
from ptfile.sources.locations import display_name

CONFIG, ADAPTER_CONFIG = table.CONFIG, table.ADAPTER_CONFIG
PIPELINE, MODULES, ROUTER = table.PIPELINE, table.MODULES, "router_config.json"
INDEX_ENDING = r"\.index(\.[\w-]+)?\.json"  # a pattern, since a variant's index has its name inside
_STEMS = "|".join(sorted({name.partition(".")[0] for name in table.MODEL_FILES}))
# With a variant such as fp16, which libraries put before or after a shard's number.
_WEIGHTS = re.compile(rf"({_STEMS})([.-].*)?\.(safetensors|bin|npz)({INDEX_ENDING})?")
_MODEL_KEYS = ("model_type", "architectures", "_class_name")
_ARCHIVES = ("zip archive", "tar archive")
MOST_LINKED_PARTS = 16


class ModelFolder(NamedTuple):
    folder: Folder
    weights: str  # the name of the file that was asked for; empty if the folder was


def stem_of(name: str) -> str:
    """Such as "adapter_model", if loaders know weights or an index by this name."""
    found = _WEIGHTS.fullmatch(name)
    return found[1] if found else ""


def has_config(folder: Folder) -> bool:
    return folder.has(CONFIG) or folder.has(ADAPTER_CONFIG)


def folder_of(checkpoint: Checkpoint) -> ModelFolder | None:
    """Where the files that belong with its weights would lie."""
    if checkpoint._lender is not None:
        return folder_of(checkpoint._lender)
    if checkpoint._within is not None:
        return ModelFolder(checkpoint._within, "")
    opener, contents = checkpoint._opener, checkpoint._contents
    folder: Folder | None = None
    if "archive" in contents.wrappers or contents.format in ("huggingface", "several"):
        # The second is what a compressed file was unpacked to.
        held = opener.open_files.sources[:2]
        unpacked = [each for each in held if each.name.startswith(f"{checkpoint._file} (after ")]
        named = [each for each in held if each.name == checkpoint._file or not each.reopens]
        folder = next(filter(None, (_archive_in(s, opener) for s in unpacked or named[:1])), None)
    if folder is None:
        if (folder := checkpoint._folder()) is None:
            return None
        if checkpoint._is_one_file():
            return ModelFolder(folder, re.split(r"[/\\]", display_name(checkpoint._path()))[-1])
    with suppress(CorruptError):  # `verify` reports the missing weights, and goes on
        name = choose_weights(folder) if opener.member is None else ""
        if name and (has_config(folder) or name in table.OWN_WEIGHTS):
            return ModelFolder(folder, "")
    return _around_weights(folder, opener, contents.passed_over)


def _around_weights(folder: Folder, opener: Opener, passed_over: Collection[str]) -> ModelFolder:
    """The weights that were read may lie in a subfolder."""
    if (member := opener.member) is None:
        others = set(passed_over)
        names = [n for n in folder.files() if sniffing.by_name(n) == "weights" and n not in others]
    else:
        member = member.removeprefix("./")
        names = [n for n in folder.files() if f"/{member}/" in f"/{n}/"]
    usual = [name for name in names if stem_of(name.rpartition("/")[2])]
    name = min(usual or names, key=lambda name: name.count("/"), default="")
    for parent in reversed(members.parents_of(name)):
        inner = folder.subfolder(parent)
        # Above a folder that a loader would be given, a config is often that of the training run.
        is_above = usual and parent != parent_of(name)
        if has_config(inner) and (not is_above or config_has(inner, _MODEL_KEYS, opener)):
            return ModelFolder(inner, "" if member is None else name.removeprefix(parent))
    is_whole = usual and member is None
    return ModelFolder(
        folder.subfolder(parent_of(name)), "" if is_whole else name.rpartition("/")[2]
    )


def config_has(folder: Folder, keys: Collection[str], opener: Opener) -> bool:
    with suppress(CorruptError):
        config = parse_json(record, opener) if (record := folder.record(CONFIG)) else None
        return isinstance(config, dict) and not config.keys().isdisjoint(keys)
    return False


def _archive_in(source: Source, opener: Opener) -> Archive | None:
    format = sniffing.classify(whole_file(source, "")).format
    return opener.archive_in(source) if format and format.name in _ARCHIVES else None


def folder_with_parts(location: object, opener: Opener) -> Folder | None:
    """That of a diffusers pipeline, or of a sentence-transformers model."""
    if isinstance(location, str | os.PathLike):
        location = os.fsdecode(location)
        if places.is_stream(location):
            return None
        if sniffing.by_name(display_name(location)) != "other" and not os.path.isdir(location):
            return None
    elif not isinstance(location, bytes):
        return None
    with suppress(Error):  # opening it as one checkpoint will say what is wrong
        held = opener.open_files
        clues = places.Clues(table.SUFFIXES, (PIPELINE, MODULES))
        found = places.resolve(location, held.storage_options, held.own, held._pool, clues)
        folder = found if isinstance(found, Folder) else _archive_in(found, opener)
        return folder and find_parts_folder(folder)
    return None


def find_parts_folder(folder: Folder) -> Folder | None:
    """Return the folder if it lists parts, or the one folder in an archive if that does."""
    if folder.has(PIPELINE) or folder.has(MODULES):
        return folder
    if folder.is_archive:
        tops = (n.partition("/")[0] for n in folder.files() if not members.is_litter(n))
        inner = folder.subfolder(top := next(tops, ""))
        if (inner.has(PIPELINE) or inner.has(MODULES)) and all(other == top for other in tops):
            return inner
    return None


def components(folder: Folder, opener: Opener) -> list[str]:
    """The subfolders that the loader reads, with or without weights. The root is ""."""
    is_pipeline = folder.has(PIPELINE)
    if (record := folder.record(PIPELINE if is_pipeline else MODULES)) is None:
        return [""]
    listed = parse_json(record, opener)
    with malformed("it does not list a model's parts", record):
        if is_pipeline:
            paths = [key for key, value in listed.items() if _is_part(key, value)]
        else:
            paths = [module["path"].strip("/") for module in listed]
        paths = _drop_repeats(folder, paths, record.source.name)
    for path in list(paths):
        if router := folder.subfolder(path).record(ROUTER):
            with malformed("it does not list a router's modules", router):
                routes = parse_json(router, opener)["types"]
                paths += [within(path, inside(route, router.source.name)) for route in routes]
    # Older pipelines keep their one model at the top.
    if is_pipeline and folder.has(CONFIG) and not any(folder.has(f"{p}/{CONFIG}") for p in paths):
        paths.append("")
    return _drop_repeats(folder, paths, record.source.name)


def _drop_repeats(folder: Folder, paths: list[str], file: str) -> list[str]:
    """Spell each subfolder in one way. A link to another part is a part too, and is read again."""
    plain = dict.fromkeys(posixpath.normpath(path and inside(path, file)) for path in paths)
    if len(plain) - len(set(map(folder.identify, plain))) > MOST_LINKED_PARTS:
        problem = f"more than {MOST_LINKED_PARTS} of its parts are links to its other parts"
        raise LimitError(problem, advice="open each part by its path", file=file)
    return ["" if path == "." else path for path in plain]


def _is_part(key: str, value: object) -> bool:
    """Whether an entry of a pipeline's index is a part: a library and a class."""
    is_pair = isinstance(value, list) and len(value) == 2 and isinstance(value[1], str)
    return is_pair and not key.startswith("_")


def weights_of(folder: Folder, *, picks_variant: bool = True) -> str:
    """Name the weights that a loader takes, or else their only variant.

    Without `picks_variant`, any of several will do.
    """
    if usual := choose_weights(folder):
        return usual
    variants = [name for name in folder.top_files() if stem_of(name) and "-of-" not in name]
    variants = [name for name in variants if ".safetensors" in name] or variants
    if len(variants) > 1 and picks_variant:
        problem = f"it has several variants of its weights ({', '.join(variants)}) and no usual one"
        raise UsageError(f"{problem}; give one by its path", file=folder.name)
    return variants[0] if variants else ""


def within(part: str, name: str) -> str:
    return f"{part}/{name}" if part and name else part or name
