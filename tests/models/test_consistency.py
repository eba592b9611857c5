"""`verify` says whether the files of a model folder fit together."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import ptfile
from tests.support import run

CONFIG = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 4,
    "vocab_size": 10, "hidden_size": 4, "tie_word_embeddings": False,
}  # fmt: skip


def write_folder(config=(), without="nothing", files=()):
    names = [f"model.layers.{n}.{part}.weight" for n in range(4) for part in ("attn", "mlp")]
    tensors = {name: torch.ones(4, 4) for name in names}
    tensors |= {f"{name}.weight": torch.ones(10, 4) for name in ("model.embed_tokens", "lm_head")}
    Path("m").mkdir()
    save_file({n: t for n, t in tensors.items() if without not in n}, "m/model.safetensors")
    for name, content in {"config.json": CONFIG | dict(config), **dict(files)}.items():
        Path("m", name).write_text(content if isinstance(content, str) else json.dumps(content))


def tokenizer(size, *added):
    tokens = [{"id": size + n, "content": text} for n, text in enumerate(added)]
    model = {"vocab": {f"t{n}": n for n in range(size)}}
    return {"tokenizer.json": {"added_tokens": tokens, "model": model}}


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ({"config": {"num_hidden_layers": 5}}, "gives 5 layers, and 'model.layers' has 4"),
        ({"config": {"num_hidden_layers": 3}}, "gives 3 layers, and 'model.layers' has 4"),
        ({"config": {"layer_types": ["full_attention"]}}, "'layer_types' has 1 entries"),
        ({"without": "layers.1."}, "has no layer 1"),
        ({"without": "layers.1.mlp"}, "lacks what the others have: 'model.layers.1.mlp.weight'"),
        ({"config": {"vocab_size": 12}}, "'vocab_size' is 12"),
        ({"config": {"hidden_size": 8}}, "'hidden_size' is 8"),
        ({"without": "lm_head"}, "no output layer"),
        ({"files": tokenizer(10, "[PAD]")}, "1 token beyond the 10 rows"),
        ({"files": {"vocab.txt": "a\n" * 11}}, "1 token beyond the 10 rows"),
        ({"files": {"config.json": "{"}}, "not valid JSON"),
    ],
)
def test_a_misfit_is_a_problem(folder, message):
    write_folder(**folder)
    assert message in ptfile.verify("m").problems[0].message


@pytest.mark.parametrize(
    "folder",
    [
        {"files": tokenizer(7)},
        {"files": tokenizer(10, "<image_soft_token>")},
        {"files": {"tokenizer.json": [1]}},
        {"files": {"tokenizer.json": {"model": {"vocab": [["a", 0]], "merges": [[]] * 300_000}}}},
        {"config": {"num_hidden_layers": 3, "num_nextn_predict_layers": 1}},
        {"config": {"num_nextn_predict_layers": 1}},
        {"config": {"num_hidden_layers": 12, "num_hidden_groups": 4}},
        {"config": {"vocab_size": 9, "pad_vocab_size_multiple": 2}},
        {"config": {"hidden_size": 8, "embedding_size": 4}},
        {"config": {"tie_word_embeddings": True}, "without": "lm_head"},
        {"config": {"architectures": ["LlamaModel"]}, "without": "lm_head"},
        {"files": {"config.json": {"num_layers": 7}}},
    ],
)
def test_a_sound_folder_has_no_problem(folder):
    write_folder(**folder)
    assert ptfile.verify("m").problems == ()


def test_a_training_state_beside_the_weights_hides_no_misfit():
    write_folder({"num_hidden_layers": 5})
    torch.save({"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": []}, "m/optimizer.pt")
    assert "gives 5 layers" in ptfile.verify("m").problems[0].message
    assert ptfile.verify("m/optimizer.pt").ok


@pytest.mark.parametrize("layers", [4, 5], ids=["sound", "misfit"])
@pytest.mark.parametrize("shards", [None, 200])
@pytest.mark.parametrize("listing", ["model_index.json", "modules.json", "notes.json"])
def test_each_model_under_a_folder_is_checked(listing, shards, layers):
    write_folder()
    for part in ("first", "second"):
        ptfile.convert("m", f"whole/{part}/", max_shard_size=shards)
    parts = {part: ["transformers", "LlamaForCausalLM"] for part in ("first", "second")}
    modules = [{"path": part} for part in parts]
    Path("whole", listing).write_text(json.dumps(modules if listing == "modules.json" else parts))
    Path("whole/second/config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
    shutil.make_archive("whole", "tar", ".", "whole")
    for words in (["whole"], ["-r", "whole"], ["whole.tar"], ["whole/second"]):
        printed = "".join(run("verify", *words, status=int(layers == 5)))
        assert printed.count("gives 5 layers") == (layers == 5), printed


def test_training_state_beside_a_model_hides_no_misfit():
    write_folder(config={"vocab_size": 12})
    torch.save({"state": {0: {"exp_avg": torch.ones(10, 4)}}}, "m/optimizer.pt")
    assert ["'vocab_size' is 12" in p.message for p in ptfile.verify("m").problems] == [True] * 2


def write_mixture(stated, experts, *, is_stacked=False, **settings):
    tensors = {}
    for layer, numbers in enumerate(experts):
        path = f"model.layers.{layer}.mlp.experts"
        if is_stacked:
            tensors[f"{path}.down_proj"] = torch.ones(len(numbers), 2, 2)
        else:
            tensors |= {f"{path}.{n}.down_proj.weight": torch.ones(2, 2) for n in numbers}
    Path("m").mkdir()
    save_file(tensors, "m/model.safetensors")
    config = {"model_type": "qwen3_moe", "num_experts": stated, **settings}
    Path("m/config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize(
    ("stated", "experts", "settings", "message"),
    [
        (3, [[0, 1, 2]] * 2, {}, ""),
        (2, [[0, 1, 2]] * 2, {}, "'num_experts' is 2, and 'model.layers.0.mlp' has 3 experts"),
        (3, [[0, 1, 2], [0, 2]], {}, "'model.layers.1.mlp' has 2 experts"),
        (3, [[0, 1, 2], [0, 1]], {"auto_map": {}}, ""),
        (3, [[0, 1]] * 2, {"auto_map": {}}, "has 2 experts"),
    ],
)
def test_experts_are_counted(stated, experts, settings, message, is_stacked):
    write_mixture(stated, experts, is_stacked=is_stacked, **settings)
    found = [message in problem.message for problem in ptfile.verify("m").problems]
    assert found == ([True] if message else [])


def test_a_config_is_not_given_another_number_of_experts():
    write_mixture(3, [[0, 1, 2]])
    with pytest.raises(ptfile.Error, match="has 3 experts"):
        ptfile.convert("m", "out/", config={"num_experts": 2})
