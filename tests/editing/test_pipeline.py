"""The one pipeline: options combine as they would one by one, and in every call alike."""

import json
import re
import sys
import textwrap
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import ptfile
from ptfile.editing import pipeline
from tests.oracle import assert_same
from tests.support import ROOT, quiet, written

FUSE = {"to": "m.layers.{n}.qk", "from": ["m.layers.{n}.q.weight", "m.layers.{n}.k.weight"]}
# In the order of the pipeline. Each can go with any of the others.
EDITS = {
    "exclude": "m.extra",
    "lora": "adapter",
    "drop_layers": "m.layers:1",
    "map": {"version": 1, "tensors": [FUSE | {"steps": [{"concat": 0}, {"slice": "1:"}]}]},
    "strip_prefix": "m.",
    "rename": "layers=blocks",
    "transpose": "*.0.*",
}


def make_model(seed, dtype):
    torch.manual_seed(seed)
    names = [f"m.layers.{n}.{kind}.weight" for n in range(3) for kind in "qk"]
    return {name: torch.randn(6, 4).to(dtype) for name in (*names, "m.norm", "m.extra")}


def write_adapter():
    factors = {}
    for n in range(3):
        factors[f"base_model.model.m.layers.{n}.q.lora_A.weight"] = torch.randn(2, 4) / 8
        factors[f"base_model.model.m.layers.{n}.q.lora_B.weight"] = torch.randn(6, 2) / 8
    Path("adapter").mkdir(exist_ok=True)
    save_file(factors, "adapter/adapter_model.safetensors")
    Path("adapter/adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 3}))


@given(
    st.sampled_from(["convert", "merge", "load"]),
    st.sets(st.sampled_from(list(EDITS))),
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    st.sampled_from([None, torch.bfloat16, torch.float16, torch.float32]),
    st.booleans(),
    st.sampled_from(["out.safetensors", "out.pt"]),
)
def test_options_together_equal_single_steps_in_float32_rounded_once(
    call, chosen, stored, dtype, spares_norm, target
):
    models = [make_model(seed, stored) for seed in range(2)]
    write_adapter()
    options = {keyword: value for keyword, value in EDITS.items() if keyword in chosen}
    wide = [{name: tensor.float() for name, tensor in model.items()} for model in models]
    steps = wide[1]
    if call == "merge":
        steps = {name: 0.3 * wide[0][name] + 0.9 * wide[1][name] for name in steps}
    for keyword, value in options.items():
        ptfile.convert(steps, "step.pt", force=True, **{keyword: value})
        steps = torch.load("step.pt")
    kept = "*norm" if dtype and spares_norm else None
    expected = {
        name: tensor.to(stored if kept and "norm" in name else dtype or stored)
        for name, tensor in steps.items()
    }

    options |= {"dtype": dtype, "keep_dtype": kept}
    torch.save(models[1], "last.pt")
    if call == "load":
        found = ptfile.load("last.pt", framework="torch", **options)
    else:
        if call == "merge":
            # A merge strips the prefix first, so these would need the stripped names.
            if "strip_prefix" in options:
                options["rename"] = ["^m[.]=", *filter(None, [options.get("rename")])]
                del options["strip_prefix"]
            ptfile.merge([models[0], "last.pt"], target, [0.3, 0.9], force=True, **options)
        else:
            ptfile.convert("last.pt", target, force=True, **options)
        found = torch.load(target) if target.endswith(".pt") else load_file(target)
    assert_same(dict(sorted(found.items())), dict(sorted(expected.items())))


def run_each_call(tree, **options):
    """Yield what each of the four calls makes of a tree. `options` makes their keywords anew."""
    ptfile.save(tree, "in.pt")
    keywords = lambda: {name: make() for name, make in options.items()}  # noqa: E731
    yield ptfile.load("in.pt", **keywords())
    ptfile.save(tree, "save.pt", **keywords())
    ptfile.convert("in.pt", "convert.pt", **keywords())
    ptfile.merge(["in.pt", "in.pt"], "merge.pt", **keywords())
    yield from map(ptfile.load, ["save.pt", "convert.pt", "merge.pt"])


def test_the_recipe_for_an_edit_gives_one_that_works_in_every_call(monkeypatch):
    recipe = (ROOT / "CONTRIBUTING.md").read_text("utf-8").partition("## Add an edit")[2]
    code, line = map(textwrap.dedent, re.findall(r"```py\n(.*?) *```", recipe, re.S)[:2])
    module = types.ModuleType("ptfile.editing.halve")
    exec(code, vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    *stages, cast = pipeline.PIPELINE
    monkeypatch.setattr(pipeline, "PIPELINE", (*stages, eval(line, vars(pipeline)), cast))
    tree = {"fc": {"weight": np.ones(2, "f4"), "bias": np.ones(2, "f4")}}
    for result in run_each_call(tree, dtype=lambda: "float16"):
        assert {k: (v.dtype, v[0]) for k, v in result["fc"].items()} == {
            "weight": ("f2", 1),
            "bias": ("f2", 0.5),
        }


def test_an_option_may_be_a_generator():
    tree = {"w": np.ones(2, "f4"), "norm": np.ones(2, "f4")}
    for result in run_each_call(tree, dtype=lambda: "half", keep_dtype=lambda: iter(["norm"])):
        assert (result["w"].dtype, result["norm"].dtype) == ("f2", "f4")


@pytest.mark.parametrize("target", ["out.pt", "out.safetensors"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (lambda w: {"state_dict": {"fc.w": w}, "step": 7}, {"key": "state_dict"}),
        (lambda w: {"module.fc.w": w}, {"strip_prefix": "module."}),
    ],
)
def test_each_source_of_a_merge_is_keyed_and_stripped_on_its_own(wrap, options, order, target):
    ptfile.save(wrap(np.ones(2)), "a.pt"), ptfile.save({"fc.w": np.zeros(2)}, "b.safetensors")
    ptfile.merge(["a.pt", "b.safetensors"][::order], target, **options)
    assert {name: w.tolist() for name, w in ptfile.load(target).items()} == {"fc.w": [0.5, 0.5]}
    with pytest.raises(ptfile.UsageError, match=r"no key|matches nothing"):
        ptfile.merge(["b.safetensors", "b.safetensors"], "other.pt", **options)


def test_closing_gaps_keeps_leading_zeros():
    ptfile.save({f"h.{n}.mlp.{m}": np.ones(1) for n in ("00", "03", "10") for m in (0, 2)}, "a.pt")
    assert list(ptfile.load("a.pt", reindex=True)) == [
        f"h.0{n}.mlp.{m}" for n in range(3) for m in range(2)
    ]


def test_a_rename_of_weights_leaves_the_trainer_able_to_resume():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward(), optimizer.step()
    tree = {"net": model.state_dict(), "opt": optimizer.state_dict(), "rng": torch.get_rng_state()}
    ptfile.convert(tree, "out.pt", rename=["^=module.", "^exp_avg$=momentum"])
    out = torch.load("out.pt")
    assert list(out) == ["net", "opt", "rng"]
    assert list(out["net"]) == ["module.weight", "module.bias"]
    assert list(out["opt"]["state"][0]) == ["step", "momentum", "exp_avg_sq"]
    mirrored = {"params": {"kernel": np.ones(1)}, "opt_state": {"mu": {"kernel": np.ones(1)}}}
    found = ptfile.load(written(mirrored), rename="kernel=w")
    assert list(ptfile.flatten(found)) == ["params.w", "opt_state.mu.w"]


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({"strip_prefix": "m."}, {"h.2.w": "h.1.w"}),
        ({"key": "m"}, {"h.2.w": "h.1.w"}),
        ({"drop_layers": "m.h:0"}, {"m.h.1.w": "m.h.0.w"}),
        ({"exclude": "m.h.1"}, {}),
    ],
    ids=str,
)
def test_the_note_of_a_dropped_tie_follows_the_names_or_is_reported(options, note):
    shared = np.ones(2)
    tree = {"m.h.0.w": np.zeros(2), "m.h.1.w": shared, "m.h.2.w": shared}
    ptfile.save(tree, "in.safetensors", tied="drop")
    report = ptfile.convert("in.safetensors", "out.safetensors", **options)
    assert ptfile.open("out.safetensors").metadata == {"format": "pt", **note}
    assert [c.name for c in report.changes if c.kind == "tie"] == ([] if note else ["m.h.2.w"])


def test_a_merge_densifies_each_source_and_tells_what_it_does_not_sum():
    ptfile.merge([{"w": torch.eye(2).to_sparse()}] * 2, "out.pt", [1, 2], densify=True)
    assert torch.equal(torch.load("out.pt")["w"], 3 * torch.eye(2))
    module = torch.nn.Linear(1, 1)
    module.extra = torch.ones(1)
    torch.save(module, "module.pt")
    with quiet():
        report = ptfile.merge(["module.pt"] * 2, "kept.pt", objects="keep")
    assert [change.name for change in report.changes if change.kind == "last"] == ["extra"]
    with pytest.raises(ptfile.UsageError, match="'extra' cannot be summed"):
        ptfile.merge(["module.pt"] * 2, "all.pt", objects="keep", all_tensors=True)


def test_load_refuses_an_edit_that_would_flatten_its_tree():
    write_adapter()
    factors = load_file("adapter/adapter_model.safetensors")
    save_file(factors | {"score.weight": torch.ones(2, 4)}, "adapter/adapter_model.safetensors")
    Path("adapter/adapter_config.json").write_text('{"r": 2, "modules_to_save": ["score"]}')
    torch.save({"net": make_model(0, torch.float32), "epoch": 3}, "in.pt")
    with quiet():
        assert "score.weight" in ptfile.load("in.pt", key="net", lora="adapter")
        with pytest.raises(ptfile.UsageError, match="needs one flat dict"):
            ptfile.load("in.pt", lora="adapter")
