"""The words of a command: file arguments as sources, and those printed for the user to run.

Globs are expanded here, since the shells of Windows do not.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import count

from ptfile.errors import UsageError
from ptfile.sources.locations import StorageOptions, is_url
from ptfile.sources.places import matches
from ptfile.text import listing, quoted


def expanded(text: str) -> list[str]:
    """The words that a Unix shell would make of it. A name that exists is itself."""
    return [text] if is_url(text) else matches(text, None)


def source_of(text: str, join: bool, storage_options: StorageOptions) -> str | list[str]:
    """An argument that stands for one checkpoint."""
    if join:
        return matches(text, storage_options)
    found = expanded(text)
    if len(found) > 1:
        raise UsageError(
            f"{quoted(text)} matches {len(found):,} files: {listing(found, 3)}; name one, or "
            "pass --join if they are the parts of one checkpoint"
        )
    return found[0]


def as_argument(source: str) -> str:
    """Spell a name for a printed command, so that a leading dash is not taken for a flag."""
    return os.path.join(os.curdir, source) if source.startswith("-") and source != "-" else source


def flags(**values: object) -> list[str]:
    """Spell a flag for each value that is not None."""
    return [f"--{n.replace('_', '-')}={value}" for n, value in values.items() if value is not None]


def free_names(stem: str, suffix: str) -> Iterator[str]:
    """Targets that replace nothing in the current folder."""
    names = (f"{stem}{number if number > 1 else ''}{suffix}" for number in count(1))
    return (name for name in names if not os.path.lexists(name))
