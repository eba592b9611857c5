"""`TemplateFormat`: the hooks through which a format serves as a template.

A format whose tensors lie plainly in one file needs none. Any other has a subclass named `Format`
in a module of this package, and a row in `table.MODULES`.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

from ptfile.checkpoint import Checkpoint
from ptfile.errors import UnsupportedError, UsageError
from ptfile.losses import Accepted
from ptfile.models.agreement import Description
from ptfile.reports import Change
from ptfile.sources.base import Source
from ptfile.sources.locations import Location, display_name, split_name
from ptfile.tensors.base import Tensor
from ptfile.writing.templates.patches import Patch, View, find_views
from ptfile.writing.templates.splicing import find_file


class TemplateFormat:
    """One template. The hooks are called in the order in which they stand here."""

    def __init__(self, template: Checkpoint, accepted: Accepted) -> None:
        self.template, self.accepted = template, accepted
        self.changes: list[Change] = []  # for the report

    def list_side_files(self) -> list[str]:
        """Name what this format's own loader reads in the template's folder, besides the weights."""
        return []

    def check_source(self, source: Description) -> None:
        """Require the loss "mismatch" if the source disagrees with what the template embeds."""

    def is_original(self, old: Tensor, values: Tensor) -> bool:
        """Whether a tensor in one of the format's own encodings was rounded from these values."""
        return False

    def encode(self, name: str, old: Tensor, values: Tensor) -> Iterable[Patch | View]:
        """Encode changed values as a quantized tensor is, or refuse and name the way on.

        `old` has an `encoding`, or is one of torch's quantized tensors. `values` are floating and
        unrounded. It is not called for a tensor whose values have not changed.
        """
        raise UnsupportedError(
            f"its values have changed, and ptfile cannot encode {old.encoding or old.dtype}",
            advice="write a dense model, and quantize that with the tool that made the template",
            tensor=name,
        )

    def replace(self, name: str, old: Tensor, new: Tensor) -> Iterable[Patch | View]:
        """Say which bytes give a plain tensor new values, which have its dtype and shape."""
        return find_views(old, new, name)

    def list_files(self) -> list[Source]:
        """List the files that make up the template, the one that a loader is given last."""
        if files := self.template._contents.files:
            return list(dict.fromkeys(map(find_file, files.values())))[::-1]
        held = self.template._opener.open_files.sources
        with_tensors = {find_file(record.source) for record in self.template._contents.storages}
        named = [file for file in held if file.name == self.template._file]
        main = named[:1] if self.template._is_one_file() else []
        return [*(file for file in held if file in with_tensors and file not in main), *main]

    def place_files(self, target: Location) -> dict[Source, Location]:
        """Choose the target of each of `list_files`, for a template that is no model folder."""
        files = self.list_files()
        if len(files) != 1:
            problem = "this template is several files"
            raise UnsupportedError(problem, advice="give its folder", file=self.template._file)
        return {files[0]: target}

    def renew(self) -> Iterable[Patch]:
        """Replace or remove what describes the old weights, and note that in `changes`."""
        return ()


def split_target(target: Location) -> tuple[str, str]:
    """Give the folder and the name of a target that further files are to lie beside."""
    if not isinstance(target, str | os.PathLike):
        problem = "the template is several files, which one stream cannot take"
        raise UsageError(problem, advice="give a path as the target", file=display_name(target))
    return split_name(target)
