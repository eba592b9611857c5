"""How well two names go together, by their words and by the pairs around them."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple, TypeVar

from ptfile.editing.maps.templates import NUMBER
from ptfile.operations.match.ways import Tensors, Way
from ptfile.text import natural_order

Parts = TypeVar("Parts", str, list[str], tuple[int, ...])
DEEPEST = 24  # steps of a name
FEW = 24  # ways that are scored one by one
SAME_NAME, SIBLING, TAKEN, RANKS, REGION = 100, 8, 6, 5, 4
HINT = 0.1  # too little to decide by, and only for the order of guesses
LONGEST_NAME = 1000  # characters that count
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


def skeleton(name: str) -> str:
    return NUMBER.sub("#", name)


def shared(sequences: Sequence[Parts]) -> Parts:
    """The beginning that all of them have."""
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))
    return sequences[0][: sum(1 for _ in columns)]


def parents(name: str) -> list[str]:
    """What lies before each step of a name, from "" on."""
    separator = "[./]" if re.search("[./]", name) else "_"
    return ["", *(name[: cut.end()] for cut in islice(re.finditer(separator, name), DEEPEST))]


def _words(text: str) -> list[str]:
    return [_SYNONYMS.get(word, word) for word in map(str.lower, _WORD.findall(text))]


class Traits(NamedTuple):
    parents: list[str]
    words: frozenset[str]
    numbered_words: frozenset[str]
    steps: list[frozenset[str]]  # the words of each, from the last
    last_word: str
    numbers: list[str]
    # Its numbers, each counted among those of like tensors, so that `ln1` meets `LayerNorm_0`.
    ranks: tuple[int, ...]
    position: int


class Side(dict[str, Traits]):
    """The traits of one checkpoint's names, each worked out when it is first asked for."""

    def __init__(self, tensors: Tensors) -> None:
        self._positions = {name: at for at, name in enumerate(tensors)}
        self._kinds = {name: (skeleton(name), tensor.size) for name, tensor in tensors.items()}
        self._ranks: dict[object, dict[str, int]] = {}
        for name in sorted(tensors, key=natural_order):
            self._ranks_of(name)

    def _ranks_of(self, name: str) -> tuple[int, ...]:
        numbers, ranks = NUMBER.findall(name)[:DEEPEST], []
        for slot, number in enumerate(numbers):
            known = self._ranks.setdefault((self._kinds[name], *numbers[:slot]), {})
            ranks.append(known.setdefault(number, len(known)))
        return tuple(ranks)

    def likeness(self, name: str, other: str) -> tuple[int, int]:
        """Of two of its own names, as `q_bias` is more like `q_weight` than like `k_weight`."""
        a, b = self[name], self[other]
        return len(a.words & b.words), len(shared([a.numbers, b.numbers]))

    def __missing__(self, name: str) -> Traits:
        ending = name[-LONGEST_NAME:]
        words = _words(ending)
        steps = (frozenset(_words(step)) for step in reversed(re.split("[./]", ending)))
        self[name] = Traits(
            parents(name),
            frozenset(words),
            frozenset(_NUMBERED_WORD.findall(ending)),
            list(filter(None, steps)),
            "".join(words[-1:]),
            NUMBER.findall(name)[:DEEPEST],
            self._ranks_of(name),
            self._positions[name],
        )
        return self[name]


def _is_sorted(tensors: Tensors) -> bool:
    """By number, by name, by step, or as safetensors does it: within each dtype."""
    if list(tensors) == sorted(tensors, key=natural_order):
        return True
    by_dtype: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        by_dtype.setdefault(tensor.dtype, []).append(name)
    keys = (str, lambda name: re.split("[./]", name))
    return any(all(n == sorted(n, key=key) for n in by_dtype.values()) for key in keys)


class Affinity:
    """It learns from each pair that is settled."""

    def __init__(self, sources: Tensors, targets: Tensors) -> None:
        self.old, self.new = Side(sources), Side(targets)
        self._has_order = not _is_sorted(targets)  # which loses the order of the layers
        self._images: dict[str, list[str]] = {}  # a parent in B: the parents that its sources share
        self._kin: dict[str, set[str]] = {}  # a parent in A: the parents of what was made from it
        self._made_from: dict[int, int] = {}
        self._taken: set[object] = set()
        self._prefix: str | None = None
        self._kinds: set[tuple[str, str]] = set()
        self._neighbours = [0, 0]  # in B that are also neighbours in A, and that are not

    def learn(self, name: str, way: Way) -> None:
        new = self.new[name]
        for source in way.sources:
            old = self.old[source]
            added = source.removesuffix(name) if source.endswith(name) else ""
            self._prefix = added if self._prefix in (None, added) else ""
            self._taken.add((source, way.cut))
            self._kin.setdefault(old.parents[-1], set()).add(new.parents[-1])
            self._kinds.add((skeleton(source), skeleton(name)))
            for by in (-1, 1):
                if (beside := self._made_from.get(new.position + by)) is not None:
                    self._neighbours[beside != old.position + by] += 1
            self._made_from[new.position] = old.position
            for parent in new.parents:
                known = self._images.get(parent, old.parents)
                self._images[parent] = shared([known, old.parents])

    def is_taken(self, way: Way) -> bool:
        return (way.sources[0], way.cut) in self._taken

    def region(self, name: str) -> list[str]:
        """The parents in A under which the sources of its nearest neighbours lie."""
        known = (self._images.get(parent) for parent in reversed(self.new[name].parents))
        return next(filter(None, known), [""])

    def region_of_all(self) -> str:
        """The prefix of all the sources so far, as far as B's names do not have it too."""
        return self._prefix or ""

    def score(self, name: str, way: Way) -> float:
        source = way.sources[0]
        new, old, region = self.new[name], self.old[source], self.region(name)
        score: float = SAME_NAME * (source == name) - TAKEN * self.is_taken(way)
        score += 2 * (new.last_word == old.last_word) + common_ending(new, old)
        score += _overlap(new.numbered_words, old.numbered_words)
        score += (skeleton(source), skeleton(name)) in self._kinds
        score += RANKS * _agreement(new.ranks, old.ranks) + _agreement(new.numbers, old.numbers)
        score += REGION * len(shared([region, old.parents])) / len(region)
        if new.parents[-1] and (kin := self._kin.get(old.parents[-1])):
            # What is cut up goes to several layers; anything else stays with its own.
            score += SIBLING if new.parents[-1] in kin else 0 if way.cut else -SIBLING / 2
        beside = sum(self._made_from.get(new.position + by) == old.position + by for by in (-1, 1))
        kept, broken = self._neighbours
        if self._has_order and kept > 2 + 9 * broken:
            score += beside
        return score + HINT * (_overlap(new.words, old.words) + beside / 4)

    def is_supported(self, name: str, source: str) -> bool:
        """Whether anything but their values speaks for the pair."""
        new, old = self.new[name], self.old[source]
        is_sibling = new.parents[-1] and new.parents[-1] in self._kin.get(old.parents[-1], ())
        is_near = self.region(name)[-1] and self.region(name)[-1] in old.parents
        return bool(is_sibling or is_near or not new.words.isdisjoint(old.words) or name == source)


def common_ending(a: Traits, b: Traits) -> int:
    """How many of their last steps agree, as `query` does with `q_proj`."""
    pairs = zip(a.steps, b.steps, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] <= pair[1] or pair[1] <= pair[0], pairs))


def _overlap(a: frozenset[str], b: frozenset[str]) -> float:
    return len(a & b) / max(len(a | b), 1)


def _agreement(a: Parts, b: Parts) -> float:
    return len(shared([a, b])) / max(len(a), len(b)) if a or b else 1.0


class Pool:
    """Ways that fit equally well. Of very many, it finds the few that a name could mean."""

    __slots__ = ("_buckets", "ways")

    def __init__(self, ways: Iterable[Way] = ()) -> None:
        self.ways = list(ways)
        self._buckets: dict[object, deque[Way]] = {}

    def near(self, name: str, affinity: Affinity) -> list[Way]:
        if len(self.ways) <= FEW:
            return self.ways
        if not self._buckets:
            for way in self.ways:
                old = affinity.old[way.sources[0]]
                for key in (("name", way.sources[0]), *old.parents, *_beginnings(old.ranks)):
                    self._buckets.setdefault(key, deque()).append(way)
        if named := self._buckets.get(("name", name)):
            return list(islice(named, FEW))
        ladders = (reversed(affinity.region(name)), _beginnings(affinity.new[name].ranks))
        found = [next(filter(None, map(self._buckets.get, keys))) for keys in ladders]
        for bucket in found:
            while len(bucket) > FEW and affinity.is_taken(bucket[0]):
                bucket.popleft()
        few = [bucket for bucket in found if len(bucket) <= FEW] or found
        return list(dict.fromkeys(way for bucket in few for way in islice(bucket, FEW)))


def _beginnings(ranks: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    return (ranks[:length] for length in range(len(ranks), -1, -1))
