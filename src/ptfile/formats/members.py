"""Finds the checkpoints in a folder or an archive."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from typing import NamedTuple

from ptfile.errors import CorruptError, Error, NotACheckpointError, UnsupportedError
from ptfile.formats import sniffing, table
from ptfile.formats.contract import Claim, Format, ReaderContext
from ptfile.formats.loader_choice import choose_weights
from ptfile.formats.other_frameworks import describe_unread
from ptfile.sources.folders import Folder
from ptfile.sources.records import Record
from ptfile.text import listing

LOOK_COST = 100
DEEPEST = 64  # subfolders above a checkpoint's own files
_MODEL_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")  # a damaged one may be the one meant
_MARKER_ENDINGS = tuple(
    marker.rpartition("*")[2] for format in table.FORMATS for marker in format.markers
)
_LAST_LETTERS = {letter for ending in _MARKER_ENDINGS for letter in ending[-1] + ending[-1].upper()}


class Member(NamedTuple):
    """A subfolder of a known format; or with no `format`, a file that is told by its content.

    For numbered shards without an index, `path` is a glob and `fellows` are the shards.
    """

    path: str
    format: Format | None = None
    fellows: Collection[str] = ()
    is_shard_set: bool = False
    is_foreign: bool = False

    @property
    def name(self) -> str:
        return self.path.rstrip("/") or "."

    def without_own(self, names: Iterable[str]) -> list[str]:
        """The names that are none of a subfolder's own files. Like torch, it ignores case."""
        if self.format is None:
            return list(names)
        owns = re.compile(self.format.owns, re.IGNORECASE | re.DOTALL).fullmatch
        path, skip = self.path, len(self.path)
        if owns("data/0"):  # numbered storages are nearly all of the names, and quicker told so
            storages = path + "data/"
            names = [name for name in names if name.rstrip("0123456789") != storages]
        return [name for name in names if not (name.startswith(path) and owns(name, skip))]


class LooseFiles(NamedTuple):
    likely: list[str]
    possible: list[str]  # pickles and arrays, which could be meant too
    others: list[Record]
    foreign: list[str]  # other frameworks' files
    doubtful: list[str]  # those that are only named so; they are among `others`


def default_member(folder: Folder, opening: ReaderContext) -> Member | None:
    """What a directory stands for by convention, found without listing it."""
    for format in table.FORMATS:
        names = [choose_weights(folder)] if format.name == "huggingface" else format.defaults
        for name in filter(folder.has, filter(None, names)):
            # An index may be long, so its shards are not looked for until it is read.
            if name.endswith(table.INDEX):
                return Member(name)
            for claim in table.module_of(format).claims(folder, [name], opening):
                return _member(claim, format)
    return None


def zero_step(folder: Folder, opening: ReaderContext) -> Member | None:
    """The ZeRO step that `latest` names, or else the only one."""
    format = table.BY_NAME["deepspeed"]
    reader = table.module_of(format)
    files = [name for name in folder.files() if name.count("/") == 1]
    steps = {claim.path for claim in reader.claims(folder, files, opening)}
    for claim in reader.claims(folder, ["latest"], opening):
        if claim.path in steps or not folder.files():  # a web server cannot list
            return Member(claim.path, format)
    return Member(steps.pop(), format) if len(steps) == 1 else None


def sort_out(
    folder: Folder, opening: ReaderContext, known: Sequence[Member] = ()
) -> tuple[list[Member], list[str]]:
    """The checkpoints that are made of many files, and the files that are part of none.

    The `known` ones are indexes with their shards, and are not read again.
    """
    members = list(known)
    claimed = {name for member in known for name in (member.path, *member.fellows)}
    owned: dict[str, Member] = {}
    claims = _claims(folder, [name for name in folder.files() if name not in claimed], opening)
    for claim, format in sorted(claims, key=lambda found: _depth(found[0])):
        if claim.path not in claimed and not is_owned(claim.path, owned):
            members.append(member := _member(claim, format))
            claimed.update((claim.path, *claim.fellows))
            if member.format and not member.is_foreign:
                owned[member.path] = member
    files = folder.files()
    if owned:  # this settles a torch zip's storages in one step
        files = next(iter(owned.values())).without_own(files)
    rest = [name for name in files if name not in claimed]
    return members, [name for name in rest if not (is_owned(name, owned) or is_litter(name))]


def is_owned(name: str, owners: Mapping[str, Member]) -> bool:
    above = (owners[parent] for parent in parents_of(name) if parent in owners)
    return any(not owner.without_own([name]) for owner in above)


def parents_of(name: str) -> list[str]:
    """Every subfolder that a name lies in, from the outermost."""
    return ["", *(name[: slash.end()] for slash in islice(re.finditer("/", name), DEEPEST))]


def _claims(
    folder: Folder, files: list[str], opening: ReaderContext
) -> Iterator[tuple[Claim, Format]]:
    # Storages, which are nearly all of the names, end in a digit, which hardly a marker does.
    candidates = [
        name
        for name in files
        if name[-1:] in _LAST_LETTERS
        and name.lower().endswith(_MARKER_ENDINGS)
        and not is_litter(name)
    ]
    for format in table.FORMATS:
        names = [name for name in candidates if any(_is_marked(name, m) for m in format.markers)]
        if names:
            for claim in table.module_of(format).claims(folder, names, opening):
                yield claim, format


def _is_marked(name: str, marker: str) -> bool:
    path = "/" + name.lower()
    return fnmatchcase(path, f"*/{marker}") if "*" in marker else path.endswith(f"/{marker}")


def _is_subfolder(path: str) -> bool:
    return path[-1:] in ("/", "")


def _member(claim: Claim, format: Format) -> Member:
    whole = format if _is_subfolder(claim.path) else None
    return Member(claim.path, whole, claim.fellows, is_foreign=format.is_foreign)


def _depth(claim: Claim) -> tuple[int, bool]:
    return claim.path.count("/"), not _is_subfolder(claim.path)


def is_litter(name: str) -> bool:
    return "__MACOSX/" in name or name.rpartition("/")[2].startswith("._")


def litter(folder: Folder) -> list[Record]:
    """What macOS adds to an archive."""
    return [
        record for name in folder.files() if is_litter(name) and (record := folder.record(name))
    ]


def sort_loose(folder: Folder, names: list[str], opening: ReaderContext) -> LooseFiles:
    """Sort single files by how likely each is to be the checkpoint that is meant."""
    loose = LooseFiles([], [], [], [], [])
    for name in names:
        if not (record := folder.record(name)):
            continue
        opening.work.spend(LOOK_COST)
        named = sniffing.by_name(name)
        try:
            kind = sniffing.classify(record, name, opening)
        except UnsupportedError:  # it is encrypted; reading it will say so
            if named in ("weights", "bin"):
                loose.likely.append(name)
            else:
                loose.others.append(record)
            continue
        except CorruptError as error:
            opening.damaged(error)
            continue
        if kind.is_foreign:
            loose.foreign.append(name)
        elif kind.format:
            is_likely = kind.format.role != "values" or kind.names_arrays(sniffing.SHORT_LOOK)
            (loose.likely if is_likely else loose.possible).append(name)
        elif named in ("weights", "pickle"):  # whatever it holds: it may be the damaged one
            is_likely = name.endswith(_MODEL_SUFFIXES) or name in table.MODEL_FILES
            (loose.likely if is_likely else loose.possible).append(name)
        else:
            loose.others.append(record)
            if sniffing.foreign_by_name(name):
                loose.doubtful.append(name)
    return loose


def none_found(folder: Folder, names: list[str]) -> Error:
    what = "archive" if folder.is_archive else "folder"
    if any(re.search(r"(^|/)data/\d+$", name) for name in names):
        return CorruptError(f"this {what} has storages, but data.pkl is missing", file=folder.name)
    if unread := describe_unread(names):
        return NotACheckpointError(f"ptfile does not read {unread}", file=folder.name)
    held = f"; it holds {listing(names)}" if names else ""
    return NotACheckpointError(f"there is no checkpoint in this {what}{held}", file=folder.name)
