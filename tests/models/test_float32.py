"""A cast spares what transformers holds in float32 under any dtype."""

import ast
import re
from pathlib import Path

import pytest
import torch
import transformers

import ptfile
from ptfile.models.float32 import compile_float32_names

STRICT_LIST = re.compile(r"_keep_in_fp32_modules_strict = (\[[^]]+\])")
SIZES = {
    "vocab_size": 16, "hidden_size": 16, "intermediate_size": 8, "moe_intermediate_size": 8,
    "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8,
}  # fmt: skip


def test_the_table_covers_every_strict_list_of_transformers():
    checked, missed = 0, []
    for file in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        lists = STRICT_LIST.findall(file.read_text("utf-8"))
        names = [f"layer.{word}" for text in lists for word in ast.literal_eval(text)]
        if not names:
            continue
        configs = "".join(each.read_text("utf-8") for each in file.parent.glob("configuration_*"))
        types = re.findall(r'model_type = "(\w+)"', configs)
        pattern = compile_float32_names(names, {name: {"model_type": name} for name in types})
        missed += [(file.parent.name, name) for name in names if not pattern.search(name)]
        checked += 1
    assert checked > 20 and missed == []


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("glm4_moe", {"first_k_dense_replace": 0, "n_routed_experts": 8}),
        ("hunyuan_v1_moe", {"num_experts": 4}),
        ("mixtral", {}),
    ],
)
def test_a_cast_model_is_the_one_that_transformers_makes(kind, settings):
    auto = transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **settings))
    for tensor in model.state_dict().values():
        tensor.normal_()
    model.save_pretrained("base")
    report = ptfile.convert("base", "out/", dtype="bfloat16")
    found = auto.from_pretrained(Path("out").resolve()).state_dict()
    wanted = auto.from_pretrained(Path("base").resolve(), dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    spared = [change for change in report.changes if change.kind == "spared"]
    assert len(spared) == sum(tensor.dtype == torch.float32 for tensor in wanted.values())
