import sys

import jax
import numpy as np
import pytest
import torch
from hypothesis import given

import ptfile
from tests.oracle import Net, assert_same, assert_same_tree, saved, trees
from tests.support import put, written


@given(tree=trees())
def test_any_tree_comes_back_as_torch_tensors(tree):
    found = ptfile.load(saved(tree), framework="torch")
    assert_same_tree(found, tree)
    assert [t.stride() for t in ptfile.flatten(found).values() if t.numel()] == [
        t.stride() for t in ptfile.flatten(tree).values() if t.numel()
    ]


@pytest.mark.parametrize("mmap", [False, True])
def test_a_pickled_module_loads_into_a_new_one_with_its_ties(mmap):
    net, other, base = Net(), Net(), torch.arange(6.0)
    path = put(
        "m.pt",
        saved({"model": net, "views": [base, base[2:]], "dtype": torch.half, "np": np.ones(2)}),
    )
    tree = ptfile.load(path, framework="torch", mmap=mmap)
    other.load_state_dict(ptfile.flatten(tree["model"]))
    assert_same(other.state_dict(), net.state_dict())
    assert type(tree["model"].head.weight) is torch.nn.Parameter
    assert len({view.untyped_storage().data_ptr() for view in tree["views"]}) == 1
    assert (tree["dtype"], type(tree["np"])) == (torch.half, torch.Tensor)


def test_jax_gets_its_own_arrays():
    tree = {"b": torch.randn(2, 3).bfloat16().t(), "e": torch.randn(3).to(torch.float8_e4m3fn)}
    found = ptfile.load(saved(tree), framework="jax")
    assert all(isinstance(array, jax.Array) for array in found.values())
    assert_same(found, tree)


def test_jax_does_not_narrow_in_silence():
    wide = written({"w": np.array([2**40])})
    with pytest.raises(ptfile.UnsupportedError, match=r"'w'.*jax_enable_x64"):
        ptfile.load(wide, framework="jax")
    with pytest.warns(ptfile.FileWarning, match="32-bit"):
        assert ptfile.load(written({"w": np.array([7])}), framework="jax")["w"].tolist() == [7]
    jax.config.update("jax_enable_x64", True)
    try:
        assert ptfile.load(wide, framework="jax")["w"].tolist() == [2**40]
    finally:
        jax.config.update("jax_enable_x64", False)


def test_tied_weights_can_be_donated_in_jax():
    weight = np.ones(3, "f4")
    tree = ptfile.load(written({"a": weight, "b": weight[:]}), framework="jax")
    doubled = jax.jit(lambda t: {k: v * 2 for k, v in t.items()}, donate_argnums=0)(tree)
    assert doubled["b"].tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("package", "source", "options"),
    [
        ("torch", written(), {"framework": "torch"}),
        ("jax", written(), {"framework": "jax"}),
        ("mlx", written(), {"framework": "mlx"}),
        ("zstandard", b"\x28\xb5\x2f\xfd....", {}),
        ("fsspec", "memory://m.pt", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_missing_package_gives_its_install_line(package, source, options, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx.core" if package == "mlx" else package, None)
    with pytest.raises(ptfile.UsageError, match=rf"{package}.*pip install '?({package}|ptfile)"):
        ptfile.load(source, **options)
