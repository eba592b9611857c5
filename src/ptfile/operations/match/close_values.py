"""Proposes derivations for the targets that equal nothing in A: quantized and calculated ones."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain, islice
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
from ptfile.operations.match.formulas import Formula, list_layer_formulas, list_parts, list_sums
from ptfile.operations.match.lines import MOST_PARTS, SHORTEST_LINE, LineIndex
from ptfile.operations.match.name_similarity import list_parents, mask_numbers
from ptfile.operations.match.sampling import estimate_quantization_error

TIE = 1.01  # the ratio of two errors that says nothing
FARTHER = 1.25  # than the first that is confirmed, by their lines: such candidates are not tried
TUNED = 0.3  # the distance of two tensors, most of whose lines go together
CHANCE = 0.75  # and of two that have one line in common by chance
MOST_UNRELATED = 32  # targets, in a pair that has nothing in common and is still searched in parts
MOST_TRIALS = 128  # of candidates that no line proposes, for one target
MOST_FUSED = 4  # tensors near a target, whose parts are searched
MOST_FAILURES = 3  # kinds of target, after which a slow search ends
FEWEST_BYTES = 4  # of a target; fewer may equal a sum or a slice by chance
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
        self._candidates = candidates = {
            name: Derivation((name,), formulas=(None,), is_close=True) for name in self._tensors
        }
        self._loss = cache(lambda key: estimate_quantization_error(sources[candidates[key].source]))
        self._target_loss = cache(lambda name: estimate_quantization_error(targets[name]))
        self._index = LineIndex(self._tensors, self._loss)
        self._cut_up: set[Formula] = set()  # whose parts are in the index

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
            return _prefer_own_biases(found)
        spare -= taken
        shapes = {self._tensors[name].shape for name in spare}  # a sum has a spare term
        terms = {n: t for n, t in unused.items() if n not in taken and t.shape in shapes}
        self._add_formulas(list_sums(terms), spare)
        found |= {name: self._choose_best(name, self._find_near(name)) for name in left}
        if left := [
            name for name in left if not (found[name] or name in tuned or name in namesakes)
        ]:
            found |= self._find_slices(left, spare)
            found |= {name: self._find_join(name) for name in left if not found[name]}
        vectors = [n for n in names if not (found[n] or n in tuned) and self._is_dense_vector(n)]
        found |= self._search_while_fruitful(vectors, partial(self._try_all, spare))
        left = [name for name in names if not (found[name] or name in namesakes)]
        found |= self._search_while_fruitful(left, self._find_joined_parts)
        return _prefer_own_biases(found)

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

    def _search_while_fruitful(
        self, names: list[str], search: Callable[[str], list[Derivation]]
    ) -> Candidates:
        """Run a slow search, the smallest targets first, and skip the layers like one that failed."""
        found, failed = Candidates(), set[str]()
        for name in sorted(names, key=lambda name: self._targets[name].size):
            if len(failed) < MOST_FAILURES and mask_numbers(name) not in failed:
                found[name] = search(name)
                if not found[name] and self._targets[name].size >= SHORTEST_LINE:
                    failed.add(mask_numbers(name))
        return found

    def _is_dense_vector(self, name: str) -> bool:
        target = self._targets[name]
        return target.size == max(target.shape, default=1) and not self._target_loss(name)

    def _try_all(self, spare: set[str], name: str) -> list[Derivation]:
        """Try each spare tensor of a vector's size.

        A vector has few lines: none if it is tiny, and a large offset or coarse rounding hides them.
        """
        trials = islice(self._list_trials(name, spare), MOST_TRIALS)
        return self._choose_best(name, dict.fromkeys(trials, 0.0))

    def _list_trials(self, name: str, spare: set[str]) -> Iterator[Derivation]:
        """Yield the tensors of a target's size and, for a tiny one, the parts of short vectors."""
        size = self._targets[name].size
        is_distinctive = self._targets[name].nbytes >= FEWEST_BYTES
        for key, tensor in self._tensors.items():
            whole = self._candidates[key]
            if tensor.size > MOST_PARTS * size or spare.isdisjoint(whole.operands):
                continue
            is_sum = "sum" in whole.get_recipe(0).verbs()
            if tensor.size == size and (is_distinctive or not is_sum) and not self._loss(key):
                yield whole
            is_short = tensor.ndim == 1 and size < min(tensor.size, SHORTEST_LINE)
            if is_short and is_distinctive and key in self._floats:
                for start in range(0, tensor.size - size + 1, size):
                    yield whole._replace(source_slice=AxisSlice(0, start, start + size))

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

    def _find_joined_parts(self, name: str) -> list[Derivation]:
        """Join a target from parts of the tensors near it, as when only a fused q has a factor."""
        for near in islice(self._find_near(name), MOST_FUSED):
            recipe = near.get_recipe(0)
            if set(recipe.verbs()) <= {"sum"} and near.source in self._floats:
                terms = (Formula(n, self._candidates[n].get_recipe(0)) for n in near.operands)
                for fused in dict.fromkeys([Formula(near.source, recipe), *terms]):
                    if fused not in self._cut_up:
                        self._cut_up.add(fused)
                        parts = list_parts(fused, self._floats[fused.source].shape)
                        self._add_formulas(parts, {fused.source})
        return self._find_join(name)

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


def _prefer_own_biases(found: Candidates) -> Candidates:
    """Of several folded biases that fit, keep the one of the layer whose weight has the same fold.

    A bias before a BatchNorm gets no gradient, so it may be too small to show in an example.
    """

    def locate(fold: Derivation) -> tuple[str, str]:
        """Return a fold's layer, and its norm's variance."""
        return list_parents(fold.source)[-1], fold.operands[-1]

    every = chain.from_iterable(found.values())
    folded = {locate(each) for each in every if "fold_weight" in each.get_recipe(0).verbs()}
    return {
        name: [each for each in several if locate(each) in folded] or several
        for name, several in found.items()
    }
