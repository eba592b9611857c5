"""`merge` against the same sums in torch."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ptfile
from ptfile.editing.merges.methods import METHODS
from tests.support import run
from tests.webserver import WebServer


def model(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    layers = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.BatchNorm1d(7))
    layers[1].num_batches_tracked += seed
    return layers.to(dtype)


def stored(states, suffix=".pt"):
    paths = [f"step-{9 + index}{suffix}" for index in range(len(states))]
    for state, path in zip(states, paths, strict=True):
        torch.save(state, path)
    return paths


def total(states, weights, name):
    return sum(state[name].float() * weight for state, weight in zip(states, weights, strict=True))


@pytest.mark.parametrize("dtype", [None, "float32", "float16"])
@pytest.mark.parametrize("weights", [None, (1, 0.3, -2)])
def test_the_sum_is_in_float32_in_order_and_rounded_once(weights, dtype):
    types = (torch.bfloat16, torch.float32, torch.float16)
    states = [model(seed, kind).state_dict() for seed, kind in enumerate(types)]
    report = ptfile.merge(stored(states), "out.safetensors", weights, dtype=dtype)
    found = load_file("out.safetensors")
    assert found.pop("1.num_batches_tracked") == (0 if weights else 2)
    for name, tensor in found.items():
        expected = total(states, weights or [1 / 3] * 3, name)
        assert torch.equal(tensor, expected.to(getattr(torch, dtype or "bfloat16")))
        assert tensor.dtype == getattr(torch, dtype or "bfloat16")
    assert [c.name for c in report.changes if c.kind == "last"] == ["1.num_batches_tracked"]


def test_a_training_checkpoint_keeps_its_form_and_takes_other_values_from_the_last():
    states = [model(seed).state_dict() for seed in range(2)]
    paths = stored([{"model": state, "epoch": n} for n, state in enumerate(states)])
    _, err = run("merge", *paths, "-o", "mean.pt")
    assert "taken from the main source" in err and "'epoch'" in err
    result = torch.load("mean.pt")
    loaded = model(5)
    loaded.load_state_dict(result["model"])
    assert result["epoch"] == 1
    assert torch.equal(loaded[0].weight, total(states, [0.5, 0.5], "0.weight"))


def test_whole_modules_merge_into_a_module():
    models = [model(seed).eval() for seed in range(2)]
    with pytest.warns(ptfile.FileWarning, match="no safer"):
        ptfile.merge(stored(models), "mean.pt", objects="keep")
    result = torch.load("mean.pt", weights_only=False)
    assert isinstance(result[0].weight, torch.nn.Parameter) and result[0].weight.requires_grad
    inputs = torch.ones(1, 5)
    assert torch.allclose(result[0](inputs), (models[0][0](inputs) + models[1][0](inputs)) / 2)


def test_ties_stay_where_every_source_has_them():
    a, b, c = torch.randn(3, 4)
    ptfile.merge([{"x": a, "y": a}, {"x": b, "y": b}], "tied.pt")
    ptfile.merge([{"x": a, "y": c}, {"x": b, "y": b}], "apart.pt")
    tied, apart = torch.load("tied.pt"), torch.load("apart.pt")
    assert tied["x"].data_ptr() == tied["y"].data_ptr()
    assert torch.equal(apart["x"], tied["x"]) and torch.equal(apart["y"], c / 2 + b / 2)


def test_float64_and_complex_tensors_keep_their_precision():
    trees = [{"d": np.array([1 + n * 1e-12]), "c": np.array([n * 1j], "c8")} for n in (0, 2)]
    ptfile.merge(trees, "out.pt")
    result = ptfile.load("out.pt")
    assert result["d"] == trees[0]["d"] / 2 + trees[1]["d"] / 2 != 1
    assert result["c"] == 1j and result["c"].dtype == "c8"


def test_last_takes_the_highest_numbers():
    paths = stored([{"w": torch.full((1,), float(n))} for n in range(3)])
    out, _ = run("merge", *sorted(paths), "--last", "2", "-o", "out.pt", "--json")
    assert json.loads(out)["sources"] == ["step-10.pt", "step-11.pt"]
    assert torch.load("out.pt")["w"] == 1.5


def test_differences_are_listed_and_can_be_left_out():
    a = {"w": torch.ones(2), "head": torch.ones(3), "count": torch.ones(1), "old": torch.ones(1)}
    b = {"w": torch.ones(2), "head": torch.ones(4), "count": torch.tensor([1]), "new": a["old"]}
    with pytest.raises(ptfile.UsageError, match=r"'new'.*'old'.*'head' .*\[4\].*\[3\].*'count'"):
        ptfile.merge([a, b], "out.pt")
    ptfile.merge([a, b], "out.pt", exclude=["head", "count", "old", "new"])
    assert list(torch.load("out.pt")) == ["w"]


PACKED = {"l.qweight": torch.ones(2, 2, dtype=torch.int32), "l.scales": torch.ones(2)}
PLAIN = {"w": torch.ones(2, 2)}


@pytest.mark.parametrize(
    ("message", "sources", "options"),
    [
        ("two or more", [PLAIN], {}),
        ("two or more", "a.pt", {}),
        ("1 number, for 2 sources", [PLAIN] * 2, {"weights": [1]}),
        ("takes numbers", [PLAIN] * 2, {"weights": "1;2"}),
        ("finite", [PLAIN] * 2, {"weights": [1, float("nan")]}),
        ("there are 2 sources", [PLAIN] * 2, {"last": 3}),
        ("no number orders", ["run9.pt", "run10.pt", "run_best.pt"], {"last": 2}),
        ("quantized", [PACKED] * 2, {}),
        ("sparse_coo tensor", [{"w": PLAIN["w"].to_sparse()}, PLAIN], {}),
        ("no floating tensor", [{"n": torch.tensor(1)}] * 2, {}),
    ],
)
def test_what_cannot_be_merged_is_refused(message, sources, options, tmp_path):
    with pytest.raises(ptfile.Error, match=message):
        ptfile.merge(sources, "out.pt", **options)
    assert not list(tmp_path.iterdir())


def test_a_sum_too_large_for_its_type_is_refused():
    large = {"w": torch.full((2,), 6e4, dtype=torch.float16)}
    with pytest.raises(ptfile.UnsupportedError, match='use dtype="bfloat16", or accept'):
        ptfile.merge([large, large], "out.pt", [1, 1])
    report = ptfile.merge([large, large], "out.pt", [1, 1], accept="overflow")
    assert [(c.kind, c.name) for c in report.changes] == [
        ("overflow", "w"),
        ("accepted", "overflow"),
    ]


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_stays_only_if_all_sources_have_it(value, tmp_path):
    sound, a, b = ({"w": np.array(pair, "f4")} for pair in ([1, 1], [2, value], [4, value]))
    with pytest.raises(ptfile.UnsupportedError, match="source 2 has"):
        ptfile.merge([sound, a], "out.pt")
    assert not list(tmp_path.iterdir())
    ptfile.merge([a, b], "out.pt", [2, -0.5])
    np.testing.assert_array_equal(ptfile.load("out.pt")["w"], [2, value])


@pytest.mark.parametrize("value", [-np.inf, np.finfo("f4").min])
def test_a_mask_that_all_sources_share_stays_whatever_their_signs(value):
    state = {"w": torch.ones(2), "mask": torch.tensor([0, value])}
    ptfile.merge([state] * 3, "out.safetensors", [1, 0.5, -0.5])
    assert torch.equal(load_file("out.safetensors")["mask"], state["mask"])


def test_memory_does_not_grow_with_the_sources():
    save_file({"w": torch.ones(12 << 20, dtype=torch.bfloat16)}, "a.safetensors")
    tracemalloc.start()
    ptfile.merge(["a.safetensors"] * 4, "out.safetensors", threads=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 << 20 and load_file("out.safetensors")["w"].eq(1).all()


@pytest.mark.parametrize("method", METHODS)
def test_each_method_makes_a_model_folder_of_model_folders(method):
    from transformers import GPT2Config, GPT2LMHeadModel

    for folder in ("base", "a", "b"):
        last = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16))
        last.save_pretrained(folder)
    ptfile.merge(["a", "b"], "out/", [0, 1], method=method, base="base")
    found = GPT2LMHeadModel.from_pretrained("out")
    torch.testing.assert_close(found.state_dict(), last.state_dict())


def test_last_passes_over_a_score_in_the_names():
    names = ["loss=0.9-epoch=1.pt", "loss=0.5-epoch=2.pt", "loss=0.25-epoch=3.pt"]
    for name in names:
        ptfile.save(PLAIN, name)
    assert ptfile.merge(names, "out.pt", last=2).sources == tuple(names[1:])


def test_a_tensor_goes_from_urls_through_a_merge_to_its_shard(tmp_path):
    states = [model(seed).state_dict() for seed in (1, 2)]
    with WebServer(tmp_path) as server:
        urls = [f"{server.url}/{path}" for path in stored(states)]
        ptfile.merge(urls, "out/", [0.25, 0.75], dtype="bfloat16", max_shard_size=80)
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    shards = index["weight_map"]
    assert shards.keys() == states[0].keys()
    assert len(set(shards.values())) > 1
    expected = total(states, [0.25, 0.75], "0.weight").to(torch.bfloat16)
    assert torch.equal(load_file(f"out/{shards['0.weight']}")["0.weight"], expected)
