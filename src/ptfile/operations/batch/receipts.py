"""A receipt says what an output of `--out-dir` was made from. It is a hidden file beside it.

Each output has its own, so that workers never write to the same file.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.errors import Error, FileWarning
from ptfile.formats.contract import HEAD
from ptfile.formats.opener import Opener
from ptfile.formats.table import MODEL_FILES
from ptfile.models.folders import ADAPTER_CONFIG, MODULES, PIPELINE, stem_of
from ptfile.models.parts import parts_of
from ptfile.models.side_files import find_beside
from ptfile.models.trained_files import is_trained_file
from ptfile.sources import places
from ptfile.sources.base import Source
from ptfile.sources.compression import codec_of
from ptfile.sources.locations import (
    StorageOptions,
    child,
    display_name,
    is_url,
    list_locations,
    local_path,
    split_url,
)
from ptfile.sources.places import Stamp
from ptfile.writing.old_weights import files_in, is_model_file

# Every other option counts, so that a new one cannot be forgotten.
_WITHOUT_EFFECT = ("dry_run", "force", "limits", "progress", "storage_options", "threads")
# Version 1 of the digest has no place for these. A newer option belongs here, or old receipts lapse.
_COUNTED_IF_GIVEN = ("copy", "accept", "strength", "like", "probe")
_RECEIPT = r"(.*/|)\.([^/]*)\.ptfile\.json"
_NAMING_FILES = ("lora", "map")
_LONGEST_NAME, _LARGEST_RECEIPT = 200, 16 << 20


class Receipt(NamedTuple):
    """Digests alone, so that it gives away no address or option. An empty one matches nothing."""

    source: str  # where it lies
    recipe: str  # the state of its files, and the options
    written: str  # the output's files, as `Stamp` tells
    touched: str
    side_files: Sequence[str] = ()  # one for each that was copied: its name and its state


def source_digest(source: Sequence[str]) -> str:
    return _digest([_place(location) for location in source])


def recipe_digest(source: Sequence[str], options: Mapping[str, Any]) -> str:
    if any(map(places.is_stream, source)):
        return ""
    files = [found for location in source for found in _files_read(location, options)]
    for name in _NAMING_FILES:
        for named in list_locations(options.get(name)):
            if places.is_stream(named):
                return ""
            files += _files_named(named, options, with_folder=name == "lora")
    if not all(stamp.written for _, stamp in files):
        return ""
    queries = [split_url(location)[1] for location in source if is_url(location)]
    if (
        len(adapters := list_locations(options.get("lora"))) < 2
    ):  # as version 1 of the digest has it
        options = {**options, "lora": next(iter(adapters), None)}
    chosen = {
        name: value
        for name, value in options.items()
        if name not in _WITHOUT_EFFECT and (value or name not in _COUNTED_IF_GIVEN)
    }
    return _digest([files, queries, sorted(chosen.items())])


def _files_read(location: str, options: Mapping[str, Any]) -> list[tuple[str, Stamp]]:
    """Only opening a checkpoint tells which files it is made of."""
    opener = Opener(options["member"], options["limits"], options["storage_options"], tolerant=True)
    with closing(opener.open_files) as open_files:
        try:
            found = open_files.resolve(location)
            # A compressed file stands alone, and opening it would unpack all of it.
            if not (isinstance(found, Source) and codec_of(found.peek(0, HEAD))):
                is_folder = options["max_shard_size"] is not None
                _open_all(location, opener, options.get("copy", ()), is_folder=is_folder)
        except Error as error:  # a part of a split file; any real fault is the conversion's to tell
            if isinstance(error, OSError):
                raise
        return _stamps(open_files.sources)


def _open_all(location: str, opener: Opener, copy: Sequence[str], *, is_folder: bool) -> None:
    """For a target that is a folder, also the side files and every part."""
    with warnings.catch_warnings(action="ignore", category=FileWarning):  # converting tells them
        if is_folder and opener.member is None and (parts := parts_of(location, opener)):
            for part in parts.weights:
                parts.open(part, opener, location, None, all_tensors=False)
            parts.side_files(opener, copy)
            return
        checkpoint = Checkpoint(opener.open(location), opener, display_name(location), None, False)
        if is_folder:
            checkpoint._source = location
            find_beside(checkpoint, copy)


def _files_named(
    location: str, options: Mapping[str, Any], *, with_folder: bool
) -> list[tuple[str, Stamp]]:
    """A file; or an adapter's weights and config, whichever of them or their folder is named."""
    opener = Opener(None, options["limits"], options["storage_options"], tolerant=True)
    with closing(opener.open_files) as open_files:
        found = open_files.resolve(location)
        around = open_files.folder_around(location) if isinstance(found, Source) else (found, "")
        if with_folder and around:
            names = around[0].top_files()
            listed = (n for n in names if stem_of(n) or is_trained_file(n))
            for name in filter(around[0].has, (ADAPTER_CONFIG, *MODEL_FILES, *listed)):
                around[0].record(name)
        return _stamps(open_files.sources)


def _stamps(sources: Sequence[Source]) -> list[tuple[str, Stamp]]:
    return sorted({(_place(file.name), places.stamp_of(file)) for file in sources if file.reopens})


def _listed(target: str, options: StorageOptions) -> list[str]:
    """The files of an output folder at any depth, without those of outputs that lie in it."""
    with closing(Opener(storage_options=options).open_files) as open_files:
        around = open_files.folder_around(child(target, "any"))
        names = list(around[0].files()) if around else []
    inner = tuple(f"{m[1]}{m[2]}/" for name in names if (m := re.fullmatch(_RECEIPT, name)))
    return [n for n in names if not (n.startswith(inner) or n.rpartition("/")[2].startswith("."))]


def weights_in(target: str, options: StorageOptions) -> list[str]:
    """The names of an output folder's weights and indexes, with those of its parts."""
    top = files_in(target, options)
    names = _listed(target, options) if PIPELINE in top or MODULES in top else top
    return [name for name in names if is_model_file(name.rpartition("/")[2])]


def side_file_stamp(target: str, name: str, options: StorageOptions) -> str:
    """Empty if its store could not tell of an edit."""
    size, written, _ = places.stamp(child(target, name), options)
    return _digest([name, size, written]) if written else ""


def copies_in(target: str, receipt: Receipt, options: StorageOptions) -> dict[str, str]:
    """The side files that are still as they were copied, each with its stamp."""
    known, copies = set(receipt.side_files) - {""}, {}
    for name in _listed(target, options) if known else ():
        with suppress(FileNotFoundError):  # a broken link
            if (stamp := side_file_stamp(target, name, options)) in known:
                copies[name] = stamp
    return copies


def output_files(target: str, options: StorageOptions, *, is_folder: bool) -> list[str]:
    if not is_folder:
        return [target] if places.exists(target, options) else []
    return [child(target, name) for name in weights_in(target, options)]


def receipt_for(source: str, recipe: str, files: list[str], options: StorageOptions) -> Receipt:
    """For an output's files as they are now."""
    above = [os.path.dirname(display_name(file)) for file in files]
    depth = 1 if len(set(above)) == 1 else 2  # the parts of a model have files of one name
    names = ["/".join(re.split(r"[/\\]", display_name(file))[-depth:]) for file in files]
    stamps = {name: places.stamp(file, options) for name, file in zip(names, files, strict=True)}
    if not all(stamp.written for stamp in stamps.values()):
        return Receipt(source, recipe, "", "")
    written = {name: (stamp.size, stamp.written) for name, stamp in stamps.items()}
    return Receipt(source, recipe, _digest(written), _digest(stamps))


def read(target: str, options: StorageOptions) -> Receipt | None:
    try:
        fields = json.loads(places.small_file(_beside(target), options, _LARGEST_RECEIPT))
        receipt = Receipt(**fields)
        return receipt._replace(side_files=list(map(str, receipt.side_files)))
    except (ValueError, TypeError, RecursionError, PermissionError):
        return None


def write(target: str, receipt: Receipt, options: StorageOptions) -> None:
    text = json.dumps(receipt._asdict(), indent=2).encode() + b"\n"
    places.write_small_file(_beside(target), text, options)


def _beside(target: str) -> str:
    path, rest = split_url(target) if is_url(target) else (target, "")
    name = os.path.basename(path)
    folder = path.removesuffix(name)
    if len(os.fsencode(name)) > _LONGEST_NAME:
        name = _digest(name)
    return f"{folder}.{name}.ptfile.json{rest}"


def _place(location: str) -> str:
    return display_name(location) if is_url(location) else os.path.abspath(local_path(location))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()
