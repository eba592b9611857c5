"""Lua Torch's files. No Lua is at hand, so `dumped` writes them as torch7's File.lua does."""

import hashlib
import json
import pickle
import struct

import numpy as np
import pytest

import ptfile
from tests.support import FIXTURES, CountingFile, put, quiet, run, signature

W = np.arange(12, dtype="f4").reshape(3, 4)


class Table(dict):
    """It can be a key, as in Lua."""

    __hash__, __eq__ = object.__hash__, object.__eq__


class Lua:
    """An object or a function. Bytes in its body are written as they are."""

    def __init__(self, name, *body, tag=4):
        self.tag, self.body = tag, (text("V 1") + text(name) if tag == 4 else text(name), *body)


def text(value):
    return struct.pack("<i", len(value)) + value.encode("latin-1")


def dumped(value, ids=None):
    ids = {} if ids is None else ids
    if isinstance(value, bytes):
        return value
    if value is None or isinstance(value, bool):
        return bytes(4) if value is None else struct.pack("<2i", 5, value)
    if isinstance(value, int | float | str):
        return b"\2\0\0\0" + text(value) if isinstance(value, str) else struct.pack("<id", 1, value)
    is_known, tag = id(value) in ids, value.tag if isinstance(value, Lua) else 3
    head = struct.pack("<2i", tag, ids.setdefault(id(value), len(ids) + 1))
    if is_known:
        return head
    if isinstance(value, Lua):
        body = value.body
    else:
        pairs = value.items() if isinstance(value, dict) else enumerate(value, 1)
        body = [struct.pack("<i", len(value)), *(item for pair in pairs for item in pair)]
    return (head[:4] if tag == 6 else head) + b"".join(dumped(part, ids) for part in body)


def storage(array=W, kind="Float"):
    return Lua(f"torch.{kind}Storage", struct.pack("<q", array.size), array.tobytes())


def view(base, shape=(3, 4), strides=(4, 1), offset=0, kind="Float"):
    head = struct.pack(f"<i{2 * len(shape) + 1}q", len(shape), *shape, *strides, offset + 1)
    return Lua(f"torch.{kind}Tensor", head, base)


def linear():
    return Lua("nn.Linear", {"weight": view(storage()), "train": False})


def graph(layers):
    """An nn.gModule in which each node feeds the next two."""
    data = [Table(module=linear(), mapindex={}) for _ in range(layers)]
    children = [{} for _ in data]
    nodes = [
        Lua("nngraph.Node", {"data": d, "children": c}) for d, c in zip(data, children, strict=True)
    ]
    for at in range(layers):
        for place, node in enumerate(nodes[at + 1 : at + 3], 1):
            children[at] |= {node: place, place: node}
        for place, parent in enumerate(data[max(at - 2, 0) : at], 1):
            data[at]["mapindex"] |= {parent: place, place: parent}
    return Lua("nn.gModule", {"forwardnodes": nodes, "backwardnodes": nodes[::-1]})


@pytest.mark.parametrize("name", ["tables", "unversioned"])
def test_a_sample_has_the_tensors_that_torchfile_gives(name):
    path = FIXTURES / "neighbours" / "t7" / f"{name}.t7"
    expected = json.loads(path.with_suffix(".t7.expected.json").read_text())["tensors"]
    found = {
        name: {"dtype": dtype, "shape": list(shape), "sha256": hashlib.sha256(data).hexdigest()}
        for name, dtype, shape, data in signature(ptfile.load(path))
    }
    assert found == expected


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("Half", "f2"), ("Char", "i1"), ("Cuda", "f4"), ("CudaLong", "i8"), ("CudaHalf", "f2")],
)
def test_a_class_gives_the_dtype(kind, dtype):
    data = dumped(view(storage(W.astype(dtype), kind), kind=kind))
    assert signature(ptfile.load(data)) == signature(W.astype(dtype))


def test_an_object_is_an_opaque_that_is_indexed_as_in_lua():
    tree = ptfile.load(dumped(Lua("nn.Sequential", {"modules": [linear()], "n": 2, "raw": "\xff"})))
    assert tree.class_ == "nn.Sequential" and tree.modules[0].class_ == "nn.Linear"
    assert (repr(tree.n), tree["raw"], tree.modules[0].train) == ("2", b"\xff", False)
    assert np.array_equal(tree["modules"][0].weight, W)


def test_views_share_their_storage_and_can_be_pickled():
    base = storage()
    path = put("m.t7", dumped({"t": view(base, (4, 3), (1, 4)), "row": view(base, (4,), (1,), 4)}))
    tree = ptfile.load(path)
    assert signature(tree) == signature({"t": W.T, "row": W[1]})
    assert np.shares_memory(tree["t"], tree["row"])
    with ptfile.open(path) as checkpoint:
        assert np.array_equal(pickle.loads(pickle.dumps(checkpoint["t"])), W.T)


def test_listing_seeks_over_storages():
    file = CountingFile(dumped([storage(np.zeros(1 << 18, "f4")) for _ in range(4)]))
    assert len(ptfile.open(file)) == 4 and file.count < 500_000


def test_a_list_may_hold_itself_and_a_table_may_be_a_key():
    loop, key = [view(storage())], Table(n=1)
    loop.append({"up": loop, key: 5})
    tree = ptfile.load(dumped(loop))
    assert type(tree) is list and tree[1]["up"] is tree
    assert [(k.n, v) for k, v in tree[1].items() if k != "up"] == [(1, 5)]


def test_tds_containers_are_lists_and_dicts():
    vec = Lua("tds.Vec", struct.pack("<q", 2), None, view(storage()))
    counter = Lua("tds.AtomicCounter", struct.pack("<q", 7))
    tree = ptfile.load(dumped(Lua("tds.Hash", struct.pack("<q", 2), "v", vec, 10, counter)))
    assert tree["v"][0] is None and tree[10] == 7 and signature(tree) == signature({"v.1": W})


@pytest.mark.parametrize("tag", [6, 7, 8])
def test_a_function_stays_data_and_scan_reports_it(tag):
    function = Lua("\x1bLJ", [{"name": "w", "value": view(storage())}], tag=tag)
    path = put("f.t7", dumped({"model": linear(), "hook": function}))
    with quiet(), ptfile.open(path) as checkpoint:
        assert list(checkpoint) == ["model.weight"]
        assert checkpoint.tree["hook"].bytecode == b"\x1bLJ"
    assert len(ptfile.open(path, all_tensors=True)) == 2
    assert ptfile.scan(path).code == ("a Lua function at hook",)
    assert "could run" in run("scan", path, status=1)[0]
    assert ptfile.scan(dumped(function)).has_code and ptfile.scan(dumped(linear())).ok


def test_a_small_graph_names_every_path_and_converts_under_those_names():
    data = dumped(graph(4))
    names = list(ptfile.open(data))
    assert "forwardnodes.0.children.2.data.mapindex.1.module.weight" in names
    assert [tensor.name for tensor in ptfile.convert(data, "out.pt").tensors] == names


def test_a_large_graph_names_each_node_once():
    data, names = dumped(graph(40)), [f"forwardnodes.{n}.data.module.weight" for n in range(40)]
    with pytest.warns(ptfile.FileWarning, match="nngraph"):
        tree = ptfile.load(data)
        ptfile.convert(data, "out.safetensors")
        assert ptfile.diff(data, data).ok
    assert list(ptfile.flatten(tree)) == list(ptfile.load("out.safetensors")) == names
    node = tree.forwardnodes[5]
    assert (node.children, node.data["mapindex"]) == ([6, 7], [3, 4])


def test_every_cut_is_truncated():
    data = dumped({"model": linear(), "f": Lua("\x1bLJ", [], tag=8)})
    for length in range(8, len(data)):
        with pytest.raises(ptfile.TruncatedError):
            ptfile.open(data[:length])


def test_salvage_keeps_what_lies_before_the_cut():
    data = dumped(Lua("nn.Sequential", {"modules": [linear(), linear()]}))
    assert ptfile.convert(data[:-40], "out.npz", salvage=True).lost == ("(the rest)",)
    assert signature(ptfile.load("out.npz")) == signature({"modules.0.weight": W})


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (view(storage(), (4, 4)), "tensor 'bad'.*outside its storage"),
        (view(storage(), offset=-1), "offset is negative"),
        (view(storage(), kind="Int"), "no storage of that type"),
        (view(view(storage())), "no storage of that type"),
        (Lua("torch.FloatStorage", struct.pack("<q", -1)), "length is negative"),
        (Lua("my.Layer", b"\x63\0\0\0"), "'my.Layer' has a write method"),
    ],
)
def test_a_bad_value_is_refused(bad, words):
    with pytest.raises(ptfile.CorruptError, match=words):
        ptfile.open(dumped({"bad": bad}))


def test_depth_and_repeats_are_bounded():
    deep = b"".join(struct.pack("<4id", 3, n, 1, 1, 1.0) for n in range(1, 5000)) + bytes(4)
    assert ptfile.verify(deep).ok
    with pytest.raises(ptfile.LimitError, match="nesting"):
        ptfile.open(deep, limits=ptfile.Limits(nesting=100))
    with pytest.raises(ptfile.LimitError, match="view_bytes"):
        ptfile.convert(dumped(view(storage(), (1 << 40,), (0,))), "out.npz")
