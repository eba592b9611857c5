"""What a user pickled with release 0.1 still unpickles. fixtures/make/released.py wrote it."""

import pickle
from pathlib import PurePosixPath, PureWindowsPath

import pytest

import ptfile
from tests.support import FIXTURES, written

DENSE = [[0.0, 1.5], [2.0, 0.0]]
REPORTS = ("convert", "diff", "failure", "info", "scan", "show", "stats", "verify")
ERRORS = (
    "Error",
    "ChecksumError",
    "CorruptError",
    "FileWarning",
    "LimitError",
    "NotACheckpointError",
    "TruncatedError",
    "UnsupportedError",
    "UsageError",
)


def old(name):
    return pickle.loads((FIXTURES / "released-0.1" / "pickles" / f"{name}.pickle").read_bytes())


def has_all_of(new, old):
    """An object may have gained keys."""
    if isinstance(old, dict):
        return all(key in new and has_all_of(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(has_all_of, new, old))
    return new == old


@pytest.mark.parametrize("name", REPORTS)
def test_a_report_says_what_it_said(name):
    report, said = old("reports")[name]
    assert has_all_of(report.to_dict(), said)
    assert (report.file, report.ok) == (said["file"], said["ok"])
    assert pickle.loads(pickle.dumps(report)).to_dict() == report.to_dict()


def test_a_report_is_of_the_class_that_its_call_returns():
    data = written()
    fresh = {
        "convert": ptfile.convert(data, "out.pt"),
        "diff": ptfile.diff(data, data),
        "failure": ptfile.batch("info", ["missing.pt"])[0],
    }
    for name, (report, _) in old("reports").items():
        assert type(report) is type(fresh.get(name) or getattr(ptfile, name)(data))


def test_the_rows_of_reports_keep_their_fields():
    reports = {name: report for name, (report, _) in old("reports").items()}
    assert [t.name for t in reports["convert"].tensors] == ["v", "tied"]
    assert {change.kind for change in reports["convert"].changes} == {"tie", "value"}
    assert [(t.name, t.max_abs) for t in reports["diff"].changed] == [("w", 1.0)]
    assert [(v.name, v.a, v.b) for v in reports["diff"].values] == [("epoch", 3, 4)]
    assert reports["failure"].problems[0].kind == "NotACheckpointError"
    assert reports["info"].by_dtype["float32"].parameters == 4
    assert reports["scan"].foreign == ("argparse.Namespace",)
    assert reports["show"].value["epoch"] == 3
    assert "epoch: 3" in str(reports["show"])
    assert reports["stats"].tensors[0].mean == 2.5
    assert reports["verify"].problems[0].tensors == ("w", "tied")


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_keeps_its_class_and_message(name):
    error, message = old("errors")[name]
    assert type(error) is getattr(ptfile, name)
    assert str(error) == message


def test_the_error_for_a_wrong_key_is_still_a_key_error():
    error, message = old("errors")["KeyError"]
    assert isinstance(error, ptfile.UsageError) and isinstance(error, KeyError)
    assert str(error) == message


def test_limits_and_dtypes_equal_fresh_ones():
    assert type(old("limits")) is ptfile.Limits
    assert old("limits") == ptfile.Limits(nesting=7)
    assert old("dtype") is ptfile.open(written())["stem.weight"].dtype


def test_an_opaque_keeps_its_sizes_paths_and_dtypes():
    value = old("opaque_values")
    assert (type(value), value.class_) == (ptfile.Opaque, "argparse.Namespace")
    assert (value.size, value.dtype, value.device.args_) == ((2, 3), "bfloat16", ("cuda", 1))
    assert (value.path, value.windows) == (PurePosixPath("runs/a"), PureWindowsPath("C:/runs"))
    assert (value.kind.class_, value.kind.args_) == ("argparse.Namespace", None)


def test_an_opaque_keeps_its_arrays():
    value = old("opaque_arrays")
    assert (value.tensor.dtype, value.tensor.tolist()) == ("float32", DENSE)
    assert (value.array.dtype, value.array.tolist()) == ("int16", [0, 1, 2])


def test_a_wrapper_subclass_keeps_its_inner_tensor():
    value = old("opaque_wrapper")
    assert isinstance(value, ptfile.Opaque)
    assert (value.class_, value.inner.tolist()) == ("__main__.Wrapper", DENSE)


def test_loaded_sparse_tensors_still_read():
    value = old("opaque_sparse")
    assert (value.coo.layout, value.csr.layout) == ("sparse_coo", "sparse_csr")
    assert value.coo.to_dense().tolist() == value.csr.to_dense().tolist() == DENSE
    assert value.csr.crow_indices.numpy().tolist() == [0, 1, 2]


def test_loaded_quantized_tensors_still_read():
    value = old("opaque_quantized")
    assert (value.whole.scale, value.whole.zero_point, value.whole.axis) == (0.5, 1, None)
    assert (value.channels.scale.tolist(), value.channels.axis) == ([0.5, 0.25], 0)
    assert value.whole.dequantize().tolist() == value.channels.dequantize().tolist() == DENSE


@pytest.mark.parametrize("name", ["values", "wrapper", "sparse", "quantized"])
def test_an_opaque_can_still_be_written_back(name):
    value = old(f"opaque_{name}")
    with pytest.warns(ptfile.FileWarning, match="written back"):
        again = ptfile.load(written({"value": value}, objects="keep"))["value"]
    assert (again.class_, list(again.state_)) == (value.class_, list(value.state_))
