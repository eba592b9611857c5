"""The edit behind `merge`: each floating tensor becomes its weighted sum over the sources."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ptfile import lazy
from ptfile.editing.draft import Draft, EditContext, Entry
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Edit
from ptfile.errors import UnsupportedError, UsageError, warn
from ptfile.models.config import DTYPE_KEYS, MODEL_DTYPES, dtype_keys
from ptfile.tensors.arithmetic import CheckedSum
from ptfile.tensors.base import Tensor
from ptfile.tensors.comparing import same_bytes
from ptfile.text import counted, listing, quoted
from ptfile.trees.names import plain_values
from ptfile.trees.quantizers import TORCH_SCHEME
from ptfile.wording import option

MOST_LISTED = 10
_INCIDENTAL_KEYS = (
    *DTYPE_KEYS, "_name_or_path", "transformers_version", "_diffusers_version",
    "quantization_config", "quantization",
)  # fmt: skip


class Merge(NamedTuple):
    """What `merge` gives the pipeline, which runs on the last source."""

    draft_others: Callable[[Draft], list[Draft]]  # selected, and stripped of their prefix
    weights: Sequence[float]


def prepare(options: Options) -> Edit:
    return partial(_sum, options["merge"])


def _sum(merge: Merge, draft: Draft) -> None:
    context, others = draft.context, merge.draft_others(draft)
    own = draft.tensors()
    for other in others:
        _require_summable(other)
        _require_alike(other.tensors(), own, other.context.file, context.file)
        _require_same_codes(other, draft)
        if context.target and context.target.folder is not None:
            _warn_of_config(other.context, context)
    _require_summable(draft)
    if any(".lora_A." in name for name in own):
        warn(
            f"{context.file}: a sum of adapters' factors is not the sum of their updates, and their "
            f"scales may differ; for that, fold each with convert's {option('lora')} and merge the "
            "results"
        )
    taken = [name for name, tensor in own.items() if tensor.dtype.kind not in "fc"]
    if len(taken) == len(own):
        raise UsageError("it has no floating tensor to sum")
    old_dtype = _main_dtype(draft.entries.values())
    for name, tensor in own.items():
        if tensor.dtype.kind in "fc":
            terms = [*(other.entries[name].tensor for other in others), tensor]
            total = CheckedSum(terms, merge.weights, lazy.weighted_sum(terms, merge.weights).dtype)
            total._name = name
            draft.replace(name, total, [*others, draft][0].entries[name].dtype)
    if (dtype := _main_dtype(draft.entries.values())) != old_dtype and dtype in MODEL_DTYPES:
        draft.config_changes |= dtype_keys(context.config, dtype)
    taken += [path for path, _ in plain_values(draft.tree, draft.names.survey)]
    if context.objects == "keep":
        unnamed = [name for name, _, _ in draft.names.unnamed()]
        if unnamed and context.source is not None and context.source._all_tensors:
            problem = f"{listing(unnamed)} cannot be summed inside kept objects"
            raise UsageError(problem, advice=f"leave out {option('all_tensors')}")
        taken += unnamed
    for name in taken:
        draft.report("last", name, "not summed, but taken from the last source")


def _warn_of_config(other: EditContext, last: EditContext) -> None:
    ours, theirs = (
        {key: value for key, value in config.items() if key not in _INCIDENTAL_KEYS}
        for config in (last.config, other.config)
    )
    keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    if ours and theirs and keys:
        warn(
            f"{other.file}: its config differs from the last source's, which is the one that is "
            f"written, in {listing(keys, MOST_LISTED)}"
        )


def _main_dtype(entries: Iterable[Entry]) -> str:
    """Find the floating type that holds the most bytes."""
    sizes: Counter[str] = Counter()
    for entry in entries:
        if entry.dtype.kind == "f":
            sizes[entry.dtype.name] += entry.tensor.size * entry.dtype.itemsize
    return max(sizes, key=sizes.__getitem__, default="")


def list_unshared(names: Collection[str], last: Collection[str]) -> list[str]:
    """Say, in a clause for each, which names only a source has, and which only the last source."""
    return [
        f"only {where} has {listing(alone, MOST_LISTED)}"
        for these, those, where in ((names, last, "it"), (last, names, "the last"))
        if (alone := [name for name in these if name not in those])
    ]


def _require_summable(draft: Draft) -> None:
    for name, entry in draft.entries.items():
        tensor = entry.tensor
        if entry.role.kind == "quantizer" or tensor.dtype.kind == "p":
            scheme = entry.role.owner or tensor.dtype.name
            keyword = option("densify", True) if scheme == TORCH_SCHEME else option("exclude")
            problem = f"it is quantized ({scheme}), and cannot be summed as it is stored"
            file = draft.context.file
            raise UnsupportedError(problem, advice=f"use {keyword}", file=file, tensor=name)
        if tensor.dtype.kind in "fc" and (tensor.layout != "strided" or tensor._is_meta):
            kind = "meta" if tensor._is_meta else tensor.layout
            raise UnsupportedError(
                f"a {kind} tensor cannot be summed; leave it out with {option('exclude')}",
                file=draft.context.file,
                tensor=name,
            )


def _require_same_codes(draft: Draft, last: Draft) -> None:
    """Refuse matrices of small integers that differ: whatever their names, they are weights."""
    for name, entry in draft.entries.items():
        ours, theirs = entry.tensor, last.entries[name].tensor
        is_codes = ours.dtype.kind in "iu" and ours.dtype.itemsize <= 4 and ours.ndim > 1
        if is_codes and not entry.role.is_training_state and not same_bytes(ours, theirs):
            raise UnsupportedError(
                f"its {ours.dtype} values differ from the last source's, as those of a quantized "
                "weight would, and integers cannot be summed",
                advice=f"leave it out with {option('exclude')}",
                file=draft.context.file,
                tensor=name,
            )


def _require_alike(
    tensors: Mapping[str, Tensor], last: Mapping[str, Tensor], file: str, last_file: str
) -> None:
    problems = list_unshared(tensors, last)
    unlike = [
        f"{quoted(name)} ({_form(tensor)} against {_form(last[name])})"
        for name, tensor in tensors.items()
        if name in last and _kind(tensor) != _kind(last[name])
    ]
    if unlike:
        shown = ", ".join(unlike[:MOST_LISTED])
        problems.append(f"the shape or kind differs in {counted(len(unlike), 'tensor')}: {shown}")
    if problems:
        raise UsageError(
            f"it cannot be merged with the last source, {last_file}: {'; '.join(problems)}; "
            f"{option('key')} and {option('exclude')} take a part, and {option('strip_prefix')} "
            "makes names alike",
            file=file,
        )


def _kind(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype.kind == "f", tensor.dtype.kind == "c"


def _form(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"
