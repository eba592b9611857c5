"""A diffusers or sentence-transformers folder, as the checkpoints and side files that it holds."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.errors import CorruptError, Error, UnsupportedError
from ptfile.formats import sniffing
from ptfile.formats.contract import parent_of
from ptfile.formats.loader_choice import choose_weights
from ptfile.formats.members import Member
from ptfile.formats.opener import Opener
from ptfile.losses import Loss
from ptfile.models import side_files
from ptfile.models.folders import (
    CONFIG,
    PIPELINE,
    components,
    config_has,
    folder_with_parts,
    weights_of,
    within,
)
from ptfile.models.indexes import list_lost_indexes
from ptfile.models.loader_files import is_cut_short
from ptfile.models.side_files import SideFiles
from ptfile.sources.folders import Folder
from ptfile.text import listing, quoted
from ptfile.trees.selection import Key

# In sentence-transformers, a module such as Pooling has a config and needs no weights.
_WITH_WEIGHTS = ("model_type", "in_features")
# Of a part whose whole subfolder is missing, only the name tells whether it had weights.
_PIPELINE_HELPER = r"tokenizer|scheduler|processor|extractor|guider|watermark"
_MODULE_WITH_WEIGHTS = r"Transformer|Dense|Embedding|LayerNorm|LSTM|CNN"
_PART_CONFIGS = (
    CONFIG, "scheduler_config.json", "preprocessor_config.json", "tokenizer_config.json",
)  # fmt: skip


class Parts(NamedTuple):
    folder: Folder
    weights: dict[str, str]  # for each subfolder that has any, the file that leads to them
    listed: list[str]  # also the subfolders without weights

    def open(self, part: str, opener: Opener, file: str, key: Key, all_tensors: bool) -> Checkpoint:
        """It is closed with the holdings of `opener`, which found the folder."""
        own, folder = opener.apart(), self.folder.subfolder(part)
        file = within(file.rstrip("/"), part)
        try:
            contents = own._read_member(folder, Member(self.weights[part]))
        except Error as error:
            raise error._at(file=file) from None
        checkpoint = Checkpoint(contents, own, file, key, all_tensors)
        checkpoint._within = folder
        checkpoint._warn_of_surprises()
        return checkpoint

    def side_files(self, opener: Opener, copy: Sequence[str]) -> SideFiles:
        """Find the files that go with the parts. A listed part without weights is a loss."""
        folder, entries = self.folder, [within(part, name) for part, name in self.weights.items()]
        found = side_files.find_side_files(folder, self.listed, opener, copy)
        found = side_files.without_own_weights(found, entries)
        for part in self.listed:
            unread = [name for name in found.other_weights() if parent_of(name) == f"{part}/"]
            if unread and part not in self.weights:
                if list_lost_indexes(self.folder.subfolder(part).files()):
                    advice = f"fetch it too, or convert {quoted(part)} by its path"
                    raise UnsupportedError(
                        self._describe_weightless(part), advice=advice, file=folder.name
                    )
                raise UnsupportedError(
                    f"its part {quoted(part)} has no weights under a name that loaders know, only "
                    f"{listing(unread)}; convert each part by its path",
                    file=folder.name,
                )
        problems = [self._describe_weightless(part) for part in self.find_weightless(opener)]
        problems += self._describe_missing_configs(opener)
        lost = [Loss("incomplete", f"{folder.name}: {problem}") for problem in problems]
        return found._replace(losses=[*found.losses, *lost])

    def find_weightless(self, opener: Opener) -> list[str]:
        """Find the listed parts that call for weights which are not there."""
        return [p for p in self.listed if p not in self.weights and self._needs_weights(p, opener)]

    def find_lost(self, opener: Opener) -> list[CorruptError]:
        """Make an error of each part that lacks a file. One exported, as to ONNX, has its weights."""
        problems = [
            self._describe_weightless(part)
            for part in self.find_weightless(opener)
            if not any(map(_is_export, self.folder.subfolder(part).files()))
        ]
        problems += self._describe_missing_configs(opener)
        advice = "copy or download the model again"
        return [CorruptError(text, advice=advice, file=self.folder.name) for text in problems]

    def _describe_missing_configs(self, opener: Opener) -> Iterator[str]:
        """Tell of the parts that their loader cannot build, as they have no config or a broken one."""
        if not self.folder.files():  # a web server lists nothing
            return
        is_pipeline, weightless = self.folder.has(PIPELINE), self.find_weightless(opener)
        for part in self.listed:
            if part in weightless or not part or not (is_pipeline or "Pooling" in part):
                continue
            folder = self.folder.subfolder(part)
            if not folder.files():
                yield self._describe_weightless(part)
            elif part in self.weights and not folder.has(CONFIG):
                yield f"its part {quoted(part)} has weights, and no {CONFIG}"
            elif name := find_part_config(folder.files()):
                record = folder.record(name)
                if record and is_cut_short(name, record):
                    yield f"{quoted(within(part, name))} is empty or cut short"

    def find_unlisted(self) -> list[str]:
        """Find the parts that a listing of the folder does not enter, since they are links."""
        files = set(self.folder.files())
        return [part for part, name in self.weights.items() if within(part, name) not in files]

    def _needs_weights(self, part: str, opener: Opener) -> bool:
        folder, is_pipeline = self.folder.subfolder(part), self.folder.has(PIPELINE)
        if folder.has(CONFIG):
            return is_pipeline or config_has(folder, _WITH_WEIGHTS, opener)
        if folder.files() or not self.folder.files():  # a web server lists nothing
            return False
        if is_pipeline:
            return not re.search(_PIPELINE_HELPER, part)
        return bool(re.search(_MODULE_WITH_WEIGHTS, part))

    def _describe_weightless(self, part: str) -> str:
        if index := next(iter(list_lost_indexes(self.folder.subfolder(part).files())), ""):
            return f"its part {quoted(part or '.')} has shards, and their index {quoted(index)} is missing"
        has_config = self.folder.has(within(part, CONFIG))
        state = "has a config, and no weights" if has_config else "is listed, and has no files"
        return f"its part {quoted(part or '.')} {state}"


def find_part_config(names: Collection[str]) -> str:
    """Choose the config among the files of a part, such as a scheduler's or a tokenizer's."""
    return next((name for name in _PART_CONFIGS if name in names), "")


def _is_export(name: str) -> bool:
    return sniffing.by_name(name) == "foreign" or name.endswith("openvino_model.bin")


def parts_of(location: object, opener: Opener) -> Parts | None:
    """Find the parts of a source. None for a source that is one checkpoint."""
    folder = folder_with_parts(location, opener)
    parts = folder and list_parts(folder, opener)
    return parts if parts and parts.weights else None


def list_parts(folder: Folder, opener: Opener, *, picks_variant: bool = True) -> Parts | None:
    """Read a folder's list of parts, and find their weights. None if it is another program's."""
    try:
        listed = components(folder, opener)
    except CorruptError:
        if folder.has(PIPELINE) and not choose_weights(folder):
            raise
        return None
    found = {p: weights_of(folder.subfolder(p), picks_variant=picks_variant) for p in listed}
    return Parts(folder, {part: name for part, name in found.items() if name}, listed)
