"""Every format, as a row. Detection, searching, `--format` and suffixes all come from here."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType
from typing import Literal, TypeAlias

from ptfile.formats import magic
from ptfile.formats.contract import Format, FormatCapabilities
from ptfile.formats.layout import Layout
from ptfile.sources.compression import codec_of

_TORCH = FormatCapabilities(
    "pytorch_model.bin", nesting=True, ties=True, layout=("views", "protocol", "device")
)
_RECORDS = r"(data|tensors)/[^/.]*|data\.pkl|version|byteorder|\.data/.*|\.(format|storage)_[a-z]*"
_SCRIPTS = r"(code|extra|constants|bytecode|traced_inputs)/.*|model\.json"
_SCRIPT_PICKLES = r"(constants|attributes|bytecode|traced_inputs|callstack_debug_map)\.pkl"
_DIFFUSION_FILE = "diffusion_pytorch_model.safetensors"
# In the order in which transformers and diffusers look for them.
MODEL_FILES = (
    "model.safetensors",
    "pytorch_model.bin",
    _DIFFUSION_FILE,
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "model.npz",
)
CONFIG, ADAPTER_CONFIG, INDEX = "config.json", "adapter_config.json", ".index.json"
PIPELINE, MODULES = "model_index.json", "modules.json"  # which list a model's parts
# The weights that mlx-lm, OpenCLIP and Mistral find under names of their own, with their configs.
OWN_WEIGHTS = {
    "adapters.safetensors": ADAPTER_CONFIG,
    "open_clip_model.safetensors": "open_clip_config.json",
    "open_clip_pytorch_model.bin": "open_clip_config.json",
    "consolidated.safetensors": "params.json",
}

# Where two rows fit, the earlier wins. safetensors begins with a length, which can look like any
# magic; and each of torch's other archives may also hold a data.pkl.
FORMATS = (
    Format("tar archive", "containers.tar", (".pth.tar", ".nemo"), magic.is_tar, role="wrapper"),
    Format(
        "safetensors",
        "safetensors",
        (".safetensors",),
        magic.is_safetensors,
        holds=FormatCapabilities("model.safetensors", metadata=True),
    ),
    Format("zip archive", "containers.zip", magic=magic.is_zip, recognises=True, role="wrapper"),
    Format("legacy", "torch.legacy", magic=magic.is_legacy, holds=_TORCH),
    Format("npy", "npy", magic=magic.is_npy, role="values"),
    Format(
        "compressed", "containers.compressed", magic=lambda h: bool(codec_of(h)), role="wrapper"
    ),
    Format(
        "pickle",
        "pickles",
        magic=magic.is_pickle,
        holds=FormatCapabilities("model.pkl", nesting=True, ties=True),
        role="values",
    ),
    Format(
        "dcp",
        "sharded.dcp",
        markers=(".metadata", "__*.metadata"),
        defaults=(".metadata",),
        owns=r"(__\d+)?\.metadata|[^/]*\.distcp",
    ),
    Format(
        "pt2",
        "torch.exported",
        (".pt2",),
        markers=("archive_format", "serialized_state_dict.pt"),
        defaults=("archive_format",),
        owns=rf"{_RECORDS}|(data|models|extra)/.*|(archive|serialized)_[^/]*",
    ),
    Format(
        "package",
        "torch.package",
        markers=(".data/extern_modules",),
        defaults=(".data/extern_modules",),
    ),
    Format(
        "torchscript",
        "torch.script",
        markers=("constants.pkl", "model.json"),
        defaults=("constants.pkl",),
        owns=f"{_RECORDS}|{_SCRIPTS}|{_SCRIPT_PICKLES}",
    ),
    Format(
        "zip",
        "torch.saved",
        (".pt", ".pth", ".ckpt", ".bin"),
        markers=("data.pkl",),
        defaults=("data.pkl",),
        owns=_RECORDS,
        holds=_TORCH._replace(layout=Layout._fields),
    ),
    Format("tar", "torch.tar", markers=("pickle",), holds=_TORCH),
    Format("npz", "npz", (".npz",), markers=("*.npy",), holds=FormatCapabilities("model.npz")),
    Format(
        "huggingface",
        "sharded.hub",
        markers=("*.index.json", "*.index.*.json"),
        defaults=tuple(
            name + ending
            for name in MODEL_FILES
            # diffusers looks for its index first, and transformers for its one file.
            for ending in ((INDEX, "") if name == _DIFFUSION_FILE else ("", INDEX))
        ),
        recognises=True,
    ),
    Format(
        "deepspeed",
        "sharded.deepspeed",
        markers=("*zero_pp_rank_*_optim_states.pt",),
        defaults=("latest",),
        owns=r"((bf16_)?zero_pp_rank_\d+_)?mp_rank_\d+_(model|optim)_states\.pt",
    ),
    Format(
        "gguf",
        "foreign.gguf",
        (".gguf",),
        magic.is_gguf,
        markers=("*-of-*.gguf",),
        is_foreign=True,
        joins=True,
    ),
    Format("zt", "foreign.zt", (".zt",), magic.is_zt, markers=("*.zt",), is_foreign=True),
    Format(
        "burnpack",
        "foreign.burnpack",
        (".bpk",),
        lambda head: head.startswith(b"NRUB"),
        is_foreign=True,
    ),
    Format(
        "hdf5",
        "foreign.hdf5",
        magic.HDF5_SUFFIXES,
        lambda head: head.startswith(magic.HDF5_MAGIC),
        recognises=True,  # after a user block
        is_foreign=True,
        holds_code=True,
    ),
    Format(
        "keras",
        "foreign.keras",
        (".keras",),
        markers=("model.weights.h5", "*.weights.json"),
        recognises=True,
        owns=r"model\.weights\.h5|(config|metadata)\.json|assets/.*",
        is_foreign=True,
    ),
    Format("t7", "foreign.t7", (".t7",), recognises=True, is_foreign=True, holds_code=True),
    Format("onnx", "foreign.onnx", (".onnx",), magic.is_onnx, recognises=True, is_foreign=True),
    Format(
        "msgpack",
        "foreign.flax",
        (".msgpack",),
        holds=FormatCapabilities("flax_model.msgpack", nesting=True),
        recognises=True,
        is_foreign=True,
    ),
)
# The rows that have `holds`, for type checkers.
WritableFormat: TypeAlias = Literal[
    "zip", "legacy", "tar", "safetensors", "npz", "pickle", "msgpack"
]

BY_NAME = {format.name: format for format in FORMATS}
WRITABLE = {format.name: format for format in FORMATS if format.holds}
DEFAULT_FILES = tuple(name for format in FORMATS for name in format.defaults)
SUFFIXES = tuple(
    suffix + packing
    for format in FORMATS
    for suffix in format.suffixes
    if not format.is_foreign
    for packing in ("", ".gz", ".bz2", ".xz", ".zst")
)
FOREIGN = {format.name: format for format in FORMATS if format.is_foreign}
FOREIGN_SUFFIXES = tuple(suffix for format in FOREIGN.values() for suffix in format.suffixes)


def module_of(format: Format) -> ModuleType:
    return import_module(f"ptfile.formats.{format.module}")


def with_magic(head: bytes) -> list[Format]:
    return [format for format in FORMATS if format.magic and format.magic(head)]


def identify(head: bytes) -> Format | None:
    """The format that these first bytes belong to. A file's name is never consulted."""
    return next(iter(with_magic(head)), None)
