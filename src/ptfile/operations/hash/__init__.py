"""`hash`: a digest of names, dtypes, shapes and values, which docs/hashing.md defines for good."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from hashlib import sha256
from typing import Any, overload

from ptfile.checkpoint import Checkpoint
from ptfile.errors import UnsupportedError, UsageError
from ptfile.float_mode import in_default_float_mode
from ptfile.formats.sniffing import SHORT_LOOK, is_checkpoint
from ptfile.limits import Limits
from ptfile.models.whole import WholeModelOpener, refuse_placeholders
from ptfile.opening.inputs import Input, name_of, opened
from ptfile.operations.batch import batch
from ptfile.operations.hash import checksum_list
from ptfile.operations.hash.report import CheckReport, HashReport, TensorDigest
from ptfile.sources.jobs import Progress, thread_count
from ptfile.sources.locations import Location, StorageOptions, display_name, is_url
from ptfile.tensors.base import Shape, Tensor
from ptfile.tensors.hashing import digests
from ptfile.tensors.ties import distinct
from ptfile.text import byte_size, counted, listing
from ptfile.trees.names import plain_values
from ptfile.trees.patterns import Filters, Globs, as_list
from ptfile.trees.selection import Key
from ptfile.trees.surprises import bytes_values
from ptfile.wording import option

HEADING = b"ptfile digest 1\n"
LEAST_DATA = 4096  # a shorter bytes value is taken for a setting, unless it is a checkpoint


@overload
def hash(
    source: Input,
    *,
    per_tensor: bool = ...,
    check: Location | None = ...,
    key: Key = ...,
    include: Globs = ...,
    exclude: Globs = ...,
    member: str | int | None = ...,
    all_tensors: bool = ...,
    limits: Limits | None = ...,
    storage_options: StorageOptions = ...,
    threads: int | None = ...,
    progress: Progress | None = ...,
) -> HashReport: ...
@overload
def hash(source: None = ..., *, check: Location, **options: Any) -> CheckReport: ...
@in_default_float_mode  # type: ignore[misc]  # the second form takes the keywords of the first
def hash(
    source: Input | None = None,
    *,
    per_tensor: bool = False,
    check: Location | None = None,
    key: Key = None,
    include: Globs = None,
    exclude: Globs = None,
    member: str | int | None = None,
    all_tensors: bool = False,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> HashReport | CheckReport:
    """Digest the named tensors, whatever their container, order, strides, ties or shards.

    Args:
        source: A path, a URL, bytes, a binary file object, an open `Checkpoint`, or a list of
            those as ranks; or a tree of arrays and lazy tensors. It is not edited.
        per_tensor: Also report each tensor's own digest.
        check: A list that `ptfile hash` printed: a path, a URL, "-" or a binary file object.
            Without a `source`, each file in it is checked. A `source` is checked against its
            entry, or against the only one.
        key: A dotted path, or a tuple of steps, to the subtree to take.
        include: Globs on dotted paths; only what they match is taken, with all below it.
        exclude: Globs for what is left out.
        member: One of several checkpoints in a file or folder, by name or position.
        all_tensors: Also name the tensors that are not weights.
        limits: How much a file may ask for.
        storage_options: For fsspec, where there is a URL.
        threads: By default one a core up to 8, or 12 for a URL.
        progress: Called with the bytes done and the total, anew for each file.

    Returns:
        A `HashReport`, or without a `source` a `CheckReport`. It is `ok` unless a check failed.

    Raises:
        UsageError: An option is wrong, there is no tensor, or the list is empty or malformed.
        NotACheckpointError: The source is something else.
        CorruptError: The source is damaged.
        UnsupportedError: A tensor's values are not all there, as those of a meta tensor, or the
            digest would leave out weights or most of the data.
        LimitError: It asks for more than `limits` allows.

    Example:
        >>> w = np.ones(3)
        >>> ptfile.hash({"fc": {"w": w}}).digest == ptfile.hash({"fc.w": w}).digest
        True
    """
    thread_count(threads)
    options: dict[str, Any] = {
        "per_tensor": per_tensor,
        "key": key,
        "include": as_list(include),
        "exclude": as_list(exclude),
        "member": member,
        "all_tensors": all_tensors,
        "limits": limits,
        "storage_options": storage_options,
        "threads": threads,
        "progress": progress,
    }
    if check is None:
        if source is None:
            raise UsageError(f"give a checkpoint to hash, or a list to {option('check')}")
        return hash_source(source, None, **options)
    entries = checksum_list.read(check, storage_options)
    if source is not None:
        return hash_source(source, find_entries([name_of(source)], entries)[0], **options)
    files = [batch(hash_source, [entry.name], entry=entry, **options)[0] for entry in entries]
    return CheckReport(display_name(check), tuple(files))


def find_entries(
    files: Sequence[str], entries: list[checksum_list.ListedFile]
) -> list[checksum_list.ListedFile]:
    """Find each file's entry in a list. A list of one file serves for its copies and exports."""

    def normalise(name: str) -> str:
        return display_name(name) if is_url(name) else os.path.abspath(name)

    if len(entries) == 1:
        return entries * len(files)
    listed = {normalise(entry.name): entry for entry in entries}
    if absent := [file for file in files if normalise(file) not in listed]:
        raise UsageError(f"the list has several files, but not {listing(absent)}")
    return [listed[normalise(file)] for file in files]


def hash_source(
    source: Input,
    entry: checksum_list.ListedFile | None,
    *,
    per_tensor: bool,
    include: Globs,
    exclude: Globs,
    threads: int | None,
    progress: Progress | None = None,
    **opening: Any,
) -> HashReport:
    """Hash one source, and check the digests against its `entry` in a list, if there is one."""
    filters = Filters(include, exclude)
    with opened(source, **opening, opener_class=WholeModelOpener)._checked() as checkpoint:
        unnamed, blobs = (
            filters.apply(dict(checkpoint._unnamed())),
            _find_blobs(checkpoint, filters),
        )
        tensors = checkpoint._filtered(filters)
        notes = tuple(_describe_uncovered(checkpoint, unnamed, blobs, filters))
        if not tensors:
            problem = "; ".join(["there is no tensor to hash, so there is no digest", *notes])
            raise UsageError(problem, file=checkpoint._file)
        refuse_placeholders(checkpoint, tensors)
        if unnamed or blobs:
            _require_weights_covered(checkpoint, unnamed)
            _require_most_covered(tensors, unnamed, blobs, checkpoint._file)
        found = digests(tensors, checkpoint._limits, threads, progress)
    names = sorted(tensors)  # by code point, which is the order of their bytes too
    rows = (TensorDigest(n, tensors[n].dtype.name, tensors[n].shape, found[n]) for n in names)
    report = HashReport(
        file=checkpoint._file,
        digest=_combine_digests(names, tensors, found),
        tensors=tuple(rows) if per_tensor else (),
        notes=notes,
        passed_over=tuple(checkpoint._contents.passed_over),
    )
    return report if entry is None else _check_against(report, found, entry)


def _combine_digests(
    names: list[str], tensors: Mapping[str, Tensor], found: Mapping[str, str]
) -> str:
    """Hash a line for each tensor, of its name, dtype, shape and digest, into the file's digest."""

    @lru_cache
    def describe(dtype: str, shape: Shape) -> bytes:
        return f"{dtype} [{','.join(map(str, shape))}]".encode()

    state = sha256(HEADING)
    for name in names:
        text, tensor = name.encode("utf-8", "surrogatepass"), tensors[name]
        kind = describe(tensor.dtype.name, tensor.shape)
        state.update(b"%d:%s %s %s\n" % (len(text), text, kind, found[name].encode()))
    return state.hexdigest()


def _find_blobs(checkpoint: Checkpoint, filters: Filters) -> dict[str, int]:
    """Find the bytes values that hold data, such as another checkpoint, with their sizes."""
    blobs = {}
    for path, value in plain_values(checkpoint.tree, checkpoint._name_tensors().survey):
        for inner, data in bytes_values(value):
            if len(data) >= LEAST_DATA or is_checkpoint(bytes(data[:SHORT_LOOK])):
                blobs[".".join(filter(None, (path, inner)))] = len(data)
    return dict(filters.apply(blobs))


def _require_weights_covered(checkpoint: Checkpoint, unnamed: Mapping[str, Tensor]) -> None:
    """Refuse a digest that leaves out weights to which another framework's file gives no name."""
    weights = {tensor._identity() for tensor in checkpoint._contents.unnamed_weights}
    if names := [name for name, tensor in unnamed.items() if tensor._identity() in weights]:
        raise UnsupportedError(
            f"a digest would leave out the unnamed data in {listing(names, 3)}",
            advice=f"{option('all_tensors', True)} covers unnamed tensors, and "
            f"{option('exclude')} with those names hashes the rest",
            file=checkpoint._file,
        )


def _require_most_covered(
    tensors: Mapping[str, Tensor],
    unnamed: Mapping[str, Tensor],
    blobs: Mapping[str, int],
    file: str,
) -> None:
    """Refuse a digest that would pass for the file's, and cover the smaller part of its data."""
    covered, hidden = (sum(t.nbytes for t in distinct(s.values())) for s in (tensors, unnamed))
    if (left_out := hidden + sum(blobs.values())) <= covered:
        return
    ways = [f"{option('all_tensors', True)} covers unnamed tensors"] if unnamed else []
    ways.append(f"{option('exclude')} with those names hashes the rest")
    raise UnsupportedError(
        f"a digest would cover {byte_size(covered)}, and leave out {byte_size(left_out)} in "
        f"{listing([*unnamed, *blobs], 3)}",
        advice=", and ".join(ways),
        file=file,
    )


def _describe_uncovered(
    checkpoint: Checkpoint, unnamed: Collection[str], blobs: Collection[str], filters: Filters
) -> Iterator[str]:
    """Yield a note on each kind of data that the digest leaves out, and a user may expect."""
    if unnamed:
        what = f"{counted(len(unnamed), 'unnamed tensor')} ({listing(list(unnamed), 3)})"
        yield f"not covered: {what}; see {option('all_tensors', True)}"
    if blobs:
        yield f"not covered: bytes that are no tensors ({listing(list(blobs), 3)})"
    whole = checkpoint._contents.tree
    if checkpoint.format in ("safetensors", "huggingface") and isinstance(whole, dict):
        tied = [name for name, kept in checkpoint.metadata.items() if str(kept) in whole]
        if dropped := [name for name in tied if name not in whole and filters.passes(name)]:
            yield f"not covered: tied names that only its metadata has ({listing(dropped, 3)})"


def _check_against(
    report: HashReport, found: Mapping[str, str], entry: checksum_list.ListedFile
) -> HashReport:
    """Add to a report the digest that a list expects, and the tensors that differ from the list."""
    listed, differs = entry.tensors, entry.digest not in (None, report.digest)
    report = replace(
        report,
        expected=entry.digest,
        changed=tuple(name for name in listed if name in found and found[name] != listed[name]),
        added=tuple(sorted(found.keys() - listed.keys())) if listed and differs else (),
        removed=tuple(name for name in listed if name not in found),
    )
    if entry.digest is None:
        checked = f"the values of {counted(len(listed), 'tensor')}"
        note = f"the list has no line for the whole file, so only {checked} were checked"
    elif listed and differs and not (report.changed or report.added or report.removed):
        note = "every tensor has the listed bytes, so a dtype or a shape differs"
    else:
        return report
    return replace(report, notes=(*report.notes, note))
