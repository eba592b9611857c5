"""`densify`, `transpose` and `concat`: the options of `convert` that change a tensor's layout."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from numbers import Integral
from typing import NamedTuple

from ptfile.editing.options import Note, Rules, each_rule, named_pair, pairs
from ptfile.errors import UnsupportedError, UsageError, warn
from ptfile.sources.reader import Reader
from ptfile.tensors.base import Shape, Tensor
from ptfile.tensors.computed import PermutedTensor
from ptfile.tensors.streaming import blaming
from ptfile.text import listing, quoted
from ptfile.trees.patterns import Patterns, matches_nothing
from ptfile.wording import either, option


def concat_axes(rules: Rules, source: object) -> dict[str, int]:
    listed = pairs(rules, ":", "concat", "GLOB:AXIS")
    try:
        axes = {glob: int(axis) for glob, axis in listed}
    except ValueError:
        raise UsageError(
            f"{option('concat')} takes GLOB:AXIS, where AXIS is a whole number"
        ) from None
    if axes and not (isinstance(source, list | tuple) and len(source) > 1):
        advice = either(python="give a list", command="use --join")
        raise UsageError(f"{option('concat')} joins the files of several ranks: {advice}")
    return axes


class _Transposition(NamedTuple):
    glob: str
    axes: Shape | None  # None reverses any number of them

    def __str__(self) -> str:
        return self.glob if self.axes is None else f"{self.glob}:{','.join(map(str, self.axes))}"


class Reshaping:
    def __init__(self, transpose: Rules, densify: bool) -> None:
        self.densify = densify
        self.transposed: list[str] = []
        self._rules = [_transposition(rule) for rule in each_rule(transpose)]

    def for_part(self, tensors: Mapping[str, Tensor], note: Note) -> Reshaping:
        """With only the rules that match in one part of a model."""
        own = copy.copy(self)
        own._rules, own.transposed = [], []
        for rule in self._rules:
            fitting = (n for n, t in tensors.items() if not rule.axes or len(rule.axes) == t.ndim)
            is_used = any(map(Patterns("transpose", rule.glob).match, fitting))
            if note("transpose", str(rule), is_used):
                own._rules.append(rule)
        return own

    def for_tensors(
        self, tensors: Mapping[str, Tensor], file: str
    ) -> Callable[[Tensor], Tensor] | None:
        """What to make of each tensor, or None if there is nothing to do."""
        if not (self._rules or self.densify):
            return None
        return partial(self._apply, self._axes_by_tensor(tensors, file))

    def _axes_by_tensor(self, tensors: Mapping[str, Tensor], file: str) -> dict[int, Shape]:
        patterns = Patterns("transpose", [rule.glob for rule in self._rules])
        globs = {name: patterns.matching(name) for name in tensors}
        chosen: dict[int, Shape] = {}
        reversed_whole: set[int] = set()
        for rule in self._rules:
            matched = [
                tensor
                for name, tensor in tensors.items()
                if rule.glob in globs[name] and (rule.axes is None or len(rule.axes) == tensor.ndim)
            ]
            if not matched and any(rule.glob in found for found in globs.values()):
                problem = f"none of the tensors that it names has {len(rule.axes or ())} axes"
                rule_text = f"{option('transpose')} {quoted(str(rule))}"
                raise UsageError(f"{rule_text} matches nothing: {problem}", file=file)
            if not matched:
                raise matches_nothing("transpose", str(rule), tensors, file)
            for tensor in matched:
                if id(tensor) not in chosen and rule.axes is None and tensor.ndim > 2:
                    reversed_whole.add(id(tensor))
                chosen.setdefault(id(tensor), rule.axes or tuple(range(tensor.ndim))[::-1])
        for name, tensor in tensors.items():
            if id(tensor) in chosen and not globs[name]:
                problem = f"is the same object as a tensor that {option('transpose')} matches"
                raise UsageError(
                    f"{quoted(name)} {problem}; match both, or do not keep objects", file=file
                )
        if many_axes := [name for name, tensor in tensors.items() if id(tensor) in reversed_whole]:
            warn(
                f"{file}: {option('transpose')} reverses all the axes of {listing(many_axes)}, which "
                "is rarely meant for more than two; give their order, as in GLOB:2,3,1,0 for a "
                "convolution from torch to Flax"
            )
        moved = {number for number, axes in chosen.items() if list(axes) != sorted(axes)}
        self.transposed = [name for name, tensor in tensors.items() if id(tensor) in moved]
        return chosen

    def _apply(self, axes_by_tensor: Mapping[int, Shape], tensor: Tensor) -> Tensor:
        axes = axes_by_tensor.get(id(tensor))
        if tensor.layout in ("jagged", "nested") and any(
            id(part) in axes_by_tensor for part in tensor
        ):
            problem = (
                f"the parts of a {tensor.layout} tensor cannot be transposed while it stays one"
            )
            raise tensor._blame(UnsupportedError(problem))
        if self.densify:
            blaming(tensor, tensor._validate, Reader())  # so that a dry run finds bad indices too
            tensor = tensor._dense()
        if axes is None or axes == tuple(range(tensor.ndim)):
            return tensor
        if tensor.layout != "strided" or tensor.dtype.kind in "qp":
            what = tensor.dtype if tensor.layout == "strided" else tensor.layout
            advice = "" if tensor.dtype.kind == "p" else f" without {option('densify', True)}"
            raise tensor._blame(UnsupportedError(f"a {what} tensor cannot be transposed{advice}"))
        return tensor._with_values(lambda values: PermutedTensor(values, axes))


def _transposition(rule: str | tuple[str, Shape | None]) -> _Transposition:
    if not isinstance(rule, str):
        glob, axes = named_pair(rule, "transpose", "GLOB:AXES")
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
