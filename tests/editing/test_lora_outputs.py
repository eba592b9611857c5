"""`lora` gives all of the trained model, from whatever form it was saved in, or refuses."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, TrainableTokensConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

import ptfile
from tests.editing.test_lora import (
    TEXT,
    assert_folds_as_loaded,
    assert_refused,
    llama,
    logits,
    maker,
    trained,
)
from tests.support import run

pytestmark = pytest.mark.filterwarnings("ignore")


def tokenizer():
    inner = Tokenizer(models.WordLevel({f"w{n}": n for n in range(24)}, unk_token="w0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="w2")


@pytest.fixture
def model():
    model = llama(tied=True).eval()
    model.save_pretrained("base")
    return model


def test_the_adapters_tokenizer_replaces_all_of_the_bases_and_its_end_token_stops(model):
    old, new = tokenizer(), tokenizer()
    old.chat_template, new.chat_template = "old", "new"
    old.save_pretrained("base")
    Path("base/special_tokens_map.json").write_text('{"eos_token": "w2"}')
    new.add_special_tokens({"eos_token": "<end>"})
    new.save_pretrained("adapter", save_jinja_files=False)
    trained(model, target_modules=["q_proj"])
    with pytest.raises(ptfile.Error, match="beyond the 24 rows"):
        ptfile.convert("base", "out/", lora="adapter")
    model.resize_token_embeddings(25, mean_resizing=False)
    trained(model, target_modules=["q_proj"], trainable_token_indices=[24])
    ptfile.convert("base", "out/", lora="adapter")
    found = transformers.AutoTokenizer.from_pretrained("out")
    assert (found.chat_template, found.eos_token, found.eos_token_id) == ("new", "<end>", 24)
    folded = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert folded.generation_config.eos_token_id == [24, 2]
    torch.testing.assert_close(logits(folded), logits(PeftModel.from_pretrained(model, "adapter")))


def test_a_template_or_generation_config_alone_leaves_the_base_its_vocabulary(model):
    tokenizer().save_pretrained("base")
    trained(model, target_modules=["q_proj"])
    Path("adapter/chat_template.jinja").write_text("new")
    Path("adapter/generation_config.json").write_text('{"eos_token_id": 7}')
    ptfile.convert("base", "out/", lora="adapter")
    found = transformers.AutoTokenizer.from_pretrained("out")
    assert (found.chat_template, len(found)) == ("new", 24)
    assert transformers.GenerationConfig.from_pretrained("out").eos_token_id == 7
    assert not [*Path("out").glob("adapter*"), *Path("out").glob("README*")]


@pytest.mark.parametrize(
    ("base", "kind", "task"),
    [
        ("LlamaForCausalLM", "LlamaForSequenceClassification", "SEQ_CLS"),
        ("BertForMaskedLM", "BertForTokenClassification", "TOKEN_CLS"),
        ("RobertaForMaskedLM", "RobertaForSequenceClassification", "SEQ_CLS"),
    ],
)
@pytest.mark.parametrize("has_config", [False, True])
def test_a_classifier_gets_its_class_and_labels(base, kind, task, has_config):
    maker(base, **TEXT, pad_token_id=0)().save_pretrained("base")
    labels = {0: "no", 1: "maybe", 2: "yes"}
    model = getattr(transformers, kind).from_pretrained("base", id2label=labels)
    trained(model, task_type=task)
    wanted = logits(PeftModel.from_pretrained(copy.deepcopy(model), "adapter").eval())
    path = Path("adapter/adapter_config.json")  # as older releases wrote it
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"modules_to_save": None}))
    if has_config:
        model.config.save_pretrained("adapter")
    ptfile.convert("base", "out/", lora="adapter")
    found, report = type(model).from_pretrained("out", output_loading_info=True)
    assert not any(report.values()) and found.config.architectures == [kind]
    assert found.config.id2label[2] == ("yes" if has_config else "LABEL_2")
    torch.testing.assert_close(logits(found), wanted)


def test_a_new_head_is_folded_when_all_biases_were_trained():
    maker("BertModel", **TEXT)().save_pretrained("base")
    model = transformers.BertForSequenceClassification.from_pretrained("base")
    trained(model, task_type="SEQ_CLS", bias="all")
    assert_folds_as_loaded(model)


def test_other_labels_end_the_bases_problem_type():
    kind, sizes = "BertForSequenceClassification", TEXT | {"num_labels": 3}
    maker(kind, **sizes, problem_type="single_label_classification")().save_pretrained("base")
    trained(maker(kind, **TEXT, num_labels=1)(), task_type="SEQ_CLS")
    ptfile.convert("base", "out/", lora="adapter")
    config = transformers.AutoConfig.from_pretrained("out")
    assert (config.num_labels, config.problem_type) == (1, "regression")


@pytest.mark.parametrize(
    ("kind", "size"), [("BartForConditionalGeneration", 21), ("MarianMTModel", 28)]
)
def test_the_bias_of_the_logits_follows_the_vocabulary(kind, size):
    halves = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    ids = {"pad_token_id": 0, "decoder_start_token_id": 0}
    model = maker(kind, vocab_size=24, d_model=16, **halves, **ids)()
    model.final_logits_bias.normal_()
    model.save_pretrained("base")
    model = type(model).from_pretrained("base")
    model.resize_token_embeddings(size, mean_resizing=False)
    trained(model, target_modules=["q_proj"])
    assert_folds_as_loaded(model)


def test_trainable_tokens_need_no_lora(model):
    tuned = get_peft_model(copy.deepcopy(model), TrainableTokensConfig(token_indices=[3, 7]))
    next(each for each in tuned.parameters() if each.requires_grad).data += 1
    tuned.save_pretrained("adapter")
    assert assert_folds_as_loaded(model).config.tie_word_embeddings


def test_a_lora_bias_for_a_layer_without_a_bias_is_refused_as_that(model):
    trained(model, target_modules=["q_proj"], lora_bias=True)
    assert_refused("base", "that layer has no bias")


def save_sentence_modules(folder, pooling):
    """Write what sentence-transformers saves beside its transformer, and return the Dense weight."""
    weight = torch.randn(4, 16)
    ptfile.save({"linear.weight": weight}, f"{folder}/2_Dense/")
    Path(f"{folder}/2_Dense/config.json").write_text('{"in_features": 16}')
    Path(f"{folder}/1_Pooling").mkdir()
    Path(f"{folder}/1_Pooling/config.json").write_text(json.dumps({"pooling_mode": pooling}))
    modules = [{"path": path} for path in ("", "1_Pooling", "2_Dense")]
    Path(f"{folder}/modules.json").write_text(json.dumps(modules))
    return weight


def test_a_sentence_model_gets_the_modules_that_were_trained_with_the_adapter(model):
    trained(model, target_modules=["q_proj"])
    weight = save_sentence_modules("adapter", "cls")
    assert "the base has no '2_Dense'" in run("convert", "base", "out/", "--lora", "adapter", status=2)[1]  # fmt: skip
    save_sentence_modules("base", "mean")
    assert_folds_as_loaded(model)
    assert load_file("out/2_Dense/model.safetensors")["linear.weight"].equal(weight)
    assert "cls" in Path("out/1_Pooling/config.json").read_text()


@pytest.mark.parametrize("name", ["default", "mine"])
def test_a_model_that_was_saved_whole_folds_into_itself_or_its_base(model, name):
    settings = LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False)  # fmt: skip
    tuned = get_peft_model(model, settings, adapter_name=name).eval()
    tuned.base_model.model.lm_head.modules_to_save[name].weight.data *= 2
    tuned.peft_config[name].save_pretrained("run")
    model.config.save_pretrained("run")
    torch.save({f"module.{n}": t for n, t in tuned.state_dict().items()}, "run/pytorch_model.bin")
    for source in ("run", "base"):
        ptfile.convert(source, f"from-{source}/", lora="run")
        found, report = type(model).from_pretrained(f"from-{source}", output_loading_info=True)
        assert not any(report.values()) and not [*Path(f"from-{source}").glob("adapter*")]
        torch.testing.assert_close(logits(found), logits(tuned))
    trained(llama(), target_modules=["q_proj"])
    assert_refused("run", "an adapter of its own")


@pytest.mark.parametrize("target", ["adapter/", "adapter/model.safetensors"])
def test_the_result_is_never_written_beside_the_adapter(model, target):
    trained(model, target_modules=["q_proj"])
    before = sorted(Path("adapter").iterdir())
    run("convert", "base", target, "--lora", "adapter", "--force", status=2)
    assert sorted(Path("adapter").iterdir()) == before


def test_tensors_that_were_trained_beside_the_adapter_are_taken(model):
    trained(model, target_modules=["q_proj"])
    extras = {"model.norm.weight": torch.full([16], 3.0), "model.projector.0.weight": torch.eye(4)}
    torch.save({f"base_model.model.{n}": t for n, t in extras.items()}, "adapter/non_lora_trainables.bin")  # fmt: skip
    assert_refused("base", "the base has no 'model.projector.0.weight'")
    Path("adapter/config.json").write_text('{"projector": "linear"}')
    ptfile.convert("base", "out/", lora="adapter")
    found = load_file("out/model.safetensors")
    assert all(found[name].equal(tensor) for name, tensor in extras.items())
    assert json.loads(Path("out/config.json").read_bytes())["projector"] == "linear"


def save_adapter(config, tensors, file="adapter_model.safetensors"):
    Path("adapter").mkdir(exist_ok=True)
    Path("adapter/adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, f"adapter/{file}")


def test_an_update_that_is_nothing_or_is_rounded_away_is_refused():
    torch.manual_seed(0)
    base = {"layer.weight": (torch.randn(64, 32) * 0.02).bfloat16()}

    def save(size):
        a, b = torch.randn(4, 32) * 0.01, torch.randn(64, 4) * size
        save_adapter(
            {"r": 4, "lora_alpha": 4}, {"layer.lora_A.weight": a, "layer.lora_B.weight": b}
        )

    save(0)
    assert_refused(base, "changes no value")
    save(0.0005)
    assert_refused(base, "bfloat16 is too coarse")
    assert ptfile.convert(base, "wide.pt", lora="adapter", dtype="float32").ok
    assert ptfile.convert(base, "accepted.pt", lora="adapter", accept="rounding").ok
    save(0.01)  # a hundredth of the weights, as a light tuning gives
    assert ptfile.convert(base, "usual.pt", lora="adapter").ok


def test_doras_norm_of_nothing_is_refused():
    factors = {"layer.lora_A.weight": torch.ones(1, 3), "layer.lora_B.weight": torch.eye(2, 1)}
    save_adapter(
        {"r": 1, "use_dora": True}, factors | {"layer.lora_magnitude_vector": torch.ones(2)}
    )
    assert_refused({"layer.weight": torch.zeros(2, 3)}, "all zero")


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_an_adapter_of_mlx_lm_folds_as_its_layers_compute(kind):
    torch.manual_seed(0)
    mlp, embedding = "model.layers.0.mlp", "model.embed_tokens"
    shapes = {embedding: (9, 6), f"{mlp}.gate": (3, 6)}
    base = {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    tensors, wanted = {}, {}
    for name, (rows, columns) in shapes.items():
        first, last = (rows, columns) if name == embedding else (columns, rows)
        a, b, norms = torch.randn(first, 2), torch.randn(2, last), torch.rand(rows)
        tensors |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
        total = base[f"{name}.weight"] + 20 * (a @ b if name == embedding else (a @ b).T)
        if kind == "dora":
            tensors[f"{name}.m"], total = norms, total * (norms / total.norm(dim=1))[:, None]
        wanted[f"{name}.weight"] = total
    if kind == "lora":
        a, b = torch.randn(3, 2, 6), torch.randn(3, 5, 2)
        tensors |= {f"{mlp}.switch_mlp.up_proj.lora_a": a, f"{mlp}.switch_mlp.up_proj.lora_b": b}
        for number, change in enumerate(20 * b @ a):
            name = f"{mlp}.experts.{number}.up_proj.weight"
            base[name], wanted[name] = torch.ones(5, 6), 1 + change
    config = {
        "fine_tune_type": kind,
        "num_layers": 1,
        "lora_parameters": {"rank": 2, "scale": 20.0},
    }
    save_adapter(config, tensors, "adapters.safetensors")
    save_file(base, "base.safetensors")
    found = ptfile.load("base.safetensors", lora="adapter")
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        np.testing.assert_allclose(found[name], tensor, atol=1e-4)


@pytest.mark.parametrize(("rank", "shape"), [(10**400, (4, 2)), (2, ())], ids=["rank", "shape"])
def test_a_damaged_adapter_of_mlx_lm_is_refused(rank, shape):
    factors = {"q.lora_a": torch.ones(shape), "q.lora_b": torch.ones(2, 4, 2)}
    save_adapter({"lora_parameters": {"rank": rank, "scale": 2.0}}, factors)
    with pytest.raises(ptfile.CorruptError):
        ptfile.convert({"q.weight": torch.ones(4, 4)}, "out.pt", lora="adapter")
