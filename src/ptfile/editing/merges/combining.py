"""The edit behind `merge`: each floating weight of the main source becomes the merge of all sources'."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from math import isclose
from typing import NamedTuple, TypeAlias

from ptfile.editing.draft import Draft, EditContext, Entry
from ptfile.editing.merges import joining, likeness, mismatches
from ptfile.editing.merges.aligning import (
    Entries,
    describe_unlike,
    find_unlike,
    is_head,
    is_token_table,
    list_weights,
)
from ptfile.editing.merges.methods import Method
from ptfile.editing.merges.sources import Drafts, Sources
from ptfile.editing.merges.weights import Weights
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Edit
from ptfile.errors import UnsupportedError, UsageError
from ptfile.models.config import MODEL_DTYPES, dtype_keys
from ptfile.models.consistency import TIE, is_embedding, is_model_config, is_untied
from ptfile.tensors.base import Tensor
from ptfile.tensors.comparing import same_bytes
from ptfile.tensors.unchanged import UnchangedIfEqual
from ptfile.text import listing
from ptfile.trees.names import plain_values
from ptfile.trees.quantizers import TORCH_SCHEME
from ptfile.wording import option

Columns: TypeAlias = dict[str, list[Entry]]  # for each name, the entry of each source and the base


class Merge(NamedTuple):
    """What `merge` gives the pipeline, which runs on the main source."""

    sources: Sources
    method: Method
    weights: Weights
    mismatch: str


def prepare(options: Options) -> Edit:
    return partial(_merge, options["merge"])


def _merge(merge: Merge, main: Draft) -> None:
    drafts = merge.sources.draft(main)
    joining.require_plain_sum(drafts, merge.method)
    if joining.are_adapters(drafts.all):
        joining.join_adapters(drafts, main, merge.weights)
        likeness.report_other_templates(main, drafts.models, "put its source first")
        return
    if drafts.base is None:
        merge.method.check_without_base()
    sources = list_weights(drafts.all)
    for draft, entries in zip(drafts.all, sources, strict=True):
        _require_summable(entries, draft.context.file)
    unlike = find_unlike(sources)
    if unlike and merge.mismatch == "error":
        index = next(iter(unlike.values()))
        files = drafts.all[index].context.file, drafts.models[0].context.file
        raise describe_unlike(sources[index], sources[0], *files)
    columns = {n: [entries[n] for entries in sources] for n in sources[0] if n not in unlike}
    floating = {n: column for n, column in columns.items() if column[0].tensor.dtype.kind in "fc"}
    if not floating:
        raise UsageError("the sources have no floating tensor in common that is a weight")
    _require_alike(drafts, columns, unlike)
    old_dtype = _find_main_dtype(main.entries.values())
    if unlike:
        mismatches.take_from_first(main, drafts.all, sources, unlike)
    _join_copies(main, floating)
    _follow_ties(main, drafts, {n: [sources[0][n]] for n in unlike if n in sources[0]} | floating)
    _combine(merge, main, floating)
    if (dtype := _find_main_dtype(main.entries.values())) != old_dtype and dtype in MODEL_DTYPES:
        main.config_changes |= dtype_keys(main.context.config, dtype)
    advice = "give its source the largest weight, or put it last among equals"
    likeness.report_other_templates(main, drafts.models, advice)
    _report_the_rest(main, {*floating, *unlike})


def _require_alike(drafts: Drafts, columns: Columns, unlike: Collection[str]) -> None:
    """Refuse sources in which the tensors that line up do not mean the same."""
    contexts = [draft.context for draft in drafts.all]
    is_whole = not unlike and not any(draft.excluded for draft in drafts.all)
    lengths = {length for column in columns.values() for length in column[0].tensor.shape[:1]}
    likeness.require_same_settings(contexts, lengths, is_whole=is_whole)
    # The ids do not matter if the tensors that they index are there, and none of them is merged.
    unmerged = [*unlike, *(name for draft in drafts.all for name in draft.excluded)]
    if any(map(is_token_table, columns)) or not any(map(is_token_table, unmerged)):
        likeness.require_same_numbering(contexts)
    elif any(map(is_embedding, unlike)):
        # Tunings add tokens at the end. Vocabularies that differ early come from different bases.
        likeness.require_same_numbering(contexts, whole=False)
    _require_same_integers(contexts, columns)


def _require_same_integers(contexts: Sequence[EditContext], columns: Columns) -> None:
    """Refuse a matrix of small integers that differs. Whatever its name, it is a weight."""
    for name, (first, *others) in columns.items():
        ours = first.tensor
        if ours.dtype.kind in "iu" and ours.dtype.itemsize <= 4 and ours.ndim > 1:
            for context, other in zip(contexts[1:], others, strict=True):
                if not same_bytes(ours, other.tensor):
                    raise UnsupportedError(
                        f"its {ours.dtype} values differ from the first source's, as those of a "
                        "quantized weight would, and integers cannot be summed",
                        advice=f"leave it out with {option('exclude')}",
                        file=context.file,
                        tensor=name,
                    )


def _join_copies(main: Draft, columns: Columns) -> None:
    """Treat an output layer as the embedding itself, if the model ties them and each source agrees."""
    if not _ties_head(main):
        return
    tables = [column for name, column in columns.items() if is_embedding(name)]
    for name in filter(is_token_table, columns):
        columns[name] = next((t for t in tables if _are_copies(columns[name], t)), columns[name])


def _follow_ties(main: Draft, drafts: Drafts, columns: Columns) -> None:
    """Give the main source the names that it ties and another source does not."""
    lacking = {name: column for name, column in columns.items() if name not in main.entries}
    stored = {_identify(c) for n, c in columns.items() if n in main.entries} if lacking else ()
    for name, column in lacking.items():
        if _identify(column) not in stored:
            mismatches.add_entry(main, name, column[0])
            main.report("tie", name, "no longer tied, as a source has its own", "untied")
    _untie_config(main, drafts, columns)


def _untie_config(main: Draft, drafts: Drafts, columns: Columns) -> None:
    """Make the config say so, if the merged output layer is no longer the embedding."""
    config = main.context.config
    tables = {_identify(c): c[0].tensor.shape for n, c in columns.items() if is_embedding(n)}
    heads = [column for name, column in columns.items() if is_head(name)]
    is_apart = any(
        _identify(head) not in tables and head[0].tensor.shape in tables.values() for head in heads
    )
    if config.get("is_encoder_decoder"):  # there the key also ties each side's embedding
        has_own_tables = sum(map(is_embedding, main.entries)) > 1
        is_apart &= has_own_tables and any(is_untied(d.context.config) for d in drafts.all)
    if is_apart and _ties_head(main):
        has_text = isinstance(config.get("text_config"), dict)
        keys = [TIE, f"text_config.{TIE}"] if has_text else [TIE]
        main.config_changes |= dict.fromkeys(keys, False)


def _ties_head(draft: Draft) -> bool:
    return is_model_config(draft.context.config) and not is_untied(draft.context.config)


def _identify(column: Iterable[Entry]) -> tuple[object, ...]:
    """Make a key that is equal for two names that every source ties."""
    return tuple(entry.tensor._identity() for entry in column)


def _are_copies(column: Sequence[Entry], other: Sequence[Entry]) -> bool:
    return all(
        one.tensor._identity() == two.tensor._identity() or same_bytes(one.tensor, two.tensor)
        for one, two in zip(column, other, strict=True)
    )


def _combine(merge: Merge, main: Draft, columns: Columns) -> None:
    """Merge each tensor once, under all the names that are tied to it."""
    groups = _group_tied(columns)
    chosen = merge.weights.choose(groups, main.context)
    for names, weights in zip(groups, chosen, strict=True):
        column = columns[names[0]]
        merged = _merge_tensor(merge.method, names[0], tuple(e.tensor for e in column), weights)
        dtype = column[0].dtype
        for name in filter(main.entries.__contains__, names):
            main.replace(name, merged, dtype)


def _group_tied(columns: Columns) -> list[list[str]]:
    groups: dict[object, list[str]] = {}
    for name, column in columns.items():
        groups.setdefault(_identify(column), []).append(name)
    return list(groups.values())


def _merge_tensor(
    method: Method, name: str, terms: Sequence[Tensor], weights: Sequence[float]
) -> Tensor:
    models, base = terms[: method.count], next(iter(terms[method.count :]), None)
    merged = method.combine(name, models, weights, base)
    adds_up_to_one = isclose(sum(weights), 1, rel_tol=1e-7)
    if method.name == "slerp" or (method.name == "linear" and adds_up_to_one):
        return UnchangedIfEqual(merged, models) if models[1:] or base is None else merged
    return merged if base is None else UnchangedIfEqual(merged, terms)


def _report_the_rest(main: Draft, merged: Collection[str]) -> None:
    """List all that is the main source's alone."""
    context = main.context
    taken = [name for name in main.entries if name not in merged]
    taken += [path for path, _ in plain_values(main.tree, main.names.survey)]
    if context.objects == "keep":
        unnamed = [name for name, _, _ in main.names.unnamed()]
        if unnamed and context.source is not None and context.source._all_tensors:
            problem = f"{listing(unnamed)} cannot be summed inside kept objects"
            raise UsageError(problem, advice=f"leave out {option('all_tensors')}")
        taken += unnamed
    for name in taken:
        main.report("last", name, f"not merged, but taken from the main source, {context.file}")


def _find_main_dtype(entries: Iterable[Entry]) -> str:
    """Find the floating type that holds the most bytes."""
    sizes: Counter[str] = Counter()
    for entry in entries:
        if entry.dtype.kind == "f":
            sizes[entry.dtype.name] += entry.tensor.size * entry.dtype.itemsize
    return max(sizes, key=sizes.__getitem__, default="")


def _require_summable(entries: Entries, file: str) -> None:
    for name, entry in entries.items():
        tensor = entry.tensor
        if entry.role.kind == "quantizer" or tensor.dtype.kind == "p":
            scheme = entry.role.owner or tensor.dtype.name
            keyword = option("densify", True) if scheme == TORCH_SCHEME else option("exclude")
            problem = f"it is quantized ({scheme}), and cannot be summed as it is stored"
            raise UnsupportedError(problem, advice=f"use {keyword}", file=file, tensor=name)
        if tensor.dtype.kind in "fc" and (tensor.layout != "strided" or tensor._is_meta):
            kind = "meta" if tensor._is_meta else tensor.layout
            raise UnsupportedError(
                f"a {kind} tensor cannot be summed; leave it out with {option('exclude')}",
                file=file,
                tensor=name,
            )
