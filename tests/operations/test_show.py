"""`show`: outlines, values and the corner of a tensor."""

import argparse

import torch

import ptfile
from tests.oracle import saved


def test_show_folds_like_layers_and_stops_at_its_depth():
    state = {f"layers.{i}.{name}": torch.zeros(2 + (i == 11)) for i in range(12) for name in "ab"}
    data = saved({"sd": state, "step": torch.tensor(5), "name": "a\x1b"})
    assert str(ptfile.show(data)).splitlines() == [
        "25 tensors, 208 B",
        "├─ sd: 24 tensors, 200 B",
        "│  └─ layers: 24 tensors, 200 B",
        "│     ├─ 0..10 (11 x): 2 tensors, 16 B",
        "│     └─ 11: 2 tensors, 24 B",
        "├─ step: int64[] = 5",
        "└─ name: 'a\\x1b'",
    ]


def test_show_gives_a_subtree_as_json_and_a_tensors_corner():
    args = argparse.Namespace(lr=float("inf"), sizes=(1, 2), init=torch.zeros(3))
    data = saved({"args": args, "w": torch.arange(100.0).reshape(10, 10).bfloat16()})
    assert ptfile.show(data, "args").value == {
        "lr": "Infinity",
        "sizes": [1, 2],
        "init": {"dtype": "float32", "shape": [3]},
    }
    assert ptfile.show(data, "args.sizes").text == "(1, 2)"
    assert ptfile.show(data, "w").value["corner"][3] == [30, 31, 32, 33, 34]
