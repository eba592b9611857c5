import numpy as np
import pytest
import torch

import ptfile
from tests.oracle import assert_same, random_tensor, saved
from tests.support import FORMATS, written

mx = pytest.importorskip("mlx.core")
DTYPES = [
    *("bool", "float16", "bfloat16", "float32", "float64", "complex64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
]


def test_every_dtype_of_mlx_goes_both_ways_bit_for_bit():
    tree = {name: random_tensor(name, 40, 50).T[1:] for name in DTYPES}
    tree |= {"scalar": torch.tensor(0.1, dtype=torch.float64), "empty": torch.ones(0, 2).bfloat16()}
    found = ptfile.load(saved(tree), framework="mlx")
    assert [found[n].dtype for n in DTYPES] == [getattr(mx, n, mx.bool_) for n in DTYPES]
    ptfile.save(found, "m.pt")
    assert_same(torch.load("m.pt"), tree)


@pytest.mark.parametrize("format", [*FORMATS, "msgpack"])
def test_lazy_and_strided_arrays_are_saved(format):
    w = (mx.arange(6).reshape(2, 3) * 0.5).T[::-1]
    found = ptfile.load(written({"layer": {"w": w}}, format))
    assert ptfile.flatten(found)["layer.w"].tolist() == w.tolist()


def test_mlx_reads_what_is_saved_and_ties_hold():
    w = mx.arange(6).astype(mx.bfloat16)
    ptfile.save({"a": w, "b": w}, "m.safetensors", tied="drop")
    read = mx.load("m.safetensors")
    assert list(read) == ["a"] and read["a"].dtype == mx.bfloat16 and mx.array_equal(read["a"], w)
    tied = torch.ones(2)
    found = ptfile.load(saved({"a": tied, "b": tied[:]}), framework="mlx", dtype=mx.bfloat16)
    assert found["a"] is found["b"] and ptfile.diff({"w": w}, {"w": w + 0}).ok


def test_what_mlx_lacks_is_exact_or_loud():
    with pytest.warns(ptfile.FileWarning, match="1 complex128 tensor became complex64"):
        assert ptfile.load(written({"z": np.array([2j])}), framework="mlx")["z"].tolist() == [2j]
    with pytest.raises(ptfile.UnsupportedError, match=r"'z'.*would narrow its complex128"):
        ptfile.load(written({"z": np.array([0.1j])}), framework="mlx")
    small = saved({"w": torch.ones(2).to(torch.float8_e4m3fn)})
    with pytest.raises(ptfile.UnsupportedError, match=r"'w'.*no float8_e4m3fn; dtype="):
        ptfile.load(small, framework="mlx")
    assert ptfile.load(small, framework="mlx", dtype="bfloat16")["w"].tolist() == [1, 1]
    with pytest.raises(ptfile.UnsupportedError, match="MLX refuses it"):
        ptfile.load(saved(torch.ones(0, 1 << 32)), framework="mlx")
