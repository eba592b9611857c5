"""Several adapters at once: merged into one adapter, or folded together."""

import copy
import json
import re
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn

import ptfile
from tests.editing.test_lora import logits, maker
from tests.editing.test_lora_experts import MOE, qwen
from tests.support import run

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def base():
    torch.manual_seed(0)
    layers = {"embed": nn.Embedding(9, 8), "q": nn.Linear(8, 6), "conv": nn.Conv2d(4, 6, 3)}
    model = nn.Sequential(OrderedDict(**layers, v=nn.Linear(8, 5), head=nn.Linear(5, 3)))
    save_file(model.state_dict(), "base.safetensors")
    return model.requires_grad_(False)


def train(base, folder, targets, **settings):
    model = get_peft_model(copy.deepcopy(base), LoraConfig(target_modules=targets, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 4
    model.save_pretrained(folder)
    return folder


def flatten(tensors):
    return torch.cat([tensor.flatten() for _, tensor in sorted(tensors.items())])


def change(base, folder):
    trained = PeftModel.from_pretrained(copy.deepcopy(base), folder).merge_and_unload()
    return flatten(trained.state_dict()) - flatten(base.state_dict())


def kohya(path, rank, alpha, *layers):
    shapes = {"lora_down.weight": (rank, 8), "lora_up.weight": (6, rank)}
    tensors = {f"lora_unet_{x}.{end}": torch.randn(s) for x in layers for end, s in shapes.items()}
    save_file(tensors | {f"lora_unet_{x}.alpha": torch.tensor(alpha) for x in layers}, path)
    return path


def kohya_change(path, layer):
    tensors = load_file(path)
    ends = ("lora_down.weight", "lora_up.weight", "alpha")
    down, up, alpha = (tensors[f"lora_unet_{layer}.{end}"] for end in ends)
    return up @ down * alpha / len(down)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"targets": ["q"]}, {"targets": ["q"]}),
        (
            {"targets": ["q", "conv"], "r": 2, "use_rslora": True, "alpha_pattern": {"q": 5}},
            {"targets": ["q", "v", "conv", "embed"], "r": 3, "rank_pattern": {"conv": 1}},
        ),
        ({"targets": ["q"], "lora_bias": True}, {"targets": ["q"], "r": 1}),
        (
            {"targets": ["q"], "modules_to_save": ["head"]},
            {"targets": ["v"], "modules_to_save": ["head"]},
        ),
    ],
)
def test_peft_loads_the_merge_as_the_sum_of_the_updates(base, first, second):
    ptfile.merge([train(base, "a", **first), train(base, "b", **second)], "out/", [-0.5, 1.5])
    wanted = -0.5 * change(base, "a") + 1.5 * change(base, "b")
    torch.testing.assert_close(change(base, "out"), wanted)
    folded = ptfile.load("base.safetensors", lora="out", framework="torch")
    torch.testing.assert_close(flatten(folded) - flatten(base.state_dict()), wanted)


def test_strengths_also_scale_dora_and_replaced_tensors(base):
    train(base, "a", ["q"], use_dora=True, modules_to_save=["head"])
    train(base, "b", ["q", "v"], modules_to_save=["head"])
    folded = ptfile.load(
        "base.safetensors", lora=["a", "b"], strength=[0.8, -0.5], framework="torch"
    )
    wanted = flatten(base.state_dict()) + 0.8 * change(base, "a") - 0.5 * change(base, "b")
    torch.testing.assert_close(flatten(folded), wanted)


def test_a_tensor_that_the_base_lacks_has_no_strength_and_no_sum(base):
    for folder in "ab":
        train(base, folder, ["q"], modules_to_save=["head"])
    ptfile.convert("base.safetensors", "bare.safetensors", exclude="head.*")
    with pytest.raises(ptfile.UsageError, match="cannot be scaled"):
        ptfile.load("bare.safetensors", lora="a", strength=0.5)
    with pytest.raises(ptfile.UsageError, match="cannot be added"):
        ptfile.load("bare.safetensors", lora=["a", "b"])


def test_single_files_of_other_ranks_alphas_and_layers_are_joined():
    a, b = kohya("a.safetensors", 2, 1.0, "q", "k"), kohya("b.safetensors", 3, 6.0, "q", "v")
    run("merge", a, b, "-o", "out.safetensors", "--weights", "0.5,2", "--weights", "*_v.*=0,-1")
    wanted = {
        "q": 0.5 * kohya_change(a, "q") + 2 * kohya_change(b, "q"),
        "k": 0.5 * kohya_change(a, "k"),
        "v": -kohya_change(b, "v"),
    }
    torch.testing.assert_close({x: kohya_change("out.safetensors", x) for x in wanted}, wanted)


def test_the_result_has_the_first_source_s_format(base):
    train(base, "peft", ["q", "v"])
    kohya("k.safetensors", 2, 1.0, "q")
    ptfile.merge(["peft", "k.safetensors"], "out/", [1, 2])
    ptfile.merge(["k.safetensors", "peft"], "out.safetensors", [2, 1])
    assert "lora_unet_v.lora_up.weight" in load_file("out.safetensors")
    folded = ptfile.load("base.safetensors", lora="out.safetensors", framework="torch")
    torch.testing.assert_close(flatten(folded) - flatten(base.state_dict()), change(base, "out"))


def test_diffusers_metadata_follows_the_new_ranks():
    down, up = torch.randn(2, 8), torch.randn(6, 2)
    metadata = {"lora_adapter_metadata": json.dumps({"unet.r": 2, "unet.lora_alpha": 6})}
    save_file({"unet.q.lora_A.weight": down, "unet.q.lora_B.weight": up}, "a.safetensors", metadata)
    ptfile.merge(["a.safetensors"] * 2, "out.safetensors", [1, 1])
    with ptfile.open("out.safetensors") as out:
        config = json.loads(out.metadata["lora_adapter_metadata"])
    new_down, new_up = (load_file("out.safetensors")[f"unet.q.lora_{x}.weight"] for x in "AB")
    assert config["unet.r"] == config["unet.lora_alpha"] == 4
    torch.testing.assert_close(new_up @ new_down, 6 * up @ down)


@pytest.mark.parametrize(
    ("settings", "flags", "words"),
    [
        ({"use_dora": True}, ["-o", "out/"], "uses DoRA"),
        ({"modules_to_save": ["head"]}, ["-o", "out/"], "replaces a tensor of the base"),
        ({}, ["-o", "out/", "--method", "slerp"], "can only be summed"),
        ({}, ["-o", "out.safetensors"], "give a folder"),
        ({}, ["-o", "out/", "base.safetensors"], "is an adapter, and base.safetensors is not"),
    ],
)
def test_what_cannot_be_joined_is_refused(base, settings, flags, words):
    sources = train(base, "a", ["q"]), train(base, "b", ["q"], **settings)
    assert words in run("merge", *sources, *flags, status=2)[1]


def mlx_lm(folder, rank, scale, layer="q"):
    stack = "m.switch_mlp.up_proj"
    shapes = {f"{layer}.lora_a": (8, rank), f"{layer}.lora_b": (rank, 6)}
    shapes |= {f"{stack}.lora_a": (3, rank, 8), f"{stack}.lora_b": (3, 5, rank)}
    Path(folder).mkdir()
    save_file({k: torch.randn(s) for k, s in shapes.items()}, f"{folder}/adapters.safetensors")
    config = {"lora_parameters": {"rank": rank, "scale": scale, "dropout": 0}}
    Path(f"{folder}/adapter_config.json").write_text(json.dumps(config))
    return folder


def mlx_lm_change(folder):
    given = json.loads(Path(f"{folder}/adapter_config.json").read_bytes())["lora_parameters"]
    factors = sorted(load_file(f"{folder}/adapters.safetensors").items())
    stack_a, stack_b, a, b = (tensor for _, tensor in factors)
    assert given["rank"] == len(b) and "dropout" in given
    return given["scale"] * flatten({"stack": stack_b @ stack_a, "q": a @ b})


def test_mlx_lm_s_adapters_are_joined_if_they_have_the_same_layers():
    ptfile.merge([mlx_lm("a", 2, 2.0), mlx_lm("b", 3, 0.5)], "out/", [0.5, -2])
    wanted = 0.5 * mlx_lm_change("a") - 2 * mlx_lm_change("b")
    torch.testing.assert_close(mlx_lm_change("out"), wanted)
    with pytest.raises(ptfile.UnsupportedError, match="other layers"):
        ptfile.merge(["a", mlx_lm("c", 2, 2.0, "v")], "other/")


def test_adapters_of_stacked_experts_are_joined():
    model, targets = qwen().requires_grad_(False), ["q_proj", "gate_proj", "up_proj", "down_proj"]
    train(model, "a", targets, r=2), train(model, "b", targets, r=3, use_rslora=True)
    ptfile.merge(["a", "b"], "out/", [-0.5, 1.5])
    wanted = -0.5 * change(model, "a") + 1.5 * change(model, "b")
    torch.testing.assert_close(change(model, "out"), wanted)


def test_lokr_and_factors_inside_a_model_are_refused():
    lokr = {"q.lokr_w1": torch.ones(2, 2), "q.lokr_w2": torch.ones(2, 2)}
    with pytest.raises(ptfile.UnsupportedError, match="uses LoKr"):
        ptfile.merge([lokr, lokr], "out.safetensors")
    model = {**lokr, "q.weight": torch.ones(4, 4)}
    with pytest.raises(ptfile.Error, match="not the sum of their updates"):
        ptfile.merge([model, model], "out.safetensors")


def write_plain_adapter(folder, weights, pattern, rank):
    """Write an adapter as PEFT did before transformers fused experts, and return its updates."""
    factors, updates = {}, {}
    for name in filter(re.compile(pattern).search, weights):
        outputs, inputs = weights[name].shape
        down, up = torch.randn(rank, inputs) / 4, torch.randn(outputs, rank) / 4
        layer, updates[name] = "base_model.model." + name.removesuffix("weight"), 2 * up @ down
        factors |= {f"{layer}lora_A.weight": down, f"{layer}lora_B.weight": up}
    Path(folder).mkdir()
    save_file(factors, f"{folder}/adapter_model.safetensors")
    targets = sorted({name.split(".")[-2] for name in updates})
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    Path(folder, "adapter_config.json").write_text(json.dumps(settings))
    return updates


@pytest.mark.parametrize(
    "second", ["q_proj", r"\.gate\.|_attn.*proj", r"layers\.0.*experts", "experts"]
)
@pytest.mark.parametrize("kind", ["Qwen3Moe", "Mixtral"])
def test_peft_finds_the_experts_of_a_joined_adapter_in_a_fused_model(kind, second):
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 3, "num_local_experts": 3, "moe_intermediate_size": 12}
    model = maker(f"{kind}ForCausalLM", **MOE | sizes)()
    model.save_pretrained("base")
    weights = load_file("base/model.safetensors")
    for folder, pattern, rank in (("a", r"experts|\.gate\.|v_proj", 2), ("b", second, 3)):
        for name, update in write_plain_adapter(folder, weights, pattern, rank).items():
            weights[name] += update / 2
    ptfile.merge(["a", "b"], "joined/")
    model.config.save_pretrained("expected")
    save_file(weights, "expected/model.safetensors")
    expected = type(model).from_pretrained("expected")
    loaded = PeftModel.from_pretrained(type(model).from_pretrained("base"), "joined")
    torch.testing.assert_close(logits(loaded), logits(expected), atol=1e-5, rtol=1e-4)
    for name, folded in ptfile.load("base", lora="joined").items():
        torch.testing.assert_close(torch.tensor(folded), weights[name])


def test_adapters_of_all_linear_layers_and_the_router_are_joined():
    model = qwen()
    for folder, rank in (("a", 2), ("b", 3)):
        train(model, folder, "all-linear", r=rank)
    ptfile.merge(["a", "b"], "joined/", weights=[0.5, 2])
    expected = 0.5 * change(model, "a") + 2 * change(model, "b")
    torch.testing.assert_close(change(model, "joined"), expected)
