"""Scores how well a name in A goes with a name in B, by their words and the pairs around them."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import islice, takewhile
from typing import Any, NamedTuple, TypeVar

from ptfile.editing.maps.templates import NUMBER
from ptfile.operations.match.derivations import Derivation, Tensors
from ptfile.text import natural_order

Parts = TypeVar("Parts", str, list[str], tuple[str, ...], tuple[int, ...])
DEEPEST = 24  # steps of a name
# What each kind of evidence adds to a score, or takes from it.
SAME_NAME, SIBLING, TAKEN, RANKS, REGION = 100, 8, 6, 5, 4
HINT = 0.1  # too little to decide by, and only for the order of guesses
LONGEST_NAME = 1000  # characters that count
MOST_LEARNED = 10_000  # pairs of names, at 3 kB each, before repeats are left out
T = TypeVar("T")
_LAST_NUMBER = re.compile("(?<![0-9])[0-9]++(?=[^0-9]*+$)")
# What comes "post_attention" is no part of the attention.
_WORD = re.compile("(?i:post_[a-z]+)|[A-Z]+(?![a-z])|[A-Z]?[^\\W\\d_A-Z]+")
_NUMBERED_WORD = re.compile("(?<![A-Za-z])[A-Za-z]++_?[0-9]+")
_SYNONYMS = {
    other: words[0]
    for words in map(str.split, (
        "weight kernel gamma scale g w embedding", "bias beta b offset", "var variance",
        "running moving", "norm ln bn layernorm batchnorm normalization", "attn attention att",
        "mlp ffn ff", "q query", "k key", "v value", "o out output", "embed embeddings emb embd",
        "layer layers block blocks blk h", "linear dense fc",
    ))
    for other in words
}  # fmt: skip


def mask_numbers(name: str) -> str:
    return NUMBER.sub("#", name)


def find_common_prefix(sequences: Sequence[Parts]) -> Parts:
    """Return the beginning that all the sequences share."""
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))
    return sequences[0][: sum(1 for _ in columns)]


def list_parents(name: str) -> list[str]:
    """List the prefixes of a name that end with a separator, from "" on."""
    separator = "[./]" if re.search("[./]", name) else "_"
    return ["", *(name[: cut.end()] for cut in islice(re.finditer(separator, name), DEEPEST))]


def find_repeated_names(explained: Collection[str], pending: Collection[str]) -> set[str]:
    """Find among very many names those that differ from an earlier one only in their last number.

    A numbered list, such as the experts of one layer, stays whole if a pending name lies in it.
    """
    if len(explained) <= MOST_LEARNED:
        return set()
    near = {n[: found.start()] for n in pending for found in islice(NUMBER.finditer(n), DEEPEST)}
    firsts: dict[tuple[str, ...], str] = {}
    repeats = set()
    for name in explained:
        around = tuple(_LAST_NUMBER.split(name))
        if around[0] not in near and firsts.setdefault(around, name) != name:
            repeats.add(name)
    return repeats


def split_words(text: str) -> list[str]:
    return [_SYNONYMS.get(word, word) for word in map(str.lower, _WORD.findall(text))]


@lru_cache(4096)
def _find_words(masked: str) -> tuple[frozenset[str], tuple[frozenset[str], ...], str]:
    """Find a name's words, those of each step from the last, and its last word."""
    words = split_words(masked)
    steps = (frozenset(split_words(step)) for step in reversed(re.split("[./]", masked)))
    return frozenset(words), tuple(filter(None, steps)), "".join(words[-1:])


class NameFeatures(NamedTuple):
    """The parts of a tensor's name that are compared. Words are lowercase, with synonyms merged."""

    parents: tuple[str, ...]  # "", "encoder." and "encoder.ln1." of "encoder.ln1.weight"
    words: frozenset[str]
    numbered_words: frozenset[str]  # such as "ln1"
    steps: tuple[frozenset[str], ...]  # the words of each dotted step, from the last
    last_word: str
    numbers: tuple[str, ...]
    # The numbers, each counted among those of like tensors, so that `ln1` meets `LayerNorm_0`.
    ranks: tuple[int, ...]
    position: int  # in the file


class NameFeatureTable(dict[str, NameFeatures]):
    """The features of one checkpoint's names, each worked out when it is first asked for."""

    def __init__(self, tensors: Tensors) -> None:
        self._positions = {name: at for at, name in enumerate(tensors)}
        self._shared: dict[Any, Any] = {}
        self._kinds = {n: self._share((mask_numbers(n), t.size)) for n, t in tensors.items()}
        self._ranks: dict[object, dict[str, int]] = {}
        for name in sorted(tensors, key=natural_order):
            self._rank_numbers(name)

    def _share(self, value: T) -> T:
        """Return the first value that equals this one, since most names have the same few parts."""
        first: T = self._shared.setdefault(value, value)
        return first

    def _rank_numbers(self, name: str) -> tuple[int, ...]:
        """Replace each number in a name by its rank among the tensors of like name and size."""
        numbers, ranks = NUMBER.findall(name)[:DEEPEST], []
        for slot, number in enumerate(numbers):
            known = self._ranks.setdefault((self._kinds[name], *numbers[:slot]), {})
            ranks.append(known.setdefault(number, len(known)))
        return tuple(ranks)

    def count_shared(self, name: str, other: str) -> tuple[int, int]:
        """Count the words and the leading numbers that two names of this checkpoint share."""
        a, b = self[name], self[other]
        return len(a.words & b.words), len(find_common_prefix([a.numbers, b.numbers]))

    def __missing__(self, name: str) -> NameFeatures:
        ending = name[-LONGEST_NAME:]
        words, steps, last_word = _find_words(mask_numbers(ending))
        self[name] = NameFeatures(
            tuple(map(self._share, list_parents(name))),
            words,
            self._share(frozenset(_NUMBERED_WORD.findall(ending))),
            steps,
            last_word,
            self._share(tuple(NUMBER.findall(name)[:DEEPEST])),
            self._share(self._rank_numbers(name)),
            self._positions[name],
        )
        return self[name]


def _is_sorted(tensors: Tensors) -> bool:
    """Whether the names are sorted: by number, or within each dtype as safetensors does it."""
    if list(tensors) == sorted(tensors, key=natural_order):
        return True
    by_dtype: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        by_dtype.setdefault(tensor.dtype, []).append(name)
    keys = (str, lambda name: re.split("[./]", name))
    return any(all(n == sorted(n, key=key) for n in by_dtype.values()) for key in keys)


class NameSimilarity:
    """Scores pairs of a target and a source, and learns from each pair that is accepted."""

    def __init__(self, sources: Tensors, targets: Tensors) -> None:
        self.old, self.new = NameFeatureTable(sources), NameFeatureTable(targets)
        self._has_order = not _is_sorted(targets)  # which loses the order of the layers
        self._regions: dict[str, tuple[str, ...]] = {}  # a parent in B: its sources' common parents
        self._made_into: dict[str, set[str]] = {}  # a parent in A: its targets' parents
        self._made_from: dict[int, int] = {}  # a position in B: its source's in A
        self._taken: set[object] = set()
        self._prefix: str | None = None
        self._kinds: set[tuple[str, str]] = set()  # accepted pairs, with their numbers masked
        self._neighbours = [0, 0]  # in B that are also neighbours in A, and that are not

    def learn(self, name: str, derivation: Derivation) -> None:
        """Note an accepted derivation, which makes like pairs around it score higher."""
        new = self.new[name]
        for source in derivation.sources:
            old = self.old[source]
            added = source.removesuffix(name) if source.endswith(name) else ""
            self._prefix = added if self._prefix in (None, added) else ""
            self._taken.add((source, derivation.source_slice))
            self._made_into.setdefault(old.parents[-1], set()).add(new.parents[-1])
            self._kinds.add((mask_numbers(source), mask_numbers(name)))
            for by in (-1, 1):
                if (beside := self._made_from.get(new.position + by)) is not None:
                    self._neighbours[beside != old.position + by] += 1
            self._made_from[new.position] = old.position
            for parent in new.parents:
                known = self._regions.get(parent, old.parents)
                self._regions[parent] = find_common_prefix([known, old.parents])

    def is_taken(self, derivation: Derivation) -> bool:
        return (derivation.source, derivation.source_slice) in self._taken

    def find_region(self, name: str) -> tuple[str, ...]:
        """Find the parents in A under which the sources of a target's nearest neighbours lie."""
        known = (self._regions.get(parent) for parent in reversed(self.new[name].parents))
        return next(filter(None, known), ("",))

    def get_added_prefix(self) -> str:
        """Return the prefix that every accepted source has in front of its target's name."""
        return self._prefix or ""

    def score(self, name: str, derivation: Derivation) -> float:
        """Score a candidate for a target by names and positions alone. Higher is better."""
        source = derivation.source
        new, old, region = self.new[name], self.old[source], self.find_region(name)
        score: float = SAME_NAME * (source == name) - TAKEN * self.is_taken(derivation)
        score += 2 * (new.last_word == old.last_word) + count_common_ending(new, old)
        score += _measure_overlap(new.numbered_words, old.numbered_words)
        score += (mask_numbers(source), mask_numbers(name)) in self._kinds
        by_rank = RANKS * _compare_starts(new.ranks, old.ranks)
        score += by_rank + _compare_starts(new.numbers, old.numbers)
        score += REGION * len(find_common_prefix([region, old.parents])) / len(region)
        if new.parents[-1] and (made_layers := self._made_into.get(old.parents[-1])):
            # What is cut up goes to several layers; anything else stays with its own.
            penalty = 0 if derivation.source_slice else SIBLING / 2
            score += SIBLING if new.parents[-1] in made_layers else -penalty
        beside = sum(self._made_from.get(new.position + by) == old.position + by for by in (-1, 1))
        kept, broken = self._neighbours
        if self._has_order and kept > 2 + 9 * broken:
            score += beside
        return score + HINT * (_measure_overlap(new.words, old.words) + beside / 4)

    def is_supported(self, name: str, source: str) -> bool:
        """Whether anything but their values suggests that a target comes from a source."""
        new, old = self.new[name], self.old[source]
        is_sibling = new.parents[-1] and new.parents[-1] in self._made_into.get(old.parents[-1], ())
        is_near = self.find_region(name)[-1] and self.find_region(name)[-1] in old.parents
        return bool(is_sibling or is_near or not new.words.isdisjoint(old.words) or name == source)


def count_common_ending(a: NameFeatures, b: NameFeatures) -> int:
    """Count the last steps in which two names agree, as `query` does with `q_proj`."""
    pairs = zip(a.steps, b.steps, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] <= pair[1] or pair[1] <= pair[0], pairs))


def _measure_overlap(a: frozenset[str], b: frozenset[str]) -> float:
    return len(a & b) / max(len(a | b), 1)


def _compare_starts(a: Parts, b: Parts) -> float:
    """Return the share of two sequences that their common beginning takes up."""
    return len(find_common_prefix([a, b])) / max(len(a), len(b)) if a or b else 1.0
