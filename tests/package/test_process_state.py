"""The state of the caller's process changes no result, and is left as it was."""

import ctypes
import gc
import inspect
import os
import platform
import sys
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import torch

import ptfile
from ptfile import collector, float_mode, lazy
from ptfile.kernels import backend
from tests.support import written

ROUNDINGS = {"down": 0x400, "up": 0x800, "to zero": 0xC00}  # as fenv.h has them on x86


@contextmanager
def in_mode(mode):
    if sys.platform != "linux" or platform.machine() != "x86_64":
        pytest.skip("the modes are set as on x86-64 Linux")
    change = torch.set_flush_denormal if mode == "flush" else ctypes.CDLL(None).fesetround
    change(ROUNDINGS.get(mode, True))
    try:
        yield
        assert not float_mode.is_default()
    finally:
        change(False)


@pytest.mark.parametrize("kernels", dict.fromkeys(["numpy", backend.CHOICES[-1]]))
@pytest.mark.parametrize("mode", ["flush", *ROUNDINGS])
def test_no_result_depends_on_the_floating_point_mode(mode, kernels, monkeypatch):
    monkeypatch.setattr(backend, "chosen", lambda: kernels)
    random = np.random.default_rng(0)
    scales = {"tiny": 1e-40, "small": 1e-6, "plain": 1}
    trees = [
        {n: (random.normal(size=60_000) * s).astype("f4") for n, s in scales.items()} for _ in "ab"
    ]
    files = [written(tree, "safetensors") for tree in trees]

    def compute():
        ptfile.merge(files, "sum.safetensors", weights=[0.3, 0.7], threads=2, force=True)
        ptfile.convert(files[0], "half.safetensors", dtype="float16", threads=2, force=True)
        total = lazy.weighted_sum([tree["tiny"] for tree in trees], [0.3, 0.7])
        return [
            [ptfile.hash(f"{name}.safetensors") for name in ("sum", "half")],
            ptfile.diff(*files, threads=2),
            ptfile.stats(files[0], threads=2),
            [array.tobytes() for array in (total.numpy(), total[:9], np.asarray(total, "f8"))],
        ]

    with in_mode(mode):
        found = compute()
    assert found == compute()


def test_every_public_call_sets_the_mode():
    calls = {name for name in ptfile.__all__ if inspect.isfunction(getattr(ptfile, name))}
    guard = float_mode.in_default_float_mode(print).__code__
    assert {n for n in calls if getattr(ptfile, n).__code__ is not guard} == {"batch", "flatten"}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_fork_beside_an_opening_thread_collects_as_its_parent_does(is_enabled):
    steps = threading.Barrier(2)

    def build():
        with collector.Paused():
            steps.wait()
            steps.wait()

    (gc.enable if is_enabled else gc.disable)()
    (thread := threading.Thread(target=build)).start()
    steps.wait()
    if not (child := os.fork()):
        at_once = gc.isenabled()
        with collector.Paused():
            pass
        os._exit(at_once + gc.isenabled())
    steps.wait()
    thread.join()
    gc.enable()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2 * is_enabled


@pytest.mark.parametrize("operation", ["convert", "diff", "match"])
@pytest.mark.parametrize("fails", [False, True])
def test_the_collector_runs_while_many_tensors_are_read_and_is_left_as_it_was(
    operation, fails, tmp_path, monkeypatch
):
    monkeypatch.setattr(collector, "MANY_TENSORS", 3)
    source, states = written({f"w{i}": torch.arange(9.0) + 9 * i for i in range(9)}), set()

    def note(*_):
        states.add((gc.isenabled(), gc.get_freeze_count() > 0))
        if fails:
            raise ZeroDivisionError

    other = tmp_path / "out.safetensors" if operation == "convert" else source
    with suppress(ZeroDivisionError):
        getattr(ptfile, operation)(source, other, progress=note)
    assert states == {(True, True)}
    assert gc.isenabled() and not gc.get_freeze_count()
