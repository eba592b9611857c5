"""The options that say what is to be written. They are checked before anything is opened."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from ptfile.errors import UsageError, check_choice
from ptfile.formats import table
from ptfile.formats.contract import Format, FormatCapabilities
from ptfile.formats.layout import USUAL, Layout, checked_layout
from ptfile.losses import Accepted
from ptfile.models.config import parse_config_edits
from ptfile.models.folders import CONFIG
from ptfile.sources.jobs import Progress, thread_count
from ptfile.sources.locations import Location, StorageOptions, display_name, is_url, local_path
from ptfile.trees.patterns import Patterns
from ptfile.wording import option
from ptfile.writing.suffixes import format_for

Tied: TypeAlias = Literal["copy", "drop"]


class WriteOptions(NamedTuple):
    """Where a call writes, in which format, and how."""

    target: Location
    format: Format = table.WRITABLE["zip"]
    capabilities: FormatCapabilities = FormatCapabilities("")
    is_format_implied: bool = False
    objects: str = "error"
    tied: str = "copy"
    metadata: Mapping[str, str] = {}
    layout: Layout = USUAL
    folder: str | None = None  # the target, if it is a model folder
    shard_bytes: int = 0  # if that is one of shards
    config: Mapping[str, Any] = {}  # the keys to set in its config
    copy: Sequence[str] = ()  # globs for further side files
    own_copies: Collection[str] = ()  # the side files there that an earlier run copied
    replaces_weights: bool = False  # those there are an earlier run's too
    dry_run: bool = False
    force: bool = False
    accepted: Accepted = Accepted()
    storage_options: StorageOptions = None
    threads: int | None = None
    progress: Progress | None = None

    def in_format(self, name: str) -> WriteOptions:
        row = table.WRITABLE[name]
        capabilities = row.holds or self.capabilities
        return self._replace(format=row, capabilities=capabilities, is_format_implied=False)


def parse_write_options(options: Mapping[str, Any]) -> WriteOptions:
    """Check the keywords of a call that writes. One that the call does not have is None."""
    target, format, objects = options["target"], options["format"], options["objects"]
    check_choice("tied", options["tied"], ("copy", "drop"))
    thread_count(options["threads"])
    size = options["max_shard_size"]
    shard_bytes = 0 if size is None else parse_size(size, "max_shard_size")
    folder = _folder_path(target) if shard_bytes or _ends_in_slash(target) else None
    is_implied = not format and folder is None
    format = format or (format_for(display_name(target)) if is_implied else "safetensors")
    check_choice("format", format, tuple(table.WRITABLE))
    row = table.WRITABLE[format]
    capabilities = row.holds or FormatCapabilities("")
    if folder is not None:  # an index maps names to files
        capabilities = capabilities._replace(nesting=False, ties=False)
    checked = WriteOptions(
        target,
        row,
        capabilities,
        is_format_implied=is_implied,
        objects=objects,
        tied=options["tied"],
        metadata=_check_metadata(options["metadata"]),
        layout=checked_layout(options["layout"]),
        folder=folder,
        shard_bytes=shard_bytes,
        config=parse_config_edits(options["config"]),
        copy=list(Patterns("copy", options["copy"])),
        own_copies=options["own_copies"] or (),
        accepted=options["accept"],
        replaces_weights=bool(options["replaces_weights"]),
        dry_run=bool(options["dry_run"]),
        force=options["force"],
        storage_options=options["storage_options"],
        threads=options["threads"],
        progress=options["progress"],
    )
    _refuse_conflicts(checked)
    return checked


def _refuse_conflicts(options: WriteOptions) -> None:
    """Refuse an option that the target has no room for."""
    format, capabilities, keep = (
        options.format.name,
        options.capabilities,
        option("objects", "keep"),
    )
    if options.objects == "keep" and options.folder is not None:
        raise UsageError(
            f"{keep} cannot be sharded or make a model folder, which holds only tensors"
        )
    if options.objects == "keep" and not capabilities.ties:
        held = "tensors and plain values" if capabilities.nesting else "tensors"
        raise UsageError(f"{keep} needs a torch container; {format} holds only {held}")
    if options.metadata and not capabilities.metadata:
        problem = f"only safetensors has {option('metadata')}"
        raise UsageError(f"{problem}; in {format}, put it in the tree")
    if options.layout.views == "keep" and options.shard_bytes:
        problem = "writes whole storages, which shards would repeat and outgrow"
        raise UsageError(f'views="keep" {problem}; save one file')
    if options.folder is None and (options.config or options.copy):
        what = f"{option('config')} edits the {CONFIG} of" if options.config else ""
        what = what or f"{option('copy')} adds files to"
        raise UsageError(f"{what} a model folder; end the target with a slash")


def _ends_in_slash(target: Location) -> bool:
    return isinstance(target, str) and display_name(target).endswith(("/", os.sep))


def _check_metadata(metadata: Mapping[str, str] | None) -> Mapping[str, str]:
    if not metadata:
        return {}
    if not isinstance(metadata, Mapping):
        raise UsageError(f"{option('metadata')} must map strings to strings")
    for text in (*metadata, *metadata.values()):
        if not isinstance(text, str):
            raise UsageError(f"{option('metadata')} must map strings to strings")
        if re.search("[\ud800-\udfff]", text):
            raise UsageError(f"{option('metadata')} must be valid Unicode")
    return metadata


def parse_size(size: int | str, keyword: str) -> int:
    """Parse a number of bytes, or text such as 5GB (powers of 1000) or 512MiB (of 1024)."""
    found = re.fullmatch(
        r"\s*(\d{1,18}(?:\.\d+)?)\s*(?:([KMGT])(i?))?B?\s*", str(size), re.IGNORECASE
    )
    if found is None or not float(found[1]):
        form = "a size is a positive number of bytes, or such as 5GB"
        raise UsageError(f"{option(keyword)}: {form}; not {size!r}")
    power = "KMGT".index(found[2].upper()) + 1 if found[2] else 0
    number = int(found[1]) if found[1].isdigit() else float(found[1])
    return int(number * (1024 if found[3] else 1000) ** power)


def _folder_path(target: Location) -> str:
    sharding = f"with {option('max_shard_size')} or a final slash, the target"
    if not isinstance(target, str | os.PathLike):
        raise UsageError(f"{sharding} must be the path or URL of a folder")
    folder = os.fsdecode(target)
    if not is_url(folder) and os.path.isfile(local_path(folder).rstrip("/" + os.sep)):
        raise UsageError(f"{sharding} is a folder, not a file", file=folder)
    return folder
