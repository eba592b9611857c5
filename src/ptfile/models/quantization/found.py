"""What `find_quantization` says of a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ptfile.dtypes import FLOAT32, DType
from ptfile.errors import Error
from ptfile.tensors.base import Tensor, Unreadable


class Layer(NamedTuple):
    """One quantized weight.

    If it is not understood, it has an `error`, which reading `tensor` raises too. Its name and
    shape are then those of its stored codes.
    """

    name: str  # in the dense model; it may be the name of its codes
    tensor: Tensor  # lazy and float32
    parts: tuple[str, ...]  # the stored names that it replaces, its codes first
    dtype: DType | None  # before quantizing, as far as the layer or the other weights tell
    scheme: str
    error: Error | None = None


def make_refused_layer(
    parts: Sequence[str], tensors: Mapping[str, Tensor], scheme: str, error: Error
) -> Layer:
    """Make the layer of a weight that is not understood. `parts` has its codes first."""
    error = error._again()
    tensor = Unreadable(FLOAT32, tensors[parts[0]].shape, error)
    return Layer(parts[0], tensor, tuple(parts), None, scheme, error)


class Quantization(NamedTuple):
    """The quantized weights of a checkpoint, and what else a dense copy leaves out.

    Names are the checkpoint's own, so under a key they lack it. A stored name that is in no
    layer's `parts` and not in `dropped` is a plain tensor.
    """

    scheme: str  # such as "gptq"; several are joined by ", "
    layers: dict[str, Layer]  # by dense name, in the file's order
    dropped: tuple[str, ...] = ()  # markers, and scales of activations and caches
    dtype: DType | None = None  # the config's, which goes before a layer's own
    config_keys: tuple[str, ...] = ()  # dotted, and all in the config
    metadata_keys: tuple[str, ...] = ()  # all in `Checkpoint.metadata`
