"""What `convert` and `merge` are about to write, and the report that is made of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.models.folders import within
from ptfile.reports import Change, Problem, Report
from ptfile.sources.locations import display_name
from ptfile.tensors.base import Tensor
from ptfile.writing.plan import Plan
from ptfile.writing.side_copies import Copies
from ptfile.writing.target import WriteOptions


@dataclass(frozen=True)
class Written:
    """A tensor of the output, and the name that it had in the source."""

    name: str
    source_name: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class ConvertReport(Report):
    """`ok` is false if salvage lost tensors. `skipped` marks an output that was already there.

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

    @property
    def ok(self) -> bool:
        return not self.lost


class Part(NamedTuple):
    """A checkpoint that is ready to be written. A source that is only one has the name ""."""

    name: str
    request: WriteOptions
    planned: Plan
    written: Mapping[str, Tensor]
    report: ConvertReport  # as far as it is known before writing


class Model(NamedTuple):
    file: str
    parts: list[Part]
    excluded: list[str]  # the tensors of the parts that the filters leave empty
    passed_over: Sequence[str]


def report_of(model: Model, copies: Copies, *, dry_run: bool) -> ConvertReport:
    files = [*(file for part in model.parts for file in part.planned.files), *copies.files]

    def names(field: str) -> tuple[str, ...]:
        return tuple(within(p.name, name) for p in model.parts for name in getattr(p.report, field))

    changes = [
        replace(change, name=within(part.name, change.name)) if part.name else change
        for part in model.parts
        for change in (*part.report.changes, *part.planned.casting.losses(part.written))
    ]
    return replace(
        model.parts[-1].report,
        file=model.file,
        outputs=tuple(display_name(file.target) for file in files),
        nbytes=sum(file.nbytes for file in files),
        tensors=tuple(tensor for part in model.parts for tensor in part.report.tensors),
        changes=(*changes, *copies.changes),
        lost=names("lost"),
        problems=tuple(
            replace(problem, tensors=tuple(within(part.name, name) for name in problem.tensors))
            for part in model.parts
            for problem in part.report.problems
        ),
        dry_run=dry_run,
        excluded=(*names("excluded"), *model.excluded),
        transposed=names("transposed"),
        passed_over=tuple(model.passed_over),
        shards=sum(len(p.planned.files) - 1 for p in model.parts if p.request.shard_bytes),
    )


def device_changes(tensors: Mapping[str, Tensor]) -> list[Change]:
    return [
        Change("device", device, f"{count:,} tagged {device} became cpu")
        for device, count in Counter(tensor.device for tensor in tensors.values()).items()
        if device not in ("cpu", "meta")
    ]


def foreign_changes(checkpoint: Checkpoint, excluded: Sequence[str]) -> Iterator[Change]:
    left_out = set(excluded)
    for name, tensor in checkpoint.items():
        if tensor.encoding and name not in left_out:
            yield Change("decoded", name, f"{tensor.encoding} became {tensor.dtype}")
    for key in checkpoint.metadata if checkpoint._contents.is_foreign else ():
        yield Change("metadata", key, f"left out: it describes the {checkpoint.format} file")
