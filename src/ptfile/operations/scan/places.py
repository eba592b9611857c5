"""Finds where in a file its globals are: a few places for each, within the file's budget."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ptfile import budget
from ptfile.errors import LimitError
from ptfile.limits import Limits
from ptfile.pickling import configs
from ptfile.pickling.opaque import Opaque
from ptfile.pickling.tracing import Trace, Tracer
from ptfile.tensors.base import Tensor
from ptfile.text import quoted, shorten
from ptfile.trees.children import children, extras, label_of
from ptfile.trees.names import Trail, trail_keys

MOST_PLACES = 3  # of one kind, for one global
MOST_STEPS = 32


@dataclass(frozen=True)
class Place:
    """Where the global `name` is: `detail` in words, and `path` as a key for `show`, or None.

    `kind` is tree, nested (in a bytes value), record (an archive's side record), outside (in any
    other pickle of the file), discarded or unknown.
    """

    name: str
    kind: str
    path: str | None
    detail: str


class PickleHolder(NamedTuple):
    """A part of the file that holds pickles, with the `path` to that part if it is in the tree."""

    kind: str
    words: str
    path: str | None = None


TREE = PickleHolder("tree", "", "")
TRAILING = PickleHolder("outside", "after the end of the checkpoint")
_OUTSIDE = PickleHolder("outside", "in a pickle that is not part of the tree")
_NESTED = PickleHolder("nested", "in a pickle nested in a bytes value")


def side_record(name: str) -> PickleHolder:
    return PickleHolder("record", f"in the side record {quoted(name)}")


def find_places(
    names: Iterable[str], tree: object, tracer: Tracer, limits: Limits
) -> tuple[Place, ...]:
    """Find the places of the globals `names`: in the tree, and then in every traced pickle.

    A trace is `within` a `PickleHolder`, a bytes value, or None for what the readers ran.
    """
    finder = _PlaceFinder(names, tracer, limits)
    if not finder.found:
        return ()
    try:
        finder.walk(tree, TREE)
        for trace in tracer.traces:
            finder.add_trace(trace)
    except LimitError:
        pass  # places only explain a verdict, and must not change it
    return tuple(
        place
        for name, found in finder.found.items()
        for place in found or [Place(name, "unknown", None, "not found within the limits")]
    )


class _PlaceFinder:
    """Walks the results of pickles, and collects in `found` the places of the wanted globals."""

    def __init__(self, names: Iterable[str], tracer: Tracer, limits: Limits) -> None:
        self.found: dict[str, list[Place]] = {name: [] for name in names}
        self._tracer, self._work = tracer, budget.walk_allowance(limits)
        self._counts: Counter[tuple[str, str]] = Counter()
        self._entered: dict[int, object] = {}
        self._visits: Counter[int] = Counter()
        self._nested_pickles = {id(t.within): _NESTED for t in tracer.traces if _is_bytes(t.within)}

    def add_trace(self, trace: Trace) -> None:
        """Note the globals of one pickle: in its result, thrown away, or before it broke off."""
        if isinstance(trace.within, PickleHolder):
            part = trace.within
        else:
            part = self._nested_pickles.get(id(trace.within), _OUTSIDE)
        self.walk(trace.root, part)
        where = "" if part is _OUTSIDE else f", {part.words}"
        for name, was_called in trace.discarded.items():
            fate = "called, and its result thrown away" if was_called else "named, and thrown away"
            self._add(Place(name, "discarded", part.path, fate + where))
        for name in () if trace.is_whole else trace.globals.values():
            if not self._is_repeat(name, part):
                detail = f"in a pickle that could not be read to its end{where}"
                self._add(Place(name, "unknown", part.path, detail))

    def walk(self, root: object, part: PickleHolder) -> None:
        """Note the globals under `root`. A global without a path is put at the value it made."""
        nodes = list(self._visit_nodes(root, part))
        for node, trail in nodes:
            self._visit_consumed(
                node, partial(self._note, part=part, trail=trail, is_consumed=True)
            )

    def _visit_nodes(self, root: object, part: PickleHolder) -> Iterator[tuple[object, Trail]]:
        """Note and yield the nodes that lead to a global, the shortest paths first."""
        queue: deque[tuple[object, Trail]] = deque([(root, None)])
        while queue:
            node, trail = queue.popleft()
            self._note(node, part, trail)  # at each of its paths, if it is itself a global
            if id(node) in self._entered or self._tracer.name_of(node):
                continue
            self._entered[id(node)] = node
            if isinstance(node, Opaque):
                self._note(node._maker_, part, trail)
            # To list the parts of a nested tensor would read it.
            inner = () if isinstance(node, Tensor) else (*configs.entries(node), *children(node))
            edges = (*inner, *extras(node))
            self._work.spend(budget.NODE // 2 * (1 + len(edges)))
            queue += [(child, (trail, key)) for key, child in edges if self._tracer.matters(child)]
            yield node, trail

    def _visit_consumed(self, node: object, note: Callable[[object], None]) -> None:
        """Call `note` on the values that went into a node, and that the tree no longer holds."""
        pending = [node]
        while pending:
            parts = self._tracer.parts(pending.pop())
            self._work.spend(budget.LINK * (1 + len(parts)))
            for inner in filter(self._tracer.matters, parts):
                if id(inner) in self._entered:
                    continue
                note(inner)
                # One that is shared, such as a dtype, counts for the first few that use it.
                if self._visits[id(inner)] < MOST_PLACES:
                    self._visits[id(inner)] += 1
                    pending.append(inner)

    def _note(
        self, value: object, part: PickleHolder, trail: Trail, is_consumed: bool = False
    ) -> None:
        """Record a value's place, if the value is a wanted global or bytes that hold a pickle."""
        if self._nested_pickles.get(id(value)) is _NESTED:
            path, words = self._spell_place(part, trail)
            self._nested_pickles[id(value)] = PickleHolder(
                "nested", f"in a pickle nested in the bytes {words}", path
            )
        name = self._tracer.name_of(value)
        if name is None or not self._has_room(name, part.kind) or self._is_repeat(name, part):
            return
        place = Place(name, part.kind, *self._spell_place(part, trail))
        if not (is_consumed and any(_is_below(known, place) for known in self.found[name])):
            self._add(place)

    def _spell_place(self, part: PickleHolder, trail: Trail) -> tuple[str | None, str]:
        """Return the path from the top of the tree, and the place in words."""
        keys = trail_keys(trail, MOST_STEPS + 1)
        labels = [part.path] if part.path else []
        if len(keys) > MOST_STEPS:
            keys[0] = ".."
        for label in map(label_of, keys):
            self._work.spend(budget.LINK + len(label))
            labels.append(shorten(label))
        path = ".".join(labels)
        if part is TREE:
            return path, f"at {path}" if keys else "at the top of the tree"
        words = f"at {path}, {part.words}" if keys else part.words
        return None if part.path is None else path, words

    def _is_repeat(self, name: str, part: PickleHolder) -> bool:
        """Whether the tree already shows a global: readers rerun pickles, and merge ranks."""
        return part is _OUTSIDE and self._counts[name, "tree"] > 0

    def _has_room(self, name: str, kind: str) -> bool:
        return name in self.found and self._counts[name, kind] < MOST_PLACES

    def _add(self, place: Place) -> None:
        if self._has_room(place.name, place.kind) and place not in self.found[place.name]:
            self._work.spend(budget.NAME + len(place.detail))
            self._counts[place.name, place.kind] += 1
            self.found[place.name].append(place)


def _is_bytes(value: object) -> bool:
    return isinstance(value, bytes | bytearray)


def _is_below(inner: Place, outer: Place) -> bool:
    if inner.path is None or outer.path is None:
        return inner.kind == outer.kind
    return inner.path.startswith(f"{outer.path}." if outer.path else "")
