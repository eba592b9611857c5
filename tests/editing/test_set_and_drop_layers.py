"""`set` and `drop_layers`."""

import dataclasses
from argparse import Namespace
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from omegaconf import OmegaConf
from torch import nn

import ptfile
from ptfile.cli.group import cli

pytestmark = pytest.mark.filterwarnings("ignore:.*no safer to load")


def edited(tree, **options):
    torch.save(tree, "in.pt")
    report = ptfile.convert("in.pt", "out.pt", force=True, **options)
    return torch.load("out.pt", weights_only=False), report


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


def stack(count=4):
    block = lambda: nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.BatchNorm1d(2))  # noqa: E731
    return nn.ModuleDict({"layers": nn.ModuleList(block() for _ in range(count))})


def adam(model):
    return torch.optim.Adam([{"params": [weight]} for weight in model.parameters()], lr=0.1)


@pytest.mark.parametrize("objects", ["plain", "keep"])
def test_an_optimizer_resumes_with_the_values_that_were_set(objects):
    model = nn.Linear(2, 2)
    optimizer = adam(model)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    rules = ["opt.param_groups.*.lr=1e-4", "opt.param_groups.1.betas=[0.5, 0.6]", "epoch=0"]
    out, report = edited({"opt": optimizer.state_dict(), "epoch": 7}, set=rules, objects=objects)
    resumed = adam(model)
    resumed.load_state_dict(out["opt"])
    resumed.step()
    groups = [(group["lr"], group["betas"]) for group in resumed.param_groups]
    assert groups == [(1e-4, (0.9, 0.999)), (1e-4, (0.5, 0.6))]
    assert resumed.state[model.bias]["step"] == 2
    changes = [(c.name, c.detail) for c in report.changes if c.kind == "set"]
    assert (len(changes), changes[-1]) == (4, ("epoch", "7 became 0"))


def test_a_path_leads_through_every_kind_of_container():
    args = Namespace(data=Path("/old"), name="a")
    tree = ({"a.b": {3: [(1, 2)]}, "x[0]": 1}, args, nn.Sequential(nn.Dropout(0.5)))
    rules = ["0.a.b.3.0.*=null", "0.x[0]=2", "1.data=/new=1", ("1.name", "5"), "*.p=0.25"]
    out, _ = edited(tree, set=rules, objects="keep")
    assert out[:2] == (
        {"a.b": {3: [(None, None)]}, "x[0]": 2},
        Namespace(data=Path("/new=1"), name="5"),
    )
    assert out[2][0].p == 0.25
    assert edited((1, torch.ones(1)), set="0=2")[0][0] == 2


def test_a_tuple_that_many_share_changes_only_where_it_is_named():
    tree = {"groups": [{"betas": betas} for betas in [(1, 2)] * 100]}
    out, _ = edited(tree, set=["*.betas.0=3", "groups.99.betas.1=4"])
    assert [group["betas"] for group in out["groups"]] == [(3, 2)] * 99 + [(3, 4)]


class AttributeDict(dict):
    pass


def test_an_entry_that_is_pickled_as_item_and_attribute_changes_as_both():
    config = AttributeDict(name="old")
    config.name = config["name"]
    out, _ = edited({"config": config}, set="config.name=new", objects="keep")
    assert (out["config"].name, out["config"]["name"]) == ("new", "new")


@dataclasses.dataclass
class Typed:
    lr: float = 0.1
    root: Path = Path("/old")
    sizes: list[int] = dataclasses.field(default_factory=lambda: [1, 2])


def test_omegaconf_takes_its_edited_nodes_as_its_own():
    free = OmegaConf.create({"a": {"b": 1}, "c": "${a.b}", "d": [1], "e": None, "t": (1, 2)})
    tree = {"free": free, "typed": OmegaConf.structured(Typed)}
    rules = ["free.a.b=2", 'free.d=[{"x": "${a.b}"}, 3]', 'free.e={"k": 1}', "free.t=[3, 4]"]
    rules += ["free.t.0=5", "typed.lr=1", "typed.root=/new", "typed.sizes=[3, 4]"]
    out, _ = edited(tree, set=rules, objects="keep")
    assert (out["free"].c, out["free"].d[0].x, out["free"].e.k) == (2, 2, 1)
    assert (type(out["free"].t), list(out["free"].t)) == (type(free.t), [5, 4])
    assert out["free"].d[0]._get_full_key("x") == "d[0].x"
    assert OmegaConf.to_object(out["typed"]) == Typed(1.0, Path("/new"), [3, 4])
    assert edited(tree, set=rules)[0]["free"]["e"] == {"k": 1}
    with pytest.raises(ptfile.UsageError, match="FloatNode takes no str"):
        edited(tree, set="typed.lr=fast")


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("epoc=1", "matches nothing; the nearest: 'epoch'"),
        ("model=1", "only tensors"),
        ("*.w=1", "only tensors.*'model.w'"),
        ("epoch", "takes PATH=VALUE"),
        ([("epoch",)], "or a pair"),
    ],
)
def test_set_adds_no_key_and_replaces_no_weights(rule, message):
    with pytest.raises(ptfile.UsageError, match=message):
        edited({"epoch": 1, "model": {"w": torch.ones(1)}}, set=rule)
    assert not Path("out.pt").exists()


def test_a_glob_sets_the_outermost_match_without_tensors():
    with pytest.warns(ptfile.FileWarning, match="also matches tensors, which stay: 'm.w'"):
        out, _ = edited({"a": {"b": 1}, "m": {"w": torch.ones(1), "n": 1}}, set="*=0")
    assert out == {"a": 0, "m": {"w": torch.ones(1), "n": 0}}


def test_a_python_constant_that_would_be_text_is_pointed_out():
    with pytest.warns(ptfile.FileWarning, match="the text 'False'"):
        edited({"amp": True}, set="amp=False")


def test_what_the_caller_gave_is_not_edited():
    pair = namedtuple("Pair", "a b")(1, 2)
    tree = {"args": Namespace(lr=1), "x": 0, "pair": pair, "layers": [torch.ones(1)] * 2}
    value = {"k": [1]}
    rules = [("args.lr", 2), ("x", value), ("x.k.0", 5), ("pair.0", 3)]
    ptfile.convert(tree, "out.pt", set=rules, drop_layers="layers:0", objects="keep")
    assert (tree["args"].lr, tree["x"], len(tree["layers"]), value) == (1, 0, 2, {"k": [1]})
    with ptfile.open("out.pt") as checkpoint:
        ptfile.convert(checkpoint, "again.pt", set="x.k=7", objects="keep")
        assert (checkpoint.tree["x"], checkpoint.tree["pair"]) == ({"k": [5]}, (3, 2))


@pytest.mark.parametrize(
    "rules", [["m.layers:1-2"], ["m.layers:1", "m.layers:2"], {"m.layers": [2, 1]}]
)
def test_dropping_layers_gives_the_state_dict_of_the_model_without_them(rules):
    model = stack(12)
    state = model.state_dict()
    state["layers.1._extra_state"], state["layers.3._extra_state"] = "goes", {"stays": 1}
    out, report = edited({"m": state}, drop_layers=rules)
    del model["layers"][1:3]
    assert out["m"].pop("layers.1._extra_state") == {"stays": 1}
    assert_same(out["m"], model.state_dict())
    assert out["m"]._metadata == model.state_dict()._metadata
    assert {t.name: t.source_name for t in report.tensors}[
        "m.layers.9.2.bias"
    ] == "m.layers.11.2.bias"
    assert {name.split(".")[2] for name in report.excluded} == {"1", "2"}


def test_rules_for_a_list_and_for_one_within_it_both_use_the_numbers_of_the_source():
    model = stack()
    out, _ = edited(model.state_dict(), drop_layers=["layers:0", "layers.2:1"])
    del model["layers"][2][1], model["layers"][0]
    assert_same(out, model.state_dict())


@pytest.mark.parametrize("rule", [":2-3", "2,3"])
def test_a_top_level_sequential_keeps_the_gaps_of_its_layers_without_tensors(rule):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))
    ptfile.convert(dict(model.state_dict()), "out.safetensors", drop_layers=rule)
    del model[2:4]
    assert_same(
        dict(sorted(ptfile.load("out.safetensors", framework="torch").items())),
        dict(sorted(model.state_dict().items())),
    )


@pytest.mark.parametrize("objects", ["plain", "keep"])
def test_lists_tuples_and_numbered_dicts_close_up(objects):
    a, b, c = torch.arange(3.0)
    tree = {"l": [a, b, c], "t": ((a, b, c),), "d": {0: a, 1: b, 2: c}, "z": {"09": a, "10": b}}
    out, _ = edited(tree, drop_layers=["l:1", "t.0:0", "d:1", "z:9"], objects=objects)
    assert out == {"l": [a, c], "t": ((b, c),), "d": {0: a, 1: c}, "z": {"09": b}}


def test_a_kept_module_runs_without_the_layers():
    model = stack().eval()
    model["scales"] = nn.ParameterList(list(torch.rand(3, 1)))
    model["alias"] = model["layers"]
    out, report = edited(model, drop_layers=["layers:1", "alias:1", "scales:0"], objects="keep")
    del model["layers"][1]
    x = torch.rand(3, 2)
    assert torch.equal(nn.Sequential(*out["layers"])(x), nn.Sequential(*model["layers"])(x))
    assert list(out["scales"]) == list(model["scales"])[1:]
    _, report = edited(model, drop_layers="layers:0", objects="keep")
    assert {t.name: t.source_name for t in report.tensors}["alias.0.0.bias"] == "alias.1.0.bias"
    assert "alias.0.0.bias" in report.excluded


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("layers:3-4", "has layers 0-3, not 3-4"),
        ("layers:0-99999999999999", "has layers 0-3"),
        ("layer:1", "no numbered list of layers; the source has 'layers:0-3'"),
        ("layers.0.0:1", "no numbered list"),
        ("layers:2-1", "takes PATH:NUMBERS"),
        ("layers", "takes PATH:NUMBERS"),
    ],
)
def test_layers_that_are_not_there_are_an_error_that_says_what_is(rule, message):
    with pytest.raises(ptfile.UsageError, match=message):
        edited(stack().state_dict(), drop_layers=rule)


@pytest.mark.parametrize("objects", ["plain", "keep"])
def test_settings_in_the_checkpoint_follow_the_layers_and_an_optimizer_is_refused(objects):
    model = stack()
    hp = OmegaConf.create({"n_layer": 4, "heads": 4, "layer_types": list("abcd")})
    tree = {"m": model.state_dict(), "opt": adam(model).state_dict(), "hp": hp}
    with pytest.raises(ptfile.UnsupportedError, match=r'optimizer.*exclude="opt"'):
        edited(tree, drop_layers="m.layers:1", objects=objects)
    for given in ({}, {"hp.n_layer": 3}):
        options = {"drop_layers": "m.layers:1", "exclude": "opt", "set": given, "objects": objects}
        out, report = edited(tree, **options)
        assert out["hp"] == {"n_layer": 3, "heads": 4, "layer_types": list("acd")}
        assert [c.name for c in report.changes if c.kind == "set"] == [
            "hp.n_layer",
            "hp.layer_types",
        ]


def test_a_count_that_is_also_of_an_averaged_copy_needs_both_shortened():
    state = stack().state_dict()
    tree = {"model": state, "ema": state.copy(), "args": Namespace(depth=4)}
    with pytest.raises(ptfile.UnsupportedError, match="counts both"):
        edited(tree, drop_layers="model.layers:0")
    assert edited(tree, drop_layers=["model.layers:0", "ema.layers:0"])[0]["args"] == {"depth": 3}


def test_a_model_without_any_layer_loads_and_set_points_to_the_config():
    from transformers import GPT2Config, GPT2LMHeadModel

    GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=16)).save_pretrained("a")
    ptfile.convert("a", "b/", drop_layers="transformer.h:0-1")
    assert not any(GPT2LMHeadModel.from_pretrained("b", output_loading_info=True)[1].values())
    result = CliRunner().invoke(cli, ["convert", "a", "c/", "--set", "use_cache=false"])
    assert result.exit_code == 2 and "config.json is set with --config" in result.output
