"""The limits refuse a crafted file, and no ordinary one that looks like it."""

import gzip
import json
import os
import pickle

import numpy as np
import pytest
import torch
from zlib_ng import gzip_ng

import ptfile
from tests.support import put, written


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_large_mask_opens_however_well_it_compresses(protocol):
    data = pickle.dumps({"mask": np.zeros((128, 1024, 1024), "u1")}, protocol)
    with ptfile.open(gzip_ng.compress(data, 3)) as checkpoint:
        assert checkpoint["mask"][127, 5, :2].tolist() == [0, 0]


@pytest.mark.parametrize("shards", [None, 500_000])
@pytest.mark.parametrize("is_compressed", [True, False])
def test_only_a_files_own_bytes_buy_a_larger_output(is_compressed, shards):
    zeros = np.zeros(100_000, "f4")
    views = {f"v{i}": zeros[i:] for i in range(20 if is_compressed else 200)}
    data = written(views, layout=ptfile.Layout(views="keep"))
    source = gzip.compress(data) if is_compressed else data
    how = {"limits": ptfile.Limits(view_bytes=500_000), "max_shard_size": shards, "dry_run": True}
    with pytest.raises(ptfile.LimitError, match="view_bytes"):
        ptfile.convert(source, "out/", **how)
    assert ptfile.convert(source, "out/", include="v0", **how).nbytes < 500_000


def test_a_shard_is_read_once_however_the_index_spells_it():
    put("m/s.safetensors", written({name: np.ones(1, "f4") for name in "abcd"}, "safetensors"))
    os.link("m/s.safetensors", "m/link.safetensors")
    spellings = ["s.safetensors", "././s.safetensors", ".//.//s.safetensors", "link.safetensors"]
    index = {"weight_map": dict(zip("abcd", spellings, strict=True))}
    put("m/model.safetensors.index.json", json.dumps(index).encode())
    with ptfile.open("m/model.safetensors.index.json") as checkpoint:
        assert list(checkpoint) == list("abcd") and len(checkpoint._contents.storages) == 4


@pytest.mark.filterwarnings("ignore::UserWarning:.*test_ordinary")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_sparse_tensors_are_compared_by_their_entries_as_if_they_were_dense(dtype):
    def matrix(size, rows, columns, values):
        return torch.sparse_coo_tensor([rows, columns], values, (size, size), dtype=dtype)

    def diff(*sides):
        for name, side in zip("ab", sides, strict=True):
            torch.save({"m": side}, name)
        rows = ptfile.diff("a", "b").changed
        return [(row.differing, row.max_abs, row.max_rel, row.rel_norm) for row in rows]

    first = ([0, 5, 5, 7], [1, 3, 3, 7], [1, 2, 3, 0])  # with a repeat, and a zero that is stored
    same, other = ([5, 0], [3, 1], [5, 1]), ([5, 2], [3, 2], [8, 4])
    wanted = diff(matrix(8, *first).to_dense(), matrix(8, *other).to_dense())
    assert wanted[0][0] == 3
    assert diff(matrix(200_000, *first), matrix(200_000, *same).to_sparse_csr()) == []
    assert diff(matrix(200_000, *first), matrix(200_000, *other)) == wanted
    assert diff(matrix(8, *first), matrix(8, *other).to_dense().to_sparse(1)) == wanted
    assert diff(matrix(8, *first), matrix(8, *other).to_dense()) == wanted
    assert diff(matrix(9**9, [], [], []), matrix(9**9, [], [], [])) == []
