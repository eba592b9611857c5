"""A target folder ends up as one model: `force` replaces the old one, and nothing else."""

import os
import threading
from pathlib import Path

import fsspec
import numpy as np
import pytest

import ptfile
from tests.support import quiet, run
from tests.writing.test_model_folders import CONFIG, WEIGHTS, config_of, held, lay, model, pipeline

POSIX = pytest.mark.skipif(os.name == "nt", reason="it needs symbolic links")
OTHERS = {"README.md": b"mine", "notes.txt": b"x", "onnx/model.onnx": b"x", "model.gguf": b"x"}
OTHERS |= {"ema.safetensors": b"x", "checkpoint-5/model.safetensors": b"x"}


def weights(value, count=6):
    return {f"w{index}": np.full(10, value, "f4") for index in range(count)}


@pytest.mark.parametrize("old", [{}, {"max_shard_size": 50}, {"max_shard_size": 100}], ids=str)
@pytest.mark.parametrize(
    "new",
    [{}, {"max_shard_size": 100}, {"format": "zip"}, {"format": "zip", "max_shard_size": 99}],
    ids=str,
)
def test_force_leaves_the_sources_model_and_what_is_no_part_of_the_old_one(old, new):
    lay(model(), {"README.md": b"new"})
    ptfile.convert("m", "fresh/", **new)
    ptfile.save(weights(1), "out/", **old)
    stale = [
        "tokenizer.model",
        "added_tokens.json",
        "chat_template.jinja",
        "generation_config.json",
    ]
    stale += ["model.fp16.safetensors", "adapter_config.json", "adapter_model.safetensors"]
    lay("out", OTHERS | dict.fromkeys(stale, b"{}") | {"config.json": {"old": 1}})
    before = held("out")
    with pytest.raises(ptfile.UsageError, match="force=True"):
        ptfile.convert("m", "out/", **new)
    plan = ptfile.convert("m", "out/", force=True, dry_run=True, **new)
    assert held("out") == before
    ptfile.convert("m", "out/", force=True, **new)
    assert held("out") == held("fresh") | OTHERS
    assert {c.name for c in plan.changes if c.reason == "removed"} == {*before} - {*held("out")}


def test_old_weights_that_loaders_pass_over_stay_but_need_force():
    lay("out", {"pytorch_model.bin": WEIGHTS})
    assert "holds another model" in run("convert", model(), "out/", status=2)[1]
    assert "kept: loaders prefer" in run("convert", "m", "out/", "--force")[1]
    assert "pytorch_model.bin" in held("out")


def test_each_part_of_a_pipeline_is_replaced():
    ptfile.convert(pipeline(), "fresh/")
    ptfile.convert(pipeline("old", 2), "out/", max_shard_size=10)
    ptfile.convert("p", "out/", force=True)
    assert held("out") == held("fresh")


def test_old_shards_go_from_a_store(tmp_path):
    ptfile.save(weights(1), f"memory://{tmp_path.name}", max_shard_size=50)
    ptfile.save(weights(2), f"memory://{tmp_path.name}/")
    (path,) = fsspec.filesystem("memory").find(tmp_path.name)
    assert path.endswith("/model.safetensors")


def test_the_targets_config_and_tokenizer_stay_where_the_source_has_none():
    lay("out", {"config.json": CONFIG, "vocab.txt": b"a"})
    ptfile.convert(WEIGHTS, "out/", dtype="float16")
    assert config_of("out") == CONFIG | {"torch_dtype": "float16"}
    ptfile.convert(lay("m", {"config.json": {}, "model.safetensors": WEIGHTS}), "out/", force=True)
    assert config_of("out") == {} and held("out")["vocab.txt"] == b"a"


def test_a_config_of_the_target_is_not_replaced_without_force():
    lay("out", {"config.json": {"mine": 1}})
    assert "its own 'config.json'" in run("convert", model(), "out/", status=2)[1]
    assert list(held("out")) == ["config.json"]


def test_an_input_is_never_deleted():
    before = held(model())
    with pytest.raises(ptfile.UsageError, match="is being read, and would have to be deleted"):
        ptfile.convert("m", "m/", max_shard_size=100, force=True)
    with ptfile.open("m") as checkpoint, pytest.raises(ptfile.UsageError, match="being read"):
        ptfile.save(dict(checkpoint), "m/", max_shard_size=100)
    assert held("m") == before


def test_a_folder_gains_safetensors_beside_the_weights_that_are_read():
    lay("m", {"config.json": CONFIG, "pytorch_model.bin": WEIGHTS})
    ptfile.convert("m", "m/")
    assert set(held("m")) == {"config.json", "pytorch_model.bin", "model.safetensors"}


@POSIX
def test_no_link_leads_a_write_into_an_input():
    before = held(pipeline())
    os.makedirs("linked"), os.symlink("../p/text_encoder", "linked/text_encoder")
    os.symlink("p/text_encoder/model.safetensors", "link.safetensors")
    for source, target in (("p", "linked/"), ("p/text_encoder", "link.safetensors")):
        with pytest.raises(ptfile.UsageError, match="through a link"):
            ptfile.convert(source, target, dtype="float16", force=True)
    os.mkdir("out")
    for name in ("config.json", "model.safetensors"):
        os.symlink(f"../p/text_encoder/{name}", f"out/{name}")
    ptfile.convert("p/text_encoder", "out/", dtype="float16", force=True)
    assert held("p") == before and not any(path.is_symlink() for path in Path("out").iterdir())


def test_a_failed_commit_puts_back_what_it_was_to_remove(monkeypatch):
    ptfile.save(weights(1), "out", max_shard_size=50)
    before = held("out")

    def fail(self):
        raise OSError("the disk is gone")

    monkeypatch.setattr("ptfile.sources.output.FileOutput.commit", fail)
    with pytest.raises(OSError, match="disk is gone"):
        ptfile.save(weights(2), "out/")
    assert held("out") == before


def test_a_second_run_on_a_folder_waits_for_the_first():
    second = threading.Thread(target=ptfile.save, args=(weights(2), "out/"))

    def start_second(done, total):
        if second.ident is None:
            second.start(), second.join(0.3)
            assert second.is_alive()

    with quiet():
        ptfile.save(weights(1), "out", max_shard_size=50, progress=start_second)
        second.join()
    assert os.listdir("out") == ["model.safetensors"] and ptfile.load("out")["w0"][0] == 2
