"""Flax's msgpack, with Flax as the oracle in both directions."""

import argparse
import collections
import gzip
import json
import random
from pathlib import Path

import ml_dtypes
import msgpack
import numpy as np
import pytest
import torch
from flax import linen, serialization

import ptfile
from ptfile.formats.foreign.flax import writer as flax_writer
from tests.support import (
    STATE,
    CountingFile,
    files_here,
    peak_megabytes,
    put,
    python,
    quiet,
    run,
    signature,
    streamed,
    written,
    zipped,
)

W = np.arange(12, dtype="f4").reshape(3, 4)
LARGE = np.arange(35 * 29, dtype="f4").reshape(35, 29)
Moments = collections.namedtuple("Moments", "count mu")
TYPES = [
    "f8",
    "f4",
    "f2",
    "i8",
    "i4",
    "i2",
    "i1",
    "u8",
    "u4",
    "u2",
    "u1",
    "?",
    "c8",
    "c16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
]
INTEGERS = [
    sign * 2**bits + by
    for bits in (0, 5, 7, 8, 15, 16, 31, 32)
    for sign in (1, -1)
    for by in (-1, 0)
]
TREE = {
    "arrays": {name: W.astype(name) for name in TYPES},
    "odd": {
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3)),
        "größe": W.T,
        "long": np.ones(9000),
    },
    "opt_state": (Moments(np.array(3), [W, {"on": True}]), ()),
    "integers": [*INTEGERS, 2**64 - 1, -(2**63)],
    "texts": ["x" * n for n in (0, 31, 32, 255, 256, 65536)],
    "values": {"lr": 0.1, "no": None, "z": 1 + 2j, "raw": b"\xff", "best": np.float32(0.5), 3: 1.0},
    "config": {"a.b": 1, "a": 2},
}


def packed(tree, **options):
    return written(tree, "msgpack", **options)


def restored(path):
    return serialization.msgpack_restore(Path(path).read_bytes())


def array_of(shape, dtype, data):
    return msgpack.ExtType(1, msgpack.packb([shape, dtype, data]))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 250)
    monkeypatch.setattr(flax_writer, "CHUNK_BYTES", 250)


def test_a_file_loads_as_flax_restores_it():
    data = serialization.to_bytes(TREE)
    ours, theirs = ptfile.load(data), serialization.msgpack_restore(data)
    assert signature(ours) == signature(theirs)
    for key in ("integers", "texts", "values"):
        assert repr(ours[key]) == repr(theirs[key])


@pytest.mark.parametrize("tree", [W, [W, {"b": W}], {"step": 1}], ids=["bare", "list", "values"])
def test_any_root_is_recognised_without_a_suffix(tree):
    with ptfile.open(put("checkpoint_7", serialization.msgpack_serialize(tree))) as checkpoint:
        assert checkpoint.format == "msgpack" and signature(checkpoint.tree) == signature(tree)


def test_random_bytes_are_not_taken_for_msgpack():
    chance = random.Random(0)
    for first in [*range(0x81, 0xA0), 0xC7, 0xD8, 0xDE, 0xDF] * 10:
        with pytest.raises(ptfile.NotACheckpointError):
            ptfile.open(bytes([first]) + chance.randbytes(600))


@pytest.mark.parametrize("name", ["int4", "uint4", "float4_e2m1fn", "float8_e4m3b11fnuz"])
def test_a_type_that_torch_lacks_is_decoded(name):
    array = np.array([[0, 1, 3], [-2, 4, 6]]).astype(getattr(ml_dtypes, name))
    with ptfile.open(serialization.to_bytes({"w": array})) as checkpoint:
        assert checkpoint["w"].encoding == name
        assert checkpoint["w"].numpy().tolist() == array.astype("f4").tolist()


def test_chunks_are_one_tensor_in_numeric_order(small_chunks):
    tree = msgpack.unpackb(serialization.to_bytes({"w": LARGE}))
    tree["w"]["chunks"] = dict(sorted(tree["w"]["chunks"].items()))
    data = msgpack.packb(tree)
    assert np.array_equal(ptfile.open(data)["w"][3:20, 5], LARGE[3:20, 5])
    loaded = ptfile.load(data)["w"]
    assert type(loaded) is np.ndarray and np.array_equal(loaded, LARGE)
    del tree["w"]["chunks"]["16"]
    with pytest.raises(ptfile.CorruptError, match=r"tensor 'w'.*do not fit the shape"):
        ptfile.open(msgpack.packb(tree))


def test_listing_seeks_over_arrays_and_needs_no_numpy():
    data = serialization.to_bytes({str(i): np.zeros(1 << 18, "f4") for i in range(4)})
    file = CountingFile(data)
    assert len(ptfile.open(file)) == 4 and file.count < 500_000
    code = "import ptfile, sys; ptfile.open(sys.argv[1]); print('numpy' in sys.modules)"
    assert python(code, put("m.msgpack", data)) == "False\n"


def test_wrappers_and_folders_open():
    data = serialization.to_bytes({"a": {"w": W}})
    put("model/flax_model.msgpack", data)
    for source in (gzip.compress(data), zipped({"flax_model.msgpack": data}), "model"):
        assert signature(ptfile.load(source)) == signature({"a.w": W})


def test_every_cut_is_truncated():
    data = serialization.to_bytes({"params": {"w": W, "n": 300}, "b": W})
    for length in range(8, len(data)):
        with pytest.raises(ptfile.TruncatedError):
            ptfile.open(data[:length])


def test_salvage_keeps_what_lies_before_the_cut_and_no_half_of_an_array(small_chunks):
    data = serialization.to_bytes({"a": W, "b": LARGE, "c": W})
    report = ptfile.convert(data[:2000], "out.npz", salvage=True)
    assert report.lost == ("b", "(the rest)")
    assert signature(ptfile.load("out.npz")) == signature({"a": W})


@pytest.mark.parametrize(
    ("bad", "error", "words"),
    [
        (array_of([500, 4], "float32", W.tobytes()), ptfile.CorruptError, "48 bytes do not fit"),
        (array_of([-1], "float32", b""), ptfile.CorruptError, "negative"),
        (array_of([1], "datetime64[s]", bytes(8)), ptfile.UnsupportedError, "datetime64"),
    ],
)
def test_a_bad_array_is_named_and_the_rest_is_salvaged(bad, error, words):
    data = msgpack.packb({"good": array_of([3, 4], "float32", W.tobytes()), "bad": bad})
    with pytest.raises(error, match=f"tensor 'bad'.*{words}"):
        ptfile.load(data)
    assert ptfile.convert(data, "out.npz", salvage=True).lost == ("bad",)
    assert list(ptfile.load("out.npz")) == ["good"]


def test_a_key_that_occurs_twice_is_refused():
    with pytest.raises(ptfile.CorruptError, match="'aa' occurs twice"):
        ptfile.open(serialization.to_bytes({"aa": W, "ab": W}).replace(b"\xa2ab", b"\xa2aa"))


def test_depth_and_counts_are_bounded():
    start = serialization.to_bytes({"w": W, "x": None})[:-1]
    assert list(ptfile.open(start + b"\x91" * 5000 + b"\0")) == ["w"]
    with pytest.raises(ptfile.LimitError, match="nesting"):
        ptfile.open(start + b"\x91" * 5000 + b"\0", limits=ptfile.Limits(nesting=100))
    with pytest.raises(ptfile.TruncatedError):
        ptfile.open(start + b"\xdd\xff\xff\xff\xff\0")


def test_save_writes_the_bytes_that_flax_writes():
    assert packed(TREE) == streamed(TREE, "msgpack") == serialization.to_bytes(TREE)


@pytest.mark.parametrize("array", [LARGE, LARGE.T, LARGE.astype(">f8")], ids=["C", "F", "swapped"])
def test_large_arrays_are_chunked_as_flax_chunks_them(array, small_chunks):
    tree, seen = {"a": {"w": array}, "fits": np.ones(250, "u1")}, []
    data = packed(tree, progress=lambda done, total: seen.append((done, total)))
    assert data == serialization.to_bytes(tree | {"a": {"w": array.astype(array.dtype.name)}})
    assert seen[-1] == (len(data), len(data))


def test_a_chunked_array_is_written_in_constant_memory():
    ptfile.save({"w": np.broadcast_to(np.float32(1), (1 << 13, 1 << 12))}, "big.safetensors")
    code = """import os, ptfile, ptfile.formats.foreign.flax.writer as w; w.CHUNK_BYTES = 100_000_000
ptfile.convert("big.safetensors", open(os.devnull, "wb"), format="msgpack")"""
    assert peak_megabytes(code) < 70


def test_dots_become_levels():
    ptfile.save({"a.b.w": W, "c": {"d.e": W, "d.n": 1}, "a.f": torch.ones(1)}, "m.msgpack")
    levels = {"a": {"b": {"w": W}, "f": np.ones(1, "f4")}, "c": {"d": {"e": W, "n": 1}}}
    assert Path("m.msgpack").read_bytes() == serialization.to_bytes(levels)
    assert ptfile.load(packed({})) == serialization.msgpack_restore(packed({})) == {}


def test_a_torch_model_is_ported_to_linen():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.ReLU(), torch.nn.Linear(5, 2))
    torch.save({"model": net.state_dict(), "epoch": 3}, "net.pt")
    renames = ["--rename", r"^model\.(\d)=params.layers_\1", "--rename", "weight$=kernel"]
    run("convert", "net.pt", "net.msgpack", *renames, "--transpose", "params.*.kernel")
    module = linen.Sequential([linen.Dense(5), linen.relu, linen.Dense(2)])
    layers = {name: {"kernel": 0, "bias": 0} for name in ("layers_0", "layers_2")}
    state = serialization.from_bytes(
        {"params": layers, "epoch": 0}, Path("net.msgpack").read_bytes()
    )
    assert state.pop("epoch") == 3
    np.testing.assert_allclose(module.apply(state, W), net(torch.tensor(W)).detach(), atol=1e-5)


def test_a_map_and_a_cast_work_on_whole_names():
    entry = {"from": "net.{n}.weight", "to": "params.Dense_{n}.kernel"}
    source = serialization.to_bytes({"net": [{"weight": W}]})
    report = ptfile.convert(
        source, "m.msgpack", map={"version": 1, "tensors": [entry]}, dtype="bf16"
    )
    assert [(t.name, t.source_name) for t in report.tensors] == [
        ("params.Dense_0.kernel", "net.0.weight")
    ]
    kernel = restored("m.msgpack")["params"]["Dense_0"]["kernel"]
    assert kernel.dtype == "bfloat16" and kernel.tolist() == W.tolist()


def test_convert_makes_objects_plain_and_reports_them_and_ties():
    w, args = torch.ones(2), argparse.Namespace(device=torch.device("cpu"), tags={"a"})
    torch.save({"embed.w": w, "head.w": w, "args": args}, "a.pt")
    report = ptfile.convert("a.pt", "a.msgpack")
    assert restored("a.msgpack")["args"] == {"device": "cpu", "tags": {"0": "a"}}
    assert [(change.kind, change.name) for change in report.changes] == [
        *(("object", name) for name in ("args", "args.device", "args.tags")),
        ("tie", "head.w"),
    ]
    assert restored("a.msgpack")["head"]["w"].tolist() == [1, 1]
    ptfile.convert("a.pt", "b.msgpack", tied="drop")
    assert list(restored("b.msgpack")) == ["embed", "args"]


LOOP = {"w": W}
LOOP["self"] = LOOP


@pytest.mark.parametrize(
    ("tree", "words"),
    [
        ({"a": W, "a.b": W}, "both 'a' and 'a.b'"),
        ({"a.b.c": W, "a.b": 1}, "both 'a.b' and 'a.b.c'"),
        ({"a": {"n": 1}, "a.b": W}, "both 'a' and 'a.b'"),
        ({"a": {1: 1, "1": 2}}, "both be 'a.1'"),
        ({"n": [2**64]}, "64 bits at 'n.0'"),
        ({"t": "\ud800"}, "Unicode"),
        ({"a.__msgpack_chunked_array__": W}, "keeps for itself"),
        ({"a." * 500: W}, "200 levels"),
        ({"args": argparse.Namespace()}, "Namespace at 'args'"),
        ({"s": torch.eye(2).to_sparse()}, "sparse_coo tensor"),
        ({"m": torch.ones(1, device="meta")}, "meta tensor"),
        ({"p": torch.zeros(2, dtype=torch.float4_e2m1fn_x2)}, "dtype float4"),
        (LOOP, "holds itself at 'self'"),
        (3, "only the int"),
    ],
)
def test_what_msgpack_cannot_hold_is_refused(tree, words):
    with pytest.raises(ptfile.UnsupportedError, match=words):
        ptfile.save(tree, "m.msgpack")
    assert not files_here()


def test_objects_cannot_be_kept():
    with pytest.raises(ptfile.UsageError, match="msgpack holds only tensors and plain values"):
        ptfile.convert(written(), "m.msgpack", objects="keep")


def test_shared_values_are_not_repeated_without_limit():
    bomb = ["x" * 100_000]
    for _ in range(40):
        bomb = [bomb, bomb]
    with pytest.raises(ptfile.LimitError):
        ptfile.convert(written({"w": W, "bomb": bomb}), "m.msgpack")


def test_a_model_folder_gets_flaxs_file_names():
    ptfile.save(STATE, "source/")
    put("source/config.json", b"{}")
    run("convert", "source", "out/", "--format", "msgpack")
    assert sorted(p.name for p in Path("out").iterdir()) == ["config.json", "flax_model.msgpack"]
    assert signature(restored("out/flax_model.msgpack")) == signature(STATE)
    ptfile.save(STATE, "shards", format="msgpack", max_shard_size=100)
    index = json.loads(Path("shards/flax_model.msgpack.index.json").read_text())["weight_map"]
    assert np.array_equal(
        restored(f"shards/{index['head/weight']}")["head"]["weight"], STATE["head.weight"]
    )
    with quiet(), pytest.raises(ptfile.UnsupportedError, match="both"):
        ptfile.save({"a": W, "a.b": W}, "bad", format="msgpack", max_shard_size=1)


def test_shards_open_again_and_may_lie_beside_torchs():
    ptfile.save(STATE, "both", max_shard_size=100)
    ptfile.save(STATE, "alone", format="msgpack", max_shard_size=100)
    assert signature(ptfile.load("alone")) == signature(STATE)
    assert run("convert", "alone", "both/", "--format", "msgpack")[1].count("warning") == 0


def test_a_dot_in_the_key_of_a_level_is_refused():
    with pytest.raises(ptfile.UnsupportedError, match=r"'params.layers.0' would become levels"):
        ptfile.save({"params": {"layers.0": {"kernel": np.ones(2)}}}, "out.msgpack")
