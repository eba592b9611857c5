"""Finds a model's lists of layers, what an edit did to them, and the config keys that count them.

Only names tie a key to a list, such as `vision_config.depth` to `visual.blocks`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ptfile.tensors.base import Tensor

LAYER_NUMBER = re.compile(r"(?<![^.])[0-9]{1,18}(?![^.])")
DEEPEST_CONFIG = 8
MOST_COUNTS = 64  # in one config; each is compared with every list
# T5 and WavLM store this in their first layer, and every layer uses it.
SHARED_BY_LAYERS = (".relative_attention_bias.weight", ".rel_attn_embed.weight")
# Gemma 3n and 4 keep a slice for each layer in these tensors beside the list, along this axis.
SLICED_BY_LAYER = {"embed_tokens_per_layer.weight": 1, "per_layer_model_projection.weight": 0}
_COUNT = re.compile(
    r"(n|num)_?(hidden_|transformer_|single_|(en|de)c(oder)?_)?(layer|block)s?"
    r"|((en|de)c(oder)?|vision|text|audio)_(layers|depth|num_(hidden_)?layers)|depth|layers"
)
_TOWERS = {
    "encoder": "encoder", "enc": "encoder", "decoder": "decoder", "dec": "decoder",
    "vision": "vision", "visual": "vision", "image": "vision", "vit": "vision",
    "text": "text", "language": "text", "llm": "text",
    "audio": "audio", "speech": "audio", "qformer": "qformer", "single": "single",
}  # fmt: skip
_HALVES = {"encoder", "decoder"}

Sections = Mapping[str, Mapping[str, Any]]  # a config's objects, by their path and a final dot


class LayerList(NamedTuple):
    """A numbered list of layers, such as `model.layers`."""

    path: str
    layers: Mapping[int, Sequence[str]]  # the names under each number, in the numbers' order
    size: int  # how many names that is


class Count(NamedTuple):
    """A config key that gives a number of layers."""

    section: str
    key: str
    value: int
    extra: int  # the layers for multi-token prediction, which may be stored after those

    @property
    def path(self) -> str:
        return self.section + self.key

    def fits(self, length: int) -> bool:
        return self.value <= length <= self.value + self.extra


def padded_width(numbers: Iterable[str]) -> int:
    """Return the width to which a list's layer numbers are padded with zeros."""
    return max((len(number) for number in numbers if number[0] == "0"), default=1)


def find_lists(names: Iterable[str], prefix: str = "") -> dict[str, LayerList]:
    """Find the outermost lists among the names that begin with `prefix`, by their paths."""
    lists: dict[str, dict[int, list[str]]] = {}
    for name in names:
        if name.startswith(prefix) and (found := LAYER_NUMBER.search(name, len(prefix))):
            layers = lists.setdefault(name[: found.start()].removesuffix("."), {})
            layers.setdefault(int(found[0]), []).append(name)
    return {
        path: LayerList(path, dict(sorted(layers.items())), sum(map(len, layers.values())))
        for path, layers in lists.items()
    }


def find_stage_lists(sections: Sections, lists: Iterable[LayerList]) -> dict[str, LayerList]:
    """Find the lists within the stages of a model whose config gives their `depths`."""
    if not any("depths" in section for section in sections.values()):
        return {}
    return {
        path: inner
        for stack in lists
        for number, names in stack.layers.items()
        for path, inner in find_lists(names, f"{stack.path}.{number}.").items()
        if path.endswith((".layers", ".blocks"))
    }


def find_shared_tensors(stack: LayerList) -> set[str]:
    """Find the tensors that lie in a list's first layer and belong to all of its layers."""
    found = [n for names in stack.layers.values() for n in names if n.endswith(SHARED_BY_LAYERS)]
    return set(found) if len(stack.layers) > 1 and {*found} <= {*stack.layers.get(0, ())} else set()


def find_sliced_tensors(stack: LayerList, tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Find the tensors beside a list that have a slice for each of its layers, with their axes."""
    parent = stack.path[: stack.path.rfind(".") + 1]
    axes = {parent + name: axis for name, axis in SLICED_BY_LAYER.items()}
    found = ((name, tensors.get(name)) for name in axes)
    return {n: axes[n] for n, t in found if t is not None and t.ndim == 2 and t.dtype.kind == "f"}


def trace_layers(
    lists: Iterable[LayerList], source_names: Mapping[str, str]
) -> dict[str, list[int]]:
    """Give, for each list that an edit has changed, the old position of each of its new layers.

    `source_names` has the old name of every new tensor.
    """
    new_names: dict[str, list[str]] = {}
    for name, source in source_names.items():
        new_names.setdefault(source, []).append(name)
    traced = {}
    for stack in lists:
        shared, origins, staying = find_shared_tensors(stack), dict[int, int](), set[int]()
        depth, is_list = len(LAYER_NUMBER.findall(stack.path)), True
        for position, names in enumerate(stack.layers.values()):
            for name in (
                new for old in names if old not in shared for new in new_names.get(old, ())
            ):
                staying.add(position)
                if numbers := LAYER_NUMBER.findall(name)[depth:]:
                    is_list &= origins.setdefault(int(numbers[0]), position) == position
                else:
                    is_list = False
        # A rename may spell the numbers otherwise, or deal the layers out to several lists.
        kept = [origins[number] for number in sorted(origins)] if is_list else sorted(staying)
        if kept != list(range(len(stack.layers))):
            traced[stack.path] = kept
    return traced


def list_sections(config: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """List a config and the objects within it, such as `text_config.`."""
    sections = level = {"": config}
    for _ in range(DEEPEST_CONFIG):
        level = {
            f"{path}{key}.": value
            for path, section in level.items()
            for key, value in section.items()
            if isinstance(value, dict) and len(key) < 100
        }
        sections = sections | level
    return sections


def find_counts(sections: Sections) -> list[Count]:
    """Find the keys that give a number of layers."""
    return list(_iterate_counts(sections))[:MOST_COUNTS]


def _iterate_counts(sections: Sections) -> Iterator[Count]:
    for path, section in sections.items():
        extra = section.get("num_nextn_predict_layers")
        for key, value in section.items():
            if type(value) is int and value >= 0 and _COUNT.fullmatch(key):
                yield Count(path, key, value, extra if type(extra) is int and extra > 0 else 0)
        # Nemotron-H has no count but the length of this list.
        if isinstance(kinds := section.get("layers_block_type"), list):
            yield Count(path, "layers_block_type", len(kinds), 0)


def match_counts(
    counts: Sequence[Count], lists: Collection[LayerList]
) -> dict[Count, list[LayerList]]:
    """Find the lists that each count may be about by its name, the largest first."""
    ranked = sorted(lists, key=lambda stack: -stack.size)
    words = [(stack, _find_words(stack.path)) for stack in ranked]
    towers = {count: _find_towers(count) for count in counts}
    named = set().union(*towers.values())
    matches = {}
    for count, own in towers.items():
        other_half, other_towers = (named & _HALVES) - own, named - own - _HALVES - {"text"}
        found = [(stack, has) for stack, has in words if own and own <= has]
        if not found:
            # Names often lack a word of the key, as `model.layers` lacks "text".
            needed = own - {"text"} - (set() if other_half else {"encoder"})
            needed = needed.intersection(_TOWERS.values()) or needed
            found = [(s, has) for s, has in words if needed <= has and not other_towers & has]
        # A vision tower has an "encoder" too, so the lists with the plainest names win.
        # Beside a count for each half, a general one repeats the encoder's.
        for others in (
            other_towers,
            {"vision", "audio"} - own,
            other_half - (set() if own else {"encoder"}),
        ):
            found = [(stack, has) for stack, has in found if not others & has] or found
        matches[count] = [stack for stack, _ in found]
    return matches


def _find_words(path: str) -> set[str]:
    return {_TOWERS.get(word, word) for word in re.split("[._]", path)}


def _find_towers(count: Count) -> set[str]:
    """Find the words of a key's path that say which part of a model it is about."""
    known = _find_words(count.path).intersection(_TOWERS.values())
    innermost = count.section.removesuffix(".").rpartition(".")[2]
    if innermost.endswith("_config") and innermost != "model_config":
        return known | _find_words(innermost.removesuffix("_config"))
    return known
