"""Finds the checkpoints of a training run, and orders them by the steps or dates in their names."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime
from itertools import pairwise

from ptfile.errors import UsageError
from ptfile.formats import sniffing, table
from ptfile.formats.open_files import OpenFiles
from ptfile.models.folders import stem_of
from ptfile.opening.inputs import Input, name_of
from ptfile.sources.folders import Folder
from ptfile.sources.locations import StorageOptions, child
from ptfile.text import counted, listing, natural_order, quoted
from ptfile.wording import option

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_DAY, _YEAR, _GAP = r"[0-9]{1,2}", r"(?:19|20)[0-9]{2}", r"[-._/]"
# The ways to write a date, each with the orders in which people mean its fields.
_DATES = (
    (rf"({_YEAR}){_GAP}?({_MONTH}){_GAP}?({_DAY})", ("%Y %b %d",)),
    (rf"({_DAY}){_GAP}?({_MONTH}){_GAP}?({_YEAR})", ("%d %b %Y",)),
    (rf"({_MONTH}){_GAP}?({_DAY}){_GAP}({_YEAR})", ("%b %d %Y",)),
    (rf"({_YEAR}){_GAP}({_DAY}){_GAP}({_DAY})", ("%Y %m %d",)),
    (rf"({_DAY}){_GAP}({_DAY}){_GAP}({_YEAR})", ("%d %m %Y", "%m %d %Y")),
    (rf"({_YEAR})([0-9]{{2}})([0-9]{{2}})", ("%Y %m %d",)),
    (rf"([0-9]{{2}})([0-9]{{2}})({_YEAR})", ("%d %m %Y", "%m %d %Y")),
    (r"([0-9]{2})[-.]([0-9]{2})[-.]([0-9]{2})", ("%y %m %d", "%d %m %y", "%m %d %y")),
    (rf"(?<!=)({_YEAR})\.({_DAY})", ("%Y %m",)),
)
_SCORE = re.compile(r"(?<![0-9])(?<![0-9]\.)[0-9]++\.[0-9]++(?!\.[0-9])(e-?[0-9]+)?")
_ABBREVIATED = re.compile(r"(?<![0-9])([0-9]{1,9}(?:\.[0-9]{1,9})?)([kKM])(?![A-Za-z])")
_UNFINISHED = re.compile(r"\.|te?mp[-_.]|.*\.te?mp$")
_SHARD = re.compile(r"-[0-9]+-of-[0-9]+")


def find_checkpoints(run: Input, storage_options: StorageOptions) -> list[Input]:
    """List the numbered checkpoints in a run's folder, or else in its folder `checkpoints`."""
    if not isinstance(run, str | os.PathLike):
        return [run]
    with closing(OpenFiles(None, storage_options)) as held:
        if not isinstance(folder := held.resolve(run), Folder):
            return [run]
        files = folder.files()
    names = _list_numbered(files, "") or _list_numbered(files, "checkpoints/")
    if not names:
        problem = "no checkpoint with a number in its name was found in this folder"
        raise UsageError(problem, advice="give the checkpoints themselves", file=name_of(run))
    series = sorted({re.sub(rf"[0-9]+({_MONTH})?|{_MONTH}(?=[-._]?[0-9])", "*", n) for n in names})
    series = sorted({re.sub(r"\*([-._*]*\*)?[kKM]?", "*", glob) for glob in series})
    if len(series) > 1:
        problem = f"it has more than one series of checkpoints: {listing(series)}"
        advice = f"give the checkpoints of one, such as {quoted(child(name_of(run), series[0]))}"
        raise UsageError(problem, advice=advice, file=name_of(run))
    return [child(os.fspath(run), name) for name in names]


def _list_numbered(files: Collection[str], prefix: str) -> list[str]:
    """List the files and folders directly below `prefix` that have a number and hold weights."""
    found = set()
    for path in (file.removeprefix(prefix) for file in files if file.startswith(prefix)):
        top, _, inner = path.partition("/")
        leaf = path.rpartition("/")[2]
        is_weights = sniffing.by_name(leaf) in ("weights", "bin", "foreign") or stem_of(leaf)
        if not (is_weights or leaf in table.DEFAULT_FILES) or sniffing.is_training_state(leaf):
            continue
        stem = top if inner else os.path.splitext(top)[0]
        if re.search("[0-9]", stem) and not (_UNFINISHED.match(top) or _SHARD.search(top)):
            found.add(prefix + top)
    return sorted(found)


def take_last(sources: Sequence[Input], count: int) -> list[Input]:
    """Take the newest sources, the oldest of them first."""
    if not isinstance(count, int) or not 0 < count <= len(sources):
        there = f"there {'is' if len(sources) == 1 else 'are'} {counted(len(sources), 'source')}"
        raise UsageError(f"{option('last')} is {count!r}, and {there}")
    names = [name_of(source) for source in sources]
    order, *others = (_sort(reading, names)[-count:] for reading in _rewrite_dates(names))
    if any(other != order for other in others):
        raise UsageError(
            f"{option('last')} cannot tell the day from the month or the year in {listing(names, 3)}",
            advice=f"give the sources that you want, without {option('last')}",
        )
    return [sources[index] for index in order]


def _rewrite_dates(names: Sequence[str]) -> list[Sequence[str]]:
    """Spell the date in each name as one number, once for each way to read them all."""
    for pattern, formats in _DATES:
        dates = [_find_last(rf"(?<![0-9]){pattern}(?![0-9])", name) for name in names]
        found = [date for date in dates if date]
        tells_apart = len(found) == len(names) and len({date[0] for date in found}) > 1
        if tells_apart and (readings := list(_read_dates(found, formats))):
            return readings
    return [names]


def _find_last(pattern: str, name: str) -> re.Match[str] | None:
    return [None, *re.finditer(pattern, name)][-1]


def _read_dates(dates: Sequence[re.Match[str]], formats: Sequence[str]) -> Iterator[Sequence[str]]:
    def rewrite(date: re.Match[str], format: str) -> str:
        fields = (field if field.isdigit() else field[:3] for field in date.groups())
        day = datetime.strptime(" ".join(fields), format).toordinal()
        return f"{date.string[: date.start()]}<{day}>{date.string[date.end() :]}"

    for format in formats:
        with suppress(ValueError):  # some name has no such date
            yield [rewrite(date, format) for date in dates]


def _sort(spellings: Sequence[str], names: Sequence[str]) -> list[int]:
    """Order the positions of names. Refuse one such as best.pt, which may be of any age."""
    ages = [_make_sort_key(spelling) for spelling in spellings]
    order = sorted(range(len(names)), key=ages.__getitem__)
    for older, newer in pairwise(order):
        steps = zip(ages[older], ages[newer], strict=False)
        number, _ = next((a for a, b in steps if a != b), (-1, ""))
        if number < 0:
            raise UsageError(
                f"{option('last')} needs names that differ by a number, and no number orders "
                f"{quoted(names[older])} and {quoted(names[newer])}"
            )
    return order


def _make_sort_key(name: str) -> list[tuple[int, str]]:
    """Make a key in which 500k comes before 1M. Any other number with a fraction is a score."""

    def expand(number: re.Match[str]) -> str:
        return str(round(float(number[1]) * (1e6 if number[2] == "M" else 1e3)))

    return natural_order(_SCORE.sub("", _ABBREVIATED.sub(expand, name)))
