"""The steps from a source to written files and a report, which `convert` and `merge` share."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from ptfile import collector
from ptfile.editing.adapters.folding import Folding
from ptfile.editing.draft import Scene
from ptfile.editing.layers import LayerDrops
from ptfile.editing.maps.applying import Remapping
from ptfile.editing.matches import Narrowing
from ptfile.editing.roles import Sparing
from ptfile.editing.select import drafted, outside_key
from ptfile.errors import Error, UsageError, warn
from ptfile.formats.opener import Opener
from ptfile.models import side_files
from ptfile.models.config import source_config
from ptfile.models.folders import within
from ptfile.models.layer_counts import warn_of_layer_counts
from ptfile.models.parts import Parts
from ptfile.models.side_files import SideFiles
from ptfile.models.source import ModelSource
from ptfile.opening.damage import Damage
from ptfile.operations.convert.job import Conversion
from ptfile.operations.convert.report import (
    ConvertReport,
    Model,
    Part,
    Written,
    device_changes,
    foreign_changes,
    report_of,
)
from ptfile.sources.locations import display_name
from ptfile.text import listing, quoted
from ptfile.trees.names import Names
from ptfile.trees.roles import likely_model_key
from ptfile.wording import option
from ptfile.writing import commit
from ptfile.writing.container import plan_in_container
from ptfile.writing.model_folder import Publication, side_files_of
from ptfile.writing.plan import plan
from ptfile.writing.provenance import home_of_checkpoint, metadata_for
from ptfile.writing.side_copies import Copies

# In a folder of several parts, these edit the model at its root.
_OF_ONE_MODEL: dict[type, str] = {Folding: "lora", LayerDrops: "drop_layers", Remapping: "map"}


def run(source: ModelSource, job: Conversion) -> ConvertReport:
    request, options = job.request, job.storage_options
    if not job.force and request.folder is None:
        commit.refuse_existing(request.target, options)
    target = Opener(None, job.limits, options)
    with closing(target.open_files):
        if source.parts is None:
            model, copies = _as_one(source, job, target)
        else:
            model, copies = _part_by_part(source, source.parts, job, target)
    if not job.dry_run:
        commit.write_files(
            [*copies.files, *(file for part in model.parts for file in part.planned.files)],
            request,
            options,
            job.threads,
            job.progress,
            force=job.force,
            replacing=copies.replacing,
        )
        commit.remove_files(copies.removing, options)
    return report_of(model, copies, dry_run=job.dry_run)


def _as_one(source: ModelSource, job: Conversion, target: Opener) -> tuple[Model, Copies]:
    checkpoint, home = source.open("")
    is_folder = job.request.folder is not None
    found, weights = side_files_of(home, job.copy) if is_folder else (SideFiles({}, {}), "")
    publication = Publication(job.request, found, home._opener, target, has_parts=False)
    is_edited = is_folder or job.edits or job.filters
    config = source_config(home) if is_edited else {}  # over a network it costs a request
    publication.warn_of_stray_config(home._file, config)
    request = publication.request_for("", weights, config)
    part = _prepared(Scene(checkpoint, home, request, job.filters, config), job, publication)
    return Model(
        checkpoint._file, [part], [], checkpoint._contents.passed_over
    ), publication.copies()


def _part_by_part(
    source: ModelSource, parts: Parts, job: Conversion, target: Opener
) -> tuple[Model, Copies]:
    file, narrowing = source.file, Narrowing()
    _refuse_what_needs_a_root(parts, job, file)
    found = parts.side_files(source.opener, job.copy)
    model = Model(file, [], [], found.other_weights())
    if not source.is_open:
        side_files.warn_of_unread(model.passed_over, file)
    publication = Publication(job.request, found, source.opener, target, has_parts=True)
    for part in sorted(parts.weights, key=lambda part: not part):  # the root is found last
        checkpoint, home = source.open(part)
        config = source_config(home)
        request = publication.request_for(part, parts.weights[part], config)
        own_job = job._replace(
            edits=[edit for edit in job.edits if not (part and type(edit) in _OF_ONE_MODEL)],
            renaming=job.renaming.for_part(narrowing.note),
            config=_config_of(part, job.config, parts),
        )
        if (filters := narrowing.filters(job.filters, part, list(checkpoint))) is None:
            model.excluded.extend(within(part, name) for name in checkpoint)
            publication.configure(part, config, {}, own_job.config, (), parts.weights[part])
            warn(f"{checkpoint._file}: the filters take none of its tensors, so it gets no weights")
            continue
        scene = Scene(checkpoint, home, request, filters, config, part)
        model.parts.append(_prepared(scene, own_job, publication, narrowing))
    narrowing.check_all_matched(file)
    if not model.parts:
        raise UsageError("the filters leave out every tensor of every part", file=file)
    return model, publication.copies()


def _refuse_what_needs_a_root(parts: Parts, job: Conversion, file: str) -> None:
    if "" in parts.weights:
        return
    several = f"this folder has parts ({listing(list(parts.weights), 10)})"
    for edit in job.edits:
        if keyword := _OF_ONE_MODEL.get(type(edit)):
            problem = f"{option(keyword)} is for one model, and {several}; give one as the source"
            raise UsageError(problem, file=file)
    for key in _config_of("", job.config, parts):
        example = quoted(within(next(iter(parts.weights)), key))
        problem = f"{several}, each with a config; {option('config')} names one as in {example}"
        raise UsageError(problem, file=file)


def _config_of(part: str, keys: Mapping[str, Any], parts: Parts) -> dict[str, Any]:
    """A key is the root's, unless it begins with a part and a slash."""
    own = {}
    for key, value in keys.items():
        owners = [name for name in parts.weights if name and key.startswith(f"{name}/")]
        if max(owners, key=len, default="") == part:
            own[key.removeprefix(f"{part}/") if part else key] = value
    return own


def _prepared(
    scene: Scene, job: Conversion, publication: Publication, narrowing: Narrowing | None = None
) -> Part:
    checkpoint, request, filters = scene.checkpoint, scene.request, scene.filters
    file, limits, reshaping = checkpoint._file, checkpoint._limits, job.reshaping
    values_set = job.settings.apply(checkpoint)
    model_key = likely_model_key(checkpoint.tree, checkpoint._name_tensors().survey)
    damage = Damage(checkpoint, job.threads) if job.salvage else None
    try:
        with collector.Paused():
            aside, sparing = outside_key(checkpoint), Sparing(request, densify=reshaping.densify)
            sparing.study(checkpoint, scene.home)
            draft = drafted(scene, job.renaming, damage, job.edits)
            if narrowing:
                reshaping = reshaping.for_part(draft.tensors, narrowing.note)
                names = list(draft.tensors)
                sparing.keep_dtype = tuple(
                    narrowing.globs("keep_dtype", request.keep_dtype, scene.part, names)
                )
            rework = reshaping.for_tensors(draft.tensors, file)
            origin = home_of_checkpoint(checkpoint)
            inherited, old_names = metadata_for(draft.tree, origin), draft.source_names
            request, planned = plan_in_container(
                request,
                origin,
                lambda chosen: plan(
                    draft.tree, chosen, limits, inherited, rework, sparing, old_names
                ),
            )
            written = Names(planned.tree, limits).tensors
    except Error as error:
        raise error._at(file=file) from None
    commit.check_place(planned.files, request, job.storage_options, force=job.force)
    dtypes = {tensor.dtype.name for tensor in written.values()}
    entry = os.path.basename(display_name(planned.files[-1].target))
    config = publication.configure(
        scene.part, scene.config, draft.config, job.config, dtypes, entry
    )
    warn_of_layer_counts(list(checkpoint), list(written), config, file, draft.source_names)
    job.settings.warn_of_lost(draft.changes, request.objects, file)
    is_mapped = any(isinstance(edit, Remapping) for edit in job.edits)  # by names without a key
    report = ConvertReport(
        file=file,
        target=display_name(request.target),
        format=request.format.name,
        tensors=tuple(
            Written(
                within(scene.part, name),
                within(scene.part, draft.source_names[name]),
                tensor.dtype.name,
                tensor.shape,
            )
            for name, tensor in written.items()
        ),
        changes=(
            *values_set,
            *foreign_changes(checkpoint, draft.excluded),
            *draft.changes,
            *planned.changes,
            *device_changes(draft.tensors),
        ),
        lost=tuple(filter(filters.passes, damage.faults)) if damage else (),
        problems=damage.problems() if damage else (),
        model_key=None if job.key is not None or filters.include or is_mapped else model_key,
        excluded=(*aside, *draft.excluded),
        transposed=tuple(reshaping.transposed),
    )
    return Part(scene.part, request, planned, written, report)
