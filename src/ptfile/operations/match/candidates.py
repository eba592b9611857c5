"""Chooses by names among candidate derivations that values or shapes do not tell apart."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple, TypeAlias

from ptfile.operations.match.derivations import Derivation
from ptfile.operations.match.name_similarity import NameSimilarity

SHORTLIST = 24  # candidates that are scored one by one
MARGIN = 0.25  # two scores that differ by less are a tie
MOST_ROUNDS = 4
MOST_RIVALS = 3
# For each candidate, the two targets that score it highest, with their scores.
Claims: TypeAlias = dict[Derivation, dict[str, float]]


class CandidatePool:
    """Derivations that fit a target equally well. Targets with equal values share a pool."""

    __slots__ = ("_buckets", "candidates")

    def __init__(self, candidates: Iterable[Derivation] = ()) -> None:
        self.candidates = list(candidates)
        self._buckets: dict[object, deque[Derivation]] | None = None

    def shortlist(self, name: str, similarity: NameSimilarity) -> list[Derivation]:
        """Narrow a large pool to a target's namesakes, or to the sources in its part of A."""
        if len(self.candidates) <= SHORTLIST:
            return self.candidates
        if self._buckets is None:
            self._buckets = {}
            for candidate in self.candidates:
                old = similarity.old[candidate.source]
                for key in (("name", candidate.source), *old.parents, *_shorten(old.ranks)):
                    self._buckets.setdefault(key, deque()).append(candidate)
        if namesakes := self._buckets.get(("name", name)):
            return list(islice(namesakes, SHORTLIST))
        widening = (reversed(similarity.find_region(name)), _shorten(similarity.new[name].ranks))
        found = [next(filter(None, map(self._buckets.get, keys))) for keys in widening]
        for bucket in found:
            while len(bucket) > SHORTLIST and similarity.is_taken(bucket[0]):
                bucket.popleft()
        small = [bucket for bucket in found if len(bucket) <= SHORTLIST] or found
        return list(dict.fromkeys(each for bucket in small for each in islice(bucket, SHORTLIST)))


def _shorten(ranks: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    return (ranks[:length] for length in range(len(ranks), -1, -1))


class ChosenCandidate(NamedTuple):
    """The derivation that is chosen for the target `name`. `rivals` are sources that tie."""

    name: str
    derivation: Derivation
    rivals: tuple[str, ...]


class CandidateChooser(NamedTuple):
    """Gives each target the best-named of its candidates that `confirm` accepts."""

    similarity: NameSimilarity
    list_candidates: Callable[[str], Iterable[Derivation]]
    confirm: Callable[[str, Derivation], Derivation | None]

    def choose(self, names: Iterable[str]) -> Iterator[ChosenCandidate]:
        """Yield a choice for each target that has one: the surest first, and guesses last.

        The caller lets `similarity` learn each choice, which may break the ties of later ones.
        """
        pending = dict.fromkeys(names)
        for _ in range(MOST_ROUNDS):
            count, (order, claims) = len(pending), self._collect_claims(pending)
            for name in order:
                if (choice := self._choose_best(name, claims)) and not choice.rivals:
                    del pending[name]
                    yield choice
            if len(pending) == count:
                break
        # What is left after a guess is a guess too, so the ties are noted before any is broken.
        claims = self._collect_claims(pending)[1]
        ties = {name: self._choose_best(name, claims) for name in pending}
        for name, tie in ties.items():
            if tie and (choice := self._choose_best(name, {})):
                rivals = dict.fromkeys((tie.derivation.source, *tie.rivals) if tie.rivals else ())
                others = tuple(rival for rival in rivals if rival != choice.derivation.source)
                yield choice._replace(rivals=others or tuple(rivals))

    def _rank(self, name: str) -> list[tuple[float, Derivation]]:
        scored = [(self.similarity.score(name, each), each) for each in self.list_candidates(name)]
        return sorted(scored, key=lambda pair: -pair[0])

    def _collect_claims(self, names: Iterable[str]) -> tuple[list[str], Claims]:
        """Return the targets in order of their best score, and their claims on candidates."""
        best, claims = {}, Claims()
        for name in names:
            if ranked := self._rank(name):
                best[name], candidate = ranked[0]
                wanting = {**claims.get(candidate, {}), name: best[name]}
                claims[candidate] = dict(sorted(wanting.items(), key=lambda pair: -pair[1])[:2])
        return sorted(best, key=lambda name: -best[name]), claims

    def _choose_best(self, name: str, claims: Claims) -> ChosenCandidate | None:
        """Choose a target's best confirmed candidate, and find the rivals that tie with it."""
        ranked = self._rank(name)
        trials = ((at, self.confirm(name, each)) for at, (_, each) in enumerate(ranked))
        at, confirmed = next((trial for trial in trials if trial[1]), (0, None))
        if confirmed is None:
            return None
        (score, candidate), others = ranked[at], ranked[at + 1 :]
        wanting = claims.get(candidate, {})
        is_contested = name in wanting and any(
            abs(wanting[name] - theirs) < MARGIN for who, theirs in wanting.items() if who != name
        )
        close = (other for theirs, other in others if is_contested or theirs > score - MARGIN)
        rivals = islice((other for other in close if self.confirm(name, other)), MOST_RIVALS)
        return ChosenCandidate(name, confirmed, tuple(rival.source for rival in rivals))
