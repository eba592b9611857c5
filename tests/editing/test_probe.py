"""`convert --probe`: a copy in which every weight can be told from every other."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import ptfile
from tests.support import run


def probed(tree):
    torch.save(tree, "in.pt")
    ptfile.convert("in.pt", "probe.pt", probe=True, force=True)
    return torch.load("probe.pt")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_equal_tensors_become_distinct_even_after_a_cast(dtype):
    shapes = [(), (2,), (5,), (8, 8)]
    tree = {f"t{n}": torch.zeros(shapes[n % 4], dtype=dtype) for n in range(1200)}
    probe = probed(tree)
    assert [(t.dtype, t.shape) for t in probe.values()] == [(dtype, t.shape) for t in tree.values()]
    for narrow in (torch.float16, torch.bfloat16):
        values = [tuple(tensor.to(narrow).flatten().tolist()) for tensor in probe.values()]
        assert len(set(values)) == len(tree)
        assert all(len(set(each)) > 1 or not each[0].is_integer() for each in values)
        assert all(len(set(each)) > 1 for each in values if each[1:])


def test_a_probed_model_runs_and_is_the_same_whatever_the_threads():
    model = nn.Sequential(nn.Conv2d(3, 700, 3), nn.BatchNorm2d(700), nn.Conv2d(700, 700, 2)).eval()
    model[1].running_var[0] = 0
    probe = probed(model.state_dict())
    model.load_state_dict(probe)
    assert model(torch.randn(1, 3, 5, 5)).isfinite().all() and probe["1.running_var"].min() > 0
    ptfile.convert("in.pt", "again.safetensors", probe=True, threads=1)
    torch.testing.assert_close(load_file("again.safetensors"), dict(probe), rtol=0, atol=0)


def test_ties_integers_and_what_follows_from_the_config_stay():
    kept = {
        "ids": torch.arange(5),
        "rotary.inv_freq": torch.rand(8),
        "h.0.attn.bias": torch.ones(1, 1, 3, 3).tril(),
        "mask": torch.full((5,), -torch.inf),
    }
    table = torch.ones(4, 4)
    probe = probed(kept | {"embed": table, "head": table, "lora.alpha": torch.tensor(4)})
    torch.testing.assert_close({name: probe[name] for name in kept}, kept, rtol=0, atol=0)
    assert probe["embed"].data_ptr() == probe["head"].data_ptr() and probe["embed"].std() > 0
    assert probe["lora.alpha"].dtype == torch.int64 and probe["lora.alpha"] != 4


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_folder_keeps_its_side_files_and_a_head_that_its_config_ties(is_tied):
    Path("base").mkdir()
    config = {"model_type": "toy", "tie_word_embeddings": is_tied}
    Path("base/config.json").write_text(json.dumps(config))
    Path("base/vocab.txt").write_text("a\n")
    tree = {name: torch.ones(6, 4) for name in ("embed_tokens.weight", "lm_head.weight")}
    save_file(tree, "base/model.safetensors")
    run("convert", "base", "probe/", "--probe")
    assert torch.equal(*load_file("probe/model.safetensors").values()) == is_tied
    assert json.loads(Path("probe/config.json").read_text()) == config
    assert Path("probe/vocab.txt").read_text() == "a\n"


def test_a_quantized_model_must_be_made_dense():
    tree = {
        "fc.weight": torch.ones(4, 4).to(torch.float8_e4m3fn),
        "fc.weight_scale": torch.ones(()),
    }
    save_file(tree, "fp8.safetensors")
    assert "--densify" in run("convert", "fp8.safetensors", "p.pt", "--probe", status=2)[1]
    run("convert", "fp8.safetensors", "p.pt", "--probe", "--densify")
    assert torch.load("p.pt")["fc.weight"].float().std() > 0


def test_the_commands_that_match_suggests_lead_to_a_map_without_guesses():
    def converter(source, target):
        tree = torch.load(source)
        torch.save({"p": tree["x.second"], "q": tree["x.first"], "r": tree["x.fc"].T}, target)

    fresh = {"x.fc": torch.randn(4, 3), "x.first": torch.ones(8), "x.second": torch.ones(8)}
    torch.save(fresh, "a.pt"), converter("a.pt", "b.pt")
    shown = run("match", "a.pt", "b.pt", "--write", "map.json", status=1)[0]
    making, matching = (shlex.split(s)[1:] for s in shown.splitlines() if s.startswith("  ptfile"))
    run(*making), converter("probe.pt", "CONVERTED")
    assert "make a probe" not in run(*matching)[0]
    torch.save({name: torch.randn_like(value) for name, value in fresh.items()}, "tuned.pt")
    converter("tuned.pt", "real.pt")
    torch.testing.assert_close(ptfile.load("tuned.pt", map="map.json"), ptfile.load("real.pt"))
