"""Opens a model with all its listed parts as one checkpoint, for the commands that check it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ptfile.checkpoint import Checkpoint
from ptfile.errors import CorruptError, Error, UnsupportedError
from ptfile.formats import members, sniffing
from ptfile.formats.contract import Contents, parent_of
from ptfile.formats.file_opener import several
from ptfile.formats.members import Member
from ptfile.formats.opener import Opener
from ptfile.formats.survey import FolderSurvey, sharded_model
from ptfile.models.folders import (
    CONFIG,
    components,
    find_parts_folder,
    folder_of,
    stem_of,
    weights_of,
    within,
)
from ptfile.models.indexes import require_loadable
from ptfile.models.parts import Parts, list_parts
from ptfile.sources.folders import Folder
from ptfile.tensors.base import Tensor
from ptfile.text import listing
from ptfile.trees.children import label_of
from ptfile.trees.names import Names
from ptfile.trees.surprises import placeholders


class WholeModelOpener(Opener):
    """Reads every part of a diffusers pipeline or a sentence-transformers model.

    Where several parts have weights, a name begins with its part and a slash.
    """

    def _read_folder(self, folder: Folder) -> Contents:
        if self.member is not None:
            return super()._read_folder(folder)
        home = find_parts_folder(folder)
        parts = list_parts(home, self, picks_variant=not self.is_thorough) if home else None
        if self.is_thorough:
            return self._read_everything(folder, parts)
        return (parts and self._read_parts(parts)) or super()._read_folder(folder)

    def _read_everything(self, folder: Folder, parts: Parts | None) -> Contents:
        """Read all that a listing shows and the parts that it hides, and note what is missing."""
        for error in parts.find_lost(self) if parts else ():
            self.damaged(error)
        for home in map(parts.folder.subfolder, parts.weights) if parts else [folder]:
            try:
                require_loadable(home, home.files())
            except Error as error:
                self.damaged(error)
        if not (unlisted := parts.find_unlisted() if parts else []):
            return super()._read_folder(folder)
        found = {}
        for part in ["", *unlisted] if _has_weights(folder.files()) else unlisted:
            try:
                found[part or "."] = super()._read_folder(folder.subfolder(part))
            except Error as error:
                self.damaged(error)
        return several(found)

    def _read_parts(self, parts: Parts) -> Contents | None:
        """Join the parts. None if there are no weights but the root's."""
        read: dict[str, Contents] = {}
        own: set[str] = set()
        if not (names := _list_parts_with_weights(parts)) or names == [""]:
            return None
        for part in names:
            folder = parts.folder.subfolder(part)
            if name := parts.weights.get(part):
                read[part] = self._read_member(folder, Member(name))
                shards = [parent_of(name) + shard for shard in read[part].shards]
                own.update(within(part, file) for file in (name, *shards))
            else:
                contents = super()._read_folder(folder)
                read[part] = contents._replace(passed_over=())
                own.update(within(part, n) for n in folder.files() if n not in contents.passed_over)
        beside = self._weights_beside(parts.folder, Member(min(own)))
        is_alone = len({*read, *parts.find_weightless(self)}) == 1
        whole = read[names[0]] if is_alone else self._join(read)
        return whole._replace(passed_over=[name for name in beside if name not in own])

    def _join(self, read: Mapping[str, Contents]) -> Contents:
        tree: dict[str, Any] = {}
        metadata: dict[str, Any] = {}
        for part, contents in read.items():
            entries = contents.tree
            if not isinstance(entries, dict):
                entries = Names(entries, self.budget(), all_tensors=True).tensors
            tree |= {within(part, label_of(key)): value for key, value in entries.items()}
            metadata |= {within(part, k): v for k, v in contents.metadata.items() if k != "format"}
        return Contents("huggingface", tree, metadata).including(*read.values())


def _list_parts_with_weights(parts: Parts) -> list[str]:
    """List the parts with weights under any name. Only a subfolder is a part's alone."""
    return [
        part
        for part in parts.listed
        if part in parts.weights or (part and _has_weights(parts.folder.subfolder(part).files()))
    ]


def _has_weights(names: Iterable[str]) -> bool:
    """Whether any of these files is named as weights are."""
    return any(
        sniffing.by_name(name) in ("weights", "foreign") or stem_of(name.rpartition("/")[2])
        for name in names
        if not (members.is_litter(name) or sniffing.is_training_state(name))
    )


def open_models(checkpoint: Checkpoint) -> Iterator[tuple[Folder, Checkpoint]]:
    """Open each model in a source on its own, with its folder: its parts and subfolders too.

    A model that does not open is passed over, since reading the source has shown why.
    """
    if (model := folder_of(checkpoint)) is None:
        return
    root, opener = model.folder, checkpoint._opener.apart()
    if opener.member is None and root.is_archive:
        root = root.outermost()[0]
    elif opener.member is None and not checkpoint._is_one_file():
        root = checkpoint._folder() or root
    elif model.weights:
        if stem_of(model.weights) not in ("", "adapter_model") and "-of-" not in model.weights:
            yield root, checkpoint
        return
    homes = ["", *(parent_of(name).rstrip("/") for name in root.files() if name.endswith(CONFIG))]
    with suppress(CorruptError):
        homes += components(root, opener)  # which may be links, or on a server that lists nothing
    for folder in map(root.subfolder, dict.fromkeys(homes)):
        try:
            if folder.has(CONFIG) and (weights := _find_weights(folder, opener)):
                contents = opener._read_member(folder, weights)
                own = Checkpoint(contents, opener, folder.name, None, False)
                own._within = folder
                yield folder, own
        except Error as error:
            if isinstance(error, OSError):  # a network's fault may not have shown before
                raise


def _find_weights(folder: Folder, opener: Opener) -> Member | None:
    """Find a model's weights: those that loaders take, or else its shards or its ranks' files."""
    if name := weights_of(folder, picks_variant=False):
        return Member(name)
    if not any("-of-" in name for name in folder.top_files()):
        return None
    return sharded_model(FolderSurvey(folder, opener).choices(named=False, thorough=False).values())


def refuse_placeholders(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> None:
    """Refuse to vouch for a ZeRO stage 3 model file, which is the same whatever the weights are."""
    if found := placeholders(checkpoint._contents.tree, tensors):
        raise UnsupportedError(
            f"{listing(found)} are only the empty placeholders of a DeepSpeed ZeRO stage 3 run",
            advice="give its global_step folder, which has the real weights",
            file=checkpoint._file,
        )
