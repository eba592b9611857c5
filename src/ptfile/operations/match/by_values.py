"""Explains B's tensors by their values.

Fingerprints propose candidate derivations, names choose among equal candidates, and a comparison
of all elements confirms the choice. What equals nothing in A is then looked for by closeness. Last,
whatever the example does not prove is marked as ambiguous.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import chain, islice

from ptfile.operations.match import slices
from ptfile.operations.match.analogies import NeighbourAnalogies
from ptfile.operations.match.candidates import SHORTLIST, CandidateChooser, CandidatePool
from ptfile.operations.match.close_values import CloseSearch
from ptfile.operations.match.comparisons import measure_error
from ptfile.operations.match.derivations import CHANCE, Derivation, Explanation, Tensors, is_plain
from ptfile.operations.match.doubts import DoubtFinder, names_embedding
from ptfile.operations.match.fingerprints import (
    Fingerprint,
    Fingerprinter,
    FingerprintIndex,
    get_rounding,
    take_fingerprints,
)
from ptfile.operations.match.name_similarity import NameSimilarity, find_repeated_names
from ptfile.operations.match.reorderings import find_reordering
from ptfile.operations.match.tunings import NEAR, find_retrained
from ptfile.operations.match.verifier import Verifier
from ptfile.sources.jobs import Progress

FEWEST_BYTES = 12  # of a slice: fewer can be found in a large tensor by chance
FEWEST_INTEGERS = 16  # of a slice: a short count is in every longer count
MOST_TRIES = 256  # candidates for one target, where names give no lead


class ValueMatcher:
    """Searches the sources for each target's values, the cheapest kinds of derivation first."""

    def __init__(
        self, sources: Tensors, targets: Tensors, threads: int | None, progress: Progress | None
    ) -> None:
        self._sources, self._targets, self._threads = sources, targets, threads
        self._all_targets = targets  # with those that the searches have set aside
        self._progress, self._found = progress, dict[str, Explanation]()
        self._verifier = Verifier(sources, targets, threads)
        self._pools: dict[str, CandidatePool] = {}
        self._confirm = self._verifier.confirm
        self._has_quantized_sources = any(tensor.encoding for tensor in sources.values())
        self._done = 0
        self._total = sum(t.nbytes for t in (*sources.values(), *[*targets.values()] * 2))
        roundings = list(dict.fromkeys(map(get_rounding, targets.values()))) or [None]
        self._old = {name: Fingerprinter(tensor, roundings) for name, tensor in sources.items()}
        alone = {rounding: [rounding] for rounding in roundings}
        self._new = {name: Fingerprinter(t, alone[get_rounding(t)]) for name, t in targets.items()}
        self._holders = FingerprintIndex(self._old)
        fingerprints = self._old, self._new
        self._doubts = DoubtFinder(sources, targets, fingerprints, self._holders, threads)

    def explain(self) -> dict[str, Explanation]:
        """Run every search, and return an explanation for each target, in B's order."""
        every = [*self._old.values(), *self._new.values()]
        take_fingerprints(every, self._threads, lambda done, _: self._advance(done - self._done))
        self._propose_wholes()
        retrained = self._set_retrained_aside()
        if self._list_pending():
            self._propose_slices()
            self._propose_joins()
            self._accept_sole_candidates()
            self._propose_close_values()
            self._accept_sole_candidates()
            self._choose_by_names()
            self._try_large_pools()
            self._try_reorderings()
        for name in self._list_pending():
            self._found[name] = Explanation("unexplained", self._find_nearest(name))
            self._advance(self._targets[name].nbytes)
        vars(self).pop("_close_search", None)  # frees the cached property for what follows
        for name, error in retrained.items():
            self._found[name] = Explanation("unexplained", Derivation((name,), error=error))
        self._found |= dict(self._doubts.review(self._found, self._find_equal_slices))
        self._advance(self._total - self._done)
        return {name: self._found[name] for name in self._all_targets}

    @cached_property
    def _similarity(self) -> NameSimilarity:
        return NameSimilarity(self._sources, self._targets)

    @cached_property
    def _analogies(self) -> NeighbourAnalogies:
        return NeighbourAnalogies(self._sources, self._targets, self._similarity)

    @cached_property
    def _close_search(self) -> CloseSearch:
        return CloseSearch(self._sources, self._targets, self._confirm)

    def _advance(self, nbytes: int) -> None:
        self._done += nbytes
        if self._progress:
            self._progress(min(self._done, self._total), self._total)

    def _list_pending(self) -> list[str]:
        return [name for name in self._targets if name not in self._found]

    def _list_without_candidates(self) -> list[str]:
        """List the pending targets that have no candidate, less those whose values do not vary."""
        return [
            name
            for name in self._list_pending()
            if not (self._pools[name].candidates or self._new[name].is_unvaried)
        ]

    def _accept(self, name: str, derivation: Derivation, rivals: tuple[str, ...] = ()) -> None:
        self._found[name] = Explanation(
            "ambiguous" if rivals else "lossy" if derivation.error else "exact", derivation, rivals
        )
        self._advance(self._targets[name].nbytes)

    def _learn(self, name: str, derivation: Derivation) -> None:
        self._similarity.learn(name, derivation)
        self._analogies.learn(name, derivation)

    def _propose_wholes(self) -> None:
        """Give each target the sources that have its fingerprint, and accept a sole one at once."""
        shared: dict[Fingerprint, CandidatePool] = {}
        for name, target in self._new.items():
            key = target.get_fingerprints()[0]
            pool = shared.get(key) or CandidatePool(
                Derivation((n,)) for n in self._holders.find(key)
            )
            if len(pool.candidates) > 1:
                shared[key] = pool
            # Among 100,000 tensors, two share one by chance. Settling that by names costs far more.
            if len(pool.candidates) == 2 and not target.is_constant:
                fitting = [each for each in pool.candidates if self._confirm(name, each)]
                pool = CandidatePool(fitting) if len(fitting) == 1 else pool
            self._pools[name] = pool
            self._accept_if_sole(name)

    def _set_retrained_aside(self) -> dict[str, float]:
        """Take a tuned or unrelated model's experts out of the later searches, and return their errors."""
        unmatched = self._list_without_candidates()
        errors = dict(find_retrained(unmatched, self._sources, self._targets, self._threads))
        if not errors:
            return {}
        for name in errors:
            del self._pools[name]
            self._advance(self._targets[name].nbytes)
        self._targets = {n: t for n, t in self._targets.items() if n not in errors}
        targets = FingerprintIndex({name: self._new[name] for name in self._targets})

        def is_wanted(source: str) -> bool:
            keys = self._old[source].get_fingerprints()
            return source not in errors or any(True for key in keys for _ in targets.find(key))

        # Their namesakes go too, unless B has a new tensor, which may be made from any of them.
        if all(map(self._has_namesake, unmatched)):
            self._sources = {name: t for name, t in self._sources.items() if is_wanted(name)}
        return errors

    def _accept_sole_candidates(self) -> None:
        for name in self._list_pending():
            self._accept_if_sole(name)

    def _accept_if_sole(self, name: str) -> None:
        """Accept a target's only candidate, if the values confirm it beyond doubt."""
        candidates = self._pools[name].candidates
        is_sure = len(candidates) == 1 and not self._new[name].is_zeros_or_ones
        if is_sure and (confirmed := self._confirm(name, candidates[0])):
            self._verifier.forget(name, candidates[0])
            if not confirmed.alternatives:
                self._accept(name, confirmed)
                if not confirmed.source_slice:  # else its rivals are looked for at the end
                    del self._pools[name]

    def _is_worth_a_slice_search(self, name: str) -> bool:
        """Whether a target is too large for a chance hit, and is not just a retrained namesake."""
        tensor = self._targets[name]
        if tensor.encoding and not self._has_quantized_sources:  # it is close to a slice at best
            return False
        is_distinctive = tensor.nbytes >= FEWEST_BYTES and (
            tensor.dtype.kind in "fc" or tensor.size >= FEWEST_INTEGERS
        )
        return is_plain(tensor) and is_distinctive and not self._has_namesake(name)

    def _has_namesake(self, name: str) -> bool:
        """Whether A has a tensor of a target's name and shape."""
        return name in self._sources and self._sources[name].shape == self._all_targets[name].shape

    def _propose_slices(self) -> None:
        """Add candidates for the targets that are a slice of a source."""
        missing = filter(self._is_worth_a_slice_search, self._list_without_candidates())
        wanted = _group_by_fingerprint((name, self._new[name]) for name in sorted(missing))
        roundings = dict.fromkeys(key.rounding for key in wanted)
        finders = [slices.SliceFinder(wanted, rounding) for rounding in roundings]
        pools: dict[str, CandidatePool] = {}  # by the first of some equal targets
        used = {each.derivation.source for each in self._found.values() if each.derivation}
        for source in sorted(self._sources, key=used.__contains__):
            if source in used and len(pools) == len(wanted):
                break
            if is_plain(self._sources[source]) and not self._old[source].is_constant:
                for finder in finders:
                    for name, candidate in self._find_slices_of(source, finder):
                        pools.setdefault(name, CandidatePool()).candidates.append(candidate)
        for names in wanted.values():
            if names[0] in pools:
                self._pools |= dict.fromkeys(names, pools[names[0]])

    def _find_slices_of(
        self, source: str, finder: slices.SliceFinder
    ) -> list[tuple[str, Derivation]]:
        """Find the targets that lie in a source, each by the simplest kind of slice that fits."""
        found: list[tuple[str, Derivation]] = []
        for hits in finder.search(self._sources[source], self._threads):
            known = {name for name, _ in found}
            fresh = [(n[0], Derivation((source,), at)) for at, n in hits if n[0] not in known]
            if any(self._confirm(*pair) for pair in fresh[:3]):  # sums may be equal by chance
                found += fresh
        return found

    def _propose_joins(self) -> None:
        """Add candidates for the targets that are concatenated or stacked from sources."""
        missing = list(filter(self._is_worth_a_slice_search, self._list_without_candidates()))
        roundings = dict.fromkeys(get_rounding(self._targets[name]) for name in missing)
        searched = sorted(self._sources) if missing else ()
        holders = _group_by_fingerprint((name, self._old[name]) for name in searched)
        finders = {rounding: slices.SliceFinder(holders, rounding) for rounding in roundings}
        constants = {name for name, each in self._old.items() if each.is_constant}
        for name in missing:
            target = self._targets[name]
            for hits in finders[get_rounding(target)].search(target, self._threads):
                candidates = slices.find_joins(hits, target, constants, self._similarity.old)
                if candidates and self._confirm(name, candidates[0]):
                    self._pools[name] = CandidatePool(candidates)
                    break

    def _propose_close_values(self) -> None:
        """Add candidates for the quantized and calculated targets: whole, sliced or joined."""
        names = [
            name
            for name in self._list_without_candidates()
            if self._new[name].values.dtype.kind == "f"
        ]
        if names:
            pools = {id(pool): pool.candidates for pool in self._pools.values()}.values()
            sole = [each[0] for each in pools if len(each) == 1]
            sole += filter(None, (each.derivation for each in self._found.values()))
            used = {source for each in sole if not each.source_slice for source in each.sources}
            namesakes = set(filter(self._has_namesake, self._all_targets))
            found = self._close_search.search(names, used, namesakes)
            self._pools |= {name: CandidatePool(each) for name, each in found.items()}

    def _choose_by_names(self) -> None:
        """Settle the targets that have several candidates, by how well the names go together."""
        pending, found = self._list_pending(), self._found.values()
        has_examples = any(each.derivation and not each.derivation.is_whole for each in found)
        if not any(has_examples or self._pools[name].candidates for name in pending):
            return  # there is nothing to choose from, and names cost time and memory
        self._leave_out_repeats(pending)
        for name, explanation in self._found.items():
            if explanation.derivation and name in self._targets:
                self._learn(name, explanation.derivation)
        chooser = CandidateChooser(self._similarity, self._list_candidates, self._confirm)
        # Zeros and ones come last, since they follow their neighbours.
        turns = (
            [name for name in self._list_pending() if self._new[name].is_zeros_or_ones is is_last]
            for is_last in (False, True)
        )
        for name, chosen, rivals in chain.from_iterable(map(chooser.choose, turns)):
            is_tie = chosen.is_whole and self._doubts.are_tied([chosen.source, *rivals])
            self._accept_choice(name, chosen, () if is_tie else rivals)

    def _leave_out_repeats(self, pending: list[str]) -> None:
        """Go on without the explained targets whose names teach nothing, and without their sources."""
        if repeats := find_repeated_names(self._found, pending):
            made = {n: e.derivation for n, e in self._found.items() if e.derivation}
            idle = {source for name in repeats for source in made.pop(name).sources}
            pools = {self._pools[name] for name in pending}
            for each in chain(made.values(), *(pool.candidates for pool in pools)):
                idle.difference_update(each.sources)
            self._targets = {n: t for n, t in self._targets.items() if n not in repeats}
            self._sources = {n: t for n, t in self._sources.items() if n not in idle}

    def _list_candidates(self, name: str) -> Iterator[Derivation]:
        """Yield a target's candidates: its own, and those that its neighbours suggest."""
        own = self._pools[name].shortlist(name, self._similarity)
        suggested = self._analogies.propose(name)
        if any(each.alternatives for each in own):  # a neighbour's join tells which part is which
            own = [each for each in suggested if self._confirm(name, each)] or own
        if len(own) > 1 and self._doubts.are_tied([each.source for each in own]):
            own = [c for c in own if names_embedding(c.source) == names_embedding(name)] or own
        kind = self._targets[name].dtype.kind
        for candidate in dict.fromkeys([*own, *suggested]):
            # An export adds zeros and ones of its own, which are no second copy of a bias.
            is_alike = (self._sources[candidate.source].dtype.kind == "f") == (kind == "f")
            is_free = is_alike and not self._similarity.is_taken(candidate)
            if is_free or candidate.source == name or not self._new[name].is_zeros_or_ones:
                yield candidate

    def _accept_choice(self, name: str, chosen: Derivation, rivals: tuple[str, ...]) -> None:
        """Accept what names chose, noting as rivals whatever else the values would allow."""
        if self._new[name].is_zeros:
            chosen = self._analogies.scale_like_other_layers(name, chosen)
        if self._new[name].is_constant:
            chosen = self._analogies.shuffle_like_sibling(name, chosen)
        rivals += chosen.alternatives
        may_be_chance = self._new[name].is_zeros_or_ones and chosen.is_whole
        if may_be_chance and not self._similarity.is_supported(name, chosen.source):
            rivals += (CHANCE,)
        self._accept(name, chosen, rivals)
        self._learn(name, chosen)

    def _try_large_pools(self) -> None:
        """Try candidates in turn where names led nowhere, as among masks of one density."""
        for name in self._list_pending():
            candidates = self._pools[name].candidates
            if len(candidates) > SHORTLIST and not self._new[name].is_zeros_or_ones:
                some = islice(candidates, MOST_TRIES)
                free = (each for each in some if not self._similarity.is_taken(each))
                if found := next(filter(None, map(partial(self._confirm, name), free)), None):
                    self._accept(name, found, found.alternatives)
                    self._learn(name, found)

    def _try_reorderings(self) -> None:
        """Explain the weights that have just one source's elements, in an order not tried so far."""
        for name in self._list_pending():
            candidates, target = self._pools[name].candidates, self._targets[name]
            if len(candidates) != 1 or not candidates[0].is_whole or candidates[0].is_close:
                continue
            source = self._sources[candidates[0].source]
            are_weights = all(is_plain(t) and t.dtype.kind == "f" for t in (source, target))
            if are_weights and (steps := find_reordering(source, target, self._threads)):
                self._accept(name, candidates[0]._replace(steps=(steps,)))

    def _find_equal_slices(self, name: str) -> Iterator[str]:
        """Yield the source of each other slice that gives a sliced target as well."""
        chosen = self._found[name].derivation
        if chosen and chosen.source_slice:
            for other in self._pools[name].candidates[:SHORTLIST]:
                is_tie = other.source_slice == chosen.source_slice
                is_tie = is_tie and self._doubts.are_tied([chosen.source, other.source])
                if not is_tie and self._confirm(name, other):
                    yield other.source

    def _find_nearest(self, name: str) -> Derivation | None:
        """Find the source nearest to an unexplained target, which is most often its namesake."""
        target, closest = self._targets[name], None
        if self._has_namesake(name) and is_plain(self._sources[name]):
            error = measure_error(self._sources[name], target, self._threads)
            closest = Derivation((name,), error=error)
        if self._new[name].is_constant or (closest and (closest.error or 0) <= NEAR):
            return closest
        best = self._close_search.find_nearest(name, NEAR)
        return (best and self._verifier.measure_distance(name, best, NEAR)) or closest


def _group_by_fingerprint(
    named: Iterable[tuple[str, Fingerprinter]],
) -> dict[Fingerprint, list[str]]:
    holders: dict[Fingerprint, list[str]] = {}
    for name, fingerprinter in named:
        for key in fingerprinter.get_fingerprints():
            if key in holders:
                holders[key].append(name)
            else:  # which leaves no room for more, as nearly all stay alone
                holders[key] = [name]
    return holders
