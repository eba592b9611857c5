"""How far training had come: the step and the epoch, where programs are known to keep them."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

from ptfile.errors import Error
from ptfile.tensors.base import Tensor
from ptfile.trees.children import children, is_module, label_of
from ptfile.trees.names import Names

# The best first. Those with ss_ are in the metadata of kohya's LoRA files.
_STEPS = (
    "global_step", "global_steps", "step", "num_updates", "iteration", "iter", "iter_num",
    "iterations", "current_step", "train_step", "global_iter", "count_iter", "n_iter", "updates",
    "cur_step", "ss_steps",
)  # fmt: skip
_EPOCHS = ("epoch", "current_epoch", "cur_epoch", "last_epoch", "start_epoch", "ss_epoch")
# Settings and schedulers have such keys too, with other meanings, so only these are entered.
_HOLDERS = (
    "meta", "metadata", "state", "model", "trainer", "trainer_state", "train_state",
    "training_state", "timestamp", "extra_state", "train_iterator", "optimizer_history",
)  # fmt: skip
_WANTED = frozenset((*_STEPS, *_EPOCHS))
_UPDATES = re.compile(r"[./](step|count|iterations?|iter)(:0)?$|optimizer\.vars\.0$")
_LEVELS, _MOST_TRIED = 3, 8
Entry: TypeAlias = tuple[str, Any]  # a dotted path, and what is there


class Count(NamedTuple):
    value: int | float
    place: str


def entries(tree: object, metadata: Mapping[str, Any]) -> Iterator[Entry]:
    """All that is named like a counter."""
    pending: deque[tuple[tuple[str, ...], object]] = deque([((), tree)])
    seen = {id(tree)}
    while pending:
        path, node = pending.popleft()
        if path and isinstance(node, list) and node:  # fairseq's history, the latest last
            path, node = (*path, str(len(node) - 1)), node[-1]
        for key, child in () if is_module(node) else children(node):
            label = label_of(key)
            if label in _WANTED:
                yield ".".join((*path, label)), child
            elif label in _HOLDERS and len(path) < _LEVELS and id(child) not in seen:
                seen.add(id(child))
                pending.append(((*path, label), child))
    for label, value in metadata.items():
        if label in _WANTED:
            is_digits = isinstance(value, str) and re.fullmatch("[0-9]{1,18}", value)
            yield f"__metadata__.{label}", int(value) if is_digits else value


def is_counter(path: str) -> bool:
    """Whether a dotted path is one at which programs keep the step or the epoch."""
    *holders, label = path.split(".")
    return label in _WANTED and all(holder in _HOLDERS for holder in holders)


def step(found: Iterable[Entry]) -> Count | None:
    return _first_whole(_ranked(found, _STEPS))


def epoch(found: Iterable[Entry]) -> Count | None:
    return next(_counts(_ranked(found, _EPOCHS)), None)


def updates(names: Names, of_optimizers: Iterable[str]) -> Count | None:
    """An optimizer's own count of its steps."""
    return _first_whole(_optimizer_entries(names, of_optimizers))


def _optimizer_entries(names: Names, of_optimizers: Iterable[str]) -> Iterator[Entry]:
    for name in of_optimizers:
        if _UPDATES.search(name):
            yield name, names.tensors[name]
        elif name.endswith(".exp_avg"):  # until torch 1.12, Adam's step was a plain number
            node: Any = names.root
            for key in names.paths[name][:-1]:
                is_inside = isinstance(node, list) and isinstance(key, int)
                node = node[key] if is_inside or (isinstance(node, dict) and key in node) else None
            if isinstance(node, dict) and "step" in node:
                yield name.removesuffix("exp_avg") + "step", node["step"]


def _ranked(found: Iterable[Entry], labels: Sequence[str]) -> list[Entry]:
    def rank(entry: Entry) -> tuple[int, int]:
        return entry[0].count("."), labels.index(entry[0].rpartition(".")[2])

    return sorted((entry for entry in found if entry[0].rpartition(".")[2] in labels), key=rank)


def _first_whole(found: Iterable[Entry]) -> Count | None:
    return next((count for count in _counts(found) if isinstance(count.value, int)), None)


def _counts(found: Iterable[Entry]) -> Iterator[Count]:
    for place, value in islice(found, _MOST_TRIED):
        number = _scalar(value) if isinstance(value, Tensor) else value
        # YOLO marks a finished run with epoch -1.
        if _is_number(number) and 0 <= number < 2.0**63:
            yield Count(int(number) if number == int(number) else float(number), place)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _scalar(tensor: Tensor) -> Any:
    if tensor.size != 1 or tensor.dtype.kind not in "iuf":
        return None
    try:
        return tensor.numpy().item()
    except Error:  # damage is for `verify` to tell, and the rest of the description stands
        return None
