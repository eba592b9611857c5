"""What a file seems to be, without opening it: `by_name`, and by its content with `classify`."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import cached_property
from typing import Literal

from ptfile import budget
from ptfile.errors import Error, LimitError
from ptfile.formats import table
from ptfile.formats.contract import HEAD, Format, ReaderContext
from ptfile.formats.open_files import is_lfs_pointer
from ptfile.formats.other_frameworks import CORE_ML_DATA
from ptfile.limits import DEFAULT_LIMITS
from ptfile.pickling.harmful import is_dangerous
from ptfile.pickling.machine import Census, Dialect, Machine
from ptfile.pickling.stream import Stream
from ptfile.sources import compression
from ptfile.sources.base import MemorySource, Source, Window
from ptfile.sources.folders import Folder
from ptfile.sources.records import Record

SHORT_LOOK, LONG_LOOK = 1 << 16, 1 << 20
LONGEST_TRIAL = 128 << 20  # of a file that has no signature, but that torch would try as a pickle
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
# One step of a path. A diffusers pipeline has a folder named scheduler, which is none of these.
_TRAINING_STEP = (
    r"(?is)(optimizer|scheduler|scaler|sampler|rng_state|random_states|custom_checkpoint)([_.-].*)?"
    r"\.(pt|pth|bin|pkl|safetensors)|.*optim_states\.pt|.*-optimizer\.pt"
    r"|trainer_state\.json|training_args\.(bin|json)|latest|\d{7}_adapters\.safetensors"
    r"|((tmp-)?checkpoint-\d+|global_step\d+|optimizer_\d+|runs|lightning_logs)/?"
)


def by_name(name: str) -> Literal["weights", "bin", "pickle", "foreign", "other"]:
    """Tell what a name promises. "foreign" is another framework's; many programs use "bin"."""
    leaf = _leaf(name)
    if leaf.startswith("._"):  # macOS names it after another file
        return "other"
    if leaf.endswith(".bin") and re.search(CORE_ML_DATA, name):
        return "foreign"
    if leaf.endswith(table.SUFFIXES):
        return "bin" if ".bin" in leaf[-8:] and leaf not in table.MODEL_FILES else "weights"
    if re.search(_PICKLE, leaf):
        return "pickle"
    return "foreign" if leaf.endswith(_FOREIGN) else "other"


def is_training_state(name: str) -> bool:
    """Whether a file is, or lies in, what a trainer saves in order to resume."""
    return any(re.fullmatch(_TRAINING_STEP, step) for step in re.findall("[^/]+/?", name))


def is_lost(record: Record, name: str, opening: ReaderContext) -> bool:
    """Whether a file is named as a format that ptfile reads, and has something else in its place.

    Many suffixes serve other programs too, so there only what a failed download leaves counts.
    """
    from ptfile.formats.diagnosis import is_stand_in

    is_foreign = foreign_by_name(name) is not None
    if not (is_foreign or by_name(name) == "bin" or name.endswith((".npy", ".zip", ".tar"))):
        return False
    if _leaf(name).endswith((".onnx", ".gguf", ".keras")):
        return classify(record, name, opening).format is None
    return (is_stand_in if is_foreign else is_lfs_pointer)(record.as_source())


def _leaf(name: str) -> str:
    return name.rpartition("/")[2].lower()


def foreign_by_name(name: str) -> Format | None:
    """Find the other framework's format that files of this name have."""
    leaf = re.sub(_FLAX_STEP + "$", ".msgpack", _leaf(name))
    rows = (row for row in table.FOREIGN.values() if leaf.endswith(row.suffixes))
    return None if leaf.startswith("._") else next(rows, None)


class FileKind:
    """What `classify` says of a file. All but `format` is read only when it is asked for."""

    def __init__(self, source: Source) -> None:
        self._source, self._head = source, source.peek(0, HEAD)
        self.format = table.identify(self._head)  # of the content, if the file is compressed
        self._codec = compression.codec_of(self._head) if self._has_role("wrapper") else None
        if self._codec:
            self.format = table.identify(compression.compressed_head(source, self._codec, HEAD))

    def _has_role(self, role: str) -> bool:
        return self.format is not None and self.format.role == role

    @cached_property
    def content(self) -> Source:
        """The file; of a compressed one, only the start, so that a large table is not unpacked."""
        start = self._codec and compression.compressed_head(self._source, self._codec, SHORT_LOOK)
        return MemorySource(start) if start else self._source

    @property
    def is_foreign(self) -> bool:
        return self.format is not None and self.format.is_foreign

    @property
    def is_checkpoint(self) -> bool:
        """Whether its first bytes leave no doubt. A plain pickle may be anything."""
        return bool(self.format) and not self._has_role("values") and is_checkpoint(self._head)

    @property
    def may_hide_files(self) -> bool:
        """Whether it is an archive, or a damaged stream. zlib's two bytes can be chance."""
        is_damaged = self._codec not in (None, "zlib") and self.content is self._source
        return is_damaged or self._has_role("wrapper")

    @cached_property
    def tensors(self) -> Literal["some", "unseen", "none"]:
        """Whether it has tensors. "unseen" means that its start shows none, but more may follow."""
        if self.format is None:
            return "none"
        if self.format.name not in ("pickle", "legacy", "zip archive") or self.names_arrays():
            return "some"
        is_legible = not self._codec
        if self.format.name == "zip archive":  # a stored torch.save
            start = self._source.peek(0, 1024)
            is_legible = start[8:10] == b"\0\0" and b"/data.pkl" in start
        return "none" if is_legible and self._source.size <= LONG_LOOK else "unseen"

    def names_arrays(self, within: int = LONG_LOOK) -> bool:
        """Whether its first bytes have the name of something that rebuilds an array."""
        start = self._source.peek(0, within)
        return any(sign in start for sign in _ARRAY_SIGNS)

    @cached_property
    def is_pickle(self) -> bool:
        """Whether the file itself could be unpickled, even with no signature or another format's."""
        if self.format and not self.is_foreign:
            return self.format.name == "pickle"
        return _try_unpickling(self.content)


def classify(record: Record, name: str = "", opening: ReaderContext | None = None) -> FileKind:
    """Tell a file's format, whether it has tensors, and whether it could be unpickled.

    Some frameworks' formats have no signature. With `opening`, the one that `name` suggests is tried.
    """
    kind = FileKind(source := record.as_source())
    if opening and (named := foreign_by_name(name)):
        if kind.format is None and named.recognises:
            kind.format = named if table.module_of(named).recognise(source, opening) else None
        elif kind.format is table.BY_NAME["zip archive"] and named.markers and not named.magic:
            kind.format = named
    return kind


def _try_unpickling(source: Source) -> bool:
    """Tell whether unpickling would import anything. Protocols 0 and 1 have no signature."""
    stream = Stream(Window(source, 0, min(source.size, LONGEST_TRIAL)), DEFAULT_LIMITS)
    census = Census()
    try:
        Machine(stream, Dialect(), budget.new_work(DEFAULT_LIMITS), census).load()
    except LimitError:
        return True
    except Error as error:
        if isinstance(error, OSError):
            raise
        # Any text that begins with "c" seems to name a global.
        real = [name for name in census.globals if all(map(str.isidentifier, name.split(".")))]
        return any(map(is_dangerous, real))
    return bool(census.globals)


def could_be_pickle(format: Format | None) -> bool:
    """Whether a file of this format may be a pickle too: a length, or GGUF's G, is an opcode."""
    return format is None or format.name == "safetensors" or format.is_foreign


def could_hold_code(source: Source, opening: ReaderContext) -> bool:
    """Whether a loader that runs code would take this file, however it is named."""
    rows = (row for row in table.FOREIGN.values() if row.holds_code)
    return any(table.module_of(row).recognise(source, opening) for row in rows)


def find_weights(folder: Folder | None, name: str) -> Literal["some", "unseen", "none"]:
    """Tell whether a file has weights.

    The name decides where there is no `folder`, or where a look costs a request or fails.
    """
    leaf, named = _leaf(name), by_name(name)
    if re.fullmatch(_RANDOM_STATE, leaf):
        return "none"
    with suppress(Error, OSError):
        if folder and (record := folder.record(name)) and not record.source.remote:
            kind = classify(record)
            return "some" if not kind.format and named in ("weights", "foreign") else kind.tensors
    if re.fullmatch(_SETTINGS, leaf) or leaf.startswith("._"):
        return "none"
    return "none" if named == "other" and not leaf.endswith(".npy") else "some"


def is_checkpoint(start: bytes) -> bool:
    """Whether a file that begins so is surely a checkpoint, and not just any archive or pickle."""
    format = table.identify(start[:HEAD])
    if format is None or format.is_foreign:
        return False
    return format.role == "weights" or any(sign in start for sign in _TORCH_SIGNS)
