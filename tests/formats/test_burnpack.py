"""Burnpack, which no Python library reads: files are put together here, after burn's layout."""

import pickle
import struct

import numpy as np
import pytest

import ptfile
from tests.formats.cbor_files import cbor, found_and_expected
from tests.support import FIXTURES, put, quiet, signature

SAMPLES = FIXTURES / "neighbours" / "burnpack"
RAMP = np.arange(1, 65, dtype="f4")


def burnpack(arrays, alignment=256, changes=None, **more):
    body, tensors = b"", {}
    for name, array in arrays.items():
        body += bytes(-len(body) % alignment)
        span = [len(body), len(body) + array.nbytes]
        tensors[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": span}
        tensors[name] |= (changes or {}).get(name, {})
        body += array.tobytes()
    index = cbor({"tensors": tensors, **more})
    head = b"NRUB" + struct.pack("<HI", 1, len(index)) + index
    return head + bytes(-len(head) % alignment) + body


def salvaged(data):
    with quiet():
        ptfile.convert(data, "out.safetensors", salvage=True, force=True)
    return signature(ptfile.load("out.safetensors"))


@pytest.mark.parametrize("name", ["bool", "burn019", "dtypes"])
def test_every_type_and_release_gives_the_stored_answers(name):
    found, expected = found_and_expected(SAMPLES / f"{name}.bpk")
    assert found == expected


def test_metadata_and_scalars_are_kept():
    scalars = {"step": {"UInt": 7}, "lr": {"Float": 0.1}}
    with ptfile.open(burnpack({"w": RAMP}, metadata={"by": "me"}, scalars=scalars)) as checkpoint:
        assert checkpoint.metadata == {"by": "me", "scalars.step": 7, "scalars.lr": 0.1}


def test_a_bool_of_four_bytes_is_true_wherever_a_bit_is_set():
    words = np.array([[0, 1], [256, 2**31]], "u4")
    path = put("a.bpk", burnpack({"m": words}, changes={"m": {"dtype": {"Bool": "U32"}}}))
    with ptfile.open(path) as checkpoint:
        assert pickle.loads(pickle.dumps(checkpoint["m"])).numpy().tolist() == (words != 0).tolist()


@pytest.mark.parametrize("alignment", [1, 256])
@pytest.mark.parametrize("length", [3, 64])
def test_a_cut_file_is_truncated_and_its_whole_tensors_are_salvaged(alignment, length):
    data = burnpack({"a": RAMP[:length], "b": -RAMP}, alignment)
    with pytest.raises(ptfile.TruncatedError):
        ptfile.open(data[:-1])
    assert salvaged(data[:-250]) == signature({"a": RAMP[:length]})


def test_a_padded_file_cut_to_the_size_of_an_unpadded_one_is_not_misread_in_silence():
    def cut(arrays):
        data = burnpack(arrays)
        return data[: len(data) - -(10 + int.from_bytes(data[6:10], "little")) % 256]

    with pytest.raises(ptfile.TruncatedError):
        ptfile.open(cut({"a": RAMP[:3], "b": RAMP}))
    with pytest.warns(ptfile.FileWarning, match="did not pad"):
        ptfile.load(cut({"b": RAMP}))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"dtype": {"QFloat": {"value": "Q8S"}}}, ptfile.UnsupportedError, "QFloat"),
        ({"dtype": "F128"}, ptfile.UnsupportedError, "F128"),
        ({"shape": [65]}, ptfile.CorruptError, "do not fit"),
        ({"shape": None}, ptfile.CorruptError, "shape"),
        ({"data_offsets": [516, 772]}, ptfile.TruncatedError, "truncated"),
    ],
)
def test_a_bad_entry_is_refused_and_the_rest_is_salvaged(change, error, words):
    data = burnpack({"a": RAMP[:3], "b": RAMP}, 1, {"b": change})
    with pytest.raises(error, match=words):
        ptfile.load(data)
    assert salvaged(data) == signature({"a": RAMP[:3]})


def test_tensors_that_overlap_are_refused():
    data = burnpack({"a": RAMP, "b": RAMP}, changes={"a": {"data_offsets": [256, 512]}})
    with pytest.raises(ptfile.CorruptError, match="overlap"):
        ptfile.open(data)


def test_a_file_without_tensors_opens_and_a_later_version_does_not():
    assert ptfile.load(burnpack({})) == ptfile.load(burnpack({}, 1)) == {}
    with pytest.raises(ptfile.UnsupportedError, match="version 2"):
        ptfile.open(b"NRUB\2" + burnpack({})[5:])
