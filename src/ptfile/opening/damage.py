"""`Damage`: reads every record of a checkpoint once, and knows which tensors cannot be trusted."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

from ptfile.checkpoint import Checkpoint
from ptfile.errors import Error, UsageError
from ptfile.reports import Problem, problem_of
from ptfile.sources import jobs
from ptfile.sources.jobs import Job, Progress
from ptfile.sources.reader import Reader, is_small, threads_for
from ptfile.sources.records import Record
from ptfile.tensors.base import Tensor
from ptfile.tensors.undecoded import UnknownDTypeTensor


class Damage:
    """The result of reading all of a checkpoint's records, and those in `also`.

    `faults` has the error of each damaged tensor, by name. `records` hold the tensors' data.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        threads: int | None,
        progress: Progress | None = None,
        also: Sequence[Record] = (),
    ) -> None:
        self._checkpoint = checkpoint
        self._errors: dict[Record, Error] = {}
        behind = (record for tensor in checkpoint.values() for record in _records_of(tensor))
        self.records = list(dict.fromkeys(chain(checkpoint._contents.storages, behind)))
        every = dict.fromkeys(chain(self.records, also))
        self._read_all([record for record in every if not record.error], threads, progress)
        self._errors = {r: error for r in every if (error := r.error or self._errors.get(r))}
        self.faults = {
            name: fault for name, tensor in checkpoint.items() if (fault := self._fault_of(tensor))
        }

    def affects(self, tensor: Tensor) -> bool:
        return self._fault_of(tensor) is not None

    def is_sound(self, record: Record) -> bool:
        return record not in self._errors

    def problems(self, *, advise_salvage: bool = False) -> tuple[Problem, ...]:
        """List what the readers met, then each fault once, with the tensors that it affects."""
        affected: dict[str, tuple[Error, list[str]]] = {}
        for name, fault in self.faults.items():
            affected.setdefault(str(fault), (fault, []))[1].append(name)
        for error in self._errors.values():
            affected.setdefault(str(error), (error, []))
        file = self._checkpoint._file
        found: list[tuple[Error, tuple[str, ...]]] = [
            (error._again(), ())
            for error in self._checkpoint._opener.damage
            if str(error) not in affected
        ]
        found += [
            (error._again()._at(tensor="".join(names[:1]), file=file), tuple(names))
            for error, names in affected.values()
        ]
        problems = (
            problem_of(error if advise_salvage else error._drop_salvage_advice(), names)
            for error, names in found
        )
        return tuple(dict.fromkeys(problems))

    def _fault_of(self, tensor: Tensor) -> Error | None:
        try:
            for record in tensor._records():
                if error := record.error or self._errors.get(record):
                    return error
            if fault := tensor._fault():
                return fault if isinstance(tensor, UnknownDTypeTensor) else tensor._damage()
            tensor._validate(Reader(check=False))
        except Error as raised:
            return raised
        return None

    def _read_all(
        self, records: list[Record], threads: int | None, progress: Progress | None
    ) -> None:
        reader = Reader()

        def note(record: Record, error: Error) -> None:
            if isinstance(error, OSError | UsageError):  # the fault is not the file's
                raise error
            self._errors[record] = record.blame(error._again())

        def attempt(record: Record, job: Job) -> None:
            try:
                if job.produce and record not in self._errors:
                    job.produce()
            except Error as error:
                note(record, error)

        def large_jobs() -> Iterator[Job]:
            for record in records:
                if not is_small(record):
                    for job in reader.range_jobs(record, 0, record.nbytes, None):
                        yield job._replace(produce=partial(attempt, record, job))

        small = reader.neighbour_jobs(list(filter(is_small, records)), None, note)
        total = sum(record.nbytes for record in records)
        threads = threads_for(records, threads)
        jobs.run(chain(small, large_jobs()), threads, progress, total, ordered=False)
        for record in reader.unfinished():
            attempt(record, Job(0, partial(reader.finish, record)))


def _records_of(tensor: Tensor) -> list[Record]:
    """List a tensor's records. A distributed chunk that fails to open is reported later."""
    try:
        return list(tensor._records())
    except Error:
        return list(tensor._records(opened_only=True))
