"""A real Dask cluster on loopback, one of whose two workers is killed in the middle of a run."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from distributed import Client

import ptfile
from tests.support import files_here, put, signature, written
from tests.webserver import WebServer

DASK = [sys.executable, "-m", "dask"]
LOCAL = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ExitStack() as stack:

        def start(*words):
            process = stack.enter_context(
                subprocess.Popen([*DASK, *words], stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
            return process

        place = ["--scheduler-file", os.path.abspath("scheduler.json")]
        start("scheduler", "--port", "0", *LOCAL, *place)
        workers = [
            start("worker", "--no-nanny", "--nthreads", "1", *LOCAL, *place) for _ in range(2)
        ]
        client = stack.enter_context(
            Client(scheduler_file=place[1], timeout=120, set_as_default=False)
        )
        client.wait_for_workers(2, timeout=120)
        yield client, workers


def test_no_file_is_lost_when_a_worker_dies(cluster):
    client, workers = cluster
    trees = {f"m{i}": {"w": np.full((500, 200), i)} for i in range(16)}
    for name, tree in trees.items():
        put(f"store/{name}.pt", written(tree))
    with ptfile.open("store/m3.pt") as checkpoint:
        assert client.submit(lambda t: t[7, :2].tolist(), checkpoint["w"]).result() == [3, 3]
    with WebServer(Path("store").absolute(), delay=0.05) as web:
        sources = [f"{web.url}/{name}.pt" for name in trees]
        options = ["--out-dir", "out", "--json", "--scheduler", client.scheduler.address]
        command = [sys.executable, "-m", "ptfile", "convert", *sources, *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            lines = [process.stdout.readline() for _ in range(3)]
            time.sleep(0.08)  # into the next files
            workers[0].kill()
            assert process.poll() is None
            lines += process.stdout.readlines()
    assert process.returncode == 0
    assert sorted(json.loads(line)["file"] for line in lines) == sorted(sources)
    os.chdir("out")
    assert [name for name in files_here() if name[0] != "."] == sorted(
        f"{name}.safetensors" for name in trees
    )
    for name, tree in trees.items():
        assert signature(ptfile.load(f"{name}.safetensors")) == signature(tree)
