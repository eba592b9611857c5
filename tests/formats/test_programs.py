"""TorchScript, torch.export and torch.package."""

import json

import pytest
import torch
from torch.package import PackageExporter

import ptfile
from tests.oracle import Net, assert_same, bits
from tests.support import members, zipped

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
X = torch.randn(2, 3)


@pytest.mark.parametrize("compile_", [torch.jit.script, lambda net: torch.jit.trace(net, X)])
def test_torchscript_gives_exactly_its_state_dict(compile_):
    torch.jit.save(compile_(Net().eval()), "script.pt")
    expected = torch.jit.load("script.pt").state_dict()
    with ptfile.open("script.pt") as checkpoint:
        assert (checkpoint.format, checkpoint.tree.training) == ("torchscript", False)
        assert_same(checkpoint, expected)
    ptfile.convert("script.pt", "state.pt")
    assert_same(torch.load("state.pt"), expected)
    assert ptfile.scan("script.pt", allow="*").has_code
    with pytest.raises(ptfile.UnsupportedError, match="TorchScript"):
        ptfile.convert("script.pt", "kept.pt", objects="keep", format="zip")


def test_a_frozen_modules_weights_are_constants():
    net = torch.nn.Linear(3, 2).eval()
    torch.jit.save(torch.jit.freeze(torch.jit.script(net)), "frozen.pt")
    assert len(ptfile.open("frozen.pt")) == 0
    ptfile.convert("frozen.pt", "all.safetensors", all_tensors=True)
    found = ptfile.load("all.safetensors")
    assert list(found) == ["CONSTANTS.c0", "CONSTANTS.c1"]
    assert sorted(map(bits, found.values())) == sorted(map(bits, net.parameters()))


def test_an_export_names_its_weights_and_keeps_constants_and_inputs():
    net = Net().eval()
    net.body[0].weight = torch.nn.Parameter(torch.randn(3, 4).t())
    torch.export.save(torch.export.export(net, (X,)), "net.pt2")
    with ptfile.open("net.pt2") as checkpoint:
        assert checkpoint.format == "pt2"
        assert_same(checkpoint, torch.export.load("net.pt2").state_dict)
    everything = ptfile.open("net.pt2", all_tensors=True)
    assert bits(everything["constants.cached"]) == bits(net.cached)
    assert bits(everything["sample_inputs.args.0"]) == bits(X)
    assert bits(ptfile.load("net.pt2")["constants"]["scratch"]) == bits(net.scratch)
    assert ptfile.verify("net.pt2").ok
    ptfile.convert("net.pt2", "net.pt")
    assert list(torch.load("net.pt")) == list(checkpoint)


def test_an_earlier_export_embeds_a_whole_checkpoint():
    state = Net().state_dict()
    torch.save(state, "state.pt")
    with open("state.pt", "rb") as file:
        data = zipped({"m/archive_format": b"pt2", "m/data/weights/model.pt": file.read()})
    assert_same(ptfile.load(data), state)


def test_each_pickle_of_a_package_is_a_member(monkeypatch):
    monkeypatch.setattr(torch.package.package_exporter, "_gate_torchscript_serialization", False)
    net = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    with PackageExporter("package.pt") as package:
        package.extern("**")
        package.save_pickle("model", "model.pkl", net)
        package.save_pickle("model", "script.pkl", torch.jit.script(net))
        package.save_pickle("data", "inputs.pkl", {"x": X})
        package.save_text("docs", "readme.txt", "hello")
    with pytest.raises(ptfile.UsageError, match=r"inputs\.pkl"):
        ptfile.open("package.pt")
    for member in ("model/model.pkl", "script.pkl"):
        assert_same(ptfile.open("package.pt", member=member), net.state_dict())
    assert_same(ptfile.load("package.pt", member="inputs.pkl"), {"x": X})
    assert ptfile.verify("package.pt").ok


def test_a_script_whose_code_is_missing_is_not_guessed_at():
    torch.jit.save(torch.jit.script(torch.nn.Linear(1, 1)), "script.pt")
    with open("script.pt", "rb") as file:
        records = {
            name: data for name, data in members(file.read()).items() if "/code/" not in name
        }
    with pytest.raises(ptfile.CorruptError, match="code/"):
        ptfile.open(zipped(records))


def test_a_script_from_before_1_3_is_described_in_json():
    def tensor(key, dims, strides):
        return {
            "dims": dims,
            "offset": "0",
            "strides": strides,
            "dataType": "FLOAT",
            "data": {"key": key},
        }

    inner = {"name": "fc", "parameters": [{"isBuffer": False, "tensorId": "1", "name": "weight"}]}
    tensors = [tensor("tensors/0", ["1"], ["1"]), tensor("tensors/1", ["3", "2"], ["1", "3"])]
    model = json.dumps({"mainModule": {"submodules": [inner]}, "tensors": tensors})
    data = zipped(
        {
            "m/version": b"1",
            "m/model.json": model,
            "m/tensors/0": bytes(4),
            "m/tensors/1": X.numpy().tobytes(),
        }
    )
    assert_same(ptfile.open(data), {"fc.weight": X.t()})
    assert list(ptfile.open(data, all_tensors=True)) == ["fc.weight", "CONSTANTS.c0"]
