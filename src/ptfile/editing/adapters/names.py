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
MOST_PREFIXES = 100  # that are tried
# transformers leaves a tied tensor out of the file, and only a name tells which it was. A match
# here decides where weights go, so names that other layers have too, such as `output`, are left out.
_EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|wte|word_embeddings|shared|embed_in|tok_embeddings"
    r"|(backbone|model)\.embeddings)\.weight",
    re.DOTALL,
)
_HEAD = re.compile(
    r"(.*\.)?(lm_head(\.decoder)?|embed_out|predictions\.decoder|vocab_projector|proj_out"
    r"|output_projection)\.weight",
    re.DOTALL,
)
_WRAPPER = re.compile(r"(?<![^.])((?:[a-z]+_)?model)\.")  # a step that only holds a model
# Steps of a mixture of experts as transformers names them, and as some files do.
_BLOCK = (".mlp.", ".block_sparse_moe.")
_IN_BLOCK = (
    (".router.", ".gate."),
    (".router.", ".router.layer."),
    (".gate.", ".router.gate."),
    (".shared_experts.", ".shared_expert."),
    (".shared_experts.", ".shared_mlp."),
)


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING.fullmatch(name))


def is_shared(name: str) -> bool:
    """Tell whether this is the embedding that an encoder and its decoder both use."""
    return f".{name}".endswith(".shared.weight")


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
    """Finds the base's name for each of an adapter's. Their first steps may differ.

    `modules` are those whose weights the adapter changes, and `holders` those with parameters.
    `heads` are the base's output layers. Where there is just one, it is the adapter's too.
    """

    def __init__(
        self,
        modules: Collection[str],
        holders: Collection[str],
        names: Collection[str],
        heads: Collection[str],
    ) -> None:
        self._names, self._heads = names, heads
        if modules:
            self._prefixes = _choose_prefixes([f"{module}.weight" for module in modules], names)
        else:  # a holder's parameters have other names in the file, but its layer does not
            self._prefixes = _choose_prefixes(_list_layers(holders), _list_layers(names))

    @property
    def bare_prefix(self) -> str:
        """The first step of the model's names, if the base is the model without it."""
        lacking, extra = self._prefixes
        is_moved = any(f".{lacking}" in f".{name}" for name in self._names)
        return "" if extra or (is_moved and _WRAPPER.fullmatch(lacking)) else lacking

    def own_name(self, name: str) -> str:
        """Give the base's name for one of the adapter's, or the one that a new tensor would get."""
        blocks = (name, name.replace(*_BLOCK))
        spellings = [*blocks, *(each.replace(*steps) for steps in _IN_BLOCK for each in blocks)]
        found = map(self._pair, dict.fromkeys(spellings))
        return next((own for own in found if own in self._names), None) or self._pair(name)

    def _pair(self, name: str) -> str:
        plain = _change_prefix(name, *self._prefixes)
        if plain in self._names:
            return plain
        core, wrappers = _unwrapped(plain if self._prefixes[1] else name)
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


def _list_layers(names: Collection[str]) -> set[str]:
    """Cut each name after its first layer number, if it has one."""
    return {name[: found.end()] if (found := LAYER_NUMBER.search(name)) else name for name in names}


def _change_prefix(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old) if name.startswith(old) else name


def _choose_prefixes(wanted: Collection[str], names: Collection[str]) -> tuple[str, str]:
    """Find what the base's names lack at the front, and what they have there instead."""
    sample = max(wanted, key=lambda name: (is_in_layer(name), len(name), name))
    first, dot, rest = sample.partition(".")
    extras = sorted(name.removesuffix(sample) for name in names if name.endswith(f".{sample}"))
    choices = [("", ""), (first + dot, ""), *(("", extra) for extra in extras[:MOST_PREFIXES])]
    if not extras and is_in_layer(rest):
        steps = sorted(name.removesuffix(rest) for name in names if name.partition(".")[2] == rest)
        others = (step for step in steps[:MOST_PREFIXES] if not _WRAPPER.fullmatch(step))
        choices += ((first + dot, step) for step in others if step != first + dot)
    scores = [sum(_change_prefix(name, *choice) in names for name in wanted) for choice in choices]
    best = [choice for choice, score in zip(choices, scores, strict=True) if score == max(scores)]
    if best[0][1] and best[1:]:
        places = listing([extra[:-1] for _, extra in best])
        raise UsageError(f"it fits the base at {places}; choose one with {option('key')}")
    return best[0]
