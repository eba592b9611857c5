"""Makes a target folder one model: its weights, its config and its tokenizer, and no older ones."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from ptfile.errors import CorruptError, Error, UsageError
from ptfile.formats.opener import Opener
from ptfile.formats.table import OWN_WEIGHTS
from ptfile.limits import Limits
from ptfile.losses import Loss
from ptfile.models import config as configs
from ptfile.models.folders import ADAPTER_CONFIG, CONFIG, MODULES, PIPELINE, stem_of, within
from ptfile.models.loader_files import TEMPLATES, find_group
from ptfile.models.parts import find_part_config
from ptfile.models.side_files import SideFiles
from ptfile.models.trained_files import GENERATION
from ptfile.reports import Change
from ptfile.sources.locations import child, display_name, is_url, local_path
from ptfile.sources.locks import lock_folder
from ptfile.sources.output import resolve_target
from ptfile.sources.records import Record
from ptfile.tensors.base import Tensor
from ptfile.text import listing, quoted
from ptfile.wording import option
from ptfile.writing import commit, old_weights
from ptfile.writing.adapter_config import plan_adapter_config
from ptfile.writing.commit import File
from ptfile.writing.folder_config import ModelFiles, WrittenWeights, plan_config
from ptfile.writing.kept_config import compare_with_old_weights
from ptfile.writing.side_copies import SideCopies
from ptfile.writing.target import WriteOptions
from ptfile.writing.trained_model import plan_trained_model

_ADAPTER, _DIFFUSION = "adapter_model", "diffusion_pytorch_model"
_OPEN_CLIP = "open_clip_model.safetensors"  # the only one of OWN_WEIGHTS that has an older form
_PEFT_NAME = re.compile(r"base_model\.|prompt_embeddings$|.*\.lora_[AB]\b")


class ModelFolderWriter:
    """Plans a target folder part by part, and then writes it.

    Unless this is a dry run, it holds the folder's lock until `held` is closed, so that what it has
    found there stays true. `inputs` are the files that the call reads. Where `force` is implied,
    as in `save`, it covers the old weights alone.
    """

    def __init__(
        self,
        options: WriteOptions,
        found: SideFiles,
        inputs: Collection[str],
        limits: Limits | None,
        held: ExitStack,
        *,
        is_force_implied: bool = False,
    ) -> None:
        assert options.folder is not None
        self._options, self._folder, self._inputs = options, options.folder, inputs
        self._records, self._left_out = dict(found.records), dict(found.left_out)
        for loss in found.losses:
            options.accepted.require(loss)
        if not (options.dry_run or is_url(self._folder)):
            commit.make_folder(local_path(self._folder), held)
            held.enter_context(lock_folder(local_path(self._folder)))
        self._opener = Opener(None, limits, options.storage_options)
        held.callback(self._opener.open_files.close)
        self._copies = SideCopies(options, self._folder, self._opener)
        self._weights: list[File] = []
        self._edited: dict[str, bytes] = {}
        self._stale: set[str] = set()
        self._config_names: dict[str, str] = {}
        self._transformers_parts: set[str] = set()
        self._is_force_implied = is_force_implied
        self._additions: list[str] = []  # the files that go, and are not the old model's weights

    @property
    def side_files(self) -> Sequence[File]:
        return self._copies.files

    @property
    def changes(self) -> list[Change]:
        return self._copies.changes

    def read_kept_config(self, part: str) -> Mapping[str, Any]:
        """Read the target's own config of a part, if the source has none to replace it."""
        name = within(part, CONFIG)
        if name not in self._records and (record := self._copies.read(name)):
            with suppress(CorruptError):  # `add_part` says so
                return configs.parsed(record, self._opener)
        return {}

    def locate_weights(
        self, part: str, source_name: str, config: Mapping[str, Any], names: Iterable[str]
    ) -> WriteOptions:
        """Choose the place and the name under which a part's loader looks for its weights.

        `config` is the one that will lie beside them, and `names` are the tensors'.
        """
        options, stem = self._options, stem_of(source_name)
        has_config = within(part, CONFIG) in self._records
        adapter_config = within(part, ADAPTER_CONFIG)
        if adapter_config in self._records:
            is_adapter = stem == _ADAPTER or not has_config
        else:
            is_adapter = any(map(_PEFT_NAME.match, names)) and self._copies.has(adapter_config)
        self._config_names[part] = ADAPTER_CONFIG if is_adapter else CONFIG
        if "model_type" in config:
            self._transformers_parts.add(part)
        if adapter_config in self._records and not is_adapter:
            del self._records[adapter_config]
            self._left_out[adapter_config] = "it would make loaders look for an adapter"
        is_own = source_name in OWN_WEIGHTS and not has_config
        # Outside a pipeline, the author's own code may look for the name that the weights have.
        keeps_stem = has_config and stem and (not part or "model_type" in config)
        is_diffusion = stem == _DIFFUSION if keeps_stem else "_diffusers_version" in config
        name = options.capabilities.file_name
        if is_own and name.endswith(".safetensors"):
            name = source_name if source_name.endswith(".safetensors") else _OPEN_CLIP
        elif name.endswith((".safetensors", ".bin")) and (is_adapter or is_diffusion):
            name = (_ADAPTER if is_adapter else _DIFFUSION) + os.path.splitext(name)[1]
        # PEFT reads no shards, and nor do sentence-transformers' own modules, such as Dense.
        is_module = bool(part) and MODULES in self._records and "model_type" not in config
        return options._replace(
            folder=child(self._folder, part) if part else self._folder,
            capabilities=options.capabilities._replace(file_name=name),
            shard_bytes=0 if is_adapter or is_own or is_module else options.shard_bytes,
        )

    def add_part(
        self,
        part: str,
        located: WriteOptions,
        files: Sequence[File],
        weights: WrittenWeights,
        asked: Mapping[str, Any],
    ) -> None:
        """Take the planned weights of a part, clear the way for them, and work out their config."""
        self._weights += files
        if weights.is_dequantized:
            self._remove_quantizer(part)
        self._refuse_link_to_input(str(located.folder))
        old = self._records
        if weights.trained_files:
            keys = self._take_trained_files(weights.trained_files)
            weights = weights._replace(config_changes={**keys, **weights.config_changes})
        own, theirs = self._replace_loader_files(part)
        self._clear_old_weights(part, located, files)
        beside = self._read_tokenizer(part, own, theirs)
        if "tokenizer" in map(find_group, weights.trained_files):
            beside = beside._replace(old_tokenizer=old)
        self._configure(part, weights, asked, beside)
        if self._config_names[part] == CONFIG and not asked:
            kept = self.read_kept_config(part)
            try:
                compare_with_old_weights(weights, kept, located, self._opener.limits)
            except Error as error:
                raise error._at(file=display_name(child(str(located.folder), CONFIG))) from None

    def _remove_quantizer(self, part: str) -> None:
        """Leave out a quantizer's own files, and its entry in Mistral's config."""
        for name in (within(part, name) for name in configs.QUANTIZER_FILES):
            if self._records.pop(name, None):
                self._left_out[name] = "the model is no longer quantized"
        if record := self._records.get(name := within(part, configs.MISTRAL_CONFIG)):
            keys = dict.fromkeys(configs.QUANTIZER_KEYS, configs.REMOVED)
            self._keep_edits(part, name, configs.edited(configs.parsed(record, self._opener), keys))

    def _take_trained_files(self, trained: Mapping[str, Record]) -> dict[str, Any]:
        """Put an adapter's side files in the place of the source's, and give the config's keys."""
        model = plan_trained_model(self._records, trained, self._opener)
        superseded = [name for name in self._records if name not in model.records]
        self._left_out |= dict.fromkeys(superseded, "the adapter's files replace it")
        self._records = model.records
        for name in trained:
            self._left_out.pop(name, None)
            self.changes.append(Change("replaced", name, "taken from the adapter"))
        if model.generation:
            self._keep_edits("", GENERATION, model.generation)
        return model.config_changes

    def _refuse_link_to_input(self, folder: str) -> None:
        """Refuse a folder that is a link to a model which is being read."""
        place, real = os.path.abspath(folder), os.path.realpath(folder)
        if not os.path.islink(place):
            return
        for name in self._inputs:
            around, file_name = os.path.split(os.path.abspath(name))
            if stem_of(file_name) and around != place and os.path.realpath(around) == real:
                problem = f"it leads through a link to {quoted(around)}, which is being read"
                raise UsageError(problem, advice="choose another target", file=folder)

    def _replace_loader_files(self, part: str) -> tuple[dict[str, Record], list[str]]:
        """Let the source's config, tokenizer and processor each replace all of the target's.

        Return the source's files of the part, and the names of the target's.
        """
        prefix = f"{part}/" if part else ""
        own = {n.removeprefix(prefix): r for n, r in self._records.items() if n.startswith(prefix)}
        theirs = self._copies.list_loader_files(part)
        brought = {"config"} if CONFIG in own or PIPELINE in own else set()
        brought.update({"tokenizer", "processor"}.intersection(map(find_group, own)))
        if "tokenizer" in brought:
            brought.add("template")
        if self._config_names.get(part) == CONFIG:
            brought.add("adapter")
        stale = [name for name in theirs if find_group(name) in brought]
        if part in self._config_names and PIPELINE in theirs and CONFIG not in theirs:
            raise UsageError(
                f"it holds a pipeline ({PIPELINE}), whose loader would not read the new weights",
                advice="give the subfolder of the part to replace, or another folder",
                file=display_name(child(self._folder, part) if part else self._folder),
            )
        self._stale.update(within(part, name) for name in stale)
        return own, theirs

    def _read_tokenizer(
        self, part: str, own: Mapping[str, Record], theirs: Iterable[str]
    ) -> ModelFiles:
        """Open the files of the source's tokenizer, or else those of the target's."""
        is_brought = "tokenizer" in map(find_group, own)
        tokenizer = {
            name: record
            for name in (own if is_brought else theirs)
            if find_group(name) == "tokenizer"
            if (record := own.get(name) or self._copies.read(within(part, name)))
        }
        return ModelFiles({}, tokenizer, is_brought or not tokenizer)

    def _clear_old_weights(self, part: str, located: WriteOptions, files: Sequence[File]) -> None:
        """Refuse a folder that holds another model, or with `force` plan to remove its weights."""
        folder, file_name = str(located.folder), located.capabilities.file_name
        present = old_weights.files_in(folder, located.storage_options)
        rivals = old_weights.find_rivals(folder, present, file_name, located.storage_options)
        additions = old_weights.find_additions(
            present, file_name, has_model_type=part in self._transformers_parts
        )
        self._additions += [within(part, name) for name in additions if name not in rivals]
        rivals = sorted({*rivals, *additions})
        others = [n for n in old_weights.find_other_models(present, file_name) if n not in rivals]
        if not (located.force or located.replaces_weights):
            for file in files:
                commit.refuse_existing(file.target, located.storage_options)
            read = {os.path.abspath(name) for name in self._inputs}
            if held := rivals or [
                n for n in others if os.path.abspath(child(folder, n)) not in read
            ]:
                raise UsageError(
                    f"it holds another model ({listing(held, 3)})",
                    advice=f"choose another folder, or pass {option('force', True)} to replace it",
                    file=display_name(folder),
                )
        written = {os.path.basename(display_name(file.target)) for file in files}
        for name in rivals:
            if name not in written:
                self._copies.remove(within(part, name), "old weights that loaders would read")
        for name in others:
            self._copies.report(within(part, name), "kept: loaders prefer the new weights", "kept")

    def _configure(
        self, part: str, weights: WrittenWeights, asked: Mapping[str, Any], files: ModelFiles
    ) -> None:
        """Bring a part's config up to date. It is the source's, or else the target's own."""
        name = within(part, self._config_names[part])
        record = self._records.get(name) or (
            None if name in self._stale else self._copies.read(name)
        )
        if record is None and asked:
            raise UsageError(
                f"{option('config')} has no {name} to edit: the source is no model folder that has "
                "one, and the target has none"
            )
        try:
            config = configs.parsed(record, self._opener) if record else {}
        except CorruptError:
            # The source's is copied as it is, if nothing that it could describe has changed.
            if (
                asked
                or name not in self._records
                or _describe(weights.before) != _describe(weights.after)
            ):
                raise
            return
        is_from_source = files.is_from_source and (record is None or name in self._records)
        files = files._replace(config=config, is_from_source=is_from_source)
        try:
            if self._config_names[part] == ADAPTER_CONFIG:
                edited = plan_adapter_config(weights, config, asked, self._options.accepted)
            else:
                edited = plan_config(weights, files, asked, self._options.accepted)
        except Error as error:
            raise error._at(file=display_name(child(self._folder, name))) from None
        for key, detail in weights.unknown_keys.items():
            if edited.config.get(key) is None:
                self.changes.append(Change("config", within(part, key), detail, "needed"))
        if record:
            self._keep_edits(part, name, edited)

    def configure_weightless(self, part: str, asked: Mapping[str, Any]) -> None:
        """Set keys in the config of a part that has no weights, such as a scheduler."""
        own = [n.removeprefix(f"{part}/") for n in self._records if n.startswith(f"{part}/")]
        if not (found := find_part_config(own)):
            raise UsageError(f"{option('config')} has no config to edit in {quoted(part)}")
        name = within(part, found)
        config = configs.parsed(self._records[name], self._opener)
        configs.refuse_misspelt_keys(config, asked, self._options.accepted)
        self._keep_edits(part, name, configs.edited(config, asked))

    def _keep_edits(self, part: str, name: str, edited: configs.Edited) -> None:
        if edited.changes:
            self._edited[name] = edited.text()
            self.changes.extend(replace(c, name=within(part, c.name)) for c in edited.changes)

    def write(self) -> None:
        """Plan the side files, now that every part is added, and unless this is a dry run write all."""
        options, copies = self._options, self._copies
        for part in {"", *map(posixpath.dirname, self._records)} - self._config_names.keys():
            if not part.endswith(TEMPLATES):  # a part without weights, such as a tokenizer
                self._replace_loader_files(part)
        if self._is_force_implied and (extra := sorted({*self._additions, *self._stale})):
            problem = f"loaders would read {listing(extra, 5)} too, which would have to be deleted"
            loss = Loss("overwrite", problem, "choose another folder")
            options.accepted.require(loss, file=display_name(self._folder))
        copies.plan(self._records, self._edited, self._stale)
        for name, why in self._left_out.items():
            copies.report(name, f"left out: {why}", "left out")
        files = [*copies.files, *self._weights]
        paths = [] if is_url(self._folder) else [local_path(str(file.target)) for file in files]
        real = {path: resolve_target(path, through_link=False) for path in paths}
        commit.protect_inputs(real, copies.removing, files, self._inputs)
        if not options.dry_run:
            options = options._replace(force=options.force or options.replaces_weights)
            commit.write_files(files, options, copies.replacing, copies.removing)


def _describe(tensors: Mapping[str, Tensor]) -> dict[str, object]:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
