"""What `torch.save` has written since 1.4: `data.pkl` and its storages, zipped or unzipped."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ptfile.dtypes import swap_unit
from ptfile.formats.contract import Choices, Claim, Claims, Contents, ReaderContext, parent_of
from ptfile.formats.torch.archive import ArchiveDialect, TorchArchive, is_root
from ptfile.sources.folders import Folder
from ptfile.tensors.computed import ByteSwapped

if TYPE_CHECKING:
    from ptfile.formats.segments import Part, Segment

_WRONG_LAYOUT = "torch needs every record under one top folder, with data/ and a version"


def claims(folder: Folder, names: list[str], opening: ReaderContext) -> Claims:
    return [Claim(parent_of(name)) for name in names if is_root(folder, name, opening)]


def read(folder: Folder, opening: ReaderContext) -> Contents:
    archive = TorchArchive(folder, opening)
    # Only the opt-in zip of torch 1.4 has no data/ but tensors/.
    may_be_old = not archive.byte_order and not archive.record("data/0")
    is_old = may_be_old and any(name.startswith("tensors/") for name in archive.names())
    dialect = ArchiveDialect(archive, "tensors/" if is_old else "data/")
    tree = dialect.load_record(archive.require("data.pkl"))
    release = "1.4" if is_old else "2.1 or later" if archive.byte_order else "1.5 to 2.0"
    objection = _WRONG_LAYOUT if is_old or not archive.is_laid_out_for_torch() else ""
    contents = Contents("zip", tree, writer=[f"torch {release}"], torch_objection=objection)
    return archive.add_findings(contents)


def segments(tree: Any, choices: Choices) -> list[Segment]:
    from ptfile.formats.containers.zip_deflated import deflated_segments
    from ptfile.formats.containers.zip_writer import zip_segments

    lay_out = deflated_segments if choices.layout.compress else zip_segments
    return lay_out(records(tree, choices), zip64=choices.layout.zip64)


def records(tree: Any, choices: Choices) -> dict[str, Part]:
    from ptfile.formats.torch.pickler import TorchPickle

    pickled = TorchPickle(tree, "zip", keep=choices.keep, layout=choices.layout)
    storages = pickled.storages
    if choices.layout.byteorder == "big":
        storages = [ByteSwapped(s) if swap_unit(s.dtype) > 1 else s for s in storages]
    # No .format_version: it would promise torch's own framing to the byte.
    return {
        "archive/data.pkl": pickled.data,
        "archive/byteorder": choices.layout.byteorder.encode(),
        **{f"archive/data/{key}": storage for key, storage in enumerate(storages)},
        "archive/version": b"3\n",
    }
