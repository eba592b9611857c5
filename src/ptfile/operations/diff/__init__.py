"""`diff`: what differs between two checkpoints, in any two formats, in constant memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from ptfile import collector
from ptfile.checkpoint import Checkpoint, label
from ptfile.errors import Error, UsageError, check_choice
from ptfile.float_mode import in_default_float_mode
from ptfile.limits import Limits
from ptfile.models.dense import Decoding, decode, guess_dense_name
from ptfile.models.whole import WholeModelOpener, refuse_placeholders
from ptfile.opening.inputs import Input, both_opened
from ptfile.operations.diff.pairs import (
    DiffCriteria,
    Rows,
    TensorPair,
    find_prefixes,
    make_comparing_jobs,
    strip_and_filter,
)
from ptfile.operations.diff.report import DiffReport, TensorDifference, ValueDifference
from ptfile.operations.diff.values import (
    Trees,
    collect_attributes,
    collect_metadata,
    compare_values,
)
from ptfile.reports import sorted_by
from ptfile.sources.jobs import Progress
from ptfile.sources.locations import StorageOptions
from ptfile.tensors.streaming import Pass, check_amplification
from ptfile.trees.names import plain_values
from ptfile.trees.pairing import Pairing
from ptfile.trees.patterns import Filters, Globs
from ptfile.trees.selection import Key
from ptfile.wording import option

__all__ = ["SORT_FIELDS", "DiffReport", "TensorDifference", "ValueDifference", "diff"]
SORT_FIELDS = ("name", "max_abs", "max_rel", "differing", "rel_norm")


@in_default_float_mode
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

    Elements differ where `abs(a - b) > atol + rtol * abs(b)`. Quantized weights are decoded.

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
        all_tensors: Changes nothing here: tensors that are not weights always count.
        limits: How much a file may ask for.
        storage_options: For fsspec, where there is a URL.
        threads: By default one a core up to 8, or 12 for a URL.
        progress: Called with the bytes done and the total.

    Returns:
        What was added, removed and changed. The report is `ok` if nothing was.

    Raises:
        UsageError: An option is wrong or names something that the source does not have, or there
            is nothing to compare.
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
    sides = both_opened((a, b), keys, member, True, limits, storage_options, WholeModelOpener)
    with sides as (first, second), collector.Paused():
        filters = Filters(include, exclude)
        limits = max(first._limits, second._limits, key=lambda budget: budget.left)
        try:
            trees: Trees = ({}, {}) if shapes else (first.tree, second.tree)
            mismatches = Pairing(*trees, limits, filters).mismatches
            decodings = decode(first._checked()), decode(second._checked())
            prefixes = find_prefixes(first, second)

            def select(index: int, entries: Mapping[str, Any]) -> dict[str, Any]:
                return strip_and_filter(entries, prefixes[index], filters)

            old, new = select(0, first), select(1, second)
            if not shapes:
                _refuse_codes(decodings, select, has_tolerance=bool(atol or rtol))
            # Scales of activations count if both sides have them, as a dense copy has none.
            dropped = [select(index, each.dropped) for index, each in enumerate(decodings)]
            for name in filter(dropped[1].__contains__, dropped[0]):
                old[name], new[name] = dropped[0][name], dropped[1][name]
            values = list(compare_values(trees, mismatches, limits, filters, select))
            besides = (
                ({}, {}) if shapes else collect_attributes(old, new, is_exact=not (atol or rtol))
            )
            # Each foreign format has keys of its own.
            kinds = {c.format if c._contents.is_foreign else "" for c in (first, second)}
            if len(kinds) == 1 and not shapes and keys == (None, None):
                found = collect_metadata(first.metadata, second.metadata)
                besides = besides[0] | found[0], besides[1] | found[1]
            mismatches = Pairing(*besides, limits, filters).mismatches
            values += compare_values(besides, mismatches, limits, filters, select)
        except Error as error:
            raise error._at(file=first._file) from None
        filters.check_all_matched([*first, *second], first._file)
        if filters:
            label(old)
            label(new)
        criteria = DiffCriteria(atol, rtol, shapes, ignore_dtype)
        shared = [name for name in old if name in new]
        pairs = deque(TensorPair(name, old[name], new[name], criteria) for name in shared)
        pairs += [part for pair in pairs for part in pair.pair_channel_parameters()]
        data = [tensor for pair in pairs for tensor in (*pair.data, *pair.integers)]
        check_amplification(data, limits)
        reading = Pass(data, threads)
        rows: Rows = []
        # Each pair is let go once it has its row.
        work = make_comparing_jobs((pairs.popleft() for _ in range(len(pairs))), reading, rows)
        with collector.Resumed(), collector.frozen(len(data)):
            reading.run(work, progress, sum(tensor.nbytes for tensor in data))
    report = DiffReport(
        file=first._file,
        other=second._file,
        compared=len(shared),
        prefixes=prefixes,
        added=tuple(name for name in new if name not in old),
        removed=tuple(name for name in old if name not in new),
        changed=sorted_by([row for row in rows if row], sort),
        values=tuple(values),
        unchanged=tuple(
            name for name, row in zip(shared, rows, strict=False) if unchanged and not row
        ),
    )
    if report.ok:
        refuse_placeholders(first, strip_and_filter(first, "", filters))
        is_meant = first.format == "tree" or keys != (None, None) or bool(filters.include)
        has_values = not (shared or shapes) and _has_values(first, filters)
        if not (shared or (has_values and is_meant)):
            raise _nothing_to_compare(first, second._file, has_values)
    return report


def _refuse_codes(
    decodings: tuple[Decoding, Decoding],
    select: Callable[[int, Mapping[str, Any]], dict[str, Any]],
    *,
    has_tolerance: bool,
) -> None:
    """Refuse a layer that cannot be decoded, unless its parts are compared exactly with their like."""
    sides = [select(index, decoding.unknown) for index, decoding in enumerate(decodings)]
    for ours, theirs in (sides, sides[::-1]):
        for name, error in ours.items():
            if has_tolerance or name not in theirs:
                raise error._again()
    for index, decoding in enumerate(decodings):  # a filter may take a weight, and not its parts
        lacking = {
            guess_dense_name(n): e for n, e in decoding.unknown.items() if n not in sides[index]
        }
        for error in select(index, lacking).values():
            raise error._again()


def _nothing_to_compare(first: Checkpoint, other: str, has_values: bool) -> UsageError:
    problem = f"neither it nor {other} has a tensor to compare"
    advice = (
        f"to compare only other values, choose them with {option('key')} or {option('include')}"
    )
    return UsageError(
        problem + (" that the filters take" if first else ""),
        advice=advice if has_values else "",
        file=first._file,
    )


def _has_values(checkpoint: Checkpoint, filters: Filters) -> bool:
    """Whether a checkpoint has plain values, which a caller may compare without any tensor."""
    if isinstance(checkpoint.tree, dict) and not checkpoint.tree:
        return False
    values = plain_values(checkpoint.tree, checkpoint._name_tensors().survey)
    return bool(filters.include) or any(filters.passes(name) for name, _ in values)
