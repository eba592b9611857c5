"""`plan`: the one way from a tree to the files that hold it. It refuses what they cannot hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ptfile.errors import Error, UsageError
from ptfile.formats import table
from ptfile.formats.contract import Choices
from ptfile.formats.layout import chosen
from ptfile.formats.segments import cannot_hold, tensors_in
from ptfile.limits import Limits
from ptfile.reports import Change
from ptfile.sources.locations import child
from ptfile.tensors.adapters import as_tensor
from ptfile.tensors.base import Tensor
from ptfile.tensors.streaming import check_amplification
from ptfile.tensors.strided import ArrayTensor
from ptfile.tensors.ties import aliases
from ptfile.text import quoted
from ptfile.trees.children import LEAF, kind_of
from ptfile.wording import option
from ptfile.writing.commit import File
from ptfile.writing.hashes import is_own_hash, is_same_data
from ptfile.writing.suffixes import check_suffix
from ptfile.writing.target import WriteOptions


class Plan(NamedTuple):
    """The files that hold a tree, and what was changed to fit it into them."""

    options: WriteOptions
    files: list[File]
    changes: list[Change]
    dropped: Mapping[str, str]  # each tied name that is not written, and the one that is


def plan(tree: Any, options: WriteOptions, limits: Limits, inherited: Mapping[str, str]) -> Plan:
    """Settle a tree's ties, shard it, and list its files' segments. The tree is not edited.

    For a format without ties it is one dict of whole names. `inherited` is the source's metadata.
    """
    _check_layout(options)
    if options.is_format_implied and options.format.name == "zip":
        check_suffix(options.target)
    metadata = {key: value for key, value in inherited.items() if (key, value) != ("format", "pt")}
    changes, dropped = [], dict[str, str]()
    if not options.capabilities.ties:
        tensors = _check_tensors(tree, options.format.name)
        tree = tensors if len(tensors) == len(tree) else tree | tensors
        ties, how = aliases(tensors), "written as a copy" if options.tied == "copy" else "dropped"
        changes = [Change("tie", n, f"tied to {quoted(ties[n])}, and {how}") for n in ties]
        dropped = ties if options.tied == "drop" else {}
    if dropped:
        if "format" in dropped:
            raise UsageError("the alias 'format' cannot go in the metadata; rename it")
        metadata |= dropped
        tree = {name: value for name, value in tree.items() if name not in dropped}
    if not options.capabilities.metadata:
        detail = f"left out: {options.format.name} has no metadata"
        changes += [Change("metadata", key, detail) for key in metadata]
    choices = Choices(metadata | dict(options.metadata), options.objects == "keep", options.layout)
    files = _list_files(tree, options, choices, limits)
    hashes = [key for key in metadata if is_own_hash(key) and key not in options.metadata]
    if hashes and options.capabilities.metadata and not is_same_data(tree, files[0].segments):
        detail = "left out: it is a hash of the source's data, which has changed"
        changes += [Change("metadata", key, detail, "stale") for key in hashes]
        stale = set(hashes)
        fresh = {key: text for key, text in choices.metadata.items() if key not in stale}
        files = _list_files(tree, options, choices._replace(metadata=fresh), limits)
    return Plan(options, files, changes, dropped)


def _check_layout(options: WriteOptions) -> None:
    choices = chosen(options.layout)
    if unheld := [
        text for name, text in choices.items() if name not in options.capabilities.layout
    ]:
        raise cannot_hold(f"the {options.format.name} format", "", " or ".join(unheld))


def _check_tensors(entries: Mapping[str, object], format: str) -> dict[str, Tensor]:
    """Return the entries that are tensors or arrays as tensors, and refuse any that is not dense."""
    tensors = {}
    for name, tensor in entries.items():
        if not isinstance(tensor, Tensor):
            if kind_of(tensor) != LEAF:
                continue
            try:
                tensor = as_tensor(tensor)
            except Error as error:
                raise error._at(tensor=name) from None
        tensors[name] = tensor
        if tensor._is_meta:
            advice = f"use the zip format, or convert with {option('exclude')} to leave it out"
            raise cannot_hold(format, name, "a meta tensor", advice)
        if tensor.layout != "strided" or tensor.dtype.kind == "q":
            what = f"a {tensor.layout if tensor.layout != 'strided' else 'quantized'} tensor"
            advice = f"use the zip format, or convert with {option('densify', True)}"
            raise cannot_hold(format, name, what, advice)
        if fault := tensor._fault():
            raise tensor._blame(fault._at(tensor=name))
    return tensors


def _list_files(tree: Any, options: WriteOptions, choices: Choices, limits: Limits) -> list[File]:
    """List one file, or shards and then their index, whose presence says that they are complete."""
    writer, folder = table.module_of(options.format), options.folder
    file_name = options.capabilities.file_name

    def check_size(files: list[File]) -> list[File]:
        tensors = [tensor for file in files for tensor in tensors_in(file.segments)]
        # A caller's arrays, each written once, amplify nothing.
        if set(map(type, tensors)) != {ArrayTensor} or len(set(tensors)) < len(tensors):
            check_amplification(tensors, limits)
        return files

    if folder is None:
        return check_size([File(options.target, writer.segments(tree, choices))])
    if not options.shard_bytes:
        return check_size([File(child(folder, file_name), writer.segments(tree, choices))])
    from ptfile.formats.sharded import hub

    spelled = writer.name_in_index(tree) if hasattr(writer, "name_in_index") else {}
    shards = hub.split(tree, options.shard_bytes, file_name)
    files = [
        File(child(folder, file), writer.segments({name: tree[name] for name in names}, choices))
        for file, names in shards.items()
    ]
    check_size(files)
    if spelled:
        shards = {file: [spelled.get(name, name) for name in shards[file]] for file in shards}
    index = hub.list_index(shards, sum([tensor.nbytes for tensor in tree.values()]))
    return [*files, File(child(folder, f"{file_name}.index.json"), index)]
