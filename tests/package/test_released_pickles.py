"""A tree from `load` that a user pickled with any release still unpickles.

A stored report or error need only open with `ptfile.load`. fixtures/make/released.py wrote them.
"""

import pickle
from pathlib import PurePosixPath, PureWindowsPath

import pytest

import ptfile
from tests.support import FIXTURES, flipped, put, written

DENSE = [[0.0, 1.5], [2.0, 0.0]]


@pytest.fixture(params=["0.1", "0.2", "0.3"])
def pickles(request):
    return FIXTURES / f"released-{request.param}" / "pickles"


@pytest.fixture
def old(pickles):
    return lambda name: pickle.loads((pickles / f"{name}.pickle").read_bytes())


def test_a_stored_report_opens_with_load(pickles):
    reports = ptfile.load(pickles / "reports.pickle")
    assert all(report.file == said["file"] for report, said in reports.values())
    assert reports["stats"][0].tensors[0].mean == 2.5
    assert reports["verify"][0].problems[0].tensors == ("w", "tied")


def test_a_stored_error_opens_with_load(pickles):
    for error, message in ptfile.load(pickles / "errors.pickle").values():
        assert error.class_.startswith("ptfile.errors.")
        assert error.args_[0] in message


def test_reports_and_errors_pickle_within_this_release():
    weight = ptfile.load(written())["stem.weight"]
    damaged = put("bad.pt", flipped(written(), weight))
    report = ptfile.verify(damaged)
    assert pickle.loads(pickle.dumps(report)).to_dict() == report.to_dict()
    with pytest.raises(ptfile.ChecksumError) as caught:
        ptfile.load(damaged)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), str(error)) == (ptfile.ChecksumError, str(caught.value))


@pytest.mark.parametrize("pickles", ["0.2", "0.3"], indirect=True)
def test_a_training_checkpoint_keeps_its_arrays_and_lazy_tensors(old):
    tree = old("tree")
    weight = tree["model"]["weight"]
    assert (weight.dtype.name, weight.tolist(), tree["epoch"]) == ("bfloat16", DENSE, 3)
    assert tree["model"]._metadata == {"": {"version": 1}}
    assert tree["views"]["tied"] is tree["views"]["base"]
    for layout in ("nested", "jagged"):
        rows = tree[layout]["rows"]
        assert (rows.layout, rows[1].numpy().tolist()) == (layout, [[1, 1, 1]])
    with pytest.raises(ptfile.UnsupportedError, match="meta"):
        tree["meta"].numpy()


def test_limits_and_dtypes_equal_fresh_ones(old):
    assert type(old("limits")) is ptfile.Limits
    assert old("limits") == ptfile.Limits(nesting=7)
    assert old("dtype") is ptfile.open(written())["stem.weight"].dtype


def test_an_opaque_keeps_its_sizes_paths_and_dtypes(old):
    value = old("opaque_values")
    assert (type(value), value.class_) == (ptfile.Opaque, "argparse.Namespace")
    assert (value.size, value.dtype, value.device.args_) == ((2, 3), "bfloat16", ("cuda", 1))
    assert (value.path, value.windows) == (PurePosixPath("runs/a"), PureWindowsPath("C:/runs"))
    assert (value.kind.class_, value.kind.args_) == ("argparse.Namespace", None)


def test_an_opaque_keeps_its_arrays(old):
    value = old("opaque_arrays")
    assert (value.tensor.dtype, value.tensor.tolist()) == ("float32", DENSE)
    assert (value.array.dtype, value.array.tolist()) == ("int16", [0, 1, 2])


def test_a_wrapper_subclass_keeps_its_inner_tensor(old):
    value = old("opaque_wrapper")
    assert isinstance(value, ptfile.Opaque)
    assert (value.class_, value.inner.tolist()) == ("__main__.Wrapper", DENSE)


def test_loaded_sparse_tensors_still_read(old):
    value = old("opaque_sparse")
    assert (value.coo.layout, value.csr.layout) == ("sparse_coo", "sparse_csr")
    assert value.coo.to_dense().tolist() == value.csr.to_dense().tolist() == DENSE
    assert value.csr.crow_indices.numpy().tolist() == [0, 1, 2]


def test_loaded_quantized_tensors_still_read(old):
    value = old("opaque_quantized")
    assert (value.whole.scale, value.whole.zero_point, value.whole.axis) == (0.5, 1, None)
    assert (value.channels.scale.tolist(), value.channels.axis) == ([0.5, 0.25], 0)
    assert value.whole.dequantize().tolist() == value.channels.dequantize().tolist() == DENSE


@pytest.mark.parametrize("name", ["values", "wrapper", "sparse", "quantized"])
def test_an_opaque_can_still_be_written_back(old, name):
    value = old(f"opaque_{name}")
    with pytest.warns(ptfile.FileWarning, match="written back"):
        again = ptfile.load(written({"value": value}, objects="keep"))["value"]
    assert (again.class_, list(again.state_)) == (value.class_, list(value.state_))
