"""The small text files that a user names in an option: maps, lists of digests and allow-lists."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator

from ptfile.errors import UsageError
from ptfile.sources import places
from ptfile.sources.locations import Location, StorageOptions


def first_bytes(location: Location, options: StorageOptions, most: int, *, if_absent: str) -> bytes:
    if not isinstance(location, str | os.PathLike):
        return location.read(most)
    data = places.small_file(os.fspath(location), options, most)
    if not data and places.exists(os.fspath(location), options) is False:
        raise UsageError(if_absent)
    return data


def numbered_lines(data: bytes, errors: str = "strict") -> Iterator[tuple[int, str]]:
    """Of text in UTF-8, UTF-16 or UTF-32, with any system's line ends."""
    return enumerate(re.split(r"\r*\n|\r", data.decode(json.detect_encoding(data), errors)), 1)
