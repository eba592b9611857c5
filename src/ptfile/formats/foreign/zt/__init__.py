"""zTensor, versions 1 and 2: blobs, a CBOR manifest of the objects that they make, and a footer."""

from __future__ import annotations

import re
from struct import Struct
from typing import Any

from ptfile.dtypes import UINT8
from ptfile.errors import CorruptError, Error, TruncatedError, UnsupportedError, UsageError
from ptfile.formats.contract import Claim, Claims, Contents, ReaderContext
from ptfile.formats.documents import malformed
from ptfile.formats.foreign.cbor import named, parse_cbor
from ptfile.formats.foreign.zt.blobs import Blobs
from ptfile.formats.foreign.zt.layouts import assemble
from ptfile.formats.foreign.zt.parts import UnknownType
from ptfile.formats.magic import ZT1_MAGIC, ZT2_MAGIC
from ptfile.sources.base import Source
from ptfile.sources.digests import Digest
from ptfile.sources.folders import Folder
from ptfile.sources.records import DigestedRecord, Record
from ptfile.tensors.base import Unreadable, checked_shape
from ptfile.tensors.sparse import SparseTensor
from ptfile.tensors.undecoded import UnknownDTypeTensor
from ptfile.text import counted, listing

FOOTER_1 = Struct("<Q8x")  # the manifest's length
FOOTER_2 = Struct("<QQQI4x8x")  # its offset, length and XXH3; the version
MAGIC_SIZE = len(ZT2_MAGIC)
LONGEST_ENDING = 68  # of a shard's file name: a dash, the shard's name and ".zt"
OBJECTS = "zt.objects"  # in the metadata: what the manifest says of objects beyond their tensors
_PROBLEM = "it does not describe tensors"


def claims(folder: Folder, names: list[str], opening: ReaderContext) -> Claims:
    """model.zt, with each model-<shard>.zt that has no manifest of its own."""
    models: dict[str, list[str]] = {name: [] for name in names}
    for name in names:
        reach = max(len(name) - LONGEST_ENDING, 0)
        stems = (name[: dash.start()] for dash in re.compile("-").finditer(name, reach))
        roots = [stem + ".zt" for stem in stems if stem + ".zt" in models]
        if roots and _is_shard(folder, name):
            for root in roots:
                models[root].append(name)
    return [Claim(name, shards) for name, shards in models.items() if shards]


def _is_shard(folder: Folder, name: str) -> bool:
    try:
        record = folder.record(name)
        return record is not None and not any(_footer(record.as_source(), FOOTER_2, ZT2_MAGIC)[:2])
    except Error:
        return False  # reading it will say so


def read(source: Source, opening: ReaderContext) -> Contents:
    version = 1 if source.read(0, MAGIC_SIZE) == ZT1_MAGIC else 2
    cautions: list[str] = []
    described = _manifest_1(source) if version == 1 else _manifest_2(source, opening, cautions)
    try:
        manifest = parse_cbor(described, opening)
    except Error as error:
        raise error._drop_salvage_advice() from None  # without it, nothing can be found
    with malformed(_PROBLEM, described):
        objects, metadata = named(manifest["objects"]), named(manifest.get("attributes") or {})
        blobs = Blobs(described, version, named(manifest.get("shards", {})), opening)
    tree: dict[str, Any] = {}
    notes: dict[str, Any] = {}
    for name, entry in objects.items():
        try:
            with malformed(_PROBLEM, described):
                tree[name], note = _object(name, entry, blobs)
        except Error as error:
            opening.damaged(error._at(tensor=name))
            tree[name], note = Unreadable(UINT8, (), error), None
        if note:
            notes[name] = note
    if opening.is_thorough and not opening.seeks_code:
        blobs.require_packages()
    if notes:
        metadata[OBJECTS] = notes
    if apart := [name for name, value in tree.items() if isinstance(value, dict)]:
        cautions.append(
            f"{source.name}: ptfile cannot decode the layout of {counted(len(apart), 'object')} "
            f"({listing(apart)}), so each stored part is given as a flat tensor"
        )
    if blobs.unknown_digests:
        cautions.append(
            f"{source.name}: its digests of a kind that ptfile does not know are not checked "
            f"({listing(sorted(blobs.unknown_digests))})"
        )
    return Contents(
        "zt",
        tree,
        metadata,
        blobs.records(),
        traits=[f"zTensor version {version}"],
        cautions=cautions,
        has_faults=any(isinstance(value, Unreadable) for value in tree.values()),
    )


def _object(name: str, entry: Any, blobs: Blobs) -> tuple[Any, dict[str, Any] | None]:
    """A tensor, or failing that a dict of its parts; and what only the metadata can tell of it."""
    layout_key, parts_key = ("format", "components") if blobs.version == 1 else ("layout", "parts")
    layout, shape = entry[layout_key], checked_shape(entry["shape"])
    attributes = named(entry.get("attributes") or {})
    try:
        parts = {
            role: blobs.part(f"{name}/{role}", part, layout, shape)
            for role, part in named(entry[parts_key]).items()
        }
    except UnknownType as unknown:
        return UnknownDTypeTensor(unknown.args[0], shape), None
    if not parts or not isinstance(layout, str):
        raise CorruptError("it has no parts, or no layout")
    note = {"layout": layout, "shape": list(shape), "attributes": attributes}
    tensor = assemble(layout, shape, parts, attributes, blobs.limits)
    if tensor is None:
        return {role: part.flat() for role, part in parts.items()}, note
    if isinstance(tensor, SparseTensor):
        tensor._charge(blobs.work)
    return tensor, note if attributes and not tensor.encoding else None


def _footer(source: Source, layout: Struct, magic: bytes) -> tuple[int, ...]:
    start = source.size - layout.size
    if start < MAGIC_SIZE or not (footer := source.read(start, layout.size)).endswith(magic):
        raise TruncatedError(
            f"the file is truncated, or its end is damaged: its {source.size} bytes do not end "
            "with the footer that says where the tensors are",
            advice="fetch it again",
        )
    return layout.unpack(footer)


def _manifest_1(source: Source) -> Record:
    (length,) = _footer(source, FOOTER_1, ZT1_MAGIC)
    start = source.size - FOOTER_1.size - length
    if start < MAGIC_SIZE:
        raise CorruptError(f"its footer claims a manifest of {length:,} bytes, more than it holds")
    return Record(source, start, length, "manifest")


def _manifest_2(source: Source, opening: ReaderContext, cautions: list[str]) -> Record:
    start, length, xxh3, version = _footer(source, FOOTER_2, ZT2_MAGIC)
    if version != 2:
        raise UnsupportedError(f"it is zTensor version {version}, and ptfile reads 1 and 2")
    if not (start or length):
        raise UnsupportedError("it is a zTensor data shard; open the file that has its manifest")
    if start < MAGIC_SIZE or start + length > source.size - FOOTER_2.size:
        raise CorruptError("its footer places the manifest outside the file")
    digest = Digest("XXH3", f"{xxh3:016x}") if opening.checks_crcs else None
    try:
        if digest:
            digest.hasher()
    except UsageError as missing:  # it can be listed all the same; reading a tensor will fail
        cautions.append(f"{source.name}: its manifest was not checked: {missing}")
        digest = None
    return DigestedRecord(source, start, length, "manifest", digest)
