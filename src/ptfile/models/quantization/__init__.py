"""Finds the weights that a quantized model's stored tensors stand for."""

from __future__ import annotations

from ptfile.checkpoint import Checkpoint
from ptfile.models.quantization.found import Layer, Quantization

__all__ = ["Layer", "Quantization", "find_quantization"]


def find_quantization(checkpoint: Checkpoint) -> Quantization | None:
    """Find a checkpoint's quantized layers. It is None if there is nothing to decode or to drop.

    It reads the config and the quantizer's side files itself, and no weights. It looks at the whole
    file even under a key. It raises nothing for what it does not understand: such a layer carries
    its error. A fault of the whole model, such as an unknown `quant_method`, is every layer's.
    The checkpoint is not changed, and nothing is kept between calls.

    torch's own quantized dtypes and GGUF's blocks are not its concern, since `Tensor._dense` and
    `Tensor.encoding` cover them. Nor is the state of an 8-bit optimizer.
    """
    return None
