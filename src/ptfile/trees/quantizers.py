"""Tells which tensors belong to a quantizer: packed data, scales and code books.

Their dtypes are part of the encoding, so a cast would break the model. They are told from the
files alone: by their siblings, by what holds them, and by a model's `quantization_config`. This also
covers the layouts that `models.quantization` cannot decode, and trees that come without a config.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ptfile.tensors.base import Tensor
from ptfile.wording import either

_SCALES = (
    r"(?!(logit|layer)_scale:)(.*[._])?([wxa]?scale[rs]?|scale_(inv|2|max|weight|input)"
    r"|zeros?|zero_points?|shift|biases|codebooks?|lookup_table|a(bs)?max)"
)
# Whole words, and not those of a layer's integer settings, such as `kernel_size` or `data_ids`.
_CODES = (
    r"(?!.*_(size|shape|ids?|idx|index|indices|mask|count):)"
    r"((.*[._/])?q?((weight|kernel)s?([._\d].*)?|data|codes|blocks|trellis|quantized)|W_q)"
)
_FP8_OR_SCALES = rf"(.*:float8\w*|{_SCALES}:\w+)"
_SMALL_INTEGERS = r"(u?int(8|16|32)|float4\w*|bits\w*)"


class Scheme(NamedTuple):
    """The patterns are on "leaf:dtype" of the tensors of one layer."""

    name: str
    signs: tuple[str, ...]  # each is matched by some tensor of the layer
    owns: str


TORCH_SCHEME = "torch's quantization"
OPTIMIZER_SCHEME = "bitsandbytes' optimizer"
UNNAMED_SCHEME = "an unknown quantizer"
SCHEMES = (
    Scheme(TORCH_SCHEME, (r".*:qu?int\w+",), r".*"),
    Scheme(TORCH_SCHEME, (r"scale:float\w+", r"zero_point:int\w+"), r"scale:.*"),
    Scheme("bitsandbytes", (r"[^.]+\.(.*\.)?(absmax|quant_map):.*",), r"(?!bias:).*"),
    Scheme("bitsandbytes", (r"SCB:.*",), r"(SCB|weight):.*"),
    Scheme(OPTIMIZER_SCHEME, (r"qmap\d:.*",), r"(qmap|absmax|max|new_max|state)\d:.*"),
    Scheme("GPTQ or AWQ", (rf"q_?weight:{_SMALL_INTEGERS}",), r"(?!bias:).*"),
    Scheme("Marlin", (r"B(_24)?:int32", r"s(_channel|_group)?:b?float\w+"), r"(?!bias:).*"),
    Scheme("compressed-tensors", (r"weight_packed:.*",), r"(?!bias:).*"),
    Scheme("Keras", (r"vars\.0:(int8|float8\w*)", r"vars\.[1-9]:b?float\w+"), r"vars\..*"),
    # A plain cast to FP8 also casts biases, and the `scale` of a norm.
    Scheme(
        "scaled FP8",
        (rf"(?!(bias|{_SCALES}):).*:float8\w*", rf"{_SCALES}:(?!float8_e[45]).*"),
        _FP8_OR_SCALES,
    ),
    Scheme(
        "scaled integers",
        (rf"{_CODES}:{_SMALL_INTEGERS}", rf"{_SCALES}:.*"),
        rf".*:{_SMALL_INTEGERS}|{_SCALES}:\w+",
    ),
    Scheme(
        UNNAMED_SCHEME,
        (rf"weight:(float8\w*|{_SMALL_INTEGERS})", r"(weight[._]|scale_).*"),
        r"(?!bias:).*",
    ),
)
# In a model that is quantized somewhere, these are a quantizer's wherever they lie.
_STRAY_SCALES = re.compile(
    r"(.*\.)?(([qkv]|kv|input|output|weight)_scale\w*|scaled_fp8|\w*_quantizer\._\w+)"
)
# The steps below which a layer keeps the pieces of one packed parameter.
_PACKED_STEP = re.compile(
    r"\.(weight|vars|_packed_params|_all_weight_values|\w*_quantizer(?=\._))\."
)
_ANY_SIGN = re.compile(
    r"scale|zero|absmax|amax|quant_map|SCB|qmap|q_?weight|weight[._]|_packed|vars\.|codebook|biases"
    r"|B(_24)?(\n|$)"
)
_USUAL_ENDS = (
    ".qweight", "weight_packed", "weight_scale", "scale_weight", "_scale_inv", "proj_scales",
    ".scales", ".absmax", ".SCB",
)  # fmt: skip


def may_be_codes(tensor: Tensor) -> bool:
    """Tell whether a tensor has a type in which quantizers store codes."""
    dtype = tensor.dtype
    return dtype.itemsize == 1 if dtype.kind == "f" else dtype.kind in "iupq" and dtype.itemsize < 8


def looks_quantized(names: Iterable[str]) -> bool:
    """Tell at a glance, which is enough for a hint, whether a model stores codes and scales."""
    return any(name.endswith(_USUAL_ENDS) for name in names)


def advise_decoding(wanted: str, names: Iterable[str]) -> str:
    """Say how to get a weight that a model has only as codes and scales. It is empty for others."""
    layer = wanted.removesuffix("weight")
    if not looks_quantized(name for name in names if name.startswith(layer)):
        return ""
    way = either(python="open it with densify=True", command="decode it with convert --densify")
    return f"the layer is quantized: {way}"


def group_by_layer(
    tensors: Mapping[str, Tensor], most_bytes: int
) -> Iterator[tuple[list[str], int]]:
    """Yield the names with their bytes: together if they are a quantized layer that fits, else alone."""
    parts = quantizer_tensors(tensors)
    layers: dict[str, list[str]] = {}
    for name in parts:
        layers.setdefault(name[: _leaf_start(name, tensors)], []).append(name)
    by_first = {names[0]: names for names in layers.values()}
    for name, tensor in tensors.items():
        if name not in parts:
            yield [name], tensor.nbytes
        elif names := by_first.get(name):
            alone = [([part], tensors[part].nbytes) for part in names]
            total = sum(nbytes for _, nbytes in alone)
            yield from [(names, total)] if total <= most_bytes else alone


def quantizer_tensors(tensors: Mapping[str, Tensor], method: str | None = None) -> dict[str, str]:
    """The scheme of each name that is a quantizer's. `method` is the config's `quant_method`."""
    has_names = _ANY_SIGN.search("\n".join(tensors))
    if not (method or has_names or any(t.dtype.kind == "q" for t in tensors.values())):
        return {}
    found: dict[str, str] = {}
    for layer in _layers(tensors):
        for scheme in _schemes_of(layer, method):
            for name, label in layer.items():
                if re.fullmatch(scheme.owns, label, re.DOTALL):
                    found.setdefault(name, scheme.name)
    if scheme_name := method or next(iter(found.values()), None):
        for name in filter(_STRAY_SCALES.fullmatch, tensors):
            found.setdefault(name, scheme_name)
    return {name: found[name] for name in tensors if name in found}


def _schemes_of(layer: Mapping[str, str], method: str | None) -> Iterator[Scheme]:
    # A config speaks for schemes whose names the table does not know.
    configured = (
        [Scheme(method, (rf".*:(float8\w*|{_SMALL_INTEGERS})",), r"(?!bias:).*")] if method else []
    )
    for scheme in (*SCHEMES, *configured):
        labels = layer.values()
        if all(
            any(re.fullmatch(sign, label, re.DOTALL) for label in labels) for sign in scheme.signs
        ):
            yield scheme


def _layers(tensors: Mapping[str, Tensor]) -> list[dict[str, str]]:
    """For each layer, "leaf:dtype" by name."""
    layers: dict[str, dict[str, str]] = {}
    for name, tensor in tensors.items():
        start = _leaf_start(name, tensors)
        layers.setdefault(name[:start], {})[name] = f"{name[start:][-200:]}:{tensor.dtype}"
    return list(layers.values())


def _leaf_start(name: str, tensors: Mapping[str, Tensor]) -> int:
    """Where a name leaves its layer. A leaf may have steps of its own, as `weight.absmax` has."""
    parent = name.rpartition(".")[0]
    if parent in tensors:
        return parent.rfind(".") + 1
    for step in _PACKED_STEP.finditer("." + name):
        if step[1] != "weight" or name[step.end() - 1 :].startswith(
            ("_", "quant_state", "qdata", "scale")
        ):
            return step.start()
    return name.rfind(".") + 1
