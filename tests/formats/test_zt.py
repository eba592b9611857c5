"""zTensor. Its library writes version 2; version 1 and faulty manifests are put together here."""

import hashlib
import io
import json
import os
import pickle
import struct
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
import xxhash
import zstandard

import ptfile
from tests.formats.cbor_files import cbor, found_and_expected
from tests.support import (
    FIXTURES,
    CountingFile,
    flipped,
    put,
    python,
    quiet,
    run,
    signature,
    zipped,
)
from tests.webserver import WebServer

ztensor = pytest.importorskip("ztensor")  # which has no wheel for the newest Python

SAMPLES = FIXTURES / "neighbours" / "zt"
MAGIC = b"\x89ZT2\r\n\x1a\n"
SEEKABLE = "zt.zstd-seekable/1"
RNG = np.random.default_rng(0)
SMALL = np.arange(6, dtype="f4").reshape(2, 3)
LARGE = RNG.integers(0, 50, (1300, 1000)).astype("f4")  # several pieces, and several frames
PLAIN = {
    np.dtype(name).name: (f"{name[0]}{8 * int(name[1])}", None)
    for name in ("f8", "f4", "f2", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1")
}
TYPES = PLAIN | {
    "bfloat16": ("bf16", None),
    "bool": ("u8", "bool"),
    "float8_e4m3fn": ("u8", "f8_e4m3fn"),
    "float8_e5m2": ("u8", "f8_e5m2"),
    "float8_e4m3fnuz": ("u8", "f8_e4m3fnuz"),
    "float8_e5m2fnuz": ("u8", "f8_e5m2fnuz"),
    "float8_e8m0fnu": ("u8", "f8_e8m0"),
    "complex64": ("f32", "complex64"),
    "complex128": ("f64", "complex128"),
}


def part(array):
    stored, logical = TYPES[array.dtype.name]
    return {"data": array.tobytes(), "dtype": stored} | ({"logical": logical} if logical else {})


def writer(path="a.zt", **options):
    return ztensor.Writer(path, **{"canonical": False, "align": 4096} | options)


def version_2(arrays, encoding=None):
    with writer() as file:
        for name, array in arrays.items():
            file.add(name, shape=array.shape, encoding=encoding, **part(array))
    return Path("a.zt").read_bytes()


def one_object(shape, layout, attributes=None, **parts):
    with writer() as file:
        parts = {role: p if isinstance(p, dict) else part(p) for role, p in parts.items()}
        file.add_object("w", shape, parts, layout, attributes)
    return "a.zt"


def version_1(arrays, encoding=None, **changes):
    data, objects = b"ZTEN1000", {}
    for name, array in arrays.items():
        stored = zstandard.compress(array.tobytes()) if encoding else array.tobytes()
        data += bytes(-len(data) % 64)
        entry = {"dtype": TYPES[array.dtype.name][0], "offset": len(data), "length": len(stored)}
        entry |= {"digest": f"sha256:{hashlib.sha256(stored).hexdigest()}"}
        entry |= {"encoding": encoding or "raw", **changes}
        objects[name] = {"shape": array.shape, "format": "dense", "components": {"data": entry}}
        data += stored
    manifest = cbor({"version": "1.1.0", "objects": objects})
    return data + manifest + struct.pack("<Q", len(manifest)) + b"ZTEN1000"


def by_hand(objects, heap=None, **more):
    """A file of version 2 that has SMALL at 4096 and at 8192, unless a `heap` is given."""
    data = MAGIC.ljust(4096, b"\0") + (heap or SMALL.tobytes().ljust(4096, b"\0") * 2)
    manifest = cbor({"objects": objects, **more})
    footer = struct.pack("<3QQ", len(data), len(manifest), xxhash.xxh3_64_intdigest(manifest), 2)
    return data + manifest + footer + MAGIC


def dense(offset=4096, shape=(2, 3), **changes):
    data = {"dtype": "f32", "blob": [offset, 24], **changes}
    return {"shape": shape, "layout": "dense", "parts": {"data": data}}


def decoded(path):
    """The tensor `w`, which must be the same by every way of reading."""
    with ptfile.open(path) as checkpoint:
        tensor = checkpoint["w"]
        values = tensor.numpy()
        assert tensor[1:, 1::3].tobytes() == values[1:, 1::3].tobytes()
        assert pickle.loads(pickle.dumps(tensor)).numpy().tobytes() == values.tobytes()
    ptfile.convert(path, "out.safetensors", force=True)
    assert signature(ptfile.load("out.safetensors")) == signature(ptfile.load(path))
    assert ptfile.verify(path).checksums
    return values


@pytest.mark.parametrize("encoding", [None, SEEKABLE])
def test_every_type_is_read_as_the_library_wrote_it(encoding):
    arrays = {name: (SMALL + 1).astype(name) for name in sorted(TYPES)}
    arrays |= {"scalar": np.array(3.0), "void": np.zeros((0, 2), "f4")}
    data = version_2(arrays, encoding)
    assert sorted(signature(ptfile.load(data))) == sorted(signature(arrays))
    report = ptfile.verify(data)
    assert report.ok and report.checksums and not report.notes


@pytest.mark.parametrize("name", ["crc32c", "sha256", "sparse", "zstd"])
def test_files_of_version_1_give_the_stored_answers(name):
    found, expected = found_and_expected(SAMPLES / f"{name}.zt")
    assert found == expected
    assert ptfile.verify(SAMPLES / f"{name}.zt").checksums == (name != "sparse")


def test_only_the_last_manifest_counts_and_attributes_are_metadata():
    version_2({"a": SMALL})
    attributes = {"step": 3, "more": {"lr": 0.5, "sizes": [1, 2]}}
    with writer(append=True, align=None) as file:
        file.add_object("b", [2, 3], {"data": part(-SMALL)}, attributes={"unit": "m"})
        file.set_attributes(attributes)
    with ptfile.open("a.zt") as checkpoint:
        assert signature(checkpoint.tree) == signature({"a": SMALL, "b": -SMALL})
        note = {"layout": "dense", "shape": [2, 3], "attributes": {"unit": "m"}}
        assert checkpoint.metadata == attributes | {"zt.objects": {"b": note}}
    assert json.loads(run("info", "a.zt", "--json")[0])["metadata"]["step"] == 3


def test_names_that_share_a_blob_are_tied():
    with ztensor.Writer("a.zt") as file:
        for name in "ab":
            file.add(name, shape=SMALL.shape, **part(SMALL))
    tree = ptfile.load("a.zt")
    assert np.shares_memory(tree["a"], tree["b"])


@pytest.mark.parametrize("index", ["u4", "u8"])
@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_a_sparse_tensor_converts_to_one_that_torch_loads(layout, index):
    indexes = {"coords": [0, 0, 1, 1, 1, 1, 2, 0, 1, 2]}
    if layout == "csr":
        indexes = {"indptr": [0, 2, 5], "indices": [1, 2, 0, 1, 2]}
    parts = {role: np.array(numbers, index) for role, numbers in indexes.items()}
    path = one_object([2, 3], f"zt.sparse_{layout}/1", values=SMALL.ravel()[1:], **parts)
    ptfile.convert(path, "out.pt")
    with quiet():
        for loaded in (torch.load("out.pt"), ptfile.load(path, framework="torch")):
            assert loaded["w"].to_dense().tolist() == SMALL.tolist()
    assert pickle.loads(pickle.dumps(ptfile.load(path)))["w"].to_dense().tolist() == SMALL.tolist()


def test_dense_float4_is_decoded_low_nibble_first():
    codes = np.append(np.arange(1, 16, dtype="u1"), np.uint8(0))
    data = part(codes[::2] | codes[1::2] << 4) | {"logical": "f4_e2m1"}
    expected = codes[:15].view(ml_dtypes.float4_e2m1fn).astype("f4")
    assert decoded(one_object([3, 5], "dense", data=data)).tobytes() == expected.tobytes()


@pytest.mark.parametrize("element", ["float4_e2m1fn", "float8_e4m3fn", "float8_e5m2", "int8"])
def test_microscaled_blocks_are_their_elements_times_a_power_of_two(element):
    elements = RNG.uniform(-6, 6, (6, 32)).astype(element)
    exponents = np.array([[0], [120], [127], [128], [130], [200]], "u1")
    if element == "float4_e2m1fn":
        codes = elements.view("u1")
        data = part(codes[:, ::2] | codes[:, 1::2] << 4) | {"logical": "f4_e2m1"}
    else:
        data = part(elements)
    attributes = {"block_size": 32, "scale_form": "e8m0_exponent"}
    scales = exponents.view(ml_dtypes.float8_e8m0fnu)
    values = decoded(one_object([3, 64], "zt.mx/1", attributes, data=data, scales=scales))
    expected = elements.astype("f8") * 2.0 ** (exponents - (133.0 if element == "int8" else 127.0))
    assert values.tobytes() == expected.astype("f4").tobytes()


def grouping(bits, word, order="lsb_first", group_size=4, axis=1, **zero_point):
    packing = {"word": f"u{word}", "order": order, "per_word": word // bits}
    sizes = {"bits": bits, "group_size": group_size, "axis": axis, "packing": packing}
    return sizes | {"scale_form": "f32_factors", "zero_point": zero_point or {"form": "none"}}


@pytest.mark.parametrize(
    ("bits", "word", "order"),
    [(4, 32, "lsb_first"), (4, 32, "msb_first"), (2, 8, "msb_first"), (8, 64, "lsb_first")],
)
@pytest.mark.parametrize("zero", ["none", "implied", "plain", "same_as_data"])
def test_groups_are_their_codes_less_a_zero_point_times_a_scale(bits, word, order, zero):
    def packed(codes):
        shifts = np.arange(0, word, bits, dtype="u8")[:: 1 if order == "lsb_first" else -1]
        words = (codes.astype("u8").reshape(-1, len(shifts)) << shifts).sum(axis=1)
        return words.astype(f"u{word // 8}")

    codes, zeros = RNG.integers(0, 1 << bits, (8, 4)), RNG.integers(0, 1 << bits, (8, 1))
    scales = RNG.normal(size=(8, 1)).astype(ml_dtypes.bfloat16)
    zero_point, subtracted, more = {
        "none": ({"form": "none"}, 0, {}),
        "implied": ({"form": "implied", "value": 2}, 2, {}),
        "plain": ({"form": "tensor", "packing": zero}, zeros, {"zeros": zeros.astype("f2")}),
        "same_as_data": ({"form": "tensor", "packing": zero}, zeros, {"zeros": packed(zeros)}),
    }[zero]
    attributes = grouping(bits, word, order, **zero_point)
    parts = {"data": packed(codes), "scales": scales, **more}
    values = decoded(one_object([2, 16], "zt.quant_group/1", attributes, **parts))
    assert values.tobytes() == ((codes - subtracted) * scales.astype("f8")).astype("f4").tobytes()


def test_signed_bytes_with_a_scale_for_each_row():
    codes, scales = np.array([[-128, 5, 127], [-1, 0, 1]], "i1"), np.array([[0.5], [3]], "f4")
    attributes = grouping(8, 8, group_size=0, axis=0)
    path = one_object([2, 3], "zt.quant_group/1", attributes, data=codes, scales=scales)
    assert decoded(path).tolist() == (codes * scales).tolist()


@pytest.mark.parametrize("layout", ["acme.paged/1", "zt.quant_group/1"])
def test_a_layout_whose_values_are_not_specified_is_given_as_its_parts(layout):
    parts = {"data": np.arange(16, dtype="u1"), "scales": np.ones(4, "f4")}
    attributes = grouping(8, 8, axis=0)
    path = one_object([8, 2], layout, attributes, **parts)
    with pytest.warns(ptfile.FileWarning, match="cannot decode"), ptfile.open(path) as checkpoint:
        assert signature(checkpoint.tree) == signature({"w": parts})
        assert checkpoint.metadata["zt.objects"]["w"]["attributes"] == attributes


def test_gguf_blocks_are_decoded_as_the_gguf_package_does():
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(LARGE[:3, :64], kind)
    attributes = {"elems_per_block": 32, "block_bytes": 34}
    values = decoded(one_object([3, 64], "gguf.q8_0/1", attributes, data=blocks))
    assert values.tobytes() == gguf.dequantize(blocks, kind).tobytes()


KINDS = {
    "raw 1": lambda arrays: version_1(arrays),
    "zstd 1": lambda arrays: version_1(arrays, "zstd"),
    "raw 2": lambda arrays: version_2(arrays),
    "zstd 2": lambda arrays: version_2(arrays, SEEKABLE),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("array", [LARGE[:5], LARGE], ids=["small", "large"])
def test_every_way_of_reading_checks_the_digest(kind, array):
    data = KINDS[kind]({"w": array, "z": SMALL})
    assert decoded(put("good.zt", data)).tobytes() == array.tobytes()
    digit = data.index(b"xxh3:" if "2" in kind else b"sha256:") + 9
    data = data[:digit] + (b"1" if data[digit] == ord("0") else b"0") + data[digit + 1 :]
    if "2" in kind:
        start, length = struct.unpack("<2Q", data[-40:-24])
        manifest_hash = xxhash.xxh3_64_intdigest(data[start : start + length])
        data = data[:-24] + struct.pack("<Q", manifest_hash) + data[-16:]
    path = put("bad.zt", data)
    with ptfile.open(path) as checkpoint, ptfile.open(data) as in_memory:
        tensor = checkpoint["w"]
        for read in (
            tensor.numpy,
            lambda: pickle.loads(pickle.dumps(tensor)).numpy(),
            lambda: pickle.dumps(in_memory["w"]),
            lambda: ptfile.load(path),
            lambda: ptfile.load(path, mmap=True, verify=True),
            lambda: ptfile.stats(path),
            lambda: ptfile.convert(path, io.BytesIO()),
            lambda: ptfile.convert(path, io.BytesIO(), transpose=["w"]),
            lambda: ptfile.save({"w": ptfile.lazy.slice(tensor, np.s_[:2])}, io.BytesIO()),
        ):
            with pytest.raises(ptfile.ChecksumError, match="'w"):
                read()
    assert [problem.tensors for problem in ptfile.verify(path).problems] == [("w",)]
    assert ptfile.load(path, verify=False)["w"].tobytes() == array.tobytes()
    with quiet():
        ptfile.convert(path, "rest.safetensors", salvage=True)
    assert list(ptfile.load("rest.safetensors")) == ["z"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_flipped_bit_in_a_tensor_is_never_read_as_a_value(kind):
    data = KINDS[kind]({"w": LARGE[:5]})
    for at in range(0, 3000, 151):
        with pytest.raises(ptfile.CorruptError if kind == "zstd 2" else ptfile.ChecksumError):
            ptfile.load(flipped(data, at + (4096 if "2" in kind else 64)))


def test_a_flipped_bit_in_the_manifest_is_a_checksum_error():
    data = version_2({"weight": SMALL})
    with pytest.raises(ptfile.ChecksumError, match="manifest"):
        ptfile.open(flipped(data, data.index(b"weight")))


@pytest.mark.parametrize("kind", ["raw 1", "raw 2", "zstd 2"])
def test_a_slice_reads_little_of_its_tensor(kind):
    data = KINDS[kind]({"w": LARGE})
    file = CountingFile(data)
    with ptfile.open(file) as checkpoint:
        assert file.count < 10_000
        assert checkpoint["w"][1000:1002].tolist() == LARGE[1000:1002].tolist()
    assert file.count < len(data) / 4


@pytest.mark.parametrize("kind", KINDS)
def test_a_remote_file_is_listed_in_two_requests_and_fetched_once(kind):
    data = KINDS[kind]({"w": np.tile(LARGE, (4, 1))})
    put("site/a.zt", data)
    with WebServer("site") as server, ptfile.open(f"{server.url}/a.zt") as checkpoint:
        assert len(server.requests) == 2
        ptfile.convert(checkpoint, "out.safetensors")
        assert server.sent < 1.1 * len(data)
    assert ptfile.load("out.safetensors")["w"][-1300:].tobytes() == LARGE.tobytes()


def test_a_remote_blob_that_two_tensors_share_is_checked():
    heap = np.tile(LARGE, (4, 1)).tobytes()
    entry = {"blob": [4096, len(heap)], "digest": f"xxh3:{xxhash.xxh3_64_hexdigest(heap)}"}
    objects = {name: dense(shape=[len(heap) // 4], dtype=name, **entry) for name in ("f32", "i32")}
    put("site/a.zt", by_hand(objects, flipped(heap, len(heap) - 1)))
    with WebServer("site") as server, pytest.raises(ptfile.ChecksumError):
        ptfile.stats(f"{server.url}/a.zt")


def test_listing_imports_no_numpy():
    version_2({"w": SMALL}, SEEKABLE)
    code = "import ptfile, sys; print(list(ptfile.open('a.zt')), 'numpy' in sys.modules)"
    assert python(code).strip() == "['w'] False"


def test_a_digest_that_cannot_be_checked_is_never_passed_over_in_silence(monkeypatch):
    with pytest.warns(ptfile.FileWarning, match="blake3"):
        assert not ptfile.verify(by_hand({"w": dense(digest="blake3:00")})).checksums
    data = version_2({"w": SMALL})
    monkeypatch.setitem(sys.modules, "xxhash", None)
    monkeypatch.setitem(sys.modules, "google_crc32c", None)
    with pytest.warns(ptfile.FileWarning, match="manifest was not checked"):
        assert list(ptfile.open(data)) == ["w"]
    for source, package in ((data, "xxhash"), (SAMPLES / "crc32c.zt", "google-crc32c")):
        for read in (ptfile.load, ptfile.verify):
            with quiet(), pytest.raises(ptfile.UsageError, match=rf"{package}.*ptfile\[zt]"):
                read(source)
        assert ptfile.load(source, verify=False)


@pytest.mark.parametrize(
    ("entry", "error", "words"),
    [
        (dense(8192, type="f3_new"), ptfile.UnsupportedError, "f3_new"),
        (dense(8192, type="bool"), ptfile.CorruptError, "stored as"),
        (dense(8192, encoding="acme.lz/1"), ptfile.UnsupportedError, "acme.lz"),
        (dense(8192, shape=[7]), ptfile.CorruptError, "do not fit"),
        (dense(1 << 40), ptfile.CorruptError, "outside the data"),
        (dense(0), ptfile.CorruptError, "outside the data"),
        (dense(8192, digest="xxh3:zz"), ptfile.CorruptError, "digest"),
        (dense(8192, shard="../b"), ptfile.CorruptError, "no valid shard"),
        (dense(encoding=SEEKABLE, decoded_length=24), ptfile.CorruptError, "shares"),
        (dense(8192, encoding=SEEKABLE, decoded_length=1 << 40), ptfile.LimitError, "expands"),
        ({"shape": [1], "layout": "dense"}, ptfile.CorruptError, "parts"),
    ],
)
def test_a_bad_object_is_refused_by_name_and_the_rest_is_salvaged(entry, error, words):
    data = by_hand({"good": dense(), "bad": entry}, shards={"../b": {"size": 1}})
    with pytest.raises(error, match=f"'bad'.*{words}"):
        ptfile.load(data)
    with quiet():
        ptfile.convert(data, "rest.safetensors", salvage=True)
    assert signature(ptfile.load("rest.safetensors")) == signature({"good": SMALL})


def test_blobs_that_overlap_in_part_are_refused():
    with pytest.raises(ptfile.CorruptError, match="overlap"):
        ptfile.open(by_hand({"a": dense(), "b": dense(4100)}))


def test_indices_that_thousands_of_tensors_share_are_charged_for():
    blob = {"dtype": "u64", "blob": [4096, 1 << 20]}
    entry = {"shape": [9], "layout": "zt.sparse_coo/1", "parts": {"coords": blob, "values": blob}}
    with pytest.raises(ptfile.LimitError):
        ptfile.open(by_hand({f"w{n}": entry for n in range(2000)}, bytes(1 << 20)))


@pytest.mark.parametrize("count", [5, 7])
def test_a_stream_must_expand_to_exactly_its_declared_size(count):
    data = version_1({"w": np.arange(count, dtype="f4")}, "zstd", uncompressed_length=24)
    with pytest.raises(ptfile.CorruptError, match="does not expand to the 24 bytes"):
        ptfile.load(data.replace(b"shape" + cbor([count]), b"shape" + cbor([6])))


@pytest.mark.parametrize("kind", ["raw 1", "raw 2"])
def test_a_cut_file_is_truncated(kind):
    data = KINDS[kind]({"w": SMALL})
    for size in (8, 9, 16, 48, len(data) // 2, len(data) - 1):
        with pytest.raises(ptfile.TruncatedError, match="truncated"):
            ptfile.open(data[:size])


def test_shards_are_found_beside_the_file_that_has_the_manifest():
    shard = MAGIC.ljust(4096, b"\0") + (-SMALL).tobytes() + struct.pack("<4Q", 0, 0, 0, 2) + MAGIC
    shards = {"00001": {"size": len(shard), "digest": f"xxh3:{xxhash.xxh3_64_hexdigest(shard)}"}}
    root = put("m/model.zt", by_hand({"a": dense(), "b": dense(shard="00001")}, shards=shards))
    with pytest.raises(ptfile.UnsupportedError, match="data shard"):
        ptfile.open(put("m/model-00001.zt", shard))
    assert signature(ptfile.load(root)) == signature({"a": SMALL, "b": -SMALL})
    with pytest.raises(ptfile.UnsupportedError, match="by its path"):
        ptfile.open(Path(root).read_bytes())
    put("m/model-00001.zt", shard[:-1])
    with pytest.raises(ptfile.TruncatedError):
        ptfile.open(root)
    os.remove("m/model-00001.zt")
    with pytest.raises(ptfile.CorruptError, match=r"model-00001\.zt' is missing"):
        ptfile.open(root)


def sharded(stem="model"):
    shard = MAGIC.ljust(4096, b"\0") + SMALL.tobytes() + struct.pack("<4Q", 0, 0, 0, 2) + MAGIC
    root = by_hand({"w": dense(shard="a-1")}, shards={"a-1": {"size": len(shard)}})
    return {f"{stem}.zt": root, f"{stem}-a-1.zt": shard}


def test_a_sharded_model_opens_by_its_folder_its_archive_and_its_url():
    for name, data in sharded("my m").items():
        put(f"d/{name}", data)
    with WebServer("d") as server:
        packed = [zipped(sharded(), method) for method in (0, 8)]
        for source in ("d", *packed, f"{server.url}/my%20m.zt"):
            assert signature(ptfile.load(source)) == signature({"w": SMALL})
            assert ptfile.verify(source).ok
    run("convert", "-r", "d", "--out-dir", "out")
    assert list(ptfile.load("out/my m.safetensors")) == ["w"]


def test_a_shard_in_a_zip_is_checked_by_the_zips_crc():
    root, shard = sharded().items()
    with pytest.raises(ptfile.ChecksumError):
        ptfile.load(flipped(zipped([shard, root]), SMALL))


def test_a_shard_is_not_a_link_out_of_the_folder():
    root, shard = sharded().values()
    path = put("d/model.zt", root)
    os.symlink(os.path.abspath(put("elsewhere/secret", shard)), "d/model-a-1.zt")
    with pytest.raises(ptfile.CorruptError, match="outside the folder"):
        ptfile.load(path)


def test_empty_frames_share_a_decoder_and_are_paid_for_by_each_name(monkeypatch):
    frame, empty, count = zstandard.compress(b"12345678"), zstandard.compress(b""), 50_000
    entries = [(len(frame), 8), *[(len(empty), 0)] * count, (len(frame), 8)]
    table = b"".join(struct.pack("<II", *entry) for entry in entries)
    blob = frame + empty * count + frame + bytes(8) + table
    blob += struct.pack("<IBI", len(entries), 0, 0x8F92EAB1)
    entry = dense(
        shape=[16], dtype="u8", blob=[4096, len(blob)], encoding=SEEKABLE, decoded_length=16
    )
    made, decoder = [], zstandard.ZstdDecompressor
    monkeypatch.setattr(zstandard, "ZstdDecompressor", lambda: made.append(1) or decoder())
    assert ptfile.load(by_hand({"w": entry}, blob))["w"].tobytes() == b"12345678" * 2
    assert len(made) == 1
    with pytest.raises(ptfile.LimitError):
        ptfile.open(by_hand({f"w{i}": entry for i in range(1000)}, blob))


def test_encoded_tensors_on_one_blob_are_tied():
    parts = {
        "data": {"dtype": "u8", "type": "f4_e2m1", "blob": [4096, 16]},
        "scales": {"dtype": "u8", "type": "f8_e8m0", "blob": [4128, 1]},
    }
    entry = {"shape": [32], "layout": "zt.mx/1", "attributes": {"block_size": 32}, "parts": parts}
    assert ptfile.info(by_hand({"a": entry, "b": entry})).parameters == 32
