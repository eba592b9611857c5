"""The steps from a source to written files and a report, which `convert` and `merge` share."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from ptfile import collector
from ptfile.checkpoint import Checkpoint
from ptfile.editing.draft import Draft, EditContext
from ptfile.editing.finishing import describe_weights, finish
from ptfile.editing.options import Matches, Options
from ptfile.editing.pipeline import Pipeline
from ptfile.errors import Error, UnsupportedError, UsageError
from ptfile.losses import Loss
from ptfile.models import side_files
from ptfile.models.config import REMOVED, edited
from ptfile.models.folders import within
from ptfile.models.parts import Parts
from ptfile.models.source import ModelSource
from ptfile.opening.inputs import Input
from ptfile.operations.convert.report import ConvertReport, PlannedPart, make_report
from ptfile.text import counted, listing, quoted, shorten
from ptfile.trees.patterns import Filters
from ptfile.wording import option
from ptfile.writing import commit
from ptfile.writing.container import check_folder_source, plan_in_container
from ptfile.writing.kept_config import check_config_beside
from ptfile.writing.model_folder import ModelFolderWriter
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
        with collector.Paused():
            if model.parts:
                refuse_what_needs_a_root(model.parts, pipeline, target, model.file)
            contexts = open_parts(model, target, held)
            folder, passed_over = _start_folder(model, contexts, target, held)
            drafts = [pipeline.apply(source.tree, context) for source, context in contexts]
            drafts[0].context.matches.check()
            parts = [_plan_part(draft, model.parts) for draft in drafts]
            _check_destination(parts, folder, model)
        if folder:
            folder.write()
        elif parts[0].plan and not target.dry_run:
            commit.write_files(parts[0].plan.files, target)
        with collector.Paused():
            return make_report(model.file, parts, folder, passed_over, options)


def open_parts(
    model: ModelSource, target: WriteOptions, held: ExitStack
) -> list[tuple[Checkpoint, EditContext]]:
    """Open each part of a model, the root last. A source that is one checkpoint has the part ""."""
    matches, opened = Matches(), []
    for part in sorted(model.parts.weights if model.parts else [""], key=lambda part: not part):
        source, original = model.open(part)
        context = EditContext(
            source._file,
            source._limits,
            target.objects,
            held,
            target.accepted,
            target,
            source=source,
            opened=original,
            origin=describe_source(source),
            part=part,
            model=model,
            matches=matches,
        )
        opened.append((source, context))
    return opened


def _start_folder(
    model: ModelSource,
    opened: list[tuple[Checkpoint, EditContext]],
    target: WriteOptions,
    held: ExitStack,
) -> tuple[ModelFolderWriter | None, Sequence[str]]:
    """Find the side files for a target folder, and tell each part where its weights go.

    Also list the weights in the source that are not read.
    """
    original = opened[0][1].opened
    assert original is not None
    passed_over = [n for n in original._contents.passed_over if not model.is_folded_in(n)]
    if target.folder is None:
        check_folder_source(target, original)
        return None, passed_over
    if model.parts:
        found, names = model.parts.side_files(model.opener, target.copy), model.parts.weights
        passed_over = [n for n in found.other_weights() if not model.is_folded_in(n)]
        side_files.warn_of_unread([] if model.is_open else passed_over, model.file)
    else:
        found, name = side_files.find_beside(original, target.copy)
        names = {"": name}
    if model.has_adapters:
        found = side_files.without_adapter_config(found)
    folder = ModelFolderWriter(target, found, model.list_files(), model.opener.limits, held)
    for source, context in opened:
        context.target_config = folder.read_kept_config(context.part)
        config = context.target_config or context.config
        tensors = () if model.has_adapters else source  # whose names may tell an adapter
        context.target = folder.locate_weights(context.part, names[context.part], config, tensors)
    return folder, passed_over


def refuse_what_needs_a_root(
    parts: Parts, pipeline: Pipeline, target: WriteOptions, file: str
) -> None:
    if "" in parts.weights:
        return
    several = f"this folder has parts ({listing(list(parts.weights), 10)})"
    for keyword in pipeline.root_keywords:
        problem = f"{option(keyword)} is for one model, and {several}; give one as the source"
        raise UsageError(problem, file=file)
    for key in select_config_keys("", target.config, parts):
        example = quoted(within(next(iter(parts.weights)), key))
        problem = f"{several}, each with a config; {option('config')} names one as in {example}"
        raise UsageError(problem, file=file)


def select_config_keys(part: str, keys: Mapping[str, Any], parts: Parts | None) -> dict[str, Any]:
    """Take the keys that are meant for one part: the root's, unless one begins with another part."""
    own = {}
    for key, value in keys.items():
        owners = [n for n in (parts.listed if parts else ()) if n and key.startswith(f"{n}/")]
        if max(owners, key=len, default="") == part:
            own[key.removeprefix(f"{part}/") if part else key] = value
    return own


def _plan_part(draft: Draft, parts: Parts | None) -> PlannedPart:
    """Finish a draft, and plan its files."""
    context, target = draft.context, draft.context.target
    assert target is not None
    finished = finish(draft)
    if parts and draft.excluded and not draft.entries:
        problem = f"the filters take none of the tensors of the part {quoted(context.part or '.')}"
        loss = Loss("incomplete", problem, "convert the other parts by their paths")
        context.accepted.require(loss, file=parts.folder.name)
        return PlannedPart(draft, finished, None)
    try:
        if not (draft.entries or draft.lost):
            _refuse_emptiness(draft, target)
        planned = plan_in_container(
            target,
            context.origin,
            lambda chosen: plan(finished.tree, chosen, context.limits, finished.metadata),
        )
    except Error as error:
        raise error._at(file=context.file) from None
    return PlannedPart(draft, finished, planned)


def _check_destination(
    parts: list[PlannedPart], folder: ModelFolderWriter | None, model: ModelSource
) -> None:
    """Hand the plans to the target folder, or check the one file against what lies around it."""
    if not any(part.plan for part in parts):
        raise UsageError("the filters leave out every tensor of every part", file=model.file)
    for draft, finished, planned in parts:
        if planned is None:
            continue
        context, target = draft.context, planned.options
        describe = partial(describe_weights, draft, finished, planned)
        if folder:
            asked = select_config_keys(context.part, target.config, model.parts)
            folder.add_part(context.part, target, planned.files, describe(), asked)
        else:
            commit.check_file_target(planned.files, target, inputs := model.list_files())
            check_config_beside(target, describe, context.limits, inputs)
            _report_needed_keys(draft)
    if folder and model.parts:
        for part in (name for name in model.parts.listed if name not in model.parts.weights):
            if asked := select_config_keys(part, target.config, model.parts):
                folder.configure_weightless(part, asked)


def _report_needed_keys(draft: Draft) -> None:
    """Tell what the source's config needs in order to describe a target that is one file."""
    changes = draft.config_changes
    for change in edited(draft.context.config, changes).changes if changes else ():
        new = changes[change.name]
        value = "it removed" if new is REMOVED else shorten(json.dumps(new))
        detail = f"no config is written; the model's own needs {value}"
        draft.report("config", change.name, detail, "needed")


def _refuse_emptiness(draft: Draft, target: WriteOptions) -> None:
    """Refuse to write a file without tensors, unless the source has none or values were chosen."""
    is_flat = not target.capabilities.nesting
    if not is_flat and draft.unnamed:  # they stay inside kept objects
        return
    unnamed, values = (
        [change.name or "(root)" for change in draft.changes if change.kind == kind]
        for kind in ("unnamed", "value")
    )
    # The tensors that `include` does not take were not asked for.
    excluded = list(filter(Filters(draft.filters.include, None).passes, draft.excluded))
    if unnamed:
        what = f"{counted(len(unnamed), 'unnamed tensor')} ({listing(unnamed)})"
        where = f"the data is in {what}, which {option('all_tensors', True)} takes"
    elif excluded or (is_flat and draft.excluded):
        where = f"the filters leave out every one ({listing(draft.excluded)})"
    elif values and is_flat:
        where = (
            f"the data is in values that are no tensors ({listing(values)}), which "
            f"{option('format', 'zip')} can hold"
        )
    else:
        return
    problem = f"the {target.format.name} file would hold no tensor: {where}"
    if is_flat:
        raise UnsupportedError(problem)
    draft.context.accepted.require(Loss("incomplete", problem))
