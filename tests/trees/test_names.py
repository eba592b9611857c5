import argparse
import collections
import enum

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import ptfile
from tests.oracle import Net, assert_same, saved
from tests.support import Reduces

Pair = collections.namedtuple("Pair", "mean count")
Phase = enum.Enum("Phase", "TRAIN EVAL")


class EasyDict(dict):
    def __init__(self, **entries):
        super().__init__(**entries)
        vars(self).update(entries)


def follow(node, path):
    for step in path:
        try:
            node = node[step]
        except (TypeError, LookupError):
            node = getattr(node, step)
    return node


def one():
    return torch.ones(1)


@pytest.mark.parametrize(
    ("tree", "names"),
    [
        (one(), ["tensor"]),
        (
            {3: [one(), (None, one())], None: np.zeros(2), "n": np.float32(1)},
            ["3.0", "3.1.1", "None"],
        ),
        ({"args": argparse.Namespace(w=one()), "pair": Pair(one(), 1)}, ["args.w", "pair.0"]),
        ({"G": Reduces(EasyDict, ({"state": one()},))}, ["G.0.state"]),
        (
            Reduces(EasyDict, (one(),), (one(),), None, iter([("k", one())])),
            ["args_.0", "k", "state_.0"],
        ),
        (EasyDict(w=one()), ["w"]),
        (Reduces(Pair, (), {"class_": one(), "__x__": one()}), ["class_", "__x__"]),
        ({one(): {"step": one()}, Phase.EVAL: one()}, ["0.step", "1"]),
        (torch.ones(3).untyped_storage(), ["tensor"]),
    ],
)
def test_names_and_paths(tree, names):
    data = saved(tree)
    with ptfile.open(data) as checkpoint:
        assert list(checkpoint) == names
        for name, path in checkpoint.paths.items():
            assert follow(checkpoint.tree, path) is checkpoint[name]
    assert list(ptfile.flatten(ptfile.load(data))) == names


def test_a_tensor_has_a_name_for_each_path_and_cycles_are_cut():
    a, b = {"w": one()}, {"v": one()}
    a["b"], b["a"] = b, a
    assert list(ptfile.open(saved([a, b]))) == ["0.w", "0.b.v", "1.v", "1.a.w"]


@pytest.mark.parametrize("container", ["zip", "legacy"])
def test_a_module_gives_its_state_dict_and_the_rest_on_request(container):
    net = Net()
    net.head.bias.mask = torch.ones(4)
    data = saved({"model": net}, container)
    with ptfile.open(data, key="model") as checkpoint:
        assert_same(checkpoint, net.state_dict())
        assert checkpoint.paths["head.bias"] == ("_modules", "head", "_parameters", "bias")
        assert checkpoint.tree.head.bias.attributes["mask"].shape == (4,)
    with ptfile.open(data, key="model", all_tensors=True) as checkpoint:
        assert set(checkpoint) - set(net.state_dict()) == {"cached", "scratch", "head.bias.mask"}
        for name, path in checkpoint.paths.items():
            assert follow(checkpoint.tree, path) is checkpoint[name]
    assert_same(ptfile.flatten(ptfile.load(data)["model"]), net.state_dict())


def test_a_tensor_that_is_a_key_stays_a_tensor_with_its_data():
    weight = torch.nn.Parameter(torch.arange(3.0))
    found = ptfile.load(saved({"state": {weight: 1}, "params": [weight]}))
    (key,) = found["state"]
    assert isinstance(key, ptfile.Tensor)
    assert key.numpy().tolist() == found["params"][0].tolist() == [0, 1, 2]


def test_a_key_may_hold_dots_be_a_prefix_or_be_a_tuple():
    data = saved(
        {
            "a.b": {"c": {"w": one()}},
            "flat": {"enc.x": one(), "enc.y": one(), "z": one()},
            7: [one()],
        }
    )
    assert list(ptfile.open(data, key="a.b.c")) == ["w"]
    assert list(ptfile.open(data, key="flat.enc")) == ["x", "y"]
    assert list(ptfile.open(data, key=(7, 0))) == list(ptfile.open(data, key="7.0")) == ["tensor"]


def test_a_wrong_name_or_key_suggests_the_nearest():
    data = saved({"state_dict": {"fc.weight": one(), "bias": one()}})
    with pytest.raises(KeyError, match=r"nearest: 'state_dict\.fc\.weight'"):
        ptfile.open(data)["state_dict.fc.wieght"]
    with pytest.raises(ptfile.UsageError, match="nearest: 'state_dict'"):
        ptfile.load(data, key="statedict")
    assert ptfile.open(data).get("absent") is None


def test_plain_gives_the_data_of_objects():
    settings = {"lr": 0.001, "model": {"widths": [4, 8], "name": None}}
    args = argparse.Namespace(
        pair=Pair(0.5, 2), phase=Phase.EVAL, loss=np.float32(2), act=torch.relu_
    )
    args.me, args.device, args.tags = args, torch.device("cuda:1"), {"b", "a"}
    found = ptfile.plain(ptfile.load(saved({"cfg": OmegaConf.create(settings), "args": args})))
    assert found["cfg"] == settings
    assert found["args"].pop("act").endswith(".relu_")
    assert found["args"] == {
        "pair": [0.5, 2],
        "phase": 2,
        "loss": 2.0,
        "me": None,
        "device": "cuda:1",
        "tags": ["a", "b"],
    }
