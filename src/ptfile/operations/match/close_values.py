"""Proposes derivations for the targets that equal nothing in A: quantized and calculated ones."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache

from ptfile.errors import UsageError
from ptfile.operations.match import slices
from ptfile.operations.match.derivations import AxisSlice, Derivation, Tensors, evaluate, to_dense
from ptfile.operations.match.formulas import list_formulas
from ptfile.operations.match.lines import LineIndex
from ptfile.operations.match.sampling import estimate_quantization_error

TIE = 1.01  # the ratio of two errors that says nothing


class CloseSearch:
    """Searches A's tensors, and what formulas make of the `unused` ones, for values near a target's.

    Only the `spare` ones are cut up: those that have no namesake or tuned copy in B.
    """

    def __init__(
        self,
        sources: Tensors,
        targets: Tensors,
        unused: Collection[str],
        spare: Collection[str],
        confirm: Callable[[str, Derivation], Derivation | None],
    ) -> None:
        self._targets, self._spare, self._confirm = targets, spare, confirm
        self._places = {name: at / len(targets) for at, name in enumerate(targets)}
        self._tensors = {n: t for n, t in sources.items() if to_dense(t).dtype.kind == "f"}
        self._candidates = {n: Derivation((n,), formulas=(None,), is_close=True) for n in sources}
        for at, (source, recipe) in enumerate(list_formulas(sources, unused, spare)):
            key = f"{source}\0{at}"
            self._tensors[key] = evaluate(recipe, sources)
            self._candidates[key] = self._candidates[source]._replace(formulas=(recipe,))
        self._loss = cache(
            lambda key: estimate_quantization_error(sources[self._candidates[key].source])
        )
        self._target_loss = cache(lambda name: estimate_quantization_error(targets[name]))
        self._index = LineIndex(self._tensors, self._loss)

    def find_nearest(self, name: str, tolerance: float = 0.0) -> dict[Derivation, float]:
        """Find the whole tensors whose lines go with a target's, and how far each is."""
        tolerance = max(tolerance, self._target_loss(name))
        near = self._index.find_nearest(self._targets[name], tolerance, self._places[name])
        return {self._candidates[key]: distance for key, distance in near.items()}

    def choose_best(self, name: str, near: dict[Derivation, float]) -> list[Derivation]:
        """Keep the candidates that the values confirm: the closest, and of those the simplest.

        A weight norm of one channel is also a factor, but only in this checkpoint.
        """
        found: dict[Derivation, Derivation] = {}
        for candidate, distance in near.items():
            first = next(iter(found), None)
            if first and not found[first].error and distance > TIE * near[first] + 1e-3:
                break
            if confirmed := self._confirm(name, candidate):
                found[candidate] = confirmed
        least = min((each.error or 0 for each in found.values()), default=0)
        costs = {
            candidate: (len(each.constants), len(list(each.get_recipe(0).verbs())))
            for candidate, each in found.items()
            if (each.error or 0) <= TIE * least
        }
        return [candidate for candidate, cost in costs.items() if cost == min(costs.values())]

    def find_slices(self, names: Iterable[str]) -> Iterator[tuple[str, list[Derivation]]]:
        """Yield the targets that are near a slice of a tensor, each with its candidates."""
        wanted = LineIndex({name: self._targets[name] for name in names}, self._target_loss)
        found: dict[str, dict[Derivation, float]] = {}
        for at, (key, tensor) in enumerate(self._tensors.items()):
            whole = self._candidates[key]
            if not (whole.source in self._spare or whole.formulas[0]):
                continue
            with suppress(UsageError):  # a formula that gives NaN
                for hits in wanted.search(tensor, self._loss(key), at / len(self._tensors)):
                    for part, near in hits:
                        for name in near:
                            found.setdefault(name, {})[whole._replace(source_slice=part)] = 0.0
        for name, near_slices in found.items():
            yield name, self.choose_best(name, near_slices)

    def find_join(self, name: str) -> list[Derivation]:
        """Find the tensors that are near the parts of a target, if they fill it."""
        target = self._targets[name]
        for hits in self._index.search(target, self._target_loss(name), self._places[name]):
            parts = (self._choose_part(name, *hit) for hit in hits)
            known = {part.target_slices[0]: part for part in parts if part}
            tiling = slices.tile([hit for hit in hits if hit.place in known], target, ())
            if tiling:
                chosen = [known[hit.place] for hit in tiling]
                sources = tuple(part.source for part in chosen)
                formulas = tuple(part.formulas[0] for part in chosen)
                places = slices.list_places(tiling)
                return [Derivation(sources, None, places, formulas=formulas, is_close=True)]
        return []

    def _choose_part(self, name: str, part: AxisSlice, near: list[str]) -> Derivation | None:
        candidates = (self._candidates[key]._replace(target_slices=(part,)) for key in near)
        return next(iter(self.choose_best(name, dict.fromkeys(candidates, 0.0))), None)
