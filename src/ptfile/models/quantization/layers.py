"""Decides which scheme each weight of a model has, and makes its layer or its refusal."""

from __future__ import annotations

import re
from collections.abc import Collection, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ptfile.errors import CorruptError, Error, UnsupportedError
from ptfile.models.quantization.divided import find_divided_layers
from ptfile.models.quantization.found import Layer, make_refused_layer
from ptfile.models.quantization.parts import (
    CACHE_SCALES,
    CODE_TYPES,
    FP8,
    IDLE_SCALES,
    PACKED_NAMES,
    Parts,
    group_parts,
    split_name,
)
from ptfile.models.quantization.schemes import ALIASES, SCHEMES, comfyui, fp8
from ptfile.models.quantization.schemes.base import Scheme, refuse_set, require_known
from ptfile.models.quantization.settings import Described, list_towers
from ptfile.pickling.machine import MALFORMED
from ptfile.tensors.base import Tensor
from ptfile.tensors.codes import transpose
from ptfile.tensors.dequantized import with_encoding
from ptfile.text import listing, quoted, shorten
from ptfile.trees.quantizers import (
    OPTIMIZER_SCHEME,
    TORCH_SCHEME,
    UNNAMED_SCHEME,
    quantizer_tensors,
)

ROTATION_KEYS = ("transform_config", "rotation", "rotation_config", "hadamard_config")
# transformers' models whose layers of these names are Conv1D, and store [in, out].
CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D_LAYER = re.compile(r"(?<![^.])h\.\d+\.\w+\.(c_attn|q_attn|c_proj|c_fc)$")
_OPTIMIZER_STATE = re.compile(r"\.(max_)?exp_avg(_sq)?$")


class LayerFinder:
    """Finds the layers of the tensors of one file or folder, under their whole names.

    `values` are the entries beside them that are no tensors.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        described: Described,
        metadata: Mapping[str, Any],
        values: Mapping[str, object],
    ) -> None:
        self._values = values
        self._tensors, self._described, self._metadata = tensors, described, metadata
        self.layers: dict[str, Layer] = {}
        self.dropped: list[str] = []
        self.scheme: Scheme | None = None  # of the whole model
        self._fault: Error | None = None
        self._is_rotated = any(map(described.settings.get, ROTATION_KEYS))
        self._towers = list_towers(described.config)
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
        for key in ROTATION_KEYS:
            refuse_set(self._described.settings, key, "its weights are rotated")
        settings = self._metadata if self.method == "torchao" else self._described.settings
        return SCHEMES[self.method](settings)

    def find(self, in_other_shards: Collection[str] = ()) -> None:
        markers = {name for name in self._markers if name.endswith(comfyui.MARKER)}
        for layer in find_divided_layers(self._tensors, in_other_shards, self.scheme, self._name()):
            self.layers[layer.name] = layer
        settled = markers.union(*(layer.parts for layer in self.layers.values()))
        tensors = {name: tensor for name, tensor in self._tensors.items() if name not in settled}
        self.dropped += sorted(markers)
        for parts in group_parts(tensors, self.scheme.signs if self.scheme else ()):
            if self._is_quantized(parts):
                self._add(parts)
        taken = {name for layer in self.layers.values() for name in layer.parts}
        rest = [name for name in tensors if name not in taken]
        # A rotation also changes the weights that have no codes, and a model may have no others.
        if self._fault and self._described.is_model and (self._is_rotated or not self.layers):
            for name in rest:
                self.layers[name] = make_refused_layer([name], tensors, self._name(), self._fault)
        elif self.scheme:
            modules = {split_name(name)[0] for name in self.layers}
            self.dropped += [name for name in rest if self._is_stray_scale(name, modules)]

    def _name(self) -> str:
        return self.method or UNNAMED_SCHEME

    def _is_stray_scale(self, name: str, quantized_modules: Container[str]) -> bool:
        """Tell a scale of the cache or of activations from a model's own parameter of that name."""
        prefix, dot, part = name.rpartition(".")
        if not (self.scheme and self.scheme.scales_activations and part in IDLE_SCALES):
            return False
        if part in CACHE_SCALES:
            has_scheme = self._described.settings.get("kv_cache_scheme")
            return bool(has_scheme) or self._tensors[name].size == 1
        is_scaled = prefix + dot in quantized_modules or self.scheme.scales_dense_layers
        return is_scaled and self._tensors[name].size == 1

    def _is_quantized(self, parts: Parts) -> bool:
        codes = parts.find_codes()
        if codes in PACKED_NAMES or _name_evident_method(parts):
            return True
        if self.scheme and self.scheme.has_sign(parts):
            return True
        if self.method is not None and codes and parts[codes].ndim > 1:
            return True
        typed = any(parts[part].dtype in CODE_TYPES for part in parts.stored)
        if self._fault and self._described.is_model and typed:
            return True
        if not typed or _OPTIMIZER_STATE.search(parts.module[-20:]):
            return False
        # The first two are decoded elsewhere or never. The last goes by names as they are stored.
        ignored = {TORCH_SCHEME, OPTIMIZER_SCHEME, UNNAMED_SCHEME}
        return bool({*quantizer_tensors({p: parts[p] for p in parts.stored}).values()} - ignored)

    def _add(self, parts: Parts) -> None:
        try:
            with _blaming_settings():
                layer = self._decode(parts)
        except Error as error:
            first = parts.find_codes() or parts.choose("weight", *parts.stored)
            names = [
                parts.stored[part]
                for part in dict.fromkeys([first, *parts.stored])
                if part in parts and (part != "bias" or len(parts.stored) == 1)
            ]
            scheme = self.method or _name_evident_method(parts) or UNNAMED_SCHEME
            layer = make_refused_layer(names, self._tensors, scheme, error)
        self.layers[layer.name] = layer

    def _decode(self, parts: Parts) -> Layer:
        if self._fault:
            raise self._fault
        scheme = self.scheme or self._infer_scheme(parts)
        tensor, encoding, dtype = scheme.decode(parts)
        # A longer vector may smooth the inputs, and then the weight has been divided by it.
        sizes = (1, tensor.shape[0]) if tensor.ndim > 2 else (1,)
        idle = [n for p, n in parts.stored.items() if p in IDLE_SCALES and parts[p].size in sizes]
        parts.refuse_unknown(idle)
        # Older bitsandbytes wrote it as text. Any other order is tiled for a GPU.
        order = self._values.get(f"{parts.name}_format", "row")
        require_known("weight_format", order, ["row", 0])
        names = tuple(parts.stored[part] for part in parts.taken)
        if parts.name in self.layers or (parts.name in self._tensors and parts.name not in names):
            raise CorruptError(f"it stands for {quoted(parts.name)}, which the model has already")
        if scheme.transposes_conv1d and self._is_conv1d(parts.module):
            tensor = transpose(tensor)
        self.dropped += idle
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
        if not _CONV1D_LAYER.search(module[-100:]):
            return False
        own = self._towers.get(module.partition(".")[0] + ".")  # such as a `decoder`
        towers = [own] if own and "model_type" in own else self._towers.values()
        return any(tower.get("model_type") in CONV1D_MODELS for tower in towers)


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
