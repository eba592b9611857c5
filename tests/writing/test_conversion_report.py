"""The output is the one that was asked for, and every tensor is in it or in the report."""

import gzip
import json
import os
import pickle
import shutil
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

import ptfile
from tests.oracle import saved
from tests.support import STATE, files_here, members, put, quiet, run, written, zipped

KEYS = st.sampled_from(["a", "b", "model", "fc.weight", "0", "layers"])
LEAVES = st.sampled_from(["tensor", "tensor", "tied", "hung", "value"])
SHAPES = st.recursive(
    LEAVES,
    lambda inner: (
        st.dictionaries(KEYS, inner, min_size=1) | st.lists(inner, min_size=1, max_size=3)
    ),
    max_leaves=8,
)
GLOBS = st.lists(st.sampled_from(["a", "model", "*weight", "*.0", "layers.*", "b*"]), max_size=2)
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "key": st.sampled_from(["model", "a"]),
        "include": GLOBS,
        "exclude": GLOBS,
        "rename": st.just("weight=kernel"),
        "reindex": st.booleans(),
        "dtype": st.just("float16"),
        "tied": st.sampled_from(["copy", "drop"]),
        "objects": st.sampled_from(["plain", "keep"]),
        "all_tensors": st.booleans(),
    },
)
BESIDE = st.sets(st.sampled_from(["optimizer.pt", "2_Dense/model.safetensors", "ema.bin"]))


def grown(shape, made):
    """A tree whose tensors can be told apart by their one value."""
    if isinstance(shape, dict):
        return {key: grown(inner, made) for key, inner in shape.items()}
    if isinstance(shape, list):
        return [grown(inner, made) for inner in shape]
    if shape == "value":
        return 7
    if shape == "tied" and made:
        return made[0]
    made.append(tensor := torch.full((2,), float(len(made))))
    if shape == "hung":
        made.append(torch.full((2,), float(len(made))))
        tensor.extra = made[-1]
    return tensor


def values_by_name(source, **options):
    with ptfile.open(source, all_tensors=True, **options) as checkpoint:
        return {name: float(tensor[0]) for name, tensor in checkpoint.items()}


@given(st.dictionaries(KEYS, SHAPES, min_size=1), OPTIONS, BESIDE, st.data())
@pytest.mark.filterwarnings("ignore::ptfile.FileWarning")
def test_every_tensor_of_a_folder_is_in_the_output_or_in_the_report(shape, options, beside, data):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        put(f"{folder}/in/pytorch_model.bin", saved(grown(shape, [])))
        for name in beside:
            put(f"{folder}/in/{name}", written())
        target = f"{folder}/" + data.draw(st.sampled_from(["o.pt", "o.safetensors", "o.npz", "o/"]))
        try:
            report = ptfile.convert(f"{folder}/in", target, **options)
        except (ptfile.UsageError, ptfile.UnsupportedError):
            assert os.listdir(folder) == ["in"]
            return
        assert set(report.passed_over) == beside
        told = {*report.excluded, *(c.name for c in report.changes if c.kind == "unnamed")}
        output, whole = values_by_name(target), values_by_name(f"{folder}/in")
        selected = values_by_name(f"{folder}/in", key=options.get("key"))
        accounted = {*output.values(), *((whole | selected)[name] for name in told)}
        accounted |= {whole[name] for name in told if name in whole}
        assert set(whole.values()) <= accounted
        assert all(output[t.name] == selected[t.source_name] for t in report.tensors)


def test_what_the_options_did_is_summed_up():
    torch.save({f"layers.{i}.{n}": torch.ones(2, 3) for i in range(12) for n in "wb"}, "a.pt")
    options = ["--exclude", "layers.[8-11]", "--reindex", "--transpose", "*.w"]
    said = run("convert", "a.pt", "b.pt", *options)[1]
    assert "2 not selected: 'layers.1.*'" in said and "11 transposed" in said
    assert "20 renamed: 'layers.2.w' to 'layers.1.w'" in said


def test_reversing_more_than_two_axes_is_refused_and_naming_them_is_not():
    kernel = np.arange(72.0).reshape(4, 2, 3, 3)
    with pytest.raises(ptfile.UnsupportedError, match=r"reverse all the axes of 'conv'.*2,3,1,0"):
        ptfile.convert({"conv": kernel}, "a.npz", transpose="conv")
    ptfile.convert({"conv": kernel}, "b.npz", transpose="conv:2,3,1,0")
    assert np.array_equal(np.load("b.npz")["conv"], kernel.transpose(2, 3, 1, 0))


def test_a_flat_file_without_tensors_is_an_error_that_says_where_the_data_is():
    with quiet():
        torch.jit.freeze(torch.jit.script(torch.nn.Linear(3, 2).eval())).save("frozen.pt")
    assert "'CONSTANTS.c0'" in run("convert", "frozen.pt", "o.safetensors", status=2)[1]
    with pytest.raises(ptfile.UnsupportedError, match=r"no tensors \('rows'\)"):
        ptfile.convert({"rows": [[1.0, 2.0]]}, "o.npz")
    with pytest.raises(ptfile.UnsupportedError, match="filters leave out every one"):
        ptfile.convert(STATE, "o.npz", exclude="*")
    assert files_here() == ["frozen.pt"]
    run("convert", "frozen.pt", "o.safetensors", "--all")
    assert len(ptfile.open("o.safetensors")) == 2


def test_a_target_with_a_final_slash_is_a_model_folder():
    run("convert", put("a.pt", written()), "out/")
    assert os.listdir("out") == ["model.safetensors"] and ptfile.diff("a.pt", "out").ok
    assert "exists" in run("convert", "a.pt", "out/", status=2)[1]
    assert "not a file" in run("convert", "a.pt", "a.pt/", status=2)[1]


@pytest.mark.parametrize(
    "name", ["o.gguf", "o.ONNX", "o.h5", "o.npy", "o.safetenors", "o.pt.gz", "o.joblib"]
)
def test_another_formats_suffix_gets_a_torch_zip_only_on_request(name):
    for call in (ptfile.convert, ptfile.save):
        with pytest.raises(ptfile.UsageError, match='format="zip"'):
            call(STATE, name)
    assert files_here() == []
    ptfile.convert(STATE, name, format="zip")
    assert list(torch.load(name)) == list(STATE)


def test_a_file_object_that_compresses_may_have_its_suffix():
    with gzip.open("o.pt.gz", "wb") as file:
        ptfile.save(STATE, file)
    with gzip.open("o.pt.gz") as file:
        assert list(torch.load(file)) == list(STATE)


@pytest.mark.filterwarnings("ignore::ptfile.FileWarning")
@pytest.mark.parametrize("container", ["legacy", "tar", "pickle"])
def test_kept_objects_keep_their_container_under_the_same_suffix(container):
    put("a.pth", written(format=container))
    assert ptfile.convert("a.pth", "b.pth", objects="keep").format == container
    assert ptfile.convert("a.pth", "b.pt", objects="keep").format == "zip"
    assert ptfile.convert("a.pth", "c.pth", objects="keep", format="zip").format == "zip"


def test_an_export_cannot_be_kept_under_its_own_suffix():
    torch.export.save(torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)), "a.pt2")
    with pytest.raises(ptfile.UnsupportedError, match="cannot be written back"):
        ptfile.convert("a.pt2", "b.pt2", objects="keep")


def test_the_framework_that_a_safetensors_file_names_survives():
    ptfile.save(STATE, "a.safetensors", metadata={"format": "mlx"})
    shutil.copy(ptfile.convert("a.safetensors", "b.safetensors").outputs[0], "c.safetensors")
    with safe_open("c.safetensors", "np") as file:
        assert file.metadata() == {"format": "mlx"}


@pytest.mark.filterwarnings("ignore::ptfile.FileWarning")
def test_a_key_leads_into_bytes_that_hold_a_checkpoint():
    inner = saved({"net": {"w": torch.ones(2)}})
    put("outer.pkl", pickle.dumps({"blob": inner, "note": b"text"}))
    assert list(ptfile.open("outer.pkl", key="blob")) == ["net.w"]
    assert ptfile.load("outer.pkl", key="blob") == inner
    assert ptfile.load("outer.pkl", key="blob.net")["w"].tolist() == [1, 1]
    assert ptfile.open("outer.pkl", key="note").tree == b"text"
    run("convert", "outer.pkl", "out.pt", "--key", "blob.net")
    assert torch.load("out.pt")["w"].tolist() == [1, 1]


def test_zero_placeholders_are_never_written_as_weights():
    torch.save({"fc.weight": torch.empty(0), "fc.bias": torch.empty(0)}, "pytorch_model.bin")
    assert "placeholders" in run("convert", "pytorch_model.bin", "out.safetensors", status=2)[1]


def test_a_broken_side_file_does_not_make_a_folder_ambiguous():
    put("run/m.pt", written()), put("run/stats.npz", b"version https://git-lfs.github.com/spec/v1")
    with quiet():
        assert list(ptfile.load("run")) == list(STATE)
    assert not ptfile.verify("run").ok


def test_one_bad_rank_does_not_hide_what_another_names():
    good = members(written())
    put("r0.pt", zipped(good | {"archive/x.pkl": b"\x80\x02cos\ngetcwd\n."}))
    put("r1.pt", zipped(good | {"archive/data.pkl": b"\x80\x02\xff"}))
    report = ptfile.scan(["r0.pt", "r1.pt"])
    assert (report.dangerous, len(report.problems)) == (("os.getcwd",), 1)


def test_a_file_target_reports_each_key_that_the_sources_config_would_need():
    for folder, dtype in (("a", "float16"), ("b", "float32")):
        ptfile.save({f"layers.{n}.weight": np.ones(2, dtype) for n in range(3)}, f"{folder}/")
        config = {"model_type": "toy", "dtype": dtype, "num_hidden_layers": 3}
        put(f"{folder}/config.json", json.dumps(config).encode())
    _, said = run("merge", "a", "b", "-o", "sum.safetensors", "--drop-layers", "layers:1")
    assert 'dtype: no config is written; the model\'s own needs "float16"' in said
    assert "num_hidden_layers: no config is written; the model's own needs 2" in said
