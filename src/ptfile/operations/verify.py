"""`verify`: read everything once, and name what is damaged."""

from __future__ import annotations

from dataclasses import dataclass

from ptfile.checkpoint import Checkpoint, read
from ptfile.errors import Error, UsageError
from ptfile.float_mode import in_default_float_mode
from ptfile.formats.diagnosis import diagnose
from ptfile.limits import Limits
from ptfile.models.consistency import check_folder
from ptfile.models.folders import CONFIG
from ptfile.models.quantization.checking import find_disagreement
from ptfile.models.whole import WholeModelOpener, open_models
from ptfile.opening.damage import Damage
from ptfile.reports import Problem, Report, problem_of
from ptfile.sources.jobs import Progress, thread_count
from ptfile.sources.locations import AnySource, StorageOptions, child, display_name
from ptfile.tensors.base import Tensor
from ptfile.text import counted, listing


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


@in_default_float_mode
def verify(
    source: AnySource,
    *,
    member: str | int | None = None,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> VerifyReport:
    """Check structure, bounds and checksums in constant memory.

    Args:
        source: A path, a URL, bytes, a binary file object, or a list of the parts or ranks of one
            checkpoint.
        member: The one to check, of several checkpoints in a file or folder; by default all.
        limits: How much a file may ask for.
        storage_options: For fsspec, where there is a URL.
        threads: By default one a core up to 8, or 12 for a URL.
        progress: Called with the bytes done and the total.

    Returns:
        A report whose `problems` name all that is damaged. Damage is returned, not raised.

    Raises:
        UsageError: An option is wrong.
        OSError: The source cannot be reached.

    Example:
        >>> report = ptfile.verify("last.ckpt")
        >>> report.ok, report.checksums
        (True, True)
    """
    thread_count(threads)
    opener = WholeModelOpener(member, limits, storage_options, tolerant=True, thorough=True)
    try:
        with read(source, opener, all_tensors=True) as checkpoint:
            damage = Damage(checkpoint, threads, progress, checkpoint._contents.side_records)
            return _report(checkpoint, damage)
    except (UsageError, OSError):
        raise
    except Error as error:
        # Salvage opens a file in this same way, and so would fail too.
        problems = (problem_of(each._drop_salvage_advice()) for each in (*opener.damage, error))
        return VerifyReport(display_name(source), problems=tuple(dict.fromkeys(problems)))


def _report(checkpoint: Checkpoint, damage: Damage) -> VerifyReport:
    contents = checkpoint._contents
    notes = [f"{s.size - end:,} bytes follow the checkpoint" for s, end in contents.unread]
    notes += [f"not checked: {diagnose(record.as_source())}" for record in contents.doubtful]
    judged = [r for r in (*damage.records, *contents.inline) if r.nbytes and damage.is_sound(r)]
    problems = damage.problems(advise_salvage=len(damage.faults) < len(checkpoint))
    for folder, model in open_models(checkpoint):
        problems += tuple(Problem("CorruptError", text) for text in check_folder(folder, model))
        if disagreement := find_disagreement(model):
            problems += (Problem("CorruptError", f"{child(folder.name, CONFIG)}: {disagreement}"),)
    is_checked = bool(judged) and all(record.has_checksum for record in judged)
    if not is_checked and (judged or not problems):
        is_mixed = any(
            r.has_own_checksum or (r.has_checksum and r.source.name != checkpoint._file)
            for r in judged
        )
        whole = "this file has" if checkpoint._is_one_file() else "its files have"
        some = "some of its tensors have" if is_mixed else whole
        notes.append(f"{some} no checksums, so only structure and sizes were checked")
    unreadable = [
        name
        for name, tensor in checkpoint.items()
        if name not in damage.faults and _is_sound_but_unreadable(tensor)
    ]
    if coded := [name for name in unreadable if checkpoint[name].encoding]:
        notes.append(f"ptfile cannot decode {counted(len(coded), 'tensor')}: {listing(coded)}")
    if partial := [name for name in unreadable if not checkpoint[name].encoding]:
        shards = f"{counted(len(partial), 'tensor')}: {listing(partial)}"
        if checkpoint.format not in ("ranks", "huggingface", "dcp"):  # one rank's file may be sound
            notes.append(f"it holds only a shard of {shards}")
        else:
            problem = f"a rank's file is missing, so there is only a shard of {shards}"
            problems += (Problem("CorruptError", f"{checkpoint._file}: {problem}"),)
    return VerifyReport(
        file=checkpoint._file,
        format=checkpoint.format,
        tensors=len(checkpoint),
        nbytes=sum(record.nbytes for record in damage.records),
        checksums=is_checked,
        problems=problems,
        notes=tuple(notes),
    )


def _is_sound_but_unreadable(tensor: Tensor) -> bool:
    return not tensor._is_meta and tensor._fault() is not None and tensor._damage() is None
