"""`--recursive`: finds the checkpoints under a folder, and accounts for the other files."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from ptfile.checkpoint import read
from ptfile.errors import CorruptError, Error, NotACheckpointError, UsageError
from ptfile.formats import members, table
from ptfile.formats.contract import ReaderContext, parent_of
from ptfile.formats.opener import Opener
from ptfile.formats.other_frameworks import describe_unread
from ptfile.formats.sniffing import (
    FileKind,
    by_name,
    classify,
    could_hold_code,
    find_weights,
    foreign_by_name,
    is_lost,
)
from ptfile.formats.survey import FolderSurvey, describe_lost_metadata, is_named_as_rank
from ptfile.operations.batch.model_files import find_parts
from ptfile.reports import Problem, problem_of
from ptfile.sources.folders import Folder
from ptfile.sources.locations import StorageOptions, child, display_name, is_url, local_path
from ptfile.text import listing, natural_order

if TYPE_CHECKING:
    from ptfile.operations.scan import ScanReport
    from ptfile.operations.verify import VerifyReport


@dataclass
class Candidate:
    """A file under the folder. One that is not `is_loose` is part of a checkpoint of many files."""

    folder: Folder
    name: str
    path: str
    options: StorageOptions
    is_loose: bool
    opening: ReaderContext

    def classify(self) -> FileKind | None:
        """Look into the file. None stands for a link that leads nowhere."""
        record = self.folder.record(self.name)
        return classify(record, self.name, self.opening) if record else None

    @cached_property
    def is_foreign(self) -> bool:
        """Whether it is another framework's, by content: other programs use those suffixes too."""
        if is_url(self.path) and not foreign_by_name(self.name):
            return False
        with suppress(Error, OSError):
            return (kind := self.classify()) is not None and kind.is_foreign
        return False

    @property
    def is_lost(self) -> bool:
        """Whether it stands in for another framework's weights, as a Git LFS pointer does."""
        if is_url(self.path) and not foreign_by_name(self.name):
            return False
        with suppress(Error, OSError):
            record = self.folder.record(self.name)
            return record is not None and is_lost(record, self.name, self.opening)
        return False

    def is_named_as(self, *kinds: str) -> bool:
        return by_name(self.name) in kinds


class SearchResult(NamedTuple):
    paths: list[str]
    skipped: list[str]
    gaps: dict[str, Problem]  # for the first of some numbered shards, the one that is missing
    optional: list[str]  # other frameworks' files beside torch's, which may be unreadable here
    lost_parts: Sequence[VerifyReport] = ()  # for each model that lacks a listed part or an index


Wanted = Callable[[Candidate], bool]


def search(
    location: str, options: StorageOptions, wanted: Wanted, *, whole: bool, with_parts: bool = False
) -> SearchResult:
    """Find the files that are `wanted`, and each checkpoint of many files once.

    `whole` asks for the `gaps`. `with_parts` asks for the `lost_parts`, and for parts that are links.
    """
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
        parts = find_parts([file.path for file in taken.values()], options)
        loose -= {name for name, file in taken.items() if file.path in parts}
        taken = {name: file for name, file in taken.items() if file.path not in parts}
        foreign = {
            name
            for name, file in taken.items()
            if file.is_named_as("foreign", "other") and file.is_foreign
        }
        paths = (*(member.path for member in held.claimed), *taken)
        above = {each for path in paths for each in members.parents_of(path) if each != path}
        for member in held.claimed:
            if member.is_foreign:
                # A folder that has other weights too would not open as this member.
                is_shared = member.format and member.path in above
                claimed.remove(member.name)
                foreign.update(member.fellows if is_shared else [member.name])
        gaps = held.gaps(sorted(taken, key=natural_order)) if whole else {}
        lost: list[VerifyReport] = []
        linked: list[str] = []
        if with_parts:
            lost, linked = _check_parts(location, folder, opener)
            lost += _check_indexes(location, folder, taken)
            claimed.update(linked)
            # Ranks are checked as their folder, since only all of them show that one is lost.
            for name in list(filter(is_named_as_rank, taken)):
                claimed.add(parent_of(name).rstrip("/") or ".")
                loose.discard(name)
                del taken[name]
    finally:
        opener.open_files.close()
    links, hidden = _find_unentered_folders(location)
    links = [name for name in links if name.rstrip("/") not in linked]
    skipped = [*links, *sorted(loose - taken.keys(), key=natural_order), *hidden]
    if not (names := sorted({*claimed, *taken, *foreign}, key=natural_order)) and not lost:
        others = f"; skipped {listing(skipped, 3)}" if skipped else ""
        others = f", but {unread}" if (unread := describe_unread(skipped)) else others
        problem = f"no checkpoint was found under this folder{others}"
        raise UsageError(problem, file=display_name(location))
    places = {name: location if name == "." else child(location, name) for name in names}
    return SearchResult(
        list(places.values()),
        [display_name(child(location, name)) for name in skipped],
        {display_name(child(location, name)): problem_of(gap) for name, gap in gaps.items()},
        [display_name(places[name]) for name in foreign] if len(foreign) < len(names) else [],
        lost,
    )


def _check_parts(
    location: str, folder: Folder, opener: Opener
) -> tuple[list[VerifyReport], list[str]]:
    """Report on each model under a folder that has lost a part, and list the parts that are links."""
    from ptfile.models.parts import list_parts

    reports, linked = [], []
    lists = (n for n in folder.files() if n.rpartition("/")[2] in (table.PIPELINE, table.MODULES))
    for home in dict.fromkeys(map(parent_of, lists)):
        errors: Sequence[Error] = ()
        try:
            if parts := list_parts(folder.subfolder(home), opener, picks_variant=False):
                errors = parts.find_lost(opener)
                linked += [home + part for part in parts.find_unlisted()]
        except CorruptError as error:
            errors = [error]
        if errors:
            reports.append(_report_on_folder(location, home, errors))
    return reports, linked


def _check_indexes(location: str, folder: Folder, loose: Collection[str]) -> Iterator[VerifyReport]:
    """Report on each folder whose files were found one by one, because their index is missing."""
    from ptfile.models.indexes import require_loadable

    for home in dict.fromkeys(parent_of(name) for name in loose if name.endswith(".distcp")):
        yield _report_on_folder(location, home, [describe_lost_metadata(folder.subfolder(home))])
    with_shards: dict[str, list[str]] = {parent_of(name): [] for name in loose if "-of-" in name}
    for name in folder.files():
        if (home := parent_of(name)) in with_shards:
            with_shards[home].append(name.removeprefix(home))
    for home, files in with_shards.items():
        try:
            require_loadable(folder.subfolder(home), files)
        except CorruptError as error:
            yield _report_on_folder(location, home, [error])


def _report_on_folder(location: str, home: str, errors: Iterable[Error]) -> VerifyReport:
    from ptfile.operations.verify import VerifyReport

    file = display_name(child(location, home.rstrip("/")) if home else location)
    return VerifyReport(file, problems=tuple(map(problem_of, errors)))


def is_model(file: Candidate) -> bool:
    """Take a file by its suffix, so that a damaged one is found too; or locally, by a signature."""
    if not file.is_loose or members.is_litter(file.name):
        return False
    if file.is_named_as("weights", "bin") or file.is_foreign:
        return True
    try:
        kind = None if is_url(file.path) else file.classify()
    except (Error, OSError):
        return False
    return kind is not None and kind.is_checkpoint


def is_model_with_tensors(file: Candidate) -> bool:
    """Take a model, unless it opens and proves to have no tensor."""
    if not is_model(file):
        return False
    # Another framework's file may have none, as a GGUF vocabulary has.
    if not foreign_by_name(file.name) and find_weights(file.folder, file.name) == "some":
        return True
    try:
        with read(file.path, Opener(storage_options=file.options), all_tensors=True) as checkpoint:
            return len(checkpoint) > 0
    except (Error, OSError):
        return True


def can_be_hashed(file: Candidate) -> bool:
    """Take a model, or what is left of one: a list of digests must not lack it in silence."""
    is_lost = file.is_loose and foreign_by_name(file.name) is not None and file.is_lost
    return is_lost or is_model_with_tensors(file)


def can_be_verified(file: Candidate) -> bool:
    """Take all that a reader takes. In a store, where each look is a request, the names must do."""
    if not file.is_loose or members.is_litter(file.name):
        return False
    if file.is_named_as("weights", "bin", "pickle") or file.is_foreign or file.is_lost:
        return True
    if is_url(file.path):
        return file.name.endswith(".npy")
    try:
        kind = file.classify()
        return bool(kind and kind.format and (not kind.may_hide_files or _holds_anything(file)))
    except (Error, OSError):
        return True  # verifying will say why it cannot be read


def might_be_unpickled(file: Candidate) -> bool:
    """Take also pickles with no signature, and those that hide among a checkpoint's own files."""
    if file.is_loose and (file.is_named_as("weights", "bin", "pickle") or file.is_foreign):
        return True
    if not (file.is_loose or _may_be_stray(file.name)):
        return False
    try:
        if (kind := file.classify()) is None:
            return False
        if kind.may_hide_files:
            return file.is_loose and _holds_anything(file)
        if kind.format and not kind.is_foreign:
            return file.is_loose or kind.is_pickle
        return kind.is_pickle or (
            could_hold_code(kind.content, file.opening) and _scan(file).has_code
        )
    except (Error, OSError):
        return True  # the scan will say why it cannot be read


def _may_be_stray(name: str) -> bool:
    """Whether a file in a checkpoint's folder is, by its name, none of that checkpoint's own."""
    base = name.rpartition("/")[2]
    is_own = base.isdecimal() or base.endswith((".distcp", ".metadata", ".debug_pkl"))
    return not is_own and not any(base in format.markers for format in table.FORMATS)


def _holds_anything(archive: Candidate) -> bool:
    """Whether an archive has a checkpoint, a pickle or damage in it."""
    report = _scan(archive)
    is_other = all(problem.kind == NotACheckpointError.__name__ for problem in report.problems)
    return bool(report.format or report.foreign or report.dangerous) or not is_other


def _scan(file: Candidate) -> ScanReport:
    from ptfile.operations.scan import scan  # which most searches do not need

    return scan(file.path, storage_options=file.options)


def _find_unentered_folders(location: str) -> tuple[list[str], list[str]]:
    """List the subfolders that are symbolic links, and those of git and of caches."""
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
