"""The formats that can be templates."""

from __future__ import annotations

from importlib import import_module
from typing import Literal

from ptfile.checkpoint import Checkpoint
from ptfile.errors import Error, UnsupportedError
from ptfile.limits import Limits
from ptfile.losses import Accepted
from ptfile.models.dense import find_decoding
from ptfile.opening.inputs import opened
from ptfile.sources.locations import StorageOptions
from ptfile.sources.places import is_stream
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
    "keras": "keras",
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


def find_needed_template(
    location: str, limits: Limits | None, storage_options: StorageOptions
) -> Literal["file", "folder"] | None:
    """Tell what kind of template a checkpoint is, if writing its tensors by name would not make it."""
    if is_stream(location):
        return None
    try:
        with opened(location, limits=limits, storage_options=storage_options) as checkpoint:
            choose_format(checkpoint, Accepted())
            if not checkpoint._is_one_file():
                return "folder"
            is_flat = all(len(path) == 1 for path in checkpoint.paths.values())
            is_plain = checkpoint.format in ("safetensors", "zip", "npz") and is_flat
            return None if is_plain and not find_decoding(checkpoint).weights else "file"
    except (Error, OSError):
        return None
