"""A target folder ends up as one model: `force` replaces the old one, and nothing else."""

import json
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


LLAMA = {"model_type": "llama", "hidden_size": 4, "intermediate_size": 6}
ADAPTER = {"base_model.model.up.lora_A.weight": np.ones((1, 4), "f4")}


def mlp(inner=6):
    return {"up.weight": np.ones((inner, 4), "f4"), "norm.weight": np.ones(4, "f4")}


def save_with_convert(tree, target):
    ptfile.convert(tree, target, force=True)


@pytest.mark.parametrize("write", [ptfile.save, save_with_convert])
def test_bare_weights_take_the_name_that_the_targets_loader_reads(write):
    config = {"_class_name": "UNet", "_diffusers_version": "1"}
    lay("unet", {"config.json": config, "diffusion_pytorch_model.safetensors": weights(1)})
    write(weights(2), "unet/")
    assert len(held("unet")) == 2 and ptfile.load("unet")["w0"][0] == 2
    lay("lora", {"adapter_config.json": {"r": 1}, "adapter_model.safetensors": weights(1)})
    write(ADAPTER, "lora/")
    assert len(held("lora")) == 2 and list(ptfile.load("lora")) == list(ADAPTER)


def test_save_deletes_only_the_old_weights_unasked():
    lay("run", {"model_best.safetensors": weights(1)})
    ptfile.save(weights(2), "run/")
    assert set(held("run")) == {"model_best.safetensors", "model.safetensors"}
    before = held(lay("run", {"config.json": LLAMA}))
    with pytest.raises(ptfile.Error, match=r"model_best.*overwrite"):
        ptfile.save(weights(3), "run/")
    assert held("run") == before
    ptfile.save(weights(3), "run/", accept="overwrite")
    assert set(held("run")) == {"config.json", "model.safetensors"}


def test_a_diffusers_model_deletes_no_weights_that_diffusers_passes_over():
    config = {"_class_name": "UNet", "_diffusers_version": "1"}
    lay("m", {"config.json": config, "diffusion_pytorch_model.bin": weights(1)})
    before = held(lay("out", {"model_comfy.safetensors": WEIGHTS, "pytorch_model.bin": WEIGHTS}))
    ptfile.convert("m", "out/", force=True)
    assert before.items() < held("out").items()


@POSIX
def test_the_file_behind_a_linked_input_is_not_replaced():
    before = held(model())
    os.makedirs("linked"), os.symlink("../m/model.safetensors", "linked/model.safetensors")
    with pytest.raises(ptfile.UsageError, match="through the link"):
        ptfile.convert("linked", "m/", dtype="float16", force=True)
    os.symlink("m", "alias")
    with pytest.raises(ptfile.UsageError, match="through a link"):
        ptfile.convert("m", "alias/", format="zip", force=True)
    assert held("m") == before


def test_a_tokenizer_part_is_replaced_whole():
    index = json.loads(held(pipeline())["model_index.json"]) | {"tokenizer": ["library", "Class"]}
    lay("p", {"model_index.json": index, "tokenizer/vocab.json": {"a": 0}})
    ptfile.convert("p", "fresh/")
    lay(pipeline("out", 2), {"tokenizer/tokenizer.json": {}})
    ptfile.convert("p", "out/", force=True)
    assert held("out/tokenizer") == held("fresh/tokenizer")


def test_a_pipeline_and_a_single_model_do_not_share_a_folder_unasked():
    for source, target in ((pipeline(), model()), (WEIGHTS, pipeline("q"))):
        before = held(target)
        with pytest.raises(ptfile.UsageError, match="another folder"):
            ptfile.convert(source, f"{target}/")
        assert held(target) == before


@pytest.mark.parametrize(
    ("config", "new", "problem"),
    [
        (LLAMA, mlp(8), r"'up.weight' as \[6, 4\]"),
        (LLAMA, weights(1), "none of the new names"),
        (LLAMA, {"up.weight": mlp()["up.weight"]}, "would lack 'norm.weight'"),
        (LLAMA | {"quantization_config": {"quant_method": "gptq"}}, mlp(), "are dense"),
    ],
)
def test_the_targets_config_does_not_stay_over_weights_of_another_kind(config, new, problem):
    before = held(lay("out", {"config.json": config, "model.safetensors": mlp()}))
    with pytest.raises(ptfile.Error, match=problem):
        ptfile.convert(new, "out/", force=True)
    assert held("out") == before


def test_a_config_that_was_edited_for_the_new_weights_stays():
    lay("out", {"config.json": LLAMA | {"intermediate_size": 8}, "model.safetensors": mlp()})
    ptfile.save(mlp(8), "out/")
    assert ptfile.load("out")["up.weight"].shape == (8, 4)


def test_a_filter_loses_weights_also_beside_an_edit_of_shapes():
    lay("m", {"config.json": LLAMA, "model.safetensors": mlp()})
    with pytest.raises(ptfile.Error, match=r"would lack 'norm\.weight'"):
        ptfile.convert("m", "out/", transpose="up.*", exclude="norm.*")


def test_a_file_is_not_written_where_another_models_weights_hide_it():
    lay("m", {"config.json": LLAMA, "model.safetensors": mlp()})
    ptfile.save(mlp(), "other.pt")
    with pytest.raises(ptfile.Error, match="would also read"):
        ptfile.convert("other.pt", "m/pytorch_model.bin")
    ptfile.convert("m/model.safetensors", "m/pytorch_model.bin")
    assert "pytorch_model.bin" in held("m")


def test_a_cast_spares_what_the_targets_config_needs_in_float32():
    router = {"model.layers.0.mlp.gate.weight": np.ones((2, 4), "f4")}
    lay("out", {"config.json": {"model_type": "deepseek_v2"}})
    ptfile.save(router | mlp(), "out/", dtype="float16")
    assert [str(t.dtype) for t in ptfile.load("out").values()].count("float32") == 1
