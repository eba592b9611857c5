"""`Tensor.torch()`, `Tensor.numpy(dtype)`, and subclasses of `str` in `save`."""

import enum
import io

import numpy as np
import pytest
import torch

import ptfile
from ptfile import lazy
from tests.oracle import DENSE, bits, random_tensor, saved
from tests.support import CountingFile, flipped, quiet, written

FLOATS = [name for name in DENSE if "float" in name]


def stored(tensor):
    return ptfile.open(saved({"t": tensor})).tree["t"]


@pytest.mark.parametrize("dtype", [*DENSE, "float4_e2m1fn_x2"])
def test_a_view_of_any_dtype_becomes_a_torch_tensor_of_its_own(dtype):
    expected = random_tensor(dtype, 4, 5).T[1:]
    tensor = stored(expected)
    found = tensor.torch()
    assert bits(found) == bits(expected) and found.is_contiguous()
    assert found.data_ptr() != tensor.torch().data_ptr()


def test_every_kind_becomes_that_kind_in_torch():
    w, rows = torch.arange(8.0).reshape(2, 4), [torch.ones(2, 3), torch.zeros(1, 3)]
    with quiet():
        for sparse in (w.to_sparse(), w.to_sparse_csc(), w.to_sparse_bsr((1, 2))):
            found = stored(sparse).torch()
            assert found.layout == sparse.layout and found.to_dense().equal(w)
        for quantized in (
            torch.quantize_per_tensor(w, 0.5, 1, torch.quint4x2),
            torch.quantize_per_channel(w, torch.ones(2), torch.arange(2), 0, torch.qint8),
        ):
            found = stored(quantized).torch()
            assert found.dtype == quantized.dtype and found.dequantize().equal(w)
        for layout in (torch.strided, torch.jagged):
            found = stored(torch.nested.nested_tensor(rows, layout=layout)).torch()
            assert found.layout == layout and all(map(torch.equal, found.unbind(), rows))
    assert stored(w.to("meta")).torch().is_meta
    parameter = stored(torch.nn.Parameter(w)).torch()
    assert type(parameter) is torch.nn.Parameter and parameter.requires_grad
    assert lazy.concat([stored(w), w._neg_view()]).torch().equal(torch.cat([w, -w]))
    assert ptfile.load(saved(w.to_sparse())).torch().to_dense().equal(w)


@pytest.mark.parametrize("new", FLOATS)
@pytest.mark.parametrize("old", ["float64", "float32", "bfloat16", "int32"])
def test_numpy_rounds_as_torch_does(old, new):
    values = (torch.rand(50, 60, dtype=torch.float64) * 200 + 1).to(getattr(torch, old)).T
    assert bits(stored(values).numpy(new)) == bits(values.to(getattr(torch, new)))


def test_numpy_casts_across_blocks_so_that_a_mean_is_right():
    values = (torch.rand(1500, 1000) + 1).bfloat16().T
    tensor = stored(values)
    for dtype in ("f4", np.float32, np.dtype("float32"), torch.float32):
        assert bits(tensor.numpy(dtype)) == bits(values.float())
    assert abs(tensor.numpy(float).mean() - 1.5) < 0.01 < abs(tensor.numpy().mean() - 1.5)


def test_numpy_reads_only_its_own_bytes_unless_it_checks_the_record():
    flat = torch.ones(1 << 20)
    file = CountingFile(data := saved({"flat": flat, "view": flat[:9]}))
    checkpoint = ptfile.open(file, verify=False)
    assert checkpoint["view"].numpy("f2").sum() == 9
    assert lazy.slice(checkpoint["flat"], np.s_[:5]).numpy("f2").sum() == 5
    assert file.count < 300_000
    with pytest.raises(ptfile.ChecksumError, match="'flat'"):
        ptfile.open(flipped(data, len(data) // 2))["flat"].numpy("f8")


def test_numpy_loses_nothing_in_silence():
    with pytest.warns(ptfile.FileWarning, match="too large for float16"):
        assert stored(torch.tensor(1e6)).numpy("float16") == np.inf
    with pytest.warns(ptfile.FileWarning, match="too large for complex64"):
        assert stored(torch.tensor([1e60j, 2], dtype=torch.complex128)).numpy("c8")[1] == 2
    with quiet():
        quantized = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
    for tensor, dtype, message in [
        (torch.tensor([300]), "uint8", "holds 300"),
        (torch.tensor([1j]), "float32", "imaginary"),
        (quantized, "float32", "dequantize"),
        (torch.eye(2).to_sparse(), "float16", "to_dense"),
        (torch.ones(2, device="meta"), "float16", "meta device"),
        (torch.ones(1).expand(1 << 40), "float16", "view_bytes"),
        (torch.ones(2), "floaty", "not a plain dtype"),
    ]:
        with pytest.raises(ptfile.Error, match=message):
            stored(tensor).numpy(dtype)


class Label(str):
    def __repr__(self):
        return "a label"


class Stage(str, enum.Enum):  # noqa: UP042
    FIT = "fit"


@pytest.mark.parametrize("objects", ["error", "plain"])
@pytest.mark.parametrize("format", ["zip", "legacy", "pickle", "msgpack"])
def test_a_subclass_of_str_is_written_as_text(format, objects):
    noted = Label("noted")
    noted.line = 3
    texts = {"torch": torch.__version__, Label("key"): noted, "stage": Stage.FIT}
    data = written({Label("w"): np.ones(2), "texts": texts}, format, objects=objects)
    found = torch.load(io.BytesIO(data)) if format in ("zip", "legacy") else ptfile.load(data)
    assert list(found) == ["w", "texts"]
    assert found["texts"] == {"torch": str(torch.__version__), "key": "noted", "stage": "fit"}
    assert {type(text) for text in (*found, *found["texts"], *found["texts"].values())} == {str}


def test_text_in_names_and_metadata():
    data = written({Label("w"): np.ones(2)}, "safetensors", metadata={"torch": torch.__version__})
    checkpoint = ptfile.open(data)
    assert (list(checkpoint), checkpoint.metadata["torch"]) == (["w"], torch.__version__)


def test_kept_objects_keep_their_class():
    with quiet():
        data = written({"stage": Stage.FIT, "torch": torch.__version__}, objects="keep")
    found = torch.load(io.BytesIO(data), weights_only=False)
    assert found["stage"] is Stage.FIT and type(found["torch"]) is type(torch.__version__)
