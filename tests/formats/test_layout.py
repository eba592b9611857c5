"""`save(layout=)` with torch as the judge of each choice, and `ls --layout`."""

import argparse
import io
import json
import pickletools
import struct
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import ptfile
from ptfile import Layout, lazy
from ptfile.formats.containers import zip_writer
from ptfile.formats.table import WRITABLE
from tests.oracle import (
    CLASSIC,
    DENSE,
    assert_same,
    assert_same_tree,
    bits,
    random_tensor,
    saved,
    trees,
)
from tests.support import (
    FIXTURES,
    STATE,
    files_here,
    flipped,
    members,
    peak_megabytes,
    put,
    run,
    signature,
    streamed,
    written,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:torch.quantize_per")
CONTAINERS = ("zip", "legacy", "tar")
KEEP = Layout(views="keep")
ANYWHERE = [{}, *({"protocol": n} for n in (1, 3, 4, 5)), {"device": "cuda:1"}]
ZIP_ONLY = [{"byteorder": "big"}, {"zip64": True}, {"compress": True}]
CHOICES = [
    *((format, choice) for format in CONTAINERS for choice in ANYWHERE),
    *((format, {"protocol": 4, "device": "mps"}) for format in CONTAINERS),
    *(("zip", choice) for choice in ZIP_ONLY),
    ("zip", {"byteorder": "big", "zip64": True, "compress": True, "protocol": 5, "device": "xpu"}),
]


def by_torch(data, map_location="cpu"):
    return torch.load(put("for_torch.pt", data), map_location, weights_only=False)


def places(tensors):
    """Strides, offset, the storage's size, and the first name on the same storage."""
    firsts, found = {}, {}
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage()
        first = firsts.setdefault(storage.data_ptr() or name, name)
        found[name] = (tensor.stride(), tensor.storage_offset(), storage.nbytes(), first)
    return found


def views_of(dtype="float32"):
    base, large = random_tensor(dtype, 4, 6), random_tensor(dtype, 300, 100, seed=1)
    return {
        "rows": base[1:3],
        "transposed": base.t(),
        "steps": base[::2, 1::3],
        "scalar": base[2, 3],
        "expanded": base[0].expand(3, 6),
        "nothing": base[2:2],
        "corner": large[7:9, 98:],
        "far_corner": large[290:, :2],
        "alone": random_tensor(dtype, 5, seed=2),
        "empty": base.new_empty(0, 3),
    }


def pickles_of(data, format):
    """The opcodes of the first pickle of each member, or of the stream's five."""
    if format == "zip":
        streams = [io.BytesIO(members(data)["archive/data.pkl"])]
    elif format == "tar":
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            streams = [io.BytesIO(archive.extractfile(member).read()) for member in archive]
    else:
        streams = [io.BytesIO(data)] * 5
    return [[(code, arg) for code, arg, _ in pickletools.genops(stream)] for stream in streams]


@pytest.mark.parametrize("format", WRITABLE)
def test_the_default_layout_changes_no_byte(format):
    assert written(format=format, layout=Layout()) == written(format=format)


@pytest.mark.parametrize("views", ["trim", "keep"])
@pytest.mark.parametrize(("format", "choice"), CHOICES, ids=str)
def test_torch_reads_each_choice_back(format, choice, views):
    layout, tags = Layout(views=views, **choice), set()
    tree = views_of() | {name: random_tensor(name, 3, 2).t() for name in CLASSIC}
    data = streamed(tree, format, layout=layout)
    found = by_torch(data, lambda storage, tag: tags.add(tag) or storage)
    assert_same(found, tree)
    assert tags == {layout.device}
    assert views == "trim" or places(found) == places(tree)
    for codes in pickles_of(data, format):
        stated = codes[0][1] if codes[0][0].name == "PROTO" else 1
        assert max(code.proto for code, _ in codes) <= stated == layout.protocol
    assert_same(ptfile.load(data), tree)
    assert ptfile.verify(data).ok
    assert written(tree, format, layout=layout, threads=1) == data


@pytest.mark.parametrize("format", CONTAINERS)
@pytest.mark.parametrize("source", ["numpy", "of torch", "zip", "legacy", "big", "loaded", "plain"])
def test_views_are_kept_whatever_they_come_as(source, format):
    tree, options = views_of(), {}
    expected = places(tree)
    if source == "numpy":
        owners = {
            t.untyped_storage().data_ptr(): t.new_empty(0).set_(t.untyped_storage()).numpy().copy()
            for t in tree.values()
        }
        held = {
            name: np.ndarray(
                t.shape,
                "f4",
                owners[t.untyped_storage().data_ptr()],
                4 * t.storage_offset(),
                [4 * s for s in t.stride()],
            )
            for name, t in tree.items()
        }
    elif source == "of torch":
        del tree["nothing"], tree["empty"], expected["nothing"], expected["empty"]
        held = {name: tensor.numpy() for name, tensor in tree.items()}
    elif source == "loaded":
        del tree["nothing"], tree["empty"], expected["nothing"], expected["empty"]
        held = ptfile.load(saved(tree))
    elif source == "plain":
        held, options = tree, {"objects": "plain"}
    elif source == "big":
        held = ptfile.open(written(tree, layout=Layout("keep", "big", compress=True)))
    else:
        held = ptfile.open(saved(tree, source))
    found = by_torch(written(held, format, layout=KEEP, **options))
    assert_same(found, tree)
    assert places(found) == expected


@pytest.mark.parametrize("dtype", DENSE)
def test_views_of_every_dtype_are_kept(dtype):
    tree = views_of(dtype)
    for source in (tree, ptfile.open(saved(tree))):
        found = torch.load(io.BytesIO(written(source, layout=KEEP)), weights_only=True)
        assert_same(found, tree)
        assert places(found) == places(tree)


@settings(max_examples=15)
@given(trees())
def test_kept_storages_are_those_that_torch_writes(tree):
    ours, theirs = written(tree, layout=KEEP), saved(tree)
    assert_same_tree(torch.load(io.BytesIO(ours)), tree)
    stored = [[v for k, v in members(d).items() if "/data/" in k] for d in (ours, theirs)]
    assert stored[0] == stored[1]


def test_numpy_s_own_ways_to_make_a_view_are_followed():
    base = np.arange(12, dtype=">i4").reshape(3, 4).copy("F")
    tree = {
        "whole": base,
        "broadcast": np.broadcast_to(base[1], (2, 4)),
        "windows": np.lib.stride_tricks.sliding_window_view(base[:, 2], 2),
        "reversed_row": base[2:3][::-1],
    }
    found = by_torch(written(tree, layout=KEEP))
    assert {n: t.tolist() for n, t in found.items()} == {n: a.tolist() for n, a in tree.items()}
    assert [place[1:] for place in places(found).values()] == [
        (n, 48, "whole") for n in (0, 1, 6, 2)
    ]
    assert [t.stride() for t in found.values()][:3] == [(1, 3), (0, 3), (1, 1)]


@pytest.mark.parametrize("format", ["zip", "legacy"])
def test_signs_quantized_views_and_parameters_are_kept(format):
    numbers = torch.tensor([1 + 2j, 3 - 4j, -5j])
    quantized = torch.quantize_per_tensor(torch.arange(12.0).reshape(3, 4), 0.5, 3, torch.qint32)
    tree = {
        "plain": numbers,
        "conj": numbers[1:].conj(),
        "neg": numbers.clone().conj().imag,
        "quantized": quantized[1:].t(),
        "parameter": torch.nn.Parameter(torch.rand(6)[2:]),
    }
    layout = KEEP._replace(byteorder="big" if format == "zip" else "little")
    for source in (tree, ptfile.open(saved(tree))):
        found = by_torch(written(source, format, layout=layout))
        assert places(found) == places(tree)
        assert all(torch.equal(found[name], tensor) for name, tensor in tree.items())
        assert found["conj"].is_conj() and found["neg"].is_neg()
        assert type(found["parameter"]) is torch.nn.Parameter


def test_what_is_computed_gets_a_storage_of_its_own():
    base = torch.arange(6.0).reshape(2, 3)
    tree = {"sum": lazy.weighted_sum([base.t()], [2]), "steps": torch.arange(9)[3::2]}
    with pytest.warns(ptfile.FileWarning, match="new storages: 'sum', 'cast'"):
        found = by_torch(written(tree | {"cast": base.t()}, layout=KEEP, dtype="float16"))
    assert_same(
        found, {"sum": 2 * base.t().half(), "steps": tree["steps"], "cast": base.t().half()}
    )
    assert places(found)["steps"] == ((2,), 3, 72, "steps")
    assert places(found)["cast"] == ((2, 1), 0, 12, "cast")


@pytest.mark.parametrize("source", ["safetensors", "npz", "msgpack", "pickle"])
def test_tensors_of_other_formats_can_be_kept(source):
    data = written(ptfile.open(written(format=source)), layout=KEEP)
    assert signature(ptfile.load(data)) == signature(ptfile.load(written(format=source)))


def test_a_kept_storage_is_checked_where_no_view_touches_it():
    base = np.arange(1000, dtype="i4")
    data = flipped(written({"tail": base[990:]}, layout=KEEP), base[5:9])
    with pytest.raises(ptfile.ChecksumError, match="tail"):
        written(ptfile.open(data), layout=KEEP)


def test_a_bare_part_of_a_storage_keeps_its_values():
    with ptfile.open(FIXTURES / "torch-1.0" / "storage_views.pt") as opened:
        with pytest.warns(ptfile.FileWarning, match="no safer"):
            data = written(opened.tree, objects="keep", layout=KEEP)
        assert signature(ptfile.load(data)) == signature(opened.tree)


def test_big_endian_storages_are_swapped_number_by_number():
    tree = {"i": np.array([1, 2], "i4"), "c": np.array([1 + 2j], "c8"), "b": np.array([1, 2], "u1")}
    records = members(written(tree, layout=Layout(byteorder="big")))
    assert records["archive/byteorder"] == b"big"
    assert [records[f"archive/data/{key}"] for key in range(3)] == [
        struct.pack(">2i", 1, 2),
        struct.pack(">2f", 1, 2),
        b"\1\2",
    ]


@pytest.mark.parametrize("compress", [False, True])
def test_zip64_puts_every_size_and_offset_in_the_wide_fields(compress):
    data = written(STATE | {"none": np.ones(0)}, layout=Layout(zip64=True, compress=compress))
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        assert archive.testzip() is None
        for entry in archive.infolist():
            wide = (entry.file_size, entry.compress_size, entry.header_offset)
            assert entry.extra == struct.pack("<HHQQQ", 1, 24, *wide)
            assert data[entry.header_offset + 30 + len(entry.filename) :][:4] == b"\1\0\x10\0"
    assert data[-14:-2] == b"\xff" * 12
    if not compress:
        assert_same(torch.load(put("wide.pt", data), mmap=True), STATE | {"none": np.ones(0)})


@pytest.mark.parametrize("threshold", [zip_writer.ZIP64_FROM, 5000])
def test_compression_deflates_and_takes_zip64_when_it_must(threshold, monkeypatch):
    monkeypatch.setattr(zip_writer, "ZIP64_FROM", threshold)
    tree, seen = {"w": np.arange(3_000_000, dtype="f4") % 7}, []
    ptfile.save(tree, "small.pt", layout=Layout(compress=True), progress=lambda *p: seen.append(p))
    with zipfile.ZipFile("small.pt") as archive:
        kinds = {(entry.compress_type, bool(entry.extra)) for entry in archive.infolist()}
    assert kinds == {(zipfile.ZIP_DEFLATED, threshold == 5000)}
    assert Path("small.pt").stat().st_size < 200_000 and seen[-1][0] == seen[-1][1]
    assert_same(torch.load("small.pt"), tree)


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_a_protocol_has_the_opcodes_of_torch_s_own_pickle(protocol):
    tree = {
        "values": [
            True,
            2**70,
            -(2**40),
            b"\xff\0",
            b"x" * 300,
            {3, 4},
            set(),
            bytearray(b"ab"),
            1j,
        ],
        "tuples": [(), (1,), ([], []), (1, 2, 3, 4)],
        "texts": ["é" * 200, *map(str, range(15_000))],
    }
    data = written(tree, layout=Layout(protocol=protocol))
    assert by_torch(data) == tree == ptfile.load(data)
    ours, theirs = (
        [code.name for code, _ in pickles_of(each, "zip")[0]]
        for each in (data, saved(tree, pickle_protocol=protocol))
    )
    assert set(ours) == set(theirs) - {"APPEND", "SETITEM"}
    assert ours.count("FRAME") == theirs.count("FRAME") == (2 if protocol > 3 else 0)


class Outer:
    class Inner(argparse.Namespace):
        pass


@pytest.mark.parametrize("protocol", [1, 3, 4, 5])
@pytest.mark.parametrize("before", [2, 4])
def test_kept_objects_are_spelled_for_the_protocol(before, protocol):
    tree = [Outer.Inner(lr=0.1), frozenset({1}), {2}, range(3), int, ValueError, np.float32(2)]
    loaded = ptfile.load(saved(tree, pickle_protocol=before))
    with pytest.warns(ptfile.FileWarning, match="no safer"):
        data = written(loaded, objects="keep", layout=Layout(protocol=protocol))
    assert by_torch(data) == tree
    assert max(code.proto for code, _ in pickles_of(data, "zip")[0]) <= protocol


def test_a_device_tag_reaches_each_of_many_tensors():
    tree = {str(index): np.full(2, index) for index in range(300)}
    data = written(tree, layout=Layout(device=torch.device("cuda", 3)))
    assert {tensor.device for tensor in ptfile.open(data).values()} == {"cuda:3"}
    assert_same(by_torch(data, {"cuda:3": "cpu"}), tree)


def test_shards_take_the_layout():
    ptfile.save(STATE, "out", format="zip", max_shard_size=100, layout=Layout(byteorder="big"))
    shards = sorted(Path("out").glob("*.bin"))
    assert [members(shard.read_bytes())["archive/byteorder"] for shard in shards] == [b"big"] * 2
    assert_same(torch.load(shards[0]) | torch.load(shards[1]), STATE)
    with pytest.raises(ptfile.UsageError, match='views="keep"'):
        ptfile.save(STATE, "other", format="zip", max_shard_size=100, layout=KEEP)


@pytest.mark.parametrize("format", [name for name in WRITABLE if name != "zip"])
def test_a_choice_that_a_format_cannot_hold_is_named(format):
    others = [] if format in CONTAINERS else [{"views": "keep"}, *ANYWHERE[1:]]
    for choice in ZIP_ONLY + others:
        with pytest.raises(ptfile.UnsupportedError, match=f"{format} .*{next(iter(choice))}="):
            ptfile.save(STATE, "out", format=format, layout=Layout(**choice))
    assert files_here() == []


WRONG = {
    "views": ["kept", None],
    "byteorder": ["network"],
    "protocol": [0, 6, True, "4", 2.0],
    "zip64": ["no"],
    "compress": [9],
    "device": ["", "meta", "cpu:0", "cuda:", "cuda:-1", "CUDA", "cuda:0\n", 0, None],
}


@pytest.mark.parametrize("field", WRONG)
def test_a_wrong_value_names_its_field(field):
    for value in WRONG[field]:
        with pytest.raises(ptfile.UsageError, match=f"^{field} must be"):
            written(layout=Layout(**{field: value}))
    with pytest.raises(ptfile.UsageError, match="Layout, not dict"):
        written(layout={field: None})


FLOATS = np.arange(8, dtype="f4")
UNREADABLE = {
    "negative stride": ("zip", KEEP, FLOATS[::-1]),
    "part of an element": ("zip", KEEP, np.zeros(3, "i4,i1")["f0"]),
    "inside an element": ("zip", KEEP, np.zeros(9, "u1")[1:].view("f4")),
    "also seen as float32": ("zip", KEEP, FLOATS.view("i4")),
    "conjugate": ("tar", KEEP, torch.tensor([1j]).conj()),
    "uint16": ("zip", Layout(byteorder="big"), np.ones(2, "u2")),
}


@pytest.mark.parametrize("problem", UNREADABLE)
def test_what_torch_could_not_read_back_is_refused_by_name(problem):
    format, layout, value = UNREADABLE[problem]
    choice = 'views="keep"' if layout is KEEP else 'byteorder="big"'
    with pytest.raises(ptfile.UnsupportedError, match=f"{choice} .*{problem}.* at 'a.1'"):
        ptfile.save({"a": [FLOATS, value]}, "out.pt", format=format, layout=layout)
    assert files_here() == []
    assert bits(by_torch(written([FLOATS, value], format))[1]) == bits(value)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_every_choice_at_once_streams():
    ptfile.save({"tip": np.zeros(40_000_000, "f4")[:2]}, "large.pt", layout=KEEP)
    layout = "ptfile.Layout(views='keep', byteorder='big', protocol=4, zip64=True, compress=True)"
    code = f"import ptfile; ptfile.save(ptfile.open('large.pt'), 'out.pt', layout={layout})"
    assert peak_megabytes(code) < 100
    assert ptfile.open("out.pt")["tip"].storage.nbytes == 160_000_000
    Path("large.pt").unlink()


def test_ls_shows_strides_offsets_and_storages():
    base = torch.zeros(4, 6)
    quantized = torch.quantize_per_tensor(base, 1.0, 0, torch.qint8)[1]
    put("views.pt", saved({"a": base, "b": base[1:].t(), "q": quantized, "s": base.to_sparse()}))
    assert run("ls", "views.pt", "--layout")[0].splitlines()[:5] == [
        "name  dtype    shape   size  strides  offset  storage",
        "a     float32  [4, 6]  96 B  [6, 1]        0  0 (96 B)",
        "b     float32  [6, 3]  72 B  [1, 6]        6  0 (96 B)",
        "q     qint8    [6]      6 B  [1]           6  1 (24 B)",
        "s     float32  [4, 6]   0 B  -             -  -         sparse_coo",
    ]
    rows = json.loads(run("ls", "views.pt", "--layout", "--json")[0])
    keys = ("strides", "offset", "storage", "storage_bytes")
    assert [[row[key] for key in keys] for row in rows[1::2]] == [[[1, 6], 6, "0", 96], [None] * 4]


def test_ls_tells_the_storages_of_shards_apart():
    ptfile.save(STATE, "out", format="zip", max_shard_size=100)
    rows = json.loads(run("ls", "out", "--layout", "--json")[0])
    assert [row["storage"] for row in rows] == ["0", "0#2", "1"]
