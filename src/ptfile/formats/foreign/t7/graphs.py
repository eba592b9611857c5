"""nngraph links each node to its neighbours, so the paths to a tensor grow exponentially.

A node of the forward graph and its twin in the backward graph share one table, their `data`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ptfile.budget import LINK
from ptfile.errors import LimitError
from ptfile.formats.contract import ReaderContext
from ptfile.limits import Allowance, Limits
from ptfile.pickling.opaque import Opaque
from ptfile.trees.names import Names

MODEL = "nn.gModule"
MOST_NAMES = 5000  # along links; beyond this they are a burden, and soon too many to count
_LINKS = {
    "nngraph.Node": ("children",),
    "graph.Node": ("children",),
    "graph.Edge": ("from", "to"),
    "graph.Graph": ("nodes",),
    MODEL: ("backwardnodes",),
}
_LINKS_OF_DATA = ("mapindex", "reverseMap")


def untangled(tree: object, objects: Sequence[Opaque], opening: ReaderContext) -> bool:
    """If there are too many paths, each link becomes its node's position in `forwardnodes`."""
    models = [each for each in objects if each.class_ == MODEL]
    if not models or _has_few_names(tree, opening.limits):
        return False
    positions = _Positions(models, opening.work)
    for each in objects:
        if each.class_ in _LINKS:
            positions.put_in(each.items_, _LINKS[each.class_])
    for data in positions.tables:
        positions.put_in(data, _LINKS_OF_DATA)
    return True


def _has_few_names(tree: object, limits: Limits) -> bool:
    try:
        few = limits._replace(names=MOST_NAMES, aliases=min(limits.aliases, 8 * MOST_NAMES))
        return len(Names(tree, few).tensors) <= MOST_NAMES
    except LimitError:
        return False


class _Positions:
    def __init__(self, models: Iterable[Opaque], work: Allowance) -> None:
        self.tables: list[dict[Any, Any]] = []
        self._work = work
        self._by_id: dict[int, int] = {}
        for model in models:
            nodes = getattr(model, "forwardnodes", None)
            for position, node in enumerate(nodes if type(nodes) is list else ()):
                work.spend(LINK)
                if type(data := _data_of(node)) is dict and id(data) not in self._by_id:
                    self._by_id[id(data)] = position
                    self.tables.append(data)

    def put_in(self, fields: object, keys: Iterable[str]) -> None:
        if type(fields) is dict:
            fields.update({key: self._numbered(fields[key]) for key in keys if key in fields})

    def _numbered(self, links: object) -> object:
        if not isinstance(links, list | dict):
            return self._position(links)
        self._work.spend(4 * LINK * len(links))
        if isinstance(links, list):
            return [self._position(link) for link in links]
        # A list of links also maps each link back to its number, which then says nothing new.
        numbers = [key for key in links if not isinstance(key, Opaque)]
        if numbers and all(n in links for n in range(1, len(numbers) + 1)):
            return [self._position(links[n]) for n in range(1, len(numbers) + 1)]
        return {self._position(key): value for key, value in links.items()}

    def _position(self, link: object) -> object:
        """A link to what lies in no model stays as it is."""
        return self._by_id.get(id(_data_of(link)), link)


def _data_of(link: object) -> object:
    """Of a node; or the data itself, bare or in the object that makes a key of it."""
    if not isinstance(link, Opaque):
        return link
    return link.items_ if link.class_ == "table" else getattr(link, "data", None)
