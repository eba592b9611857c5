"""`match`: finds how each tensor of B is made from A's, and writes the map that does it.

Throughout this package, a source is a tensor of A (the old side) and a target is a tensor of B
(the new side). A `Derivation` says how a target is made, and is a candidate until it is accepted.
`by_values` or `by_names` finds the derivations, `map_entries` folds them into a map, and `rules`
puts that map into words.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from typing import TypeVar, get_args

from ptfile import collector
from ptfile.checkpoint import Checkpoint
from ptfile.editing.maps.document import Document, as_text
from ptfile.editing.maps.example import fold_layers, record_example
from ptfile.editing.maps.templates import literal
from ptfile.errors import UsageError, check_choice
from ptfile.float_mode import in_default_float_mode
from ptfile.limits import Limits
from ptfile.models.config import read_config
from ptfile.models.dense import decode
from ptfile.models.gguf.config import find_config_tensors
from ptfile.models.graph_constants import POSITIONS, find_graph_constants
from ptfile.opening.inputs import Input, both_opened
from ptfile.operations.match import map_entries
from ptfile.operations.match.by_names import NameMatcher
from ptfile.operations.match.by_values import ValueMatcher
from ptfile.operations.match.derivations import Derivation, Explanation, Tensors, is_plain
from ptfile.operations.match.report import By, MatchReport, Origin
from ptfile.operations.match.rules import Rule, build_rules
from ptfile.operations.match.sparse import replace_large_sparse
from ptfile.sources.jobs import Progress, thread_count
from ptfile.sources.locations import Location, StorageOptions
from ptfile.sources.places import write_small_file
from ptfile.tensors.base import Tensor
from ptfile.tensors.streaming import check_amplification
from ptfile.text import natural_order
from ptfile.trees.patterns import Filters, Globs
from ptfile.trees.selection import Key
from ptfile.wording import option
from ptfile.writing import commit
from ptfile.writing.provenance import is_own_source

__all__ = ["MatchReport", "Origin", "Rule", "match"]

FEWEST_INTEGERS = 16  # a shape or an axis equals one of A's counters only by chance
T = TypeVar("T")


@in_default_float_mode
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
        A few `rules`, and the origin of each tensor. The report is `ok` if each has one, and none
        is a guess.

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
    with sides as (first, second), collector.Paused():
        if write is not None and any(is_own_source(side, write) for side in (first, second)):
            raise UsageError(f"{option('write')} names a source, which the map would replace")
        filters = Filters(include, exclude)
        decodings = decode(first._checked()), decode(second._checked())
        old, new = (_select_tensors(side, filters, by) for side in (first, second))
        if not all(decoding.unknown for decoding in decodings):  # else codes may match codes
            for decoding, tensors in zip(decodings, (old, new), strict=True):
                decoding.require_understood(tensors.__contains__)
        filters.check_all_matched([*first, *second], first._file)
        constants = find_graph_constants(second, old).intersection(new)
        if second.format == "gguf":
            constants = find_config_tensors(read_config(first), second).intersection(new)
        new = _leave_out(new, {name for name in constants if not _may_be_buffer(new[name], by)})
        if by == "names":
            found = NameMatcher(old, new).explain()
        else:
            valued = (_leave_out(s, {n for n in s if s[n]._is_meta}) for s in (old, new))
            stored = list(map(replace_large_sparse, valued))
            for side, checkpoint in zip(stored, (first, second), strict=True):
                check_amplification([t._dense() for t in side.values()], checkpoint._limits)
            with collector.Resumed(), collector.frozen(len(new)):
                found = ValueMatcher(stored[0], stored[1], threads, progress).explain()
            found = {name: found.get(name, Explanation("unexplained")) for name in new}
        constants -= _find_exported(constants, found)
        for name in constants:
            found.pop(name, None)
        made = {n: e.derivation for n, e in found.items() if e.derivation and e.is_explained}
        folded = list(map_entries.fold_entries(map_entries.build_entries(made, old, new)))
        entries = () if write is None else tuple(map_entries.choose_entries(folded, first))
        rules = build_rules(folded)
        del folded  # each large result is freed before the next is built
        used = {source for derivation in made.values() for source in derivation.operands}
        decoded = {name for name, _ in decodings[0].weights.values()}
        needs_densify = any(
            name in decoded or (each.error and not is_plain(old[name]))
            for each in made.values()
            for name in each.operands
        )
        unexplained = tuple(name for name in found if name not in made)
        guessed = [name for name in made if found[name].rivals]
        del made
        origins = tuple(_build_origin(name, found.pop(name), old, new) for name in list(found))
        example = record_example(first, used, by_values=by == "values")
        if write is not None:
            document = Document(
                entries,
                "drop",
                missing=tuple(map(literal, unexplained)),
                guessed=tuple(map(literal, guessed)),
                example=fold_layers(example),
            )
            write_small_file(write, as_text(document).encode(), storage_options, replace=force)
    return MatchReport(
        file=first._file,
        other=second._file,
        by=by,
        rules=rules,
        tensors=origins,
        unexplained=unexplained,
        unused=tuple(name for name in old if name not in used),
        constants=tuple(sorted(constants, key=natural_order)),
        assumed=tuple(name for name, seen in example.items() if seen.value is not None),
        needs_densify=needs_densify,
    )


def _leave_out(named: Mapping[str, T], names: Collection[str]) -> Mapping[str, T]:
    """Return the entries but for some names. If there are none, a large dict is spared a copy."""
    return {name: each for name, each in named.items() if name not in names} if names else named


def _may_be_buffer(constant: Tensor, by: By) -> bool:
    """Whether a graph's constant is worth a search among A's values."""
    return by == "values" and (constant.dtype.kind == "f" or constant.size >= FEWEST_INTEGERS)


def _find_exported(constants: set[str], found: Mapping[str, Explanation]) -> set[str]:
    """Find the seeming constants that are surely a tensor of A, which explains nothing else."""
    if not constants:
        return set()
    sources = {n: e.derivation.sources for n, e in found.items() if e.derivation and e.is_explained}
    readers = Counter(source for names in sources.values() for source in names)
    return {
        name
        for name in constants.intersection(sources)
        if not found[name].rivals
        and all(readers[source] == 1 and not source.endswith(POSITIONS) for source in sources[name])
    }


def _select_tensors(checkpoint: Checkpoint, filters: Filters, by: By) -> Tensors:
    """Return the tensors of one side that pass the filters, and refuse a side with none."""
    tensors = checkpoint._checked()._tensors
    kept = _leave_out(tensors, set(filter(filters.exclude.match, tensors)))
    chosen = {name: t for name, t in kept.items() if filters.include.match(name)} or kept
    if not chosen:
        raise UsageError("it has no tensors to match", file=checkpoint._file)
    if by == "values" and all(tensor._is_meta for tensor in chosen.values()):
        problem = f"its tensors have shapes and no values; use {option('by', 'names')}"
        raise UsageError(problem, file=checkpoint._file)
    return chosen


def _build_origin(name: str, explanation: Explanation, old: Tensors, new: Tensors) -> Origin:
    derivation = explanation.derivation or Derivation(())
    sources, error = derivation.operands, derivation.error
    shapes = (*(old[source].shape for source in sources), new[name].shape)
    return Origin(name, explanation.status, sources, shapes, error, explanation.rivals)
