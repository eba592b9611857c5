"""`save`: a tree of arrays and plain values as a checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

from ptfile import collector
from ptfile.checkpoint import Checkpoint
from ptfile.editing.draft import EditContext
from ptfile.editing.finishing import Finished, describe_weights, finish
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Pipeline
from ptfile.errors import Error, check_choice, warn
from ptfile.float_mode import in_default_float_mode
from ptfile.formats.layout import Layout
from ptfile.formats.open_files import checked_limits
from ptfile.formats.table import WritableFormat
from ptfile.limits import Limits
from ptfile.losses import Loss
from ptfile.models.side_files import SideFiles
from ptfile.opening.inputs import opened
from ptfile.opening.live_containers import resolve_containers
from ptfile.reports import Change
from ptfile.sources.jobs import Progress
from ptfile.sources.locations import Location, StorageOptions, display_name
from ptfile.tensors.adapters import attributes_of
from ptfile.tensors.base import PARAMETER, PLAIN, Form
from ptfile.tensors.source_info import SourceInfo
from ptfile.text import counted, listing
from ptfile.trees.copying import copied, is_own_object
from ptfile.trees.graph import Graph
from ptfile.trees.patterns import Globs
from ptfile.writing import commit, provenance
from ptfile.writing.config_beside import check_config_beside
from ptfile.writing.container import follows_source, plan_in_container
from ptfile.writing.hashes import is_own_hash
from ptfile.writing.model_folder import ModelFolderWriter
from ptfile.writing.plan import Plan, plan
from ptfile.writing.target import Tied, WriteOptions, parse_write_options


@in_default_float_mode
def save(
    tree: Any,
    target: Location,
    *,
    format: WritableFormat | None = None,
    objects: Literal["error", "plain", "keep"] = "error",
    metadata: Mapping[str, str] | None = None,
    dtype: object = None,
    keep_dtype: Globs = None,
    max_shard_size: int | str | None = None,
    tied: Tied = "copy",
    layout: Layout | None = None,
    accept: str | Iterable[str] | None = None,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> None:
    """Write a tree as a checkpoint. A path is replaced atomically, and the tree is not edited.

    Args:
        tree: Containers and plain values, with NumPy, torch, JAX or MLX arrays or lazy tensors.
        target: A path, a URL or a binary file object. With a final slash or `max_shard_size`,
            a model folder.
        format: By default after the target's suffix, or safetensors for shards. Kept objects
            stay in their source's container, if the target has the source's suffix. If the
            source is not known, they take the container of the file that they replace.
        objects: What becomes of a value that `weights_only=True` would refuse: an "error", its
            nearest "plain" form, or "keep" to write it back as it was read.
        metadata: Strings for the header of a safetensors file; by default, those of the file that
            the tensors came from.
        dtype: A floating type, or its name, to which floating tensors are cast. An overflow is
            refused, and what the cast would break, such as a quantizer's scales, is spared.
        keep_dtype: Globs for further tensors or subtrees to spare.
        max_shard_size: Write shards with at most this size of tensors, such as "5GB", and an index.
        tied: In a format without sharing, "copy" a tensor under each name, or "drop" the later.
        layout: For zip, legacy and tar: views, byte order, pickle protocol, zip64, compression
            and device tag.
        accept: The kinds of loss to let through, such as "overflow". A refusal names its kind.
        limits: How much a file may ask for.
        storage_options: For fsspec, where there is a URL.
        threads: By default one a core up to 8, or 12 for a URL.
        progress: Called with the bytes done and the total.

    Raises:
        UnsupportedError: The format cannot hold something in the tree, or a choice of `layout`.
        CorruptError: A tensor is damaged, or is sparse with indices out of bounds.
        UsageError: The options are wrong, or do not go together.

    Example:
        >>> ptfile.save({"w": np.ones((2, 3), np.float32)}, "half.safetensors", dtype="float16")
        >>> ptfile.load("half.safetensors")["w"].dtype
        dtype('float16')
    """
    options = Options(locals() | {"force": True, "tree": None})
    check_choice("objects", objects, ("error", "plain", "keep"))
    file, limits = display_name(target), checked_limits(limits)
    destination, pipeline = parse_write_options(options), Pipeline(options)
    with ExitStack() as held:
        context = EditContext(file, limits, objects, held, options["accept"], destination)
        context.is_callers_tree, folder = True, None
        if destination.folder is not None:
            folder = ModelFolderWriter(
                destination, SideFiles({}, {}), (), limits, held, is_force_implied=True
            )
            context.target_config = folder.read_kept_config("")
        try:
            with collector.Paused():
                draft = pipeline.apply(_take_tree(tree, context, options), context)
                context.matches.check()
                finished = finish(draft)
                if folder:
                    config = context.target_config
                    destination = folder.locate_weights("", "", config, draft.entries)
                planned = plan_in_container(
                    destination,
                    context.origin,
                    lambda chosen: plan(finished.tree, chosen, limits, finished.metadata),
                )
                if metadata is None:
                    _check_replaced_metadata(finished, planned, limits)
        except Error as error:
            raise error._at(file=file) from None
        _warn_of_losses(draft.changes + planned.changes, planned, file)
        destination, describe = planned.options, partial(describe_weights, draft, finished, planned)
        if folder:
            folder.add_part("", destination, planned.files, describe(), {})
            folder.write()
            return
        if context.source is not None and all(_is_bare(e.leaf) for e in draft.entries.values()):
            destination = destination._replace(objects="error")  # no object is written back
        commit.check_file_target(planned.files, destination, ())
        check_config_beside(destination, describe, limits, ())
        commit.write_files(planned.files, destination)


def _take_tree(tree: Any, context: EditContext, options: Options) -> Any:
    """Return the caller's tree as the pipeline takes it, and note where it came from."""
    target, limits, keep = context.target, context.limits, context.objects == "keep"
    assert target is not None
    tree = resolve_containers(tree, keep=keep)
    if options["metadata"] is None or isinstance(tree, Checkpoint) or follows_source(target):
        context.origin = _find_origin(tree, target, limits)
    if isinstance(tree, Checkpoint):
        context.source, context.opened = tree, tree
        tree = provenance.current_tensors(tree, target.target, context.accepted, keep=keep)
        if options["dtype"] is not None:  # arrays may have been put into its tree
            context.source = context.held.enter_context(opened(context.source))
    if context.objects != "error" and any(map(_is_live, Graph(tree, limits).values.values())):
        tree = copied(tree, origins=keep, live_objects=True)
    return tree


def _find_origin(tree: object, target: WriteOptions, limits: Limits) -> SourceInfo | None:
    """Find the file whose container or metadata is carried over."""
    if isinstance(tree, Checkpoint):
        return provenance.describe_source(tree)
    if follows_source(target):
        found = provenance.find_container_source(tree, target.target, limits)
        return found and found._replace(metadata={})
    return provenance.find_metadata_source(tree, limits) if target.capabilities.metadata else None


def _is_live(value: object) -> bool:
    """Whether a value of the caller's must be taken apart before it is made plain or kept."""
    return is_own_object(value) or bool(attributes_of(value))


def _check_replaced_metadata(finished: Finished, planned: Plan, limits: Limits) -> None:
    """Refuse to erase the metadata of a file that is replaced."""
    replaced = provenance.read_metadata_keys((path for path, _ in planned.files), limits)
    # A name in the tree is written as a tensor, or noted anew as a dropped tie.
    names = finished.tree if replaced and isinstance(finished.tree, Mapping) else ()
    written = finished.metadata if planned.options.capabilities.metadata else ()
    if lost := sorted(key for key in replaced.difference(written, names) if not is_own_hash(key)):
        problem = f"the file that it replaces has metadata that would be lost ({listing(lost)})"
        advice = "pass metadata=ptfile.info(target).metadata to keep it, or metadata={} to drop it"
        planned.options.accepted.require(Loss("overwrite", problem, advice))


def _is_bare(tensor: object) -> bool:
    return getattr(tensor, "_form", PLAIN) in (PLAIN, Form(PARAMETER))


def _warn_of_losses(changes: list[Change], planned: Plan, file: str) -> None:
    """Warn of what was left out as the caller asked, since `save` has no report."""
    target, format = planned.options, planned.options.format.name
    unnamed, values, metadata = (
        [change.name for change in changes if change.kind == kind and change.reason != "stale"]
        for kind in ("unnamed", "value", "metadata")
    )
    if unnamed:
        warn(f"{file}: left out {counted(len(unnamed), 'tensor')} with no name: {listing(unnamed)}")
    if values:
        holder = format if target.folder is None else "a folder of shards"
        warn(f"{file}: {holder} holds only tensors; left out {listing(values)}")
    cast = [change.name for change in changes if change.kind == "cast"]
    if cast and target.layout.views == "keep":
        warn(f"{file}: a cast tensor is no view, so these lie on new storages: {listing(cast)}")
    if aliases := [name for name in metadata if name in planned.dropped]:
        warn(f"{file}: {format} has no metadata in which to note the tied {listing(aliases)}")
    if others := [name for name in metadata if name not in planned.dropped]:
        warn(f"{file}: {format} has no metadata; left out {listing(others)}")
