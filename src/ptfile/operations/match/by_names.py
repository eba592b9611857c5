"""Pairs B's tensors with A's by names and shapes alone, for a B whose values mean nothing."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import starmap
from operator import eq

from ptfile.editing.maps.templates import NUMBER
from ptfile.operations.match.choosing import Chooser
from ptfile.operations.match.naming import Affinity, Pool, common_ending, parents, skeleton
from ptfile.operations.match.ways import CHANCE, Finding, Tensors, Way, is_plain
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


class ByNames:
    def __init__(self, sources: Tensors, targets: Tensors) -> None:
        self._sources, self._targets = sources, targets
        self._affinity, self._found = Affinity(sources, targets), dict[str, Finding]()
        self._by_shape: dict[object, Pool] = {}

    def findings(self) -> dict[str, Finding]:
        own = [dict(zip(side, side, strict=True)) for side in (self._sources, self._targets)]
        for name, source in self._paired(*own).items():
            self._settle(name, source)
        for _ in range(MOST_PREFIXES):
            if not self._pair_by_prefix():
                break
        for source, tensor in self._sources.items():
            if not self._affinity.is_taken(Way((source,))):
                self._by_shape.setdefault(tensor.shape, Pool()).ways.append(Way((source,)))
        chooser = Chooser(self._affinity, self._renames, lambda _, way: way)
        for name, way, rivals in chooser.choices(self._pending()):
            if rivals:  # no value confirms it, so it would be a guess
                self._found[name] = Finding("unexplained", None, (*way.sources, *rivals))
            else:
                self._settle(name, way.sources[0], is_guess=not self._is_plain_rename(name, way))
        for names in tie_groups(self._targets):  # a file may hold a tied weight once
            known = [self._found[name] for name in names if name in self._found]
            for name in names if known and known[0].is_explained else ():
                self._found.setdefault(name, known[0])
        return {name: self._found.get(name, Finding("unexplained")) for name in self._targets}

    def _pending(self) -> list[str]:
        return [name for name in self._targets if name not in self._found]

    def _settle(self, name: str, source: str, *, is_guess: bool = False) -> None:
        way = Way((source,), layouts=((),))
        if not self._fits(name, source):
            self._found[name] = Finding("mismatched", way)
        else:
            self._found[name] = (
                Finding("ambiguous", way, (CHANCE,)) if is_guess else Finding("named", way)
            )
        self._affinity.learn(name, way)

    def _is_plain_rename(self, name: str, way: Way) -> bool:
        """Its layer is called alike, as in `ln1.gamma`. Otherwise it may be another task's head."""
        new, old = self._affinity.new[name], self._affinity.old[way.sources[0]]
        steps = min(len(new.steps), len(old.steps), 2)
        return new.ranks == old.ranks and common_ending(new, old) >= steps

    def _fits(self, name: str, source: str) -> bool:
        """Whether at most a cast is needed."""
        sides = self._sources[source], self._targets[name]
        if all(is_plain(side) and side.dtype.kind != "c" for side in sides):
            return sides[0].shape == sides[1].shape
        return len({(side.shape, side.dtype, side.layout) for side in sides}) == 1

    def _paired(self, sources: dict[str, str], targets: dict[str, str]) -> dict[str, str]:
        """Of names by their endings. A list that is only numbered otherwise is paired in order."""
        pairs = {name: sources[ending] for ending, name in targets.items() if ending in sources}
        old, new = _by_skeleton(sources), _by_skeleton(targets)
        for kind, endings in new.items():
            others = old.get(kind, [])
            if len(others) == len(endings) > 1 and others != endings:
                in_order = {targets[e]: sources[o] for e, o in zip(endings, others, strict=True)}
                if all(starmap(self._fits, in_order.items())):
                    pairs |= in_order
        return pairs

    def _pair_by_prefix(self) -> bool:
        """Take the exchange of prefixes that pairs the most names, if there is one."""
        by_ending: dict[str, list[tuple[str, str]]] = {}
        for source in self._sources:
            if not self._affinity.is_taken(Way((source,))):
                for prefix, ending in _cuts(source):
                    by_ending.setdefault(ending, []).append((prefix, source))
        pairs: dict[tuple[str, str], dict[str, str]] = {}
        votes: Counter[tuple[str, str]] = Counter()
        for name in self._pending():
            for own, ending in _cuts(name):
                alike = by_ending.get(ending, ())
                for prefix, source in alike if len(alike) <= MOST_ALIKE else ():
                    if self._is_exchange(prefix, own, ending):
                        pairs.setdefault((prefix, own), {})[name] = source
                        votes[prefix, own] += 1 + self._fits(name, source)
        if not votes:
            return False
        best = min(votes, key=lambda both: (-votes[both], len("".join(both))))
        # Such as a model and its moving average.
        twins = [
            pairs[other]
            for other in votes
            if other != best and other[1] == best[1] and votes[other] == votes[best]
        ]
        free = (source for source in self._sources if not self._affinity.is_taken(Way((source,))))
        sides = (_endings(free, best[0]), _endings(self._pending(), best[1]))
        for name, source in self._paired(*sides).items():
            if rivals := {twin[name] for twin in twins if name in twin} - {source}:
                self._found[name] = Finding("unexplained", None, (source, *sorted(rivals)))
            else:
                self._settle(name, source)
        return True

    def _is_exchange(self, old: str, new: str, ending: str) -> bool:
        """One that is added or stripped; or any other that leaves enough to know the tensor by."""
        if NUMBER.findall(old) != NUMBER.findall(new) and old and new:
            return False
        is_first = not self._found
        return old.endswith(new) or new.endswith(old) or ending.count(".") >= 2 - is_first

    def _renames(self, name: str) -> Iterator[Way]:
        """Free tensors of its shape, role and layer."""
        affinity = self._affinity
        new, outermost = affinity.new[name], affinity.region_of_all()
        for way in self._by_shape.get(self._targets[name].shape, Pool()).near(name, affinity):
            old = affinity.old[way.sources[0]]
            is_own_layer = all(map(eq, old.ranks, new.ranks)) and skeleton(name) != skeleton(
                way.sources[0]
            )
            is_alike = is_own_layer and old.last_word == new.last_word
            if is_alike and outermost in old.parents and not affinity.is_taken(way):
                yield way


def _cuts(name: str) -> list[tuple[str, str]]:
    bare = _WRAPPERS.sub("", name)
    return [(prefix, bare[len(prefix) :]) for prefix in parents(bare)[: DEEPEST_PREFIX + 1]]


def _endings(names: Iterable[str], prefix: str) -> dict[str, str]:
    return {ending: name for name in names for own, ending in _cuts(name) if own == prefix}


def _by_skeleton(names: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in sorted(names, key=natural_order):
        groups.setdefault(skeleton(name), []).append(name)
    return groups
