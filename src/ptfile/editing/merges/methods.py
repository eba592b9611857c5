"""The methods of `merge`. Each is a row, and a module that finds how the sources enter a tensor.

A module's `find_terms(inputs, weights, **settings)` gives a term for each source. It runs when
the tensor is first read, so a dry run reads nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from math import isclose
from numbers import Integral, Real
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from ptfile.editing.options import Options
from ptfile.errors import UsageError, check_choice
from ptfile.losses import Accepted
from ptfile.tensors.merged import MergeInputs, MergeRule
from ptfile.wording import option

if TYPE_CHECKING:
    from ptfile.kernels.changes import Term

MethodName: TypeAlias = Literal["linear", "slerp", "ties", "dare", "dare-ties"]


class _Row(NamedTuple):
    module: str  # imported on use, since it needs NumPy
    settings: tuple[str, ...] = ()
    needs_base: bool = False
    sources: int | None = None  # their number, if it takes no other
    votes: bool = False  # only changes with the sign of their weighted sum count
    normalizes: bool = False  # and their sum is divided by their weights


METHODS = {
    "linear": _Row("linear"),
    "slerp": _Row("slerp", sources=2),
    "ties": _Row("ties", ("density",), needs_base=True, votes=True, normalizes=True),
    "dare": _Row("dare", ("density", "seed"), needs_base=True),
    "dare-ties": _Row("dare", ("density", "seed"), needs_base=True, votes=True),
}


@dataclass(frozen=True)
class Method:
    """A method with its settings, for `count` sources. The base is not counted."""

    name: str
    count: int
    density: float
    seed: int
    threads: int | None
    accepted: Accepted

    @property
    def default_weights(self) -> tuple[float, ...]:
        return (1 / self.count,) * self.count

    @property
    def settings(self) -> dict[str, float]:
        """The density and the seed, as far as this method uses them."""
        return {setting: getattr(self, setting) for setting in METHODS[self.name].settings}

    def check_without_base(self) -> None:
        """Refuse a method that needs a base."""
        if METHODS[self.name].needs_base:
            raise UsageError(
                f"{self.name} works on each model's change from the model that it was tuned from",
                advice=f"name that with {option('base')}",
            )

    def check_weights(self, weights: Sequence[float]) -> None:
        """Refuse finite weights, one for each source, that this method cannot use."""
        if self.name == "slerp" and not sum(weights):
            raise UsageError(f"the {option('weights')} of slerp must not add up to 0")

    def make_rule(self, weights: Sequence[float], *, has_base: bool) -> MergeRule:
        """Say how to merge the tensors that have these weights."""
        row = METHODS[self.name]
        is_linear = self.name == "linear"
        is_between = self.name == "slerp" or (is_linear and isclose(sum(weights), 1, rel_tol=1e-7))
        # Equal sources give themselves if the result lies between them, or if the base is equal too.
        if is_between:
            equal_count = self.count if self.count > 1 or not has_base else 0
        else:
            equal_count = self.count + 1 if has_base else 0
        return MergeRule(
            find_terms=partial(self._find_terms, weights),
            linear_weights=weights if is_linear else None,
            has_base=has_base,
            equal_count=equal_count,
            votes=row.votes,
            normalizes=row.normalizes,
            threads=self.threads,
            accepted=self.accepted,
        )

    def _find_terms(self, weights: Sequence[float], inputs: MergeInputs) -> list[Term]:
        module = import_module(f"{__package__}.{METHODS[self.name].module}")
        return list(module.find_terms(inputs, weights, **self.settings))


def parse_method(options: Options, count: int) -> Method:
    """Check `method`, `density` and `seed`. No file is opened.

    Each of the three is None if it was not given. `count` is the number of sources.
    """
    name = "linear" if options["method"] is None else options["method"]
    check_choice("method", name, tuple(METHODS))
    row, density, seed = METHODS[name], options["density"], options["seed"]
    for setting in ("density", "seed"):
        if options[setting] is not None and setting not in row.settings:
            takers = ", ".join(other for other in METHODS if setting in METHODS[other].settings)
            raise UsageError(f"{option(setting)} is for the methods {takers}, and not for {name}")
    if row.sources not in (None, count):
        raise UsageError(f"{name} takes {row.sources} sources, not {count:,}")
    if density is not None and not (isinstance(density, Real) and 0 < float(density) <= 1):
        raise UsageError(f"{option('density')} must be above 0 and at most 1, not {density!r}")
    if seed is not None and not isinstance(seed, Integral):
        raise UsageError(f"{option('seed')} must be a whole number, not {seed!r}")
    return Method(
        name, count, float(density or 1), int(seed or 0), options["threads"], options["accept"]
    )
