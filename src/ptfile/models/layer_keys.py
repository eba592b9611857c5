"""Rewrites the config keys that count, list or number layers, when layers are dropped or moved.

Each such key gives every layer a trait, such as "has experts". The new value is the one under which
each layer that stays keeps its trait. The tests hold these tables to transformers.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from ptfile.models.layer_counts import (
    DEEPEST_CONFIG,
    LAYER_NUMBER,
    Count,
    LayerList,
    Sections,
    find_counts,
    find_shared_tensors,
    match_counts,
)
from ptfile.tensors.base import Tensor
from ptfile.text import quoted

_PER_LAYER = re.compile(
    r"layer|attention_window|block_(types|configs)|_pattern$|indexer_types|sliding_windows|_modes$"
    r"|intermediate_size|swiglu_limit|_heads$|num_experts$|moe_topk|_multipliers$"
)
_NOT_PER_LAYER = re.compile(r"^(mtp|conv|ssm|mlp_mult|delay)|token")
_NUMBERED = re.compile(
    r"_layers$|(layers?|blocks?|attn)_(indices|indexes|idxs?|ids)$|^global_attention_blocks$"
)
_NUMBERED_FROM_ONE = ("ple_layer_ids", "kda_layers", "full_attn_layers")
_LEADING = (
    "first_k_dense_replace", "num_dense_layers", "num_dense_blocks", "dense_mlp_idx",
    "max_window_layers", "moe_layer_start_index", "num_first_full_attention_layers",
    "loop_layer_index_start", "loop_layer_index_end",
)  # fmt: skip
_TRAILING = ("num_kv_shared_layers", "num_last_full_attention_layers")
# These pick a hidden state: 0 is the embedding, and -1 the last layer's output.
_STATES = ("vision_feature_layer", "feature_layer", "out_indices", "select_layer")
# These pick layers whose outputs go to modules of their own.
_OUTPUTS = ("deepstack_visual_indexes", "intermediate_layers_indices", "insert_layer_id")
_SOME_PERIOD = re.compile(
    r"(layer|attn|attention|moe|window).*(freq|interval|period|every|pattern)"
)


class _Period(NamedTuple):
    """A key by which every n-th layer differs."""

    offset: int | str  # layer i differs if (i - offset) % n is 0; or the key that gives the offset
    overruled_by: tuple[str, ...] = ()  # the lists that loaders prefer to it


_PERIODS = {
    "sliding_window_pattern": _Period(-1, ("layer_types",)),
    "_sliding_window_pattern": _Period(-1, ("layer_types",)),
    "prefix_dense_sliding_window_pattern": _Period(-1, ("layer_types",)),
    "full_attention_interval": _Period(-1, ("layer_types",)),
    "global_attn_every_n_layers": _Period(-1, ("layer_types",)),
    "global_attention_every_n_layers": _Period(-1, ("layer_types",)),
    "layer_group_size": _Period(-1, ("layer_types",)),
    "no_rope_layer_interval": _Period(-1, ("no_rope_layers",)),
    "interleave_moe_layer_step": _Period(-1, ("moe_layers",)),
    "moe_layer_interval": _Period(-1),
    "encoder_sparse_step": _Period(-1),
    "decoder_sparse_step": _Period(-1),
    "moe_layer_freq": _Period(0, ("mlp_layer_types",)),
    "index_topk_freq": _Period(0, ("indexer_types",)),
    "cross_attention_frequency": _Period(0),
    "attn_layer_period": _Period("attn_layer_offset", ("layers_block_type",)),
    "expert_layer_period": _Period("expert_layer_offset"),
}
_OFFSETS_BY_MODEL = {
    ("modernbert", "global_attn_every_n_layers"): 0,
    ("modernbert-decoder", "global_attn_every_n_layers"): 0,
}
# For a config from before `layer_types`: the period of full attention, and the other layers' kind.
IMPLIED_LAYER_TYPES = {
    "gemma2": ("", 2, "sliding_attention"),
    "gemma3_text": ("sliding_window_pattern", 6, "sliding_attention"),
    "cohere2": ("sliding_window_pattern", 4, "sliding_attention"),
    "gpt_oss": ("", 2, "sliding_attention"),
    "olmo3": ("", 4, "sliding_attention"),
    "afmoe": ("global_attn_every_n_layers", 4, "sliding_attention"),
    "modernbert": ("global_attn_every_n_layers", 3, "sliding_attention"),
    "qwen3_next": ("full_attention_interval", 4, "linear_attention"),
    "qwen3_5_text": ("full_attention_interval", 4, "linear_attention"),
    "qwen3_5_moe_text": ("full_attention_interval", 4, "linear_attention"),
}
# With one of these keys or model types, a layer's arithmetic depends on its number.
_BY_NUMBER = (
    "scale_attn_by_inverse_layer_idx",
    "n_layers_per_attn_res_block",
    "cross_layer_interval",
)
_MODELS_BY_NUMBER = ("diffllama", "imagegpt", "beam", "switch_transformers")
# These build their first layer otherwise than the rest.
_MODELS_WITH_OWN_FIRST = ("modernbert", "modernbert-decoder", "rwkv", "zaya")
# With one of these, the arithmetic depends on how many layers there are.
_BY_COUNT = ("scale_depth", "aligner_num_add_layers")


class FollowedLayers(NamedTuple):
    """What a config needs in order to describe the layers that are left."""

    keys: dict[str, Any]  # by dotted path
    problems: list[str]  # why no value of some key describes them
    uncounted: list[str]  # the lists of another length that no key counts


def follow_layers(
    sections: Sections,
    lists: Mapping[str, LayerList],
    traced: Mapping[str, Sequence[int]],
    tensors: Mapping[str, Tensor],
    given: Collection[str] = (),
) -> FollowedLayers:
    """Work out the keys for the lists that `trace_layers` has found changed.

    `lists` and `tensors` are those before the edit. The `given` keys are the user's to set.
    """
    keys, problems, counted = dict[str, Any](), list[str](), set[str]()
    sections = dict(sections)
    for path, section in sections.items():
        # T5's decoder is as deep as its encoder, unless the config says otherwise.
        is_t5 = "d_kv" in section and "num_layers" in section
        if traced and is_t5 and not section.get("num_decoder_layers"):
            keys[f"{path}num_decoder_layers"] = section["num_layers"]
            sections[path] = {**section, "num_decoder_layers": section["num_layers"]}
    matches = _pair_counts(sections, lists.values(), traced, given)
    claimed = {fitting[0].path for fitting in matches.values()}
    for count, (stack, *others) in matches.items():
        twins = [stack, *(s for s in others if s.path not in claimed and _are_twins(stack, s))]
        changed = [twin for twin in twins if twin.path in traced]
        if not changed:
            continue
        kept = traced[changed[0].path]
        counted.update(twin.path for twin in twins)
        if odd := [twin for twin in twins if len(traced.get(twin.path, twin.layers)) != len(kept)]:
            both = f"{quoted(changed[0].path)} and {quoted(odd[0].path)}"
            problems.append(
                f"{quoted(count.path)} counts both {both}, which would differ in length"
            )
        follower = _Follower(sections, count, kept, given)
        follower.follow_section()
        keys |= follower.keys
        problems += follower.problems
        problems += _check_kinds(changed[0], kept, follower.traits, tensors, count.value)
        if lost := len(stack.layers) - count.value - sum(old >= count.value for old in kept):
            keys[f"{count.section}num_nextn_predict_layers"] = count.extra - lost
    for path, kept in traced.items():
        if path not in counted and (stage := _find_stage(sections, lists[path])):
            holder, number = stage
            depths = keys.setdefault(f"{holder}depths", list(sections[holder]["depths"]))
            depths[number] = len(kept)
            counted.add(path)
            # Swin shifts the windows of every other layer.
            has_windows = not sections[holder].keys().isdisjoint(("window_size", "dilations"))
            if has_windows and any(old % 2 != new % 2 for new, old in enumerate(kept)):
                problems.append(f"the layers of {quoted(path)} alternate, so they go only in pairs")
            problems += _check_kinds(lists[path], kept, [], tensors, len(lists[path].layers))
    uncounted = [
        p for p, kept in traced.items() if p not in counted and len(kept) != len(lists[p].layers)
    ]
    return FollowedLayers(keys, list(dict.fromkeys(problems)), uncounted)


def _pair_counts(
    sections: Sections,
    lists: Collection[LayerList],
    traced: Mapping[str, Sequence[int]],
    given: Collection[str],
) -> dict[Count, list[LayerList]]:
    """Pair each count, with its value before the edit, with the lists of that length."""
    counts = find_counts(sections)
    # LLaVA's config leaves out a count that is the default of its language model.
    is_unsaid = "text_config." in sections and all(c.section != "text_config." for c in counts)
    unsaid = [Count("text_config.", "num_hidden_layers", -1, 0)] if is_unsaid else []
    pairs = {}
    for count, found in match_counts(counts + unsaid, lists).items():
        fitting = [stack for stack in found if count.fits(len(stack.layers))]
        if count in unsaid:
            fitting = found[:1]
        elif count.path in given and not any(stack.path in traced for stack in fitting):
            is_set = (s for s in found if s.path in traced and len(traced[s.path]) == count.value)
            fitting = list(is_set) or fitting
        if fitting:
            length = len(fitting[0].layers)
            pairs[count if count.fits(length) else count._replace(value=length)] = fitting
    return pairs


def _find_stage(sections: Sections, stack: LayerList) -> tuple[str, int] | None:
    """Find the section whose `depths` counts a stage's layers, and the stage's number."""
    if found := LAYER_NUMBER.search(stack.path):
        number = int(found[0])
        for path, section in sections.items():
            depths = section.get("depths")
            if isinstance(depths, list) and depths[number : number + 1] == [len(stack.layers)]:
                return path, number
    return None


def _are_twins(one: LayerList, other: LayerList) -> bool:
    """Tell whether two lists are halves of the same layers, or the model and a copy of it."""
    if one.path.rpartition(".")[0] == other.path.rpartition(".")[0] and "." in one.path:
        return not other.path.endswith("_list")
    inner = [[name[len(s.path) :] for name in next(iter(s.layers.values()))] for s in (one, other)]
    return inner[0] == inner[1]


def is_per_layer(key: str, value: object, length: int) -> bool:
    """Tell whether a value has an entry for each of so many layers."""
    if isinstance(value, str):
        return key.endswith("_pattern") and len(value) == length and not _NOT_PER_LAYER.search(key)
    if not isinstance(value, list | tuple) or _lists_numbers(key, value):
        return False
    is_long_enough = len(value) == length or (len(value) > length and "layer" in key)
    return is_long_enough and bool(_PER_LAYER.search(key)) and not _NOT_PER_LAYER.search(key)


def _lists_numbers(key: str, value: object) -> TypeGuard[Sequence[int]]:
    """Tell whether a value names layers by their numbers."""
    if not isinstance(value, list | tuple) or key in ("no_rope_layers", "kv_source_layers"):
        return False
    is_numbers = all(type(n) is int for n in value) and len(set(value)) == len(value)
    return is_numbers and bool(_NUMBERED.search(key)) and not _NOT_PER_LAYER.search(key)


class _Follower:
    """Rewrites the keys around one count, for the layers of its list that stay."""

    def __init__(
        self, sections: Sections, count: Count, kept: Sequence[int], given: Collection[str]
    ) -> None:
        self._sections, self._count, self._given = sections, count, given
        self.section = sections[count.section]
        self._length, self._stored = count.value, kept
        self._kept = [position for position in kept if position < count.value]
        self.traits: list[Sequence[object]] = []  # for each key, what it says of each old layer
        self.keys: dict[str, Any] = {}
        self.problems: list[str] = []

    def follow_section(self) -> None:
        count, section = self._count, self.section
        if count.key != "layers_block_type":
            self.keys[count.path] = len(self._kept)
        implied = self._list_implied()
        if self._is_about("layer_types"):
            self._check_arithmetic()
            self.keys |= {count.section + key: value for key, value in implied.items()}
            section = self.section = {**section, **implied}
        for key, value in section.items():
            if self._is_about(key):
                self._follow(count.section, key, value)
        for inner in ("attn_config", "ffn_config", "linear_attn_config", "sparse_attention_config"):
            for key, value in self._sections.get(f"{count.section}{inner}.", {}).items():
                self._follow(f"{count.section}{inner}.", key, value)
        if count.section.endswith("vision_config."):
            outer = count.section.removesuffix("vision_config.")
            if value := self._sections[outer].get("vision_feature_layer"):
                self._follow(outer, "vision_feature_layer", value)
        self._rewrite_derived_keys()

    def _is_about(self, key: str) -> bool:
        """Tell whether a key is about this list, where one section has an encoder and a decoder."""
        own = self._count.key
        if key.startswith("vision_") and not own.startswith("vision_"):
            return False
        if not self.section.keys().isdisjoint(("decoder_layers", "num_decoder_layers")):
            return ("decoder" in key) == ("decoder" in own)
        return "single" not in own

    def _list_implied(self) -> dict[str, Any]:
        """Spell out the lists that the config leaves to a rule, which the new layers may break."""
        section, layers, implied = self.section, range(self._length), dict[str, Any]()
        model = str(section.get("model_type"))
        if model in IMPLIED_LAYER_TYPES and not section.get("layer_types"):
            key, default, other = IMPLIED_LAYER_TYPES[model]
            offset = _OFFSETS_BY_MODEL.get((model, key), -1)
            is_full = _mark_period(layers, _positive(section.get(key), default), offset)
            implied["layer_types"] = ["full_attention" if full else other for full in is_full]
        if "no_rope_layers" in section and not section["no_rope_layers"]:
            lacks = _mark_period(layers, _positive(section.get("no_rope_layer_interval"), 4), -1)
            implied["no_rope_layers"] = [int(not each) for each in lacks]
        if "interleave_moe_layer_step" in section and section.get("moe_layers") is None:
            step = _positive(section["interleave_moe_layer_step"], 1)
            implied["moe_layers"] = list(layers[step - 1 :: step])
        if (step := _positive(section.get("decoder_sparse_step"), 1)) > 1 and model.startswith(
            "qwen"
        ):
            listed = section.get("mlp_only_layers", ())
            dense = set(listed) if _lists_numbers("mlp_only_layers", listed) else set()
            implied["mlp_only_layers"] = [n for n in layers if n in dense or (n + 1) % step]
            implied["decoder_sparse_step"] = 1
        if model == "recurrent_gemma" and isinstance(cycle := section.get("block_types"), list):
            implied["block_types"] = [cycle[n % len(cycle)] for n in layers if cycle]
        return implied

    def _check_arithmetic(self) -> None:
        """Note what ties a layer's results to its place, other than a key that can be set."""
        section, model = self.section, self.section.get("model_type")
        if self._kept != list(range(len(self._kept))):
            causes = [quoted(key) for key in _BY_NUMBER if section.get(key)]
            for cause in [f"the model type {quoted(str(model))}"] * (
                model in _MODELS_BY_NUMBER
            ) + causes:
                self.problems.append(
                    f"under {cause}, a layer depends on its number, so only the last can go"
                )
        if model in _MODELS_WITH_OWN_FIRST and self._kept[:1] not in ([], [0]):
            self.problems.append(f"no other layer of a {quoted(str(model))} model can be its first")
        for key in _BY_COUNT:
            if section.get(key) and self._count.section + key not in self._given:
                self.problems.append(
                    f"under {quoted(key)}, the model depends on its number of layers"
                )

    def _follow(self, section: str, key: str, value: Any) -> None:
        rule = self._choose_rule(key, value)
        if rule is None:
            return
        new = rule(key, value)
        if section + key in self._given:
            return
        if new is None:
            self.problems.append(
                f"no value of {quoted(section + key)} describes the layers that stay"
            )
        elif new != value:
            self.keys[section + key] = new

    def _choose_rule(self, key: str, value: object) -> Callable[[str, Any], Any] | None:
        """Choose the method that gives a key's new value, or None if no value will do."""
        numbers = value if isinstance(value, list) else [value]
        if key in (*_STATES, *_OUTPUTS) and all(type(number) is int for number in numbers):
            return self._move_taps
        if key == "per_layer_config" and isinstance(value, dict):
            return self._move_overrides
        if _lists_numbers(key, value):
            return self._renumber
        if is_per_layer(key, value, self._length):
            return self._select
        if type(value) is not int or key == self._count.key:
            return None
        if key in (*_LEADING, *_TRAILING, "moe_layer_end_index"):
            return self._move_boundary
        if value > 1 and (key in _PERIODS or _SOME_PERIOD.search(key)):
            return self._fit_period
        return None

    def _select(self, key: str, entries: Any) -> Any:
        self.traits.append(entries)
        staying = self._stored if len(entries) > max(self._stored, default=0) else self._kept
        new = [entries[position] for position in staying]
        if key == "kv_source_layers":  # each entry is a layer's number too
            moved = {old: position for position, old in enumerate(staying)}
            is_there = all(type(source) is int and source in moved for source in new)
            return [moved[source] for source in new] if is_there else None
        is_gemma4 = str(self.section.get("model_type")).startswith("gemma4")
        if key == "layer_types" and is_gemma4 and new[-1:] == ["sliding_attention"]:
            return None  # transformers would give the last layer full attention all the same
        if key == "indexer_types" and new[:1] == ["shared"]:  # it would share no layer's indexer
            return None
        return "".join(new) if isinstance(entries, str) else type(entries)(new)

    def _renumber(self, key: str, numbers: Sequence[int]) -> Sequence[int]:
        first = int(key in _NUMBERED_FROM_ONE)
        named = {number - first for number in numbers}
        self.traits.append([position in named for position in range(self._length)])
        new = [position + first for position, old in enumerate(self._kept) if old in named]
        return tuple(new) if isinstance(numbers, tuple) else new

    def _move_overrides(self, _: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
        by_number = {label.lstrip("0") or "0": value for label, value in overrides.items()}
        self.traits.append([by_number.get(str(position)) for position in range(self._length)])
        moved = (
            (str(position), by_number.get(str(old))) for position, old in enumerate(self._kept)
        )
        return {label: value for label, value in moved if value is not None}

    def _move_boundary(self, key: str, value: int) -> int | None:
        """Follow a key that sets the first or the last so many layers apart."""
        if value < 0:
            return value
        is_inclusive = key == "moe_layer_end_index"
        boundary = self._length - value if key in _TRAILING else value + is_inclusive
        self.traits.append([position < boundary for position in range(self._length)])
        is_before = [position < boundary for position in self._kept]
        before = sum(is_before)
        if not all(is_before[:before]) or (is_inclusive and not before):
            return None
        if key == "num_kv_shared_layers" and not self._keeps_key_sources(boundary):
            return None
        return len(is_before) - before if key in _TRAILING else before - is_inclusive

    def _keeps_key_sources(self, boundary: int) -> bool:
        """Tell whether the last layer of each kind stays, whose keys those after `boundary` use."""
        kinds = self.section.get("layer_types", ())
        kinds = [*map(str, kinds)] if is_per_layer("layer_types", kinds, self._length) else []
        sources, staying = {kind: n for n, kind in enumerate(kinds[:boundary])}, set(self._kept)
        return all(sources.get(kinds[n]) in staying for n in staying if kinds and n >= boundary)

    def _move_taps(self, key: str, value: int | list[int]) -> int | list[int] | None:
        """Follow a key that reads between layers. A dropped layer passes its input on."""
        new, shift, staying = [], int(key in _OUTPUTS), sorted(self._kept)
        for number in value[: self._length + 1] if isinstance(value, list) else [value]:
            depth = number + shift if number >= 0 else self._length + 1 + number
            left = bisect_left(staying, depth)
            if left < shift:
                return None
            new.append(left - shift if number >= 0 else left - len(self._kept) - 1)
        if isinstance(value, list):
            return new if len(set(new)) == len(set(value)) else None
        return new[0]

    def _fit_period(self, key: str, period: int) -> int | None:
        """Find a period, and if it has a key an offset, that marks the same layers as before."""
        section, layers = self.section, range(len(self._kept))
        if key not in _PERIODS:  # whichever layers it marks, they must keep their places in it
            is_in_step = all(old % period == new % period for new, old in enumerate(self._kept))
            return period if is_in_step else None
        source, overruled_by = _PERIODS[key]
        offset = section.get(source) if isinstance(source, str) else source
        offset = _OFFSETS_BY_MODEL.get((str(section.get("model_type")), key), offset)
        if type(offset) is not int:
            return None
        marks = _mark_period(range(self._length), period, offset)
        self.traits.append(marks)
        wanted = [marks[position] for position in self._kept]
        first, second, *_ = [*(n for n in layers if wanted[n]), len(layers), len(layers) + 1]
        for new in (period, second - first, first + 1, max(second, len(layers)) + 1):
            start = first % new if isinstance(source, str) else offset
            if _mark_period(layers, new, start) == wanted:
                if isinstance(source, str):
                    self.keys[self._count.section + source] = start
                return new
        return period if any(section.get(name) is not None for name in overruled_by) else None

    def _rewrite_derived_keys(self) -> None:
        """Bring along the keys that say in another form what a rewritten key says."""
        section, prefix = self.section, self._count.section
        if "attention_types" in section and (kinds := self.keys.get(f"{prefix}attention_layers")):
            self.keys[f"{prefix}attention_types"] = [[kinds, 1]]
        if isinstance(names := section.get("stage_names"), list) and len(names) == self._length + 1:
            self.keys[f"{prefix}stage_names"] = names[: len(self._kept) + 1]
            numbers = self.keys.get(f"{prefix}out_indices")
            if isinstance(numbers, list) and all(0 <= number < len(names) for number in numbers):
                self.keys[f"{prefix}out_features"] = [names[number] for number in numbers]


def _check_kinds(
    stack: LayerList,
    kept: Sequence[int],
    traits: Sequence[Sequence[object]],
    tensors: Mapping[str, Tensor],
    length: int,
) -> list[str]:
    """Find layers that differ in their tensors, and would move though no key says how they differ.

    The model's code then tells them apart by their numbers, as it does ModernBERT's first.
    """
    shared, kept = find_shared_tensors(stack), [position for position in kept if position < length]
    kinds = [
        sorted(tensors[name].shape for name in names if name not in shared)
        for names in list(stack.layers.values())[:length]
    ]
    by_traits: dict[str, object] = {}
    if all(
        by_traits.setdefault(repr([trait[position] for trait in traits]), kind) == kind
        for position, kind in enumerate(kinds)
    ):
        return []
    places = list(enumerate(kept))
    if kept and kinds.count(kinds[-1]) == 1:  # then being the last is what sets it apart
        places = [places[0], *places[1:-1], (length - 1, kept[-1])]
    for place, old in places:
        if place >= length or kinds[place] != kinds[old]:
            return [
                f"layer {old} of {quoted(stack.path)} would take the place of layer {place}, which "
                "has other tensors, and no key of the config says which layer has which"
            ]
    return []


def renumber_modules(
    sections: Sections, lists: Mapping[str, LayerList], traced: Mapping[str, Sequence[int]]
) -> dict[str, Any]:
    """Renumber the modules that a quantizer's settings name, such as those that it leaves out."""
    moves: dict[str, dict[int, int]] = {}
    for path, kept in traced.items():
        old_numbers = list(lists[path].layers)
        moves[path] = {old_numbers[old]: new for new, old in enumerate(kept)}

    def renumber(name: object) -> object:
        """Return a module's new name, or None if it went with its layer."""
        found = LAYER_NUMBER.search(name) if isinstance(name, str) else None
        start = found.string[: found.start()].removesuffix(".") if found else ""
        # A name may be that of the loaded model, which has a wrapper more or less.
        path = next(
            (
                p
                for p in moves
                if start and (f".{p}".endswith(f".{start}") or start.endswith(f".{p}"))
            ),
            None,
        )
        if not found or path is None:
            return name
        new = moves[path].get(int(found[0]))
        return None if new is None else f"{start}.{new}{found.string[found.end() :]}"

    def follow(value: Any, depth: int) -> Any:
        if isinstance(value, list):
            return [new for name in value if (new := renumber(name)) is not None or name is None]
        if isinstance(value, dict) and depth:
            pairs = ((renumber(key), inner) for key, inner in value.items())
            return {key: follow(inner, depth - 1) for key, inner in pairs if key is not None}
        return value

    return {
        path + key: follow(section[key], DEEPEST_CONFIG)
        for path, section in sections.items()
        for key in ("quantization_config", "quantization")
        if moves and key in section
    }


def _mark_period(layers: range, period: int, offset: int) -> list[bool]:
    return [(position - offset) % period == 0 for position in layers]


def _positive(value: object, default: int) -> int:
    return value if type(value) is int and value > 0 else default
