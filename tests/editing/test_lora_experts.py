"""`lora` on mixtures of experts, which PEFT adapts through `target_parameters`."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ptfile
from ptfile.editing.adapters.experts import INPUTS_FIRST
from ptfile.editing.adapters.untying import SCALE_IF_TIED
from tests.editing.test_lora import (
    TEXT,
    assert_folds_as_loaded,
    assert_refused,
    edit_config,
    maker,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore")
MOE = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "num_experts_per_tok": 2}
qwen = maker("Qwen3MoeForCausalLM", **MOE, num_experts=3, moe_intermediate_size=12)
mixtral = maker("MixtralForCausalLM", **MOE, num_local_experts=3)
granite = maker("GraniteMoeForCausalLM", **MOE, num_local_experts=3)
oss = maker("GptOssForCausalLM", **MOE | {"intermediate_size": 16}, num_local_experts=3)
square = maker("Qwen3MoeForCausalLM", **MOE, num_experts=3, moe_intermediate_size=16)
nemotron = maker("NemotronHForCausalLM", **MOE, hybrid_override_pattern="*E", n_routed_experts=3, moe_intermediate_size=12, moe_shared_expert_intermediate_size=8)  # fmt: skip


def parameters(*names):
    return {"target_modules": [], "target_parameters": [f"experts.{name}" for name in names]}


BOTH = parameters("gate_up_proj", "down_proj")
CASES = {
    "separate": (qwen, {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    "under other names, with the router": (mixtral, {"target_modules": "all-linear", "use_rslora": True}),
    "stacked under other names": (granite, BOTH),
    "stacked with the inputs first": (oss, BOTH),
    "square, with the inputs first": (oss, parameters("down_proj")),
    "square, with the outputs first": (square, parameters("down_proj")),
    "with no gate, and another first step": (nemotron, parameters("up_proj", "down_proj")),
    "another first step, which the head lacks": (nemotron, {"target_modules": ["q_proj", "lm_head"]}),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_experts_get_the_update_that_peft_gives_them(case):
    build, settings = CASES[case]
    model = build()
    for name, parameter in model.named_parameters():
        if "experts" in name:  # or else they would hardly show in the logits
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained("base")
    trained(model, **settings)
    assert_folds_as_loaded(model)


def test_a_filter_leaves_the_other_experts_their_update():
    model = qwen()
    model.save_pretrained("base")
    trained(model, **BOTH)
    whole = ptfile.load("base", lora="adapter")
    part = ptfile.load("base", lora="adapter", include="*.experts.1.up_proj.weight")
    assert len(part) == 1 and all((part[name] == whole[name]).all() for name in part)


def test_experts_that_the_files_leave_in_doubt_are_refused():
    model = square()
    model.save_pretrained("base")
    trained(model, **parameters("down_proj"))
    edit_config(peft_version="0.17.0")
    assert_refused("base", "are square")
    model = nemotron()
    trained(model, **parameters("up_proj", "down_proj"))
    assert_refused(model.state_dict(), "in more than one way")


def test_a_layer_for_prediction_is_carried_over():
    maker("LlamaForCausalLM", **TEXT | {"num_hidden_layers": 2})().save_pretrained("base")
    config = json.loads(Path("base/config.json").read_bytes())
    config |= {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}
    Path("base/config.json").write_text(json.dumps(config))
    trained(transformers.LlamaForCausalLM.from_pretrained("base"), target_modules=["q_proj"])
    ptfile.convert("base", "out/", lora="adapter")
    old, new = load_file("base/model.safetensors"), load_file("out/model.safetensors")
    assert [n for n in old if not old[n].equal(new[n])] == [
        "model.layers.0.self_attn.q_proj.weight"
    ]


def test_the_tables_of_models_are_those_of_transformers():
    inputs_first, scaling = set(), set()
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        text = path.read_text("utf-8")
        if re.search(r"@use_experts_implementation\(.*is_transposed=True", text):
            inputs_first.add(path.parent.name)
        if "model_dim**-0.5" in text:
            scaling.add(path.parent.name)
    assert inputs_first <= {*INPUTS_FIRST} and scaling == {*SCALE_IF_TIED}
