"""A list of files that are one checkpoint: the parts of a split file, or one file a rank."""

from __future__ import annotations

import re
import shlex
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ptfile import collector
from ptfile.errors import CorruptError, Error, UsageError, warn
from ptfile.formats.contract import (
    HEAD,
    Contents,
    Format,
    ReaderContext,
)
from ptfile.formats.sharded import offsets
from ptfile.formats.sharded.numbering import numbering
from ptfile.pickling.opaque import Opaque
from ptfile.recursion import Recursion, unwind
from ptfile.sources.base import Joined, Source
from ptfile.sources.folders import Folder, whole_file
from ptfile.tensors.base import Chunk, Tensor, Unreadable
from ptfile.tensors.chunked import ChunkedTensor, concatenated
from ptfile.tensors.comparing import same_bytes
from ptfile.text import listing, quoted
from ptfile.trees.children import label_of
from ptfile.trees.counters import is_counter
from ptfile.trees.equality import same_value
from ptfile.trees.names import Names, Survey, check_depth, trail_keys
from ptfile.trees.patterns import Patterns
from ptfile.wording import either

MERGE_COST = 8
# Megatron's mp_rank_TENSOR_STAGE, and Megatron-DeepSpeed's file for each layer.
_STAGE = r"mp_rank_[0-9]+((?:_[0-9]{3})+)\b|\blayer_([0-9]+)-model_[0-9]+"


def read(
    given: Sequence[Source | Folder],
    opening: ReaderContext,
    file: str,
    concat: Mapping[str, int],
    join: Callable[[Sequence[Contents], ReaderContext, str], Contents | None],
) -> Contents:
    """`concat` gives, by glob, the axis on which the parts of a tensor join.

    `join` has the first try, for files whose own format says how they make a whole.
    """
    if not given:
        raise UsageError("the list of files is empty")
    sources = []
    for found in given:
        if isinstance(found, Folder):
            problem = "a list holds the files of one checkpoint, not folders"
            raise UsageError(problem, file=found.name)
        sources.append(found)
    formats = [opening.identify(source.peek(0, HEAD)) for source in sources]
    # With two whole checkpoints among them, the odd one out is a bad rank, not a part.
    are_parts = not all(formats) and sum(map(_is_whole, sources, formats)) < 2
    names = [source.name for source in sources]
    if len(set(names)) < len(names) and all(source.reopens for source in sources):
        raise UsageError("a file is given twice")
    order = in_rank_order(names, needs_all=are_parts or bool(concat))
    sources = [sources[index] for index in order]
    with collector.Paused():
        if are_parts:
            return opening.unwrap(Joined(sources, file))
        shards = [opening.read(whole_file(source, "")) for source in sources]
    if whole := join(shards, opening, file):
        return whole
    _require_ranks_with_own_tensors(shards, names, opening)
    return merged(shards, opening, file, concat, [source.name for source in sources])


def in_rank_order(names: Sequence[str], *, needs_all: bool) -> list[int]:
    """The files' positions, by the counter in their names if they have one."""
    counters = numbering(names)
    if counters is None:
        return list(range(len(names)))
    # DTensors say by themselves what is missing, and the replicas among them are not needed.
    if needs_all or counters.get_total():
        counters.check_complete()
    return sorted(range(len(names)), key=counters.numbers.__getitem__)


def _require_ranks_with_own_tensors(
    ranks: Sequence[Contents], files: Sequence[str], opening: ReaderContext
) -> None:
    """Refuse a gap among ranks that add names of their own, as experts do. Nothing else shows it."""
    counters = numbering(files)
    if not (counters and counters.counts_ranks()):
        return
    try:
        counters.check_complete()
    except CorruptError:
        first = _tensors_of(ranks[0], opening).keys()
        if any(_tensors_of(rank, opening).keys() - first for rank in ranks[1:]):
            raise


def merged(
    shards: Sequence[Contents],
    opening: ReaderContext,
    file: str,
    concat: Mapping[str, int],
    files: Sequence[str] = (),
) -> Contents:
    """The ranks' trees as one. Their objects become the result's."""
    _refuse_stages_that_clash(shards, files, opening)
    if any(offsets.MARK in shard.metadata for shard in shards):
        shards = offsets.placed(shards)
    merger = _Merger(opening, file, concat)
    tree = unwind(merger.merge([shard.tree for shard in shards], None, 0))
    merger.finish()
    pairs = (pair for shard in shards for pair in shard.metadata.items())
    metadata = {key: value for key, value in pairs if isinstance(value, str)}
    return Contents("ranks", tree, metadata, has_faults=merger.has_faults).including(*shards)


def repeat_whole_tensors(files: Iterable[Contents], opening: ReaderContext) -> bool:
    """Whether a name is in two files, neither of which says that it holds a rank's parts."""
    seen: set[str] = set()
    for contents in files:
        tensors = _tensors_of(contents, opening)
        is_rank = any(isinstance(tensor, ChunkedTensor) for tensor in tensors.values())
        if is_rank or offsets.MARK in contents.metadata:
            return False
        if not seen.isdisjoint(tensors):
            return True
        seen.update(tensors)
    return False


def _tensors_of(contents: Contents, opening: ReaderContext) -> Mapping[str, Tensor]:
    return Names(contents.tree, opening.limits, all_tensors=True).tensors


def _refuse_stages_that_clash(
    shards: Sequence[Contents], files: Sequence[str], opening: ReaderContext
) -> None:
    """A name in two pipeline stages means two layers, which must not be joined as one."""
    stages: dict[object, list[Contents]] = {}
    for shard, file in zip(shards, files, strict=False):
        if found := re.findall(_STAGE, file):
            stages.setdefault(found[-1], []).append(shard)
    if len(stages) > 1:
        groups, most = list(stages.values()), 1
    elif (most := _ranks_in_a_stage(shards[0])) and len(shards) > most:
        groups = [[shard] for shard in shards]
    else:
        return
    counts: Counter[str] = Counter()
    for group in groups:
        counts.update(dict.fromkeys((n for each in group for n in _tensors_of(each, opening)), 1))
    if repeated := [name for name, count in counts.items() if count > most]:
        raise UsageError(
            "these files are of different pipeline stages or experts, which use the same names "
            f"for different layers ({listing(repeated, 3)}); join the files of one stage at a "
            "time, such as mp_rank_*_000"
        )


def _ranks_in_a_stage(shard: Contents) -> int:
    """Megatron's own arguments tell, whatever the files are called. 0 without a pipeline."""
    args = shard.tree.get("args") if isinstance(shard.tree, dict) else None
    stages = getattr(args, "pipeline_model_parallel_size", None)
    ranks = getattr(args, "tensor_model_parallel_size", None)
    return ranks if isinstance(stages, int) and isinstance(ranks, int) and stages > 1 else 0


def _is_whole(source: Source, format: Format | None) -> bool:
    if format and format.role == "weights":
        return True
    return source.peek(0, 4) == b"PK\3\4" and source.peek(max(source.size - 22, 0), 4) == b"PK\5\6"


class _Merger:
    """Lays the ranks' trees over one another. A tensor that cannot be joined becomes a fault."""

    def __init__(self, opening: ReaderContext, file: str, concat: Mapping[str, int]) -> None:
        self._opening, self._file, self._axes = opening, file, concat
        self._concat = Patterns("concat", list(concat))
        self._names: list[str] = []
        self.has_faults = False
        self._differing: list[str] = []
        self._done: dict[tuple[int, ...], Any] = {}

    def merge(self, nodes: list[Any], trail: Any, depth: int) -> Recursion:
        first, identity = nodes[0], tuple(map(id, nodes))
        if identity in self._done:
            return self._done[identity]
        check_depth(depth, self._opening.limits)
        if any(isinstance(node, Tensor) for node in nodes):
            self._done[identity] = self._tensor(nodes, _name(trail))
        elif len(nodes) == 1:
            return first
        elif all(isinstance(node, dict) for node in nodes):
            merged: Any = OrderedDict() if type(first) is OrderedDict else {}
            self._done[identity] = merged
            if type(first) is OrderedDict:
                vars(merged).update(vars(first))
            for key in dict.fromkeys(key for node in nodes for key in node):
                self._opening.work.spend(MERGE_COST * len(nodes))
                present = [node[key] for node in nodes if key in node]
                merged[key] = yield self.merge(present, (trail, key), depth + 1)
        elif all(type(node) in (list, tuple) and len(node) == len(first) for node in nodes):
            self._done[identity] = items = []
            for index, column in enumerate(zip(*nodes, strict=True)):
                self._opening.work.spend(MERGE_COST * len(nodes))
                items.append((yield self.merge(list(column), (trail, index), depth + 1)))
            self._done[identity] = items if type(first) is list else tuple(items)
        else:
            return (yield from self._other(nodes, trail, depth))
        return self._done[identity]

    def _other(self, nodes: list[Any], trail: Any, depth: int) -> Recursion:
        first = nodes[0]
        if all(isinstance(node, Opaque) and node.class_ == first.class_ for node in nodes):
            self._done[tuple(map(id, nodes))] = first
            for field in ("args_", "kwargs_", "items_", "state_"):
                parts = [getattr(node, field) for node in nodes]
                setattr(first, field, (yield self.merge(parts, trail, depth + 1)))
        elif any(Survey(node, self._opening.limits).leads_to_tensor for node in nodes[1:]):
            problem = f"the files hold differently built trees at {quoted(_name(trail))}"
            raise UsageError(f"{problem}; are they of one checkpoint?")
        elif not all(same_value(first, node, self._opening.work) for node in nodes[1:]):
            self._differing.append(_name(trail))
        return first

    def _tensor(self, parts: list[Any], name: str) -> Tensor:
        first: Tensor = next(part for part in parts if isinstance(part, Tensor))
        pattern = self._concat.first(name)
        self._names.append(name)
        try:
            if len(parts) == 1:
                return first
            if not all(isinstance(part, Tensor) and part.dtype is first.dtype for part in parts):
                raise UsageError("the files disagree on its type; are they of one checkpoint?")
            if all(isinstance(part, ChunkedTensor) and part.shape == first.shape for part in parts):
                chunks = [chunk for part in parts for chunk in part.shards]
                _check_replicas(chunks)
                return ChunkedTensor(first.dtype, first.shape, chunks)
            if pattern is not None:
                return _joined(parts, self._axes[pattern])
            if all(same_bytes(first, part) for part in parts[1:]):
                return first
            raise UsageError(
                f"this name is repeated in {len(parts)} files with different values, and they do "
                "not record how to join them; if it is split over tensor-parallel ranks, give its "
                f"axis with {_concat_advice(name)}"
            )
        except Error as error:
            self.has_faults = True
            return Unreadable(first.dtype, first.shape, error._at(file=self._file))

    def finish(self) -> None:
        self._concat.check_all_matched(self._names, self._file)
        if steps := [name for name in self._differing if is_counter(name)]:
            raise UsageError(
                f"the files differ in {listing(steps)}, so they were saved at different times",
                advice="give the files of one step",
            )
        if self._differing:
            names = listing(self._differing)
            warn(f"{self._file}: the files differ in {names}; the first file's values are used")


def _concat_advice(name: str) -> str:
    rule = f"{name}:AXIS"
    return either(
        python=f"ptfile.convert(..., concat={rule!r})",
        command=f"`ptfile convert --join --concat {shlex.quote(rule)}`",
    )


def _check_replicas(chunks: list[Chunk]) -> None:
    firsts: dict[object, Tensor] = {}
    for corner, part in chunks:
        first = firsts.setdefault((corner, part.shape), part)
        if first is not part and not same_bytes(first, part):
            raise UsageError("two files hold different values for one shard; are they of one step?")


def _name(trail: Any) -> str:
    return ".".join(map(label_of, trail_keys(trail, 64))) or "tensor"


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    first = parts[0]
    if not -first.ndim <= axis < first.ndim:
        raise UsageError(f"it has {first.ndim} axes, so it cannot be joined on axis {axis}")
    axis %= first.ndim
    if len({(part.shape[:axis], part.shape[axis + 1 :], part.ndim) for part in parts}) > 1:
        shapes = ", ".join(str(list(part.shape)) for part in parts[:8])
        raise UsageError(f"its parts ({shapes}) do not line up on axis {axis}")
    if any(part.layout != "strided" or part.dtype.kind == "q" for part in parts):
        raise UsageError("only dense tensors can be joined")
    return concatenated(parts, axis)
