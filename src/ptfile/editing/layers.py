"""`drop_layers`: removes layers as `del model.layers[8:12]` does, so the later ones move down."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from ptfile.editing.draft import Draft
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Edit
from ptfile.errors import UsageError, warn
from ptfile.models.layer_counts import (
    LAYER_NUMBER,
    Stack,
    numbered_lists,
    padded_width,
    warn_of_misfits,
)
from ptfile.pickling import configs
from ptfile.tensors.base import Tensor
from ptfile.text import quoted, shorten, suggestion
from ptfile.trees.children import label_of
from ptfile.trees.editing import has_entries
from ptfile.trees.patterns import check_pair, list_rules
from ptfile.trees.state_dicts import module_versions
from ptfile.trees.walking import Move, rewrite, walk
from ptfile.wording import option

FORM = "PATH:NUMBERS, such as model.layers:8-11 or blocks:0,2"
_SPAN = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")
_OPTIMIZER = re.compile(
    r"(^|\.)(param_groups|opt_state|exp_avg|exp_avg_sq|momentum_buffer|square_avg)(\.|$)"
)


class _LayerRule(NamedTuple):
    prefix: str  # the list's path and a dot; empty for the top level
    spans: list[range]


class _Drop(NamedTuple):
    numbers: list[int]  # in order
    width: int  # to which the list's numbers are padded with zeros


def prepare(options: Options) -> Edit:
    return partial(_drop_layers, [_parse(rule) for rule in list_rules(options["drop_layers"])])


def _parse(rule: object) -> _LayerRule:
    if isinstance(rule, str):
        path, _, numbers = rule.rpartition(":")
    else:
        path, given = check_pair(rule, "drop_layers", FORM)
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
    return _LayerRule(f"{path}." if path else "", spans)


def _drop_layers(rules: list[_LayerRule], draft: Draft) -> None:
    """Apply all the rules in one walk, so that each sees the source's numbers."""
    drops, limits = _check_rules(rules, draft), draft.context.limits
    state_dicts = {id(draft.tree): (draft.tree, "")}

    def move(prefix: str, label: str, node: object) -> object:
        new = _renumber(drops, label, prefix)
        if new is None and not has_entries(node) and not isinstance(node, Tensor):
            draft.report("value", prefix + label, "left out with its layer")
        return node if new == label else Move(new)

    def enter(path: str, node: object) -> bool:
        is_on_the_way = any(goal.startswith(f"{path}.") for goal in drops)
        if is_on_the_way:
            state_dicts.setdefault(id(node), (node, f"{path}."))
        return is_on_the_way and not configs.node_state(node)

    old = dict(draft.entries)
    draft.restructure(
        lambda tree: rewrite(tree, move, limits, enter=enter), partial(_renumber, drops)
    )
    for node, prefix in state_dicts.values():
        if (versions := module_versions(node)) is not None:
            moved = ((_renumber(drops, label_of(k), prefix), v) for k, v in versions.items())
            vars(node)["_metadata"] = OrderedDict(pair for pair in moved if pair[0] is not None)
    staying = set(draft.entries.values())
    if len(staying) < len(old):
        kept = {name for name, entry in old.items() if entry in staying}
        _warn_of_the_rest(draft, _stacks(old, kept, drops))


def _renumber(drops: Mapping[str, _Drop], label: str, prefix: str = "") -> str | None:
    """Return the new form of a key that lies under `prefix`, or None if its layer is dropped."""
    path, parts, done = prefix + label, [], len(prefix)
    for found in LAYER_NUMBER.finditer(path, done):
        if drop := drops.get(path[: found.start()]):
            number = int(found[0])
            below = bisect_left(drop.numbers, number)
            if drop.numbers[below : below + 1] == [number]:
                return None
            parts += [path[done : found.start()], str(number - below).zfill(drop.width)]
            done = found.end()
    return "".join(parts) + path[done:]


def _check_rules(rules: list[_LayerRule], draft: Draft) -> dict[str, _Drop]:
    """Find the layers that the rules name. One that the filters took out may be named too."""
    names, drops = [*draft.excluded, *draft.entries], dict[str, _Drop]()
    for prefix, spans in rules:
        labels = _labels_under(prefix, names)
        rule = f"{option('drop_layers')} {quoted(prefix[:-1] or '(root)')}"
        if not labels:
            raise UsageError(
                f"{rule} is no numbered list of layers{_describe_lists(prefix, names)}"
            )
        labels |= _labels_under(prefix, _list_paths_towards(prefix, draft))
        there = sorted(set(map(int, labels)))
        # A layer without tensors, such as a ReLU, may show only as a gap in the numbers.
        is_hit = any(number in span for span in spans for number in there)
        if not is_hit or any(span[-1] > there[-1] or len(span) > len(names) for span in spans):
            asked = ",".join(_span_text(span[0], span[-1]) for span in spans)
            raise UsageError(f"{rule} has layers {_as_spans(there)}, not {shorten(asked)}")
        numbers = {number for span in spans for number in span}
        numbers.update(drops[prefix].numbers if prefix in drops else ())
        drops[prefix] = _Drop(sorted(numbers), padded_width(labels))
    return drops


def _labels_under(prefix: str, paths: Iterable[str]) -> set[str]:
    found = (LAYER_NUMBER.match(path, len(prefix)) for path in paths if path.startswith(prefix))
    return {number[0] for number in found if number}


def _list_paths_towards(goal: str, draft: Draft) -> Iterator[str]:
    """List the entries of each node on the way to a list, and the modules that state dicts name."""
    source, limits = draft.context.source, draft.context.limits
    for tree in (draft.tree, *([] if source is None else [source.tree])):
        yield from map(label_of, module_versions(tree) or ())
        for visit in walk(tree, limits, enter=lambda visit: goal.startswith(f"{visit.path}.")):
            yield visit.path
            yield from (f"{visit.path}.{label_of(k)}" for k in module_versions(visit.node) or ())


def _describe_lists(prefix: str, names: list[str]) -> str:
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


def _warn_of_the_rest(draft: Draft, stacks: list[Stack]) -> None:
    """Of what else the output holds about the model as it was."""
    file, target, entries = draft.context.file, draft.context.target, dict[str, Any](draft.entries)
    if target is None or target.capabilities.nesting:
        entries = {visit.path: visit.node for visit in walk(draft.tree, draft.context.limits)}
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
