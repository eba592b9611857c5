"""What a learnt map records of the checkpoint that it was learnt from, and the check against that.

An example proves only what varied in it. The bounds of a slice hold for its shapes, and a tensor
that had no effect, such as a LoRA's alpha that equalled its rank, may have one with another value.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from math import isnan
from sys import intern
from typing import NamedTuple

from ptfile import budget, lazy
from ptfile.checkpoint import Checkpoint
from ptfile.dtypes import DType
from ptfile.editing.draft import Draft, Entry
from ptfile.editing.maps.document import Document, Seen
from ptfile.editing.maps.templates import NUMBER, Index, Template, literal
from ptfile.editing.roles import Role, find_source_roles
from ptfile.limits import DEFAULT_LIMITS
from ptfile.losses import Loss
from ptfile.models.consistency import is_untied
from ptfile.models.graph_constants import find_graph_constants
from ptfile.tensors.base import Shape, Tensor
from ptfile.tensors.comparing import (
    find_copied_tables,
    find_distinct_values,
    has_plain_values,
    is_in_layer,
)
from ptfile.text import listing, quoted, shape_text
from ptfile.trees.roles import roles
from ptfile.wording import option

_COUNTER = re.compile(r"(^|[./])(num_batches_tracked|num_updates|n_averaged|position_ids)$")
_RELEARN = "learn the map from a checkpoint like this one"


def is_counter(name: str) -> bool:
    """Whether a model's tensor only counts, which some files store as a floating one."""
    return bool(_COUNTER.search(name))


def is_alpha(name: str, tensor: Tensor) -> bool:
    """Whether a tensor is a LoRA's alpha, which some trainers store as an integer."""
    return tensor.size == 1 and tensor.dtype.kind in "fiu" and name.endswith("alpha")


def record_example(
    source: Checkpoint, used: Collection[str], *, by_values: bool
) -> dict[str, Seen]:
    """Note what must hold of each of a source's tensors, given those that the map reads."""
    constants = find_graph_constants(source)
    seen = {
        name: Seen(literal(name), tensor.shape if name in used else None)
        for name, tensor in source.items()
        if name in used or name not in constants
    }
    if not by_values:
        return seen
    free = _find_training_state(source).difference(used)
    weights = {name: source[name] for name in seen if name not in free}
    for name, tensor in weights.items():
        may_be_neutral = tensor.dtype.kind == "f" or is_alpha(name, tensor)
        if name not in used and may_be_neutral and (value := _find_constant(tensor)) is not None:
            seen[name] = Seen(literal(name), tensor.shape, value)
    for names in find_copied_tables(weights):
        names.sort(key=lambda name: name not in used)
        for name in names if names[0] in used else ():
            seen[name] = seen[name]._replace(tied=names[1] if name == names[0] else names[0])
    for name in weights:
        if _is_bias_of_unused_layer(name, seen, used):
            seen[name] = Seen(literal(name), None)
    return seen


def _is_bias_of_unused_layer(name: str, seen: Mapping[str, Seen], used: Container[str]) -> bool:
    """Whether a bias is left out with a weight that varied, which shows that the layer is unused."""
    weight = name.removesuffix("bias") + "weight"
    if not name.endswith(".bias") or name in used or weight in used or weight not in seen:
        return False
    return seen[weight].value is None and not seen[weight].tied


def _find_training_state(source: Checkpoint) -> set[str]:
    """Find the tensors that change in training, and are no part of the model that is converted."""
    names = source._name_tensors()
    found = {
        n for n, role in find_source_roles(source, names, None).items() if role.is_training_state
    }
    averages = (members for role, members in roles(names).items() if role.kind == "ema")
    return found.union(filter(is_counter, source), *averages)


def _find_constant(tensor: Tensor) -> float | None:
    """Return the value that all of a tensor's elements have, if they have one."""
    values = find_distinct_values(tensor, 1) if has_plain_values(tensor) else None
    return values[0] if values else None


def fold_layers(seen: Mapping[str, Seen]) -> tuple[Seen, ...]:
    """Give like tensors one line, with a placeholder for each number in which they differ."""
    groups: dict[object, list[str]] = {}
    for name, (_, *facts) in seen.items():
        groups.setdefault((*NUMBER.split(name)[::2], repr(facts)), []).append(name)
    index, lines = Index(seen, budget.walk_allowance(DEFAULT_LIMITS)), []
    for names in groups.values():
        pattern = _generalize(names)
        if sum(1 for _ in index.find(pattern)) == len(names):
            lines.append(seen[names[0]]._replace(name=pattern))
        else:
            lines += [seen[name] for name in names]
    return tuple(lines)


def _generalize(names: list[str]) -> Template:
    first, *words = NUMBER.split(names[0])[::2]
    texts, places = [first], list[str]()
    rows = (tuple(map(intern, NUMBER.findall(name))) for name in names)  # few numbers differ
    columns = zip(*rows, strict=True)
    for word, column in zip(words, columns, strict=True):
        if len(set(column)) == 1:
            texts[-1] += column[0] + word
        else:
            places.append(f"n{len(places) or ''}")
            texts.append(word)
    return Template(tuple(texts), tuple(places))


def restore_ties(document: Document, draft: Draft) -> dict[str, Entry]:
    """Find the entries that stand for tied tensors which the example stored, and the source does not."""
    entries = draft.entries
    return {
        name: entries[seen.tied]
        for seen in document.example
        if seen.tied in entries and seen.shape is not None and seen.value is None
        if (name := seen.name.filled({})) not in entries and name not in draft.excluded
        if not is_untied(draft.context.config)
    }


class Usage(NamedTuple):
    """What a map did with the tensors of a source."""

    read: Container[str]
    reworked: Container[str]  # by a step that depends on their shape
    dropped: Iterable[str]  # since no entry reads them


def find_departures(document: Document, index: Index, draft: Draft, usage: Usage) -> Iterator[Loss]:
    """Describe each way in which a draft differs from the example that its map was learnt from."""
    example, entries = document.example, draft.entries
    seen = {name: line for line in example for name, _ in index.find(line.name)}
    shapes: dict[str, list[Shape]] = {}  # for the layers that the example did not have
    for line in example:
        if line.shape is not None:
            masked = NUMBER.sub("0", line.name.filled(dict.fromkeys(line.name.places, "0")))
            shapes.setdefault(masked, []).append(line.shape)
    for name, entry in entries.items():
        known = [seen[name].shape] if name in seen else shapes.get(NUMBER.sub("0", name), [])
        shape = entry.tensor.shape
        if name not in usage.read or not known or known[0] is None or shape in known:
            continue
        if name in usage.reworked or not _is_resized_table(name, known[0], shape):
            problem = f"{quoted(name)} is {shape_text(shape)}, and was {shape_text(known[0])}"
            yield Loss(
                "mismatch", f"{problem} in the example that the map was learnt from", _RELEARN
            )
            break
    dropped = [name for name in usage.dropped if not _may_vary(name, entries[name].role)]
    for name in filter(seen.__contains__, dropped):
        if problem := _describe_change(name, seen[name], entries):
            advice = (
                f"{_RELEARN}, or leave the tensor out with {option('exclude')} if it has no effect"
            )
            yield Loss(
                "mismatch", f"{problem}; the map leaves it out, though it may count now", advice
            )
            break
    if any("scale" in entry.recipe.verbs() for entry in document.entries):
        yield from _find_absent_scalars(example, index, draft)
    if unseen := _list_unseen([name for name in dropped if name not in seen], draft, usage):
        problem = f"the map would drop {listing(unseen)}, which its example did not have"
        yield Loss("mismatch", problem, f"{_RELEARN}, or leave them out with {option('exclude')}")


def _may_vary(name: str, role: Role) -> bool:
    return role.is_training_state or is_counter(name)


def _is_resized_table(name: str, old: Shape, new: Shape) -> bool:
    """Whether a tensor outside the layers has only other rows, as after new tokens or classes."""
    if len(old) != len(new) or is_in_layer(name):
        return False
    first, *others = (axis for axis in range(len(old)) if old[axis] != new[axis])
    return not others and (first == 0 or old[first] > max(old[:first] + old[first + 1 :]))


def _describe_change(name: str, seen: Seen, entries: Mapping[str, Entry]) -> str:
    """Say how a tensor that is left out differs from the example's, if that matters."""
    entry = entries[name]
    if seen.value is not None:
        value = _find_constant(entry.tensor)
        if value is None or not _is_same(value, seen.value, entry.dtype):
            now = "is not constant" if value is None else f"is {value:g}"
            return f"{quoted(name)} {now}, and was {seen.value:g} in the map's example"
    elif seen.tied in entries:
        pair = {each: entries[each].tensor for each in (name, seen.tied)}
        if not find_copied_tables(pair):
            return f"{quoted(name)} differs from {quoted(seen.tied)}, unlike in the map's example"
    return ""


def _is_same(value: float, recorded: float, dtype: DType) -> bool:
    """Whether a value is the recorded one, in a checkpoint that may have been cast since."""
    import numpy as np

    if value == recorded or dtype.kind != "f" or isnan(value):
        return value == recorded or (isnan(value) and isnan(recorded))
    return value == _find_constant(lazy.cast(np.array(recorded), dtype.name, accept="overflow"))


def _find_absent_scalars(example: Iterable[Seen], index: Index, draft: Draft) -> Iterator[Loss]:
    """Find a scalar that the source lacks, and from which a factor in the map may have come."""
    known = Index([*index.names, *draft.excluded], budget.walk_allowance(DEFAULT_LIMITS))
    for seen in example:
        if seen.value is not None and seen.shape in ((), (1,)) and not any(known.find(seen.name)):
            problem = (
                f"there is no {quoted(str(seen.name))}, which was {seen.value:g} in the example"
            )
            yield Loss("mismatch", f"{problem}, and may be part of the map's factors", _RELEARN)
            return


def _list_unseen(names: list[str], draft: Draft, usage: Usage) -> list[str]:
    """Of the tensors that are new and dropped, list those that nothing in the output stands for."""
    if not names:
        return []
    source, tensors = draft.context.source, draft.tensors()
    harmless = set() if source is None else find_graph_constants(source)
    for copies in find_copied_tables(tensors):
        if any(name in usage.read for name in copies):
            harmless.update(copies)
    return [name for name in names if name not in harmless]
