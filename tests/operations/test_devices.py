"""There is no GPU here: `meta`, the CPU and a subclass that claims to be on one stand in for it."""

import sys
from typing import ClassVar

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import ptfile
from ptfile.operations.load import devices
from tests.oracle import (
    DENSE,
    Net,
    assert_same,
    assert_same_tree,
    bits,
    random_tensor,
    saved,
    trees,
)
from tests.support import flipped, members, python, quiet, written, zipped


@pytest.fixture
def cpu_as_a_device(monkeypatch):
    monkeypatch.setattr(devices, "HOST", "")


def places(tree):
    firsts = {}
    return {
        name: (
            (t.dtype, t.shape, t.stride(), t.storage_offset(), type(t), t.requires_grad),
            firsts.setdefault(t.untyped_storage()._cdata, name),
        )
        for name, t in ptfile.flatten(tree).items()
        if t.numel()
    }


@settings(max_examples=30)
@given(tree=trees())
def test_any_tree_reaches_a_device_with_its_sharing_and_strides(tree, cpu_as_a_device):
    found = ptfile.load(saved(tree), framework="torch", device="cpu")
    assert_same_tree(found, tree)
    meta = ptfile.load(saved(tree), framework="torch", device=torch.device("meta"))
    assert places(found) == places(meta) == places(tree)
    assert all(tensor.is_meta for tensor in ptfile.flatten(meta).values())


def test_the_cpu_is_the_default():
    tree = Net().state_dict()
    found = ptfile.load(saved(tree), framework="torch", device="cpu")
    assert_same(found, tree)
    assert places(found) == places(tree)


def test_blocks_and_edits_arrive_in_inference_mode(cpu_as_a_device):
    w, flat = torch.randn(1500, 900), torch.randn(1 << 20)
    tree = {"w": w, "tied": w[:], "plain": w, "part": flat[5000:5100], "conj": (w[0] * 1j).conj()}
    options = {"transpose": ["w", "tied"], "dtype": "bfloat16", "keep_dtype": "p*", "threads": 2}
    with torch.inference_mode():
        found = ptfile.load(saved(tree), framework="torch", device="cpu", **options)
    assert_same(found, tree | dict.fromkeys(["w", "tied"], w.T.bfloat16()))
    assert found["w"].untyped_storage()._cdata == found["tied"].untyped_storage()._cdata
    assert found["part"].untyped_storage().nbytes() < 1000


def test_big_endian_views_still_share(cpu_as_a_device):
    values = np.arange(6, dtype="f4")
    swapped = values.byteswap()
    files = members(written({"a": swapped, "b": swapped[2::2]})) | {"archive/byteorder": b"big"}
    found = ptfile.load(zipped(files), framework="torch", device="cpu")
    assert_same(found, {"a": values, "b": values[2::2]})
    assert found["b"].data_ptr() == found["a"].data_ptr() + 8


def test_modules_and_compound_tensors_arrive(cpu_as_a_device):
    with quiet():
        quantized = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
        source = saved({"net": Net(), "sparse": torch.eye(2).to_sparse(), "quantized": quantized})
        found = ptfile.load(source, framework="torch", device="cpu")
        meta = ptfile.load(source, framework="torch", device="meta", exclude="quantized")
    assert found["sparse"].to_dense().equal(torch.eye(2)) and found["quantized"].equal(quantized)
    assert meta["sparse"].is_meta and meta["sparse"].is_sparse
    assert meta["net"].head.weight is meta["net"].embed.weight and meta["net"].cached.is_meta


def test_damage_is_named_on_the_way_to_a_device():
    data = written({"good": np.ones(4, "f4"), "bad": np.full(4, 7, "f4")})
    data = flipped(data, data.index(np.full(4, 7, "f4").tobytes()))
    with pytest.raises(ptfile.ChecksumError, match="tensor 'bad'"):
        ptfile.load(data, framework="torch", device="meta")


@pytest.mark.parametrize(
    ("framework", "device", "message"),
    [
        ("torch", "gpu", "torch cannot use the device 'gpu'"),
        ("torch", "cuda:99", "torch cannot use the device 'cuda:99'"),
        ("numpy", "cpu", 'device is for framework="torch"'),
        ("jax", "cpu", "jax.default_device"),
    ],
)
def test_a_device_is_checked_before_the_source_is_opened(framework, device, message):
    with pytest.raises(ptfile.UsageError, match=message):
        ptfile.load("missing.pt", framework=framework, device=device)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_host_does_not_hold_the_model():
    ptfile.save({"w": np.zeros((5000, 5000), "f4")}, "m.pt")
    code = """
import ptfile, torch
peak = lambda: next(int(x.split()[1]) for x in open("/proc/self/status") if "VmHWM" in x)
before = peak()
for options in ({}, {"dtype": "float64", "transpose": "w"}):
    assert ptfile.load("m.pt", framework="torch", device="meta", **options)["w"].is_meta
print(peak() - before)"""
    assert int(python(code)) < 40_000


class OnDevice(torch.Tensor):
    """As on a GPU, `cpu()` is the only way to its values, and copies them."""

    fetched: ClassVar = []
    device = torch.device("cuda:0")

    def cpu(self):
        self.fetched.append(self.nbytes)
        return self.as_subclass(torch.Tensor).clone()

    def numpy(self):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")


def moved(tree):
    OnDevice.fetched.clear()
    return {name: tensor.as_subclass(OnDevice) for name, tensor in tree.items()}


def test_a_device_is_saved_block_by_block_with_its_ties():
    w = torch.randn(2000, 1000)
    tree = {"w": w, "tied": w.detach(), "view": w.T[3:], "column": torch.randn(900, 900)[:, 5]}
    data = written(moved(tree))
    assert max(OnDevice.fetched) <= 2 << 20 and sum(OnDevice.fetched) < w.nbytes + 10_000
    assert data == written(tree)
    flat = written(moved(tree), "safetensors", tied="drop", dtype="bfloat16")
    assert max(OnDevice.fetched) <= 2 << 20
    assert flat == written(tree, "safetensors", tied="drop", dtype="bfloat16")


def test_a_devices_views_can_keep_their_layout():
    tree, layout = {"part": torch.randn(6, 5).T[1:3]}, ptfile.Layout(views="keep")
    assert written(moved(tree), layout=layout) == written(tree, layout=layout)


def test_every_dtype_and_view_is_fetched_exactly():
    tree = {name: random_tensor(name, 3, 4).T[1:] for name in DENSE}
    z = torch.randn(3, dtype=torch.complex64)
    tree |= {"z": z, "conj": z.conj(), "scalar": z.real[1], "empty": torch.ones(0, 2)}
    found = ptfile.load(written(moved(tree)))
    assert [bits(value) for value in found.values()] == [bits(value) for value in tree.values()]
