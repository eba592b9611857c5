"""The one walk that names tensors.

A tree is really a graph, and a tensor has a name for each path to it. So the graph is surveyed
once, and the names are counted on it, before any is made.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import Any, TypeAlias

from ptfile import budget
from ptfile.errors import warn
from ptfile.limits import DEFAULT_LIMITS, Allowance, Limits, PricedAllowance, exceeded
from ptfile.rebuild.values import Unnamed
from ptfile.tensors.base import Tensor
from ptfile.tensors.strided import StridedTensor
from ptfile.text import listing
from ptfile.trees.children import (
    BRANCH,
    LEAF,
    VALUE,
    children,
    extras,
    kind_of,
    label_of,
    steps_of,
)

Path = tuple[Any, ...]
ROOT_NAME = "tensor"
NAME_BYTES = 256  # allowed on average, for a name and its path
STEP_BYTES = 96  # what a step of a path costs, in time more than in memory
Trail: TypeAlias = "tuple[Trail, object] | None"  # the parent's trail and a key; None at the root
_Edge = tuple[object, object, bool]  # the key, the child, and whether it is a tensor


def flatten(tree: object) -> dict[str, Any]:
    """Every tensor or array of a tree, by dotted name. A pickled module gives its state dict.

    Args:
        tree: What `load` or `Checkpoint.tree` gave, or any part of it.

    Returns:
        The leaves themselves, in the tree's order.

    Raises:
        LimitError: The tree is too deep, or spells too many names.

    Example:
        >>> list(ptfile.flatten({"fc": {"weight": np.ones(2)}, "step": 7}))
        ['fc.weight']
    """
    names = Names(tree, DEFAULT_LIMITS)
    names.warn_of_clashes("")
    return names.tensors


def is_state_dict(node: object) -> bool:
    """The commonest node by far, which can be handled without a step for each entry."""
    if not isinstance(node, dict) or len(node) < 8 or type(node) is Unnamed:
        return False
    return set(map(type, node.values())) == {StridedTensor} and set(map(type, node)) == {str}


def is_bare_state_dict(node: Any) -> bool:
    """The same, and with nothing hung on its tensors."""
    return is_state_dict(node) and all(tensor._form.state is None for tensor in node.values())


class Survey:
    """The nodes that lead to a tensor, and what may be spent on walking every path to them."""

    def __init__(self, root: object, limits: Limits) -> None:
        self.edges: dict[int, list[_Edge]] = {}
        self.state_dicts: dict[int, dict[str, Tensor]] = {}
        self.counts: dict[int, int] = {}  # of the names under each node
        self.leads_to_tensor: set[int] = set()
        self._limits, self.links = limits, 0
        self.work = budget.walk_allowance(limits)
        count = self._explore(root) if kind_of(root) == BRANCH else 1
        if count > limits.names:
            raise exceeded(limits, "names", f"the tree has {_amount(count)} tensor names")
        self.most_names = limits.aliases + 8 * self.links
        if count > self.most_names:
            problem = f"{self.links:,} references spell {_amount(count)} tensor names"
            raise exceeded(limits, "aliases", problem)

    def steps(self, weight: int = 4, price: int = budget.NODE // 2) -> Allowance:
        """Each step is also charged to the file's budget, at `price`."""
        problem = "shared and circular references give too many or too long paths"
        amount = weight * self.most_names
        return PricedAllowance(amount, self._limits, "aliases", problem, self.work, price)

    def _enter(self, node: Any) -> Iterator[_Edge]:
        edges: list[_Edge] = []
        before = self.links
        if is_state_dict(node):
            self.state_dicts[id(node)] = node
            self.links += len(node)
        else:
            for key, child in children(node):
                self.links += 1
                if (kind := kind_of(child)) != VALUE:
                    self.work.spend(budget.NODE)
                    edges.append((key, child, kind == LEAF))
        self.work.spend(budget.LINK * (self.links - before) // 3)
        self.edges[id(node)] = edges
        return iter(edges)

    def _explore(self, root: object) -> int:
        """Count the names, leaving aside those that only a cycle could add."""
        counts = self.counts
        parents: dict[int, list[int]] = {}
        stack = [(id(root), self._enter(root))]
        while stack:
            here, edges = stack[-1]
            for _, child, is_leaf in edges:
                if not is_leaf:
                    parents.setdefault(id(child), []).append(here)
                    if id(child) not in self.edges:
                        check_depth(len(stack), self._limits)
                        stack.append((id(child), self._enter(child)))
                        break
            else:
                stack.pop()
                below = (1 if leaf else counts.get(id(c), 0) for _, c, leaf in self.edges[here])
                counts[here] = min(sum(below) + len(self.state_dicts.get(here, ())), 1 << 62)
        pending = [node for node, count in counts.items() if count]
        self.leads_to_tensor.update(pending)
        while pending:
            for parent in parents.get(pending.pop(), ()):
                if parent not in self.leads_to_tensor:
                    self.leads_to_tensor.add(parent)
                    pending.append(parent)
        return counts[id(root)]


def check_depth(depth: int, limits: Limits) -> None:
    if depth >= limits.nesting:
        raise exceeded(limits, "nesting", f"the tree is nested more than {depth:,} deep")


def _amount(count: int) -> str:
    return f"{count:,}" if count < 1 << 62 else "over 10**18"


class Names:
    """`tensors` and `paths` of a tree, by name and in order."""

    def __init__(self, root: object, limits: Limits, *, all_tensors: bool = False) -> None:
        self.tensors: dict[str, Any] = {}
        self._groups: list[tuple[Sequence[str], Path, Sequence[str] | None]] = []
        self.root, self.clashes = root, dict[str, int]()
        self.survey, self.has_all_tensors = Survey(root, limits), all_tensors
        self._name_bytes = self.survey.steps(NAME_BYTES, price=1)
        self._top = [ROOT_NAME] if kind_of(root) == LEAF or isinstance(root, Tensor) else []
        if kind_of(root) == LEAF:
            self._add(ROOT_NAME, (), root)
        elif id(root) in self.survey.leads_to_tensor:
            self._walk()
        if all_tensors:
            for name, path, tensor in self.unnamed():
                self._add(name, path, tensor)

    @cached_property
    def paths(self) -> dict[str, Path]:
        return {
            name: path if keys is None else (*path, keys[index])
            for names, path, keys in self._groups
            for index, name in enumerate(names)
        }

    @cached_property
    def is_bare(self) -> bool:
        """Whether the whole tree is a node for which `is_bare_state_dict` holds."""
        return is_bare_state_dict(self.root)

    def copy_with_root(self) -> Names:
        """Copy a root that is one dict of tensors, and give it these names without another walk."""
        twin, root = copy(self), dict(self.survey.state_dicts[id(self.root)])
        twin.root, twin.survey = root, Survey(root, self.survey._limits)
        return twin

    def _add(self, name: str, path: Path, tensor: object) -> None:
        self._name_bytes.spend(len(name) + 8 * len(path))
        self.survey.work.spend(budget.NAME)
        spelled = name
        while name in self.tensors:
            self.clashes[spelled] = self.clashes.get(spelled, 1) + 1
            name = f"{spelled}#{self.clashes[spelled]}"
        self.tensors[name] = tensor
        self._groups.append(((name,), path, None))

    def _add_all(self, prefix: str, path: Path, entries: dict[str, Tensor]) -> None:
        self._name_bytes.spend(len(entries) * (len(prefix) + 8 * len(path)))
        self.survey.work.spend(budget.NAME * len(entries))
        if prefix:
            self._name_bytes.spend(sum(map(len, entries)))
        keys = list(entries)
        names = [prefix + key for key in keys] if prefix else keys
        if not self.tensors or self.tensors.keys().isdisjoint(names):
            # A plain dict's table is copied whole, with no key looked up.
            is_copy = not prefix and type(entries) is dict
            self.tensors.update(entries if is_copy else zip(names, entries.values(), strict=True))
            self._groups.append((names, path, keys))
        else:
            for name, key in zip(names, keys, strict=True):
                self._add(name, (*path, key), entries[key])

    def _walk(self) -> None:
        survey, steps = self.survey, self.survey.steps(price=budget.LINK)
        keys: list[object] = []
        stack = [(id(self.root), iter(survey.edges[id(self.root)]))]
        above = {id(self.root)}
        while stack:
            here, edges = stack[-1]
            place = None
            if here in survey.state_dicts:
                self._add_all(*self._place(keys), survey.state_dicts[here])
            for key, child, is_leaf in edges:
                steps.spend()
                if is_leaf:
                    if place is None:
                        place = self._place(keys)
                    prefix, path = place
                    self._add(prefix + label_of(key), path + steps_of(key), child)
                elif id(child) in survey.leads_to_tensor and id(child) not in above:
                    keys.append(key)
                    above.add(id(child))
                    stack.append((id(child), iter(survey.edges[id(child)])))
                    break
            else:
                above.remove(here)
                stack.pop()
                del keys[-1:]

    def _place(self, keys: list[object]) -> tuple[str, Path]:
        """The prefix of the names under these keys, and their path."""
        labels = list(self._top)
        for key in keys:
            labels.append(label_of(key))
            self._name_bytes.spend(len(labels[-1]) + STEP_BYTES)
        return ".".join([*labels, ""]), tuple([step for key in keys for step in steps_of(key)])

    def unnamed(self) -> list[tuple[str, Path, Any]]:
        """The tensors that have no name, each with the name and path of its shortest route."""
        if self.is_bare and not extras(self.root):
            return []
        work = budget.walk_allowance(self.survey._limits)
        named = set(map(id, self.tensors.values()))
        found, seen = [], {id(self.root): self.root}
        queue: deque[tuple[object, Trail]] = deque([(self.root, None)])
        while queue:
            node, trail = queue.popleft()
            is_bare = id(node) in self.survey.state_dicts and is_bare_state_dict(node)
            for key, child in (*children(None if is_bare else node), *extras(node)):
                kind = kind_of(child)
                if kind == VALUE or id(child) in seen:
                    continue
                work.spend(budget.NODE)
                seen[id(child)] = child
                if kind == BRANCH or (isinstance(child, Tensor) and child._form.state is not None):
                    queue.append((child, (trail, key)))
                if kind == LEAF and id(child) not in named:
                    prefix, path = self._place(trail_keys((trail, key)))
                    found.append((prefix[:-1], path, child))
        return found

    def warn_of_clashes(self, file: str) -> None:
        if self.clashes:
            place = f"{file}: " if file else ""
            warn(
                f"{place}different paths spell the same name "
                f"({listing(list(self.clashes))}); the later ones have #2, #3, ... added"
            )


def trail_keys(trail: Trail, most: int = -1) -> list[object]:
    """The last `most` keys of a trail."""
    keys: list[object] = []
    while trail is not None and len(keys) != most:
        trail, key = trail
        keys.append(key)
    return keys[::-1]


def trail_name(trail: Trail) -> str:
    """A trail as a dotted path for a report, which must not grow with a hostile tree's depth."""
    return ".".join(label_of(key)[:200] for key in trail_keys(trail, 32))


def plain_values(tree: object, survey: Survey) -> Iterator[tuple[str, Any]]:
    """Yield the largest subtrees without a tensor, by path."""
    pending: list[tuple[object, Trail]] = [(tree, None)]
    seen: set[int] = set()
    while pending:
        node, trail = pending.pop()
        if kind_of(node) == LEAF or id(node) in survey.state_dicts:
            continue
        is_entered = isinstance(node, dict) and bool(node) and trail is None
        if not is_entered and id(node) not in survey.leads_to_tensor:
            survey.work.spend(budget.LINK + len(path := trail_name(trail)) // 2)
            yield path, node
        elif id(node) not in seen:
            seen.add(id(node))
            pending += [(child, (trail, key)) for key, child in children(node)][::-1]
