"""Chooses by names among ways that values or shapes do not tell apart, and says where it cannot."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from ptfile.operations.match.naming import Affinity
from ptfile.operations.match.ways import Way

MARGIN = 0.25  # of a score, below which two ways are alike
MOST_ROUNDS = 4
MOST_RIVALS = 3


class Choice(NamedTuple):
    name: str
    way: Way
    rivals: tuple[str, ...]


class Chooser(NamedTuple):
    affinity: Affinity
    options: Callable[[str], Iterable[Way]]
    confirm: Callable[[str, Way], Way | None]

    def choices(self, names: Iterable[str]) -> Iterator[Choice]:
        """The surest first. The caller lets `affinity` learn each, which settles others."""
        pending = dict.fromkeys(names)
        for _ in range(MOST_ROUNDS):
            count, (order, claims) = len(pending), self._survey(pending)
            for name in order:
                if (choice := self._best(name, claims)) and not choice.rivals:
                    del pending[name]
                    yield choice
            if len(pending) == count:
                break
        # What is left after a guess is a guess too, so the doubts are noted before any is made.
        claims = self._survey(pending)[1]
        doubts = {name: self._best(name, claims) for name in pending}
        for name, doubt in doubts.items():
            if doubt and (choice := self._best(name, {})):
                rivals = dict.fromkeys(
                    (doubt.way.sources[0], *doubt.rivals) if doubt.rivals else ()
                )
                others = tuple(rival for rival in rivals if rival != choice.way.sources[0])
                yield choice._replace(rivals=others or tuple(rivals))

    def _ranked(self, name: str) -> list[tuple[float, Way]]:
        scored = [(self.affinity.score(name, way), way) for way in self.options(name)]
        return sorted(scored, key=lambda pair: -pair[0])

    def _survey(self, names: Iterable[str]) -> tuple[list[str], dict[Way, dict[str, float]]]:
        """The names by their best score, and for each way the two that want it most."""
        best, claims = {}, dict[Way, dict[str, float]]()
        for name in names:
            if ranked := self._ranked(name):
                best[name], way = ranked[0]
                wanting = {**claims.get(way, {}), name: best[name]}
                claims[way] = dict(sorted(wanting.items(), key=lambda pair: -pair[1])[:2])
        return sorted(best, key=lambda name: -best[name]), claims

    def _best(self, name: str, claims: dict[Way, dict[str, float]]) -> Choice | None:
        ranked = self._ranked(name)
        trials = ((at, self.confirm(name, way)) for at, (_, way) in enumerate(ranked))
        at, confirmed = next((trial for trial in trials if trial[1]), (0, None))
        if confirmed is None:
            return None
        (score, way), others = ranked[at], ranked[at + 1 :]
        wanting = claims.get(way, {})
        is_contested = name in wanting and any(
            abs(wanting[name] - theirs) < MARGIN for who, theirs in wanting.items() if who != name
        )
        close = (other for theirs, other in others if is_contested or theirs > score - MARGIN)
        rivals = islice((w for w in close if self.confirm(name, w)), MOST_RIVALS)
        return Choice(name, confirmed, tuple(rival.sources[0] for rival in rivals))
