"""The names in a map: text with placeholders, and the search for the tensors that fit one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from sys import intern
from typing import NamedTuple, TypeAlias

from ptfile.errors import UsageError
from ptfile.limits import Allowance
from ptfile.text import quoted

REST = "*"
Binding: TypeAlias = dict[str, str]  # the text that each placeholder stands for

_TOKEN = re.compile(r"(\{\{|\}\}|\{\*\}|\{[A-Za-z_][A-Za-z0-9_]*\}|[{}])")
NUMBER = re.compile("([0-9]+)")


class Template(NamedTuple):
    """`texts` lie around `places`, so there is one more of them."""

    texts: tuple[str, ...]
    places: tuple[str, ...] = ()

    def __str__(self) -> str:
        escaped = tuple(text.replace("{", "{{").replace("}", "}}") for text in self.texts)
        return Template(escaped, self.places).filled({})

    def filled(self, binding: Mapping[str, str]) -> str:
        """A placeholder that has no value stays as it is written."""
        pairs = zip(self.places, self.texts[1:], strict=True)
        return self.texts[0] + "".join(binding.get(p, f"{{{p}}}") + text for p, text in pairs)

    def narrowed(self, binding: Mapping[str, str]) -> Template:
        """With values in the place of some placeholders."""
        texts, places = [self.texts[0]], []
        for place, text in zip(self.places, self.texts[1:], strict=True):
            if place in binding:
                texts[-1] += binding[place] + text
            else:
                places.append(place)
                texts.append(text)
        return Template(tuple(texts), tuple(places))


def literal(name: str) -> Template:
    """The template of just this name, whatever braces it has."""
    return Template((name,))


def template(written: str) -> Template:
    texts: list[list[str]] = [[]]
    places = []
    for token in _TOKEN.split(written):
        if token in ("{", "}"):
            raise UsageError(
                f"{quoted(written)} has a stray brace; a placeholder is written {{n}} or {{*}}, "
                "and a brace of the name itself is written twice"
            )
        if token in ("{{", "}}"):
            texts[-1].append(token[0])
        elif token.startswith("{"):
            places.append(token[1:-1])
            texts.append([])
        else:
            texts[-1].append(token)
    result = Template(tuple(map("".join, texts)), tuple(places))
    if places:
        _refuse_ambiguity(result)
    return result


def _refuse_ambiguity(name: Template) -> None:
    """With these rules a name fits in one way at most, and is matched without backtracking."""
    if name.places.count(REST) > 1:
        raise UsageError(f"{quoted(str(name))} has {{*}} more than once")
    if "" in name.texts[1:-1]:
        raise UsageError(f"{quoted(str(name))} has two placeholders with nothing between them")
    for place, before, after in zip(name.places, name.texts, name.texts[1:], strict=False):
        if place != REST and NUMBER.search(before[-1:] + after[:1]):
            raise UsageError(
                f"{quoted(str(name))} has a digit next to {{{place}}}, which takes a whole number"
            )


_Numbered: TypeAlias = tuple[str, tuple[str, ...]]  # a name, and the numbers in it


class Index:
    """A checkpoint's names. Only a template with `{*}` costs a look at each of them."""

    def __init__(self, names: Iterable[str], work: Allowance) -> None:
        self.names, self._work = dict.fromkeys(names), work
        self._by_words: dict[tuple[str, ...], list[_Numbered]] = {}
        self._by_numbers: dict[object, dict[tuple[str, ...], list[_Numbered]]] = {}
        for name in self.names:
            pieces = NUMBER.split(name)
            numbers = tuple(map(intern, pieces[1::2]))  # of which few differ
            self._by_words.setdefault(tuple(pieces[::2]), []).append((name, numbers))

    def find(self, wanted: Template) -> Iterator[tuple[str, Binding]]:
        """The names that fit, in their order."""
        if not wanted.places:
            if wanted.texts[0] in self.names:
                yield wanted.texts[0], {}
            return
        search = self._scanned if REST in wanted.places else self._looked_up
        for name, values in search(wanted):
            binding = dict(zip(wanted.places, values, strict=True))
            if [binding[place] for place in wanted.places] == values:  # {n} may occur twice
                yield name, binding

    def _scanned(self, wanted: Template) -> Iterator[tuple[str, list[str]]]:
        groups = ["(.+)" if place == REST else "(?<![0-9])([0-9]++)" for place in wanted.places]
        first, *others = map(re.escape, wanted.texts)
        pattern = re.compile(first + "".join(map(str.__add__, groups, others)), re.DOTALL)
        self._work.spend(len(self.names))
        for found in filter(None, map(pattern.fullmatch, self.names)):
            yield found.string, list(found.groups())

    def _looked_up(self, wanted: Template) -> Iterator[tuple[str, list[str]]]:
        words = tuple(word for text in wanted.texts for word in NUMBER.split(text)[::2])
        slots = [number for text in wanted.texts for number in (*NUMBER.findall(text), "")][:-1]
        fixed = tuple(at for at, number in enumerate(slots) if number)
        if (words, fixed) not in self._by_numbers:
            table = self._by_numbers[words, fixed] = {}
            for numbered in self._by_words.get(words, ()):
                self._work.spend(1 + len(fixed))
                table.setdefault(tuple(numbered[1][at] for at in fixed), []).append(numbered)
        for name, numbers in self._by_numbers[words, fixed].get(tuple(filter(None, slots)), ()):
            self._work.spend()
            yield name, [number for number, slot in zip(numbers, slots, strict=True) if not slot]
