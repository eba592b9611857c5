"""A dropped checkpoint gives back its descriptors without the cyclic collector."""

import gc
import gzip
import os
import shutil
import tarfile
import zipfile
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path

import numpy as np
import pytest

import ptfile
from tests.formats.test_format_contract import ROWS, sample
from tests.support import FIXTURES, STATE, flipped, members, put, written, zipped
from tests.webserver import WebServer

pytestmark = [
    pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it lists /proc/self/fd"),
    pytest.mark.filterwarnings("ignore::ptfile.FileWarning"),
]
LARGE = {"w": np.arange(600_000, dtype="f4")}  # too large to be spooled in memory


def open_files():
    found = set()
    for number in os.listdir("/proc/self/fd"):
        if os.path.isfile(link := f"/proc/self/fd/{number}"):
            found.add((number, os.readlink(link)))
    return found


@contextmanager
def nothing_left_open():
    gc.disable()
    try:
        before = open_files()
        yield
        assert not open_files() - before
    finally:
        gc.enable()


def check_dropping(source):
    with nothing_left_open():
        checkpoint = ptfile.open(source)
        wanted = [tensor.to_dense().tobytes() for tensor in checkpoint.values()]
        del checkpoint
    with nothing_left_open():
        tensor = next(iter(ptfile.open(source).values()))
        assert tensor.to_dense().tobytes() == wanted[0]
        del tensor


@ROWS
def test_every_format_lets_go_alone_in_a_folder_and_in_an_archive(row):
    check_dropping(sample(row))
    check_dropping("runs")
    for kind in ("zip", "gztar"):
        check_dropping(shutil.make_archive("packed", kind, "runs"))


@pytest.mark.parametrize("name", ["dtensor.pt", "lightning.ckpt", "sparse_compressed.pt"])
def test_files_with_objects_let_go(name):
    with nothing_left_open():
        assert len(ptfile.open(FIXTURES / "torch-2.13" / name))


def test_temporary_files_are_let_go(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    data = written(LARGE)
    check_dropping(put("a.pt.gz", gzip.compress(data, 1)))
    check_dropping(put("a.zip", zipped({"a.pt": data}, zipfile.ZIP_DEFLATED)))
    check_dropping([put("a.pt.part1", data[:999]), put("a.pt.part2", data[999:])])
    with WebServer(Path(put("web/a.pt", data)).parent.absolute()) as web:
        web.honours_ranges = False
        with nothing_left_open():
            assert ptfile.open(f"{web.url}/a.pt")["w"][7] == 7
            web.shutdown()


def test_a_deflated_record_that_is_half_read_lets_go():
    put("a.pt", zipped(members(written(LARGE)), zipfile.ZIP_DEFLATED))
    with nothing_left_open():
        assert ptfile.open("a.pt")["w"][7] == 7


def test_an_archive_with_other_files_lets_go():
    put("in/a.pt", written())
    put("in/broken.pt", written()[:200])
    put("in/notes.txt", b"hello")
    with tarfile.open("a.tar", "w") as archive:
        archive.add("in")
    for source in ("in", "a.tar"):
        with nothing_left_open():
            assert len(ptfile.open(source, member="a.pt")) == len(STATE)


def test_a_failed_read_keeps_nothing_open():
    put("a.pt", flipped(written(LARGE), 1_000_000))
    with nothing_left_open(), suppress(ptfile.ChecksumError):
        ptfile.open("a.pt")["w"].numpy()
        pytest.fail("the damage was missed")


def test_a_copy_lets_go():
    put("a.pt", written())
    with nothing_left_open():
        assert copy(ptfile.open("a.pt"))["norm.steps"][0] == 3


def test_a_tensor_outlives_its_checkpoint_and_its_files_name():
    tensor = ptfile.open(put("a.pt", written()))["norm.steps"]
    os.remove("a.pt")
    assert tensor.numpy().tolist() == STATE["norm.steps"].tolist()
