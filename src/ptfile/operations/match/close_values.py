"""Proposes derivations for the targets that equal nothing in A: quantized and calculated ones."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache
from typing import TypeAlias

from ptfile.errors import UsageError
from ptfile.operations.match import slices
from ptfile.operations.match.derivations import (
    AxisSlice,
    Derivation,
    Tensors,
    evaluate,
    is_plain,
    list_operands,
    to_dense,
)
from ptfile.operations.match.formulas import Formula, list_layer_formulas, list_sums
from ptfile.operations.match.lines import LineIndex
from ptfile.operations.match.sampling import estimate_quantization_error

TIE = 1.01  # the ratio of two errors that says nothing
FARTHER = 1.25  # than the first that is confirmed, by their lines: such candidates are not tried
TUNED = 0.3  # the distance of two tensors, most of whose lines go together
CHANCE = 0.75  # and of two that have one line in common by chance
MOST_UNRELATED = 32  # targets, in a pair that has nothing in common and is still searched in parts
Candidates: TypeAlias = dict[str, list[Derivation]]  # by target


class CloseSearch:
    """Searches A's tensors, and what formulas make of them, for values near a target's."""

    def __init__(
        self,
        sources: Tensors,
        targets: Tensors,
        confirm: Callable[[str, Derivation], Derivation | None],
    ) -> None:
        self._sources, self._targets, self._confirm = sources, targets, confirm
        self._places = {name: at / len(targets) for at, name in enumerate(targets)}
        self._tensors = {n: t for n, t in sources.items() if to_dense(t).dtype.kind == "f"}
        self._floats = {n: t for n, t in self._tensors.items() if is_plain(t)}
        # By the keys of `_tensors`, which are the sources' names and one for each formula.
        self._candidates = {
            name: Derivation((name,), formulas=(None,), is_close=True) for name in self._tensors
        }
        self._loss = cache(
            lambda key: estimate_quantization_error(sources[self._candidates[key].source])
        )
        self._target_loss = cache(lambda name: estimate_quantization_error(targets[name]))
        self._index = LineIndex(self._tensors, self._loss)

    def search(self, names: list[str], used: Collection[str], namesakes: set[str]) -> Candidates:
        """Find candidates for some targets: whole tensors, then sums, then slices and joins.

        The later searches leave out the sources that are `used`, have a namesake or a tuned copy in
        B, or explain a target. So they cost little unless much is left.
        """
        unused = {name: tensor for name, tensor in self._floats.items() if name not in used}
        spare = self._tensors.keys() - used - namesakes
        self._add_formulas(list_layer_formulas(self._floats, unused), spare)
        found, tuned = Candidates(), set[str]()
        for name in names:
            near = self._find_near(name)
            found[name] = self._choose_best(name, near)
            nearest = next(iter(near), None)
            if not found[name] and nearest and near[nearest] < TUNED and not any(nearest.formulas):
                tuned.add(name)
                spare.discard(nearest.source)
        taken = {source for each in found.values() for c in each for source in c.operands}
        left = [name for name in names if not found[name]]
        if not left or (len(left) > MOST_UNRELATED and not (used or taken)):
            return found
        spare -= taken
        self._add_formulas(list_sums({n: t for n, t in unused.items() if n not in taken}), spare)
        found |= {name: self._choose_best(name, self._find_near(name)) for name in left}
        if left := [
            name for name in left if not (found[name] or name in tuned or name in namesakes)
        ]:
            found |= self._find_slices(left, spare)
            found |= {name: self._find_join(name) for name in left if not found[name]}
        return found

    def find_nearest(self, name: str, tolerance: float) -> str | None:
        """Find the source that is likeliest to be within a relative error of a target."""
        near = self._find_near(name, tolerance).items()
        return next((c.source for c, far in near if far < CHANCE and not any(c.formulas)), None)

    def _add_formulas(self, formulas: Iterable[Formula], spare: set[str]) -> None:
        """Add the results of the formulas that read a spare tensor to what is searched."""
        for source, recipe in formulas if spare else ():
            if not spare.isdisjoint(list_operands(recipe)):
                key = f"{source}\0{len(self._tensors)}"
                self._tensors[key] = evaluate(recipe, self._sources)
                self._candidates[key] = self._candidates[source]._replace(formulas=(recipe,))
                self._index.add(key, self._tensors[key])

    def _find_near(self, name: str, tolerance: float = 0.0) -> dict[Derivation, float]:
        """Find the whole tensors whose lines go with a target's, and how far each is."""
        tolerance = max(tolerance, self._target_loss(name))
        near = self._index.find_nearest(self._targets[name], tolerance, self._places[name])
        return {self._candidates[key]: distance for key, distance in near.items()}

    def _choose_best(self, name: str, near: dict[Derivation, float]) -> list[Derivation]:
        """Keep the candidates that the values confirm: the closest, and of those the simplest.

        A weight norm of one channel is also a factor, but only in this checkpoint.
        """
        found: dict[Derivation, Derivation] = {}
        for candidate, distance in near.items():
            first = next(iter(found), None)
            if first and distance > FARTHER * near[first] + 1e-3:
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

    def _find_slices(self, names: list[str], spare: set[str]) -> Candidates:
        """Find the targets that are near a slice of a spare tensor, or of a formula on one."""
        wanted = LineIndex({name: self._targets[name] for name in names}, self._target_loss)
        found: dict[str, dict[Derivation, float]] = {}
        for at, (key, tensor) in enumerate(self._tensors.items()):
            whole = self._candidates[key]
            if spare.isdisjoint(whole.operands):
                continue
            with suppress(UsageError):  # a formula that gives NaN
                for hits in wanted.search(tensor, self._loss(key), at / len(self._tensors)):
                    for part, near in hits:
                        for name in near:
                            found.setdefault(name, {})[whole._replace(source_slice=part)] = 0.0
        return {name: self._choose_best(name, near) for name, near in found.items()}

    def _find_join(self, name: str) -> list[Derivation]:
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
        return next(iter(self._choose_best(name, dict.fromkeys(candidates, 0.0))), None)
