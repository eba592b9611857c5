"""Files from old releases of torch, from other libraries, and from every release of ptfile."""

import hashlib
import json
import os

import numpy as np
import pytest

import ptfile
from ptfile.formats.table import WRITABLE
from tests.support import FIXTURES, FORMATS, STATE, ported, signature, streamed

CASES = sorted(FIXTURES.glob("*/*.expected.json"))
CASE = pytest.mark.parametrize(
    "answers", CASES, ids=lambda path: f"{path.parent.name}/{path.name[:-14]}"
)


def digests(tensors):
    found = {}
    for name, tensor in tensors.items():
        if getattr(tensor, "device", "") == "meta":
            values = None
        elif isinstance(tensor, np.ndarray):
            values = tensor
        else:
            values = tensor.dequantize() if tensor.dtype.kind == "q" else tensor.to_dense()
        digest = None if values is None else hashlib.sha256(values.tobytes()).hexdigest()
        found[name] = (tensor.dtype.name, list(tensor.shape), digest)
    return found


@CASE
def test_a_file_gives_what_its_writer_held(answers):
    path, expected = str(answers).removesuffix(".expected.json"), json.loads(answers.read_text())
    wanted = {n: (t["dtype"], t["shape"], t["sha256"]) for n, t in expected["tensors"].items()}
    with ptfile.open(path) as checkpoint:
        assert digests(checkpoint) == wanted
    assert digests(ptfile.flatten(ptfile.load(path))) == wanted
    assert ptfile.verify(path).ok
    ptfile.convert(path, "clean.pt")
    assert digests(ptfile.open("clean.pt")) == wanted
    if "torch_weights_only" in expected:
        assert ptfile.scan(path).weights_only is expected["torch_weights_only"]


@pytest.mark.parametrize("release", sorted(FIXTURES.glob("ptfile-*")), ids=lambda path: path.name)
def test_what_a_release_of_ptfile_wrote_still_opens(release):
    assert set(os.listdir(release)) >= {*(f"{name}.bin" for name in FORMATS), "shards"}
    for path in release.iterdir():
        assert signature(ptfile.flatten(ptfile.load(path))) == signature(STATE)


def test_this_release_keeps_a_file_from_each_writer():
    kept = FIXTURES / f"ptfile-{ptfile.__version__.rpartition('.')[0]}"
    assert {path.stem for path in kept.iterdir()} >= set(WRITABLE)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("maps/learnt-*")), ids=lambda path: path.name)
def test_a_map_that_a_release_learnt_still_converts(path):
    tuned = {name: value * 2 for name, value in STATE.items()}
    ptfile.convert(tuned, "out.npz", map=path)
    assert ptfile.diff("out.npz", ported(tuned)).ok


@pytest.mark.parametrize("format", FORMATS)
def test_the_same_tree_gives_the_same_bytes_as_it_did(format):
    assert streamed(STATE, format) == (FIXTURES / "ptfile-0.1" / f"{format}.bin").read_bytes()
