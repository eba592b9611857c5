"""What `convert` or `merge` is asked to do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ptfile.editing.draft import Edit
from ptfile.editing.rename import Renaming
from ptfile.editing.set_values import Settings
from ptfile.editing.transpose import Reshaping
from ptfile.limits import Limits
from ptfile.sources.jobs import Progress
from ptfile.sources.locations import StorageOptions
from ptfile.trees.patterns import Filters
from ptfile.trees.selection import Key
from ptfile.writing.target import WriteOptions


class Conversion(NamedTuple):
    """The options, checked as far as they can be with nothing open."""

    request: WriteOptions
    key: Key
    member: str | int | None
    all_tensors: bool
    concat: Mapping[str, int]
    salvage: bool
    settings: Settings
    filters: Filters
    edits: Sequence[Edit]
    renaming: Renaming
    reshaping: Reshaping
    config: Mapping[str, Any]
    copy: Sequence[str]
    dry_run: bool
    force: bool
    limits: Limits | None
    storage_options: StorageOptions
    threads: int | None
    progress: Progress | None
