"""Which of the base's names is which of the adapter's.

An adapter has the names of the loaded model, and transformers renames some tensors as it loads
them. No value confirms a pair here, so names are paired only where one candidate is left.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cached_property

from ptfile.errors import UsageError
from ptfile.models.layer_counts import LAYER_NUMBER
from ptfile.text import listing, quoted
from ptfile.wording import option

MOST_ALIKE = 8  # names that differ only in their wrappers; among more, none is singled out
# transformers leaves a tied tensor out of the file, and only a name tells which it was.
_EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|wte|word_embeddings|shared|embed_in|tok_embeddings)\.weight", re.DOTALL
)
_HEAD = re.compile(
    r"(.*\.)?(lm_head(\.decoder)?|embed_out|predictions\.decoder|vocab_projector|proj_out"
    r"|output_projection)\.weight",
    re.DOTALL,
)
_WRAPPER = re.compile(r"(?<![^.])((?:[a-z]+_)?model)\.")  # a step that only holds a model


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING.fullmatch(name))


def is_head(name: str) -> bool:
    return bool(_HEAD.fullmatch(name)) and not is_in_layer(name)


def is_about_vocabulary(name: str) -> bool:
    return is_embedding(beside(name, "weight")) or is_head(beside(name, "weight"))


def is_in_layer(name: str) -> bool:
    return any(step.isdigit() for step in name.split("."))


def beside(name: str, last_step: str) -> str:
    module, dot, _ = name.rpartition(".")
    return module + dot + last_step


def without_numbers(name: str) -> str:
    return LAYER_NUMBER.sub("", name)


class NamePairing:
    """`modules` are the adapter's. Either side may have a prefix that the other lacks.

    `heads` are the base's output layers. Where there is just one, it is the adapter's too.
    """

    def __init__(
        self, modules: Collection[str], names: Collection[str], heads: Collection[str]
    ) -> None:
        self._names, self._heads = names, heads
        self._lacking, self._extra = _prefixes(modules, names)

    @property
    def bare_prefix(self) -> str:
        """The first step of the model's names, if the base is the model without it."""
        is_moved = any(f".{self._lacking}" in f".{name}" for name in self._names)
        return "" if is_moved and _WRAPPER.fullmatch(self._lacking) else self._lacking

    def own_name(self, name: str) -> str:
        plain = self._extra + name.removeprefix(self._lacking)
        if plain in self._names:
            return plain
        core, wrappers = _unwrapped(self._extra + name)
        alike = self._by_core.get(core, {})
        found = list(alike)
        if len(alike) <= MOST_ALIKE:
            found = [own for own, its in alike.items() if its <= wrappers or wrappers <= its]
        if not found and is_head(beside(name, "weight")):
            found = [beside(head, name.rpartition(".")[2]) for head in self._heads]
        if found[1:]:
            raise UsageError(
                f"its {quoted(name)} may be any of the base's {listing(found)}; first give the "
                f"right one the adapter's name, in a conversion with {option('rename')}"
            )
        return found[0] if found else plain

    @cached_property
    def _by_core(self) -> dict[str, dict[str, set[str]]]:
        table: dict[str, dict[str, set[str]]] = {}
        for name in self._names:
            core, wrappers = _unwrapped(name)
            table.setdefault(core, {})[name] = wrappers
        return table


def list_path(name: str) -> str:
    """All that precedes the first layer number, if there is one."""
    number = LAYER_NUMBER.search(name)
    return name[: number.start()] if number else ""


def _unwrapped(name: str) -> tuple[str, set[str]]:
    """The name without the wrappers before its layer, and those that tell towers apart."""
    front = list_path(name) or name
    return _WRAPPER.sub("", front) + name[len(front) :], set(_WRAPPER.findall(front)) - {"model"}


def _prefixes(modules: Collection[str], names: Collection[str]) -> tuple[str, str]:
    """What the base's names lack at the front, and what they have there instead."""
    weights = [f"{module}.weight" for module in modules]
    sample = max(weights, key=lambda name: (is_in_layer(name), len(name)))
    extras = sorted(name.removesuffix(sample) for name in names if name.endswith(f".{sample}"))
    choices = [("", ""), (sample[: sample.index(".") + 1], ""), *(("", x) for x in extras[:100])]
    scores = [
        sum(extra + name.removeprefix(lacking) in names for name in weights)
        for lacking, extra in choices
    ]
    best = [choice for choice, score in zip(choices, scores, strict=True) if score == max(scores)]
    if best[0][1] and best[1:]:
        places = listing([extra[:-1] for _, extra in best])
        raise UsageError(f"it fits the base at {places}; choose one with {option('key')}")
    return best[0]
