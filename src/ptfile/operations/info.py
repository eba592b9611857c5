"""`info`: what a checkpoint is, told from its index alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ptfile import checkpoint as checkpoints
from ptfile.checkpoint import Checkpoint, distinct
from ptfile.limits import Limits
from ptfile.operations.reports import Report
from ptfile.pickling import opcodes
from ptfile.sources.locations import AnySource, StorageOptions
from ptfile.sources.records import Record
from ptfile.tensors.base import Tensor
from ptfile.tensors.strided import StridedTensor
from ptfile.trees.children import is_module, label_of
from ptfile.trees.roles import likely_model_key
from ptfile.trees.selection import Key

# A top-level key, and the library whose checkpoints have it.
_LIBRARY_KEYS = {
    "pytorch-lightning_version": "PyTorch Lightning",
    "ds_version": "DeepSpeed",
    "optimizer_history": "fairseq",
    "best_fitness": "YOLO",
}


@dataclass(frozen=True)
class Totals:
    """Tied tensors count once in `parameters` and `nbytes`."""

    tensors: int
    parameters: int
    nbytes: int


@dataclass(frozen=True)
class InfoReport(Report):
    format: str
    wrappers: tuple[str, ...]
    writer: tuple[str, ...]
    file_bytes: int
    tensors: int
    parameters: int
    nbytes: int
    by_dtype: dict[str, Totals]
    by_key: dict[str, Totals]
    unnamed: Totals
    ties: tuple[tuple[str, ...], ...]
    devices: dict[str, int]
    unused_bytes: int
    model_key: str | None
    metadata: dict[str, str]


def info(
    source: AnySource,
    *,
    key: Key = None,
    member: str | int | None = None,
    all_tensors: bool = False,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
) -> InfoReport:
    """Describe a checkpoint: its container, its writer, and its tensors by dtype and by key."""
    options: Any = {"member": member, "limits": limits, "storage_options": storage_options}
    with checkpoints.open(source, key=key, all_tensors=all_tensors, **options) as checkpoint:
        session, total = checkpoint._session, totals(checkpoint.values())
        unnamed = [tensor for _, tensor in checkpoint._unnamed()]
        tied: dict[object, list[str]] = {}
        for name, tensor in checkpoint.items():
            tied.setdefault(tensor._identity(), []).append(name)
        return InfoReport(
            file=checkpoint._file,
            format=checkpoint.format,
            wrappers=tuple(session.wrappers),
            writer=tuple(_writer(checkpoint)),
            file_bytes=session.stored_bytes,
            tensors=total.tensors,
            parameters=total.parameters,
            nbytes=total.nbytes,
            by_dtype=_grouped((t.dtype.name, t) for t in checkpoint.values()),
            by_key=_grouped((_top_key(checkpoint, n), t) for n, t in checkpoint.items()),
            unnamed=totals(unnamed),
            ties=tuple(tuple(names) for names in tied.values() if len(names) > 1),
            devices=dict(Counter(tensor.device for tensor in checkpoint.values())),
            unused_bytes=_unused([*checkpoint.values(), *unnamed]),
            model_key=likely_model_key(checkpoint.tree, checkpoint._name_tensors().survey),
            metadata=checkpoint.metadata,
        )


def totals(tensors: Iterable[Tensor]) -> Totals:
    listed = list(tensors)
    once = distinct(listed)
    return Totals(len(listed), sum(t.size for t in once), sum(t.nbytes for t in once))


def _grouped(pairs: Iterable[tuple[str, Tensor]]) -> dict[str, Totals]:
    groups: dict[str, list[Tensor]] = {}
    for label, tensor in pairs:
        groups.setdefault(label, []).append(tensor)
    return {label: totals(tensors) for label, tensors in groups.items()}


def _top_key(checkpoint: Checkpoint, name: str) -> str:
    """In a flat state dict, the first part of the name."""
    path = checkpoint.paths[name]
    if len(path) > 1 and isinstance(checkpoint.tree, dict) and isinstance(path[0], str | int):
        return label_of(path[0])
    return name.partition(".")[0]


def _unused(tensors: list[Tensor]) -> int:
    """Bytes of the tensors' storages that none of them shows, as when a slice was saved."""
    views: dict[Record, list[StridedTensor]] = {}
    pending = distinct(tensors)
    while pending:
        tensor = pending.pop()
        pending += tensor._parts()
        if isinstance(tensor, StridedTensor):
            views.setdefault(tensor.storage, []).append(tensor)
    unused = 0
    for record, users in views.items():
        covered = reached = 0
        for start, stop in sorted(user._span() for user in users):
            covered, reached = covered + max(stop - max(start, reached), 0), max(reached, stop)
        unused += record.nbytes - min(covered, sum(user.nbytes for user in distinct(users)))
    return unused


def _writer(checkpoint: Checkpoint) -> list[str]:
    census, facts, root = checkpoint._session.census, checkpoint._session.facts, checkpoint._root
    told = []
    if checkpoint.format == "zip":
        if facts.has_old_layout:
            told.append("torch 1.4")
        else:
            told.append("torch 2.1 or later" if facts.states_byte_order else "torch 1.5 to 2.0")
    elif checkpoint.format == "legacy":
        told.append("torch before 1.6, or a later one asked for the old container")
    elif checkpoint.format == "tar":
        told.append("torch before 0.1.10, or a library that imitates it")
    if census.globals or census.opcodes:
        is_python_2 = not census.opcodes.isdisjoint((opcodes.SHORT_BINSTRING, opcodes.STRING))
        told += ["Python 2"] * is_python_2 + [f"pickle protocol {census.protocol or '0 or 1'}"]
    told += ["big-endian"] * facts.is_big_endian + ["joblib"] * facts.is_joblib
    if facts.zero_stage:
        told.append(f"DeepSpeed ZeRO stage {facts.zero_stage}")
    for key, library in _LIBRARY_KEYS.items():
        if isinstance(root, dict) and key in root:
            version = root[key] if "version" in key and isinstance(root[key], str) else ""
            told.append(f"{library} {version[:40]}".strip())
    return [*told, f"a whole {root.class_[:100]}"] if is_module(root) else told
