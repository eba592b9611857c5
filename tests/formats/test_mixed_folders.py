"""Other frameworks' files beside torch's weights: what is checked, what is skipped, what is said."""

import io
import json
import os
import struct
import sys
from pathlib import Path

import gguf
import h5py
import numpy as np
import pytest

import ptfile
from tests.support import FIXTURES, STATE, members, put, run, written, zipped

POINTER = b"version https://git-lfs.github.com/spec/v1\n"
NAMES_A_GLOBAL = b"cos\ngetcwd\n)R."
LUA_FUNCTION = (
    struct.pack("<5i", 3, 1, 1, 2, 1) + b"f" + struct.pack("<3i", 8, 2, 4) + b"\x1bLJ\1" + bytes(4)
)


def h5(userblock_size=None, **attributes):
    with h5py.File(buffer := io.BytesIO(), "w", userblock_size=userblock_size) as file:
        file["w"] = np.ones(3)
        file.attrs.update(attributes)
    return buffer.getvalue()


def zt():
    with pytest.importorskip("ztensor").Writer("a.zt") as file:
        file.add("w", shape=[2], data=bytes(8), dtype="f32")
    return Path("a.zt").read_bytes()


def write_gguf(path):
    writer = gguf.GGUFWriter(put(path, b""), "llama")
    writer.add_array("tokens", ["a"])
    writer.add_tensor("w", np.zeros(34, "u1"), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("name", ["archive/extra.pkl", "archive/extra", "model.pt"])
@pytest.mark.parametrize("kind", ["gguf", "hdf5"])
def test_a_foreign_magic_does_not_hide_a_pickle_in_an_archive(kind, name):
    hidden = {
        "gguf": b"GGUF\3\0\0\0\0" + NAMES_A_GLOBAL,  # G is BINFLOAT
        "hdf5": NAMES_A_GLOBAL.ljust(512, b"\0") + h5(512)[512:],
    }
    assert ptfile.scan(zipped(members(written()) | {name: hidden[kind]})).dangerous == (
        "os.getcwd",
    )


@pytest.mark.parametrize(
    "code", [LUA_FUNCTION, h5(512, model_config='{"class_name": "Lambda"}')], ids=["t7", "h5"]
)
def test_scan_finds_code_under_any_name(code):
    put("d/model.pt", written()), put("d/model.net", code)
    assert ptfile.scan("d").code and ptfile.scan(zipped({"a.pt": written(), "b.net": code})).code
    assert "model.net" in run("scan", "-r", "d", status=1)[0]


@pytest.mark.parametrize(("attributes", "status"), [({}, 0), ({"model_config": "{}"}, 1)])
def test_without_h5py_scan_passes_weights_alone_and_says_so(attributes, status, monkeypatch):
    put("d/model.pt", written()), put("d/old.h5", h5(**attributes))
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.warns(ptfile.FileWarning, match=r"skipped d.old\.h5.*ptfile\[hdf5]"):
        assert ptfile.scan("d").ok == (not status)
    assert "h5py" in "".join(run("scan", "-r", "d", status=status))


@pytest.mark.parametrize(
    ("sample", "package"), [("zt.zt", "xxhash"), ("hdf5.h5", "h5py"), ("keras.keras", "h5py")]
)
def test_what_needs_a_missing_package_fails_a_check_and_a_conversion(sample, package, monkeypatch):
    put(f"d/{sample}", zt() if sample == "zt.zt" else (FIXTURES / "formats" / sample).read_bytes())
    monkeypatch.setitem(sys.modules, package, None)
    run("verify", "d", status=2), run("verify", "-r", "d", status=2)
    put("d/model.pt", written())
    assert f"needs {package}; run: pip install" in run("verify", "d", status=1)[0]
    for words in (["verify", "-r"], ["hash", "-r"], ["convert", "--out-dir", "o", "-r"]):
        assert f"needs {package}; run: pip install" in run(*words, "d", status=2)[1]


def test_blocks_are_verified_without_the_gguf_package_which_a_conversion_needs(monkeypatch):
    put("d/model.pt", written()), write_gguf("d/q.gguf")
    monkeypatch.setitem(sys.modules, "gguf", None)
    monkeypatch.setattr("ptfile.formats.foreign.gguf.blocks.COMPILED", ())
    assert ptfile.verify("d").tensors == len(STATE) + 1
    assert "ptfile[gguf]" in run("convert", "-r", "d", "--out-dir", "o", status=2)[1]
    assert [name for name in os.listdir("o") if name[0] != "."] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.gguf", POINTER, "LFS pointer"),
        ("a.onnx", b"", "empty"),
        ("a.gguf", bytes(4096), "are zero"),
        ("a.onnx", b"\xff" * 64, "any known format"),
        ("a.h5", b"<!DOCTYPE html><title>Sign in</title>", "HTML page"),
        ("a.msgpack", POINTER, "LFS pointer"),
        ("a.npy", POINTER, "LFS pointer"),
        ("a.bin", POINTER, "LFS pointer"),
        ("a.tar", POINTER, "LFS pointer"),
    ],
    ids=range(9),
)
def test_a_file_whose_content_never_arrived_is_a_finding(name, data, words):
    put("d/model.pt", written()), put(f"d/{name}", data)
    for source in ("d", zipped({"model.pt": written(), name: data})):
        (problem,) = ptfile.verify(source).problems
        assert name in problem.message and words in problem.message
    assert words in run("verify", "-r", "d", status=1)[0]


def test_another_programs_file_with_a_foreign_suffix_is_only_noted():
    put("d/model.pt", written()), put("d/firmware.bpk", b"\xff" * 64), put("d/a.png", POINTER)
    report = ptfile.verify("d")
    assert report.ok and "firmware.bpk" in report.notes[0]
    run("verify", "-r", "d")
    put("d/model.onnx", POINTER)
    assert "LFS pointer" in run("hash", "-r", "d", status=2)[1]


def test_the_metadata_of_a_foreign_shard_is_not_carried_over():
    write_gguf("d/a.gguf")
    put("d/model.index.json", json.dumps({"weight_map": {"w": "a.gguf"}}).encode())
    assert list(ptfile.load("d")) == ["w"]
    for source in ("d", ptfile.open("d")):
        report = ptfile.convert(source, "o.safetensors", force=True)
        assert ("metadata", "tokens") in [(change.kind, change.name) for change in report.changes]
    ptfile.save(ptfile.open("d"), "o.safetensors")
    assert "tokens" not in ptfile.open("o.safetensors").metadata
