"""Small pieces of wording that messages and tables share."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """Escape whatever a terminal would act on or could not encode."""
    if text.isprintable():
        return text
    return text.translate({ord(c): ascii(c)[1:-1] for c in set(text) if not c.isprintable()})


def shorten(text: str, width: int = 200) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def quoted(text: str) -> str:
    return f"'{shorten(text)}'"


def listing(names: Sequence[str], most: int = 5) -> str:
    shown = ", ".join(map(quoted, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.95:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} PB"


def shape_text(shape: Sequence[int]) -> str:
    return str(list(shape))


def natural_order(text: str) -> list[tuple[int, str]]:
    """A sort key under which rank 2 comes before rank 10."""
    parts = re.split(r"([0-9]{1,30})", text)
    return [(int(part), "") if index % 2 else (-1, part) for index, part in enumerate(parts)]


def suggestion(wanted: str, names: Iterable[str]) -> str:
    """A clause that offers the names nearest to `wanted`, or nothing if there are none."""
    import difflib
    import heapq

    wanted = wanted[:200]
    pairs = {wanted[i : i + 2] for i in range(len(wanted))}

    def overlap(name: str) -> float:
        return sum(pair in name for pair in pairs) / (len(name) + len(wanted) + 1)

    # difflib is too slow for every name of a large file, so a cheap score goes first.
    known = dict.fromkeys(name[:200] for name in names)
    shortlist = heapq.nlargest(100, known, key=overlap)
    whole_paths = [name for name in known if name.endswith(f".{wanted}")]
    nearest = whole_paths[:3] or difflib.get_close_matches(wanted, shortlist, 3, cutoff=0)
    return f"; the nearest: {listing(nearest)}" if nearest else ""
