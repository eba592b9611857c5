"""What makes a folder of weights a model folder: their name, their config and the side files."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ptfile.checkpoint import Checkpoint
from ptfile.dtypes import DType
from ptfile.errors import CorruptError, Error, UsageError, warn
from ptfile.formats.opener import Opener
from ptfile.models import config as model_config
from ptfile.models import side_files
from ptfile.models.config import DTYPE_KEYS, MODEL_DTYPES, Edited, dtype_in
from ptfile.models.folders import (
    ADAPTER_CONFIG,
    CONFIG,
    MODULES,
    folder_of,
    stem_of,
    usual_weights,
    within,
)
from ptfile.models.side_files import SideFiles
from ptfile.sources.locations import child, display_name
from ptfile.text import listing, quoted
from ptfile.wording import option
from ptfile.writing.side_copies import Copies
from ptfile.writing.target import WriteOptions

_ADAPTER, _DIFFUSION = "adapter_model", "diffusion_pytorch_model"
MOST_KEYS = 20


class ModelFolderWriter:
    """The files of a target folder that are no weights. For any other target it has none."""

    def __init__(
        self,
        request: WriteOptions,
        found: SideFiles,
        source: Opener,
        target: Opener,
        passed_over: Sequence[str],
        *,
        has_parts: bool,
    ) -> None:
        self._request, self._found, self._source, self._target = request, found, source, target
        self.passed_over = passed_over  # the weights in the source that were not read
        self._has_modules = has_parts and MODULES in found.records
        self._copies = Copies(request.folder or "", target, request.own_copies)
        self._edited: dict[str, bytes] = {}
        self._fits: dict[str, bool] = {}
        self._config_names: dict[str, str] = {}

    def request_for(self, part: str, weights: str, config: Mapping[str, Any]) -> WriteOptions:
        """With the place and the name under which the part's loader looks for its weights."""
        request, records = self._request, self._found.records
        if request.folder is None:
            return request
        stem, adapter_config = stem_of(weights), within(part, ADAPTER_CONFIG)
        has_config = within(part, CONFIG) in records
        is_adapter = adapter_config in records and (stem == _ADAPTER or not has_config)
        if is_adapter:
            stem, self._config_names[part] = _ADAPTER, ADAPTER_CONFIG
        elif has_config and (stem == _DIFFUSION or (not stem and "_diffusers_version" in config)):
            stem = _DIFFUSION
        else:
            stem = ""
        if not is_adapter and adapter_config in records:
            del records[adapter_config]
            self._found.left_out[adapter_config] = "it would make loaders look for an adapter"
        folder = child(request.folder, part) if part else request.folder
        if not is_adapter and self._copies.stays(adapter_config):
            warn(
                f"{display_name(folder)}: it holds {ADAPTER_CONFIG}, so loaders will apply that "
                "adapter on top of the new weights; remove it, or choose another folder"
            )
        request = request._replace(folder=folder)
        suffix = request.capabilities.file_name.rpartition(".")[2]
        if stem and suffix in ("safetensors", "bin"):
            request = request._replace(
                capabilities=request.capabilities._replace(file_name=f"{stem}.{suffix}")
            )
        if request.shard_bytes and is_adapter:
            warn(f"{display_name(folder)}: an adapter is one file, since PEFT reads no shards")
        # sentence-transformers' own modules, such as Dense, read none either.
        if is_adapter or (self._has_modules and "model_type" not in config):
            request = request._replace(shard_bytes=0)
        return request

    def configure(
        self,
        part: str,
        source: Mapping[str, Any],
        needed: Mapping[str, Any],
        asked: Mapping[str, Any],
        dtypes: Collection[str],
        cast: DType | None,
        entry: str,
    ) -> Mapping[str, Any]:
        """Set the keys that the tensors need and those asked for. Returns the config to be.

        `dtypes` are those of the written tensors, and `entry` is the file that leads to them.
        """
        name = within(part, self._config_names.get(part, CONFIG))
        target = display_name(self._request.target)
        dtype = (
            cast.name if cast and cast.name in dtypes and not name.endswith(ADAPTER_CONFIG) else ""
        )
        original = self._found.records.get(name)
        is_kept = self._request.folder is not None and self._copies.stays(name)
        record = self._copies.record(name) if is_kept else original
        if record is None:
            if asked:
                raise UsageError(
                    f"{option('config')} has no {name} to edit: the source is no model folder "
                    "that has one, and the target has none"
                )
            if needed:
                told = listing([f"{key}={value}" for key, value in needed.items()], 20)
                warn(f"{target}: no {CONFIG} is written; the model's own must have {told}")
            return source
        try:
            config = model_config.parsed(record, self._target if is_kept else self._source)
        except Error:
            if needed or asked or dtype in MODEL_DTYPES:
                raise
            return {}
        keys = {**needed, **asked}
        model_config.warn_of_slips(config, asked, target)
        result = _updated(config, dtype, entry, keys)
        if result.changes:
            self._edited[name] = result.text()
            self._copies.changes += [replace(c, name=within(part, c.name)) for c in result.changes]
        if is_kept and original:
            with suppress(CorruptError, UsageError):  # then their bytes are compared
                fresh = _updated(model_config.parsed(original, self._source), dtype, entry, keys)
                self._compare(name, result.config, fresh.config)
        stated = dtype_in(result.config)
        is_stale = stated not in dtypes and (dtype or stated != dtype_in(source))
        if stated and dtypes and is_stale and asked.keys().isdisjoint(DTYPE_KEYS):
            why = f"no model can be built in {dtype}" if dtype else "it is the target's own"
            warn(f"{target}: {name} still says {quoted(stated)}, unlike the weights, as {why}")
        return result.config

    def _compare(self, name: str, kept: Mapping[str, Any], fresh: Mapping[str, Any]) -> None:
        differences = model_config.differences(kept, fresh)
        self._fits[name] = not differences
        if len(differences) > MOST_KEYS:
            differences[MOST_KEYS:] = [f"and {len(differences) - MOST_KEYS:,} more"]
        if differences:
            warn(
                f"{display_name(self._request.target)}: it keeps its own {name}, which may not fit "
                f"the new weights ({'; '.join(differences)}); remove it to have the source's"
            )

    def warn_of_stray_config(self, file: str, config: Mapping[str, Any]) -> None:
        """A config beside a file of another name may be this model's, or any other's."""
        if self._request.folder is None or self._found.records or self._found.left_out:
            return
        if "model_type" in config and not self._copies.stays(CONFIG):
            warn(
                f"{file}: the {CONFIG} beside it is not copied, since the file is not named as a "
                "model folder's weights are; if it is this model's, copy it to the target"
            )

    def copies(self) -> Copies:
        """Once, when every part is configured."""
        self._copies.plan(self._found, self._edited, self._fits)
        return self._copies


def _updated(config: Mapping[str, Any], dtype: str, entry: str, keys: Mapping[str, Any]) -> Edited:
    wanted = model_config.dtype_keys(config, dtype) if dtype in MODEL_DTYPES else {}
    if "transformers_weights" in config:
        wanted["transformers_weights"] = entry
    return model_config.edited(config, {**wanted, **keys})


def side_files_of(checkpoint: Checkpoint, copy: Sequence[str]) -> tuple[SideFiles, str]:
    """With the name of the file by which its weights were found, if that is known."""
    model = folder_of(checkpoint)
    read = {record.source.name for record in checkpoint._contents.storages}
    found = side_files.find_beside(model, checkpoint._opener, copy, read)
    if model is None:
        return found, ""
    weights = model.weights or usual_weights(model.folder)
    if not weights:
        unread = checkpoint._contents.passed_over
        return side_files.without_own_weights(
            found, [n for n in found.other_weights() if "/" not in n and n not in unread]
        ), ""
    return side_files.without_own_weights(found, [weights]), weights
