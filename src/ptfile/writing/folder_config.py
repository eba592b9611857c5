"""Works out the config that describes the weights which are about to be written."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

from ptfile.dtypes import DType
from ptfile.losses import Accepted, Loss
from ptfile.models import config as configs
from ptfile.models.config import MODEL_DTYPES, Edited
from ptfile.models.consistency import (
    TIE,
    find_embeddings,
    find_misfits,
    is_embedding,
    is_model_config,
    is_untied,
)
from ptfile.models.layer_counts import (
    LAYER_NUMBER,
    LayerList,
    find_lists,
    find_shared_tensors,
    find_stage_lists,
    list_sections,
    trace_layers,
)
from ptfile.models.layer_keys import follow_layers, renumber_modules
from ptfile.sources.records import Record
from ptfile.tensors.base import Tensor
from ptfile.text import counted, listing, quoted
from ptfile.wording import option

# Buffers that loaders compute, and parts of training that files carry and loaders pass over.
_UNUSED = re.compile(
    r"inv_freq|_cached$|masked_bias$|(attn|attention)\.bias$|mask$|_ids$|_float_tensor$|\.version$"
    r"|(?<![^.])(pooler|seq_relationship|mtp\w*|optimizer\w*|\w*ema)\."
)
_TASK_HEAD = re.compile(r"(cls|classifier|pre_classifier|score|qa_outputs|\w*head)\.")
_TIED_IN_CODE = re.compile(r"shared|_embed\.|head")


class WrittenWeights(NamedTuple):
    """The weights of one model or part, as they were and as they are going to be."""

    before: Mapping[str, Tensor]  # the source's; empty for a tree that is saved
    after: Mapping[str, Tensor]  # without the tied names that are dropped
    source_names: Mapping[str, str]  # for each of `after` that has another name in `before`
    ties: Mapping[str, str]  # each name that is not written, and the one that stands for it
    excluded: Collection[str]  # the names in `before` that a filter took out
    config_changes: Mapping[str, Any]  # the keys that an edit knows to change
    cast_dtype: DType | None
    file_name: str  # by which a loader finds them
    is_dequantized: bool = False  # so no side file may name a quantizer
    trained_files: Mapping[str, Record] = {}  # an adapter's side files, which replace the source's
    unknown_keys: Mapping[str, str] = {}  # what to report, if the config lacks one of these
    unneeded: Collection[str] = ()  # the names in `before` that the edited model does not have
    damaged: Collection[str] = ()  # the names in `before` that salvage could not recover


class ModelFiles(NamedTuple):
    """The config and the tokenizer that are going to lie beside the weights."""

    config: Mapping[str, Any]
    tokenizer: Mapping[str, Record]  # by file name, such as tokenizer.json
    is_from_source: bool  # whether both came with `before`, so that their own misfits are not ours
    old_tokenizer: Mapping[str, Record] | None = None  # the source's, if an adapter's replaces it


def plan_config(
    weights: WrittenWeights, files: ModelFiles, asked: Mapping[str, Any], accepted: Accepted
) -> Edited:
    """Make the config follow the weights, then set the keys that were asked for.

    It refuses a misfit that is left, unless the source had it too.
    """
    config = files.config
    configs.refuse_misspelt_keys(config, asked, accepted)
    is_reshaped = _is_reshaped(weights)
    wanted = _follow_dtype(weights, files) | _follow_file_name(weights, config)
    losses: list[Loss] = []
    if config and is_reshaped:
        sources = {name: weights.source_names.get(name, name) for name in weights.after}
        keys, losses = _follow_layers(weights, files, sources, asked)
        wanted |= keys | _follow_vocabulary(weights, config, sources)
    if is_model_config(config):
        wanted |= _follow_ties(weights, config)
    edited = configs.edited(config, {**wanted, **weights.config_changes, **asked})
    if is_model_config(config):
        losses += _find_lost_ties(weights, edited.config)
    if is_reshaped or asked or not files.is_from_source or files.old_tokenizer is not None:
        losses += _find_new_misfits(weights, files, edited.config)
    for loss in losses:
        accepted.require(loss)
    return edited


def _is_reshaped(weights: WrittenWeights) -> bool:
    """Tell whether the write changes any name or shape."""
    before, after = weights.before, weights.after
    if weights.source_names or len(before) != len(after):
        return True
    olds = before.values() if list(before) == list(after) else map(before.get, after)
    return any(
        old is None or old.shape != new.shape for old, new in zip(olds, after.values(), strict=True)
    )


def _follow_dtype(weights: WrittenWeights, files: ModelFiles) -> dict[str, Any]:
    """Name the dtype that loaders are to build the model in."""
    stated, cast = configs.dtype_in(files.config), weights.cast_dtype
    new = _count_values(weights.after)
    if cast and cast.name in new and cast.name in MODEL_DTYPES:
        return configs.dtype_keys(files.config, cast.name)
    old = _count_values(weights.before)
    old_main, main = (max(sizes, key=sizes.__getitem__, default="") for sizes in (old, new))
    is_stale = stated and stated not in new and not files.is_from_source
    if main in MODEL_DTYPES:
        dtype = main if is_stale or (old and main != old_main) else ""
    elif main not in ("", old_main) and not stated:
        # No model can be built in float8. Loaders widen such weights to the config's dtype.
        dtype = old_main if old_main in MODEL_DTYPES else "float32"
    else:
        dtype = ""
    return configs.dtype_keys(files.config, dtype) if dtype else {}


def _count_values(tensors: Mapping[str, Tensor]) -> Counter[str]:
    """Count the floating values by their dtype."""
    sizes = Counter[str]()
    kinds = Counter(map(attrgetter("dtype.kind", "dtype.name", "shape"), tensors.values()))
    for (kind, name, shape), count in kinds.items():
        if kind == "f":
            sizes[name] += count * prod(shape)
    return sizes


def _follow_file_name(weights: WrittenWeights, config: Mapping[str, Any]) -> dict[str, Any]:
    if "transformers_weights" not in config:
        return {}
    # transformers rejects any other name here, and finds its usual ones without the key.
    can_name = weights.file_name.endswith((".safetensors", ".safetensors.index.json"))
    return {"transformers_weights": weights.file_name if can_name else configs.REMOVED}


def _follow_layers(
    weights: WrittenWeights, files: ModelFiles, sources: Mapping[str, str], asked: Mapping[str, Any]
) -> tuple[dict[str, Any], list[Loss]]:
    """Work out the keys for the layers that stay, and list what no key makes up for."""
    config, sections = files.config, list_sections(files.config)
    lists = find_lists(weights.before)
    lists |= find_stage_lists(sections, lists.values())
    traced = trace_layers(lists.values(), sources)
    followed = follow_layers(sections, lists, traced, weights.before, asked)
    keys = followed.keys | renumber_modules(sections, lists, traced)
    advice = "drop other layers"
    losses = [Loss("mismatch", problem, advice) for problem in followed.problems]
    if not is_model_config(config):
        return keys, losses
    if lost := _list_lost_weights(weights, config, sources, lists, traced):
        problem = f"the model would lack {listing(lost, 3)}, which loaders would fill at random"
        advice = "keep them, or write the weights to a file that lies beside no config"
        if not set(lost).isdisjoint(weights.damaged):
            advice = "their bytes are damaged, so fetch the source again"
        losses.append(Loss("incomplete", problem, advice))
    for path in followed.uncounted if files.is_from_source else ():
        old, new = len(lists[path].layers), len(traced[path])
        if new not in asked.values():
            problem = f"{quoted(path)} would have {new:,} of its {counted(old, 'layer')}"
            advice = f"set the key that gives their number with {option('config')}"
            losses.append(Loss("mismatch", f"{problem}, and no known key counts them", advice))
    return keys, losses


def _list_lost_weights(
    weights: WrittenWeights,
    config: Mapping[str, Any],
    sources: Mapping[str, str],
    lists: Mapping[str, LayerList],
    traced: Mapping[str, Sequence[int]],
) -> list[str]:
    """List the weights that the model needs and that are left out, other than with their layer."""
    before = weights.before
    is_remade = any(
        source not in before or before[source].shape != weights.after[name].shape
        for name, source in sources.items()
    )
    # Where one tensor may now stand for several, only those that a filter took are known to be lost.
    candidates = weights.excluded if is_remade or configs.quantization_method(config) else before
    accounted = {*sources.values(), *weights.ties, *weights.unneeded}
    for path, kept in traced.items():
        layers, shared = list(lists[path].layers.values()), find_shared_tensors(lists[path])
        for position in set(range(len(layers))).difference(kept):
            accounted.update(name for name in layers[position] if not (kept and name in shared))
    missing = [name for name in candidates if name in before and name not in accounted]
    return list_needed(missing, before, weights.after, config)


def list_needed(
    missing: Iterable[str],
    before: Mapping[str, Tensor],
    after: Mapping[str, Tensor],
    config: Mapping[str, Any],
) -> list[str]:
    """Of the tensors that a model had, list the missing ones that loaders cannot do without."""
    lost = [name for name in missing if before[name].dtype.kind == "f"]
    if not re.search("For|Head", str(config.get("architectures"))):  # then it names a bare model
        lost = [name for name in lost if not _TASK_HEAD.match(name)]
    tables = set(find_embeddings(after).values())
    if not is_untied(config):  # then an embedding that stays stands for those of its shape
        lost = [
            name for name in lost if before[name].shape not in tables or LAYER_NUMBER.search(name)
        ]
    return [name for name in lost if not _UNUSED.search(name)]


def _follow_vocabulary(
    weights: WrittenWeights, config: Mapping[str, Any], sources: Mapping[str, str]
) -> dict[str, Any]:
    """Give each `vocab_size` that described an embedding the number of rows that it has now."""
    keys = {}
    for name, (rows, width) in find_embeddings(weights.after).items():
        old = weights.before[sources[name]].shape if sources[name] in weights.before else ()
        if old[1:] == (width,) and old[0] != rows:
            for path, section in list_sections(config).items():
                if section.get("vocab_size") == old[0]:
                    keys[f"{path}vocab_size"] = rows
    return keys


def _follow_ties(weights: WrittenWeights, config: Mapping[str, Any]) -> dict[str, Any]:
    """Tie the output layer to the embedding, if only one of the two is written for that reason."""
    if config.get("is_encoder_decoder") or not any(map(_ties_head, weights.ties.items())):
        return {}  # T5 also reads the key to scale its logits
    holders = {"": config}
    if isinstance(text := config.get("text_config"), dict):
        holders["text_config."] = text
    stated = {path + TIE: holder[TIE] for path, holder in holders.items() if TIE in holder}
    # Llama and its kind do not tie unless they are told to.
    is_llama = "model.embed_tokens.weight" in weights.ties.values() and not stated
    return {TIE: True} if is_llama else {key: True for key, value in stated.items() if not value}


def _ties_head(pair: tuple[str, str]) -> bool:
    return sum(map(is_embedding, pair)) == 1 and not any(map(LAYER_NUMBER.search, pair))


def _find_lost_ties(weights: WrittenWeights, config: Mapping[str, Any]) -> list[Loss]:
    """Find the tied names that this write drops, and that no loader would tie again."""
    lost = []
    for alias, stored in weights.ties.items():
        is_ours = alias in weights.before or not weights.before
        if "model_type" not in config:
            is_tied = False
        elif _ties_head((alias, stored)):
            is_tied = not is_untied(config)
        else:  # transformers ties modules that are named for it, and a head's bias
            is_tied = not LAYER_NUMBER.search(alias) or bool(_TIED_IN_CODE.search(alias))
        if is_ours and not is_tied:
            lost.append(alias)
    if not lost:
        return []
    problem = f"the config does not tie {listing(lost, 3)}, which loaders would then fill at random"
    return [Loss("incomplete", problem, f"write them with {option('tied', 'copy')}")]


def _find_new_misfits(
    weights: WrittenWeights, files: ModelFiles, config: Mapping[str, Any]
) -> list[Loss]:
    before, after, tokenizer = weights.before, weights.after, files.tokenizer
    is_same = files.is_from_source and before and find_embeddings(before) == find_embeddings(after)
    if is_same and files.old_tokenizer is None:
        tokenizer = {}  # which spares reading it
    misfits = find_misfits(config, after, tokenizer)
    if misfits and files.is_from_source and before:
        old = tokenizer if files.old_tokenizer is None else files.old_tokenizer
        known = {misfit.subject for misfit in find_misfits(files.config, before, old)}
        misfits = [misfit for misfit in misfits if misfit.subject not in known]
    usual = "" if files.is_from_source else "choose a folder that holds no other model's files"
    return [Loss(misfit.kind, misfit.problem, misfit.advice or usual) for misfit in misfits]
