"""The options that say what is to be written. They are checked before anything is opened."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from ptfile.dtypes import ALIASES, TORCH_DTYPES, DType
from ptfile.errors import UsageError, check_choice
from ptfile.formats import table
from ptfile.formats.contract import Format, FormatCapabilities
from ptfile.formats.layout import USUAL, Layout, checked_layout
from ptfile.sources.locations import Location, display_name, is_url, local_path
from ptfile.text import quoted
from ptfile.trees.patterns import Globs, Patterns, as_list
from ptfile.wording import option
from ptfile.writing.suffixes import format_for

Tied: TypeAlias = Literal["copy", "drop"]


class WriteOptions(NamedTuple):
    target: Location
    format: Format
    holds: FormatCapabilities
    objects: str
    tied: str
    dtype: DType | None
    metadata: Mapping[str, str]
    folder: str | None = None  # the target, if it is a model folder
    shard_bytes: int = 0  # if it is one of shards
    keep_dtype: tuple[str, ...] = ()
    is_format_implied: bool = False
    layout: Layout = USUAL

    @property
    def has_levels(self) -> bool:
        """Whether its nesting is made from the dots in whole names, and is not the tree's own."""
        return self.holds.nesting and not self.holds.ties

    def in_format(self, name: str) -> WriteOptions:
        row = table.WRITABLE[name]
        return self._replace(format=row, holds=row.holds or self.holds, is_format_implied=False)


def checked_request(
    target: Location,
    *,
    format: str | None,
    objects: str,
    tied: str,
    dtype: object,
    metadata: Mapping[str, str] | None,
    max_shard_size: int | str | None,
    keep_dtype: Globs = None,
    layout: Layout | None = None,
) -> WriteOptions:
    check_choice("tied", tied, ("copy", "drop"))
    if as_list(keep_dtype) and dtype is None:
        raise UsageError(f"{option('keep_dtype')} names what {option('dtype')} spares; give both")
    shard_bytes = 0 if max_shard_size is None else parse_size(max_shard_size, "max_shard_size")
    folder = _folder_path(target) if shard_bytes or _ends_in_slash(target) else None
    is_implied = not format and folder is None
    format = format or (format_for(display_name(target)) if is_implied else "safetensors")
    check_choice("format", format, tuple(table.WRITABLE))
    row = table.WRITABLE[format]
    holds = row.holds or FormatCapabilities("")
    if objects == "keep" and folder is not None:
        raise UsageError(
            f"{option('objects', 'keep')} cannot be sharded or make a model folder, which holds only tensors"
        )
    if objects == "keep" and not holds.ties:
        held = "tensors and plain values" if holds.nesting else "tensors"
        problem = f"needs a torch container; {format} holds only {held}"
        raise UsageError(f"{option('objects', 'keep')} {problem}")
    if metadata and not holds.metadata:
        raise UsageError(
            f"only safetensors has {option('metadata')}; in {format}, put it in the tree"
        )
    layout = checked_layout(layout)
    if layout.views == "keep" and shard_bytes:
        problem = "writes whole storages, which shards would repeat and outgrow"
        raise UsageError(f'views="keep" {problem}; save one file')
    if folder is not None:  # an index maps names to files
        holds = holds._replace(nesting=False, ties=False)
    choices = (objects, tied, floating_dtype(dtype), _checked_metadata(metadata))
    spared = tuple(as_list(keep_dtype))
    return WriteOptions(
        target, row, holds, *choices, folder, shard_bytes, spared, is_implied, layout
    )


def copy_globs(globs: Globs, request: WriteOptions) -> list[str]:
    listed = list(Patterns("copy", globs))
    if listed and request.folder is None:
        problem = "adds files to a model folder; end the target with a slash"
        raise UsageError(f"{option('copy')} {problem}")
    return listed


def _ends_in_slash(target: Location) -> bool:
    return isinstance(target, str) and display_name(target).endswith(("/", os.sep))


def _checked_metadata(metadata: Mapping[str, str] | None) -> Mapping[str, str]:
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


def floating_dtype(wanted: object) -> DType | None:
    if wanted is None:
        return None
    name = str(getattr(wanted, "__name__", wanted)).removeprefix("torch.").removeprefix("mlx.core.")
    if name == "float":  # torch's word for float32, and Python's type for float64
        name = "float64" if wanted is float else "float32"
    dtype = TORCH_DTYPES.get(ALIASES.get(name, name))
    if dtype is None or dtype.kind != "f":
        choices = ", ".join(known.name for known in TORCH_DTYPES.values() if known.kind == "f")
        raise UsageError(
            f"{option('dtype')} must be a floating type ({choices}), not {quoted(name)}"
        )
    return dtype


def parse_size(size: int | str, keyword: str) -> int:
    """A number of bytes, or text such as 5GB (powers of 1000) or 512MiB (of 1024)."""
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
