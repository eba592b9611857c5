"""ONNX models, with the onnx package as the oracle."""

import gzip
import hashlib
import json
import os
import pickle
import random
import struct
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.numpy_helper import from_array, to_array
from safetensors.numpy import load_file

import ptfile
from ptfile.formats.foreign.onnx import graphs
from tests.support import CountingFile, flipped, put, python, quiet, run, zipped
from tests.webserver import WebServer

TYPES = [name for name in TensorProto.DataType.keys() if name not in ("UNDEFINED", "STRING")]  # noqa: SIM118
W, B = np.arange(600, dtype="f4").reshape(20, 30), np.array([3, -9, 2**40])


def graph(*tensors, nodes=(), sparse=()):
    return helper.make_graph(nodes, "g", [], [], tensors, sparse_initializer=sparse)


def model(*tensors, functions=(), **parts):
    made = helper.make_model(graph(*tensors, **parts), producer_name="tests", functions=functions)
    return made.SerializeToString()


def constant(output, array):
    return helper.make_node("Constant", [], [output], value=from_array(np.asarray(array)))


def typed(name, array):
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor(name, kind, array.shape, array.reshape(-1))


def external(name, array, location, **keys):
    tensor = from_array(array, name)
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **keys}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def varint(number):
    number %= 1 << 64
    digits = [number >> shift & 127 for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([digit | 128 for digit in digits[:-1]] + digits[-1:])


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def around(graph_bytes):
    """For what the onnx package does not write."""
    return b"\x08\x08" + field(7, graph_bytes) + field(8, b"\x10\x11")


def by_hand(kind, shape, fields):
    head = field(1, b"".join(map(varint, shape))) + b"\x10" + varint(kind) + field(8, b"w")
    return around(field(5, head + fields))


def same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def lists(source, **options):
    with ptfile.open(source, **options) as checkpoint:
        return {name: tensor.to_dense().tolist() for name, tensor in checkpoint.items()}


@pytest.mark.parametrize("is_raw", [True, False])
@pytest.mark.parametrize("kind", TYPES)
def test_every_type_has_the_values_that_onnx_gives(kind, is_raw):
    dtype = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, kind))
    is_small = kind.startswith(("FLOAT4", "FLOAT6")) or kind.endswith(("INT2", "INT4"))
    bits = (ml_dtypes.finfo if kind[0] == "F" else ml_dtypes.iinfo)(dtype).bits if is_small else 8
    noise = np.random.default_rng(0).integers(0, 2 if kind == "BOOL" else 1 << bits, 16_000, "u1")
    tensors = []
    for shape in ((), (0, 3), (2,), (9, 111)):
        array = noise.view(dtype)[: np.prod(shape, dtype=int)].reshape(shape)
        with quiet():
            tensors.append(from_array(array, str(shape)) if is_raw else typed(str(shape), array))
    loaded = ptfile.load(put("m.onnx", model(*tensors)))
    with ptfile.open("m.onnx") as checkpoint:
        for tensor in tensors:
            expected, lazy = to_array(tensor), checkpoint[tensor.name]
            if is_small:
                expected = expected.astype({"F": "f4", "I": "i1", "U": "u1"}[kind[0]])
            assert lazy.encoding == (kind if is_small else None)
            same(loaded[tensor.name], expected)
            same(pickle.loads(pickle.dumps(lazy)).numpy(), expected)
        same(lazy[3:8:2, 5:], expected[3:8:2, 5:])


def test_a_long_typed_field_is_listed_unread_and_then_read_in_any_part():
    chance = np.random.default_rng(0)
    array = chance.integers(-(2**63), 2**63, (400, 300)) >> chance.integers(0, 64, (400, 300))
    file = CountingFile(model(typed("w", array), from_array(np.zeros(10**6, "f4"), "raw")))
    with ptfile.open(file) as checkpoint:
        assert file.count < 100_000
        same(checkpoint["w"][123:345, ::7], array[123:345, ::7])
    ptfile.convert(file.getvalue(), "out.safetensors")
    same(load_file("out.safetensors")["w"], array)


@pytest.mark.parametrize(
    "kind, number, wire_type, encode",
    [
        (TensorProto.FLOAT, 4, 5, struct.Struct("<f").pack),
        (TensorProto.DOUBLE, 10, 1, struct.Struct("<d").pack),
        (TensorProto.INT16, 5, 0, varint),
        (TensorProto.INT64, 7, 0, varint),
    ],
)
def test_numbers_may_be_unpacked_or_packed_in_several_pieces(kind, number, wire_type, encode):
    numbers = [encode(n) for n in range(-5000, 15_000)]
    unpacked = [bytes([number << 3 | wire_type]) + each for each in numbers]
    mixed = [field(number, b"".join(numbers[:9])), *unpacked[9:-1], field(number, numbers[-1])]
    for fields in (unpacked, mixed):
        data = by_hand(kind, (100, 200), b"".join(fields))
        expected = to_array(onnx.load_from_string(data).graph.initializer[0])
        same(ptfile.load(data)["w"], expected)
        same(ptfile.open(data)["w"][50], expected[50])


@pytest.mark.parametrize(
    "kind, shape, fields, words",
    [
        (1, [3], field(9, bytes(8)), r"8 bytes do not fit float32\[3\]"),
        (1, [3], b"", "0 bytes do not fit"),
        (1, [-1], b"", "negative"),
        (7, [2**40], field(7, b"\1\2"), "cannot be the 1099511627776 numbers"),
        (7, [2], field(7, b"\1\2\3"), "3 numbers, and its shape needs 2"),
        (7, [2], field(7, b"\1\2\x83"), "does not end"),
        (7, [2], field(7, b"\1" + b"\x80" * 10 + b"\1"), "more than 10 bytes"),
        (8, [2], field(6, b"a"), "1 strings do not fit"),
        (99, [1], field(9, b"a"), "ONNX type 99"),
        (2, [1], field(3, b"") + field(9, b"a"), "segment"),
    ],
)
def test_a_tensor_that_cannot_be_read_is_named(kind, shape, fields, words):
    data = by_hand(kind, shape, fields)
    with pytest.raises(ptfile.Error, match=f"'w'.*{words}"):
        ptfile.load(data)
    assert [problem.tensors for problem in ptfile.verify(data).problems] == [("w",)]


def nested_model():
    inner = helper.make_node("Loop", [], ["out"], body=graph(nodes=[constant("c", 1)]))
    sides = {"else_branch": graph(from_array(B, "w")), "then_branch": graph(nodes=[inner])}
    nodes = [
        *(constant(f"k{index}", [index % 2]) for index in range(5)),
        *(helper.make_node("Cast", ["x"], [f"y{index}"], to=1) for index in range(3)),
        helper.make_node("If", [], ["o"], name="pick", **sides),
        helper.make_node("ConstantOfShape", [], ["zeros"], value=from_array(np.zeros(1))),
        helper.make_node("Constant", [], ["plain"], value_float=1.5),
        *(helper.make_node("Own", [], [name], table=from_array(B)) for name in "uv"),
        helper.make_node("Own", [], ["many"], parts=[from_array(B[:1]), from_array(B[1:])]),
    ]
    function = helper.make_function("my", "Scale", [], [], [constant("by", 2)], [])
    made = onnx.load_from_string(model(from_array(B, "w"), nodes=nodes, functions=[function]))
    made.training_info.add().algorithm.initializer.append(from_array(np.array(7), "rate"))
    return made.SerializeToString()


def test_tensors_are_named_by_the_nodes_and_functions_that_hold_them():
    assert list(lists(nested_model()).items()) == [
        *((f"k{index}", [index % 2]) for index in range(5)),
        ("pick.else_branch.w", B.tolist()),
        ("pick.then_branch.out.body.c", 1),
        ("u.table", B.tolist()),
        ("v.table", B.tolist()),
        ("many.parts.0", [3]),
        ("many.parts.1", [-9, 2**40]),
        ("w", B.tolist()),
        ("training_info.0.algorithm.rate", 7),
        ("my.Scale.by", 2),
    ]


def test_the_shortcut_for_nodes_finds_what_the_general_path_does(monkeypatch):
    def outcome(data):
        try:
            with quiet():
                return repr(lists(data))
        except ptfile.Error:
            return None

    data, chance = nested_model(), random.Random(0)
    files = [data, *(flipped(data, at, chance.randrange(8)) for at in range(12, 400, 2))]
    quick = list(map(outcome, files))
    monkeypatch.setattr(graphs.GraphWalk, "_settled_at_a_glance", lambda *_: False)
    # The general path also sees damage in nodes that hold nothing.
    pairs = [(a, b) for a, b in zip(quick, map(outcome, files), strict=True) if b]
    assert len(pairs) > 50 and all(a == b for a, b in pairs)


def test_deep_graphs_need_no_stack_and_are_bounded():
    inner = field(5, from_array(B, "w").SerializeToString())
    for _ in range(1500):
        inner = field(1, field(5, field(6, inner)))
    assert lists(around(inner)) == {"." * 3000 + "w": B.tolist()}
    with pytest.raises(ptfile.LimitError, match="nesting"):
        ptfile.open(around(inner), limits=ptfile.Limits(nesting=1000))


def test_a_small_file_cannot_ask_for_many_long_names():
    node = field(3, b"n" * 100_000) + field(5, field(10, b"") * 5000)
    with pytest.raises(ptfile.LimitError, match="expansion"):
        ptfile.open(around(field(1, node)))


def test_repeated_names_are_all_kept():
    data = model(*(from_array(np.array(i), name) for i, name in enumerate(["w", "w#2", "w"])))
    with pytest.warns(ptfile.FileWarning, match="names repeat.*'w'"):
        assert lists(data) == {"w": 0, "w#2": 1, "w#3": 2}


def test_strings_are_plain_values_whose_loss_is_reported():
    data = model(from_array(np.array(["cat", "dög"], object), "labels"), from_array(B, "b"))
    assert ptfile.load(data)["labels"] == ["cat", "dög"] and list(lists(data)) == ["b"]
    assert "labels" in "".join(run("convert", put("m.onnx", data), "out.safetensors"))


@pytest.mark.parametrize("store", [lambda name, array: from_array(array, name), typed])
@pytest.mark.parametrize("index", [np.flatnonzero, np.argwhere])
def test_a_sparse_tensor_reaches_numpy_and_torch(index, store):
    import torch

    dense = (W * (W % 7 == 1)).reshape(4, 5, 30)
    parts = store("s", dense[dense != 0]), store("", index(dense))
    sparse = helper.make_sparse_tensor(*parts, dense.shape)
    node = helper.make_node("Constant", [], ["c"], sparse_value=sparse)
    path = put("m.onnx", model(nodes=[node], sparse=[sparse]))
    ptfile.convert(path, "out.pt")
    for name in "sc":
        same(pickle.loads(pickle.dumps(ptfile.load(path)[name])).to_dense(), dense)
        for tree in (torch.load("out.pt"), ptfile.load(path, framework="torch")):
            same(tree[name].to_dense().numpy(), dense)


@pytest.mark.parametrize("index", [[6], [-1], [[0, 3]]])
def test_a_sparse_index_out_of_bounds_is_damage(index):
    parts = from_array(np.ones(1), "s"), from_array(np.array(index))
    (problem,) = ptfile.verify(model(sparse=[helper.make_sparse_tensor(*parts, [2, 3])])).problems
    assert "out of bounds" in problem.message


def test_metadata_has_the_models_fields_and_properties():
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    facts = {"ir_version": 8, "producer_name": "pytorch", "producer_version": "2.1", "domain": "d"}
    made = helper.make_model(graph(from_array(B, "b")), opset_imports=opsets, **facts)
    helper.set_model_props(made, {"author": "Zoë", "domain": "vision"})
    path = put("m.onnx", made.SerializeToString())
    assert ptfile.open(path).metadata == facts | {
        "author": "Zoë",
        "domain": "vision",
        "domain#2": "d",
        "opset_import": {"ai.onnx": 17, "com.microsoft": 1},
    }
    assert json.loads(run("info", path, "--json")[0])["writer"] == ["pytorch 2.1"]


def test_a_model_that_is_cut_anywhere_is_truncated():
    data = model(from_array(B, "b"), typed("t", B), nodes=[constant("c", B)])
    for length in range(4, len(data)):
        with pytest.raises(ptfile.TruncatedError):
            ptfile.open(data[:length])


def test_what_lies_before_a_cut_is_salvaged():
    data = model(from_array(B, "b"), from_array(W, "w"))
    assert ("w",) in [problem.tensors for problem in ptfile.verify(data[:-99]).problems]
    for length, names in ((-99, ["b"]), (data.rindex(b"\x42"), ["b", "w"])):
        ptfile.convert(data[:length], f"{len(names)}.pt", salvage=True)
        assert list(lists(f"{len(names)}.pt")) == names


def test_fields_may_come_in_any_order_and_other_protobufs_are_no_models():
    body = field(7, graph(from_array(B, "b")).SerializeToString())
    assert lists(field(8, b"\x10\x11") + body + b"\x08\x08") == {"b": B.tolist()}
    core_ml = b"\x08\x04" + field(2, field(1, b"input"))
    for data in (core_ml, from_array(W).SerializeToString(), b":) " * 99, b"B:" * 999):
        with pytest.raises(ptfile.NotACheckpointError):
            ptfile.open(data)


def with_data(location="w.data", **keys):
    tensors = [
        external("w", W, location, **keys),
        external("b", B, location, offset=W.nbytes, length=B.nbytes, **keys),
    ]
    return {"model.onnx": model(*tensors), location: W.tobytes() + B.tobytes()}


BOTH = {"w": W.tolist(), "b": B.tolist()}


@pytest.mark.parametrize("location", ["model.onnx_data", "deep/w #1.bin", "./w"])
def test_external_data_is_found_in_folders_archives_and_on_servers(location):
    files = {os.path.normpath(name): data for name, data in with_data(location).items()}
    for name, data in files.items():
        put(f"m/{name}", data)
    inner = {f"top/{name}": data for name, data in files.items()}
    with WebServer(".") as server:
        sources = ["m/model.onnx", "m", zipped(files), zipped(inner, zipfile.ZIP_DEFLATED)]
        for source in (*sources, f"{server.url}/m/model.onnx"):
            assert lists(source) == BOTH and ptfile.verify(source).ok


def test_an_archives_checksum_covers_external_data():
    with pytest.raises(ptfile.ChecksumError, match=r"w\.data"):
        ptfile.load(flipped(zipped(with_data()), W))


def test_a_stated_sha1_is_checked():
    files = with_data(checksum=hashlib.sha1(W.tobytes() + B.tobytes()).hexdigest())
    for name, data in files.items():
        put(name, data)
    assert ptfile.verify("model.onnx").checksums
    same(pickle.loads(pickle.dumps(ptfile.open("model.onnx")["w"])).numpy(), W)
    put("w.data", flipped(files["w.data"], 5))
    with pytest.raises(ptfile.ChecksumError, match="SHA-1"):
        ptfile.load("model.onnx", mmap=True)
    same(ptfile.load("model.onnx", verify=False)["b"], B)


@pytest.mark.parametrize(("location", "checksum"), [("./w.data", ""), ("w.data", "2" * 40)])
def test_a_stated_sha1_counts_whatever_other_tensors_say_of_the_file(location, checksum):
    files = with_data(checksum="1" * 40)
    changed = onnx.load_from_string(files["model.onnx"])
    for entry in changed.graph.initializer[0].external_data:
        entry.value = {"location": location, "checksum": checksum}.get(entry.key, entry.value)
    put("w.data", files["w.data"])
    with pytest.raises(ptfile.ChecksumError, match="SHA-1"):
        ptfile.load(put("model.onnx", changed.SerializeToString()))


@pytest.mark.parametrize(
    "data, error, words",
    [
        (None, ptfile.CorruptError, r"w\.data' is missing"),
        (W.tobytes(), ptfile.TruncatedError, r"w\.data.*'b'.*truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", ptfile.NotACheckpointError, "lfs pull"),
    ],
    ids=["missing", "cut", "pointer"],
)
def test_a_bad_data_file_is_named(data, error, words):
    if data:
        put("w.data", data)
    for read in (ptfile.open, ptfile.load):
        with pytest.raises(error, match=words):
            read(put("model.onnx", with_data()["model.onnx"]))


def test_a_model_without_its_folder_says_what_it_needs():
    data = with_data()["model.onnx"]
    for source in (data, put("m.onnx.gz", gzip.compress(data))):
        with pytest.raises(ptfile.UnsupportedError, match=r"'w\.data'.*by its path"):
            ptfile.open(source)


def test_a_location_cannot_lead_outside_the_folder():
    outside = os.path.abspath(put("w.data", W.tobytes()))
    with WebServer(".") as server:
        for location in (
            "../w.data",
            "a/../../w.data",
            "..\\w.data",
            outside,
            f"{server.url}/w.data",
        ):
            path = put("m/model.onnx", model(external("w", W, location)))
            for source in (path, f"{server.url}/{path}"):
                with pytest.raises(ptfile.CorruptError, match="outside the folder"):
                    ptfile.open(source)
        assert {path for path, _ in server.requests} == {"/m/model.onnx"}


def link(name, target):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    os.symlink(os.path.relpath(target, os.path.dirname(name)), name)


@pytest.mark.parametrize("name, target", [("w.data", "m2/w.data"), ("up", "m2")])
def test_a_link_cannot_lead_outside_the_folder(name, target):
    put("m2/w.data", W.tobytes())
    link(f"m/{name}", target)
    put("m/model.onnx", model(external("w", W, "up/w.data" if name == "up" else name)))
    with pytest.raises(ptfile.CorruptError, match="link that points outside"):
        ptfile.open("m/model.onnx")


def test_links_are_followed_in_a_hugging_face_cache_and_to_where_the_model_lies():
    files, repo = with_data(), "hub/models--a--b"
    put(f"{repo}/blobs/1", files["model.onnx"])
    link(f"{repo}/blobs/2", put("hub/blobs/ab/abcd", files["w.data"]))  # shared between models
    link(f"{repo}/snapshots/main/onnx/model.onnx", f"{repo}/blobs/1")
    link(f"{repo}/snapshots/main/onnx/w.data", f"{repo}/blobs/2")
    for name, data in files.items():
        link(f"work/{name}", put(f"disk/{name}", data))
    assert lists(f"{repo}/snapshots/main/onnx/model.onnx") == lists("work/model.onnx") == BOTH


def test_the_same_bytes_are_tied_and_overlaps_are_bounded():
    put("w.data", W.tobytes() * 2)
    tensors = [external("a", W, "w.data"), external("b", W, "./w.data", offset=0)]
    assert "1 tied" in run("ls", put("m.onnx", model(*tensors)))[0]
    put("m.onnx", model(*(external(str(at), W, "w.data", offset=at) for at in range(99))))
    with pytest.raises(ptfile.LimitError, match="overlap"):
        ptfile.open("m.onnx", limits=ptfile.Limits(view_bytes=50_000))


def test_thousands_of_data_files_need_few_descriptors_and_listing_needs_no_numpy():
    pytest.importorskip("resource")
    tensors = [external(f"t{i}", B, put(f"t{i}", (B + i).tobytes())) for i in range(2000)]
    nibbles = from_array(np.ones(3, ml_dtypes.int4), "nibbles")
    put("m.onnx", model(*tensors, typed("typed", B), nibbles))
    python("""import resource, sys, ptfile
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
assert len(ptfile.open("m.onnx")) == 2002 and "numpy" not in sys.modules
ptfile.convert("m.onnx", "out.safetensors")""")
    found = load_file("out.safetensors")
    assert all((found[f"t{i}"] == B + i).all() for i in range(2000))


def test_a_remote_model_is_listed_with_a_request_for_each_large_tensor():
    large = np.zeros(250_000, "f4")
    nodes = [constant(f"c{index}", [index]) for index in range(3000)]
    nodes += [constant(f"large{index}", large) for index in range(5)]
    put("m.onnx", model(*(from_array(large, f"w{index}") for index in range(5)), nodes=nodes))
    with WebServer(".") as server:
        assert len(ptfile.open(f"{server.url}/m.onnx")) == 3010
        assert len(server.requests) <= 16 and server.sent < 600_000


def test_a_real_export_from_the_hub_has_the_values_that_onnx_gives():
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    made = onnx.load(path).graph
    expected = {n.output[0]: n.attribute[0].t for n in made.node if n.op_type == "Constant"}
    expected |= {tensor.name: tensor for tensor in made.initializer}
    run("convert", path, "out.safetensors")
    for found in (ptfile.load(path), load_file("out.safetensors")):
        assert found.keys() == expected.keys() and len(found) > 100
        for name, tensor in expected.items():
            same(found[name], to_array(tensor))


def one_node(operator, inputs=("x", "w"), **attributes):
    """The node comes thrice, so that the shortcut takes the last."""
    nodes = [helper.make_node(operator, inputs, [name], **attributes) for name in "abc"]
    return model(from_array(W, "w"), nodes=nodes)


@pytest.mark.parametrize(
    ("operator", "domain", "name", "value"),
    [
        ("LinearRegressor", "ai.onnx.ml", "coefficients", np.array([1, -2.5], "f4")),
        ("TreeEnsembleRegressor", "ai.onnx.ml", "nodes_featureids", B),
        ("TreeEnsembleRegressor", "ai.onnx.ml", "nodes_nodeids", np.arange(-9, 9000)),
        ("Binarizer", "ai.onnx.ml", "threshold", np.array(0.5, "f4")),
        ("TfIdfVectorizer", "", "pool_int64s", np.arange(50)),
        ("Constant", "", "value_floats", W.reshape(-1)),
        ("Constant", "", "value_float", np.array(2, "f4")),
    ],
)
def test_numbers_in_attributes_are_tensors_without_names(operator, domain, name, value):
    old, new = (one_node(operator, domain=domain, **{name: v.tolist()}) for v in (value, value + 1))
    assert list(lists(old)) == ["w"] and ptfile.verify(old).ok
    same(ptfile.load(old)["ATTRIBUTES"][f"c.{name}"], value)
    assert len(ptfile.diff(old, new, all_tensors=True).changed) == 3
    assert ptfile.diff(old, new, all_tensors=True, atol=1.5).ok
    assert len({ptfile.hash(data, all_tensors=True).digest for data in (old, new)}) == 2


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("LinearRegressor", {"domain": "ai.onnx.ml", "coefficients": [1.0, 2.0]}),
        ("Affine", {"domain": "my.ops", "gains": [0.5, 2.0]}),
        ("Constant", {"value_floats": [1.0, 2.0, 3.0]}),
    ],
)
def test_no_digest_leaves_out_weights_in_attributes(operator, attributes):
    large = from_array(np.ones(99, "f4"), "w")
    data = model(large, nodes=[helper.make_node(operator, [], ["y"], **attributes)])
    with pytest.raises(ptfile.UnsupportedError, match=r"unnamed data in 'ATTRIBUTES\.y\."):
        ptfile.hash(data)
    with ptfile.open(data) as checkpoint, pytest.raises(ptfile.UnsupportedError):
        ptfile.hash(checkpoint)
    assert ptfile.hash(data, exclude="ATTRIBUTES").digest == ptfile.hash(model(large)).digest


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("Constant", {"value_float": 0.5}),
        ("Constant", {"value_floats": [1.0, 1.0, 2.0, 2.0]}),
        ("Upsample", {"scales": [1.0, 1.0, 2.0, 2.0]}),
        ("Split", {"split": [1] * 40}),
    ],
)
def test_the_settings_that_exporters_write_stop_no_digest(operator, attributes):
    large = from_array(np.ones(99, "f4"), "w")
    data = model(large, nodes=[helper.make_node(operator, [], ["y"], **attributes)])
    assert ptfile.hash(data).digest == ptfile.hash(model(large)).digest


def test_packed_numbers_and_blobs_in_attributes_are_read():
    packed = {b"f": field(7, W.tobytes()), b"i": field(8, b"".join(map(varint, range(-3, 200))))}
    attributes = packed | {b"s": field(4, bytes(5000))}
    node = field(2, b"y") + b"".join(field(5, field(1, n) + v) for n, v in attributes.items())
    found = ptfile.load(around(field(1, node)))["ATTRIBUTES"]
    same(found["y.f"], W.reshape(-1))
    same(found["y.i"], np.arange(-3, 200))
    same(found["y.s"], np.zeros(5000, "u1"))


def test_diff_sees_settings_operators_and_wiring_but_not_how_nodes_were_found(monkeypatch):
    base = one_node("Gemm", alpha=1.0, pads=[1, 1], mode="x")
    assert list(ptfile.load(base)) == ["w"]
    for other in (
        one_node("Gemm", alpha=2.0, pads=[1, 1], mode="x"),
        one_node("Gemm", alpha=1.0, pads=[1, 0], mode="x"),
        one_node("Gemm", alpha=1.0, pads=[1, 1], mode="y"),
        one_node("Conv", alpha=1.0, pads=[1, 1], mode="x"),
        one_node("Gemm", ("w", "x"), alpha=1.0, pads=[1, 1], mode="x"),
    ):
        assert not ptfile.diff(base, other).ok
    assert ptfile.diff(base, one_node("Gemm", alpha=1.0, pads=[1, 1], mode="x", doc_string="!")).ok
    quick = [ptfile.open(data).metadata for data in (base, nested_model())]
    monkeypatch.setattr(graphs.GraphWalk, "_settled_at_a_glance", lambda *_: False)
    assert [ptfile.open(data).metadata for data in (base, nested_model())] == quick
