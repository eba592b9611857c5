"""Finds the pickles that no reader ran: in side records, in bytes values and after a file's end."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice

from ptfile.errors import CorruptError, Error, LimitError, UsageError
from ptfile.formats import sniffing, table
from ptfile.formats.contract import HEAD, Contents, Format
from ptfile.formats.opener import Opener
from ptfile.operations.scan import places
from ptfile.pickling.machine import Dialect
from ptfile.pickling.stream import Stream
from ptfile.sources.base import MemorySource, Source, Window
from ptfile.sources.folders import whole_file
from ptfile.sources.records import Record
from ptfile.trees.graph import Graph

LOOK_INTO = 128 << 20  # of a file that is no pickle, but that torch would try as one


def search_the_rest(opened: list[Contents], opener: Opener) -> list[Contents]:
    """Search all that the readers had no use for, and that another program might yet unpickle."""
    open_files, found = opener.open_files, list[Contents]()
    files, tried = dict.fromkeys(open_files.sources), set(open_files.tried)
    searches: deque[Callable[[Opener], list[Contents]]] = deque([lambda _: opened])
    searches += [partial(_search_unmarked, file) for file in files if file not in tried]
    open_files.tried += files
    skimmed: set[Source] = set()
    abandoned = open_files.abandoned
    while searches or abandoned or open_files.tried:
        if open_files.tried:
            source = open_files.tried.pop()
            if source not in skimmed and sniffing.could_be_pickle(_format_of(source)):
                _skim_start(source, opener)
            skimmed.add(source)
            continue
        search = searches.popleft() if searches else partial(_search_abandoned, abandoned.pop())
        try:
            inner = search(opener)
        except (UsageError, OSError):
            raise
        except Error as error:
            opener.damage.append(error)
            continue
        found += inner
        for each in inner:
            searches.append(partial(_search_bytes_values, each.tree))
            searches += [partial(_search_side_record, record) for record in each.side_records]
            for source, offset in each.unread:
                _now_within(places.TRAILING, opener)
                _skim_all(source, offset, opener)
    return found


def _format_of(source: Source) -> Format | None:
    return table.identify(source.peek(0, HEAD))


def _search_unmarked(source: Source, opener: Opener) -> list[Contents]:
    """Read a source that has no known magic, if it could be a pickle that names a global."""
    is_wanted = _format_of(source) is None and sniffing.could_hold_code(source, opener)
    return _read_quietly(source, opener) if is_wanted else []


def _now_within(part: object, opener: Opener) -> None:
    if tracer := opener.open_files.census.tracer:
        tracer.within = part


def _search_abandoned(record: Record, opener: Opener) -> list[Contents]:
    """Search a record of an archive that failed to open, whose damage is already reported."""
    if record.name.endswith(".py"):
        return [Contents("", None, has_code=True)]
    with suppress(CorruptError):
        _now_within(None, opener)  # it may be the main pickle
        return _search_record(record, opener.apart())
    return []


def _search_side_record(record: Record, opener: Opener) -> list[Contents]:
    _now_within(places.side_record(record.name), opener)
    return _search_record(record, opener)


def _search_record(record: Record, opener: Opener) -> list[Contents]:
    """Search one record of an archive, as a run of pickles if its name ends with "pkl"."""
    if not record.nbytes or record.error:
        return []
    source = record.as_source()
    format = _format_of(source)
    if record.name.lower().endswith("pkl") and (format is None or format.name == "pickle"):
        _skim_all(source, 0, opener, must_be_whole=format is not None)
        return _search_unmarked(source, opener)
    return _read_quietly(source, opener) if format else _search_unmarked(source, opener)


def _search_bytes_values(tree: object, opener: Opener) -> list[Contents]:
    found = []
    for value in Graph(tree, opener.budget()).values.values():
        if isinstance(value, bytes | bytearray) and table.identify(bytes(value[:HEAD])):
            _now_within(value, opener)
            found += _read_quietly(MemorySource(value, embedded=True), opener)
    return found


def _read_quietly(source: Source, opener: Opener) -> list[Contents]:
    """Try a source as a checkpoint. A false lead is no damage, but exceeding a limit is raised."""
    opener.work.spend(1000 + source.size // 4)
    try:
        return [opener.apart().read(whole_file(source, ""))]
    except (LimitError, UsageError, OSError):
        raise
    except Error:
        return []


def _skim_start(source: Source, opener: Opener) -> None:
    """Run the start of a source as pickles, and forget what only looked like extension codes.

    A small msgpack map begins with one of pickle's extension codes, which alone name nothing.
    """
    names = opener.open_files.census.globals
    known = len(names)
    _skim_all(source, 0, opener)
    added = list(islice(reversed(names), len(names) - known))
    if all(name.startswith("copyreg.extension_") for name in added):
        for name in added:
            del names[name]


def _skim_all(source: Source, offset: int, opener: Opener, *, must_be_whole: bool = False) -> None:
    """Run one pickle after another from `offset`, only to note the globals that they name."""
    length = source.size - offset if must_be_whole else min(source.size - offset, LOOK_INTO)
    stream, count = Stream(Window(source, offset, length), opener.limits), 0
    try:
        while stream.tell() < length:
            opener.unpickle(stream, Dialect())
            count += 1
    except Error as error:
        if isinstance(error, LimitError) or (must_be_whole and not count):
            opener.damage.append(error)
