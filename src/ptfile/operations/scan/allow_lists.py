"""Reads the files of `scan`'s `allow_file`: a glob on each line, and comments after #."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from ptfile.errors import UsageError
from ptfile.sources.locations import StorageOptions, display_name
from ptfile.sources.places import exists, small_file
from ptfile.sources.user_files import numbered_lines
from ptfile.text import byte_size, quoted, shorten
from ptfile.wording import option

AllowFiles: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None
LARGEST_LIST = 1_000_000
_STRAY = r"[^\w.*?\[\]!<>-]"  # a function's name may have <locals> in it


def read_allow_lists(files: AllowFiles, options: StorageOptions) -> list[str]:
    """Read the globs of one allow-list, or of several."""
    listed = files if isinstance(files, Iterable) and not isinstance(files, str) else [files]
    return [glob for file in listed if file is not None for glob in _read_globs(file, options)]


def _read_globs(file: object, options: StorageOptions) -> Iterator[str]:
    """Yield the globs of one file, and refuse a line that cannot be a glob."""
    if not isinstance(file, str | os.PathLike):
        raise UsageError(f"{option('allow_file')} takes paths, not {type(file).__name__}")
    location = os.fsdecode(file)
    name = display_name(location)
    if exists(location, options) is False:
        raise UsageError(f"the file of {option('allow_file')} does not exist", file=name)
    data = small_file(location, options, LARGEST_LIST + 1)
    if len(data) > LARGEST_LIST:
        raise UsageError(f"an allow-list holds {byte_size(LARGEST_LIST)} at most", file=name)
    # A comment may be in any code page. In a glob, what could not be decoded is a mistake.
    for number, line in numbered_lines(data, "replace"):
        if glob := line.partition("#")[0].replace("\ufeff", "").strip():
            if mistake := _find_mistake(glob):
                raise UsageError(f"line {number}: {quoted(shorten(glob, 60))} {mistake}", file=name)
            yield glob


def _find_mistake(glob: str) -> str | None:
    """Say why a line cannot be a glob for globals, or return None if it can."""
    if stray := re.search(_STRAY, glob):
        return f"has {stray[0]!a} in it; write one bare glob on each line, such as numpy.*"
    if glob.startswith(("!", "-", ".")) or glob.endswith("."):
        return "is no global's name; write one such as argparse.Namespace, or numpy.*"
    if not re.search(r"[.*?]", glob):
        return "can match no global; write module.name, or module.* for all of a module"
    return None
