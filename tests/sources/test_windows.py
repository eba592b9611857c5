"""What Windows does differently. These hold on every system; scripts/test-under-wine runs them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ptfile
from tests.support import FORMATS, STATE, files_here, put, run, signature, streamed, written

on_windows = pytest.mark.skipif(os.name != "nt", reason="only Windows behaves so")
COMMAND = [sys.executable, "-m", "ptfile"]


def output_of(*words, encoding=""):
    environment = {**os.environ, "PYTHONIOENCODING": encoding}
    done = subprocess.run([*COMMAND, *words], input=b"", capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("format", FORMATS)
def test_an_open_checkpoint_is_saved_over_and_still_reads_as_it_was(format):
    path = put("模型.bin", written(STATE, format))
    kept = {"stem.weight": STATE["stem.weight"]}
    with ptfile.open(path) as opened:
        ptfile.save({name: opened[name] for name in kept}, path, format=format)
        assert signature(opened.tree) == signature(STATE)
    assert signature(ptfile.load(path)) == signature(kept)
    assert files_here() == [path]


def test_a_mapped_file_is_saved_over():
    arrays = ptfile.load(put("m.pt", written()), mmap=True)
    ptfile.save({"only": arrays["norm.steps"]}, "m.pt")
    assert signature(arrays) == signature(STATE)
    del arrays
    assert list(ptfile.load("m.pt")) == ["only"]
    assert files_here() == ["m.pt"]


def test_shards_are_converted_in_place():
    ptfile.convert(written(), "out", max_shard_size=100)
    before = sorted(os.listdir("out"))
    ptfile.convert("out", "out", max_shard_size=100, rename="stem=root", force=True)
    assert "root.weight" in ptfile.load("out")
    assert sorted(os.listdir("out")) == before


@on_windows
def test_a_target_that_another_holds_open_is_named_and_unharmed():
    with open(put("m.pt", written()), "rb"), pytest.raises(OSError, match=r"close it.*m\.pt"):
        ptfile.save({}, "m.pt")
    assert Path("m.pt").read_bytes() == written()
    assert files_here() == ["m.pt"]


@pytest.mark.parametrize(
    "words", ["ls", "info", "show", "verify", "scan", "stats", "diff m1.pt", "convert --dry-run"]
)
def test_every_command_takes_a_glob_for_its_file(words):
    put("m1.pt", written())
    target = ["out.npz"] if words.startswith("convert") else []
    assert run(*words.split(), "m?.p*", *target) == run(*words.split(), "m1.pt", *target)


def test_ls_takes_a_glob_without_options_too():
    put("m1.pt", written())
    assert b"stem.weight" in output_of("ls", "*.pt")


def test_a_name_that_exists_is_no_glob():
    put("m1.pt", written())
    assert "mine" in run("ls", put("m[1].pt", written({"mine": np.ones(1)})))[0]


def test_one_glob_gives_diff_both_files():
    put("e1.pt", written())
    assert "matches two files, not 1" in run("diff", "e*.pt", status=2)[1]
    put("e2.pt", written({"new": np.ones(1)}))
    assert run("diff", "e*.pt", status=1) == run("diff", "e1.pt", "e2.pt", status=1)


def test_a_glob_for_one_file_must_match_one():
    assert "no file matches" in run("show", "*.pt", status=2)[1]
    put("a.pt", written())
    put("b.pt", written({}))
    assert "matches 2 files" in run("convert", "*.pt", "c.pt", "--force", status=2)[1]
    assert files_here() == ["a.pt", "b.pt"]


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_the_tree_is_drawn_in_ascii_where_lines_cannot_be(encoding):
    put("m.pt", written({"a": {"b": 1, "c": 2}, "d": 3}))
    lines = output_of("show", "m.pt", encoding=encoding).decode("ascii").splitlines()
    assert lines[-4:] == ["|- a", "|  |- b: 1", "|  `- c: 2", "`- d: 3"]


@on_windows
@pytest.mark.parametrize("command", ["ls", "show", "stats"])
def test_redirected_names_are_utf8(command):
    text = output_of(command, put("m.pt", written({"权重": np.ones(1)}))).decode()
    assert "权重" in text
    assert text.replace("权重", "").isascii()


def test_a_pipe_gets_the_bytes_of_a_streamed_npz():
    put("m.pt", written())
    assert output_of("convert", "m.pt", "-", "--format", "npz") == streamed(STATE, "npz")


@pytest.mark.parametrize(
    ("words", "status", "errors"),
    [
        ("ls m.pt", 0, []),
        ("--help", 1, []),
        ("convert m.pt - --format npz", 2, [b"error: the pipe was closed before all was written"]),
    ],
)
def test_a_closed_pipe_is_known_for_one(words, status, errors):
    put("m.pt", written())
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        command = [*COMMAND, *words.split()]
        done = subprocess.run(command, input=b"", stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr.splitlines()) == (status, errors)
