"""Chooses or checks the container of a target for which no format is given, by its source."""

from __future__ import annotations

import os
from collections.abc import Callable

from ptfile.checkpoint import Checkpoint
from ptfile.errors import UnsupportedError, warn
from ptfile.formats import table
from ptfile.formats.contract import Format
from ptfile.losses import Loss
from ptfile.models.folders import folder_of, has_config
from ptfile.sources.locations import display_name
from ptfile.tensors.source_info import SourceInfo
from ptfile.wording import option
from ptfile.writing.plan import Plan
from ptfile.writing.provenance import identify_file
from ptfile.writing.suffixes import PICKLE_SUFFIXES, check_suffix, names_one_file, suffix_of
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
            problem = "nothing tells whether pickle.load or torch.load is to read it"
            advice = f"give {option('format', 'pickle')} or {option('format', 'zip')}"
            options.accepted.require(Loss("guess", problem, advice), file=name)
        return plan(options)
    row = table.BY_NAME.get(source.format)
    is_alike = suffix_of(source.file) == suffix_of(name)
    if not is_alike or row is None or row.role == "wrapper" or row.module.startswith("sharded."):
        return plan(options)
    if obstacle := _find_obstacle(source, row, suffix_of(name)):
        plan(options.in_format("zip"))  # if that fails too, its advice is the one that works
        raise _unlike_source(obstacle, source)
    if row.holds and row.holds.nesting:
        options = options.in_format(row.name)
    try:
        return plan(options)
    except UnsupportedError as error:
        if options.format.name == "zip":
            raise
        planned = plan(options.in_format("zip"))
        if options.format.name == "pickle":
            raise _unlike_source(error._problem, source) from None
        # torch.load reads each of torch's containers.
        warn(f"{name}: it is written as a torch zip, unlike its source, since {error._problem}")
        return planned


def _find_obstacle(source: SourceInfo, row: Format, suffix: str) -> str:
    """Say why kept objects cannot be written in their source's container, if so."""
    if source.wrappers and suffix:
        return f"its {' and '.join(source.wrappers)} cannot be written back"
    if row.holds is None and (not source.is_part or suffix in row.suffixes):
        return f"a {row.name} file cannot be written back"
    return f"{row.name} cannot keep objects" if row.holds and row.is_foreign else ""


def _unlike_source(obstacle: str, source: SourceInfo) -> UnsupportedError:
    return UnsupportedError(
        f"{obstacle}, and its own program would not load a torch zip",
        advice=f"give the target another suffix, or {option('format', 'zip')}",
        file=source.file,
    )


def check_folder_source(options: WriteOptions, source: Checkpoint) -> None:
    """Refuse to make one file of a model folder, under a name that only lacks its slash."""
    if not options.is_format_implied or names_one_file(options.target):
        return
    if options.format.name == "zip" and not follows_source(options):
        check_suffix(options.target)  # such a name lacks more than a slash
    model = folder_of(source)
    if model and not model.weights and has_config(model.folder):
        problem = "the source is a model folder, and this would be one file without its config"
        advice = "end the target with a slash for a folder, or with a suffix such as .safetensors"
        options.accepted.require(
            Loss("incomplete", problem, advice), file=display_name(options.target)
        )


def needs_own_suffix(source: str) -> bool:
    """Whether an output that is named .pt would lose this source's container."""
    origin = identify_file(source)
    if origin is None and not os.path.isdir(source):
        return suffix_of(display_name(source)) in PICKLE_SUFFIXES
    return origin is not None and origin.format in ("legacy", "pickle")
