"""What belongs to an exported graph is told from the weights, however small those are."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

import ptfile
from ptfile.models.graph_constants import find_graph_constants
from tests.support import quiet


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act, self.out = nn.Linear(6, 6), nn.PReLU(), nn.Linear(6, 1)
        self.norm = nn.GroupNorm(2, 6, affine=False)
        self.logit_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        x = nn.functional.gelu(self.act(self.norm(self.fc(x))), approximate="tanh") / 7**0.5
        return self.out(x.reshape(-1, 2, 3).flip(1).flatten(1)) * self.logit_scale


def export(is_trained):
    torch.manual_seed(0)
    model = Scorer().eval()
    for parameter in model.parameters() if is_trained else ():
        parameter.data += torch.randn_like(parameter)
    with quiet():
        torch.onnx.export(model, torch.ones(2, 6), "b.onnx", dynamo=False)
    return model.state_dict()


@pytest.mark.parametrize("is_trained", [True, False])
def test_all_but_the_parameters_of_an_export_are_constants(is_trained):
    state = export(is_trained)
    weights = {tensor.name for tensor in onnx.load("b.onnx").graph.initializer}
    with ptfile.open("b.onnx") as exported:
        assert len(weights) == len(state) < len(exported) - 10
        assert find_graph_constants(exported) == set(exported) - weights


def test_constants_do_not_count_against_match_and_a_small_weight_does():
    state = export(is_trained=True) | {"steps": torch.tensor([1])}
    report = ptfile.match(state, "b.onnx", write="map.json")
    assert report.ok and report.constants and report.unused == ("steps",)
    assert len(ptfile.convert(state, "out.pt", map="map.json").tensors) == len(state) - 1
    for name in ("logit_scale", "act.weight", "out.bias"):
        rest = {other: tensor for other, tensor in state.items() if other != name}
        assert len(ptfile.match(rest, "b.onnx").unexplained) == 1


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("in_nodes", [True, False])
def test_where_both_are_stored_alike_only_round_numbers_are_constants(in_nodes, dtype):
    constants = {
        "a": 1e-5,
        "b": 32**-0.5,
        "c": [1, 1, 2, 2],
        "d": np.triu(np.full((9, 9), -np.inf)),
    }
    weights = {"e": 14.3719, "f": np.random.default_rng(0).normal(size=20), "fc.gain": 1}
    tensors = [
        numpy_helper.from_array(np.array(v, dtype), k) for k, v in (constants | weights).items()
    ]
    nodes = [helper.make_node("Mul", ["x", t.name], [f"y{t.name}"]) for t in tensors]
    nodes += [helper.make_node("Constant", [], [t.name], value=t) for t in tensors if in_nodes]
    graph = helper.make_graph(nodes, "g", [], [], [] if in_nodes else tensors)
    onnx.save(helper.make_model(graph), "b.onnx")
    with ptfile.open("b.onnx") as exported:
        assert find_graph_constants(exported) == set(constants)
        assert find_graph_constants(exported, ["model.a"]) == set(constants) - {"a"}
