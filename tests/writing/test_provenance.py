"""A rewrite keeps its source's container and metadata, and harms nothing that it replaces."""

import os
import pickle
import subprocess
import sys
import warnings
from argparse import Namespace
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_model

import ptfile

pytestmark = pytest.mark.filterwarnings("ignore:.*no safer to load")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextmanager
def told():
    messages = []
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield messages
    messages += [str(each.message) for each in seen]


def weights():
    return {"a": np.ones(300, "f4"), "b": np.zeros(300, "f4")}


def metadata_of(path):
    with safe_open(path, "np") as file:
        return {key: value for key, value in file.metadata().items() if key != "format"}


def save_legacy(path):
    torch.save({"w": torch.ones(2)}, path, _use_new_zipfile_serialization=False)


def lazily(path):
    return ptfile.open(path).tree


@pytest.mark.parametrize("name", ["m.bin", "m.pkl"])
def test_a_pickle_whose_every_array_was_replaced_stays_a_pickle(name):
    Path(name).write_bytes(pickle.dumps({"w": np.ones(3), "ns": Namespace(a=1)}))
    tree = ptfile.load(name)
    tree["w"] = tree["w"] * 2
    ptfile.save(tree, name, objects="keep")
    after = pickle.loads(Path(name).read_bytes())
    assert (type(after["w"]), after["w"].tolist(), after["ns"].a) == (np.ndarray, [2, 2, 2], 1)


def test_a_files_metadata_is_erased_only_on_request():
    ptfile.save(weights(), "a.safetensors", metadata={"alpha": "16"})
    doubled = {name: array * 2 for name, array in ptfile.load("a.safetensors").items()}
    with pytest.raises(ptfile.UnsupportedError, match=r"alpha.*overwrite"):
        ptfile.save(doubled, "a.safetensors")
    ptfile.save(doubled, "a.safetensors", metadata=ptfile.info("a.safetensors").metadata)
    assert metadata_of("a.safetensors") == {"alpha": "16"}
    ptfile.save(doubled, "a.safetensors", metadata={})
    assert metadata_of("a.safetensors") == {}


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "float16"}, {"exclude": "a"}, {"exclude": "b"}, {"rename": "a=A"}]
)
def test_a_hash_of_the_data_is_carried_only_with_the_same_data(options):
    own = dict.fromkeys(("modelspec.hash_sha256", "sshs_model_hash", "sshs_legacy_hash"), "0")
    others = dict.fromkeys(("ss_sd_model_hash", "base_model_sha256", "modelspec.title"), "0")
    ptfile.save(weights(), "a.safetensors", metadata=own | others)
    report = ptfile.convert("a.safetensors", "b.safetensors", **options)
    assert metadata_of("b.safetensors") == (others if options else own | others)
    assert {c.name for c in report.changes if c.reason == "stale"} == set(own if options else ())


@pytest.mark.parametrize("target", ["b.pt", "b.npz", "b.msgpack"])
def test_a_noted_tie_becomes_a_tensor_in_a_format_without_metadata(target):
    model = torch.nn.Sequential(torch.nn.Embedding(4, 2), torch.nn.Linear(2, 4))
    model[1].weight = model[0].weight
    save_model(model, "a.safetensors")
    ptfile.convert("a.safetensors", target)
    found = ptfile.flatten(ptfile.load(target, framework="torch"))
    torch.testing.assert_close(found, dict(model.state_dict()), rtol=0, atol=0)
    ptfile.convert("a.safetensors", "part.pt", include="0")
    assert list(torch.load("part.pt")) == ["0.weight"]


def test_a_model_folder_becomes_one_file_only_under_a_files_name():
    ptfile.save(weights(), "base/")
    Path("base/config.json").write_text("{}")
    for name in ("out", "Qwen2.5-7B", Path("out/")):
        with pytest.raises(ptfile.UnsupportedError, match="end the target with a slash"):
            ptfile.convert("base", name)
    assert os.listdir() == ["base"]
    ptfile.convert("base", "a.pth")
    ptfile.convert("base", "b", format="zip")
    ptfile.convert("base/model.safetensors", "c")
    assert all(list(torch.load(name)) == ["a", "b"] for name in ("a.pth", "b", "c"))


@pytest.mark.parametrize("read", [ptfile.load, lazily])
@pytest.mark.parametrize("size", [None, 1500])
def test_a_folders_metadata_is_carried_over(read, size):
    ptfile.save(weights(), "hub/", metadata={"alpha": "16"}, max_shard_size=size)
    ptfile.save(read("hub"), "o.safetensors")
    assert metadata_of("o.safetensors") == {"alpha": "16"}


@pytest.mark.parametrize("read", [ptfile.load, lazily] if os.name == "posix" else [ptfile.load])
def test_metadata_is_that_of_the_file_as_it_was_read(read):
    ptfile.save(weights(), "a.safetensors", metadata={"run": "first"})
    tree = read("a.safetensors")
    ptfile.save(weights(), "a.safetensors", metadata={"run": "second"})
    ptfile.save(tree, "o.safetensors")
    assert metadata_of("o.safetensors") == {"run": "first"}


@pytest.mark.parametrize("read", [ptfile.load, lazily])
def test_the_note_of_a_dropped_tie_lasts_as_long_as_its_names(read):
    tied = weights()
    ptfile.save(tied | {"c": tied["a"]}, "a.safetensors", tied="drop", metadata={"k": "v"})
    tree = read("a.safetensors")
    ptfile.save(tree, "same.safetensors")
    ptfile.save({"b": tree["b"]}, "part.safetensors")
    assert metadata_of("same.safetensors") == {"c": "a", "k": "v"}
    assert metadata_of("part.safetensors") == {"k": "v"}


def test_out_dir_keeps_each_sources_container():
    save_legacy("old.pth")
    torch.save({"w": torch.ones(2)}, "new.ckpt")
    Path("p.pkl").write_bytes(pickle.dumps({"w": np.ones(2)}))
    command = [sys.executable, "-m", "ptfile", "convert", "--objects", "keep", "--out-dir"]
    subprocess.run([*command, "o", "old.pth", "new.ckpt", "p.pkl"], check=True)
    subprocess.run([*command, "f", "p.pkl", "--format", "pickle"], check=True)
    assert [ptfile.info(f"o/{name}").format for name in ("old.pth", "new.pt")] == ["legacy", "zip"]
    for path in ("o/p.pkl", "f/p.pkl"):
        assert pickle.loads(Path(path).read_bytes())["w"].tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_gives_its_parts_and_advice_that_works():
    layer = torch.nn.Linear(2, 2)
    torch.jit.trace(layer, torch.ones(2)).save("js.pt")
    ptfile.convert("js.pt", "x.pt", objects="keep", key="weight")
    assert torch.equal(torch.load("x.pt"), layer.weight)
    with pytest.raises(ptfile.UnsupportedError, match=r"code\); objects=.plain"):
        ptfile.convert("js.pt", "y.pt", objects="keep")
    ptfile.convert("js.pt", "y.pt", objects="plain")
    assert torch.equal(torch.load("y.pt")["weight"], layer.weight)


@pytest.mark.parametrize(
    ("write", "read"), [(ptfile.convert, str), (ptfile.save, ptfile.load), (ptfile.save, lazily)]
)
def test_what_the_sources_container_cannot_hold_goes_in_a_zip(write, read):
    save_legacy("old.pt")
    with pytest.warns(ptfile.FileWarning, match="as a torch zip.*float8"):
        write(read("old.pt"), "new.pt", objects="keep", dtype="float8_e4m3fn")
    assert torch.load("new.pt")["w"].dtype == torch.float8_e4m3fn


def test_saving_a_checkpoint_never_loses_its_values_in_silence():
    torch.save({"model": {"w": torch.ones(2)}, "epoch": 3}, "a.ckpt")
    with ptfile.open("a.ckpt") as checkpoint:
        for target, objects in [("a.ckpt", "error"), ("a.ckpt", "keep"), ("b.ckpt", "keep")]:
            with pytest.raises(ptfile.UnsupportedError, match=r"epoch.*checkpoint\.tree"):
                ptfile.save(checkpoint, target, objects=objects)
        assert torch.load("a.ckpt")["epoch"] == 3
        ptfile.save(checkpoint, "a.ckpt", accept="overwrite")
    assert list(torch.load("a.ckpt")) == ["model.w"]


def test_a_checkpoint_from_bytes_tells_an_edit_from_none():
    torch.save({"w": torch.ones(2), "epoch": 3}, "a.pt")
    with ptfile.open(Path("a.pt").read_bytes()) as checkpoint:
        with told() as messages:
            ptfile.save(checkpoint, "b.pt")
        assert not messages and torch.load("b.pt")["w"].tolist() == [1, 1]
        checkpoint.tree["epoch"] = 4
        with pytest.raises(ptfile.UsageError, match="was edited"):
            ptfile.save(checkpoint, "b.pt")
