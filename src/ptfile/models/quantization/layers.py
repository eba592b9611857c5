"""Decides which scheme each weight of a model has, and makes its layer or its refusal."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ptfile.errors import CorruptError, Error, UnsupportedError
from ptfile.models.quantization.found import Layer, make_refused_layer
from ptfile.models.quantization.parts import (
    ACTIVATION_SCALES,
    CACHE_SCALES,
    CODE_TYPES,
    FP8,
    PACKED_NAMES,
    Parts,
    group_parts,
)
from ptfile.models.quantization.schemes import ALIASES, SCHEMES, comfyui, fp8
from ptfile.models.quantization.schemes.base import Scheme
from ptfile.models.quantization.settings import Described
from ptfile.pickling.machine import MALFORMED
from ptfile.tensors.base import Tensor
from ptfile.tensors.codes import transpose
from ptfile.tensors.dequantized import with_encoding
from ptfile.text import listing, quoted, shorten

UNKNOWN = "an unknown quantizer"
# transformers' models whose layers of these names are Conv1D, and store [in, out].
CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")
_SCALE_LIKE = re.compile(r"scale|zero|absmax|amax|codebook|biases|SCB|^s(_channel|_group)?$")
_OTHER_CODES = re.compile(r"(weight\.)?(_|q|int_)?data|codes|blocks|kernel|trellis|B(_24)?")
_OPTIMIZER_STATE = re.compile(r"\.(max_)?exp_avg(_sq)?$")


class LayerFinder:
    """Finds the layers of the tensors of one file or folder, under their whole names."""

    def __init__(
        self, tensors: Mapping[str, Tensor], described: Described, metadata: Mapping[str, Any]
    ) -> None:
        self._tensors, self._described, self._metadata = tensors, described, metadata
        self.layers: dict[str, Layer] = {}
        self.dropped: list[str] = []
        self.scheme: Scheme | None = None  # of the whole model
        self._fault: Error | None = None
        self._markers = [n for n in tensors if n.endswith((comfyui.MARKER, comfyui.NOTE))]
        method = described.method
        self.method = method and ALIASES.get(method, method)[:100]
        try:
            with _blaming_settings():
                self.scheme = self._choose_scheme()
        except Error as error:
            self._fault = error

    def _choose_scheme(self) -> Scheme | None:
        if self._markers or comfyui.METADATA_KEY in self._metadata:
            self.method = comfyui.ComfyUi.name
            return comfyui.ComfyUi(self._metadata)
        if self.method is None:
            return None
        if self.method not in SCHEMES:
            named = f"is {quoted(self.method)}" if self.method else "is not given"
            raise UnsupportedError(
                f"its quant_method {named}, and ptfile decodes only {listing(list(SCHEMES), 20)}",
                advice="dequantize it with the library that made it",
            )
        settings = self._metadata if self.method == "torchao" else self._described.settings
        return SCHEMES[self.method](settings)

    def find(self) -> None:
        markers = {name for name in self._markers if name.endswith(comfyui.MARKER)}
        tensors = self._tensors
        if markers:
            tensors = {name: tensor for name, tensor in tensors.items() if name not in markers}
        self.dropped += sorted(markers)
        for parts in group_parts(tensors, self.scheme.signs if self.scheme else ()):
            if self._is_quantized(parts):
                self._add(parts)
        if self._fault and self._described.is_model and tensors and not self.layers:
            name = next(iter(tensors))  # a rotated model, for one, may have no codes at all
            self.layers[name] = make_refused_layer([name], tensors, self._name(), self._fault)
        if self.scheme and self.scheme.scales_activations:
            self.dropped += filter(self._is_activation_scale, tensors)

    def _name(self) -> str:
        return self.method or UNKNOWN

    def _is_activation_scale(self, name: str) -> bool:
        """A model may have a parameter of such a name, but hardly one with a single element."""
        part = name.rpartition(".")[2]
        if part in CACHE_SCALES and self._described.settings.get("kv_cache_scheme"):
            return True
        return (part in CACHE_SCALES or part in ACTIVATION_SCALES) and self._tensors[name].size == 1

    def _is_quantized(self, parts: Parts) -> bool:
        codes = parts.find_codes()
        if codes in PACKED_NAMES or _name_evident_method(parts):
            return True
        if self.scheme and any(sign in parts for sign in self.scheme.signs):
            return True
        if self.method is not None and codes and parts[codes].ndim > 1:
            return True
        typed = [part for part in parts.stored if parts[part].dtype in CODE_TYPES]
        if self._fault and self._described.is_model and typed:
            return True
        if _OPTIMIZER_STATE.search(parts.module[-20:]):
            return False
        has_codes = codes or any(map(_OTHER_CODES.fullmatch, typed))
        return bool(has_codes) and any(map(_SCALE_LIKE.search, parts.stored))

    def _add(self, parts: Parts) -> None:
        idle = [p for p in parts.stored if p in ACTIVATION_SCALES or p in CACHE_SCALES]
        try:
            with _blaming_settings():
                layer = self._decode(parts)
            self.dropped += [parts.stored[part] for part in idle]
        except Error as error:
            first = parts.find_codes() or parts.choose("weight", *parts.stored)
            names = [
                parts.stored[part]
                for part in dict.fromkeys([first, *parts.stored])
                if part in parts and (part != "bias" or len(parts.stored) == 1)
            ]
            scheme = self.method or _name_evident_method(parts) or UNKNOWN
            layer = make_refused_layer(names, self._tensors, scheme, error)
        self.layers[layer.name] = layer

    def _decode(self, parts: Parts) -> Layer:
        if self._fault:
            raise self._fault
        scheme = self.scheme or self._infer_scheme(parts)
        tensor, encoding, dtype = scheme.decode(parts)
        parts.refuse_unknown()
        names = tuple(parts.stored[part] for part in parts.taken)
        if parts.name in self.layers or (parts.name in self._tensors and parts.name not in names):
            raise CorruptError(f"it stands for {quoted(parts.name)}, which the model has already")
        if scheme.transposes_conv1d and self._is_conv1d(parts.module):
            tensor = transpose(tensor)
        return Layer(parts.name, with_encoding(tensor, encoding), names, dtype, scheme.name)

    def _infer_scheme(self, parts: Parts) -> Scheme:
        """Choose the scheme of a weight that no config describes."""
        if self._described.error:
            raise self._described.error
        if method := _name_evident_method(parts):
            return SCHEMES[method](self._metadata if method == "torchao" else {})
        raise UnsupportedError(
            f"it is quantized, in the parts {listing(list(parts.stored), 8)}, and no config says how",
            advice="put the model's config.json, with its quantization_config, beside the weights",
        )

    def _is_conv1d(self, module: str) -> bool:
        is_model = self._described.config.get("model_type") in CONV1D_MODELS
        return is_model and module.rpartition(".")[2] in CONV1D_LAYERS


def _name_evident_method(parts: Parts) -> str | None:
    """Name the scheme that a weight's own parts show, for those that can do without a config."""
    if any(sign in parts for sign in SCHEMES["bitsandbytes"].signs):
        return "bitsandbytes"
    if "_weight_qdata" in parts:
        return "torchao"
    if "weight_blocks" in parts and "weight_scales" in parts:
        return "mxfp4"
    is_fp8 = "weight" in parts and parts["weight"].dtype in FP8
    return "fp8" if is_fp8 and parts.choose(*fp8.SCALES) in parts else None


@contextmanager
def _blaming_settings() -> Iterator[None]:
    """Report settings that lack a field, or have one of the wrong type, as damage."""
    try:
        yield
    except Error:
        raise
    except MALFORMED as error:
        detail = f"{type(error).__name__}: {shorten(str(error))}"
        raise CorruptError(f"its quantizer's settings do not describe it ({detail})") from None
