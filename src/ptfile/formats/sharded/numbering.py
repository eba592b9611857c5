"""What the names of several files say about their order, and about one that is missing."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ptfile.errors import CorruptError
from ptfile.text import quoted


class Numbering(NamedTuple):
    """Names that differ only in one counter: a number, or the two letters that `split` adds."""

    numbers: list[int]
    before: str
    after: str
    width: int  # 0 for letters

    def counts_ranks(self) -> bool:
        """Whether the counter is a rank, which starts at 0."""
        return bool(re.search(r"(?<![a-z])rank[_-]?$", self.before))

    def get_total(self) -> int:
        """Return the number of files that names such as `1-of-4` give, or else 0."""
        found = re.match(r"[-_]?of[-_]?([0-9]{1,9})", self.after)
        return int(found[1]) if found else 0

    def check_complete(self) -> None:
        """Refuse a set with a gap, or with fewer files than its names say."""
        present = set(self.numbers)
        for number in self._list_expected():
            if number not in present:
                advice = "copy or download it too"
                if self.counts_ranks():
                    advice += ", or if it is not needed, name the others without `rank`"
                raise CorruptError(f"the file {quoted(self._spell(number))} is missing; {advice}")

    def _list_expected(self) -> range:
        if total := self.get_total():
            start = min(*self.numbers, 1)
            return range(start, start + total)
        if world := re.search(r"world_size_([0-9]{1,9})_rank_$", self.before):  # as verl names them
            return range(int(world[1]))
        return range(0 if self.counts_ranks() else min(self.numbers), max(self.numbers))

    def _spell(self, number: int) -> str:
        """Spell a name from the step that has the counter, which may be a folder's."""
        letters = chr(97 + number // 26 % 26) + chr(97 + number % 26)
        counter = str(number).zfill(self.width) if self.width else letters
        return os.path.basename(self.before) + counter + self.after


def numbering(names: Sequence[str]) -> Numbering | None:
    if not names:
        return None
    pieces = [re.split("([0-9]{1,9})", name) for name in names]
    if len({len(parts) for parts in pieces}) == 1:
        varying = [i for i, column in enumerate(zip(*pieces, strict=True)) if len(set(column)) > 1]
        varying = varying or [i - 1 for i, part in enumerate(pieces[0]) if i and part == "-of-"]
        if len(varying) == 1 and varying[0] % 2:
            at, counters = varying[0], [parts[varying[0]] for parts in pieces]
            before, after = "".join(pieces[0][:at]), "".join(pieces[0][at + 1 :])
            return Numbering(list(map(int, counters)), before, after, min(map(len, counters)))
    if len({name[:-2] for name in names}) == 1 and all(re.search("[a-z]{2}$", n) for n in names):
        numbers = [26 * (ord(name[-2]) - 97) + ord(name[-1]) - 97 for name in names]
        return Numbering(numbers, names[0][:-2], "", 0) if len(set(numbers)) > 1 else None
    return None
