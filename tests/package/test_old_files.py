"""Files from old releases of torch, from other libraries, and from every release of ptfile."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import ptfile
from ptfile.formats.table import WRITABLE
from tests.fixtures.make.records import COMMANDS, SOURCE, portable_stamps
from tests.support import FIXTURES, FORMATS, STATE, ported, run, signature, streamed, written

WEIGHT = np.arange(-64, 64, dtype="f4").reshape(4, 32) / 8  # as in fixtures/make/models.py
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


@pytest.mark.parametrize("format", WRITABLE)
def test_the_newest_file_that_is_kept_of_a_writer_is_what_it_writes_today(format):
    newest = max(FIXTURES.glob(f"ptfile-*/{format}.bin"))
    assert written(STATE, format) == newest.read_bytes()


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("maps/learnt-*")), ids=lambda path: path.name)
def test_a_map_that_a_release_learnt_still_converts(path):
    tuned = {name: value * 2 for name, value in STATE.items()}
    ptfile.convert(tuned, "out.npz", map=path)
    assert ptfile.diff("out.npz", ported(tuned)).ok


@pytest.mark.parametrize("format", FORMATS)
def test_the_same_tree_gives_the_same_bytes_as_it_did(format):
    assert streamed(STATE, format) == (FIXTURES / "ptfile-0.1" / f"{format}.bin").read_bytes()


def each_kept(pattern):
    paths = sorted(FIXTURES.glob(f"released-*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("kept", paths, ids=lambda path: str(path.relative_to(FIXTURES)))


@each_kept("out-dir/*")
def test_out_dir_trusts_the_record_of_a_release(kept):
    shutil.copytree(kept, kept.name)
    shutil.copy(SOURCE, "model.pt")
    with portable_stamps():
        assert "skipped" in "".join(run(*COMMANDS[kept.name]))
    shutil.copytree(kept, kept.name, dirs_exist_ok=True)
    ptfile.save(tuned := {name: value * 2 for name, value in STATE.items()}, "model.pt")
    with portable_stamps():  # without a record, it would ask for --force
        run(*COMMANDS[kept.name])
    (output,) = Path(kept.name).glob("model*")
    assert ptfile.diff(output, tuned).ok


@each_kept("joined-adapter")
def test_an_adapter_that_a_release_joined_still_folds(kept):
    ptfile.convert({"fc.weight": WEIGHT}, "folded.npz", lora=kept)
    np.testing.assert_array_equal(np.load("folded.npz")["fc.weight"], WEIGHT + 0.5 * 2 + 0.25 * 8)


@each_kept("filled/*")
def test_a_template_that_a_release_filled_opens_and_is_filled_alike(kept):
    if package := {".gguf": "gguf", ".h5": "h5py"}.get(kept.suffix):
        pytest.importorskip(package)
    slash, tolerance = "/" * kept.is_dir(), {"fp8": 0.3, "q8_0.gguf": 0.04}.get(kept.name, 0)
    ptfile.convert(kept, "dense.npz", densify=True, include="fc.weight")
    np.testing.assert_allclose(np.load("dense.npz")["fc.weight"], WEIGHT, rtol=0, atol=tolerance)
    other, again = f"other-{kept.name}{slash}", f"again-{kept.name}{slash}"
    ptfile.convert({"fc.weight": WEIGHT * 3 + 1}, other, like=kept)
    ptfile.convert({"fc.weight": WEIGHT}, again, like=other)
    assert read_files(Path(again)) == read_files(kept) != read_files(Path(other))


def read_files(path):
    return [file.read_bytes() for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
