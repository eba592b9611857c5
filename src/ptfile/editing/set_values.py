"""`set`: other values at paths that exist. It adds no key, and replaces no tensor."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from pathlib import PurePath
from typing import Any

from ptfile import budget
from ptfile.checkpoint import Checkpoint
from ptfile.editing.options import PYTHON_CONSTANTS, Rules, assignments, each_rule
from ptfile.errors import Error, UsageError, warn
from ptfile.limits import Limits
from ptfile.models.config import source_config
from ptfile.pickling import configs
from ptfile.rebuild.values import Size
from ptfile.recursion import Recursion, unwind
from ptfile.reports import Change
from ptfile.tensors.base import Tensor
from ptfile.text import listing, quoted, shorten
from ptfile.trees.children import is_module, label_of
from ptfile.trees.copying import copied
from ptfile.trees.editing import (
    LONGEST_PATH,
    MOST_PATHS,
    each_entry,
    editable_edges,
    has_entries,
    with_values,
)
from ptfile.trees.outline import brief
from ptfile.trees.patterns import Patterns, matches_nothing
from ptfile.wording import option

# What Python reads as a number or a tuple, and JSON does not.
_NEARLY_JSON = re.compile(r"[-+]?(inf|nan|\.?\d[\d_.]*(e[-+]?\d+)?)|\(.*,.*\)")


class Settings:
    def __init__(self, rules: Rules) -> None:
        given = each_rule(rules)
        self._rules = assignments(given, "set", "PATH=VALUE")
        self._doubtful = {
            glob
            for rule, (glob, value) in zip(given, self._rules, strict=True)
            if isinstance(value, str) and rule == f"{glob}={value}"
            if value in PYTHON_CONSTANTS or _NEARLY_JSON.fullmatch(value)
        }
        self._in_module: dict[str, bool] = {}  # for each path that was set

    def apply(self, checkpoint: Checkpoint) -> list[Change]:
        """Edit the checkpoint's tree, rule after rule."""
        changes, self._in_module = [], {}
        for glob, value in self._rules:
            setter = _Setter(glob, value, checkpoint._limits)
            try:
                tree = setter.edit(checkpoint.tree)
            except Error as error:
                raise error._at(file=checkpoint._file) from None
            self._check(glob, value, setter, checkpoint)
            if checkpoint.tree is checkpoint._contents.tree:
                checkpoint._contents = checkpoint._contents._replace(tree=tree)
            checkpoint.tree, checkpoint._names = tree, None
            changes += setter.changes
            self._in_module |= setter.in_module
        return changes

    def _check(self, glob: str, value: object, setter: _Setter, checkpoint: Checkpoint) -> None:
        rule, file = f"{option('set')} {quoted(glob)}", checkpoint._file
        if not setter.changes and (weights := setter.tensors or setter.holders):
            problem = f"{rule} matches only tensors, or what holds them ({listing(weights, 3)})"
            raise UsageError(f"{problem}; it changes other values", file=file)
        if not setter.changes:
            paths = (path for path, _ in each_entry(checkpoint.tree, checkpoint._limits))
            error = matches_nothing("set", glob, paths, file)
            if source_config(checkpoint):
                advice = f"a key of config.json is set with {option('config')}"
                raise UsageError(f"{error._problem}; {advice}", file=file)
            raise error
        if setter.tensors:
            warn(f"{file}: {rule} also matches tensors, which stay: {listing(setter.tensors, 3)}")
        if glob in self._doubtful and not setter.replaces_text:
            warn(
                f"{file}: {rule} is given the text {quoted(str(value))}, as that is not JSON, "
                "which has true, false, null, 0.5 and [1, 2]"
            )

    def warn_of_lost(self, changes: Iterable[Change], objects: str, file: str) -> None:
        """Tell of the values that were set in vain. `changes` are those of the later steps."""
        left_out = {change.name for change in changes if change.kind == "value"}
        for path, in_module in self._in_module.items():
            above = accumulate(path.split("."), lambda left, right: f"{left}.{right}")
            if in_module and objects != "keep":
                reason = f"a module's attributes are written only with {option('objects', 'keep')}"
            elif not left_out.isdisjoint(["", *above]):
                reason = "the filters leave it out, or the output holds only tensors"
            else:
                continue
            warn(f"{file}: {quoted(path)} was set, but is not in the output: {reason}")
            return


class _Setter:
    """One rule. The outermost match is set, unless it holds weights; then those within it are."""

    def __init__(self, glob: str, value: object, limits: Limits) -> None:
        self._pattern, self._value = Patterns("set", glob), value
        self._stem = re.split(r"[*?[]", glob)[0]  # with which every match begins
        self._work = budget.walk_allowance(limits)
        self._above: set[int] = set()
        self._visits: Counter[int] = Counter()
        self._done: set[tuple[int, int]] = set()
        self._weightless: dict[int, object] = {}
        self.changes: list[Change] = []
        self.in_module: dict[str, bool] = {}
        self.tensors: list[str] = []
        self.holders: list[str] = []
        self.replaces_text = False

    def edit(self, tree: object) -> Any:
        return unwind(self._edited(tree, "", False)) if has_entries(tree) else tree

    def _edited(self, node: object, prefix: str, in_module: bool) -> Recursion:
        # A tuple is replaced for each path to it. All else is edited once, for every path.
        is_shared = not isinstance(node, tuple)
        self._visits[id(node)] += is_shared
        if id(node) in self._above or self._visits[id(node)] > MOST_PATHS:
            return node
        self._above.add(id(node))
        edits, in_module = [], in_module or is_module(node)
        for index, (key, child) in enumerate(editable_edges(node)[0] or configs.entries(node)):
            path = shorten(prefix + label_of(key), LONGEST_PATH)
            self._work.spend(budget.LINK + len(path) // 2)
            if not path.startswith(self._stem[: len(path)]) or (id(node), index) in self._done:
                continue
            if self._pattern.match(path):
                if not self._holds_weights(child):
                    edits.append((key, self._in_place_of(child, path)))
                    self.in_module[path] = in_module
                    if is_shared:
                        self._done.add((id(node), index))
                    continue
                (self.tensors if isinstance(child, Tensor) else self.holders).append(path)
            if has_entries(child):
                new = yield self._edited(child, path + ".", in_module)
                if new is not child:
                    edits.append((key, new))
        self._above.remove(id(node))
        return with_values(node, edits)

    def _in_place_of(self, old: object, path: str) -> object:
        new = _in_form_of(old, copied(self._value, live_objects=True))
        self.replaces_text |= isinstance(old, str | PurePath)
        self.changes.append(Change("set", path, f"{brief(_shown(old))} became {brief(new)}"))
        return new

    def _holds_weights(self, value: object) -> bool:
        pending, seen = [value], {}
        while pending:
            node = pending.pop()
            self._work.spend(budget.LINK)
            if isinstance(node, Tensor) or is_module(node):
                return True
            if has_entries(node) and id(node) not in seen and id(node) not in self._weightless:
                seen[id(node)] = node
                pending += [child for _, child in editable_edges(node)[0]]
        self._weightless |= seen
        return False


def _in_form_of(old: object, new: Any) -> object:
    """JSON has no tuples and no paths, and the program that reads the value may need them."""
    if type(old) is Size and type(new) is list and all(type(n) is int for n in new):
        return Size(new)
    if isinstance(old, tuple) and type(new) is list:
        return tuple(new)
    if isinstance(old, PurePath) and type(new) is str:
        return type(old)(new)
    return new


def _shown(value: object) -> object:
    """An OmegaConf node as its own keys and values."""
    if not configs.has_entries(value):
        return value
    entries = dict(configs.entries(value))
    is_dict = isinstance(configs.node_state(value)["_content"], dict)
    return entries if is_dict else list(entries.values())
