"""Modules that pickle themselves in ways of their own are named as their state dicts are."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized

import ptfile

pytestmark = pytest.mark.filterwarnings("ignore")


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def scripted(module):
    torch.jit.save(module, buffer := io.BytesIO())
    return buffer.getvalue()


def layers():
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2)).eval()


def static():
    stages = [nn.Conv2d(2, 3, 1), nn.ReLU(), nn.Conv2d(3, 2, 1, bias=False), nn.Flatten()]
    model = nn.Sequential(quantization.QuantStub(), *stages, nn.Linear(8, 2)).eval()
    model = quantization.fuse_modules(model, [["1", "2"]])
    model.qconfig = quantization.get_default_qconfig()
    model = quantization.prepare(model)
    model(torch.randn(4, 2, 2, 2))
    return quantization.convert(model)


def dynamic(*stages):
    return quantization.quantize_dynamic(nn.Sequential(*stages))


def tensors_of(module):
    """A quantized layer's output scale is a float, of which `state_dict` makes a tensor."""
    buffers = dict(module.named_buffers())
    return {
        name: tensor
        for name, tensor in ptfile.flatten(dict(module.state_dict())).items()
        if name in buffers or not name.endswith((".scale", ".zero_point"))
    }


def assert_holds(source, wanted):
    with ptfile.open(source) as checkpoint:
        assert set(checkpoint) == set(wanted)
        for name, tensor in wanted.items():
            found = checkpoint[name].dequantize() if tensor.is_quantized else checkpoint[name]
            assert np.array_equal(
                found, tensor.dequantize() if tensor.is_quantized else tensor.data
            )


MODULES = {
    "compiled": lambda: torch.compile(layers(), backend="eager"),
    "compiled inside": lambda: nn.Sequential(torch.compile(layers(), backend="eager"), layers()),
    "fx": lambda: torch.fx.symbolic_trace(layers()),
    "fx inside": lambda: nn.ModuleDict({"body": torch.fx.symbolic_trace(layers())}),
    "dynamic": lambda: dynamic(nn.Linear(4, 3), nn.Linear(3, 2, bias=False)),
    "static": static,
    "conv1d": lambda: nn.Sequential(quantized.Conv1d(2, 3, 1)),
    "embedding": lambda: nn.Sequential(quantized.Embedding(5, 4)),
}


@pytest.mark.parametrize("kind", MODULES)
def test_a_module_lists_and_converts_as_its_state_dict(kind, tmp_path):
    module = MODULES[kind]()
    data = saved(module)
    assert_holds(data, tensors_of(module))
    ptfile.convert(data, tmp_path / "out.pt")
    assert set(torch.load(tmp_path / "out.pt")) == set(tensors_of(module))
    assert_holds(tmp_path / "out.pt", tensors_of(module))
    assert set(ptfile.flatten(ptfile.load(data))) == set(tensors_of(module))


def test_scripted_and_traced_quantized_modules_have_the_names_of_the_eager_one():
    module = static()
    assert_holds(scripted(torch.jit.script(module)), tensors_of(module))
    assert_holds(scripted(torch.jit.trace(module, torch.randn(1, 2, 2, 2))), tensors_of(module))


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.LSTMCell])
def test_a_quantized_recurrent_layer_has_the_names_of_its_saved_state_dict(layer):
    module = dynamic(layer(4, 3))
    with ptfile.open(saved(module)) as whole, ptfile.open(saved(module.state_dict())) as state:
        assert set(state) <= set(whole)
        assert sum(tensor.dtype == "qint8" for tensor in whole.values()) == 2


@pytest.mark.parametrize("kind", ["fx", "dynamic"])
def test_a_kept_module_computes_the_same(kind, tmp_path):
    module = MODULES[kind]()
    ptfile.convert(saved(module), tmp_path / "out.pt", objects="keep")
    sample = torch.randn(2, 4)
    assert torch.equal(torch.load(tmp_path / "out.pt", weights_only=False)(sample), module(sample))


@pytest.mark.parametrize("kind", ["compiled", "fx", "static", "dynamic", "embedding"])
def test_filters_reach_the_tensors_of_a_kept_module(kind, tmp_path):
    module = MODULES[kind]()
    names = list(tensors_of(module))
    name = "1.bias" if kind == "static" else names[-1]
    accept = "incomplete" if len(names) == 1 else None
    ptfile.convert(saved(module), tmp_path / "out.pt", objects="keep", exclude=name, accept=accept)
    with ptfile.open(tmp_path / "out.pt") as checkpoint:
        assert set(checkpoint) == set(names) - {name}


def reconstruct(meta):
    raise NotImplementedError


class Persistent(nn.Sequential):
    def __reduce__(self):
        return reconstruct, ({"type": "class", "module_src": "", "state": copy.copy(vars(self))},)


def test_a_module_that_is_pickled_as_stylegan_does_has_its_state_dict_names():
    module = Persistent(Persistent(nn.Linear(2, 2)), nn.BatchNorm1d(2))
    assert_holds(saved(module), tensors_of(module))
