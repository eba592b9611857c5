"""A check covers all of a model, or fails."""

import io
import math
import os
import shutil

import pytest
import torch

import ptfile
from tests.support import quiet, run, written
from tests.writing.test_model_folders import (
    DIFFUSION,
    WEIGHTS,
    lay,
    model,
    pipeline,
    sentence_model,
)


@pytest.mark.parametrize(
    ("make", "file", "name"),
    [
        (pipeline, "unet/diffusion_pytorch_model.bin", "unet/down.weight"),
        (sentence_model, "2_Dense/pytorch_model.bin", "2_Dense/w"),
    ],
)
def test_every_listed_part_counts(make, file, name):
    make("a"), make("b")
    report = ptfile.convert("a", "copy/")
    names = {tensor.name for tensor in report.tensors}
    archive = shutil.make_archive("a", "gztar", ".", "a")
    for same in ("b", "copy", archive):
        assert ptfile.diff("a", same).ok and ptfile.hash("a").digest == ptfile.hash(same).digest
    assert {tensor.name for tensor in ptfile.stats("a").tensors} == names
    assert {tensor.name for tensor in ptfile.hash("a", per_tensor=True).tensors} == names
    lay("b", {file: {key: t * math.nan for key, t in torch.load(f"b/{file}").items()}})
    assert [change.name for change in ptfile.diff("a", "b").changed] == [name]
    assert ptfile.hash("a").digest != ptfile.hash("b").digest and not ptfile.stats("b").ok
    assert ptfile.diff("a", "b", exclude=name.replace(name.partition("/")[2], "*")).ok


def test_a_part_counts_under_any_name_and_other_weights_are_named():
    os.remove(f"{pipeline()}/unet/diffusion_pytorch_model.bin")
    lay("p", {"unet/mine.pt": WEIGHTS, "all.ckpt": WEIGHTS})
    with pytest.warns(ptfile.FileWarning, match=r"not read \('all.ckpt'\)"):
        names = {tensor.name for tensor in ptfile.stats("p").tensors}
    assert {f"unet/{name}" for name in WEIGHTS} < names


def test_a_model_with_one_part_has_that_parts_digest():
    index = {"_class_name": ["module", "P"], "unet": ["diffusers", "U"], "scheduler": ["d", "S"]}
    lay("p", {"model_index.json": index, "unet/config.json": {}, f"unet/{DIFFUSION}": WEIGHTS})
    lay("p", {"scheduler/scheduler_config.json": {}})
    assert ptfile.hash("p").digest == ptfile.hash(WEIGHTS).digest
    run("verify", "p"), run("verify", "-r", "p")


@pytest.mark.parametrize(
    ("make", "lost"),
    [
        (pipeline, "unet/diffusion_pytorch_model.bin"),
        (pipeline, "vae"),
        (sentence_model, "2_Dense"),
    ],
)
def test_a_listed_part_without_weights_is_a_finding(make, lost):
    folder, part = make("all/m"), lost.partition("/")[0]
    run("verify", folder), run("verify", "-r", "all")
    (shutil.rmtree if lost == part else os.remove)(f"{folder}/{lost}")
    for words in ([folder], ["-r", "all"], [shutil.make_archive("m", "zip", "all")]):
        assert f"its part '{part}'" in run("verify", *words, status=1)[0]


@pytest.mark.skipif(os.name == "nt", reason="a link needs a privilege")
def test_a_part_that_is_a_link_is_verified():
    os.rename(f"{pipeline()}/unet", "unet")
    os.symlink("../unet", "p/unet")
    run("verify", "p"), run("verify", "-r", "p")
    os.truncate("unet/diffusion_pytorch_model.bin", 100)
    run("verify", "p", status=1), run("verify", "-r", "p", status=1)


def frozen(seed):
    torch.manual_seed(seed)
    with quiet():
        traced = torch.jit.trace(torch.nn.Linear(4, 4).eval(), torch.ones(1, 4))
        torch.jit.save(torch.jit.freeze(traced), buffer := io.BytesIO())
    return buffer.getvalue()


def test_a_frozen_models_constants_are_compared_and_not_lost():
    first, second = frozen(0), frozen(1)
    assert ptfile.diff(first, first).compared == len(ptfile.diff(first, second).changed) == 2
    for target in ("out.pt", "out.pkl", "out.msgpack", "out.npz"):
        with pytest.raises(ptfile.UnsupportedError, match=r"no tensor.*all_tensors"):
            ptfile.convert(first, target)
    ptfile.convert(first, "out.pt", all_tensors=True)
    assert ptfile.diff(first, "out.pt").compared == 2


@pytest.mark.filterwarnings("ignore:.*a checkpoint themselves")
def test_a_digest_that_would_miss_most_of_the_data_is_refused():
    module = torch.nn.Linear(1, 1)
    module.register_buffer("table", torch.ones(100), persistent=False)
    lay(".", {"module.pt": module, "blob.pt": {"w": torch.ones(1), "net": written()}})
    for file, name in (("module.pt", "table"), ("blob.pt", "net")):
        with pytest.raises(ptfile.UnsupportedError, match=f"leave out.*'{name}'"):
            ptfile.hash(file)
    assert ptfile.hash("module.pt", exclude="table").digest == ptfile.hash(module).digest
    assert len(ptfile.hash("module.pt", all_tensors=True, per_tensor=True).tensors) == 3
    assert ptfile.hash("blob.pt", exclude="net").digest == ptfile.hash({"w": torch.ones(1)}).digest
    assert ptfile.diff("module.pt", module.state_dict()).removed == ("table",)


def test_no_differences_in_no_tensors_is_no_success():
    lay(".", {"values.pt": {"lr": 1}, "empty.pt": {}, "w.pt": WEIGHTS})
    for words in (["values.pt"] * 2, ["empty.pt"] * 2, ["w.pt", "w.pt", "--exclude", "*"]):
        assert "tensor to compare" in run("diff", *words, status=2)[1]
    run("diff", "values.pt", "empty.pt", status=1)
    assert "chosen values" in run("diff", "values.pt", "values.pt", "--key", "lr")[1]


@pytest.mark.parametrize("choice", [{"key": "lr"}, {"include": "lr"}])
def test_values_that_are_chosen_alone_are_written(choice):
    ptfile.convert({"w": torch.ones(1), "lr": 1}, "out.pt", **choice)
    assert torch.load("out.pt") == (1 if "key" in choice else {"lr": 1})


@pytest.mark.parametrize("choice", [{"exclude": "w"}, {"include": "*", "exclude": "w"}])
def test_an_output_without_any_of_the_tensors_must_be_accepted(choice):
    source = {"w": torch.ones(1), "lr": 1}
    with pytest.raises(ptfile.UnsupportedError, match="would hold no tensor"):
        ptfile.convert(source, "out.pt", **choice)
    ptfile.convert(source, "out.pt", accept="incomplete", **choice)
    assert torch.load("out.pt") == {"lr": 1}


def test_zero_placeholders_are_neither_equal_nor_hashed():
    lay(".", {"a.pt": {"a.weight": torch.ones(0), "b.weight": torch.ones(0)}})
    for words in (["hash", "a.pt"], ["diff", "a.pt", "a.pt"]):
        assert "placeholders" in run(*words, status=2)[1]


def test_shards_that_have_lost_their_index_fail_verify_until_they_are_converted():
    ptfile.convert(model(), "sharded/", max_shard_size=100)
    os.remove("sharded/model.safetensors.index.json")
    assert "their index" in str(ptfile.verify("sharded").problems)
    ptfile.convert("sharded", "mended/")
    assert ptfile.verify("mended").ok
