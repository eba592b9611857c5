import numpy as np
import pytest
import torch

import ptfile
from ptfile.tensors import streaming
from tests.oracle import assert_same, bits, random_tensor, saved
from tests.support import FIXTURES, members, zipped

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:torch", "ignore:.*(beta|prototype|deprecated|invariant)"
)


def sparse_tensors():
    torch.manual_seed(0)
    matrix, at = torch.randn(4, 6).relu(), torch.tensor([[2, 0, 2, 2, 1], [1, 3, 1, 1, 0]])
    batch = torch.stack([matrix, matrix.flip(0, 1)])
    return {
        "coo": matrix.to_sparse(),
        "repeats": torch.sparse_coo_tensor(at, torch.randn(5), (3, 4)),
        "hybrid": torch.sparse_coo_tensor(at[:1], torch.randint(9, (5, 2)), (4, 2)),
        "bool": (matrix > 0).to_sparse(),
        "bfloat16": matrix.bfloat16().to_sparse(),
        "empty": torch.zeros(2, 2).to_sparse(),
        "scalar": torch.tensor(3.0).to_sparse(),
        "csr": matrix.to_sparse_csr(),
        "csc": matrix.to_sparse_csc(),
        "bsr": matrix.to_sparse_bsr((2, 3)),
        "bsc": matrix.to_sparse_bsc((2, 3)),
        "batched csr": batch.to_sparse_csr(),
        "batched bsc": batch.to_sparse_bsc((2, 2)),
        "hybrid csc": batch.to_sparse_csc(dense_dim=1),
    }


def quantized_tensors():
    torch.manual_seed(0)
    x, scales, zeros = (
        torch.randn(5, 3, 66) * 3,
        torch.rand(3).double() / 9,
        torch.tensor([0, 3, 7]),
    )
    per_tensor, per_channel = torch.quantize_per_tensor, torch.quantize_per_channel
    return {
        "qint8": per_tensor(x, 0.037, -3, torch.qint8),
        "view": per_tensor(x, 0.021, 128, torch.quint8)[1:].transpose(0, 2),
        "qint32": per_tensor(x, 1e-8, 12345, torch.qint32),
        "4 bits": per_tensor(x[:, :, :5].contiguous(), 0.7, 7, torch.quint4x2),
        "2 bits": per_tensor(x[:, :, :5].contiguous(), 1.3, 1, torch.quint2x4),
        "channels": per_channel(x, scales, zeros, 1, torch.qint8),
        "wide channels": per_channel(x, scales / 1e7, zeros, 1, torch.qint32),
        "float zeros": per_channel(x, scales.float(), zeros + 90.3, 1, torch.quint8),
    }


@pytest.mark.parametrize("name", sparse_tensors())
def test_a_sparse_tensor_reads_and_converts(name, monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK", 16)
    tensor = sparse_tensors()[name]
    data, expected = saved({"s": tensor}), bits(tensor.to_dense())
    for found in (ptfile.open(data)["s"], ptfile.load(data)["s"]):
        assert f"torch.{found.layout}" == str(tensor.layout)
        assert bits(found.to_dense()) == expected
    ptfile.convert(data, "kept.pt")
    ptfile.save({"s": tensor}, "saved.pt")
    for found in (
        torch.load("kept.pt"),
        torch.load("saved.pt"),
        ptfile.load(data, framework="torch"),
    ):
        assert (found["s"].layout, bits(found["s"].to_dense())) == (tensor.layout, expected)
    with pytest.raises(ptfile.UnsupportedError, match=r"'s'.*densify=True"):
        ptfile.convert(data, "flat.safetensors")
    ptfile.convert(data, "flat.safetensors", densify=True)
    assert bits(ptfile.load("flat.safetensors")["s"]) == expected


@pytest.mark.parametrize("name", ["coo", "repeats", "csr", "csc", "bsr", "bsc"])
def test_a_sparse_matrix_goes_to_scipy_and_is_never_densified_unasked(name):
    tensor = sparse_tensors()[name]
    found = ptfile.load(saved(tensor))
    assert np.allclose(found.to_scipy().toarray(), tensor.to_dense())
    assert bits(found.values) == bits(tensor._values() if tensor.is_sparse else tensor.values())
    with pytest.raises(ptfile.UnsupportedError, match="to_dense"):
        found.numpy()


@pytest.mark.parametrize(
    ("name", "record", "value"),
    [("coo", 0, 6), ("coo", 0, -1), ("csr", 1, 6), ("csr", 0, 1), ("bsc", 1, 2)],
)
def test_sparse_indices_are_checked_against_the_shape(name, record, value):
    records, key = members(saved({"s": sparse_tensors()[name]})), f"archive/data/{record}"
    data = zipped(records | {key: records[key][:-8] + np.int64(value).tobytes()})
    for read in (
        lambda: ptfile.open(data)["s"].to_dense(),
        lambda: ptfile.load(data),
        lambda: ptfile.convert(data, "out.pt"),
    ):
        with pytest.raises(ptfile.CorruptError, match=r"'s'.*sparse ind"):
            read()
    assert ptfile.verify(data).problems[0].tensors == ("s",)


@pytest.mark.parametrize("name", quantized_tensors())
def test_a_quantized_tensor_dequantizes_as_torch_does(name, monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK", 16 * 7)
    tensor = quantized_tensors()[name]
    data, expected = saved({"q": tensor}), bits(tensor.dequantize())
    for found in (ptfile.open(data)["q"], ptfile.load(data)["q"]):
        assert bits(found.dequantize()) == expected
        assert bits(found.numpy()) == bits(tensor.int_repr())
    ptfile.convert(data, "kept.pt")
    ptfile.save({"q": tensor}, "saved.pt")
    for found in (
        torch.load("kept.pt"),
        torch.load("saved.pt"),
        ptfile.load(data, framework="torch"),
    ):
        assert (found["q"].qscheme(), bits(found["q"].dequantize())) == (tensor.qscheme(), expected)
    ptfile.convert(data, "flat.safetensors", densify=True)
    assert bits(ptfile.load("flat.safetensors")["q"]) == expected


def test_a_dynamically_quantized_module_takes_its_weights_back():
    def quantized():
        net = torch.nn.Sequential(torch.nn.Linear(4, 3))
        return torch.ao.quantization.quantize_dynamic(net, {torch.nn.Linear}, torch.qint8)

    net, x = quantized(), torch.randn(2, 4)
    ptfile.convert(saved(net.state_dict()), "q.pt")
    for state in (torch.load("q.pt"), ptfile.load("q.pt", framework="torch")):
        other = quantized()
        other.load_state_dict(state)
        assert torch.equal(other(x), net(x))
    weight = ptfile.open("q.pt")["0._packed_params._packed_params.0"]
    assert (weight.scale, weight.zero_point) == (net[0].weight().q_scale(), 0)


@pytest.mark.parametrize("container", ["zip", "legacy"])
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_is_a_sequence_of_its_components(layout, container):
    parts = [torch.randn(2, 3), torch.randn(4, 3)]
    data = saved({"n": torch.nested.nested_tensor(parts, layout=layout)}, container)
    expected = {"n.0": parts[0], "n.1": parts[1]}
    assert_same(ptfile.open(data), expected)
    assert_same(ptfile.flatten(ptfile.load(data)), expected)
    assert list(map(bits, ptfile.load(data, framework="torch")["n"].unbind())) == list(
        map(bits, parts)
    )
    report = ptfile.convert(data, "out.pt", dtype="float64")
    found = torch.load("out.pt")["n"]
    assert (
        isinstance(found, list)
        is bool([c for c in report.changes if c.kind == "object"])
        is (layout is torch.jagged)
    )
    assert [bits(found[i]) for i in (0, 1)] == [bits(part.double()) for part in parts]
    ptfile.convert(data, "out.safetensors")
    assert_same(ptfile.load("out.safetensors"), expected)


@pytest.mark.parametrize("dtype", ["float4_e2m1fn_x2", "bits8", "bits16", "bits1x8"])
def test_a_packed_type_gives_its_stored_integers(dtype):
    tensor = random_tensor(dtype, 2, 4)
    found = ptfile.load(saved(tensor))
    assert (found.dtype, found.shape, found.numpy().tobytes()) == bits(tensor)
    ptfile.save(found, "out.pt")
    assert bits(torch.load("out.pt")) == bits(tensor)


def test_a_wrapper_subclass_keeps_its_attributes_and_becomes_a_dict():
    path = FIXTURES / "torch-2.13" / "torchao.pt"
    weight = ptfile.load(path)["0.weight"]
    assert (weight.block_size, weight.shape, weight.attributes["qdata"].dtype) == (
        [1, 32],
        (9, 32),
        np.int8,
    )
    report = ptfile.convert(path, "out.pt")
    assert torch.load("out.pt")["0.weight"]["block_size"] == [1, 32]
    assert any("Int8Tensor became dict" in change.detail for change in report.changes)
