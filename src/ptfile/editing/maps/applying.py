"""`map`: makes a draft's tensors anew, as a map says."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from itertools import groupby
from typing import NamedTuple

from ptfile import lazy
from ptfile.dtypes import TORCH_DTYPES, DType
from ptfile.editing.draft import Draft
from ptfile.editing.maps import binding, example, reading, steps
from ptfile.editing.maps.binding import Use
from ptfile.editing.maps.document import Document, MapEntry, Recipe, Step
from ptfile.editing.maps.templates import Index, Template
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Edit
from ptfile.errors import Error, UsageError
from ptfile.limits import DEFAULT_LIMITS, Allowance, Limits
from ptfile.losses import Loss
from ptfile.tensors.base import Tensor
from ptfile.text import counted, listing, quoted, suggestion
from ptfile.wording import option

_WIDEN = Step("cast", "float32")


def prepare(options: Options) -> Edit:
    document = reading.read(options["map"], options["storage_options"])
    limits = options["limits"] or DEFAULT_LIMITS
    # A learnt map ends in its example's dtypes. A template has its own, and rounds only once.
    rounds = not (document.example and options.is_given("like"))
    return partial(_apply_map, document, reading.name_of(options["map"]), limits, rounds)


def _apply_map(document: Document, file: str, limits: Limits, rounds: bool, draft: Draft) -> None:
    draft.flatten(option("map"))
    mapper = _Mapper(document, file, draft, limits, rounds)
    mapper.follow_entries()
    mapper.store_outputs()
    mapper.check_outputs()


class _Values(NamedTuple):
    """A tensor that an earlier edit may have left in a wider type than it is to be written in."""

    tensor: Tensor
    dtype: DType


class _Made(NamedTuple):
    values: _Values
    source: str  # the first of the tensors that it is made from
    number: int  # of its entry; 0 if it is only kept


class _Mapper:
    """One map at work on one checkpoint. Unless it `rounds`, it leaves that to a template."""

    def __init__(
        self, document: Document, file: str, draft: Draft, limits: Limits, rounds: bool
    ) -> None:
        self._document, self._file, self._draft, self._rounds = document, file, draft, rounds
        self._search = Allowance(
            limits.names, limits, "names", "the patterns take too long to match"
        )
        most = limits.aliases + limits.expansion * len(draft.entries)
        self._work = Allowance(most, limits, "aliases", "it makes too many tensors")
        self._idle: list[tuple[str, Template]] = []  # the entries that match nothing
        self._sources = draft.entries | example.restore_ties(document, draft)
        self._index = self._all_names = Index(self._sources, self._search)
        self._dropped: set[str] = set()
        for pattern in document.drop:
            found = [name for name, _ in self._index.find(pattern)]
            self._dropped.update(found)
            if not found:
                self._idle.append(('"drop"', pattern))
        if self._dropped:
            self._index = Index((n for n in self._sources if n not in self._dropped), self._search)
        self._doubts: list[Loss] = []  # raised last, since a mistake in the map may explain them
        self._read: set[str] = set()
        self._reworked: set[str] = set()  # read by an entry that holds only for certain shapes
        self._outputs: dict[str, _Made] = {}

    def follow_entries(self) -> None:
        entries = self._document.entries
        ranked = sorted((binding.precedence(entry), at) for at, entry in enumerate(entries, 1))
        for _, peers in groupby(ranked, key=lambda pair: pair[0]):
            made: dict[str, _Made] = {}
            read: set[str] = set()
            for _, number in peers:
                try:
                    self._follow(entries[number - 1], number, made, read)
                except Error as error:
                    raise error._reword(f"{self._label(number)}: {error._problem}") from None
            self._outputs.update(made)
            self._read.update(read)
        if self._idle:
            raise self._explain_miss()

    def _label(self, number: int) -> str:
        return f"{self._file}: {self._document.entries[number - 1].label(number)}"

    def _follow(self, entry: MapEntry, number: int, made: dict[str, _Made], read: set[str]) -> None:
        """`made` and `read` are shared with the entries of the same precedence."""
        uses = binding.uses(entry, self._index)
        if not uses:
            names = [name for name in entry.recipe.names() if not any(self._index.find(name))]
            self._idle.append((entry.label(number), names[0]))
        counts, passed_over = set(), []
        for use in uses:
            outputs = [name.filled(use.binding) for name in entry.outputs]
            if not (unmade := [name for name in outputs if name not in self._outputs]):
                continue
            if binding.is_spent(use, self._read):
                passed_over += unmade
                continue
            sources = binding.sources_of(entry, use, self._index)
            counts.add(tuple(sorted(sources.counts.items())))
            names_read = [name for group in sources.names.values() for name in group]
            read.update(names_read)
            if not {"cast", "permute"}.issuperset(entry.recipe.verbs()):
                self._reworked.update(names_read)
            try:
                tensors, _ = self._make(entry.recipe, sources.names, outputs[0])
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
                    made[name] = _Made(tensor, names_read[0], number)
        if passed_over and not counts:
            problem = f"more specific entries take all it matches, so {listing(passed_over, 3)}"
            advice = "remove the entry, or give it exact names to copy a tensor"
            self._doubts.append(
                Loss("incomplete", f"{self._label(number)}: {problem} cannot be made", advice)
            )
        if len(counts) > 1:
            fewest, most = (", ".join(f"{n} for {{{p}}}" for p, n in f(counts)) for f in (min, max))
            problem = f"{self._label(number)} gathers {most} in one place, but {fewest} in another"
            advice = "give the layers that are meant to differ their own entries"
            self._doubts.append(Loss("incomplete", problem, advice))

    def _make(
        self,
        recipe: Recipe,
        names: Mapping[Template, list[str]],
        output: str,
        is_part: bool = False,
    ) -> tuple[list[_Values], int]:
        """Make a recipe's tensors. Also count their terms, which each cut of a join multiplies."""
        tensors: list[_Values] = []
        size = 0
        for source in recipe.sources:
            if isinstance(source, Recipe):
                parts, part_size = self._make(source, names, output, is_part=True)
            else:
                parts = list(map(self._values_of, names[source]))
                part_size = len(parts)
                self._work.spend(part_size)
            tensors += parts
            size += part_size
        for at, step in enumerate(recipe.steps):
            if not self._rounds and _is_final_rounding(step, later := recipe.steps[at + 1 :]):
                if not (later or is_part) and all(dtype.kind == "f" for _, dtype in tensors):
                    break
                step = _WIDEN  # since the parts of a join need one dtype
            growth = size * (max(steps.pieces(step, t.tensor) for t in tensors) - 1) + len(tensors)
            self._work.spend(growth)
            size += growth
            try:
                tensors = (
                    self._cast(tensors, step.value, output)
                    if step.verb == "cast"
                    else _perform(step, tensors)
                )
            except Error as error:
                raise error._reword(f'"{step.verb}": {error._problem}') from None
        return tensors, size

    def _cast(self, inputs: list[_Values], name: str, output: str) -> list[_Values]:
        """Round values, which no other step does."""
        dtype, results = TORCH_DTYPES[name], []
        for tensor, _ in inputs:
            if tensor.dtype is not dtype:
                lazy.cast(tensor, dtype)  # which refuses the kinds that cannot be cast
                tensor = self._draft.rounding.round(output, tensor, dtype, "cast to {} in the map")
            results.append(_Values(tensor, dtype))
        return results

    def _explain_miss(self) -> UsageError:
        (label, pattern), draft = self._idle[0], self._draft
        gone = Index([*draft.excluded, *self._dropped], self._search)
        if any(gone.find(pattern)):
            hint = '; what it would match is left out by "drop" or by another option'
        elif any(".lora_" in name for name in draft.entries) and "lora_" not in str(pattern):
            hint = f"; the source is an adapter: give its base, and the adapter as {option('lora')}"
        elif self._has_outputs():
            hint = (
                "; the source has the names that the map makes, so it is converted already, or "
                f"match had A and B swapped{suggestion(str(pattern), draft.entries)}"
            )
        elif any("*" in text for text in pattern.texts):
            hint = "; a map has no globs: write {*} for any text, and {n} for a number"
        else:
            hint = suggestion(str(pattern), draft.entries)
        more = f" (nor do {len(self._idle) - 1:,} more)" if len(self._idle) > 1 else ""
        return UsageError(
            f"{self._file}: {label}: {quoted(str(pattern))} matches nothing{more}{hint}"
        )

    def _has_outputs(self) -> bool:
        """Whether the source already has what each entry is to make."""
        entries = self._document.entries
        return bool(entries) and all(any(self._index.find(e.outputs[0])) for e in entries)

    def _values_of(self, name: str) -> _Values:
        entry = self._sources[name]
        return _Values(entry.tensor, entry.dtype)

    def store_outputs(self) -> None:
        """Replace the draft's entries by the outputs. Each lies where its first source lay."""
        draft, old, listed = self._draft, self._sources, set(self._dropped)
        self._settle_others()
        if self._document.example:
            self._compare_with_example(self._dropped - listed)
        places = {name: at for at, name in enumerate(old)}
        outputs = sorted(self._outputs.items(), key=lambda o: (places[o[1].source], o[1].number))
        draft.remove(draft.entries)
        draft.is_mapped = True
        # A note holds only if its tensor is as it was.
        for alias, stored in draft.tie_notes.items():
            if stored not in old or stored not in self._outputs:
                continue
            if self._outputs[stored].values.tensor is not old[stored].tensor:
                draft.tie_notes[alias] = ""
        for name, ((tensor, dtype), source, number) in outputs:
            if tensor is not old[source].tensor:  # for faults that are found in reading
                tensor._name = f"{name}, entry {number} of {self._file}"
            draft.add(name, tensor, dtype, like=old[source])
            if number and set(self._document.entries[number - 1].recipe.verbs()) - {"cast"}:
                draft.reworked.add(old[source].source_name)
            if dtype is not old[source].dtype:
                draft.report("cast", name, f"{old[source].dtype} became {dtype}")
        draft.excluded += [old[name].source_name for name in old if name in self._dropped]

    def _compare_with_example(self, unread: set[str]) -> None:
        dropped = [name for name in self._draft.entries if name in unread]
        usage = example.Usage(self._read, self._reworked, dropped)
        drops_scales = any(self._draft.entries[name].role.kind == "quantizer" for name in dropped)
        for loss in example.find_departures(self._document, self._all_names, self._draft, usage):
            advice = f"decode it with {option('densify', True)}" if drops_scales else loss.advice
            self._doubts.append(Loss(loss.kind, f"{self._file}: {loss.problem}", advice))

    def check_outputs(self) -> None:
        """Refuse a result that lacks tensors, or that rests on an entry which nobody has checked."""
        made, doubts = self._draft.entries, self._doubts
        missing = [name.filled({}) for name in self._document.missing]
        if missing := [name for name in missing if name not in made]:
            self._draft.unmade = missing
            problem = f"the output lacks {listing(missing, 20)}, which the map cannot make"
            doubts.append(Loss("incomplete", f"{self._file}: {problem}", "add their entries"))
        if guessed := [name.filled({}) for name in self._document.guessed]:
            problem = f"{self._file}: it only guesses where {listing(guessed)} come from"
            doubts.append(Loss("guess", problem, 'check their entries and remove "guessed"'))
        for doubt in doubts:
            self._draft.context.accepted.require(doubt)

    def _settle_others(self) -> None:
        others = [name for name in self._index.names if name not in self._read]
        others = [name for name in others if name in self._draft.entries]  # and no restored tie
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
            self._outputs[name] = _Made(self._values_of(name), name, 0)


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


def _is_final_rounding(step: Step, later: tuple[Step, ...]) -> bool:
    """Whether a step casts to float32 or a narrower float, and the later ones only move values."""
    dtype = TORCH_DTYPES[step.value] if step.verb == "cast" else None
    if dtype is None or dtype.kind != "f" or dtype.itemsize > 4:
        return False
    return not any(each.verb == "cast" or steps.VERBS[each.verb].calculates for each in later)


def _perform(step: Step, inputs: list[_Values]) -> list[_Values]:
    """Apply a step to unrounded values. Each result is to be written in its source's dtype."""
    tensors, verb = [tensor for tensor, _ in inputs], steps.VERBS[step.verb]
    for tensor in tensors if verb.calculates else ():
        if tensor.dtype.kind != "f" or tensor.layout != "strided":
            raise UsageError(f"it takes dense floating tensors, not {tensor!r}")
    if not verb.combines:
        parts = ((steps.performed(step, [tensor]), dtype) for tensor, dtype in inputs)
        return [_Values(part, dtype) for group, dtype in parts for part in group]
    if verb.calculates:
        return [_Values(steps.performed(step, tensors)[0], inputs[0].dtype)]
    is_alike = len({dtype for _, dtype in inputs}) == 1  # if not, the join says so
    widest = max((tensor.dtype for tensor in tensors), key=lambda dtype: dtype.itemsize)
    for at, (tensor, dtype) in enumerate(inputs):
        if tensor.dtype is not (wanted := widest if is_alike else dtype):
            tensors[at] = lazy.cast(tensor, wanted)
    return [_Values(steps.performed(step, tensors)[0], inputs[0].dtype)]
