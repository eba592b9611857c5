"""Sets aside the experts of a tuned or unrelated model, for which a search would find nothing."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from ptfile.operations.match.close_values import CloseSearch
from ptfile.operations.match.comparisons import measure_error
from ptfile.operations.match.derivations import Derivation, Tensors, is_plain
from ptfile.operations.match.name_similarity import mask_numbers
from ptfile.operations.match.verifier import Verifier
from ptfile.tensors.base import Tensor

FEWEST_ALIKE = 1000  # names that differ only in their numbers; fewer are searched one by one
SAMPLE = 8
REACH = 1200  # sources on either side of a sampled name, which hold its layer's other experts
NEAR = 0.5  # relative error; unrelated weights are 1.4 apart


def find_retrained(
    unmatched: list[str], sources: Tensors, targets: Tensors, threads: int | None
) -> Iterator[tuple[str, float]]:
    """Yield the targets that are tuned from their namesakes or unrelated to them, with the error.

    That is taken to be so for thousands of like names, if no factor or quantizer explains any of a
    sample of them. The `unmatched` targets equal no source, not even after a cast.
    """
    kinds: dict[str, list[str]] = {}
    for name in unmatched:
        if name in sources and _are_comparable(sources[name], targets[name]):
            kinds.setdefault(mask_numbers(name), []).append(name)
    large = [names for names in kinds.values() if len(names) >= FEWEST_ALIKE]
    samples = [names[:: len(names) // SAMPLE] for names in large]
    sampled = _Sample({n: targets[n] for names in samples for n in names}, sources, threads)
    # So many tensors that B lacks may be terms of its sums, or layers that it has renumbered.
    has_spares = sum(name not in targets for name in sources) >= FEWEST_ALIKE
    for names, sample in zip(large, samples, strict=True):
        is_tuning = all(sampled.errors[name] <= NEAR for name in sample)
        if (is_tuning or not has_spares) and not any(map(sampled.has_source, sample)):
            for name in names:
                error = measure_error(sources[name], targets[name], threads)
                if error <= NEAR or not is_tuning:
                    yield name, error


class _Sample:
    """A few targets, each of which has a namesake among the sources."""

    def __init__(self, targets: Tensors, sources: Tensors, threads: int | None) -> None:
        self._targets, self._sources = targets, sources
        self._verifier = Verifier(sources, targets, threads)
        self.errors = {n: measure_error(sources[n], t, threads) for n, t in targets.items()}

    def has_source(self, name: str) -> bool:
        """Whether a target is calculated from its namesake, or comes from a tensor stored nearby."""
        if self._is_calculated(name, name):
            return True
        if self.errors[name] <= NEAR or not (other := self._search.find_nearest(name, NEAR)):
            return False
        is_near = self._verifier.measure_distance(name, other, NEAR) is not None
        return is_near or self._is_calculated(name, other)

    def _is_calculated(self, name: str, source: str) -> bool:
        close = Derivation((source,), formulas=(None,), is_close=True)
        return self._verifier.confirm(name, close) is not None

    @cached_property
    def _search(self) -> CloseSearch:
        names = list(self._sources)
        places = [at for at, name in enumerate(names) if name in self._targets]
        around = (name for at in places for name in names[max(at - REACH, 0) : at + REACH])
        sources = {name: self._sources[name] for name in around}
        in_order = {names[at]: self._targets[names[at]] for at in places}
        return CloseSearch(sources, in_order, self._verifier.confirm)


def _are_comparable(source: Tensor, target: Tensor) -> bool:
    are_weights = all(is_plain(each) and each.dtype.kind == "f" for each in (source, target))
    return are_weights and source.shape == target.shape and not (source.encoding or target.encoding)
