"""Pairs the tensors of two checkpoints by name, and compares each pair's elements box by box."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

from ptfile.kernels.distances import Distances, compare
from ptfile.operations.diff.report import TensorDifference
from ptfile.sources.jobs import Job
from ptfile.tensors.base import Array, Box, Tensor
from ptfile.tensors.quantized import QuantizedTensor
from ptfile.tensors.rounded import unrounded
from ptfile.tensors.runs import Run, gather_runs, read_arrays
from ptfile.tensors.sparse import SparseTensor, align_entries
from ptfile.tensors.streaming import Pass
from ptfile.trees.patterns import Filters

Rows: TypeAlias = list[TensorDifference | None]  # one for each pair, and None if it is alike
_NO_DISTANCES = Distances()


def _strip_prefix(prefix: str, name: str) -> str:
    return f".{name}".replace(f".{prefix}", ".", 1)[1:] if prefix else name


def strip_and_filter(entries: Mapping[str, Any], prefix: str, filters: Filters) -> dict[str, Any]:
    """Take a prefix off the names, and keep the entries that pass a filter in either spelling."""
    chosen = {}
    for name, entry in entries.items():
        short = _strip_prefix(prefix, name)
        if filters.passes(name, short):
            chosen[short] = entry
    return chosen


def find_prefixes(first: Mapping[str, Any], second: Mapping[str, Any]) -> tuple[str, str]:
    """Find a prefix such as `module.` that one side has on names that the other side has too."""
    options = [(0, ("", ""))]
    for index, (side, other) in enumerate(((first, second), (second, first))):
        alone = [name for name in side if name not in other]
        candidates = Counter(
            prefix for name in alone[:2000] for prefix in _list_extra_steps(name, other, side)
        )
        for prefix, _ in candidates.most_common(1):
            stripped = [_strip_prefix(prefix, name) for name in side]
            gain = sum(name in other for name in stripped) - (len(side) - len(alone))
            if len(set(stripped)) == len(side) and 2 * gain > min(len(alone), len(other)):
                options.append((gain, (prefix, "") if index == 0 else ("", prefix)))
    return max(options)[1]


def _list_extra_steps(
    name: str, other: Mapping[str, Any], side: Mapping[str, Any]
) -> Iterator[str]:
    """Yield the steps without which a name is the other side's, as in `model.module.fc.weight`."""
    parts = name.split(".", 8)
    for start in range(min(len(parts) - 1, 2)):
        for stop in range(start + 1, min(start + 4, len(parts))):
            rest = ".".join(parts[:start] + parts[stop:])
            if rest in other and rest not in side and not parts[start].isdigit():
                yield ".".join(parts[start:stop]) + "."


class DiffCriteria(NamedTuple):
    """The options of `diff` that say what counts as a difference between two tensors."""

    atol: float = 0.0
    rtol: float = 0.0
    shapes_only: bool = False
    ignore_dtype: bool = False


class TensorPair:
    """Two tensors of one name, and the distances between their elements that are found so far."""

    __slots__ = (
        "_by_entries", "_criteria", "_differing_integers", "_found", "_is_dtype_free", "_metas",
        "_quantized", "_sides", "_sparse", "data", "integers", "name",
    )  # fmt: skip

    def __init__(self, name: str, old: Tensor, new: Tensor, criteria: DiffCriteria) -> None:
        self.name, self._sides, self._criteria = name, (old, new), criteria
        self._found, (atol, rtol) = _NO_DISTANCES, criteria[:2]
        self._metas = 0 if criteria.shapes_only else old._is_meta + new._is_meta
        is_packed = "p" in (old.dtype.kind, new.dtype.kind)
        self.data: tuple[Tensor, ...] = ()
        are_alike = old.shape == new.shape and (old.dtype is new.dtype or not is_packed)
        self._is_dtype_free = criteria.ignore_dtype and (criteria.shapes_only or not is_packed)
        is_read = are_alike and not (self._metas or criteria.shapes_only)
        self._sparse = tuple(side for side in self._sides if isinstance(side, SparseTensor))
        self._by_entries = is_read and len(self._sparse) == 2
        if self._by_entries:
            self.data = tuple(part for side in self._sparse for part in side._parts())
        elif is_read:
            # A decoded weight is rounded only to meet a dense one of its dtype, such as its copy.
            is_rounded = old.dtype is new.dtype and not (old.encoding and new.encoding)
            sides = self._sides if is_rounded else map(unrounded, self._sides)
            data = tuple([tensor._dense()._raw() for tensor in sides])
            self.data = self._sides if data == self._sides else data  # which saves a tuple
        # A tolerance is on the values, however they are stored.
        self._quantized = tuple(side for side in self._sides if isinstance(side, QuantizedTensor))
        if atol or rtol or not self.data or old.dtype is not new.dtype or len(self._quantized) < 2:
            self._quantized = ()
        self.integers = tuple(side._stored._raw() for side in self._quantized)
        self._differing_integers = 0

    def pair_channel_parameters(self) -> Iterator[TensorPair]:
        """Yield pairs of the scales and of the zero points, if both are quantized by channel."""
        if self._quantized and all(side.axis is not None for side in self._quantized):
            old, new = self._quantized
            yield TensorPair(f"{self.name}.scale", old._scale, new._scale, DiffCriteria())
            yield TensorPair(
                f"{self.name}.zero_point", old._zero_point, new._zero_point, DiffCriteria()
            )

    def get_plain_data(self) -> Sequence[Tensor]:
        """Return the two tensors if their elements are all there is to compare, or else none."""
        return () if self._by_entries or self.integers else self.data

    def compare_whole(self, old: Array, new: Array) -> TensorDifference | None:
        """Compare all the elements of the plain data at once, and return how the tensors differ."""
        dtypes = self.data[0].dtype, self.data[1].dtype
        self._found = compare(old, new, dtypes, *self._criteria[:2])
        return self._get_difference()

    def make_jobs(self, reading: Pass, rows: Rows) -> Iterator[Job]:
        """Yield the jobs that compare the values, and the stored integers of quantized tensors.

        The last one adds the result to `rows`.
        """

        def distances(sides: Sequence[Tensor], box: Box) -> Distances:
            old, new = (reading.values(tensor, box).reshape(-1) for tensor in sides)
            return compare(old, new, (sides[0].dtype, sides[1].dtype), *self._criteria[:2])

        def distances_of_entries() -> Distances:
            old, new = align_entries(self._sparse, reading.reader)
            dtypes = self._sides[0].dtype, self._sides[1].dtype
            return compare(old, new, dtypes, *self._criteria[:2])

        if self._by_entries:
            yield Job(sum(part.nbytes for part in self.data), distances_of_entries, self._add)
        else:
            for sides, add in ((self.data, self._add), (self.integers, self._add_integers)):
                if sides:
                    yield from reading.map(sides, partial(distances, sides), add, any_order=True)
        yield Job(0, None, lambda _: rows.append(self._get_difference()))

    def _add_integers(self, found: Distances) -> None:
        self._differing_integers += found.differing

    def _add(self, found: Distances) -> None:
        self._found = self._found.plus(found)

    def _get_difference(self) -> TensorDifference | None:
        """Return how the tensors differ once the jobs have run, or None if they are alike."""
        old, new = self._sides
        found = self._found
        differing = found.differing or self._differing_integers
        are_alike = old.shape == new.shape and (old.dtype is new.dtype or self._is_dtype_free)
        if are_alike and not differing and self._metas != 1:
            return None
        measured = (differing, found.max_abs, found.max_rel, found.rel_norm)
        numbers = measured if self.data else (None,) * 4
        dtypes, shapes = _pair(old.dtype.name, new.dtype.name), _pair(old.shape, new.shape)
        return TensorDifference(self.name, dtypes, shapes, *numbers)


def make_comparing_jobs(pairs: Iterable[TensorPair], reading: Pass, rows: Rows) -> Iterator[Job]:
    """Yield the jobs that add a row for each pair, in order. Small pairs are read in runs."""
    for each in gather_runs(pairs, TensorPair.get_plain_data):
        if isinstance(each, Run):
            yield Job(each.size, partial(_compare_run, each, reading), rows.extend)
        else:
            yield from each.make_jobs(reading, rows)


def _compare_run(run: Run[TensorPair], reading: Pass) -> Rows:
    arrays = read_arrays(run, reading)
    return [pair.compare_whole(*(arrays[side] for side in pair.data)) for pair in run.items]


@lru_cache
def _pair(old: Any, new: Any) -> tuple[Any, Any]:
    """Make a pair that like rows share."""
    return old, new
