"""`save`: a tree of arrays and plain values as a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from ptfile import collector
from ptfile.checkpoint import Checkpoint
from ptfile.editing.roles import ASKED_FOR, Sparing
from ptfile.editing.select import refuse_placeholders
from ptfile.errors import Error, check_choice, warn
from ptfile.formats.foreign.flax import levels
from ptfile.formats.layout import Layout
from ptfile.formats.open_files import checked_limits
from ptfile.formats.table import WritableFormat
from ptfile.limits import Limits
from ptfile.opening.live_containers import settled
from ptfile.reports import Change
from ptfile.sources.jobs import Progress, thread_count
from ptfile.sources.locations import Location, StorageOptions, display_name
from ptfile.tensors.base import PARAMETER, PLAIN, Form
from ptfile.text import counted, listing
from ptfile.trees.copying import copied, is_own_object
from ptfile.trees.graph import Graph
from ptfile.trees.names import Names
from ptfile.trees.patterns import Globs
from ptfile.wording import option
from ptfile.writing import commit, container, fit, provenance
from ptfile.writing.fit import Step
from ptfile.writing.plan import plan
from ptfile.writing.target import Tied, WriteOptions, checked_request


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
        dtype: A floating type, or its name, to which floating tensors are cast. What belongs
            to a quantizer is spared, with a warning.
        keep_dtype: Globs for further tensors or subtrees to spare.
        max_shard_size: Write shards of at most this size, such as "5GB", and their index.
        tied: In a format without sharing, "copy" a tensor under each name, or "drop" the later.
        layout: For zip, legacy and tar: views, byte order, pickle protocol, zip64, compression
            and device tag.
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
    check_choice("objects", objects, ("error", "plain", "keep"))
    file, limits = display_name(target), checked_limits(limits)
    try:
        tree = settled(tree, keep=objects == "keep")
    except Error as error:
        raise error._at(file=file) from None
    request = checked_request(
        target,
        format=format,
        objects=objects,
        tied=tied,
        dtype=dtype,
        keep_dtype=keep_dtype,
        metadata=metadata,
        max_shard_size=max_shard_size,
        layout=layout,
    )
    thread_count(threads)
    is_checkpoint, sparing = isinstance(tree, Checkpoint), Sparing(request)
    try:
        with collector.Paused():
            home = None
            if container.is_container_open(request):
                home = provenance.container_home(tree, target, limits)
            elif is_checkpoint:
                home = provenance.home_of_checkpoint(tree)
            elif request.holds.metadata and metadata is None:
                home = provenance.inherited_metadata(tree, limits)
            if is_checkpoint:
                source = tree
                tree = provenance.current_tensors(source, target, keep=objects == "keep")
                refuse_placeholders(source, tree)
                sparing.study_open(source)
            fitted = _fitted(tree, request, limits, file)
            is_inherited = is_checkpoint or request.holds.metadata
            inherited = provenance.metadata_for(fitted.tree, home) if is_inherited else {}
            request, planned = container.plan_in_container(
                request,
                home,
                lambda chosen: plan(fitted.tree, chosen, limits, inherited, sparing=sparing),
            )
    except Error as error:
        raise error._at(file=file) from None
    _warn_of_losses(fitted.changes + planned.changes, request, file)
    if metadata is None:
        replaced = provenance.metadata_keys_at((path for path, _ in planned.files), limits)
        # A name in the tree is written as a tensor, or noted anew as a dropped tie.
        written = fitted.tree if isinstance(fitted.tree, Mapping) else ()
        if lost := sorted(key for key in replaced if key not in inherited and key not in written):
            warn(
                f"{file}: the file that it replaces had metadata that this has not "
                f"({listing(lost)}); {option('metadata')} says what to write"
            )
    if is_checkpoint and all(map(_is_bare, tree.values())):
        request = request._replace(objects="error")  # no object is written back
    commit.check_place(planned.files, request, storage_options, force=True)
    commit.write_files(planned.files, request, storage_options, threads, progress, force=True)
    if planned.casting.has_losses:
        planned.casting.warn_of_losses(Names(planned.tree, limits).tensors, file)


def _fitted(tree: Any, request: WriteOptions, limits: Limits, file: str) -> Step:
    if request.objects != "error" and _has_own_objects(tree, limits):
        tree = copied(tree, origins=request.objects == "keep", live_objects=True)
    if request.has_levels:
        return _by_whole_names(Names(tree, limits), request, limits, file)
    if request.holds.nesting and request.objects != "plain":
        return Step(tree, [])  # the pickler refuses what it must
    names = Names(tree, limits)
    if request.objects == "plain":
        tree, changes = fit.sanitised(names, limits)
        if request.holds.nesting:
            return Step(tree, changes)
        names = Names(tree, limits)
    else:
        fit.refuse_all_but_tensors(names, request.format.name)
        changes = fit.left_unnamed(names)
    names.warn_of_clashes(file)
    flat = fit.flattened(names, tell_empty=False)
    return Step(flat.tree, changes + flat.changes)


def _by_whole_names(names: Names, request: WriteOptions, limits: Limits, file: str) -> Step:
    is_plain = request.objects == "plain"
    if is_plain:
        tree, changes = fit.sanitised(names, limits)
        names = Names(tree, limits)
    else:
        changes = fit.left_unnamed(names)
    names.warn_of_clashes(file)
    entries = levels.by_whole_names(names, limits, simplify=is_plain)
    return Step(entries.tree, changes + entries.changes)


def _is_bare(tensor: object) -> bool:
    return getattr(tensor, "_form", PLAIN) in (PLAIN, Form(PARAMETER))


def _has_own_objects(tree: object, limits: Limits) -> bool:
    return any(map(is_own_object, Graph(tree, limits).values.values()))


def _warn_of_losses(changes: list[Change], request: WriteOptions, file: str) -> None:
    """`save` has no report, so whatever it leaves out is a warning."""
    format = request.format.name
    unnamed, values, metadata = (
        [change.name for change in changes if change.kind == kind]
        for kind in ("unnamed", "value", "metadata")
    )
    if unnamed:
        warn(f"{file}: left out {counted(len(unnamed), 'tensor')} with no name: {listing(unnamed)}")
    if values:
        holder = format if request.folder is None else "a folder of shards"
        warn(f"{file}: {holder} holds only tensors; left out {listing(values)}")
    if spared := [c for c in changes if c.kind == "spared" and not c.detail.endswith(ASKED_FOR)]:
        names = listing([change.name for change in spared])
        warn(f"{file}: the cast spared {names}; the first {spared[0].detail}")
    cast = [change.name for change in changes if change.kind == "cast"]
    if cast and request.layout.views == "keep":
        warn(f"{file}: a cast tensor is no view, so these lie on new storages: {listing(cast)}")
    dropped = {change.name for change in changes if change.kind == "tie" and request.tied == "drop"}
    if aliases := [name for name in metadata if name in dropped]:
        warn(f"{file}: {format} has no metadata in which to note the tied {listing(aliases)}")
    if others := [name for name in metadata if name not in dropped]:
        warn(f"{file}: {format} has no metadata; left out {listing(others)}")
