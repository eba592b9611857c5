"""The edit behind `merge`: each floating weight of the main source becomes the merge of all sources'."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from ptfile.dtypes import DType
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
from ptfile.tensors.merged import Merged
from ptfile.tensors.ties import find_repeats, group_aliases
from ptfile.text import listing
from ptfile.trees.names import plain_values
from ptfile.trees.quantizers import TORCH_SCHEME
from ptfile.wording import option

Column: TypeAlias = tuple[Tensor, ...]  # the tensor of each source, and then the base's
Columns: TypeAlias = dict[str, Column]


class Merge(NamedTuple):
    """What `merge` gives the pipeline, which runs on the main source."""

    sources: Sources
    method: Method
    weights: Weights
    mismatch: str


class _LinedUp(NamedTuple):
    """The floating weights that all sources have. Each is written in the first source's dtype."""

    columns: Columns
    dtypes: dict[str, DType]  # where that is not the dtype of its values, as for a decoded weight
    has_base: bool
    old_dtype: str  # of most of the main source


def prepare(options: Options) -> Edit:
    return partial(_merge, options["merge"])


def _merge(merge: Merge, main: Draft) -> None:
    if lined_up := _line_up(merge, main):  # the other drafts are gone now, and their memory is free
        _combine(merge, main, lined_up)
        dtype = _find_main_dtype(main.entries.values())
        if dtype != lined_up.old_dtype and dtype in MODEL_DTYPES:
            main.config_changes |= dtype_keys(main.context.config, dtype)


def _line_up(merge: Merge, main: Draft) -> _LinedUp | None:
    """Check the sources, and settle all but the merged weights. Adapters are joined here at once."""
    drafts = merge.sources.draft(main)
    joining.require_plain_sum(drafts, merge.method)
    if joining.are_adapters(drafts.all):
        joining.join_adapters(drafts, main, merge.weights)
        likeness.report_other_templates(main, drafts.models, "put its source first")
        return None
    if drafts.base is None:
        merge.method.check_without_base()
    sources = list_weights(drafts.all)
    for draft, entries in zip(drafts.all, sources, strict=True):
        _require_summable(entries, draft.context.file)
    unlike, first = find_unlike(sources), sources[0]
    if unlike and merge.mismatch == "error":
        index = next(iter(unlike.values()))
        files = drafts.all[index].context.file, drafts.models[0].context.file
        raise describe_unlike(sources[index], first, *files)
    shared = (_intern(name, main) for name in first if name not in unlike)
    columns = {name: tuple([entries[name].tensor for entries in sources]) for name in shared}
    _share_names(columns)
    if not any(column[0].dtype.kind in "fc" for column in columns.values()):
        raise UsageError("the sources have no floating tensor in common that is a weight")
    _require_alike(drafts, columns, unlike)
    for name in [name for name, column in columns.items() if column[0].dtype.kind not in "fc"]:
        del columns[name]
    old_dtype = _find_main_dtype(main.entries.values())
    if unlike:
        mismatches.take_from_first(main, drafts.all, sources, unlike)
    _join_copies(main, columns)
    taken: Columns = {name: (first[name].tensor,) for name in unlike if name in first}
    _follow_ties(main, drafts, first, taken | columns if taken else columns)
    advice = "give its source the largest weight, or put it last among equals"
    likeness.report_other_templates(main, drafts.models, advice)
    _report_the_rest(main, [n for n in main.entries if n not in columns and n not in unlike])
    dtypes = {n: first[n].dtype for n in columns if first[n].dtype is not columns[n][0].dtype}
    return _LinedUp(columns, dtypes, drafts.base is not None, old_dtype)


def _intern(name: str, main: Draft) -> str:
    """Return the main source's own string for a name, if it has one."""
    entry = main.entries.get(name)
    return entry.source_name if entry and entry.source_name == name else name


def _share_names(columns: Columns) -> None:
    """Let all the tensors of a name hold one string, since names take much of their memory."""
    for name, column in columns.items():
        for tensor in column:
            if tensor._name == name:
                tensor._name = name
            if (record := tensor.storage) and record.name == record.key == name:
                record.name = record.key = name


def _require_alike(drafts: Drafts, columns: Columns, unlike: Collection[str]) -> None:
    """Refuse sources in which the tensors that line up do not mean the same."""
    contexts = [draft.context for draft in drafts.all]
    is_whole = not unlike and not any(draft.excluded for draft in drafts.all)
    lengths = {length for column in columns.values() for length in column[0].shape[:1]}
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
    for name, (ours, *others) in columns.items():
        if ours.dtype.kind in "iu" and ours.dtype.itemsize <= 4 and ours.ndim > 1:
            for context, other in zip(contexts[1:], others, strict=True):
                if not same_bytes(ours, other):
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


def _follow_ties(main: Draft, drafts: Drafts, first: Entries, columns: Columns) -> None:
    """Give the main source the names that it ties and another source does not."""
    lacking = {name: column for name, column in columns.items() if name not in main.entries}
    stored = {_identify(c) for n, c in columns.items() if n in main.entries} if lacking else ()
    for name, column in lacking.items():
        if _identify(column) not in stored:
            mismatches.add_entry(main, name, first[name])
            main.report("tie", name, "no longer tied, as a source has its own", "untied")
    _untie_config(main, drafts, columns)


def _untie_config(main: Draft, drafts: Drafts, columns: Columns) -> None:
    """Make the config say so, if the merged output layer is no longer the embedding."""
    config = main.context.config
    tables = {_identify(c): c[0].shape for n, c in columns.items() if is_embedding(n)}
    heads = [column for name, column in columns.items() if is_head(name)]
    is_apart = any(
        _identify(head) not in tables and head[0].shape in tables.values() for head in heads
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


def _identify(column: Column) -> tuple[object, ...]:
    """Make a key that is equal for two names that every source ties."""
    return tuple([tensor._identity() for tensor in column])


def _are_copies(column: Column, other: Column) -> bool:
    pairs = zip(column, other, strict=True)
    return all(one._identity() == two._identity() or same_bytes(one, two) for one, two in pairs)


def _combine(merge: Merge, main: Draft, lined_up: _LinedUp) -> None:
    """Merge each tensor once, under all the names that are tied to it."""
    columns, dtypes, has_base, _ = lined_up
    aliases = find_repeats(columns, _identify)
    tied = group_aliases(aliases)
    firsts = [name for name in columns if name not in aliases]
    chosen = merge.weights.choose((tied.get(name, [name]) for name in firsts), main.context)
    distinct = {id(weights): weights for weights in chosen}  # by id, since 0.0 equals -0.0
    rules = {key: merge.method.make_rule(w, has_base=has_base) for key, w in distinct.items()}
    for first, weights in zip(firsts, chosen, strict=True):
        merged = Merged(first, columns[first], rules[id(weights)])
        for name in filter(main.entries.__contains__, tied.get(first, [first])):
            main.replace(name, merged, dtypes.get(first, columns[first][0].dtype))


def _report_the_rest(main: Draft, taken: list[str]) -> None:
    """List all that is the main source's alone: these tensors, and whatever has no name."""
    context = main.context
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
