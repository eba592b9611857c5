"""NumPy's .npz, which is a zip of .npy files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ptfile.dtypes import UINT8, needs_ml_dtypes
from ptfile.errors import CorruptError, Error
from ptfile.formats import npy, sniffing
from ptfile.formats.containers.zip_directory import ZipRecord
from ptfile.formats.contract import HEAD, Choices, Claim, Claims, Contents, ReaderContext
from ptfile.formats.magic import EMPTY_NPZ
from ptfile.sources.folders import Archive, Folder
from ptfile.sources.records import Record, lost_record
from ptfile.tensors.base import Tensor
from ptfile.tensors.strided import StridedTensor
from ptfile.wording import option

if TYPE_CHECKING:
    from ptfile.formats.segments import Segment

LARGEST_EXTRA = 1 << 20  # a member that is no array is read as the file is opened


def claims(folder: Folder, names: list[str], opening: ReaderContext) -> Claims:
    if not isinstance(folder, Archive):
        return []
    others = [record for name, record in folder.records.items() if not name.endswith(".npy")]
    if others and opening.member is not None:
        return []  # the caller takes it for an archive of separate files
    return [Claim("")] if all(_is_extra(record, opening) for record in others) else []


def _is_extra(record: Record, opening: ReaderContext) -> bool:
    """Whether it is a note beside the arrays. Beside a checkpoint, the arrays are the notes."""
    if not isinstance(record, ZipRecord) or sniffing.by_name(record.name) == "weights":
        return False
    try:
        return opening.identify(record.as_source().peek(0, HEAD)) is None
    except Error:
        return False


def read(archive: Archive, opening: ReaderContext) -> Contents:
    arrays, unread = {}, []
    for name, record in archive.records.items():
        if name.startswith("__MACOSX/") or not (name.endswith(".npy") or _is_small(record)):
            unread.append(record)
            continue
        try:
            array = _read_member(name, record, opening)
        except CorruptError as error:
            opening.damaged(record.blame(error))
            lost = lost_record(record.source.name, record.name, record.nbytes, error)
            array = Contents(
                "npy", StridedTensor(lost, UINT8, (lost.nbytes,), (1,)), has_faults=True
            )
        key = name.removesuffix(".npy")
        arrays[name if key in archive.records else key] = array
    tree = {name: array.tree for name, array in arrays.items()}
    large = [record.name for record in unread if not record.name.startswith("__MACOSX/")]
    contents = Contents("npz", tree, side_records=unread, passed_over=large)
    return contents.including(*arrays.values())


def _is_small(record: Record) -> bool:
    return record.nbytes <= LARGEST_EXTRA


def _read_member(name: str, record: Record, opening: ReaderContext) -> Contents:
    if name.endswith(".npy"):
        return npy.read_array(record, opening)
    return Contents("npy", opening.content(record), inline=[record])  # bytes, as in np.load


def segments(tensors: Mapping[str, Tensor], choices: Choices) -> list[Segment]:
    from ptfile.formats.containers.zip_writer import zip_layouts
    from ptfile.formats.segments import cannot_hold

    members: dict[str, list[bytes | Tensor]] = {}
    for name, tensor in tensors.items():
        if needs_ml_dtypes(tensor.dtype) or tensor.dtype.kind in "qp":
            advice = f"use safetensors, or cast with {option('dtype', 'float32')}"
            raise cannot_hold("npz", name, f"the dtype {tensor.dtype}", advice)
        steps = name.replace("\\", "/").split("/")
        is_path = name[:1] in ("/", "\\") or ".." in steps[:-1] or "." in steps[:-1] or "\\" in name
        if is_path or not name.isprintable() or len(name.encode()) > 4000:
            raise cannot_hold("npz", name, "this name", "rename it")
        members[f"{name}.npy"] = [npy.header_of(tensor), tensor]
    return [zip_layouts(members) if members else EMPTY_NPZ]
