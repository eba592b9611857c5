"""The two general walks of a tree: `walk` looks at every entry, and `rewrite` edits entries.

Both deal with cycles, shared containers, depth, the file's budget and OmegaConf's nodes, so that
their callers need not.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ptfile import budget
from ptfile.errors import UsageError
from ptfile.limits import DEFAULT_LIMITS, Limits
from ptfile.pickling import configs
from ptfile.recursion import Recursion, unwind
from ptfile.tensors.base import Tensor
from ptfile.text import quoted, shorten
from ptfile.trees.children import Edge, Edges, label_of
from ptfile.trees.editing import editable_edges, has_entries, move_entries, replace_values
from ptfile.trees.names import Trail, check_depth, trail_name

LONGEST_PATH = 4000
MOST_PATHS = 64  # to one node; any further path to it is not followed


def all_edges(node: object) -> list[Edge]:
    """List a node's entries as options name them: an object's attributes, a config's own keys."""
    return editable_edges(node)[0] or configs.entries(node)


class Visit(NamedTuple):
    """An entry that `walk` has met."""

    node: Any
    parent: Any
    trail: tuple[Trail, object]  # which ends in its key

    @property
    def path(self) -> str:
        return trail_name(self.trail)


def walk(
    tree: object,
    limits: Limits = DEFAULT_LIMITS,
    *,
    enter: Callable[[Visit], bool] = lambda _: True,
    edges: Callable[[object], Edges] = all_edges,
) -> Iterator[Visit]:
    """Yield every entry below the root, level by level. A shared container is entered once."""
    work, seen = budget.walk_allowance(limits), {id(tree): tree}
    pending: deque[tuple[object, Trail]] = deque([(tree, None)])
    while pending:
        parent, trail = pending.popleft()
        for key, node in edges(parent):
            work.spend(budget.LINK)
            yield (visit := Visit(node, parent, (trail, key)))
            may_hold = has_entries(node) or (
                isinstance(node, Tensor) and node._form.state is not None
            )
            if may_hold and id(node) not in seen and enter(visit):
                seen[id(node)] = node
                pending.append((node, visit.trail))


class Move(NamedTuple):
    """What the function of a `rewrite` returns to relabel an entry, or with None to remove it."""

    label: str | None


def rewrite(
    tree: object,
    function: Callable[[str, str, Any], object],
    limits: Limits,
    *,
    enter: Callable[[str, Any], bool],
    edges: Callable[[object], Edges] = all_edges,
) -> Any:
    """Edit a tree in place, and return its root, which is new only if it is a tuple.

    `function(prefix, label, node)` returns the node, another value or a `Move`. It is called for
    each path to an entry, and sees the tree as it was. `enter(path, node)` then says whether to go
    below the entry. A tuple is replaced for each path to it; any other container is edited once.
    """
    rewriter = _Rewriter(function, enter, edges, limits)
    root = unwind(rewriter.visit(tree, "", tree)) if has_entries(tree) else tree
    for edits in rewriter.pending.values():
        edits.apply()
    return root


class _NodeEdits(NamedTuple):
    """What is to change in one node. Both tables are by an entry's position."""

    node: object
    path: str
    values: dict[int, Edge]
    moves: dict[int, tuple[object, str | None]]

    def apply(self) -> Any:
        node = replace_values(self.node, [self.values[index] for index in sorted(self.values)])
        return move_entries(node, list(self.moves.values()), self.path) if self.moves else node


class _Rewriter:
    def __init__(
        self,
        function: Callable[[str, str, Any], object],
        enter: Callable[[str, Any], bool],
        edges: Callable[[object], Edges],
        limits: Limits,
    ) -> None:
        self._function, self._enter, self._edges, self._limits = function, enter, edges, limits
        self._work = budget.walk_allowance(limits)
        self._above: set[int] = set()
        self._visits: Counter[int] = Counter()
        self.pending: dict[int, _NodeEdits] = {}

    def visit(self, node: object, prefix: str, original: object) -> Recursion:
        """`original` is what `node` has replaced, to which a cycle below it would lead."""
        edits = _NodeEdits(node, prefix[:-1], {}, {})
        if not isinstance(node, tuple):
            edits = self.pending.setdefault(id(node), edits)
            self._visits[id(node)] += 1
            if self._visits[id(node)] > MOST_PATHS:
                return node
        check_depth(len(self._above), self._limits)
        self._work.spend(budget.NODE)
        self._above.add(id(original))
        for index, (key, child) in enumerate(self._edges(node)):
            path = shorten(prefix + label_of(key), LONGEST_PATH)
            self._work.spend(budget.LINK + len(path) // 2)
            if id(child) in self._above:
                continue
            new = self._function(prefix, label_of(key), child)
            if type(new) is Move:
                if edits.moves.setdefault(index, (key, new.label))[1] != new.label:
                    both = f"{quoted(prefix[:-1])} is the same object as {quoted(edits.path)}"
                    raise UsageError(both, advice="name one of them")
                if new.label is None:
                    continue
                new = child
            if has_entries(new) and self._enter(path, new):
                new = yield self.visit(new, path + ".", child)
            if new is not child:
                edits.values.setdefault(index, (key, new))
        self._above.remove(id(original))
        return edits.apply() if isinstance(node, tuple) else node
