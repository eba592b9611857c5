"""`merge` of adapters: the adapter whose update is the weighted sum of theirs.

A sum of products is one product: the `down` factors one below the other, and the `up` factors side
by side. Each `up` takes its weight and its scale, so the result's scale is 1, its alpha its rank.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from math import isclose
from typing import Any, NamedTuple

from ptfile import lazy
from ptfile.editing.adapters.adapter import read_adapter_config
from ptfile.editing.adapters.layer_names import DENOISER, FLAT_PREFIXES, PEFT_PREFIX, flatten_path
from ptfile.editing.adapters.methods import JOINED, LOHA, LOKR, LORA, MLX, parse_key
from ptfile.editing.adapters.methods.lora import LowRank
from ptfile.editing.adapters.methods.update import Computed
from ptfile.editing.adapters.placing import is_same_layer
from ptfile.editing.adapters.settings import CONFIG, AdapterConfig
from ptfile.editing.adapters.single_file import (
    METADATA_KEY,
    Layer,
    is_single_file,
    read_configs,
    read_layers,
)
from ptfile.editing.draft import Draft
from ptfile.editing.merges.joined_settings import make_settings
from ptfile.editing.merges.joining_stacks import join_stacks, may_have_stacks
from ptfile.editing.merges.likeness import require_same_numbering
from ptfile.editing.merges.methods import Method
from ptfile.editing.merges.mismatches import FirstMustBeMain, describe_unjoinable
from ptfile.editing.merges.sources import Drafts
from ptfile.editing.merges.weights import Weights
from ptfile.errors import Error, UsageError
from ptfile.losses import Loss
from ptfile.tensors.adapters import as_tensor
from ptfile.tensors.base import Tensor
from ptfile.tensors.comparing import same_bytes
from ptfile.text import listing, quoted
from ptfile.wording import option

# With these, PEFT's tensors mean something else than their keys say.
_MUST_AGREE = ("ensure_weight_tying", "trainable_token_indices")


class _Source(NamedTuple):
    file: str
    layers: list[Layer]
    configs: Mapping[str, Mapping[str, Any]]  # by the prefix of the keys that each describes
    is_peft: bool
    whole: Mapping[str, Tensor]  # PEFT's copies of the base's own tensors
    frozen: set[str]  # those of them that were not trained


class _Term(NamedTuple):
    source: _Source
    layer: Layer
    position: int  # of the source


def are_adapters(drafts: Sequence[Draft]) -> bool:
    """Tell whether the sources are adapters. Factors are never merged as if they were weights."""
    models = [draft for draft in drafts if not _is_adapter(draft)]
    if not models:
        return True
    if adapter := next((draft for draft in drafts if draft not in models), None):
        raise UsageError(
            f"it is an adapter, and {models[0].context.file} is not",
            advice=f"fold it into a model with {option('lora')}",
            file=adapter.context.file,
        )
    if found := next(filter(_is_factor, drafts[-1].entries), None):
        problem = (
            f"it holds an adapter's factors among other tensors, as in {quoted(found)}, and "
            "a sum of factors is not the sum of their updates"
        )
        loss = Loss("mismatch", problem, "fold each adapter into its model, and merge the results")
        drafts[-1].context.accepted.require(loss, file=drafts[-1].context.file)
    return False


def _is_factor(key: str) -> bool:
    """PEFT may put any name of an adapter after `lora_A`, which no suffix then matches."""
    piece = parse_key(key)
    return bool(piece and piece.method in (LORA, LOHA, LOKR, MLX)) or ".lora_A." in key


def _is_adapter(draft: Draft) -> bool:
    pieces = list(map(parse_key, draft.entries))
    if all(pieces):
        return any(piece and piece.role != "alpha" for piece in pieces)
    opened = draft.context.opened
    is_mlx = any(piece and piece.method is MLX for piece in pieces)  # whose DoRA has other keys
    is_peft = all(name.startswith((PEFT_PREFIX, "prompt_")) for name in draft.entries)
    if opened is None or not (is_mlx or is_peft):
        return False
    folder = opened._folder()
    return bool(folder and folder.record(CONFIG))


def require_plain_sum(drafts: Drafts, method: Method) -> None:
    """Refuse a base, or another method than linear, for sources that are adapters."""
    if (method.name != "linear" or drafts.base) and all(map(_is_adapter, drafts.models)):
        raise UsageError(
            f"adapters can only be summed, with the method linear and no {option('base')}",
            advice=f"fold each into its base with {option('lora')}, and merge the results",
        )


def join_adapters(drafts: Drafts, draft: Draft, weights: Weights) -> None:
    """Make the main draft the weighted sum of the adapters."""
    if draft is not drafts.models[0]:
        raise FirstMustBeMain
    configs, target = list(map(_read_config, drafts.models)), draft.context.target
    if configs[0] is not None and target and target.folder is None:
        problem = f"the result needs an {CONFIG} of its own, and the target is one file"
        raise UsageError(problem, advice="give a folder, with a final slash")
    if any(config and may_have_stacks(config) for config in configs):
        join_stacks(drafts.models, [config or {} for config in configs], weights)
    else:
        _join_layers(drafts, list(map(_read, drafts.models, configs)), weights)


def _join_layers(drafts: Drafts, sources: Sequence[_Source], weights: Weights) -> None:
    draft, first = drafts.models[0], sources[0]
    for source in sources[1:]:
        _require_same_kind(source, first)
    groups: dict[tuple[str, ...], list[_Term]] = {}
    for position, source in enumerate(sources):
        for layer in source.layers:
            identity = (layer.name.part, flatten_path(layer.name.path), layer.method.target)
            if (terms := groups.setdefault(identity, [])) and terms[-1].source is source:
                both = listing([terms[-1].layer.key, layer.key])
                raise UsageError(f"its {both} may be for one layer", file=source.file)
            terms.append(_Term(source, layer, position))
    whole = list(dict.fromkeys(key for source in sources for key in source.whole))
    if whole:  # of which most have a row for each token
        require_same_numbering([each.context for each in drafts.models])
    keys = [[key for term in terms for key in term.layer.keys] for terms in groups.values()]
    chosen = weights.choose([*keys, *([key] for key in whole)], draft.context)
    tensors = {
        key: _sum_whole(key, sources, own)
        for key, own in zip(whole, chosen[len(groups) :], strict=True)
    }
    joined, speller = [], _Speller(first)
    for terms, own in zip(groups.values(), chosen, strict=False):
        if counted := [term for term in terms if own[term.position]]:
            joined.append(_join_layer(speller.spell(terms), counted, own))
    if not joined:
        raise UsageError(f"{option('weights')} of 0 leave no adapter")
    has_alphas = any(name.endswith(".alpha") for name in draft.entries)
    alphas = {}
    for layer in joined:
        tensors |= _list_tensors(layer)
        if isinstance(layer.update, LowRank) and (has_alphas or layer.name.is_flat):
            alphas[f"{layer.spelled}.alpha"] = _make_scalar(len(layer.update.down))
    _store(draft, tensors, alphas)
    _describe(draft, first, joined)


def _read_config(draft: Draft) -> Mapping[str, Any] | None:
    """Read the config beside an adapter, unless it is a single file."""
    opened = draft.context.opened
    assert opened is not None
    try:
        config = None if is_single_file(opened) else read_adapter_config(opened)
    except Error as error:
        raise error._at(file=draft.context.file) from None
    if config and config.get("peft_type", "LORA") != "LORA":
        raise describe_unjoinable("of PEFT's methods, only LoRA can be joined", draft.context.file)
    return config


def _read(draft: Draft, config: Mapping[str, Any] | None) -> _Source:
    file, tensors = draft.context.file, draft.tensors()
    is_peft, whole, frozen = config is not None, {}, set()
    try:
        configs = read_configs(draft.metadata) if config is None else {"": config}
        if is_peft:
            whole = {
                k: tensors.pop(k) for k in list(tensors) if not (parse_key(k) or _is_factor(k))
            }
            saves = AdapterConfig(configs[""], draft.context.accepted).saves
            # PEFT also saves an embedding that it has not trained, in case it was resized.
            frozen = {key for key in whole if key.endswith(".weight") and not saves(key)}
        layers = read_layers(tensors, configs, draft.context.accepted)
    except Error as error:
        raise error._at(file=file) from None
    for layer in layers:
        if layer.update.magnitude is not None or layer.method not in JOINED:
            kind = "DoRA" if layer.update.magnitude is not None else layer.method.name
            raise describe_unjoinable(
                f"it uses {kind}, and a sum of such updates is no such adapter", file
            )
    return _Source(file, layers, configs, is_peft, whole, frozen)


def _require_same_kind(source: _Source, first: _Source) -> None:
    for key in _MUST_AGREE:
        ours, theirs = (each.configs.get("", {}).get(key) or None for each in (source, first))
        if ours != theirs:
            raise describe_unjoinable(f"its {key} differs from that of {first.file}", source.file)
    prefixes = [{layer.name.prefix for layer in each.layers} for each in (source, first)]
    ours, theirs = (
        {
            re.split("[0-9]", flatten_path(x.name.path))[0]
            for x in each.layers
            if x.name.part == DENOISER
        }
        for each in (source, first)
    )
    if prefixes[0].isdisjoint(prefixes[1]) and ours and theirs and ours.isdisjoint(theirs):
        raise UsageError(
            f"it and {first.file} follow different namings, or are for different models: they have "
            f"keys such as {quoted(source.layers[0].key)} and {quoted(first.layers[0].key)}",
            file=source.file,
        )


def _sum_whole(key: str, sources: Sequence[_Source], weights: Sequence[float]) -> Tensor:
    """Merge a tensor that replaces the base's. Only in a mean does the base itself cancel."""
    holders = [source for source in sources if key in source.whole]
    first, *others = parts = [source.whole[key] for source in holders]
    is_alike = all(other.shape == first.shape for other in others)
    is_mean = len(holders) == len(sources) and isclose(sum(weights), 1, abs_tol=1e-6)
    is_frozen = all(key in source.frozen for source in holders)
    if is_alike and (is_mean or (is_frozen and sources[0].is_peft)):
        if all(same_bytes(other, first) for other in others):
            return first
        if is_mean and first.dtype.kind == "f":
            return lazy.weighted_sum(parts, weights)
    raise describe_unjoinable(
        f"its {quoted(key)} replaces a tensor of the base, which can be merged only if every "
        "source has it in one shape and the weights add up to 1",
        holders[0].file,
    )


class _Speller:
    """Names a layer as the first source would."""

    def __init__(self, first: _Source) -> None:
        self._first, self._is_flat = first, first.layers[0].name.is_flat
        self._prefixes = {layer.name.part: layer.name.prefix for layer in first.layers}
        self._suffixes = {
            layer.name.part: layer.suffixes for layer in first.layers if "A" in layer.suffixes
        }

    def spell(self, terms: Sequence[_Term]) -> Layer:
        if terms[0].source is self._first:
            return terms[0].layer
        source, layer, _ = min(terms, key=lambda term: term.layer.name.is_flat)
        part, path = layer.name.part, layer.name.path
        prefix = self._prefixes.get(part, self._choose_prefix(part))
        usual = self._suffixes.get(part) or next(iter(self._suffixes.values()), {})
        suffixes = {role: usual.get(role, suffix) for role, suffix in layer.suffixes.items()}
        if prefix == layer.name.prefix and suffixes == layer.suffixes:
            return layer
        is_early = suffixes.get("A", "").startswith("_")  # which names no layer, but a processor
        if prefix is None or is_early or (layer.name.is_flat and not self._is_flat):
            raise UsageError(
                f"its {quoted(layer.key)} cannot be named in the format of {self._first.file}",
                advice="make it the first source",
                file=source.file,
            )
        path = path.replace(".", "_") if self._is_flat else path
        name = layer.name._replace(prefix=prefix, path=path)
        return layer._replace(spelled=prefix + path, name=name, suffixes=suffixes)

    def _choose_prefix(self, part: str) -> str | None:
        """Choose the prefix of a part that the first source leaves alone."""
        if self._is_flat:
            return next((prefix for prefix, own in FLAT_PREFIXES.items() if own == part), None)
        is_of_one_model = not {"", PEFT_PREFIX}.isdisjoint(self._prefixes.values())
        return None if is_of_one_model or part == DENOISER else f"{part}."


def _join_layer(model: Layer, terms: Sequence[_Term], weights: Sequence[float]) -> Layer:
    """Give `model` the sum of the updates, in its own shape."""
    shape = model.update.shape
    for source, layer, _ in terms:
        if layer.method is not model.method:
            kinds = f"{layer.method.name} in it, and {model.method.name} in another source"
            raise describe_unjoinable(f"{quoted(layer.spelled)} is {kinds}", source.file)
        if layer.update.shape != shape and not is_same_layer(layer.update.shape, shape):
            raise UsageError(
                f"it is for another model than the other sources: {quoted(layer.spelled)} is "
                f"{list(layer.update.shape)} in it, against {list(shape)}",
                file=source.file,
            )
    update, updates = model.update, [term.layer.update for term in terms]
    weights = [weights[term.position] * term.layer.update.scale for term in terms]
    if not isinstance(update, LowRank):
        changes = [lazy.reshape(each.compute_change(False), shape) for each in updates]
        return model._replace(
            update=Computed(lazy.weighted_sum(changes, weights), model.method.name)
        )
    downs, ups, biases = [], [], []
    for each, weight in zip(updates, weights, strict=True):
        assert isinstance(each, LowRank)
        downs.append(_scale(lazy.reshape(each.down, (-1, *shape[1:])), 1))
        ups.append(_scale(lazy.reshape(each.up, (shape[0], -1, *update.up.shape[2:])), weight))
        biases += [] if each.bias is None else [_scale(each.bias, weight)]
    bias = lazy.weighted_sum(biases, [1] * len(biases)) if biases else None
    total = LowRank(_concat(downs, 0), _concat(ups, 1), is_embedding=update.is_embedding, bias=bias)
    return model._replace(update=total)


def _scale(tensor: Tensor, factor: float) -> Tensor:
    return lazy.weighted_sum([tensor], [factor])


def _concat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    widest = max((tensor.dtype for tensor in tensors), key=lambda dtype: dtype.itemsize)
    return lazy.concat([lazy.cast(tensor, widest) for tensor in tensors], axis)


def _list_tensors(layer: Layer) -> dict[str, Tensor]:
    update, suffixes = layer.update, {"B.bias": ".lora_B.bias", **layer.suffixes}
    if not isinstance(update, LowRank):
        return {layer.key: update.compute_change(False)}
    down, up = ("embedding_A", "embedding_B") if update.is_embedding else ("A", "B")
    roles = {down: update.down, up: update.up, "B.bias": update.bias}
    return {layer.spelled + suffixes[role]: t for role, t in roles.items() if t is not None}


def _make_scalar(number: int) -> Tensor:
    import numpy as np

    return as_tensor(np.array(number, "float32"))


def _store(draft: Draft, tensors: Mapping[str, Tensor], alphas: Mapping[str, Tensor]) -> None:
    """Make these the draft's tensors. A new one takes the type of the first source's factors."""
    usual = next(e.dtype for e in draft.entries.values() if e.dtype.kind == "f" and e.tensor.ndim)
    draft.flatten("joining adapters")
    draft.remove(draft.entries.keys() - tensors.keys() - alphas.keys())
    for name, tensor in {**tensors, **alphas}.items():
        own = tensor.dtype if name in alphas or tensor.dtype.kind != "f" else None
        if name in draft.entries:
            draft.replace(name, tensor, own)
        else:
            draft.add(name, tensor, own or usual)


def _describe(draft: Draft, first: _Source, joined: Sequence[Layer]) -> None:
    """Bring the config or the metadata up to date, and report the new ranks."""
    by_prefix: dict[str, dict[str, LowRank]] = {}
    for layer in joined:
        draft.report("joined", layer.spelled, layer.update.describe())
        if isinstance(layer.update, LowRank):
            by_prefix.setdefault(layer.name.prefix, {})[layer.name.path] = layer.update
    updates = [update for own in by_prefix.values() for update in own.values()]
    if len({update.bias is None for update in updates}) > 1:
        raise describe_unjoinable(
            "only some layers would have a lora_bias, which no config can say", first.file
        )
    if first.is_peft:
        if any(layer.method is not LORA for layer in joined):
            raise describe_unjoinable("PEFT's format cannot hold whole differences", first.file)
        own = {
            (prefix + path).removeprefix(PEFT_PREFIX): update
            for prefix, paths in by_prefix.items()
            for path, update in paths.items()
        }
        is_same = {layer.spelled for layer in joined} == {layer.spelled for layer in first.layers}
        draft.config_changes |= make_settings(own, keeps_targets=is_same)
    elif first.configs:
        configs: dict[str, Any] = {}
        for prefix, own in by_prefix.items():
            prefix = "" if "" in first.configs else prefix
            settings = {**first.configs.get(prefix, {}), **make_settings(own, keeps_targets=False)}
            configs |= {prefix + key: value for key, value in settings.items()}
        draft.metadata[METADATA_KEY] = json.dumps(configs, indent=2, sort_keys=True)
    ranks = {len(update.down) for update in updates}
    for key in draft.metadata.keys() & {"ss_network_dim", "ss_network_alpha"}:  # kohya's
        draft.metadata[key] = str(min(ranks)) if len(ranks) == 1 else "Dynamic"
