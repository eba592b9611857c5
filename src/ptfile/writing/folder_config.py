"""Works out the config that describes the weights which are about to be written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ptfile.dtypes import DType
from ptfile.losses import Accepted
from ptfile.models import config as configs
from ptfile.models.config import MODEL_DTYPES, Edited
from ptfile.sources.records import Record
from ptfile.tensors.base import Tensor


class WrittenWeights(NamedTuple):
    """The weights of one model or part, as they were and as they are going to be."""

    before: Mapping[str, Tensor]  # the source's; empty for a tree that is saved
    after: Mapping[str, Tensor]  # without the tied names that are dropped
    source_names: Mapping[str, str]  # for each of `after` that has another name in `before`
    ties: Mapping[str, str]  # each name that is not written, and the one that stands for it
    config_changes: Mapping[str, Any]  # the keys that an edit knows to change
    cast_dtype: DType | None
    file_name: str  # by which a loader finds them


class ModelFiles(NamedTuple):
    """The config and the tokenizer that are going to lie beside the weights."""

    config: Mapping[str, Any]
    tokenizer: Mapping[str, Record]  # by file name, such as tokenizer.json
    is_from_source: bool  # whether both came with `before`, so that their own misfits are not ours


def plan_config(
    weights: WrittenWeights, files: ModelFiles, asked: Mapping[str, Any], accepted: Accepted
) -> Edited:
    """Make the config follow the weights, then set the keys that were asked for."""
    config, cast = files.config, weights.cast_dtype
    is_cast = cast and any(tensor.dtype is cast for tensor in weights.after.values())
    wanted: dict[str, Any] = {}
    if cast and is_cast and cast.name in MODEL_DTYPES:
        wanted |= configs.dtype_keys(config, cast.name)
    if "transformers_weights" in config:
        wanted["transformers_weights"] = weights.file_name
    return configs.edited(config, {**wanted, **weights.config_changes, **asked})
