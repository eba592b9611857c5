"""What a target's name says about the format that its user expects."""

from __future__ import annotations

import os

from ptfile.errors import UsageError, warn
from ptfile.formats import table
from ptfile.wording import option

PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib")
# These belong to other formats, but some people do call their torch checkpoints so.
_DOUBTFUL = (
    *(".h5", ".hdf5", ".t7", ".npy", ".json", ".pt2", ".pte", ".pb", ".tflite", ".ggml"),
    *(".gz", ".bz2", ".xz", ".zst", ".sft", ".st"),
)


def format_for(name: str) -> str:
    """The format of a target for which none was given."""
    for row in table.WRITABLE.values():
        if name.lower().endswith(row.suffixes):
            return row.name
    if (suffix := suffix_of(name)) in table.FOREIGN_SUFFIXES and suffix not in _DOUBTFUL:
        raise UsageError(
            f"ptfile does not write {suffix} files; name the target .safetensors, .npz, .msgpack "
            f"or .pt, or give {option('format', 'zip')} for a torch checkpoint under this name",
            file=name,
        )
    return "zip"


def warn_if_misleading(name: str) -> None:
    """For a target that gets torch's zip only because no format was given."""
    import difflib

    suffix = suffix_of(name)
    near = difflib.get_close_matches(suffix, [".safetensors"], cutoff=0.8)
    if near or suffix in _DOUBTFUL:
        meant = f"did you mean {near[0]}? Or" if near else "if that is meant,"
        warn(
            f"{name}: it is written as a torch zip, whatever {suffix} suggests; {meant} say so "
            f"with {option('format', 'zip')}"
        )


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()
