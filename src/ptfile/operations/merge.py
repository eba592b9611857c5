"""`merge`: the mean of checkpoints, or another merge of them, streamed."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from ptfile.editing.merges.combining import Merge
from ptfile.editing.merges.methods import MethodName, parse_method
from ptfile.editing.merges.mismatches import FirstMustBeMain
from ptfile.editing.merges.runs import find_checkpoints, take_last
from ptfile.editing.merges.sources import Sources
from ptfile.editing.merges.weights import WeightsOption, parse_weights
from ptfile.editing.options import Options
from ptfile.errors import UsageError, check_choice
from ptfile.float_mode import in_default_float_mode
from ptfile.formats.table import WritableFormat
from ptfile.limits import Limits
from ptfile.opening.inputs import Input, name_of
from ptfile.operations.convert import run
from ptfile.operations.convert.report import ConvertReport, MergeReport
from ptfile.sources.files import share_descriptors
from ptfile.sources.jobs import Progress
from ptfile.sources.locations import Location, StorageOptions
from ptfile.trees.patterns import Globs, Rules
from ptfile.trees.selection import Key
from ptfile.wording import option
from ptfile.writing.target import Tied


@in_default_float_mode
def merge(
    sources: Sequence[Input] | Location,
    target: Location,
    weights: WeightsOption = None,
    *,
    method: MethodName = "linear",
    base: Input | None = None,
    density: float | None = None,
    seed: int | None = None,
    mismatch: Literal["error", "first"] = "error",
    last: int | None = None,
    key: Key = None,
    set: Rules = None,
    include: Globs = None,
    exclude: Globs = None,
    strip_prefix: Globs = None,
    lora: Location | Sequence[Location] | None = None,
    strength: float | Iterable[float] | None = None,
    drop_layers: Rules = None,
    map: Location | Mapping[str, Any] | None = None,
    rename: Rules = None,
    reindex: bool = False,
    densify: bool = False,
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
    all_tensors: bool = False,
    member: str | int | None = None,
    accept: str | Iterable[str] | None = None,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> MergeReport:
    """Write the mean of checkpoints, or another merge of them, in constant memory.

    Floating weights are merged in float32 (float64 if one of them is), and rounded once. All else
    comes from the main source: the one with the largest weight, or the last among equals.

    Args:
        sources: Checkpoints of one model, each as `convert` takes its source. With `last`, it may
            be the folder of a run.
        target: A path, a URL or a binary file object. With a final slash or `max_shard_size`,
            a model folder.
        weights: One for each source, or a dict that gives such a list for each glob; the last glob
            that matches holds, and "*" is for the rest. "linear" uses them as they are, and by
            default takes the mean.
        method: "linear", "slerp", "ties", "dare" or "dare-ties".
        base: The model that the sources were tuned from. Their changes are merged, and added to it.
        density: The share of each change that TIES and DARE keep.
        seed: For DARE's random choice.
        mismatch: For a tensor that a source lacks or has in another shape, raise an "error", or
            take it as the "first" source has it.
        last: Take only this many sources: the newest, by the numbers or dates in their names.
        key: A dotted path, or a tuple of steps, to the subtree to take of each source that has it.
        set: Rules, each "PATH=VALUE" or a pair, for the main source's values that are no tensors.
        include: Globs on dotted paths; only what they match is taken, with all below it.
        exclude: Globs for what is left out.
        strip_prefix: Text to take off the front of each source's names, before they are compared.
        lora: An adapter to fold into the sum, or a list of them: a PEFT folder, or a single file.
        strength: One number for each adapter, by which its change is multiplied.
        drop_layers: Rules, each such as "model.layers:8-11". The rest of that list is renumbered.
        map: A JSON file, or its content as a dict, that says how each output tensor is made.
        rename: Rules for the result's names, each "REGEX=REPLACEMENT" or a pair.
        reindex: Close the gaps in layer numbers.
        densify: Make sparse tensors and torch's quantized ones dense before they are summed.
            Other quantized weights are always decoded.
        transpose: Rules, each "GLOB" to reverse the axes, or "GLOB:2,3,1,0" to permute them.
        like: A template, as in `convert`.
        dtype: The floating type to round to. By default, each tensor's in the first source.
        keep_dtype: Globs for tensors that keep the first source's type.
        tied: In a format without sharing, "copy" a tensor under each name, or "drop" the later.
        max_shard_size: Write shards with at most this size of tensors, such as "5GB", and an index.
        objects: Turn objects into "plain" data, or "keep" them as they were read.
        metadata: Strings for the header of a safetensors file.
        config: Rules, each "KEY=VALUE" or a pair, for the config.json of a model folder.
        copy: Globs for further files of the source's folder, besides those that loaders read.
        format: By default after the target's suffix, or safetensors in a folder.
        dry_run: Report what would be written, and write nothing.
        force: Replace a target that exists.
        all_tensors: Also name the tensors that are not weights.
        member: One of several checkpoints in each source, by name or position.
        accept: The kinds of loss to let through, such as "overflow". A refusal names its kind.
        limits: How much a file may ask for.
        storage_options: For fsspec, where there is a URL.
        threads: By default one a core up to 8, or 12 for a URL.
        progress: Called with the bytes done and the total.

    Returns:
        What was written, from which sources, and what was taken from one alone.

    Raises:
        UsageError: The sources' names or shapes differ, an option is wrong, or the target exists.
        UnsupportedError: The sources' configs or tokenizers disagree, one has a NaN, is sparse or
            cannot be decoded, or the format cannot hold something.
        NotACheckpointError: A source is something else.
        CorruptError: A source is damaged.
        LimitError: It asks for more than `limits` allows.

    Example:
        >>> ptfile.merge([{"w": np.zeros(2)}, {"w": np.ones(2)}], "mean.pt").weights
        (0.5, 0.5)
        >>> ptfile.load("mean.pt")["w"]
        array([0.5, 0.5])
    """
    options = Options(locals())
    options |= {"is_merged": True, "source_prefix": options.pop("strip_prefix")}
    check_choice("objects", objects, ("plain", "keep"))
    check_choice("mismatch", mismatch, ("error", "first"))
    chosen = _choose_sources(sources, options)
    how = parse_method(options, len(chosen))
    factors = parse_weights(options["weights"], how)

    def convert(main: int) -> ConvertReport:
        options["merge"] = Merge(Sources(chosen, main, options), how, factors, mismatch)
        with share_descriptors():
            return run(chosen[main], options)

    try:
        report = convert(_choose_main(chosen, factors.default, base))
    except FirstMustBeMain:
        report = convert(0)
    return MergeReport(
        **vars(report),
        sources=tuple(name_of(source) for source in chosen),
        weights=factors.default,
        method=how.name,
        base=None if base is None else name_of(base),
        _weights_by_glob=factors.by_glob,
        _settings=how.settings,
    )


def _choose_sources(sources: Sequence[Input] | Location, options: Options) -> list[Input]:
    last, given = options["last"], list(sources) if isinstance(sources, list | tuple) else []
    if last is not None:
        given = given or [sources]
        if len(given) == 1:
            given = find_checkpoints(given[0], options["storage_options"])
        return take_last(given, last)
    if len(given) < (2 if options["weights"] is None and options["base"] is None else 1):
        raise UsageError(
            "merging takes a list of two or more sources",
            advice=f"for the checkpoints in a run's folder, add {option('last')}",
        )
    return given


def _choose_main(sources: Sequence[Input], weights: Sequence[float], base: Input | None) -> int:
    """Find the source with the largest weight, or the last of several, that is not also the base."""

    def is_base(source: Input) -> bool:
        if isinstance(source, str | os.PathLike) and isinstance(base, str | os.PathLike):
            return os.path.realpath(source) == os.path.realpath(base)
        return source is base

    return max(range(len(sources)), key=lambda i: (not is_base(sources[i]), weights[i], i))
