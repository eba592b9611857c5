"""`drop_layers`: removes layers as `del model.layers[8:12]` does, so the later ones move down."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from ptfile import lazy
from ptfile.editing.draft import Draft, Entry
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Edit
from ptfile.errors import UsageError
from ptfile.losses import Loss
from ptfile.models.layer_counts import (
    LAYER_NUMBER,
    LayerList,
    find_lists,
    find_shared_tensors,
    find_sliced_tensors,
    list_sections,
    padded_width,
    trace_layers,
)
from ptfile.models.layer_keys import follow_layers
from ptfile.pickling import configs
from ptfile.tensors.base import Tensor
from ptfile.text import quoted, shorten, suggestion
from ptfile.trees.children import label_of
from ptfile.trees.editing import has_entries
from ptfile.trees.outline import brief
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
    shared: set[str]  # the tensors of a dropped first layer that stay, for the layers that do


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
    if len(draft.entries) < len(old):
        _refuse_stale_optimizer(draft, drops)
        _follow_layers(draft, old, drops)
    for drop in drops.values():
        for name in sorted(drop.shared & draft.entries.keys()):
            draft.report("spared", name, "every layer uses it, so the first one keeps it", "shared")


def _renumber(drops: Mapping[str, _Drop], label: str, prefix: str = "") -> str | None:
    """Return the new form of a key that lies under `prefix`, or None if its layer is dropped."""
    path, parts, done = prefix + label, [], len(prefix)
    for found in LAYER_NUMBER.finditer(path, done):
        if drop := drops.get(path[: found.start()]):
            number = int(found[0])
            below = bisect_left(drop.numbers, number)
            if drop.numbers[below : below + 1] == [number] and path not in drop.shared:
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
        stack = find_lists(names, prefix)[prefix[:-1]]
        is_moved = 0 in numbers and not numbers.issuperset(there)
        shared = find_shared_tensors(stack) if is_moved else set()
        drops[prefix] = _Drop(sorted(numbers), padded_width(labels), shared)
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
    lists = find_lists(names)
    if not lists:
        return ", and the source has none"
    if len(lists) > 5:
        return suggestion(prefix[:-1], lists)
    each = (f"{quoted(f'{path}:{_as_spans(list(found.layers))}')}" for path, found in lists.items())
    return f"; the source has {', '.join(each)}"


def _as_spans(numbers: list[int]) -> str:
    runs = (list(run) for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return shorten(",".join(_span_text(run[0][1], run[-1][1]) for run in runs))


def _span_text(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"


def _refuse_stale_optimizer(draft: Draft, drops: Collection[str]) -> None:
    """Refuse an optimizer's state, unless it mirrors the model's names and was dropped from too."""
    context, paths = draft.context, list(draft.entries)
    if _holds_values(draft):
        paths = [visit.path for visit in walk(draft.tree, context.limits)]
    for found in filter(None, map(_OPTIMIZER.search, paths)):
        above = found.string[: found.end()]
        if found[2] != "param_groups" and any(prefix.startswith(above) for prefix in drops):
            continue
        place = re.sub(r"(^|\.)state\.[0-9]+$", "", found.string[: found.start()]) or found[2]
        problem = (
            f"the optimizer's state ({quoted(found.string)}) still counts the dropped layers, and "
            "would not load into the smaller model"
        )
        advice = f"leave it out with {option('exclude', shorten(place))}"
        context.accepted.require(Loss("mismatch", problem, advice))
        return


def _holds_values(draft: Draft) -> bool:
    target = draft.context.target
    return target is None or target.capabilities.nesting


def _follow_layers(draft: Draft, old: Mapping[str, Entry], drops: Collection[str]) -> None:
    """Mend what else the checkpoint has for each layer, and tell what a config would need."""
    context, tensors = draft.context, {name: entry.tensor for name, entry in old.items()}
    lists = find_lists(old)
    for prefix in drops:
        lists |= find_lists(old, prefix)
    old_names = {entry: name for name, entry in old.items()}
    traced = trace_layers(
        lists.values(), {new: old_names[e] for new, e in draft.entries.items() if e in old_names}
    )
    for path, kept in traced.items():
        _drop_slices(draft, lists[path], kept)
    if _holds_values(draft):
        given = {change.name for change in draft.changes if change.kind == "set"}
        followed = follow_layers(_list_settings(draft), lists, traced, tensors, given)
        for problem in followed.problems:
            advice = f"change the checkpoint's own settings with {option('set')}"
            context.accepted.require(Loss("mismatch", problem, advice))
        _set_values(draft, followed.keys)
    if context.target is None or context.target.folder is None:
        followed = follow_layers(list_sections(context.config), lists, traced, tensors)
        draft.config_changes |= followed.keys


def _drop_slices(draft: Draft, stack: LayerList, kept: Sequence[int]) -> None:
    """Cut the dropped layers' slices out of the tensors that have one for each layer."""
    for name, axis in find_sliced_tensors(stack, draft.tensors()).items():
        tensor = draft.entries[name].tensor
        width, rest = divmod(tensor.shape[axis], len(stack.layers))
        if kept and not rest:
            slices = lazy.split(tensor, [width] * len(stack.layers), axis)
            draft.replace(name, lazy.concat([slices[position] for position in kept], axis))
            draft.report("replaced", name, "without the slices of the dropped layers")


def _list_settings(draft: Draft) -> dict[str, dict[str, Any]]:
    """List the tree's plain values and lists, by the path of what holds them."""
    sections: dict[str, dict[str, Any]] = {}
    for visit in walk(draft.tree, draft.context.limits):
        value, key = visit.node, visit.trail[1]
        if isinstance(configs.node_state(value).get("_content"), list | tuple):
            value = [item for _, item in configs.entries(value)]
        if isinstance(key, str) and isinstance(value, int | float | str | list | tuple):
            sections.setdefault(visit.path.removesuffix(key), {})[key] = value
    return sections


def _set_values(draft: Draft, values: Mapping[str, Any]) -> None:
    def replace(prefix: str, label: str, node: object) -> object:
        new = values.get(prefix + label, node)
        if new is node or (type(node) is int and new == node):
            return node
        old = [item for _, item in configs.entries(node)] or node
        draft.report("set", prefix + label, f"{brief(old)} became {brief(new)}", "layers")
        return new

    def enter(path: str, _: object) -> bool:
        return any(goal.startswith(f"{path}.") for goal in values)

    if values:
        draft.restructure(lambda tree: rewrite(tree, replace, draft.context.limits, enter=enter))
