"""A later run removes what a killed one left, and never what a live one is writing."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import ptfile
from ptfile.sources import leftovers, output

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
TREE = {f"w{i}": np.full(1000, i, "f4") for i in range(5)}


@pytest.fixture(params=["unnamed files", "named files"], autouse=True)
def file_system(request, monkeypatch):
    if request.param == "named files":
        monkeypatch.setattr(output, "_open_unnamed", lambda folder: None)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def write_shards(late=lambda: None):
    def progress(done, total):
        if 0.7 * total < done < 0.9 * total:
            late()

    ptfile.save(TREE, "out/", max_shard_size=4000, progress=progress)


def run_until_killed(*args):
    child = multiprocessing.get_context("fork").Process(target=write_shards, args=args)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL and hidden("*.tmp") + hidden("*.old")


def hidden(glob="*"):
    return list(Path("out").glob(f".{glob}"))


def test_a_later_run_removes_a_killed_ones_files_and_no_others():
    run_until_killed(die)
    (theirs := Path("out/.notes.0123456789abcdef.tmp")).touch()
    write_shards()
    assert hidden() == [theirs]


def test_a_live_runs_files_stay():
    def write_beside():
        before = hidden("*.tmp")
        ptfile.save(TREE, "out/other.npz")
        leftovers._remove_leftovers(os.path.realpath("out"))  # as another process would
        assert before and hidden("*.tmp") == before
        os.remove("out/other.npz")

    write_shards(write_beside)
    assert not hidden() and ptfile.diff("out", TREE).ok


def test_another_machines_files_stay_until_they_have_long_been_quiet(monkeypatch):
    run_until_killed(die)
    monkeypatch.setattr(leftovers, "_OWN_MACHINE", ".00000000")
    write_shards()
    assert hidden("*.tmp")
    for file in hidden():
        os.utime(file, (0, time.time() - 2 * leftovers.QUIET_SECONDS))
    write_shards()
    assert not hidden()


def test_the_old_files_go_only_if_the_new_ones_had_their_names(monkeypatch):
    write_shards()
    with monkeypatch.context() as patched:
        patched.setattr(output.FileOutput, "drop_former", die)
        run_until_killed()
    write_shards()
    assert not hidden()
    with monkeypatch.context() as patched:
        patched.setattr(output.FileOutput, "commit", die)
        run_until_killed()
    with pytest.warns(ptfile.FileWarning, match="may be the only copies"):
        write_shards()
    assert len(hidden("*.old")) == len(hidden("*.tmp")) == 6
