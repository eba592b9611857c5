"""`scan`: every name that loading the file would import, found without importing any."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from typing import Literal, TypeAlias, get_args

from ptfile.errors import Error, LimitError, UsageError, check_choice
from ptfile.float_mode import in_default_float_mode
from ptfile.formats.contract import Contents
from ptfile.formats.foreign.keras import configs
from ptfile.formats.opener import Opener
from ptfile.limits import Limits
from ptfile.operations.scan import places, torch_rules
from ptfile.operations.scan.places import Place
from ptfile.operations.scan.unread_pickles import search_the_rest
from ptfile.pickling.harmful import is_dangerous
from ptfile.pickling.tracing import Tracer
from ptfile.reports import Problem, Report, problem_of
from ptfile.sources.locations import AnySource, StorageOptions, display_name
from ptfile.sources.places import exists, numbered_lines, small_file
from ptfile.text import byte_size, quoted, shorten
from ptfile.trees.names import Names
from ptfile.trees.patterns import Globs, Patterns, as_list
from ptfile.wording import option

Policy: TypeAlias = Literal["dangerous", "foreign", "weights-only"]  # each stricter than the last
POLICIES = get_args(Policy)
AllowFiles: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None
LARGEST_LIST = 1_000_000
_STRAY = r"[^\w.*?\[\]!<>-]"  # a function's name may have <locals> in it


@dataclass(frozen=True)
class ScanReport(Report):
    """The globals that a file names, sorted into `allowed` by torch, `foreign` and `dangerous`.

    A foreign or dangerous global that an `allow` pattern matches is in `accepted` instead. A
    dangerous global is matched only by its exact name. `code` is what another framework's
    loader could run, such as a Keras Lambda layer. `places` says where the foreign and dangerous
    globals are, a few for each.
    """

    format: str | None
    allowed: tuple[str, ...]
    accepted: tuple[str, ...]
    foreign: tuple[str, ...]
    dangerous: tuple[str, ...]
    has_code: bool
    problems: tuple[Problem, ...]
    weights_only: bool
    reasons: tuple[str, ...]
    code: tuple[str, ...] = ()
    places: tuple[Place, ...] = ()
    _fail_on: Policy = field(default="foreign", repr=False, kw_only=True)
    _allow_code: bool = field(default=False, repr=False, kw_only=True)
    # What a command that makes a clean copy must be told.
    _members: tuple[str, ...] = field(default=(), repr=False, compare=False, kw_only=True)
    _unjoined: tuple[str, ...] = field(default=(), repr=False, compare=False, kw_only=True)

    @property
    def ok(self) -> bool:
        if self.problems or self.dangerous or (self.has_code and not self._allow_code):
            return False
        if self._fail_on == "dangerous":
            return True
        return not self.foreign and (self._fail_on == "foreign" or self.weights_only)


@in_default_float_mode
def scan(
    source: AnySource,
    *,
    allow: Globs = None,
    allow_file: AllowFiles = None,
    allow_code: bool = False,
    fail_on: Policy = "foreign",
    member: str | int | None = None,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
) -> ScanReport:
    """List what `torch.load` would import, and say whether `weights_only=True` accepts the file.

    Nested pickles and all of an archive's members are searched. As in torch, CRCs are ignored.

    Args:
        source: A path, a URL, bytes, a binary file object, or a list of the parts or ranks of one
            checkpoint.
        allow: Globs for the globals to accept, besides those that torch allows. One that is known
            to be dangerous must be named exactly.
        allow_file: A file, or several, with more of those: one on each line, and comments after #.
        allow_code: Accept TorchScript and other code that loading would run.
        fail_on: "dangerous" lets foreign globals pass. "weights-only" is as "foreign", and also
            fails whatever `torch.load(weights_only=True)` refuses, allowed here or not.
        member: The one to scan, of several checkpoints in a file or folder; by default all.
        limits: How much a file may ask for.
        storage_options: For fsspec, where there is a URL.

    Returns:
        A report that is `ok` if all was read, and nothing in it fails the policy.

    Raises:
        UsageError: An option is wrong, or a line of `allow_file`.
        OSError: The source cannot be reached.

    Example:
        >>> ptfile.scan("last.ckpt").foreign
        ('argparse.Namespace',)
    """
    check_choice("fail_on", fail_on, POLICIES)
    globs = [*as_list(allow), *read_allow_lists(allow_file, storage_options)]
    accepted, file = Patterns("allow", globs), display_name(source)
    opener = Opener(
        member, limits, storage_options, verify=False, tolerant=True, thorough=True, seeks_code=True
    )
    census, contents = opener.open_files.census, None
    census.tracer = tracer = Tracer(torch_rules.ALLOWED)
    try:
        try:
            contents = opener.open(source)
        except (UsageError, OSError):
            raise
        except Error as error:
            opener.damage.append(error)
        if not (contents and contents.storages):  # salvage would find no more than this did
            opener.damage[:] = [error._drop_salvage_advice() for error in opener.damage]
        reasons = [str(error) for error in opener.damage]
        unjoined = _list_unjoined(contents, opener.budget()) if contents else ()
        if contents:
            reasons += torch_rules.refusals(contents, census, file, unjoined)
        opened = [contents] if contents else _open_each_alone(source, opener)
        found = search_the_rest(opened, opener)
        found.append(Contents("keras", None, code=_find_keras_code(source, opener)))
    finally:
        opener.open_files.close()
    groups: dict[str, list[str]] = {"allowed": [], "accepted": [], "foreign": [], "dangerous": []}
    takes_script = allow_code and any(each.has_code for each in found)
    for name in sorted(census.globals):
        is_wanted = accepted.match(name) or (takes_script and torch_rules.is_torchscript(name))
        if name in torch_rules.ALLOWED:
            groups["allowed"].append(name)
        elif name in globs or (is_wanted and not is_dangerous(name)):
            groups["accepted"].append(name)
        else:
            groups["dangerous" if is_dangerous(name) else "foreign"].append(name)
    suspects, tree = groups["dangerous"] + groups["foreign"], contents.tree if contents else None
    return ScanReport(
        file,
        contents.format if contents else None,
        **{group: tuple(names) for group, names in groups.items()},
        has_code=any(each.has_code or each.code for each in found)
        or any(map(torch_rules.loads_code, census.globals)),
        problems=tuple(dict.fromkeys(map(problem_of, opener.damage))),
        weights_only=not reasons,
        reasons=tuple(dict.fromkeys(reasons)),
        code=tuple(dict.fromkeys(code for each in found for code in each.code)),
        places=places.find_places(suspects, tree, tracer, opener.budget()),
        _fail_on=fail_on,
        _allow_code=allow_code,
        _members=tuple(contents.tree) if contents and contents.format == "several" else (),
        _unjoined=unjoined,
    )


def _list_unjoined(contents: Contents, limits: Limits) -> tuple[str, ...]:
    """List the tensors in which the ranks differ, without saying how to join them."""
    if contents.format != "ranks" or not contents.has_faults:
        return ()
    try:
        tensors = Names(contents.tree, limits).tensors
    except LimitError:
        return ()
    return tuple(name for name, t in tensors.items() if isinstance(t._damage(), UsageError))


def _open_each_alone(source: AnySource, opener: Opener) -> list[Contents]:
    """Open each file of a list that could not be joined: one bad file excuses no other."""
    found = []
    for file in source if isinstance(source, list | tuple) and len(source) > 1 else ():
        with suppress(Error):
            found.append(opener.apart().open(file))
    return found


def _find_keras_code(source: AnySource, opener: Opener) -> list[str]:
    """Find the code in Keras configs, which Keras runs even if the weights are unreadable here."""
    visited = opener.open_files.visited
    for file in source if isinstance(source, list | tuple) else [source]:
        if isinstance(file, str | PathLike) and display_name(file).endswith(configs.WEIGHT_FILES):
            around = opener.open_files.folder_around(file)
            visited += [(around[0], [around[1]])] if around else []
    records = (record for place in visited for record in configs.configs_for(*place))
    return [code for record in dict.fromkeys(records) for code in configs.code_in(record, opener)]


def read_allow_lists(files: AllowFiles, options: StorageOptions) -> list[str]:
    """Read one allow-list or several: a glob on each line, and comments after #."""
    listed = files if isinstance(files, Iterable) and not isinstance(files, str) else [files]
    return [glob for file in listed if file is not None for glob in _read_globs(file, options)]


def _read_globs(file: object, options: StorageOptions) -> Iterator[str]:
    """Yield the globs of one file, and refuse a line that cannot be a glob."""
    if not isinstance(file, str | os.PathLike):
        raise UsageError(f"{option('allow_file')} takes paths, not {type(file).__name__}")
    location = os.fsdecode(file)
    name = display_name(location)
    if exists(location, options) is False:
        raise UsageError(f"the file of {option('allow_file')} does not exist", file=name)
    data = small_file(location, options, LARGEST_LIST + 1)
    if len(data) > LARGEST_LIST:
        raise UsageError(f"an allow-list holds {byte_size(LARGEST_LIST)} at most", file=name)
    # A comment may be in any code page. In a glob, what could not be decoded is a mistake.
    for number, line in numbered_lines(data, "replace"):
        if glob := line.partition("#")[0].replace("\ufeff", "").strip():
            if mistake := _find_mistake(glob):
                raise UsageError(f"line {number}: {quoted(shorten(glob, 60))} {mistake}", file=name)
            yield glob


def _find_mistake(glob: str) -> str | None:
    """Say why a line cannot be a glob for globals, or return None if it can."""
    if stray := re.search(_STRAY, glob):
        return f"has {stray[0]!a} in it; write one bare glob on each line, such as numpy.*"
    if glob.startswith(("!", "-", ".")) or glob.endswith("."):
        return "is no global's name; write one such as argparse.Namespace, or numpy.*"
    if not re.search(r"[.*?]", glob):
        return "can match no global; write module.name, or module.* for all of a module"
    return None
