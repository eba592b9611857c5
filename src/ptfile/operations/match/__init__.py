"""`match`: how each tensor of B is made from A's, and the map that does it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from ptfile.checkpoint import Checkpoint
from ptfile.editing.maps.document import Document, as_text
from ptfile.editing.maps.templates import literal
from ptfile.errors import UsageError, check_choice
from ptfile.limits import Limits
from ptfile.opening.inputs import Input, both_opened
from ptfile.operations.match import patterns, recipes
from ptfile.operations.match.by_names import ByNames
from ptfile.operations.match.by_values import ByValues
from ptfile.operations.match.rules import Rule, rules
from ptfile.operations.match.ways import Finding, Status, Tensors
from ptfile.reports import Report
from ptfile.sources.jobs import Progress, thread_count
from ptfile.sources.locations import Location, StorageOptions
from ptfile.sources.places import write_small_file
from ptfile.tensors.base import Tensor
from ptfile.tensors.streaming import check_amplification
from ptfile.trees.patterns import Filters, Globs
from ptfile.trees.selection import Key
from ptfile.wording import option
from ptfile.writing import commit
from ptfile.writing.provenance import is_own_source

__all__ = ["MatchReport", "Origin", "Rule", "match"]
By: TypeAlias = Literal["values", "names"]


@dataclass(frozen=True)
class Origin:
    """Where one tensor of B comes from.

    `status` is "exact", "lossy" or, by names, "named". One that is "ambiguous" could as well come
    from `rivals`, in which a remark has brackets. One that is "unexplained", or by names "mismatched" in shape, is not made: its
    `sources` are only the nearest. `error` is the norm of the difference over that of B's tensor.
    """

    name: str
    status: Status
    sources: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]  # of the sources, and last its own
    error: float | None
    rivals: tuple[str, ...]


@dataclass(frozen=True)
class MatchReport(Report):
    """`ok` if all of B is explained. `unused` are A's tensors that no rule reads."""

    other: str
    by: By
    rules: tuple[Rule, ...]
    tensors: tuple[Origin, ...]
    unexplained: tuple[str, ...]
    unused: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.unexplained

    def _repr_html_(self) -> str:
        from ptfile.operations.match.page import as_html

        return as_html(self)


def match(
    a: Input,
    b: Input,
    *,
    by: By = "values",
    write: Location | None = None,
    force: bool = False,
    key: Key = None,
    key_a: Key = None,
    key_b: Key = None,
    include: Globs = None,
    exclude: Globs = None,
    member: str | int | None = None,
    all_tensors: bool = False,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> MatchReport:
    """Say how to make each tensor of B from A's, and write that as a map for `convert`.

    Args:
        a, b: Each a path, a URL, bytes, a binary file object, an open `Checkpoint`, or a list of
            those as ranks; or a tree of arrays and lazy tensors. Neither is edited.
        by: "values" finds tensors that were renamed, cast, permuted, reshaped, split or joined.
            "names" reads no values, and is for a B that is fresh or on the meta device.
        write: Where to save the map. It lacks what is unexplained, and says so when it is used.
        force: Replace a file that is already there.
        key: A dotted path, or a tuple of steps, to the same subtree of both.
        key_a, key_b: The same for one side.
        include: Globs on dotted paths. A side in which they match nothing stays whole.
        exclude: Globs for what is left out of both.
        member: One of several checkpoints, in each side that is a file or folder.
        all_tensors: Also name the tensors that are not weights.
        limits: How much a file may ask for.
        storage_options: For fsspec, where there is a URL.
        threads: By default one a core up to 8, or 12 for a URL.
        progress: Called with the bytes done and the total.

    Returns:
        A few `rules`, and the origin of each tensor. The report is `ok` if each has one.

    Raises:
        UsageError: An option is wrong, or a side has no tensors or no values.
        NotACheckpointError: The source is something else.
        CorruptError: The source is damaged.
        LimitError: It asks for more than `limits` allows.

    Example:
        >>> weight = np.arange(6, dtype="f4").reshape(2, 3)
        >>> print(*ptfile.match({"fc.weight": weight}, {"kernel": weight.T}).rules)
        fc.weight -> kernel: transposed
    """
    check_choice("by", by, get_args(By))
    thread_count(threads)
    if write is not None and not force:
        commit.refuse_existing(write, storage_options)
    keys = (key if key_a is None else key_a, key if key_b is None else key_b)
    sides = both_opened((a, b), keys, member, all_tensors, limits, storage_options)
    with sides as (first, second):
        if write is not None and any(is_own_source(side, write) for side in (first, second)):
            raise UsageError(f"{option('write')} names a source, which the map would replace")
        filters = Filters(include, exclude)
        old, new = (_chosen(side, filters, by) for side in (first, second))
        filters.check_all_matched([*first, *second], first._file)
        if by == "names":
            found = ByNames(old, new).findings()
        else:
            stored = [{n: t for n, t in side.items() if not t._is_meta} for side in (old, new)]
            for side, checkpoint in zip(stored, (first, second), strict=True):
                check_amplification([t._dense() for t in side.values()], checkpoint._limits)
            known = ByValues(stored[0], stored[1], threads, progress).findings()
            found = {name: known.get(name, Finding("unexplained")) for name in new}
        ways = {name: each.way for name, each in found.items() if each.way and each.is_explained}
        folded = list(patterns.patterns(recipes.items(ways, old, new)))
        if write is not None:
            document = Document(
                tuple(patterns.entries(folded, first)),
                "drop",
                missing=tuple(literal(name) for name in new if name not in ways),
                guessed=tuple(literal(name) for name in ways if found[name].rivals),
            )
            write_small_file(write, as_text(document).encode(), storage_options, replace=force)
    used = {source for way in ways.values() for source in way.sources}
    return MatchReport(
        file=first._file,
        other=second._file,
        by=by,
        rules=rules(folded),
        tensors=tuple(_origin(name, each, old, new) for name, each in found.items()),
        unexplained=tuple(name for name in new if name not in ways),
        unused=tuple(name for name in old if name not in used),
    )


def _chosen(checkpoint: Checkpoint, filters: Filters, by: By) -> Tensors:
    tensors: Mapping[str, Tensor] = checkpoint._checked()
    kept = {name: t for name, t in tensors.items() if not filters.exclude.match(name)}
    chosen = {name: t for name, t in kept.items() if filters.include.match(name)} or kept
    if not chosen:
        raise UsageError("it has no tensors to match", file=checkpoint._file)
    if by == "values" and all(tensor._is_meta for tensor in chosen.values()):
        problem = f"its tensors have shapes and no values; use {option('by', 'names')}"
        raise UsageError(problem, file=checkpoint._file)
    return chosen


def _origin(name: str, finding: Finding, old: Tensors, new: Tensors) -> Origin:
    sources, error = (finding.way.sources, finding.way.error) if finding.way else ((), None)
    shapes = (*(old[source].shape for source in sources), new[name].shape)
    return Origin(name, finding.status, sources, shapes, error, finding.rivals)
