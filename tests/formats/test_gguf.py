"""GGUF, with the gguf package as the writer and the oracle."""

import argparse
import gzip
import json
import os
import pickle
import struct
import sys
import zipfile
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from gguf.scripts.gguf_convert_endian import convert_byteorder

import ptfile
from ptfile.formats.foreign.gguf import PLAIN_TYPES
from ptfile.formats.foreign.gguf.blocks import BLOCK_TYPES, block_tensor
from ptfile.sources.records import memory_record
from tests.support import CountingFile, put, python, quiet, run, zipped
from tests.webserver import WebServer

KINDS = gguf.GGMLQuantizationType
DECODED = [kind.name for kind in gguf.quants._type_traits if kind.name != "BF16"]
RANDOM = np.random.default_rng(0)
PLAIN = {
    name: RANDOM.normal(0, 30, (2, 3, 5)).astype(name)
    for name in ("float32", "float16", "float64", "int8", "int16", "int32", "int64")
}
SIX = {f"w{index}": np.full((2, 8), index, "f4") for index in range(6)}
PARTS = [f"d/a b-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


def blocks(name, *rows):
    """Random bytes, so that scales are also negative, subnormal, infinite and NaN."""
    size = gguf.GGML_QUANT_SIZES[KINDS[name]][1]
    return RANDOM.integers(0, 256, (*rows, 2 * size), "u1"), KINDS[name]


def decoded(data, kind):
    with np.errstate(all="ignore"):
        return gguf.dequantize(data, kind)


def write(tensors, path="m.gguf", metadata=(), alignment=None, **options):
    Path(path).parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for kind, key, value in metadata:
        getattr(writer, f"add_{kind}")(key, value)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data.copy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def split(tensors=SIX, **options):
    write(tensors, "d/a b.gguf", **{"split_max_tensors": 2, **options})


def text(data):
    return struct.pack("<Q", len(data)) + data


def by_hand(keys=(), tensors=(), data=b"", version=3):
    """`keys` are (name, type, bytes), and `tensors` are (name, dimensions, type, offset)."""
    head = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys))
    for key, kind, value in keys:
        head += text(key) + struct.pack("<I", kind) + value
    for name, axes, *rest in tensors:
        head += text(name) + struct.pack(f"<I{len(axes)}QIQ", len(axes), *axes, *rest)
    return head + bytes(-len(head) % 32) + data


def bits(tensors):
    return [(name, t.dtype, t.shape, t.tobytes()) for name, t in tensors.items()]


def salvaged(source):
    with quiet():
        ptfile.convert(source, "saved.safetensors", salvage=True)
    return sorted(safetensors.numpy.load_file("saved.safetensors"))


def test_the_tables_have_every_type_of_the_package():
    ours = {name: kind[:3] for name, kind in BLOCK_TYPES.items()}
    theirs = {k.name: (k.value, *size) for k, size in gguf.GGML_QUANT_SIZES.items() if size[0] > 1}
    assert ours == theirs | {"Q8_1": (9, 32, 36), "Q2_0": (42, 64, 18)}
    assert {*PLAIN_TYPES, *(kind.number for kind in BLOCK_TYPES.values())} == {*KINDS, 42}
    assert {name for name, kind in BLOCK_TYPES.items() if kind.has_decoder} == {*DECODED, "Q2_0"}


@pytest.mark.parametrize("order", gguf.GGUFEndian)
@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_plain_types_are_read_in_either_byte_order_and_any_alignment(order, alignment):
    half = PLAIN["float32"].astype(ml_dtypes.bfloat16)
    tensors = PLAIN | {"half": (half.view("u2"), KINDS.BF16), "none": np.ones((0, 3), "f4")}
    path = write(tensors, endianess=order, alignment=alignment)
    assert bits(ptfile.load(path)) == bits(tensors | {"half": half})
    assert len(ptfile.verify(path).notes) == 1  # no checksums; padding is no stray data


@pytest.mark.parametrize("name", DECODED)
def test_blocks_decode_to_the_bits_that_the_package_gives(name):
    stored = blocks(name, 3, 40)
    wanted = decoded(*stored)
    with ptfile.open(write({"w": stored})) as checkpoint:
        tensor = pickle.loads(pickle.dumps(checkpoint["w"]))
        assert (tensor.encoding, tensor.dtype.name, tensor.shape) == (name, "float32", wanted.shape)
        assert tensor.numpy().tobytes() == wanted.tobytes()
        np.testing.assert_array_equal(tensor[1:, 3::7, 5:50], wanted[1:, 3::7, 5:50])


def test_blocks_that_the_packages_converter_made_big_endian_keep_their_values(monkeypatch):
    tensors = {name: blocks(name, 3) for name in ("Q4_0", "Q8_0", "Q4_K", "Q6_K", "MXFP4", "NVFP4")}
    monkeypatch.setattr("builtins.input", lambda prompt: "YES")
    reader = gguf.GGUFReader(write(tensors), "r+")
    convert_byteorder(reader, argparse.Namespace(order="big", dry_run=False))
    assert bits(ptfile.load("m.gguf")) == bits({n: decoded(*t) for n, t in tensors.items()})
    assert "big-endian" in run("info", "m.gguf")[0]


@pytest.mark.parametrize(
    "name", [n for n, kind in BLOCK_TYPES.items() if kind.scales and n != "Q2_0"]
)
def test_the_bytes_that_are_swapped_are_the_scales_of_the_block(name):
    kind, data = BLOCK_TYPES[name], blocks(name, 4)[0].reshape(8, -1)

    def read(scale):
        for at in kind.scales:
            data[:, at : at + 2] = np.array([scale], ">f2").view("u1")
        record = memory_record(data.tobytes())
        return block_tensor(record, name, (8, kind.values), big_endian=True).numpy()

    assert read(1).any() and np.array_equal(read(2), 2 * read(1), equal_nan=True)


@pytest.mark.parametrize(
    ("name", "nbytes", "shape", "error"),
    [
        ("Q9_9", 18, (32,), ptfile.UnsupportedError),
        ("Q4_0", 19, (32,), ptfile.CorruptError),
        ("Q4_0", 18, (2, 16), ptfile.CorruptError),
        ("Q4_0", 0, (), ptfile.CorruptError),
    ],
)
def test_blocks_must_be_known_and_fill_their_record(name, nbytes, shape, error):
    with pytest.raises(error, match=name):
        block_tensor(memory_record(bytes(nbytes)), name, shape)


@pytest.mark.parametrize(("number", "encoding"), [(15, "Q8_K"), (41, "Q1_0")])
def test_a_type_without_a_decoder_is_listed_and_refuses_to_be_read(number, encoding):
    tensors = [(b"odd", [256], number, 0), (b"w", [8], 0, 320)]
    path = put("m.gguf", by_hand(tensors=tensors, data=bytes(352)))
    assert encoding in run("ls", path)[0]
    report = ptfile.verify(path)
    assert report.ok and report.notes[-1] == "ptfile cannot decode 1 tensor: 'odd'"
    for call in (ptfile.load, lambda path: ptfile.convert(path, "out.safetensors")):
        with pytest.raises(ptfile.UnsupportedError, match=f"'odd'.*{encoding}"):
            call(path)
    assert len(ptfile.convert(path, "out.safetensors", exclude="odd").tensors) == 1


@pytest.mark.parametrize("order", ["<", ">"])
def test_q2_0_is_decoded_as_ggml_does(order):
    block = struct.pack(f"{order}e", 0.5) + bytes([0b11100100] * 15 + [0b00000011])
    tensor = block_tensor(memory_record(block * 2), "Q2_0", (2, 64), big_endian=order == ">")
    assert tensor.numpy().tolist() == [[-0.5, 0, 0.5, 1] * 15 + [1, -0.5, -0.5, -0.5]] * 2


@pytest.mark.parametrize(
    ("number", "nbytes", "ok"), [(42, 36, True), (42, 20, False), (99, 36, False)]
)
def test_verify_passes_only_what_it_knows_to_be_whole(number, nbytes, ok):
    data = by_hand(tensors=[(b"w", [64, 2], number, 0)], data=bytes(nbytes))
    assert ptfile.verify(data).ok is ok


def test_show_reaches_the_metadata_that_it_lists():
    path = put(
        "m.gguf", by_hand([(b"a.template", 8, text(b"long " * 99))], [(b"w", [1], 0, 0)], bytes(32))
    )
    assert "a.template" in str(ptfile.show(path))
    for key in ("a.template", "__metadata__.a.template", ("__metadata__", "a.template")):
        assert ptfile.show(path, key).value == "long " * 99
    with pytest.raises(ptfile.UsageError, match="no key"):
        ptfile.show(path, "a.other")


def test_big_endian_blocks_with_wide_integers_are_not_guessed_at():
    with pytest.raises(ptfile.UnsupportedError, match="Q5_0 blocks in a big-endian"):
        ptfile.load(write({"w": blocks("Q5_0", 2)}, endianess=gguf.GGUFEndian.BIG))


def test_convert_decodes_and_casts_and_says_so():
    data = gguf.quantize(RANDOM.normal(size=(700, 1024)).astype("f4"), KINDS.Q8_0)
    report = ptfile.convert(write({"w": (data, KINDS.Q8_0)}), "o.safetensors", dtype="float16")
    wanted = decoded(data, KINDS.Q8_0).astype("f2")
    assert bits(safetensors.numpy.load_file("o.safetensors")) == bits({"w": wanted})
    assert "decoded" in {change.kind for change in report.changes}


def test_listing_needs_neither_gguf_nor_numpy():
    code = "import sys; sys.modules.update(gguf=None, numpy=None); import ptfile.cli.main as m; m.main()"
    assert "Q4_K" in python(code, "ls", write({"w": blocks("Q4_K", 2)}))


def test_decoding_without_the_package_or_with_an_old_one_says_what_to_install(monkeypatch):
    path = write({"w": blocks("NVFP4", 2)})
    monkeypatch.delitem(gguf.quants._type_traits, KINDS.NVFP4)
    with pytest.raises(ptfile.UsageError, match="pip install --upgrade gguf"):
        ptfile.load(path)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ptfile.UsageError, match=r"NVFP4.*ptfile\[gguf]"):
        ptfile.load(path)


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_metadata_keeps_its_types(order):
    metadata = [
        *((f"int{n}", f"i{n}", -(2 ** (n - 1))) for n in (8, 16, 32, 64)),
        *((f"uint{n}", f"u{n}", 2**n - 1) for n in (8, 16, 32, 64)),
        *(("float32", "f32", 1.5), ("float64", "f64", 0.1), ("bool", "yes", True)),
        ("string", "template", "é" * 70_000),
        ("array", "tokens", ["", "\n", *(f"▁{'x' * (n % 50)}" for n in range(9000))]),
        ("array", "flags", [True, False]),
        ("array", "nested", [[[1, 2], [3]], [["a"]], [0.5]]),
    ]
    wanted = {"general.architecture": "llama"} | {key: value for _, key, value in metadata}
    with ptfile.open(write({}, metadata=metadata, endianess=order)) as checkpoint:
        assert repr(checkpoint.metadata) == repr(wanted) and not len(checkpoint)
    assert len(run("show", "m.gguf")[0]) < 2000


def test_version_2_with_a_scalar_an_empty_array_and_a_token_that_is_no_utf8():
    keys = [(b"none", 9, struct.pack("<IQ", 8, 0)), (b"token", 8, text(b"\xe6\x1b"))]
    path = put("m.gguf", by_hand(keys, [(b"s", [], 0, 0)], struct.pack("<f", 2), version=2))
    with ptfile.open(path) as checkpoint:
        assert checkpoint.metadata == {"none": [], "token": "\udce6\x1b"}
        assert checkpoint["s"].shape == () and checkpoint["s"].numpy() == 2
    assert json.loads(run("info", path, "--json")[0])["metadata"]["token"] == "\udce6\x1b"
    assert "\x1b" not in run("show", path)[0] + run("info", path)[0]


LONG = struct.pack("<Q", 1 << 60)


@pytest.mark.parametrize(
    ("data", "error", "words"),
    [
        (by_hand(version=1), ptfile.UnsupportedError, "version 1"),
        (b"GGUF files are in this folder.\n", ptfile.NotACheckpointError, "text"),
        (b"GGUF\3\0\0\0" + LONG + bytes(8), ptfile.TruncatedError, "truncated"),
        (b"GGUF\3\0\0\0" + bytes(8) + LONG, ptfile.TruncatedError, "truncated"),
        (by_hand([(b"k", 8, LONG)]), ptfile.TruncatedError, "truncated"),
        *(
            (by_hand([(b"k", 9, struct.pack("<I", kind) + LONG)]), ptfile.TruncatedError, "trunc")
            for kind in (0, 8, 9)
        ),
        (by_hand([(b"k", 9, struct.pack("<IQ", 9, 1) * 5000)]), ptfile.UnsupportedError, "deep"),
        (by_hand([(b"k", 13, b"1")]), ptfile.CorruptError, "'k'.*type 13"),
        (by_hand([(b"k", 0, b"1")] * 2), ptfile.CorruptError, "'k' twice"),
        (by_hand([(b"general.alignment", 4, bytes(4))]), ptfile.CorruptError, "alignment"),
        (by_hand([(b"general.alignment", 8, text(b"8"))]), ptfile.CorruptError, "alignment"),
        (by_hand(tensors=[(b"w", [1] * 65, 0, 0)]), ptfile.CorruptError, "65 dimensions"),
        (by_hand(tensors=[(b"w", [1 << 40] * 2, 0, 0)]), ptfile.CorruptError, "'w'.*elements"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused_with_its_cause(data, error, words):
    with pytest.raises(error, match=words):
        ptfile.open(data)


def test_a_header_is_charged_to_the_budget_and_held_to_its_limit():
    data = by_hand([(b"k", 9, struct.pack("<IQ", 0, 10**7) + bytes(10**7))])
    with pytest.raises(ptfile.LimitError, match="expansion"):
        ptfile.open(gzip.compress(data, 1))
    with pytest.raises(ptfile.LimitError, match="pickle_bytes"):
        ptfile.open(data, limits=ptfile.Limits(pickle_bytes=1000))


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ([(b"a", [16], 0, 32), (b"b", [8], 0, 64)], "overlap"),
        ([(b"a", [8], 0, 32), (b"a", [8], 0, 64)], "two tensors have this name"),
        ([(b"a", [8], 0, 36)], "no multiple of 32"),
        ([(b"a", [16, 2], 2, 32)], "whole Q4_0 blocks"),
        ([(b"a", [17], 0, 32)], "truncated"),
        ([(b"a", [8], 99, 96)], "truncated"),
    ],
)
def test_a_bad_tensor_is_named_and_the_rest_is_salvaged(bad, words):
    data = by_hand(tensors=[(b"good", [8], 0, 0), *bad], data=bytes(96))
    with pytest.raises(ptfile.CorruptError, match=words):
        ptfile.open(data)
    assert "'a'" in run("verify", put("m.gguf", data), status=1)[0]
    assert salvaged(data) == ["good"]


def test_listing_and_slicing_read_little():
    stored = blocks("Q4_K", 4000)
    file = CountingFile(Path(write({"w": stored})).read_bytes())
    with ptfile.open(file) as checkpoint:
        assert checkpoint["w"][2000:2002].tobytes() == decoded(*stored)[2000:2002].tobytes()
    assert file.count < 5000


def test_a_remote_vocabulary_takes_few_requests():
    tokens = [f"token{index}" for index in range(50_000)]
    lists = {"tokens": tokens, "scores": [0.5] * len(tokens), "merges": tokens}
    write({"w": np.ones(1 << 22, "f4")}, metadata=[("array", *item) for item in lists.items()])
    with WebServer(".") as server, ptfile.open(f"{server.url}/m.gguf") as checkpoint:
        assert checkpoint.metadata["merges"] == tokens
        assert len(server.requests) <= 4 and server.sent < 5e6


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_model_opens_whole_in_every_way(small_first_shard):
    split(small_first_shard=small_first_shard)
    parts = sorted(map(str, Path("d").iterdir()))
    files = {part: Path(part).read_bytes() for part in parts}
    with WebServer(".") as server:
        url = f"{server.url}/{parts[1].replace(' ', '%20')}?download=1"
        for source in (*parts, "d", parts[::-1], url, zipped(files, zipfile.ZIP_DEFLATED)):
            with ptfile.open(source) as checkpoint:
                assert bits({name: t.numpy() for name, t in checkpoint.items()}) == bits(SIX)
                assert (checkpoint.format, checkpoint.metadata["split.no"]) == ("gguf", 0)
                assert checkpoint.metadata["general.architecture"] == "llama"
    run("convert", "-r", "d", "--out-dir", "out")
    assert sorted(safetensors.numpy.load_file("out/a b.safetensors")) == list(SIX)


@pytest.mark.parametrize("lost", range(3))
def test_a_lost_part_is_named_and_the_rest_is_salvaged(lost):
    split()
    os.remove(PARTS[lost])
    name, left = os.path.basename(PARTS[lost]), [part for part in PARTS if part != PARTS[lost]]
    for source in (*left, "d", left):
        with pytest.raises(ptfile.CorruptError, match=f"{name}' is missing"):
            ptfile.open(source)
    assert name in run("verify", "-r", "d", status=1)[0]
    assert salvaged("d") == [name for index, name in enumerate(SIX) if index // 2 != lost]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data[:-40], "00002-of-00003.gguf.*truncated"),
        (lambda data: Path(PARTS[2]).read_bytes(), "is not part 2 of 3"),
        (lambda data: data.replace(b"w2", b"w0"), "'w0'.*two of the model's parts"),
        (lambda data: data.replace(b"count\5\0\0\0\6", b"count\5\0\0\0\7"), "different models"),
    ],
)
def test_a_part_that_does_not_belong_is_an_error(change, words):
    split()
    put(PARTS[1], change(Path(PARTS[1]).read_bytes()))
    with pytest.raises(ptfile.CorruptError, match=words):
        ptfile.open(PARTS[0])


@pytest.mark.parametrize("alignment", [8, 256])
def test_parts_that_hide_their_alignment_are_not_read_at_the_wrong_place(alignment):
    split({f"blk.{name}": data for name, data in SIX.items()}, alignment=alignment)
    with pytest.raises(ptfile.CorruptError, match="00002-of-00003"):
        ptfile.open("d")


def test_a_part_that_cannot_find_the_others_is_never_taken_for_the_model():
    split()
    with pytest.warns(ptfile.FileWarning, match="part 2 of 3"):
        assert list(ptfile.load(Path(PARTS[1]).read_bytes())) == ["w2", "w3"]
    os.rename(PARTS[0], "d/model.gguf")
    with pytest.raises(ptfile.CorruptError, match=r"part 1 of 3.*NAME-00001-of-00003.gguf"):
        ptfile.open("d/model.gguf")


def test_whole_models_that_are_numbered_as_parts_stay_apart():
    merged_again = [("uint16", "split.no", 0), ("uint16", "split.count", 0)]
    for part in PARTS:
        assert bits(ptfile.load(write(SIX, part, merged_again))) == bits(SIX)
    with pytest.raises(ptfile.UsageError, match="3 checkpoints"):
        ptfile.open("d")


def test_a_split_model_gives_way_to_torchs_weights():
    split()
    ptfile.save({"own": np.ones(2)}, "d/weights.pt")
    with quiet():
        assert list(ptfile.load("d")) == ["own"]


@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 1}], ids=["whole", "split"])
def test_comfyuis_tensors_have_their_true_shapes(options):
    tensors = {"plain": PLAIN["float16"], "blocks": blocks("Q8_0", 9)}
    expected = {
        "plain": PLAIN["float16"].reshape(5, 6, 1),
        "blocks": decoded(*tensors["blocks"]).reshape(8, 8, 3, 3),
    }
    keys = [("array", f"comfy.gguf.orig_shape.{n}", list(t.shape)) for n, t in expected.items()]
    write(tensors, "d/unet.gguf", keys, **options)
    ptfile.convert("d", "unet.safetensors")
    assert bits(ptfile.load("d")) == bits(expected)
    assert sorted(bits(safetensors.numpy.load_file("unet.safetensors"))) == sorted(bits(expected))
    with ptfile.open("d") as checkpoint:
        assert checkpoint["blocks"].encoding == "Q8_0"
        assert checkpoint["blocks"][3, 2:].tobytes() == expected["blocks"][3, 2:].tobytes()


@pytest.mark.parametrize("shape", [[7], [-5, -6], ["30"]])
def test_a_true_shape_that_does_not_fit_is_damage(shape):
    write({"w": PLAIN["float32"]}, metadata=[("array", "comfy.gguf.orig_shape.w", shape)])
    with pytest.raises(ptfile.CorruptError, match=r"'w'.*shape"):
        ptfile.open("m.gguf")
