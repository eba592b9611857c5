"""A folder stands for the weights that its loader takes."""

import json
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ptfile
from tests.support import quiet, run
from tests.writing.test_model_folders import lay

DIFFUSION = "diffusion_pytorch_model.safetensors"
OLD, NEW = {"w": torch.zeros(2)}, {"w": torch.ones(2)}


def test_a_diffusers_model_takes_its_index_before_any_single_file():
    shard = "diffusion_pytorch_model-00001-of-00001.safetensors"
    sharded = {shard: NEW, f"{DIFFUSION}.index.json": {"weight_map": {"w": shard}}}
    lay("m", {"config.json": {"_class_name": "UNet"}, DIFFUSION: OLD, "model.safetensors": OLD})
    with quiet():
        ptfile.convert(lay("m", sharded), "out/")
    assert torch.equal(load_file(f"out/{DIFFUSION}")["w"], NEW["w"])


@pytest.mark.parametrize("source", ["m", "m/ema.safetensors"])
def test_the_file_that_the_config_names_converts_to_what_transformers_loads(source):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = LlamaConfig(num_hidden_layers=1, **sizes)
    LlamaForCausalLM(config).save_pretrained("m")
    Path("m/model.safetensors").rename("m/ema.safetensors")
    LlamaForCausalLM(config).save_pretrained("m")
    saved = json.loads(Path("m/config.json").read_text())
    lay("m", {"config.json": saved | {"transformers_weights": "ema.safetensors"}})
    with quiet():
        ptfile.convert(source, "out/")
    wanted, found = (LlamaForCausalLM.from_pretrained(f).lm_head.weight for f in ("m", "out"))
    assert torch.equal(found, wanted)


@pytest.mark.parametrize(
    ("config", "stray", "chosen"),
    [
        ({"config.json": {"_class_name": "UNet"}}, "pytorch_model.bin", DIFFUSION),
        ({"config.json": {"model_type": "clip"}}, DIFFUSION, "pytorch_model.bin"),
        ({"config.json": b'{"_class_name": '}, DIFFUSION, "model.safetensors"),
        ({"adapter_config.json": {}}, "model.safetensors", "adapter_model.bin"),
        ({"adapter_config.json": {}}, "0000100_adapters.safetensors", "adapters.safetensors"),
        (
            {"open_clip_config.json": {}},
            "open_clip_pytorch_model.bin",
            "open_clip_model.safetensors",
        ),
        ({"params.json": {}}, "consolidated.00.pth", "consolidated.safetensors"),
    ],
)
def test_the_config_decides_among_several_files(config, stray, chosen):
    lay("m", {**config, stray: OLD, chosen: NEW})
    with quiet():
        assert ptfile.load("m")["w"].tolist() == [1, 1]
        assert ptfile.info("m").file_bytes == Path("m", chosen).stat().st_size
        assert ptfile.diff("m", NEW).ok


@pytest.mark.parametrize(
    ("name", "words"), [("ema.safetensors", "missing"), ("../a.pt", "outside")]
)
def test_named_weights_that_are_not_there_are_not_replaced_by_others(name, words):
    lay(".", {"a.pt": OLD})
    lay("m", {"config.json": {"transformers_weights": name}, "model.safetensors": OLD})
    with pytest.raises(ptfile.CorruptError, match=words):
        ptfile.open("m")
    assert words in run("verify", "m", status=1)[0]
    assert list(ptfile.load("m/model.safetensors")) == ["w"]


def test_the_notice_of_other_weights_leaves_out_training_state():
    state = {"optimizer.pt": OLD, "checkpoint-5/model.safetensors": OLD}
    lay("m", {"model.safetensors": NEW, **state})
    assert run("info", "m")[1] == ""
    lay("m", {"ema.pt": OLD})
    with pytest.warns(ptfile.FileWarning, match=r"not read \('ema.pt'\)"):
        ptfile.load("m")


@pytest.mark.parametrize("target", ["out/", "out.safetensors"])
def test_the_notice_leaves_out_the_adapter_that_is_folded_in(target):
    lay("m", {"config.json": {}, "model.safetensors": {"fc.weight": torch.zeros(2, 2)}})
    shapes = {"A": (1, 2), "B": (2, 1)}
    factors = {f"base_model.model.fc.lora_{n}.weight": torch.ones(s) for n, s in shapes.items()}
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["fc"]}
    lay("m/lora", {"adapter_config.json": config, "adapter_model.safetensors": factors})
    with warnings.catch_warnings(action="error"):
        assert ptfile.convert("m", target, lora="m/lora").passed_over == ()
    assert ptfile.load(target)["fc.weight"].tolist() == [[1, 1], [1, 1]]


def test_an_index_of_the_one_file_is_not_taken_for_other_weights():
    index = {"weight_map": {"w": "model.safetensors"}}
    lay("m", {"model.safetensors": NEW, "model.safetensors.index.json": index})
    assert ptfile.info("m").passed_over == ()
