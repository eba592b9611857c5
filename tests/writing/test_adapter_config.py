"""An adapter's config follows the layers that are dropped, so that PEFT puts it where it belongs."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import ptfile

LAYERS = "base_model.model.model.layers"


def make_base(dropped=None):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 10}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=4, use_cache=False, **sizes))
    if dropped is not None:
        del model.model.layers[dropped]
    return model


def save_adapter(**settings):
    settings = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False} | settings
    model = get_peft_model(make_base(), LoraConfig(**settings))
    model.save_pretrained("adapter", save_embedding_layers=False)
    return model.eval()


@pytest.mark.parametrize("dropped", [1, 3])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"layers_to_transform": [1, 3]},
        {
            "rank_pattern": {
                "layers.1.self_attn.q_proj": 3,
                r"^model\.layers\.2\.self_attn\.q_proj": 4,
            }
        },
        {"alpha_pattern": {"2.self_attn.q_proj": 64, "3.self_attn.q_proj": 1}},
        {"target_modules": ["model.layers.1.mlp.up_proj", "model.layers.3.mlp.up_proj", "v_proj"]},
        {"target_modules": r"model\.layers\.[0-9]+\.mlp\.up_proj"},
    ],
    ids=str,
)
def test_an_adapter_without_a_layer_fits_the_base_without_it(settings, dropped):
    expected = save_adapter(**settings)
    del expected.base_model.model.model.layers[dropped]
    ptfile.convert("adapter", "out/", drop_layers=f"{LAYERS}:{dropped}")
    loaded, tokens = PeftModel.from_pretrained(make_base(dropped), "out"), torch.arange(5)[None]
    assert loaded.state_dict().keys() == expected.state_dict().keys()
    assert torch.equal(loaded(tokens).logits, expected(tokens).logits)


@pytest.mark.parametrize(
    "settings",
    [
        {"rank_pattern": {r"layers\.[23]\..*": 4}},
        {"target_modules": r".*\.(0|1|2)\.mlp\.up_proj"},
        {"exclude_modules": ["layers.2.self_attn.q_proj"]},
    ],
    ids=str,
)
def test_a_pick_of_layers_that_cannot_be_followed_is_refused(settings):
    save_adapter(**settings)
    (key,) = settings
    with pytest.raises(ptfile.UnsupportedError, match=f"'{key}' would still pick"):
        ptfile.convert("adapter", "out/", drop_layers=f"{LAYERS}:1")
    assert not Path("out").exists()
    ptfile.convert("adapter", "out/", drop_layers=f"{LAYERS}:1", config={key: None})
    assert json.loads(Path("out/adapter_config.json").read_text())[key] is None
