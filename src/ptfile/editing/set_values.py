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
from ptfile.pickling import configs
from ptfile.rebuild.values import Size
from ptfile.tensors.base import Tensor
from ptfile.text import listing, quoted
from ptfile.trees.children import is_module
from ptfile.trees.copying import copied
from ptfile.trees.outline import brief
from ptfile.trees.patterns import (
    PYTHON_CONSTANTS,
    Patterns,
    list_rules,
    matches_nothing,
    parse_assignments,
)
from ptfile.trees.walking import rewrite, walk
from ptfile.wording import option

# What Python reads as a number or a tuple, and JSON does not.
_NEARLY_JSON = re.compile(r"[-+]?(inf|nan|\.?\d[\d_.]*(e[-+]?\d+)?)|\(.*,.*\)")


def prepare(options: Options) -> Edit:
    given = list_rules(options["set"])
    rules = parse_assignments(given, "set", "PATH=VALUE")

    def set_all(draft: Draft) -> None:
        for rule, (glob, value) in zip(given, rules, strict=True):
            is_text = isinstance(value, str) and rule == f"{glob}={value}"
            is_doubtful = is_text and (value in PYTHON_CONSTANTS or _NEARLY_JSON.fullmatch(value))
            _set(draft, glob, value, bool(is_doubtful))

    return set_all


def _set(draft: Draft, glob: str, value: object, is_doubtful: bool) -> None:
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
        new, old_values[path] = _in_form_of(node, copied(value, live_objects=True)), node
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
    rule = f"{context.file}: {option('set')} {quoted(glob)}"
    if tensors:
        warn(f"{rule} also matches tensors, which stay: {listing(tensors, 3)}")
    if is_doubtful and not any(isinstance(old, str | PurePath) for old in old_values.values()):
        warn(
            f"{rule} is given the text {quoted(str(value))}, as that is not JSON, "
            "which has true, false, null, 0.5 and [1, 2]"
        )
    draft.final_checks.append(partial(_warn_of_lost, draft, list(old_values), modules))


def _explain_miss(glob: str, weights: list[str], tree: object, draft: Draft) -> Error:
    context = draft.context
    if weights:
        problem = f"matches only tensors, or what holds them ({listing(weights, 3)})"
        rule = f"{option('set')} {quoted(glob)}"
        return UsageError(f"{rule} {problem}; it changes other values", file=context.file)
    paths = (visit.path for visit in walk(tree, context.limits))
    error = matches_nothing("set", glob, paths, context.file)
    if context.config:
        error._advice = f"a key of config.json is set with {option('config')}"
    return error


def _warn_of_lost(draft: Draft, paths: list[str], modules: set[str]) -> None:
    """Tell of a value that was set, and that a later edit has left out."""
    left_out = {change.name for change in draft.changes if change.kind == "value"}
    for path in paths:
        above = ["", *accumulate(path.split("."), lambda left, right: f"{left}.{right}")]
        if draft.context.objects == "plain" and not modules.isdisjoint(above):
            reason = f"a module's attributes are written only with {option('objects', 'keep')}"
        elif not left_out.isdisjoint(above):
            reason = "the filters leave it out, or the output holds only tensors"
        else:
            continue
        warn(f"{draft.context.file}: {quoted(path)} was set, but is not in the output: {reason}")
        return


def _in_form_of(old: object, new: Any) -> object:
    """Give a new value the type of the old one, where that is a tuple or a path, which JSON lacks."""
    if type(old) is Size and type(new) is list and all(type(n) is int for n in new):
        return Size(new)
    if isinstance(old, tuple) and type(new) is list:
        return tuple(new)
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
