"""What a loose file seems to be, without opening it: by its name, and by its first bytes."""

from __future__ import annotations

import re
from typing import Literal

from ptfile.errors import Error
from ptfile.formats import table
from ptfile.formats.contract import HEAD, Format, ReaderContext
from ptfile.sources import compression
from ptfile.sources.base import Source
from ptfile.sources.folders import Folder
from ptfile.sources.records import Record

LOOK_INTO = 1 << 20
_ARRAY_SIGNS = (b"_rebuild_", b"_reconstruct", b"_frombuffer", b"joblib", b"Storage")
_TORCH_SIGNS = (b"data.pkl", b"_rebuild_tensor")
_PICKLE = r"\.(pkl|pickle|joblib|dill)(\.(gz|bz2|xz|zst|lz4|z))?$"
# Besides those that are read.
_FOREIGN = (
    ".tflite", ".ggml", ".onnx_data", ".onnx.data", ".ot", ".pte", ".mlmodel", ".pdparams",
    "saved_model.pb", *table.FOREIGN_SUFFIXES,
)  # fmt: skip
_FLAX_STEP = r"checkpoint_[0-9]+"
# What transformers and accelerate save beside a model. Random states are arrays, but no weights.
_SETTINGS = r"training_args\.bin|scheduler\.(pt|bin)|scaler\.pt"
_RANDOM_STATE = r"rng_state(_[0-9]+)?\.pth|random_states_[0-9]+\.pkl"


def by_name(name: str) -> Literal["weights", "bin", "pickle", "foreign", "other"]:
    """Many programs use .bin, so it promises nothing. "foreign" are other frameworks'."""
    leaf = _leaf(name)
    if leaf.startswith("._"):  # macOS names it after another file
        return "other"
    if leaf.endswith(table.SUFFIXES):
        return "bin" if ".bin" in leaf[-8:] and leaf not in table.MODEL_FILES else "weights"
    if re.search(_PICKLE, leaf):
        return "pickle"
    return "foreign" if leaf.endswith(_FOREIGN) else "other"


def _leaf(name: str) -> str:
    return name.rpartition("/")[2].lower()


def format_inside(record: Record) -> Format | None:
    source = record.as_source()
    head = source.peek(0, HEAD)
    format, codec = table.identify(head), compression.codec_of(head)
    if codec and format and format.role == "wrapper":
        return table.identify(compression.compressed_head(source, codec, HEAD))
    return format


def foreign_by_name(name: str) -> Format | None:
    leaf = re.sub(_FLAX_STEP + "$", ".msgpack", _leaf(name))
    rows = (row for row in table.FOREIGN.values() if leaf.endswith(row.suffixes))
    return None if leaf.startswith("._") else next(rows, None)


def foreign_inside(
    record: Record, found: Format | None, name: str, opening: ReaderContext
) -> Format | None:
    """Another framework's format.

    `found` is `format_inside`. Where that tells nothing, the name says which content to test for.
    """
    named = foreign_by_name(name)
    if named and found is None and named.recognises:
        found = named if table.module_of(named).recognise(record.as_source(), opening) else None
    elif named and found and found.name == "zip archive" and named.markers and not named.magic:
        found = named
    return found if found and found.is_foreign else None


def could_be_pickle(format: Format | None) -> bool:
    """Whatever it is read as. A length, or the G of GGUF, may be a pickle's first opcode."""
    return format is None or format.name == "safetensors" or format.is_foreign


def could_hold_code(source: Source, opening: ReaderContext) -> bool:
    """For a file with no magic, however it is named: its framework's loader ignores the name."""
    rows = (row for row in table.FOREIGN.values() if row.holds_code)
    return any(table.module_of(row).recognise(source, opening) for row in rows)


def weights_in(folder: Folder | None, name: str) -> Literal["some", "unseen", "none"]:
    """By the name alone where there is no `folder`, or where a look costs a request or fails."""
    leaf, named = _leaf(name), by_name(name)
    if re.fullmatch(_RANDOM_STATE, leaf):
        return "none"
    try:
        if folder and (record := folder.record(name)) and not record.source.remote:
            if format := format_inside(record):
                return _weights_seen(record, format)
            return "some" if named in ("weights", "foreign") else "none"
    except (Error, OSError):
        pass
    if re.fullmatch(_SETTINGS, leaf) or leaf.startswith("._"):
        return "none"
    return "none" if named == "other" and not leaf.endswith(".npy") else "some"


def _weights_seen(record: Record, format: Format) -> Literal["some", "unseen", "none"]:
    if format.name not in ("pickle", "legacy", "zip archive"):
        return "some"
    start = record.as_source().peek(0, LOOK_INTO)
    if has_arrays(start):
        return "some"
    if format.name == "zip archive":
        is_legible = start[8:10] == b"\0\0" and b"/data.pkl" in start[:1024]  # a stored save
    else:
        is_legible = table.identify(start[:HEAD]) == format  # not compressed
    return "none" if is_legible and record.nbytes <= LOOK_INTO else "unseen"


def has_arrays(start: bytes) -> bool:
    return any(sign in start for sign in _ARRAY_SIGNS)


def holds_tensors(start: bytes) -> bool:
    """Whether a file that begins so is surely a checkpoint, and not just any archive or pickle."""
    format = table.identify(start[:HEAD])
    if format is None or format.is_foreign:
        return False
    return format.role == "weights" or any(sign in start for sign in _TORCH_SIGNS)
