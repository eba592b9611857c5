"""PaddlePaddle's pickles: bfloat16 as uint16, and large arrays in pieces."""

import hashlib
import json
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ptfile
from tests.support import FIXTURES, quiet, signature

SAMPLE = FIXTURES / "neighbours" / "paddle" / "bfloat16.pdparams"
W = np.arange(12).reshape(3, 4).astype(ml_dtypes.bfloat16)
NOTES = {"OriginShape": (3, 4), "slices": ["w@@.0", "w@@.1"]}


def cut_up(**notes):
    bits = W.view("u2").ravel()
    tree = {
        "StructuredToParameterName@@": {"w": "linear_0.w_0"},
        "w@@.0": bits[:7],
        "w@@.1": bits[7:],
    }
    return pickle.dumps(tree | {"UnpackBigParamInfor@@": {"w": NOTES | notes}}, 2)


def test_uint16_is_bfloat16_as_paddle_loads_it():
    expected = json.loads(Path(f"{SAMPLE}.expected.json").read_text())["tensors"]
    found = {
        name: {"dtype": dtype, "shape": list(shape), "sha256": hashlib.sha256(data).hexdigest()}
        for name, dtype, shape, data in signature(ptfile.load(SAMPLE))
    }
    assert found == expected


def test_another_pickles_uint16_stays():
    assert ptfile.load(pickle.dumps({"w": W.view("u2")}))["w"].dtype == "uint16"


def test_a_kept_file_has_uint16_again():
    with quiet():
        ptfile.convert(SAMPLE, "converted.pdparams", objects="keep")
        ptfile.save(ptfile.load(SAMPLE), "saved.pdparams", format="pickle", objects="keep")
        ptfile.convert(cut_up(), "joined.pdparams", format="pickle", objects="keep")
    original = signature(pickle.loads(SAMPLE.read_bytes()))
    for name, wanted in [
        ("converted", original),
        ("saved", original),
        ("joined", signature({"w": W.view("u2")})),
    ]:
        tree = pickle.loads(Path(f"{name}.pdparams").read_bytes())
        assert signature(tree) == wanted


def test_pieces_are_joined():
    tree = ptfile.load(cut_up())
    assert list(tree) == ["StructuredToParameterName@@", "w"] and type(tree["w"]) is np.ndarray
    assert signature(tree) == signature({"w": W})


@pytest.mark.parametrize(
    "notes", [{"slices": ["w@@.0"]}, {"slices": ["w@@.0"] * 2}, {"slices": 3}, {"OriginShape": "x"}]
)
def test_pieces_that_do_not_fit_are_refused(notes):
    with pytest.raises(ptfile.CorruptError):
        ptfile.open(cut_up(**notes))
