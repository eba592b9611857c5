"""The bounds that keep a small file from costing much. docs/limits.md gives their reasons."""

from __future__ import annotations

from typing import NamedTuple

from ptfile.errors import LimitError
from ptfile.wording import either, option


class Limits(NamedTuple):
    """How much a file may ask for. Pass `limits=Limits(nesting=...)` to change one."""

    pickle_bytes: int = 8 << 30
    nesting: int = 100_000
    names: int = 20_000_000
    aliases: int = 250_000
    expanded_bytes: int = 512 << 20
    expansion: int = 100
    wrappers: int = 8
    view_bytes: int = 1 << 30


DEFAULT_LIMITS = Limits()


def exceeded(limits: Limits, field: str, problem: str) -> LimitError:
    higher = either(
        python=f"limits=ptfile.Limits({field}=N)", command=option("limits", f"{field}=N")
    )
    return LimitError(
        f"{problem}, beyond the limit {field}={getattr(limits, field)}; if you trust the file, "
        f"raise it with {higher}"
    )


class Allowance:
    """A quantity that may be spent until a limit is reached, and a `reserve` for data alone."""

    __slots__ = ("_field", "_limits", "_problem", "left", "reserve")

    def __init__(self, amount: int, limits: Limits, field: str, problem: str) -> None:
        self.left, self._limits, self._field, self._problem = amount, limits, field, problem
        self.reserve = 0

    def spend(self, amount: int = 1) -> None:
        self.left -= amount
        if self.left < 0:
            raise exceeded(self._limits, self._field, self._problem)

    def spend_on_data(self, amount: int) -> None:
        """Pay for bytes that are only held or copied, from the reserve while it lasts."""
        covered = min(amount, self.reserve)
        self.reserve -= covered
        self.spend(amount - covered)


class PricedAllowance(Allowance):
    """One that also draws on another, at `price` for each of its own units."""

    __slots__ = ("_other", "_price")

    def __init__(
        self, amount: int, limits: Limits, field: str, problem: str, other: Allowance, price: int
    ) -> None:
        super().__init__(amount, limits, field, problem)
        self._other, self._price = other, price

    def spend(self, amount: int = 1) -> None:
        super().spend(amount)
        self._other.spend(amount * self._price)
