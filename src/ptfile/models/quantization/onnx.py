"""ONNX's quantized weights: the stored tensors that a `DequantizeLinear` node takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ptfile.errors import CorruptError, Error, UnsupportedError
from ptfile.formats.contract import QuantizingNode
from ptfile.models.quantization.found import Layer, make_refused_layer
from ptfile.models.quantization.parts import CODE_TYPES
from ptfile.models.quantization.schemes.base import name_codes, parse_dtype, scale_blocks
from ptfile.tensors.base import Tensor
from ptfile.tensors.dequantized import with_encoding
from ptfile.text import quoted

SCHEME = "onnx"
DEQUANTIZE, QUANTIZE = "DequantizeLinear", "QuantizeLinear"
OUTPUT_TYPES = {1: "float32", 10: "float16", 16: "bfloat16"}


def find_onnx_layers(
    nodes: Sequence[QuantizingNode], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Layer], list[str]]:
    """Find the layers, and the scales and zero points of the activations."""
    by_codes: dict[str, Layer] = {}
    outputs: dict[str, Layer] = {}  # the scales of a node may be the output of an earlier one
    dropped: list[str] = []
    for node in nodes:
        stored = [_resolve(name, node.scope, tensors) for name in node.inputs]
        if node.operator in (DEQUANTIZE, QUANTIZE) and not any(stored[:1]):
            dropped += filter(None, stored)
            continue
        if node.operator in (DEQUANTIZE, QUANTIZE):
            codes = stored[0] if node.operator == DEQUANTIZE else ""
        else:
            matrices = (name for name in stored if name and tensors[name].ndim > 1)
            codes = next((name for name in matrices if tensors[name].dtype in CODE_TYPES), "")
        if not codes:
            continue
        try:
            layer = _decode(node, tensors, outputs)
            # Scales may be quantized once. A longer chain could double the work at each node.
            if all(name for name, wanted in zip(stored, node.inputs, strict=True) if wanted):
                outputs[node.scope + node.output] = layer
            if by_codes.get(codes, layer).tensor._identity() != layer.tensor._identity():
                raise UnsupportedError("several nodes decode it, in different ways")
        except Error as error:
            names = list(dict.fromkeys([codes, *filter(None, stored)]))
            layer = make_refused_layer(names, tensors, SCHEME, error)
        by_codes[codes] = layer
    used = {part for layer in by_codes.values() for part in layer.parts[1:]}
    layers = {layer.name: layer for codes, layer in by_codes.items() if codes not in used}
    return layers, dropped if layers else []


def _resolve(name: str, scope: str, known: Mapping[str, object]) -> str:
    """Find what a node's input names, in the node's own graph or in one around it."""
    while name and scope + name not in known:
        if not scope:
            return ""
        scope = scope[: scope.rfind(".", 0, -1) + 1]
    return name and scope + name


def _decode(
    node: QuantizingNode, tensors: Mapping[str, Tensor], outputs: dict[str, Layer]
) -> Layer:
    if node.operator != DEQUANTIZE:
        problem = f"the operator {quoted(node.operator)} takes it"
        raise UnsupportedError(f"{problem}, and ptfile decodes only what {DEQUANTIZE} takes")
    operands: list[Tensor] = []
    names: list[str] = []
    for wanted in filter(None, node.inputs):
        if name := _resolve(wanted, node.scope, tensors):
            operands.append(tensors[name])
            names.append(name)
        elif name := _resolve(wanted, node.scope, outputs):
            operands.append(outputs[name].tensor)
            names += outputs[name].parts
        else:
            raise UnsupportedError(f"its {quoted(wanted)} is computed by the graph, and not stored")
    if len(operands) not in (2, 3) or not node.inputs[1]:
        raise CorruptError(f"its {DEQUANTIZE} node does not take codes and a scale")
    codes, scale, *zero = operands
    values = scale_blocks(codes, scale, _find_block(node, codes, scale), zero=(*zero, None)[0])
    dtype = parse_dtype(OUTPUT_TYPES.get(node.attributes.get("output_dtype", 0), scale.dtype))
    dense = names[0].removesuffix("_quantized")  # which ONNX Runtime adds
    dense = names[0] if dense in tensors else dense
    values = with_encoding(values, codes.encoding or name_codes(codes))
    return Layer(dense, values, tuple(dict.fromkeys(names)), dtype, SCHEME)


def _find_block(node: QuantizingNode, codes: Tensor, scale: Tensor) -> list[int | None] | None:
    axis, size = node.attributes.get("axis", 1), node.attributes.get("block_size", 0)
    if scale.size == 1 and not size:
        return None
    if not -codes.ndim <= axis < codes.ndim:
        raise CorruptError(f"its axis is {axis}, and its shape is {list(codes.shape)}")
    block: list[int | None] = [1 if size else None] * codes.ndim
    block[axis] = size or 1
    return block
