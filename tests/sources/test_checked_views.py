"""A tensor that is one view of a larger storage is checked against that storage's CRC."""

from concurrent.futures import ThreadPoolExecutor
from zipfile import ZIP_DEFLATED

import numpy as np
import pytest
import torch

import ptfile
from tests.oracle import saved
from tests.support import CountingFile, flipped, members, put, zipped
from tests.webserver import WebServer

FLAT = torch.arange(1_500_000.0)
VIEWS = {f"v{index}": part.view(-1, 100) for index, part in enumerate(FLAT.chunk(30))}
SOUND = saved(VIEWS | {"column": FLAT.view(-1, 5000)[:, 500]})
DAMAGED = flipped(SOUND, FLAT[500:504].numpy())
READS = {
    "numpy": lambda tensor: tensor.numpy(),
    "cast": lambda tensor: tensor.numpy("float64"),
    "torch": lambda tensor: tensor.torch(),
    "asarray": np.asarray,
    "ellipsis": lambda tensor: tensor[...],
}


@pytest.mark.parametrize("name", ["v0", "column"])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_whole_view_is_never_returned_damaged(read, name):
    with ptfile.open(DAMAGED) as checkpoint:
        for _ in range(2):
            with pytest.raises(ptfile.ChecksumError, match=name):
                read(checkpoint[name])
    assert read(ptfile.open(DAMAGED, verify=False)[name]).shape == checkpoint[name].shape


@pytest.mark.parametrize(
    "options",
    [
        {"key": "v0"},
        {"include": "v0", "framework": "torch"},
        {"include": "v0", "dtype": "bfloat16"},
        {"include": "v0", "transpose": "v0"},
        {"include": "v0", "framework": "torch", "device": "meta"},
    ],
    ids=str,
)
def test_load_checks_the_storage_of_a_view_unless_told_not_to(options):
    with pytest.raises(ptfile.ChecksumError, match="data/0"):
        ptfile.load(put("bad.pt", DAMAGED), **options)
    ptfile.load("bad.pt", verify=False, **options)


def test_a_mapped_view_is_checked_only_on_request():
    assert ptfile.load(put("bad.pt", DAMAGED), key="v0", mmap=True)[5, 0] != 500
    with pytest.raises(ptfile.ChecksumError):
        ptfile.load("bad.pt", key="v0", mmap=True, verify=True)


@pytest.mark.parametrize(
    "words", [("stats",), ("hash",), ("diff", SOUND), ("convert", "o.npz")], ids=lambda w: w[0]
)
def test_each_command_checks_the_storage_of_a_view(words):
    with pytest.raises(ptfile.ChecksumError):
        getattr(ptfile, words[0])(DAMAGED, *words[1:], include="v0")


@pytest.mark.parametrize("read", ["numpy", "cast", "torch"])
def test_all_the_views_of_a_storage_cost_one_check_on_any_threads(read):
    with ptfile.open(file := CountingFile(SOUND)) as checkpoint, ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda name: READS[read](checkpoint[name]), VIEWS))
    assert all(map(np.array_equal, found, VIEWS.values()))
    assert file.count < 2.1 * len(SOUND)


def test_a_view_is_checked_in_a_compressed_record_and_on_a_server(tmp_path):
    packed = zipped(members(saved({"view": FLAT[:20_000].clone()[100:200]})), ZIP_DEFLATED)
    entry = packed.rindex(b"PK\1\2", 0, packed.rindex(b"data/0"))
    assert np.array_equal(ptfile.open(packed)["view"], FLAT[100:200])
    with pytest.raises(ptfile.ChecksumError):
        ptfile.open(flipped(packed, entry + 16))["view"].numpy()
    put("bad.pt", DAMAGED)
    with WebServer(str(tmp_path)) as web, pytest.raises(ptfile.ChecksumError):
        ptfile.load(f"{web.url}/bad.pt", key="v0")
