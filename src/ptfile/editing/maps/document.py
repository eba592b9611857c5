"""A map as it is held in memory, and the text that it is written as. docs/maps.md defines it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from math import isfinite
from typing import Any, NamedTuple

from ptfile.editing.maps.templates import Template
from ptfile.text import quoted

VERSION = 2
_VERBS_OF_VERSION_1 = ("permute", "reshape", "slice", "cast", "concat", "stack", "split", "unstack")
JOINS = ("concat", "stack")
CUTS = ("split", "unstack")


class Step(NamedTuple):
    """`value` is as in the JSON, with tuples for lists. Few steps have an `axis` besides."""

    verb: str
    value: Any
    axis: int = 0


class Recipe(NamedTuple):
    """The sources are a list of tensors, and each step makes a new list of the last."""

    sources: tuple[Template | Recipe, ...]
    steps: tuple[Step, ...] = ()

    def names(self) -> Iterator[Template]:
        for source in self.sources:
            if isinstance(source, Recipe):
                yield from source.names()
            else:
                yield source

    def verbs(self) -> Iterator[str]:
        """List the kinds of its steps, and of those of its sources."""
        for source in self.sources:
            if isinstance(source, Recipe):
                yield from source.verbs()
        yield from (step.verb for step in self.steps)


class MapEntry(NamedTuple):
    recipe: Recipe
    outputs: tuple[Template, ...]

    def label(self, number: int) -> str:
        return f"entry {number} ({quoted(str(self.outputs[0]))})"


class Seen(NamedTuple):
    """A tensor of the checkpoint that a map was learnt from, or the like tensors of its layers."""

    name: Template
    shape: tuple[int, ...] | None = None  # None if the map leaves it out, and any shape will do
    value: float | None = None  # of all its elements, if the map leaves it out
    tied: str = ""  # a tensor that it was a copy of


class Document(NamedTuple):
    entries: tuple[MapEntry, ...]
    others: str = "keep"
    drop: tuple[Template, ...] = ()
    missing: tuple[Template, ...] = ()
    guessed: tuple[Template, ...] = ()
    example: tuple[Seen, ...] = ()


def list_newer_parts(document: Document) -> list[str]:
    """List the steps and keys of a map that version 1 does not have."""
    verbs = dict.fromkeys(verb for entry in document.entries for verb in entry.recipe.verbs())
    keys = ["example"] if document.example else []
    return [*(verb for verb in verbs if verb not in _VERBS_OF_VERSION_1), *keys]


def as_text(document: Document) -> str:
    """JSON in ASCII, with a line for each entry and for each name in the other lists."""
    lists: dict[str, list[object]] = {
        "tensors": [entry_data(entry) for entry in document.entries],
        "drop": [str(name) for name in document.drop],
        "missing": [str(name) for name in document.missing],
        "guessed": [str(name) for name in document.guessed],
        "example": [_seen_data(seen) for seen in document.example],
    }
    version = VERSION if list_newer_parts(document) else 1
    fields = [f'  "version": {version}', f'  "others": {json.dumps(document.others)}']
    for key, items in lists.items():
        if items:
            lines = ",\n".join(f"    {json.dumps(item)}" for item in items)
            fields.append(f'  "{key}": [\n{lines}\n  ]')
        elif key == "tensors":
            fields.append('  "tensors": []')
    return "{\n" + ",\n".join(fields) + "\n}\n"


def entry_data(entry: MapEntry) -> dict[str, object]:
    return {"to": _one_or_list([str(name) for name in entry.outputs]), **_recipe_data(entry.recipe)}


def _seen_data(seen: Seen) -> dict[str, object]:
    value = seen.value if seen.value is None or isfinite(seen.value) else str(seen.value)
    data = {"name": str(seen.name), "shape": seen.shape, "value": value, "tied": seen.tied or None}
    return {key: item for key, item in data.items() if item is not None}


def _recipe_data(recipe: Recipe) -> dict[str, object]:
    sources = [_recipe_data(s) if isinstance(s, Recipe) else str(s) for s in recipe.sources]
    data = {"from": _one_or_list(sources)}
    if recipe.steps:
        data["steps"] = [
            {verb: value, "axis": axis} if axis else {verb: value}
            for verb, value, axis in recipe.steps
        ]
    return data


def _one_or_list(items: list[Any]) -> object:
    return items[0] if len(items) == 1 else items
