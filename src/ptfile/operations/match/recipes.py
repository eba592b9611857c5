"""Turns ways into the entries of a map, with literal names. A tensor's parts become one split."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from ptfile.editing.maps.document import MapEntry, Recipe, Step
from ptfile.editing.maps.templates import literal
from ptfile.operations.match.ways import SliceWindow, Steps, Tensors, Way, is_plain


class Item(NamedTuple):
    entry: MapEntry
    is_recast: bool  # its cast changes something, in the example
    loss: str = ""  # B's encoding, if that lost something
    error: float | None = None


class _Cut(NamedTuple):
    name: str
    window: SliceWindow


def items(ways: Mapping[str, Way], sources: Tensors, targets: Tensors) -> Iterator[Item]:
    """Every output is cast, so that it has B's dtype whatever another source's is."""
    cuts: dict[object, list[_Cut]] = {}
    for name, way in ways.items():
        if way.cut:
            kind = (way.sources, way.cut.axis, way.cut.groups, way.layouts, targets[name].dtype)
            cuts.setdefault(kind, []).append(_Cut(name, way.cut))
    parted = {
        names[0]: (names, steps)
        for alike in cuts.values()
        for names, steps in _parted(alike, sources[ways[alike[0].name].sources[0]].shape)
    }
    for name, way in ways.items():
        target, names = targets[name], [name]
        if way.places:
            recipe = _joined(way, target.shape)
        elif way.cut is None:
            recipe = Recipe((literal(way.sources[0]),), way.layouts[0])
        elif name in parted:
            names, steps = parted[name]
            recipe = Recipe((literal(way.sources[0]),), steps + way.layouts[0])
        else:
            continue
        is_recast = any(sources[source].dtype is not target.dtype for source in way.sources)
        is_recast = is_recast and is_plain(target)  # a map cannot quantize
        if is_plain(target) and all(is_plain(sources[source]) for source in way.sources):
            recipe = _cast(recipe, Step("cast", target.dtype.name), is_first=bool(way.places))
        loss = (target.encoding or target.dtype.name) if way.error else ""
        yield Item(MapEntry(recipe, tuple(map(literal, names))), is_recast, loss, way.error)


def _cast(recipe: Recipe, cast: Step, *, is_first: bool) -> Recipe:
    """Tensors must have one dtype to be joined."""
    if not is_first:
        return recipe._replace(steps=(*recipe.steps, cast))
    if not isinstance(recipe.sources[0], Recipe):
        return recipe._replace(steps=(cast, *recipe.steps))
    inner = (_cast(s, cast, is_first=True) for s in recipe.sources if isinstance(s, Recipe))
    return recipe._replace(sources=tuple(inner))


def _parted(cuts: list[_Cut], shape: tuple[int, ...]) -> Iterator[tuple[list[str], Steps]]:
    """Lists of outputs, each with the steps that make them."""
    cuts = sorted(cuts, key=lambda cut: (cut.window.start, cut.window.slab or 0))
    windows = [cut.window for cut in cuts]
    first, sizes = windows[0], tuple(window.stop - window.start for window in windows)
    is_whole = (first.start, windows[-1].stop) == (0, shape[first.axis] // first.groups)
    is_whole = is_whole and all(a.stop == b.start for a, b in pairwise(windows))
    if is_whole and all(w.slab is None and w.is_flat == first.is_flat for w in windows):
        step = Step("split", len(sizes) if len(set(sizes)) == 1 else sizes, first.inner_axis)
        step = Step("unstack", first.inner_axis) if first.is_flat else step
        yield [cut.name for cut in cuts], (*first.grouping(shape), step)
        return
    columns: dict[SliceWindow, list[_Cut]] = {}
    for cut in cuts:
        columns.setdefault(cut.window._replace(slab=None), []).append(cut)
    for window, column in columns.items():
        if [cut.window.slab for cut in column] == list(range(shape[0])):
            yield [cut.name for cut in column], (*window.steps(shape), Step("unstack", 0))
        else:
            yield from (([cut.name], cut.window.steps(shape)) for cut in column)


def _joined(way: Way, shape: tuple[int, ...]) -> Recipe:
    first = way.places[0]
    steps = [Step("stack" if first.is_flat else "concat", first.inner_axis)]
    if first.groups > 1:
        steps.append(Step("reshape", shape))
    parts = list(zip(way.sources, way.layouts, strict=True))
    if first.slab is None:
        return _gathered(parts, tuple(steps))
    across = len(parts) // shape[0]
    columns = (_gathered(parts[at::across], (Step("stack", 0),)) for at in range(across))
    return Recipe(tuple(columns), tuple(steps))


def _gathered(parts: Sequence[tuple[str, Steps]], steps: Steps) -> Recipe:
    if len({layout for _, layout in parts}) == 1:
        return Recipe(tuple(literal(name) for name, _ in parts), parts[0][1] + steps)
    return Recipe(tuple(Recipe((literal(name),), layout) for name, layout in parts), steps)
