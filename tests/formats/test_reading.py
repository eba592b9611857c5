import gc
import io
import os
import pickle
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ptfile
from ptfile.tensors import windows
from tests.oracle import (
    DENSE,
    assert_same,
    assert_same_tree,
    bits,
    random_tensor,
    saved,
    trees,
    views,
)
from tests.support import (
    STATE,
    CountingFile,
    flipped,
    members,
    put,
    python,
    signature,
    written,
    zipped,
)

CONTAINERS = pytest.mark.parametrize("container", ["zip", "legacy"])
INDEXES = st.integers(-2, 1) | st.slices(4) | st.none() | st.lists(st.integers(-1, 0), max_size=2)


@CONTAINERS
@given(tree=trees(), protocol=st.integers(0, 5))
def test_any_tree_of_any_views_loads_bit_for_bit(tree, protocol, container):
    data = saved(tree, container, pickle_protocol=protocol)
    assert_same_tree(ptfile.load(data), tree)
    with ptfile.open(data) as checkpoint:
        assert checkpoint.format == container
        assert_same(checkpoint, ptfile.flatten(tree))


@pytest.mark.parametrize("dtype", DENSE)
def test_every_dtype_loads_in_both_byte_orders(dtype):
    tensor = random_tensor(dtype, 3, 5).t()
    records = members(saved(tensor))
    unit = tensor.element_size() // (2 if tensor.is_complex() else 1)
    swapped = np.frombuffer(records["archive/data/0"], f"u{unit}").byteswap().tobytes()
    for data in (
        saved(tensor),
        zipped(records | {"archive/data/0": swapped, "archive/byteorder": b"big"}),
    ):
        lazy = ptfile.open(data)["tensor"]
        assert lazy.dtype == dtype
        assert bits(lazy.numpy()) == bits(ptfile.load(data)) == bits(tensor)


@given(tensor=views(torch.arange(128.0)), index=st.lists(INDEXES, max_size=3), dots=st.booleans())
def test_indexing_agrees_with_numpy(tensor, index, dots):
    index = (*[...] * dots, *index)
    lazy = ptfile.open(saved(tensor))["tensor"]
    try:
        expected = tensor.numpy()[index]
    except IndexError:
        with pytest.raises(IndexError):
            lazy[index]
    else:
        assert bits(lazy[index]) == bits(expected)


@pytest.mark.parametrize("window", [64, 5000, 1 << 22])
def test_scattered_views_are_gathered_in_windows_of_any_size(window, monkeypatch):
    monkeypatch.setattr(windows, "LARGEST_WINDOW", window)
    base = torch.randn(40, 3000)
    tree = {
        "t": base[:, :300].t(),
        "column": base[:, 7],
        "steps": base[::3, ::500],
        "cube": base.view(40, 30, 100)[::9].permute(2, 0, 1),
        "overlap": base[0].unfold(0, 100, 70),
        "repeated": base[:, :2].expand(3, 40, 2),
    }
    assert_same(ptfile.open(saved(tree)), tree)


def test_lazy_conjugates_and_negations_are_carried_out():
    z = torch.randn(2, 3, dtype=torch.complex64)
    tree = {
        "z": z,
        "conj": z.conj().t(),
        "imag": z.clone().conj().imag,
        "int": torch.arange(3)._neg_view(),
    }
    assert_same(ptfile.load(saved(tree)), tree)
    assert_same(ptfile.open(saved(tree)), tree)


@CONTAINERS
def test_ties_and_strides_survive_a_load(container):
    base = torch.randn(4, 6)
    found = ptfile.load(saved({"a": base, "b": base.t(), "c": base[1]}, container))
    found["a"][1, 2] = 99
    assert found["b"][2, 1] == found["c"][2] == 99
    assert found["b"].strides == (4, 24)


def test_keeping_one_array_keeps_only_its_own_storage():
    found = ptfile.load(saved({"a": torch.ones(3), "b": torch.ones(3), "c": torch.ones(9)[::2]}))
    assert found["a"].flags.owndata
    assert found["c"].base.nbytes == 36
    other = weakref.ref(found.pop("b"))
    assert other() is None


@CONTAINERS
def test_only_what_is_touched_is_read(container):
    tree = {name: torch.randn(1000, 500) for name in "ab"}
    file = CountingFile(saved(tree, container))
    with ptfile.open(file) as checkpoint:
        assert file.count < 8000
        assert bits(checkpoint["b"][10:12]) == bits(tree["b"][10:12])
        assert file.count < 8000 + 4100
    file.seek(0)
    assert bits(ptfile.load(file, key="a")) == bits(tree["a"])
    assert file.count < 2_030_000
    assert not file.closed


def test_a_small_view_of_a_large_storage_loads_alone_if_it_is_not_verified():
    file = CountingFile(saved(torch.arange(1_000_000)[500_001:500_004]))
    assert ptfile.load(file, verify=False).tolist() == [500_001, 500_002, 500_003]
    assert file.count < 8000


def test_a_tensor_says_where_it_lies():
    base = torch.arange(12.0).reshape(3, 4)
    data = saved({"a": base, "b": torch.nn.Parameter(base[1:].t())})
    with ptfile.open(data) as checkpoint:
        a, b = checkpoint.values()
        assert (b.shape, b.strides, b.offset, b.nbytes) == ((4, 2), (1, 4), 4, 32)
        assert (b.layout, b.device, b.requires_grad, a.requires_grad) == (
            "strided",
            "cpu",
            True,
            False,
        )
        assert a.storage is b.storage
        assert (a.storage.key, a.storage.nbytes) == ("0", 48)
        assert data[a.storage.file_offset :][:48] == base.numpy().tobytes()
        assert repr(b) == "<Tensor float32[4, 2]>"
    assert ptfile.open(zipped(members(data), zipfile.ZIP_DEFLATED))["a"].storage.file_offset is None
    with pytest.raises(ptfile.UsageError, match="closed"):
        a.numpy()


def test_a_meta_tensor_has_a_shape_and_no_data():
    found = ptfile.load(saved({"m": torch.empty(50000, 50000, device="meta")}))["m"]
    assert (found.shape, found.device) == ((50000, 50000), "meta")
    with pytest.raises(ptfile.UnsupportedError, match="meta"):
        found.numpy()


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_compressed_records_read_in_any_order(method):
    tensor = torch.arange(700_000, dtype=torch.int32)
    lazy = ptfile.open(zipped(members(saved(tensor)), method))["tensor"]
    assert [lazy[i] for i in (699_999, 5, 400_000)] == [699_999, 5, 400_000]
    assert bits(lazy.numpy()) == bits(tensor)


def test_checksums_are_checked_unless_turned_off():
    path = put("bad.pt", flipped(written(), STATE["head.weight"]))
    with ptfile.open(path) as checkpoint:
        assert checkpoint["head.weight"][1].shape == (5,)
        for read in (
            checkpoint["head.weight"].numpy,
            lambda: ptfile.load(path, mmap=True, verify=True),
            lambda: ptfile.load(path),
        ):
            with pytest.raises(ptfile.ChecksumError, match=r"bad\.pt: tensor 'head\.weight'"):
                read()
    for options in ({"verify": False}, {"mmap": True}):
        assert signature(ptfile.load(path, **options)) != signature(STATE)


def test_files_without_checksums_open():
    torch.serialization.set_crc32_options(False)
    try:
        data, zeros = saved(torch.ones(3)), saved(torch.zeros(3))
    finally:
        torch.serialization.set_crc32_options(True)
    assert ptfile.load(data).tolist() == [1, 1, 1]
    assert ptfile.verify(zeros).ok and not ptfile.load(zeros).any()


def test_a_view_outside_its_storage_is_named():
    records = members(saved({"w": torch.zeros(2, 3)}))
    records["archive/data.pkl"] = records["archive/data.pkl"].replace(b"K\x02K\x03", b"K\x03K\x03")
    for read in (ptfile.open, ptfile.load):
        with pytest.raises(ptfile.CorruptError, match=r"'w'.*need 9 elements.*has 6"):
            read(zipped(records))


@CONTAINERS
def test_a_mapping_is_copy_on_write_and_outlives_the_file(container):
    data = saved({"w": torch.arange(4.0)}, container)
    array = ptfile.load(put("m.pt", data), mmap=True)["w"]
    array[0] = 7
    assert not array.flags.owndata
    assert ptfile.load("m.pt")["w"][0] == 0
    ptfile.save({"w": array}, "m.pt")
    assert array.tolist() == ptfile.load("m.pt")["w"].tolist() == [7, 1, 2, 3]


@pytest.mark.parametrize("positional", [True, False])
def test_threads_share_a_checkpoint_with_or_without_preadv(positional, monkeypatch):
    if not positional:
        monkeypatch.delattr(os, "preadv", raising=False)
    tree = {str(i): np.full(20_000, i) for i in range(40)}
    with ptfile.open(put("t.pt", written(tree))) as checkpoint, ThreadPoolExecutor(8) as pool:
        assert_same(dict(zip(tree, pool.map(np.asarray, checkpoint.values()), strict=True)), tree)


def test_an_open_checkpoint_keeps_reading_a_file_that_is_replaced():
    with ptfile.open(put("m.pt", written())) as checkpoint:
        os.replace(put("new.pt", b"other"), "m.pt")
        assert signature(checkpoint) == signature(STATE)


def test_references_pickle_small_and_refuse_a_changed_file():
    with ptfile.open(put("m.pt", written({"w": np.arange(50_000)}))) as checkpoint:
        pickles = [pickle.dumps(checkpoint), pickle.dumps(checkpoint["w"])]
    assert max(map(len, pickles)) < 1500
    assert pickle.loads(pickles[0])["w"][7] == pickle.loads(pickles[1])[7] == 7
    put("m.pt", written({"w": np.arange(50_001)}))
    for data in pickles:
        with pytest.raises(ptfile.CorruptError, match="changed") as caught:
            pickle.loads(data)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_more_than_65535_records():
    count = 66_000
    found = ptfile.load(saved([torch.tensor([i], dtype=torch.int32) for i in range(count)]))
    assert np.array_equal(np.concatenate(found), np.arange(count))


@pytest.mark.parametrize("gibibytes", [2.5, 4.5])
def test_a_file_of_gigabytes_with_a_record_appended_by_zipfile(gibibytes):
    size = int(gibibytes * 2**30)
    with torch.serialization.skip_data():  # leaves holes, so it takes no room
        torch.save({"big": torch.empty(size, dtype=torch.uint8), "after": torch.zeros(2)}, "big.pt")
    with ptfile.open("big.pt") as checkpoint, open("big.pt", "r+b") as file:
        file.seek(checkpoint["big"].storage.file_offset + size - 1)
        file.write(b"\7")
        file.seek(checkpoint["after"].storage.file_offset)
        file.write(np.array([1, 2], "f4").tobytes())
    assert torch.load("big.pt", mmap=True)["after"].tolist() == [1, 2]
    for extra in ("notes", "more"):
        assert ptfile.open("big.pt")["big"][-2:].tolist() == [0, 7]
        assert ptfile.load("big.pt", key="after").tolist() == [1, 2]
        with zipfile.ZipFile("big.pt", "a") as archive:
            archive.writestr(f"big/{extra}", "added")


def test_a_load_reports_progress_and_restores_the_collector():
    seen = []
    ptfile.load(written(), progress=lambda done, total: seen.append((done, total)))
    assert seen[-1] == (140, 140)
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (7, {}),
        (io.StringIO(), {}),
        ([], {}),
        (None, {"threads": 0}),
        (None, {"framework": "tf"}),
        (None, {"member": "x"}),
        (None, {"limits": {}}),
    ],
)
def test_a_wrong_call_is_a_usage_error(source, options):
    with pytest.raises(ptfile.UsageError):
        ptfile.load(written() if source is None else source, **options)


def test_a_file_object_is_read_from_its_position_and_can_be_read_again():
    file = io.BytesIO(b"header" + written())
    file.seek(6)
    just_written = io.BytesIO()
    ptfile.save(STATE, just_written)
    for source in (file, file, just_written):
        assert signature(ptfile.load(source)) == signature(STATE)


def test_a_missing_file_keeps_its_error_type():
    with pytest.raises(FileNotFoundError):
        ptfile.open("absent.pt")


def test_heavy_packages_are_imported_only_when_needed():
    path = put("m.pt", saved({"a": torch.ones(2), "b": torch.ones(2).bfloat16()}))
    code = """import sys, ptfile
from ptfile.cli.group import cli
heavy = lambda: print("=", *sorted({"numpy", "ml_dtypes", "torch", "rich"} & sys.modules.keys()))
cli(["ls", sys.argv[1]], standalone_mode=False), ptfile.convert(sys.argv[1], "m.safetensors"), heavy()
ptfile.load(sys.argv[1], key="a"), heavy()
ptfile.load(sys.argv[1]), heavy()"""
    assert python(code, path).splitlines()[-3:] == ["=", "= numpy", "= ml_dtypes numpy"]
