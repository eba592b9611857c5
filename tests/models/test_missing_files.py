"""A lost index or a lost rank is found, also where no other file lists it."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import ptfile
from tests.support import run

EMBEDDING = torch.arange(16.0).reshape(8, 2)


@pytest.fixture
def folder():
    (folder := Path("models/m")).mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 8}))
    return folder


def write_shards(folder, stem):
    for n in (1, 2):
        save_file({f"w{n}": torch.ones(2)}, folder / f"{stem}-0000{n}-of-00002.safetensors")


def write_ranks(folder, ranks):
    """Write the files that DCP's Hugging Face writer makes for some of four ranks."""
    name = "model.embed_tokens.weight"
    for rank in ranks:
        marks = {"DCP_SHARDING_INFO": json.dumps({name: {"saved_offsets": [2 * rank, 0]}})}
        file = folder / f"shard-0000{rank + 1}-model-00001-of-00001.safetensors"
        save_file({name: EMBEDDING[2 * rank : 2 * rank + 2].clone()}, file, marks)


@pytest.mark.parametrize("command", [["models/m"], ["-r", "models"]])
@pytest.mark.parametrize(
    ("stem", "has_whole", "lost"),
    [
        ("model", False, "model.safetensors.index.json"),
        ("model", True, None),  # an older save left them
        ("model.fp16", False, "model.safetensors.index.fp16.json"),
        ("model.non-ema", True, "model.safetensors.index.non-ema.json"),
    ],
)
def test_shards_without_their_index_are_a_finding(folder, command, stem, has_whole, lost):
    write_shards(folder, stem)
    if has_whole:
        save_file({"w": torch.ones(2)}, folder / "model.safetensors")
    said = run("verify", *command, status=1 if lost else 0)[0]
    assert (f"'{lost}' is missing" if lost else "ok") in said


@pytest.mark.parametrize("command", [["models/m"], ["-r", "models"]])
@pytest.mark.parametrize("name", ["{}.part", "{}.bak", "._{}"])
def test_a_leftover_is_no_index(folder, command, name):
    write_shards(folder, "model")
    (folder / name.format("model.safetensors.index.json")).write_text("{}")
    assert "'model.safetensors.index.json' is missing" in run("verify", *command, status=1)[0]


@pytest.mark.parametrize("command", [["models/m"], ["-r", "models"]])
def test_shards_need_their_index_beside_the_weights_of_another_program(folder, command):
    write_shards(folder, "model")
    save_file({"w": torch.ones(2)}, folder / "consolidated.safetensors")
    (folder / "params.json").write_text("{}")
    assert "'model.safetensors.index.json' is missing" in run("verify", *command, status=1)[0]


@pytest.mark.parametrize("command", [["models/m"], ["-r", "models"]])
def test_old_shards_need_no_index_beside_the_weights_that_the_config_names(folder, command):
    write_shards(folder, "model")
    save_file({"w": torch.ones(2)}, folder / "mine.safetensors")
    (folder / "config.json").write_text(json.dumps({"transformers_weights": "mine.safetensors"}))
    assert "ok" in run("verify", *command)[0]


@pytest.mark.parametrize("stem", ["model.fp16", "pytorch_model.bin"])
def test_an_index_may_list_shards_of_any_name(folder, stem):
    write_shards(folder, stem)
    mapped = {f"w{n}": f"{stem}-0000{n}-of-00002.safetensors" for n in (1, 2)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": mapped}))
    assert ptfile.verify(folder).ok


@pytest.mark.parametrize("has_whole_variant", [False, True])
def test_a_part_of_a_pipeline_needs_the_index_of_its_variant(folder, has_whole_variant):
    index = {"_class_name": "P", "m": ["diffusers", "M"]}
    Path("models/model_index.json").write_text(json.dumps(index))
    write_shards(folder, "model.fp16")
    for name in ("model", "model.fp16")[: 1 + has_whole_variant]:
        save_file({"w": torch.ones(2)}, folder / f"{name}.safetensors")
    assert ptfile.verify("models").ok == has_whole_variant


def test_a_search_finds_that_a_distributed_checkpoint_lacks_its_metadata(folder):
    torch.save(torch.ones(2), folder / "__0_0.distcp")
    assert "the hidden file .metadata" in run("verify", "-r", "models", status=1)[0]


def test_all_ranks_of_the_hugging_face_writer_pass(folder):
    write_ranks(folder, range(4))
    assert ptfile.verify(folder).ok
    ptfile.convert(folder, "out/")
    assert torch.equal(load_file("out/model.safetensors")["model.embed_tokens.weight"], EMBEDDING)


@pytest.mark.parametrize(
    ("ranks", "message"), [([0, 1, 2], "'vocab_size' is 8"), ([0, 1, 3], "only a shard")]
)
def test_a_lost_rank_of_the_hugging_face_writer_is_found(folder, ranks, message):
    write_ranks(folder, ranks)
    (problem,) = ptfile.verify(folder).problems
    assert message in problem.message
    assert message in run("verify", "-r", "models", status=1)[0]
    for target in ("out/", "out.safetensors"):
        with pytest.raises(ptfile.Error, match=message):
            ptfile.convert(folder, target)


def test_more_rows_than_the_config_has_are_no_sign_of_a_lost_rank(folder):
    write_ranks(folder, range(4))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 7}))
    ptfile.convert(folder, "out/", config={"vocab_size": 8})
    assert ptfile.verify("out").ok


@pytest.mark.parametrize(
    ("stem", "ranks", "lost"),
    [("rank_", [0, 1, 3], 2), ("rank_", [1, 2], 0), ("model_world_size_4_rank_", [0, 1, 2], 3)],
)
def test_a_lost_rank_is_refused_unless_the_others_are_replicas(stem, ranks, lost):
    files = [f"{stem}{rank}.pt" for rank in ranks]
    for rank, file in zip(ranks, files, strict=True):
        torch.save({f"experts.{rank}.weight": EMBEDDING}, file)
    with pytest.raises(ptfile.CorruptError, match=f"'{stem}{lost}.pt' is missing"):
        ptfile.load(files)
    for file in files:
        torch.save({"weight": EMBEDDING}, file)
    torch.save({"weight": EMBEDDING, "state": torch.ones(2)}, files[0])
    assert list(ptfile.load(files)) == ["weight", "state"]
