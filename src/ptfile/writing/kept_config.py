"""Checks that a config which is in the target already describes the weights that come to lie by it."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ptfile.errors import Error
from ptfile.limits import Limits
from ptfile.losses import Accepted, Loss
from ptfile.models import config as configs
from ptfile.models.consistency import find_misfits, is_model_config
from ptfile.models.folders import CONFIG, stem_of
from ptfile.models.layer_counts import list_sections
from ptfile.opening.inputs import opened
from ptfile.sources.locations import child, display_name
from ptfile.tensors.base import Tensor
from ptfile.text import listing, quoted
from ptfile.trees.quantizers import may_be_codes
from ptfile.writing import old_weights
from ptfile.writing.folder_config import ModelFiles, WrittenWeights, list_needed, plan_config
from ptfile.writing.target import WriteOptions

_ELSEWHERE = "choose a folder that holds no other model's files"


def compare_with_old_weights(
    weights: WrittenWeights, config: Mapping[str, Any], folder: WriteOptions, limits: Limits
) -> None:
    """Refuse weights that differ in kind from those which a folder's own config described."""
    if not is_model_config(config):
        return
    _refuse_dense_weights(weights, config, folder.accepted)
    losses: list[Loss] = []
    with (
        suppress(Error, OSError),  # then it has no weights to learn from
        opened(
            str(folder.folder),
            limits=limits,
            storage_options=folder.storage_options,
            is_expected=lambda _: True,
        ) as old,
    ):
        if not find_misfits(config, old, {}):  # else it was edited for the new weights
            losses += _find_differences(old._tensors, weights, config)
    for loss in losses:
        folder.accepted.require(loss)


def _refuse_dense_weights(
    weights: WrittenWeights, config: Mapping[str, Any], accepted: Accepted, file: str = ""
) -> None:
    """Refuse weights without codes under a config that names a quantizer."""
    quantizer = configs.quantization_method(config)
    if quantizer and not any(map(may_be_codes, weights.after.values())):
        problem = f"{CONFIG} names the quantizer {quoted(quantizer)}, and the new weights are dense"
        accepted.require(Loss("mismatch", problem, _ELSEWHERE), file=file)


def _find_differences(
    old: Mapping[str, Tensor], weights: WrittenWeights, config: Mapping[str, Any]
) -> Iterator[Loss]:
    new = weights.after
    sections = list_sections(config).values()
    sizes = {value for section in sections for value in section.values() if type(value) is int}
    for name in filter(old.__contains__, new):
        was, now = old[name].shape, new[name].shape
        if any(a in sizes and b not in sizes for a, b in zip(was, now, strict=False) if a != b):
            problem = f"it describes {quoted(name)} as {list(was)}, and the new one is {list(now)}"
            yield Loss("mismatch", problem, _ELSEWHERE)
            return
    # A bare model and one with a head differ in the first step of their names.
    old_names = {*old, *(name.partition(".")[2] for name in old)}
    if not any(name in old_names or name.partition(".")[2] in old_names for name in new):
        problem = f"it describes a model that has none of the new names ({listing(list(new), 3)})"
        yield Loss("mismatch", problem, _ELSEWHERE)
    elif all(name in old for name in new):
        missing = [name for name in old if name not in new and name not in weights.ties]
        if lost := list_needed(missing, old, new, config):
            problem = f"the model would lack {listing(lost, 3)}, which loaders would fill at random"
            yield Loss("incomplete", problem, _ELSEWHERE)


def check_file_fits(
    target: str,
    weights: WrittenWeights,
    config: Mapping[str, Any],
    options: WriteOptions,
    inputs: Collection[str],
) -> None:
    """Refuse a file of weights that the config, or the other weights, in its folder do not fit."""
    name = os.path.basename(display_name(target))
    folder = os.path.dirname(target) or "."
    present = old_weights.files_in(folder, options.storage_options) if inputs else []
    read = set(map(os.path.abspath, inputs))
    is_source = any(stem_of(n) and os.path.abspath(child(folder, n)) in read for n in present)
    if not is_source:
        _refuse_dense_weights(weights, config, options.accepted, display_name(target))
    edited = plan_config(weights, ModelFiles(config, {}, is_source), {}, options.accepted)
    rivals = set(old_weights.find_rivals(folder, present, name, options.storage_options)) - {name}
    problem = ""
    if keys := [c.name for c in edited.changes if not c.name.endswith(configs.DTYPE_KEYS)]:
        problem = f"the {CONFIG} beside it would not fit it, in {listing(keys)}"
    elif rivals and not is_source and is_model_config(config):
        problem = (
            f"loaders would also read the other weights beside it ({listing(sorted(rivals), 3)})"
        )
    if problem:
        advice = "write the folder, with a final slash, so that it becomes one model"
        options.accepted.require(Loss("mismatch", problem, advice), file=display_name(target))
