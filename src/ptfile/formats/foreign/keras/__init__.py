"""Keras 3: a .keras zip or its unpacked folder, and a .weights.json with its shards."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from ptfile.dtypes import UINT8
from ptfile.errors import CorruptError, Error, UsageError
from ptfile.formats.contract import Claim, Claims, Contents, ReaderContext, parent_of
from ptfile.formats.documents import parse_json
from ptfile.formats.foreign.keras.configs import CONFIG
from ptfile.formats.sharded import hub
from ptfile.rebuild.values import Unnamed, free_name
from ptfile.sources.base import Source
from ptfile.sources.folders import Folder, whole_file
from ptfile.sources.records import Record
from ptfile.tensors.strided import contiguous
from ptfile.text import quoted

WEIGHTS, METADATA = "model.weights.h5", "metadata.json"
ENTRY_COST = 70


def recognise(source: Source, opening: ReaderContext) -> bool:
    return hub.index_kind(source) == "keras" and opening.siblings() is not None


def claims(folder: Folder, names: list[str], opening: ReaderContext) -> Claims:
    for name in names:
        parent = parent_of(name)
        if name == parent + WEIGHTS:
            if folder.has(parent + CONFIG):  # without one, it is any HDF5 file
                yield Claim(parent, [name])
        elif (index := folder.record(name)) and hub.index_kind(index.as_source()) == "keras":
            shards: set[str] = set()
            with suppress(CorruptError):  # reading this member will say so
                groups = _weight_map(index, opening)
                shards = {parent + file for files in groups.values() for file in files}
            yield Claim(name, shards)


def read(place: Source | Folder, opening: ReaderContext) -> Contents:
    if isinstance(place, Source):
        return _read_shards(place, opening)
    weights = _read_file(place, WEIGHTS, opening)
    metadata = {**_notes(place.record(METADATA), opening), **weights.metadata}
    version = metadata.get("keras_version")
    writer = [f"Keras {version}"] if isinstance(version, str) else []
    tree = weights.tree
    if assets := _find_assets(place):
        tree = {**tree, free_name("ASSETS", tree): assets}
    return Contents("keras", tree, metadata, writer=writer).including(weights)


def _find_assets(folder: Folder) -> Unnamed:
    """Give the files in which layers keep their state, such as a vocabulary, as bytes."""
    assets = folder.subfolder("assets/")
    records = {name: assets.record(name) for name in assets.files()}
    return Unnamed({name: contiguous(r, UINT8, (r.nbytes,)) for name, r in records.items() if r})


def _notes(record: Record | None, opening: ReaderContext) -> dict[str, Any]:
    try:
        notes = parse_json(record, opening) if record else {}
    except CorruptError as error:
        opening.damaged(error)
        return {}
    return notes if isinstance(notes, dict) else {}


def _read_file(folder: Folder, name: str, opening: ReaderContext) -> Contents:
    if (record := folder.record(name)) is None:
        raise hub.missing_shard(folder, name)
    contents = opening.read(record, lazily=True)
    if contents.format != "hdf5":
        raise record.blame(CorruptError(f"it is no HDF5 file, but {contents.format}"))
    return contents


def _weight_map(index: Record, opening: ReaderContext) -> dict[str, list[str]]:
    """For the path of each group, the files that hold its variables."""
    document = parse_json(index, opening)
    mapped = document.get("weight_map") if isinstance(document, dict) else None
    if isinstance(mapped, dict):
        groups = {
            key: files if isinstance(files, list) else [files] for key, files in mapped.items()
        }
        if all(isinstance(file, str) for files in groups.values() for file in files):
            return {key: [hub.shard_name(f, index) for f in files] for key, files in groups.items()}
    raise index.blame(CorruptError('its "weight_map" does not map groups to file names'))


def _read_shards(source: Source, opening: ReaderContext) -> Contents:
    groups = _weight_map(whole_file(source, source.name.rpartition("/")[2]), opening)
    if (folder := opening.siblings()) is None:
        raise CorruptError("this index has no folder in which to find its shards")
    tree: dict[str, Any] = {}
    shards: dict[str, Contents] = {}
    named = dict.fromkeys(file for each in groups.values() for file in each)
    files = {folder.identify(file): file for file in named}.values()  # links give one many names
    for file in files:
        try:
            shards[file] = _read_file(folder, file, opening)
            _merge(tree, shards[file].tree, f"{folder.name}/{file}", opening)
        except UsageError:
            raise
        except Error as error:
            opening.damaged(error)
    for path in groups if len(shards) == len(files) else ():
        if not _has(tree, path):
            problem = f"it lists the group {quoted(path)}, which no shard holds"
            opening.damaged(CorruptError(problem, file=source.name))
    metadata = {key: value for shard in shards.values() for key, value in shard.metadata.items()}
    return Contents("keras", tree, metadata).including(*shards.values())


def _has(node: Any, path: str) -> bool:
    for step in filter(None, path.split("/")):
        if not isinstance(node, dict) or step not in node:
            return False
        node = node[step]
    return True


def _merge(tree: dict[str, Any], shard: dict[str, Any], file: str, opening: ReaderContext) -> None:
    """A group's variables may be spread over several shards."""
    pending = [(tree, shard, "")]
    while pending:
        into, group, path = pending.pop()
        for name, value in group.items():
            opening.work.spend(ENTRY_COST + len(path))
            if isinstance(value, dict) and isinstance(into.setdefault(name, {}), dict):
                pending.append((into[name], value, f"{path}/{name}"))
            elif name in into:
                problem = f"an earlier shard also holds {quoted(f'{path}/{name}')}"
                raise CorruptError(problem, file=file)
            else:
                into[name] = value
