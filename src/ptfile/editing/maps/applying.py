"""`map`: the edit that makes a draft's tensors anew, as a map says."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby
from typing import Any, NamedTuple

from ptfile.editing.draft import Draft, Scene, flat
from ptfile.editing.maps import binding, reading, steps
from ptfile.editing.maps.binding import Use
from ptfile.editing.maps.document import Document, MapEntry, Recipe
from ptfile.editing.maps.templates import Index, Template
from ptfile.errors import Error, UsageError, warn
from ptfile.limits import DEFAULT_LIMITS, Allowance, Limits
from ptfile.reports import Change
from ptfile.sources.locations import Location, StorageOptions
from ptfile.tensors.base import Tensor
from ptfile.text import counted, listing, quoted, suggestion
from ptfile.wording import option
from ptfile.writing.plan import in_place_of


class Remapping:
    """It is read at once, so that a mistake in it is told before a source is opened."""

    def __init__(
        self,
        map: Location | Mapping[str, Any] | None,
        limits: Limits | None,
        storage_options: StorageOptions,
    ) -> None:
        self._document = None if map is None else reading.read(map, storage_options)
        self._file = "" if map is None else reading.name_of(map)
        self._limits = limits or DEFAULT_LIMITS

    def __bool__(self) -> bool:
        return self._document is not None

    def __call__(self, draft: Draft, scene: Scene) -> Draft:
        if self._document is None:
            return draft
        flattened = flat(draft, scene, option("map"))
        mapper = _Mapper(self._document, self._file, flattened, self._limits)
        mapper.follow_entries()
        if mapper.idle:
            raise mapper.matches_nothing()
        return mapper.finished()


class _Output(NamedTuple):
    tensor: Tensor
    source: str  # the first of those that it is made from
    number: int  # of its entry; 0 if it is only kept


class _Mapper:
    """One map at work on one checkpoint."""

    def __init__(self, document: Document, file: str, draft: Draft, limits: Limits) -> None:
        self._document, self._file, self._draft = document, file, draft
        self._search = Allowance(
            limits.names, limits, "names", "the patterns take too long to match"
        )
        most = limits.aliases + limits.expansion * len(draft.tensors)
        self._work = Allowance(most, limits, "aliases", "it makes too many tensors")
        self.idle: list[tuple[str, Template]] = []  # the entries that match nothing
        self._index = Index(draft.tensors, self._search)
        self._dropped: set[str] = set()
        for pattern in document.drop:
            found = [name for name, _ in self._index.find(pattern)]
            self._dropped.update(found)
            if not found:
                self.idle.append(('"drop"', pattern))
        if self._dropped:
            self._index = Index((n for n in draft.tensors if n not in self._dropped), self._search)
        self._read: set[str] = set()
        self._outputs: dict[str, _Output] = {}

    def follow_entries(self) -> None:
        entries = self._document.entries
        ranked = sorted((binding.precedence(entry), at) for at, entry in enumerate(entries, 1))
        for _, peers in groupby(ranked, key=lambda pair: pair[0]):
            made: dict[str, _Output] = {}
            read: set[str] = set()
            for _, number in peers:
                try:
                    self._follow(entries[number - 1], number, made, read)
                except Error as error:
                    raise error._reword(f"{self._label(number)}: {error._problem}") from None
            self._outputs.update(made)
            self._read.update(read)

    def _label(self, number: int) -> str:
        return f"{self._file}: {self._document.entries[number - 1].label(number)}"

    def _follow(
        self, entry: MapEntry, number: int, made: dict[str, _Output], read: set[str]
    ) -> None:
        """`made` and `read` are shared with the entries of the same precedence."""
        uses = binding.uses(entry, self._index)
        if not uses:
            names = [name for name in entry.recipe.names() if not any(self._index.find(name))]
            self.idle.append((entry.label(number), names[0]))
        counts = set()
        for use in uses:
            is_made = all(name.filled(use.binding) in self._outputs for name in entry.outputs)
            if is_made or binding.is_spent(use, self._read):
                continue
            sources = binding.sources_of(entry, use, self._index)
            counts.add(tuple(sorted(sources.counts.items())))
            names_read = [name for group in sources.names.values() for name in group]
            read.update(names_read)
            try:
                tensors, _ = self._made(entry.recipe, sources.names, self._label(number))
            except Error as error:
                raise error._reword(f"from {listing(names_read, 3)}: {error._problem}") from None
            for name, tensor in zip(_names(entry, use, len(tensors)), tensors, strict=True):
                if name in made:
                    first = made[name]
                    raise UsageError(
                        f"{quoted(name)} is made twice: here from {quoted(names_read[0])}, and by "
                        f"entry {first.number} from {quoted(first.source)}"
                    )
                if name not in self._outputs:
                    made[name] = _Output(tensor, names_read[0], number)
        if uses and not counts:
            warn(f"{self._label(number)} does nothing: more specific entries take all it matches")
        if len(counts) > 1:
            fewest, most = (", ".join(f"{n} for {{{p}}}" for p, n in f(counts)) for f in (min, max))
            warn(f"{self._label(number)} gathers {most} in one place, but {fewest} in another")

    def _made(
        self, recipe: Recipe, names: Mapping[Template, list[str]], label: str
    ) -> tuple[list[Tensor], int]:
        """Also the size of their expressions, which each cut of a joined tensor multiplies."""
        tensors: list[Tensor] = []
        size = 0
        for source in recipe.sources:
            if isinstance(source, Recipe):
                parts, part_size = self._made(source, names, label)
            else:
                parts = [self._draft.tensors[name] for name in names[source]]
                part_size = len(parts)
                self._work.spend(part_size)
            tensors += parts
            size += part_size
        for step in recipe.steps:
            growth = size * (max(steps.pieces(step, t) for t in tensors) - 1) + len(tensors)
            self._work.spend(growth)
            size += growth
            try:
                tensors = steps.performed(step, tensors, label)
            except Error as error:
                raise error._reword(f'"{step.verb}": {error._problem}') from None
        return tensors, size

    def matches_nothing(self) -> UsageError:
        (label, pattern), draft = self.idle[0], self._draft
        gone = Index([*draft.excluded, *self._dropped], self._search)
        if any(gone.find(pattern)):
            hint = '; what it would match is left out by "drop" or by another option'
        elif any("*" in text for text in pattern.texts):
            hint = "; a map has no globs: write {*} for any text, and {n} for a number"
        else:
            hint = suggestion(str(pattern), draft.tensors)
        more = f" (nor do {len(self.idle) - 1:,} more)" if len(self.idle) > 1 else ""
        return UsageError(
            f"{self._file}: {label}: {quoted(str(pattern))} matches nothing{more}{hint}"
        )

    def finished(self) -> Draft:
        """Each output lies where its first source lay."""
        draft = self._draft
        self._settle_others()
        places = {name: at for at, name in enumerate(draft.tensors)}
        outputs = sorted(self._outputs.items(), key=lambda o: (places[o[1].source], o[1].number))
        originals = set(map(id, draft.tensors.values()))
        tensors, changes = {}, list(draft.changes)
        for name, (tensor, source, number) in outputs:
            old = draft.tensors[source]
            if id(tensor) in originals:
                tensors[name] = _twin(tensor) if number else tensor
                continue
            tensors[name] = in_place_of(old, tensor)
            tensor.requires_grad = old.requires_grad and tensor.dtype.kind in "fc"
            tensor._name = f"{name}, entry {number} of {self._file}"  # for faults found in reading
            if tensor.dtype is not old.dtype:
                changes.append(Change("cast", name, f"{old.dtype} became {tensor.dtype}"))
        missing = [name.filled({}) for name in self._document.missing]
        if missing := [name for name in missing if name not in tensors]:
            warn(
                f"{self._file}: the output lacks {listing(missing, 20)}, which the map cannot make"
            )
        if guessed := [name.filled({}) for name in self._document.guessed]:
            warn(
                f"{self._file}: it only guesses where {listing(guessed)} come from; check their "
                'entries, and then remove "guessed"'
            )
        dropped = [draft.source_names[name] for name in draft.tensors if name in self._dropped]
        return draft._replace(
            tree=tensors,
            tensors=tensors,
            source_names={name: draft.source_names[output.source] for name, output in outputs},
            changes=changes,
            excluded=[*draft.excluded, *dropped],
        )

    def _settle_others(self) -> None:
        others = [name for name in self._index.names if name not in self._read]
        if self._document.others == "drop":
            self._dropped.update(others)
            return
        if others and self._document.others == "error":
            raise UsageError(
                f'{self._file}: "others" is "error", and no entry reads '
                f"{counted(len(others), 'tensor')}: {listing(others)}"
            )
        for name in others:
            if name in self._outputs:
                raise UsageError(
                    f"{self._label(self._outputs[name].number)}: it makes {quoted(name)}, and a "
                    'tensor of that name is kept too; list that under "drop" to replace it'
                )
            self._outputs[name] = _Output(self._draft.tensors[name], name, 0)


def _names(entry: MapEntry, use: Use, count: int) -> list[str]:
    first = entry.outputs[0]
    if counters := set(first.places) - use.binding.keys():
        return [first.filled(use.binding | dict.fromkeys(counters, str(n))) for n in range(count)]
    if count != len(entry.outputs):
        raise UsageError(
            f'it makes {counted(count, "tensor")}, and "to" has '
            f"{counted(len(entry.outputs), 'name')}"
        )
    return [name.filled(use.binding) for name in entry.outputs]


def _twin(tensor: Tensor) -> Tensor:
    """Still tied, but an object of its own, so that later options can treat each name apart."""
    twin = tensor._copy()
    return twin if twin._identity() == tensor._identity() else tensor
