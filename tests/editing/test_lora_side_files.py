"""A fold or a merge gives a config and a tokenizer that fit, or says what it does not know."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import ptfile
from ptfile.editing.adapters.classifier import POOLED
from tests.support import run

WORDS = ["a", "b", "<reserved_0>"]


def save(folder, tensors, files):
    Path(folder).mkdir()
    name = "adapter_model" if "adapter_config.json" in files else "model"
    ptfile.save(tensors, f"{folder}/{name}.safetensors")
    for name, content in files.items():
        Path(folder, name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def ones(*shape):
    return np.ones(shape, "float32")


def tokenizer(words, template=None):
    files = {"vocab.json": {word: n for n, word in enumerate(words)}} if words else {}
    return files | ({"chat_template.jinja": template} if template else {})


def model(folder, words=WORDS, template=None, **config):
    tensors = {"model.embed_tokens.weight": ones(4, 2), "model.q.weight": ones(2, 2)}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]} | config
    return save(folder, tensors, {"config.json": config} | tokenizer(words, template))


def adapter(folder, words=None, template=None, whole=(), **config):
    tensors = {"model.q.lora_A.weight": ones(1, 2), "model.q.lora_B.weight": ones(2, 1)}
    tensors = {f"base_model.model.{name}": t for name, t in (tensors | dict(whole)).items()}
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["q"]} | config
    return save(folder, tensors, {"adapter_config.json": config} | tokenizer(words, template))


def classifier(labels, head="score", whole=()):
    whole = {f"{head}.weight": ones(labels, 2), **dict(whole)}
    return adapter("cls", whole=whole, task_type="SEQ_CLS", modules_to_save=[head, "pooler"])


def read(name):
    return json.loads(Path("out", name).read_bytes())


@pytest.mark.parametrize(
    ("kind", "has_pooler", "is_refused"),
    [("bert", False, True), ("bert", True, False), ("roberta", False, False)],
)
def test_a_classifier_needs_the_pooler_that_it_reads(kind, has_pooler, is_refused):
    classifier(2, "classifier", {"model.pooler.dense.weight": ones(2, 2)} if has_pooler else {})
    command = ("convert", model("base", model_type=kind), "out/", "--lora", "cls")
    said = run(*command, status=2 if is_refused else 0)[1]
    assert ('modules_to_save=["pooler"]' in said) == is_refused


def test_the_table_of_poolers_is_that_of_transformers():
    found = set()
    for path in Path(find_spec("transformers").origin).parent.glob("models/*/modeling_*.py"):
        if "self.pooler = " in (text := path.read_text(encoding="utf-8")):
            body = re.search(r"^class \w+ForSequenceClassification\((.*\n)+?(?=\S|\Z)", text, re.M)
            if body and re.search(r"outputs\[1\]|pooler_output|self\.pooler", body[0]):
                found.add(path.parent.name)
    assert found == {kind.replace("-", "_") for kind in POOLED}


def test_one_label_means_regression():
    ptfile.convert(model("base"), "out/", lora=classifier(1))
    assert read("config.json")["problem_type"] == "regression"


def test_the_report_names_the_keys_that_peft_does_not_save_until_they_are_given():
    command = ("convert", model("base"), "out/", "--lora", classifier(3), "--force")
    said = run(*command)[1]
    assert "--config problem_type=multi_label" in said and "--config pad_token_id=" in said
    keys = ("--config", "problem_type=multi_label_classification", "--config", "pad_token_id=0")
    assert "--config" not in run(*command, *keys)[1]
    assert read("config.json")["problem_type"] == "multi_label_classification"


ROW = {"model.embed_tokens.token_adapter.trainable_tokens_delta": ones(1, 2) * 2}
TABLE = {"whole": {"model.embed_tokens.weight": ones(3, 2)}, "modules_to_save": ["embed_tokens"]}


@pytest.mark.parametrize(
    ("old", "new", "training", "wanted"),
    [
        ([*WORDS, "<end>"], WORDS, {}, "old"),
        (["a", "b", "<end>"], WORDS, {}, "old"),
        (WORDS, [*WORDS, "<end>"], {}, "new"),
        (WORDS, ["a", "b", "<end>"], {}, "new"),
        (WORDS, ["a", "x"], {"whole": ROW, "trainable_token_indices": [1]}, "new"),
        (WORDS, ["x", "y"], TABLE, "new"),
        (WORDS, ["x", "b"], {"whole": ROW, "trainable_token_indices": [1]}, None),
        (WORDS, ["b", "a"], {}, None),
        (["a", "b", "<end>"], [*WORDS, "<tool>"], {}, None),
        ([*WORDS, "<end>"], WORDS, TABLE, None),
    ],
)
def test_an_adapters_tokenizer_loses_no_token_that_it_did_not_train(old, new, training, wanted):
    command = ("convert", model("base", old), "out/", "--lora", adapter("a", new, **training))
    if wanted is None:
        assert "numbers tokens differently" in run(*command, status=2)[1]
    run(*command, *(() if wanted else ("--accept", "mismatch")))
    assert list(read("vocab.json")) == (old if wanted == "old" else new)


@pytest.mark.parametrize("order", [1, -1])
def test_a_file_that_equals_the_bases_has_no_say(order):
    adapters = [adapter("chat", [*WORDS, "<end>"], "new"), adapter("plain", WORDS, "old")]
    model("base", template="old")
    for folder, keys in {
        "base": {},
        "plain": {"is_local": True},
        "chat": {"eos_token": "b"},
    }.items():
        Path(folder, "tokenizer_config.json").write_text(json.dumps(keys))
    ptfile.convert("base", "out/", lora=adapters[::order])
    assert read("tokenizer_config.json") == {"eos_token": "b"}
    assert "<end>" in read("vocab.json") and Path("out/chat_template.jinja").read_text() == "new"


def test_a_wrong_command_is_refused_for_its_true_cause():
    model("base"), adapter("a"), adapter("b")
    assert "look swapped" in run("convert", "a", "out/", "--lora", "base", status=2)[1]
    for base in ((), ("--base", "base")):
        said = run("merge", "a", "b", "--method", "ties", *base, "-o", "out/", status=2)[1]
        assert "can only be summed" in said
    with pytest.raises(ptfile.UsageError, match="changes nothing"):
        ptfile.convert("base", "out/", lora=["a", "./a/"], strength=[1, -1])


@pytest.mark.parametrize(("make", "order"), [(model, 1), (adapter, -1)])
def test_a_merge_names_the_source_whose_chat_template_it_leaves_out(make, order):
    sources = [make("chat", WORDS, "template"), make("plain", WORDS)][::order]
    assert re.search(r"chat template left out.*'chat", run("merge", *sources, "-o", "lost/")[1])
    assert "chat template" not in run("merge", *sources[::-1], "-o", "out/")[1]
    assert Path("out/chat_template.jinja").exists()
