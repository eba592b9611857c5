"""The config of a written folder describes its weights, as transformers reads both."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import ptfile
from ptfile.models.layer_keys import IMPLIED_LAYER_TYPES

IDS = torch.arange(3, 15)[None]
SMALL = {
    "vocab_size": 24, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 4,
    "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
EXPERTS = {"moe_intermediate_size": 8, "num_experts_per_tok": 2}


def save_model(kind="llama", **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SMALL | settings))
    model.save_pretrained("base")
    return model.eval()


def load_whole(folder="out", auto=AutoModelForCausalLM):
    model, info = auto.from_pretrained(Path(folder).absolute(), output_loading_info=True)
    assert not any(info.values())
    return model


@torch.no_grad()
def run(model, **inputs):
    return model(input_ids=IDS, use_cache=False, **inputs).logits


def skip_layers(layers, numbers):
    """Make layers pass their input on, which leaves the others all that their numbers give them."""

    def skip(_, inputs, output):
        return (inputs[0], *output[1:]) if isinstance(output, tuple) else inputs[0]

    for number in numbers:
        layers[number].register_forward_hook(skip)


def read_config(folder="out"):
    return json.loads(Path(folder, "config.json").read_text())


def edit_config(without=(), **keys):
    config = {key: value for key, value in read_config("base").items() if key not in without}
    Path("base/config.json").write_text(json.dumps(config | keys))


@pytest.mark.parametrize(
    ("kind", "settings", "dropped"),
    [
        ("llama", {}, [1, 2]),
        ("gemma2", {"sliding_window": 3}, [0]),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2}, [1]),
        ("glm4_moe", {"first_k_dense_replace": 2, "n_routed_experts": 4, **EXPERTS}, [1]),
        ("qwen3_moe", {"decoder_sparse_step": 2, "num_experts": 4, **EXPERTS}, [0]),
        ("smollm3", {"no_rope_layer_interval": 2}, [0]),
        ("llama4_text", {"interleave_moe_layer_step": 2, "intermediate_size_mlp": 8}, [0]),
        (
            "jamba",
            {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
            [0],
        ),
        ("gpt_neo", {"num_layers": 4, "attention_types": [[["global", "local"], 2]]}, [0]),
        ("gemma4_text", {"vocab_size_per_layer_input": 24, "global_head_dim": 16}, [1]),
    ],
)
def test_dropping_layers_gives_the_logits_of_the_model_that_skips_them(kind, settings, dropped):
    model = save_model(kind, **settings)
    path = "transformer.h" if kind == "gpt_neo" else "model.layers"
    ptfile.convert("base", "out/", drop_layers={path: dropped})
    skip_layers(model.get_submodule(path), dropped)
    torch.testing.assert_close(run(load_whole()), run(model))


@pytest.mark.parametrize("kind", IMPLIED_LAYER_TYPES)
def test_a_config_without_layer_types_gets_those_that_transformers_gave_its_layers(kind):
    old = AutoConfig.for_model(kind, num_hidden_layers=8).layer_types
    Path("base").mkdir()
    save_file({f"layers.{n}.weight": torch.ones(1) for n in range(8)}, "base/model.safetensors")
    Path("base/config.json").write_text(json.dumps({"model_type": kind, "num_hidden_layers": 8}))
    ptfile.convert("base", "out/", drop_layers="layers:1")
    assert AutoConfig.from_pretrained(Path("out").absolute()).layer_types == [old[0], *old[2:]]


def convert_sketch(config, lists, /, **options):
    """Convert a folder that has only a config and lists of so many layers. Return the new keys."""
    Path("base").mkdir()
    names = [f"{path}.{n}.weight" for path, count in lists.items() for n in range(count)]
    save_file({name: torch.ones(1) for name in names}, "base/model.safetensors")
    Path("base/config.json").write_text(json.dumps({"model_type": "sketch", **config}))
    ptfile.convert("base", "out/", **options)
    return {k: v for k, v in read_config().items() if k != "model_type" and v != config.get(k)}


TOWERS = {"text_config": {"num_hidden_layers": 4}, "vision_config": {"depth": 4}}
TWO_LISTS = {"visual.blocks": 4, "model.layers": 4}
FOUR = {"model.layers": 4}


@pytest.mark.parametrize(
    ("config", "lists", "rule", "keys"),
    [
        (TOWERS, TWO_LISTS, "model.layers:0", {"text_config": {"num_hidden_layers": 3}}),
        (
            {**TOWERS, "vision_feature_layer": -2},
            TWO_LISTS,
            "visual.blocks:3",
            {"vision_config": {"depth": 3}, "vision_feature_layer": -1},
        ),
        (
            {**TOWERS, "text_config": {}},
            TWO_LISTS,
            "model.layers:0",
            {"text_config": {"num_hidden_layers": 3}},
        ),
        (
            {"encoder_layers": 4, "decoder_layers": 4, "num_hidden_layers": 4},
            {"encoder.layers": 4, "decoder.layers": 4},
            "decoder.layers:1-2",
            {"decoder_layers": 2},
        ),
        (
            {"num_layers": 4, "num_single_layers": 4},
            {"transformer_blocks": 4, "single_transformer_blocks": 4},
            "transformer_blocks:1",
            {"num_layers": 3},
        ),
        (
            {"n_layer": 4, "hybrid_override_pattern": "M*-E", "eos_token_id": [1, 2, 3, 4]},
            FOUR,
            "model.layers:1",
            {"n_layer": 3, "hybrid_override_pattern": "M-E"},
        ),
        (
            {"num_hidden_layers": 3, "num_nextn_predict_layers": 1},
            FOUR,
            "model.layers:3",
            {"num_nextn_predict_layers": 0},
        ),
        (
            {"n_layer": 4, "quantization_config": {"ignore": ["layers.1.a", "layers.2.b", "c"]}},
            FOUR,
            "model.layers:1",
            {"n_layer": 3, "quantization_config": {"ignore": ["layers.1.b", "c"]}},
        ),
        (
            {"depths": [2, 3]},
            {"stages.0.layers": 2, "stages.1.layers": 3},
            "stages.1.layers:1",
            {"depths": [2, 2]},
        ),
    ],
)
def test_only_the_keys_about_the_shortened_list_change(config, lists, rule, keys):
    assert convert_sketch(config, lists, drop_layers=rule) == keys


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"n_layer": 4, "moe_layer_freq": 2}, "no value of 'moe_layer_freq'"),
        ({"n_layer": 4, "scale_attn_by_inverse_layer_idx": True}, "depends on its number"),
        ({"n_layer": 4, "model_type": "modernbert"}, "can be its first"),
        ({"stack_height": 4}, "no known key counts them"),
    ],
)
def test_layers_that_no_config_describes_are_refused(config, message):
    with pytest.raises(ptfile.UnsupportedError, match=f'{message}.*accept="mismatch"'):
        convert_sketch(config, FOUR, drop_layers="model.layers:0")
    assert not Path("out").exists()


def test_a_count_of_an_unknown_name_can_be_given():
    options = {"drop_layers": "model.layers:0", "config": "stack_height=3"}
    assert convert_sketch({"stack_height": 4}, FOUR, **options) == {"stack_height": 3}


def test_t5_keeps_its_position_bias_and_the_depth_of_its_decoder():
    config = transformers.T5Config(vocab_size=24, d_model=8, d_kv=4, d_ff=8, num_layers=3)
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.save_pretrained("base")
    edit_config(without=["num_decoder_layers"])
    ptfile.convert("base", "out/", drop_layers="encoder.block:0")
    skip_layers(model.encoder.block, [0])
    small = load_whole(auto=type(model))
    assert torch.equal(run(small, decoder_input_ids=IDS), run(model, decoder_input_ids=IDS))


def test_a_layer_that_a_filter_takes_out_is_counted_unless_it_leaves_a_gap():
    model = save_model()
    with pytest.raises(ptfile.UnsupportedError, match="reindex=True"):
        ptfile.convert("base", "out/", exclude="model.layers.1")
    ptfile.convert("base", "out/", exclude="model.layers.1", reindex=True)
    skip_layers(model.model.layers, [1])
    assert torch.equal(run(load_whole()), run(model))


@pytest.mark.parametrize("name", ["lm_head", "model.norm", "model.layers.3.mlp"])
def test_leaving_out_weights_that_the_model_needs_is_refused(name):
    save_model()
    with pytest.raises(ptfile.UnsupportedError, match=f"would lack '{name}.*incomplete"):
        ptfile.convert("base", "out/", exclude=name)
    ptfile.convert("base", "out/", exclude=name, accept="incomplete")


def test_a_misfit_that_the_source_had_stops_no_conversion():
    save_model()
    edit_config(vocab_size=99)
    ptfile.convert("base", "out/", drop_layers="model.layers:0")
    assert (read_config()["vocab_size"], read_config()["num_hidden_layers"]) == (99, 3)


def test_the_dtype_follows_a_map_and_stays_one_to_build_in_under_float8():
    model = save_model().bfloat16()
    model.save_pretrained("base")
    entry = {"to": "{*}", "from": "{*}", "steps": [{"cast": "float16"}]}
    ptfile.convert("base", "out/", map={"version": 1, "tensors": [entry]})
    assert load_whole().dtype == torch.float16
    edit_config(without=["dtype"])
    ptfile.convert("base", "small/", dtype="float8_e4m3fn")
    rounded = model.lm_head.weight.to(torch.float8_e4m3fn).bfloat16()
    assert torch.equal(load_whole("small").lm_head.weight, rounded)


def test_the_vocabulary_follows_the_embedding_unless_the_tokenizer_needs_its_rows():
    model = save_model()
    names = ("lm_head.weight", "model.embed_tokens.weight")
    cut = [{"to": name, "from": name, "steps": [{"slice": "0:20"}]} for name in names]
    plan = {"version": 1, "tensors": [*cut, {"to": "{*}", "from": "{*}"}]}
    ptfile.convert("base", "out/", map=plan)
    torch.testing.assert_close(run(load_whole()), run(model)[..., :20])
    Path("base/vocab.json").write_text(json.dumps({f"t{n}": n for n in range(22)}))
    with pytest.raises(ptfile.UnsupportedError, match="2 tokens beyond the 20 rows"):
        ptfile.convert("base", "again/", map=plan)


def test_a_dropped_tie_is_put_in_the_config_or_refused():
    model = save_model()
    Path("base/model.safetensors").unlink()
    model.lm_head.weight = model.model.embed_tokens.weight
    torch.save(model.state_dict(), "base/pytorch_model.bin")
    ptfile.convert("base", "out/", tied="drop")
    assert torch.equal(run(load_whole()), run(model))
    model.model.layers[1].mlp = model.model.layers[0].mlp
    torch.save(model.state_dict(), "base/pytorch_model.bin")
    with pytest.raises(ptfile.UnsupportedError, match=r'does not tie.*tied="copy"'):
        ptfile.convert("base", "again/", tied="drop")


def test_transformers_weights_goes_where_it_cannot_name_the_file():
    model = save_model()
    edit_config(transformers_weights="model.safetensors")
    ptfile.convert("base", "out/", format="zip")
    assert torch.equal(run(load_whole()), run(model))


NESTED = {"rope_theta": 1, "eos_token_id": 2, "text_config": {"sliding_window": 3}}


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("rope_thetha", "rope_theta"),
        ("text_config.sliding_widnow", "text_config.sliding_window"),
        ("text_confg.sliding_window", "text_config.sliding_window"),
        ("sliding_window", "text_config.sliding_window"),
    ],
)
def test_a_near_miss_of_a_key_is_refused_until_it_is_accepted(key, meant):
    with pytest.raises(ptfile.Error, match=re.escape(f"write '{meant}'")):
        convert_sketch(NESTED, FOUR, config={key: 5})
    report = ptfile.convert("base", "out/", config={key: 5}, accept="guess")
    assert [change.name for change in report.changes if change.kind == "config"] == [key]


def test_a_sibling_of_a_key_is_no_near_miss():
    assert convert_sketch(NESTED, FOUR, config="bos_token_id=1") == {"bos_token_id": 1}


def test_a_file_without_a_config_reports_the_keys_that_its_own_needs():
    save_model()
    report = ptfile.convert("base", "small.safetensors", drop_layers="model.layers:0")
    [change] = [change for change in report.changes if change.kind == "config"]
    assert (change.name, change.detail[-7:]) == ("num_hidden_layers", "needs 3")
    assert "model.layers.3.mlp.up_proj.weight" not in load_file("small.safetensors")
