"""The edit behind `merge`: each floating tensor becomes its weighted sum over the sources."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from ptfile import lazy
from ptfile.checkpoint import Checkpoint
from ptfile.editing.draft import Draft, Scene, refuse_quantized, replaced
from ptfile.editing.select import refuse_placeholders
from ptfile.errors import UnsupportedError, UsageError, warn
from ptfile.models.config import DTYPE_KEYS, MODEL_DTYPES, dtype_keys, source_config
from ptfile.reports import Change
from ptfile.tensors.arithmetic import CheckedSum, Rounded
from ptfile.tensors.base import Tensor
from ptfile.text import counted, listing, quoted
from ptfile.trees.names import Names
from ptfile.trees.tensorless import plain_values
from ptfile.wording import option

MOST_LISTED = 10
_INCIDENTAL_KEYS = (*DTYPE_KEYS, "_name_or_path", "transformers_version", "_diffusers_version")


def summed(
    others: Sequence[Checkpoint], weights: Sequence[float], draft: Draft, scene: Scene
) -> Draft:
    """The draft is of the last source, and `others` are those before it."""
    file = scene.checkpoint._file
    own = {draft.source_names[name]: tensor for name, tensor in draft.tensors.items()}
    models = [scene.filters.apply(other._tensors) for other in others]
    for other, tensors in zip(others, models, strict=True):
        refuse_placeholders(other, tensors)
        _require_summable(tensors, other)
        _require_alike(tensors, own, other._file, file)
        if scene.request.folder is not None:
            _warn_of_config(other, scene)
    _require_summable(own, scene.home)
    if any(".lora_A." in name for name in own):
        warn(
            f"{file}: a sum of adapters' factors is not the sum of their updates, and their scales "
            f"may differ; for that, fold each with convert's {option('lora')} and merge the results"
        )
    sums: dict[str, Tensor] = {}
    taken = []
    for name, tensor in draft.tensors.items():
        if tensor.dtype.kind not in "fc":
            taken.append(name)
            continue
        terms = [*(model[draft.source_names[name]] for model in models), tensor]
        total = CheckedSum(terms, weights, lazy.weighted_sum(terms, weights).dtype)
        total._name = name
        sums[name] = Rounded(total, terms[0].dtype)
    if not sums:
        raise UsageError("it has no floating tensor to sum", file=file)
    config, dtype = dict(draft.config), _main_dtype(sums)
    if scene.request.dtype is None and dtype in MODEL_DTYPES and dtype != _main_dtype(own):
        config |= dtype_keys(scene.config, dtype)
    if scene.request.holds.nesting:
        names = Names(draft.tree, scene.checkpoint._limits)
        taken += [path for path, _ in plain_values(names.root, names.survey)]
    changes = [Change("last", name, "not summed, but taken from the last source") for name in taken]
    return replaced(draft._replace(changes=draft.changes + changes, config=config), scene, sums)


def _warn_of_config(other: Checkpoint, scene: Scene) -> None:
    ours, theirs = (
        {key: value for key, value in config.items() if key not in _INCIDENTAL_KEYS}
        for config in (scene.config, source_config(other))
    )
    if (
        ours
        and theirs
        and (keys := [key for key in ours | theirs if ours.get(key) != theirs.get(key)])
    ):
        warn(
            f"{other._file}: its config differs from the last source's, which is the one that is "
            f"written, in {listing(keys, MOST_LISTED)}"
        )


def _main_dtype(tensors: Mapping[str, Tensor]) -> str:
    """The floating type that holds the most bytes."""
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        if tensor.dtype.kind == "f":
            sizes[tensor.dtype.name] += tensor.nbytes
    return max(sizes, key=sizes.__getitem__, default="")


def unshared(names: Collection[str], last: Collection[str]) -> list[str]:
    """A clause for each of a source and the last source that has names of its own."""
    return [
        f"only {where} has {listing(alone, MOST_LISTED)}"
        for these, those, where in ((names, last, "it"), (last, names, "the last"))
        if (alone := [name for name in these if name not in those])
    ]


def _require_summable(tensors: Mapping[str, Tensor], source: Checkpoint) -> None:
    refuse_quantized(tensors, source, "summed")
    for name, tensor in tensors.items():
        if tensor.dtype.kind in "fc" and (tensor.layout != "strided" or tensor._is_meta):
            kind = "meta" if tensor._is_meta else tensor.layout
            raise UnsupportedError(
                f"a {kind} tensor cannot be summed; leave it out with {option('exclude')}",
                file=source._file,
                tensor=name,
            )


def _require_alike(
    tensors: Mapping[str, Tensor], last: Mapping[str, Tensor], file: str, last_file: str
) -> None:
    problems = unshared(tensors, last)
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
            f"{option('key')} and {option('exclude')} take a part",
            file=file,
        )


def _kind(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype.kind == "f", tensor.dtype.kind == "c"


def _form(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"
