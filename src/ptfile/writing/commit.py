"""Puts planned files in their places: one file, or a folder of shards with an index."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import accumulate, takewhile
from typing import NamedTuple

from ptfile.errors import UsageError, warn
from ptfile.formats.segments import Segment, size_of, write
from ptfile.formats.survey import SHARD
from ptfile.formats.table import DEFAULT_FILES, FOREIGN
from ptfile.sources import interrupts
from ptfile.sources.jobs import Progress
from ptfile.sources.locations import (
    Location,
    StorageOptions,
    child,
    display_name,
    is_url,
)
from ptfile.sources.output import Output, target_exists
from ptfile.sources.places import exists, names_in, open_output, remove, small_file
from ptfile.text import counted, listing
from ptfile.wording import option
from ptfile.writing.provenance import identify_file
from ptfile.writing.target import WriteOptions

_INDEX = ".index.json"
_LARGEST_INDEX = 64 << 20


class File(NamedTuple):
    target: Location
    segments: Sequence[Segment]

    @property
    def nbytes(self) -> int:
        return sum(map(size_of, self.segments))


def refuse_existing(target: Location, options: StorageOptions) -> None:
    if isinstance(target, str | os.PathLike) and os.path.isdir(target):
        return  # opening it says what is wrong, which `force` does not mend
    if isinstance(target, str | os.PathLike) and exists(os.fsdecode(target), options):
        raise target_exists(display_name(target))


def check_place(files: Sequence[File], request: WriteOptions) -> None:
    """Refuse, or warn of, what writing the files there would mean. It writes nothing."""
    options, force = request.storage_options, request.force
    if not force and request.folder is not None:
        for file in files:
            refuse_existing(file.target, options)
        if not request.shard_bytes:
            _refuse_to_shadow(request.folder, request.capabilities.file_name, options)
    old = identify_file(request.target) if request.is_format_implied else None
    if old and old.format in FOREIGN and request.format.name == "zip":
        raise UsageError(
            f"a torch zip would replace this {old.format} file, which ptfile does not write; if "
            f"that is meant, say so with {option('format', 'zip')}",
            file=display_name(request.target),
        )
    if request.objects == "keep":
        warn(
            f"{display_name(request.target)}: its objects are written back as they were read, so "
            "it is no safer to load than its source"
        )
    if request.folder is not None:
        written = [os.path.basename(display_name(file.target)) for file in files]
        _warn_of_older_files(request.folder, written, options)


def is_model_file(name: str) -> bool:
    """Whether a file of this name in a folder has a say in what loaders find there."""
    return name in DEFAULT_FILES or bool(_whole_of(name))


def _whole_of(name: str) -> str:
    """The name that a shard's set would have as one file. Empty for what is no shard."""
    found = None if name.startswith(".") else re.fullmatch(SHARD, name)
    return found[1][:-1] + "".join(found[2].partition(".")[1:]) if found else ""


def _refuse_to_shadow(folder: str, entry: str, options: StorageOptions) -> None:
    """One file takes the place of the shards of its name, though it overwrites none of them."""
    if any(
        name == entry + _INDEX or _whole_of(name) == entry
        for name in names_in(folder, options) or ()
    ):
        raise UsageError(
            f"it holds a sharded model, which a new {entry} would hide from loaders; "
            f"choose another folder, or pass {option('force', True)}",
            file=display_name(folder),
        )


def files_in(folder: str, options: StorageOptions) -> list[str]:
    """The files directly in a folder. If it may not be listed, those that loaders would find."""
    if (listed := names_in(folder, options)) is not None:
        return listed

    def present(names: Iterable[str]) -> list[str]:
        return [name for name in sorted(set(names)) if exists(child(folder, name), options)]

    usual = present(DEFAULT_FILES)
    indexes = [child(folder, name) for name in usual if name.endswith(_INDEX)]
    shards = [name for index in indexes for name in _shards_named_by(index, options)]
    return sorted(usual + present(name for name in shards if not re.search(r"[/\\]", name)))


def _warn_of_older_files(folder: str, written: list[str], options: StorageOptions) -> None:
    """The last of `written` is the file by which loaders find the new model."""
    present, entry = set(files_in(folder, options)), written[-1]
    staying = present.difference(written)
    is_flax = ".msgpack" in entry  # its loaders are not torch's, and want no other file
    for name in takewhile(lambda name: name != entry, () if is_flax else DEFAULT_FILES):
        if name in staying:
            older = display_name(child(folder, name))
            warn(f"{older} is left as it is, and loaders prefer it to the new {entry}; remove it")
    old = {name for name in staying if _whole_of(name) and (".msgpack" in name) == is_flax}
    if (index := entry.removesuffix(_INDEX) + _INDEX) in present:
        old |= staying & {index, *_shards_named_by(child(folder, index), options)}
    if old:
        warn(
            f"{display_name(folder)}: left {counted(len(old), 'older file')} that the new model "
            f"does not use: {listing(sorted(old), 20)}"
        )


def _shards_named_by(index: str, options: StorageOptions) -> list[str]:
    try:
        mapped = json.loads(small_file(index, options, _LARGEST_INDEX))["weight_map"]
        return list(map(str, mapped.values()))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, PermissionError):
        return []  # a broken index is no reason not to replace it


def write_files(
    files: Sequence[File], request: WriteOptions, replacing: Collection[str] = ()
) -> None:
    """No file takes its name until all are written.

    Those in `replacing` need no `force`. They take the place of a link, not of the file that it
    leads to, which may be another model's.
    """
    options, force, progress = request.storage_options, request.force, request.progress
    starts = [0, *accumulate(file.nbytes for file in files)] if progress else []
    with contextlib.ExitStack() as cleanup:
        outputs = []
        for index, (target, segments) in enumerate(files):
            if request.folder is not None and isinstance(target, str) and not is_url(target):
                _make_folder(os.path.dirname(target), cleanup)
            is_own = isinstance(target, str) and target in replacing
            outputs.append(
                open_output(target, options, replace=force or is_own, through_link=not is_own)
            )
            cleanup.callback(outputs[-1].discard)
            report = partial(_overall, progress, starts[index], starts[-1]) if progress else None
            write(segments, outputs[-1], request.threads, report)
            outputs[-1].finish()
        if len(outputs) == 1:
            outputs[0].commit()
            return
        paths = [str(file.target) for file in files]
        shards = [path for path in paths if _whole_of(os.path.basename(display_name(path)))]
        mixes = force and any(exists(shard, options) is not False for shard in shards)
        # A store cannot put a file back, so there it is replaced in one step where that will do.
        is_local, vacated, final = not is_url(paths[0]), [], []
        for path, output in zip(paths, outputs, strict=True):
            may_replace = force or path in replacing
            if may_replace and (is_local or (mixes and path not in replacing)):
                vacated.append(output)
            elif may_replace and exists(path, options) is not False:
                final.append(output)
        with interrupts.held():
            _commit_set(outputs, vacated, final)


def _make_folder(path: str, cleanup: contextlib.ExitStack) -> None:
    """With those above it. Each that is new goes again, if nothing comes to lie in it."""
    missing: list[str] = []
    while path and not os.path.isdir(path) and path not in missing[-1:]:
        missing.append(path)
        path = os.path.dirname(path)
    for folder in reversed(missing):
        os.makedirs(folder, exist_ok=True)
        cleanup.callback(_remove_if_empty, folder)


def remove_files(files: Iterable[str], options: StorageOptions) -> None:
    """The new model is in place by now, so a failure is only told."""
    for file in files:
        try:
            remove(file, options)
        except OSError as error:
            warn(f"{display_name(file)} cannot be removed ({error.strerror or error}), so it stays")
        if not is_url(file):
            _remove_if_empty(os.path.dirname(file))


def _commit_set(outputs: list[Output], vacated: list[Output], final: list[Output]) -> None:
    """Old and new shards never hold their names at once, since they load even with no index.

    The index, which is last, goes first and comes last. What is `final` is never taken back.
    """
    try:
        for output in reversed(vacated):
            output.vacate()
        for output in outputs:
            output.commit()
    except BaseException:
        with contextlib.suppress(OSError):  # what cannot be put back stays, under a hidden name
            for output in reversed(outputs):
                if output not in final:
                    output.retract()
            for output in outputs:
                output.restore()
        raise
    for output in outputs:
        output.drop_former()


def _overall(progress: Progress, before: int, total: int, done: int, _: int) -> None:
    progress(before + done, total)


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)
