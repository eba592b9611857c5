"""`merge`: the mean or a weighted sum of checkpoints, streamed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import isfinite
from typing import Any, Literal

from ptfile.editing.draft import Draft
from ptfile.editing.merges.linear import Merge, list_unshared
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Pipeline
from ptfile.errors import UsageError, check_choice
from ptfile.formats.table import WritableFormat
from ptfile.limits import Limits
from ptfile.models.source import ModelSource
from ptfile.opening.inputs import Input, name_of
from ptfile.operations.convert import run
from ptfile.operations.convert.report import ConvertReport
from ptfile.sources.jobs import Progress
from ptfile.sources.locations import Location, StorageOptions
from ptfile.text import counted, natural_order, quoted
from ptfile.trees.patterns import Globs, Rules
from ptfile.trees.selection import Key
from ptfile.wording import option
from ptfile.writing.target import Tied


@dataclass(frozen=True)
class MergeReport(ConvertReport):
    """What a merge wrote. `sources` are in the order of the sum, and `file` is the last of them."""

    sources: tuple[str, ...] = ()
    weights: tuple[float, ...] = ()


def merge(
    sources: Sequence[Input],
    target: Location,
    weights: Iterable[float] | None = None,
    *,
    last: int | None = None,
    key: Key = None,
    set: Rules = None,
    include: Globs = None,
    exclude: Globs = None,
    strip_prefix: Globs = None,
    lora: Location | None = None,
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
    """Write the mean of checkpoints, or their weighted sum, in constant memory.

    Floating tensors are summed in float32 (float64 if one of them is), in order, and rounded once.
    Integer tensors, other values and side files come from the last source.

    Args:
        sources: Checkpoints of one model, each as `convert` takes its source.
        target: A path, a URL or a binary file object. With a final slash or `max_shard_size`,
            a model folder.
        weights: One for each source, used as they are. By default each is 1 over their number.
        last: Take only this many sources: the last, when their names are in numeric order.
        key: A dotted path, or a tuple of steps, to the subtree to take of each source that has it.
        set: Rules, each "PATH=VALUE" or a pair, for the last source's values that are no tensors.
        include: Globs on dotted paths; only what they match is taken, with all below it.
        exclude: Globs for what is left out.
        strip_prefix: Text to take off the front of each source's names, before they are compared.
        lora: The folder of a PEFT adapter, to fold into the sum.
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
        max_shard_size: Write shards of at most this size, such as "5GB", and their index.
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
        What was written, from which sources, and what was taken from the last alone.

    Raises:
        UsageError: The sources' names or shapes differ, an option is wrong, or the target exists.
        UnsupportedError: A source is sparse or cannot be decoded, or the format cannot hold
            something.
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
    if not isinstance(sources, list | tuple) or len(sources) < (2 if weights is None else 1):
        raise UsageError("merging takes a list of two or more sources")
    chosen = list(sources) if last is None else _take_last(sources, last)
    factors = _parse_weights(options["weights"], len(chosen))
    options["merge"] = Merge(_OtherSources(chosen[:-1], options).draft, factors)
    report = run(chosen[-1], options)
    names = tuple(name_of(source) for source in chosen)
    return MergeReport(**vars(report), sources=names, weights=factors)


class _OtherSources:
    """The sources before the last, which go through the pipeline as far as names are concerned."""

    def __init__(self, sources: list[Input], options: Options) -> None:
        self._sources = sources
        keywords = ("include", "exclude", "densify", "is_merged", "source_prefix")
        self._pipeline = Pipeline(Options({keyword: options[keyword] for keyword in keywords}))
        self._models: list[ModelSource] = []

    def draft(self, main: Draft) -> list[Draft]:
        """Draft the same part of each source as `main` is of the last one."""
        last = main.context
        assert last.model is not None
        if not self._models:
            self._models = [last.model.open_alike(source) for source in self._sources]
            _require_same_parts([*self._models, last.model])
        drafts = []
        for model in self._models:
            source, opened = model.open(last.part)
            context = replace(
                last, file=source._file, limits=source._limits, source=source, opened=opened
            )
            drafts.append(self._pipeline.apply(source.tree, context))
        keyless = [model for model in (*self._models, last.model) if model.missed_key]
        if last.model.missed_key and len(keyless) > len(self._models):
            raise last.model.missed_key
        for model in keyless:
            main.report("source", model.file, f"taken whole, as it lacks the {option('key')}")
        return drafts


def _take_last(sources: Sequence[Input], count: int) -> list[Input]:
    if not isinstance(count, int) or not 0 < count <= len(sources):
        raise UsageError(f"{option('last')} is {count!r}, and there are {len(sources):,} sources")
    ordered = sorted(sources, key=lambda source: _age(name_of(source)))
    for pair in pairwise(map(name_of, ordered)):
        steps = zip(*map(_age, pair), strict=False)
        first_difference = next((a for a, b in steps if a != b), (-1, ""))
        if first_difference[0] < 0:  # such as last.ckpt or best.pt, which may be of any age
            raise UsageError(
                f"{option('last')} needs names that differ by a number, and no number orders "
                f"{quoted(pair[0])} and {quoted(pair[1])}"
            )
    return ordered[-count:]


def _age(name: str) -> list[tuple[int, str]]:
    """Make a sort key of a name. A number with a fraction is a score, and does not count."""
    return natural_order(re.sub(r"[0-9]++\.[0-9]+", "", name))


def _parse_weights(weights: Iterable[float] | None, count: int) -> tuple[float, ...]:
    if weights is None:
        return (1 / count,) * count
    try:
        factors = tuple(map(float, weights.split(",") if isinstance(weights, str) else weights))
    except (TypeError, ValueError):
        raise UsageError(f"{option('weights')} takes numbers, such as 1,0.5,-2") from None
    if len(factors) != count:
        given = counted(len(factors), "number")
        raise UsageError(f"{option('weights')} has {given}, for {counted(count, 'source')}")
    if not all(map(isfinite, factors)):
        raise UsageError(f"{option('weights')} must be finite")
    return factors


def _require_same_parts(models: Sequence[ModelSource]) -> None:
    *earlier, last = (
        [part or "." for part in m.parts.weights] if m.parts else ["."] for m in models
    )
    for model, parts in zip(models, earlier, strict=False):
        if problems := list_unshared(parts, last):
            raise UsageError(
                f"its parts differ from those of the last source, {models[-1].file}: "
                f"{'; '.join(problems)}; merge each part that they share by its path",
                file=model.file,
            )
