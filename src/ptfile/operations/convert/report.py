"""The report of `convert` and `merge`, and how it is made from their drafts and plans."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.editing.draft import Draft
from ptfile.editing.finishing import Finished
from ptfile.editing.options import Options
from ptfile.errors import LimitError
from ptfile.models.folders import within
from ptfile.reports import Change, Problem, Report
from ptfile.sources.locations import display_name
from ptfile.trees.names import Names
from ptfile.trees.roles import likely_model_key
from ptfile.writing.plan import Plan

if TYPE_CHECKING:
    from ptfile.writing.model_folder import ModelFolderWriter


@dataclass(frozen=True, slots=True)
class Written:
    """A tensor of the output, and the name that it had in the source."""

    name: str
    source_name: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class ConvertReport(Report):
    """What a conversion wrote, and each change that it made on the way.

    `ok` is false if salvage lost tensors. `skipped` marks an output that was already there.
    `excluded` are the source's tensors that the key and the filters left out, and `passed_over`
    the files of weights beside it that were not read. `outputs` include side files, and `shards`
    counts the shards among them. In a model of several parts, a name begins with its subfolder.
    """

    target: str
    format: str
    outputs: tuple[str, ...] = ()
    nbytes: int = 0
    tensors: tuple[Written, ...] = ()
    changes: tuple[Change, ...] = ()
    lost: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()
    model_key: str | None = None
    dry_run: bool = False
    skipped: bool = False
    excluded: tuple[str, ...] = ()
    transposed: tuple[str, ...] = ()
    passed_over: tuple[str, ...] = ()
    shards: int = 0
    _reworked: tuple[str, ...] = field(default=(), compare=False, repr=False, kw_only=True)
    _unreplaced: int = field(default=0, compare=False, repr=False, kw_only=True)

    @property
    def ok(self) -> bool:
        return not self.lost


@dataclass(frozen=True)
class MergeReport(ConvertReport):
    """What a merge wrote. `file` is the main source, and `weights` hold where no glob gives others."""

    sources: tuple[str, ...] = ()
    weights: tuple[float, ...] = ()
    method: str = "linear"
    base: str | None = None
    _weights_by_glob: Mapping[str, Sequence[float]] = field(
        default_factory=dict, compare=False, repr=False
    )
    _settings: Mapping[str, float] = field(default_factory=dict, compare=False, repr=False)


class PlannedPart(NamedTuple):
    """A checkpoint that is ready to be written. One that the filters leave empty has no plan."""

    draft: Draft
    finished: Finished
    plan: Plan | None


def make_report(
    file: str,
    parts: list[PlannedPart],
    folder: ModelFolderWriter | None,
    passed_over: Sequence[str],
    options: Options,
) -> ConvertReport:
    """Report on a conversion. It knows what a cast lost only once the files are written.

    The drafts' entries are used up.
    """
    plans = [part.plan for part in parts if part.plan]
    files = [
        *(file for plan in plans for file in plan.files),
        *(folder.side_files if folder else ()),
    ]

    def gather(names_of: Callable[[Draft], Iterable[str]]) -> tuple[str, ...]:
        return tuple(
            within(p.draft.context.part, name) for p in parts for name in names_of(p.draft)
        )

    changes = [change for part in parts for change in _list_changes(part)]
    accepted = (Change("accepted", loss.kind, loss.problem) for loss in options["accept"].losses)
    is_chosen = options["key"] is not None or options.is_given("include") or options.is_given("map")
    return ConvertReport(
        file=file,
        target=display_name(options["target"]),
        format=plans[-1].options.format.name,
        outputs=tuple(display_name(file.target) for file in files),
        nbytes=sum(file.nbytes for file in files),
        tensors=tuple(tensor for part in parts for tensor in _take_written(part)),
        changes=(*changes, *(folder.changes if folder else ()), *accepted),
        lost=gather(lambda draft: draft.lost),
        problems=tuple(problem for part in parts for problem in _list_problems(part.draft)),
        model_key=None if is_chosen else _find_model_key(parts[-1].draft.context.source),
        dry_run=bool(options["dry_run"]),
        excluded=gather(lambda draft: (*_list_outside_key(draft.context.source), *draft.excluded)),
        transposed=gather(lambda draft: draft.transposed),
        passed_over=tuple(passed_over),
        shards=sum(len(plan.files) - 1 for plan in plans if plan.options.shard_bytes),
        _reworked=gather(lambda draft: draft.reworked),
        _unreplaced=sum(part.draft.unreplaced for part in parts),
    )


def _take_written(part: PlannedPart) -> Iterator[Written]:
    folder, dropped = part.draft.context.part, part.plan.dropped if part.plan else ()
    entries = part.draft.entries
    for name in list(entries):
        entry = entries.pop(name)  # its memory then serves the report
        if name not in dropped:
            source_name = within(folder, entry.source_name)
            yield Written(within(folder, name), source_name, entry.dtype.name, entry.tensor.shape)


def _list_changes(part: PlannedPart) -> list[Change]:
    draft, source = part.draft, part.draft.context.source
    if part.plan is None or source is None:
        return []
    left_out, changes = set(draft.excluded), []
    for name, tensor in source.items():
        if tensor.encoding and name not in left_out:
            changes.append(Change("decoded", name, f"{tensor.encoding} became {tensor.dtype}"))
    for key in source.metadata if source._contents.is_foreign else ():
        changes.append(Change("metadata", key, f"left out: it describes the {source.format} file"))
    changes += [*draft.changes, *part.plan.changes]
    for device, count in Counter(entry.leaf.device for entry in draft.entries.values()).items():
        if device not in ("cpu", "meta"):
            changes.append(Change("device", device, f"{count:,} tagged {device} became cpu"))
    changes += part.finished.rounding.list_losses(part.plan.dropped)
    folder = draft.context.part
    return [replace(c, name=within(folder, c.name)) for c in changes] if folder else changes


def _list_problems(draft: Draft) -> Iterator[Problem]:
    for problem in draft.damage.problems() if draft.damage else ():
        names = tuple(within(draft.context.part, name) for name in problem.tensors)
        yield replace(problem, tensors=names)


def _find_model_key(source: Checkpoint | None) -> str | None:
    return None if source is None else likely_model_key(source.tree, source._name_tensors().survey)


def _list_outside_key(source: Checkpoint | None) -> list[str]:
    """List the tensors of the file that its `key` leaves aside, under their full names."""
    if source is None or source._contents.tree is source.tree:
        return []
    taken = {id(tensor) for tensor in source.values()}
    if decoding := source._decoding:
        taken.update(map(id, [*decoding.parts.values(), *decoding.dropped.values()]))
    try:
        every = Names(source._contents.tree, source._limits).tensors
    except LimitError:  # a key is also the way around a part that is too large
        return []
    return [name for name, tensor in every.items() if id(tensor) not in taken]
