"""`merge` of model folders: only like models are summed, and transformers loads the result."""

import base64
import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BartForConditionalGeneration,
    BertForMaskedLM,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

import ptfile

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SMALL = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}


def llama(folder, words="?abcdefg", template=None, kind=AutoModelForCausalLM, **settings):
    torch.manual_seed(sum(folder.encode()))
    model = kind.from_config(LlamaConfig(**SMALL | {"vocab_size": len(words)} | settings))
    model.save_pretrained(folder)
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="?"))
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template).save_pretrained(folder)
    return model.state_dict()


def load(folder, kind=AutoModelForCausalLM):
    model, told = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(told.values())
    return model


def lay(folder, files, part=""):
    ptfile.save({"w": np.ones((2, 2), "f4")}, f"{folder}/{part}")
    for name, content in files.items():
        Path(folder, name).parent.mkdir(exist_ok=True)
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        Path(folder, name).write_bytes(data)
    return folder


def test_task_arithmetic_keeps_the_chat_template():
    chat, code, base = llama("chat", template="hi"), llama("code"), llama("base")
    ptfile.merge(["chat", "code", "base"], "old/", [1, 0.5, -0.5])
    ptfile.merge(["chat", "code"], "new/", [1, 0.5], base="base")
    for folder in ("old", "new"):
        assert AutoTokenizer.from_pretrained(folder).chat_template == "hi"
        expected = {name: chat[name] + (code[name] - base[name]) / 2 for name in base}
        torch.testing.assert_close(load(folder).state_dict(), expected)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("stores_head", [False, True])
def test_a_tied_model_merges_with_its_untied_tuning(order, stores_head):
    tied, untied = llama("tied", tie_word_embeddings=True), llama("untied")
    if stores_head:
        ptfile.save(tied, "tied/model.safetensors")
    ptfile.merge(["tied", "untied"][::order], "out/")
    merged = load("out")
    assert not merged.config.tie_word_embeddings
    torch.testing.assert_close(merged.state_dict(), {n: (tied[n] + untied[n]) / 2 for n in tied})


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (BertForMaskedLM, SMALL),
        (BartForConditionalGeneration, {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1}),
    ],
)
def test_a_tied_bias_and_the_embeddings_of_both_sides_are_untied_too(kind, sizes):
    states = []
    for folder in ("untied", "tied"):
        model = kind(kind.config_class(vocab_size=9, tie_word_embeddings=folder == "tied", **sizes))
        model.save_pretrained(folder)
        states.append(model.state_dict())
    ptfile.merge(["untied", "tied"], "out/")
    merged = load("out", kind)
    assert not merged.config.tie_word_embeddings
    expected = {name: (states[0][name] + states[1][name]) / 2 for name in states[0]}
    torch.testing.assert_close(merged.state_dict(), expected)


@pytest.mark.parametrize("order", [1, -1])
def test_tied_models_stay_tied_whether_or_not_they_store_the_head(order):
    a, b = (llama(folder, tie_word_embeddings=True) for folder in "ab")
    ptfile.save(b, "b/model.safetensors")
    ptfile.merge(["a", "b"][::order], "out/", {HEAD: [1, 0][::order]})
    merged = load("out")
    assert merged.config.tie_word_embeddings and torch.equal(merged.lm_head.weight, a[EMBEDDING])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("is_tied", [False, True])
def test_with_mismatch_first_the_tokenizer_and_config_go_with_the_embedding(order, is_tied):
    words = {"small": "?abcdefg", "large": "?abcdefgxy"}
    states = {name: llama(name, words[name], tie_word_embeddings=is_tied) for name in words}
    first, _ = sources = list(words)[::order]
    with pytest.raises(ptfile.UsageError, match='mismatch="first"'):
        ptfile.merge(sources, "out/")
    ptfile.merge(sources, "out/", mismatch="first")
    merged, name = load("out").state_dict(), "model.layers.0.mlp.up_proj.weight"
    assert all(torch.equal(merged[n], states[first][n]) for n in (EMBEDDING, HEAD))
    assert torch.equal(merged[name], states["small"][name] / 2 + states["large"][name] / 2)
    assert len(AutoTokenizer.from_pretrained("out")) == len(words[first])


def test_the_main_source_keeps_its_template_if_only_the_padding_differs():
    llama("padded", vocab_size=16)
    llama("chat", template="hi")
    ptfile.merge(["padded", "chat"], "out/", mismatch="first")
    assert load("out").config.vocab_size == 16
    assert AutoTokenizer.from_pretrained("out").chat_template == "hi"


@pytest.mark.parametrize("order", [1, -1])
def test_mismatch_first_gives_a_whole_model_of_other_depths_and_labels(order):
    kind = AutoModelForSequenceClassification
    llama("2", kind=kind, num_hidden_layers=2, id2label=dict(enumerate("ab")))
    llama("3", kind=kind, num_hidden_layers=3, id2label=dict(enumerate("xyz")))
    sources = ["2", "3"][::order]
    ptfile.merge(sources, "out/", mismatch="first")
    config = load("out", kind).config
    assert config.num_labels == config.num_hidden_layers == int(sources[0])


@pytest.mark.parametrize(("weights", "template"), [([0.5, 0.5], "b"), ([0.7, 0.3], "a")])
def test_mismatch_first_drops_an_extra_head_and_keeps_what_the_model_needs(weights, template):
    a, b = llama("a", template="a"), llama("b", template="b")
    del a["model.norm.weight"]
    ptfile.save(a, "a/model.safetensors")
    ptfile.save(b | {"v_head.weight": torch.ones(8)}, "b/model.safetensors")
    ptfile.merge(["a", "b"], "out/", weights, mismatch="first")
    assert torch.equal(load("out").model.norm.weight, b["model.norm.weight"])
    assert AutoTokenizer.from_pretrained("out").chat_template == template


def test_mismatch_first_takes_no_side_files_from_a_source_that_lacks_the_tokenizer():
    llama("large", "?abcdefgxy")
    weights = llama("small")
    Path("small/tokenizer.json").unlink()
    for target, other in (("a/", "small"), ("b/", weights)):
        ptfile.merge(["large", other], target, mismatch="first")
        assert load(target).config.vocab_size == len(AutoTokenizer.from_pretrained(target)) == 10
    ptfile.merge(["small", "large"], "c/", mismatch="first")
    assert load("c").config.vocab_size == 8


def test_mismatch_first_takes_other_added_tokens_and_refuses_another_vocabulary():
    llama("a", "?abcdefgx"), llama("b", "?abcdefgyz"), llama("other", "?gfedcbaxy")
    assert ptfile.merge(["a", "b"], "out/", mismatch="first").ok
    with pytest.raises(ptfile.UnsupportedError, match="numbers tokens differently"):
        ptfile.merge(["a", "other"], "unlike/", mismatch="first")


def configured(one, other):
    configs = [{"model_type": "llama", "hidden_size": 2} | config for config in (one, other)]
    return [lay(name, {"config.json": c}) for name, c in zip("ab", configs, strict=True)]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"num_attention_heads": 2}, {"num_attention_heads": 4}),
        ({"hidden_act": "silu"}, {"hidden_act": "gelu"}),
        ({}, {"rope_theta": 1e6}),
        ({"rope_theta": 1e4}, {"rope_parameters": {"rope_theta": 5e5, "rope_type": "default"}}),
        ({"rope_scaling": None}, {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ({"id2label": {"0": "bad", "1": "good"}}, {"id2label": {"0": "good", "1": "bad"}}),
        ({"vision_config": {"num_heads": 2}}, {"vision_config": {"num_heads": 1}}),
        ({"num_heads": 2}, {"text_config": {"num_heads": 1}}),
        ({}, {"model_type": "gemma"}),
    ],
)
def test_configs_that_give_another_meaning_are_refused(one, other):
    sources = configured(one, other)
    with pytest.raises(ptfile.UnsupportedError, match="another meaning"):
        ptfile.merge(sources, "out.pt")
    with pytest.raises(ptfile.UnsupportedError, match="another meaning"):
        ptfile.merge([sources[0]] * 2, "out/", base=sources[1], mismatch="first")
    assert ptfile.merge(sources, "out/", accept="mismatch").ok


def test_the_configs_of_ordinary_tunings_agree():
    pairs = {
        "transformers_version": ("4.40", "5.0"),
        "_name_or_path": ("a", "b"),
        "torch_dtype": ("float16", "float32"),
        "attention_dropout": (0, 0.1),
        "use_cache": (True, False),
        "eos_token_id": (2, [2, 7]),
        "max_position_embeddings": (131072, 32768),
        "temperature": (1, 0.7),
        "head_dim": (None, 1),
        "use_sliding_window": (False, False),
        "sliding_window": (4096, None),
        "rms_norm_eps": (1e-5, 9.999999747378752e-06),
        "id2label": ({"0": "LABEL_0"}, {"0": "good"}),
    }
    old, new = ({key: pair[side] for key, pair in pairs.items()} for side in (0, 1))
    old |= {"rope_theta": 500000, "rope_scaling": {"type": "linear", "factor": 2}}
    new |= {"rope_parameters": {"rope_theta": 5e5, "rope_type": "linear", "factor": 2.0}}
    assert ptfile.merge(configured(old, new | {"mlp_bias": False}), "out/").ok


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gemma", "hidden_act": "gelu"},
        {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        {"model_type": "qwen2_vl", "rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 2]}},
        {"model_type": "mamba2", "time_step_limit": [0.0, float("inf")]},
        {"model_type": "mt5", "tie_word_embeddings": False},
        {"model_type": "t5", "tie_word_embeddings": False},
        {"model_type": "blip", "projection_dim": 512, "text_config": {}},
        {"model_type": "idefics2", "vision_config": {"model_type": "idefics2"}},
    ],
    ids=lambda config: config["model_type"],
)
def test_an_old_config_agrees_with_what_transformers_saves_of_it(config):
    sources = [lay(name, {"config.json": config}) for name in ("old", "new")]
    AutoConfig.from_pretrained("old").save_pretrained("new")
    assert ptfile.merge(sources, "out.pt").ok


def test_gguf_headers_are_compared_like_configs():
    for name, length, theta in (("a", 8, 1e4), ("longer", 16, 1e4), ("other", 8, 5e5)):
        writer = gguf.GGUFWriter(f"{name}.gguf", "llama")
        writer.add_context_length(length)
        writer.add_rope_freq_base(theta)
        writer.add_tensor("w", np.ones(2, "f4"))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    assert ptfile.merge(["a.gguf", "longer.gguf"], "out.pt").ok
    with pytest.raises(ptfile.UnsupportedError, match=r"another meaning.*rope\.freq_base"):
        ptfile.merge(["a.gguf", "other.gguf"], "unlike.pt")


def encode(word):
    return base64.b64encode(word.encode())


def pieces(words):
    inner = [b"\n%c%s\x15\0\0\0\0" % (len(word), word.encode()) for word in words]
    return b"".join(b"\n%c%s" % (len(piece), piece) for piece in inner) + b"\x12\0"


LAYOUTS = {
    "tokenizer.json": lambda words: {"model": {"vocab": [[word, -1.0] for word in words]}},
    "vocab.json": lambda words: {word: n for n, word in enumerate(words)},
    "vocab.txt": lambda words: "\r\n".join(words).encode(),
    "tokenizer.model": pieces,
    "tiktoken.model": lambda words: b"".join(
        b"%s %d\n" % (encode(w), n) for n, w in enumerate(words)
    ),
    "tekken.json": lambda words: {
        "config": {"default_num_special_tokens": 0},
        "vocab": [{"rank": n, "token_bytes": encode(w).decode()} for n, w in enumerate(words)],
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("is_mixed", [False, True])
def test_tokenizers_are_compared_by_their_numbering_in_any_layout(layout, is_mixed):
    own = "vocab.json" if is_mixed else layout
    lay("a", {own: LAYOUTS[own](["x", "y", "<unused0>"])})
    lay("more", {layout: LAYOUTS[layout](["x", "y", "<chat>", "z"])})
    lay("other", {layout: LAYOUTS[layout](["y", "x"])})
    assert ptfile.merge(["a", "more"], "out.pt").ok
    with pytest.raises(ptfile.UnsupportedError, match="0 is 'y' here, and 'x' in a"):
        ptfile.merge(["a", "other"], "out/")


@pytest.mark.parametrize("order", [1, -1])
def test_pieces_that_the_loader_shifts_are_compared_by_their_order(order):
    special, slow = ["<s>", "<pad>", "</s>", "<unk>"], ["<unk>", "<s>", "</s>", "x", "y", "z"]
    added = {"added_tokens_decoder": {n: {"content": text} for n, text in enumerate(special)}}
    lay("xlm-r", {"sentencepiece.bpe.model": pieces(slow)})
    lay("saved", {"sentencepiece.bpe.model": pieces(slow), "tokenizer_config.json": added})
    for name, words in (("fast", "xyz"), ("other", "xzy")):
        lay(name, {"tokenizer.json": LAYOUTS["tokenizer.json"]([*special, *words, "<mask>"])})
    for name in ("saved", "fast"):
        assert ptfile.merge(["xlm-r", name][::order], f"{name}.pt").ok
    with pytest.raises(ptfile.UnsupportedError, match="numbers tokens differently"):
        ptfile.merge(["xlm-r", "other"][::order], "out.pt")


def test_gemmas_tab_is_the_byte_whose_place_it_takes():
    lay("a", {"tokenizer.model": pieces(["x", "<0x09>"])})
    lay("b", {"tokenizer.json": LAYOUTS["tokenizer.json"](["x", "\t"])})
    assert ptfile.merge(["a", "b"], "out.pt").ok


def test_two_tunings_that_add_other_tokens_are_refused():
    for name in "abc":
        added = {"added_tokens.json": {f"<{name}>": 1}} if name != "c" else {}
        lay(name, {"vocab.json": {"x": 0}} | added)
    with pytest.raises(ptfile.UnsupportedError, match="1 is '<b>' here, and '<a>' in a"):
        ptfile.merge(["a", "b", "c"], "out/")


def test_a_tokenizer_that_cannot_be_read_is_not_taken_for_the_same():
    sources = [
        lay("a", {"tokenizer.model": b"version 1"}),
        lay("b", {"tokenizer.model": pieces("x")}),
    ]
    with pytest.raises(ptfile.UnsupportedError, match="cannot be compared"):
        ptfile.merge(sources, "out.pt")


def pipeline(folder, token="x", predicts="epsilon"):
    parts = ("unet", "text_encoder", "tokenizer", "scheduler")
    files = {
        "model_index.json": {part: ["library", "Class"] for part in parts},
        "unet/config.json": {"_name_or_path": folder},
        "text_encoder/config.json": {},
        "tokenizer/vocab.json": {token: 0},
        "scheduler/scheduler_config.json": {"prediction_type": predicts},
    }
    lay(folder, {}, "text_encoder/")
    return lay(folder, files, "unet/")


def test_each_part_of_a_pipeline_is_compared_and_weighted():
    sources = [pipeline("a"), pipeline("b")]
    ptfile.merge(sources, "out/", {"*": [2, 1], "unet/*": [1, 1]})
    assert [ptfile.load(f"out/{part}")["w"][0, 0] for part in ("unet", "text_encoder")] == [2, 3]
    assert json.loads(Path("out/unet/config.json").read_text())["_name_or_path"] == "a"
    for other in (pipeline("tokens", token="y"), pipeline("type", predicts="v_prediction")):
        with pytest.raises(ptfile.UnsupportedError, match=r"numbers tokens|prediction_type"):
            ptfile.merge(["a", other], "unlike/")
