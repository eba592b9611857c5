"""Opens a zip as an archive of records, or says how it is damaged."""

from __future__ import annotations

from ptfile.errors import CorruptError, Error
from ptfile.formats.containers import zip_directory
from ptfile.formats.containers.zip_directory import End, PackedRecord
from ptfile.formats.contract import HEAD, Contents, ReaderContext
from ptfile.formats.dialect import FileDialect
from ptfile.formats.magic import EMPTY_NPZ
from ptfile.sources.base import Source
from ptfile.sources.records import Record, lost_record

WALK_COST = 500
NEAR_THE_END = 128 << 10  # a comment can be 64 KiB; anything further is trailing data


def recognise(source: Source, opening: ReaderContext) -> bool:
    """A zip whose first bytes are damaged, or one that is dressed up as another format."""
    return zip_directory.find_end(source, NEAR_THE_END) is not None


def read(source: Source, opening: ReaderContext) -> Contents:
    if source.peek(0, HEAD) == EMPTY_NPZ:
        return Contents("npz", {})
    try:
        end = zip_directory.find_end(source, NEAR_THE_END) or _distant_end(source, opening)
        opening.work.spend(end.directory_size)
        records, stop = (
            zip_directory.read_directory(source, end, keep_crcs=opening.checks_crcs),
            end.stop,
        )
    except CorruptError as error:
        from ptfile.formats.containers.zip_walk import walk

        opening.damaged(error)
        records, stop = [], source.size
        for record in walk(source):
            opening.work.spend(WALK_COST)
            records.append(record)
    try:
        opening.expansion.spend(sum([r.nbytes for r in records if type(r) is PackedRecord]))
    except Error as error:
        raise error._at(file=source.name) from None
    archive = zip_directory.as_archive(records, source.name)
    for record in archive.shadowed:
        opening.damaged(two_records(record))
        archive.records.get(record.name, record).lose(two_records(record))
    contents = opening.unwrap(archive)._replace(end=stop)
    signature = source.peek(0, 4)
    if signature != zip_directory.LOCAL_SIGNATURE and any(not r.position for r in records):
        return _with_lost_signature(contents, signature, source.name, opening)
    return contents


def _with_lost_signature(
    contents: Contents, found: bytes, file: str, opening: ReaderContext
) -> Contents:
    """GPT-SoVITS writes its version there. No value is harmed, but other readers refuse it."""
    problem = f"the zip's first bytes were overwritten ({found.hex(' ')} for 50 4b 03 04)"
    try:
        opening.damaged(CorruptError(problem, file=file))
    except CorruptError:  # the caller does not collect damage, and this is no reason to stop
        caution = f"{file}: {problem}; it was read by its directory"
        contents = contents._replace(cautions=[*contents.cautions, caution])
    return contents._replace(torch_objection=problem)


def two_records(record: Record) -> Error:
    problem = "two different records have this name, and readers disagree on which one counts"
    return record.blame(CorruptError(problem))


def _distant_end(source: Source, opening: ReaderContext) -> End:
    needed = _least_size(source, opening)
    if needed <= source.size and not source.remote:
        if end := zip_directory.find_end(source, source.size):
            return end
        tail = source.peek(max(source.size - 98, 0), 98)
        if tail[-22:].startswith(zip_directory.END_SIGNATURE) and _is_own_end(tail, source):
            raise zip_directory.damaged_directory(source)
    raise source.truncated(max(needed, source.size + 1))


def _is_own_end(tail: bytes, source: Source) -> bool:
    """False for the end of a zip that lies inside a record, at which the file was cut."""
    *_, size, offset, _ = zip_directory.END.unpack(tail[-22:])
    return bool(source.size - size - offset <= 98 or offset == zip_directory.SATURATED)


class _StorageSizes(FileDialect):
    def __init__(self, opening: ReaderContext, file: str) -> None:
        super().__init__(opening, file)
        self.sizes: dict[str, int] = {}

    def record(self, key: str, nbytes: int, itemsize: int) -> Record:
        self.sizes[key] = nbytes
        return lost_record(self.file, key, nbytes, CorruptError("not read"))


def _least_size(source: Source, opening: ReaderContext) -> int:
    """What the first record tells of the whole: torch puts its pickle there."""
    from ptfile.formats.containers.zip_walk import walk

    header = source.peek(0, 300)
    is_pickle_first = b"data.pkl" in header[30:]
    has_sizes = len(header) >= 30 and not header[6] & 8
    first = next(walk(source), None) if is_pickle_first or has_sizes else None
    if first is None or not first.is_stored:
        return int(getattr(first, "packed_size", 0))
    sizes = _StorageSizes(opening, source.name)
    if is_pickle_first:
        try:
            sizes.load_record(first)
        except Error:
            return first.nbytes
    framing = zip_directory.LOCAL.size + zip_directory.ENTRY.size
    return first.nbytes + sum(sizes.sizes.values()) + framing * (len(sizes.sizes) + 1)
