"""Hugging Face's sharded layout: an index that maps each name to a file beside it."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from json.encoder import encode_basestring_ascii as json_string
from typing import TYPE_CHECKING, Any, Literal

from ptfile.budget import Budget
from ptfile.dtypes import UINT8
from ptfile.errors import CorruptError, Error, UsageError, warn
from ptfile.formats.contract import Claim, Claims, Contents, ReaderContext, parent_of
from ptfile.formats.documents import parse_json
from ptfile.sources.base import Source
from ptfile.sources.folders import Folder, inside, whole_file
from ptfile.sources.records import Record
from ptfile.tensors.base import Tensor, Unreadable
from ptfile.text import listing, quoted
from ptfile.trees.names import Names, plain_values

if TYPE_CHECKING:
    from ptfile.formats.segments import Segment

# Keras's index has the same key, and maps the paths of groups to HDF5 files.
_KERAS_MAP = rb'"weight_map"\s*:\s*\{\s*"[^"]*"\s*:[\s\[]*"[^"]*\.weights\.h5"'


def recognise(source: Source, opening: ReaderContext) -> bool:
    return index_kind(source) == "huggingface" and opening.siblings() is not None


def index_kind(source: Source) -> Literal["huggingface", "keras"] | None:
    """Whether it looks like the JSON index of a sharded model, in any encoding."""
    head = source.peek(0, 1 << 16).replace(b"\0", b"")
    named = source.name.endswith(".index.json")
    if b"{" not in head[:1024] or not (
        b'"weight_map"' in head or (named and b'"metadata"' in head)
    ):
        return None
    return "keras" if not named and re.search(_KERAS_MAP, head) else "huggingface"


def claims(folder: Folder, names: list[str], opening: ReaderContext) -> Claims:
    for name in names:
        if not name.endswith(".json"):
            yield Claim(name)
        elif (index := folder.record(name)) and index_kind(index.as_source()) == "huggingface":
            shards: Iterable[str] = ()
            with suppress(CorruptError):  # reading this member will say so
                shards = weight_map(index, opening).values()
            yield Claim(name, {parent_of(name) + shard for shard in set(shards)})
        elif index and name.endswith(".index.json") and not (parent_of(name) or folder.is_archive):
            yield Claim(name)  # reading it will say what it is instead


def weight_map(index: Record, opening: ReaderContext) -> dict[str, str]:
    document = parse_json(index, opening)
    mapped = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(mapped, dict) or set(map(type, mapped.values())) - {str}:
        raise index.blame(CorruptError('its "weight_map" does not map names to file names'))
    shards = {file: shard_name(file, index) for file in dict.fromkeys(mapped.values())}
    for name, file in mapped.items():
        mapped[name] = shards[file]
    return mapped


def shard_name(file: str, index: Record) -> str:
    return posixpath.normpath(inside(file, index.source.name).replace("\\", "/"))


def missing_shard(folder: Folder, name: str) -> CorruptError:
    problem = f"the shard {quoted(name)} is missing; copy or download it into the same folder"
    return CorruptError(problem, file=folder.name)


def read(source: Source, opening: ReaderContext) -> Contents:
    mapped = weight_map(whole_file(source, source.name.rpartition("/")[2]), opening)
    if (folder := opening.siblings()) is None:
        raise CorruptError("this index has no folder in which to find its shards")
    parts: list[Contents] = []
    shards: dict[str, Any] = {}
    first_names: dict[object, str] = {}  # links, and upper and lower case, give a file many names
    names = {
        f: first_names.setdefault(folder.identify(f), f) for f in dict.fromkeys(mapped.values())
    }
    if len(first_names) < len(names):
        mapped = {name: names[file] for name, file in mapped.items()}
    for file in first_names.values():
        try:
            if (record := folder.record(file)) is None:
                raise missing_shard(folder, file)
            contents = opening.read(record)
            if not isinstance(contents.tree, dict):
                raise CorruptError("this shard is not a dict of tensors", file=record.source.name)
            shards[file] = contents.tree
            parts.append(contents)
        except UsageError:
            raise
        except Error as error:
            opening.damaged(error)
            shards[file] = error
    if _are_as_listed(mapped, shards):
        tree = _join_in_order(mapped, shards.values())
    else:
        tree = _reconcile(mapped, shards, folder, opening)
    metadata = {key: value for part in parts for key, value in part.metadata.items()}
    has_faults = any(issubclass(kind, Unreadable) for kind in set(map(type, tree.values())))
    own = Contents("huggingface", tree, metadata, has_faults=has_faults, shards=list(names))
    return own.including(*parts)


def _are_as_listed(mapped: Mapping[str, str], shards: Mapping[str, Any]) -> bool:
    """Whether each shard holds exactly the names that the index gives it."""
    for file, shard in shards.items():
        if not isinstance(shard, dict) or set(map(mapped.get, shard)) != {file}:
            return False
    return sum(map(len, shards.values())) == len(mapped)


def _join_in_order(order: dict[str, str], shards: Collection[dict[str, Any]]) -> dict[str, Any]:
    """Join shards in the order of a dict that has their names, and that is used up."""
    for shard in shards:  # their strings are kept, so that a name is not held twice
        order.update(zip(shard, shard, strict=True))
    tree: dict[str, Any] = dict.fromkeys(order.values())
    for shard in shards:
        tree.update(shard)
    return tree


def _reconcile(
    mapped: dict[str, str], shards: dict[str, Any], folder: Folder, opening: ReaderContext
) -> dict[str, Any]:
    """Join shards that are nested or damaged, or that disagree with the index or each other."""
    mapped = _flattened(mapped, shards, Budget.of(opening.limits, opening.work.left))
    tree = {name: _entry(name, file, shards[file], folder) for name, file in mapped.items()}
    tree |= _find_conflicts(shards, folder)
    unlisted = {
        name: value
        for shard in shards.values()
        if isinstance(shard, dict)
        for name, value in shard.items()
        if name not in tree
    }
    if unlisted:
        warn(
            f"{folder.name}: the index omits {listing(list(map(str, unlisted)))}; they are read too"
        )
    return tree | unlisted


def _flattened(mapped: dict[str, str], shards: dict[str, Any], limits: Budget) -> dict[str, str]:
    """Other frameworks' shards are nested, and their indexes have paths. Both get dotted names."""
    held = {file: shard for file, shard in shards.items() if isinstance(shard, dict)}
    nested = {file for path, file in mapped.items() if file in held and path not in held[file]}
    for file in nested:
        shard = held[file]
        unlisted = {key: shard.pop(key) for key in list(shard) if key not in mapped}
        names = Names(unlisted, limits)
        shard.update(plain_values(unlisted, names.survey), **names.tensors)
    flat = {}
    for path, file in mapped.items():
        name = path
        if file in nested and path not in (shard := held[file]):
            name, inner = path.replace("/", "."), path.partition("/")[2].replace("/", ".")
            if name not in shard and inner in shard:  # transformers omits a TensorFlow model's name
                shard[name] = shard.pop(inner)
        flat[name] = file
    return flat


def _find_conflicts(shards: Mapping[str, Any], folder: Folder) -> dict[str, Tensor]:
    """Make a fault of each name that shards hold with different values.

    transformers and diffusers take the last shard's, whatever the index says.
    """
    held = {file: shard for file, shard in shards.items() if isinstance(shard, dict)}
    holders: dict[str, str] = {}
    faults: dict[str, Tensor] = {}
    for file, shard in held.items():
        for name in holders.keys() & shard.keys():
            first, second = held[holders[name]][name], shard[name]
            if isinstance(first, Tensor) and isinstance(second, Tensor):
                from ptfile.tensors.comparing import same_bytes

                if not same_bytes(first, second):
                    problem = f"{quoted(holders[name])} and {quoted(file)} hold different values"
                    advice = "take the stale one out of its shard"
                    error = CorruptError(problem, advice=advice, file=folder.name)
                    faults[name] = Unreadable(first.dtype, first.shape, error)
        holders.update(dict.fromkeys(shard, file))
    return faults


def _entry(name: str, file: str, shard: Any, folder: Folder) -> Any:
    if isinstance(shard, dict) and name in shard:
        return shard[name]
    problem = f"the index puts it in {quoted(file)}, which does not hold it"
    return Unreadable(
        UINT8, (), shard if isinstance(shard, Error) else CorruptError(problem, file=folder.name)
    )


def split(tensors: Mapping[str, Tensor], most_bytes: int, file_name: str) -> dict[str, list[str]]:
    """The names in each shard file. A tensor larger than the limit gets a shard to itself.

    A quantized layer that fits the limit is not divided, since some loaders go shard by shard.
    """
    from ptfile.trees.quantizers import group_by_layer

    groups: list[list[str]] = [[]]
    size = 0
    for names, nbytes in group_by_layer(tensors, most_bytes):
        if groups[-1] and size + nbytes > most_bytes:
            groups.append([])
            size = 0
        groups[-1] += names
        size += nbytes
    stem, suffix = os.path.splitext(file_name)
    return {
        f"{stem}-{i:05}-of-{len(groups):05}{suffix}": names for i, names in enumerate(groups, 1)
    }


def list_index(shards: Mapping[str, Sequence[str]], total_bytes: int) -> list[Segment]:
    """Spell an index as `json.dumps` does with `indent=2`, but one shard's names at a time."""
    from ptfile.formats.segments import Postponed

    def spell(file: str, separator: str) -> bytes:
        ending = f": {json_string(file)}"
        lines = f"{ending},\n    ".join(map(json_string, shards[file]))
        return f"{separator}\n    {lines}{ending}".encode()

    files = [file for file, names in shards.items() if names]
    pieces = [partial(spell, file, "," if index else "") for index, file in enumerate(files)]
    return [
        b'{\n  "metadata": {\n    "total_size": %d\n  },\n  "weight_map": {' % total_bytes,
        *(Postponed(len(piece()), piece) for piece in pieces),
        b"\n  }\n}\n" if files else b"}\n}\n",
    ]
