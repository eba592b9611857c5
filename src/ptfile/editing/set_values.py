"""`set`: puts other values at paths that exist. It adds no key, and replaces no tensor."""

from __future__ import annotations

import re
from functools import partial
from itertools import accumulate
from pathlib import PurePath
from typing import Any

from ptfile.editing.draft import Draft
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Edit
from ptfile.errors import Error, UsageError, warn
from ptfile.losses import Loss
from ptfile.pickling import configs
from ptfile.rebuild.values import Size
from ptfile.tensors.base import Tensor
from ptfile.text import listing, quoted
from ptfile.trees.children import is_module
from ptfile.trees.copying import copied
from ptfile.trees.outline import brief
from ptfile.trees.patterns import (
    Patterns,
    interpret,
    matches_nothing,
    parse_assignments,
)
from ptfile.trees.walking import rewrite, walk
from ptfile.wording import option


def prepare(options: Options) -> Edit:
    rules = parse_assignments(options["set"], "set", "PATH=VALUE")

    def set_all(draft: Draft) -> None:
        for glob, value in rules:
            _set(draft, glob, value)

    return set_all


def _set(draft: Draft, glob: str, value: object) -> None:
    """Set the outermost match, unless it holds weights; then the matches within it are set."""
    context, holders = draft.context, draft.names.survey.leads_to_tensor
    pattern, stem = Patterns("set", glob), re.split(r"[*?[]", glob)[0]
    old_values: dict[str, object] = {}
    weights: dict[str, object] = {}
    modules = {""} if is_module(draft.tree) else set()

    def replace(prefix: str, label: str, node: object) -> object:
        if not pattern.match(path := prefix + label):
            return node
        if isinstance(node, Tensor) or is_module(node) or id(node) in holders:
            weights[path] = node
            return node
        meant = copied(interpret(value, _shown(node), "set"), live_objects=True)
        new, old_values[path] = _in_form_of(node, meant), node
        draft.report("set", path, f"{brief(_shown(node))} became {brief(new)}")
        return new

    def enter(path: str, node: object) -> bool:
        modules.update([path] if is_module(node) else [])
        return path not in old_values and path.startswith(stem[: len(path)])

    tree = draft.tree = rewrite(draft.tree, replace, context.limits, enter=enter)
    tensors = [path for path, node in weights.items() if isinstance(node, Tensor)]
    error = partial(_explain_miss, glob, tensors or list(weights), tree, draft)
    context.matches.note("set", glob, bool(old_values), error)
    if not old_values:
        return
    rule = f"{option('set')} {quoted(glob)}"
    if scalars := [path for path in tensors if not getattr(weights[path], "shape", ())]:
        problem = f"{rule} also matches numbers that are tensors, and cannot set them ({listing(scalars, 3)})"
        context.accepted.require(Loss("incomplete", problem, "narrow the glob"))
    elif tensors:
        warn(f"{context.file}: {rule} also matches tensors, which stay: {listing(tensors, 3)}")
    draft.final_checks.append(partial(_check_written, draft, list(old_values), modules))


def _explain_miss(glob: str, weights: list[str], tree: object, draft: Draft) -> Error:
    context = draft.context
    if weights:
        problem = f"matches only tensors, or what holds them ({listing(weights, 3)})"
        rule = f"{option('set')} {quoted(glob)}"
        return UsageError(f"{rule} {problem}; it changes other values", file=context.file)
    paths = [visit.path for visit in walk(tree, context.limits)]
    error = matches_nothing("set", glob, paths, context.file)
    if any(path.endswith(f".{glob}") for path in paths):
        error._advice = f"give the whole path, or {quoted(f'*.{glob}')} for all that end so"
    elif context.config:
        error._advice = f"a key of config.json is set with {option('config')}"
    return error


def _check_written(draft: Draft, paths: list[str], modules: set[str]) -> None:
    """Refuse a rule if later edits have left out every value that it set."""
    left_out = {change.name for change in draft.changes if change.kind == "value"}
    target = draft.context.target
    for path in paths:
        above = ["", *accumulate(path.split("."), lambda left, right: f"{left}.{right}")]
        if target and not target.capabilities.nesting:
            reason = "the target holds only tensors"
            other = option("config" if target.folder is not None else "metadata")
            advice = f"write a .pt file, or use {other}"
        elif draft.context.objects == "plain" and not modules.isdisjoint(above):
            reason, advice = "it is a module's attribute", f"add {option('objects', 'keep')}"
        elif not left_out.isdisjoint(above):
            reason, advice = "the filters or the map leave it out", "take out one of the two"
        else:
            return
    problem = f"{quoted(path)} is set, but would not be in the output: {reason}"
    raise UsageError(problem, advice=advice)


def _in_form_of(old: object, new: Any) -> object:
    """Give a new value the type of the old one, where that is a sequence or a path."""
    if type(old) is Size and type(new) in (list, tuple) and all(type(n) is int for n in new):
        return Size(new)
    if isinstance(old, tuple) and type(new) is list:
        return tuple(new)
    if type(_shown(old)) is list and type(new) is tuple:
        return list(new)
    if isinstance(old, PurePath) and type(new) is str:
        return type(old)(new)
    return new


def _shown(value: object) -> object:
    """Show an OmegaConf node as its own keys and values."""
    if not configs.has_entries(value):
        return value
    entries = dict(configs.entries(value))
    is_dict = isinstance(configs.node_state(value)["_content"], dict)
    return entries if is_dict else list(entries.values())
