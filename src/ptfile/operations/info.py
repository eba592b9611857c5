"""`info`: what a checkpoint is, told from its index and at most a few scalars."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ptfile.checkpoint import Checkpoint
from ptfile.float_mode import in_default_float_mode
from ptfile.limits import Limits
from ptfile.models.dense import Decoding, find_decoding
from ptfile.operations.open import open as open_checkpoint
from ptfile.pickling import opcodes
from ptfile.reports import Report
from ptfile.sources.locations import AnySource, StorageOptions
from ptfile.sources.records import Record
from ptfile.tensors.base import Tensor
from ptfile.tensors.strided import StridedTensor, views_in
from ptfile.tensors.ties import distinct, tie_groups
from ptfile.trees import counters
from ptfile.trees.children import is_module, label_of
from ptfile.trees.quantizers import quantizer_tensors
from ptfile.trees.roles import ROLES, RoleAndPlace, is_optimizer_label, likely_model_key, roles
from ptfile.trees.selection import Key

Parameters: TypeAlias = Callable[[Tensor], int]  # how many a stored tensor counts for

# A top-level key, and the library whose checkpoints have it.
_LIBRARY_KEYS = {
    "pytorch-lightning_version": "PyTorch Lightning",
    "ds_version": "DeepSpeed",
    "optimizer_history": "fairseq",
    "best_fitness": "YOLO",
}


@dataclass(frozen=True)
class Totals:
    """The size of a group of tensors. Tied tensors count once in `parameters` and `nbytes`."""

    tensors: int
    parameters: int
    nbytes: int


@dataclass(frozen=True)
class InfoReport(Report):
    """What a checkpoint is: its container, its writer, its step, and totals of its tensors.

    `packed` names the schemes of a quantized model. `parameters` counts the weights that its layers
    stand for, or the stored elements of those that cannot be decoded.
    In `by_encoding`, `nbytes` are those that are stored. `by_role` has those of "model", "ema",
    "optimizer" and "other" that there are, and counts a tensor tied across them in the first.
    `step` and `epoch` are as the file counts them, or None.
    """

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
    metadata: dict[str, Any]
    packed: tuple[str, ...] = ()
    passed_over: tuple[str, ...] = ()
    by_encoding: dict[str, Totals] = field(default_factory=dict)
    by_role: dict[str, Totals] = field(default_factory=dict)
    step: int | None = None
    epoch: int | float | None = None
    # Where each role and counter was found, for the text: they are guesses.
    _places: dict[str, list[str]] = field(default_factory=dict, repr=False, kw_only=True)
    _counts_codes: bool = field(default=False, repr=False, kw_only=True)


@in_default_float_mode
def info(
    source: AnySource,
    *,
    key: Key = None,
    member: str | int | None = None,
    all_tensors: bool = False,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
) -> InfoReport:
    """Describe a checkpoint from its index. It reads no tensor but a scalar step or epoch.

    Args:
        source: A path, a URL, bytes, a binary file object, or a list of the parts or ranks of one
            checkpoint.
        key: A dotted path, or a tuple of steps, to the subtree to take.
        member: One of several checkpoints in a file or folder, by name or position.
        all_tensors: Also name the tensors that are not weights.
        limits: How much a file may ask for.
        storage_options: For fsspec, where there is a URL.

    Returns:
        Its container, its writer, its step, and its tensors by role, by dtype and by key.

    Raises:
        UsageError: An option is wrong, or names something that the source does not have.
        NotACheckpointError: The source is something else.
        CorruptError: The source is damaged.
        LimitError: It asks for more than `limits` allows.

    Example:
        >>> report = ptfile.info("last.ckpt")
        >>> report.format, report.model_key
        ('zip', 'state_dict')
    """
    with open_checkpoint(
        source,
        key=key,
        member=member,
        all_tensors=all_tensors,
        limits=limits,
        storage_options=storage_options,
    ) as checkpoint:
        unnamed = [tensor for _, tensor in checkpoint._unnamed()]
        file_bytes = checkpoint._opener.open_files.stored_bytes  # before the config is opened
        decoding = _find_decoding(checkpoint)
        parameters, dense = _count_parameters(checkpoint, decoding), decoding.apply_to(checkpoint)
        total = _count(checkpoint.values(), parameters)
        parts = _group_by_role(checkpoint)
        step, epoch = _find_step_and_epoch(checkpoint, parts)
        places = {kind: [role.place for role in parts if role.kind == kind] for kind in ROLES}
        return InfoReport(
            file=checkpoint._file,
            format=checkpoint.format,
            wrappers=tuple(checkpoint._contents.wrappers),
            writer=tuple(_describe_writer(checkpoint)),
            file_bytes=file_bytes,
            tensors=total.tensors,
            parameters=total.parameters,
            nbytes=total.nbytes,
            by_dtype=_count_by(((t.dtype.name, t) for t in checkpoint.values()), parameters),
            by_key=_count_by(
                ((_get_top_key(checkpoint, n), t) for n, t in checkpoint.items()), parameters
            ),
            unnamed=_count(unnamed, parameters),
            ties=tuple(tuple(names) for names in tie_groups(checkpoint) if len(names) > 1),
            devices=dict(Counter(tensor.device for tensor in checkpoint.values())),
            unused_bytes=_count_unused_bytes([*checkpoint.values(), *unnamed]),
            model_key=likely_model_key(checkpoint.tree, checkpoint._name_tensors().survey),
            metadata=checkpoint.metadata,
            packed=decoding.schemes or tuple(dict.fromkeys(quantizer_tensors(checkpoint).values())),
            passed_over=tuple(checkpoint._contents.passed_over),
            by_encoding=_count_by(
                ((t.encoding, t) for t in dense.values() if t.encoding), parameters, are_stored=True
            ),
            by_role=_count_by_role(checkpoint, parts, parameters),
            step=int(step.value) if step else None,
            epoch=epoch.value if epoch else None,
            _counts_codes=bool(decoding.unknown),
            _places=places | {n: [c.place] for n, c in (("step", step), ("epoch", epoch)) if c},
        )


def _group_by_role(checkpoint: Checkpoint) -> dict[RoleAndPlace, list[str]]:
    """Group the tensors' names by role. Under an optimizer's key, all are the optimizer's."""
    key = checkpoint._key
    steps = key if isinstance(key, tuple | list) else str(key).split(".")
    if checkpoint and steps and is_optimizer_label(label_of(steps[0])):
        return {RoleAndPlace("optimizer", ""): list(checkpoint)}
    return roles(checkpoint._name_tensors())


def _count_by_role(
    checkpoint: Checkpoint, parts: dict[RoleAndPlace, list[str]], parameters: Parameters
) -> dict[str, Totals]:
    """Total each role. A pickled optimizer holds the model's parameters, which count only once."""
    found, counted = {}, set[object]()
    for kind in ROLES:
        names = [name for role in parts if role.kind == kind for name in parts[role]]
        tensors = {tensor._identity(): tensor for tensor in map(checkpoint.__getitem__, names)}
        own = [tensor for identity, tensor in tensors.items() if identity not in counted]
        counted.update(tensors)
        if names:
            found[kind] = Totals(len(names), sum(map(parameters, own)), sum(t.nbytes for t in own))
    return found


def _find_step_and_epoch(
    checkpoint: Checkpoint, parts: dict[RoleAndPlace, list[str]]
) -> tuple[counters.Count | None, counters.Count | None]:
    """Find the whole file's step and epoch. Without a step, an optimizer's own count is taken."""
    contents = checkpoint._contents
    entries = [*counters.entries(contents.tree, contents.metadata), ("global_steps", contents.step)]
    of_optimizers = (n for role, names in parts.items() if role.kind == "optimizer" for n in names)
    step = counters.step(entries) or counters.updates(checkpoint._name_tensors(), of_optimizers)
    return step, counters.epoch(entries)


def _find_decoding(checkpoint: Checkpoint) -> Decoding:
    """Find the quantized layers. A model of wide floats alone has none, whatever its config says."""
    has_codes = any(t.dtype.kind != "f" or t.dtype.itemsize == 1 for t in checkpoint.values())
    return find_decoding(checkpoint) if has_codes else Decoding()


def _count_parameters(checkpoint: Checkpoint, decoding: Decoding) -> Parameters:
    """Let a quantized layer's codes count as its weights, and its other parts as nothing."""
    counts = {id(t): 0 for t in (*decoding.parts.values(), *decoding.dropped.values())}
    counts |= {id(checkpoint[name]): weight.size for name, (_, weight) in decoding.weights.items()}
    return lambda tensor: counts.get(id(tensor), tensor.size)


def _count(
    tensors: Iterable[Tensor], parameters: Parameters, *, are_stored: bool = False
) -> Totals:
    listed = list(tensors)
    once = distinct(listed)
    nbytes = sum(t._stored_bytes() if are_stored else t.nbytes for t in once)
    return Totals(len(listed), sum(map(parameters, once)), nbytes)


def _count_by(
    pairs: Iterable[tuple[str, Tensor]], parameters: Parameters, *, are_stored: bool = False
) -> dict[str, Totals]:
    """Total the tensors under each label."""
    groups: dict[str, list[Tensor]] = {}
    for label, tensor in pairs:
        groups.setdefault(label, []).append(tensor)
    return {label: _count(ts, parameters, are_stored=are_stored) for label, ts in groups.items()}


def _get_top_key(checkpoint: Checkpoint, name: str) -> str:
    """Return the top-level key of a tensor: in a flat state dict, the first part of its name."""
    path = checkpoint.paths[name]
    if len(path) > 1 and isinstance(checkpoint.tree, dict) and isinstance(path[0], str | int):
        return label_of(path[0])
    return name.partition(".")[0]


def _count_unused_bytes(tensors: list[Tensor]) -> int:
    """Count the bytes of storages that no tensor shows, as when a slice was saved."""
    views: dict[Record, list[StridedTensor]] = {}
    for tensor in distinct(tensors):
        for view in views_in(tensor):
            views.setdefault(view.storage, []).append(view)
    unused = 0
    for record, users in views.items():
        covered = reached = 0
        for start, stop in sorted(user._span() for user in users):
            covered, reached = covered + max(stop - max(start, reached), 0), max(reached, stop)
        unused += record.nbytes - min(covered, sum(user.nbytes for user in distinct(users)))
    return unused


def _describe_writer(checkpoint: Checkpoint) -> list[str]:
    """List what the file gives away of its writer: Python, pickle protocol and library."""
    census, contents = checkpoint._opener.open_files.census, checkpoint._contents
    root, facts = contents.tree, list(contents.writer)
    if not census.opcodes.isdisjoint((opcodes.SHORT_BINSTRING, opcodes.STRING)):
        facts.append("Python 2")
    if census.globals or census.opcodes:
        facts.append(f"pickle protocol {census.protocol or '0 or 1'}")
    facts += contents.traits
    for key, library in _LIBRARY_KEYS.items():
        if isinstance(root, dict) and key in root:
            version = root[key] if "version" in key and isinstance(root[key], str) else ""
            facts.append(f"{library} {version[:40]}".strip())
    return [*facts, f"a whole {root.class_[:100]}"] if is_module(root) else facts
