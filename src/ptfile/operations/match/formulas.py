"""Lists what an exporter may calculate from several of A's tensors, going by their names and shapes.

The result of each formula is searched for in B like a stored tensor, so it may also be permuted,
sliced or joined. Only values confirm one.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from itertools import combinations, product
from typing import NamedTuple

from ptfile.editing.maps.document import Recipe, Step
from ptfile.editing.maps.templates import NUMBER, literal
from ptfile.operations.match.derivations import AxisSlice, Tensors
from ptfile.operations.match.name_similarity import find_common_prefix, split_words
from ptfile.tensors.base import Shape

USUAL_EPS = (1e-5, 1e-3)  # of torch's BatchNorm, and of Keras's
MOST_LAYERS, REACH = 6, 128  # that are tried for one BatchNorm, out of so many on each side of it
MOST_TERMS = 8  # tensors of which each two are added up
GATES = 4  # of an LSTM
_RECURRENT = re.compile("lstm|rnn|cell|_ih|_hh", re.IGNORECASE)
_FLAX_COLLECTION = re.compile("(?<![^./])(params|batch_stats)[./]")
_TOKEN = re.compile("[A-Za-z]+|[^A-Za-z]+")


class Formula(NamedTuple):
    """A recipe, and the operand that stands for it among names."""

    source: str
    recipe: Recipe


def list_layer_formulas(tensors: Tensors, unused: Tensors) -> Iterator[Formula]:
    """Yield the formulas that the names of A's layers call for."""
    yield from _list_weight_norms(tensors)
    yield from _list_folds(tensors, unused)
    for name in unused:
        is_logarithm = "log" in name.lower() and "log" in split_words(_split_name(name)[1])
        if is_logarithm or name.endswith("logit_scale"):
            yield Formula(name, _combine([name], Step("exp", True)))


def list_sums(unused: Tensors) -> list[Formula]:
    """List the likely sums, of which there are several for each tensor."""
    pairs = list(_list_pairs(unused))
    return [*pairs, *_list_forget_biases(unused, pairs)]


def list_parts(fused: Formula, shape: Shape) -> Iterator[Formula]:
    """Yield the equal parts of a tensor that may hold several, such as q, k and v."""
    source, recipe = fused
    for axis, count in product({0, len(shape) - 1}, range(2, GATES + 1)):
        length, rest = divmod(shape[axis], count)
        for start in range(0, shape[axis], length) if length > 1 and not rest else ():
            cut = AxisSlice(axis, start, start + length).to_steps(shape)
            yield Formula(source, recipe._replace(steps=recipe.steps + cut))


def _combine(names: Collection[str], step: Step) -> Recipe:
    return Recipe(tuple(map(literal, names)), (step,))


def _split_name(name: str) -> tuple[str, str]:
    """Split a name into its layer and its last step."""
    name = _FLAX_COLLECTION.sub("", name)
    cut = max(map(name.rfind, "./")) + 1
    return name[:cut], name[cut:]


def _group_by_layer(names: Iterable[str]) -> dict[str, list[str]]:
    layers: dict[str, list[str]] = {}
    for name in names:
        layers.setdefault(_split_name(name)[0], []).append(name)
    return layers


def _list_weight_norms(tensors: Tensors) -> Iterator[Formula]:
    """Yield the weight of each g and v, under the names of torch's old and new weight norm."""
    for name, v in tensors.items():
        for own, other in (("_v", "_g"), (".v", ".g"), (".original1", ".original0")):
            magnitude = name.removesuffix(own) + other
            if name.endswith(own) and (g := tensors.get(magnitude)) is not None:
                dims: list[int | None] = [None] if g.size == 1 else []
                dims += [at for at, length in enumerate(v.shape) if length == g.size > 1]
                for dim in dims:
                    if dim is None or g.ndim != v.ndim or g.shape[dim] == g.size:
                        yield Formula(name, _combine((magnitude, name), Step("weight_norm", dim)))


class _BatchNorm(NamedTuple):
    affine: tuple[str, ...]  # its weight and bias, or neither
    mean: str
    variance: str


def _find_batch_norm(names: list[str], tensors: Tensors) -> _BatchNorm | None:
    """Tell the tensors of a BatchNorm from those of one layer, if it is one."""
    roles = {"".join(split_words(_split_name(name)[1])[-1:]): name for name in names}
    if len(names) == 4 and list(roles) == [""]:  # Keras only numbers them
        roles = dict(zip(("weight", "bias", "mean", "var"), sorted(names), strict=True))
    if "mean" not in roles or "var" not in roles:
        return None
    affine = (roles["weight"], roles["bias"]) if {"weight", "bias"} <= set(roles) else ()
    shapes = {tensors[name].shape for name in (*affine, roles["mean"], roles["var"])}
    is_sound = len(shapes) == 1 and len(shapes.pop()) == 1
    return _BatchNorm(affine, roles["mean"], roles["var"]) if is_sound else None


def _list_folds(tensors: Tensors, loose: Tensors) -> Iterator[Formula]:
    """Yield the weight and bias that each BatchNorm makes of the layers nearest to it."""
    layers = _group_by_layer(name for name, tensor in tensors.items() if tensor.ndim == 1)
    found = (_find_batch_norm(names, tensors) for names in layers.values())
    if not (norms := [norm for norm in found if norm and norm.variance in loose]):
        return
    positions = {name: at for at, name in enumerate(tensors)}
    weights = [name for name, tensor in loose.items() if tensor.ndim > 1]
    for norm in norms:
        channels = tensors[norm.mean].size
        middle = bisect_left(weights, positions[norm.mean], key=positions.__getitem__)
        around = weights[max(middle - REACH, 0) : middle + REACH]
        folds = {name: list(_fold_weight(name, tensors, norm)) for name in around}
        distances = {name: _measure_distance(name, norm.mean) for name in folds if folds[name]}
        terms = (*norm.affine, norm.mean, norm.variance)
        step = Step("fold_bias", USUAL_EPS[0])
        yield Formula(terms[len(norm.affine) // 2], _combine(terms, step))
        for scale in norm.affine[:1]:  # of a BatchNorm that becomes a factor and an offset
            yield Formula(
                scale, _combine((scale, norm.variance), Step("fold_weight", USUAL_EPS[0]))
            )
        for weight in sorted(distances, key=distances.__getitem__)[:MOST_LAYERS]:
            yield from (Formula(weight, recipe) for recipe in folds[weight])
            for bias in layers.get(_split_name(weight)[0], [])[:MOST_TERMS]:
                if tensors[bias].shape == (channels,) and bias not in terms:
                    yield Formula(bias, _combine((bias, *terms), step))


def _measure_distance(name: str, other: str) -> tuple[int, int]:
    """Say how far apart two layers are: by the modules that hold both, and then by their numbers."""
    layers = [_split_name(each)[0] for each in (name, other)]
    shared = find_common_prefix([re.split("[./]", layer) for layer in layers])
    numbers = ([int(number[:9]) for number in NUMBER.findall(layer)] for layer in layers)
    return -len(shared), sum(abs(a - b) for a, b in zip(*numbers, strict=False))


def _fold_weight(name: str, tensors: Tensors, norm: _BatchNorm) -> Iterator[Recipe]:
    """Yield a fold for each place where a weight may have its output channels."""
    shape, channels = tensors[name].shape, tensors[norm.mean].size
    factors = (*norm.affine[:1], norm.variance)
    for axis in dict.fromkeys((0, 1, len(shape) - 1)):
        if shape[axis] == channels:
            yield _combine((name, *factors), Step("fold_weight", USUAL_EPS[0], axis))
    # A transposed convolution is (in, out / groups, ...), and each group has rows of its own.
    groups, rest = divmod(channels, shape[1] or 1)
    is_depthwise = shape[:2] == (channels, 1)
    if len(shape) > 2 and groups > 1 and not (rest or shape[0] % groups or is_depthwise):
        rows, swap = shape[0] // groups, Step("permute", (0, 2, 1, 3))
        apart = Step("reshape", (groups, rows, shape[1], -1))
        by_channel = Recipe((literal(name),), (apart, swap, Step("reshape", (channels, -1))))
        back = (Step("reshape", (groups, shape[1], rows, -1)), swap, Step("reshape", shape))
        fold = Step("fold_weight", USUAL_EPS[0])
        yield Recipe((by_channel, *map(literal, factors)), (fold, *back))


def _list_pairs(tensors: Tensors) -> Iterator[Formula]:
    """Yield the sums of two tensors that have a rare shape, or names that differ in one word."""
    groups: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        tokens = _TOKEN.findall(name[-200:])
        blanked = [
            (*tokens[:at], "", *tokens[at + 1 :]) for at, t in enumerate(tokens) if t.isalpha()
        ]
        for key in (None, *blanked):
            groups.setdefault((tensor.shape, key), []).append(name)
    few = (names for names in groups.values() if len(names) <= MOST_TERMS)
    for pair in dict.fromkeys(pair for names in few for pair in combinations(names, 2)):
        yield Formula(pair[0], _combine(pair, Step("sum", True)))


def _list_forget_biases(tensors: Tensors, sums: list[Formula]) -> Iterator[Formula]:
    """Yield each bias of an LSTM with one gate raised or lowered by 1, which some cells add later."""
    stored = (Formula(name, Recipe((literal(name),))) for name in tensors)
    shapes = ((each, tensors[each.source].shape) for each in (*stored, *sums))
    biases = [each for each, shape in shapes if len(shape) == 1 and shape[0] % GATES == 0]
    if len(biases) > MOST_TERMS:
        biases = [each for each in biases if _RECURRENT.search(each.source)]
    for (source, recipe), moved, amount in product(biases, range(GATES), (1, -1)):
        length, gates = tensors[source].size // GATES, []
        for gate in range(GATES):
            steps = [*recipe.steps, Step("slice", f"{gate * length}:{(gate + 1) * length}")]
            steps.append(Step("offset", amount if gate == moved else 0))
            gates.append(recipe._replace(steps=tuple(steps)))
        yield Formula(source, Recipe(tuple(gates), (Step("concat", 0),)))
