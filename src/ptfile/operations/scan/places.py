"""Where in a file its globals are: a few places for each, within the file's budget."""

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
    """Where the global `name` is. `path` is a key for `show`, or None; `detail` says it in words.

    `kind` is tree, nested (in a bytes value), record (an archive's side record), outside (in any
    other pickle of the file), discarded or unknown.
    """

    name: str
    kind: str
    path: str | None
    detail: str


class PickleHolder(NamedTuple):
    """A part of the file that holds pickles. `path` leads to it, if it is in the tree."""

    kind: str
    words: str
    path: str | None = None


TREE = PickleHolder("tree", "", "")
TRAILING = PickleHolder("outside", "after the end of the checkpoint")
_CONTAINER = PickleHolder("outside", "in a pickle that is not part of the tree")
_NESTED = PickleHolder("nested", "in a pickle nested in a bytes value")


def side_record(name: str) -> PickleHolder:
    return PickleHolder("record", f"in the side record {quoted(name)}")


def places(names: Iterable[str], tree: object, tracer: Tracer, limits: Limits) -> tuple[Place, ...]:
    """A trace is `within` a `PickleHolder`, a bytes value, or None for what the readers ran."""
    finder = _Finder(names, tracer, limits)
    if not finder.found:
        return ()
    try:
        finder.walk(tree, TREE)
        for trace in tracer.traces:
            finder.account_for(trace)
    except LimitError:
        pass  # places only explain a verdict, and must not change it
    return tuple(
        place
        for name, found in finder.found.items()
        for place in found or [Place(name, "unknown", None, "not found within the limits")]
    )


class _Finder:
    def __init__(self, names: Iterable[str], tracer: Tracer, limits: Limits) -> None:
        self.found: dict[str, list[Place]] = {name: [] for name in names}
        self._tracer, self._work = tracer, budget.walk_allowance(limits)
        self._counts: Counter[tuple[str, str]] = Counter()
        self._entered: dict[int, object] = {}
        self._visits: Counter[int] = Counter()
        self._nests = {id(t.within): _NESTED for t in tracer.traces if _is_bytes(t.within)}

    def account_for(self, trace: Trace) -> None:
        if isinstance(trace.within, PickleHolder):
            part = trace.within
        else:
            part = self._nests.get(id(trace.within), _CONTAINER)
        self.walk(trace.root, part)
        where = "" if part is _CONTAINER else f", {part.words}"
        for name, was_called in trace.discarded.items():
            fate = "called, and its result thrown away" if was_called else "named, and thrown away"
            self._add(Place(name, "discarded", part.path, fate + where))
        for name in () if trace.is_whole else trace.globals.values():
            if not self._is_repeat(name, part):
                detail = f"in a pickle that could not be read to its end{where}"
                self._add(Place(name, "unknown", part.path, detail))

    def walk(self, root: object, part: PickleHolder) -> None:
        """The shortest paths come first. What has no path is put at the value that it went into."""
        nodes = list(self._nodes(root, part))
        for node, trail in nodes:
            self._look_behind(node, partial(self._note, part=part, trail=trail, is_behind=True))

    def _nodes(self, root: object, part: PickleHolder) -> Iterator[tuple[object, Trail]]:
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

    def _look_behind(self, node: object, note: Callable[[object], None]) -> None:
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
        self, value: object, part: PickleHolder, trail: Trail, is_behind: bool = False
    ) -> None:
        if self._nests.get(id(value)) is _NESTED:
            path, words = self._spelled(part, trail)
            self._nests[id(value)] = PickleHolder(
                "nested", f"in a pickle nested in the bytes {words}", path
            )
        name = self._tracer.name_of(value)
        if name is None or not self._has_room(name, part.kind) or self._is_repeat(name, part):
            return
        place = Place(name, part.kind, *self._spelled(part, trail))
        if not (is_behind and any(_is_below(known, place) for known in self.found[name])):
            self._add(place)

    def _spelled(self, part: PickleHolder, trail: Trail) -> tuple[str | None, str]:
        """The path from the top of the tree, and the place in words."""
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
        """Readers run some pickles twice, and keep one of the objects that ranks have in common."""
        return part is _CONTAINER and self._counts[name, "tree"] > 0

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
