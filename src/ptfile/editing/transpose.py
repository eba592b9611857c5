"""`transpose`: reverses or permutes the axes of the tensors that a glob matches."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import partial
from numbers import Integral
from typing import NamedTuple

from ptfile.editing.draft import Draft
from ptfile.editing.options import Options
from ptfile.editing.pipeline import Edit
from ptfile.errors import Error, UnsupportedError, UsageError
from ptfile.losses import Loss
from ptfile.tensors.base import Shape, Tensor
from ptfile.tensors.computed import PermutedTensor
from ptfile.text import listing, quoted
from ptfile.trees.patterns import Patterns, check_pair, list_rules, matches_nothing
from ptfile.wording import option


class _Transposition(NamedTuple):
    glob: str
    axes: Shape | None  # None reverses any number of them

    def __str__(self) -> str:
        return self.glob if self.axes is None else f"{self.glob}:{','.join(map(str, self.axes))}"


def prepare(options: Options) -> Edit:
    return partial(_transpose, [_parse(rule) for rule in list_rules(options["transpose"])])


def _parse(rule: str | tuple[str, Shape | None]) -> _Transposition:
    if not isinstance(rule, str):
        glob, axes = check_pair(rule, "transpose", "GLOB:AXES")
        is_listed = isinstance(axes, Iterable) and all(isinstance(a, Integral) for a in axes)
        if axes is not None and not is_listed:
            raise UsageError(f"{option('transpose')} {quoted(str(glob))} takes axes such as (1, 0)")
    elif found := re.fullmatch(r"(.*):\s*(-?[0-9]+(?:\s*,\s*-?[0-9]+)*)", rule, re.DOTALL):
        glob, axes = found[1], tuple(map(int, found[2].split(",")))
    else:
        glob, axes = rule, None
    if axes is not None:
        axes = tuple(axis % len(axes) if -len(axes) <= axis < 0 else axis for axis in axes)
        if sorted(axes) != list(range(len(axes))):
            raise UsageError(
                f"{option('transpose')} {quoted(glob)}: {list(axes)} is no permutation"
            )
    return _Transposition(glob, axes)


def _transpose(rules: list[_Transposition], draft: Draft) -> None:
    """Permute each tensor by the first rule that matches its name and its number of axes."""
    context, tensors = draft.context, draft.tensors()
    chosen: dict[str, _Transposition] = {}
    for rule in rules:
        named = list(filter(Patterns("transpose", context.localize(rule.glob)).match, tensors))
        fitting = [n for n in named if rule.axes is None or len(rule.axes) == tensors[n].ndim]
        error = partial(_explain_miss, rule, bool(named), tensors, context.file)
        context.matches.note("transpose", str(rule), bool(fitting), error)
        chosen = dict.fromkeys(fitting, rule) | chosen
    for name in filter(chosen.__contains__, tensors):
        unmoved = tuple(range(tensors[name].ndim))
        if (axes := chosen[name].axes or unmoved[::-1]) != unmoved:
            draft.replace(name, _permute(tensors[name], axes))
            draft.transposed.append(name)
    if many := [n for n in draft.transposed if chosen[n].axes is None and tensors[n].ndim > 2]:
        problem = f"{option('transpose')} would reverse all the axes of {listing(many)}"
        advice = "give their order, as in GLOB:2,3,1,0 for a convolution from torch to Flax"
        context.accepted.require(
            Loss("guess", f"{problem}, which is rarely meant for more than two", advice)
        )


def _explain_miss(rule: _Transposition, is_named: bool, names: Iterable[str], file: str) -> Error:
    if not is_named:
        return matches_nothing("transpose", str(rule), names, file)
    problem = f"none of the tensors that it names has {len(rule.axes or ())} axes"
    rule_text = f"{option('transpose')} {quoted(str(rule))}"
    return UsageError(f"{rule_text} matches nothing: {problem}", file=file)


def _permute(tensor: Tensor, axes: Shape) -> Tensor:
    if tensor.layout != "strided" or tensor.dtype.kind in "qp":
        what = tensor.dtype if tensor.layout == "strided" else tensor.layout
        advice = "" if tensor.dtype.kind == "p" else f" without {option('densify', True)}"
        raise tensor._blame(UnsupportedError(f"a {what} tensor cannot be transposed{advice}"))
    return tensor._with_values(lambda values: PermutedTensor(values, axes))
