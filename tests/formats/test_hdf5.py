"""HDF5 files, with h5py as the oracle."""

import ctypes
import gzip
import io
import os
import pickle
import struct
import zlib
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pytest

import ptfile
from ptfile.formats.foreign.hdf5 import chunks as hdf5_chunks
from ptfile.formats.foreign.hdf5 import filters as hdf5_filters
from ptfile.tensors import streaming
from tests.support import CountingFile, flipped, peak_megabytes, put, python, quiet, run, zipped
from tests.webserver import WebServer

VALUES = np.random.default_rng(0).normal(size=(13, 9, 4)).round(1).astype("f4")
TYPES = ["?", "i1", "u2", ">i4", "u8", "f2", ">f2", "f4", ">f8", "c8", ">c16"]
FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "lzf"},
    {"shuffle": True},
    {"fletcher32": True},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
]


@contextmanager
def new(path="a.h5", **options):
    with h5py.File(path, "w", **options) as file:
        yield file


def made(fill, **options):
    with new(buffer := io.BytesIO(), **options) as file:
        fill(file)
    return buffer.getvalue()


def one(**options):
    return made(lambda file: file.create_dataset("w", **options))


def same(found, wanted):
    native = wanted.astype(wanted.dtype.newbyteorder("="))
    assert (found.dtype, found.shape) == (native.dtype, native.shape)
    assert found.tobytes() == native.tobytes()


def converted(source, **options):
    ptfile.convert(source, output := io.BytesIO(), format="safetensors", **options)
    return ptfile.load(output.getvalue())


@pytest.mark.parametrize("options", [{}, {"libver": "latest"}, {"userblock_size": 1024}])
def test_every_type_of_number_is_read_in_every_layout(options):
    compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    compact.set_layout(h5py.h5d.COMPACT)
    layouts = {"plain": {}, "chunked": {"chunks": (5, 4, 3)}, "compact": {"dcpl": compact}}
    with new(**options) as file:
        for dtype in TYPES:
            for name, layout in layouts.items():
                file.create_dataset(f"{name}/{dtype}", data=abs(VALUES).astype(dtype), **layout)
        file.update(scalar=np.float32(2), empty=np.zeros((0, 3), "i2"))
    tree = ptfile.load("a.h5")
    for dtype in TYPES:
        for name in layouts:
            same(tree[name][dtype], abs(VALUES).astype(dtype))
    assert tree["scalar"].shape == () and tree["scalar"] == 2 and tree["empty"].shape == (0, 3)


@pytest.mark.parametrize("filters", FILTERS, ids=str)
@pytest.mark.parametrize("small_chunk", [1 << 20, 0])
def test_any_part_of_a_chunked_dataset_is_read(filters, small_chunk, monkeypatch):
    for module in (hdf5_chunks, hdf5_filters):
        monkeypatch.setattr(module, "SMALL_CHUNK", small_chunk)
    with new() as file:
        options = {"chunks": (5, 4, 3), "fillvalue": 7, **filters}
        file.create_dataset("w", VALUES.shape, ">f4", **options)[2:9] = VALUES[2:9]
        wanted = file["w"][...]
    with ptfile.open("a.h5") as checkpoint:
        tensor = pickle.loads(pickle.dumps(checkpoint["w"]))
    for index in (np.s_[...], np.s_[4:6], np.s_[1::6, 3:, ::2], np.s_[::11, 8], np.s_[3:3]):
        same(tensor[index], wanted[index])


@pytest.mark.parametrize("filters", FILTERS[1:], ids=str)
def test_a_chunk_of_many_pieces_is_read(filters):
    values = np.random.default_rng(1).integers(0, 3, 30_001).astype("u2").repeat(19)
    same(ptfile.load(one(data=values, chunks=values.shape, **filters))["w"], values)


@pytest.mark.parametrize("byte", [0, 255])
def test_fletcher32_tells_its_two_zeros_apart(byte):
    values = np.full(6, byte, "u1")
    same(ptfile.load(one(data=values, fletcher32=True))["w"], values)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("most", [(13, None, 4), (20, 11, None), (None, 9, 4), (None, None, 9)])
@pytest.mark.parametrize("part", [np.s_[...], np.s_[:2, :5], np.s_[5:9, :2, :2]], ids=str)
def test_chunks_land_in_their_places_whichever_axis_can_grow(libver, most, part):
    with new(libver=libver) as file:
        dataset = file.create_dataset("w", VALUES.shape, "f4", chunks=(5, 2, 2), maxshape=most)
        dataset[part] = VALUES[part]
        wanted = dataset[...]
    same(ptfile.load("a.h5")["w"], wanted)


@pytest.mark.parametrize("most_held", [1 << 20, 0])
def test_a_pass_across_tall_chunks_decodes_each_once(most_held, monkeypatch):
    values, calls = np.arange(6000, dtype="f4").reshape(300, 20), []
    decoded = hdf5_chunks.decoded
    monkeypatch.setattr(hdf5_chunks, "decoded", lambda *a: calls.append(1) or decoded(*a))
    monkeypatch.setattr(hdf5_chunks, "MOST_HELD", most_held)
    monkeypatch.setattr(streaming, "BLOCK", 1024)
    same(converted(one(data=values, chunks=(200, 3), compression="gzip"))["w"], values)
    assert len(calls) == 2 * 7


def test_one_huge_chunk_is_converted_in_little_memory():
    packer = zlib.compressobj(1)
    stream = b"".join(packer.compress(bytes(1 << 20)) for _ in range(128)) + packer.flush()
    with new() as file:
        dataset = file.create_dataset("w", 128 << 20, "u1", chunks=128 << 20, compression="gzip")
        dataset.id.write_direct_chunk((0,), stream)
    assert peak_megabytes("import ptfile; ptfile.convert('a.h5', 'a.safetensors')") < 110
    os.remove("a.safetensors")


def test_attributes_are_metadata_and_other_datasets_are_values():
    with new() as file:
        file.attrs.update(epoch=3, note="é", fixed=np.bytes_("x"), names=["a", "b"], flag=True)
        file.attrs.update(sizes=np.array([[1, 2]], ">i2"), pair=np.zeros((), "i4,f4"))
        file.update({"g/w": VALUES, "labels": ["cat", "dog"], "nothing": h5py.Empty("f4")})
        file.update(records=np.zeros(3, "i4,f8"), type=np.dtype("f4"))
        file.create_dataset("typed", data=VALUES, dtype=file["type"])
        file["g/w"].attrs["unit"] = "m"
    with ptfile.open("a.h5") as checkpoint:
        assert checkpoint.metadata == {
            "epoch": 3,
            "note": "é",
            "fixed": "x",
            "names": ["a", "b"],
            "flag": True,
            "sizes": [[1, 2]],
            "pair": "00" * 8,
            "/g/w": {"unit": "m"},
        }
        tree = checkpoint.tree
        assert list(checkpoint) == ["g.w", "typed"] and tree["labels"] == ["cat", "dog"]
        assert tree["nothing"] is None and tree["records"].shape == [3]
    assert "records" in run("convert", "a.h5", "a.safetensors")[1]


def test_each_link_gives_a_name_in_the_order_of_creation_if_that_is_kept():
    with new(track_order=True) as file:
        file["z/w"] = VALUES
        file.update(hard=file["z/w"], soft=h5py.SoftLink("/alias/w"), alias=h5py.SoftLink("./z"))
        file.update({"z/top": file, "loop": h5py.SoftLink("loop"), "gone": h5py.SoftLink("/no")})
    with pytest.warns(ptfile.FileWarning, match="lead nowhere.*loop.*gone"):
        tensors = ptfile.flatten(ptfile.load("a.h5"))
    assert list(tensors) == ["z.w", "hard", "soft", "alias.w"]
    assert np.shares_memory(tensors["hard"], tensors["soft"])


def test_a_web_of_links_meets_the_limits():
    with new() as file:
        file["0/w"] = VALUES
        for level in range(1, 60):
            file.create_group(str(level)).update(a=file[str(level - 1)], b=file[str(level - 1)])
    with pytest.raises(ptfile.LimitError):
        ptfile.open("a.h5")


def virtual(file):
    layout = h5py.VirtualLayout(VALUES.shape, "f4")
    layout[...] = h5py.VirtualSource("other.h5", "w", VALUES.shape)
    file.create_virtual_dataset("x", layout)


OUTSIDE = {
    "external storage": lambda f: f.create_dataset("x", 8, "u1", external=[("other.h5", 0, 8)]),
    "external link": lambda f: f.update(
        x=h5py.ExternalLink("other.h5", "/"), y=h5py.SoftLink("x/w")
    ),
    "virtual dataset": virtual,
}


@pytest.mark.parametrize("kind", OUTSIDE)
def test_other_files_are_never_followed_and_the_rest_can_be_salvaged(kind):
    put("other.h5", one(data=VALUES))
    with new() as file:
        file["w"] = VALUES
        OUTSIDE[kind](file)
    with pytest.raises(ptfile.UnsupportedError, match=f"/x.*{kind}"):
        ptfile.open("a.h5")
    with quiet():
        assert not ptfile.scan("a.h5").ok and list(converted("a.h5", salvage=True)) == ["w"]


@pytest.mark.skipif(os.name == "nt", reason="it needs the time of a folder's last listing")
def test_a_filter_plug_in_is_not_looked_for():
    with new() as file:
        options = {"compression": 32001, "allow_unknown_filter": True}
        file.create_dataset("w", 4, "u1", **options).id.write_direct_chunk((0,), b"abcd")
    os.mkdir("plugins"), os.utime("plugins", (0, 0))
    code = "import ptfile; print(ptfile.verify('a.h5').problems, list(ptfile.open('a.h5')))"
    said = python(code, env=os.environ | {"HDF5_PLUGIN_PATH": os.path.abspath("plugins")})
    assert "Blosc" in said and "['w']" in said and os.stat("plugins").st_atime == 0


@pytest.mark.parametrize("options", [{}, {"chunks": (1, 1)}, {"chunks": True, "compression": 9}])
def test_a_dataset_that_claims_far_more_than_is_stored_is_listed_and_not_read(options):
    data = one(shape=(1 << 20, 1 << 20), dtype="f4", **options)
    assert ptfile.open(data)["w"].shape == (1 << 20, 1 << 20)
    for read in (ptfile.load, ptfile.stats, converted):
        with pytest.raises(ptfile.LimitError, match="beyond the limit expan"):
            read(data)


@pytest.mark.parametrize(
    ("filter", "stream", "words"),
    [
        ("gzip", zlib.compress(bytes(1 << 22)), "more than its shape"),
        ("gzip", zlib.compress(b"ab"), "2 bytes, not 8"),
        ("gzip", zlib.compress(bytes(8))[:-3], "ends early"),
        ("lzf", b"\x20\x05", "damaged"),
        ("lzf", b"\x07ab", "ends early"),
    ],
    ids=range(5),
)
def test_a_chunk_must_expand_to_its_own_size(filter, stream, words):
    with new() as file:
        file.create_dataset("w", 8, "u1", compression=filter).id.write_direct_chunk((0,), stream)
    with pytest.raises(ptfile.CorruptError, match=words):
        ptfile.load("a.h5")


def test_a_flipped_chunk_is_named_by_verify_and_left_out_by_salvage():
    def fill(file):
        file.create_dataset("bad", data=VALUES, chunks=VALUES.shape, fletcher32=True)
        file.create_dataset("good", data=VALUES + 1, fletcher32=True)

    assert ptfile.verify(made(fill)).checksums and not ptfile.verify(one(data=VALUES)).checksums
    data = flipped(made(fill), VALUES)
    with pytest.raises(ptfile.ChecksumError, match=r"'bad'.*Fletcher-32"):
        ptfile.load(data)
    assert [problem.tensors for problem in ptfile.verify(data).problems] == [("bad",)]
    assert list(converted(data, salvage=True)) == ["good"]
    assert ptfile.load(data, verify=False)["bad"].shape == VALUES.shape


def test_a_cut_file_is_truncated_and_what_is_left_can_be_salvaged():
    data = made(lambda file: file.update(a=VALUES, b=np.ones(5000)))
    for length in (9, 50, 700, len(data) - 1):
        with pytest.raises(ptfile.TruncatedError):
            ptfile.open(data[:length])
    same(converted(data[:-100], salvage=True)["a"], VALUES)


def test_datasets_cannot_multiply_the_same_bytes():
    with new() as file:
        file.update(a=np.ones(5000), b=np.zeros(5000))
        a, b = (struct.pack("<2Q", file[name].id.get_offset(), 40_000) for name in "ab")
    data = bytearray(Path("a.h5").read_bytes().replace(b, a)[:-40_000])
    struct.pack_into("<Q", data, 40, len(data))
    with pytest.raises(ptfile.CorruptError, match="overlaps"):
        ptfile.open(data)


def endless_string_heap(data):
    struct.pack_into("<H6xQ", data, data.index(b"GCOL") + 16, 0, 0)


def long_string(data):
    reference = struct.pack("<IQ", 5, data.index(b"GCOL"))
    data[data.index(reference) + 3] = 0xF0


def circular_free_list(data):
    _, free, address = struct.unpack_from("<3Q", data, data.index(b"HEAP") + 8)
    struct.pack_into("<Q", data, address + free, free)


def circular_tree(data):
    at = data.index(b"TREE\0")
    data[at + 5] = 1
    struct.pack_into("<Q", data, at + 32, at)


def circular_header(data):
    at = data.index(b"\x10\0\x10\0\0\0\0\0", 96)
    (address,) = struct.unpack_from("<Q", data, at + 8)
    data[address : address + 24] = data[at : at + 24]


def type_shared_with_itself(data):
    with h5py.File(io.BytesIO(data)) as file:
        address = h5py.h5o.get_info(file["w"].id).addr
    struct.pack_into("<B3xBBQ", data, data.index(b"\3\0\x18\0\1", address) + 4, 3, 2, 2, address)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (endless_string_heap, "heap of strings"),
        (long_string, "a string claims"),
        (circular_free_list, "heap of names"),
        (circular_tree, "B-tree"),
        (circular_header, "object header"),
        (type_shared_with_itself, "shared message"),
    ],
)
def test_what_would_hang_or_crash_libhdf5_does_not_reach_it(damage, words):
    data = bytearray(made(lambda file: (file.update(w=VALUES), file.attrs.update(note="hello"))))
    damage(data)
    with pytest.raises(ptfile.CorruptError, match=words):
        ptfile.open(data)


def test_listing_reads_no_values_and_one_remote_tensor_reads_its_own():
    big = np.arange(1 << 18, dtype="f4")
    with new() as file:
        file.update({f"layer{i}/w": big + i for i in range(6)})
        file.create_dataset("chunked", data=big, chunks=(256,))
    ptfile.open(counting := CountingFile(Path("a.h5").read_bytes()))
    assert counting.count < 100_000
    with WebServer(".") as server, ptfile.open(f"{server.url}/a.h5") as checkpoint:
        server.reset()
        same(checkpoint["layer3.w"].numpy(), big + 3)
        assert len(server.requests) == 1 and server.sent < 1.1 * big.nbytes
        same(checkpoint["chunked"].numpy(), big)
        assert len(server.requests) <= 4


def test_it_opens_inside_wrappers_and_from_stdin():
    data = one(data=VALUES, compression="gzip")
    for wrapped in (gzip.compress(data), zipped({"a.h5": data}, 8), zipped({"a.h5": data})):
        same(ptfile.load(wrapped)["w"], VALUES)
    assert "[13, 9, 4]" in run("ls", "-", input=data)[0]


@pytest.mark.parametrize("options", FILTERS[1:])
def test_edge_chunks_that_are_stored_unfiltered_are_read_so(options):
    library = ctypes.CDLL(h5py.h5p.__file__)  # h5py does not wrap this call
    if not hasattr(library, "H5Pset_chunk_opts"):
        pytest.skip("libhdf5 cannot be reached through h5py here")
    with new(libver="latest") as file:
        template = file.create_dataset("t", data=VALUES, chunks=(4, 3, 3), **options)
        plan = template.id.get_create_plist()
        assert library.H5Pset_chunk_opts(ctypes.c_int64(plan.id), 2) >= 0
        kind, space = template.id.get_type(), template.id.get_space()
        h5py.Dataset(h5py.h5d.create(file.id, b"w", kind, space, plan))[...] = VALUES
    same(ptfile.load("a.h5")["w"], VALUES)
    assert ptfile.verify("a.h5").ok


def test_two_compressors_in_one_pipeline_are_refused():
    plan = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plan.set_chunk((8,)), plan.set_filter(32000, 1, ()), plan.set_deflate(9)
    with new() as file:
        h5py.h5d.create(file.id, b"w", h5py.h5t.STD_U8LE, h5py.h5s.create_simple((8,)), plan)
    with pytest.raises(ptfile.UnsupportedError, match="compressed twice"):
        ptfile.load("a.h5")


@pytest.mark.parametrize("kind", ["i4,f8,f8", "V3", "S5"])
@pytest.mark.parametrize(
    "options", [{}, {"chunks": (4, 2), **FILTERS[-1]}], ids=["plain", "chunks"]
)
def test_elements_that_are_no_numbers_are_compared_as_bytes(kind, options):
    raw = np.random.default_rng(0).integers(65, 90, (9, 3, np.dtype(kind).itemsize), "u1")
    changed = raw.copy()
    changed[8, 2, 0] += 1
    old, new = (one(data=each.view(kind)[..., 0], **options) for each in (raw, changed))
    assert ptfile.diff(old, old, include="w").ok
    assert not ptfile.diff(old, new).ok
    if options or kind != "S5":
        assert np.array_equal(ptfile.load(old)["w"].stored["bytes"], raw)


def test_no_digest_leaves_out_records_however_few():
    with new() as file:
        file["w"], file["pairs"] = np.ones(99), np.zeros(1, "i4,f4")
    with pytest.raises(ptfile.UnsupportedError, match="unnamed data in 'pairs"):
        ptfile.hash("a.h5")
    assert ptfile.hash("a.h5", exclude="pairs").digest == ptfile.hash({"w": np.ones(99)}).digest
    assert len(ptfile.hash("a.h5", all_tensors=True, per_tensor=True).tensors) == 2


@pytest.mark.parametrize("options", [{}, {"dtype": "half"}, {"framework": "torch"}], ids=str)
def test_ragged_data_fails_each_check_and_stops_no_load(options):
    with new() as file:
        file["w"] = VALUES
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("f4"))[0] = [1, 2]
    assert ptfile.load("a.h5", **options)["w"].shape == VALUES.shape
    run("convert", "a.h5", "a.pt")
    assert "variable length" in "".join(run("verify", "a.h5", status=1))
    for check, files in ((ptfile.diff, ["a.h5", "a.h5"]), (ptfile.hash, ["a.h5"])):
        with pytest.raises(ptfile.UnsupportedError, match="variable length"):
            check(*files, all_tensors=True)
        assert check(*files, all_tensors=True, exclude="ragged").ok
