"""Zips that other programs wrote, and an npz in the hands of other programs."""

import gzip
import io
import os
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest

import ptfile
from ptfile.formats.containers import zip_writer
from tests.support import STATE, members, put, quiet, signature, streamed, written, zipped

ARRAYS = {**STATE, "empty": np.zeros((0, 2), "f4"), "größe": np.arange(300_000, dtype="f4")}


def unflagged(files, name, method=zipfile.ZIP_STORED):
    """A zip in which `@` in each name stands for these bytes, with no UTF-8 flag."""
    mark = "@" * len(name)
    data = zipped({key.replace("@", mark): value for key, value in files.items()}, method)
    return data.replace(mark.encode(), name)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("encoding", ["cp437", "utf-8"])
def test_a_name_without_the_flag_is_code_page_437_unless_it_is_utf8(encoding, method):
    files = {"@.pt": written(), "other.pt": written({})}
    data = unflagged(files, "modèle".encode(encoding), method)
    assert signature(ptfile.load(data, member="modèle.pt")) == signature(STATE)


@pytest.mark.parametrize(
    "folder", ["modèle".encode("cp437"), "模型".encode(), "模型".encode("gbk")]
)
def test_a_torch_archive_opens_and_is_salvaged_whatever_its_folder_is_called(folder):
    files = {name.replace("archive", "@"): data for name, data in members(written()).items()}
    data = unflagged(files, folder)
    assert ptfile.verify(data).ok
    with quiet():
        ptfile.convert(data[: data.index(b"PK\1\2")], "saved.pt", salvage=True)
    assert signature(ptfile.load("saved.pt")) == signature(STATE)


def test_an_npz_has_the_names_that_numpy_finds_however_long_they_are_in_utf8():
    (array,) = members(written({"a": np.ones(1)}, "npz")).values()
    data = unflagged({"@.npy": array}, b"\xb0" * 900)
    assert list(ptfile.load(data)) == np.load(io.BytesIO(data)).files == ["░" * 900]


def test_a_local_name_that_differs_from_the_directory_is_still_damage():
    data = unflagged({"@.npy": members(written(STATE, "npz"))["norm.steps.npy"]}, b"mod\x8ale")
    assert not ptfile.verify(data.replace(b"mod\x8ale", b"mod\x82le", 1)).ok


def read_forward(data):
    """As a streaming reader does: by the local headers alone."""
    found, stream = {}, io.BytesIO(data)
    while stream.read(4) == b"PK\3\4":
        flags, crc, packed, size, named, more = struct.unpack("<2xH6xIIIHH", stream.read(26))
        name, extra = stream.read(named).decode(), stream.read(more)
        if size == 0xFFFFFFFF:
            size, packed = struct.unpack_from("<4xQQ", extra)
        found[name] = stream.read(size)
        assert (flags & 8, packed, crc) == (0, size, zlib.crc32(found[name]))
    return found


@pytest.mark.parametrize("zip64_from", [zip_writer.ZIP64_FROM, 90, 270])
def test_an_npz_in_a_file_can_be_read_forward(zip64_from, monkeypatch):
    monkeypatch.setattr(zip_writer, "ZIP64_FROM", zip64_from)
    report = ptfile.convert(written(ARRAYS), "out.npz")
    data = Path("out.npz").read_bytes()
    assert read_forward(data) == members(data) == members(streamed(ARRAYS, "npz"))
    assert signature(dict(np.load("out.npz"))) == signature(ptfile.load(data)) == signature(ARRAYS)
    assert report.nbytes == len(data) == len(streamed(ARRAYS, "npz"))
    assert ptfile.verify(data).ok


def test_a_seekable_file_object_gets_the_same_npz_after_what_it_holds():
    with open("out", "wb") as file:
        file.write(b"before")
        ptfile.save(ARRAYS, file, format="npz")
        file.write(b"after")
    assert Path("out").read_bytes() == b"before" + written(ARRAYS, "npz") + b"after"
    assert len(read_forward(written(ARRAYS, "npz"))) == len(ARRAYS)


@pytest.mark.parametrize(
    ("opened", "unpack"),
    [
        (lambda path: open(path, "ab"), bytes),  # noqa: SIM115
        (lambda path: open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb"), bytes),  # noqa: SIM115
        (lambda path: gzip.open(path, "wb"), gzip.decompress),  # noqa: SIM115
    ],
    ids=["appending", "appending descriptor", "gzip"],
)
def test_a_target_that_only_claims_to_seek_gets_a_streamed_npz(opened, unpack):
    with opened(put("out", b"")) as file:
        ptfile.save(ARRAYS, file, format="npz")
    assert unpack(Path("out").read_bytes()) == streamed(ARRAYS, "npz")
