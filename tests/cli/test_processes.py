"""Workers that die, a scheduler that is lost, signals, and warnings from other processes."""

import errno
import io
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import numpy as np
import psutil
import pytest

import ptfile
from ptfile.cli.terminal import status_of
from tests.cli.test_cluster import cluster  # noqa: F401
from tests.support import STATE, put, run, written
from tests.webserver import WebServer

posix = pytest.mark.skipif(os.name != "posix", reason="it sends signals")
PTFILE = [sys.executable, "-m", "ptfile"]

# The command, in which the third shard of any model waits for the file `go`. Spawned workers import
# this script too. While it cleans up, it signals itself again and again.
PAUSING = """
import os, signal, sys, time
from pathlib import Path
from ptfile.cli.main import main

unlink = os.unlink

def signalled_unlink(path):
    if not os.path.exists("go"):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.raise_signal(number)
    unlink(path)

def pause(event, args):
    if event in ("open", "os.link") and ".model-00003" in str(args[:2]):
        Path(f"paused-{os.getpid()}-{Path(str(args[event != 'open'])).parent.name}").touch()
        while not os.path.exists("go"):
            time.sleep(0.01)

os.unlink = signalled_unlink
sys.addaudithook(pause)
if __name__ == "__main__":
    main()
"""


def until(condition):
    for _ in range(6000):
        if found := condition():
            return found
        time.sleep(0.01)
    pytest.fail("it never happened")


@contextmanager
def started(command, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def paused(jobs, ignoring=(), **options):
    """Yields the command, and the ids of the processes that are part way through each model."""

    def set_signals():
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN if number in ignoring else signal.SIG_DFL)

    sources = [put(f"{name}.pt", written()) for name in "abcd"]
    words = ["--out-dir", "out", "--max-shard-size", "1", "--json", "--jobs", str(jobs)]
    command = [sys.executable, put("pausing.py", PAUSING.encode()), "convert", *sources, *words]
    with started(command, preexec_fn=set_signals, **options) as process:
        until(lambda: len(list(Path().glob("paused-*"))) == jobs)
        marks = [path.name.split("-") for path in Path().glob("paused-*")]
        assert list(Path("out").glob("*/.*.tmp"))
        yield process, {name: int(pid) for _, pid, name in marks}


def outputs():
    return [path for path in Path("out").rglob("*") if path.is_file()]


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@posix
@pytest.mark.parametrize(("jobs", "whole_group"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_leaves_no_file_and_no_worker_however_many_follow(name, jobs, whole_group):
    number = signal.Signals[name]
    with paused(jobs) as (process, pids):
        (os.killpg if whole_group else os.kill)(process.pid, number)
        assert process.wait(60) == 128 + number
        assert not outputs() and all(map(is_gone, pids.values()))
        assert "Traceback" not in process.stderr.read()


@posix
def test_a_terminal_that_has_hung_up_does_not_change_the_status():
    near, far = os.openpty()
    with paused(1, stdout=far, stderr=far) as (process, _):
        os.close(near)
        os.close(far)
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 129 and not outputs()


@posix
def test_the_workers_of_a_killed_command_clean_up_and_end():
    with paused(2, ignoring=[signal.SIGINT, signal.SIGTERM]) as (process, pids):
        process.kill()
        until(lambda: all(map(is_gone, pids.values())))
    assert not outputs()


@posix
def test_a_signal_that_was_ignored_stays_ignored():
    with paused(2, ignoring=[signal.SIGHUP]) as (process, _):
        os.killpg(process.pid, signal.SIGHUP)
        put("go", b"")
        assert process.wait(60) == 0
    assert all(ptfile.load(f"out/{name}").keys() == STATE.keys() for name in "abcd")


@posix
def test_a_killed_worker_fails_its_own_file_alone():
    with paused(2) as (process, pids):
        os.kill(pids["b"], signal.SIGKILL)
        put("go", b"")
        out, err = process.communicate(timeout=60)
    reports = {report["file"]: report["ok"] for report in map(json.loads, out.splitlines())}
    assert reports == {"a.pt": True, "b.pt": False, "c.pt": True, "d.pt": True}
    assert process.returncode == 2 and "b.pt: the process that worked on it was killed" in err


def test_more_jobs_than_windows_can_wait_for_at_once_are_taken():
    assert run("verify", put("a.pt", written()), "--jobs", 100)[0].count("ok") == 1


def test_the_library_leaves_signals_alone():
    numbers = (signal.SIGINT, signal.SIGTERM)
    seen, before = set(), tuple(map(signal.getsignal, numbers))
    ptfile.save(STATE, "a.pt", progress=lambda *_: seen.add(tuple(map(signal.getsignal, numbers))))
    assert seen == {before}


@posix
def test_sigterm_aborts_a_multipart_upload(monkeypatch):
    seen = []

    class Store(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            seen.append((self.command, "uploadId=u7" in self.path))
            if self.command == "PUT":
                process.terminate()
                until(lambda: ("DELETE", True) in seen)
            body = b"<R><UploadId>u7</UploadId></R>" if self.command == "POST" else b""
            self.send_response({"POST": 200, "PUT": 200, "DELETE": 204}.get(self.command, 404))
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_HEAD = do_GET = do_PUT = do_POST = do_DELETE = answer

    for name in ("CONFIG_FILE", "SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(f"AWS_{name}", os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    ptfile.save({"w": np.zeros(20 << 20, "u1")}, "a.pt")
    with WebServer(".") as web:
        web.RequestHandlerClass = Store
        options = [f"endpoint_url={web.url}", "key=dummy", "secret=dummy"]
        words = [word for option in options for word in ("--storage-option", option)]
        with started([*PTFILE, "convert", "a.pt", "s3://b/a.pt", "--force", *words]) as process:
            assert process.wait(60) == 143
    assert ("DELETE", True) in seen and ("POST", True) not in seen


def models_that_warn():
    index = json.dumps({"weight_map": {"stem.weight": "s.safetensors"}}).encode()
    for name in "abc":
        put(f"{name}/s.safetensors", written(format="safetensors"))
        put(f"{name}/model.safetensors.index.json", index)
    return [os.path.abspath(name) for name in "abc"]


def check_each_warns_once(executor):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert all(report.ok for report in ptfile.batch("info", models_that_warn(), executor))
    texts = [str(each.message) for each in caught if each.category is ptfile.FileWarning]
    assert len(texts) == len(set(texts)) == 3


def test_a_batch_gives_each_warning_once_on_any_executor():
    check_each_warns_once(None)
    with ThreadPoolExecutor(2) as threads:
        check_each_warns_once(threads)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        check_each_warns_once(processes)
        with pytest.warns(UserWarning, match="of my own"):
            ptfile.batch(warnings.warn, ["of my own"], processes)
        with warnings.catch_warnings():
            warnings.simplefilter("error", ptfile.FileWarning)
            assert not any(r.ok for r in ptfile.batch("info", models_that_warn(), processes))


@pytest.mark.parametrize("option", ["include", "exclude"])
def test_a_batch_gives_every_source_all_of_an_iterator(option):
    files = [put(name, written()) for name in ("a.pt", "b.pt")]
    wanted = ptfile.hash(files[0], **{option: ["stem.*"]}).digest
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        for executor in (None, processes):
            reports = ptfile.batch("hash", files, executor, **{option: (g for g in ["stem.*"])})
            assert [report.digest for report in reports] == [wanted, wanted]


def test_a_batch_passes_an_open_file_on_as_it_is():
    with open(put("log.txt", b"a line")) as file:
        assert ptfile.batch(lambda _, log: log, ["a.pt"], log=file) == [file]


def test_jobs_give_each_warning_once():
    err = run("convert", *models_that_warn(), "--out-dir", "out", "--jobs", 2)[1]
    assert err.count("omits") == 3


def test_a_batch_reports_what_its_executor_dropped():
    with ThreadPoolExecutor(1) as pool:

        def stop(source):
            time.sleep(0.2)
            pool.shutdown(wait=False, cancel_futures=True)

        first, second = ptfile.batch(stop, ["a.pt", "b.pt"], pool)
    assert first is None and "dropped" in second.problems[0].message


def test_a_cluster_gives_its_warnings_and_its_loss_is_a_failure(cluster):  # noqa: F811
    client, _ = cluster
    where = ["--scheduler", client.scheduler.address]
    check_each_warns_once(client.get_executor(pure=False))
    assert run("convert", *models_that_warn(), "--out-dir", "out", *where)[1].count("omits") == 3
    scheduler = client.run_on_scheduler(os.getpid)
    client.close()
    with WebServer(".", delay=0.3) as web:
        urls = [f"{web.url}/{put(f'{n}.pt', written())}" for n in range(20)]
        with started([*PTFILE, "verify", *urls, "--json", *where]) as process:
            until(lambda: web.requests)
            psutil.Process(scheduler).kill()
            out, err = process.communicate(timeout=60)
    assert process.returncode == 2 and "was lost" in err and "Traceback" not in err
    assert sorted(json.loads(line)["file"] for line in out.splitlines()) == sorted(urls)


@pytest.mark.parametrize(
    ("platform", "name", "is_pipe"),
    [("win32", None, True), ("win32", "a?.pt", False), ("linux", None, False)],
)
def test_einval_is_a_closed_pipe_on_windows(monkeypatch, capsys, platform, name, is_pipe):
    class Closed(io.BytesIO):
        def write(self, data):
            monkeypatch.setattr(sys, "platform", platform)
            raise OSError(errno.EINVAL, "Invalid argument", name)

    assert status_of(lambda: ptfile.save(STATE, Closed(), format="zip")) == 2
    monkeypatch.undo()
    assert ("pipe was closed" in capsys.readouterr().err) == is_pipe
