"""Joins adapters whose factors may be stacks of experts: mlx-lm's, and PEFT's `target_parameters`.

Their configs cannot describe any set of layers, so the sources must all adapt the same ones.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ptfile import lazy
from ptfile.editing.adapters import mlx
from ptfile.editing.adapters.keys import unwrap_name
from ptfile.editing.adapters.layer_names import PEFT_PREFIX
from ptfile.editing.adapters.methods import parse_key
from ptfile.editing.adapters.settings import CONFIG, AdapterConfig, describe_ranks
from ptfile.editing.draft import Draft
from ptfile.editing.merges.mismatches import describe_unjoinable
from ptfile.editing.merges.weights import Weights
from ptfile.errors import Error
from ptfile.tensors.base import Tensor
from ptfile.text import listing, quoted

_PAIRS = {"A": "B", "embedding_A": "embedding_B", "lora_a": "lora_b"}  # roles: down, and its up


class _Source(NamedTuple):
    keys: dict[str, tuple[str, str]]  # of each layer's down and up
    tensors: Mapping[str, Tensor]
    scales: dict[str, float]  # by layer
    experts: dict[str, int]  # by layer; 1 unless it is one of PEFT's stacks
    ranks: dict[str, int]  # by the module or parameter, as PEFT's config names it


def may_have_stacks(config: Mapping[str, Any]) -> bool:
    return mlx.is_config(config) or bool(config.get("target_parameters"))


def join_stacks(
    drafts: Sequence[Draft], configs: Sequence[Mapping[str, Any]], weights: Weights
) -> None:
    """Make the first draft the weighted sum of the adapters."""
    draft, is_mlx = drafts[0], mlx.is_config(configs[0])
    first, *_ = sources = list(map(_read, drafts, configs))
    for source, other in zip(sources, drafts, strict=True):
        is_alike = source.keys == first.keys and source.ranks.keys() == first.ranks.keys()
        if not is_alike or source.experts != first.experts:
            problem = f"it adapts other layers or experts than {draft.context.file}"
            raise describe_unjoinable(problem, other.context.file)
    chosen = weights.choose([list(keys) for keys in first.keys.values()], draft.context)
    for (layer, (down_key, up_key)), own in zip(first.keys.items(), chosen, strict=True):
        downs, ups = [], []
        for source, weight in zip(sources, own, strict=True):
            down, up = source.tensors[down_key], source.tensors[up_key]
            downs.append(lazy.weighted_sum([down], [1]))  # in one dtype
            ups.append(lazy.weighted_sum([up], [weight * source.scales[layer]]))
        if is_mlx:
            down, up = lazy.concat(downs, 1), lazy.concat(ups, 0 if ups[0].ndim == 2 else 2)
        else:  # an expert has neighbouring rows of lora_A, but every nth column of lora_B
            stacks = [lazy.reshape(d, (first.experts[layer], -1, *d.shape[1:])) for d in downs]
            down = lazy.reshape(lazy.concat(stacks, 1), (-1, *downs[0].shape[1:]))
            up = lazy.concat(ups, 1)
        draft.replace(down_key, down)
        draft.replace(up_key, up)
        draft.report("joined", layer, "the ranks add up")
    ranks = {name: sum(source.ranks[name] for source in sources) for name in first.ranks}
    if is_mlx:
        changes = {"rank": max(ranks.values()), "scale": 1.0}
        draft.config_changes["lora_parameters"] = configs[0]["lora_parameters"] | changes
    else:
        draft.config_changes |= describe_ranks(ranks)


def _read(draft: Draft, config: Mapping[str, Any]) -> _Source:
    file, tensors = draft.context.file, draft.tensors()
    source = _Source(_pair_keys(tensors, file), tensors, {}, {}, {})
    by_module: dict[str, dict[str, Tensor]] = {}  # each targeted parameter wraps it once more
    for layer, (down_key, _) in source.keys.items():
        module = unwrap_name(layer.removeprefix(PEFT_PREFIX))
        by_module.setdefault(module, {})[layer] = tensors[down_key]
    try:
        is_mlx = mlx.is_config(config)
        config = mlx.translate(config, tensors)[0] if is_mlx else config
        settings = AdapterConfig(config, draft.context.accepted)
        for module, downs in by_module.items():
            names = settings.list_parameters(module) or [module]
            if f"{module}.weight" in names:  # a router, which has none of the experts' parameters
                names = [f"{module}.weight"]
            stated = [settings.rank_and_scale(name) for name in names]
            source.ranks.update(zip(names, (rank for rank, _ in stated), strict=True))
            # The keys do not name their parameters, but all of those have as many experts.
            rows = sum(down.shape[0] for down in downs.values() if down.ndim)
            experts = 1 if is_mlx else rows // sum(rank for rank, _ in stated)
            for layer, down in downs.items():
                scales = {s for rank, s in stated if is_mlx or down.shape[:1] == (rank * experts,)}
                if len(scales) != 1 or len(names) != len(downs):
                    problem = f"its {CONFIG} does not tell the rank and scale of {quoted(layer)}"
                    raise describe_unjoinable(problem, file)
                source.scales[layer], source.experts[layer] = scales.pop(), experts
    except Error as error:
        raise error._at(file=file) from None
    return source


def _pair_keys(tensors: Mapping[str, Tensor], file: str) -> dict[str, tuple[str, str]]:
    """Find the keys of each layer's two factors, and refuse an adapter that has any other."""
    keys = {(piece.layer, piece.role): key for key in tensors if (piece := parse_key(key))}
    pairs = {
        layer: (key, keys[layer, _PAIRS[role]])
        for (layer, role), key in keys.items()
        if (layer, _PAIRS.get(role)) in keys
    }
    if others := sorted(tensors.keys() - {key for pair in pairs.values() for key in pair}):
        raise describe_unjoinable(f"it holds more than LoRA's factors: {listing(others)}", file)
    return pairs
