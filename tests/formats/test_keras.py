"""Keras's zips, folders and sharded weights, and what `scan` says of their configs."""

import io
import json
import os
import pickle
import shutil
import sys
import zipfile
from functools import partial

import h5py
import ml_dtypes
import numpy as np
import pytest

import ptfile
from tests.support import (
    FIXTURES,
    STATE,
    CountingFile,
    flipped,
    put,
    run,
    signature,
    written,
    zipped,
)

KERNEL = np.arange(1 << 18, dtype="f4").reshape(-1, 4)
BIAS = np.array([0.5, -1.25, 3, 77], "f4")
WEIGHTS = {"layers/dense/vars/0": KERNEL, "layers/dense/vars/1": BIAS}
NAMED = signature({name.replace("/", "."): value for name, value in WEIGHTS.items()})
LAMBDA = {
    "module": "keras.layers",
    "class_name": "Lambda",
    "config": {"name": "twice", "function": {"class_name": "__lambda__", "config": {"code": "4w"}}},
}


def h5(datasets=WEIGHTS, **attributes):
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file.update(datasets)
        file.attrs.update(attributes)
    return buffer.getvalue()


def files(*layers):
    config = {"module": "keras", "class_name": "Sequential", "config": {"layers": layers}}
    return {
        "metadata.json": b'{"keras_version": "3.9.0"}',
        "config.json": json.dumps(config).encode(),
        "model.weights.h5": h5(),
    }


def shards(encoding="utf-8"):
    names = [f"model_0000{i}.weights.h5" for i in (0, 1)]
    index = {"metadata": {"total_size": 1.0}, "weight_map": {"/layers/dense/vars": names}}
    parts = {name: h5(dict([item])) for name, item in zip(names, WEIGHTS.items(), strict=True)}
    return {"model.weights.json": json.dumps(index).encode(encoding), **parts}


def folder(held):
    for name, data in held.items():
        put(f"d/{name}", data)
    return "d"


def deflated(held):
    return zipped(held, zipfile.ZIP_DEFLATED)


def indexed(held):
    return folder(held) + "/model.weights.json"


@pytest.mark.parametrize(
    ("pack", "held"),
    [
        *((pack, held) for pack in (zipped, deflated, folder) for held in (files, shards)),
        (indexed, shards),
        (indexed, lambda: shards("utf-16")),
    ],
)
def test_every_form_opens_as_keras(pack, held):
    source = pack(held())
    assert ptfile.open(source).format == "keras" and signature(ptfile.load(source)) == NAMED
    assert ptfile.verify(source).ok and ptfile.scan(source).ok


def test_a_model_that_keras_wrote_tells_its_writer_and_its_layers_names():
    with ptfile.open(FIXTURES / "formats" / "keras.keras") as checkpoint:
        assert checkpoint.metadata["/layers/dense/vars"] == {"name": "fc"}
        assert pickle.loads(pickle.dumps(checkpoint["layers.dense.vars.1"]))[...].tolist() == [1, 2]
    assert "Keras 3." in run("info", FIXTURES / "formats" / "keras.keras")[0]


def test_layers_without_weights_do_not_make_a_converted_copy_differ():
    run("convert", FIXTURES / "formats" / "keras.keras", "o.safetensors")
    run("diff", FIXTURES / "formats" / "keras.keras", "o.safetensors", status=0)


def test_weights_without_a_config_are_plain_hdf5():
    assert ptfile.open(folder({"model.weights.h5": h5()})).format == "hdf5"
    assert ptfile.open(folder(files()) + "/model.weights.h5").format == "hdf5"


def test_opaque_pairs_of_bytes_are_bfloat16_if_keras_says_so():
    with h5py.File("a.h5", "w") as file:
        file["w"] = BIAS.astype(ml_dtypes.bfloat16).view("V2")
        file["w"].attrs["dtype"] = "bfloat16"
    loaded = ptfile.load("a.h5")["w"]
    assert loaded.dtype == ml_dtypes.bfloat16 and loaded.tolist() == BIAS.tolist()


@pytest.mark.parametrize("dtype", ["f2", "u2"])
def test_numbers_stay_what_they_are_whatever_an_attribute_says(dtype):
    with h5py.File("a.h5", "w") as file:
        file["w"] = np.array([1, 2], dtype)
        file["w"].attrs["dtype"] = "bfloat16"
    assert signature(ptfile.load("a.h5")) == signature({"w": np.array([1, 2], dtype)})


def test_the_zips_crc_costs_listing_nothing_and_loading_no_second_read():
    ptfile.open(counting := CountingFile(zipped(files())))
    assert counting.count < KERNEL.nbytes // 10
    ptfile.load(counting := CountingFile(zipped(files())))
    assert counting.count < 1.1 * KERNEL.nbytes


@pytest.mark.parametrize("where", [BIAS, KERNEL[9000]], ids=["bias", "kernel"])
def test_a_flipped_weight_fails_whatever_reads_all_of_them(where):
    data = flipped(zipped(files()), where)
    assert len(ptfile.open(data)) == 2 and ptfile.load(data, verify=False)
    for read in (ptfile.load, ptfile.stats, lambda data: ptfile.convert(data, "o.safetensors")):
        with pytest.raises(ptfile.ChecksumError, match=r"model\.weights\.h5"):
            read(data)
    assert {problem.kind for problem in ptfile.verify(data).problems} == {"ChecksumError"}
    ptfile.convert(data, "o.safetensors", salvage=True)
    assert not ptfile.load("o.safetensors")  # nothing tells which tensor is sound
    assert ptfile.verify(zipped(files())).checksums


@pytest.mark.parametrize("chunks", [None, True])
def test_a_flipped_weight_fails_a_pass_over_some_of_them(chunks):
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file.create_dataset("layers/w", data=BIAS, chunks=chunks)
        file["optimizer/m"] = KERNEL
    sound = zipped(files() | {"model.weights.h5": buffer.getvalue()})
    data = flipped(sound, BIAS)
    for read in (ptfile.load, ptfile.stats, ptfile.hash, partial(ptfile.convert, target="o.npz")):
        with pytest.raises(ptfile.ChecksumError, match=r"model\.weights\.h5"):
            read(data, key="layers")
        assert not os.path.exists("o.npz")
        read(sound, key="layers")


def test_a_slice_costs_its_own_bytes_and_a_whole_tensor_checks_the_crc():
    checkpoint = ptfile.open(counting := CountingFile(flipped(zipped(files()), BIAS)))
    checkpoint["layers.dense.vars.1"][:1]
    assert counting.count < KERNEL.nbytes // 10
    for name in checkpoint:
        with pytest.raises(ptfile.ChecksumError):
            checkpoint[name].numpy()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_00001.weights.h5": None}, "model_00001.weights.h5' is missing"),
        ({"model_00001.weights.h5": h5()}, "an earlier shard also holds"),
        ({"model_00001.weights.h5": written()}, "no HDF5 file"),
        ({"model.weights.json": b'{"weight_map": {"/a": "../a.weights.h5"}}'}, "outside"),
        ({"model.weights.json": b'{"weight_map": {"/a": "model_00000.weights.h5"}}'}, "no shard"),
    ],
    ids=range(5),
)
def test_shards_that_do_not_fit_their_index_are_refused(change, words):
    with pytest.raises(ptfile.CorruptError, match=words):
        ptfile.open(indexed({k: v for k, v in (shards() | change).items() if v}))


@pytest.mark.parametrize("pack", [folder, zipped])
@pytest.mark.parametrize("name", ["pytorch_model.bin", "best.pt"])
@pytest.mark.parametrize(
    ("held", "other"), [(files, "model.weights.h5"), (shards, "model.weights.json")]
)
def test_torch_weights_beside_keras_still_open(pack, name, held, other):
    source = pack({**held(), name: written()})
    with pytest.warns(ptfile.FileWarning, match=f"not read.*{other}"):
        assert signature(ptfile.load(source)) == signature(STATE)
    assert signature(ptfile.load(source, member=other)) == NAMED


def test_a_search_finds_each_model_once():
    put("all/m.keras", zipped(files()))
    shutil.move(folder(files()), "all/unpacked"), shutil.move(folder(shards()), "all/sharded")
    run("convert", "-r", "all", "--out-dir", "out")
    assert len(run("verify", "-r", "out", "--json")[0].splitlines()) == 3


def test_a_batch_converts_both_models_of_one_folder():
    folder(files() | {"model.safetensors": written(STATE, "safetensors")})
    run("convert", "-r", "d", "--out-dir", "out")
    assert signature(ptfile.load("out/model.weights.safetensors")) == NAMED
    assert ptfile.load("out/model.safetensors").keys() == STATE.keys()


@pytest.mark.parametrize("prefix", ["", "tf_model/"])
def test_an_index_of_hdf5_shards_opens_as_one_model(prefix):
    parts = {f"tf-{i}.h5": h5(dict([item])) for i, item in enumerate(WEIGHTS.items())}
    index = {"weight_map": {prefix + path: file for path, file in zip(WEIGHTS, parts, strict=True)}}
    found = signature(ptfile.load(folder(parts | {"tf.h5.index.json": json.dumps(index).encode()})))
    assert found == [(prefix.replace("/", ".") + name, *rest) for name, *rest in NAMED]


def function(module, name):
    return {"module": module, "class_name": "function", "config": name}


@pytest.mark.parametrize(
    ("layer", "code"),
    [
        (LAMBDA, ['the Lambda layer "twice"', "a marshalled Python function"]),
        ({"function": ["4w", None, None], "function_type": "lambda"}, ["a marshalled Python function"]),
        ({"function": "f", "function_type": "function", "module": "os"}, ["the function os.f"]),
        (function("os", "system"), ["the function os.system"]),
        (function("builtins", "eval"), ["the function builtins.eval"]),
        (function("keras.utils", "get_file"), ["the function keras.utils.get_file"]),
        ({"module": "keras.config", "class_name": "enable"}, ["the function keras.config.enable"]),
        ({"module": "kerasx", "class_name": "Dense"}, ["the class kerasx.Dense"]),
        ({"class_name": "TorchModuleWrapper"}, ["the TorchModuleWrapper layer, which holds a pickle"]),
        (function("builtins", "none") | {"registered_name": "print"}, ["the function builtins.print"]),
        ({"module": "keras.utils", "class_name": "No", "registered_name": "get_file"}, ["the function keras.utils.get_file"]),
        ({"module": "keras.layers", "class_name": "No", "registered_name": "Lambda"}, ["the Lambda layer"]),
        ({"module": "keras_hub.layers", "class_name": "Rotary", "registered_name": "keras_hub>Rotary"}, []),
        (function("builtins", "relu") | {"registered_name": "function"}, []),
        (function("builtins", "mean_squared_error"), []),
        (function("keras.activations", "gelu"), []),
        ({"module": "keras_hub.src.layers", "class_name": "Rotary", "name": "Lambda"}, []),
        ({"module": None, "class_name": "Mine", "config": {"dtype_type": []}}, []),
    ],
)  # fmt: skip
def test_scan_names_what_keras_could_run(layer, code):
    held = files(layer)
    for source in (zipped(held), folder(held), h5(model_config=held["config.json"].decode())):
        report = ptfile.scan(source)
        assert list(report.code) == code and report.ok == (not code)


@pytest.mark.parametrize(
    "change", [{"a.pt": written()}, {"model.weights.h5": b"junk"}], ids=["beside", "damaged"]
)
def test_other_files_do_not_hide_a_lambda_layer(change):
    assert "Lambda" in ptfile.scan(zipped(files(LAMBDA) | change)).code[0]


@pytest.mark.parametrize("weights", ["model.weights.npz", "model.weights.h5", "a.pt"])
def test_scan_judges_the_config_whatever_the_weights_are(weights):
    held = {"config.json": files(LAMBDA)["config.json"], weights: written(STATE, "npz")}
    assert "Lambda" in ptfile.scan(put("m.keras", zipped(held))).code[0]
    if weights != "a.pt":
        folder(held | {"model.safetensors": written(STATE, "safetensors")})
        assert "Lambda" in run("scan", "d", status=1)[0]
        assert "Lambda" in run("scan", "-r", "d", status=1)[0]


@pytest.mark.parametrize("has_h5py", [True, False])
def test_assets_are_scanned_but_are_not_the_model(has_h5py, monkeypatch):
    asset = zipped({"a/data.pkl": pickle.dumps(os.getcwd), "a/version": b"3"})
    held = files() | {"assets/x.pt": asset}
    assert ptfile.open(zipped(held)).format == "keras"
    folder(held | {"model.safetensors": written(STATE, "safetensors")})
    if not has_h5py:
        monkeypatch.setitem(sys.modules, "h5py", None)
    assert "getcwd" in run("scan", "d", status=1)[0]
    assert "getcwd" in run("scan", "-r", "d", status=1)[0]


def test_scan_looks_at_pickles_among_the_assets_and_at_a_broken_config():
    assert ptfile.scan(zipped(files() | {"assets/a.pkl": pickle.dumps(print)})).foreign
    source = zipped(files() | {"config.json": b"{"})
    assert len(ptfile.open(source)) == 2 and not ptfile.scan(source).ok


def test_without_h5py_scan_still_reads_the_config_and_says_what_it_left(monkeypatch):
    source, weights = zipped(files(LAMBDA)), h5()
    monkeypatch.setitem(sys.modules, "h5py", None)
    report = ptfile.scan(source)
    assert "Lambda" in report.code[0] and "ptfile[hdf5]" in report.problems[0].message
    for read in (ptfile.open, ptfile.verify):
        for each in (source, weights):
            with pytest.raises(ptfile.UsageError, match=r"h5py.*ptfile\[hdf5]"):
                read(each)


def test_a_layers_vocabulary_is_compared():
    old, new = (zipped(files() | {"assets/lookup/vocabulary.txt": text}) for text in (b"a", b"b"))
    assert list(ptfile.open(old)) == list(ptfile.open(zipped(files())))
    assert ptfile.diff(old, old, all_tensors=True).ok
    assert not ptfile.diff(old, new, all_tensors=True).ok
