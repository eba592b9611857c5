"""Finds the checkpoints of a training run, and orders them by the steps or dates in their names."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime
from itertools import pairwise
from numbers import Integral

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
_PAIR = "([0-9]{2})"
# The ways to write a date, each with the orders in which people mean its fields.
_DATES = (
    (rf"({_YEAR}){_GAP}?({_MONTH}){_GAP}?({_DAY})", ("%Y %b %d",)),
    (rf"({_DAY}){_GAP}?({_MONTH}){_GAP}?({_YEAR})", ("%d %b %Y",)),
    (rf"({_MONTH}){_GAP}?({_DAY}){_GAP}({_YEAR})", ("%b %d %Y",)),
    (rf"({_YEAR}){_GAP}({_DAY}){_GAP}({_DAY})", ("%Y %m %d",)),
    (rf"({_DAY}){_GAP}({_DAY}){_GAP}({_YEAR})", ("%d %m %Y", "%m %d %Y")),
    (rf"({_YEAR}){_PAIR}{_PAIR}", ("%Y %m %d",)),
    (rf"{_PAIR}{_PAIR}({_YEAR})", ("%d %m %Y", "%m %d %Y")),
    (rf"{_PAIR}[-.]{_PAIR}[-.]{_PAIR}", ("%y %m %d", "%d %m %y", "%m %d %y", "%H %M %S")),
    (rf"(?<!=)({_YEAR})\.({_DAY})", ("%Y %m",)),
    (rf"(?<!=){_PAIR}[-.]({_YEAR})(?!\.[0-9])", ("%m %Y",)),
)
_TIME = re.compile(r"[-._/\\ T]{1,3}[0-9]{2}[-.:][0-9]{2}[-.:][0-9]{2}(?![0-9])")
_HALF_DAY = re.compile(
    r"(?<![0-9])(?P<date>(?:[0-9]{1,4}[-._ T]){3})?(?P<hour>1[0-2]|0?[1-9])"
    r"(?P<rest>(?P<gap>[-.:_])[0-9]{2}(?:(?P=gap)[0-9]{2})?)[-_ ]?(?P<half>[AP])M(?![A-Z])",
    re.I,
)
_FACTORS = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}
_SCORE = re.compile(r"(?<![0-9])(?<![0-9]\.)[0-9]++\.[0-9]++(?!\.[0-9])(e-?[0-9]+)?")
_ABBREVIATED = re.compile(
    r"(?<![0-9])([0-9]{1,9}(?:\.[0-9]{1,9})?)([kKM]|[BT](?![0-9]))(?![A-Za-z])"
)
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
    series = sorted(set(map(_make_glob, names)))
    if len(series) > 1:
        problem = f"it has more than one series of checkpoints: {listing(series)}"
        advice = f"give the checkpoints of one, such as {quoted(child(name_of(run), series[0]))}"
        raise UsageError(problem, advice=advice, file=name_of(run))
    return [child(os.fspath(run), name) for name in names]


def _make_glob(name: str) -> str:
    """Put a star in the place of each step, date and time of a name."""
    starred = re.sub(
        rf"[0-9]+({_MONTH}|[-_ ]?(?i:[ap]m)(?![A-Za-z]))?|{_MONTH}(?=[-._]?[0-9])", "*", name
    )
    return re.sub(r"\*([-._*]*\*)?[kKMBT]?", "*", starred)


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
    if not isinstance(count, Integral) or not 0 < count <= len(sources):
        there = f"there {'is' if len(sources) == 1 else 'are'} {counted(len(sources), 'source')}"
        raise UsageError(f"{option('last')} is {count!r}, and {there}")
    names = [name_of(source) for source in sources]
    readings = _rewrite_dates([_HALF_DAY.sub(_rewrite_hour, name) for name in names])
    order, *others = (_sort(reading, names)[-count:] for reading in readings)
    if any(other != order for other in others):
        raise UsageError(
            f"{option('last')} cannot tell the day from the month, the year or the hour "
            f"in {listing(names, 3)}",
            advice=f"give the sources that you want, without {option('last')}",
        )
    return [sources[index] for index in order]


def _rewrite_hour(time: re.Match[str]) -> str:
    """Spell a time such as 01-30PM with 24 hours."""
    hour = int(time["hour"]) % 12 + (12 if time["half"] in "Pp" else 0)
    return f"{time['date'] or ''}{hour:02}{time['rest']}"


def _rewrite_dates(names: Sequence[str]) -> list[Sequence[str]]:
    """Move the date in each name to its front as one number, once for each way to read them all."""
    for pattern, formats in _DATES:
        found = [re.finditer(rf"(?<![0-9]){pattern}(?![0-9])", name) for name in names]
        for dates in zip(*found, strict=False):
            if not (readings := list(_read_dates(dates, formats))):
                continue
            if len({date[0] for date in dates}) > 1:
                return readings
            times = [_TIME.match(date.string, date.end()) for date in dates]
            if len({time[0] for time in times if time}) > 1:
                return [names]  # of one day, so their times order them as they are written
    return [names]


def _read_dates(dates: Sequence[re.Match[str]], formats: Sequence[str]) -> Iterator[Sequence[str]]:
    def rewrite(date: re.Match[str], format: str) -> str:
        fields = (field if field.isdigit() else field[:3] for field in date.groups())
        moment = datetime.strptime(" ".join(fields), format)
        return f"{moment:%Y%m%d%H%M%S} {date.string[: date.start()]} {date.string[date.end() :]}"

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
        return str(round(float(number[1]) * _FACTORS[number[2]]))

    return natural_order(_SCORE.sub("", _ABBREVIATED.sub(expand, name)))
