"""Puts planned files in their places: one file, or a folder of shards with an index."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from ptfile import collector
from ptfile.errors import UsageError, warn
from ptfile.formats.segments import Segment, size_of, tensors_in, write
from ptfile.formats.table import FOREIGN
from ptfile.sources import interrupts
from ptfile.sources.jobs import Progress
from ptfile.sources.locations import (
    Location,
    StorageOptions,
    display_name,
    is_url,
    local_path,
)
from ptfile.sources.output import Output, resolve_target, target_exists
from ptfile.sources.places import exists, open_output, remove
from ptfile.text import listing, quoted
from ptfile.wording import option
from ptfile.writing.old_weights import is_shard
from ptfile.writing.provenance import identify_file
from ptfile.writing.target import WriteOptions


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


def check_file_target(
    files: Sequence[File], options: WriteOptions, inputs: Collection[str]
) -> None:
    """Refuse, or warn of, what writing a target that is one file would mean."""
    name = display_name(options.target)
    old = identify_file(options.target) if options.is_format_implied else None
    if old and old.format in FOREIGN and options.format.name == "zip":
        raise UsageError(
            f"a torch zip would replace this {old.format} file, which ptfile does not write; if "
            f"that is meant, say so with {option('format', 'zip')}",
            file=name,
        )
    if isinstance(options.target, str | os.PathLike) and not is_url(options.target):
        path = local_path(options.target)
        protect_inputs({path: resolve_target(path, through_link=True)}, (), files, inputs)
    if options.objects == "keep":
        warn(
            f"{name}: its objects are written back as they were read, so it is no safer to load "
            "than its source"
        )


def protect_inputs(
    written: Mapping[str, str],
    removed: Collection[str],
    files: Sequence[File],
    inputs: Collection[str],
) -> None:
    """Refuse to delete an input, or to reach one through a link. One may be replaced by its own path.

    `written` gives the real path of each local target. The inputs are those named, and all the files
    that `files` are read from.
    """
    replaced = {path: real for path, real in written.items() if os.path.exists(real)}
    links = [name for name in inputs if os.path.islink(name)]
    if not (removed or links or any(r != os.path.abspath(p) for p, r in replaced.items())):
        return
    tensors = (tensor for file in files for tensor in tensors_in(file.segments))
    read = {record.source.name for t in tensors for record in t._records(opened_only=True)}
    given = {name if is_url(name) else os.path.abspath(name) for name in read.union(inputs)}
    real_inputs = {name if is_url(name) else os.path.realpath(name) for name in given}
    behind_links = {os.path.realpath(name): name for name in links}
    for path, real in replaced.items():
        if os.path.abspath(path) in given or real not in real_inputs:
            continue
        if real != os.path.abspath(path):
            problem = f"it leads through a link to {quoted(real)}, which is being read"
            raise UsageError(problem, advice="choose another target", file=path)
        if real in behind_links:
            problem = f"it is being read, through the link {quoted(behind_links[real])}"
            raise UsageError(problem, advice="choose another target", file=path)
    for path in removed:
        place = display_name(path) if is_url(path) else resolve_target(path, through_link=False)
        if place in real_inputs or os.path.abspath(path) in given:
            problem = "it is being read, and would have to be deleted for the new model to load"
            raise UsageError(problem, advice="choose another folder", file=display_name(path))


def write_files(
    files: Sequence[File],
    options: WriteOptions,
    replacing: Collection[str] = (),
    removing: Sequence[str] = (),
) -> None:
    """Write files, and let none take its name until all are written. `removing` go at that moment.

    Those in `replacing` need no `force`. In a folder, a file takes the place of a link, and not of
    the file that the link leads to, which may be another model's.
    """
    storage, progress, is_folder = (
        options.storage_options,
        options.progress,
        options.folder is not None,
    )
    starts = [0, *accumulate(file.nbytes for file in files)] if progress else []
    segment_count = sum(len(file.segments) for file in files)
    with contextlib.ExitStack() as cleanup, collector.frozen(segment_count):
        outputs = []
        for index, (target, segments) in enumerate(files):
            if is_folder and isinstance(target, str) and not is_url(target):
                make_folder(os.path.dirname(target), cleanup)
            replace = options.force or (is_folder and target in replacing)
            outputs.append(
                open_output(target, storage, replace=replace, through_link=not is_folder)
            )
            cleanup.callback(outputs[-1].discard)
            report = partial(_overall, progress, starts[index], starts[-1]) if progress else None
            write(segments, outputs[-1], options.threads, report)
            outputs[-1].finish()
        if len(outputs) == 1 and not removing:
            outputs[0].commit()
            return
        paths = [str(file.target) for file in files]
        shards = [path for path in paths if is_shard(os.path.basename(display_name(path)))]
        mixes = options.force and any(exists(shard, storage) is not False for shard in shards)
        # A store cannot put a file back, so there it is replaced in one step where that will do.
        is_local, vacated, final = not is_url(paths[0]), [], []
        for path, output in zip(paths, outputs, strict=True):
            may_replace = options.force or path in replacing
            if may_replace and (is_local or (mixes and path not in replacing)):
                vacated.append(output)
            elif may_replace and exists(path, storage) is not False:
                final.append(output)
        for path in removing if is_local else ():  # as an output that never takes its name
            cleanup.callback(_remove_if_empty, os.path.dirname(path))
            vacated.append(open_output(path, through_link=False))
            vacated[-1].discard()
        with interrupts.held():
            _commit_set(outputs, vacated, final)
            _remove_from_store([] if is_local else removing, storage)


def make_folder(path: str, cleanup: contextlib.ExitStack) -> None:
    """Make a folder and those above it. Each that is new goes again if it stays empty."""
    missing: list[str] = []
    while path and not os.path.isdir(path) and path not in missing[-1:]:
        missing.append(path)
        path = os.path.dirname(path)
    for folder in reversed(missing):
        os.makedirs(folder, exist_ok=True)
        cleanup.callback(_remove_if_empty, folder)


def _remove_from_store(files: Sequence[str], storage: StorageOptions) -> None:
    for index, file in enumerate(files):
        try:
            remove(file, storage)
        except OSError as error:
            left = listing([os.path.basename(display_name(name)) for name in files[index:]], 20)
            raise UsageError(
                f"the new model is written, but this file of the old one cannot be deleted "
                f"({error.strerror or error}), and loaders would read it",
                advice=f"delete {left}",
                file=display_name(file),
            ) from None


def _commit_set(outputs: list[Output], vacated: list[Output], final: list[Output]) -> None:
    """Give the new files their names. Old and new shards never have theirs at the same time.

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
            for output in vacated:
                output.restore()
        raise
    for output in vacated:
        output.drop_former()


def _overall(progress: Progress, before: int, total: int, done: int, _: int) -> None:
    progress(before + done, total)


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)
