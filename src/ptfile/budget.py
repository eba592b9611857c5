"""The one budget for the parsing, walking and memory that a file causes, in proportion to its size.

A unit of work is about 50 ns, or about 6 bytes of memory at the peak. Whatever a file can make
ptfile repeat or expand is charged at a price below, before it is done. Streamed tensor bytes are not.
"""

from __future__ import annotations

from typing import Any

from ptfile.limits import DEFAULT_LIMITS, Allowance, Limits

FREE_BYTES = 600_000  # every file counts as so much larger than it is
HELD_BYTES = 3  # that one unit buys, where they are kept in memory and perhaps copied
LINK = 6  # an entry that a walk looks at
NODE = 70  # a container, object or tensor that a walk enters
NAME = 60  # a name or path that is made, besides its characters
UNLIMITED = 1 << 60
_PROBLEM = "it asks for far more work or memory than its size accounts for"


def work_for(nbytes: int, limits: Limits) -> int:
    return limits.expansion * nbytes // 2


def new_work(limits: Limits, amount: int | None = None) -> Allowance:
    """By default, what any file may ask for, however small."""
    if amount is None:
        amount = max(work_for(FREE_BYTES, limits), work_for(FREE_BYTES, DEFAULT_LIMITS))
    return Allowance(amount, limits, "expansion", _PROBLEM)


class Budget(Limits):
    """`Limits`, with the work that reading one file has left. Each walk of its tree may use that."""

    left: int
    file_bytes: int  # as they are stored, so before any decompression; 0 for a tree in memory

    @staticmethod
    def of(limits: Limits, left: int, file_bytes: int = 0) -> Budget:
        budget = Budget(*limits)
        budget.left, budget.file_bytes = left, file_bytes
        return budget

    def __reduce__(self) -> tuple[Any, ...]:
        return Budget.of, (Limits(*self), self.left, self.file_bytes)


def walk_allowance(limits: Limits) -> Allowance:
    """A caller's own tree comes with plain `Limits`, and has paid for itself by existing."""
    return new_work(limits, limits.left if isinstance(limits, Budget) else UNLIMITED)


def text_cost(text: str | bytes | bytearray) -> int:
    """For text that is escaped or encoded on its way out, and so grows up to sixfold."""
    return 2 * len(text)


class Expansion(Allowance):
    """What compressed data may expand to. Each such byte adds a unit to the reserve of `work`.

    That pays for holding the arrays of a pickle that compresses very well, as a mask does.
    """

    __slots__ = ("_unearned", "_work")

    def __init__(self, limits: Limits, work: Allowance) -> None:
        problem = "its compressed data expands to far more than its size accounts for"
        super().__init__(limits.expanded_bytes, limits, "expanded_bytes", problem)
        self._work, self._unearned = work, limits.expanded_bytes // 4  # they are held, and copied

    def spend(self, amount: int = 1) -> None:
        super().spend(amount)
        earned = min(amount, self._unearned)
        self._unearned -= earned
        self._work.reserve += earned
