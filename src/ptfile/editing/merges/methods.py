"""The methods of `merge`. Each is a function from aligned tensors to a lazy one, and a row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from ptfile import lazy
from ptfile.editing.options import Options
from ptfile.errors import UsageError, check_choice
from ptfile.tensors.arithmetic import CheckedSum
from ptfile.tensors.base import Tensor
from ptfile.wording import option

MethodName: TypeAlias = Literal["linear", "slerp", "ties", "dare", "dare-ties"]
Weights: TypeAlias = Sequence[float]


@dataclass(frozen=True)
class Method:
    """A method with its settings, for `count` sources. The base is not counted."""

    name: str
    count: int
    density: float
    seed: int

    @property
    def default_weights(self) -> tuple[float, ...]:
        return (1 / self.count,) * self.count

    def check_weights(self, weights: Weights) -> None:
        """Refuse finite weights, one for each source, that this method cannot use."""
        if self.name == "slerp" and not sum(weights):
            raise UsageError(f"the {option('weights')} of slerp must not add up to 0")

    def combine(
        self, name: str, tensors: Sequence[Tensor], weights: Weights, base: Tensor | None = None
    ) -> Tensor:
        """Make the unrounded merge of floating tensors of one shape. Nothing is read yet.

        Reading it refuses a NaN or an infinity that is not the same in all the tensors. The error
        names the file and the position of the source that has it.
        """
        merged = METHODS[self.name].combine(self, name, tensors, weights, base)
        merged._name = name
        return merged


def _linear(
    method: Method, name: str, tensors: Sequence[Tensor], weights: Weights, base: Tensor | None
) -> Tensor:
    if base is not None:
        tensors, weights = [*tensors, base], [*weights, 1 - sum(weights)]
    return CheckedSum(tensors, weights, lazy.weighted_sum(tensors, weights).dtype)


class _Row(NamedTuple):
    combine: Callable[[Method, str, Sequence[Tensor], Weights, Tensor | None], Tensor]
    settings: tuple[str, ...] = ()
    needs_base: bool = False
    count: int | None = None  # of sources, if it takes no other number


METHODS = {
    "linear": _Row(_linear),
    "slerp": _Row(_linear, count=2),
    "ties": _Row(_linear, ("density",), needs_base=True),
    "dare": _Row(_linear, ("density", "seed"), needs_base=True),
    "dare-ties": _Row(_linear, ("density", "seed"), needs_base=True),
}


def parse_method(options: Options, count: int) -> Method:
    """Check `method`, `density`, `seed` and whether there is a `base`. No file is opened.

    Each of the four is None if it was not given. `count` is the number of sources.
    """
    name = "linear" if options["method"] is None else options["method"]
    check_choice("method", name, tuple(METHODS))
    row, density, seed = METHODS[name], options["density"], options["seed"]
    for setting in ("density", "seed"):
        if options[setting] is not None and setting not in row.settings:
            takers = ", ".join(other for other in METHODS if setting in METHODS[other].settings)
            raise UsageError(f"{option(setting)} is for the methods {takers}, and not for {name}")
    if row.count not in (None, count):
        raise UsageError(f"{name} takes {row.count} sources, not {count:,}")
    if row.needs_base and options["base"] is None:
        raise UsageError(
            f"{name} works on each model's change from the model that it was tuned from",
            advice=f"name that with {option('base')}",
        )
    if density is not None and not (isinstance(density, int | float) and 0 < density <= 1):
        raise UsageError(f"{option('density')} must be above 0 and at most 1, not {density!r}")
    if seed is not None and not isinstance(seed, int):
        raise UsageError(f"{option('seed')} must be a whole number, not {seed!r}")
    return Method(name, count, float(density or 1), seed or 0)
