"""Pairs B's tensors with A's by names and shapes alone, for a B whose values mean nothing."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import starmap
from operator import eq

from ptfile.editing.maps.templates import NUMBER
from ptfile.operations.match.candidates import MOST_RIVALS, CandidateChooser, CandidatePool
from ptfile.operations.match.derivations import CHANCE, Derivation, Explanation, Tensors, is_plain
from ptfile.operations.match.name_similarity import (
    NameSimilarity,
    count_common_ending,
    list_parents,
    mask_numbers,
)
from ptfile.tensors.ties import tie_groups
from ptfile.text import natural_order

# What torch.compile, DDP, FSDP, activation checkpointing and PEFT put into names.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|module|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer"
    r"|modules_to_save\.[^.]+)\."
)
DEEPEST_PREFIX = 5
MOST_ALIKE = 8  # names with one ending; more, as with "weight", say nothing
MOST_PREFIXES = 16
MOST_IN_LAYER = 256  # sources of one shape and role that are compared with one another


class NameMatcher:
    """Pairs equal names first, then names that differ by a prefix, and last similar names."""

    def __init__(self, sources: Tensors, targets: Tensors) -> None:
        self._sources, self._targets = sources, targets
        self._similarity, self._found = NameSimilarity(sources, targets), dict[str, Explanation]()
        self._by_shape: dict[object, CandidatePool] = {}
        self._by_role: dict[object, list[str]] = {}

    def explain(self) -> dict[str, Explanation]:
        """Return an explanation for each target, in B's order."""
        own = [dict(zip(side, side, strict=True)) for side in (self._sources, self._targets)]
        for name, source in self._pair_by_ending(*own).items():
            self._accept(name, source)
        for _ in range(MOST_PREFIXES):
            if not self._pair_by_prefix():
                break
        for source in self._list_unused():
            pool = self._by_shape.setdefault(self._sources[source].shape, CandidatePool())
            pool.candidates.append(Derivation((source,)))
            old = self._similarity.old[source]
            role = self._sources[source].shape, old.ranks, old.last_word
            if len(alike := self._by_role.setdefault(role, [])) < MOST_IN_LAYER:
                alike.append(source)
        chooser = CandidateChooser(self._similarity, self._list_candidates, lambda _, each: each)
        for name, chosen, rivals in chooser.choose(self._list_pending()):
            is_alike = self._is_alike(name, chosen.source)
            rivals = rivals or (self._list_rivals(name, chosen.source) if is_alike else ())
            if rivals:  # no value confirms the choice, so it would be a guess
                self._found[name] = Explanation("unexplained", None, (chosen.source, *rivals))
            else:
                self._accept(name, chosen.source, is_guess=not is_alike)
        for names in tie_groups(self._targets):  # a file may hold a tied weight once
            known = [self._found[name] for name in names if name in self._found]
            for name in names if known and known[0].is_explained else ():
                self._found.setdefault(name, known[0])
        return {name: self._found.get(name, Explanation("unexplained")) for name in self._targets}

    def _list_pending(self) -> list[str]:
        return [name for name in self._targets if name not in self._found]

    def _list_unused(self) -> list[str]:
        return [s for s in self._sources if not self._similarity.is_taken(Derivation((s,)))]

    def _accept(self, name: str, source: str, *, is_guess: bool = False) -> None:
        derivation = Derivation((source,), steps=((),))
        if not self._fits(name, source):
            self._found[name] = Explanation("mismatched", derivation)
        elif is_guess:
            self._found[name] = Explanation("ambiguous", derivation, (CHANCE,))
        else:
            self._found[name] = Explanation("named", derivation)
        self._similarity.learn(name, derivation)

    def _is_alike(self, name: str, source: str) -> bool:
        """Whether two names call their layer alike. If not, the source may be another head."""
        new, old = self._similarity.new[name], self._similarity.old[source]
        steps = min(len(new.steps), len(old.steps), 2)
        return new.ranks == old.ranks and count_common_ending(new, old) >= steps

    def _list_rivals(self, name: str, source: str) -> tuple[str, ...]:
        """List the sources of the same layer whose names have as much in common with a target's.

        `attn` is no nearer to `encoder_attn` than `cross_attn` is, though it has fewer other words.
        """
        old, new = self._similarity.old, self._similarity.new[name]
        chosen, shared = old[source], old[source].words & new.words
        return tuple(
            other
            for other in self._by_role[self._sources[source].shape, chosen.ranks, chosen.last_word]
            if other != source and old[other].words >= shared and old[other].words != chosen.words
        )[:MOST_RIVALS]

    def _fits(self, name: str, source: str) -> bool:
        """Whether a source needs at most a cast to take the place of a target."""
        sides = self._sources[source], self._targets[name]
        if all(is_plain(side) and side.dtype.kind != "c" for side in sides):
            return sides[0].shape == sides[1].shape
        return len({(side.shape, side.dtype, side.layout) for side in sides}) == 1

    def _pair_by_ending(self, sources: dict[str, str], targets: dict[str, str]) -> dict[str, str]:
        """Pair names with equal endings. Layers that are only renumbered are paired in order."""
        pairs = {name: sources[ending] for ending, name in targets.items() if ending in sources}
        old, new = _group_by_masked_name(sources), _group_by_masked_name(targets)
        for kind, endings in new.items():
            others = old.get(kind, [])
            if len(others) == len(endings) > 1 and others != endings:
                in_order = {targets[e]: sources[o] for e, o in zip(endings, others, strict=True)}
                if all(starmap(self._fits, in_order.items())):
                    pairs |= in_order
        return pairs

    def _pair_by_prefix(self) -> bool:
        """Apply the swap of prefixes that pairs the most names, and say whether there was one."""
        by_ending: dict[str, list[tuple[str, str]]] = {}
        for source in self._list_unused():
            for prefix, ending in _split_at_prefixes(source):
                by_ending.setdefault(ending, []).append((prefix, source))
        pairs: dict[tuple[str, str], dict[str, str]] = {}
        votes: Counter[tuple[str, str]] = Counter()
        for name in self._list_pending():
            for own, ending in _split_at_prefixes(name):
                alike = by_ending.get(ending, ())
                for prefix, source in alike if len(alike) <= MOST_ALIKE else ():
                    if self._may_swap_prefixes(prefix, own, ending):
                        pairs.setdefault((prefix, own), {})[name] = source
                        votes[prefix, own] += 1 + self._fits(name, source)
        if not votes:
            return False
        best = min(votes, key=lambda both: (-votes[both], len("".join(both))))
        # Other prefixes of A may do as well, as those of a model and its moving average do.
        twins = [
            pairs[other]
            for other in votes
            if other != best and other[1] == best[1] and votes[other] == votes[best]
        ]
        sources = _index_by_ending(self._list_unused(), best[0])
        targets = _index_by_ending(self._list_pending(), best[1])
        for name, source in self._pair_by_ending(sources, targets).items():
            if rivals := {twin[name] for twin in twins if name in twin} - {source}:
                self._found[name] = Explanation("unexplained", None, (source, *sorted(rivals)))
            else:
                self._accept(name, source)
        return True

    def _may_swap_prefixes(self, old: str, new: str, ending: str) -> bool:
        """Whether a swap only adds or strips steps, or leaves an ending that still identifies."""
        if NUMBER.findall(old) != NUMBER.findall(new) and old and new:
            return False
        is_first = not self._found
        return old.endswith(new) or new.endswith(old) or ending.count(".") >= 2 - is_first

    def _list_candidates(self, name: str) -> Iterator[Derivation]:
        """Yield the unused sources that have a target's shape, layer numbers and last word."""
        similarity = self._similarity
        new, outermost = similarity.new[name], similarity.get_added_prefix()
        pool = self._by_shape.get(self._targets[name].shape, CandidatePool())
        for candidate in pool.shortlist(name, similarity):
            old = similarity.old[candidate.source]
            is_renamed = mask_numbers(name) != mask_numbers(candidate.source)
            is_own_layer = is_renamed and all(map(eq, old.ranks, new.ranks))
            is_alike = is_own_layer and old.last_word == new.last_word
            if is_alike and outermost in old.parents and not similarity.is_taken(candidate):
                yield candidate


def _split_at_prefixes(name: str) -> list[tuple[str, str]]:
    """List each split of a name into a prefix and an ending, without its wrappers."""
    bare = _WRAPPERS.sub("", name)
    return [(prefix, bare[len(prefix) :]) for prefix in list_parents(bare)[: DEEPEST_PREFIX + 1]]


def _index_by_ending(names: Iterable[str], prefix: str) -> dict[str, str]:
    return {rest: name for name in names for own, rest in _split_at_prefixes(name) if own == prefix}


def _group_by_masked_name(names: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in sorted(names, key=natural_order):
        groups.setdefault(mask_numbers(name), []).append(name)
    return groups
