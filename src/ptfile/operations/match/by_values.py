"""Explains B's tensors by their values. Fingerprints propose, names choose, and elements confirm."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import chain, islice

from ptfile.operations.match import fingerprints, windows
from ptfile.operations.match.analogies import Analogies
from ptfile.operations.match.choosing import Chooser
from ptfile.operations.match.closeness import NEAR, Corners, allowed_loss
from ptfile.operations.match.fingerprints import Fingerprint, Print, rounding_of
from ptfile.operations.match.naming import FEW, Affinity, Pool
from ptfile.operations.match.reordering import rejoined, reorderings
from ptfile.operations.match.trials import Trials
from ptfile.operations.match.ways import CHANCE, Finding, Tensors, Way, is_plain
from ptfile.sources.jobs import Progress
from ptfile.tensors.ties import aliases

SURE_BYTES = 12  # fewer can be found in a large tensor by chance
MOST_TRIES = 256
SURE_INTEGERS = 16  # a short count is in every longer one


class ByValues:
    def __init__(
        self, sources: Tensors, targets: Tensors, threads: int | None, progress: Progress | None
    ) -> None:
        self._sources, self._targets, self._threads = sources, targets, threads
        self._progress, self._found = progress, dict[str, Finding]()
        self._trials = Trials(sources, targets, threads)
        self._pools: dict[str, Pool] = {}
        self._tolerances: dict[str, float] = {}
        self._done = 0
        self._total = sum(t.nbytes for t in (*sources.values(), *[*targets.values()] * 2))
        roundings = list(dict.fromkeys(map(rounding_of, targets.values()))) or [None]
        self._old = {name: Fingerprint(tensor, roundings) for name, tensor in sources.items()}
        self._new = {name: Fingerprint(t, [rounding_of(t)]) for name, t in targets.items()}

    def findings(self) -> dict[str, Finding]:
        every = [*self._old.values(), *self._new.values()]
        fingerprints.take(every, self._threads, lambda done, _: self._advance(done - self._done))
        holders = _by_print(self._old.items())
        wholes = {key: Pool(Way((name,)) for name in names) for key, names in holders.items()}
        for name, fingerprint in self._new.items():
            self._pools[name] = wholes.get(fingerprint.prints()[0]) or Pool()
        self._take_the_sure()
        if self._pending():
            self._look_for_cuts()
            self._look_for_joins(holders)
            self._look_for_losses()
            self._take_the_sure()
            self._choose_by_names()
            self._try_the_rest()
        for name in self._pending():
            near = self._nearest(name)
            if way := self._reordered(name) or (near and self._trials.rounded(name, near)):
                self._settle(name, way, way.doubts)
            else:
                self._found[name] = Finding("unexplained", near)
                self._advance(self._targets[name].nbytes)
        self._advance(self._total - self._done)
        return {name: self._found[name] for name in self._targets}

    @cached_property
    def _affinity(self) -> Affinity:
        return Affinity(self._sources, self._targets)

    @cached_property
    def _analogies(self) -> Analogies:
        return Analogies(self._sources, self._targets, self._affinity)

    def _choose_by_names(self) -> None:
        if not self._pending():  # names cost time and memory
            return
        for name, finding in self._found.items():
            if finding.way:
                self._learn(name, finding.way)
        ties = aliases(self._sources)
        chooser = Chooser(self._affinity, self._options, self._confirm)
        # Blank ones come last, since they go by the others.
        turns = (
            [n for n in self._pending() if self._new[n].is_blank is last] for last in (False, True)
        )
        for name, way, rivals in chain.from_iterable(map(chooser.choices, turns)):
            origins = {ties.get(source, source) for source in (way.sources[0], *rivals)}
            is_tie = len(origins) == 1 and not (way.cut or way.places)
            self._settle_choice(name, way, () if is_tie else rivals)

    def _settle_choice(self, name: str, way: Way, rivals: tuple[str, ...]) -> None:
        if self._new[name].is_constant:
            way = self._analogies.shuffled_alike(name, way)
        rivals += way.doubts
        is_whole_blank = self._new[name].is_blank and not (way.cut or way.places)
        if is_whole_blank and not self._affinity.is_supported(name, way.sources[0]):
            rivals += (CHANCE,)
        self._settle(name, way, rivals)
        self._learn(name, way)

    def _try_the_rest(self) -> None:
        """Masks of one density have one fingerprint, and their names may lead nowhere."""
        for name in self._pending():
            if len(self._pools[name].ways) > FEW and not self._new[name].is_blank:
                ways = islice(self._pools[name].ways, MOST_TRIES)
                free = (way for way in ways if not self._affinity.is_taken(way))
                if way := next(filter(None, map(partial(self._confirm, name), free)), None):
                    self._settle(name, way, way.doubts)
                    self._learn(name, way)

    def _learn(self, name: str, way: Way) -> None:
        self._affinity.learn(name, way)
        self._analogies.learn(name, way)

    def _advance(self, nbytes: int) -> None:
        self._done += nbytes
        if self._progress:
            self._progress(min(self._done, self._total), self._total)

    def _pending(self) -> list[str]:
        return [name for name in self._targets if name not in self._found]

    def _confirm(self, name: str, way: Way) -> Way | None:
        return self._trials.confirmed(name, way, self._tolerances.get(name, 0.0))

    def _settle(self, name: str, way: Way, rivals: tuple[str, ...] = ()) -> None:
        is_exact = not way.error
        self._found[name] = Finding(
            "ambiguous" if rivals else "exact" if is_exact else "lossy", way, rivals
        )
        self._advance(self._targets[name].nbytes)

    def _take_the_sure(self) -> None:
        for name in self._pending():
            ways = self._pools[name].ways
            is_sure = len(ways) == 1 and not self._new[name].is_blank
            if is_sure and (way := self._confirm(name, ways[0])):
                self._trials.forget(name, ways[0])
                if not way.doubts:
                    self._settle(name, way)

    def _options(self, name: str) -> Iterator[Way]:
        ways, analogies = self._pools[name].near(name, self._affinity), self._analogies.ways(name)
        if any(way.doubts for way in ways):  # its neighbour's join tells which part is which
            ways = [way for way in analogies if self._confirm(name, way)] or ways
        kind = self._targets[name].dtype.kind
        for way in dict.fromkeys([*ways, *analogies]):
            # An export adds zeros and ones of its own, which are no second copy of a bias.
            is_alike = (self._sources[way.sources[0]].dtype.kind == "f") == (kind == "f")
            is_free = is_alike and not self._affinity.is_taken(way)
            if is_free or way.sources[0] == name or not self._new[name].is_blank:
                yield way

    def _lost(self) -> list[str]:
        """The tensors with telling values that nothing yet proposes a way for."""
        return [
            name
            for name in self._pending()
            if not (self._pools[name].ways or self._new[name].is_constant)
        ]

    def _may_be_in_parts(self, name: str) -> bool:
        tensor, namesake = self._targets[name], self._sources.get(name)
        is_retrained = namesake is not None and namesake.shape == tensor.shape
        is_telling = tensor.nbytes >= SURE_BYTES and (
            tensor.dtype.kind in "fc" or tensor.size >= SURE_INTEGERS
        )
        return is_plain(tensor) and is_telling and not is_retrained

    def _look_for_cuts(self) -> None:
        lost = [name for name in self._lost() if self._may_be_in_parts(name)]
        wanted = _by_print((name, self._new[name]) for name in sorted(lost))
        roundings = dict.fromkeys(key.rounding for key in wanted)
        catalogues = [windows.Catalogue(wanted, rounding) for rounding in roundings]
        pools: dict[str, Pool] = {}  # by the first of some equal tensors
        whole = {finding.way.sources[0] for finding in self._found.values() if finding.way}
        for source in sorted(self._sources, key=whole.__contains__):
            if source in whole and len(pools) == len(wanted):
                break
            if is_plain(self._sources[source]) and not self._old[source].is_constant:
                for catalogue in catalogues:
                    for name, way in self._cuts_of(source, catalogue):
                        pools.setdefault(name, Pool()).ways.append(way)
        for names in wanted.values():
            if names[0] in pools:
                self._pools |= dict.fromkeys(names, pools[names[0]])

    def _cuts_of(self, source: str, catalogue: windows.Catalogue) -> list[tuple[str, Way]]:
        """For each tensor, those of the plainest kind that is no chance meeting of two sums."""
        found: list[tuple[str, Way]] = []
        for hits in catalogue.hits_in(self._sources[source], self._threads):
            known = {name for name, _ in found}
            cuts = [(n[0], Way((source,), window)) for window, n in hits if n[0] not in known]
            if any(self._confirm(*cut) for cut in cuts[:3]):
                found += cuts
        return found

    def _look_for_joins(self, holders: dict[Print, list[str]]) -> None:
        lost = [name for name in self._lost() if self._may_be_in_parts(name)]
        roundings = dict.fromkeys(rounding_of(self._targets[name]) for name in lost)
        holders = {key: sorted(names) for key, names in holders.items()}
        catalogues = {rounding: windows.Catalogue(holders, rounding) for rounding in roundings}
        constants = {name for name, each in self._old.items() if each.is_constant}
        for name in lost:
            target = self._targets[name]
            for hits in catalogues[rounding_of(target)].hits_in(target, self._threads):
                ways = windows.joins(hits, target, constants, self._affinity.old)
                if ways and self._confirm(name, ways[0]):
                    self._pools[name] = Pool(ways)
                    break

    def _look_for_losses(self) -> None:
        for name in self._lost():
            if tolerance := allowed_loss(self._targets[name]):
                self._tolerances[name] = tolerance
                self._pools[name] = Pool(self._near(name, tolerance))

    @cached_property
    def _corners(self) -> Corners:
        return Corners(self._sources)

    def _near(self, name: str, tolerance: float) -> list[Way]:
        place = self._affinity.new[name].position / len(self._targets)
        sources = self._corners.nearest(self._targets[name], place, tolerance)
        return [Way((source,)) for source in sources]

    def _reordered(self, name: str) -> Way | None:
        ways, target = self._pools[name].ways, self._targets[name]
        if len(ways) != 1 or ways[0] != Way(ways[0].sources) or self._new[name].is_constant:
            return None
        source = self._sources[ways[0].sources[0]]
        if is_plain(source) and is_plain(target):
            for parts in reorderings(ways[0].sources[0], source, target, self._threads):
                confirmed = [way for part in parts if (way := self._confirm(name, part))]
                if len(confirmed) == len(parts):
                    return rejoined(confirmed, source)
        return None

    def _nearest(self, name: str) -> Way | None:
        target, namesake = self._targets[name], self._sources.get(name)
        closest = None
        if namesake is not None and namesake.shape == target.shape and is_plain(namesake):
            closest = Way((name,), layouts=((),), error=self._trials.error(name, name))
        if self._new[name].is_constant or (closest and (closest.error or 0) <= NEAR):
            return closest
        ways = sorted(self._near(name, NEAR), key=lambda way: -self._affinity.score(name, way))
        return (ways and self._trials.confirmed(name, ways[0], NEAR)) or closest


def _by_print(named: Iterable[tuple[str, Fingerprint]]) -> dict[Print, list[str]]:
    holders: dict[Print, list[str]] = {}
    for name, fingerprint in named:
        for key in fingerprint.prints():
            holders.setdefault(key, []).append(name)
    return holders
