"""What the operations return: frozen records that turn into strict JSON."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, TypeVar

from ptfile import budget
from ptfile.errors import UNREADABLE_HERE, Error, UsageError
from ptfile.limits import Allowance
from ptfile.text import natural_order, shorten

JSON_VALUE_COST = 12
LONGEST_REPR = 200_000
Row = TypeVar("Row")


@dataclass(frozen=True)
class Report:
    """`ok` is false when there is a finding."""

    file: str

    @property
    def ok(self) -> bool:
        return True

    def to_dict(self) -> dict[str, Any]:
        """The report as strict JSON data: NaN and the infinities are strings."""
        return {"file": self.file, "ok": self.ok, **strict(self)}

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """A notebook stores this beside a table, and a large model's would take megabytes."""
        printer.text(shorten(repr(self), LONGEST_REPR))


@dataclass(frozen=True)
class Problem:
    """An error as a finding: `kind` is the name of its class, and `tensors` are those it affects.

    `message` is the whole text. It ends with the `advice`, if there is any.
    """

    kind: str
    message: str
    tensors: tuple[str, ...] = ()
    advice: str = field(default="", compare=False)
    # The file may be sound, but this installation cannot read it.
    _is_unreadable_here: bool = field(default=False, repr=False, compare=False, kw_only=True)

    @property
    def without_advice(self) -> str:
        """The part of `message` that says what is wrong, and where."""
        return self.message.removesuffix(f"; {self.advice}") if self.advice else self.message


@dataclass(frozen=True, slots=True)
class Change:
    """Something that `convert` changed, left out or spared.

    `kind` is object, value, unnamed, tie, device, cast, spared, overflow, underflow, densified,
    metadata, set, folded, joined, replaced, probed, accepted, source, last (from a merge's main source),
    mismatch, file, config, decoded, quantizer, encoded or kept.
    `detail` is for people; `reason` is a fixed word for programs, where changes of one kind have
    several causes.
    """

    kind: str
    name: str
    detail: str
    reason: str = field(default="", compare=False)
    # What a command prints in place of a `detail` that is too long to read.
    _summary: str = field(default="", repr=False, compare=False, kw_only=True)


def problem_of(error: BaseException, tensors: tuple[str, ...] = ()) -> Problem:
    """Turn an error into a finding. Its `kind` names a public class."""
    return Problem(
        (UsageError if isinstance(error, UsageError) else type(error)).__name__,
        str(error),
        tensors,
        error._all_advice if isinstance(error, Error) else "",
        _is_unreadable_here=isinstance(error, UNREADABLE_HERE),
    )


def strict(value: Any, work: Allowance | None = None) -> Any:
    """As JSON data, in which a value is spelled out each time. `work` is charged for that."""
    if work:
        size = budget.text_cost(value) if isinstance(value, str | bytes) else 0
        work.spend(JSON_VALUE_COST + (value.bit_length() // 4 if isinstance(value, int) else size))
    if isinstance(value, float):
        infinity = "Infinity" if value > 0 else "-Infinity"
        return value if math.isfinite(value) else "NaN" if math.isnan(value) else infinity
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, list | tuple):
        return [strict(item, work) for item in value]
    if isinstance(value, dict):
        result: dict[str, Any] = {}
        repeats: Counter[str] = Counter()
        for key, item in value.items():
            name = spelled = strict(_key_text(key, work), work)
            while name in result:  # 1 and "1"
                repeats[spelled] += 1
                name = f"{spelled}#{repeats[spelled] + 1}"
            result[name] = strict(item, work)
        return result
    if is_dataclass(value):
        return {f.name: strict(getattr(value, f.name)) for f in fields(value) if f.name[0] != "_"}
    if isinstance(value, complex):
        return {"real": strict(value.real), "imag": strict(value.imag)}
    if isinstance(value, bytes):
        return value.decode("latin-1")
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return {"dtype": value.dtype.name, "shape": list(value.shape)}
    return repr(value)


def _key_text(key: object, work: Allowance | None) -> str:
    if work and isinstance(key, tuple | bytes):
        strict(key, work)  # for its cost
    return str(key)


def sorted_by(rows: list[Row], field: str | None) -> tuple[Row, ...]:
    """Names and minima rise, other numbers fall, and rows without the field come last."""
    if field is None:
        return tuple(rows)
    if field == "name":
        return tuple(sorted(rows, key=lambda row: natural_order(getattr(row, field))))
    known = [row for row in rows if getattr(row, field) is not None]
    known.sort(key=lambda row: getattr(row, field), reverse=field != "min")
    return (*known, *(row for row in rows if getattr(row, field) is None))
