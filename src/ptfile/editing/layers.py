"""`drop_layers`: as `del model.layers[8:12]`, each later layer moves down by those that went."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from ptfile.editing.draft import Draft, Scene
from ptfile.editing.options import Rules, each_rule, named_pair
from ptfile.errors import UnsupportedError, UsageError, warn
from ptfile.models.layer_counts import LAYER_NUMBER, Stack, numbered_lists, warn_of_misfits
from ptfile.pickling import configs
from ptfile.pickling.opaque import Opaque
from ptfile.recursion import Recursion, unwind
from ptfile.reports import Change
from ptfile.tensors.base import Tensor
from ptfile.text import quoted, shorten, suggestion
from ptfile.trees.children import Edge, Route, label_of
from ptfile.trees.editing import (
    each_entry,
    editable_edges,
    has_entries,
    module_versions,
    with_values,
)
from ptfile.trees.names import Names
from ptfile.wording import option

FORM = "PATH:NUMBERS, such as model.layers:8-11 or blocks:0,2"
_SPAN = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")
_OPTIMIZER = re.compile(
    r"(^|\.)(param_groups|opt_state|exp_avg|exp_avg_sq|momentum_buffer|square_avg)(\.|$)"
)


class _Rule(NamedTuple):
    prefix: str  # the list's path and a dot; empty for the top level
    spans: list[range]


class _Drop(NamedTuple):
    numbers: list[int]  # in order
    width: int  # to which the list's numbers are padded with zeros


class LayerDrops:
    def __init__(self, rules: Rules) -> None:
        self._rules = [_parsed(rule) for rule in each_rule(rules)]

    def __bool__(self) -> bool:
        return bool(self._rules)

    def __call__(self, draft: Draft, scene: Scene) -> Draft:
        old = dict(draft.tensors)  # it may be the tree itself
        dropper = _Dropper(self._checked(draft, scene))
        tree = unwind(dropper.edited(draft.tree, ""))
        tensors = Names(tree, scene.checkpoint._limits).tensors
        old_names = _old_names(old, tensors, dropper)
        kept = set(old_names.values())
        gone = [draft.source_names[name] for name in old if name not in kept]
        result = draft._replace(
            tree=tree,
            tensors=tensors,
            source_names={name: draft.source_names[old_names[name]] for name in tensors},
            changes=draft.changes + dropper.changes,
            excluded=draft.excluded + gone,
        )
        if gone:
            _warn_of_the_rest(result, scene, _stacks(old, kept, dropper.drops))
        return result

    def _checked(self, draft: Draft, scene: Scene) -> dict[str, _Drop]:
        """The numbers are the source's, so a layer that the filters took out may be named."""
        names, drops = [*scene.checkpoint, *draft.tensors], dict[str, _Drop]()
        for prefix, spans in self._rules:
            labels = _labels_under(prefix, names)
            rule = f"{option('drop_layers')} {quoted(prefix[:-1] or '(root)')}"
            if not labels:
                raise UsageError(f"{rule} is no numbered list of layers{_lists(prefix, names)}")
            for tree in (scene.checkpoint.tree, draft.tree):
                labels |= _labels_under(prefix, _paths_towards(prefix, tree))
            there = sorted(set(map(int, labels)))
            # A layer without tensors, such as a ReLU, may show only as a gap in the numbers.
            is_hit = any(number in span for span in spans for number in there)
            if not is_hit or any(span[-1] > there[-1] or len(span) > len(names) for span in spans):
                asked = ",".join(_span_text(span[0], span[-1]) for span in spans)
                raise UsageError(f"{rule} has layers {_as_spans(there)}, not {shorten(asked)}")
            numbers = {number for span in spans for number in span}
            numbers.update(drops[prefix].numbers if prefix in drops else ())
            width = max((len(label) for label in labels if label[0] == "0"), default=1)
            drops[prefix] = _Drop(sorted(numbers), width)
        return drops


def _parsed(rule: object) -> _Rule:
    if isinstance(rule, str):
        path, _, numbers = rule.rpartition(":")
    else:
        path, given = named_pair(rule, "drop_layers", FORM)
        is_many = isinstance(given, Iterable) and not isinstance(given, str)
        numbers = ",".join(map(str, given)) if is_many else str(given)
    spans = []
    for part in numbers.split(","):
        found = _SPAN.fullmatch(part)
        if not found or not (span := range(int(found[1]), int(found[2] or found[1]) + 1)):
            text = rule if isinstance(rule, str) else f"{path}:{numbers}"
            raise UsageError(f"{option('drop_layers')} takes {FORM}, not {quoted(text)}")
        spans.append(span)
    path = path.removesuffix(".")
    return _Rule(f"{path}." if path else "", spans)


def _labels_under(prefix: str, paths: Iterable[str]) -> set[str]:
    found = (LAYER_NUMBER.match(path, len(prefix)) for path in paths if path.startswith(prefix))
    return {number[0] for number in found if number}


def _paths_towards(goal: str, tree: object) -> list[str]:
    """The entries of each node on the way to a list, and the modules that state dicts tell of."""
    paths, pending = [], [("", tree)]
    while pending:
        prefix, node = pending.pop()
        paths += [prefix + label_of(key) for key in module_versions(node) or ()]
        for key, child in _edges(node):
            paths.append(prefix + label_of(key))
            if goal.startswith(paths[-1] + "."):
                pending.append((paths[-1] + ".", child))
    return paths


def _edges(node: object) -> list[Edge]:
    return editable_edges(node)[0] if has_entries(node) and not configs.node_state(node) else []


def _lists(prefix: str, names: list[str]) -> str:
    lists = numbered_lists(names)
    if not lists:
        return ", and the source has none"
    if len(lists) > 5:
        return suggestion(prefix[:-1], lists)
    each = (f"{quoted(f'{path}:{_as_spans(sorted(found))}')}" for path, found in lists.items())
    return f"; the source has {', '.join(each)}"


def _as_spans(numbers: list[int]) -> str:
    runs = (list(run) for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return shorten(",".join(_span_text(run[0][1], run[-1][1]) for run in runs))


def _span_text(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"


_Moves = dict[int, str | None]  # by an edge's position: its new label, or None if it goes


class _Dropper:
    """Applies all the rules in one walk, so that each sees the source's numbers."""

    def __init__(self, drops: Mapping[str, _Drop]) -> None:
        self.drops = drops
        self.changes: list[Change] = []
        self._done: dict[int, tuple[object, list[Edge], _Moves, object]] = {}

    def moved(self, label: str, prefix: str = "") -> str | None:
        """The new form of a key that lies under `prefix`, or None if it is in a dropped layer."""
        path, parts, done = prefix + label, [], len(prefix)
        for found in LAYER_NUMBER.finditer(path, done):
            if drop := self.drops.get(path[: found.start()]):
                number = int(found[0])
                below = bisect_left(drop.numbers, number)
                if drop.numbers[below : below + 1] == [number]:
                    return None
                parts += [path[done : found.start()], str(number - below).zfill(drop.width)]
                done = found.end()
        return "".join(parts) + path[done:]

    def edited(self, node: Any, prefix: str) -> Recursion:
        earlier = self._done.get(id(node))
        edges = earlier[1] if earlier else _edges(node)
        moves: _Moves = {}
        replaced = []
        for index, (key, child) in enumerate(edges):
            label = label_of(key)
            if (new := self.moved(label, prefix)) != label:
                moves[index] = new
            below = f"{prefix}{label}."
            if new is None and not has_entries(child) and not isinstance(child, Tensor):
                self.changes.append(Change("value", prefix + label, "left out with its layer"))
            elif new is not None and any(goal.startswith(below) for goal in self.drops):
                inner = yield self.edited(child, below)
                replaced += [] if inner is child else [(key, inner)]
        if earlier and earlier[2]:
            if moves and moves != earlier[2]:
                problem = f"{quoted(prefix[:-1])} is the same object as another list that it names"
                raise UsageError(f"{option('drop_layers')}: {problem}; name one of them")
            return earlier[3]
        result = _with_moves(with_values(node, replaced), edges, moves, prefix)
        if (versions := module_versions(node)) is not None:
            moved = ((self.moved(label_of(key), prefix), entry) for key, entry in versions.items())
            vars(node)["_metadata"] = OrderedDict(pair for pair in moved if pair[0] is not None)
        self._done[id(node)] = (node, edges, moves, result)
        return result


def _with_moves(node: Any, edges: list[Edge], moves: _Moves, prefix: str) -> Any:
    holders: dict[int, tuple[Any, dict[Any, str | None]]] = {}
    for index, label in moves.items():
        key = edges[index][0]
        holder, slot = (key.holder, key.slot) if type(key) is Route else (node, key)
        holders.setdefault(id(holder), (holder, {}))[1][slot] = label
    is_script = isinstance(node, Opaque) and node._members_ is not None
    for holder, labels in holders.values():
        if isinstance(holder, dict) and not is_script:
            _move_keys(holder, labels)
        elif type(holder) in (list, deque) or (holder is node and type(node) is tuple):
            items = [item for index, item in enumerate(holder) if labels.get(index, "") is not None]
            if type(holder) is tuple:
                return tuple(items)
            holder.clear()
            holder.extend(items)
        else:
            raise UnsupportedError(
                f"the layers of {quoted(prefix[:-1] or '(root)')} cannot be renumbered in the "
                f"object that holds them; convert it with {option('objects', 'plain')}"
            )
    # A ParameterList keeps its length apart from its entries.
    state = node.state_ if isinstance(node, Opaque) else None
    if isinstance(state, dict) and "_parameters" in state and type(state.get("_size")) is int:
        state["_size"] -= list(moves.values()).count(None)
    return node


def _move_keys(holder: dict[Any, Any], labels: Mapping[Any, str | None]) -> None:
    entries = list(holder.items())
    holder.clear()
    for key, value in entries:
        if key not in labels:
            holder[key] = value
        elif (label := labels[key]) is not None:
            holder[label if isinstance(key, str) or not label.isdecimal() else int(label)] = value


def _old_names(
    old: Mapping[str, Tensor], new: Mapping[str, Tensor], dropper: _Dropper
) -> dict[str, str]:
    """A list that is shared has also changed under its other path, where only identity tells."""
    found: dict[str, str] = {}
    waiting: dict[int, deque[str]] = {}
    for name, tensor in old.items():
        moved = dropper.moved(name)
        if moved is not None and new.get(moved) is tensor:
            found[moved] = name
        elif moved is not None:
            waiting.setdefault(id(tensor), deque()).append(name)
    return {name: found.get(name) or waiting[id(t)].popleft() for name, t in new.items()}


def _stacks(old: Iterable[str], kept: set[str], drops: Iterable[str]) -> list[Stack]:
    """The outermost lists, and those within them that lost layers."""
    names = list(old)
    lists = numbered_lists(names)
    for prefix in drops:
        inner = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
        layers = numbered_lists(inner).get("", {})
        lists[prefix[:-1]] = {n: [prefix + name for name in layers[n]] for n in layers}
    stacks = []
    for path, layers in lists.items():
        stay = tuple(i for i, n in enumerate(sorted(layers)) if not kept.isdisjoint(layers[n]))
        stacks.append(Stack(path, sum(map(len, layers.values())), len(layers), len(stay), stay))
    return stacks


def _warn_of_the_rest(draft: Draft, scene: Scene, stacks: list[Stack]) -> None:
    """Of what else the output holds about the model as it was."""
    file, entries = scene.checkpoint._file, dict[str, Any](draft.tensors)
    if scene.request.holds.nesting:
        entries = dict(each_entry(draft.tree, scene.checkpoint._limits))
    if found := next(filter(None, map(_OPTIMIZER.search, entries)), None):
        warn(
            f"{file}: the optimizer's state ({quoted(found.string)}) still counts the dropped "
            f"layers, and will not load into the smaller model; leave it out with "
            f"{option('exclude')}"
        )
    for path, value in entries.items():
        if isinstance(configs.node_state(value).get("_content"), list | tuple):
            entries[path] = list(value)
    warn_of_misfits(stacks, entries, "set", file)
