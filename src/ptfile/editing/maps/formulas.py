"""The steps of a map that calculate. Their results are unrounded: float32, or float64.

The order of the operations is that of torch's exporter to ONNX, so that the bits are the same.
"""

from __future__ import annotations

import operator
from math import prod

from ptfile import lazy
from ptfile.editing.maps.document import Step
from ptfile.errors import UsageError
from ptfile.tensors.base import Array, Shape, Tensor
from ptfile.tensors.elementwise import Elementwise, Norms
from ptfile.text import counted


def scale(step: Step, tensors: list[Tensor]) -> list[Tensor]:
    return [Elementwise(operator.mul, [tensor], step.value) for tensor in tensors]


def offset(step: Step, tensors: list[Tensor]) -> list[Tensor]:
    return [Elementwise(operator.add, [tensor], step.value) for tensor in tensors]


def exponentiate(_: Step, tensors: list[Tensor]) -> list[Tensor]:
    import numpy as np

    return [Elementwise(np.exp, [tensor]) for tensor in tensors]


def add_up(_: Step, tensors: list[Tensor]) -> list[Tensor]:
    return [lazy.weighted_sum(tensors, [1] * len(tensors))]


def fold_weight(step: Step, tensors: list[Tensor]) -> list[Tensor]:
    """Fold a BatchNorm into the weight of the layer before it."""
    if len(tensors) not in (2, 3):
        wanted = "the layer's weight, the norm's weight if it has one, and the variance"
        raise _wrong_count(wanted, tensors)
    weight, *norm = tensors
    shape = _find_channel_shape(weight, step.axis)
    factors = [_spread(tensor, shape, weight) for tensor in norm]
    return [Elementwise(_scale_channels, [weight, *factors], step.value)]


def fold_bias(step: Step, tensors: list[Tensor]) -> list[Tensor]:
    """Fold a BatchNorm into the bias of the layer before it, which need not have had one."""
    if len(tensors) not in (2, 3, 4, 5):
        wanted = (
            "the layer's bias if it has one, the norm's weight and bias if it has them, "
            "the mean and the variance"
        )
        raise _wrong_count(wanted, tensors)
    first = tensors[0]
    terms = [_spread(tensor, first.shape, first) for tensor in tensors]
    has_bias = len(terms) % 2
    *affine, mean, variance = terms[has_bias:]
    centred = lazy.weighted_sum([*terms[:has_bias], mean], [1] * has_bias + [-1])
    scaled = Elementwise(_scale_channels, [centred, *affine[:1], variance], step.value)
    return add_up(step, [scaled, affine[1]]) if affine else [scaled]


def remove_weight_norm(step: Step, tensors: list[Tensor]) -> list[Tensor]:
    """Make the weight that torch's `weight_norm` stores as a magnitude g and a direction v."""
    if len(tensors) != 2:
        raise _wrong_count("g and v", tensors)
    g, v = tensors
    # As in torch, -1 is no axis: like None, it means one norm of the whole tensor.
    shape = (1,) * v.ndim if step.value in (None, -1) else _find_channel_shape(v, step.value)
    return [Elementwise(_rescale, [v, _spread(g, shape, v), Norms(v, shape)])]


def _scale_channels(values: Array, *norm: Array) -> Array:
    import numpy as np

    *weight, variance, eps = norm
    scaled: Array = values * ((weight[0] if weight else 1) / np.sqrt(variance + eps))
    return scaled


def _rescale(v: Array, g: Array, norms: Array) -> Array:
    rescaled: Array = v * (g / norms)
    return rescaled


def _find_channel_shape(tensor: Tensor, axis: int) -> Shape:
    """Return the shape that has a tensor's length on one axis, and 1 on the others."""
    if not -tensor.ndim <= axis < tensor.ndim:
        raise UsageError(f"{tensor!r} has no axis {axis}")
    return tuple(n if at == axis % tensor.ndim else 1 for at, n in enumerate(tensor.shape))


def _spread(channels: Tensor, shape: Shape, over: Tensor) -> Tensor:
    """Give a tensor with a value for each channel the shape in which it is broadcast."""
    is_misplaced = channels.ndim == len(shape) and channels.shape != shape
    if is_misplaced or channels.size != prod(shape):
        raise UsageError(f"{over!r} needs a value for each of {list(shape)}, not {channels!r}")
    return lazy.reshape(channels, shape)


def _wrong_count(wanted: str, tensors: list[Tensor]) -> UsageError:
    return UsageError(f"it takes {wanted}, and was given {counted(len(tensors), 'tensor')}")
