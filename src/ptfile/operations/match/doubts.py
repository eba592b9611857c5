"""Finds the derivations that an example does not prove, because their values did not vary in it.

Zeros fit any order and any factor, and equal tensors fit each other's places. Integers are left to
names, since counters and indexes are equal in every checkpoint.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice

from ptfile.editing.maps.document import Recipe, Step
from ptfile.editing.maps.templates import literal
from ptfile.errors import UsageError
from ptfile.operations.match.arithmetic import is_round
from ptfile.operations.match.comparisons import measure_error
from ptfile.operations.match.derivations import (
    OTHER_CONSTANT,
    UNVARIED,
    Derivation,
    Explanation,
    Tensors,
    evaluate,
    is_plain,
    list_operands,
    to_dense,
)
from ptfile.operations.match.fingerprints import (
    Fingerprint,
    Fingerprinter,
    FingerprintIndex,
    get_rounding,
    sum_squared_hashes,
)
from ptfile.operations.match.formulas import list_layer_formulas
from ptfile.operations.match.name_similarity import list_parents, mask_numbers
from ptfile.tensors.base import Shape
from ptfile.tensors.computed import CastTensor

MOST_COMPARED = 8  # tensors that have the fingerprint of one source
FEW = 1 / 4  # of B's tensors; in a fresh model, more are constant
NEUTRAL = 0.01  # a relative change that a cast to bfloat16 may hide
HIDDEN = 2**-10  # a relative term that may leave no trace in 16 bits
_EMBEDDING = re.compile("emb|wte|shared", re.IGNORECASE)
_HEAD = re.compile("unemb|embed_out|(out|output|reverse|head|logits)[._/]?emb", re.IGNORECASE)


def names_embedding(name: str) -> bool:
    """Whether a name is that of an input embedding, and not of the head that may be tied to one."""
    return bool(_EMBEDDING.search(name)) and not _HEAD.search(name)


class DoubtFinder:
    """Adds rivals to the explanations that other readings of the example would fit as well."""

    def __init__(
        self,
        sources: Tensors,
        targets: Tensors,
        fingerprints: tuple[Mapping[str, Fingerprinter], Mapping[str, Fingerprinter]],
        holders: FingerprintIndex,
        threads: int | None,
    ) -> None:
        self._sources, self._targets, self._threads = sources, targets, threads
        (self._old, self._new), self._holders = fingerprints, holders

    def are_tied(self, names: list[str]) -> bool:
        """Whether equal sources are one tensor, or an embedding that was also saved as the head."""
        if len({self._sources[name]._identity() for name in names}) == 1:
            return True
        is_matrix = self._sources[names[0]].ndim == 2 and not self._old[names[0]].is_constant
        has_layers = any(mask_numbers(name) != name for name in names)
        return is_matrix and not has_layers and any(map(names_embedding, names))

    def review(
        self, found: Mapping[str, Explanation], find_equal_slices: Callable[[str], Iterator[str]]
    ) -> Iterator[tuple[str, Explanation]]:
        """Yield each explanation that is less sure than it says, as an ambiguous one."""
        floats = {n: e for n, e in found.items() if to_dense(self._targets[n]).dtype.kind == "f"}
        made = {n: e.derivation for n, e in floats.items() if e.derivation and e.is_explained}
        neutral = self._find_neutral_terms(made) | self._find_neutral_norms(made)
        neutral |= self._find_odd_constants(made)
        yield from neutral.items()
        rivals = {
            name: rival
            for name, derivation in made.items()
            if (rival := self._find_rival(name, derivation) or next(find_equal_slices(name), None))
        }
        varied = {name: made.get(name) for name in floats if name not in rivals} if rivals else {}
        prefixes = self._find_prefixes(varied) if self._are_few(rivals, varied) else {}
        # What was changed in other layers is not known to be a copy in this one.
        changed = {mask_numbers(n) for n, each in varied.items() if each and not _is_copy(each)}
        for name, rival in rivals.items():
            is_sure = self._is_carried_over(name, made[name], prefixes)
            if name not in neutral and (not is_sure or mask_numbers(name) in changed):
                yield name, Explanation("ambiguous", made[name], found[name].rivals or (rival,))

    def _find_rival(self, name: str, derivation: Derivation) -> str | None:
        """Name a tensor that equals an operand, or say that some values do not vary."""
        rounding = None if derivation.is_close else get_rounding(self._targets[name])
        for source in derivation.operands:
            keys = self._old[source].get_fingerprints()
            key = next((key for key in keys if key.rounding is rounding), keys[0])
            others = [n for n in islice(self._holders.find(key), MOST_COMPARED + 1) if n != source]
            twins = (other for other in others if not self.are_tied([source, other]))
            if key.size and (
                twin := next((t for t in twins if self._is_equal(source, t, key)), None)
            ):
                return twin
        values = [self._new[name], *(self._old[source] for source in derivation.operands)]
        return UNVARIED if self._targets[name].size and any(v.is_unvaried for v in values) else None

    def _is_equal(self, name: str, other: str, key: Fingerprint) -> bool:
        """Whether two sources with one fingerprint are equal, or are rearrangements in two shapes."""
        pair = [to_dense(self._sources[each]) for each in (name, other)]
        if self._old[name].is_constant:
            return True
        if pair[0].shape != pair[1].shape:
            return len({sum_squared_hashes(t, key.rounding, self._threads) for t in pair}) == 1
        first, second = (CastTensor(each, key.rounding) if key.rounding else each for each in pair)
        return not measure_error(first, second, self._threads, must_be_equal=True)

    def _find_neutral_terms(self, made: Mapping[str, Derivation]) -> dict[str, Explanation]:
        """Find the targets that may be a sum, of their source and a negligible, unused term."""
        unused = set(self._sources)
        unused.difference_update(name for each in made.values() for name in each.operands)
        terms = {  # zeros come last, and so win
            self._get_place(name): name
            for name in sorted(unused, key=lambda name: (self._old[name].is_zeros, name))
            if self._sources[name].dtype.kind == "f"
        }
        found = {}
        for name, each in made.items() if terms else ():
            term = terms.get(self._get_place(each.source))
            is_dense = self._sources[each.source].layout == "strided"
            if term and is_dense and self._may_hide(name, each.source, term):
                found[name] = Explanation("ambiguous", each, (f"(its sum with {term})",))
        return found

    def _get_place(self, source: str) -> tuple[str, Shape]:
        return list_parents(source)[-1], self._sources[source].shape

    def _may_hide(self, name: str, source: str, term: str) -> bool:
        """Whether a term is zeros, or so small beside a source that a target's rounding hides it."""
        if self._old[term].is_zeros:
            return True
        total = Recipe((literal(source), literal(term)), (Step("sum", True),))
        return bool(get_rounding(self._targets[name])) and self._is_neutral(total, source, HIDDEN)

    def _find_neutral_norms(self, made: Mapping[str, Derivation]) -> dict[str, Explanation]:
        """Find the weights that are the same with and without a fresh weight norm or BatchNorm."""
        copied = {s for each in made.values() if not any(each.formulas) for s in each.sources}
        floats = {n: t for n, t in self._sources.items() if is_plain(t) and t.dtype.kind == "f"}
        loose = {n: t for n, t in floats.items() if t.ndim > 1 or n not in copied}
        norms: dict[str, Recipe] = {}
        for source, recipe in list_layer_formulas(floats, loose):
            if floats[source].ndim > 1 and set(list_operands(recipe)) - copied - {source}:
                norms.setdefault(source, recipe)
        found = {}
        for name, derivation in made.items():
            used = derivation.formulas[0] if derivation.formulas else None
            if derivation.source in norms and self._is_neutral(
                used or norms[derivation.source], derivation.source, 1e-6 if used else NEUTRAL
            ):
                if len(derivation.sources) == 1:
                    derivation = derivation._replace(formulas=(used or norms[derivation.source],))
                found[name] = Explanation("ambiguous", derivation, (UNVARIED,))
        return found

    def _is_neutral(self, recipe: Recipe, source: str, tolerance: float) -> bool:
        """Whether a formula leaves its source as it is, within a relative error."""
        with suppress(UsageError):  # a formula that gives NaN
            result = evaluate(recipe, self._sources)
            return measure_error(result, self._sources[source], self._threads) < tolerance
        return False

    def _find_odd_constants(self, made: Mapping[str, Derivation]) -> dict[str, Explanation]:
        """Find the targets with a factor that is not round, and that no other source has.

        It may come from the weights, as a spectral norm's does.
        """
        users: dict[str, set[str]] = {}
        for derivation in made.values():
            for constant in derivation.constants:
                users.setdefault(f"{constant:.5g}", set()).add(derivation.source)
        return {
            name: Explanation("ambiguous", derivation, (OTHER_CONSTANT,))
            for name, derivation in made.items()
            if any(len(users[f"{c:.5g}"]) == 1 and not is_round(c) for c in derivation.constants)
        }

    def _are_few(self, doubted: Mapping[str, object], varied: Mapping[str, object]) -> bool:
        """Whether the pair was trained, but for a few tensors: most vary, also of each rank."""
        counts = [Counter(self._targets[name].ndim for name in each) for each in (doubted, varied)]
        is_rare = len(doubted) <= FEW * (len(doubted) + len(varied))
        return bool(doubted) and is_rare and (counts[0] - counts[1]).total() <= 1

    def _find_prefixes(self, varied: Mapping[str, Derivation | None]) -> dict[str, str | None]:
        """Find for each parent in B the parent in A under which its tensors have the same names.

        A parent has None if one was renamed, or if one right under it was changed in any way.
        """
        prefixes: dict[str, str | None] = {}
        for name, derivation in varied.items():
            for parent in (parents := list_parents(name)):
                source, ending = derivation.source if derivation else "", name.removeprefix(parent)
                prefix = source.removesuffix(ending) if source.endswith(ending) else None
                if parent == parents[-1] and not (derivation and _is_copy(derivation)):
                    prefix = None
                elif derivation is None:
                    continue
                prefixes[parent] = prefix if prefixes.get(parent, prefix) == prefix else None
        return prefixes

    def _is_carried_over(
        self, name: str, derivation: Derivation, prefixes: Mapping[str, str | None]
    ) -> bool:
        """Whether a target is a copy of its namesake, as the nearest tensors that vary are."""
        parent = next((each for each in reversed(list_parents(name)) if each in prefixes), None)
        if parent is None or (prefix := prefixes[parent]) is None:
            return False
        return _is_copy(derivation) and derivation.source == prefix + name.removeprefix(parent)


def _is_copy(derivation: Derivation) -> bool:
    return derivation.is_whole and not (derivation.steps[0] or any(derivation.formulas))
