"""What Keras's own loader could run, on the word of a model's config."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ptfile.errors import Error
from ptfile.formats.contract import ReaderContext, parent_of
from ptfile.formats.documents import parse_json
from ptfile.sources.base import Source
from ptfile.sources.folders import Folder
from ptfile.sources.reader import REMOTE_PIECE
from ptfile.sources.records import Record, memory_record
from ptfile.text import shorten

CONFIG = "config.json"
WEIGHT_FILES = ("model.weights.h5", "model.weights.npz", "model.weights.json")
_ATTRIBUTES = (
    "model_config",
    "training_config",
)  # the old whole-model files have these at the root
_PACKAGES = ("keras", "keras_hub", "keras_nlp", "keras_cv", "tf_keras")
# Keras also has functions that fetch files, or turn its safe mode off.
_ARITHMETIC = {
    "activations",
    "constraints",
    "initializers",
    "losses",
    "metrics",
    "ops",
    "regularizers",
}
_LAYERS = {
    "Lambda": "",
    "TFOpLambda": ", which calls TensorFlow by name",
    "SlicingOpLambda": ", which calls TensorFlow by name",
    "TorchModuleWrapper": ", which holds a pickle",
    "TFSMLayer": ", which loads a SavedModel",
}


def configs_for(folder: Folder, names: Iterable[str]) -> Iterator[Record]:
    """Keras builds the model before it looks at the weights, so a .keras needs none to run code."""
    parents = {parent_of(name) for name in names if name.rpartition("/")[2] in WEIGHT_FILES}
    if folder.name.lower().endswith(".keras"):
        parents.add("")
    return filter(None, (folder.record(parent + CONFIG) for parent in sorted(parents)))


def unjudged_code(file: Source) -> list[str]:
    """Without h5py, an attribute's name still shows among the bytes. Keras writes it early."""
    for offset in range(0, 1 if file.remote else file.size, REMOTE_PIECE):
        piece = file.peek(offset, REMOTE_PIECE + max(map(len, _ATTRIBUTES)))
        if any(name.encode() in piece for name in _ATTRIBUTES):
            return ["a Keras config, which cannot be judged without h5py"]
    return []


def code_in_attributes(
    attributes: Mapping[str, Any], file: str, opening: ReaderContext
) -> list[str]:
    found = []
    for name in _ATTRIBUTES:
        if isinstance(text := attributes.get(name), str) and text.lstrip().startswith(("{", "[")):
            data = text.encode("utf-8", "surrogateescape")
            found += code_in(memory_record(data, name, file), opening)
    return found


def code_in(config: Record, opening: ReaderContext) -> list[str]:
    try:
        pending = [parse_json(config, opening)]
    except Error as error:
        opening.damaged(error)
        return []
    found: list[str] = []
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            found += _findings(node)
            pending += reversed(node.values())
        elif isinstance(node, list):
            pending += reversed(node)
    return list(dict.fromkeys(found))


def _findings(node: dict[str, Any]) -> Iterator[str]:
    kind, config, module = node.get("class_name"), node.get("config"), node.get("module")
    if kind == "__lambda__" or "lambda" in (node.get(key) for key in node if key.endswith("_type")):
        yield "a marshalled Python function"
    if node.get("function_type") == "function":  # a Lambda layer's, before Keras 3
        kind, config = "function", node.get("function")
    if not isinstance(kind, str):
        return
    name = {"function": config, "__typespec__": node.get("spec_name")}.get(kind, kind)
    # Where the module has no such name, Keras takes the registered one from it.
    names = [each for each in (name, node.get("registered_name")) if isinstance(each, str)]
    for layer in filter(_LAYERS.__contains__, names):
        label = config.get("name") if isinstance(config, dict) else None
        named = f' "{shorten(label)}"' if isinstance(label, str) else ""
        yield f"the {layer} layer{named}{_LAYERS[layer]}"
    # Without a module, a name can only mean what Keras or its caller has registered.
    if not (isinstance(module, str) and module):
        return
    for each in names:
        is_function = kind == "function" or not each[:1].isupper()
        is_attribute = each is name or each.isidentifier()  # unlike "package>Name"
        if is_attribute and not _is_harmless(module, each, is_function):
            yield f"the {'function' if is_function else 'class'} {shorten(f'{module}.{each}')}"
            return


def _is_harmless(module: str, name: str, is_function: bool) -> bool:
    if module == "builtins":  # up to 3.15, Keras says so of every function, its own included
        return not hasattr(builtins, name)
    package, *inner = module.split(".")
    return package in _PACKAGES and (not is_function or not _ARITHMETIC.isdisjoint(inner))
