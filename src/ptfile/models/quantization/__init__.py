"""Finds the weights that a quantized model's stored tensors stand for.

`settings` reads the config, `parts` sorts the tensors by weight, and `layers` gives each weight to
one of the `schemes`. A graph names the parts itself, so `onnx` stands apart.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

from ptfile import collector
from ptfile.checkpoint import Checkpoint
from ptfile.dtypes import DType
from ptfile.errors import Error
from ptfile.models.config import dtype_in
from ptfile.models.quantization.found import Layer, Quantization
from ptfile.models.quantization.layers import LayerFinder
from ptfile.models.quantization.onnx import find_onnx_layers
from ptfile.models.quantization.parts import LONGEST_NOTE
from ptfile.models.quantization.schemes import comfyui, torchao
from ptfile.models.quantization.schemes.base import parse_dtype
from ptfile.models.quantization.schemes.bitsandbytes import STATES
from ptfile.models.quantization.settings import read_settings
from ptfile.models.shards import list_names_in_other_shards
from ptfile.sources import jobs
from ptfile.tensors.adapters import as_tensor
from ptfile.tensors.base import Tensor
from ptfile.trees.names import ROOT_NAME, Names, plain_values

__all__ = ["Layer", "Quantization", "find_quantization"]

# The parts that are read to find a layer.
NOTES = (*STATES, "weight_format", "weight_shape", comfyui.NOTE)


def find_quantization(checkpoint: Checkpoint) -> Quantization | None:
    """Find a checkpoint's quantized layers. It is None if there is nothing to decode or to drop.

    It reads the config and the quantizer's side files itself, and tensors that hold settings. Of
    the weights it reads only the edges of those that ComfyUI may have padded.
    It looks at the whole file even under a key. It raises nothing for what it does not understand: such a layer carries
    its error. A fault of the whole model, such as an unknown `quant_method`, is every layer's.
    The checkpoint is not changed, and nothing is kept between calls.

    torch's own quantized dtypes and GGUF's blocks are not its concern, since `Tensor._dense` and
    `Tensor.encoding` cover them. Nor is the state of an 8-bit optimizer.
    """
    if checkpoint.format == "gguf":
        return None
    with collector.Paused():
        names, localize = _look_past_key(checkpoint)
        if checkpoint.format == "onnx":
            layers, dropped = find_onnx_layers(checkpoint._contents.quantizing_nodes, names.tensors)
            found = Quantization("", layers, tuple(dropped)) if layers else None
        else:
            found = _find_by_config(checkpoint, names)
        return found and _finish(found, checkpoint, localize)


def _find_by_config(checkpoint: Checkpoint, names: Names) -> Quantization | None:
    described, metadata, tensors = read_settings(checkpoint), checkpoint.metadata, names.tensors
    may_have_texts = any(name.endswith("SCB") for name in tensors)
    values = dict(plain_values(names.root, names.survey)) if may_have_texts else {}
    finder = LayerFinder(tensors | _fetch_notes(tensors), described, metadata, values)
    finder.find(list_names_in_other_shards(checkpoint))
    is_described = finder.scheme is not None and described.is_model
    if not (finder.layers or finder.dropped or is_described):
        return None
    config, text = described.config, described.config.get("text_config")
    dtype = dtype_in(config) or dtype_in(text if isinstance(text, dict) else {})
    keys = [*torchao.list_metadata_keys(metadata), *metadata.keys() & {comfyui.METADATA_KEY}]
    parts = {*finder.dropped, *(part for layer in finder.layers.values() for part in layer.parts)}
    usual = _find_main_dtype(tensor for name, tensor in tensors.items() if name not in parts)
    return Quantization(
        finder.method or "",
        {name: layer._replace(dtype=layer.dtype or usual) for name, layer in finder.layers.items()},
        tuple(finder.dropped),
        parse_dtype(dtype),
        described.config_keys,
        tuple(keys),
    )


def _fetch_notes(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Fetch side by side the remote tensors that hold settings, since each takes a request."""
    fetched: dict[str, Tensor] = {}

    def fetch(name: str) -> None:
        with suppress(Error):  # its layer reads it again, and is refused
            fetched[name] = as_tensor(tensors[name].numpy())

    notes = (n for n, t in tensors.items() if n.endswith(NOTES) and t.size <= LONGEST_NOTE)
    remote = [n for n in notes if (record := tensors[n].storage) and record.source.remote]
    jobs.run((jobs.Job(0, partial(fetch, n), alone=True) for n in remote), jobs.REMOTE_THREADS)
    return fetched


def _find_main_dtype(tensors: Iterable[Tensor]) -> DType | None:
    """Find the type that most values have, of those that a model can be built in."""
    sizes = Counter[DType]()
    for tensor in tensors:
        sizes[tensor.dtype] += tensor.size
    return max(filter(parse_dtype, sizes), key=sizes.__getitem__, default=None)


def _look_past_key(checkpoint: Checkpoint) -> tuple[Names, Callable[[str], str]]:
    """Name all tensors of the file, since a key may hide a layer's scales or a quantizer's marker.

    The function that comes with them turns a name in the file into the name under the key: with
    the key `model`, `model.fc.weight` into `fc.weight`, and `ema.fc.weight` into an empty name.
    """
    own, tree = checkpoint._name_tensors(), checkpoint._contents.tree
    if checkpoint.tree is tree or not own.tensors:
        return own, str
    whole = Names(tree, checkpoint._limits, all_tensors=checkpoint._all_tensors)
    # The two names of any one tensor show what the key takes off. A tied one has several.
    short_name, tensor = next(iter(own.tensors.items()))
    candidates = [name for name, each in whole.tensors.items() if each is tensor]
    key = checkpoint._key
    dotted_key = ".".join(map(str, key)) if isinstance(key, tuple | list) else str(key)
    long_name = min(candidates, key=lambda name: not name.startswith(dotted_key), default="")
    if long_name and isinstance(checkpoint.tree, Tensor):
        return whole, lambda name: ROOT_NAME if name == long_name else ""
    if not long_name.endswith(
        short_name
    ):  # the key leads into bytes, which are a file of their own
        return own, str
    prefix = long_name.removesuffix(short_name)
    return whole, lambda name: name.removeprefix(prefix) if name.startswith(prefix) else ""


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
        if layer.error and not layer.error._file:  # else the fault is in a config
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
