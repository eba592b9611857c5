"""What a target's name says about the format that its user expects."""

from __future__ import annotations

import os

from ptfile.errors import UsageError
from ptfile.formats import table
from ptfile.sources.locations import Location, display_name
from ptfile.wording import option

PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".lz4")
# The formats that a suffix asks for, although it does not choose them.
_MEANT = {".sft": "safetensors", ".st": "safetensors", ".joblib": "pickle"}
# The programs that read these would refuse a torch zip.
_OF_OTHER_FORMATS = (
    *table.FOREIGN_SUFFIXES,
    *(".npy", ".json", ".yaml", ".yml", ".txt", ".csv", ".mat", ".parquet", ".zarr", ".tgz", ".7z"),
    *(".pt2", ".pte", ".ptl", ".nemo", ".pb", ".tflite", ".ggml", ".ort", ".engine", ".pdparams"),
    *(".mlmodel", ".mlpackage"),
)
# These are written only by filling a template.
_OF_TEMPLATES = [s for n in ("gguf", "onnx", "hdf5", "keras") for s in table.BY_NAME[n].suffixes]
_OF_ONE_FILE = (*table.SUFFIXES, *PICKLE_SUFFIXES, ".msgpack", ".zip", ".tar")


def format_for(name: str) -> str:
    """Choose the format of a target for which none was given."""
    for row in table.WRITABLE.values():
        if name.lower().endswith(row.suffixes):
            return row.name
    return "zip"


def check_suffix(target: Location) -> None:
    """Refuse a name that promises another format, for a target that gets torch's zip by default."""
    import difflib

    name = display_name(target)
    suffix = suffix_of(name)
    is_near = difflib.get_close_matches(suffix, [".safetensors"], cutoff=0.8)
    if meant := "safetensors" if is_near else _MEANT.get(suffix):
        advice = f"give {option('format', meant)} if that is meant"
    elif suffix in _OF_TEMPLATES:
        advice = (
            f"to fill a copy of the base model's {suffix} file, convert with "
            f"{option('like', 'TEMPLATE')} and the {option('map')} that `match` learns from the base "
            "and that file"
        )
    elif suffix in _OF_OTHER_FORMATS:
        advice = "name the target .safetensors, .npz, .msgpack or .pt"
    elif suffix in _COMPRESSED and isinstance(target, str | os.PathLike):  # not gzip.open's file
        advice = f"write it without {suffix} and compress it afterwards"
    else:
        return
    raise UsageError(
        f"it would be written as a torch zip, which a reader of {suffix} files refuses",
        advice=f"{advice}, or give {option('format', 'zip')} for a torch checkpoint under this name",
        file=name,
    )


def promises_format(name: str, format: str) -> bool:
    """Whether a file of this name may have a format: its suffix is that one's, or is nobody's."""
    row = table.BY_NAME[format]
    own = table.BY_NAME["zip"].suffixes if row.module.startswith("torch.") else row.suffixes
    suffix = suffix_of(name)
    is_taken = suffix in (*_OF_ONE_FILE, *_OF_OTHER_FORMATS, *_COMPRESSED) and suffix != ".bin"
    return suffix in own or not is_taken


def names_one_file(target: Location) -> bool:
    """Whether a target is plainly no folder: a file object, a device, or a file's name."""
    if not isinstance(target, str | os.PathLike):
        return True
    is_device = os.path.exists(target) and not (os.path.isfile(target) or os.path.isdir(target))
    return is_device or display_name(target).lower().endswith(_OF_ONE_FILE)


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()
