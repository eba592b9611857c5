"""Finds the weights that a quantized model's stored tensors stand for.

`settings` reads the config, `parts` sorts the tensors by weight, and `layers` gives each weight to
one of the `schemes`. A graph names the parts itself, so `onnx` stands apart.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ptfile import collector
from ptfile.checkpoint import Checkpoint
from ptfile.models.config import dtype_in
from ptfile.models.quantization.found import Layer, Quantization
from ptfile.models.quantization.layers import LayerFinder
from ptfile.models.quantization.onnx import find_onnx_layers
from ptfile.models.quantization.schemes import comfyui, torchao
from ptfile.models.quantization.schemes.base import parse_dtype
from ptfile.models.quantization.settings import SIDE_FILES, read_settings
from ptfile.tensors.base import Tensor
from ptfile.trees.names import ROOT_NAME, Names

__all__ = ["Layer", "Quantization", "find_quantization"]


def find_quantization(checkpoint: Checkpoint) -> Quantization | None:
    """Find a checkpoint's quantized layers. It is None if there is nothing to decode or to drop.

    It reads the config and the quantizer's side files itself, and tensors that hold settings. Of
    the weights it reads only the edges of those that ComfyUI may have padded.
    It looks at the whole
    file even under a key. It raises nothing for what it does not understand: such a layer carries
    its error. A fault of the whole model, such as an unknown `quant_method`, is every layer's.
    The checkpoint is not changed, and nothing is kept between calls.

    torch's own quantized dtypes and GGUF's blocks are not its concern, since `Tensor._dense` and
    `Tensor.encoding` cover them. Nor is the state of an 8-bit optimizer.
    """
    if checkpoint.format == "gguf":
        return None
    with collector.Paused():
        tensors, localize = _list_whole_file(checkpoint)
        if checkpoint.format == "onnx":
            layers, dropped = find_onnx_layers(checkpoint._contents.quantizing_nodes, tensors)
            found = Quantization("", layers, tuple(dropped)) if layers else None
        else:
            found = _find_by_config(checkpoint, tensors)
        return found and _finish(found, checkpoint, localize)


def _find_by_config(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> Quantization | None:
    described, metadata = read_settings(checkpoint), checkpoint.metadata
    finder = LayerFinder(tensors, described, metadata)
    finder.find()
    is_described = finder.scheme is not None and described.is_model
    if not (finder.layers or finder.dropped or is_described):
        return None
    config, text = described.config, described.config.get("text_config")
    dtype = dtype_in(config) or dtype_in(text if isinstance(text, dict) else {})
    keys = [*torchao.list_metadata_keys(metadata), *metadata.keys() & {comfyui.METADATA_KEY}]
    return Quantization(
        finder.method or "",
        finder.layers,
        tuple(finder.dropped),
        parse_dtype(dtype),
        described.config_keys,
        tuple(keys),
        tuple(SIDE_FILES),
    )


def _list_whole_file(checkpoint: Checkpoint) -> tuple[Mapping[str, Tensor], Callable[[str], str]]:
    """List all tensors of the file, with a function that gives their names under the key.

    It gives an empty name for what lies outside the key.
    """
    own, tree = checkpoint._tensors, checkpoint._contents.tree
    if checkpoint.tree is tree or not own:
        return own, str
    everything = Names(tree, checkpoint._limits, all_tensors=checkpoint._all_tensors).tensors
    name, tensor = next(iter(own.items()))
    places = [place for place, each in everything.items() if each is tensor]
    key = checkpoint._key
    spelled = ".".join(map(str, key)) if isinstance(key, tuple | list) else str(key)
    place = next((p for p in places if p.startswith(spelled)), places[0] if places else "")
    if place and isinstance(checkpoint.tree, Tensor):
        return everything, lambda whole: ROOT_NAME if whole == place else ""
    if not place.endswith(name):  # the key leads into bytes, which are a file of their own
        return own, str
    prefix = place.removesuffix(name)
    return everything, lambda whole: whole[len(prefix) :] if whole.startswith(prefix) else ""


def _finish(
    found: Quantization, checkpoint: Checkpoint, localize: Callable[[str], str]
) -> Quantization:
    """Give the layers the checkpoint's own names and order, and their errors its file."""
    places = {name: place for place, name in enumerate(checkpoint)} if found.layers else {}
    layers = []
    for layer in found.layers.values():
        parts = tuple(name for name in map(localize, layer.parts) if name in places)
        if localize(layer.parts[0]) not in places:
            continue
        name = layer.tensor._name = localize(layer.name) or parts[0]
        if layer.error:
            layer.error._at(file=checkpoint._file, tensor=name)
        layers.append(layer._replace(name=name, parts=parts))
    layers.sort(key=lambda layer: places[layer.parts[0]])
    used = {part for layer in layers for part in layer.parts}
    dropped = [name for name in map(localize, found.dropped) if name and name not in used]
    schemes = dict.fromkeys(layer.scheme for layer in found.layers.values())
    return found._replace(
        scheme=", ".join(schemes) or found.scheme,
        layers={layer.name: layer for layer in layers},
        dropped=tuple(dict.fromkeys(dropped)),
    )
