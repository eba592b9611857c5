"""`convert`: from any checkpoint to any format, streamed, with a report of all that changed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from ptfile.editing.options import Options
from ptfile.errors import check_choice
from ptfile.float_mode import in_default_float_mode
from ptfile.formats.table import WritableFormat
from ptfile.limits import Limits
from ptfile.opening.inputs import Input
from ptfile.operations.convert.conversion import run_conversion
from ptfile.operations.convert.report import ConvertReport
from ptfile.sources.jobs import Progress
from ptfile.sources.locations import Location, StorageOptions
from ptfile.trees.patterns import Globs, Rules
from ptfile.trees.selection import Key
from ptfile.writing.target import Tied


@in_default_float_mode
def convert(
    source: Input,
    target: Location,
    *,
    key: Key = None,
    set: Rules = None,
    include: Globs = None,
    exclude: Globs = None,
    lora: Location | Sequence[Location] | None = None,
    strength: float | Iterable[float] | None = None,
    drop_layers: Rules = None,
    probe: bool = False,
    map: Location | Mapping[str, Any] | None = None,
    strip_prefix: Globs = None,
    rename: Rules = None,
    reindex: bool = False,
    transpose: Rules = None,
    like: Location | None = None,
    dtype: object = None,
    keep_dtype: Globs = None,
    tied: Tied = "copy",
    max_shard_size: int | str | None = None,
    objects: Literal["plain", "keep"] = "plain",
    metadata: Mapping[str, str] | None = None,
    config: Rules = None,
    copy: Globs = None,
    format: WritableFormat | None = None,
    dry_run: bool = False,
    force: bool = False,
    salvage: bool = False,
    densify: bool = False,
    concat: Rules = None,
    all_tensors: bool = False,
    member: str | int | None = None,
    accept: str | Iterable[str] | None = None,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> ConvertReport:
    """Rewrite a checkpoint in constant memory.

    The options apply in the order below, and all are checked before anything is written.

    Args:
        source: A path, a URL, bytes, a binary file object, an open `Checkpoint`, or a list of
            those as ranks; or a tree of arrays and lazy tensors. It is not edited.
        target: A path, a URL or a binary file object. With a final slash or `max_shard_size`,
            a model folder.
        key: A dotted path, or a tuple of steps, to the subtree to take.
        set: Rules, each "PATH=VALUE" or a pair, for values that are no tensors. The path may hold
            globs. VALUE is JSON or a Python literal, or else text.
        include: Globs on dotted paths; only what they match is taken, with all below it.
        exclude: Globs for what is left out.
        lora: An adapter to fold into the weights, or a list of them: a PEFT folder, or a single file.
        strength: One number for each adapter, by which its change is multiplied.
        drop_layers: Rules, each such as "model.layers:8-11". The rest of that list is renumbered.
        probe: Give the weights distinct, made-up values. What a converter makes of such a copy is
            an example from which `match` learns without guessing.
        map: A JSON file, or its content as a dict, that says how each output tensor is made.
        strip_prefix: Text to take off the front of names, such as "module.".
        rename: Rules, each "REGEX=REPLACEMENT" or a pair, applied one after another.
        reindex: Close the gaps in layer numbers.
        transpose: Rules, each "GLOB" to reverse the axes, or "GLOB:2,3,1,0" to permute them.
        like: A file or a model folder, the template. The output is that, with the source's
            weights in the place of its own.
        dtype: A floating type, or its name, to which floating tensors are cast. An overflow is
            refused, and what the cast would break, such as a quantizer's scales, is spared.
        keep_dtype: Globs on the new names, for further tensors or subtrees to spare.
        tied: In a format without sharing, "copy" a tensor under each name, or "drop" the later.
        max_shard_size: Write shards with at most this size of tensors, such as "5GB", and an index.
        objects: Turn objects into "plain" data, or "keep" them as they were read.
        metadata: Strings for the header of a safetensors file.
        config: Rules, each "KEY=VALUE" or a pair, for the config.json of a model folder.
        copy: Globs for further files of the source's folder, besides those that loaders read.
        format: By default after the target's suffix, or safetensors in a folder. With kept
            objects and the source's suffix, the source's container.
        dry_run: Report what would be written, and write nothing.
        force: Replace a target that exists.
        salvage: Write the whole tensors of a damaged source, and list the lost ones.
        densify: Decode a quantized model, and make sparse tensors dense. The other options, even
            the filters, then take the dense model's names.
        concat: Rules, each "GLOB:AXIS", on which the parts of a tensor in a list of ranks join.
        all_tensors: Also name the tensors that are not weights.
        member: One of several checkpoints in a file or folder, by name or position.
        accept: The kinds of loss to let through, such as "overflow". A refusal names its kind.
        limits: How much a file may ask for.
        storage_options: For fsspec, where there is a URL.
        threads: By default one a core up to 8, or 12 for a URL.
        progress: Called with the bytes done and the total.

    Returns:
        What was written, and each change that was made on the way.

    Raises:
        UsageError: An option is wrong or matches nothing, or the target exists.
        UnsupportedError: The format cannot hold something in the source.
        NotACheckpointError: The source is something else.
        CorruptError: The source is damaged.
        LimitError: It asks for more than `limits` allows.

    Example:
        >>> report = ptfile.convert("last.ckpt", "model.safetensors", key="state_dict")
        >>> report.tensors[0].name
        'embed.weight'
    """
    check_choice("objects", objects, ("plain", "keep"))
    return run(source, Options(locals()))


def run(source: Input, options: Options) -> ConvertReport:
    """Write a source anew, or into a template."""
    if options["like"] is None:
        return run_conversion(source, options)
    from ptfile.operations.convert.like import run_conversion_like

    return run_conversion_like(source, options)
