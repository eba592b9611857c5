"""A search, and a look at a folder, account for every file."""

import argparse
import gzip
import io
import json
import os
import pickle
import shutil
from pathlib import Path

import gguf
import h5py
import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file, save

import ptfile
from tests.support import FIXTURES, put, quiet, run, written, zipped

MODEL = save({"w": torch.ones(2)})
ARRAYS = pickle.dumps({"e": np.arange(50.0)})


def saved(tree):
    torch.save(tree, buffer := io.BytesIO())
    return buffer.getvalue()


def passed_over(source):
    with quiet():
        return list(ptfile.info(source).passed_over)


def trainer_folder():
    put("d/model.safetensors", MODEL)
    put("d/rng_state.pth", saved({"cpu": torch.get_rng_state()}))
    put("d/training_args.bin", saved(argparse.Namespace(rate=1)))


@pytest.mark.parametrize("name", ["model.pkl", "model.pkl.gz", "unnamed"])
def test_a_recursive_verify_judges_a_pickle_as_verifying_the_folder_does(name):
    put("d/model.safetensors", MODEL)
    pack = gzip.compress if name.endswith(".gz") else bytes
    put(f"d/{name}", pack(ARRAYS))
    assert f"{name}: ok" in run("verify", "-r", "d")[0]
    for cut in (ARRAYS[:-30], b"") if "." in name else (ARRAYS[:-30],):
        put(f"d/{name}", pack(cut))
        assert name in run("verify", "-r", "d", status=1)[0]
        run("verify", "d", status=1)


@pytest.mark.parametrize("command", ["verify", "scan"])
def test_a_search_reports_a_missing_shard(command):
    put("d/m/model-00001-of-00002.safetensors", MODEL)
    assert "model-00002-of-00002" in run(command, "-r", "d", status=1)[0]
    assert not json.loads(run(command, "-r", "d", "--json", status=1)[0])["ok"]
    put("d/m/model-00002-of-00002.safetensors", save({"v": torch.ones(2)}))
    run(command, "-r", "d")


@pytest.mark.parametrize("words", [["verify"], ["scan"], ["info"], ["convert", "--out-dir", "o"]])
def test_every_search_counts_what_it_skips_and_names_a_linked_folder(words):
    put("d/model.safetensors", MODEL), put("elsewhere/a.safetensors", MODEL)
    put("d/a.txt", b"hello"), put("d/b.ggml", b"tjgg\3\0\0\0"), put("d/c.zip", zipped({"a": b"1"}))
    os.symlink(os.path.abspath("elsewhere"), "d/linked", target_is_directory=True)
    said = run(*words, "-r", "d")[1]
    assert "skipped 4 other files" in said and "linked" in said


def test_a_large_pickle_and_other_frameworks_weights_are_named():
    foreign = ["flax_model.msgpack", "m.gguf", "onnx/model.onnx", "tf_model.h5"]
    put("d/model.safetensors", MODEL)
    put("d/emb.pkl", pickle.dumps({"text": "x" * (1 << 21), "e": np.ones(2)}))
    for name in foreign:
        put(f"d/{name}", b"\1\2\3\4" * 9)
    for source in ("d", shutil.make_archive("all", "tar", "d")):
        assert passed_over(source) == ["emb.pkl", *foreign]
        assert len(ptfile.verify(source).problems) == 2  # no other program has .gguf and .onnx


def test_a_trainers_random_state_is_not_called_weights():
    trainer_folder()
    assert passed_over("d") == []


def test_a_recursive_convert_skips_tensorless_files_only_for_a_flat_format():
    trainer_folder()
    assert "training_args.bin" in run("convert", "-r", "d", "--out-dir", "flat")[1]
    assert load_file("flat/model.safetensors")["w"].tolist() == [1, 1]
    assert not os.path.exists("flat/training_args.safetensors")
    run("convert", "-r", "d", "--out-dir", "nested", "--format", "zip")
    assert torch.load("nested/training_args.pt") == {"rate": 1}
    run("convert", "d/training_args.bin", "--out-dir", "named", status=2)
    put("d/training_args.bin", saved(argparse.Namespace(rate=1))[:200])
    run("convert", "-r", "d", "--out-dir", "cut", status=2)


@pytest.mark.parametrize("pattern", ["mp_rank_00_00{}.pt", "layer_0{}-model_00-model_states.pt"])
def test_pipeline_stages_are_refused_only_when_a_name_is_in_two(pattern):
    files = [put(pattern.format(i), saved({f"layers.{i}.w": torch.ones(1)})) for i in (1, 2)]
    assert list(ptfile.load(files)) == ["layers.1.w", "layers.2.w"]
    put(files[1], saved({"layers.1.w": torch.ones(1)}))
    with pytest.raises(ptfile.UsageError, match=r"pipeline.*layers\.1\.w"):
        ptfile.open(files)
    with ptfile.open(files[0]) as first, pytest.raises(ptfile.UsageError, match="pipeline"):
        ptfile.convert([first, files[1]], "out.pt")


@pytest.mark.parametrize("folds", [(1, 2, 3), (1, 2)])
def test_numbered_files_that_repeat_names_are_separate_checkpoints(folds):
    for fold in folds:
        put(f"d/fold-{fold}-of-3.pt", saved({"w": torch.full((2,), fold)}))
    for source in ("d", shutil.make_archive("all", "tar", "d")):
        with pytest.raises(ptfile.UsageError, match=r"fold-2-of-3\.pt.*member"):
            ptfile.open(source)
        assert ptfile.load(source, member="fold-2-of-3.pt")["w"].tolist() == [2, 2]
        assert ptfile.verify(source).ok
    run("verify", "-r", "d")


def test_other_frameworks_files_change_no_checkpoints_output_name():
    gguf = (FIXTURES / "formats" / "gguf.gguf").read_bytes()
    for name in ("pt/model.pt", "pt/model.gguf.pt", "pt/net.h5"):
        put(f"d/{name}", written())
    put("d/export/small.gguf", gguf), put("d/model.gguf", gguf)
    run("convert", "-r", "d", "--out-dir", "o")
    found = {path.relative_to("o").as_posix() for path in Path("o").rglob("*.safetensors")}
    stems = ["model", "model.gguf", "net.h5", "export/small", "model.gguf.2"]
    assert found == {f"{stem}.safetensors" for stem in stems}
    assert ptfile.diff("o/model.gguf.safetensors", "d/pt/model.gguf.pt").ok


@pytest.mark.parametrize("words", [["scan"], ["info", "-r"], ["scan", "-r"]])
def test_exports_and_data_that_are_sound_fail_no_folder_of_torch_weights(words):
    put("d/model.safetensors", MODEL)
    ptfile.save({"a": np.ones(2), "b": np.zeros(2)}, "d/flax_model.msgpack")
    for part in (1, 2):
        put(f"d/m-0000{part}-of-00002.gguf", b"version https://git-lfs.github.com/spec/v1\n")
    with h5py.File("d/train.h5", "w") as file:
        file["labels"], file["images"] = np.ones(2), h5py.ExternalLink("other.h5", "x")
    assert "skipped d/train.h5" in run(*words, "d")[1].replace("\\", "/")


def test_an_hdf5_file_is_not_replaced_by_a_torch_zip_unasked():
    with h5py.File("x.h5", "w") as file:
        file["w"] = np.ones(2)
    assert "written as a torch zip" in run("convert", "x.h5", "x.h5", "--force", status=2)[1]


@pytest.mark.parametrize("words", [["-r", "m"], ["m/*"]])
def test_a_model_of_several_files_counts_once(words):
    os.mkdir("m")
    weight = onnx.numpy_helper.from_array(np.random.default_rng(0).random((9, 9), "f4"), "w")
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [weight]))
    onnx.save(model, "m/b.onnx", save_as_external_data=True, location="a.bin", size_threshold=0)
    writer = gguf.GGUFWriter("m/c.gguf", "llama", split_max_tensors=1)
    for name in "xyz":
        writer.add_tensor(name, np.ones(8, "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for command in ("verify", "scan", "info", "stats"):
        assert len(run(command, *words, "--json")[0].splitlines()) == 2
    run("convert", *words, "--out-dir", "out")
    outputs = {path.name: list(load_file(path)) for path in Path("out").glob("*.safetensors")}
    assert outputs == {"b.safetensors": ["w"], "c.safetensors": ["x", "y", "z"]}
    put("m/a.bin", b"cos\nsystem\n(Vtrue\ntR.".ljust(324))  # being named hides no pickle
    assert "a.bin" in "".join(run("scan", *words, status=1))


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("fold-1-of-3.pt", 0),
        ("model_cv-2-of-5.pt", 0),
        ("model-1-of-3.pt", 1),
        ("w-00001-of-00003.pt", 1),
    ],
)
def test_a_lone_numbered_file_is_whole_unless_it_is_named_as_a_shard(name, status):
    put(f"run/{name}", written())
    for words in (["-r", "run"], ["run"]):
        run("verify", *words, status=status)
