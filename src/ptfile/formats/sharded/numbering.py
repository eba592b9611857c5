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

    def check_complete(self) -> None:
        """Refuse a set with a gap, or with fewer files than its names say."""
        total = re.match(r"[-_]?of[-_]?([0-9]{1,9})", self.after)
        total = total or re.search(r"world_size_([0-9]{1,9})_rank_$", self.before)  # verl's
        present = set(self.numbers)
        first = 0 if self.counts_ranks() and "of" not in self.after[:3] else min(present)
        start = min(first, 1) if total else first
        stop = start + int(total[1]) if total else max(self.numbers)
        for number in range(start, stop):
            if number not in present:
                letters = chr(97 + number // 26 % 26) + chr(97 + number % 26)
                counter = str(number).zfill(self.width) if self.width else letters
                name = os.path.basename(self.before + counter + self.after)
                raise CorruptError(f"the file {quoted(name)} is missing; copy or download it too")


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
