"""`lora` against the base with its adapter loaded by PEFT."""

import copy
import json
import re
import shlex
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import ptfile
from tests.support import ROOT, run

pytestmark = pytest.mark.filterwarnings("ignore")
TOKENS = torch.arange(1, 9)[None]
SIZES = {"vocab_size": 24, "bos_token_id": 1, "eos_token_id": 2}


def gpt2(layers=2, width=16, kind=transformers.GPT2LMHeadModel):
    sizes = {"n_layer": layers, "n_embd": width, "n_head": 2, "n_positions": 24}
    return kind(transformers.GPT2Config(**SIZES, **sizes, pad_token_id=0))


def llama(tied=False):
    sizes = {"hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **SIZES, **sizes, num_hidden_layers=2, tie_word_embeddings=tied
    )
    return transformers.LlamaForCausalLM(config)


SMALL = {
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
TEXT, VISION = SMALL | SIZES, SMALL | {"image_size": 8, "patch_size": 4}


def maker(name, **sizes):
    def build():
        kind = getattr(transformers, name)
        return kind(kind.config_class(**copy.deepcopy(sizes))).eval()

    return build


neox, biogpt = maker("GPTNeoXForCausalLM", **TEXT), maker("BioGptForCausalLM", **TEXT)
bert, electra = maker("BertForMaskedLM", **TEXT), maker("ElectraForMaskedLM", **TEXT)
vit = maker("ViTForImageClassification", **VISION)
llava = maker("LlavaForConditionalGeneration", text_config=TEXT, vision_config=VISION)
gemma = maker("Gemma3ForConditionalGeneration", text_config=TEXT | {"num_key_value_heads": 2, "head_dim": 8}, vision_config=VISION, mm_tokens_per_image=4)  # fmt: skip
bart = maker("BartForConditionalGeneration", **SIZES, d_model=16, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=8, decoder_ffn_dim=8)  # fmt: skip
t5 = maker("T5ForConditionalGeneration", vocab_size=24, d_model=16, d_ff=8, num_layers=1)


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.three = torch.nn.Conv1d(3, 5, 2), torch.nn.Conv3d(2, 4, (1, 2, 3))
        self.two, self.point = torch.nn.Conv2d(4, 4, 3), torch.nn.Conv2d(4, 6, 1)
        self.table, self.square = torch.nn.Embedding(6, 6), torch.nn.Linear(6, 6)
        self.attention = torch.nn.MultiheadAttention(6, 2)


def trained(model, **settings):
    """Saves an adapter whose every value has moved."""
    torch.manual_seed(1)
    adapted = get_peft_model(
        copy.deepcopy(model), LoraConfig(**{"r": 3, "lora_alpha": 5} | settings)
    )
    with torch.no_grad():
        for parameter in adapted.parameters():
            parameter += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained("adapter")


def merged_by_peft(model):
    return PeftModel.from_pretrained(copy.deepcopy(model), "adapter").merge_and_unload().eval()


def logits(model):
    is_paired = model.config.is_encoder_decoder
    return model(input_ids=TOKENS, **{"decoder_input_ids": TOKENS} if is_paired else {}).logits


def assert_folds_as_loaded(model, base="base"):
    expected = PeftModel.from_pretrained(copy.deepcopy(model), "adapter").eval()
    ptfile.convert(base, "out/", lora="adapter")
    config = transformers.AutoConfig.from_pretrained("out")  # a default one would be of 7B weights
    found, report = type(model).from_pretrained("out", config=config, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(logits(found), logits(expected), atol=1e-4, rtol=1e-4)
    return found


ATTENTION = ["q_proj", "k_proj", "down_proj"]
CASES = {
    "linear": (llama, {"target_modules": "all-linear"}),
    "rslora": (llama, {"target_modules": ATTENTION, "use_rslora": True}),
    "dora": (llama, {"target_modules": [*ATTENTION, "embed_tokens"], "use_dora": True}),
    "patterns": (llama, {"target_modules": ATTENTION, "rank_pattern": {"k_proj": 5, r"^model\.layers\.1.*": 2}, "alpha_pattern": {"1.mlp.down_proj": 0.5}}),
    "some layers": (llama, {"target_modules": ATTENTION, "layers_to_transform": [0]}),
    "saved": (llama, {"target_modules": ATTENTION, "modules_to_save": ["lm_head", "input_layernorm"]}),
    "conv1d": (gpt2, {"target_modules": ["c_attn", "c_proj"], "bias": "all"}),
    "conv1d, dora": (gpt2, {"target_modules": ["c_proj"], "use_dora": True}),
    "lora's bias": (gpt2, {"target_modules": ["c_fc"], "lora_bias": True}),
    "square conv1d, and a tied head": (gpt2, {"target_modules": ["attn.c_proj", "lm_head"]}),
    "tied embedding": (lambda: llama(True), {"target_modules": ["embed_tokens"]}),
    "both tied": (lambda: llama(True), {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied adapters": (lambda: llama(True), {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
    "saved head": (gpt2, {"target_modules": ["c_attn"], "modules_to_save": ["lm_head"]}),
    "both saved": (lambda: llama(True), {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens", "lm_head"]}),
    "saved and tied": (lambda: llama(True), {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved head of another name": (neox, {"modules_to_save": ["lm_head"]}),
    "adapted head of another name": (neox, {"target_modules": ["lm_head", "dense"]}),
    "saved head of an unusual name": (electra, {"target_modules": ["query"], "modules_to_save": ["generator_lm_head"]}),
    "embedding of a masked model": (bert, {"target_modules": ["word_embeddings"]}),
    "embedding of a masked model with a plain head": (electra, {"target_modules": ["word_embeddings"]}),
    "mamba's embedding": (maker("MambaForCausalLM", **SIZES, hidden_size=16, num_hidden_layers=1), {"target_modules": ["embeddings", "x_proj"]}),
    "tied bias": (bert, {"bias": "all"}),
    "encoder-decoder's head": (bart, {"modules_to_save": ["lm_head"]}),
    "encoder-decoder's embeddings": (bart, {"modules_to_save": ["embed_tokens"]}),
    "encoder-decoder's shared embedding": (bart, {"modules_to_save": ["shared", "lm_head"]}),
    "a head that scales when tied": (t5, {"modules_to_save": ["lm_head"]}),
    "embeddings of a model that scales when tied": (t5, {"target_modules": ["embed_tokens"]}),
    "dora on both tied": (lambda: llama(True), {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
    "tokens": (llama, {"target_modules": ATTENTION, "trainable_token_indices": [5, 6, 2, 23]}),
    "tied tokens": (lambda: llama(True), {"target_modules": ATTENTION, "trainable_token_indices": [0, 4]}),
    "other tokens for a tied head": (lambda: llama(True), {"target_modules": ATTENTION, "trainable_token_indices": {"embed_tokens": [3], "lm_head": [4]}}),
    "encoder-decoder's tokens": (t5, {"trainable_token_indices": [3]}),
    "a start that leaves the base": (llama, {"target_modules": ATTENTION, "init_lora_weights": "mica"}),
    "renamed towers": (gemma, {"target_modules": ["q_proj"]}),
    "one renamed tower, and a tied head": (gemma, {"target_modules": ".*vision.*q_proj", "modules_to_save": ["lm_head"]}),
    "renamed tower and head": (llava, {"target_modules": ".*language.*q_proj", "modules_to_save": ["lm_head", "embed_tokens", "multi_modal_projector"]}),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_a_folded_model_loads_and_is_the_trained_one(case):
    build, settings = CASES[case]
    model = build()
    model.save_pretrained("base")
    trained(model, **settings)
    assert_folds_as_loaded(model)


@pytest.mark.parametrize("case", ["square conv1d, and a tied head", "saved head"])
@pytest.mark.parametrize("form", ["tied in a zip", "copied", "bare"])
def test_ties_and_prefixes_are_found_however_the_base_holds_them(case, form):
    model = gpt2()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained("base")
    if form == "tied in a zip":
        torch.save(model.state_dict(), "base/pytorch_model.bin")
    else:
        ptfile.save((model.transformer if form == "bare" else model).state_dict(), "base/")
    trained(model, **CASES[case][1])
    assert_folds_as_loaded(model)


def test_an_embedding_is_untied_only_from_what_the_files_name():
    model = biogpt()
    model.save_pretrained("base")
    trained(model, target_modules=["q_proj"], modules_to_save=["embed_tokens"])
    advice = run("convert", "base", "out/", "--lora", "adapter", status=2)[1]
    kept, blank = json.loads(advice[advice.index("{") : advice.rindex("}") + 1])["tensors"]
    entries = [kept, blank | {"to": "output_projection.weight"}]
    ptfile.convert("base", "whole/", map={"version": 1, "tensors": entries})
    assert_folds_as_loaded(model, "whole")


@pytest.mark.parametrize("is_bare", [False, True])
def test_a_saved_embedding_leaves_a_causal_model_its_old_head(is_bare):
    model = gpt2()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained("base")
    state = (model.transformer if is_bare else model).state_dict()
    ptfile.save({name: value for name, value in state.items() if "lm_head" not in name}, "base/")
    trained(model, target_modules=["c_attn"], modules_to_save=["wte"])
    assert_folds_as_loaded(model)


@pytest.mark.parametrize("task", [None, "CAUSAL_LM"])
@pytest.mark.parametrize("outputs", [3, SIZES["vocab_size"]])
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_second_head_leaves_a_model_its_own(is_tied, outputs, task):
    model = llama(is_tied)
    model.save_pretrained("base")
    model.extra = torch.nn.Sequential()
    model.extra.output = torch.nn.Linear(16, outputs, bias=False)
    trained(model, target_modules=["q_proj"], modules_to_save=["extra"], task_type=task)
    expected = merged_by_peft(model)
    ptfile.convert("base", "out/", lora="adapter")
    found, report = type(model).from_pretrained("out", output_loading_info=True)
    assert not report["missing_keys"]
    torch.testing.assert_close(logits(found), logits(expected), atol=1e-4, rtol=1e-4)
    written = load_file("out/model.safetensors")["extra.output.weight"]
    assert torch.equal(written, expected.extra.output.weight)


def test_a_second_head_is_refused_if_the_tied_one_has_no_known_name():
    model = biogpt()
    model.save_pretrained("base")
    model.extra = torch.nn.Linear(16, SIZES["vocab_size"], bias=False)
    trained(model, target_modules=["q_proj"], modules_to_save=["extra"])
    with pytest.raises(ptfile.UnsupportedError, match=r"may or may not be 'extra\.weight'"):
        ptfile.convert("base", "out/", lora="adapter")


class DraftForCausalLM(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.draft_head = torch.nn.Linear(16, SIZES["vocab_size"], bias=False)


@pytest.mark.parametrize("saved", ["draft_head", "embed_tokens"])
def test_a_stored_copy_of_the_head_does_not_stand_for_the_tied_one(saved):
    model = DraftForCausalLM(llama(True).config)
    model.draft_head.load_state_dict(model.lm_head.state_dict())
    model.save_pretrained("base")
    trained(model, target_modules=["q_proj"], modules_to_save=[saved])
    assert_folds_as_loaded(model)


TIED = TEXT | {"tie_word_embeddings": True, "pad_token_id": 0}
MODERN = TIED | {"decoder_bias": False, "cls_token_id": 1, "sep_token_id": 2}
HALF = TIED | {"num_key_value_heads": 2, "head_dim": 8}
UNUSUAL_HEADS = {
    "bert-generation": (maker("BertGenerationDecoder", **TIED, is_decoder=True), "query", "lm_head"),
    "git": (maker("GitForCausalLM", **TIED, vision_config=VISION), "query", "output"),
    "modernbert": (maker("ModernBertForMaskedLM", **MODERN), "Wqkv", "decoder"),
    "modernbert-decoder": (maker("ModernBertDecoderForCausalLM", **MODERN), "q_proj", "decoder"),
    "rwkv": (maker("RwkvForCausalLM", **TIED | {"num_hidden_layers": 2}, rescale_every=0), "key", "head"),
    "t5gemma": (maker("T5GemmaForConditionalGeneration", encoder=HALF, decoder=HALF, vocab_size=24), "q_proj", "lm_head"),
    "ultrabert": (maker("UltrabertForMaskedLM", **TIED), "q_proj", "decoder"),
}  # fmt: skip


@pytest.mark.parametrize("saves_head", [False, True])
@pytest.mark.parametrize("model_type", UNUSUAL_HEADS)
def test_a_tied_head_of_an_unusual_name_is_known_by_the_type_of_model(model_type, saves_head):
    build, layer, head = UNUSUAL_HEADS[model_type]
    model = build()
    model.save_pretrained("base")
    matrix = model.get_output_embeddings().weight
    embedding = next(name for name, each in model.named_parameters() if each is matrix)
    saved = head if saves_head else embedding.removesuffix(".weight")
    trained(model, target_modules=[layer], modules_to_save=[saved])
    assert not assert_folds_as_loaded(model).config.tie_word_embeddings


def test_a_stored_head_with_a_bias_is_written_once():
    model = electra()
    store_every_name(model)
    trained(model, target_modules=["word_embeddings"])
    assert_folds_as_loaded(model, "whole")


@pytest.mark.parametrize("name", ["ElectraForMaskedLM", "ModernBertForMaskedLM"])
def test_a_stored_head_of_its_own_stays_if_the_config_is_silent_on_ties(name):
    model = maker(name, **MODERN | {"tie_word_embeddings": False})()
    model.save_pretrained("base")
    config = json.loads(Path("base/config.json").read_text())
    del config["tie_word_embeddings"]
    Path("base/config.json").write_text(json.dumps(config))
    trained(model, target_modules=["word_embeddings", "tok_embeddings"])
    assert_folds_as_loaded(model)


def store_every_name(model):
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained("whole")
    torch.save(model.state_dict(), "whole/pytorch_model.bin")


HALVES = {"vocab_size": 24, "hidden_size": 16, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
HYBRID = TIED | {"use_mamba_kernels": False, "use_cache": False}
TYING_MORE = {
    "prophetnet": maker("ProphetNetForConditionalGeneration", **HALVES, num_encoder_layers=1, num_decoder_layers=1),
    "seamless_m4t": maker("SeamlessM4TForTextToText", **HALVES, encoder_layers=1, decoder_layers=1),
    "seamless_m4t_v2": maker("SeamlessM4Tv2ForTextToText", **HALVES, encoder_layers=1, decoder_layers=1),
    "zamba": maker("ZambaForCausalLM", **HYBRID | {"num_hidden_layers": 6}, num_key_value_heads=2, attn_layer_period=2, attn_layer_offset=1),
    "zamba2": maker("Zamba2ForCausalLM", **HYBRID | {"num_hidden_layers": 3}, layers_block_type=["hybrid", "mamba", "hybrid"], n_mamba_heads=2),
}  # fmt: skip


@pytest.mark.parametrize("model_type", TYING_MORE)
def test_a_model_that_ties_more_is_untied_only_if_its_base_stores_every_name(model_type):
    model = TYING_MORE[model_type]()
    model.save_pretrained("base")
    trained(model, target_modules=["lm_head"])
    with pytest.raises(ptfile.UnsupportedError, match="also needs other tied tensors"):
        ptfile.convert("base", "out/", lora="adapter")
    store_every_name(model)
    assert_folds_as_loaded(model, "whole")


def test_an_untied_t5_still_scales_its_logits():
    model = t5()
    model.save_pretrained("base")
    config = json.loads(Path("base/config.json").read_bytes())
    del config["scale_decoder_outputs"]  # which published models lack
    Path("base/config.json").write_text(json.dumps(config))
    trained(model, modules_to_save=["lm_head"])
    assert_folds_as_loaded(model)
    assert json.loads(Path("out/config.json").read_bytes())["tie_word_embeddings"] is False


@pytest.mark.parametrize("case", ["tied adapters", "saved and tied", "tied tokens"])
def test_layers_that_share_their_training_stay_tied(case):
    model = llama(tied=True)
    model.save_pretrained("base")
    trained(model, **CASES[case][1])
    assert assert_folds_as_loaded(model).config.tie_word_embeddings
    assert "lm_head.weight" not in load_file("out/model.safetensors")


def test_names_that_shapes_cannot_pair_get_the_cause_and_ways_out_that_work():
    model = vit()
    model.save_pretrained("base")
    trained(model, target_modules=["q_proj", "v_proj"])
    advice = run("convert", "base", "out/", "--lora", "adapter", status=2)[1]
    assert "another model" not in advice and "the nearest: 'vit.encoder.layer.0." in advice
    rule = re.search("--rename ('.*')", (ROOT / "docs/adapters.md").read_text("utf-8"))[1]
    for command in re.findall("`ptfile (.*?)`", advice.replace("'OLD=NEW'", rule)):
        run(*shlex.split(command))
    type(model).from_pretrained("base").save_pretrained("resaved", save_original_format=False)
    ptfile.convert("resaved", "other/", lora="adapter")
    for folder in ("out", "other"):
        found = type(model).from_pretrained(folder).state_dict()
        torch.testing.assert_close(found, merged_by_peft(model).state_dict())


def test_a_doubtful_pair_of_names_is_refused():
    model = llama()
    trained(model, target_modules=["q_proj"], modules_to_save=["lm_head", "model.norm"])

    def moved(*rules):
        return {re.sub(old, new, n): t for old, new in rules for n, t in model.state_dict().items()}

    assert_refused(moved(("^model", "model.decoder")), "the base has no 'model.layers")
    assert_refused(moved(("^model", "text_model"), ("^model", "vision_model")), "may be any of")
    assert_refused(moved(("^model.layers.1", "text_model.layers.1")), "fits partly each of")
    assert_refused(moved(("^model.norm", "model.norm_f")), "the base has no 'model.norm.weight'")
    ptfile.save(moved(("lm_head", "output")), "base/")
    model.config.save_pretrained("base")
    assert_refused("base", "the base has no 'lm_head.weight'")


def test_a_second_map_is_refused():
    advice = run("convert", "base", "out/", "--map", "a", "--map", "b", status=2)[1]
    assert "--map is given more than once" in advice


@pytest.mark.parametrize("build", [lambda: llama(tied=True), neox, gemma])
def test_a_grown_vocabulary_comes_with_the_adapter(build):
    model = build()
    model.save_pretrained("base")
    model.resize_token_embeddings(30, mean_resizing=False)
    trained(
        model,
        target_modules=["embed_tokens", "q_proj"] if build is not neox else ["embed_in", "lm_head"],
    )
    assert_folds_as_loaded(model)


def test_a_new_classifier_is_added_to_a_bare_base():
    model = gpt2(kind=transformers.GPT2ForSequenceClassification)
    model.transformer.save_pretrained("base")
    trained(model, target_modules=["c_attn"], task_type="SEQ_CLS")
    assert_folds_as_loaded(model)


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}])
def test_convolutions_embeddings_and_attention_fold_inside_a_training_checkpoint(settings):
    model = Mixed()
    torch.save({"model": model.state_dict(), "step": 3}, "base.pt")
    targets = [name for name, _ in model.named_children() if not settings or name != "attention"]
    trained(model, target_modules=targets, **settings)
    run("convert", "base.pt", "out.pt", "--lora", "adapter")
    result = torch.load("out.pt")
    torch.testing.assert_close(dict(result["model"]), dict(merged_by_peft(model).state_dict()))
    assert result["step"] == 3


def test_a_cast_rounds_the_exact_sum_once():
    model = llama().bfloat16()
    model.save_pretrained("base")
    trained(model.float(), target_modules=ATTENTION)
    ptfile.convert("base", "wide.safetensors", lora="adapter", dtype="float32")
    ptfile.convert("base", "same.safetensors", lora="adapter/adapter_model.safetensors")
    wide = load_file("wide.safetensors")
    torch.testing.assert_close(wide, dict(merged_by_peft(model).state_dict()))
    rounded = {name: tensor.bfloat16() for name, tensor in wide.items()}
    torch.testing.assert_close(load_file("same.safetensors"), rounded, rtol=0, atol=0)


@pytest.fixture
def base():
    model = gpt2()
    trained(model, target_modules=["c_attn"])
    return model.state_dict()


def edit_config(**changes):
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), "utf-8-sig")


def assert_refused(base, message):
    with pytest.raises(ptfile.Error, match=message):
        ptfile.convert(base, "out.pt", lora="adapter")
    assert not Path("out.pt").exists()


def test_a_setting_is_refused_if_it_is_on_and_not_followed(base):
    edit_config(use_new=False, new_config=None, new_list=[], trained_by="me")
    with warnings.catch_warnings(action="error"):
        assert ptfile.convert(base, "fine.pt", lora="adapter").ok
    good = Path("adapter/adapter_config.json").read_bytes()
    for message, changes in {
        "use_new": {"use_new": True},
        "alpha 0": {"lora_alpha": 0},
        "layer_replication": {"layer_replication": [[0, 1]]},
        "pissa": {"init_lora_weights": "pissa_niter_4"},
        "IA3": {"peft_type": "IA3"},
        "rank 4": {"r": 4},
        "alpha '8'": {"lora_alpha": "8"},
        "lacks .*magnitude": {"use_dora": True},
        "neither true": {"use_rslora": "false"},
        "too long": {"rank_pattern": {"(.*)*x": 1}},
    }.items():
        edit_config(**changes)
        assert_refused(base, message)
        Path("adapter/adapter_config.json").write_bytes(good)
    Path("adapter/adapter_config.json").unlink()
    assert_refused(base, "no adapter_config.json")


def test_an_unknown_or_missing_tensor_is_refused(base):
    file, layer = "adapter/adapter_model.safetensors", "base_model.model.transformer.h.0"
    good = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name in ("attn.c_attn.lora_E", "ln_1.weight", "attn.c_attn.lora_magnitude_vector"):
        save_file(good | {f"{layer}.{name}": torch.ones(16)}, file)
        assert_refused(base, name)
    del good[f"{layer}.attn.c_attn.lora_B.weight"]
    save_file(good, file)
    assert_refused(base, "lacks .*lora_B")


def test_another_model_is_refused(base):
    assert_refused(gpt2(layers=1).state_dict(), r"another model.* no 'transformer\.h\.1\.")
    assert_refused(gpt2(layers=3).state_dict(), r"another model.* targets 'transformer\.h\.2\.")
    assert_refused(gpt2(width=8).state_dict(), r"another model.*\[8, 24\]")
    assert_refused(llama().state_dict(), "another model")
    assert_refused({"model": base, "ema": base}, "at 'ema', 'model'; choose one with key")
