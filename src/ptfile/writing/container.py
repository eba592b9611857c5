"""Chooses the container in which kept objects are written, when no format is given."""

from __future__ import annotations

import os
from collections.abc import Callable

from ptfile.errors import UnsupportedError, warn
from ptfile.formats import table
from ptfile.sources.locations import display_name
from ptfile.tensors.source_info import SourceInfo
from ptfile.wording import option
from ptfile.writing.plan import Plan
from ptfile.writing.provenance import identify_file
from ptfile.writing.suffixes import PICKLE_SUFFIXES, suffix_of
from ptfile.writing.target import WriteOptions


def follows_source(options: WriteOptions) -> bool:
    """Whether the container is still to be chosen, after the source's."""
    return options.objects == "keep" and options.is_format_implied


def plan_in_container(
    options: WriteOptions, source: SourceInfo | None, plan: Callable[[WriteOptions], Plan]
) -> Plan:
    """Plan in the source's container if the target is named like it, as its program expects that."""
    if not follows_source(options):
        return plan(options)
    name = display_name(options.target)
    if source is None or source.format == "compressed":
        if suffix_of(name) in PICKLE_SUFFIXES:
            advice = f"{option('format', 'pickle')} is for pickle.load"
            warn(f"{name}: it is written for torch.load; {advice}")
        return plan(options)
    row = table.BY_NAME.get(source.format)
    is_alike = suffix_of(source.file) == suffix_of(name)
    if not is_alike or row is None or row.role == "wrapper" or row.module.startswith("sharded."):
        return plan(options)
    if row.holds is None and suffix_of(name) in row.suffixes:
        raise UnsupportedError(
            f"a {row.name} file cannot be written back, and its own program would not load a "
            f"torch zip; give the target another suffix, or {option('format', 'zip')}",
            file=source.file,
        )
    obstacle = ""
    if row.holds is None and not source.is_part:
        obstacle = f"a {row.name} file cannot be written back"
    elif row.holds and row.is_foreign:
        obstacle = f"{row.name} cannot keep objects"
    elif row.holds and row.holds.nesting:
        options = options.in_format(row.name)
    try:
        planned = plan(options)
    except UnsupportedError as error:
        if options.format.name == "zip":
            raise
        obstacle, planned = error._problem, plan(options.in_format("zip"))
    if obstacle:
        warn(f"{name}: it is written as a torch zip, unlike its source, since {obstacle}")
    if source.wrappers:
        warn(f"{name}: it is written without the source's {' and '.join(source.wrappers)}")
    return planned


def needs_own_suffix(source: str) -> bool:
    """Whether an output that is named .pt would lose this source's container."""
    origin = identify_file(source)
    if origin is None and not os.path.isdir(source):
        return suffix_of(display_name(source)) in PICKLE_SUFFIXES
    return origin is not None and origin.format in ("legacy", "pickle")
