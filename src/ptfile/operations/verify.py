"""`verify`: read everything once, and name what is damaged."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

from ptfile.checkpoint import Checkpoint, is_damage
from ptfile.collector import CollectorPaused
from ptfile.errors import Error, UsageError
from ptfile.formats import opener
from ptfile.limits import Limits
from ptfile.operations.reports import Problem, Report, problem_of
from ptfile.sources import jobs
from ptfile.sources.jobs import Job, Progress
from ptfile.sources.locations import AnySource, StorageOptions, display_name
from ptfile.sources.reader import Reader, is_small, threads_for
from ptfile.sources.records import Record
from ptfile.tensors.base import MetaTensor, Tensor
from ptfile.text import counted, listing

_STREAM_CHECKSUMS = {"gzip", "zlib", "bzip2", "xz"}


@dataclass(frozen=True)
class VerifyReport(Report):
    """`checksums` says whether every stored tensor byte was checked against one."""

    format: str | None = None
    tensors: int = 0
    nbytes: int = 0
    checksums: bool = False
    problems: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(
    source: AnySource,
    *,
    member: str | int | None = None,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> VerifyReport:
    """Check structure, bounds and checksums in constant memory. Damage is returned, not raised.

    Of a file that holds several checkpoints, all are checked unless `member` picks one.
    """
    jobs.thread_count(threads)
    session = opener.new_session(member, limits, storage_options, tolerant=True, thorough=True)
    try:
        with CollectorPaused(), Checkpoint(source, session, all_tensors=True) as checkpoint:
            found = find_damage(checkpoint, threads, progress, side_records=True)
    except (UsageError, OSError):
        raise
    except Error as error:
        errors = {str(each): each for each in (*session.damage, error)}.values()
        return VerifyReport(display_name(source), problems=tuple(map(problem_of, errors)))
    records = [record for record in _records(checkpoint) if record.nbytes]
    is_wrapped = not _STREAM_CHECKSUMS.isdisjoint(session.wrappers)
    unchecked = [r for r in records if not r.crc and not r.error and r not in session.covered]
    is_bare = checkpoint.format in ("pickle", "npy") and not session.covered
    has_checksums = is_wrapped or not (unchecked or is_bare)
    notes = [f"{source.size - end:,} bytes follow the checkpoint" for source, end in session.unread]
    if not has_checksums:
        some = "this file has" if len(unchecked) == len(records) else "some of its tensors have"
        notes.append(f"{some} no checksums, so only structure and sizes were checked")
    faulty = [name for name, tensor in checkpoint.items() if _is_partial(tensor)]
    if faulty:
        notes.append(
            f"it holds only a shard of {counted(len(faulty), 'tensor')}: {listing(faulty)}"
        )
    return VerifyReport(
        file=checkpoint._file,
        format=checkpoint.format,
        tensors=len(checkpoint),
        nbytes=sum(record.nbytes for record in records),
        checksums=has_checksums,
        problems=tuple(dict.fromkeys((*map(problem_of, session.damage), *found))),
        notes=tuple(notes),
    )


def _is_partial(tensor: Tensor) -> bool:
    fault = None if isinstance(tensor, MetaTensor) else tensor._fault()
    return fault is not None and not is_damage(tensor, fault)


def _records(checkpoint: Checkpoint) -> list[Record]:
    behind = (r for tensor in checkpoint.values() for r in tensor._records(opened_only=True))
    return list(dict.fromkeys(chain(checkpoint._session.storages, behind)))


def find_damage(
    checkpoint: Checkpoint,
    threads: int | None,
    progress: Progress | None,
    *,
    side_records: bool,
) -> list[Problem]:
    """Read every record, and return a problem for each fault with the tensors that it affects."""
    session, faults = checkpoint._session, dict[str, Error]()
    for name, tensor in checkpoint.items():
        try:
            list(tensor._records())  # opens the chunks of a distributed checkpoint
        except Error as error:
            faults[name] = error
    records = _records(checkpoint)
    if side_records:
        records += [r for r in session.side_records if r not in session.parsed]
    _read_all([r for r in dict.fromkeys(records) if not r.error], threads, progress)
    for name, tensor in checkpoint.items():
        if name not in faults and (fault := _damage_of(tensor)):
            faults[name] = fault
    affected: dict[str, tuple[Error, list[str]]] = {}
    for name, fault in faults.items():
        affected.setdefault(str(fault), (fault, []))[1].append(name)
    for record in records:
        if record.error:
            affected.setdefault(str(record.error), (record.error, []))
    return [
        problem_of(
            error._again()._at(tensor="".join(names[:1]), file=checkpoint._file), tuple(names)
        )
        for error, names in affected.values()
    ]


def _damage_of(tensor: Tensor) -> Error | None:
    for record in tensor._records():
        if record.error:
            return record.error
    if fault := tensor._fault():
        return fault if is_damage(tensor, fault) else None
    try:
        tensor._validate(Reader(check=False))
    except Error as error:
        return error
    return None


def _read_all(records: list[Record], threads: int | None, progress: Progress | None) -> None:
    reader = Reader()

    def lose(record: Record, error: Error) -> None:
        if isinstance(error, OSError | UsageError):  # the fault is not the file's
            raise error
        record.lose(error)

    def attempt(record: Record, job: Job) -> None:
        try:
            if job.produce and not record.error:
                job.produce()
        except Error as error:
            lose(record, error)

    def large_jobs() -> Iterator[Job]:
        for record in records:
            if not is_small(record):
                for job in reader.range_jobs(record, 0, record.nbytes, None):
                    yield job._replace(produce=partial(attempt, record, job))

    small = reader.neighbour_jobs(list(filter(is_small, records)), None, lose)
    total = sum(record.nbytes for record in records)
    jobs.run(
        chain(small, large_jobs()), threads_for(records, threads), progress, total, ordered=False
    )
    for record in reader.unfinished():
        attempt(record, Job(0, partial(reader.finish, record)))
