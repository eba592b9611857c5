"""`--recursive`: finds the checkpoints under a folder, and accounts for the other files."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ptfile.checkpoint import read
from ptfile.errors import Error, UsageError
from ptfile.formats import members, sniffing
from ptfile.formats.contract import HEAD, ReaderContext
from ptfile.formats.opener import Opener
from ptfile.formats.survey import FolderSurvey
from ptfile.reports import Problem, problem_of
from ptfile.sources.folders import Folder
from ptfile.sources.locations import StorageOptions, child, display_name, is_url, local_path
from ptfile.text import listing, natural_order


class Candidate(NamedTuple):
    """A file under the folder. One that is not `is_loose` is part of a checkpoint of many files."""

    folder: Folder
    name: str
    path: str
    options: StorageOptions
    is_loose: bool
    opening: ReaderContext


class SearchResult(NamedTuple):
    paths: list[str]
    skipped: list[str]
    gaps: dict[str, Problem]  # for the first of some numbered shards, the one that is missing
    optional: list[str]  # other frameworks' files beside torch's, which may be unreadable here


Wanted = Callable[[Candidate], bool]


def search(location: str, options: StorageOptions, wanted: Wanted, *, whole: bool) -> SearchResult:
    """A checkpoint that is made of many files counts once. `whole` asks for the `gaps`."""
    if not is_url(location) and not os.path.isdir(local_path(location)):
        return SearchResult([location], [], {}, [])
    opener = Opener(storage_options=options, tolerant=True)
    try:
        folder = opener.open_files.resolve(location)
        if not isinstance(folder, Folder):
            return SearchResult([location], [], {}, [])
        folder.most_files = None
        if folder.refusal:
            raise folder.refusal
        held = FolderSurvey(folder, opener)
        claimed = {member.name for member in held.claimed}
        loose = {*held.names, *filter(members.is_litter, folder.files())}
        files = (
            Candidate(folder, name, child(location, name), options, name in loose, opener)
            for name in folder.files()
            if name not in claimed
        )
        taken = {file.name: file for file in files if wanted(file)}
        foreign = {name for name, file in taken.items() if _is_foreign(file)}
        paths = (*(member.path for member in held.claimed), *taken)
        above = {each for path in paths for each in members.parents_of(path) if each != path}
        for member in held.claimed:
            if member.is_foreign:
                # A folder that has other weights too would not open as this member.
                is_shared = member.format and member.path in above
                claimed.remove(member.name)
                foreign.update(member.fellows if is_shared else [member.name])
        gaps = held.gaps(sorted(taken, key=natural_order)) if whole else {}
    finally:
        opener.open_files.close()
    links, hidden = _not_entered(location)
    skipped = [*links, *sorted(loose - taken.keys(), key=natural_order), *hidden]
    if not (names := sorted({*claimed, *taken, *foreign}, key=natural_order)):
        others = f"; skipped {listing(skipped, 3)}" if skipped else ""
        problem = f"no checkpoint was found under this folder{others}"
        raise UsageError(problem, file=display_name(location))
    places = {name: location if name == "." else child(location, name) for name in names}
    return SearchResult(
        list(places.values()),
        [display_name(child(location, name)) for name in skipped],
        {display_name(child(location, name)): problem_of(gap) for name, gap in gaps.items()},
        [display_name(places[name]) for name in foreign] if len(foreign) < len(names) else [],
    )


def _is_foreign(file: Candidate) -> bool:
    return sniffing.by_name(file.name) in ("foreign", "other") and is_foreign_model(file)


def is_model(file: Candidate) -> bool:
    """By its suffix, so that a damaged one is found too; or locally, by a sure signature."""
    if not file.is_loose or members.is_litter(file.name):
        return False
    if sniffing.by_name(file.name) in ("weights", "bin") or is_foreign_model(file):
        return True
    try:
        record = None if is_url(file.path) else file.folder.record(file.name)
        format = sniffing.format_inside(record) if record else None
        if record is None or format is None or format.role == "values":
            return False
        return sniffing.holds_tensors(record.as_source().peek(0, HEAD))
    except (Error, OSError):
        return False


def is_foreign_model(file: Candidate) -> bool:
    """Another framework's, by its content: other programs use some of their suffixes too."""
    if is_url(file.path) and not sniffing.foreign_by_name(file.name):
        return False
    with suppress(Error, OSError):
        if record := file.folder.record(file.name):
            found = sniffing.format_inside(record)
            return bool(sniffing.foreign_inside(record, found, file.name, file.opening))
    return False


def is_model_with_tensors(file: Candidate) -> bool:
    """Only a file that opens, and proves to have no tensor, is left out."""
    if not is_model(file):
        return False
    is_foreign = sniffing.foreign_by_name(file.name)  # as a GGUF vocabulary, it may have none
    if not is_foreign and sniffing.weights_in(file.folder, file.name) == "some":
        return True
    try:
        with read(file.path, Opener(storage_options=file.options), all_tensors=True) as checkpoint:
            return len(checkpoint) > 0
    except (Error, OSError):
        return True


def _not_entered(location: str) -> tuple[list[str], list[str]]:
    """The subfolders that are symbolic links, and those of git and of caches."""
    links: list[str] = []
    hidden: list[str] = []
    if is_url(location):
        return links, hidden
    root = os.fspath(local_path(location))
    for parent, folders, _ in os.walk(root):
        for name in sorted(folders):
            path = os.path.join(parent, name)
            if (is_link := os.path.islink(path)) or name in (".git", ".cache"):
                folders.remove(name)
                shown = os.path.relpath(path, root).replace(os.sep, "/") + "/"
                (links if is_link else hidden).append(shown)
    return links, hidden
