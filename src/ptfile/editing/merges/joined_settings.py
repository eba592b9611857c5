"""Makes the PEFT settings of an adapter that is a sum of others: its targets and their ranks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ptfile.editing.adapters.methods.lora import LowRank
from ptfile.editing.adapters.settings import describe_ranks

# transformers 5 makes parameters of a mixture's modules, and fuses its experts into two of them.
_IN_MIXTURE = re.compile(
    r"(?P<layer>.*)\.(mlp|block_sparse_moe)\."
    r"(gate|experts\.[0-9]+\.(?P<matrix>(gate|up|down)_proj|w[123]))"
)


class _FusedName(NamedTuple):
    """What PEFT calls a mixture's module in a model with fused experts."""

    module: str
    target: str  # in `target_modules`
    parameter: str  # in `rank_pattern`
    matrices: int = 1  # how many of an expert's matrices the parameter holds


def make_settings(updates: Mapping[str, LowRank], *, keeps_targets: bool) -> dict[str, Any]:
    """Make PEFT's settings for these modules, each with an alpha that equals its rank."""
    ranks = {module: len(update.down) for module, update in updates.items()}
    has_bias = any(update.bias is not None for update in updates.values())
    settings, targets = describe_ranks(ranks), set(ranks)
    pattern = dict(settings["rank_pattern"])
    for module, target, parameter, matrices in _list_fused_names(ranks):
        targets.add(target)
        if ranks[module] != settings["r"]:
            pattern[f"^{parameter}"] = matrices * ranks[module]
    settings |= {"rank_pattern": pattern, "alpha_pattern": pattern, "lora_bias": has_bias}
    if keeps_targets:
        return settings
    # A name also picks the modules that end in it. PEFT's usual start leaves those unchanged.
    narrowing = dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern"))
    return {**settings, **narrowing, "target_modules": sorted(targets), "init_lora_weights": True}


def _list_fused_names(modules: Iterable[str]) -> Iterator[_FusedName]:
    for found in filter(None, map(_IN_MIXTURE.fullmatch, modules)):
        module, block, matrix = found[0], f"{found['layer']}.mlp", found["matrix"]
        target = f"{block}.experts.{matrix}"
        if matrix is None:
            yield _FusedName(module, f"{block}.gate", f"{block}.gate.weight")
        elif matrix in ("down_proj", "w2"):
            yield _FusedName(module, target, f"{block}.experts.down_proj")
        else:
            yield _FusedName(module, target, f"{block}.experts.gate_up_proj", matrices=2)
