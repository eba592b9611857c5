"""Dtypes and formats that are newer than ptfile, or are another framework's."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
import torch.distributed.checkpoint as dcp

import ptfile
from tests.support import members, put, quiet, run, written, zipped

TREE = {"w": np.ones(2, "f4"), "odd": np.arange(3, dtype="u2")}


def renamed(data, old, new):
    return zipped({name: part.replace(old, new) for name, part in members(data).items()})


def as_onnx():
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in TREE.items()]
    tensors[1].data_type = 99
    return onnx.helper.make_model(
        onnx.helper.make_graph([], "g", [], [], tensors)
    ).SerializeToString()


def as_dcp():
    with quiet():
        dcp.save({n: torch.from_numpy(a) for n, a in TREE.items()}, checkpoint_id="m", no_dist=True)
    with open("m/.metadata", "rb") as index:
        return put("m/.metadata", index.read().replace(b"uint16", b"uint17")) and "m"


WRITERS = {
    "zip": lambda: renamed(written(TREE), b"\nuint16\n", b"\nuint17\n"),
    "safetensors": lambda: written(TREE, "safetensors").replace(b"U16", b"U17"),
    "msgpack": lambda: written(TREE, "msgpack").replace(b"uint16", b"uint17"),
    "onnx": as_onnx,
    "dcp": as_dcp,
}


@pytest.mark.parametrize("format", WRITERS)
def test_an_unknown_dtype_costs_only_its_own_tensor(format):
    source = WRITERS[format]()
    with ptfile.open(source) as checkpoint:
        assert checkpoint["odd"].shape == (3,) and checkpoint["w"].numpy().tolist() == [1, 1]
    for call in (ptfile.load, ptfile.hash, lambda s: ptfile.convert(s, "all.pt", dtype="float16")):
        with pytest.raises(ptfile.UnsupportedError, match=r"'odd'.*not one ptfile knows"):
            call(source)
    for options in ({"exclude": "odd"}, {"salvage": True}):
        ptfile.convert(source, "out.pt", force=True, **options)
        assert list(torch.load("out.pt")) == ["w"]
    (problem,) = ptfile.verify(source).problems
    assert problem.kind == "UnsupportedError" and "'odd'" in problem.message


@pytest.mark.skipif(not hasattr(ml_dtypes, "bcomplex32"), reason="ml_dtypes is too old")
def test_bcomplex32_is_a_pair_of_bfloat16():
    pairs = torch.tensor([1.5, -2, 2.0**100, 0.25]).bfloat16()
    torch.save(
        {"z": pairs.view(torch.complex32), "c": pairs.view(torch.complex32).conj()}, "old.pt"
    )
    with open("old.pt", "rb") as file:
        put("m.pt", renamed(file.read(), b"\ncomplex32\n", b"\nbcomplex32\n"))
    ptfile.convert("m.pt", "copy.pt")
    wanted = np.array([1.5 - 2j, 2.0**100 + 0.25j], "c8")
    with ptfile.open("copy.pt") as checkpoint:
        assert checkpoint["z"].dtype == "bcomplex32"
        assert checkpoint["c"].numpy("complex64").tolist() == wanted.conj().tolist()
    assert ptfile.verify("m.pt").ok and "1.5" in str(ptfile.show("m.pt", "z"))
    assert ptfile.diff("m.pt", {"z": wanted, "c": wanted.conj()}, ignore_dtype=True).ok
    assert ptfile.stats("m.pt").ok


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["saved_model.pb", "variables/variables.data-00000-of-00001"], "SavedModel.*tf2onnx"),
        (["model.ckpt.index", "model.ckpt.data-00000-of-00001"], "TensorFlow.*load_checkpoint"),
        (["default/manifest.ocdbt", "default/d/0a1b"], "Orbax.*ptfile.save"),
        (["Data/com.apple.CoreML/weights/weight.bin"], "Core ML.*coremltools"),
        (["m.mlmodel"], "Core ML.*coremltools"),
    ],
)
def test_another_frameworks_files_are_named_with_the_way_on(names, words):
    files = dict.fromkeys(names, b"\x08\x04\x12\x03\x01\x02\x03" * 9)
    for name, data in files.items():
        put(f"m/{name}", data)
    for source in ("m", f"m/{names[0]}", zipped(files)):
        with pytest.raises(ptfile.NotACheckpointError, match=words):
            ptfile.open(source)
    assert words.split(".*")[1] in run("verify", "-r", "m", status=2)[1]
    put("m/model.safetensors", written(TREE, "safetensors"))
    run("verify", "-r", "m")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("checkpoint", b'model_checkpoint_path: "weights"\n'),
        ("weights.index", b"\0\0\x06\x08\x01\x1a\x02\x08\x01" + bytes(range(99))),
    ],
)
def test_a_tensorflow_checkpoint_is_named_by_its_small_files_too(name, data):
    put(name, data)
    with pytest.raises(ptfile.NotACheckpointError, match=r"TensorFlow.*load_checkpoint"):
        ptfile.open(name)


def test_a_tensorflow_checkpoint_is_named_by_its_prefix_too():
    put("model.ckpt.index", b"\1")
    with pytest.raises(ptfile.NotACheckpointError, match="TensorFlow checkpoint"):
        ptfile.open("model.ckpt")
