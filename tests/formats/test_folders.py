"""Everything in a folder or archive is read, or named as passed over."""

import argparse
import io
import json
import os
import pickle
import shutil
import tarfile
import warnings
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save, save_file

import ptfile
from ptfile.trees.surprises import placeholders
from tests.support import FIXTURES, put, quiet, run, zipped

A, B = {"a": torch.arange(6.0)}, {"b": torch.ones(2, 2)}


def saved(tree):
    torch.save(tree, buffer := io.BytesIO())
    return buffer.getvalue()


def passed_over(source, **options):
    with quiet(), ptfile.open(source, **options) as checkpoint:
        return list(checkpoint._contents.passed_over)


def lists(tree):
    return {name: value.tolist() for name, value in tree.items()}


def loaded(source, **options):
    with quiet():
        return lists(ptfile.load(source, **options))


TRAINER = {
    "model.safetensors": save(A),
    "2_Dense/model.safetensors": save(B),
    "optimizer.pt": saved(B),
    "training_args.bin": saved(argparse.Namespace(rate=1)),
    "config.json": b"{}",
}


def test_weights_beside_the_model_are_named_and_other_files_are_not():
    for name, data in TRAINER.items():
        put(f"m/{name}", data)
    put("m/means", pickle.dumps(np.ones(2))), put("m/words.pkl", pickle.dumps(["a"]))
    assert passed_over("m") == ["2_Dense/model.safetensors", "means", "optimizer.pt"]
    assert passed_over("m", member="optimizer.pt") == passed_over("m/model.safetensors") == []
    with quiet(), ptfile.open("m") as checkpoint:
        os.remove("m/optimizer.pt")
        assert list(pickle.loads(pickle.dumps(checkpoint))) == ["a"]


def test_a_remote_folders_other_weights_are_named():
    store = fsspec.filesystem("memory")
    store.pipe({f"/beside/{name}": data for name, data in TRAINER.items()})
    assert passed_over("memory://beside/") == ["2_Dense/model.safetensors", "optimizer.pt"]
    store.rm("/beside", recursive=True)


@pytest.mark.parametrize("kind", ["dcp", "zero", "unzipped"])
def test_a_file_in_another_checkpoints_folder_is_named_checked_and_can_be_chosen(kind):
    if kind == "dcp":
        with quiet():
            dcp.save(dict(A), checkpoint_id="m", no_dist=True)
    elif kind == "zero":
        shutil.copytree(next((FIXTURES / "deepspeed/zero2").glob("*/")), "m")
    else:
        put("m.zip", saved(A))
        shutil.unpack_archive("m.zip", "x")
        os.rename("x/archive", "m")
    before = loaded("m")
    assert passed_over("m") == []
    put("m/extra.pt", saved({**B, "f": os.getcwd}))
    assert (loaded("m"), passed_over("m")) == (before, ["extra.pt"])
    assert any("getcwd" in name for name in ptfile.scan("m").dangerous)
    put("m/extra.pt", saved(B))
    assert loaded("m", member="extra.pt") == lists(B)
    assert passed_over(shutil.make_archive("all", "tar", "m")) == ["extra.pt"]
    put("m/extra.pt", saved(B)[:-200])
    assert not ptfile.verify("m").ok


def test_numbered_shards_open_as_one_model_only_when_all_are_there():
    files = {f"model-0000{i}-of-00002.safetensors": save(t) for i, t in ((1, A), (2, B))}
    for name, data in {**files, "optimizer.pt": saved(B)}.items():
        put(f"m/{name}", data)
    assert loaded("m") == loaded(zipped(files)) == lists(A | B)
    assert passed_over("m") == ["optimizer.pt"]
    os.remove("m/model-00002-of-00002.safetensors")
    with pytest.raises(ptfile.CorruptError, match="00002-of-00002"):
        ptfile.open("m")


def test_a_variant_index_opens_and_a_shard_that_it_omits_is_named():
    put("m/one.safetensors", save(A)), put("m/model-00003-of-00003.safetensors", save(B))
    index = json.dumps({"weight_map": {"a": "one.safetensors"}})
    put("m/model.safetensors.index.fp16.json", index.encode())
    assert loaded("m") == lists(A)
    assert passed_over("m") == ["model-00003-of-00003.safetensors"]


def test_a_tars_links_and_sparse_members_are_read():
    tree = {"w": torch.cat([torch.zeros(4096), torch.ones(3)])}
    data = save(tree)
    with tarfile.open("a.tar", "w", format=tarfile.PAX_FORMAT) as archive:
        header, stored = tarfile.TarInfo("blob"), data[:512] + data[-512:]
        runs = f"0,512,{len(data) - 512},512"
        header.pax_headers = {"GNU.sparse.map": runs, "GNU.sparse.realsize": str(len(data))}
        header.size = len(stored)
        archive.addfile(header, io.BytesIO(stored))
        for name, kind, target in (("hard", b"1", "blob"), ("d/soft", b"2", "../hard")):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, target
            archive.addfile(link)
    for member in (None, "hard", "d/soft"):
        assert loaded("a.tar", member=member) == lists(tree)


def test_a_trainer_folder_of_placeholders_opens_as_its_step():
    shutil.copytree(FIXTURES / "deepspeed/zero3", "m")
    real = loaded("m")
    torch.save({name: torch.empty(0) for name in real}, "m/pytorch_model.bin")
    assert loaded("m") == real
    for file in ("pytorch_model.bin", "*/*rank_0_*model_states.pt"):
        with quiet(), ptfile.open(next(Path().glob(f"m/{file}"))) as checkpoint:
            empty = [name for name, tensor in checkpoint.items() if not tensor.size]
            assert empty and placeholders(checkpoint.tree, checkpoint) == empty
    with ptfile.open(saved({"fc.weight": torch.ones(2, 2), "queue": torch.empty(0)})) as sound:
        assert placeholders(sound.tree, sound) == []


def test_scan_reads_the_model_file_of_every_zero_rank():
    shutil.copytree(FIXTURES / "deepspeed/zero3", "m")
    (first,) = Path("m").glob("*/*rank_0_*model_states.pt")
    torch.save({**torch.load(first, weights_only=False), "frozen_param_shapes": None}, first)
    torch.save({"f": os.getcwd}, str(first).replace("pp_rank_0", "pp_rank_1"))
    assert any("getcwd" in name for name in ptfile.scan("m").dangerous)


def test_pipeline_stages_are_not_joined_and_one_stages_ranks_are():
    files = [f"mp_rank_0{t}_00{p}/model_optim_rng.pt" for p in (0, 1) for t in (0, 1)]
    for index, name in enumerate(files):
        put(name, saved({"w": torch.full((1,), index)}))
    with pytest.raises(ptfile.UsageError, match="pipeline"):
        ptfile.convert(files, "out.safetensors", concat="w:0")
    ptfile.convert(files[:2], "out.safetensors", concat="w:0")
    assert load_file("out.safetensors")["w"].tolist() == [0, 1]
    args = argparse.Namespace(pipeline_model_parallel_size=2, tensor_model_parallel_size=1)
    with pytest.raises(ptfile.UsageError, match="pipeline"):
        ptfile.open([saved({"args": args, **A}), saved({"args": args, **A})])


def test_shards_of_dcps_hugging_face_writer_are_placed_as_torch_places_them():
    os.mkdir("m")
    for rank, part in enumerate(torch.arange(12.0).reshape(2, 6).chunk(2, 1)):
        marks = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": [0, 3 * rank]}})}
        name = f"m/shard-0000{rank + 1}-model-00001-of-00001.safetensors"
        save_file({"w": part.contiguous()}, name, marks)
    expected = {"w": torch.empty(2, 6)}
    with quiet():
        dcp.load(expected, storage_reader=dcp.HuggingFaceStorageReader("m"), no_dist=True)
        dcp.save(expected, storage_writer=dcp.HuggingFaceStorageWriter("whole"), no_dist=True)
    for folder in ("m", "whole"):
        with warnings.catch_warnings(action="error"):
            ptfile.convert(folder, out := f"{folder}.safetensors")
        assert lists(load_file(out)) == lists(expected)
        with open(out, "rb") as file:
            assert b"DCP" not in file.read()
    with pytest.warns(ptfile.FileWarning, match="one rank"):
        ptfile.load(name)


@pytest.mark.parametrize(
    "fault", [{"shape": [3]}, {"dtype": "X"}, {"data_offsets": None}, {"data_offsets": [12, 20]}]
)
def test_salvage_saves_the_tensors_around_a_bad_safetensors_entry(fault):
    header = {
        name: {"dtype": "F32", "shape": [2], "data_offsets": [8 * i, 8 * i + 8]}
        for i, name in enumerate("abc")
    }
    header["b"] |= fault
    text = json.dumps(header).encode()
    data = len(text).to_bytes(8, "little") + text + np.arange(6, dtype="f4").tobytes()
    with pytest.raises(ptfile.Error):
        ptfile.load(data)
    assert any("b" in problem.tensors for problem in ptfile.verify(data).problems)
    with quiet():
        ptfile.convert(data, "out.safetensors", salvage=True)
    assert lists(load_file("out.safetensors")) == {"a": [0, 1], "c": [4, 5]}


def test_no_other_file_is_taken_for_weights_whose_link_leads_out_of_a_tar():
    data = save({"w": torch.ones(2)})
    with tarfile.open("a.tar", "w") as archive:
        header, link = tarfile.TarInfo("optimizer.pt"), tarfile.TarInfo("model.safetensors")
        header.size, link.type, link.linkname = len(data), tarfile.SYMTYPE, "../blobs/0f"
        archive.addfile(header, io.BytesIO(data))
        archive.addfile(link)
    with pytest.raises(ptfile.Error, match=r"model\.safetensors"):
        ptfile.load("a.tar")
    assert "--dereference" in "".join(run("verify", "a.tar", status=1))
    assert loaded("a.tar", member="optimizer.pt") == {"w": [1, 1]}
