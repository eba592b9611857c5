"""What an edit of a conversion works on: the selected tensors, under the source's full names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from ptfile.checkpoint import Checkpoint
from ptfile.errors import UnsupportedError, UsageError
from ptfile.models.config import quantization_method
from ptfile.reports import Change
from ptfile.tensors.base import Tensor
from ptfile.text import listing
from ptfile.trees.copying import copied
from ptfile.trees.names import Names
from ptfile.trees.patterns import Filters
from ptfile.trees.quantizers import quantizer_tensors
from ptfile.wording import option
from ptfile.writing import fit
from ptfile.writing.plan import in_place_of
from ptfile.writing.target import WriteOptions


class Scene(NamedTuple):
    """One checkpoint on its way to a target."""

    checkpoint: Checkpoint  # the conversion's own, which it may edit
    home: Checkpoint  # the one that was opened on the files
    request: WriteOptions
    filters: Filters
    config: Mapping[str, Any]  # the source's config.json, or nothing
    part: str = ""  # its subfolder, in a model that has several


class Draft(NamedTuple):
    tree: Any
    tensors: dict[str, Tensor]  # the tree's, by name
    source_names: dict[str, str]
    changes: list[Change]
    excluded: list[str]  # the source's tensors that were taken out
    config: Mapping[str, Any] = MappingProxyType({})  # the keys that must change with the tensors


Edit: TypeAlias = Callable[[Draft, Scene], Draft]


def flat(draft: Draft, scene: Scene, cause: str) -> Draft:
    """The draft as one dict of tensors. `cause` is what needs that."""
    if scene.request.objects == "keep":
        problem = f"{cause} gives one flat dict, and cannot go with {option('objects', 'keep')}"
        raise UsageError(problem)
    tensors, left_out = fit.flattened(Names(draft.tree, scene.checkpoint._limits))
    return draft._replace(tree=tensors, tensors=tensors, changes=draft.changes + left_out)


def replaced(draft: Draft, scene: Scene, new: Mapping[str, Tensor]) -> Draft:
    """With other tensors under some names. The tree keeps its form if it has a place for each."""
    tensors = dict(draft.tensors)
    for name, tensor in new.items():
        twin = tensor._copy()
        tensors[name] = in_place_of(tensors[name], twin) if name in tensors else twin
        twin.requires_grad = name in draft.tensors and draft.tensors[name].requires_grad
    by_id = {id(old): tensors[name] for name, old in draft.tensors.items()}
    fits = len(tensors) == len(draft.tensors) and all(
        by_id[id(old)]._identity() == tensors[name]._identity()
        for name, old in draft.tensors.items()
    )
    if not fits:
        sources = {name: draft.source_names.get(name, name) for name in tensors}
        draft = flat(draft, scene, "adding or untying a tensor")
        return draft._replace(tree=tensors, tensors=tensors, source_names=sources)
    tree = copied(draft.tree, lambda tensor: by_id.get(id(tensor), tensor))
    return draft._replace(tree=tree, tensors=Names(tree, scene.checkpoint._limits).tensors)


def refuse_quantized(tensors: Mapping[str, Tensor], home: Checkpoint, done: str) -> None:
    """Arithmetic on a quantizer's codes and scales gives a model that loads, and is nonsense."""
    schemes = quantizer_tensors(tensors, quantization_method(home))
    schemes |= {name: t.dtype.name for name, t in tensors.items() if t.dtype.kind == "p"}
    if schemes:
        raise UnsupportedError(
            f"it is quantized ({next(iter(schemes.values()))}: {listing(list(schemes), 3)}), and "
            f"such weights cannot be {done}; use the model as it was before quantizing",
            file=home._file,
        )
