"""The container in which kept objects are written, when no format is given."""

from __future__ import annotations

import os
from collections.abc import Callable

from ptfile.errors import UnsupportedError, warn
from ptfile.formats import table
from ptfile.sources.locations import display_name
from ptfile.tensors.source_info import SourceInfo
from ptfile.wording import option
from ptfile.writing.plan import Plan
from ptfile.writing.provenance import home_at
from ptfile.writing.suffixes import PICKLE_SUFFIXES, suffix_of
from ptfile.writing.target import WriteOptions


def is_container_open(request: WriteOptions) -> bool:
    return request.objects == "keep" and request.is_format_implied


def plan_in_container(
    request: WriteOptions, home: SourceInfo | None, plan: Callable[[WriteOptions], Plan]
) -> tuple[WriteOptions, Plan]:
    """In the source's container, if the target is named like it: its program expects that."""
    if not is_container_open(request):
        return request, plan(request)
    name = display_name(request.target)
    if home is None or home.format == "compressed":
        if suffix_of(name) in PICKLE_SUFFIXES:
            advice = f"{option('format', 'pickle')} is for pickle.load"
            warn(f"{name}: it is written for torch.load; {advice}")
        return request, plan(request)
    row = table.BY_NAME.get(home.format)
    is_alike = suffix_of(home.file) == suffix_of(name)
    if not is_alike or row is None or row.role == "wrapper" or row.module.startswith("sharded."):
        return request, plan(request)
    if row.holds is None and suffix_of(name) in row.suffixes:
        raise UnsupportedError(
            f"a {row.name} file cannot be written back, and its own program would not load a "
            f"torch zip; give the target another suffix, or {option('format', 'zip')}",
            file=home.file,
        )
    obstacle = ""
    if row.holds is None and not home.is_part:
        obstacle = f"a {row.name} file cannot be written back"
    elif row.holds and row.is_foreign:
        obstacle = f"{row.name} cannot keep objects"
    elif row.holds and row.holds.nesting:
        request = request.in_format(row.name)
    try:
        planned = plan(request)
    except UnsupportedError as error:
        if request.format.name == "zip":
            raise
        request, obstacle = request.in_format("zip"), str(error).partition(";")[0]
        planned = plan(request)
    if obstacle:
        warn(f"{name}: it is written as a torch zip, unlike its source, since {obstacle}")
    if home.wrappers:
        warn(f"{name}: it is written without the source's {' and '.join(home.wrappers)}")
    return request, planned


def needs_own_suffix(source: str) -> bool:
    """Whether an output that is named .pt would lose this source's container."""
    home = home_at(source)
    if home is None and not os.path.isdir(source):
        return suffix_of(display_name(source)) in PICKLE_SUFFIXES
    return home is not None and home.format in ("legacy", "pickle")
