"""PEFT's `target_parameters`: finds the tensors that they adapt, and the update of each.

transformers holds a layer's experts as one stack for each projection. A file has that stack, or a
matrix for each expert. The adapter's keys name the module, and not which of its parameters.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, permutations, takewhile
from typing import NamedTuple

from ptfile import lazy
from ptfile.editing.adapters.adapter import Adapter, Factors
from ptfile.editing.adapters.base import Base
from ptfile.editing.adapters.methods.lora import LowRank
from ptfile.editing.adapters.methods.update import Update
from ptfile.editing.adapters.mismatch import Mismatches
from ptfile.errors import UnsupportedError
from ptfile.tensors.base import Shape, Tensor
from ptfile.text import listing, quoted

MOST_PARAMETERS = 4  # of one module, since every order of them is tried
# What files call the matrices of one expert that make up a stack, in the order of its rows.
_MATRICES = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "gate_proj": (("gate_proj",), ("w1",)),
    "up_proj": (("up_proj",), ("w3",)),
    "down_proj": (("down_proj",), ("w2",)),
}
# Other names of a whole stack, in the block that holds the experts.
_STACKS = {
    "gate_up_proj": ("input_linear.weight", "experts.fc1.weight"),
    "down_proj": ("output_linear.weight", "experts.fc2.weight"),
}
_ORDER = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")  # in each model of transformers
# The models whose experts tell PEFT that they have their inputs first.
INPUTS_FIRST = ("aria", "aria_text", "ergo", "gpt_oss", "openai_privacy_filter")
_TRANSPOSED_ON_LOADING = "qwen3_vl_moe"  # unless it is square
_KNOWS_ORIENTATION = (0, 22)  # an earlier PEFT may take every stack to have its inputs first


class Placed(NamedTuple):
    """An update, and the base's tensor that it belongs to."""

    name: str
    update: Update
    is_transposed: bool


@dataclass(frozen=True)
class Stacked(Update):
    """A low-rank change to each matrix of a stack."""

    experts: Sequence[LowRank]

    @property
    def shape(self) -> Shape:
        return (len(self.experts), *self.experts[0].shape)

    def compute_change(self, is_transposed: bool) -> Tensor:
        return lazy.stack(expert.compute_change(is_transposed) for expert in self.experts)

    def describe(self) -> str:
        return f"{len(self.experts):,} experts of {self.experts[0].describe()}"


class _Stored(NamedTuple):
    """A parameter as the base has it."""

    name: str  # in the loaded model
    shape: Shape  # of the stack, in which a lone matrix is one expert
    whole: str = ""  # the tensor that holds it all
    matrices: Sequence[Sequence[str]] = ()  # or else each expert's tensors


class Experts:
    """Pairs the factors of an adapter's parameters with the tensors of a base."""

    def __init__(self, adapter: Adapter, base: Base, mismatches: Mismatches) -> None:
        self._adapter, self._base, self._mismatches = adapter, base, mismatches

    def place_updates(self) -> Iterator[Placed]:
        for module, factors in self._adapter.parameters.items():
            names = self._adapter.settings.list_parameters(module)
            found = [stored for name in names if (stored := self._find(name))]
            if len(found) < len(factors):
                lacking = [name for name in names if not self._find(name)]
                raise self._mismatches.absent(lacking or names)
            pairs = list(zip(self._choose_order(module, found, factors), factors, strict=True))
            for stored, each in pairs:
                yield from self._place(stored, each, self._is_transposed(stored, each, pairs))

    def _find(self, name: str) -> _Stored | None:
        base = self._base
        block, _, parameter = name.rpartition(".experts.")
        if ".switch_mlp." in name:  # mlx-lm's name for the experts
            block, _, parameter = name.removesuffix(".weight").rpartition(".switch_mlp.")
        for spelling in (name, *(f"{block}.{other}" for other in _STACKS.get(parameter, ()))):
            if (own := base.own_name(spelling)) in base.unfiltered:
                shape = base.unfiltered[own].shape
                return _Stored(name, shape if len(shape) == 3 else (1, *shape), own)
        for parts in _MATRICES.get(parameter, ()):
            experts = (
                [base.own_name(f"{block}.experts.{number}.{part}.weight") for part in parts]
                for number in count()
            )
            if matrices := list(
                takewhile(lambda names: {*names} <= base.unfiltered.keys(), experts)
            ):
                shapes = [base.unfiltered[own].shape for own in matrices[0]]
                shape = (len(matrices), sum(shape[0] for shape in shapes), *shapes[0][1:])
                return _Stored(name, shape, matrices=matrices)
        return None

    def _choose_order(
        self, module: str, found: Sequence[_Stored], factors: Sequence[Factors]
    ) -> Sequence[_Stored]:
        """Find which parameter each pair of factors belongs to, by their shapes."""
        orders = [
            order
            for order in permutations(found[:MOST_PARAMETERS], len(factors))
            if all(map(self._fits, order, factors))
        ]
        if not orders:
            shapes = listing([f"{stored.name} {list(stored.shape)}" for stored in found])
            raise self._mismatches.other_model(f"its factors of that rank do not fit {shapes}")
        if orders[1:] and "model_type" in self._base.config:
            usual = [each for last in _ORDER for each in found if each.name == f"{module}.{last}"]
            orders = [tuple(usual)] if tuple(usual) in orders else orders
        if orders[1:]:
            raise UnsupportedError(
                f"its keys do not name the parameters of {quoted(module)}, and their shapes fit "
                f"{listing([stored.name for stored in found])} in more than one way",
                advice="merge it with PEFT",
            )
        return orders[0]

    def _fits(self, stored: _Stored, factors: Factors) -> bool:
        length = stored.shape[0] * self._adapter.settings.rank_and_scale(stored.name)[0]
        sides = stored.shape[1:]
        return len(sides) == 2 and any(
            (factors.up.shape, factors.down.shape) == ((rows, length), (length, columns))
            for rows, columns in (sides, sides[::-1])
        )

    def _is_transposed(
        self, stored: _Stored, factors: Factors, pairs: Sequence[tuple[_Stored, Factors]]
    ) -> bool:
        """Tell whether the change is transposed: by its shape, or if square, by its neighbour's."""
        base, settings = self._base, self._adapter.settings
        kind, is_matrix = (
            base.config.get("model_type"),
            stored.whole and base.unfiltered[stored.whole].ndim == 2,
        )
        for other, its in [(stored, factors), *([] if kind == _TRANSPOSED_ON_LOADING else pairs)]:
            if other.shape[1] != other.shape[2]:
                return other.shape[1] != len(its.up)
        if is_matrix or settings.is_from_mlx:
            return False
        if kind in INPUTS_FIRST or (kind and settings.peft_version >= _KNOWS_ORIENTATION):
            return kind in INPUTS_FIRST
        raise UnsupportedError(
            f"the experts of {quoted(stored.name)} are square, and the files do not tell whether "
            "PEFT took them to have their inputs or their outputs first",
            advice="merge it with the PEFT that trained it",
        )

    def _place(self, stored: _Stored, factors: Factors, is_transposed: bool) -> Iterator[Placed]:
        rank, scale = self._adapter.settings.rank_and_scale(stored.name)
        number = stored.shape[0]
        # An expert has neighbouring rows of lora_A, but every nth column of lora_B.
        experts = [
            LowRank(down, lazy.slice(factors.up, (..., slice(index, None, number))), scale=scale)
            for index, down in enumerate(lazy.split(factors.down, [rank] * number))
        ]
        if stored.whole:
            is_stack = self._base.unfiltered[stored.whole].ndim == 3
            update = Stacked(experts, scale=scale) if is_stack else experts[0]
            yield Placed(stored.whole, update, is_transposed)
        for names, expert in zip(stored.matrices, experts, strict=False):
            down, up = expert.down, expert.up
            if is_transposed:
                down, up = lazy.permute(up, (1, 0)), lazy.permute(down, (1, 0))
            sizes = [len(self._base.unfiltered[name]) for name in names]
            for name, rows in zip(names, lazy.split(up, sizes), strict=True):
                yield Placed(name, LowRank(down, rows, scale=scale), False)
