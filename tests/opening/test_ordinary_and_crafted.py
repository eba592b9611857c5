"""The limits refuse a crafted file, and no ordinary one that looks like it."""

import gzip
import json
import os
import pickle
from dataclasses import replace

import h5py
import numpy as np
import onnx
import pytest
import torch
import torch.distributed.checkpoint as dcp
from zlib_ng import gzip_ng

import ptfile
from tests.support import put, quiet, written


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


@pytest.mark.filterwarnings("ignore::UserWarning:.*test_ordinary")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_sparse_tensors_are_matched_by_their_entries(layout, dtype):
    def matrix(rows, columns, values, size=100_000):
        coo = torch.sparse_coo_tensor([rows, columns], values, (size, size), dtype=dtype)
        return coo if layout is torch.sparse_coo else coo.to_sparse_csr()

    edges, weight = matrix([0, 5], [1, 3], [1, 5]), torch.randn(4, 6)
    torch.save({"edges": edges, "loops": matrix([2], [2], [1]), "w": weight}, "a.pt")
    made = {"graph": matrix([5, 0, 5, 7], [3, 1, 3, 7], [2, 1, 3, 0]), "kernel": weight.T}
    others = {
        "edges": matrix([0, 5], [1, 3], [1, 6]),
        "moved": matrix([0, 5], [1, 4], [1, 5]),
        "loops": matrix([2], [2], [1], size=100_001),
    }
    torch.save(made | others, "b.pt")
    report = ptfile.match("a.pt", "b.pt", write="map.json")
    assert {each.name: (each.status, each.sources) for each in report.tensors} == {
        "graph": ("exact", ("edges",)),
        "kernel": ("exact", ("w",)),
    } | dict.fromkeys(others, ("unexplained", ()))
    ptfile.convert("a.pt", "out.pt", map="map.json", accept="incomplete")
    assert ptfile.diff("out.pt", made).ok


@pytest.mark.filterwarnings("ignore::UserWarning:.*test_ordinary")
def test_match_takes_many_sparse_tensors_and_doubts_twins_and_zeros_of_any_size():
    def list_origins(size, count):
        def matrix(value):
            return torch.sparse_coo_tensor([[0], [1]], [float(value)], (size, size))

        graphs = {f"graph.{number}": matrix(number + 2) for number in range(count)}
        torch.save(graphs | {"enc.adj": matrix(1), "dec.mask": matrix(1), "z": matrix(0)}, "a.pt")
        torch.save(graphs | {"encoder.adj": matrix(1), "empty": matrix(0)}, "b.pt")
        return [(each.status, each.sources) for each in ptfile.match("a.pt", "b.pt").tensors]

    doubted = [("ambiguous", ("enc.adj",)), ("ambiguous", ("z",))]
    assert list_origins(8, 1)[-2:] == doubted
    assert list_origins(1000, 300) == [("exact", (f"graph.{n}",)) for n in range(300)] + doubted


def test_a_large_sparse_tensor_is_not_taken_for_a_sum_with_an_unused_bias():
    weight = torch.sparse_coo_tensor([[0], [1]], [2.0], (200, 200))
    torch.save({"fc.weight": weight, "fc.bias": torch.zeros(32)}, "a.pt")
    torch.save({"fc.weight": weight}, "b.pt")
    assert ptfile.match("a.pt", "b.pt").ok


def test_the_coordinates_of_an_onnx_sparse_tensor_are_paid_for():
    def model(rank):
        values = onnx.numpy_helper.from_array(np.ones(1_000_000, "u1"), "s")
        places = onnx.numpy_helper.from_array(np.zeros(1_000_000, "i8"))
        sparse = onnx.helper.make_sparse_tensor(values, places, [1] * rank)
        graph = onnx.helper.make_graph([], "g", [], [], sparse_initializer=[sparse])
        return gzip_ng.compress(onnx.helper.make_model(graph).SerializeToString())

    assert ptfile.verify(model(2)).ok
    with pytest.raises(ptfile.LimitError, match="expansion"):
        ptfile.open(model(60))


@pytest.mark.parametrize("is_linked", [False, True])
def test_a_distributed_checkpoint_cannot_claim_one_chunk_many_times(is_linked):
    with quiet():
        dcp.save({"t": torch.zeros(100_000)}, checkpoint_id="m", no_dist=True)
    limits = ptfile.Limits(expanded_bytes=0, expansion=10)
    assert ptfile.verify("m", limits=limits).ok
    with open("m/.metadata", "rb") as file:
        index = pickle.load(file)
    for rank in range(20):  # replicas, each with an index of its own
        put(f"replicas/__{rank}.metadata", pickle.dumps(index))
    os.link("m/__0_0.distcp", "replicas/__0_0.distcp")
    assert ptfile.hash("replicas", limits=limits).digest == ptfile.hash("m").digest
    ((key, place),) = index.storage_data.items()
    for name in map(str, range(20)):
        if is_linked:
            os.link(f"m/{place.relative_path}", f"m/{name}")
        path = name if is_linked else "./" * int(name) + place.relative_path
        index.state_dict_metadata[name] = index.state_dict_metadata["t"]
        index.storage_data[type(key)(name, key.offset)] = replace(place, relative_path=path)
    put("m/.metadata", pickle.dumps(index))
    with pytest.raises(ptfile.LimitError, match="claims far more values"):
        ptfile.open("m", limits=limits)


def test_a_pipelines_part_is_read_once_however_it_is_spelled_but_a_link_is_a_part():
    def list_names(parts):
        index = {"_class_name": "Pipeline"} | {part: ["diffusers", "Model"] for part in parts}
        put("m/model_index.json", json.dumps(index).encode())
        return [row.name for row in ptfile.stats("m").tensors]

    put("m/p/model.safetensors", written({"w": np.ones(1, "f4")}, "safetensors"))
    put("m/p/config.json", b"{}")
    links = [f"link{number}" for number in range(17)]
    for link in links:
        os.symlink("p", f"m/{link}")
    assert list_names(["p", "./p", ".//./p/", "link0"]) == ["p/w", "link0/w"]
    with pytest.raises(ptfile.LimitError, match="links to its other parts"):
        list_names(["p", *links])


def test_a_keras_shard_is_read_once_whatever_links_lead_to_it():
    with h5py.File("s.weights.h5", "w") as file:
        file["a/w"], file["b/w"] = np.ones(1), np.ones(2)
    os.link("s.weights.h5", "link.weights.h5")
    index = {"weight_map": {"/a": "s.weights.h5", "/b": "link.weights.h5"}}
    put("m.weights.json", json.dumps(index).encode())
    with ptfile.open("m.weights.json") as checkpoint:
        assert list(checkpoint) == ["a.w", "b.w"]
