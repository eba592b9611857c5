"""Tells which of many files are only parts of the others' models, so that each model counts once."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress

from ptfile.errors import Error
from ptfile.formats.members import parents_of
from ptfile.formats.opener import Opener
from ptfile.formats.sniffing import FileKind, could_hold_code
from ptfile.sources.locations import StorageOptions, display_name, is_url, local_path

_NAMES_OTHERS = re.compile(r"(?i)(-of-[0-9]{5}\.gguf|\.onnx|\.zt)$")


def find_parts(paths: Collection[str], options: StorageOptions) -> set[str]:
    """Find the paths that are read with another one: a split GGUF's parts, and ONNX's data files."""
    places = {path: _locate(path) for path in paths}
    # Only a model that has a possible part in or below its folder is opened.
    possible = {place: path for path, place in places.items() if not place.endswith(".onnx")}
    counts = Counter(folder for place in possible for folder in parents_of(place))
    parts: set[str] = set()
    for path, place in places.items():
        others = counts[parents_of(place)[-1]] - (place in possible)
        if others and path not in parts and _NAMES_OTHERS.search(place):
            read = {_locate(name) for name in _list_files_read(path, options)}
            parts.update(possible[other] for other in read - {place} if other in possible)
    return parts


def _locate(path: str) -> str:
    if is_url(path):
        return display_name(path)
    return os.path.abspath(local_path(path)).replace(os.sep, "/")


def _list_files_read(path: str, options: StorageOptions) -> Iterator[str]:
    """Yield a model's files, but none that another loader would take: naming one must not hide it."""
    opener = Opener(storage_options=options, tolerant=True)
    try:
        with suppress(Error, OSError):  # the operation will say what is wrong
            format = opener.open(path).format
            for source in list(opener.open_files.sources):
                kind = FileKind(source)
                is_own = kind.format is None or kind.format.name == format
                if is_own and not (kind.is_pickle or could_hold_code(source, opener)):
                    yield source.name
    finally:
        opener.open_files.close()
