"""Turns a quantized checkpoint into the dense model that it stands for, without reading weights.

Every command that decodes does so here, before it looks at any name. A layer that is not understood
stays as it is stored, and the command refuses it if it comes to use it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ptfile.checkpoint import Checkpoint
from ptfile.dtypes import FLOAT32
from ptfile.errors import Error, UnsupportedError
from ptfile.formats.contract import Contents
from ptfile.models.folders import CONFIG, within
from ptfile.models.quantization import Quantization, find_quantization
from ptfile.tensors.base import Tensor
from ptfile.tensors.rounded import RoundedWeight
from ptfile.text import listing
from ptfile.trees.copying import copied
from ptfile.trees.quantizers import OPTIMIZER_SCHEME, TORCH_SCHEME, quantizer_tensors
from ptfile.trees.walking import Move, rewrite
from ptfile.wording import option


class Decoding(NamedTuple):
    """What decoding does to a checkpoint. The keys of the mappings are stored names."""

    schemes: tuple[str, ...] = ()
    weights: Mapping[str, tuple[str, RoundedWeight]] = {}  # by its codes, with its dense name
    parts: Mapping[str, Tensor] = {}  # that the weights replace
    dropped: Mapping[str, Tensor] = {}  # markers, and scales of activations and caches
    unknown: Mapping[str, Error] = {}  # the parts of the layers that are not understood
    found: tuple[Quantization, ...] = ()  # one for each quantized part of the model

    def require_understood(self, is_wanted: Callable[[str], bool] = lambda _: True) -> None:
        """Refuse a layer that cannot be decoded, if its weight or any of its parts is wanted."""
        for name, error in self.unknown.items():
            if is_wanted(name) or is_wanted(guess_dense_name(name)):
                raise error._again()

    def apply_to(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the dense model's tensors, given the stored ones."""
        return dict(
            self.weights.get(name, (name, tensor))
            for name, tensor in tensors.items()
            if name in self.weights or not (name in self.parts or name in self.dropped)
        )


def guess_dense_name(part: str) -> str:
    """Name the weight that a part of an unknown layer would stand for, as most schemes do."""
    layer = re.split(r"(?<![^.])weight\.", part, maxsplit=1)[0]
    return layer[: layer.rfind(".") + 1] + "weight"


def find_decoding(checkpoint: Checkpoint) -> Decoding:
    """Work out a checkpoint's dense model, and leave the checkpoint as it is."""
    weights: dict[str, tuple[str, RoundedWeight]] = {}
    parts: dict[str, Tensor] = {}
    dropped: dict[str, Tensor] = {}
    unknown: dict[str, Error] = {}
    found = tuple(_find_quantizations(checkpoint))
    for each in found:
        dropped |= {name: checkpoint[name] for name in each.dropped}
        for layer in each.layers.values():
            if layer.error:
                unknown |= dict.fromkeys(layer.parts, layer.error._at(file=checkpoint._file))
                continue
            values, codes = layer.tensor, checkpoint[layer.parts[0]]
            values._name, bits = layer.name, 8 * codes._stored_bytes() / max(values.size, 1)
            dtype = each.dtype or layer.dtype or FLOAT32
            weight = RoundedWeight(values, dtype, values.encoding or layer.scheme, bits)
            weight.metadata_keys = each.metadata_keys
            weights[layer.parts[0]] = layer.name, weight
            parts |= {name: checkpoint[name] for name in layer.parts}
    schemes = [each.scheme for each in found]
    known = {*parts, *dropped, *unknown}
    rest = {name: tensor for name, tensor in checkpoint.items() if name not in known}
    for name, scheme in quantizer_tensors(rest).items():
        if scheme not in (TORCH_SCHEME, OPTIMIZER_SCHEME):
            schemes += [] if found else [scheme]
            unknown[name] = _describe_unknown(name, scheme, checkpoint._file)
    return Decoding(
        tuple(dict.fromkeys(schemes)),
        weights,
        parts,
        dropped,
        unknown,
        found,
    )


def _describe_unknown(name: str, scheme: str, file: str) -> Error:
    return UnsupportedError(
        f"it is quantized ({scheme}), in a layout that cannot be decoded",
        advice=f"use the model as it was before quantizing, or leave it out with {option('exclude')}",
        file=file,
        tensor=name,
    )


def _find_quantizations(checkpoint: Checkpoint) -> Iterator[Quantization]:
    """Find the quantization of a model, or that of each part of a pipeline that was opened whole."""
    parts = dict(_split_parts(checkpoint))
    if not parts and (found := find_quantization(checkpoint)):
        yield found
    for folder, part in parts.items():
        if found := find_quantization(part):
            yield _rename_for_whole(found, folder, part, checkpoint)


def _rename_for_whole(
    found: Quantization, folder: str, part: Checkpoint, whole: Checkpoint
) -> Quantization:
    """Turn a part's names, such as `fc.weight`, into the whole model's, such as `unet/fc.weight`.

    If the whole was opened under a key, its names lack that key, and what lies outside is left out.
    """
    by_tensor = {id(tensor): name for name, tensor in whole.items()}

    def rename(stored: Iterable[str]) -> tuple[str, ...]:
        return tuple(filter(None, (by_tensor.get(id(part[name])) for name in stored)))

    layers = {}
    for layer in found.layers.values():
        for codes in rename(layer.parts[:1]):
            key_prefix = within(folder, layer.parts[0]).removesuffix(codes)
            name = within(folder, layer.name).removeprefix(key_prefix) or codes
            layers[name] = layer._replace(name=name, parts=rename(layer.parts))
    metadata_keys = tuple(within(folder, key) for key in found.metadata_keys)
    return found._replace(layers=layers, dropped=rename(found.dropped), metadata_keys=metadata_keys)


def _split_parts(checkpoint: Checkpoint) -> Iterator[tuple[str, Checkpoint]]:
    """Undo what `WholeModelOpener` has joined, since each part has a config of its own."""
    whole = checkpoint._contents.tree
    if checkpoint.format != "huggingface" or not isinstance(whole, dict):
        return
    trees: dict[str, dict[str, Any]] = {}
    for key, value in whole.items():
        part, _, name = str(key).rpartition("/")
        trees.setdefault(part, {})[name] = value
    root = checkpoint._folder() if any(trees) else None
    if root is None or not any(root.has(within(part, CONFIG)) for part in trees if part):
        return
    for part, tree in trees.items():
        entries = ((key.rpartition("/"), text) for key, text in checkpoint.metadata.items())
        metadata = {name: text for (owner, _, name), text in entries if owner == part}
        contents = Contents(checkpoint.format, tree, metadata)
        own = Checkpoint(contents, checkpoint._opener, checkpoint._file, None, False)
        own._within = root.subfolder(part)
        yield part, own


def decode(checkpoint: Checkpoint, decoding: Decoding | None = None) -> Decoding:
    """Put each decoded weight in the place of its parts, in a checkpoint that the caller owns."""
    if done := checkpoint._decoding:
        assert isinstance(done, Decoding)
        return done
    checkpoint._decoding = decoding = decoding or find_decoding(checkpoint)
    for key in (key for found in decoding.found for key in found.metadata_keys):
        checkpoint.metadata.pop(key, None)
    if decoding.weights or decoding.dropped:
        wanted = decoding.apply_to(checkpoint)
        checkpoint._set_tree(_replace_parts(checkpoint, decoding))
        if misplaced := [name for name in wanted if name not in checkpoint]:
            raise UnsupportedError(
                f"the objects that hold its layers have no place for {listing(misplaced, 3)}",
                advice="convert it to safetensors first",
                file=checkpoint._file,
            )
    return decoding


def _replace_parts(checkpoint: Checkpoint, decoding: Decoding) -> object:
    """Edit the tree twice: to exchange the tensors, and to give them their dense names."""
    weights, tree = decoding.weights, checkpoint.tree
    if isinstance(tree, Tensor):
        return next(iter(decoding.apply_to(checkpoint).values()), tree)

    def exchange(prefix: str, label: str, node: object) -> object:
        if (name := prefix + label) in weights:
            return weights[name][1]
        if not isinstance(node, Tensor) and name.removesuffix("_format") in weights:
            return Move(None)  # the text that older bitsandbytes wrote
        return Move(None) if name in decoding.parts or name in decoding.dropped else node

    def rename(prefix: str, label: str, node: object) -> object:
        name = weights[prefix + label][0] if prefix + label in weights else prefix + label
        return node if name == prefix + label else Move(name.removeprefix(prefix))

    for edit in (exchange, rename):
        tree = rewrite(tree, edit, checkpoint._limits, enter=lambda _path, _node: True)
    return tree


def densify(checkpoint: Checkpoint) -> None:
    """Make every tensor of a checkpoint dense, sparse ones too, or refuse."""
    decode(checkpoint).require_understood()
    if any(tensor._dense() is not tensor for tensor in checkpoint.values()):
        checkpoint._set_tree(copied(checkpoint.tree, lambda tensor: tensor._dense()))
    checkpoint._densify = densify
