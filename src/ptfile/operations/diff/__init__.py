"""`diff`: what differs between two checkpoints, in any two formats, in constant memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ptfile.checkpoint import label
from ptfile.errors import Error, UsageError, check_choice, warn
from ptfile.limits import Limits
from ptfile.opening.inputs import Input, both_opened
from ptfile.operations.diff.pairs import Criteria, Pair
from ptfile.operations.diff.prefixes import paired, prefixes_of
from ptfile.operations.diff.values import Trees, carried, changed_values, metadata_of
from ptfile.reports import Report, sorted_by
from ptfile.sources.jobs import Progress
from ptfile.sources.locations import StorageOptions
from ptfile.tensors.streaming import Pass, check_amplification
from ptfile.text import counted
from ptfile.trees.pairing import Pairing
from ptfile.trees.patterns import Filters, Globs
from ptfile.trees.selection import Key
from ptfile.wording import option

SORT_FIELDS = ("name", "max_abs", "max_rel", "differing", "rel_norm")


@dataclass(frozen=True)
class TensorDifference:
    """The numbers are None if the values cannot be compared. `max_rel` is relative to B.

    `rel_norm` is the Euclidean norm of the difference over that of B. A NaN against a number counts
    as an infinite difference. Quantized tensors that stand for the same values differ by 0, in as
    many elements as their stored integers do.
    """

    name: str
    dtypes: tuple[str, str]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    differing: int | None
    max_abs: float | None
    max_rel: float | None
    rel_norm: float | None = None


@dataclass(frozen=True)
class ValueDifference:
    """`change` is "added", "removed" or "changed"; the side that lacks the value has None."""

    name: str
    change: str
    a: Any
    b: Any


@dataclass(frozen=True)
class DiffReport(Report):
    """`prefixes` were taken off the names of A and of B, to pair them; that too is a difference.

    `unchanged` are the tensors that are alike on both sides, if they were asked for.
    """

    other: str
    compared: int
    prefixes: tuple[str, str]
    added: tuple[str, ...]
    removed: tuple[str, ...]
    changed: tuple[TensorDifference, ...]
    values: tuple[ValueDifference, ...]
    unchanged: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not (self.added or self.removed or self.changed or self.values or any(self.prefixes))

    def _repr_html_(self) -> str:
        from ptfile.operations.diff.page import as_html

        return as_html(self)


def diff(
    a: Input,
    b: Input,
    *,
    key: Key = None,
    key_a: Key = None,
    key_b: Key = None,
    include: Globs = None,
    exclude: Globs = None,
    atol: float = 0.0,
    rtol: float = 0.0,
    shapes: bool = False,
    ignore_dtype: bool = False,
    unchanged: bool = False,
    sort: str | None = None,
    member: str | int | None = None,
    all_tensors: bool = False,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> DiffReport:
    """Compare A with B, in any two formats and in constant memory.

    Elements differ where `abs(a - b) > atol + rtol * abs(b)`.

    Args:
        a, b: Each a path, a URL, bytes, a binary file object, an open `Checkpoint`, or a list of
            those as ranks; or a tree of arrays and lazy tensors. Neither is edited.
        key: A dotted path, or a tuple of steps, to the same subtree of both.
        key_a, key_b: The same for one side.
        include: Globs on dotted paths; only what they match is taken, with all below it.
        exclude: Globs for what is left out.
        atol: The absolute tolerance.
        rtol: The tolerance relative to B.
        shapes: Compare only the tensors' names, dtypes and shapes, and read no values.
        ignore_dtype: A dtype is no difference, so that a cast copy can pass a tolerance.
        unchanged: Also list the tensors that do not differ, such as frozen ones.
        sort: "name", "max_abs", "max_rel", "rel_norm" or "differing".
        member: One of several checkpoints, in each side that is a file or folder.
        all_tensors: Also name the tensors that are not weights.
        limits: How much a file may ask for.
        storage_options: For fsspec, where there is a URL.
        threads: By default one a core up to 8, or 12 for a URL.
        progress: Called with the bytes done and the total.

    Returns:
        What was added, removed and changed. The report is `ok` if nothing was.

    Raises:
        UsageError: An option is wrong, or names something that the source does not have.
        NotACheckpointError: The source is something else.
        CorruptError: The source is damaged.
        LimitError: It asks for more than `limits` allows.

    Example:
        >>> ptfile.diff({"w": np.zeros(3)}, {"w": np.array([0, 0, 0.5])}).changed[0].max_abs
        0.5
    """
    if sort is not None:
        check_choice("sort", sort, SORT_FIELDS)
    if not (atol >= 0 and rtol >= 0):
        raise UsageError(f"{option('atol')} and {option('rtol')} must not be negative")

    if shapes and (atol or rtol):
        raise UsageError(f"{option('shapes', True)} reads no values, so it takes no tolerance")
    keys = (key if key_a is None else key_a, key if key_b is None else key_b)
    with both_opened((a, b), keys, member, all_tensors, limits, storage_options) as (first, second):
        filters = Filters(include, exclude)
        limits = max(first._limits, second._limits, key=lambda budget: budget.left)
        try:
            trees: Trees = ({}, {}) if shapes else (first.tree, second.tree)
            mismatches = Pairing(*trees, limits, filters).mismatches
            prefixes = prefixes_of(first._checked(), second._checked())

            def chosen(index: int, entries: Mapping[str, Any]) -> dict[str, Any]:
                return paired(entries, prefixes[index], filters)

            old, new = chosen(0, first), chosen(1, second)
            values = list(changed_values(trees, mismatches, limits, filters, chosen))
            besides = ({}, {}) if shapes else carried(old, new, is_exact=not (atol or rtol))
            # Each foreign format has keys of its own.
            kinds = {c.format if c._contents.is_foreign else "" for c in (first, second)}
            if len(kinds) == 1 and not shapes and keys == (None, None):
                found = metadata_of(first.metadata, second.metadata)
                besides = besides[0] | found[0], besides[1] | found[1]
            mismatches = Pairing(*besides, limits, filters).mismatches
            values += changed_values(besides, mismatches, limits, filters, chosen)
        except Error as error:
            raise error._at(file=first._file) from None
        for checkpoint in (first, second):
            if unnamed := checkpoint._unnamed():
                left_out = f"{counted(len(unnamed), 'unnamed tensor')} not compared"
                warn(f"{checkpoint._file}: {left_out}; see {option('all_tensors', True)}")
        filters.check_all_matched([*first, *second], first._file)
        if filters:
            label(old)
            label(new)
        criteria = Criteria(atol, rtol, shapes, ignore_dtype)
        pairs = [Pair(name, old[name], new[name], criteria) for name in old if name in new]
        compared = len(pairs)
        pairs += [part for pair in pairs for part in pair.channel_pairs()]
        data = [tensor for pair in pairs for tensor in (*pair.data, *pair.integers)]
        check_amplification(data, limits)
        reading = Pass(data, threads)
        work = (job for pair in pairs for job in pair.jobs(reading))
        reading.run(work, progress, sum(tensor.nbytes for tensor in data))
    rows = [(pair.name, pair.difference()) for pair in pairs]
    return DiffReport(
        file=first._file,
        other=second._file,
        compared=compared,
        prefixes=prefixes,
        added=tuple(name for name in new if name not in old),
        removed=tuple(name for name in old if name not in new),
        changed=sorted_by([TensorDifference(*row) for _, row in rows if row], sort),
        values=tuple(ValueDifference(*found) for found in values),
        unchanged=tuple(name for name, row in rows[:compared] if unchanged and not row),
    )
