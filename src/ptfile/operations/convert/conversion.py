"""The steps from a source to written files and a report, which `convert` and `merge` share."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

from ptfile import collector
from ptfile.editing.draft import Draft, EditContext
from ptfile.editing.finishing import finish
from ptfile.editing.options import Matches, Options
from ptfile.editing.pipeline import Pipeline
from ptfile.errors import Error, UnsupportedError, UsageError, warn
from ptfile.formats.opener import Opener
from ptfile.models import side_files
from ptfile.models.folders import within
from ptfile.models.layer_counts import warn_of_layer_counts
from ptfile.models.parts import Parts
from ptfile.models.side_files import SideFiles
from ptfile.models.source import ModelSource
from ptfile.opening.inputs import Input
from ptfile.operations.convert.report import ConvertReport, PlannedPart, make_report
from ptfile.sources.locations import display_name
from ptfile.text import counted, listing, quoted
from ptfile.wording import option
from ptfile.writing import commit
from ptfile.writing.container import plan_in_container
from ptfile.writing.model_folder import ModelFolderWriter, side_files_of
from ptfile.writing.plan import plan
from ptfile.writing.provenance import describe_source
from ptfile.writing.target import WriteOptions, parse_write_options


def run_conversion(source: Input, options: Options) -> ConvertReport:
    """Open a source, edit each of its parts, plan all the files, and only then write them."""
    target, pipeline = parse_write_options(options), Pipeline(options)
    with ExitStack() as held:
        model = ModelSource(source, options, held, for_folder=target.folder is not None)
        if not target.force and target.folder is None:
            commit.refuse_existing(target.target, target.storage_options)
        existing = Opener(None, options["limits"], target.storage_options)
        with closing(existing.open_files), collector.Paused():
            drafts, folder = _draft_parts(model, pipeline, target, existing, held)
            parts = [_plan_part(draft, folder, model.parts) for draft in drafts]
            copies = folder.copies()
        if not options["dry_run"]:
            weights = [file for part in parts if part.plan for file in part.plan.files]
            commit.write_files([*copies.files, *weights], target, copies.replacing)
            commit.remove_files(copies.removing, target.storage_options)
        return make_report(model.file, parts, copies, folder.passed_over, options)


def _draft_parts(
    model: ModelSource, pipeline: Pipeline, target: WriteOptions, existing: Opener, held: ExitStack
) -> tuple[list[Draft], ModelFolderWriter]:
    """Apply the pipeline to each part of a model. A source that is one checkpoint has the part ""."""
    parts, matches, drafts = model.parts, Matches(), []
    if parts:
        _refuse_what_needs_a_root(parts, pipeline, target, model.file)
        opened = {part: model.open(part) for part in sorted(parts.weights, key=lambda p: not p)}
        found, weights = parts.side_files(model.opener, target.copy), parts.weights
        passed_over, opener = found.other_weights(), model.opener
        side_files.warn_of_unread([] if model.is_open else passed_over, model.file)
    else:
        opened = {"": model.open("")}
        original, is_folder = opened[""][1], target.folder is not None
        found, name = side_files_of(original, target.copy) if is_folder else (SideFiles({}, {}), "")
        weights, passed_over, opener = (
            {"": name},
            list(original._contents.passed_over),
            original._opener,
        )
    folder = ModelFolderWriter(target, found, opener, existing, passed_over, has_parts=bool(parts))
    for part, (checkpoint, original) in opened.items():
        context = EditContext(
            checkpoint._file,
            checkpoint._limits,
            target.objects,
            held,
            target.accepted,
            source=checkpoint,
            opened=original,
            origin=describe_source(checkpoint),
            part=part,
            model=model,
            matches=matches,
        )
        config = {} if target.folder is None else context.config
        folder.warn_of_stray_config(original._file, config)
        context.target = folder.request_for(part, weights[part], config)
        drafts.append(pipeline.apply(checkpoint.tree, context))
    matches.check()
    if parts and all(draft.excluded and not draft.entries for draft in drafts):
        raise UsageError("the filters leave out every tensor of every part", file=model.file)
    return drafts, folder


def _refuse_what_needs_a_root(
    parts: Parts, pipeline: Pipeline, target: WriteOptions, file: str
) -> None:
    if "" in parts.weights:
        return
    several = f"this folder has parts ({listing(list(parts.weights), 10)})"
    for keyword in pipeline.root_keywords:
        problem = f"{option(keyword)} is for one model, and {several}; give one as the source"
        raise UsageError(problem, file=file)
    for key in _select_config_keys("", target.config, parts):
        example = quoted(within(next(iter(parts.weights)), key))
        problem = f"{several}, each with a config; {option('config')} names one as in {example}"
        raise UsageError(problem, file=file)


def _select_config_keys(part: str, keys: Mapping[str, Any], parts: Parts | None) -> dict[str, Any]:
    """Take the keys that are meant for one part: the root's, unless one begins with another part."""
    own = {}
    for key, value in keys.items():
        owners = [n for n in (parts.weights if parts else ()) if n and key.startswith(f"{n}/")]
        if max(owners, key=len, default="") == part:
            own[key.removeprefix(f"{part}/") if part else key] = value
    return own


def _plan_part(draft: Draft, folder: ModelFolderWriter, parts: Parts | None) -> PlannedPart:
    """Finish a draft, plan its files, and bring its config up to date."""
    context, target = draft.context, draft.context.target
    assert target is not None and context.source is not None
    asked = _select_config_keys(context.part, target.config, parts)
    config = context.config if draft.is_edited or target.folder is not None else {}
    finished = finish(draft)
    if parts and draft.excluded and not draft.entries:
        folder.configure(context.part, config, {}, asked, (), None, parts.weights[context.part])
        warn(f"{context.file}: the filters take none of its tensors, so it gets no weights")
        return PlannedPart(draft, finished.rounding, None)
    try:
        if not (target.capabilities.nesting or draft.entries or draft.lost):
            _refuse_emptiness(draft, target.format.name)
        planned = plan_in_container(
            target,
            context.origin,
            lambda chosen: plan(finished.tree, chosen, context.limits, finished.metadata),
        )
    except Error as error:
        raise error._at(file=context.file) from None
    commit.check_place(planned.files, planned.options)
    written = {name: entry for name, entry in draft.entries.items() if name not in planned.dropped}
    dtypes = {entry.dtype.name for entry in written.values()}
    entry_file = os.path.basename(display_name(planned.files[-1].target))
    config = folder.configure(
        context.part, config, draft.config_changes, asked, dtypes, draft.cast_dtype, entry_file
    )
    if config:
        source_names = {name: entry.source_name for name, entry in written.items()}
        warn_of_layer_counts(
            list(context.source), list(written), config, context.file, source_names
        )
    return PlannedPart(draft, finished.rounding, planned)


def _refuse_emptiness(draft: Draft, format: str) -> None:
    """Refuse to write a file without tensors, unless the source holds nothing either."""
    unnamed, values = (
        [change.name or "(root)" for change in draft.changes if change.kind == kind]
        for kind in ("unnamed", "value")
    )
    if unnamed:
        what = f"{counted(len(unnamed), 'unnamed tensor')} ({listing(unnamed)})"
        where = f"the data is in {what}, which {option('all_tensors', True)} takes"
    elif draft.excluded:
        where = f"the filters leave out every one ({listing(draft.excluded)})"
    elif values:
        where = (
            f"the data is in values that are no tensors ({listing(values)}), which "
            f"{option('format', 'zip')} can hold"
        )
    else:
        return
    raise UnsupportedError(f"the {format} file would hold no tensor: {where}")
