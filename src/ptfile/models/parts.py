"""A diffusers or sentence-transformers folder, as the checkpoints and side files that it holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.errors import CorruptError, Error, UnsupportedError
from ptfile.formats.contract import parent_of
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
    usual_weights,
    weights_of,
    within,
)
from ptfile.models.side_files import SideFiles
from ptfile.sources.folders import Folder
from ptfile.text import listing, quoted
from ptfile.trees.selection import Key

# In sentence-transformers, a module such as Pooling has a config and needs no weights.
_WITH_WEIGHTS = ("model_type", "in_features")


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
                raise UnsupportedError(
                    f"its part {quoted(part)} has no weights under a name that loaders know, only "
                    f"{listing(unread)}; convert each part by its path",
                    file=folder.name,
                )
        lost = [
            Loss(
                "incomplete", f"{folder.name}: its part {quoted(part)} has a config, and no weights"
            )
            for part in self.find_weightless(opener)
        ]
        return found._replace(losses=[*found.losses, *lost])

    def find_weightless(self, opener: Opener) -> list[str]:
        """Find the listed parts whose config calls for weights that are not there."""
        folder = self.folder
        return [
            part
            for part in self.listed
            if part not in self.weights and folder.has(within(part, CONFIG))
            if folder.has(PIPELINE) or config_has(folder.subfolder(part), _WITH_WEIGHTS, opener)
        ]


def parts_of(location: object, opener: Opener) -> Parts | None:
    """None for a source that is one checkpoint."""
    if (folder := folder_with_parts(location, opener)) is None:
        return None
    try:
        listed = components(folder, opener)
    except CorruptError:
        if folder.has(PIPELINE) and not usual_weights(folder):
            raise
        return None  # other programs have files of these names too
    weights = {part: name for part in listed if (name := weights_of(folder.subfolder(part)))}
    return Parts(folder, weights, listed) if weights else None
