"""Says whether a model's config and its weights agree on how it is quantized."""

from __future__ import annotations

from collections.abc import Iterable

from ptfile.checkpoint import Checkpoint
from ptfile.errors import CorruptError, Error
from ptfile.models.consistency import is_model_config
from ptfile.models.quantization.found import Layer
from ptfile.models.quantization.layers import LayerFinder
from ptfile.models.quantization.schemes import SCHEMES, SIGNS
from ptfile.models.quantization.settings import read_settings
from ptfile.sources.reader import Reader
from ptfile.text import quoted
from ptfile.trees.quantizers import may_be_codes


def find_disagreement(checkpoint: Checkpoint) -> str:
    """Describe the first disagreement. A layout that ptfile does not know is none."""
    described = read_settings(checkpoint)
    if checkpoint._has_faults or not is_model_config(described.config):
        return ""
    finder = LayerFinder(checkpoint._tensors, described, checkpoint.metadata, {})
    finder.find()
    layers, scheme = finder.layers.values(), finder.scheme
    if finder.method is None and "auto_map" not in described.config:  # its own code may decode
        for layer in layers:
            if not layer.error or any(part.endswith(SIGNS) for part in layer.parts):
                return f"it names no quantizer, and {quoted(layer.name)} is quantized"
    if not (scheme and scheme.name in SCHEMES and scheme.promises_codes):
        return ""
    named = f"it names the quantizer {quoted(scheme.name)}"
    if not layers and not any(t.ndim > 1 and may_be_codes(t) for t in checkpoint.values()):
        return f"{named}, and the weights are dense"
    contradiction = _find_contradiction(layers)
    return contradiction and f"{named}, and {contradiction}"


def _find_contradiction(layers: Iterable[Layer]) -> str:
    for layer in layers:
        error = layer.error
        try:
            if not error:
                layer.tensor._validate(Reader(check=False))
        except Error as found:
            error = found
        if isinstance(error, CorruptError):
            return f"{quoted(layer.name)} does not fit that: {error._problem}"
    return ""
