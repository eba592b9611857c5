"""Turns derivations into the entries of a map: first with literal names, then with placeholders."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import compress, pairwise
from sys import intern
from typing import NamedTuple

from ptfile import budget
from ptfile.editing.maps import binding
from ptfile.editing.maps.document import CUTS, JOINS, MapEntry, Recipe, Step
from ptfile.editing.maps.templates import NUMBER, Index, Template, literal
from ptfile.limits import DEFAULT_LIMITS
from ptfile.operations.match.derivations import AxisSlice, Derivation, Steps, Tensors, is_plain

_PLACES, _COUNTER = "nmijlopqrs", "k"
_HOLE = Template(("",))


class LiteralEntry(NamedTuple):
    """A map entry without placeholders, and what the report says of it."""

    form: MapEntry  # with holes for its names, so that like entries share it
    names: tuple[str, ...]  # in the order of `_list_names`
    is_recast: bool  # the cast changes a dtype, in the given pair of checkpoints
    loss: str = ""  # B's encoding, if that lost something
    error: float | None = None

    def to_entry(self) -> MapEntry:
        names = map(literal, self.names)
        return _rename_all(self.form, lambda _: next(names))

    @property
    def sources(self) -> tuple[str, ...]:
        return self.names[: -len(self.form.outputs)]


class EntryPattern(NamedTuple):
    """A map entry with placeholders, and the literal entries that it stands for."""

    entry: MapEntry
    items: list[LiteralEntry]


class _SlicedTarget(NamedTuple):
    """A target, and the slice of a source that it is made from."""

    name: str
    place: AxisSlice


def build_entries(
    derivations: Mapping[str, Derivation], sources: Tensors, targets: Tensors
) -> Iterator[LiteralEntry]:
    """Yield an entry for each target, or one for all the targets that a source is split into.

    Every output is cast, so that it has B's dtype whatever the dtype of another checkpoint is.
    """
    cuts: dict[object, list[_SlicedTarget]] = {}
    for name, derivation in derivations.items():
        if derivation.source_slice:
            place, dtype = derivation.source_slice, targets[name].dtype
            kind = (derivation.get_recipe(0), place.axis, place.groups, derivation.steps, dtype)
            cuts.setdefault(kind, []).append(_SlicedTarget(name, place))
    splits = {
        names[0]: (names, steps)
        for alike in cuts.values()
        for names, steps in _plan_splits(alike, sources[derivations[alike[0].name].source].shape)
    }
    forms: dict[MapEntry, MapEntry] = {}
    for name, derivation in derivations.items():
        target, names = targets[name], [name]
        is_dense = all(is_plain(sources[each]) for each in derivation.sources) or derivation.error
        cast: Steps = (Step("cast", target.dtype.name),) if is_plain(target) and is_dense else ()
        if derivation.target_slices:
            recipe = _build_join(derivation, cast, target.shape)
        elif derivation.source_slice is None or name in splits:
            names, cut = splits.get(name, (names, ()))
            recipe = _add_steps(derivation.get_recipe(0), cut + derivation.steps[0] + cast)
        else:
            continue
        is_recast = any(sources[source].dtype is not target.dtype for source in derivation.sources)
        is_recast = is_recast and is_plain(target)  # a map cannot quantize
        encoding = target.encoding or sources[derivation.source].encoding
        loss = (encoding or target.dtype.name) if derivation.error else ""
        entry = MapEntry(recipe, tuple(map(literal, names)))
        form = _rename_all(entry, lambda _: _HOLE)
        texts = tuple(each.texts[0] for each in _list_names(entry))
        yield LiteralEntry(forms.setdefault(form, form), texts, is_recast, loss, derivation.error)


def _add_steps(recipe: Recipe, steps: Steps) -> Recipe:
    return recipe._replace(steps=recipe.steps + steps)


def _plan_splits(
    cuts: list[_SlicedTarget], shape: tuple[int, ...]
) -> Iterator[tuple[list[str], Steps]]:
    """Group the slices of one source, and yield each group's names with the steps that cut it."""
    cuts = sorted(cuts, key=lambda cut: (cut.place.start, cut.place.stack_index or 0))
    places = [cut.place for cut in cuts]
    first, sizes = places[0], tuple(place.stop - place.start for place in places)
    is_whole = (first.start, places[-1].stop) == (0, shape[first.axis] // first.groups)
    is_whole = is_whole and all(a.stop == b.start for a, b in pairwise(places))
    if is_whole and all(p.stack_index is None and p.drops_axis == first.drops_axis for p in places):
        step = Step("split", len(sizes) if len(set(sizes)) == 1 else sizes, first.inner_axis)
        step = Step("unstack", first.inner_axis) if first.drops_axis else step
        yield [cut.name for cut in cuts], (*first.to_grouping_steps(shape), step)
        return
    columns: dict[AxisSlice, list[_SlicedTarget]] = {}
    for cut in cuts:
        columns.setdefault(cut.place._replace(stack_index=None), []).append(cut)
    for place, column in columns.items():
        if [cut.place.stack_index for cut in column] == list(range(shape[0])):
            yield [cut.name for cut in column], (*place.to_steps(shape), Step("unstack", 0))
        else:
            yield from (([cut.name], cut.place.to_steps(shape)) for cut in column)


def _build_join(derivation: Derivation, cast: Steps, shape: tuple[int, ...]) -> Recipe:
    """Build the recipe that concatenates or stacks a derivation's sources into `shape`."""
    first = derivation.target_slices[0]
    steps = [Step("stack" if first.drops_axis else "concat", first.inner_axis)]
    if first.groups > 1:
        steps.append(Step("reshape", shape))
    paddings = _list_paddings(derivation.target_slices, shape)
    parts = [
        _add_steps(derivation.get_recipe(at), own + padding + cast)
        for at, (own, padding) in enumerate(zip(derivation.steps, paddings, strict=True))
    ]
    if len(parts) == 1:
        return parts[0]
    if first.stack_index is None:
        return _gather_sources(parts, tuple(steps))
    across = len(parts) // shape[0]
    columns = (_gather_sources(parts[at::across], (Step("stack", 0),)) for at in range(across))
    return Recipe(tuple(columns), tuple(steps))


def _list_paddings(places: Sequence[AxisSlice], shape: tuple[int, ...]) -> Iterator[Steps]:
    """Yield for each part of a join the step that adds the zeros around it, if there are any."""
    axis, before = places[0].axis, places[0].start
    ends = [*(place.start for place in places[1:]), shape[axis] // places[0].groups]
    for place, end in zip(places, ends, strict=True):
        is_padded = place.stack_index is None and (before or end > place.stop)
        yield (Step("pad", (before, end - place.stop), axis),) if is_padded else ()
        before = 0


def _gather_sources(parts: Sequence[Recipe], steps: Steps) -> Recipe:
    """Build a recipe that applies `steps` to the results of all the parts."""
    if len({part.steps for part in parts}) == 1 and all(len(part.sources) == 1 for part in parts):
        return Recipe(tuple(part.sources[0] for part in parts), parts[0].steps + steps)
    return Recipe(tuple(parts), steps)


def fold_entries(items: Iterable[LiteralEntry]) -> Iterator[EntryPattern]:
    """Fold the entries that differ only in their numbers into patterns with placeholders.

    A number that B changes, such as an exporter's counter, gets a placeholder of its own.
    """
    groups: dict[object, list[LiteralEntry]] = {}
    for item in items:
        words = tuple(tuple(NUMBER.split(name)[::2]) for name in item.names)
        groups.setdefault((words, item.form, item.is_recast, item.loss), []).append(item)
    for group in groups.values():
        columns = _list_columns(group)
        sources = sum(len(NUMBER.findall(name)) for name in group[0].sources)
        shared = set(columns[:sources]) & set(columns[sources:])
        apart = [column for column in dict.fromkeys(columns) if column not in shared]
        parts: dict[object, list[LiteralEntry]] = {}
        for at, item in enumerate(group):
            parts.setdefault(tuple(column[at] for column in apart), []).append(item)
        for part in parts.values() if 2 * len(parts) <= len(group) else [group]:
            yield EntryPattern(_fold_series(_add_placeholders(part)), part)


def choose_entries(found: Sequence[EntryPattern], names: Iterable[str]) -> list[MapEntry]:
    """Return a map's entries: each pattern, or its literal entries if it would do otherwise."""
    index = Index(names, budget.walk_allowance(DEFAULT_LIMITS))
    kept = [_is_exact(pattern, index) for pattern in found]
    # An entry passes over the tensors that one without placeholders reads.
    folded = [p for p in compress(found, kept) if len(p.items) > 1]
    spelt_out = (p for p, k in zip(found, kept, strict=True) if not k or len(p.items) == 1)
    literal_reads = {source for pattern in spelt_out for source in _get_sources(pattern)}
    if any(literal_reads & _get_sources(pattern) for pattern in folded):
        reads = Counter(source for pattern in found for source in _get_sources(pattern))
        kept = [
            is_kept and all(reads[source] == 1 for source in _get_sources(pattern))
            for pattern, is_kept in zip(found, kept, strict=True)
        ]
    return [
        entry
        for pattern, is_kept in zip(found, kept, strict=True)
        for entry in ([pattern.entry] if is_kept else map(LiteralEntry.to_entry, pattern.items))
    ]


def _get_sources(pattern: EntryPattern) -> set[str]:
    return {name for item in pattern.items for name in item.sources}


def _is_exact(pattern: EntryPattern, index: Index) -> bool:
    """Whether a pattern, applied to A's names, reads just what its literal entries read."""
    entry = pattern.entry
    if len({frozenset(name.places) - {_COUNTER} for name in _list_names(entry)}) > 1:
        return False
    taken = {name for source in entry.recipe.names() for name, _ in index.find(source)}
    return taken == _get_sources(pattern) and binding.count_uses(entry, index) == len(pattern.items)


def _list_names(entry: MapEntry) -> list[Template]:
    return [*entry.recipe.names(), *entry.outputs]


def _list_columns(group: list[LiteralEntry]) -> list[tuple[str, ...]]:
    """List, for each number in the entries' names, the value that it has in each entry."""
    texts = (" ".join(item.names) for item in group)
    rows = (tuple(map(intern, NUMBER.findall(text))) for text in texts)  # few numbers differ
    return list(zip(*rows, strict=True))


def _rename_all(entry: MapEntry, rename: Callable[[Template], Template]) -> MapEntry:
    """Apply `rename` to each name in an entry, in the order of `_list_names`."""

    def within(recipe: Recipe) -> Recipe:
        inner = (within(s) if isinstance(s, Recipe) else rename(s) for s in recipe.sources)
        return recipe._replace(sources=tuple(inner))

    return MapEntry(within(entry.recipe), tuple(map(rename, entry.outputs)))


def _add_placeholders(group: list[LiteralEntry]) -> MapEntry:
    """Return the group's first entry with a placeholder for each number that varies."""
    columns, places = iter(_list_columns(group)), dict[object, str]()

    def rename(name: Template) -> Template:
        first, *words = NUMBER.split(name.texts[0])[::2]
        texts, own = [first], []
        for word, column in zip(words, columns, strict=False):
            if len(set(column)) == 1:
                texts[-1] += column[0] + word
            else:
                spare = _PLACES[len(places)] if len(places) < len(_PLACES) else f"n{len(places)}"
                own.append(places.setdefault(column, spare))
                texts.append(word)
        return Template(tuple(texts), tuple(own))

    return _rename_all(group[0].to_entry(), rename)


def _fold_series(entry: MapEntry) -> MapEntry:
    """Fold an entry's joined sources, or split outputs, into one name if they count from 0."""

    def within(recipe: Recipe) -> Recipe:
        if names := [source for source in recipe.sources if isinstance(source, Template)]:
            is_join = any(step.verb in JOINS for step in recipe.steps)
            return recipe._replace(sources=_fold_names(names)) if is_join else recipe
        inner = (within(source) for source in recipe.sources if isinstance(source, Recipe))
        return recipe._replace(sources=tuple(inner))

    is_cut = any(step.verb in CUTS for step in entry.recipe.steps)
    return MapEntry(within(entry.recipe), _fold_names(entry.outputs) if is_cut else entry.outputs)


def _fold_names(names: Sequence[Template]) -> tuple[Template, ...]:
    """Return one name with a counter if the names differ only by counting from 0, else all."""
    texts, places = names[0]
    for at, text in enumerate(texts if len(names) > 2 else ()):
        for zero in (found for found in NUMBER.finditer(text) if found[0] == "0"):
            around = (text[: zero.start()], text[zero.end() :])
            counting = Template(
                (*texts[:at], *around, *texts[at + 1 :]), (*places[:at], _COUNTER, *places[at:])
            )
            if all(counting.narrowed({_COUNTER: str(n)}) == name for n, name in enumerate(names)):
                return (counting,)
    return tuple(names)
