"""`scan`: every name that loading the file would import, found without importing any."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ptfile.errors import Error, LimitError, UsageError
from ptfile.formats import opener, sniff
from ptfile.formats.session import Session
from ptfile.limits import Limits
from ptfile.operations import torch_rules
from ptfile.operations.reports import Problem, Report, problem_of
from ptfile.pickling.machine import Dialect
from ptfile.pickling.stream import Stream
from ptfile.sources.base import MemorySource, Source, Window
from ptfile.sources.locations import AnySource, StorageOptions, display_name
from ptfile.trees.graph import Graph
from ptfile.trees.patterns import Globs, as_list, glob_matches

LOOK_INTO = 128 << 20  # of a file that is no pickle, but that torch would try as one


@dataclass(frozen=True)
class ScanReport(Report):
    """The globals are sorted into `allowed` by torch, `foreign` and `dangerous`.

    Those of the last two that an `allow` pattern matches are in `accepted` instead.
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

    @property
    def ok(self) -> bool:
        return not (self.foreign or self.dangerous or self.has_code or self.problems)


def scan(
    source: AnySource,
    *,
    allow: Globs = None,
    member: str | int | None = None,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
) -> ScanReport:
    """List what `torch.load` would import, and say whether `weights_only=True` accepts the file.

    Nested pickles and all of an archive's members are searched. As in torch, CRCs are ignored.
    """
    session = opener.new_session(
        member, limits, storage_options, verify=False, tolerant=True, thorough=True
    )
    format, tree = None, None
    try:
        try:
            format, tree, *_ = opener.read(source, session)
        except (UsageError, OSError):
            raise
        except Error as error:
            session.damage.append(error)
        reasons = torch_rules.refusals(format, session, display_name(source))
        _search_the_rest(tree, session)
    finally:
        session.close()
    groups: dict[str, list[str]] = {"allowed": [], "accepted": [], "foreign": [], "dangerous": []}
    for name in sorted(session.census.globals):
        if name in torch_rules.ALLOWED:
            groups["allowed"].append(name)
        elif any(glob_matches(glob, name) for glob in as_list(allow)):
            groups["accepted"].append(name)
        else:
            groups["dangerous" if torch_rules.is_dangerous(name) else "foreign"].append(name)
    return ScanReport(
        display_name(source),
        format,
        **{group: tuple(names) for group, names in groups.items()},
        has_code=session.facts.has_code,
        problems=tuple(dict.fromkeys(map(problem_of, session.damage))),
        weights_only=not reasons,
        reasons=tuple(reasons),
    )


def _search_the_rest(tree: Any, session: Session) -> None:
    """Whatever the readers had no use for, and another program might yet unpickle."""
    for source in list(session.sources):
        if sniff.sniff(source.peek(0, sniff.HEAD)) in (None, sniff.SAFETENSORS):
            _skim_all(source, 0, session)
    trees, searched = [tree], 0
    while trees or searched < len(session.side_records):
        try:
            if trees:
                trees += _nested(trees.pop(), session)
                continue
            record, searched = session.side_records[searched], searched + 1
            if record not in session.parsed and record.nbytes:
                kind = sniff.sniff(record.as_source().peek(0, sniff.HEAD))
                if record.name.lower().endswith("pkl") and kind in (None, sniff.PICKLE):
                    _skim_all(record.as_source(), 0, session, must_be_whole=kind is not None)
                elif kind:
                    trees += _read_quietly(record.as_source(), session)
        except (UsageError, OSError):
            raise
        except Error as error:
            session.damage.append(error)
    for source, offset in session.unread:
        _skim_all(source, offset, session)


def _nested(tree: Any, session: Session) -> list[Any]:
    blobs = [
        v for v in Graph(tree, session.limits).values.values() if isinstance(v, bytes | bytearray)
    ]
    return [
        inner
        for blob in blobs
        if sniff.sniff(bytes(blob[: sniff.HEAD]))
        for inner in _read_quietly(MemorySource(blob, embedded=True), session)
    ]


def _read_quietly(source: Source, session: Session) -> list[Any]:
    """Bytes that only look like a checkpoint are no damage; running out of allowance is."""
    known = len(session.damage)
    session.work.spend(1000 + source.size // 4)
    try:
        return [session.read(source).tree]
    except Error as error:
        if isinstance(error, LimitError | UsageError | OSError):
            raise
        return []
    finally:
        del session.damage[known:]


def _skim_all(
    source: Source, offset: int, session: Session, *, must_be_whole: bool = False
) -> None:
    length = source.size - offset if must_be_whole else min(source.size - offset, LOOK_INTO)
    stream, count = Stream(Window(source, offset, length), session.limits), 0
    try:
        while stream.tell() < length:
            session.unpickle(stream, Dialect())
            count += 1
    except Error as error:
        if isinstance(error, LimitError) or (must_be_whole and not count):
            session.damage.append(error)
