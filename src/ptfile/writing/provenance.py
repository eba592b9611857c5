"""Finds the file that a tree came from, whose container and metadata `save` carries over."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from typing import Any

from ptfile.checkpoint import Checkpoint
from ptfile.errors import Error, FileWarning, UsageError, warn
from ptfile.formats import table
from ptfile.formats.contract import HEAD, Contents
from ptfile.formats.opener import Opener
from ptfile.limits import Limits
from ptfile.losses import Accepted, Loss
from ptfile.pickling.opaque import Opaque
from ptfile.sources.base import Source
from ptfile.sources.locations import Location, display_name, is_url, local_path
from ptfile.tensors.base import Tensor
from ptfile.tensors.rounded import RoundedWeight
from ptfile.tensors.source_info import SourceInfo, source_of_array
from ptfile.text import listing
from ptfile.trees.children import LEAF, kind_of
from ptfile.trees.graph import Graph
from ptfile.trees.names import Names, plain_values
from ptfile.wording import option
from ptfile.writing.suffixes import PICKLE_SUFFIXES, suffix_of

_ADVICE = "a checkpoint is saved as its tensors alone; save checkpoint.tree to write all of it"
_USUAL_METADATA = {("format", "pt")}


def describe_source(checkpoint: Checkpoint) -> SourceInfo:
    """Describe a checkpoint. Another framework's metadata is about its own file, and is left out."""
    own = {} if checkpoint._contents.is_foreign else dict(checkpoint.metadata)
    origin = _describe_contents(checkpoint._contents._replace(metadata=own), checkpoint._file)
    return origin._replace(is_part=checkpoint._key is not None)


def describe_unusual_source(checkpoint: Checkpoint) -> SourceInfo | None:
    """Describe a source of `load`, if `save` has something to carry over from it."""
    is_usual = checkpoint.format in ("zip", "safetensors", "npz", "huggingface")
    is_usual = is_usual and suffix_of(checkpoint._file) not in PICKLE_SUFFIXES
    if checkpoint._contents.is_foreign or (
        is_usual and checkpoint.metadata.items() <= _USUAL_METADATA
    ):
        return None
    return describe_source(checkpoint)


def _describe_contents(contents: Contents, file: str) -> SourceInfo:
    names = contents.tree if isinstance(contents.tree, dict) else {}
    aliases = {key for key, value in contents.metadata.items() if value in names}
    return SourceInfo(file, contents.format, contents.wrappers, contents.metadata, aliases)


def identify_file(location: object) -> SourceInfo | None:
    """Tell the container of a local file, as far as its first bytes tell."""
    path = _local_file(location)
    format = _format_of(path)
    if format == "zip archive" and suffix_of(path) == ".pt2":
        format = "pt2"
    return SourceInfo(path, format) if format else None


def find_container_source(tree: object, target: Location, limits: Limits) -> SourceInfo | None:
    """Find the one file that a tree came from. Failing that, take it for an edit of the target."""
    if isinstance(tree, Checkpoint):
        return describe_source(tree)
    graph = Graph(tree, limits)
    # A nested checkpoint has a name of its own, which is no file's.
    lazy = filter(None, map(identify_file, {source.name for source in _list_files(graph)}))
    origins = {
        (origin.file, origin.format): origin for origin in (*lazy, *_list_sources_of_arrays(graph))
    }
    origin = origins.popitem()[1] if len(origins) == 1 else None
    return origin if origin and suffix_of(origin.file) else identify_file(target) or origin


def find_metadata_source(tree: object, limits: Limits) -> SourceInfo | None:
    """Find the source of the tree's tensors that has metadata, unless several disagree."""
    graph = Graph(tree, limits)
    lazy = (_describe_safetensors(source, limits) for source in _list_files(graph))
    origins = [
        origin
        for origin in (*_list_sources_of_arrays(graph), *lazy)
        if origin and not origin.metadata.items() <= _USUAL_METADATA
    ]
    if not origins or any(origin.metadata != origins[0].metadata for origin in origins):
        return None
    keys = {t.metadata_keys for t in graph.tensors.values() if isinstance(t, RoundedWeight)}
    stale = set[str]().union(*keys)
    return origins[0]._replace(
        metadata={key: text for key, text in origins[0].metadata.items() if key not in stale},
        aliases={alias for origin in origins for alias in origin.aliases},
    )


def read_metadata_keys(targets: Iterable[Location], limits: Limits) -> set[str]:
    """Read the metadata keys of the local safetensors files that are about to be replaced."""
    keys: set[str] = set()
    for path in map(_local_file, targets):
        if _format_of(path) == "safetensors":
            opener = Opener(limits=limits, tolerant=True)
            with suppress(Error, OSError), closing(opener.open_files):
                keys.update(opener.open(path).metadata.keys() - {"format"})
    return keys


def _list_sources_of_arrays(graph: Graph) -> Iterable[SourceInfo]:
    return {
        id(origin): origin for origin in map(source_of_array, graph.values.values()) if origin
    }.values()


def _list_files(graph: Graph) -> set[Source]:
    return {r.source for t in graph.tensors.values() for r in t._records(opened_only=True)}


def _describe_safetensors(source: Source, limits: Limits) -> SourceInfo | None:
    """Describe the file that the tensors hold open, whatever has its path by now."""
    opener = Opener(limits=limits, tolerant=True)
    with suppress(Error), closing(opener.open_files):
        if table.identify(source.peek(0, HEAD)) is table.BY_NAME["safetensors"]:
            return _describe_contents(opener.unwrap(source), source.name)
    return None


def _local_file(location: object) -> str:
    if not isinstance(location, str | os.PathLike) or is_url(location):
        return ""
    return local_path(location) if os.path.isfile(local_path(location)) else ""


def _format_of(path: str) -> str:
    try:
        with open(path, "rb") as file:
            format = table.identify(file.read(HEAD))
    except OSError:
        return ""
    return format.name if format else ""


def current_tensors(
    checkpoint: Checkpoint, target: Location, accepted: Accepted, *, keep: bool
) -> dict[str, Any]:
    """Name the tensors of a checkpoint's tree as it is now, and refuse to lose its other edits."""
    pairs = () if checkpoint._contents.is_foreign else checkpoint.metadata.items()
    if not all(isinstance(text, str) for pair in pairs for text in pair):
        raise UsageError("checkpoint.metadata must map strings to strings")
    tree, limits = checkpoint.tree, checkpoint._opener.limits
    names = Names(tree, limits, all_tensors=checkpoint._all_tensors)
    lost = [path or "its values" for path, _ in plain_values(tree, names.survey)] if tree else []
    is_edited = _is_edited(checkpoint) if lost else False
    if is_edited:
        raise UsageError(f"checkpoint.tree was edited, but {_ADVICE}")
    if any(len(path) > 1 for path in names.paths.values()):
        lost.append("the nesting")
    elif not lost and not isinstance(tree, Mapping):
        lost.append("its form, which is no dict")
    if is_own_source(checkpoint, target):
        around = _list_rest_of_file(checkpoint)
        if lost := around + lost:
            problem = f"saving a checkpoint's tensors over its own file would lose {listing(lost)}"
            advice = "choose another target" if around else "save checkpoint.tree"
            accepted.require(Loss("overwrite", problem, advice))
    elif lost and keep:
        problem = f"a checkpoint is saved as its tensors alone, without {listing(lost)}"
        accepted.require(Loss("incomplete", problem, "save checkpoint.tree"))
    elif is_edited is None:
        warn(f"{display_name(target)}: left out {listing(lost)}: {_ADVICE}")
    return names.tensors


def _list_rest_of_file(checkpoint: Checkpoint) -> list[str]:
    """List what a checkpoint's file holds besides its tree."""
    contents, rest = checkpoint._contents, []
    if checkpoint._key is not None:
        rest.append(f"all that is outside its {option('key')}")
    if "archive" in contents.wrappers or checkpoint._opener.member is not None:
        rest.append("the file's other members")
    if contents.is_foreign and contents.metadata:
        rest.append("its metadata")
    return rest


def is_own_source(checkpoint: Checkpoint, target: Location) -> bool:
    if is_url(target):
        return display_name(target) == checkpoint._file
    source = _local_file(checkpoint._source or checkpoint._file)
    return bool(source and (path := _local_file(target)) and os.path.samefile(source, path))


def _is_edited(checkpoint: Checkpoint) -> bool | None:
    """Compare a tree with its file. Return None if that cannot be read again."""
    from ptfile.pickling.writer import Unwritable

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FileWarning)
            with _read_again(checkpoint) as fresh:
                return _structure(checkpoint.tree) != _structure(fresh.tree)
    except Unwritable:
        return True
    except (Error, OSError):
        return None


def _read_again(checkpoint: Checkpoint) -> Checkpoint:
    first = checkpoint._opener
    if checkpoint._source is not None or len(first.open_files.sources) != 1:
        return copy.copy(checkpoint)  # which opens its file again
    opener = Opener(first.member, first.limits, verify=first.checks_crcs)
    contents = opener.unwrap(first.open_files.sources[0])
    fresh = Checkpoint(contents, opener, checkpoint._file, checkpoint._key, all_tensors=False)
    fresh._enter_bytes()
    return fresh


def _structure(tree: object) -> bytearray:
    """Spell all of a tree but its tensors, in a form that can be compared."""
    from ptfile.pickling.writer import Reduction, Same, dumps, opaque_reduction
    from ptfile.rebuild import reduce

    def without_tensors(value: object) -> Reduction:
        if isinstance(value, Tensor) or kind_of(value) == LEAF:
            return Same(None)
        return opaque_reduction(value) if type(value) is Opaque else reduce.faithful(value)

    return dumps(tree, without_tensors, restricted=False)
