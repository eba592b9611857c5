"""The steps of `convert` up to its writer, for a `load` that selects, renames, transposes or casts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ptfile.checkpoint import Checkpoint
from ptfile.editing.cast import Casting
from ptfile.editing.draft import Scene
from ptfile.editing.maps.applying import Remapping
from ptfile.editing.rename import Renaming
from ptfile.editing.roles import ASKED_FOR, Sparing
from ptfile.editing.select import drafted
from ptfile.editing.transpose import Reshaping
from ptfile.errors import Error, warn
from ptfile.limits import Limits
from ptfile.sources.locations import Location, StorageOptions
from ptfile.tensors.base import Tensor
from ptfile.tensors.computed_buffers import ComputedBuffers, is_computed
from ptfile.text import listing
from ptfile.trees.copying import copied
from ptfile.trees.graph import Graph
from ptfile.trees.names import Names
from ptfile.trees.patterns import Filters, Globs, Rules
from ptfile.writing.plan import reworked
from ptfile.writing.target import checked_request


class LoadEdits:
    """The options are checked at once, before a source is opened."""

    def __init__(
        self,
        limits: Limits | None,
        storage_options: StorageOptions,
        *,
        include: Globs,
        exclude: Globs,
        map: Location | Mapping[str, Any] | None,
        strip_prefix: Globs,
        rename: Rules,
        reindex: bool,
        transpose: Rules,
        dtype: object,
        keep_dtype: Globs,
    ) -> None:
        self._request = checked_request(
            "",
            format="zip",
            objects="loaded" if map is None else "plain",  # a map leaves no object
            tied="copy",
            dtype=dtype,
            keep_dtype=keep_dtype,
            metadata=None,
            max_shard_size=None,
        )
        self._edits = [] if map is None else [Remapping(map, limits, storage_options)]
        self._filters = Filters(include, exclude)
        self._renaming = Renaming(strip_prefix, rename, reindex)
        self._reshaping = Reshaping(transpose, densify=False)
        self._casting = Casting(self._request.dtype)
        self._named: Mapping[str, Tensor] = {}

    def tree_of(self, checkpoint: Checkpoint) -> Any:
        """The tree to load, whose tensors are still lazy. The checkpoint's own is used up."""
        request, limits, file = self._request, checkpoint._limits, checkpoint._file
        try:
            if request.dtype:
                _free_jagged(checkpoint)
            sparing = Sparing(request)
            sparing.study(checkpoint, checkpoint)
            scene = Scene(checkpoint, checkpoint, request, self._filters, {})
            draft = drafted(scene, self._renaming, None, self._edits)
            tree, rework = draft.tree, self._reshaping.for_tensors(draft.tensors, file)
            changes = list(draft.changes)
            if rework or request.dtype:
                reasons = sparing.reasons(tree, limits, draft.source_names)
                tree, made = reworked(tree, request, limits, rework, self._casting, reasons)
                changes += [change for change in made if change.kind == "spared"]
            self._named = Names(tree, limits).tensors
        except Error as error:
            raise error._at(file=file) from None
        for kind in ("tie", "spared"):
            if found := [c for c in changes if c.kind == kind and not c.detail.endswith(ASKED_FOR)]:
                warn(f"{file}: {listing([c.name for c in found])}; the first {found[0].detail}")
        repeats = {} if self._edits else self._repeats(checkpoint, draft.source_names)
        return Graph(tree, limits).replace(repeats) if repeats else tree

    def _repeats(self, source: Checkpoint, source_names: Mapping[str, str]) -> dict[int, Tensor]:
        """Names that were one object, such as a tied Parameter, are one again if treated alike."""
        firsts: dict[object, Tensor] = {}
        repeats = {}
        for name, tensor in self._named.items():
            original = source.get(source_names.get(name, name), tensor)
            first = firsts.setdefault((id(original), tensor._identity()), tensor)
            if first is not tensor:
                repeats[id(tensor)] = first
        return repeats

    def held(self, graph: Graph, limits: Limits) -> tuple[Graph, ComputedBuffers | None]:
        """For the host: with a view of memory, yet to be filled, in place of what is computed."""
        if not any(map(is_computed, graph.tensors.values())):
            return graph, None
        holding = ComputedBuffers()
        return Graph(copied(graph.root, holding.stand_in), limits), holding

    def warn_of_losses(self, file: str) -> None:
        """They are known once the tensors have been read."""
        self._casting.warn_of_losses(self._named, file)


def _free_jagged(checkpoint: Checkpoint) -> None:
    """One can be cast only if it is not to be written back as the call that it was read from."""
    for tensor in Graph(checkpoint.tree, checkpoint._limits).tensors.values():
        if tensor.layout == "jagged":
            tensor._form = tensor._form._replace(original=None)
