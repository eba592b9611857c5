"""The formats that can be templates."""

from __future__ import annotations

from importlib import import_module

from ptfile.checkpoint import Checkpoint
from ptfile.errors import UnsupportedError
from ptfile.losses import Accepted
from ptfile.writing.templates.base import TemplateFormat

# Each with the module of this package that has its `Format`, if it needs hooks.
MODULES = {
    "zip": "",
    "legacy": "",
    "tar": "",
    "torchscript": "",
    "npz": "",
    "msgpack": "",
    "safetensors": "safetensors",
    "huggingface": "safetensors",
    "gguf": "gguf",
    "onnx": "onnx",
    "hdf5": "hdf5",
    "keras": "hdf5",
}


def choose_format(template: Checkpoint, accepted: Accepted) -> TemplateFormat:
    """Give a template its format's hooks, or refuse it."""
    if wrappers := template._contents.wrappers:
        problem = f"the template is wrapped ({', '.join(wrappers)})"
        raise UnsupportedError(problem, advice="unpack it first", file=template._file)
    if template.format not in MODULES:
        problem = f"a template cannot have the format {template.format}"
        raise UnsupportedError(f"{problem}; it can be {', '.join(MODULES)}", file=template._file)
    if not (module := MODULES[template.format]):
        return TemplateFormat(template, accepted)
    chosen: TemplateFormat = import_module(f"{__package__}.{module}").Format(template, accepted)
    return chosen
