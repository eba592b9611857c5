"""Chooses the files beside a model's weights that go into the folder that is made of it.

A training folder also holds scripts, logs and keys. So a file is copied only if a loader reads it
or the caller asks for it, and every other one is reported.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.errors import CorruptError, warn
from ptfile.formats import members, sniffing
from ptfile.formats.contract import parent_of
from ptfile.formats.loader_choice import choose_weights
from ptfile.formats.open_files import is_lfs_pointer
from ptfile.formats.opener import Opener
from ptfile.formats.table import OWN_WEIGHTS
from ptfile.losses import Loss
from ptfile.models.folders import (
    ADAPTER_CONFIG,
    CONFIG,
    MODULES,
    PIPELINE,
    folder_of,
    has_config,
    stem_of,
    within,
)
from ptfile.models.loader_files import (
    USUAL_FILES,
    find_code,
    is_card_or_licence,
    is_cut_short,
    is_loader_file,
)
from ptfile.sources.folders import Directory, Folder, inside
from ptfile.sources.output import is_blob
from ptfile.sources.records import Record
from ptfile.text import listing, quoted
from ptfile.trees.patterns import matches_nothing
from ptfile.wording import option

LONGEST_PATH, LONGEST_NAME = 900, 255  # in bytes; macOS has room for paths of 1,024
WEIGHTS, TRAINING, UNUSED = "other weights", "training state", "no loader reads it"
_DCP_SUFFIXES = (".distcp", ".metadata")
_PICKLE, _UNSAFE_NAME = "a pickle", "a name that is no safe path"
_POINTER, _OUTSIDE = "a Git LFS pointer", "a link that leads out of the folder"
_UNLIKE, _CUT_SHORT = "a link to a file that no loader reads", "empty or cut short"


class SideFiles(NamedTuple):
    """The files to copy, and the reason for each that stays behind."""

    records: dict[str, Record]
    left_out: dict[str, str]  # a subfolder of which nothing is copied is one entry, with its slash
    losses: Sequence[Loss] = ()  # for the files that a loader needs, and that cannot be copied

    def other_weights(self) -> list[str]:
        return [name for name, reason in self.left_out.items() if reason == WEIGHTS]


def find_beside(checkpoint: Checkpoint, copy: Sequence[str]) -> tuple[SideFiles, str]:
    """Find the side files of one checkpoint, and the name of its weights if a loader knows that."""
    model, contents = folder_of(checkpoint), checkpoint._contents
    if model is None:
        if copy:
            raise matches_nothing("copy", copy[0], (), checkpoint._file)
        return SideFiles({}, {}), ""
    folder, read = model.folder, {record.source.name for record in contents.storages}
    leaves = {re.split(r"[/\\]", name)[-1] for name in read}
    name = model.weights or (leaves.pop() if len(leaves) == 1 else choose_weights(folder))
    own_config = (
        [OWN_WEIGHTS[name]] if name in OWN_WEIGHTS and folder.has(OWN_WEIGHTS[name]) else []
    )
    # The config beside a file of any other name may be another model's.
    is_model = not model.weights or own_config or _is_models_file(folder, name)
    if not (is_model or copy):
        stray = {CONFIG: "the source is not named as its weights are"} if folder.has(CONFIG) else {}
        return SideFiles({}, stray), name
    parts = [""] if is_model else []
    found = find_side_files(folder, parts, checkpoint._opener, [*copy, *own_config], read)
    if checkpoint.format == "dcp":  # its chunks are opened later, so they are not in `read`
        others = {n: why for n, why in found.left_out.items() if not n.endswith(_DCP_SUFFIXES)}
        found = found._replace(left_out=others)
    unread = set() if model.weights else set(contents.passed_over)
    converted = [n for n in found.other_weights() if "/" not in n and n not in unread]
    return without_own_weights(found, [name] if model.weights else [name, *converted]), name


def _is_models_file(folder: Folder, name: str) -> bool:
    """Whether the folder has a config, and loaders know this name or the config gives it."""
    with suppress(CorruptError):
        return has_config(folder) and (bool(stem_of(name)) or choose_weights(folder) == name)
    return False


def find_side_files(
    folder: Folder,
    parts: Collection[str],
    opener: Opener,
    copy: Sequence[str],
    weights: Collection[str] = (),
    is_wanted: Callable[[str], bool] = lambda _: True,
) -> SideFiles:
    """Sort a folder's files. `parts` are the subfolders that a loader reads; the root is ""."""
    homes = {f"{part}/" if part else "" for part in parts} | ({""} if parts else set())
    names = dict.fromkeys(folder.files())
    is_listed = bool(names)
    if not is_listed:
        warn(f"{folder.name}: it cannot be listed, so only side files with usual names are found")
        guesses = [*(home + name for home in sorted(homes) for name in USUAL_FILES), *copy]
        names = dict.fromkeys(name for name in guesses if _is_safe_path(name) and folder.has(name))
    elif isinstance(folder, Directory):  # whose listing does not enter a part that is a link
        linked = [part for part in parts if os.path.islink(os.path.join(folder.name, part))]
        names |= {within(p, name): None for p in linked for name in folder.subfolder(p).files()}

    def has(name: str) -> bool:
        return _is_safe_path(name) and (name in names if is_listed else folder.has(name))

    def is_read_by_loader(name: str) -> bool:
        above = homes.intersection(members.parents_of(name))
        return any(is_loader_file(name.removeprefix(home)) for home in above)

    needed = {name for name in names if is_read_by_loader(name) and is_wanted(name)}
    configs = [name for name in needed if name.endswith(("config.json", PIPELINE, MODULES))]
    needed.update(find_code(folder, filter(has, configs), has, opener) if homes else ())
    asked = _match_globs(copy, names, folder.name)
    folders = {parent for name in names for parent in members.parents_of(name)}
    found, losses = SideFiles({}, {}), []
    for name in sorted({*names, *needed}):
        if name not in needed and (name not in asked or _would_shadow(name, homes)):
            found.left_out[name] = _describe_unused(name)
            continue
        outcome: Record | str = _UNSAFE_NAME
        if _is_safe_path(name) and f"{name}/" not in folders:
            outcome = "" if name in copy else _check_link(folder, name, parts, name in asked)
            outcome = outcome or _inspect(folder, name, name in asked, weights)
        if isinstance(outcome, Record):
            found.records[name] = outcome
            continue
        found.left_out[name] = outcome
        if name in asked or not is_card_or_licence(name):
            problem = f"{folder.name}: {quoted(name)} cannot be copied, as it is {outcome}"
            losses.append(Loss("incomplete", problem, _advise(outcome, name)))
    return SideFiles(found.records, _fold_subfolders(found, homes), losses)


def _advise(obstacle: str, name: str) -> str:
    if obstacle == _POINTER:
        return "run `git lfs pull` in the clone"
    if obstacle == _CUT_SHORT:
        return "copy or download it again"
    if obstacle in (_PICKLE, WEIGHTS, _OUTSIDE, _UNLIKE):
        return f"if you trust it, name it with {option('copy', shlex.quote(name))}"
    return "put the file itself there"


def _match_globs(globs: Sequence[str], names: Collection[str], folder: str) -> set[str]:
    """Find the files that the globs match, as a shell would, and all below the folders that do."""
    matched: set[str] = set()
    for glob in globs:
        steps = [step for step in glob.replace(os.sep, "/").split("/") if step not in ("", ".")]
        found = [name for name in names if name == glob or _matches(steps, name.split("/"))]
        if not (steps and found):
            raise matches_nothing("copy", glob, names, folder)
        matched.update(found)
    return matched


def _matches(globs: Sequence[str], steps: Sequence[str]) -> bool:
    """Match a path step by step. Only a glob with a dot in front matches a hidden step."""
    if not globs:
        return not any(step.startswith(".") for step in steps)
    if not steps or (steps[0].startswith(".") and not globs[0].startswith((".", "**"))):
        return False
    if globs[0] == "**":
        may_enter = len(steps) <= members.DEEPEST and not steps[0].startswith(".")
        return _matches(globs[1:], steps) or (may_enter and _matches(globs, steps[1:]))
    return fnmatchcase(steps[0], globs[0]) and _matches(globs[1:], steps[1:])


def _would_shadow(name: str, homes: Collection[str]) -> bool:
    """Whether a loader could take this file for the weights that are written."""
    return parent_of(name) in {"", *homes} and bool(stem_of(name.rpartition("/")[2]))


def _describe_unused(name: str) -> str:
    if sniffing.is_training_state(name):
        return TRAINING
    is_weights = sniffing.by_name(name) in ("weights", "foreign")
    is_shard = name.endswith(".bin") and stem_of(name.rpartition("/")[2])
    return WEIGHTS if is_weights or is_shard else UNUSED


def _is_safe_path(name: str) -> bool:
    """Whether a name, which may be an archive's, can be given to a file below the target."""
    steps = os.fsencode(name).split(b"/")
    if len(steps) > members.DEEPEST or sum(map(len, steps)) > LONGEST_PATH or "\0" in name:
        return False
    return all(
        0 < len(step) <= LONGEST_NAME and os.path.basename(step) == step and step != b".."
        for step in steps
    )


def _inspect(folder: Folder, name: str, is_asked: bool, weights: Collection[str]) -> Record | str:
    """Return the record of a file that is to be copied, or the reason why it cannot be."""
    is_local = isinstance(folder, Directory)
    try:
        # A directory's own listing may have names, such as "1:1.txt", that Windows takes for roots.
        record = folder.record(f"./{name}" if is_local else inside(name, folder.name))
    except CorruptError:
        return _UNSAFE_NAME
    except PermissionError:
        if not is_local:
            raise
        return "a file that may not be read"
    if record is None:
        return "no file, or a link that cannot be followed"
    if is_lfs_pointer(record.as_source()):
        return _POINTER
    if is_asked:
        return record
    if not folder.is_archive and record.source.name in weights:
        return WEIGHTS
    return _describe_content(name, record) or record


def _check_link(folder: Folder, name: str, parts: Collection[str], is_asked: bool) -> str:
    """Say why a symbolic link may not be followed. One from a stranger could lead to a secret."""

    def resolve(path: str) -> Path:
        return Path(os.path.realpath(os.path.join(folder.name, path)))

    end, root = resolve(name), resolve("")
    if not isinstance(folder, Directory) or is_blob(str(end)):
        return ""
    linked_parts = [path for path in map(resolve, parts) if path not in root.parents]
    if not any(map(end.is_relative_to, (root, *linked_parts))):
        return _OUTSIDE
    is_alike = end.name == name.rpartition("/")[2] or is_loader_file(end.name)
    return "" if is_alike or is_asked else _UNLIKE


def _describe_content(name: str, record: Record) -> str:
    """Tell a pickle or weights that hide under the name of a side file, or a file that is cut short."""
    if is_cut_short(name, record):
        return _CUT_SHORT
    kind = sniffing.classify(record)
    if kind.format is None:
        return _PICKLE if kind.is_pickle else ""
    if kind.format.name == "npy" and name.endswith(".npy"):  # such as a speaker's embedding
        header = kind.content.peek(0, sniffing.SHORT_LOOK).partition(b"\n")[0]
        return _PICKLE if b"|O" in header else ""
    is_pickle = kind.tensors == "none" or (kind.tensors == "unseen" and kind.is_pickle)
    return _PICKLE if is_pickle else WEIGHTS


def _fold_subfolders(found: SideFiles, homes: Collection[str]) -> dict[str, str]:
    """Name a subfolder of which nothing is copied in place of its files."""
    used = {parent for name in (*found.records, *homes, "") for parent in members.parents_of(name)}
    folded: dict[str, str] = {}
    for name, reason in found.left_out.items():
        unused = (parent for parent in members.parents_of(name) if parent not in used)
        entry = next(unused, name) if reason in (WEIGHTS, TRAINING, UNUSED) else name
        if folded.get(entry, UNUSED) == UNUSED:
            folded[entry] = reason
    return folded


def without_own_weights(found: SideFiles, entries: Collection[str]) -> SideFiles:
    """Strike the weights that were converted, given by their name or their index's, off the list."""

    def family(name: str) -> list[str]:  # in any order, as a variant's place differs
        whole = re.sub(r"-\d+-of-\d+|\.index(?=\.)|\.json$", "", name.rpartition("/")[2])
        return [parent_of(name), *sorted(whole.split("."))]

    own = [family(name) for name in entries]
    left_out = {name: why for name, why in found.left_out.items() if family(name) not in own}
    return found._replace(left_out=left_out)


def without_adapter_config(found: SideFiles) -> SideFiles:
    """Leave out the file by which a loader would add an adapter to a model that has it folded in."""
    records = dict(found.records)
    if records.pop(ADAPTER_CONFIG, None) is None:
        return found
    left_out = {**found.left_out, ADAPTER_CONFIG: "it would make loaders look for an adapter"}
    return found._replace(records=records, left_out=left_out)


def warn_of_unread(names: Collection[str], file: str) -> None:
    if names:
        warn(f"{file}: it also holds weights that are not read ({listing(list(names), 20)})")
