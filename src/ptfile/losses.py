"""The losses that ptfile refuses, and that a caller may accept by naming their kind.

A step that finds that its result would be wrong mends it if it can, and otherwise refuses. A warning
is only for what leaves the result right.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ptfile.errors import UnsupportedError, UsageError, check_choice
from ptfile.wording import option

KINDS = {
    "overflow": "Values that are too large for their new dtype",
    "rounding": "An adapter's update that the output's dtype mostly rounds away",
    "mismatch": "A config, tokenizer, learnt map or optimizer's state that does not fit, or unlike models",
    "incomplete": "A model that lacks tensors, a part or a file that its loader reads",
    "guess": "A result that rests on a guess, which nothing has confirmed",
    "overwrite": "Replacing a file with one that holds less of it",
}


class Loss(NamedTuple):
    """Why a result would be wrong, and what the caller can do other than accept that."""

    kind: str
    problem: str
    advice: str = ""


class Accepted:
    """The kinds of loss that one call lets through, and the losses that it has let through."""

    def __init__(self, kinds: str | Iterable[str] | None = None) -> None:
        if not isinstance(kinds, Iterable | None):
            raise UsageError(f"{option('accept')} takes one or more of {', '.join(KINDS)}")
        self._kinds = [kinds] if isinstance(kinds, str) else list(kinds or ())
        for kind in self._kinds:
            check_choice("accept", kind, tuple(KINDS))
        self.losses: list[Loss] = []

    def __contains__(self, kind: str) -> bool:
        return kind in self._kinds

    def require(self, loss: Loss, *, file: str = "", tensor: str = "") -> None:
        """Refuse a loss, unless its kind is accepted."""
        if loss.kind not in self._kinds:
            anyway = f"{option('accept', loss.kind)} lets it through"
            advice = f"{loss.advice}, or {anyway}" if loss.advice else anyway
            raise UnsupportedError(loss.problem, advice=advice, file=file, tensor=tensor)
        if loss not in self.losses:
            self.losses.append(loss)
