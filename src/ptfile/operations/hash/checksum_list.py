"""Reads and writes lists of digests, as `sha256sum` does: `DIGEST  FILE` or `DIGEST  FILE::TENSOR`.

A line that begins with a backslash has escapes in its names. They are those of `sha256sum`, and
Python's for whatever a terminal would act on or an editor would lose.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from ptfile.errors import LimitError, UsageError
from ptfile.sources.locations import Location, StorageOptions, display_name
from ptfile.sources.places import first_bytes, numbered_lines
from ptfile.text import byte_size, printable, quoted, shorten
from ptfile.wording import option

SEPARATOR = "::"
LARGEST_LIST = 256_000_000  # bytes; the lines of 500,000 tensors take about 65 MB
_LINE = re.compile(r"(\\?)([0-9a-fA-F]{64})[ \t](?:\*|[ \t]*)(.+)")
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4}|.?)")
_LETTERS = {"\\": "\\", "n": "\n", "r": "\r", "t": "\t"}
_PADDING = " \t\xa0\ufeff\x1a"  # also the byte-order marks of joined lists, and DOS's end of file


@dataclass
class ListedFile:
    """All that a list says of one file."""

    name: str
    digest: str | None = None
    tensors: dict[str, str] = field(default_factory=dict)


def spelled(file: str, tensor: str | None = None, *, in_ascii: bool = False) -> tuple[str, str]:
    """Spell a name for a list. Return the line's start, a backslash if escaped, and the name."""
    rest = "" if tensor is None else SEPARATOR + tensor
    text = printable(file.replace("\\", "\\\\"))
    if ":" in text:
        text = re.sub(":(?=:|$)", r"\\x3a", text)
    text += printable(rest.replace("\\", "\\\\"))
    if text != text.strip():
        text = re.sub("^ | $", r"\\x20", text)
    if in_ascii:
        text = text.encode("ascii", "backslashreplace").decode()
    return "" if text == file + rest else "\\", text


def read(location: Location, options: StorageOptions) -> list[ListedFile]:
    """Read a list's files in order. An empty list or a malformed line is an error."""
    try:
        return _parse_lines(_read_lines(location, options))
    except (UsageError, LimitError) as error:
        raise error._at(file=display_name(location)) from None


def _read_lines(location: Location, options: StorageOptions) -> Iterator[tuple[int, str]]:
    """Read a list's numbered lines from a path, a URL, a file object or standard input."""
    data = None
    if location == "-":
        data = sys.stdin.buffer.read(LARGEST_LIST + 1)
    elif isinstance(location, str | os.PathLike) or hasattr(location, "read"):
        absent = "there is no such list of digests"
        data = first_bytes(location, options, LARGEST_LIST + 1, if_absent=absent)
    if not isinstance(data, bytes):
        raise UsageError(f"{option('check')} takes a path, a URL or a binary file object")
    if len(data) > LARGEST_LIST:
        most = byte_size(LARGEST_LIST)
        raise LimitError(f"it is too large for a list of digests, which has {most} at most")
    try:
        return numbered_lines(data)
    except UnicodeDecodeError:
        raise UsageError("it is no list of digests: it is not text in UTF-8 or UTF-16") from None


def _parse_lines(lines: Iterator[tuple[int, str]]) -> list[ListedFile]:
    entries: dict[str, ListedFile] = {}
    for number, padded in lines:
        line = padded.strip(_PADDING)
        if not line or line.startswith("#"):
            continue
        try:
            _parse_line(line, entries)
        except ValueError as error:
            raise UsageError(f"line {number:,}, {quoted(shorten(line, 90))}: {error}") from None
    if not entries:
        raise UsageError("it lists no digest, so nothing was checked")
    return list(entries.values())


def _parse_line(line: str, entries: dict[str, ListedFile]) -> None:
    """Add one line's digest to `entries`, or raise a `ValueError` that says what is wrong."""
    if not (found := _LINE.fullmatch(line)):
        raise ValueError("expected 64 hexadecimal digits, two spaces and a file's name")
    digest, (file, is_tensor, tensor) = found[2].lower(), found[3].partition(SEPARATOR)
    file = os.fsdecode(file.encode())  # the same bytes name it in any locale
    if found[1]:
        file, tensor = _ESCAPE.sub(_unescape, file), _ESCAPE.sub(_unescape, tensor)
    if not file or "\0" in file:
        raise ValueError("no file can have this name")
    entry = entries.get(file) or entries.setdefault(file, ListedFile(file))
    if is_tensor:
        known = entry.tensors.setdefault(tensor, digest)
    else:
        known = entry.digest = entry.digest or digest
    if known != digest:
        raise ValueError("an earlier line gives another digest for this name")


def _unescape(escape: re.Match[str]) -> str:
    if len(escape[1]) > 1:
        return chr(int(escape[1][1:], 16))
    if escape[1] not in _LETTERS:
        raise ValueError(f"{quoted(escape[0])} is no escape")
    return _LETTERS[escape[1]]
